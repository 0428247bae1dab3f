//! Rows that name no GPU: what their times and values show of how many GPUs they are of.
//!
//! Rows that come in regular bursts, or whose values go round in a cycle, are most likely of several. That is no proof
//! of whose each is, so the user must say how many make a round.

use std::collections::BTreeMap;

use gpulore_model::Metric;
use gpulore_model::time::SECOND_MS;

use super::cells;
use super::layout::Layout;
use super::rounds::Placement;
use super::row::Row;
use crate::timeline::RowTime;

/// The most GPUs that are told apart by their place in a round.
pub const MOST_GPUS: usize = 16;
/// How many GPUs machines have.
const USUAL_COUNTS: [usize; 6] = [2, 3, 4, 6, 8, 16];
/// nvidia-smi takes up to this long for one GPU, even without persistence mode.
pub const SLOWEST_ROW_MS: i64 = 500;
/// Rows that are this close together are one round, unless the log is that quick throughout.
const INSTANT_MS: i64 = 2;
/// These differ between GPUs, and change little from one reading of a GPU to the next.
const STEADY: [Metric; 4] = [Metric::MemoryUsed, Metric::MemoryTotal, Metric::Temperature, Metric::PowerLimit];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Series {
    Reading(Metric),
    Name,
    /// A column that is not read, and has small whole numbers.
    Other(usize),
}

#[derive(Default)]
pub struct Unnamed {
    pub count: usize,
    gaps_ms: Vec<i64>,
    last: Option<RowTime>,
    values: BTreeMap<Series, Vec<f64>>,
}

/// What the rows of one GPU are like.
pub enum OneGpu {
    Sure,
    Likely,
}

/// The size that most groups have. The last may have been cut.
pub fn usual_size(sizes: &[usize]) -> Option<usize> {
    let whole = &sizes[..sizes.len().saturating_sub(1).max(1).min(sizes.len())];
    let mut counts = BTreeMap::<usize, usize>::new();
    whole.iter().for_each(|size| *counts.entry(*size).or_default() += 1);
    counts.into_iter().find(|(_, count)| 10 * count >= 7 * whole.len()).map(|(size, _)| size)
}

/// The mean difference between values that are `apart` rows apart.
fn distance(values: &[f64], apart: usize) -> f64 {
    let differences = values.iter().zip(values.iter().skip(apart)).map(|(a, b)| (a - b).abs());
    differences.sum::<f64>() / values.len().saturating_sub(apart) as f64
}

impl Unnamed {
    /// Returns the time since the row before.
    pub fn add(&mut self, layout: &Layout, cells: &[&str], row: &Row, time: Option<RowTime>) -> Option<i64> {
        self.count += 1;
        let readings = row.readings.iter().map(|reading| (Series::Reading(reading.metric), reading.value));
        let name = row.gpu.name.map(|name| (Series::Name, f64::from(crc32fast::hash(name.as_bytes()))));
        let others = (0..cells.len()).filter(|at| layout.columns[*at].is_unknown()).filter_map(|at| {
            let number = cells::whole_number(cells[at]).ok()?.filter(|number| *number as usize <= MOST_GPUS)?;
            Some((Series::Other(at), f64::from(number)))
        });
        for (series, value) in readings.chain(name).chain(others) {
            self.values.entry(series).or_default().push(value);
        }
        let gap_ms = time.zip(std::mem::replace(&mut self.last, time)).map(|(time, last)| (time.at - last.at).abs());
        self.gaps_ms.extend(gap_ms);
        gap_ms
    }

    fn gap_quantile_ms(&self, share: f64) -> Option<i64> {
        let mut gaps = self.gaps_ms.clone();
        gaps.sort_unstable();
        gaps.get((share * gaps.len() as f64) as usize).copied()
    }

    /// The sizes of the bursts, if the rows come in bursts.
    fn bursts(&self) -> Option<Vec<usize>> {
        let short_ms = self.gap_quantile_ms(0.4)?;
        let within_ms = 3 * short_ms.max(INSTANT_MS);
        let longest_ms = self.gaps_ms.iter().copied().max().filter(|_| short_ms <= INSTANT_MS);
        let long_ms = self.gap_quantile_ms(0.97).filter(|ms| *ms > within_ms).or(longest_ms)?;
        // The typical pause, not the longest, which may be an outage.
        let mut pauses: Vec<i64> =
            self.gaps_ms.iter().copied().filter(|ms| *ms > within_ms.max(long_ms / 20)).collect();
        pauses.sort_unstable();
        let pause_ms = pauses.get(pauses.len() / 2).map_or(i64::MAX, |ms| within_ms.max(ms / 2));
        let sizes: Vec<usize> = self.gaps_ms.split(|ms| *ms > pause_ms).map(|gaps| gaps.len() + 1).collect();
        // A script that asks for one GPU at a time has slow rounds, but then they keep coming.
        let are_rounds = sizes.len() > 3 && usual_size(&sizes).is_some_and(|size| size <= MOST_GPUS);
        (short_ms <= SLOWEST_ROW_MS || are_rounds).then_some(sizes)
    }

    fn burst_size(&self) -> Option<usize> {
        let bursts = self.bursts()?;
        // All rows within an instant are one round, not a quick log.
        let is_one_round =
            bursts.len() == 1 && self.gaps_ms.iter().sum::<i64>() <= INSTANT_MS * self.gaps_ms.len() as i64;
        usual_size(&bursts).filter(|size| (2..=4 * MOST_GPUS).contains(size) && (bursts.len() > 1 || is_one_round))
    }

    /// After how many rows the values come round again, if they are far from their neighbours' in between.
    fn cycle(&self) -> Option<usize> {
        let cycle_of = |(series, values): (&Series, &Vec<f64>)| {
            // One GPU's load can go up and down regularly too, so it takes more of that.
            let (least_rows, least_step, contrast) = match series {
                Series::Reading(Metric::GpuUtilization | Metric::PowerDraw) => (24, 20.0, 10.0),
                Series::Reading(Metric::MemoryTotal) | Series::Name => (4, 1.0, 4.0),
                Series::Reading(metric) if !STEADY.contains(metric) => return None,
                _ => (12, 1.0, 4.0),
            };
            let step = distance(values, 1);
            (2..=MOST_GPUS)
                .filter(|size| values.len() >= (3 * size).max(least_rows) && step >= least_step)
                .find(|size| contrast * distance(values, *size) < step)
        };
        self.values.iter().filter_map(cycle_of).max()
    }

    /// Whether bursts of `size` are only what a clock without fractions, or without seconds, makes of a quick log.
    fn is_quicker_than_its_clock(&self, size: usize) -> bool {
        let Some(resolution_ms) = self.last.map(|time| time.resolution_ms).filter(|ms| *ms >= SECOND_MS) else {
            return false;
        };
        let ticks = || self.gaps_ms.iter().filter(|ms| **ms > 0);
        let has_no_pauses = 2 * ticks().filter(|ms| **ms == resolution_ms).count() >= ticks().count();
        let readings = || self.values.iter().filter(|(series, _)| matches!(series, Series::Reading(_)));
        // One GPU's values drift from row to row. Those of GPUs in step change only when the clock does.
        let drifts = |values: &Vec<f64>| {
            let steps = || values.windows(2).map(|pair| (pair[0] - pair[1]).abs()).zip(&self.gaps_ms);
            let within: f64 = steps().filter(|(_, gap_ms)| **gap_ms == 0).map(|(step, _)| step).sum();
            let all: f64 = steps().map(|(step, _)| step).sum();
            values.len() == self.count && distance(values, 1) < 0.8 * distance(values, size) && 3.0 * within > all
        };
        // No two GPUs stay equally warm.
        let temperatures = self.values.get(&Series::Reading(Metric::Temperature));
        let is_one_chip = temperatures.is_some_and(|values| values.len() >= 12 && distance(values, 1) < 0.2);
        has_no_pauses && (!USUAL_COUNTS.contains(&size) || is_one_chip || readings().any(|(_, values)| drifts(values)))
    }

    /// Whether bursts of `size` are only a script that stops now and then, as to save its file.
    fn stalls_every(&self, size: usize) -> bool {
        const SLOWER_THAN_A_ROUND_MS: i64 = 50;
        let drifts = |values: &Vec<f64>| distance(values, 1) < distance(values, size);
        !USUAL_COUNTS.contains(&size)
            && self.gap_quantile_ms(0.4) >= Some(SLOWER_THAN_A_ROUND_MS)
            && self.values.values().any(drifts)
    }

    /// The error continues "it is a CSV whose rows".
    pub fn expect_one_gpu(&self) -> Result<OneGpu, String> {
        let cycle = self.cycle();
        let is_of_one = |size: usize| self.is_quicker_than_its_clock(size) || self.stalls_every(size);
        let burst = self.burst_size().filter(|size| cycle.is_some() || !is_of_one(*size));
        let (size, how) = match (burst, cycle) {
            (Some(size), _) => (size, "come in bursts"),
            (_, Some(size)) => (size, "have values that go round in a cycle"),
            _ if self.gaps_ms.is_empty() && self.count > 1 || self.bursts().is_some_and(|bursts| bursts.len() > 1) => {
                return Ok(OneGpu::Likely);
            }
            _ => return Ok(OneGpu::Sure),
        };
        Err(format!(
            "{how} of {size}, and no index, uuid or pci.bus_id column says which GPU each is of. Say how many rows make \
             a round, such as --gpu-count {size}, or --gpu-count 1 if all are of one GPU"
        ))
    }

    pub fn check_count(&self, size: usize) -> Result<Placement, String> {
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
