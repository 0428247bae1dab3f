//! The figures that one question has read. It asks for one several times: for its coverage, to choose its rows, and
//! for those rows.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use gpulore_model::{ReadError, Subject, Window};

use crate::transport::{Api, Labels};

/// A figure's value for each subject that it was asked for.
#[derive(Clone, Default)]
pub struct Column(Rc<HashMap<Subject, Option<f64>>>);

impl Column {
    pub fn value(&self, subject: &Subject) -> Option<f64> {
        *self.0.get(subject)?
    }
}

/// How a schema asks for a figure, and names hosts and GPUs in the results.
pub trait Naming {
    /// A fold of some series over a length of time.
    type Figure: Clone + Eq + Hash;

    /// Together they give `figure` for at least these subjects, at the end of `stamps`.
    fn terms(&self, figure: &Self::Figure, subjects: &[Subject], stamps: Window) -> Vec<String>;

    fn subject(&self, labels: &Labels) -> Option<Subject>;
}

pub struct Cache<F>(RefCell<HashMap<(F, Window), Column>>);

impl<F> Default for Cache<F> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<F: Clone + Eq + Hash> Cache<F> {
    /// Reads the figures that are not known yet, together. `stamps` is from [`Api::stamps`].
    pub fn columns(
        &self,
        api: &Api,
        naming: &impl Naming<Figure = F>,
        wanted: &[(F, &[Subject])],
        stamps: Window,
    ) -> Result<Vec<Column>, ReadError> {
        let mut known = self.0.borrow_mut();
        let entry = |figure: &F| (figure.clone(), stamps);
        let lacks = |(figure, subjects): &&(F, &[Subject])| {
            let column = known.get(&entry(figure));
            subjects.iter().any(|subject| column.is_none_or(|column| !column.0.contains_key(subject)))
        };
        let unknown: Vec<_> = wanted.iter().filter(lacks).collect();
        let terms: Vec<_> = unknown.iter().map(|(figure, subjects)| naming.terms(figure, subjects, stamps)).collect();
        let mut answers = api.instant(&terms.concat(), stamps.end)?.into_iter();
        for ((figure, subjects), terms) in unknown.iter().zip(terms) {
            let column = Rc::make_mut(&mut known.entry(entry(figure)).or_default().0);
            column.extend(subjects.iter().map(|subject| (subject.clone(), None)));
            let rows = answers.by_ref().take(terms.len()).flatten();
            column.extend(rows.filter_map(|row| Some((naming.subject(&row.labels)?, row.value()))));
        }
        Ok(wanted.iter().map(|(figure, _)| known.get(&entry(figure)).cloned().unwrap_or_default()).collect())
    }
}
