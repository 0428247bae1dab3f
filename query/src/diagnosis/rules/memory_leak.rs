//! Memory that is taken steadily and never given back.
//!
//! The rule looks at the floor of a job's memory, so that peaks which come and go do not count, and at the end of its
//! life, so that memory which was allocated and then held does not.

use gpulore_model::time::{HOUR_MS, MINUTE_MS, format_duration_ms};
use gpulore_model::{Action, Episode, FindingKind, Metric, ProcessRecord, ReadError, Step, Timestamp, Window};

use crate::diagnosis::case::{Case, is_same_process};
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec, ended};
use crate::diagnosis::timeline::{Run, Track, runs};
use crate::diagnosis::words::{culprit, evidence, owner};
use crate::trend;

const WARM_UP_MS: i64 = 5 * MINUTE_MS;
const SHORTEST_MS: i64 = 24 * MINUTE_MS;
const SHORTEST_LIFE_MS: i64 = WARM_UP_MS + SHORTEST_MS;
const LEAST_RISE_MIB: f64 = 200.0;
/// A stretch is cut into this many parts, whose floors must climb.
const PARTS: usize = 6;
/// Each part must rise by between these multiples of its even share. A new phase of a job grows at one stroke.
const LEAST_SHARE: f64 = 0.3;
const MOST_SHARE: f64 = 2.1;
/// Each stretch that is tried is this much of the one before, since a leak can begin at any time.
const SHRINK: f64 = 0.8;
/// A leak that takes longer than this to fill the GPU is only information.
const WARN_WITHIN_HOURS: f64 = 7.0 * 24.0;
/// Without processes, a fall below this much memory parts one job from the next.
const EMPTY_MIB: f64 = 1000.0;

/// A forecast needs a reading that is at most this old.
const FRESH_MS: i64 = 15 * MINUTE_MS;
/// A leak has stopped once memory has gained less than this share of what its rate would have added.
const STOPPED: f64 = 0.25;
const GROWTH: &str = "growth_mib_per_hour";

const SPEC: Spec =
    Spec::of_a_job(FindingKind::MemoryLeak, &[&[Metric::MemoryUsed, Metric::ProcessCount]], SHORTEST_LIFE_MS);
const SOON_FULL: Advice = Advice::warning(
    Action::RestartJob,
    "Have the job save a checkpoint, and restart it before memory runs out. Look for tensors that are kept from step to \
     step, such as a loss that is logged without .item(), or a cache without a bound.",
);
const SLOW: Advice = Advice::info(Action::Watch, "Watch it: at this rate memory lasts for more than a week.");
const OVER: &str = "Watch the job's next run. Look for tensors that are kept from step to step, such as a loss that is \
    logged without .item(), or a cache without a bound.";

type Point = (Timestamp, Step);
/// Its process if that is known, its start and its memory.
type Job<'a> = (Option<&'a ProcessRecord>, Timestamp, Track);

struct Leak {
    /// The stretch that was judged.
    span: Window,
    mib_per_hour: f64,
    from_mib: f64,
    to_mib: f64,
}

pub struct MemoryLeak;

impl Rule for MemoryLeak {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        for (holder, born, track) in memory_of_jobs(case)? {
            let points = points(case, track, born + WARM_UP_MS);
            if let Some(leak) = find(&points) {
                // What leaks from the end of its warm-up on has leaked from its start.
                let since = beginning(&points, &leak).unwrap_or(born.max(case.span.start));
                episodes.push(describe(case, holder, &leak, since.floor(MINUTE_MS))?);
            }
        }
        Ok(Outcome::Judged(episodes))
    }

    /// A leak that has become uneven is no longer found, but it has not ended while memory still grows.
    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let is_own =
            |holder: &&ProcessRecord| open.process.as_ref().is_some_and(|own| is_same_process(own, &holder.process));
        let holder = case.holders.iter().find(is_own);
        let track = match holder {
            Some(holder) => {
                case.timeline.read(1, |steps| case.inquiry.reader.process_steps(&[(holder, steps)]))?.concat()
            }
            None => case.timeline.all().map(|slot| case.at(Metric::MemoryUsed, slot)).collect(),
        };
        let has_left = open.process.is_some() && holder.is_none() && case.latest(Metric::ProcessCount).is_some();
        let rate = open.number(GROWTH).unwrap_or_default();
        let stopped_at = || stop(&points(case, track, open.since), rate);
        let ended_at = case.end_of_job(holder).or(has_left.then(|| case.observed_until())).or_else(stopped_at);
        let who = open.process.as_deref().map_or("A job".into(), owner);
        let over = Episode {
            action: Action::Watch,
            advice: OVER.into(),
            summary: format!("{who} leaked {rate:.0} MiB an hour on {}.", case.label()),
            evidence: open.evidence.iter().filter(|(name, _)| name != "hours_until_full").cloned().collect(),
            ..open.clone()
        };
        Ok(ended(&over, ended_at))
    }
}

fn points(case: &Case, track: Track, from: Timestamp) -> Vec<Point> {
    let slots = case.timeline.slots.iter().zip(track).filter(|(slot, _)| slot.start >= from);
    slots.filter_map(|(slot, step)| Some((slot.start + slot.length_ms() / 2, step?))).collect()
}

/// The lowest memory from `start` on, for `length_ms`.
fn floor(points: &[Point], start: Timestamp, length_ms: i64) -> Option<f64> {
    let from = |at: Timestamp| points.partition_point(|point| point.0 < at);
    points[from(start)..from(start + length_ms)].iter().map(|point| point.1.min).reduce(f64::min)
}

/// When a leak of `mib_per_hour` stopped, if the floor of the last of `points` has all but stood still.
fn stop(points: &[Point], mib_per_hour: f64) -> Option<Timestamp> {
    let end = points.last()?.0 + 1;
    // Long enough for a leak in steps to take another.
    let part_ms = ((end - points[0].0) / PARTS as i64).max(SHORTEST_MS / 2);
    let rise = floor(points, end - part_ms, part_ms)? - floor(points, end - 2 * part_ms, part_ms)?;
    (rise < STOPPED * mib_per_hour * part_ms as f64 / HOUR_MS as f64).then_some(end - 2 * part_ms)
}

/// The last time at which memory was as low as before the leak. `None` if it leaked from the first of `points`.
fn beginning(points: &[Point], leak: &Leak) -> Option<Timestamp> {
    let part_ms = leak.span.length_ms() / PARTS as i64 + 1;
    let even_share = leak.mib_per_hour * part_ms as f64 / HOUR_MS as f64;
    let mut start = leak.span.start;
    let mut base = floor(points, start, part_ms)?;
    while let Some(lower) = floor(points, start - part_ms, part_ms)
        .filter(|lower| (1.0..=MOST_SHARE * even_share).contains(&(base - lower)))
    {
        let goes_further = base - lower >= LEAST_SHARE * even_share;
        start = start - part_ms;
        base = lower;
        if !goes_further {
            break;
        }
    }
    let from = points.partition_point(|point| point.0 < start);
    let last_low = from + points[from..].iter().rposition(|point| point.1.min <= base)?;
    (last_low > 0).then(|| points[last_low].0)
}

/// Each job that could be leaking.
fn memory_of_jobs<'a>(case: &'a Case) -> Result<Vec<Job<'a>>, ReadError> {
    let timeline = &case.timeline;
    if case.holders.iter().any(|holder| holder.peak_memory_mib.is_some())
        || (case.knows_processes() && case.holders.is_empty())
    {
        let could_leak = |holder: &&ProcessRecord| {
            let varied = holder.peak_memory_mib.zip(holder.mean_memory_mib).map(|(peak, mean)| peak - mean);
            holder.last_seen - holder.first_seen >= SHORTEST_LIFE_MS && varied >= Some(LEAST_RISE_MIB / 4.0)
        };
        let holders: Vec<&ProcessRecord> = case.holders.iter().filter(could_leak).collect();
        let tracks = timeline.read(holders.len(), |steps| {
            case.inquiry.reader.process_steps(&holders.iter().map(|&holder| (holder, steps)).collect::<Vec<_>>())
        })?;
        return Ok(holders
            .into_iter()
            .zip(tracks)
            .map(|(holder, track)| (Some(holder), holder.first_seen, track))
            .collect());
    }
    let used = |slot| case.at(Metric::MemoryUsed, slot);
    let is_occupied = |slot| used(slot).map(|used| (used.min >= EMPTY_MIB, used.covered_ms));
    let occupied = case.tenures().into_iter().flat_map(|slots| runs(slots, is_occupied));
    let job = |run: Run| {
        let track = timeline.all().map(|slot| used(slot).filter(|_| run.slots.contains(&slot))).collect();
        (None, timeline.span(&run.slots).start, track)
    };
    Ok(occupied.filter(|run| run.observed_ms >= SHORTEST_LIFE_MS).map(job).collect())
}

/// The longest stretch up to the last point in which memory leaks.
fn find(points: &[Point]) -> Option<Leak> {
    // A job frees its memory as it exits.
    let points = &points[..points.len().checked_sub(1)?];
    let end = points.last()?.0 + 1;
    let lengths = std::iter::successors(Some(end - points[0].0), |&ms| Some((ms as f64 * SHRINK) as i64));
    lengths
        .take_while(|&ms| ms >= SHORTEST_MS - 3 * MINUTE_MS)
        .find_map(|ms| leak_in(points, Window::new(end - ms, end)))
}

fn leak_in(points: &[Point], span: Window) -> Option<Leak> {
    let part_ms = span.length_ms() / PARTS as i64 + 1;
    let from = |at: Timestamp| points.partition_point(|point| point.0 < at);
    let floor = |start: Timestamp| floor(points, start, part_ms);
    let floors: Vec<f64> = (0..PARTS as i64).filter_map(|part| floor(span.start + part * part_ms)).collect();
    let rises: Vec<f64> = floors.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let rise = floors.last()? - floors[0];
    let even_share = rise / rises.len() as f64;
    let is_even = |step: &f64| (LEAST_SHARE * even_share..=MOST_SHARE * even_share).contains(step);
    if rise < LEAST_RISE_MIB || rises.len() < PARTS - 2 || !rises.iter().all(is_even) {
        return None;
    }
    // An allocator that is settling grows ever more slowly: much so within the stretch, or steadily since before it.
    let (early, late) = (floors[2] - floors[0], floors[floors.len() - 1] - floors[floors.len() - 3]);
    let before = floor(span.start - 2 * part_ms).map_or(0.0, |before| floors[0] - before);
    if late < 0.6 * early || (late < 0.87 * early && early < 0.95 * before) {
        return None;
    }
    // If it has held as much before and given it back, this is one tooth of a slow sawtooth.
    let level = floors[floors.len() - 1] - 0.3 * rise;
    let mut earlier = points[..from(span.start)].iter().filter(|point| point.1.min >= level);
    if earlier.any(|point| floor(point.0 - part_ms / 2).is_some_and(|floor| floor >= level)) {
        return None;
    }
    let stretch = &points[from(span.start)..];
    let troughs: Vec<_> = stretch.iter().map(|(at, step)| (*at, step.min)).collect();
    let of_floors = even_share * HOUR_MS as f64 / part_ms as f64;
    let mib_per_hour = trend::growth_per_hour(&troughs).filter(|&rate| rate > 0.0).unwrap_or(of_floors);
    Some(Leak { span, mib_per_hour, from_mib: floors[0], to_mib: stretch.last()?.1.last })
}

fn describe(case: &Case, holder: Option<&ProcessRecord>, leak: &Leak, since: Timestamp) -> Result<Episode, ReadError> {
    let mut last_slots = case.timeline.within(Window::new(leak.span.end, case.span.end));
    let is_freed = |&slot: &usize| case.at(Metric::MemoryUsed, slot).is_some_and(|used| used.min < leak.from_mib);
    let freed_at = last_slots.find(is_freed).filter(|_| holder.is_none()).map(|slot| case.timeline.slots[slot].start);
    let left_at = freed_at.into_iter().chain(case.handed_over_after(leak.span.end)).min();
    let ended_at = left_at.or(case.end_of_job(holder));
    let free_mib = free_memory_mib(case, holder, leak)?;
    let hours_left = free_mib.map(|mib| mib / leak.mib_per_hour);
    let mut advice = if hours_left > Some(WARN_WITHIN_HOURS) { SLOW } else { SOON_FULL };
    if ended_at.is_some() {
        advice = Advice { action: Action::Watch, text: OVER, ..advice };
    }
    let is_fresh = case.inquiry.now - case.observed_until() <= FRESH_MS + 2 * case.gpu.interval_ms;
    let forecast = hours_left.filter(|_| ended_at.is_none() && is_fresh);
    let outlook = match forecast {
        Some(hours) => {
            let left_ms = Timestamp((hours * HOUR_MS as f64) as i64).ceil(MINUTE_MS).0;
            let full_at = (leak.span.end + left_ms).floor(MINUTE_MS);
            format!("; at that rate memory runs out in {}, at about {full_at}", format_duration_ms(left_ms))
        }
        None => format!(", and had reached about {:.0} MiB", leak.to_mib),
    };
    let verb = if ended_at.is_none() && is_fresh { "is leaking" } else { "leaked" };
    Ok(Episode {
        summary: format!(
            "{} {verb} {:.0} MiB an hour on {}{outlook}.",
            culprit(holder),
            leak.mib_per_hour,
            case.label()
        ),
        evidence: evidence([
            (GROWTH, Some(leak.mib_per_hour)),
            ("start_memory_mib", Some(leak.from_mib)),
            ("last_memory_mib", Some(leak.to_mib)),
            ("free_memory_mib", free_mib),
            ("hours_until_full", forecast),
        ]),
        ..SPEC.episode_of(holder, advice, since, ended_at)
    })
}

/// What was left at the end of the leak, in the job's MIG instance if it has one.
fn free_memory_mib(case: &Case, holder: Option<&ProcessRecord>, leak: &Leak) -> Result<Option<f64>, ReadError> {
    let mig_uuid = holder.and_then(|holder| holder.process.mig_uuid.as_deref());
    let (capacity, used) =
        match case.inquiry.inventory.iter().find(|gpu| mig_uuid.is_some_and(|uuid| gpu.has_uuid(uuid))) {
            Some(instance) => {
                let reading = case.inquiry.reading_at(instance.id, leak.span.end)?;
                let value = |metric| reading.as_ref()?.values.get(&metric).copied();
                (value(Metric::MemoryTotal), value(Metric::MemoryUsed))
            }
            None => {
                let slots = case.timeline.within(leak.span);
                (case.capacity_mib(), case.steps(Metric::MemoryUsed, slots).next_back().map(|used| used.max))
            }
        };
    Ok(capacity.map(|capacity| (capacity - used.unwrap_or(leak.to_mib)).max(0.0)))
}
