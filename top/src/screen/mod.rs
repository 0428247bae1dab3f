//! The screen: how its rows are shared out, and what becomes of it without colour or Unicode.

mod alerts;
mod chart;
mod frame;
mod gpus;
mod parts;
mod processes;
mod table;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use unicode_width::UnicodeWidthStr;

use self::parts::put;
use crate::app::App;

/// The heading and the line of keys.
const FRAME_ROWS: u16 = 2;
/// The host's line, and the headings of the GPUs and of the processes.
const FIXED_ROWS: u16 = 3;
const SMALLEST_CHART: u16 = 4;
const PRINTED_CHART: u16 = 6;
const LARGEST_CHARTS: u16 = 21;
/// No terminal is wider, and a series has a limit on its points.
const MOST_COLUMNS: u16 = 1000;

/// How many steps the large charts have in a terminal of this width.
pub(crate) fn chart_columns(width: u16) -> u16 {
    width.min(MOST_COLUMNS).saturating_sub(chart::GUTTER)
}

pub(crate) fn page_rows(height: u16) -> usize {
    height.saturating_sub(FRAME_ROWS).into()
}

pub(crate) fn draw(app: &App, buffer: &mut Buffer) {
    let mut rest = Rect { width: buffer.area.width.min(MOST_COLUMNS), ..buffer.area };
    frame::heading(app, take(&mut rest, 1), buffer);
    let body_rows = rest.height.saturating_sub(1);
    let body = take(&mut rest, body_rows);
    match app.view.page {
        Some((_, first)) => page(app, first, body, buffer),
        None => main_screen(app, body, buffer),
    }
    frame::keys(app, body.height, rest, buffer);
    simplify(app, buffer);
}

/// The main screen with all its rows, and without the keys.
pub(crate) fn printed(app: &App) -> String {
    let wanted = Heights::wanted(app, alerts::lines(app, app.columns).len());
    let rows = [1, FIXED_ROWS, wanted.gpus, PRINTED_CHART, wanted.alerts, wanted.processes];
    let mut rest = Rect::new(0, 0, app.columns.min(MOST_COLUMNS), rows.into_iter().fold(0, u16::saturating_add));
    let mut buffer = Buffer::empty(rest);
    frame::heading(app, take(&mut rest, 1), &mut buffer);
    main_screen(app, rest, &mut buffer);
    simplify(app, &mut buffer);
    format!("{}\n", text_of(&buffer).trim_end())
}

pub(crate) fn text_of(buffer: &Buffer) -> String {
    let line = |cells: &[ratatui::buffer::Cell]| {
        let mut line = String::new();
        let mut column = 0;
        while let Some(cell) = cells.get(column) {
            line += cell.symbol();
            column += cell.symbol().width().max(1);
        }
        format!("{}\n", line.trim_end())
    };
    buffer.content.chunks(buffer.area.width.max(1).into()).map(line).collect()
}

/// Cuts up to `rows` off the top of `rest`.
fn take(rest: &mut Rect, rows: u16) -> Rect {
    let top = Rect { height: rows.min(rest.height), ..*rest };
    *rest = Rect { y: top.bottom(), height: rest.height - top.height, ..*rest };
    top
}

fn page(app: &App, first: usize, area: Rect, buffer: &mut Buffer) {
    let Some(text) = app.page_text() else { return put(Line::from("Asking…").dim(), area, buffer) };
    // An error is one long line.
    let lines = text.lines().flat_map(|line| parts::wrapped(line, area.width)).skip(first);
    lines.zip(area.rows()).for_each(|(line, row)| put(Line::from(line), row, buffer));
}

fn main_screen(app: &App, mut rest: Rect, buffer: &mut Buffer) {
    let alerts = alerts::lines(app, rest.width);
    let heights = Heights::wanted(app, alerts.len()).within(rest.height.saturating_sub(FIXED_ROWS));
    frame::host(app, take(&mut rest, 1), buffer);
    gpus::draw(app, take(&mut rest, heights.gpus.saturating_add(1)), buffer);
    chart::draw(app, take(&mut rest, heights.charts), buffer);
    alerts::draw(alerts, take(&mut rest, heights.alerts), buffer);
    processes::draw(app, rest, buffer);
}

/// The rows of each part, without its heading.
#[derive(Default)]
struct Heights {
    gpus: u16,
    charts: u16,
    alerts: u16,
    processes: u16,
}

impl Heights {
    fn wanted(app: &App, alerts: usize) -> Self {
        let rows = |count: usize| u16::try_from(count.max(1)).unwrap_or(u16::MAX);
        Self {
            gpus: rows(app.devices().len()),
            charts: if app.view.shows_charts && !app.devices().is_empty() { LARGEST_CHARTS } else { 0 },
            alerts: rows(alerts),
            // All of them, so that little moves while a filter is typed.
            processes: rows(app.all_processes().len() + usize::from(processes::narrowing(app, 0).is_some())),
        }
    }

    /// Shares out `rows`, first to what matters most.
    fn within(self, mut rows: u16) -> Self {
        let mut given = Self::default();
        let mut grow = |part: &mut u16, to: u16, least: u16| {
            let more = to.saturating_sub(*part).min(rows);
            if *part + more >= least {
                *part += more;
                rows -= more;
            }
        };
        grow(&mut given.gpus, self.gpus.min(4), 0);
        grow(&mut given.alerts, 1, 0);
        grow(&mut given.processes, self.processes.min(3), 0);
        grow(&mut given.gpus, self.gpus.min(8), 0);
        grow(&mut given.charts, self.charts.min(SMALLEST_CHART), SMALLEST_CHART);
        grow(&mut given.alerts, self.alerts.min(2), 0);
        grow(&mut given.processes, self.processes.min(5), 0);
        grow(&mut given.gpus, self.gpus.min(16), 0);
        grow(&mut given.charts, self.charts.min(PRINTED_CHART), SMALLEST_CHART);
        grow(&mut given.alerts, self.alerts.min(6), 0);
        grow(&mut given.processes, self.processes.min(16), 0);
        grow(&mut given.gpus, self.gpus, 0);
        grow(&mut given.alerts, self.alerts, 0);
        grow(&mut given.processes, self.processes, 0);
        grow(&mut given.charts, self.charts, SMALLEST_CHART);
        given
    }
}

/// Nothing is said by colour alone, so it can simply be left out.
fn simplify(app: &App, buffer: &mut Buffer) {
    if !app.options.colour {
        buffer.content.iter_mut().for_each(|cell| _ = cell.set_fg(Color::Reset).set_bg(Color::Reset));
    }
    if app.options.ascii {
        for cell in buffer.content.iter_mut().filter(|cell| !cell.symbol().is_ascii()) {
            cell.set_char(match cell.symbol() {
                "▁" | "▂" => '_',
                "▃" | "▄" | "─" => '-',
                "▅" | "▆" => '=',
                "▇" | "█" | "▉" | "▊" | "▋" | "▌" => '#',
                "▍" | "▎" | "▏" | "│" | "└" => '|',
                "·" => '.',
                "…" => '~',
                "▲" | "↑" => '^',
                "▼" | "↓" => 'v',
                "←" => '<',
                "→" => '>',
                "×" => 'x',
                "°" => ' ',
                _ => '?',
            });
        }
    }
}
