//! The table of processes.

use gpulore_model::exported::word;
use gpulore_query::questions::processes::Row;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;

use super::parts::{known, put};
use super::table::{Column, Table};
use crate::app::App;
use crate::processes::Sort;

pub(super) fn draw(app: &App, mut area: Rect, buffer: &mut Buffer) {
    let rows = app.processes();
    let selected = app.view.processes.selected_place(&rows);
    let style_of = |place: usize| {
        let is_own = app.options.user.is_some() && rows[place].process.labels.user == app.options.user;
        let style = if is_own { Style::new().bold() } else { Style::new() };
        if place == selected { style.cyan() } else { style }
    };
    let narrowing = narrowing(app, rows.len());
    // The line that says so is never the one that is left out.
    let table_rows = area.height - u16::from(narrowing.is_some() && area.height > 1);
    let table = super::take(&mut area, table_rows.min((rows.len() as u16).saturating_add(1)));
    Table { columns: columns(app, &rows), rows: rows.len(), selected: Some(selected) }.draw(table, buffer, style_of);
    let remark = match app.moment.as_ref().map(|moment| (&moment.gpus, &moment.processes)) {
        Some((Ok(_), Err(error))) => Some(error.message.clone()),
        Some((_, Ok(answer))) if answer.count == 0 => {
            Some(if answer.complete { "No process is on the GPUs." } else { "No process is known." }.into())
        }
        _ => narrowing,
    };
    put(Line::from(format!(" {}", remark.unwrap_or_default())).dim(), area, buffer);
}

/// Says why not all processes are listed.
pub(super) fn narrowing(app: &App, listed: usize) -> Option<String> {
    let view = &app.view.processes;
    let conditions = [
        app.view.gpu.as_ref().map(|_| "on the chosen GPU".to_owned()),
        view.user.as_ref().map(|user| format!("of {user}")),
        Some(view.filter.trim()).filter(|filter| !filter.is_empty()).map(|filter| format!("matching \"{filter}\"")),
    ];
    let conditions: Vec<String> = conditions.into_iter().flatten().collect();
    let all = app.all_processes().len();
    (!conditions.is_empty()).then(|| format!("{listed} of {all} processes, {}. Esc shows all.", conditions.join(", ")))
}

fn columns(app: &App, rows: &[&Row]) -> Vec<Column<'static>> {
    let view = &app.view.processes;
    let column = |heading: &str, sort: Option<Sort>, least: u16, rank: u8, cell: &dyn Fn(&Row) -> Option<String>| {
        let cells: Vec<_> = rows.iter().map(|row| cell(row)).collect();
        let is_sorted_by = sort == Some(view.sort);
        let arrow = if view.sort.descends() != view.is_reversed { "▼" } else { "▲" };
        let heading = format!("{heading}{}", if is_sorted_by { arrow } else { "" });
        let is_worth_showing = rank == 0 || is_sorted_by || cells.iter().any(Option::is_some);
        let column = Column::of_text(heading, least, cells.into_iter().map(known).collect());
        is_worth_showing.then(|| column.rank(if is_sorted_by { 0 } else { rank }))
    };
    let figure = |heading, sort, rank, cell: fn(&Row) -> Option<u64>| {
        column(heading, Some(sort), u16::MAX, rank, &|row| cell(row).map(|number| number.to_string()))
            .map(Column::right)
    };
    let has_graphics = rows.iter().any(|row| row.process.r#type != "compute");
    let columns = [
        column("HOST", None, 12, 1, &|row| Some(row.process.host.clone()).filter(|_| app.only_host().is_none())),
        column("GPU", Some(Sort::Gpu), 12, 0, &|row| gpu_label(app, row)),
        figure("PID", Sort::Pid, 0, |row| Some(row.process.pid.into())),
        column("USER", Some(Sort::User), 8, 0, &|row| row.process.labels.user.clone()),
        figure("MEM MiB", Sort::Memory, 0, |row| row.memory_used_mib.map(Into::into)),
        figure("SM %", Sort::Sm, 3, |row| row.sm_utilization_percent.map(Into::into)),
        figure("RAM MiB", Sort::Rss, 4, |row| row.rss_mib),
        column("STATE", None, 8, 5, &|row| row.state.map(word)),
        column("TYPE", None, 8, 6, &|row| Some(row.process.r#type.clone()).filter(|_| has_graphics)),
        column("JOB", Some(Sort::Job), 16, 2, &|row| Some(row.process.job_id.clone())),
        column("PROGRAM", None, 20, 0, &|row| row.process.program()),
    ];
    columns.into_iter().flatten().collect()
}

/// As in the table of GPUs.
fn gpu_label(app: &App, Row { process, .. }: &Row) -> Option<String> {
    let instance = process.labels.mig_uuid.as_ref();
    let instance = instance.and_then(|uuid| app.devices().iter().find(|device| device.gpu.uuid.as_ref() == Some(uuid)));
    instance.map_or(process.gpu_index.map(|index| index.to_string()), |device| device.gpu.short())
}
