//! What the files of one import have given so far. Each file adds to it, and nothing leaves before the last is read.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulore_model::text::quoted;
use gpulore_model::{GpuKey, Metric, Record, Samples, Timestamp, Window};

use crate::error::LogError;
use crate::gpus::Gpus;
use crate::processes::{Emit, ProcessLists};
use crate::report::LogReport;
use crate::spacing::Intervals;
use crate::spool::{Kind, Spool};

pub struct Staging {
    pub file_names: Vec<String>,
    pub gpus: Gpus,
    pub spool: Spool,
    pub report: LogReport,
}

impl Staging {
    pub fn new(given_host: Option<Arc<str>>) -> Self {
        Self {
            file_names: Vec::new(),
            gpus: Gpus::new(given_host),
            spool: Spool::default(),
            report: LogReport::default(),
        }
    }

    pub fn hand_on(self, emit: Emit) -> Result<LogReport, LogError> {
        let Self { file_names, mut gpus, mut spool, mut report } = self;
        let mut intervals = Intervals::measure(&mut spool, &gpus).map_err(LogError::Spool)?;
        intervals.explain(&file_names, &mut report);
        gpus.complete(&mut report);
        for gpu in gpus.all() {
            emit(&Record::Gpu(gpu.key.clone(), gpu.info.clone()))?;
        }

        let mut span: Option<Window> = None;
        let mut lists = ProcessLists::new(&gpus, &file_names);
        let mut records: Vec<_> = gpus.all().iter().map(|gpu| Readings::of(&gpu.key)).collect();
        let mut rows = spool.sorted().map_err(LogError::Spool)?;
        while let Some(row) = rows.next().map_err(LogError::Spool)? {
            let mut cover = |interval_ms: i64| {
                let window = Window::new(row.at, row.at + interval_ms);
                span = Some(span.map_or(window, |span| span.union(window)));
                interval_ms
            };
            let record = &mut records[row.gpu];
            match row.kind {
                Kind::Readings if row.body.is_empty() => {}
                Kind::Readings => emit(record.with(row.at, cover(intervals.of_row(&row)), row.values()))?,
                Kind::Exported => {
                    let mut by_interval = BTreeMap::<i64, Vec<_>>::new();
                    for (metric, value) in row.values() {
                        by_interval.entry(intervals.of_column(&row, metric)).or_default().push((metric, value));
                    }
                    for (interval_ms, values) in by_interval {
                        emit(record.with(row.at, cover(interval_ms), values))?;
                    }
                }
                Kind::List | Kind::Process => lists.add(&row, cover(intervals.of_row(&row)), emit)?,
            }
        }
        lists.finish(emit)?;

        if let hosts @ [first, .., _] = gpus.hosts() {
            report.note(format!("The rows belong to {} hosts, of which {} is the first.", hosts.len(), quoted(first)));
        }
        Ok(LogReport {
            host: gpus.first_host().to_string(),
            start: span.map(|span| span.start),
            end: span.map(|span| span.end),
            ..report
        })
    }
}

/// One GPU's record, filled anew for each of its rows, which spares millions of allocations.
pub struct Readings(Record);

impl Readings {
    pub fn of(gpu: &GpuKey) -> Self {
        Self(Record::Samples(Samples { gpu: gpu.clone(), at: Timestamp::EPOCH, interval_ms: 0, values: Vec::new() }))
    }

    #[inline]
    pub fn with(
        &mut self,
        at: Timestamp,
        interval_ms: i64,
        values: impl IntoIterator<Item = (Metric, i64)>,
    ) -> &Record {
        if let Record::Samples(samples) = &mut self.0 {
            samples.at = at;
            samples.interval_ms = interval_ms;
            samples.values.clear();
            samples.values.extend(values);
        }
        &self.0
    }
}
