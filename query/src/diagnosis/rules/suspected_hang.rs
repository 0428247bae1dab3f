//! Full utilization at near-idle power after real work: a kernel that spins, as a collective does when a peer has died.

use std::ops::Range;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS};
use gpulore_model::{Action, Detail, Episode, FindingKind, Metric, ProcessRecord, ReadError, Window, throttle};

use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::{Run, runs};
use crate::diagnosis::words::{culprit, evidence, seconds, whole_minutes};
use crate::trend::quantile;

const SHORTEST_MS: i64 = 10 * MINUTE_MS;
const FULL_PERCENT: f64 = 95.0;
const WORKING_PERCENT: f64 = 50.0;
/// A spinning kernel hardly touches memory, which tells it from inference that is bound by memory.
const QUIET_BUS_PERCENT: f64 = 5.0;

/// The most that near-idle power is, as shares of the power at work and of the limit.
struct Low {
    of_work: f64,
    of_limit: f64,
}

const LOW_WITH_A_QUIET_BUS: Low = Low { of_work: 0.6, of_limit: 0.55 };
const LOW_WITH_AN_UNKNOWN_BUS: Low = Low { of_work: 0.4, of_limit: 0.3 };
/// Ranks wait like this while one of them saves or evaluates, so a stall must outlast the job's earlier ones this much.
const TIMES_EARLIER_STALLS: i64 = 2;
const SLOWED: u64 = throttle::HW_SLOWDOWN | throttle::SW_THERMAL | throttle::HW_THERMAL | throttle::POWER_BRAKE;

const SPEC: Spec =
    Spec::of_a_job(FindingKind::SuspectedHang, &[&[Metric::GpuUtilization], &[Metric::PowerDraw]], SHORTEST_MS);
const HANG: Advice = Advice::warning(
    Action::RestartJob,
    "See whether the job's log has stopped, and where it waits (py-spy dump). A rank that has died, here or on another \
     node, leaves the others spinning: restart the job from its last checkpoint.",
);
const WAIT: Advice = Advice::info(
    Action::None,
    "Nothing, if it waited for another rank to save or evaluate: it has come out of such a stall.",
);

pub struct SuspectedHang;

impl Rule for SuspectedHang {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        let mut judged: Vec<Range<usize>> = Vec::new();
        for (holder, life) in case.jobs() {
            let Some(work_watts) = working_power(case, holder, &life)? else { continue };
            let stalls = runs(life.clone(), |slot| is_stalled(case, slot, work_watts));
            for (place, stall) in stalls.iter().enumerate().filter(|(_, stall)| stall.observed_ms >= SHORTEST_MS) {
                let is_new = !judged.iter().any(|slots| slots.start < stall.slots.end && stall.slots.start < slots.end);
                judged.push(stall.slots.clone());
                if is_new && follows_work(case, holder, &life, stall, work_watts) {
                    let longest_before_ms = stalls[..place].iter().map(|other| other.observed_ms).max();
                    let is_unusual = stall.observed_ms >= TIMES_EARLIER_STALLS * longest_before_ms.unwrap_or_default();
                    let advice = if is_unusual && ends_the_job(stall, &life) { HANG } else { WAIT };
                    episodes.push(describe(case, holder, stall, work_watts, advice));
                }
            }
        }
        Ok(Outcome::Judged(episodes))
    }
}

/// A job's last slot may be shared with what came after it.
fn ends_the_job(stall: &Run, life: &Range<usize>) -> bool {
    stall.open || stall.slots.end + 1 >= life.end
}

/// What the job draws when it works: the upper part of its busy slots, or its last day's if it was stalled all along.
fn working_power(case: &Case, holder: Option<&ProcessRecord>, life: &Range<usize>) -> Result<Option<f64>, ReadError> {
    let is_busy =
        |&slot: &usize| case.at(Metric::GpuUtilization, slot).is_some_and(|work| work.mean >= WORKING_PERCENT);
    let mut watts: Vec<f64> =
        life.clone().filter(is_busy).filter_map(|slot| Some(case.at(Metric::PowerDraw, slot)?.mean)).collect();
    let Some(&first) = watts.first() else { return Ok(None) };
    let count = watts.len();
    // The second highest, so that one odd slot is not taken for work.
    let highest = quantile(&mut watts, (count as f64 - 1.5) / count as f64);
    let looks_stalled =
        case.highest(Metric::PowerLimit).is_some_and(|limit| first <= LOW_WITH_AN_UNKNOWN_BUS.of_limit * limit);
    let start = case.timeline.span(life).start;
    let Some(holder) = holder.filter(|holder| looks_stalled && holder.first_seen < start) else { return Ok(highest) };
    let before = Window::new(holder.first_seen.max((start - 7 * DAY_MS).floor(HOUR_MS)), start);
    let earlier = case.read_aggregate(Metric::PowerDraw, before, Detail::Percentiles)?.percentiles;
    Ok(highest.into_iter().chain(earlier.map(|[_, _, p99]| p99)).reduce(f64::max))
}

fn is_stalled(case: &Case, slot: usize, work_watts: f64) -> Option<(bool, i64)> {
    let work = case.at(Metric::GpuUtilization, slot)?;
    let power = case.at(Metric::PowerDraw, slot)?;
    let bus = case.at(Metric::MemoryUtilization, slot);
    let Low { of_work, of_limit } = if bus.is_some() { LOW_WITH_A_QUIET_BUS } else { LOW_WITH_AN_UNKNOWN_BUS };
    // The lowest limit, since lowering it takes power down too.
    let limit = case.screened(Metric::PowerLimit).and_then(|limit| limit.min);
    let slowed = case
        .at(Metric::ThrottleReasons, slot)
        .is_some_and(|mask| mask.min as u64 & (SLOWED | throttle::POWER_CAP) != 0);
    let stalled = work.mean >= FULL_PERCENT
        && power.mean <= of_work * work_watts
        && limit.is_none_or(|limit| power.mean <= of_limit * limit)
        && bus.is_none_or(|bus| bus.mean <= QUIET_BUS_PERCENT)
        && !slowed;
    Some((stalled, work.covered_ms))
}

/// Whether the same job worked before it stalled. Without processes, the same job is one that kept its memory.
fn follows_work(
    case: &Case,
    holder: Option<&ProcessRecord>,
    life: &Range<usize>,
    stall: &Run,
    work_watts: f64,
) -> bool {
    let works = |&slot: &usize| case.at(Metric::PowerDraw, slot).is_some_and(|power| power.mean > 0.7 * work_watts);
    let last_work = (life.start..stall.slots.start).rfind(works);
    let Some(holder) = holder else {
        let memory = |slot| case.at(Metric::MemoryUsed, slot);
        let held = memory(stall.slots.start).map_or(0.0, |used| used.mean);
        let kept = |slot| {
            memory(slot).is_none_or(|used| used.max >= 0.9 * held && used.min >= 0.5 * held && used.min <= 1.1 * held)
        };
        return last_work.is_some_and(|worked| (worked..stall.slots.start).all(kept));
    };
    let life_start = case.timeline.span(life).start;
    // Its first slot may hold the work of the job before it.
    last_work.is_some_and(|slot| case.timeline.slots[slot].start >= holder.first_seen)
        || (holder.first_seen < life_start && stall.slots.start == life.start && stall.open)
}

fn describe(case: &Case, holder: Option<&ProcessRecord>, stall: &Run, work_watts: f64, advice: Advice) -> Episode {
    let watts = case.mean(Metric::PowerDraw, stall.slots.clone());
    let ended_at = case.end_of_run(stall, holder);
    let who = culprit(holder);
    let verb = if ended_at.is_none() { "has kept" } else { "kept" };
    let length = whole_minutes(stall.observed_ms);
    let low = watts.unwrap_or_default();
    Episode {
        summary: format!(
            "{who} {verb} {} fully busy at only {low:.0} W for {length}, after working at {work_watts:.0} W.",
            case.label()
        ),
        evidence: evidence([
            ("stalled_seconds", seconds(stall.observed_ms)),
            ("mean_utilization_percent", case.mean(Metric::GpuUtilization, stall.slots.clone())),
            ("mean_power_watts", watts),
            ("working_power_watts", Some(work_watts)),
            ("mean_memory_utilization_percent", case.mean(Metric::MemoryUtilization, stall.slots.clone())),
        ]),
        ..SPEC.episode_of(holder, advice, case.timeline.span(&stall.slots).start, ended_at)
    }
}
