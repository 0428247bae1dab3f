//! Energy on GPUs that have no counter for it, such as those before Volta and those known from a log.

use gpulore_model::{Aggregate, Detail, Metric, SeriesRef};

use crate::context::Context;
use crate::error::Error;
use crate::period::{Period, series_of};

pub(crate) const JOULES_PER_KWH: f64 = 3.6e6;

/// Continues with the GPUs that it concerns.
pub(crate) const FROM_POWER: &str = "Energy was integrated from power, for want of a counter, on";

/// The aggregates of `metrics`, GPU by GPU. Energy without samples is power times the time that it was observed for.
pub(crate) fn aggregates(
    context: &Context,
    period: &Period,
    metrics: &[Metric],
    detail: Detail,
) -> Result<Vec<Aggregate>, Error> {
    let querier = context.querier()?;
    let series = series_of(&period.gpus, metrics);
    let mut found = querier.aggregates(&series, period.window, detail)?;
    let lacks_a_counter = |&place: &usize| series[place].metric == Metric::Energy && found[place].samples == 0;
    let places: Vec<usize> = (0..found.len()).filter(lacks_a_counter).collect();
    let power: Vec<_> =
        places.iter().map(|&place| SeriesRef { metric: Metric::PowerDraw, ..series[place].clone() }).collect();
    let mut integrated = Vec::new();
    for (place, power) in places.into_iter().zip(querier.aggregates(&power, period.window, Detail::Mean)?) {
        let Aggregate { samples, covered_ms, mean: Some(watts), .. } = power else { continue };
        let increase = Some(watts * covered_ms as f64 / 1000.0);
        found[place] = Aggregate { samples, covered_ms, increase, ..Aggregate::default() };
        integrated.push(place / metrics.len());
    }
    if !integrated.is_empty() {
        context.note(format!("{FROM_POWER} {}.", period.name(integrated)));
    }
    Ok(found)
}
