//! For rows that lack a time or a GPU: what the head of the file shows of where to get them.
//!
//! A `date` line or a repeated header above each round tells the GPUs apart for certain. Rows that only come in regular
//! bursts, or whose values go round in a cycle, are most likely of several GPUs too, but then the user must say so.

use std::collections::{BTreeMap, HashSet};

use gpulore_model::Metric;
use gpulore_model::text::quoted;

use super::rounds::Placement;
use super::row;
use super::walk::{Item, Walker};
use crate::error::LogError;
use crate::intake::Intake;
use crate::stamp;
use crate::text::Text;

/// The most GPUs that are told apart by their place in a block.
const MOST_GPUS: usize = 16;
/// nvidia-smi takes up to this long for one GPU, even without persistence mode.
const SLOWEST_ROW_MS: i64 = 500;
/// Rows that are this close together are one round, unless the log is that quick throughout.
const INSTANT_MS: i64 = 2;
/// These differ between GPUs, and change little from one reading of a GPU to the next.
const STEADY: [Metric; 4] = [Metric::MemoryUsed, Metric::MemoryTotal, Metric::Temperature, Metric::PowerLimit];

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

/// Of the rows that name no GPU.
#[derive(Default)]
struct Unnamed {
    count: usize,
    gaps_ms: Vec<i64>,
    last_ms: Option<i64>,
    steady: BTreeMap<Option<Metric>, Vec<f64>>,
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
            unnamed.count += 1;
            let at = row.stamp.and_then(|stamp| timeline.resolve(stamp).ok()).map(|time| time.at.0);
            if let Some((at, last)) = at.zip(std::mem::replace(&mut unnamed.last_ms, at)) {
                unnamed.gaps_ms.push((at - last).abs());
                block.longest_gap_ms = block.longest_gap_ms.max(if block.rows > 1 { (at - last).abs() } else { 0 });
            }
            for reading in row.readings.iter().filter(|reading| STEADY.contains(&reading.metric)) {
                unnamed.steady.entry(Some(reading.metric)).or_default().push(reading.value);
            }
            let name = row.gpu.name.map(|name| f64::from(crc32fast::hash(name.as_bytes())));
            unnamed.steady.entry(None).or_default().extend(name);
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
        (None, None) => unnamed.expect_one_gpu(intake)?,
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

/// The size that most groups have. The last may have been cut.
fn usual_size(sizes: &[usize]) -> Option<usize> {
    let whole = &sizes[..sizes.len().saturating_sub(1).max(1).min(sizes.len())];
    let mut counts = BTreeMap::<usize, usize>::new();
    whole.iter().for_each(|size| *counts.entry(*size).or_default() += 1);
    counts.into_iter().find(|(_, count)| 10 * count >= 7 * whole.len()).map(|(size, _)| size)
}

impl Unnamed {
    fn gap_quantile_ms(&self, share: f64) -> Option<i64> {
        let mut gaps = self.gaps_ms.clone();
        gaps.sort_unstable();
        gaps.get((share * gaps.len() as f64) as usize).copied()
    }

    /// The sizes of the bursts, if the rows come in bursts.
    fn bursts(&self) -> Option<Vec<usize>> {
        let short_ms = self.gap_quantile_ms(0.4)?;
        let within_ms = 3 * short_ms.max(INSTANT_MS);
        let long_ms = self.gap_quantile_ms(0.97).filter(|ms| *ms > within_ms).or(self
            .gaps_ms
            .iter()
            .copied()
            .max()
            .filter(|_| short_ms <= INSTANT_MS))?;
        // The typical pause, not the longest, which may be an outage.
        let mut pauses: Vec<i64> =
            self.gaps_ms.iter().copied().filter(|ms| *ms > within_ms.max(long_ms / 20)).collect();
        pauses.sort_unstable();
        let pause_ms = pauses.get(pauses.len() / 2).map_or(i64::MAX, |ms| within_ms.max(ms / 2));
        (short_ms <= SLOWEST_ROW_MS)
            .then(|| self.gaps_ms.split(|ms| *ms > pause_ms).map(|gaps| gaps.len() + 1).collect())
    }

    fn burst_size(&self) -> Option<usize> {
        let bursts = self.bursts()?;
        // All rows within an instant are one round, not a quick log.
        let is_one_round =
            bursts.len() == 1 && self.gaps_ms.iter().sum::<i64>() <= INSTANT_MS * self.gaps_ms.len() as i64;
        usual_size(&bursts).filter(|size| (2..=4 * MOST_GPUS).contains(size) && (bursts.len() > 1 || is_one_round))
    }

    /// After how many rows the steady values come round again, if they are far from their neighbours' in between.
    fn cycle(&self) -> Option<usize> {
        let distance = |values: &[f64], apart: usize| {
            values.iter().zip(&values[apart..]).map(|(a, b)| (a - b).abs()).sum::<f64>() / (values.len() - apart) as f64
        };
        let cycle_of = |values: &Vec<f64>| {
            (2..=MOST_GPUS)
                .filter(|size| values.len() >= (3 * size).max(12))
                .find(|size| distance(values, 1) >= 1.0 && 4.0 * distance(values, *size) < distance(values, 1))
        };
        self.steady.values().filter_map(cycle_of).max()
    }

    fn expect_one_gpu(&self, intake: &mut Intake) -> Result<Placement, LogError> {
        let evidence = match (self.cycle(), self.burst_size()) {
            (_, Some(size)) => Some((size, "come in bursts")),
            (Some(size), _) => Some((size, "have values that go round in a cycle")),
            _ => None,
        };
        if let Some((size, how)) = evidence {
            return Err(intake.refused(format!(
                "it is a CSV whose rows {how} of {size}, and no index, uuid or pci.bus_id column says which GPU each is \
                 of. Say how many rows make a round, such as --gpu-count {size}, or --gpu-count 1 if all are of one GPU"
            )));
        }
        if self.gaps_ms.is_empty() && self.count > 1 || self.bursts().is_some_and(|bursts| bursts.len() > 1) {
            let name = &intake.name;
            intake.note(format!(
                "No column of {name} names a GPU, so all its rows are taken to be of one. If not, give --gpu-count."
            ));
        }
        Ok(Placement::OneGpu)
    }

    fn check_count(&self, size: usize) -> Result<Placement, String> {
        if size == 1 {
            return Ok(Placement::OneGpu);
        }
        if let Some(burst) = self.burst_size().filter(|burst| *burst != size && self.cycle() != Some(size)) {
            return Err(format!("it is a CSV whose rows come in bursts of {burst}, not {size}; check --gpu-count"));
        }
        // One gap in each round is the pause between two. The median of those is the usual pause.
        let pause_ms = self.gap_quantile_ms(1.0 - 0.5 / size as f64).map(|ms| ms / 2);
        let within_ms = self.gap_quantile_ms(0.25).unwrap_or_default().max(1);
        Ok(Placement::Rounds { size, least_pause_ms: pause_ms.filter(|ms| *ms > 2 * within_ms) })
    }
}
