//! One line's cells as a row.

use gpulore_model::text::{bounded, quoted};
use gpulore_model::time::{TimeError, parse_stamp};
use gpulore_model::{Metric, Timestamp};

use super::cells::{self, Unreadable};
use super::columns::{Layout, Role};
use super::gpus::GpuCells;
use super::spool::{Content, ProcessRow};

/// September 2001. The tail of a torn timestamp reads as Unix seconds, long before any GPU that can be logged.
const EARLIEST: Timestamp = Timestamp(1_000_000_000_000);

/// When a row was written. In the hour that the clocks repeat, it is `at` or `repeated_after_ms` later.
#[derive(Clone, Copy)]
pub struct RowTime {
    pub at: Timestamp,
    pub repeated_after_ms: Option<i64>,
}

pub struct ParsedRow<'a> {
    pub time: RowTime,
    pub gpu: GpuCells<'a>,
    pub content: Content,
    pub rejected_samples: u64,
    /// The positions of the columns that gave a value.
    pub sources: Vec<usize>,
}

pub enum RowError {
    /// The row is skipped, for this reason.
    Torn(String),
    /// The time does not exist here, so the whole log was written in another zone.
    OtherZone(String),
}

/// Makes `cells` as many as the columns. nvidia-smi quotes nothing, so a name with commas comes in pieces, which
/// are put together in `joined`.
pub fn fit<'a>(layout: &Layout, cells: &mut Vec<&'a str>, separator: u8, joined: &'a mut String) -> Result<(), String> {
    let width = layout.columns.len();
    while cells.len() > width && cells.last().is_some_and(|cell| cell.trim().is_empty()) {
        cells.pop();
    }
    let count = cells.len();
    let misfit = || format!("it has {count} {} for {width} columns", if count == 1 { "cell" } else { "cells" });
    if cells.len() < width {
        return Err(misfit());
    }
    if cells.len() > width {
        let name =
            layout.position(Role::ProcessName).or(layout.position(Role::GpuName)).filter(|_| !layout.is_export());
        let name = name.ok_or_else(misfit)?;
        let pieces = name..=name + cells.len() - width;
        *joined = cells[pieces.clone()].join(&char::from(separator).to_string());
        // A value among the pieces means that the row has a column too many, or is two torn rows.
        let is_value =
            |piece: &&str| piece.starts_with(' ') && piece.trim_start().starts_with(|c: char| c.is_ascii_digit());
        let spilt = layout.has(Role::GpuName) && !layout.has(Role::Pid) && cells[pieces.clone()].iter().any(is_value);
        if spilt || cells::holds_time_of_day(joined) {
            return Err(misfit());
        }
        cells.splice(pieces, [joined.as_str()]);
    }
    cells.iter_mut().for_each(|cell| *cell = cell.trim());
    Ok(())
}

pub fn parse_time(cell: &str) -> Result<RowTime, RowError> {
    match parse_stamp(cell) {
        Ok(at) if at >= EARLIEST => Ok(RowTime { at, repeated_after_ms: None }),
        Err(TimeError::Ambiguous { earlier, later, .. }) => {
            Ok(RowTime { at: earlier, repeated_after_ms: Some(later - earlier) })
        }
        Err(TimeError::Skipped(text)) => Err(RowError::OtherZone(text)),
        _ => Err(RowError::Torn(format!("{} is not a time such as 2026/03/01 14:05:09.123", quoted(cell.trim())))),
    }
}

/// `cells` have been through [`fit`].
pub fn parse<'a>(layout: &Layout, cells: &[&'a str]) -> Result<ParsedRow<'a>, RowError> {
    let is_export = layout.is_export();
    let mut time = None;
    let mut gpu = GpuCells::default();
    let mut pid = None;
    let mut process_name = None;
    let mut memory_mib = None;
    let mut reasons = None;
    let mut found = Vec::new();
    let mut rejected_samples = 0;
    let mut sources = Vec::new();
    for (position, (column, &cell)) in layout.columns.iter().zip(cells).enumerate() {
        let unreadable = |Unreadable| {
            let hint = "; write numbers like 1234.5, without separators of thousands or a decimal comma";
            let hint = if cell.contains([',', '\u{a0}']) || cells::has_thousands_point(cell) { hint } else { "" };
            RowError::Torn(format!("{} is not a value of {}{hint}", quoted(cell), column.name))
        };
        let text = || cells::text(if is_export { cells::unguarded(cell) } else { cell });
        let mut sample = |metric: Metric| {
            let value = cells::value(cell, metric, column.scale).map_err(unreadable)?;
            let native = value.and_then(|value| metric.to_native(value));
            rejected_samples += u64::from(value.is_some() && native.is_none());
            Ok(native)
        };
        match column.role {
            Role::Time => time = Some(parse_time(cell)?),
            Role::Host => gpu.host = text(),
            Role::Index => gpu.index = cells::whole_number(cell).map_err(unreadable)?,
            Role::Uuid => gpu.uuid = text(),
            Role::BusId => gpu.bus_id = text(),
            Role::GpuName => gpu.name = text(),
            Role::Serial => gpu.serial = text(),
            Role::Driver => gpu.driver = text(),
            Role::Pid => {
                pid = Some(cells::whole_number(cell).and_then(|pid| pid.ok_or(Unreadable)).map_err(unreadable)?)
            }
            Role::ProcessName => process_name = text().map(|name| bounded(cells::program_name(name))),
            Role::ProcessMemory => memory_mib = sample(Metric::MemoryUsed)?.and_then(|mib| u32::try_from(mib).ok()),
            Role::Metric { metric, rank } => found.extend(sample(metric)?.map(|value| (metric, rank, value, position))),
            Role::ThrottleReason(bit) => {
                if let Some(active) = cells::flag(cell) {
                    reasons = Some(reasons.unwrap_or(0) | if active { bit as i64 } else { 0 });
                    sources.push(position);
                }
            }
            Role::Ignored => {}
        }
    }

    found.sort_unstable();
    found.dedup_by_key(|&mut (metric, ..)| metric);
    sources.extend(found.iter().map(|&(.., position)| position));
    let mut values: Vec<_> = found.into_iter().map(|(metric, _, value, _)| (metric, value)).collect();
    let power_limit = values.iter().find(|(metric, _)| *metric == Metric::PowerLimit).map(|(_, limit)| *limit);
    let count = values.len();
    values.retain(|(metric, value)| metric.is_plausible_at_limit(*value, power_limit));
    rejected_samples += (count - values.len()) as u64;
    if !values.iter().any(|&(metric, _)| metric == Metric::ThrottleReasons) {
        values.extend(reasons.map(|mask| (Metric::ThrottleReasons, mask)));
    }
    let content = match pid {
        Some(pid) => Content::Process(ProcessRow { pid, name: process_name, memory_mib }),
        None => Content::Values { values, own_intervals: is_export },
    };
    let time = time.ok_or_else(|| RowError::Torn("it has no time".into()))?;
    Ok(ParsedRow { time, gpu, content, rejected_samples, sources })
}
