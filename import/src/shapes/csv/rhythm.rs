//! For rows that lack a time or a GPU: what the head of the file shows of where to get them.
//!
//! A `date` line or a repeated header above each round tells the GPUs apart for certain.

use std::collections::HashSet;

use gpulore_model::text::quoted;

use super::rounds::Placement;
use super::row;
use super::times::advice_on_times;
use super::unnamed::{MOST_GPUS, OneGpu, SLOWEST_ROW_MS, Unnamed, usual_size};
use super::walk::{Item, Walker};
use crate::error::LogError;
use crate::intake::Intake;
use crate::stamp;
use crate::text::Text;

pub struct Plan {
    /// Whether rows without a time take that of the `date` line above them.
    pub has_date_lines: bool,
    /// For rows that name no GPU.
    pub placement: Placement,
}

/// The rows between two headers or dates.
#[derive(Default)]
struct Block {
    rows: usize,
    is_dated: bool,
    gpus: HashSet<(Option<u32>, Option<String>)>,
    has_a_gpu_twice: bool,
    /// The longest time between two of its rows.
    longest_gap_ms: i64,
}

pub fn plan(text: &Text, walker: &mut Walker, intake: &mut Intake) -> Result<Plan, LogError> {
    let has_continuations = walker.layouts.iter().any(|known| known.has_continuations);
    let lacks_times = walker.layouts.iter().any(|known| !known.layout.has_times());
    let lacks_gpus = walker.layouts.iter().any(|known| !known.layout.names_gpus() && !known.layout.lists_processes);
    if !lacks_times && !lacks_gpus {
        return Ok(Plan { has_date_lines: false, placement: Placement::OneGpu });
    }
    let mut timeline = intake.timeline.clone();
    let mut blocks = vec![Block::default()];
    let mut unnamed = Unnamed::default();
    let mut is_dated = false;
    let mut process_rows = 0;
    let mut skipped_time = None;
    let mut first_host = None;
    for line in text.head().filter(|line| !line.text.trim().is_empty()) {
        walker.walk(line, |layout, item| {
            is_dated |= matches!(item, Item::Date(_));
            let begins_block = match item {
                Item::Row { continues, .. } => has_continuations && !continues,
                Item::Header => layout.is_some_and(|(_, layout)| !layout.lists_processes),
                _ => matches!(item, Item::Date(_)),
            };
            if begins_block && blocks.last().is_some_and(|block| block.rows > 0) {
                blocks.push(Block::default());
            }
            let (Some((_, layout)), Item::Row { cells, .. }, Some(block)) = (layout, item, blocks.last_mut()) else {
                return;
            };
            let Ok(row) = row::parse(layout, cells) else { return };
            let is_a_time = |at: &usize| layout.columns[*at].name.is_empty() && stamp::parse(cells[*at]).is_some();
            skipped_time.get_or_insert_with(|| (0..cells.len()).find(is_a_time).map(|at| (at + 1, quoted(cells[at]))));
            if layout.lists_processes {
                process_rows += usize::from(is_dated);
                return;
            }
            block.is_dated |= std::mem::take(&mut is_dated);
            block.rows += 1;
            if layout.names_gpus() {
                block.has_a_gpu_twice |=
                    !block.gpus.insert((row.gpu.index, row.gpu.uuid.or(row.gpu.bus_id).map(String::from)));
                return;
            }
            // Each host has rounds of its own.
            if *first_host.get_or_insert_with(|| row.gpu.host.map(String::from)) == row.gpu.host.map(String::from) {
                let gap_ms = unnamed.add(layout, cells, &row, row.stamp.and_then(|stamp| timeline.resolve(stamp).ok()));
                block.longest_gap_ms = block.longest_gap_ms.max(gap_ms.filter(|_| block.rows > 1).unwrap_or(0));
            }
        });
    }
    blocks.retain(|block| block.rows > 0);
    let size = usual_size(&blocks.iter().map(|block| block.rows).collect::<Vec<_>>());
    let is_a_round = |block: &&Block| !block.has_a_gpu_twice && (unnamed.count == 0 || block.rows <= MOST_GPUS);
    let dated_rounds = blocks.iter().filter(is_a_round).filter(|block| block.is_dated).count();
    let has_date_lines = lacks_times
        && (2 * dated_rounds > blocks.len() && (blocks.len() > 1 || unnamed.count <= 1)
            || blocks.is_empty() && process_rows > 0);
    let is_quick = |block: &&Block| block.longest_gap_ms <= SLOWEST_ROW_MS;
    let blocks_are_rounds =
        has_date_lines || blocks.len() > 2 && 2 * blocks.iter().filter(is_quick).count() > blocks.len();
    let placement = match (intake.options.gpu_count, size.filter(|size| blocks_are_rounds && *size <= MOST_GPUS)) {
        _ if unnamed.count == 0 => Placement::OneGpu,
        (Some(count), _) => unnamed.check_count(count as usize).map_err(|why| intake.refused(why))?,
        (None, Some(1)) => Placement::OneGpu,
        (None, Some(size)) => Placement::Blocks { size },
        (None, None) if has_date_lines => {
            let why = "it is a CSV with different numbers of rows under its dates, and no column says which GPU each is \
                       of. Say how many rows make a round with --gpu-count";
            return Err(intake.refused(why.into()));
        }
        (None, None) => {
            let advice = if lacks_times { advice_on_times(intake.options) } else { "" };
            let verdict = unnamed
                .expect_one_gpu()
                .map_err(|why| intake.refused(format!("it is a CSV whose rows {why}{advice}")))?;
            if let OneGpu::Likely = verdict {
                let name = &intake.name;
                intake.note(format!(
                    "No column of {name} names a GPU, so all its rows are taken to be of one. If not, give --gpu-count."
                ));
            }
            Placement::OneGpu
        }
    };
    let has_own_columns =
        intake.options.columns.is_some() && !walker.layouts.iter().any(|known| known.layout.has_times());
    // Where no row fits the names at all, the reader says so.
    if let Some(skipped_time) =
        skipped_time.filter(|_| has_own_columns && !has_date_lines && intake.options.start.is_none())
    {
        return Err(LogError::Usage(match skipped_time {
            Some((number, cell)) => format!(
                "--columns skips column {number} of {}, which has its times, such as {cell}. Name it timestamp",
                intake.name
            ),
            None => "--columns names no timestamp column. Name it, or give --start and --every".into(),
        }));
    }
    Ok(Plan { has_date_lines, placement })
}
