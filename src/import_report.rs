//! What `gpulore import` prints when it is done.

use std::path::Path;

use gpulore_import::{LogReport, ReadColumn};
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
    let LogReport { host, format, rows, .. } = report;
    let mut lines = vec![format!("Read {rows} rows ({format}) and stored {samples} new samples as the host {host}.")];
    if let Some((start, end)) = report.start.zip(report.end) {
        lines.push(format!("They run from {} to {}.", start.to_local(), end.to_local()));
    }
    let guessed: Vec<_> = report.columns.iter().filter_map(explained).collect();
    if format.contains("csv") && !guessed.is_empty() {
        lines.push(format!("Read {}.", guessed.join(", ")));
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
    lines.iter().map(|line| inert(line) + "\n").collect()
}

/// A reading's column, unless its name says what it is, as those of `nvidia-smi` and of an export do.
fn explained(column: &ReadColumn) -> Option<String> {
    let ReadColumn { name, read_as, unit, .. } = column;
    let unit = unit.as_ref().filter(|_| name != read_as && !name.contains('.'))?;
    Some(format!("{name} [{unit}] as {read_as}"))
}

pub fn next_steps(report: &LogReport, data_dir: Option<&Path>) -> String {
    if report.rows == 0 {
        return String::new();
    }
    let for_shell = |text: &str| format!("'{}'", inert(text).replace('\'', "'\\''"));
    let store = data_dir.map_or(String::new(), |dir| format!(" --data-dir {}", for_shell(&dir.to_string_lossy())));
    let host_in_url: String = form_urlencoded::byte_serialize(report.host.as_bytes()).collect();
    format!(
        "\nTry: gpulore stats --window all --host {}{store}\n\
         Or:  gpulore serve{store}, and open http://127.0.0.1:4780/#host={host_in_url}&window=all\n",
        for_shell(&report.host)
    )
}
