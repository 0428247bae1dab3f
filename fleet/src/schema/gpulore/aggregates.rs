//! Aggregates of a window. Each is assembled from a few folds of the exported points, such as their count and sum.

use std::collections::HashMap;

use gpulore_model::exported::{self, Instrument, key};
use gpulore_model::time::format_duration_ms;
use gpulore_model::{Aggregate, Detail, GpuStatus, Metric, MetricKind, ReadError, SeriesRef, Subject, Window};

use super::context::Context;
use super::inventory::Device;
use super::names::{Figure, in_unit, maxima_of, selector, values_of};
use crate::aggregate::{self, subjects_by_metric};
use crate::peaks::{self, Peak};
use crate::transport::{Fold, Matchers};

fn folds(metric: Metric, detail: Detail) -> &'static [Fold] {
    use Fold::{Count, Increase, Max, Min, P50, P95, P99, Resets, Stddev, Sum};
    match detail {
        Detail::Mean => &[Count, Sum],
        _ if metric.is_counter() => &[Count, Sum, Max, Min, Resets, Increase],
        Detail::Max | Detail::Peak => &[Count, Sum, Max],
        Detail::Spread => &[Count, Sum, Max, Min, Stddev],
        Detail::Percentiles => &[Count, Sum, Max, Min, Stddev, P50, P95, P99],
    }
}

pub fn read(
    context: &Context,
    series: &[SeriesRef],
    window: Window,
    detail: Detail,
) -> Result<Vec<Aggregate>, ReadError> {
    let inventory = context.inventory()?;
    let by_metric = subjects_by_metric(series);
    let mut all: Vec<Subject> = series.iter().map(|series| series.subject.clone()).collect();
    all.dedup();
    let step_ms = inventory.step_ms(&inventory.witnesses(&all));
    all.retain(|subject| subject.gpu().is_some());
    let stamps = context.api.stamps(window, step_ms);
    if series.is_empty() || window.length_ms() == 0 || stamps.length_ms() == 0 {
        return Ok(vec![Aggregate::default(); series.len()]);
    }
    let observed = selector(exported::STEP_GPU_TIME).equal(key::STATE, exported::OBSERVED);
    let mut wanted = vec![(Figure { selector: observed, fold: Fold::Sum, length_ms: stamps.length_ms() }, &all[..])];
    let mut places = HashMap::new();
    for (&metric, subjects) in &by_metric {
        for &fold in folds(metric, detail) {
            let selector = if fold == Fold::Max { maxima_of(metric) } else { values_of(metric) };
            // A counter's growth in the first step shows against the point before.
            let from_before = metric.is_counter() && matches!(fold, Fold::Min | Fold::Resets);
            let length_ms = stamps.length_ms() + if from_before { step_ms } else { 0 };
            places.insert((metric, fold), wanted.len());
            wanted.push((Figure { selector, fold, length_ms }, subjects));
        }
    }
    let columns = context.columns(&wanted, stamps)?;

    let mut found = Vec::new();
    let mut peaks = Vec::new();
    let mut longest_wait_ms = 0;
    for (place, &SeriesRef { ref subject, metric }) in series.iter().enumerate() {
        let Some(device) = inventory.witness(subject) else {
            found.push(Aggregate::default());
            continue;
        };
        let exported = |fold| columns[*places.get(&(metric, fold))?].value(subject);
        let mut aggregate = aggregate::assemble(device.gpu.interval_ms, exported, |value| in_unit(metric, value));
        if aggregate.samples > 0 {
            let observed_ms = columns[0].value(subject).map_or(i64::MAX, |seconds| (seconds * 1000.0).round() as i64);
            let awaited_ms = awaited_ms(device, window, context);
            longest_wait_ms = longest_wait_ms.max(awaited_ms);
            aggregate.covered_ms = (aggregate.covered_ms.min(observed_ms) + awaited_ms).min(window.length_ms());
        }
        if let Some(height) = exported(Fold::Max).filter(|_| detail >= Detail::Peak && !metric.is_counter()) {
            let not_before = device.gpu.recorded.map_or(window.start, |recorded| recorded.start.max(window.start));
            let own = match subject {
                Subject::Gpu(_) => device.matchers(),
                Subject::Host(host) => Matchers::default().equal(key::HOST, host),
            };
            peaks.push((place, Peak::of(maxima_of(metric).and(&own), height, not_before)));
        }
        found.push(aggregate);
    }
    for (place, at) in peaks::first_times(&context.api, peaks, stamps, step_ms)? {
        found[place].max_at = Some(at);
    }
    note_methods(context, by_metric.keys().copied(), detail, step_ms, longest_wait_ms);
    Ok(found)
}

/// How much of the window a current GPU's next push will bring. That is no gap.
fn awaited_ms(device: &Device, window: Window, context: &Context) -> i64 {
    let since = device.last_seen.filter(|_| device.status == GpuStatus::Ok);
    since.and_then(|since| Window::new(since, context.api.now).intersect(window)).map_or(0, Window::length_ms)
}

fn note_methods(
    context: &Context,
    metrics: impl Iterator<Item = Metric>,
    detail: Detail,
    step_ms: i64,
    awaited_ms: i64,
) {
    let step = format_duration_ms(step_ms);
    if awaited_ms > 0 {
        context.api.note(
            "The time since each node's last push is not in the figures yet, and does not count against coverage.",
        );
    }
    if detail >= Detail::Spread {
        context
            .api
            .note(format!("samples, min, stddev and percentiles are of means over {step}; times are a step's start."));
        note_unexported_maxima(context, metrics);
    }
}

pub fn note_unexported_maxima(context: &Context, metrics: impl Iterator<Item = Metric>) {
    let lacking = metrics.filter(|&metric| metric.kind() == MetricKind::Gauge && Instrument::max_of(metric).is_none());
    let names: Vec<_> = lacking.map(Metric::name).collect();
    if !names.is_empty() {
        context.api.note(format!("max is the highest step mean, since nodes export no peaks of {}.", names.join(", ")));
    }
}
