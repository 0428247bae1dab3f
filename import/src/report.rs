//! What an import tells of itself: what was read, what was skipped, and what was assumed.

use gpulore_model::Timestamp;
use serde::Serialize;

/// How many skipped rows, ignored columns and notes a report spells out.
pub(crate) const MAX_LISTED_ROWS: usize = 10;
const MAX_LISTED_TEXTS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct LogReport {
    /// The first, if the logs name several.
    pub host: String,
    /// `csv`, `table`, `dmon`, `pmon` or `gpustat`. Several are joined by commas.
    pub format: String,
    /// Data rows read, without the skipped ones.
    pub rows: u64,
    pub skipped_rows: u64,
    /// Each column that was read, and as what.
    pub columns: Vec<ReadColumn>,
    pub ignored_columns: Vec<String>,
    /// From the first row to the end of the last. `None` without rows.
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    /// The first few of `skipped_rows`.
    pub skipped: Vec<SkippedRow>,
    /// Cells that held an implausible number.
    pub rejected_samples: u64,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SkippedRow {
    pub file: String,
    pub line: u64,
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ReadColumn {
    /// As the log spells it.
    pub name: String,
    /// A metric's name, or a field such as `timestamp` or `index`.
    pub read_as: String,
    /// The unit that the log's numbers were taken to be in.
    pub unit: Option<String>,
}

impl LogReport {
    pub(crate) fn add_format(&mut self, format: &str) {
        if !self.format.split(", ").any(|known| known == format) {
            self.format += &format!("{}{format}", if self.format.is_empty() { "" } else { ", " });
        }
    }

    pub(crate) fn note(&mut self, note: String) {
        add_once(&mut self.notes, note);
    }
}

pub(crate) fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if list.len() < MAX_LISTED_TEXTS && !list.contains(&item) {
        list.push(item);
    }
}
