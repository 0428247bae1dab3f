//! The figures that one question has read. It asks for one several times: for its coverage, to choose its rows, and
//! for those rows.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use gpulore_model::{ReadError, Subject, Window};

use crate::transport::{Api, Fold, Labels, Matchers, Selector};

/// A fold of some series over the `length_ms` up to a time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Figure {
    pub selector: Selector,
    pub fold: Fold,
    pub length_ms: i64,
}

/// A figure's value for each subject that it was asked for.
#[derive(Clone, Default)]
pub struct Column(Rc<HashMap<Subject, Option<f64>>>);

impl Column {
    pub fn value(&self, subject: &Subject) -> Option<f64> {
        *self.0.get(subject)?
    }
}

/// How a schema names hosts and GPUs in queries and in their results.
pub trait Naming {
    /// The labels that tell subjects apart.
    const BY_SUBJECT: &[&str];

    /// Matches at least these subjects' series in `window`. They are all hosts, or all GPUs.
    fn matchers(&self, subjects: &[Subject], window: Window) -> Matchers;

    fn subject(&self, labels: &Labels) -> Option<Subject>;
}

#[derive(Default)]
pub struct Cache(RefCell<HashMap<(Figure, Window), Column>>);

impl Cache {
    /// Reads the figures that are not known yet, together. `stamps` is from [`Api::stamps`].
    pub fn columns<N: Naming>(
        &self,
        api: &Api,
        naming: &N,
        wanted: &[(Figure, &[Subject])],
        stamps: Window,
    ) -> Result<Vec<Column>, ReadError> {
        let mut known = self.0.borrow_mut();
        let entry = |figure: &Figure| (figure.clone(), stamps);
        let lacks = |(figure, subjects): &&(Figure, &[Subject])| {
            let column = known.get(&entry(figure));
            subjects.iter().any(|subject| column.is_none_or(|column| !column.0.contains_key(subject)))
        };
        let unknown: Vec<_> = wanted.iter().filter(lacks).collect();
        let mut selections = HashMap::new();
        let terms = unknown.iter().map(|(Figure { selector, fold, length_ms }, subjects)| {
            let matchers = selections.entry(*subjects).or_insert_with(|| naming.matchers(subjects, stamps));
            selector.and(matchers).folded(*fold, *length_ms, N::BY_SUBJECT)
        });
        for ((figure, subjects), rows) in unknown.iter().zip(api.instant(&terms.collect::<Vec<_>>(), stamps.end)?) {
            let column = Rc::make_mut(&mut known.entry(entry(figure)).or_default().0);
            column.extend(subjects.iter().map(|subject| (subject.clone(), None)));
            column.extend(rows.iter().filter_map(|row| Some((naming.subject(&row.labels)?, row.value()))));
        }
        Ok(wanted.iter().map(|(figure, _)| known.get(&entry(figure)).cloned().unwrap_or_default()).collect())
    }
}
