//! When series began and ended. PromQL has no function for that, so one range finds the parts of the window that
//! have points, and the times of the points are then read in the parts that hold an end.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use gpulore_model::{ReadError, Steps, Timestamp, Window};

use super::dialect::BY_GPU;
use super::inventory::{RAW_BYTES, by_uuids};
use crate::stepped;
use crate::transport::{Api, Fold, Labels, Matchers, Selector, pieces, seconds, subquery};

/// Of all GPUs together. The more GPUs, the longer the parts, and a gap shorter than two parts may go unseen.
const MOST_PARTS: usize = 200_000;
/// The points of one part are looked at in at most this many steps.
const MOST_LOOKS: i64 = 5000;
/// More lists of UUIDs than this cost the backend more than the whole fleet does.
const MOST_LISTS: usize = 8;

/// A time without a gap in which series with the same values of some labels had points.
pub struct Stretch {
    pub labels: Rc<Labels>,
    pub first: Timestamp,
    pub last: Timestamp,
}

/// Which series to look for: those of any of `selectors` that match any of `scopes`.
pub struct Search<'a> {
    pub selectors: &'a [Selector],
    pub scopes: &'a [Matchers],
    /// About how many GPUs that is.
    pub gpus: usize,
    pub by: &'a [&'a str],
    pub interval_ms: i64,
}

/// A stretch, by the parts that hold its ends.
struct Run {
    key: Rc<str>,
    labels: Rc<Labels>,
    first: Window,
    last: Window,
}

impl Search<'_> {
    /// From the points after the start of `window`, up to and at its end.
    pub fn within(&self, api: &Api, window: Window) -> Result<Vec<Stretch>, ReadError> {
        let mut all = Vec::new();
        for piece in pieces(window) {
            let runs = self.runs(api, piece)?;
            let firsts = self.exact(api, &runs, Fold::Min)?;
            let lasts = self.exact(api, &runs, Fold::Max)?;
            for ((run, first), last) in runs.into_iter().zip(firsts).zip(lasts) {
                let first = first.unwrap_or(run.first.start);
                all.push(Stretch { labels: run.labels, first, last: last.unwrap_or(run.last.end).max(first) });
            }
        }
        Ok(all)
    }

    fn key(&self, labels: &Labels) -> Rc<str> {
        self.by.iter().flat_map(|label| [labels.get(label).unwrap_or_default(), "\n"]).collect::<String>().into()
    }

    fn selected(&self, scopes: &[Matchers]) -> Vec<Selector> {
        self.selectors.iter().flat_map(|selector| scopes.iter().map(|scope| selector.and(scope))).collect()
    }

    fn runs(&self, api: &Api, window: Window) -> Result<Vec<Run>, ReadError> {
        let parts = Steps::round(window, (MOST_PARTS / self.gpus.max(1)).clamp(24, 720), 4 * self.interval_ms);
        let selectors = self.selected(self.scopes);
        let terms = |length_ms| selectors.iter().map(|one| one.folded(Fold::Count, length_ms, self.by)).collect();
        let mut filled: HashMap<Rc<str>, (Rc<Labels>, BTreeSet<usize>)> = HashMap::new();
        stepped::visit(api, parts, terms, |_, labels, points| {
            let own = filled.entry(self.key(&labels)).or_insert_with(|| (Rc::new(labels), BTreeSet::new()));
            own.1.extend(points.into_iter().map(|(index, _)| index));
        })?;
        let mut runs = Vec::new();
        for (key, (labels, indices)) in filled {
            for run in Vec::from_iter(indices).chunk_by(|a, b| a + 1 == *b) {
                let [first, last] = [run[0], run[run.len() - 1]].map(|index| parts.span(index));
                runs.push(Run { key: key.clone(), labels: labels.clone(), first, last });
            }
        }
        Ok(runs)
    }

    /// The time of each run's first point or, with [`Fold::Max`], of its last.
    fn exact(&self, api: &Api, runs: &[Run], fold: Fold) -> Result<Vec<Option<Timestamp>>, ReadError> {
        let part_of = |run: &Run| if fold == Fold::Min { run.first } else { run.last };
        let mut by_part: BTreeMap<Timestamp, (Window, Vec<&Labels>)> = BTreeMap::new();
        for run in runs {
            by_part.entry(part_of(run).end).or_insert((part_of(run), Vec::new())).1.push(&run.labels);
        }
        let Some(&latest) = by_part.keys().next_back() else { return Ok(Vec::new()) };
        let longest_ms = by_part.values().map(|(part, _)| part.length_ms()).max().unwrap_or_default();
        let step_ms = self.interval_ms.max(longest_ms / MOST_LOOKS);
        let mut ends = Vec::new();
        let mut terms = Vec::new();
        for (part, members) in by_part.values() {
            for selector in self.selected(&self.narrowed(members)) {
                let stamps = format!("timestamp({selector}) > {} <= {}", seconds(part.start.0), seconds(part.end.0));
                let stamps = subquery(fold, &stamps, part.length_ms() + step_ms, step_ms, latest - part.end);
                ends.push(part.end);
                terms.push(fold.across(self.by, &stamps));
            }
        }
        let mut times: HashMap<(Timestamp, Rc<str>), Timestamp> = HashMap::new();
        // A point shows at the first step of the subquery that follows it.
        for (end, rows) in ends.into_iter().zip(api.instant(&terms, latest + step_ms)?) {
            for (row, at) in rows.iter().filter_map(|row| Some((row, row.stamp()?))) {
                let known = times.entry((end, self.key(&row.labels))).or_insert(at);
                *known = if fold == Fold::Min { at.min(*known) } else { at.max(*known) };
            }
        }
        Ok(runs.iter().map(|run| times.get(&(part_of(run).end, run.key.clone())).copied()).collect())
    }

    fn narrowed(&self, members: &[&Labels]) -> Vec<Matchers> {
        let of = |spelling| by_uuids(spelling, members.iter().filter_map(|labels| labels.get(spelling)), RAW_BYTES);
        let lists: Vec<Matchers> = BY_GPU.iter().copied().flat_map(of).collect();
        if (1..=MOST_LISTS.max(self.scopes.len())).contains(&lists.len()) { lists } else { self.scopes.to_vec() }
    }
}
