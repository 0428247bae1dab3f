//! A row for each GPU or MIG instance, with its bars and a small chart.

use gpulore_model::exported::word;
use gpulore_model::time::format_duration_ms;
use gpulore_model::{FindingKind, GpuStatus, Timestamp};
use gpulore_query::questions::gpus::Device;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};

use super::alerts::holding;
use super::chart::{colour_of, top_of};
use super::parts::{GAP, UNKNOWN, gib, known, meter, put, rising, strain_colour, time_of_day};
use super::table::{Column, Table};
use crate::app::App;
use crate::charts::Charted;
use crate::view::GpuKey;

const PERCENT_WIDTH: u16 = 5;
const GIB_WIDTH: u16 = 10;
const NARROWEST_BAR: u16 = 6;
const WIDEST_BAR: u16 = 24;

pub(super) fn draw(app: &App, mut area: Rect, buffer: &mut Buffer) {
    let devices = app.devices();
    let selected = app.chosen_place();
    let style_of = |row| if selected == Some(row) { Style::new().bold() } else { Style::new() };
    Table { columns: columns(app), rows: devices.len(), selected }.draw(area, buffer, style_of);
    if devices.is_empty() {
        super::take(&mut area, 1);
        put(Line::from(if app.moment.is_none() { " Reading…" } else { " No GPU can be shown." }).dim(), area, buffer);
    }
}

fn columns(app: &App) -> Vec<Column<'_>> {
    let devices = app.devices();
    // A GPU's own readings stand beside its first MIG instance only.
    let physical = move |row: usize| {
        let is_first = row == 0 || GpuKey::physical(&devices[row - 1].gpu) != GpuKey::physical(&devices[row].gpu);
        is_first.then_some(&devices[row])
    };
    let of_physical = move |heading, width, cell: fn(&Device) -> Line<'static>| {
        Column::new(heading, width, move |row, _| physical(row).map(cell).unwrap_or_default()).right()
    };
    let text = |heading, least, cell: fn(&Device) -> Option<String>| {
        let cells: Vec<_> = devices.iter().map(cell).collect();
        cells
            .iter()
            .any(Option::is_some)
            .then(|| Column::of_text(heading, least, cells.into_iter().map(known).collect()))
    };
    let is_known = |field: fn(&Device) -> Option<i64>| devices.iter().any(|device| field(device).is_some());
    let is_mixed = devices.windows(2).any(|pair| pair[0].gpu.name != pair[1].gpu.name && pair[1].gpu.mig.is_none());
    let widest_power = devices.iter().map(|device| power(device).width()).fold(8, usize::max) as u16;
    let utilization =
        Column::new("UTILIZATION", NARROWEST_BAR + PERCENT_WIDTH, |row, width| utilization(app, &devices[row], width));
    let memory = Column::new("MEMORY GiB", NARROWEST_BAR + GIB_WIDTH, |row, width| memory(app, &devices[row], width));
    let columns = [
        text("HOST", 12, |device| device.gpu.host.clone()).filter(|_| app.only_host().is_none()),
        text("GPU", 12, |device| device.gpu.short()),
        text("NAME", if is_mixed { 8 } else { 24 }, |device| device.gpu.model().map(Into::into))
            .map(|column| column.rank(if is_mixed { 3 } else { 6 })),
        Some(of_physical("°C", 3, temperature).rank(2)),
        Some(of_physical("POWER W", widest_power, power).rank(2)),
        is_known(|device| device.fan_speed_percent)
            .then(|| of_physical("FAN %", 5, |device| known(device.fan_speed_percent).into()).rank(5)),
        is_known(|device| device.sm_clock_mhz)
            .then(|| of_physical("MHz", 4, |device| known(device.sm_clock_mhz).into()).rank(5)),
        Some(utilization.up_to(WIDEST_BAR + PERCENT_WIDTH)),
        Some(memory.up_to(WIDEST_BAR + GIB_WIDTH)),
        text("USERS", 12, holders).map(|column| column.rank(4)),
        Some(small_chart(app).up_to(u16::MAX).rank(1)),
    ];
    columns.into_iter().flatten().collect()
}

/// Who is on it, or else the jobs that it is kept for.
fn holders(device: &Device) -> Option<String> {
    [&device.users, &device.allocated_to]
        .into_iter()
        .flatten()
        .find(|names| !names.is_empty())
        .map(|names| names.join(","))
}

fn temperature(device: &Device) -> Line<'static> {
    let colour = device.temperature_celsius.map(|celsius| strain_colour(celsius as f64, 80.0, 87.0));
    Line::from(known(device.temperature_celsius)).fg(colour.filter(|colour| *colour != Color::Cyan).unwrap_or_default())
}

fn power(device: &Device) -> Line<'static> {
    let limit = device.power_limit_watts.map(|watts| format!("/{watts}").dim());
    [Span::from(known(device.power_draw_watts))].into_iter().chain(limit).collect()
}

/// Its status, and since when it has had no reading. A past moment has only `unobserved`, and the findings say why.
fn status(app: &App, device: &Device) -> (GpuStatus, Option<Timestamp>) {
    let mut own = holding(app).filter(|(finding, _)| GpuKey::of(&finding.gpu) == GpuKey::physical(&device.gpu));
    let cause = own.find_map(|(finding, since)| match finding.kind {
        FindingKind::GpuLost => Some((GpuStatus::Lost, Some(since))),
        FindingKind::GpuUnresponsive => Some((GpuStatus::Stale, Some(since))),
        _ => None,
    });
    cause.filter(|_| device.status == GpuStatus::Unobserved).unwrap_or((device.status, device.last_seen))
}

fn utilization(app: &App, device: &Device, width: u16) -> Line<'static> {
    let (status, _) = status(app, device);
    match status {
        GpuStatus::Ok => {
            // The driver has no utilization for a MIG instance, only the activity of its multiprocessors.
            let percent = device.gpu_utilization_percent.or(device.sm_active_percent);
            let mut line =
                Line::from(meter(percent.map(|all| all as f64 / 100.0), width - PERCENT_WIDTH, Color::Green));
            line.push_span(format!(" {:>4}", known(percent.map(|percent| format!("{percent}%")))));
            line
        }
        GpuStatus::Lost | GpuStatus::Missing | GpuStatus::Stale => {
            format!(" {} ", word(status).to_uppercase()).red().reversed().bold().into()
        }
        other => word(other).dim().into(),
    }
}

fn memory(app: &App, device: &Device, width: u16) -> Line<'static> {
    if device.status != GpuStatus::Ok {
        return status(app, device).1.map(|at| format!("since {}", time_of_day(at)).into()).unwrap_or_default();
    }
    let [used, total] = [device.memory_used_mib, device.memory_total_mib].map(|mib| mib.map(|mib| mib as f64));
    let share = used.zip(total).map(|(used, total)| used / total);
    let mut line = Line::from(meter(share, width - GIB_WIDTH, strain_colour(share.unwrap_or(0.0), 0.85, 0.95)));
    line.push_span(format!(" {:>4}", used.map_or(UNKNOWN.into(), gib)));
    line.extend(total.map(|mib| format!("/{}", gib(mib)).dim()));
    line
}

fn small_chart(app: &App) -> Column<'_> {
    let charted = Some(app.view.charted).filter(|charted| *charted != Charted::HostCpu).unwrap_or(Charted::Utilization);
    let window = app.view.timeline.steps().window;
    let heading = format!("{}, {}", charted.title().to_uppercase(), format_duration_ms(window.length_ms()));
    Column::new(heading, 19, move |row, width| {
        let Some(Ok(charts)) = &app.charts else { return Line::default() };
        let device = [&app.devices()[row]];
        let values = charts.curve(charted, &device, window, width).values;
        let top = top_of(charted, &device, &values);
        let shown = app.shown_at().filter(|&at| window.contains(at));
        let cursor = shown.map(|at| ((at - window.start) * i64::from(width) / window.length_ms()) as usize);
        let bar = |(column, value): (usize, &Option<f64>)| {
            let bar = value
                .and_then(|value| rising(value / top, 0, 1))
                .map_or(GAP.dark_gray(), |bar| bar.fg(colour_of(charted)));
            if cursor == Some(column) { bar.yellow() } else { bar }
        };
        values.iter().enumerate().map(bar).collect()
    })
}
