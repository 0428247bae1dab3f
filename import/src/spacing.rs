//! How far apart a log's rows are.

use std::collections::{BTreeMap, HashMap};
use std::io;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{Metric, Timestamp};

use super::gpus::Gpus;
use super::report::LogReport;
use super::spool::{Content, Spool};

/// For a log with a single round.
const ASSUMED_INTERVAL_MS: i64 = SECOND_MS;
/// Processes come and go, so their last times are forgotten now and then. It costs one spacing each.
const MAX_REMEMBERED: usize = 1 << 18;

/// A histogram of milliseconds, exact to five digits, which bounds its size.
#[derive(Default)]
pub struct Spacings {
    counts: BTreeMap<i64, u64>,
    total: u64,
}

impl Spacings {
    pub fn add(&mut self, ms: i64) {
        let precision = 10_i64.pow(ms.max(1).ilog10().saturating_sub(4));
        *self.counts.entry(ms - ms % precision).or_default() += 1;
        self.total += 1;
    }

    pub fn quantile(&self, share: f64) -> Option<i64> {
        let mut below = 0;
        self.counts.iter().find_map(|(&ms, count)| {
            below += count;
            (below as f64 > share * self.total as f64).then_some(ms)
        })
    }

    /// The spacings, and those among them that are longer than `ms`.
    pub fn count_over(&self, ms: i64) -> (u64, u64) {
        (self.total, self.counts.range(ms + 1..).map(|(_, count)| count).sum())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Rhythm {
    Rows,
    Column(Metric),
    Processes,
}

/// The median spacing of each file and host, from each GPU's or process's rows in order of time.
pub struct Intervals {
    medians: BTreeMap<(usize, usize, Rhythm), Option<i64>>,
    /// Per file, the rows whose GPU already has one at that time.
    repeats: BTreeMap<usize, u64>,
}

impl Intervals {
    pub fn measure(spool: &mut Spool, gpus: &Gpus) -> io::Result<Self> {
        let mut spacings = BTreeMap::<_, Spacings>::new();
        let mut repeats = BTreeMap::new();
        let mut last_times = HashMap::<_, Timestamp>::new();
        for row in spool.sorted()? {
            let row = row?;
            if last_times.len() >= MAX_REMEMBERED {
                last_times.retain(|&(_, _, rhythm, _), _| rhythm != Rhythm::Processes);
            }
            let mut see = |rhythm, pid| {
                let spacings = spacings.entry((row.file, gpus.all()[row.gpu].host, rhythm)).or_default();
                let apart_ms = last_times.insert((row.file, row.gpu, rhythm, pid), row.at).map(|last| row.at - last);
                apart_ms.into_iter().filter(|&ms| ms > 0).for_each(|ms| spacings.add(ms));
                apart_ms
            };
            match &row.content {
                Content::Process(process) => _ = see(Rhythm::Processes, process.pid),
                Content::Values { values, own_intervals } => {
                    if see(Rhythm::Rows, 0) == Some(0) {
                        *repeats.entry(row.file).or_default() += 1;
                    }
                    for &(metric, _) in values.iter().filter(|_| *own_intervals) {
                        see(Rhythm::Column(metric), 0);
                    }
                }
            }
        }
        let medians = spacings.into_iter().map(|(key, spacings)| (key, spacings.quantile(0.5))).collect();
        Ok(Self { medians, repeats })
    }

    pub fn of_values(&self, file: usize, host: usize, own: Option<Metric>) -> i64 {
        let own = own.and_then(|metric| self.median(file, host, Rhythm::Column(metric)));
        own.or_else(|| self.median(file, host, Rhythm::Rows)).unwrap_or(ASSUMED_INTERVAL_MS)
    }

    pub fn of_processes(&self, file: usize, host: usize) -> i64 {
        self.median(file, host, Rhythm::Processes).unwrap_or(ASSUMED_INTERVAL_MS)
    }

    fn median(&self, file: usize, host: usize, rhythm: Rhythm) -> Option<i64> {
        self.medians.get(&(file, host, rhythm)).copied().flatten()
    }

    pub fn explain(&self, file_names: &[String], report: &mut LogReport) {
        for (&(file, _, rhythm), median) in &self.medians {
            if median.is_none() && !matches!(rhythm, Rhythm::Column(_)) {
                report.note(format!("{} is too short to show its interval, so a row stands for 1s.", file_names[file]));
            }
        }
        for (&file, repeats) in &self.repeats {
            let name = &file_names[file];
            report.note(format!(
                "In {name}, {repeats} rows repeat the time of another row of their GPU; the first is kept."
            ));
        }
    }
}
