//! Metrics that are masks, which answers give as the seconds spent under each flag.

use gpulore_model::time::HOUR_MS;
use gpulore_model::{Detail, FlagTimes, MetricKind, SeriesRef, Steps};

use crate::context::Context;
use crate::error::Error;
use crate::period::COMPLETE_COVERAGE;

/// For each of `series` that is a mask with samples, its times in each step. `covered_ms` is each series' coverage.
pub(crate) fn read(
    context: &Context,
    series: &[SeriesRef],
    covered_ms: &[i64],
    steps: Steps,
) -> Result<Vec<Option<Vec<FlagTimes>>>, Error> {
    let is_a_mask = |&place: &usize| series[place].metric.kind() == MetricKind::Flags && covered_ms[place] > 0;
    let places: Vec<usize> = (0..series.len()).filter(is_a_mask).collect();
    let mut all = vec![None; series.len()];
    if places.is_empty() {
        return Ok(all);
    }
    let masks: Vec<_> = places.iter().map(|&place| series[place].clone()).collect();
    for (place, times) in places.into_iter().zip(context.querier()?.flag_times(&masks, steps)?) {
        let name = series[place].metric.name();
        context.note(format!("{name} is a set of flags, so it has seconds_by_flag in place of means."));
        if has_expired(context, &series[place], &times, covered_ms[place], steps)? {
            context.incomplete(format!("The seconds of {name} leave out hours of which only a summary is left."));
        }
        all[place] = Some(times);
    }
    Ok(all)
}

/// Whether time is missing because its samples are gone, rather than for how a window's ends cut them.
fn has_expired(
    context: &Context,
    series: &SeriesRef,
    times: &[FlagTimes],
    covered_ms: i64,
    steps: Steps,
) -> Result<bool, Error> {
    let known_ms: i64 = times.iter().map(|times| times.known_ms).sum();
    if known_ms as f64 >= COMPLETE_COVERAGE * covered_ms as f64 {
        return Ok(false);
    }
    let found = context.querier()?.aggregates(std::slice::from_ref(series), steps.window, Detail::Mean)?;
    Ok(found.iter().any(|found| found.resolution_ms >= HOUR_MS))
}
