//! A GPU that has been allocated for half an hour with no process of that job on it.
//!
//! Where no process list is read, as from dcgm-exporter, it is one that has had neither work nor memory in use.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{
    Action, Allocation, Allocations, Detail, Episode, FindingKind, JobKey, Metric, ProcessFilter, ProcessOrder,
    ProcessQuery, ReadError, Timestamp, Window, text,
};

use crate::diagnosis::case::{Case, life};
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec, ended};
use crate::diagnosis::timeline::runs;
use crate::diagnosis::words::{evidence, seconds, whole_minutes};

const SHORTEST_MS: i64 = 30 * MINUTE_MS;
/// A GPU with more processes than this during one allocation is not judged.
const MOST_PROCESSES: usize = 2000;
/// Less than a CUDA context takes.
const EMPTY_MIB: f64 = 200.0;
/// Old drivers count what they reserve as used. It is at most this share.
const MOST_RESERVED: f64 = 0.015;
/// An allocation that is missing from this much later readings has ended.
const LAG_MS: i64 = 3 * MINUTE_MS;

const SPEC: Spec = Spec::of_a_job(FindingKind::AllocatedUnused, &[], 0);
const ADVICE: Advice = Advice::warning(
    Action::RestartJob,
    "Ask its owner to release the GPU, or to restart the job with only the GPUs that it uses. If it should use this \
     one, check that it finds CUDA and starts a rank for each GPU.",
);

pub struct AllocatedUnused;

/// All the stretches of one job's allocation of a GPU.
struct Tenure<'a> {
    latest: &'a Allocation,
    window: Window,
    is_open: bool,
}

impl Rule for AllocatedUnused {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        if case.gpu.imported || case.highest(Metric::ProcessListPartial) > Some(0.0) {
            return Ok(Outcome::Judged(episodes));
        }
        for tenure in tenures(case, &case.allocations).into_iter().filter(|own| own.window.length_ms() >= SHORTEST_MS) {
            let stretches =
                if case.knows_processes() { without_processes(case, &tenure)? } else { empty(case, &tenure) };
            episodes.extend(
                stretches.into_iter().map(|(stretch, observed_ms)| describe(case, &tenure, stretch, observed_ms)),
            );
        }
        Ok(Outcome::Judged(episodes))
    }

    /// It is enough that the GPU's allocations are known again, and this one is not among the unused.
    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let at = case.observed_until();
        let known = case.inquiry.reader.allocations(Window::new(at - LAG_MS, at))?;
        let now = case.gpu.info.uuid.as_deref().and_then(|uuid| known.of_gpu(uuid));
        let is_released = now.as_ref().is_some_and(|now| now.iter().all(|own| variant(&own.job) != open.variant));
        let is_used = now.is_some() && case.latest(Metric::ProcessCount) > Some(0.0);
        // A source that has been taken away for the whole span will never say more.
        let has_no_source = case.allocations.watches.is_empty();
        Ok(ended(open, (is_released || is_used || has_no_source).then_some(at)))
    }
}

fn tenures<'a>(case: &Case, allocations: &'a Allocations) -> Vec<Tenure<'a>> {
    let Some(uuid) = case.gpu.info.uuid.as_deref() else { return Vec::new() };
    let watches = allocations.watches.iter().filter(|watch| watch.has_gpu(uuid));
    let known_until = watches.map(|watch| watch.until).max().unwrap_or(Timestamp::EPOCH);
    let mut own = allocations.of_gpu(uuid).unwrap_or_default();
    own.sort_by_key(|allocation| allocation.since);
    let mut tenures: Vec<Tenure> = Vec::new();
    let mut places: BTreeMap<&JobKey, usize> = BTreeMap::new();
    for latest in own {
        let goes_on = !latest.has_ended && known_until - latest.until < LAG_MS;
        let is_open = goes_on || latest.until > case.span.end;
        let window = Window::new(latest.since, latest.until.min(case.span.end));
        match places.get(&latest.job).map(|&place| &mut tenures[place]) {
            // The recorder was restarted, or the job's other GPUs changed.
            Some(known) if !known.latest.has_ended || window.start - known.window.end < MINUTE_MS => {
                *known = Tenure { latest, window: known.window.union(window), is_open };
            }
            _ => {
                places.insert(&latest.job, tenures.len());
                tenures.push(Tenure { latest, window, is_open });
            }
        }
    }
    tenures
}

/// The long stretches without a process that could be the job's, each with the time for which lists were read.
fn without_processes(case: &Case, tenure: &Tenure) -> Result<Vec<(Window, i64)>, ReadError> {
    let is_there_throughout = |record| {
        life(record).start <= tenure.window.start + SHORTEST_MS && tenure.window.end - life(record).end < SHORTEST_MS
    };
    if case.holders.iter().any(|record| tenure.latest.has_process(&record.process) && is_there_throughout(record)) {
        return Ok(Vec::new());
    }
    let mut found = case.inquiry.reader.processes(&ProcessQuery {
        gpus: vec![case.gpu.id],
        window: tenure.window,
        filter: ProcessFilter::default(),
        order: ProcessOrder::Lifetime,
        limit: MOST_PROCESSES,
    })?;
    if found.total > MOST_PROCESSES {
        return Ok(Vec::new());
    }
    found.items.retain(|record| tenure.latest.may_have_process(&record.process));
    found.items.sort_by_key(|record| record.first_seen);
    let mut stretches = Vec::new();
    let mut reached = tenure.window.start;
    let the_end = Window::new(tenure.window.end, tenure.window.end);
    for used in found.items.iter().map(life).chain([the_end]) {
        let gap = Window::new(reached, used.start.min(tenure.window.end));
        reached = reached.max(used.end);
        if gap.length_ms() >= SHORTEST_MS {
            let observed_ms = case.read_aggregate(Metric::ProcessCount, gap, Detail::Mean)?.covered_ms;
            stretches.extend((observed_ms >= SHORTEST_MS).then_some((gap, observed_ms)));
        }
    }
    Ok(stretches)
}

/// The long stretches with neither work nor memory in use.
fn empty(case: &Case, tenure: &Tenure) -> Vec<(Window, i64)> {
    let hidden_reserve = if case.has(Metric::MemoryReserved) { None } else { case.capacity_mib() };
    let most_mib = EMPTY_MIB + MOST_RESERVED * hidden_reserve.unwrap_or_default();
    let found = runs(case.timeline.within(tenure.window), |slot| {
        let is_idle = case.at(Metric::GpuUtilization, slot).is_none_or(|busy| busy.max == 0.0);
        case.at(Metric::MemoryUsed, slot).map(|used| (is_idle && used.max < most_mib, used.covered_ms))
    });
    let long = found.into_iter().filter(|run| run.observed_ms >= SHORTEST_MS);
    long.map(|run| {
        let span = case.timeline.span(&run.slots);
        (Window::new(span.start, if run.open { tenure.window.end } else { span.end }), run.observed_ms)
    })
    .collect()
}

fn variant(job: &JobKey) -> String {
    format!("{job}/{}", job.instance)
}

fn describe(case: &Case, tenure: &Tenure, stretch: Window, observed_ms: i64) -> Episode {
    let Allocation { job, user, .. } = tenure.latest;
    let goes_on = tenure.is_open && stretch.end >= tenure.window.end;
    let ended_at = if goes_on { case.recording_ended_at() } else { Some(stretch.end) };
    let whose = user.as_ref().map(|user| format!(" of user {user}")).unwrap_or_default();
    let how = if case.knows_processes() { "no process of that job on it" } else { "no work and no memory in use" };
    let summary =
        format!("{} was allocated to {job}{whose} for {} with {how}.", case.label(), whole_minutes(observed_ms));
    Episode {
        variant: variant(job),
        process: Some(Arc::new(tenure.latest.as_process())),
        tells_of_processes: true,
        summary: text::inert(&summary),
        evidence: evidence([("unused_seconds", seconds(observed_ms))]),
        ..SPEC.episode(ADVICE, stretch.start, ended_at)
    }
}
