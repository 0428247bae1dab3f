//! What `gpulore import` prints when it is done.

use gpulore_collector::LogReport;
use gpulore_model::text::inert;

/// `samples` is how many the store took.
pub fn json(report: &LogReport, samples: u64) -> serde_json::Result<String> {
    let mut fields = serde_json::to_value(report)?;
    if let Some(fields) = fields.as_object_mut() {
        fields.shift_insert(2, "samples".into(), samples.into());
    }
    Ok(fields.to_string())
}

pub fn text(report: &LogReport, samples: u64) -> String {
    let LogReport { host, rows, .. } = report;
    let mut lines = vec![format!("Read {rows} rows and stored {samples} new samples as the host {host}.")];
    if let Some((start, end)) = report.start.zip(report.end) {
        lines.push(format!("They run from {} to {}.", start.to_local(), end.to_local()));
    }
    if !report.ignored_columns.is_empty() {
        lines.push(format!("Ignored columns: {}.", report.ignored_columns.join(", ")));
    }
    if report.skipped_rows > 0 {
        lines.push(format!("Skipped {} rows:", report.skipped_rows));
        lines.extend(report.skipped.iter().map(|row| format!("  {}, line {}: {}", row.file, row.line, row.why)));
    }
    if !report.notes.is_empty() {
        lines.push(String::new());
        lines.extend(report.notes.iter().map(|note| format!("note: {note}")));
    }
    if *rows > 0 {
        lines.push(String::new());
        lines.push(format!("Try: gpulore stats --window all --host '{}'", host.replace('\'', "'\\''")));
    }
    lines.iter().map(|line| inert(line) + "\n").collect()
}
