//! What is wrong at the moment that is shown: the event that was jumped to, the findings, and what was not observed.

use gpulore_model::exported::word;
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Severity, Timestamp};
use gpulore_query::answer::{Envelope, GpuName};
use gpulore_query::questions::diagnose;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::parts::{put, severity_colour, time_of_day, wrapped};
use crate::app::App;

/// A finding of one instant, such as a job that ran out of memory, is shown for this long.
const SHORTEST_SHOWN_MS: i64 = 5 * MINUTE_MS;

/// The most urgent first.
pub(super) fn lines(app: &App, width: u16) -> Vec<Line<'static>> {
    let paragraph = |text: &str| {
        wrapped(text, width.saturating_sub(1)).into_iter().map(|line| format!(" {line}")).collect::<Vec<_>>()
    };
    let mut lines = Vec::new();
    if let Some(event) = &app.view.event {
        let text = format!("Event at {}{}: {}", time_of_day(event.at), place(app, &event.gpu), event.description());
        lines.extend(
            paragraph(&text).into_iter().map(|line| Line::from(line).fg(severity_colour(event.severity)).bold()),
        );
    }
    let Some(moment) = &app.moment else { return lines };
    if let Err(error) = &moment.gpus {
        let recorded = app
            .recorded
            .map(|all| format!("Press a for what is recorded: {} to {}.", all.start.to_local(), all.end.to_local()));
        lines.extend(recorded.iter().flat_map(|text| paragraph(text)).map(|line| Line::from(line).bold()));
        lines.extend(paragraph(&error.message).into_iter().map(|line| Line::from(line).red()));
    }
    let findings: Vec<Line> = holding(app).map(|(finding, since)| finding_line(app, finding, since)).collect();
    let all_is_well = (findings.is_empty() && lines.is_empty()).then(|| without_findings(app)).flatten();
    lines.extend(findings);
    let mut notes: Vec<&String> = moment.gpus.iter().flat_map(caveats).collect();
    let of_processes: Vec<_> = moment.processes.iter().flat_map(caveats).filter(|note| !notes.contains(note)).collect();
    notes.extend(of_processes);
    lines.extend(notes.into_iter().flat_map(|note| paragraph(note)).map(|line| Line::from(line).yellow()));
    lines.extend(all_is_well.map(|text| Line::from(format!(" {text}")).dim()));
    lines
}

pub(super) fn draw(lines: Vec<Line>, area: Rect, buffer: &mut Buffer) {
    let left_out = lines.len().saturating_sub(area.height.into());
    for (line, mut row) in lines.into_iter().zip(area.rows()) {
        if left_out > 0 && row.bottom() == area.bottom() {
            let more = Line::from(format!(" +{left_out} more (f)")).bold().right_aligned();
            let width = more.width() as u16;
            put(more, row, buffer);
            row.width = row.width.saturating_sub(width);
        }
        put(line, row, buffer);
    }
}

fn caveats<T>(answer: &Envelope<T>) -> &[String] {
    if answer.complete { &[] } else { &answer.notes }
}

/// ` on GPU 3`, with its host where there are several.
fn place(app: &App, gpu: &GpuName) -> String {
    let host = gpu.host.clone().filter(|_| app.only_host().is_none());
    let parts: Vec<String> = [gpu.short().map(|gpu| format!("GPU {gpu}")), host].into_iter().flatten().collect();
    if parts.is_empty() { String::new() } else { format!(" on {}", parts.join(" of ")) }
}

/// The findings that hold at the moment, each with the start of its episode.
pub(super) fn holding(app: &App) -> impl Iterator<Item = (&diagnose::Row, Timestamp)> {
    let at = app.shown_at().unwrap_or(app.view.timeline.now);
    let is_live = app.shown_at().is_none();
    let holds = move |(since, end): &(Timestamp, Option<Timestamp>)| {
        *since <= at && end.is_none_or(|end| at < end || (end == *since && at < end + SHORTEST_SHOWN_MS))
    };
    let answer = app.findings().and_then(|findings| findings.as_ref().ok());
    answer.into_iter().flat_map(|answer| &answer.findings.items).filter_map(move |finding| {
        let earlier = finding.episodes.iter().map(|episode| (episode.since, episode.ended_at));
        let held = [(finding.since, finding.ended_at)].into_iter().chain(earlier).find(holds).map(|(since, _)| since);
        // Another machine's clock may be ahead.
        Some((finding, held.or((finding.active && is_live).then_some(finding.since))?))
    })
}

fn finding_line(app: &App, finding: &diagnose::Row, since: Timestamp) -> Line<'static> {
    // The summary tells of the latest episode alone.
    let text = if since == finding.since {
        finding.summary.clone()
    } else {
        format!("{} since {}", finding.kind.title(), time_of_day(since))
    };
    let names_its_place = text.starts_with("GPU ") && app.only_host().is_some();
    let place = if names_its_place { String::new() } else { place(app, &finding.gpu) };
    let label = format!(" {}{place}:", word(finding.severity).to_uppercase());
    let label = label.fg(severity_colour(finding.severity));
    let label = if finding.severity > Severity::Info { label.bold() } else { label };
    Line::from(vec![label, format!(" {text}").into()])
}

/// Nothing is called well that was not observed and checked.
fn without_findings(app: &App) -> Option<String> {
    let is_observed = app.moment.as_ref()?.gpus.as_ref().is_ok_and(|gpus| gpus.ok_count > 0 && gpus.complete);
    match app.findings() {
        Some(Err(error)) => Some(format!("Findings are not known: {error}")),
        _ if !is_observed => None,
        None => Some("Checking for findings…".into()),
        Some(Ok(answer)) if answer.skipped.is_empty() => Some("No active finding.".into()),
        Some(Ok(_)) => Some("No active finding, but some checks could not run (f).".into()),
    }
}
