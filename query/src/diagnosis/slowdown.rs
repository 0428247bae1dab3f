//! When and for how long a GPU was slowed for one reason.
//!
//! There are three witnesses. The mask of reasons is the most exact; the driver's time counters catch what falls
//! between samples; events outlive raw samples. What they saw is cut into episodes wherever all of them are silent.

use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{Cause, Detail, EventKind, Metric, ReadError, SeriesRef, Timestamp, Window, throttle};

use super::case::Case;

/// A summary keeps no bits, so slots in which the mask changed are read sample by sample, this much of the newest.
const MOST_RAW_MS: i64 = 12 * HOUR_MS;
/// Throttling that comes back sooner is the same episode. A job's pause for a checkpoint is shorter.
const APART_MS: i64 = 15 * MINUTE_MS;
/// Throttling that flickers has ended only after this share of its length without, or this long.
const QUIET_SHARE: f64 = 0.1;
const LONGEST_QUIET_MS: i64 = MINUTE_MS;
/// Below this utilization a clock is low for want of work.
const WORKING_PERCENT: f64 = 10.0;

pub struct Reason {
    pub is_in: fn(u64) -> bool,
    pub counters: &'static [Metric],
    /// The cause of its throttle events.
    pub cause: Option<Cause>,
}

#[derive(Clone, Copy)]
pub struct Slowdown {
    /// From its first moment to its last.
    pub span: Window,
    pub slowed_ms: i64,
    pub ended_at: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq)]
enum Witness {
    Mask,
    Event,
    Counter(Metric),
}

struct Sighting {
    witness: Witness,
    span: Window,
    slowed_ms: i64,
}

/// Oldest first.
pub fn measure(case: &Case, reason: &Reason) -> Result<Vec<Slowdown>, ReadError> {
    let last_mask = case.steps(Metric::ThrottleReasons, case.timeline.all()).next_back().map(|mask| mask.last);
    let holds_now = case.live_value(Metric::ThrottleReasons).or(last_mask).map(|mask| (reason.is_in)(mask as u64));
    let mut sightings = by_mask(case, reason)?;
    sightings.extend(by_events(case, reason, holds_now));
    for &counter in reason.counters {
        sightings.extend(by_counter(case, counter)?);
    }
    sightings.sort_by_key(|sighting| sighting.span.start);

    let mut seen_until = Timestamp::EPOCH;
    let episodes = sightings.chunk_by(|earlier, later| {
        seen_until = seen_until.max(earlier.span.end);
        later.span.start - seen_until < APART_MS
    });
    let mut slowdowns: Vec<Slowdown> = episodes.filter_map(|sightings| weigh(sightings, reason)).collect();
    if let Some(last) = slowdowns.last_mut() {
        let flickers = last.slowed_ms < last.span.length_ms() * 9 / 10;
        let quiet_ms = ((last.span.length_ms() as f64 * QUIET_SHARE) as i64).min(LONGEST_QUIET_MS);
        if holds_now == Some(true) || (flickers && case.observed_until() - last.span.end < quiet_ms) {
            last.ended_at = case.recording_ended_at();
        }
    }
    Ok(slowdowns)
}

/// What the witnesses of one episode agree on.
fn weigh(sightings: &[Sighting], reason: &Reason) -> Option<Slowdown> {
    let seen_by = |witness: Witness| {
        let own = sightings.iter().filter(|sighting| sighting.witness == witness);
        own.map(|own| (own.span, own.slowed_ms)).reduce(|all, one| (all.0.union(one.0), all.1 + one.1))
    };
    // An event may stand for a storm of short spells, so its length counts only where the mask is gone.
    let sampled = match (seen_by(Witness::Mask), seen_by(Witness::Event)) {
        (Some((span, slowed_ms)), Some((reported, _))) => Some((span.union(reported), slowed_ms)),
        (mask, events) => mask.or(events),
    };
    let counted = reason.counters.iter().filter_map(|&counter| seen_by(Witness::Counter(counter)));
    let counted = counted.max_by_key(|(_, slowed_ms)| *slowed_ms);
    // A counter is read seldom and tells time only to a slot, so it gives the span only where it saw much more.
    let (span, slowed_ms) = match (sampled, counted) {
        (Some((span, sampled_ms)), Some((_, counted_ms))) if counted_ms <= 2 * sampled_ms => {
            (span, sampled_ms.max(counted_ms).min(span.length_ms()))
        }
        _ => counted.or(sampled)?,
    };
    Some(Slowdown { span, slowed_ms, ended_at: Some(span.end) })
}

fn by_mask(case: &Case, reason: &Reason) -> Result<Vec<Sighting>, ReadError> {
    let mut sightings = Vec::new();
    let mut mixed: Vec<Window> = Vec::new();
    let mut raw_ms = 0;
    for (index, &slot) in case.timeline.slots.iter().enumerate().rev() {
        let Some(step) = case.at(Metric::ThrottleReasons, index) else { continue };
        if (step.max as u64) < throttle::HW_SLOWDOWN {
            continue;
        }
        if step.min != step.max && raw_ms + slot.length_ms() <= MOST_RAW_MS {
            raw_ms += slot.length_ms();
            match mixed.last_mut().filter(|later| later.start == slot.end && later.length_ms() < HOUR_MS) {
                Some(later) => later.start = slot.start,
                None => mixed.push(slot),
            }
            continue;
        }
        let known = [step.min, step.max, step.last].into_iter().filter(|&mask| (reason.is_in)(mask as u64)).count();
        // The mean lies between the extremes by the share of time at each, if there were no others.
        let share = match known {
            0 => continue,
            3 => 1.0,
            _ if (reason.is_in)(step.max as u64) => (step.mean - step.min) / (step.max - step.min),
            _ => 0.0,
        };
        let slowed_ms = (step.covered_ms as f64 * share) as i64;
        sightings.push(Sighting { witness: Witness::Mask, span: slot, slowed_ms });
    }
    let series = [SeriesRef::of_gpu(case.gpu.id, Metric::ThrottleReasons)];
    for window in mixed {
        let samples = case.inquiry.reader.samples(&series, window)?.pop().unwrap_or_default();
        // A log's spacing may have been another than its latest.
        let interval_ms = case.read_aggregate(Metric::ThrottleReasons, window, Detail::Mean)?.resolution_ms;
        for (place, &(at, _)) in samples.iter().enumerate().filter(|(_, sample)| (reason.is_in)(sample.1 as u64)) {
            let next = samples.get(place + 1).map(|next| next.0);
            let slowed_ms = gpulore_model::time::stands_for_ms(at, next, interval_ms);
            sightings.push(Sighting { witness: Witness::Mask, span: Window::new(at, at + slowed_ms), slowed_ms });
        }
    }
    Ok(sightings)
}

fn by_events(case: &Case, reason: &Reason, holds_now: Option<bool>) -> Vec<Sighting> {
    let events = reason.cause.into_iter().flat_map(|cause| case.events_of(EventKind::Throttle, cause));
    let spans = events.filter_map(|event| {
        // A crash leaves an episode without its end.
        let open_end = if holds_now == Some(false) { event.at + case.gpu.interval_ms } else { case.observed_until() };
        Window::new(event.at, event.ended_at.unwrap_or(open_end).max(event.at + 1)).intersect(case.span)
    });
    spans.map(|span| Sighting { witness: Witness::Event, span, slowed_ms: span.length_ms() }).collect()
}

fn by_counter(case: &Case, counter: Metric) -> Result<Vec<Sighting>, ReadError> {
    let mut sightings = Vec::new();
    if case.increase(counter).is_none_or(|seconds| seconds <= 0.0) {
        return Ok(sightings);
    }
    let mut previous = None;
    for (index, step) in case.read_track(&case.timeline, counter)?.into_iter().enumerate() {
        let Some(step) = step else { continue };
        let span = case.timeline.slots[index];
        let rise_seconds = step.max - previous.replace(step.last).unwrap_or(step.min);
        // On laptops the driver's thermal counter runs at idle too.
        let idles = case
            .at(Metric::ThrottleReasons, index)
            .is_some_and(|mask| (mask.min as u64 | mask.max as u64) & throttle::IDLE != 0);
        if rise_seconds > 0.0 && !(idles && counter == Metric::ThrottleSwThermal) {
            let slowed_ms = (rise_seconds * 1000.0) as i64;
            sightings.push(Sighting { witness: Witness::Counter(counter), span, slowed_ms });
        }
    }
    Ok(sightings)
}

impl Slowdown {
    /// Whether it took at least `least_ms`, or a tenth of a recording that is too short to hold that.
    pub fn is_lasting(&self, case: &Case, least_ms: i64) -> bool {
        self.slowed_ms >= least_ms.min(case.timeline.length_ms() / 10)
    }

    /// The lowest clock while it worked.
    pub fn lowest_clock_mhz(&self, case: &Case) -> Result<Option<f64>, ReadError> {
        let worked = |slot| case.at(Metric::GpuUtilization, slot).is_none_or(|work| work.min >= WORKING_PERCENT);
        let slots = case.timeline.within(self.span);
        if slots.clone().all(worked) {
            return Ok(case.read_aggregate(Metric::SmClock, self.span, Detail::Spread)?.min);
        }
        let clocks = slots.filter(|&slot| worked(slot)).filter_map(|slot| case.at(Metric::SmClock, slot));
        Ok(clocks.map(|clock| clock.min).reduce(f64::min))
    }
}
