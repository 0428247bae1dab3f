//! One row's cells as its time, its GPU and its readings or its process.

use gpulore_model::Metric;
use gpulore_model::text::{bounded, quoted};
use gpulore_model::time::SECOND_MS;
use smallvec::SmallVec;

use super::cells::{self, Unreadable};
use super::layout::{Column, Layout};
use super::names::{Role, Word};
use crate::gpus::GpuCells;
use crate::spool::{ProcessRow, program_name};
use crate::stamp::{self, Clock, Stamp, Zone};

#[derive(Default)]
pub struct Row<'a> {
    pub stamp: Option<Stamp>,
    pub gpu: GpuCells<'a>,
    /// In the order of the layout's readings.
    pub readings: SmallVec<[Reading; 8]>,
    /// From the columns that hold one bit each.
    pub throttle_mask: Option<u64>,
    pub process: Option<Box<ProcessRow>>,
    pub last_cell: &'a str,
}

#[derive(Clone, Copy)]
pub struct Reading {
    column: u32,
    pub metric: Metric,
    /// In the metric's unit.
    pub value: f64,
}

impl Reading {
    /// The position of the column that gave it.
    pub fn column(&self) -> usize {
        self.column as usize
    }
}

/// The error says why the row is skipped.
pub fn parse<'a>(layout: &Layout, cells: &[&'a str]) -> Result<Row<'a>, String> {
    let mut row = Row::default();
    parse_into(layout, cells, &mut row).map(|()| row)
}

/// `row` must be a new one.
pub fn parse_into<'a>(layout: &Layout, cells: &[&'a str], row: &mut Row<'a>) -> Result<(), String> {
    row.process = layout.lists_processes.then(Box::default);
    row.last_cell = cells.last().copied().unwrap_or_default();
    let mut date = None;
    for (column, &cell) in layout.columns.iter().zip(cells) {
        let unreadable = |Unreadable| not_a_value(cell, column);
        let not_a_time = || format!("{} is not a time such as 2026/03/01 14:05:09.123", quoted(cell));
        let text = || cells::text(if layout.is_export { cells::unguarded(cell) } else { cell });
        match (column.role, &mut row.process) {
            (Role::Metric { .. }, _) => {}
            (Role::Stamp | Role::Date | Role::TimeOfDay, _) => match (column.role, stamp::parse(cell)) {
                (Role::Date, Some(Stamp::Dated(day, _))) => date = Some(day),
                (Role::TimeOfDay, Some(Stamp::TimeOfDay(clock))) => {
                    row.stamp = Some(Stamp::TimeOfDay(in_zone(clock, column)))
                }
                (Role::Stamp, Some(Stamp::Dated(day, clock))) => {
                    row.stamp = Some(Stamp::Dated(day, in_zone(clock, column)))
                }
                (Role::Stamp, stamp @ Some(Stamp::Unix { .. })) => row.stamp = stamp,
                _ => return Err(not_a_time()),
            },
            (Role::Elapsed, _) if cell.contains(':') => {
                let resolution_ms =
                    if cell.rsplit(':').next().is_some_and(|seconds| seconds.len() > 2) { 1 } else { SECOND_MS };
                row.stamp =
                    Some(Stamp::Elapsed { ms: stamp::duration_ms(cell).ok_or_else(not_a_time)?, resolution_ms });
            }
            (Role::Elapsed, _) => {
                let written = cells::written(cell).ok_or_else(not_a_time)?;
                let number = column.notation.number(written.number, written.mark).map_err(unreadable)?;
                let ms = column.notation.bare.apply(number).round() as i64;
                row.stamp = Some(Stamp::Elapsed { ms, resolution_ms: layout.elapsed_resolution_ms });
            }
            (Role::Host, _) => row.gpu.host = text(),
            (Role::Index, _) => row.gpu.index = cells::whole_number(cell).map_err(unreadable)?,
            (Role::Uuid, _) => row.gpu.uuid = text(),
            (Role::BusId, _) => row.gpu.bus_id = text(),
            (Role::GpuName, _) => row.gpu.name = text(),
            (Role::Serial, _) => row.gpu.serial = text(),
            (Role::Driver, _) => row.gpu.driver = text(),
            (Role::ThrottleReason(bit), _) => {
                if let Some(is_active) = cells::flag(cell) {
                    row.throttle_mask = Some(row.throttle_mask.unwrap_or(0) | if is_active { bit } else { 0 });
                }
            }
            (Role::Pid, Some(process)) => {
                process.pid = cells::whole_number(cell).and_then(|pid| pid.ok_or(Unreadable)).map_err(unreadable)?;
            }
            (Role::ProcessName, Some(process)) => process.name = text().map(program_name),
            (Role::User, Some(process)) => process.user = text().map(bounded),
            (Role::ProcessMemory, Some(_)) => {
                let mib = column.notation.value(cell, Metric::MemoryUsed).map_err(unreadable)?;
                row.readings.extend(mib.map(|value| Reading { column: 0, metric: Metric::MemoryUsed, value }));
            }
            _ => {}
        }
    }
    if let (Some(date), Some(Stamp::TimeOfDay(clock))) = (date, row.stamp) {
        row.stamp = Some(Stamp::Dated(date, clock));
    }
    for &position in &layout.readings {
        let column = &layout.columns[position];
        let Role::Metric { metric, .. } = column.role else { continue };
        let value = column.notation.value(cells[position], metric).map_err(|_| not_a_value(cells[position], column))?;
        let is_given = row
            .readings
            .last()
            .is_some_and(|last| last.metric == metric && layout.columns[last.column()].gpu == column.gpu);
        if let Some(value) = value.filter(|_| !is_given) {
            row.readings.push(Reading { column: position as u32, metric, value });
        }
    }
    Ok(())
}

/// A heading such as `time_utc` gives the zone that its cells lack.
fn in_zone(clock: Clock, column: &Column) -> Clock {
    let is_utc = clock.zone == Zone::Local && column.words.has(Word::Utc);
    if is_utc { Clock { zone: Zone::MinutesFromUtc(0), ..clock } } else { clock }
}

fn not_a_value(cell: &str, column: &Column) -> String {
    let is_ambiguous = cells::written(cell).is_some_and(|written| matches!(written.mark, cells::Mark::Ambiguous(_)));
    let hint = if is_ambiguous { "; write numbers like 1234.5, without separators of thousands" } else { "" };
    format!("{} is not a value of {}{hint}", quoted(cell), column.name)
}
