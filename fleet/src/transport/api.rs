//! One question's use of the Prometheus HTTP API: its moment, its deadline, and the caveats that it has gathered.

use std::cell::RefCell;
use std::collections::HashSet;

use gpulore_model::time::DAY_MS;
use gpulore_model::{Caveat, Deadline, Hints, ReadError, Timestamp, Window};
use serde::de::DeserializeOwned;

use super::backend::Backend;
use super::promql::{Selector, TERM, pack};
use super::response::{Labels, Results, Row};

/// Below Prometheus's 11,000.
const MAX_POINTS: i64 = 10_000;
/// A range is not halved below this to suit a backend's limit.
const FEWEST_POINTS: i64 = 16;
/// Grafana Cloud refuses a selector of more than 32 days.
pub const LONGEST_RANGE_MS: i64 = 31 * DAY_MS;
/// How long a silent node is remembered, unless a question reaches further back.
const MEMORY_MS: i64 = 30 * DAY_MS;
const LONGEST_MEMORY_MS: i64 = 400 * DAY_MS;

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

    /// The time in which a question looks for GPUs and their history.
    pub fn memory(&self, hints: &Hints) -> Window {
        let asked_ms = hints.since.map_or(0, |since| self.now - since + DAY_MS);
        Window::new(self.now - asked_ms.clamp(MEMORY_MS, LONGEST_MEMORY_MS).min(self.now.0), self.now)
    }

    /// For a read whose caller deals with its failure, which then leaves no caveat.
    pub fn attempt<T>(&self, read: impl FnOnce() -> Result<T, ReadError>) -> Result<T, ReadError> {
        let before = self.caveats.borrow().len();
        read().inspect_err(|_| self.caveats.borrow_mut().truncate(before))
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
        // A question may do without one read, and must then say so.
        let note_failure = |error: &ReadError| self.incomplete(format!("Something is left out, since {error}."));
        let answer = self.backend.ask(endpoint, form, &self.deadline).inspect_err(note_failure)?;
        for warning in answer.warnings.iter().take(3) {
            self.incomplete(format!("The backend warns that something may be missing: {warning}."));
        }
        Ok(answer.data)
    }

    /// What the index has for `window` and any of `selectors`, or with none for all series. That reads no points.
    fn index<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        selectors: &[Selector],
        window: Window,
    ) -> Result<Vec<T>, ReadError> {
        let selectors: Vec<String> = selectors.iter().map(Selector::to_string).collect();
        let mut all = Vec::new();
        for piece in pieces(window) {
            let [start, end] = [piece.start, piece.end].map(|at| seconds(at.0));
            let matches = selectors.iter().map(|selector| ("match[]", selector.as_str()));
            let form: Vec<_> = matches.chain([("start", start.as_str()), ("end", end.as_str())]).collect();
            all.append(&mut self.ask(endpoint, &form)?);
        }
        Ok(all)
    }

    pub fn series(&self, selector: &Selector, window: Window) -> Result<Vec<Labels>, ReadError> {
        self.index("series", std::slice::from_ref(selector), window)
    }

    pub fn label_names(&self, selector: &Selector, window: Window) -> Result<HashSet<String>, ReadError> {
        Ok(self.index("labels", std::slice::from_ref(selector), window)?.into_iter().collect())
    }

    pub fn label_values(
        &self,
        label: &str,
        selectors: &[Selector],
        window: Window,
    ) -> Result<HashSet<String>, ReadError> {
        Ok(self.index(&format!("label/{label}/values"), selectors, window)?.into_iter().collect())
    }

    /// The rows of a term for each piece of `stamps`, oldest first. `term` is given the piece's length.
    pub fn piecewise(&self, stamps: Window, term: impl Fn(i64) -> String) -> Result<Vec<Row>, ReadError> {
        let mut rows = Vec::new();
        for piece in pieces(stamps) {
            rows.append(&mut self.query(&term(piece.length_ms()), piece.end)?);
        }
        Ok(rows)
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
                let before = self.caveats.borrow().len();
                match self.ask::<Results>("query_range", &form) {
                    Ok(results) => {
                        rows.extend(results.result);
                        done += points;
                    }
                    Err(ReadError::Refused(why)) if points > FEWEST_POINTS && is_about_length(&why) => {
                        self.caveats.borrow_mut().truncate(before);
                        most = points / 2;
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

/// `window` in pieces that one selector may span, oldest first. The oldest is the one that may be short.
pub fn pieces(window: Window) -> impl DoubleEndedIterator<Item = Window> {
    let count = (window.length_ms() + LONGEST_RANGE_MS - 1) / LONGEST_RANGE_MS;
    let end = move |place: i64| (window.end - place * LONGEST_RANGE_MS).max(window.start);
    (0..count).rev().map(move |place| Window::new(end(place + 1), end(place)))
}

pub fn seconds(ms: i64) -> String {
    format!("{:.3}", ms as f64 / 1000.0)
}
