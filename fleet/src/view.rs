//! One question's view of the fleet: its moment, its roster, and the requests that the reads share.

use std::cell::{OnceCell, RefCell};

use gpulore_model::{
    Aggregate, Caveat, Detail, Episode, Event, EventQuery, Extent, Finding, Focus, Gpu, GpuId, Grouping, Page,
    ProcessId, ProcessQuery, ProcessRecord, ProcessSample, ReadError, Reader, Reading, SeriesId, Snapshot, Step, Steps,
    Timestamp, UsageGroup, Window,
};
use serde::de::DeserializeOwned;

use crate::promql::{Selector, TERM, pack};
use crate::response::{Labels, Results, Row};
use crate::roster::Roster;
use crate::{Fleet, aggregates, events, findings, moments, processes, steps, usage};

/// Below Prometheus's 11,000.
const MAX_POINTS: i64 = 10_000;
/// A range is not halved below this to suit a backend's limit.
const FEWEST_POINTS: i64 = 16;

/// For each term of a request, its rows.
pub type Answers = Vec<Vec<Row>>;

pub struct View<'a> {
    fleet: &'a Fleet,
    pub now: Timestamp,
    pub focus: RefCell<Focus>,
    pub figures: aggregates::Cache,
    /// The processes that have been listed, by [`ProcessId`].
    pub listed: RefCell<Vec<ProcessRecord>>,
    roster: OnceCell<Roster>,
    caveats: RefCell<Vec<Caveat>>,
}

impl<'a> View<'a> {
    pub fn new(fleet: &'a Fleet) -> Self {
        Self {
            fleet,
            now: fleet.clock.now(),
            focus: RefCell::default(),
            figures: aggregates::Cache::default(),
            listed: RefCell::default(),
            roster: OnceCell::new(),
            caveats: RefCell::default(),
        }
    }

    pub fn roster(&self) -> Result<&Roster, ReadError> {
        self.roster_since(self.now)
    }

    fn roster_since(&self, start: Timestamp) -> Result<&Roster, ReadError> {
        if let Some(roster) = self.roster.get() {
            return Ok(roster);
        }
        let roster = Roster::read(self, &self.fleet.settings, start)?;
        Ok(self.roster.get_or_init(|| roster))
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
        let answer = self.fleet.backend.ask(endpoint, form)?;
        for warning in answer.warnings.iter().take(3) {
            self.incomplete(format!("The backend warns that something may be missing: {warning}."));
        }
        Ok(answer.data)
    }

    /// The label sets that the index has for `window`, which costs no reading of points.
    pub fn series(&self, selector: &Selector, window: Window) -> Result<Vec<Labels>, ReadError> {
        let (start, end) = (seconds(window.start.0), seconds(window.end.0));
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
            let (mut rows, mut done, mut most) = (Vec::new(), 0, MAX_POINTS);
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

impl Reader for View<'_> {
    fn extent(&self) -> Result<Extent, ReadError> {
        let recorded = self.roster()?.members.iter().filter_map(|member| member.gpu.recorded).reduce(Window::union);
        let (oldest_sample_at, newest_sample_at) = recorded.map(|all| (all.start, all.end)).unzip();
        Ok(Extent { oldest_sample_at, newest_sample_at, bytes: None, fleet: true })
    }

    fn inventory(&self, window: Window) -> Result<Vec<Gpu>, ReadError> {
        Ok(self.roster_since(window.start)?.members.iter().map(|member| member.gpu.clone()).collect())
    }

    fn readings_at(&self, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError> {
        moments::readings_at(self, gpus, at)
    }

    fn processes_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        moments::processes_at(self, moments)
    }

    fn aggregates(&self, series: &[SeriesId], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        aggregates::read(self, series, window, detail)
    }

    fn steps(&self, series: &[SeriesId], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        steps::of_series(self, series, steps)
    }

    fn samples(&self, _: &[SeriesId], _: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        Err(ReadError::Refused("raw samples stay on the nodes; ask for history, or export on the node itself".into()))
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        processes::read(self, query)
    }

    fn process_steps(&self, wanted: &[(ProcessId, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        steps::of_processes(self, wanted)
    }

    fn usage(&self, gpus: &[GpuId], window: Window, grouping: Grouping) -> Result<Vec<UsageGroup>, ReadError> {
        usage::read(self, gpus, window, grouping)
    }

    fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError> {
        events::read(self, query)
    }

    fn reported_findings(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<Finding>>, ReadError> {
        Ok(Some(findings::read(self, gpus, window)?.into_iter().filter_map(Finding::of).collect()))
    }

    fn reported_episodes(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<Episode>>, ReadError> {
        findings::read(self, gpus, window).map(Some)
    }

    fn focus(&self, focus: Focus) {
        self.focus.replace(focus);
    }

    fn present(&self) -> Result<Option<Snapshot>, ReadError> {
        Ok(Some(Snapshot { gpus: moments::present(self)?, notes: Vec::new() }))
    }

    fn machine(&self, handle: GpuId) -> Option<String> {
        self.roster.get()?.machine(handle).map(str::to_owned)
    }

    fn is_simulated(&self) -> bool {
        self.roster.get().is_some_and(|roster| roster.is_simulated)
    }

    fn caveats(&self) -> Vec<Caveat> {
        let mut caveats = self.caveats.borrow().clone();
        caveats.sort_by_key(|caveat| !caveat.incomplete);
        caveats
    }
}
