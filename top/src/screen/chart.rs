//! The large charts, over one axis of time that has the events and the moment that is shown.

use gpulore_model::time::{DAY_MS, MINUTE_MS, format_duration_ms};
use gpulore_model::{Severity, Steps, Timestamp, Window};
use gpulore_query::questions::gpus::Device;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;

use super::parts::{GAP, gib, put, rising, severity_colour, time_of_day};
use super::take;
use crate::app::App;
use crate::charts::{Charted, Curve};

/// The columns at the left that hold the scale.
pub(super) const GUTTER: u16 = 8;
const ROWS_FOR_TWO: u16 = 9;
/// About how many columns lie between two times on the axis.
const LABELS_APART: usize = 16;

pub(super) fn draw(app: &App, mut area: Rect, buffer: &mut Buffer) {
    if area.height < 2 || area.width <= GUTTER {
        return;
    }
    let charted = app.view.charted;
    let rows = area.height - 1;
    let second_rows = if area.height >= ROWS_FOR_TWO { rows / 2 } else { 0 };
    panel(app, charted, take(&mut area, rows - second_rows), buffer);
    if second_rows > 0 {
        panel(app, charted.companion(), take(&mut area, second_rows), buffer);
    }
    axis(app, area, buffer);
}

pub(super) fn colour_of(charted: Charted) -> Color {
    match charted {
        Charted::Utilization | Charted::HostCpu => Color::Green,
        Charted::Memory => Color::Cyan,
        Charted::Power | Charted::Temperature => Color::Magenta,
    }
}

/// The value that fills a chart.
pub(super) fn top_of(charted: Charted, devices: &[&Device], values: &[Option<f64>]) -> f64 {
    let limits = devices.iter().filter_map(|device| charted.limit(device));
    limits.chain(values.iter().flatten().copied()).fold(1.0, f64::max)
}

fn with_unit(charted: Charted, value: f64) -> String {
    match charted {
        Charted::Utilization | Charted::HostCpu => format!("{value:.0}%"),
        Charted::Memory => format!("{}GiB", gib(value)),
        Charted::Power => format!("{value:.0}W"),
        Charted::Temperature => format!("{value:.0}°C"),
    }
}

fn column_of(steps: Steps, at: Timestamp) -> Option<u16> {
    steps.window.contains(at).then(|| steps.index_of(at) as u16)
}

/// A title, and the bars below it.
fn panel(app: &App, charted: Charted, mut area: Rect, buffer: &mut Buffer) {
    let steps = app.view.timeline.steps();
    let chosen = app.chosen_place().map(|place| &app.devices()[place]);
    let devices: Vec<&Device> = chosen.map_or_else(|| app.devices().iter().collect(), |device| vec![device]);
    let title_row = take(&mut area, 1);
    let mut title = Line::from(format!(" {}", charted.title()).bold());
    let Curve { values, series } = match &app.charts {
        Some(Ok(charts)) => charts.curve(charted, &devices, steps.window, steps.count() as u16),
        not_there => {
            title.extend(not_there.iter().filter_map(|charts| Some(format!(": {}", charts.as_ref().err()?).dim())));
            return put(title, title_row, buffer);
        }
    };
    let how = if charted.shows_peaks() { "highest" } else { "mean" };
    title.push_span(match (charted, chosen) {
        _ if values.iter().all(Option::is_none) => " has no sample in this time".into(),
        (Charted::HostCpu, _) if series > 1 => format!(", {how} of {series} hosts"),
        (Charted::HostCpu, _) => " of the host".into(),
        (_, None) if devices.iter().any(|device| device.gpu.mig.is_some()) => format!(", {how} of {series} devices"),
        (_, None) if devices.len() != 1 => format!(", {how} of {series} GPU{}", if series == 1 { "" } else { "s" }),
        _ => devices
            .first()
            .and_then(|device| device.gpu.short())
            .map(|gpu| format!(" of GPU {gpu}"))
            .unwrap_or_default(),
    });
    title.push_span(format!(", {} a column", format_duration_ms(steps.step_ms)).dim());
    put(title, title_row, buffer);

    let top = top_of(charted, &devices, &values);
    let gutter = Rect { width: GUTTER - 1, ..area };
    let scale = [(gutter.rows().next_back(), "0".into()), (gutter.rows().next(), with_unit(charted, top))];
    for (row, label) in scale {
        put(Line::from(label).dim().right_aligned(), row.unwrap_or_default(), buffer);
    }
    let cursor = app.shown_at().and_then(|at| column_of(steps, at));
    for (x, value) in (area.x + GUTTER..area.right()).zip(values) {
        let is_shown = cursor == Some(x - area.x - GUTTER);
        for (row, y) in (0..).zip((area.top()..area.bottom()).rev()) {
            let (symbol, colour) = match value.and_then(|value| rising(value / top, row, area.height)) {
                Some(bar) => (bar, colour_of(charted)),
                None if is_shown => ("│", Color::Yellow),
                None if row == 0 => (GAP, Color::DarkGray),
                None => continue,
            };
            buffer[(x, y)].set_symbol(symbol).set_fg(if is_shown { Color::Yellow } else { colour });
        }
    }
}

/// Round times, a mark for each event, and an arrow at the moment.
fn axis(app: &App, area: Rect, buffer: &mut Buffer) {
    let steps = app.view.timeline.steps();
    let rule = ('─', Style::new().dark_gray());
    let mut cells = vec![rule; steps.count()];
    let mut events: Vec<_> = app.events.iter().collect();
    events.sort_by_key(|event| event.severity);
    for (column, event) in events.into_iter().filter_map(|event| Some((column_of(steps, event.at)?, event))) {
        let mark = if event.severity == Severity::Info { '*' } else { '!' };
        cells[usize::from(column)] = (mark, Style::new().fg(severity_colour(event.severity)).bold());
    }
    if let Some(column) = app.shown_at().and_then(|at| column_of(steps, at)) {
        cells[usize::from(column)] = ('▲', Style::new().yellow().bold());
    }
    let apart_ms = Steps::round(steps.window, steps.count() / LABELS_APART, steps.step_ms).step_ms;
    let first = steps.window.start.ceil(apart_ms);
    let times = (0..).map(|count| first + count * apart_ms).take_while(|&at| at < steps.window.end);
    for at in times {
        let label = format!("└{}", label(at, steps.window, apart_ms));
        let place = cells.get_mut(steps.index_of(at)..steps.index_of(at) + label.chars().count());
        // A time gives way to the marks.
        if let Some(place) = place.filter(|place| place.iter().all(|cell| *cell == rule)) {
            place.iter_mut().zip(label.chars()).for_each(|(cell, c)| *cell = (c, Style::new().dim()));
        }
    }
    for (x, (symbol, style)) in (area.x + GUTTER..area.right()).zip(cells) {
        buffer[(x, area.y)].set_char(symbol).set_style(style);
    }
}

/// `14:05:30`, `14:05` or `03-01 14:05`.
fn label(at: Timestamp, window: Window, apart_ms: i64) -> String {
    let without_seconds = |text: &str| text.rsplit_once(':').unwrap_or_default().0.to_owned();
    if window.length_ms() > DAY_MS {
        return without_seconds(at.to_local().split_once('-').unwrap_or_default().1);
    }
    if apart_ms >= MINUTE_MS { without_seconds(&time_of_day(at)) } else { time_of_day(at) }
}
