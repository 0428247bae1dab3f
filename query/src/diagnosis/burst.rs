//! When a counter of errors grew, and how fast.

use gpulore_model::time::HOUR_MS;
use gpulore_model::{Metric, ReadError, Timestamp, Window};

use super::case::Case;

/// Rises of a counter that are less than an hour apart.
pub struct Burst {
    pub since: Timestamp,
    /// Its last rise, once an hour has passed with too few or the counter has restarted.
    pub ended_at: Option<Timestamp>,
    pub count: f64,
    pub worst_hour: f64,
}

/// The stretches in which a screened counter grew by `least_per_hour` or more within an hour.
pub fn bursts(case: &Case, counter: Metric, least_per_hour: f64) -> Result<Vec<Burst>, ReadError> {
    if case.increase(counter).is_none_or(|increase| increase < least_per_hour) {
        return Ok(Vec::new());
    }
    let mut rises: Vec<(Window, f64)> = Vec::new();
    let mut previous = None;
    let mut read_until = case.span.start;
    for (slot, step) in case.timeline.slots.iter().zip(case.read_track(&case.timeline, counter)?) {
        let Some(step) = step else { continue };
        let rise = step.max - previous.replace(step.last).unwrap_or(step.min);
        rises.extend((rise > 0.0).then_some((*slot, rise)));
        read_until = slot.end;
    }
    let hour_to = |end: Timestamp| {
        rises.partition_point(|(slot, _)| end - slot.end >= HOUR_MS)..rises.partition_point(|(slot, _)| slot.end <= end)
    };
    let rate_at = |end: Timestamp| -> f64 {
        let hourly = |(slot, rise): &(Window, f64)| rise * (HOUR_MS as f64 / slot.length_ms() as f64).min(1.0);
        rises[hour_to(end)].iter().map(hourly).sum()
    };

    let mut found: Vec<(std::ops::Range<usize>, f64)> = Vec::new();
    for (slot, _) in &rises {
        let rate = rate_at(slot.end);
        let hour = hour_to(slot.end);
        match found.last_mut().filter(|(places, _)| hour.start <= places.end && places.end > 0) {
            _ if rate < least_per_hour => {}
            Some((places, worst)) if slot.start - rises[places.end - 1].0.end < HOUR_MS => {
                places.end = hour.end;
                *worst = worst.max(rate);
            }
            _ => found.push((hour, rate)),
        }
    }
    let goes_on = rate_at(read_until) >= least_per_hour && previous != Some(0.0);
    let last = found.len().saturating_sub(1);
    let burst = |(place, (places, worst_hour)): (usize, (std::ops::Range<usize>, f64))| Burst {
        since: rises[places.start].0.start,
        ended_at: if place == last && goes_on { case.recording_ended_at() } else { Some(rises[places.end - 1].0.end) },
        count: rises[places].iter().map(|(_, rise)| rise).sum(),
        worst_hour,
    };
    Ok(found.into_iter().enumerate().map(burst).collect())
}
