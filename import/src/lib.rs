//! Turns the GPU logs that people keep into records.
//!
//! `text` makes lines of a file, and the first of them show which of the `shapes` it has. That shape finds readings
//! and processes in the lines, and gives them to `intake`, which settles their times and their GPUs. They wait in
//! `spool`, on disk, until every file has been read and checked, so a refused import stores nothing. Then they are
//! handed on in order of time, each with the interval that `spacing` has measured around it.

mod calendar;
mod daylight;
mod error;
mod gpus;
mod intake;
mod options;
mod processes;
mod report;
mod shapes;
mod spacing;
mod spool;
mod staging;
mod stamp;
#[cfg(test)]
mod tests;
mod text;
mod timeline;

use std::io::{self, Read};
use std::path::Path;

use gpulore_model::Record;
use gpulore_model::text::{bounded, inert};

pub use error::LogError;
use gpus::MAX_GPUS;
use intake::Intake;
pub use options::{DateOrder, LogOptions};
pub use report::{LogReport, ReadColumn, SkippedRow};
use staging::Staging;
use text::Text;

/// One import of any number of files. After an error it is of no further use.
pub struct LogImport {
    options: LogOptions,
    staging: Staging,
}

impl LogImport {
    pub fn new(mut options: LogOptions) -> Result<Self, LogError> {
        if options.gpu_count.is_some_and(|count| !(1..=MAX_GPUS).contains(&(count as usize))) {
            return Err(LogError::Usage(format!("--gpu-count must be from 1 to {MAX_GPUS}")));
        }
        if options.every_ms.is_some_and(|ms| ms < 1) {
            return Err(LogError::Usage("--every must be at least 1ms".into()));
        }
        options.columns.take_if(|names| names.is_empty());
        shapes::check_options(&options)?;
        let host = options.host.as_deref().map(str::trim).filter(|host| !host.is_empty());
        Ok(Self { staging: Staging::new(host.map(|host| bounded(host).into())), options })
    }

    /// Reads one file, plain or compressed. `name` is its path as typed, or `-` for standard input.
    pub fn read(&mut self, name: &str, input: impl Read) -> Result<(), LogError> {
        let name = if name == "-" { "stdin" } else { name };
        if self.staging.file_names.is_empty() {
            let plain = name.strip_suffix(".gz").or(name.strip_suffix(".zst")).unwrap_or(name);
            let stem = Path::new(plain).file_stem().map_or(name.into(), |stem| stem.to_string_lossy());
            self.staging.gpus.default_host = bounded(&stem).into();
        }
        let name = inert(name);
        let mut text = Text::open(&name, input)?;
        let mut intake = Intake::new(&mut self.staging, &self.options, name);
        shapes::read(&mut text, &mut intake)?;
        intake.finish()
    }

    /// Hands on every GPU, and then all that was read, oldest first.
    pub fn finish(self, emit: &mut dyn FnMut(Record) -> io::Result<()>) -> Result<LogReport, LogError> {
        self.finish_borrowed(&mut |record| emit(record.clone()))
    }

    /// As [`Self::finish`], and quicker where the records need not be kept.
    pub fn finish_borrowed(self, emit: &mut dyn FnMut(&Record) -> io::Result<()>) -> Result<LogReport, LogError> {
        self.staging.hand_on(&mut |record| emit(record).map_err(LogError::Emit))
    }
}
