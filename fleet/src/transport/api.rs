//! One question's use of the Prometheus HTTP API: its moment, its deadline, and the caveats that it has gathered.

use std::cell::RefCell;

use gpulore_model::{Caveat, Deadline, ReadError, Timestamp, Window};
use serde::de::DeserializeOwned;

use super::backend::Backend;
use super::promql::{Selector, TERM, pack};
use super::response::{Labels, Results, Row};

/// Below Prometheus's 11,000.
const MAX_POINTS: i64 = 10_000;
/// A range is not halved below this to suit a backend's limit.
const FEWEST_POINTS: i64 = 16;

/// For each term of a request, its rows.
pub type Answers = Vec<Vec<Row>>;

pub struct Api<'a> {
    backend: &'a Backend,
    pub now: Timestamp,
    deadline: Deadline,
    caveats: RefCell<Vec<Caveat>>,
}

impl<'a> Api<'a> {
    pub fn new(backend: &'a Backend, now: Timestamp, deadline: Deadline) -> Self {
        Self { backend, now, deadline, caveats: RefCell::default() }
    }

    /// Those that make an answer incomplete come first.
    pub fn caveats(&self) -> Vec<Caveat> {
        let mut caveats = self.caveats.borrow().clone();
        caveats.sort_by_key(|caveat| !caveat.incomplete);
        caveats
    }

    pub fn note(&self, note: impl Into<String>) {
        self.add_caveat(Caveat { note: note.into(), incomplete: false });
    }

    pub fn incomplete(&self, note: impl Into<String>) {
        self.add_caveat(Caveat { note: note.into(), incomplete: true });
    }

    fn add_caveat(&self, caveat: Caveat) {
        let mut caveats = self.caveats.borrow_mut();
        if !caveats.contains(&caveat) {
            caveats.push(caveat);
        }
    }

    fn ask<T: DeserializeOwned>(&self, endpoint: &str, form: &[(&str, &str)]) -> Result<T, ReadError> {
        let answer = self.backend.ask(endpoint, form, &self.deadline)?;
        for warning in answer.warnings.iter().take(3) {
            self.incomplete(format!("The backend warns that something may be missing: {warning}."));
        }
        Ok(answer.data)
    }

    /// The label sets that the index has for `window`, which costs no reading of points.
    pub fn series(&self, selector: &Selector, window: Window) -> Result<Vec<Labels>, ReadError> {
        let start = seconds(window.start.0);
        let end = seconds(window.end.0);
        self.ask("series", &[("match[]", &selector.to_string()), ("start", &start), ("end", &end)])
    }

    pub fn query(&self, query: &str, at: Timestamp) -> Result<Vec<Row>, ReadError> {
        Ok(self.ask::<Results>("query", &[("query", query), ("time", &seconds(at.0))])?.result)
    }

    /// Evaluates all of `terms` at one time.
    pub fn instant(&self, terms: &[String], at: Timestamp) -> Result<Answers, ReadError> {
        by_term(terms, |query| self.query(query, at))
    }

    pub fn each<const N: usize>(&self, terms: [String; N], at: Timestamp) -> Result<[Vec<Row>; N], ReadError> {
        let mut answers = self.instant(&terms, at)?.into_iter();
        Ok(terms.map(|_| answers.next().unwrap_or_default()))
    }

    /// Evaluates all of `terms` at `count` times. One series may come in several rows.
    pub fn range(&self, terms: &[String], first: Timestamp, step_ms: i64, count: i64) -> Result<Answers, ReadError> {
        by_term(terms, |query| {
            let mut rows = Vec::new();
            let mut done = 0;
            let mut most = MAX_POINTS;
            while done < count {
                let points = most.min(count - done);
                let [start, end] = [done, done + points - 1].map(|index| seconds((first + index * step_ms).0));
                let form = [("query", query), ("start", &start), ("end", &end), ("step", &seconds(step_ms))];
                match self.ask::<Results>("query_range", &form) {
                    Ok(results) => {
                        rows.extend(results.result);
                        done += points;
                    }
                    Err(ReadError::Refused(why)) if points > FEWEST_POINTS && is_about_length(&why) => {
                        most = points / 2
                    }
                    Err(error) => return Err(error),
                }
            }
            Ok(rows)
        })
    }

    /// The stamps of the points that stand for `window`: after the start of the result, up to and at its end.
    pub fn stamps(&self, window: Window, step_ms: i64) -> Window {
        let end = window.end.max((window.start + 1).ceil(step_ms)).min(self.now);
        Window::new(window.start, end.max(window.start))
    }
}

/// Whether a shorter range would get past this limit.
fn is_about_length(refusal: &str) -> bool {
    ["points", "samples"].iter().any(|word| refusal.contains(word))
}

fn by_term(terms: &[String], ask: impl Fn(&str) -> Result<Vec<Row>, ReadError>) -> Result<Answers, ReadError> {
    let mut answers: Answers = terms.iter().map(|_| Vec::new()).collect();
    for query in pack(terms) {
        for row in ask(&query)? {
            if let Some(rows) = row.labels.parsed(TERM).and_then(|term: usize| answers.get_mut(term)) {
                rows.push(row);
            }
        }
    }
    Ok(answers)
}

fn seconds(ms: i64) -> String {
    format!("{:.3}", ms as f64 / 1000.0)
}
