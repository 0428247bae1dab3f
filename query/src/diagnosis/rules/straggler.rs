//! A GPU that runs slower than others that do the same work, and so holds back all of them.

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Action, Episode, FindingKind, JobKind, Metric, ProcessRecord, ReadError, SourceHealth};

use crate::diagnosis::case::Case;
use crate::diagnosis::inquiry::Inquiry;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::{Run, runs};
use crate::diagnosis::words::{evidence, seconds, whole_minutes};
use crate::trend::quantile;

const SHORTEST_MS: i64 = 10 * MINUTE_MS;
/// A clock near the threshold crosses it now and then. Runs this close are one, if it was slow this share of the time.
const FLICKER_MS: i64 = 3 * MINUTE_MS;
const MOSTLY: f64 = 0.8;
const WORKING_PERCENT: f64 = 50.0;
/// Healthy GPUs at their power limit differ by up to a tenth.
const SLOW: f64 = 0.85;
/// GPUs that merely look alike may run other jobs, so it must be slower still: beside several, and beside one.
const SLOW_BESIDE_LOOK_ALIKES: f64 = 0.81;
const SLOW_BESIDE_ONE_LOOK_ALIKE: f64 = 0.75;
/// A heavier job also lowers the clock, but it draws more. A straggler does not.
const MOST_POWER: f64 = 1.02;
const AT_THE_LIMIT: f64 = 0.95;
/// The ranks of one job start together and hold about the same memory.
const START_APART_MS: i64 = 2 * MINUTE_MS;
const MEMORY_APART: f64 = 0.04;
/// Where they are known to be one job, there is room for the extra memory of the first rank.
const MEMORY_APART_IN_ONE_JOB: f64 = 0.15;

const SPEC: Spec = Spec {
    afterwards: "Nothing now: it has ended. Watch whether the same GPU trails in the next job.",
    ..Spec::of_a_job(FindingKind::Straggler, &[&[Metric::SmClock]], SHORTEST_MS)
};
const ADVICE: Advice = Advice::warning(
    Action::Inspect,
    "A job in lockstep runs at its slowest GPU's pace. Inspect this GPU's temperature, power limit and locked clocks \
     beside the others' (nvidia-smi -q -d PERFORMANCE,CLOCK); nvidia-smi -rgc unlocks clocks.",
);

pub struct Straggler;

/// The medians of the GPUs that did like work in one slot.
struct Peers {
    count: usize,
    clock_mhz: Option<f64>,
    watts: Option<f64>,
    limit_watts: Option<f64>,
    /// Whether a scheduler or a container says that they are one job, rather than their looks.
    certain: bool,
}

impl Rule for Straggler {
    fn spec(&self) -> Spec {
        SPEC
    }

    /// Peers are told by their owners.
    fn obstacle_of_machine(&self, inquiry: &Inquiry) -> Option<String> {
        let why = inquiry.failure_of(SourceHealth::OWNERS).filter(|_| inquiry.present.is_some())?;
        Some(format!("the owners of processes cannot be read: {why}"))
    }

    fn judge(&self, case: &Case, host: &[Case]) -> Result<Outcome, ReadError> {
        let siblings = case.siblings(host);
        if !case.timeline.all().rev().any(|slot| peers_in(case, &siblings, slot).is_some()) {
            return Ok(Outcome::TooEarly("no other GPU did like work"));
        }
        let clock = |case: &Case, slot| case.at(Metric::SmClock, slot).map(|clock| clock.mean);
        let trails = |slot| {
            let works = case.at(Metric::GpuUtilization, slot).is_some_and(|work| work.mean >= WORKING_PERCENT);
            let outruns = |own: f64| siblings.iter().any(|other| clock(other, slot) >= Some(own / SLOW));
            works && clock(case, slot).is_some_and(outruns)
        };
        // Finding peers is costly, and most GPUs never trail any other.
        if !case.timeline.all().any(trails) {
            return Ok(Outcome::Judged(Vec::new()));
        }
        let peers: Vec<Option<Peers>> = case.timeline.all().map(|slot| peers_in(case, &siblings, slot)).collect();
        let slow = runs(case.timeline.all(), |slot| is_slow(case, peers[slot].as_ref()?, slot));
        let lasting = case.timeline.join(slow, FLICKER_MS).into_iter().filter(|run| run.observed_ms >= SHORTEST_MS);
        Ok(Outcome::Judged(
            lasting.filter(is_mostly_slow(case, &peers)).filter_map(|run| describe(case, &peers, run)).collect(),
        ))
    }
}

/// Joined runs count only if the GPU was slow in most of the time in which it could be compared.
fn is_mostly_slow<'a>(case: &'a Case, peers: &'a [Option<Peers>]) -> impl Fn(&Run) -> bool + 'a {
    move |run| {
        let compared = run.slots.clone().filter_map(|slot| is_slow(case, peers[slot].as_ref()?, slot));
        run.observed_ms as f64 >= MOSTLY * compared.map(|(_, ms)| ms).sum::<i64>() as f64
    }
}

fn describe(case: &Case, peers: &[Option<Peers>], mut run: Run) -> Option<Episode> {
    let since_last_compared = case.timeline.span(&(run.slots.end - 1..case.timeline.slots.len()));
    run.open &= since_last_compared.length_ms() <= SHORTEST_MS;
    let compared = || run.slots.clone().filter_map(|slot| Some((slot, peers[slot].as_ref()?)));
    let median = |value: &dyn Fn(usize, &Peers) -> Option<f64>| {
        quantile(&mut compared().filter_map(|(slot, peers)| value(slot, peers)).collect::<Vec<_>>(), 0.5)
    };
    let own = |metric| median(&|slot, _| Some(case.at(metric, slot)?.mean));
    let clock = own(Metric::SmClock)?;
    let theirs = median(&|_, peers| peers.clock_mhz)?;
    let holder = case.main_holder(run.slots.end - 1);
    let length = whole_minutes(run.observed_ms);
    Some(Episode {
        process: holder.map(|holder| holder.process.clone()),
        summary: format!(
            "{} ran at {clock:.0} MHz for {length}, while GPUs with like work ran at {theirs:.0} MHz.",
            case.label()
        ),
        evidence: evidence([
            ("sm_clock_mhz", Some(clock)),
            ("peer_sm_clock_mhz", Some(theirs)),
            ("power_draw_watts", own(Metric::PowerDraw)),
            ("peer_power_draw_watts", median(&|_, peers| peers.watts)),
            ("peers", median(&|_, peers| Some(peers.count as f64))),
            ("slow_seconds", seconds(run.observed_ms)),
        ]),
        ..SPEC.episode(ADVICE, case.timeline.span(&run.slots).start, case.end_of_run(&run, holder))
    })
}

fn is_slow(case: &Case, peers: &Peers, slot: usize) -> Option<(bool, i64)> {
    let clock = case.at(Metric::SmClock, slot)?;
    let watts = case.at(Metric::PowerDraw, slot).map(|power| power.mean);
    let limit = case.highest(Metric::PowerLimit);
    let draws_more = watts.zip(peers.watts).is_some_and(|(own, theirs)| own > MOST_POWER * theirs);
    let at_the_common_limit =
        watts.zip(limit).is_some_and(|(watts, limit)| watts >= AT_THE_LIMIT * limit) && limit >= peers.limit_watts;
    let heavier_work = !peers.certain && (draws_more || at_the_common_limit);
    let slow = match peers.count {
        _ if peers.certain => SLOW,
        1 => SLOW_BESIDE_ONE_LOOK_ALIKE,
        _ => SLOW_BESIDE_LOOK_ALIKES,
    };
    Some((clock.mean <= slow * peers.clock_mhz? && !heavier_work, clock.covered_ms))
}

fn peers_in(case: &Case, siblings: &[&Case], slot: usize) -> Option<Peers> {
    let utilization = |case: &Case| case.at(Metric::GpuUtilization, slot).map(|work| work.mean);
    let own_work = utilization(case).filter(|&percent| percent >= WORKING_PERCENT)?;
    let memory = |case: &Case| case.at(Metric::MemoryUsed, slot).map(|used| used.mean);
    let holder = case.main_holder(slot);
    let mut certain = true;
    let mut does_like_work = |other: &Case| {
        let same_job = match (holder, other.main_holder(slot)) {
            (Some(own), Some(theirs)) => are_one_job(own, theirs),
            _ => None,
        };
        let apart = if same_job == Some(true) { MEMORY_APART_IN_ONE_JOB } else { MEMORY_APART };
        let alike =
            memory(case).zip(memory(other)).map(|(own, theirs)| (own - theirs).abs() <= apart * own.max(theirs));
        // Idle time lowers a mean clock, so a GPU that works less than another is not slower for that.
        let as_busy = utilization(other).is_some_and(|theirs| theirs >= WORKING_PERCENT && own_work >= theirs - 5.0);
        let like = as_busy && same_job != Some(false) && alike.unwrap_or(holder.is_some());
        certain &= !like || same_job.is_some();
        like
    };
    let alike: Vec<&Case> = siblings.iter().copied().filter(|other| does_like_work(other)).collect();
    let median = |value: &dyn Fn(&Case) -> Option<f64>| {
        quantile(&mut alike.iter().filter_map(|other| value(other)).collect::<Vec<_>>(), 0.5)
    };
    (!alike.is_empty()).then(|| Peers {
        count: alike.len(),
        clock_mhz: median(&|other| Some(other.at(Metric::SmClock, slot)?.mean)),
        watts: median(&|other| Some(other.at(Metric::PowerDraw, slot)?.mean)),
        limit_watts: median(&|other| other.highest(Metric::PowerLimit)),
        certain,
    })
}

/// `None` where nothing speaks against it, and nothing proves it.
fn are_one_job(a: &ProcessRecord, b: &ProcessRecord) -> Option<bool> {
    let job = |record: &ProcessRecord| Some(record.process.job()).filter(|job| job.kind != JobKind::Pid);
    fn program(record: &ProcessRecord) -> [&Option<String>; 3] {
        [&record.process.user, &record.process.name, &record.process.script]
    }
    let together = (a.first_seen - b.first_seen).abs() <= START_APART_MS;
    if !together || job(a) != job(b) || program(a) != program(b) {
        return Some(false);
    }
    (a.process.pid == b.process.pid || job(a).is_some()).then_some(true)
}
