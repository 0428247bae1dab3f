//! The small things that the screen is made of: lines, bars and figures.

use std::borrow::Cow;
use std::fmt::Display;

use gpulore_model::text::{inert, is_inert};
use gpulore_model::{Severity, Timestamp};
use ratatui::buffer::Buffer;
use ratatui::layout::{Alignment, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::symbols::{bar, block};
use ratatui::text::{Line, Span};

pub(super) const UNKNOWN: &str = "-";
/// Stands where there is no sample. The lowest bar stands for 0.
pub(super) const GAP: &str = "·";
/// From one eighth to a whole cell.
const RISING: [&str; 8] = [
    bar::ONE_EIGHTH,
    bar::ONE_QUARTER,
    bar::THREE_EIGHTHS,
    bar::HALF,
    bar::FIVE_EIGHTHS,
    bar::THREE_QUARTERS,
    bar::SEVEN_EIGHTHS,
    bar::FULL,
];
/// From nothing to seven eighths.
const WIDENING: [&str; 8] = [
    "",
    block::ONE_EIGHTH,
    block::ONE_QUARTER,
    block::THREE_EIGHTHS,
    block::HALF,
    block::FIVE_EIGHTHS,
    block::THREE_QUARTERS,
    block::SEVEN_EIGHTHS,
];

/// Writes the first row of `area`. All text comes through here, so that is where other people's is made inert.
pub(super) fn put(mut line: Line, area: Rect, buffer: &mut Buffer) {
    if area.is_empty() {
        return;
    }
    for span in line.spans.iter_mut().filter(|span| !span.content.chars().all(is_inert)) {
        span.content = inert(&span.content).into();
    }
    match usize::from(area.width).checked_sub(line.width()) {
        Some(spare) => {
            let indent = if line.alignment == Some(Alignment::Right) { spare as u16 } else { 0 };
            buffer.set_line(area.x + indent, area.y, &line, area.width - indent);
        }
        None => {
            let (end, _) = buffer.set_line(area.x, area.y, &line, area.width - 1);
            buffer.set_stringn(end, area.y, "…", 1, line.style);
        }
    }
}

pub(super) fn wrapped(text: &str, width: u16) -> Vec<Cow<'_, str>> {
    textwrap::wrap(text, usize::from(width.max(1)))
}

pub(super) fn known(value: Option<impl Display>) -> String {
    value.map_or(UNKNOWN.into(), |value| value.to_string())
}

/// `58.6`, or from 100 up `141`.
pub(super) fn gib(mib: f64) -> String {
    let gib = mib / 1024.0;
    if gib < 99.95 { format!("{gib:.1}") } else { format!("{gib:.0}") }
}

/// `14:05:09`.
pub(super) fn time_of_day(at: Timestamp) -> String {
    at.to_local().rsplit(' ').next().unwrap_or_default().into()
}

/// A bar that is `share` full.
pub(super) fn meter(share: Option<f64>, width: u16, colour: Color) -> Vec<Span<'static>> {
    let width = usize::from(width);
    let Some(share) = share.filter(|share| share.is_finite()) else { return vec![" ".repeat(width).into()] };
    let eighths = (share.clamp(0.0, 1.0) * 8.0 * width as f64).ceil() as usize;
    let filled = block::FULL.repeat(eighths / 8) + WIDENING[eighths % 8];
    vec![filled.fg(colour), "─".repeat(width - eighths.div_ceil(8)).dark_gray()]
}

/// The part in `row`, counted from the bottom, of a bar that fills `share` of `rows`.
pub(super) fn rising(share: f64, row: u16, rows: u16) -> Option<&'static str> {
    let eighths = ((share.clamp(0.0, 1.0) * 8.0 * f64::from(rows)).round() as usize).max(1);
    eighths.checked_sub(8 * usize::from(row) + 1).map(|above| RISING[above.min(7)])
}

/// For what is better low, such as memory and heat.
pub(super) fn strain_colour(value: f64, high: f64, too_high: f64) -> Color {
    match value {
        _ if value >= too_high => Color::Red,
        _ if value >= high => Color::Yellow,
        _ => Color::Cyan,
    }
}

pub(super) fn severity_colour(severity: Severity) -> Color {
    match severity {
        Severity::Critical => Color::Red,
        Severity::Warning => Color::Yellow,
        Severity::Info => Color::Cyan,
    }
}
