//! What an imported log shows at first sight, for someone who sits at a terminal.

use gpulore_import::LogReport;
use gpulore_model::text::inert;
use gpulore_query::{Arguments, Call, Error, Transport, registry};
use serde_json::Value;

const MAX_GPUS: usize = 16;
const MAX_FINDINGS: usize = 5;

/// Asks about the log's own host and span, since the store may hold more.
pub fn text(
    report: &LogReport,
    ask: impl Fn(&'static gpulore_query::Entry, &Call) -> Result<String, Error>,
) -> Option<String> {
    let scope = [("host", report.host.clone()), ("start", report.start?.to_string()), ("end", report.end?.to_string())];
    let arguments: Arguments = scope.into_iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
    let call = Call::new(arguments, Transport::Cli);
    let list = |name: &str, field: &str| -> Option<Vec<Value>> {
        let question = registry().iter().find(|entry| entry.short == name)?;
        let mut answer: Value = serde_json::from_str(&ask(question, &call).ok()?).ok()?;
        serde_json::from_value(answer.get_mut(field)?.take()).ok()
    };
    let mut lines = vec![String::new()];
    lines.extend(first_few(&list("peak", "gpus")?, MAX_GPUS, gpu_line));
    let findings = list("diagnose", "findings")?;
    lines.push(if findings.is_empty() { "No findings in what the log holds." } else { "Findings:" }.into());
    lines.extend(first_few(&findings, MAX_FINDINGS, |finding| {
        format!("  {}", finding["summary"].as_str().unwrap_or("?"))
    }));
    Some(lines.iter().map(|line| inert(line) + "\n").collect())
}

fn first_few(rows: &[Value], most: usize, line: impl Fn(&Value) -> String) -> Vec<String> {
    let rest = (rows.len() > most).then(|| format!("  and {} more", rows.len() - most));
    rows.iter().take(most).map(line).chain(rest).collect()
}

fn gpu_line(gpu: &Value) -> String {
    let name = gpu["index"].as_u64().map(|index| index.to_string());
    let name = name.as_deref().or(gpu["uuid"].as_str()).unwrap_or("?");
    let figures = [
        ("mean_percent", "mean utilization", "%"),
        ("peak_percent", "peak", "%"),
        ("peak_memory_used_mib", "peak memory", " MiB"),
    ];
    let known: Vec<_> = figures
        .iter()
        .filter_map(|(field, label, unit)| Some(format!("{label} {:.0}{unit}", gpu[field].as_f64()?)))
        .collect();
    format!(
        "GPU {name}: {}",
        if known.is_empty() { "no utilization or memory in the log".into() } else { known.join(", ") }
    )
}
