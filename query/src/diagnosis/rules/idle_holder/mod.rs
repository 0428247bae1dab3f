//! A job that keeps a GPU's memory and does no work.
//!
//! A pause is judged against the job's own earlier pauses, so that checkpoints and a server's wait for its next
//! request are not taken for abandonment.

mod shared_gpu;

use std::ops::Range;

use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{Absence, Action, Episode, FindingKind, Metric, ProcessRecord, ReadError, Window};

use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::{Run, runs};
use crate::diagnosis::words::{culprit, evidence, seconds, whole_minutes};

const SHORTEST_MS: i64 = 30 * MINUTE_MS;
/// A slot is idle below this mean and this peak of utilization.
const IDLE_MEAN_PERCENT: f64 = 2.0;
const IDLE_PEAK_PERCENT: f64 = 5.0;
/// More than a bare CUDA context.
const LEAST_MIB: f64 = 1000.0;
/// A job that worked below this mean utilization is taken for a server.
const SERVER_PERCENT: f64 = 30.0;

/// How long a pause must be to be a warning.
struct Patience {
    least_ms: i64,
    times_the_longest_before: i64,
}

const WITH_A_JOB: Patience = Patience { least_ms: SHORTEST_MS, times_the_longest_before: 2 };
const WITH_A_SERVER: Patience = Patience { least_ms: HOUR_MS, times_the_longest_before: 5 };

const SPEC: Spec = Spec::of_a_job(FindingKind::IdleHolder, &[&[Metric::GpuUtilization]], SHORTEST_MS);
const ABANDONED: Advice = Advice::warning(
    Action::RestartJob,
    "Ask its owner to end or restart it: an open notebook or a job that is stuck keeps others off the GPU.",
);
const WAITING: Advice = Advice::info(
    Action::None,
    "Nothing, if it is a server that waits for requests. A GPU that is used so seldom could be shared.",
);

pub struct IdleHolder;

impl Rule for IdleHolder {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn obstacle(&self, case: &Case) -> Option<String> {
        let live =
            case.live.filter(|live| live.reading.is_some() && live.list_absence.is_some_and(Absence::is_a_failure))?;
        Some(format!("the process list cannot be read: {}", live.processes.as_ref().err()?))
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        let mut reported: Vec<Range<usize>> = Vec::new();
        for (holder, life) in case.jobs() {
            if memory_of(holder).is_some_and(|mib| mib < LEAST_MIB) {
                continue;
            }
            let mut pauses = runs(life.clone(), |slot| is_idle(case, holder, slot));
            let mut history = None;
            if let Some(holder) = holder
                && let Some(own) = shared_gpu::last_pause(case, holder, &life, SHORTEST_MS)?
            {
                pauses.retain(|pause| pause.slots.end <= own.pause.slots.start);
                pauses.push(own.pause);
                history = Some((own.worked_percent, own.longest_before_ms));
            }
            for pause in pauses.iter().filter(|pause| pause.observed_ms >= SHORTEST_MS) {
                // Processes that sit idle together are one finding, in the name of the largest.
                let is_shared = history.is_some() && pause.open;
                let is_known =
                    |slots: &Range<usize>| slots.contains(&pause.slots.start) && slots.end >= pause.slots.end;
                if reported.iter().any(is_known) && !is_shared {
                    continue;
                }
                if uses_video_engines(case, case.timeline.span(&pause.slots))? {
                    continue;
                }
                reported.push(pause.slots.clone());
                let (worked_percent, longest_before_ms) = history.unwrap_or_else(|| {
                    let earlier = pauses.iter().filter(|other| !other.open).map(|other| other.observed_ms);
                    (case.mean(Metric::GpuUtilization, life.start..pause.slots.start), earlier.max().unwrap_or(0))
                });
                let patience =
                    if worked_percent.is_some_and(|mean| mean < SERVER_PERCENT) { WITH_A_SERVER } else { WITH_A_JOB };
                let least_ms = patience.least_ms.max(patience.times_the_longest_before * longest_before_ms);
                let advice = if pause.open && pause.observed_ms >= least_ms { ABANDONED } else { WAITING };
                episodes.push(describe(case, holder, pause, advice, is_shared));
            }
        }
        Ok(Outcome::Judged(episodes))
    }
}

fn memory_of(holder: Option<&ProcessRecord>) -> Option<f64> {
    holder?.last_memory_mib
}

fn is_idle(case: &Case, holder: Option<&ProcessRecord>, slot: usize) -> Option<(bool, i64)> {
    let work = case.at(Metric::GpuUtilization, slot)?;
    let idle = work.mean < IDLE_MEAN_PERCENT && work.max < IDLE_PEAK_PERCENT;
    let Some(holder) = holder else {
        return Some((idle && case.at(Metric::MemoryUsed, slot)?.min >= case.beyond_a_desktop_mib(), work.covered_ms));
    };
    // A slot that the process shares with the job before or after it says nothing of the process.
    let span = case.timeline.slots[slot];
    let life = Window::new(holder.first_seen, holder.last_seen + case.gpu.interval_ms);
    let own_ms = span.intersect(life)?.length_ms();
    (idle || span.end <= life.end || case.exit_of(holder).is_none()).then_some((idle, work.covered_ms.min(own_ms)))
}

fn uses_video_engines(case: &Case, span: Window) -> Result<bool, ReadError> {
    let peak = |engine| case.read_peak(engine, span).map(Option::unwrap_or_default);
    Ok(peak(Metric::EncoderUtilization)?.max(peak(Metric::DecoderUtilization)?) >= IDLE_PEAK_PERCENT)
}

fn describe(case: &Case, holder: Option<&ProcessRecord>, pause: &Run, advice: Advice, is_shared: bool) -> Episode {
    let mean = |metric| case.mean(metric, pause.slots.clone());
    let memory = memory_of(holder).or(mean(Metric::MemoryUsed));
    let held = memory.map_or("memory".into(), |mib| format!("{mib:.0} MiB"));
    let ended_at = case.end_of_run(pause, holder);
    let verb = if ended_at.is_none() { "has held" } else { "held" };
    let length = whole_minutes(pause.observed_ms);
    let others = if is_shared { ", beside others that work" } else { "" };
    Episode {
        summary: format!("{} {verb} {held} on {} for {length} without work{others}.", culprit(holder), case.label()),
        evidence: evidence([
            ("idle_seconds", seconds(pause.observed_ms)),
            ("memory_mib", memory),
            ("mean_utilization_percent", mean(Metric::GpuUtilization)),
            ("mean_power_watts", mean(Metric::PowerDraw)),
        ]),
        ..SPEC.episode_of(holder, advice, case.timeline.span(&pause.slots).start, ended_at)
    }
}
