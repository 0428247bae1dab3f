//! How far apart a log's rows are, which is how long each stands for.
//!
//! A file's interval is its median spacing. Where most of five spacings in a row agree on another, the log has changed
//! its rate, and that holds from there on. A lone long spacing is a gap.

use std::collections::BTreeMap;
use std::io;

use foldhash::HashMap;
use gpulore_model::time::{HOUR_MS, SECOND_MS, format_duration_ms};
use gpulore_model::{Metric, Timestamp};

use crate::gpus::Gpus;
use crate::report::LogReport;
use crate::spool::{Kind, Row, Spool};

/// For a log with a single round.
const ASSUMED_INTERVAL_MS: i64 = SECOND_MS;
/// The longest that a store lets one sample stand for.
const MAX_INTERVAL_MS: i64 = HOUR_MS;
/// Processes come and go, so their last times are forgotten now and then. It costs one spacing each.
const MAX_REMEMBERED: usize = 1 << 18;
/// Over all GPUs and files. Later changes of rate are not followed.
const MAX_CHANGES: usize = 1 << 18;
const WINDOW: usize = 5;

/// A histogram of milliseconds, exact to five digits, which bounds its size.
#[derive(Default)]
struct Spacings {
    counts: HashMap<i64, u64>,
}

impl Spacings {
    fn add(&mut self, ms: i64) {
        let precision = 10_i64.pow(ms.max(1).ilog10().saturating_sub(4));
        *self.counts.entry(if precision > 1 { ms - ms % precision } else { ms }).or_default() += 1;
    }

    fn median(&self) -> Option<i64> {
        let total: u64 = self.counts.values().sum();
        let mut below = 0;
        self.counts.iter().collect::<BTreeMap<_, _>>().into_iter().find_map(|(ms, count)| {
            below += count;
            (2 * below > total).then_some(*ms)
        })
    }
}

fn are_alike(a_ms: i64, b_ms: i64) -> bool {
    2 * a_ms.max(b_ms) <= 3 * a_ms.min(b_ms)
}

/// One GPU's readings, or its process lists, in one file.
#[derive(Default)]
struct Track {
    last: Option<Timestamp>,
    /// The last spacings, each after the time at which it began.
    recent: [(Timestamp, i64); WINDOW],
    /// From when each rate holds.
    rates: Vec<(Timestamp, i64)>,
    /// The rate that the rows have reached, as they are handed on.
    reached: usize,
    /// The median of its file and host.
    usual_ms: Option<i64>,
}

impl Track {
    /// Whether the rate has changed.
    fn add_spacing(&mut self, from: Timestamp, ms: i64) -> bool {
        self.recent.copy_within(1.., 0);
        self.recent[WINDOW - 1] = (from, ms);
        if self.rates.last().is_some_and(|(_, rate_ms)| are_alike(ms, *rate_ms)) {
            return false;
        }
        let mut alike = self.recent.iter().filter(|(_, other_ms)| are_alike(ms, *other_ms));
        let since = alike.next().map_or(from, |(at, _)| *at);
        let has_changed = 1 + alike.count() > WINDOW / 2;
        if has_changed {
            self.rates.push((since.max(self.rates.last().map_or(since, |(at, _)| *at)), ms));
        }
        has_changed
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Series {
    Readings,
    Column(Metric),
    Processes,
}

impl Series {
    fn of(row: &Row) -> Self {
        if row.kind.is_of_processes() { Self::Processes } else { Self::Readings }
    }
}

pub struct Intervals {
    /// Each GPU's host.
    hosts: Vec<usize>,
    /// By file and host.
    medians: BTreeMap<(usize, usize, Series), Option<i64>>,
    /// By file and GPU.
    tracks: HashMap<(usize, usize, Series), Track>,
    /// Per file, the rows whose GPU already has one at that time.
    repeats: BTreeMap<usize, u64>,
}

impl Intervals {
    pub fn measure(spool: &mut Spool, gpus: &Gpus) -> io::Result<Self> {
        let hosts: Vec<usize> = gpus.all().iter().map(|gpu| gpu.host).collect();
        let mut spacings = HashMap::<_, Spacings>::default();
        let mut tracks = HashMap::<_, Track>::default();
        let mut repeats = BTreeMap::new();
        let mut last_times = HashMap::<_, Timestamp>::default();
        let mut changes = 0;
        let mut rows = spool.sorted()?;
        while let Some(row) = rows.next()? {
            if last_times.len() >= MAX_REMEMBERED {
                last_times.retain(|&(_, _, series, _), _| series != Series::Processes);
            }
            let mut count = |series, last: Option<Timestamp>| {
                let spacings = spacings.entry((row.file, hosts[row.gpu], series)).or_default();
                if let Some(last) = last.filter(|last| *last < row.at) {
                    spacings.add(row.at - last);
                }
            };
            if let Some(process) = row.process() {
                count(
                    Series::Processes,
                    last_times.insert((row.file, row.gpu, Series::Processes, process.key()), row.at),
                );
                continue;
            }
            let track = tracks.entry((row.file, row.gpu, Series::of(&row))).or_default();
            let last = track.last.replace(row.at);
            count(Series::of(&row), last);
            match last {
                Some(last) if last == row.at => {
                    *repeats.entry(row.file).or_default() += u64::from(row.kind != Kind::List)
                }
                Some(last) if changes < MAX_CHANGES => changes += usize::from(track.add_spacing(last, row.at - last)),
                _ => {}
            }
            if row.kind == Kind::Exported {
                for (metric, _) in row.values() {
                    let series = Series::Column(metric);
                    count(series, last_times.insert((row.file, row.gpu, series, 0), row.at));
                }
            }
        }
        let medians: BTreeMap<_, _> = spacings.into_iter().map(|(key, spacings)| (key, spacings.median())).collect();
        for (&(file, gpu, series), track) in &mut tracks {
            track.usual_ms = medians.get(&(file, hosts[gpu], series)).copied().flatten();
        }
        Ok(Self { hosts, medians, tracks, repeats })
    }

    /// Rows must be asked for in order of time.
    pub fn of_row(&mut self, row: &Row) -> i64 {
        let Some(track) = self.tracks.get_mut(&(row.file, row.gpu, Series::of(row))) else {
            return self.median(row, Series::of(row)).unwrap_or(ASSUMED_INTERVAL_MS).min(MAX_INTERVAL_MS);
        };
        while track.rates.get(track.reached + 1).is_some_and(|(since, _)| *since <= row.at) {
            track.reached += 1;
        }
        let usual_ms = track.usual_ms.unwrap_or(ASSUMED_INTERVAL_MS);
        let rate_ms = track.rates.get(track.reached).map(|(_, ms)| *ms);
        rate_ms.filter(|ms| !are_alike(*ms, usual_ms)).unwrap_or(usual_ms).min(MAX_INTERVAL_MS)
    }

    pub fn of_column(&self, row: &Row, metric: Metric) -> i64 {
        let median = self.median(row, Series::Column(metric)).or_else(|| self.median(row, Series::Readings));
        median.unwrap_or(ASSUMED_INTERVAL_MS).min(MAX_INTERVAL_MS)
    }

    fn median(&self, row: &Row, series: Series) -> Option<i64> {
        self.medians.get(&(row.file, self.hosts[row.gpu], series)).copied().flatten()
    }

    pub fn explain(&self, file_names: &[String], report: &mut LogReport) {
        for (&(file, _, series), median) in &self.medians {
            let name = &file_names[file];
            match median {
                _ if matches!(series, Series::Column(_)) => {}
                None => report.note(format!("{name} is too short to show its interval, so a row stands for 1s.")),
                Some(ms) if *ms > 2 * MAX_INTERVAL_MS => report.note(format!(
                    "The rows of {name} are {} apart. Each stands for an hour, and the rest counts as not observed.",
                    format_duration_ms(*ms)
                )),
                Some(_) => {}
            }
        }
        for (&file, repeats) in self.repeats.iter().filter(|(_, repeats)| **repeats > 0) {
            let name = &file_names[file];
            report.note(format!(
                "In {name}, {repeats} rows repeat the time of another row of their GPU; the first is kept."
            ));
        }
    }
}
