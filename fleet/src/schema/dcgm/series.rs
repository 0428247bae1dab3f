//! Metrics over a window: as one aggregate, in steps, and as the time under each flag.

use std::collections::{BTreeMap, HashMap};

use gpulore_model::dcgm::{UnderMig, under_mig};
use gpulore_model::{
    Aggregate, Detail, FlagTimes, GpuId, GpuStatus, Metric, MetricKind, ReadError, SeriesRef, Step, Steps, Subject,
    Timestamp, Window,
};

use super::context::{Context, Figure};
use super::inventory::Batch;
use super::terms::{Method, plausible};
use crate::aggregate::{self, STEP_FOLDS, subjects_by_metric, without_noise};
use crate::peaks::{self, Peak};
use crate::stepped::{self, FLAG_BITS};
use crate::transport::{Fold, subquery};

/// These cannot be put together from the folds of a GPU's several series, so they always take the grid.
const DISTRIBUTION: [Fold; 4] = [Fold::Stddev, Fold::P50, Fold::P95, Fold::P99];
/// How far an energy counter may differ from what power at the scrapes makes of it.
const POWER_MARGIN: f64 = 1.25;

fn folds(metric: Metric, method: Method, detail: Detail) -> Vec<Fold> {
    use Fold::{Count, Increase, Max, Min, Resets, Sum};
    match detail {
        Detail::Mean if metric.is_counter() => vec![Count],
        // A free GPU's series pauses while a job's goes on, so their increases overlap and cannot be summed.
        _ if metric.is_counter() && method == Method::Raw => vec![Count, Max, Min, Resets],
        _ if metric.is_counter() => vec![Count, Max, Min, Resets, Increase],
        Detail::Mean => vec![Count, Sum],
        Detail::Max | Detail::Peak => vec![Count, Sum, Max],
        Detail::Spread => vec![Count, Sum, Max, Min],
        Detail::Percentiles => [[Count, Sum, Max, Min], DISTRIBUTION].concat(),
    }
}

/// The GPUs that `series` ask for, by each metric that the backend has.
fn gpus_by_metric(context: &Context, series: &[SeriesRef], window: Window) -> BTreeMap<Metric, Vec<GpuId>> {
    let known = subjects_by_metric(series).into_iter().filter(|&(metric, _)| context.terms(window).has(metric));
    known.map(|(metric, subjects)| (metric, subjects.iter().filter_map(Subject::gpu).collect())).collect()
}

pub fn aggregates(
    context: &Context,
    series: &[SeriesRef],
    window: Window,
    detail: Detail,
) -> Result<Vec<Aggregate>, ReadError> {
    let stamps = context.api.stamps(window, context.interval_ms());
    if window.length_ms() == 0 || stamps.length_ms() == 0 {
        return Ok(vec![Aggregate::default(); series.len()]);
    }
    let mut found: HashMap<(Metric, GpuId), (Method, Aggregate)> = HashMap::new();
    for (metric, gpus) in gpus_by_metric(context, series, window) {
        // A sentinel does no harm where points are only counted.
        let spoilable = Some(metric).filter(|_| folds(metric, Method::Raw, detail) != [Fold::Count]);
        let mut by_method = context.by_method(spoilable.as_slice(), &gpus, stamps)?;
        while let Some((method, gpus)) = by_method.pop_first() {
            let read = read(context, metric, method, &gpus, stamps, detail)?;
            if method == Method::Raw && metric.is_counter() && detail != Detail::Mean {
                let doubtful = doubtful(context, metric, &gpus, &read, window)?;
                if !doubtful.is_empty() {
                    by_method.entry(Method::Merged).or_default().extend(doubtful);
                }
            }
            found.extend(gpus.iter().zip(read).map(|(&gpu, aggregate)| ((metric, gpu), (method, aggregate))));
        }
    }
    mend_energy(context, &mut found, window)?;

    let terms = context.terms(stamps);
    // Only diagnosis asks for the spread, of many metrics at once, and it needs no times.
    let wants_times = matches!(detail, Detail::Peak | Detail::Percentiles);
    let mut all = Vec::new();
    let mut peaks = Vec::new();
    for (place, &SeriesRef { ref subject, metric }) in series.iter().enumerate() {
        let Some((gpu, (method, own))) = subject.gpu().and_then(|gpu| Some((gpu, found.get(&(metric, gpu))?))) else {
            all.push(Aggregate::default());
            continue;
        };
        if let Some(height) = own.max.filter(|_| wants_times && metric.kind() == MetricKind::Gauge)
            && let Some(Batch { matchers, .. }) = context.batches(&[gpu], *method).pop()
        {
            let figure = (metric, *method, Fold::Max);
            let term =
                move |length_ms, offset_ms| terms.folded(figure, &matchers, length_ms, offset_ms).unwrap_or_default();
            // The height has been rounded.
            peaks.push((place, Peak { highest: Box::new(term), height: height - 1e-6, not_before: window.start }));
        }
        all.push(Aggregate { covered_ms: covered_ms(context, gpu, own, window), ..own.clone() });
    }
    // The point lies somewhere in its step, and is the one that stands for the step's end.
    for (place, start) in peaks::first_times(&context.api, peaks, stamps, terms.grid_ms)? {
        all[place].max_at = Some((start.floor(terms.grid_ms) + terms.grid_ms).min(stamps.end));
    }
    if all.iter().any(|aggregate| aggregate.samples > 0) {
        context.note_resolution();
    }
    Ok(all)
}

/// The GPUs whose counter may have fallen, also between two jobs' series. Only the grid shows what it then gained.
fn doubtful(
    context: &Context,
    metric: Metric,
    gpus: &[GpuId],
    found: &[Aggregate],
    window: Window,
) -> Result<Vec<GpuId>, ReadError> {
    let watts = if metric == Metric::Energy { mean_watts(context, gpus, window)? } else { Vec::new() };
    let is_doubtful = |place: usize| {
        let Aggregate { increase, resets, covered_ms, .. } = found[place];
        let is_likely = |increase: f64| match watts.get(place) {
            Some(&watts) => (watts.unwrap_or(0.0) * covered_ms as f64 / 1000.0 / POWER_MARGIN
                ..=most_joules(watts, window))
                .contains(&increase),
            // Most counts of errors never move.
            None => increase == 0.0,
        };
        resets > Some(0) || increase.is_some_and(|increase| !is_likely(increase))
    };
    Ok((0..gpus.len()).filter(|&place| is_doubtful(place)).map(|place| gpus[place]).collect())
}

fn mean_watts(context: &Context, gpus: &[GpuId], window: Window) -> Result<Vec<Option<f64>>, ReadError> {
    let power: Vec<_> = gpus.iter().map(|&gpu| SeriesRef::of_gpu(gpu, Metric::PowerDraw)).collect();
    Ok(aggregates(context, &power, window, Detail::Mean)?.iter().map(|found| found.mean).collect())
}

fn most_joules(mean_watts: Option<f64>, window: Window) -> f64 {
    mean_watts.map_or(plausible(Metric::PowerDraw).1, |watts| POWER_MARGIN * watts) * window.length_ms() as f64 / 1000.0
}

/// A backend takes any dip of a counter for a restart, and adds all that follows. Power shows where that cannot be.
fn mend_energy(
    context: &Context,
    found: &mut HashMap<(Metric, GpuId), (Method, Aggregate)>,
    window: Window,
) -> Result<(), ReadError> {
    let fell = found.iter_mut().filter(|((metric, _), (_, own))| *metric == Metric::Energy && own.resets > Some(0));
    let (gpus, counters): (Vec<_>, Vec<_>) = fell.map(|(&(_, gpu), (_, own))| (gpu, own)).unzip();
    if gpus.is_empty() {
        return Ok(());
    }
    for (counter, watts) in counters.into_iter().zip(mean_watts(context, &gpus, window)?) {
        if counter.increase > Some(most_joules(watts, window)) {
            counter.increase = watts.map(|watts| watts * counter.covered_ms as f64 / 1000.0);
            context.api.note("Where an energy counter dipped, energy was integrated from power.");
        }
    }
    Ok(())
}

fn read(
    context: &Context,
    metric: Metric,
    method: Method,
    gpus: &[GpuId],
    stamps: Window,
    detail: Detail,
) -> Result<Vec<Aggregate>, ReadError> {
    let point_ms = context.terms(stamps).point_ms(method);
    let subjects: Vec<_> = gpus.iter().copied().map(Subject::Gpu).collect();
    let folds = folds(metric, method, detail);
    let figure = |&fold: &Fold| {
        let method = if DISTRIBUTION.contains(&fold) { method.max(Method::Merged) } else { method };
        // A counter's growth in the first step shows against the point before.
        let from_before = metric.is_counter() && matches!(fold, Fold::Min | Fold::Resets);
        let length_ms = stamps.length_ms() + if from_before { point_ms } else { 0 };
        (Figure { metric, method, fold, length_ms }, &subjects[..])
    };
    let columns = context.columns(&folds.iter().map(figure).collect::<Vec<_>>(), stamps)?;
    let assemble = |subject| {
        let folded = |fold| columns[folds.iter().position(|&own| own == fold)?].value(subject);
        aggregate::assemble(point_ms, folded, without_noise)
    };
    let resolution_ms = context.inventory.pace.reading_ms;
    let with_resolution =
        |found: Aggregate| if found.samples > 0 { Aggregate { resolution_ms, ..found } } else { found };
    Ok(subjects.iter().map(assemble).map(with_resolution).collect())
}

fn covered_ms(context: &Context, gpu: GpuId, found: &Aggregate, window: Window) -> i64 {
    let Some(device) = context.inventory.device(gpu).filter(|_| found.samples > 0) else { return 0 };
    // The time since a current GPU's last scrape is no gap.
    let awaited = Window::new(device.last_seen, context.api.now).intersect(window);
    let awaited_ms = awaited.filter(|_| device.status == GpuStatus::Ok).map_or(0, Window::length_ms);
    let is_whole = window.length_ms() - found.covered_ms <= context.terms(window).grid_ms + awaited_ms;
    if is_whole { window.length_ms() } else { found.covered_ms }
}

/// Some GPUs' series of one metric that one term can read.
struct Source {
    metric: Metric,
    method: Method,
    batch: Batch,
}

fn sources(
    context: &Context,
    series: &[SeriesRef],
    window: Window,
    quickest: Method,
) -> Result<Vec<Source>, ReadError> {
    let stamps = context.api.stamps(window, context.interval_ms());
    let mut sources = Vec::new();
    for (metric, gpus) in gpus_by_metric(context, series, window).into_iter().filter(|_| stamps.length_ms() > 0) {
        for (method, gpus) in context.by_method(&[metric], &gpus, stamps)? {
            let method = method.max(quickest);
            if method != Method::Instances || under_mig(metric) != UnderMig::Repeated {
                sources.extend(context.batches(&gpus, method).into_iter().map(|batch| Source {
                    metric,
                    method,
                    batch,
                }));
            }
        }
    }
    Ok(sources)
}

/// For each of `series`, what `fill` makes of the values of `terms_of` in each step that has any.
fn stepped<T: Clone, const N: usize>(
    context: &Context,
    series: &[SeriesRef],
    steps: Steps,
    quickest: Method,
    terms_of: impl Fn(&Source, i64) -> [String; N],
    fill: impl Fn(&Source, &[Option<f64>; N]) -> Option<T>,
) -> Result<Vec<Vec<Option<T>>>, ReadError> {
    let mut filled: HashMap<(Metric, GpuId), Vec<Option<T>>> = HashMap::new();
    // One source at a time, so that only one answer is held.
    for source in sources(context, series, steps.window, quickest)? {
        let one = std::slice::from_ref(&source);
        let found = stepped::read(&context.api, one, steps, &terms_of, |labels| context.inventory.find(labels))?;
        for &gpu in &source.batch.gpus {
            let Some(own) = found.get(&(0, gpu)) else { continue };
            let all = (0..steps.count()).map(|index| fill(&source, own.get(&index)?));
            filled.insert((source.metric, gpu), all.collect());
        }
    }
    let own = |series: &SeriesRef| filled.get(&(series.metric, series.subject.gpu()?)).cloned();
    Ok(series.iter().map(|series| own(series).unwrap_or_else(|| vec![None; steps.count()])).collect())
}

pub fn steps(context: &Context, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
    let terms = context.terms(steps.window);
    let terms_of = |&Source { metric, method, ref batch }: &Source, length_ms| {
        let term = |fold| terms.folded((metric, method, fold), &batch.matchers, length_ms, 0).unwrap_or_default();
        let [count, sum, min, max] = STEP_FOLDS.map(term);
        // Diagnosis goes by the last value of memory, of counters and of states.
        let is_a_state = metric.kind() != MetricKind::Gauge || metric.info().unit == "flag";
        [
            count,
            sum,
            min,
            max,
            if is_a_state || metric == Metric::MemoryUsed { term(Fold::Last) } else { String::new() },
        ]
    };
    let fill = |source: &Source, &[count, sum, min, max, last]: &[Option<f64>; 5]| {
        let step =
            aggregate::step(source.metric, terms.point_ms(source.method), [count, sum, min, max], without_noise)?;
        Some(Step { last: last.map_or(step.last, without_noise), ..step })
    };
    stepped(context, series, steps, Method::Raw, terms_of, fill)
}

/// One for each scrape, stamped with the start of the step that holds it.
pub fn samples(
    context: &Context,
    series: &[SeriesRef],
    window: Window,
) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
    let grid = Steps { window, step_ms: context.terms(window).grid_ms };
    let sample = |(index, step): (usize, Option<Step>)| Some((grid.span(index).start, step?.last));
    let all = steps(context, series, grid)?.into_iter();
    Ok(all.map(|steps| steps.into_iter().enumerate().filter_map(sample).collect()).collect())
}

/// Each scrape that has a bit set counts for a whole interval.
pub fn flag_times(context: &Context, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<FlagTimes>>, ReadError> {
    let terms = context.terms(steps.window);
    let terms_of = |source: &Source, length_ms| -> [String; FLAG_BITS + 1] {
        let masks = terms.of_gpus(source.metric, Fold::Last, &source.batch.matchers).unwrap_or_default();
        std::array::from_fn(|bit| match bit {
            FLAG_BITS => subquery(Fold::Count, &masks, length_ms, terms.grid_ms, 0),
            _ => subquery(Fold::Sum, &format!("floor({masks} / {}) % 2", 1 << bit), length_ms, terms.grid_ms, 0),
        })
    };
    let fill = |_: &Source, points: &_| Some(stepped::flag_times(points, terms.grid_ms));
    let all = stepped(context, series, steps, Method::Merged, terms_of, fill)?;
    Ok(all.into_iter().map(|steps| steps.into_iter().map(Option::unwrap_or_default).collect()).collect())
}
