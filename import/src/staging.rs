//! What the files of one import have given so far. Each file adds to it, and nothing leaves before the last is read.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulore_model::text::quoted;
use gpulore_model::{Record, Samples, Window};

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
            emit(Record::Gpu(gpu.key.clone(), gpu.info.clone()))?;
        }

        let mut span: Option<Window> = None;
        let mut lists = ProcessLists::new(&gpus, &file_names);
        let mut rows = spool.sorted().map_err(LogError::Spool)?;
        while let Some(row) = rows.next().map_err(LogError::Spool)? {
            let mut cover = |interval_ms: i64| {
                let window = Window::new(row.at, row.at + interval_ms);
                span = Some(span.map_or(window, |span| span.union(window)));
                interval_ms
            };
            let samples = |interval_ms, values| {
                Record::Samples(Samples { gpu: gpus.all()[row.gpu].key.clone(), at: row.at, interval_ms, values })
            };
            match row.kind {
                Kind::Readings if row.body.is_empty() => {}
                Kind::Readings => emit(samples(cover(intervals.of_row(&row)), row.values()))?,
                Kind::Exported => {
                    let mut by_interval = BTreeMap::<i64, Vec<_>>::new();
                    for (metric, value) in row.values() {
                        by_interval.entry(intervals.of_column(&row, metric)).or_default().push((metric, value));
                    }
                    for (interval_ms, values) in by_interval {
                        emit(samples(cover(interval_ms), values))?;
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
