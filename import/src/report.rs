//! What an import tells of itself: what was read, what was skipped, and what was assumed.

use gpulore_model::Timestamp;
use serde::Serialize;

/// How many skipped rows, ignored columns and notes a report spells out.
pub(crate) const MAX_LISTED_ROWS: usize = 10;
pub(crate) const MAX_LISTED_TEXTS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct LogReport {
    /// The first, if the logs name several.
    pub host: String,
    /// Data rows read, without the skipped ones.
    pub rows: u64,
    pub skipped_rows: u64,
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

impl LogReport {
    pub(crate) fn note(&mut self, note: String) {
        add_once(&mut self.notes, note);
    }
}

pub(crate) fn add_once(list: &mut Vec<String>, text: String) {
    if list.len() < MAX_LISTED_TEXTS && !list.contains(&text) {
        list.push(text);
    }
}
