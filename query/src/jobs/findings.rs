//! The findings of a job's GPUs.
//!
//! An examination reads a day of every GPU, so the stored findings are taken wherever a recorder has judged that time.

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
use gpulore_model::{Episode, Gpu, GpuId, PresentQuery, Timestamp, Window};

use super::job::Job;
use crate::context::Context;
use crate::error::Error;
use crate::findings::episodes;

/// What ends a job is found just after its last sample.
const AFTERWARDS_MS: i64 = 30 * SECOND_MS;
/// By then a recorder has stored what it found of a job's end.
const SETTLED_MS: i64 = 2 * MINUTE_MS;

/// The episodes that touch `window`, which is some of the job's life, on its GPUs.
pub(crate) fn of_a_job(context: &Context, job: &Job, inventory: &[Gpu], window: Window) -> Result<Vec<Episode>, Error> {
    let window = Window::new(window.start, (window.end + AFTERWARDS_MS).min(context.now + 1).max(window.end));
    let is_local = job.gpus.iter().all(|gpu| !gpu.imported);
    let examine = || {
        // Only the live list shows at once that a process has gone.
        let reaches_now = window.end > context.now && !context.capabilities.of_other_machines;
        let present = (reaches_now && is_local).then(|| context.present_if_recording(&PresentQuery::ALL)).flatten();
        episodes(context, &job.gpus, inventory, window, present.as_ref())
    };
    let Some(evaluator) = context.recorder.evaluator.filter(|_| is_local) else {
        return examine();
    };
    // A recorder judges the day before it starts, and then all that it records. One that kept accounts was there.
    let was_recorded = !job.accounts.is_empty() && !context.recorder.simulated;
    let is_judged = was_recorded || window.start.max(window.end - HOUR_MS) >= context.now - DAY_MS - SETTLED_MS;
    let is_unsettled = |end: Timestamp| context.now - end < SETTLED_MS;
    let is_young = job.window.length_ms() < DAY_MS && is_unsettled(job.window.end);
    let has_just_ended = job.accounts.last().is_some_and(|last| last.end.is_some() && is_unsettled(last.until));
    if !is_judged || is_young || has_just_ended {
        return examine();
    }
    evaluator.poll();
    let gpus: Vec<GpuId> = job.gpus.iter().map(|gpu| gpu.id).collect();
    let mut stored = context.fresh_querier()?.episodes(&gpus, window)?;
    stored.retain(|episode| episode.gpu.is_some());
    Ok(stored)
}
