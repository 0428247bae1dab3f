//! Turns `nvidia-smi` logs and gpulore's own export into records.
//!
//! `file` tells a file's headers from its rows, `columns` says what each column means, and `row` and `cells` read the
//! values. Rows wait in `spool`, on disk, until every file has been read and checked, so a refused import stores
//! nothing. Then they are handed on in order of time, at the interval that `spacing` has measured.

mod cells;
mod columns;
mod daylight;
mod error;
mod file;
mod gpus;
mod lines;
mod processes;
mod report;
mod rounds;
mod row;
mod spacing;
mod spool;
mod staging;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use gpulore_model::text::{bounded, inert, quoted};
use gpulore_model::{Record, Samples, Window};

use columns::Layout;
pub use error::LogError;
use file::LogFile;
use gpus::{Gpus, MAX_GPUS};
use processes::ProcessLists;
pub use report::{LogReport, SkippedRow};
use spacing::Intervals;
use spool::{Content, Spool};
use staging::Staging;

#[derive(Clone, Debug, Default)]
pub struct LogOptions {
    /// Without it, a log's `host` column, else the first file's name.
    pub host: Option<String>,
    /// The columns of a log that has no header; `-` skips one.
    pub columns: Option<Vec<String>>,
    /// How many rows make a round, in a log whose rows do not name their GPU.
    pub gpu_count: Option<u32>,
}

/// One import of any number of files. After an error it is of no further use.
pub struct LogImport(Staging);

impl LogImport {
    pub fn new(options: LogOptions) -> Result<Self, LogError> {
        let host = options.host.as_deref().map(str::trim).filter(|host| !host.is_empty());
        if options.gpu_count.is_some_and(|count| !(1..=MAX_GPUS).contains(&(count as usize))) {
            return Err(LogError::Usage(format!("--gpu-count must be from 1 to {MAX_GPUS}")));
        }
        let named_columns = options.columns.filter(|names| !names.is_empty()).map(|names| {
            let names: Vec<&str> = names.iter().map(String::as_str).collect();
            Layout::new(&names).map_err(|why| LogError::Usage(format!("--columns {why}")))
        });
        Ok(Self(Staging {
            named_columns: named_columns.transpose()?,
            gpu_count: options.gpu_count.map(|count| count as usize),
            file_names: Vec::new(),
            gpus: Gpus::new(host.map(|host| bounded(host).into())),
            spool: Spool::default(),
            report: LogReport::default(),
        }))
    }

    /// Reads one file. `name` is its path as typed, or `-` for standard input.
    pub fn read(&mut self, name: &str, input: impl Read) -> Result<(), LogError> {
        let name = if name == "-" { "stdin" } else { name };
        if self.0.file_names.is_empty() {
            let stem = Path::new(name).file_stem().map_or(name.into(), |stem| stem.to_string_lossy());
            self.0.gpus.default_host = bounded(&stem).into();
        }
        self.0.file_names.push(inert(name));
        LogFile::new(&mut self.0).read(input)
    }

    /// Hands on every GPU, and then all that was read, oldest first.
    pub fn finish(self, emit: &mut dyn FnMut(Record) -> io::Result<()>) -> Result<LogReport, LogError> {
        let Staging { file_names, mut gpus, mut spool, mut report, .. } = self.0;
        let intervals = Intervals::measure(&mut spool, &gpus).map_err(LogError::Spool)?;
        intervals.explain(&file_names, &mut report);
        gpus.complete(&mut report);
        let mut emit = |record| emit(record).map_err(LogError::Emit);
        for gpu in gpus.all() {
            emit(Record::Gpu(gpu.key.clone(), gpu.info.clone()))?;
        }

        let mut span: Option<Window> = None;
        let mut lists = ProcessLists::new(&gpus, &file_names);
        for row in spool.sorted().map_err(LogError::Spool)? {
            let row = row.map_err(LogError::Spool)?;
            let gpu = &gpus.all()[row.gpu];
            let mut cover = |interval_ms: i64| {
                let window = Window::new(row.at, row.at + interval_ms);
                span = Some(span.map_or(window, |span| span.union(window)));
            };
            match row.content {
                Content::Values { values, own_intervals } => {
                    let mut by_interval = BTreeMap::<i64, Vec<_>>::new();
                    for (metric, value) in values {
                        let interval_ms = intervals.of_values(row.file, gpu.host, own_intervals.then_some(metric));
                        by_interval.entry(interval_ms).or_default().push((metric, value));
                    }
                    for (interval_ms, values) in by_interval {
                        cover(interval_ms);
                        emit(Record::Samples(Samples { gpu: gpu.key.clone(), at: row.at, interval_ms, values }))?;
                    }
                }
                Content::Process(process) => {
                    let interval_ms = intervals.of_processes(row.file, gpu.host);
                    cover(interval_ms);
                    lists.add((row.file, row.gpu), row.at, interval_ms, process, &mut emit)?;
                }
            }
        }
        lists.finish(&mut emit)?;

        let hosts: &[Arc<str>] = gpus.hosts();
        if let [first, .., _] = hosts {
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
