//! Evidence that a GPU has started afresh: a reboot, another driver, or volatile counters that are back near zero.
//!
//! A GPU that fails for a moment and answers again has not been reset, and neither has one whose counter dips.

use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{EventKind, Metric, ReadError, SeriesRef, Step, Timestamp, Window};

use super::case::Case;
use super::timeline::Timeline;

/// No board draws more, so a counter that began at zero cannot have grown faster.
const MOST_WATTS: f64 = 2500.0;
/// A counter that never left the neighbourhood of zero cannot be seen to return to it. This is a minute of idling.
const NEAR_ZERO_JOULES: f64 = 5000.0;
/// A GPU may have been silent for a while when the driver reports why.
const SILENCE_BEFORE_MS: i64 = 10 * MINUTE_MS;
/// Each costs a read of samples.
const MOST_FALLS: usize = 16;

/// The first time after `at` at which it started afresh.
pub fn after(case: &Case, at: Timestamp) -> Result<Option<Timestamp>, ReadError> {
    let is_restart = |kind| matches!(kind, EventKind::Reboot | EventKind::DriverChanged);
    let reported = case.events.iter().find(|event| event.at > at && is_restart(event.kind)).map(|event| event.at);
    let end = reported.unwrap_or(case.span.end).min(case.observed_until());
    if end <= at {
        return Ok(reported);
    }
    let before = Window::new(at - SILENCE_BEFORE_MS.max(2 * case.gpu.interval_ms), at);
    let timelines = [before, Window::new(at, end)].map(|span| Timeline::new(span, span.end, case.gpu.interval_ms));
    let [before, after] = timelines.map(|timeline| timeline.with_fine_end());
    let observed = |timeline: &Timeline, metric| -> Result<Vec<(Window, Step)>, ReadError> {
        let track = case.read_track(timeline, metric)?;
        Ok(timeline.slots.iter().zip(track).filter_map(|(slot, step)| Some((*slot, step?))).collect())
    };
    let counted = |metric| -> Result<Vec<(Window, Step)>, ReadError> {
        let last_before = observed(&before, metric)?.pop().map(|(slot, step)| (slot, Step { max: step.last, ..step }));
        Ok(last_before.into_iter().chain(observed(&after, metric)?).collect())
    };
    let by_energy = energy_restart_in_slots(case, &counted(Metric::Energy)?)?;
    let by_errors = count_restart(&counted(Metric::EccUncorrected)?);
    Ok([by_energy, by_errors, reported].into_iter().flatten().min())
}

/// Within one slot a counter can fall and grow past its old value, so a slot with a fall is read sample by sample.
fn energy_restart_in_slots(case: &Case, steps: &[(Window, Step)]) -> Result<Option<Timestamp>, ReadError> {
    let series = [SeriesRef::of_gpu(case.gpu.id, Metric::Energy)];
    let falls = (0..steps.len()).filter(|&place| {
        let step = steps[place].1;
        step.min < steps[place.saturating_sub(1)].1.last / 2.0 || step.last < step.max / 2.0
    });
    for place in falls.take(MOST_FALLS) {
        let slot = steps[place].0;
        let raw = if slot.length_ms() <= 3 * HOUR_MS {
            case.inquiry.reader.samples(&series, slot)?.concat()
        } else {
            Vec::new()
        };
        let sample = |(at, joules): (Timestamp, f64)| {
            (
                Window::new(at, at + case.gpu.interval_ms),
                Step { min: joules, mean: joules, max: joules, last: joules, covered_ms: 0 },
            )
        };
        let mut finer: Vec<(Window, Step)> = steps[place.saturating_sub(1)..place].to_vec();
        finer.iter_mut().for_each(|(_, step)| step.max = step.last);
        if raw.is_empty() {
            finer.push(steps[place])
        } else {
            finer.extend(raw.into_iter().map(sample))
        }
        finer.extend(&steps[place + 1..]);
        if let Some(at) = energy_restart(&finer).filter(|&at| at >= slot.start) {
            return Ok(Some(at));
        }
    }
    Ok(None)
}

/// Where the counter fell to what it can have gained since its last reading, and went on from there.
fn energy_restart(steps: &[(Window, Step)]) -> Option<Timestamp> {
    let gain = |from: Window, to: Window| MOST_WATTS * (to.end - from.start) as f64 / 1000.0;
    (0..steps.len()).find_map(|place| {
        let (slot, step) = steps[place];
        let (earlier_slot, earlier) = steps[place.saturating_sub(1)];
        let high = earlier.last.max(step.max);
        let has_fallen = high >= NEAR_ZERO_JOULES && step.last < high / 2.0 && step.last <= gain(earlier_slot, slot);
        // A wrong reading stays as it is, or jumps back.
        let goes_on = || match steps[place + 1..].iter().find(|(_, later)| later.last != step.last) {
            Some(&(later_slot, later)) => later.min < high && later.last <= step.last + gain(slot, later_slot),
            None => step.last > step.min,
        };
        (has_fallen && goes_on()).then_some(if step.max > step.last { slot.end } else { slot.start })
    })
}

/// Where a count of errors went back to zero, and did not jump back.
fn count_restart(steps: &[(Window, Step)]) -> Option<Timestamp> {
    steps.windows(3).find_map(|three| {
        let [before, zero, after] = [0, 1, 2].map(|place| three[place].1);
        (before.max > 0.0 && zero.max == 0.0 && after.min == 0.0).then_some(three[1].0.start)
    })
}
