//! A series in steps: from hours where a step holds whole ones, else from rollups, else from samples.

use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{SeriesId, Step, Steps};

use crate::codec::lazy::LazyChunk;
use crate::codec::minutes::Rollup;
use crate::codec::summary::Summary;
use crate::codec::time::{Times, times_of};
use crate::codec::{Sample, minutes};
use crate::error::Result;
use crate::query::pieces::{Piece, split_into_pieces};
use crate::query::rollups::HourRollups;
use crate::segment::reader::{Reuse, Segments};

/// Steps that are filled in the order of time.
pub(crate) struct Grid {
    pub times: Times,
    step_ms: i64,
    origin: i64,
    rollups: Vec<Rollup>,
    /// The step that was last added to, and when it ends. It saves a division for each sample.
    current: (usize, i64),
}

impl Grid {
    pub fn new(steps: Steps) -> Self {
        Self {
            times: steps.window.start.0..steps.window.end.0,
            step_ms: steps.step_ms.max(1),
            origin: steps.first().0,
            rollups: vec![Rollup::EMPTY; steps.count()],
            current: (0, i64::MIN),
        }
    }

    fn index_of(&self, at: i64) -> usize {
        ((at.min(self.times.end - 1).max(self.times.start) - self.origin) / self.step_ms) as usize
    }

    pub fn is_one_step(&self, first_at: i64, last_at: i64) -> bool {
        self.index_of(first_at) == self.index_of(last_at)
    }

    pub fn has_whole_minutes(&self) -> bool {
        self.step_ms % MINUTE_MS == 0
    }

    #[inline]
    fn move_to(&mut self, at: i64) {
        if at >= self.current.1 {
            let index = self.index_of(at);
            self.current = (index, self.origin.saturating_add((index as i64 + 1).saturating_mul(self.step_ms)));
        }
    }

    #[inline]
    pub fn add(&mut self, at: i64, rollup: Rollup) {
        self.move_to(at);
        if let Some(step) = self.rollups.get_mut(self.current.0) {
            step.extend(rollup);
        }
    }

    /// Adds the minutes of an hour that lie in `times`, which cuts none.
    pub fn add_minutes(&mut self, hour: i64, bytes: &[u8], times: &Times) -> Result<()> {
        let start = hour * HOUR_MS;
        let wanted = (times.start - start) / MINUTE_MS..(times.end - start) / MINUTE_MS;
        minutes::decode(bytes, wanted, |minute, rollup| self.add(start + minute * MINUTE_MS, rollup))
    }

    /// Adds the samples in `times`. The chunk's last weighs 0.
    fn add_samples(&mut self, chunk: &LazyChunk, times: &Times) -> Result<()> {
        let range = chunk.stamps.within(times);
        let values = chunk.values.get(range.clone())?;
        let mut first = range.start;
        while first < range.end {
            let at = chunk.stamps.at(first);
            self.move_to(at);
            let end = chunk.stamps.count_before(self.current.1).clamp(first + 1, range.end);
            self.add(at, chunk.stamps.rollup(first, &values[first - range.start..end - range.start]));
            first = end;
        }
        Ok(())
    }

    pub fn finish(self, to_unit: impl Fn(f64) -> f64) -> Vec<Option<Step>> {
        let step = |Rollup { min, max, last, weight, sum }| {
            let (min, max) = (min as f64, max as f64);
            let mean = to_unit((sum / weight.max(1) as f64).clamp(min, max));
            Step { min: to_unit(min), mean, max: to_unit(max), last: to_unit(last as f64), covered_ms: weight }
        };
        self.rollups.into_iter().map(|rollup| (!rollup.is_empty()).then(|| step(rollup))).collect()
    }
}

/// The latest sample that was added, whose weight waits for the next, and the time at which it was added.
type Unweighted = Option<(i64, Sample)>;

fn weigh(grid: &mut Grid, waiting: Unweighted, next_at: Option<i64>) {
    if let Some((at, sample)) = waiting {
        grid.add(at, Rollup::of(sample.value, sample.stands(next_at)));
    }
}

pub(crate) fn series_steps(segments: &Segments, series: SeriesId, steps: Steps) -> Result<Vec<Option<Step>>> {
    let mut grid = Grid::new(steps);
    let mut waiting = None;
    let times = grid.times.clone();
    for piece in split_into_pieces(segments, series, &times, false)? {
        let hour = *piece.hours().start();
        let mut reuse = Reuse::Again;
        if let Piece::Hour { row, summary, expired, .. } = &piece {
            let Summary { first_at, last, min, max, moments, .. } = *summary;
            weigh(&mut grid, waiting.take(), Some(first_at));
            if *expired || grid.is_one_step(first_at, last.at) {
                grid.add(first_at, Rollup { min, max, last: last.value, weight: moments.weight, sum: moments.sum });
                waiting = Some((first_at, last));
                continue;
            }
            if let Some(rollups) = HourRollups::find(segments, series, row, hour, &times_of(hour), grid.step_ms)? {
                segments.tolerate(series.gpu.0, hour..=hour, rollups.each(|slot, own| grid.add(slot.start, own)))?;
                waiting = Some((last.at, last));
                continue;
            }
            reuse = Reuse::Once;
        }
        let chunk = segments.lazy_chunk(series, hour, reuse)?;
        let range = chunk.stamps.within(&times);
        if range.is_empty() {
            continue;
        }
        weigh(&mut grid, waiting.take(), Some(chunk.stamps.at(range.start)));
        match HourRollups::find_unless_open(segments, series, hour, &times, grid.step_ms)? {
            Some(rollups) => {
                grid.add_samples(&chunk, &(times.start..rollups.times.start))?;
                segments.tolerate(series.gpu.0, hour..=hour, rollups.each(|slot, own| grid.add(slot.start, own)))?;
                grid.add_samples(&chunk, &(rollups.times.end..times.end))?;
            }
            None => grid.add_samples(&chunk, &times)?,
        }
        if range.end == chunk.stamps.len() {
            let last = segments.last_of(series, hour, &chunk)?;
            waiting = Some((last.at, last));
        }
    }
    if let Some((_, last)) = waiting {
        weigh(&mut grid, waiting, segments.next_at(series, times.end.max(last.at + 1))?);
    }
    Ok(grid.finish(|native| series.metric.to_unit(native)))
}
