//! Where a job's time went: starting up, working, pausing, and holding on after its work was done.
//!
//! The job's time is cut into slots. It works in a slot if any GPU that it is on does. What comes before its first
//! work is its start-up, and what comes after its last is its idle tail.
//!
//! A long job is read in coarse slots. One that has both work and none could hold a pause, or only the short lulls
//! between batches. So its first and last work and a few such slots are read finely, and the rest are taken to be alike.

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{Gpu, Metric, SeriesRef, Step, Steps, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::Job;
use crate::context::Context;
use crate::error::Error;
use crate::number::Number;

/// A GPU below this utilization does no work.
const WORKING_PERCENT: f64 = 5.0;
/// A shorter lull is part of the work, such as the time between two batches.
const SHORTEST_PAUSE_MS: i64 = 10 * SECOND_MS;
/// Fine slots this long still show every pause but the very shortest.
const FINE_MS: i64 = 5 * SECOND_MS;
/// Over all the job's GPUs, and for one of them, which is what a backend takes.
const MOST_FINE_SLOTS: usize = 80_000;
const MOST_SLOTS_OF_A_SERIES: usize = 10_000;
/// A store has rollups of this length.
const COARSE_MS: i64 = 5 * MINUTE_MS;
const COARSE_SLOTS: usize = 200;
const PROBES: usize = 4;
/// Samples are not spaced to the millisecond, so a slot that they cover this far is covered.
const COVERED: f64 = 0.9;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TimeSpent {
    /// Before its first work on a GPU.
    pub startup_seconds: Number,
    pub working_seconds: Number,
    /// In lulls of ten seconds or more.
    pub paused_seconds: Number,
    /// After its last work.
    pub idle_tail_seconds: Number,
    /// Without a reading of utilization. The five add up to the duration.
    pub unobserved_seconds: Number,
}

#[derive(Default)]
pub(crate) struct Timeline {
    pub startup_ms: i64,
    pub working_ms: i64,
    pub paused_ms: i64,
    pub idle_tail_ms: i64,
    pub unobserved_ms: i64,
    /// `None` where some were not read one by one.
    pub pauses: Option<usize>,
    /// The mean over its GPUs from its first work to its last.
    pub utilization: Option<f64>,
}

#[derive(Clone, Copy)]
struct Slot {
    span: Window,
    observed_ms: i64,
    /// The time without work. In a coarse slot that has both, as if the work ran at the slot's highest level.
    idle_ms: i64,
    /// The mean over the GPUs that it was on.
    utilization: f64,
}

impl Slot {
    fn works(&self) -> bool {
        self.idle_ms < self.observed_ms
    }

    fn is_mixed(&self) -> bool {
        self.works() && self.idle_ms > 0
    }
}

struct Reader<'a, 'c> {
    context: &'a Context<'c>,
    series: Vec<SeriesRef>,
    /// When the job was on the GPU of each series.
    presences: Vec<Option<Window>>,
    fine_ms: i64,
}

impl Reader<'_, '_> {
    fn slots(&self, steps: Steps) -> Result<Vec<Slot>, Error> {
        let found = self.context.querier()?.steps(&self.series, steps)?;
        let mut covered_ahead_ms = 0;
        let mut slots = Vec::with_capacity(steps.count());
        for index in 0..steps.count() {
            let span = steps.span(index);
            let sampled =
                found.iter().zip(&self.presences).filter_map(|(steps, on)| Some((steps.get(index)?.as_ref()?, on)));
            // A sample stands for some of the next slot too, and the one before the job's start for some of the first.
            let before_ms = if index == 0 { self.fine_ms.min(span.length_ms()) } else { covered_ahead_ms };
            let own_ms = sampled.clone().map(|(step, _)| step.covered_ms).max();
            let covered_ms = own_ms.unwrap_or(0) + if index > 0 || own_ms.is_some() { before_ms } else { 0 };
            let is_covered = covered_ms as f64 >= COVERED * span.length_ms() as f64;
            let observed_ms = if is_covered { span.length_ms() } else { covered_ms };
            covered_ahead_ms = if index == 0 { 0 } else { (covered_ms - span.length_ms()).max(0) };
            let is_on = |on: &Option<Window>| on.is_some_and(|on| on.intersect(span).is_some());
            let own = sampled.filter(|(_, on)| is_on(on)).map(|(step, _)| step);
            let share = own.clone().map(|step| working_share(step, steps.step_ms > self.fine_ms)).fold(0.0, f64::max);
            let utilization = own.clone().map(|step| step.mean).sum::<f64>() / own.count().max(1) as f64;
            slots.push(match slots.last() {
                Some(&Slot { idle_ms, utilization, .. }) if own_ms.is_none() => {
                    Slot { span, observed_ms, idle_ms: if idle_ms > 0 { observed_ms } else { 0 }, utilization }
                }
                _ => Slot {
                    span,
                    observed_ms,
                    idle_ms: (observed_ms as f64 * (1.0 - share)).round() as i64,
                    utilization,
                },
            });
        }
        Ok(slots)
    }

    /// `None` where the samples have expired, or are too many.
    fn refine(&self, slot: &Slot) -> Result<Option<Vec<Slot>>, Error> {
        let steps = Steps { window: slot.span, step_ms: self.fine_ms };
        if steps.count() > MOST_SLOTS_OF_A_SERIES || steps.count() * self.series.len() > MOST_FINE_SLOTS {
            return Ok(None);
        }
        let fine = self.slots(steps)?;
        // An expired hour reads as one sample that stands for all of it.
        let is_resolved = fine.windows(2).any(|pair| pair[0].utilization != pair[1].utilization);
        Ok((is_resolved && 2 * observed_ms(&fine) >= slot.observed_ms && fine.iter().any(Slot::works)).then_some(fine))
    }

    /// Also whether the time in pauses is an estimate.
    fn coarse_slots(&self, window: Window) -> Result<(Vec<Slot>, bool), Error> {
        let coarse = self.slots(Steps::round(window, COARSE_SLOTS, COARSE_MS.max(self.fine_ms)))?;
        let edges = [coarse.iter().position(Slot::works), coarse.iter().rposition(Slot::works)];
        let is_edge = |place: usize| edges.contains(&Some(place));
        let inner: Vec<usize> =
            (0..coarse.len()).filter(|&place| coarse[place].is_mixed() && !is_edge(place)).collect();
        let probes: Vec<usize> = inner.iter().copied().step_by(inner.len().div_ceil(PROBES).max(1)).collect();
        let mut slots = Vec::new();
        let mut unread = Vec::new();
        let mut guessed_ms = 0;
        let mut confirmed_ms = 0;
        for (place, slot) in coarse.iter().enumerate() {
            let is_read = slot.is_mixed() && (is_edge(place) || probes.contains(&place));
            let Some(fine) = (if is_read { self.refine(slot)? } else { None }) else {
                unread.extend(slot.is_mixed().then_some(slots.len()));
                slots.push(*slot);
                continue;
            };
            if !is_edge(place) {
                guessed_ms += slot.idle_ms;
                confirmed_ms += pauses(&fine).sum::<i64>();
            }
            slots.extend(fine);
        }
        // Without a probe there is no evidence of a pause.
        let share = confirmed_ms as f64 / guessed_ms.max(1) as f64;
        for &place in &unread {
            let slot = &mut slots[place];
            slot.idle_ms = ((slot.idle_ms as f64 * share) as i64).min(slot.observed_ms - 1);
        }
        Ok((slots, !unread.is_empty()))
    }
}

impl Timeline {
    /// `watched` are the job's GPUs or, for one that had none, those that show whether anything was observed.
    pub fn read(context: &Context, job: &Job, watched: &[Gpu], shortest_step_ms: i64) -> Result<Self, Error> {
        let points = (MOST_FINE_SLOTS / watched.len().max(1)).clamp(2, MOST_SLOTS_OF_A_SERIES);
        let fine = Steps::round(job.window, points, shortest_step_ms.max(SECOND_MS));
        let longest_fine_ms =
            Steps::round(Window::new(job.window.start, job.window.start), 1, shortest_step_ms.max(FINE_MS)).step_ms;
        let reader = Reader {
            context,
            series: super::stand_in::series(context, job, watched.iter(), Metric::GpuUtilization)?,
            presences: watched.iter().map(|gpu| job.presence_on(gpu)).collect(),
            fine_ms: fine.step_ms.min(longest_fine_ms),
        };
        if fine.step_ms <= longest_fine_ms {
            return Ok(Self::of(&reader.slots(fine)?, job.window.length_ms()));
        }
        let (slots, is_estimated) = reader.coarse_slots(job.window)?;
        let timeline = Self::of(&slots, job.window.length_ms());
        if !is_estimated {
            return Ok(timeline);
        }
        context.note("The job is long, so its time in pauses is estimated from a few stretches of it.");
        Ok(Self { pauses: None, ..timeline })
    }

    fn of(slots: &[Slot], duration_ms: i64) -> Self {
        let first = slots.iter().position(Slot::works).unwrap_or(slots.len());
        let end = slots.iter().rposition(Slot::works).map_or(slots.len(), |last| last + 1);
        let active = &slots[first..end];
        let active_ms = observed_ms(active);
        let paused_ms = pauses(active).sum();
        let weighted: f64 = active.iter().map(|slot| slot.utilization * slot.observed_ms as f64).sum();
        Self {
            startup_ms: observed_ms(&slots[..first]),
            working_ms: active_ms - paused_ms,
            paused_ms,
            idle_tail_ms: observed_ms(&slots[end..]),
            unobserved_ms: duration_ms - observed_ms(slots),
            pauses: Some(pauses(active).count()),
            utilization: (active_ms > 0).then(|| weighted / active_ms as f64),
        }
    }

    pub fn spent(&self) -> TimeSpent {
        TimeSpent {
            startup_seconds: Number::seconds(self.startup_ms),
            working_seconds: Number::seconds(self.working_ms),
            paused_seconds: Number::seconds(self.paused_ms),
            idle_tail_seconds: Number::seconds(self.idle_tail_ms),
            unobserved_seconds: Number::seconds(self.unobserved_ms),
        }
    }
}

fn observed_ms(slots: &[Slot]) -> i64 {
    slots.iter().map(|slot| slot.observed_ms).sum()
}

/// The length of each.
fn pauses(slots: &[Slot]) -> impl Iterator<Item = i64> {
    let alike = slots.chunk_by(|a, b| (a.idle_ms > 0) == (b.idle_ms > 0));
    alike.map(|lull| lull.iter().map(|slot| slot.idle_ms).sum()).filter(|&ms| ms >= SHORTEST_PAUSE_MS)
}

fn working_share(step: &Step, is_coarse: bool) -> f64 {
    if step.max < WORKING_PERCENT {
        0.0
    } else if step.min >= WORKING_PERCENT || !is_coarse {
        1.0
    } else {
        step.mean / step.max
    }
}
