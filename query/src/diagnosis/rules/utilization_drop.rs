//! A job whose utilization has fallen well below its own earlier level, and has stayed there.
//!
//! A server's load wanders all day, so the earlier level must have been steady, and either just before the fall or so
//! high that the job had been keeping the GPU full.

use std::ops::Range;

use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{Action, Episode, FindingKind, Metric, ProcessRecord, ReadError, Step, Window};

use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::Run;
use crate::diagnosis::words::{culprit, evidence, seconds, whole_minutes};

const SHORTEST_MS: i64 = 30 * MINUTE_MS;
/// It has fallen at this share of the level, and recovered at that share.
const FALLEN: f64 = 2.0 / 3.0;
const RECOVERED: f64 = 0.8;
/// Recovery is judged over this time, so that one good minute does not end it.
const RECOVERY_MS: i64 = 10 * MINUTE_MS;
/// A level is taken from up to this much time, and at least that much.
const LEVEL_MS: i64 = HOUR_MS;
const SHORTEST_LEVEL_MS: i64 = 15 * MINUTE_MS;
/// It is steady if this share of that time was within that share of it.
const STEADY_TIME: f64 = 0.6;
const STEADY_WITHIN: f64 = 0.12;
const LEAST_LEVEL_PERCENT: f64 = 40.0;
const FULL_PERCENT: f64 = 90.0;
/// Below this, it is a pause or an idle holder.
const IDLE_PERCENT: f64 = 3.0;
/// Without processes, it is the same job while its memory stays within this share of what it took before.
const SAME_MEMORY: f64 = 0.1;

const SPEC: Spec =
    Spec::of_a_job(FindingKind::UtilizationDrop, &[&[Metric::GpuUtilization]], SHORTEST_LEVEL_MS + SHORTEST_MS);
const LASTING: Advice = Advice::warning(
    Action::Watch,
    "Watch the job's pace. If it has slowed, look for what changed at that time: its storage or network, a neighbour \
     that takes the CPU, or a slower rank.",
);
const OVER: Advice = Advice::info(Action::None, "Nothing now: it is over.");

pub struct UtilizationDrop;

impl Rule for UtilizationDrop {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        let mut reported: Vec<Range<usize>> = Vec::new();
        for (holder, life) in case.jobs() {
            // A process's first and last slot are partly another's.
            let has_left = holder.is_some_and(|holder| case.exit_of(holder).is_some());
            let life = life.start + usize::from(holder.is_some())..life.end.saturating_sub(usize::from(has_left));
            for fall in falls(case, holder, life) {
                if !reported.iter().any(|slots| slots.contains(&fall.run.slots.start)) {
                    reported.push(fall.run.slots.clone());
                    episodes.push(describe(case, holder, &fall));
                }
            }
        }
        Ok(Outcome::Judged(episodes))
    }
}

struct Fall {
    run: Run,
    level: Level,
}

#[derive(Clone)]
struct Level {
    percent: f64,
    slots: Range<usize>,
}

fn work(case: &Case, slots: Range<usize>) -> impl Iterator<Item = Step> {
    case.steps(Metric::GpuUtilization, slots)
}

fn observed_ms(case: &Case, slots: Range<usize>) -> i64 {
    work(case, slots).map(|step| step.covered_ms).sum()
}

/// The median utilization, weighted by time.
fn median(case: &Case, slots: Range<usize>) -> Option<f64> {
    let mut steps: Vec<Step> = work(case, slots).collect();
    steps.sort_by(|a, b| a.mean.total_cmp(&b.mean));
    let mut left_ms = steps.iter().map(|step| step.covered_ms).sum::<i64>() / 2;
    let is_middle = |step: &&Step| {
        left_ms -= step.covered_ms;
        left_ms < 0
    };
    steps.iter().find(is_middle).map(|step| step.mean)
}

/// The steady level, if there was one, in the hour before `slot`.
fn level_before(case: &Case, first: usize, slot: usize) -> Option<Level> {
    let end = case.timeline.slots[slot].start;
    let slots = case.timeline.within(Window::new(end - LEVEL_MS, end)).start.max(first)..slot;
    let all_ms = observed_ms(case, slots.clone());
    let percent = median(case, slots.clone()).filter(|&percent| percent >= LEAST_LEVEL_PERCENT)?;
    let near = work(case, slots.clone()).filter(|step| (step.mean - percent).abs() <= STEADY_WITHIN * percent);
    let near_ms: i64 = near.map(|step| step.covered_ms).sum();
    (all_ms >= SHORTEST_LEVEL_MS && near_ms as f64 >= STEADY_TIME * all_ms as f64).then_some(Level { percent, slots })
}

fn falls(case: &Case, holder: Option<&ProcessRecord>, life: Range<usize>) -> Vec<Fall> {
    let mut falls = Vec::new();
    let mut highest: f64 = 0.0;
    let mut full: Option<Level> = None;
    let mut slot = life.start;
    while slot < life.end {
        let now = case.at(Metric::GpuUtilization, slot).map(|step| step.mean);
        highest = highest.max(now.unwrap_or_default());
        let has_left_full = now < Some(FULL_PERCENT) && slot > life.start && {
            case.at(Metric::GpuUtilization, slot - 1).is_some_and(|before| before.mean >= FULL_PERCENT)
        };
        let is_low = now.is_some_and(|now| now <= FALLEN * highest);
        let recent = (is_low || has_left_full).then(|| level_before(case, life.start, slot)).flatten();
        full = recent.clone().filter(|level| level.percent >= FULL_PERCENT).or(full);
        let levels = [recent, full.clone()].into_iter().flatten();
        let mut fallen_from = levels.filter(|level| now.is_some_and(|now| now <= FALLEN * level.percent));
        match fallen_from.find_map(|level| follow(case, holder, slot..life.end, level)) {
            Some(fall) => {
                slot = fall.run.slots.end;
                falls.push(fall);
            }
            None => slot += 1,
        }
    }
    falls
}

/// The fall from `level` that begins with `slots`, if it lasts.
fn follow(case: &Case, holder: Option<&ProcessRecord>, slots: Range<usize>, level: Level) -> Option<Fall> {
    let memory_before = || case.steps(Metric::MemoryUsed, level.slots.clone());
    let least_mib = (1.0 - SAME_MEMORY) * memory_before().map(|used| used.min).fold(f64::INFINITY, f64::min);
    let most_mib = (1.0 + SAME_MEMORY) * memory_before().map(|used| used.max).fold(0.0, f64::max);
    let is_another_job = |slot| {
        holder.is_none()
            && case.at(Metric::MemoryUsed, slot).is_some_and(|used| used.min < least_mib || used.mean > most_mib)
    };
    let is_high = |percent: Option<f64>| percent >= Some(RECOVERED * level.percent);
    let recovers_at = |slot: usize| {
        let start = case.timeline.slots[slot].start;
        let ahead = slot..case.timeline.within(Window::new(start, start + RECOVERY_MS)).end.min(slots.end);
        let has_lasted = ahead.end < slots.end || 2 * observed_ms(case, ahead.clone()) >= RECOVERY_MS;
        is_high(case.mean(Metric::GpuUtilization, slot..slot + 1)) && has_lasted && is_high(median(case, ahead))
    };
    let end = slots.clone().find(|&slot| is_another_job(slot) || recovers_at(slot));
    let mut low = slots.start..end.unwrap_or(slots.end);
    // Once it stops working altogether, it is another trouble.
    let works = |&slot: &usize| case.at(Metric::GpuUtilization, slot).is_some_and(|step| step.mean >= IDLE_PERCENT);
    let worked_until = low.clone().rfind(works)? + 1;
    let has_stopped = observed_ms(case, worked_until..low.end) >= SHORTEST_MS;
    low.end = if has_stopped { worked_until } else { low.end };

    let run = Run { observed_ms: observed_ms(case, low.clone()), open: end.is_none() && !has_stopped, slots: low };
    if run.observed_ms < SHORTEST_MS
        || !(IDLE_PERCENT..=FALLEN * level.percent).contains(&median(case, run.slots.clone())?)
    {
        return None;
    }
    // A neighbour that leaves takes its share of the utilization with it.
    let span = case.timeline.span(&run.slots);
    let was_beside = |other: &ProcessRecord| {
        let level_start = case.timeline.slots[level.slots.start].start;
        other.last_seen > level_start && other.last_seen < span.start + SHORTEST_MS && other.first_seen < span.start
    };
    let is_other = |other: &&ProcessRecord| {
        holder.is_some_and(|own| own.id != other.id && other.last_seen > own.first_seen + MINUTE_MS)
    };
    (!case.holders.iter().filter(is_other).any(was_beside)).then_some(Fall { run, level })
}

fn describe(case: &Case, holder: Option<&ProcessRecord>, Fall { run, level }: &Fall) -> Episode {
    let now = median(case, run.slots.clone()).unwrap_or_default();
    let ended_at = case.end_of_run(run, holder);
    let (advice, verb) = if ended_at.is_none() { (LASTING, "has kept") } else { (OVER, "kept") };
    Episode {
        summary: format!(
            "{} {verb} {} only {now:.0}% busy for {}, down from {:.0}%.",
            culprit(holder),
            case.label(),
            whole_minutes(run.observed_ms),
            level.percent
        ),
        evidence: evidence([
            ("utilization_percent", Some(now)),
            ("earlier_utilization_percent", Some(level.percent)),
            ("low_seconds", seconds(run.observed_ms)),
        ]),
        ..SPEC.episode_of(holder, advice, case.timeline.span(&run.slots).start, ended_at)
    }
}
