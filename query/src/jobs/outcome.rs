//! How a job ended. A fault is named only if it hit the job as that ended, and a run that exits with 0 has succeeded
//! whatever else happened.

use gpulore_model::text::inert;
use gpulore_model::time::{HOUR_MS, SECOND_MS};
use gpulore_model::{
    Aggregate, Detail, Episode, EventKind, EventQuery, EventRecord, FindingKind, Gpu, GpuId, JobEnd, JobKind,
    ListDetail, Metric, PresentQuery, SeriesRef, Severity, Steps, Timestamp, Window,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::findings;
use super::job::{Job, list_interval_ms, stretch, whole_hours};
use crate::blame;
use crate::context::Context;
use crate::error::Error;
use crate::latest_lists::LatestLists;

/// A fault is reported within this long of the end that it caused.
const AROUND_THE_END_MS: i64 = 30 * SECOND_MS;
const MOST_FAULTS: usize = 20;
/// Diagnosis is costly, so it is asked about a job's end only where no more than this was free.
const NEARLY_FULL_SHARE: f64 = 0.05;
const NEARLY_FULL_MIB: f64 = 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    Running,
    Succeeded,
    Failed,
    // It ended, and only its parent knows with what status.
    Exited,
    LikelyGpuOom,
    HostOomKill,
    Xid,
    GpuLost,
    // It ended unobserved.
    Unknown,
}

/// What decides the outcomes of some jobs.
pub(crate) struct Ends<'a> {
    lists: LatestLists,
    inventory: &'a [Gpu],
    /// Those of the one job, if they have been read anyway.
    episodes: Option<&'a [Episode]>,
}

impl<'a> Ends<'a> {
    pub fn read(context: &Context, jobs: &[&Job], inventory: &'a [Gpu]) -> Result<Self, Error> {
        let needed = PresentQuery { metrics: &[], ..PresentQuery::ALL };
        let lists = LatestLists::read(context, &needed, jobs.iter().flat_map(|job| job.used_gpus()))?;
        Ok(Self { lists, inventory, episodes: None })
    }

    pub fn knowing(self, episodes: &'a [Episode]) -> Self {
        Self { episodes: Some(episodes), ..self }
    }

    /// The outcome, and the exit code where that is known. A signal's is 128 and its number, as in a shell.
    pub fn outcome(&self, context: &Context, job: &Job) -> Result<(Outcome, Option<i32>), Error> {
        let account = job.accounts.last();
        let end = account.and_then(|account| account.end);
        let exit_code = match end {
            Some(JobEnd::Exited { code }) => Some(code),
            Some(JobEnd::Killed { signal }) => Some(signal.saturating_add(128)),
            _ => None,
        };
        let last = LastList::of(context, job)?;
        let running: Vec<Option<bool>> = job.records.iter().map(|record| self.lists.is_running(record)).collect();
        let is_current = |until: Timestamp| context.now - until < context.lag_ms();
        let is_watched = account.is_some_and(|account| account.end.is_none() && is_current(account.until))
            && (job.key.kind == JobKind::Run || running.iter().all(Option::is_none));
        let is_allocated = job.allocations.iter().any(|own| !own.has_ended && is_current(own.until));
        let is_released = job.allocations.iter().max_by_key(|own| own.until).map(|last| last.has_ended);
        // Whatever outlasts its processes on the GPUs must be seen to end too.
        let has_left = || {
            let last = last.filter(|last| job.window.end - last.at <= AROUND_THE_END_MS.max(2 * last.interval_ms));
            last.map_or(Ok(false), |last| last.was_followed(context, job))
        };
        if exit_code.is_some() && running.contains(&Some(true)) {
            let id = inert(&job.id);
            context
                .note(format!("The command of {id} has ended, but a process of it is still on a GPU, and is counted."));
        }
        let outcome = if exit_code == Some(0) {
            Outcome::Succeeded
        } else if exit_code.is_none() && (running.contains(&Some(true)) || is_watched || is_allocated) {
            Outcome::Running
        } else if let Some(fault) = self.fault(context, job, last)? {
            fault
        } else if job.accounts.iter().any(|account| account.host_oom_kill) {
            Outcome::HostOomKill
        } else if !job.was_interrupted() && self.ran_out_of_memory(context, job, last)? {
            Outcome::LikelyGpuOom
        } else if exit_code.is_some() {
            Outcome::Failed
        } else if is_released.unwrap_or(end.is_some()) || (is_released.is_none() && has_left()?) {
            Outcome::Exited
        } else {
            Outcome::Unknown
        };
        Ok((outcome, exit_code))
    }

    fn fault(&self, context: &Context, job: &Job, last: Option<LastList>) -> Result<Option<Outcome>, Error> {
        // Where no process can be seen, the end of its allocation stands in.
        let end = Window::new(job.window.end - 2 * AROUND_THE_END_MS, job.window.end + AROUND_THE_END_MS);
        let of_its_allocation = Some(end).filter(|_| !job.would_be_seen && !job.allocations.is_empty());
        let Some(window) = last.map(LastList::around).or(of_its_allocation) else { return Ok(None) };
        // dcgm-exporter reports no loss. It goes on without the GPU.
        let has_vanished =
            |gpu: &Gpu| gpu.displaced && gpu.recorded.is_some_and(|all| window.contains(all.end - gpu.interval_ms));
        let was_cut_off = job.allocations.last().is_some_and(|last| !last.has_ended);
        if context.querier()?.why_no_processes().is_some() && was_cut_off && job.gpus.iter().any(has_vanished) {
            return Ok(Some(Outcome::GpuLost));
        }
        let faults = context.querier()?.events(&EventQuery {
            gpus: job.used_gpus().map(|gpu| gpu.id).collect(),
            window,
            kinds: vec![EventKind::Xid, EventKind::GpuLost],
            min_severity: Severity::Warning,
            limit: MOST_FAULTS,
        })?;
        let mut was_hit = false;
        for EventRecord { subject, event, .. } in faults.items.iter().filter(|fault| window.contains(fault.event.at)) {
            let Some(gpu) = subject.gpu() else { continue };
            if event.kind == EventKind::GpuLost {
                return Ok(Some(Outcome::GpuLost));
            }
            let blamed = blame::process_of(context.querier()?, gpu, event)?;
            was_hit |= event.severity == Severity::Critical || blamed.is_some_and(|process| job.has(gpu, &process));
        }
        Ok(was_hit.then_some(Outcome::Xid))
    }

    fn ran_out_of_memory(&self, context: &Context, job: &Job, last: Option<LastList>) -> Result<bool, Error> {
        let Some(window) = last.map(LastList::around) else { return Ok(false) };
        let is_its_death = |episode: &Episode| {
            let dead = episode.gpu.zip(episode.process.as_ref());
            let is_own =
                dead.is_some_and(|(gpu, dead)| job.records_on(gpu).any(|record| record.process.pid == dead.pid));
            episode.kind == FindingKind::LikelyOom && is_own && window.contains(episode.since)
        };
        if let Some(episodes) = self.episodes {
            return Ok(episodes.iter().any(is_its_death));
        }
        let metrics = [Metric::MemoryUsed, Metric::MemoryTotal];
        let series: Vec<_> = job
            .used_gpus()
            .flat_map(|gpu| metrics.map(|metric| SeriesRef::of_gpu(job.device_on(gpu, self.inventory).id, metric)))
            .collect();
        let peaks = context.querier()?.aggregates(&series, window, Detail::Max)?;
        let is_nearly_full = |[used, total]: &[Aggregate; 2]| {
            used.max
                .zip(total.max)
                .is_some_and(|(used, total)| total - used <= NEARLY_FULL_MIB.max(NEARLY_FULL_SHARE * total))
        };
        Ok(peaks.as_chunks().0.iter().any(is_nearly_full)
            && findings::of_a_job(context, job, self.inventory, window)?.iter().any(is_its_death))
    }
}

/// The last process list that a job was in.
#[derive(Clone, Copy)]
struct LastList {
    gpu: GpuId,
    at: Timestamp,
    /// As it was then.
    interval_ms: i64,
    memory_mib: Option<f64>,
}

impl LastList {
    fn of(context: &Context, job: &Job) -> Result<Option<Self>, Error> {
        let Some(last) = job.records.iter().max_by_key(|record| record.last_seen) else { return Ok(None) };
        let Some(gpu) = job.gpus.iter().find(|gpu| gpu.id == last.gpu) else { return Ok(None) };
        let mut interval_ms = list_interval_ms(gpu);
        if !context.capabilities.of_other_machines {
            let series = [SeriesRef::of_gpu(gpu.id, Metric::ProcessCount)];
            let then =
                context.querier()?.aggregates(&series, stretch(last.last_seen, last.last_seen), Detail::Mean)?.pop();
            interval_ms =
                then.filter(|then| then.samples > 0 && !then.widened).map_or(interval_ms, |then| then.resolution_ms);
        }
        Ok(Some(Self { gpu: gpu.id, at: last.last_seen, interval_ms, memory_mib: last.last_memory_mib }))
    }

    /// The first rank to die takes the others with it only after a while.
    fn around(self) -> Window {
        Window::new(self.at - 2 * AROUND_THE_END_MS, self.at + self.interval_ms + AROUND_THE_END_MS)
    }

    /// Whether process lists went on right after it. Otherwise the job left during a gap.
    fn was_followed(self, context: &Context, job: &Job) -> Result<bool, Error> {
        let querier = context.querier()?;
        let just_after = (self.at + self.interval_ms * 3 / 2).min(context.now);
        if let Some(list) = querier.lists_at(&[(self.gpu, just_after)], ListDetail::Memory)?.pop().flatten() {
            return Ok(!list.iter().any(|row| job.has(self.gpu, &row.process)));
        }
        // nvidia-smi logs no row for a GPU without processes, but the GPU's own log shows the memory go.
        let used = [SeriesRef::of_gpu(self.gpu, Metric::MemoryUsed)];
        let around = Window::new(self.at - self.interval_ms, self.at + 3 * self.interval_ms);
        let fall = querier.steps(&used, Steps { window: around, step_ms: self.interval_ms })?.concat();
        let mut sampled = fall.iter().flatten();
        let freed_mib = sampled.clone().map(|step| step.max).reduce(f64::max).zip(sampled.next_back());
        if freed_mib.zip(self.memory_mib).is_some_and(|((most, last), own)| own > 0.0 && most - last.last >= own / 2.0)
        {
            return Ok(true);
        }
        // Of an expired hour, it is only known whether it had any gap.
        let series = [SeriesRef::of_gpu(self.gpu, Metric::ProcessCount)];
        let hour = querier.aggregates(&series, whole_hours(stretch(just_after, just_after)), Detail::Mean)?.pop();
        Ok(hour.is_some_and(|hour| hour.covered_ms >= HOUR_MS - self.interval_ms))
    }
}
