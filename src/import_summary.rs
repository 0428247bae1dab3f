//! What an imported log shows at first sight, for someone who sits at a terminal.

use gpulore_import::LogReport;
use gpulore_model::text::inert;
use gpulore_query::answer::Envelope;
use gpulore_query::questions::{diagnose, peak};
use gpulore_query::{Arguments, Call, Entry, Error, Transport};

const MAX_GPUS: usize = 16;
const MAX_FINDINGS: usize = 5;

/// Asks about the log's own host and span, since the store may hold more.
pub fn text(report: &LogReport, ask: impl Fn(&'static Entry, &Call) -> Result<String, Error>) -> Option<String> {
    let scope = [("host", report.host.clone()), ("start", report.start?.to_string()), ("end", report.end?.to_string())];
    let arguments: Arguments = scope.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
    let call = Call::new(arguments, Transport::Cli);
    let answer = |question: &str| ask(Entry::find(question)?, &call).ok();
    let peaks: Envelope<peak::Answer> = serde_json::from_str(&answer("peak")?).ok()?;
    let diagnosis: Envelope<diagnose::Answer> = serde_json::from_str(&answer("diagnose")?).ok()?;
    let findings = diagnosis.answer.findings.items;
    let mut lines = vec![String::new()];
    lines.extend(first_few(&peaks.answer.gpus.items, MAX_GPUS, gpu_line));
    lines.push(if findings.is_empty() { "No findings in what the log holds." } else { "Findings:" }.into());
    lines.extend(first_few(&findings, MAX_FINDINGS, |finding| format!("  {}", finding.summary)));
    Some(lines.iter().map(|line| inert(line) + "\n").collect())
}

fn first_few<R>(rows: &[R], most: usize, line: impl Fn(&R) -> String) -> Vec<String> {
    let rest = (rows.len() > most).then(|| format!("  and {} more", rows.len() - most));
    rows.iter().take(most).map(line).chain(rest).collect()
}

fn gpu_line(row: &peak::Row) -> String {
    let name = row.gpu.index.map(|index| index.to_string()).or(row.gpu.uuid.clone()).unwrap_or("?".into());
    let figures = [
        (row.mean_percent, "mean utilization", "%"),
        (row.peak_percent, "peak", "%"),
        (row.peak_memory_used_mib, "peak memory", " MiB"),
    ];
    let known: Vec<_> =
        figures.into_iter().filter_map(|(value, label, unit)| Some(format!("{label} {:.0}{unit}", value?.0))).collect();
    format!(
        "GPU {name}: {}",
        if known.is_empty() { "no utilization or memory in the log".into() } else { known.join(", ") }
    )
}
