//! An aggregate or a step, assembled from a few folds of a series' points, such as their count and sum.

use std::collections::BTreeMap;

use gpulore_model::{Aggregate, Metric, SeriesRef, Step, Subject};

use crate::transport::Fold;

pub fn subjects_by_metric(series: &[SeriesRef]) -> BTreeMap<Metric, Vec<Subject>> {
    let mut subjects: BTreeMap<Metric, Vec<Subject>> = BTreeMap::new();
    for series in series {
        subjects.entry(series.metric).or_default().push(series.subject.clone());
    }
    subjects
}

/// Without the noise that a change of units leaves: 0.93 of a ratio is 93 percent.
pub fn without_noise(value: f64) -> f64 {
    if value.abs() < 1e9 { (value * 1e6).round() / 1e6 } else { value }
}

/// Each point stands for `step_ms`. `in_unit` converts what `folded` gives to the metric's unit.
pub fn assemble(step_ms: i64, folded: impl Fn(Fold) -> Option<f64>, in_unit: impl Fn(f64) -> f64) -> Aggregate {
    let Some(count) = folded(Fold::Count).filter(|&count| count > 0.0) else { return Aggregate::default() };
    let get = |fold| folded(fold).map(&in_unit);
    let resets = folded(Fold::Resets);
    // `increase` extrapolates, so it serves only where the difference would be wrong.
    let difference = get(Fold::Max).zip(get(Fold::Min)).map(|(max, min)| max - min);
    let percentiles = get(Fold::P50).zip(get(Fold::P95)).zip(get(Fold::P99));
    Aggregate {
        samples: count as u64,
        covered_ms: (count * step_ms as f64).round() as i64,
        resolution_ms: step_ms,
        min: get(Fold::Min),
        max: get(Fold::Max),
        mean: folded(Fold::Sum).map(|sum| in_unit(sum / count)),
        stddev: get(Fold::Stddev),
        percentiles: percentiles.map(|((p50, p95), p99)| [p50, p95, p99]),
        approximate: true,
        increase: resets.and_then(|resets| difference.filter(|_| resets == 0.0).or(get(Fold::Increase))),
        resets: resets.map(|resets| resets as u64),
        ..Aggregate::default()
    }
}

/// The folds that make a [`step`].
pub const STEP_FOLDS: [Fold; 4] = [Fold::Count, Fold::Sum, Fold::Min, Fold::Max];

/// Few readers need a step's last value, so the backend is spared it: a counter's is its maximum, a gauge's its mean.
pub fn step(
    metric: Metric,
    point_ms: i64,
    [count, sum, min, max]: [Option<f64>; 4],
    in_unit: impl Fn(f64) -> f64,
) -> Option<Step> {
    let count = count.filter(|&count| count > 0.0)?;
    let mean = in_unit(sum? / count);
    let max = in_unit(max?);
    let last = if metric.is_counter() { max } else { mean };
    Some(Step { min: in_unit(min?), mean, max, last, covered_ms: (count * point_ms as f64) as i64 })
}
