//! A GPU's own series: whether it is there, its metrics, and what it did in each step.

use std::collections::HashMap;
use std::sync::Arc;

use gpulore_model::exported::{self, Amount, Instrument, key};
use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{
    Detail, EventKind, EventQuery, Gpu, GpuId, GpuInfo, GpuStatus, Grouping, Metric, MetricKind, Querier, ReadError,
    SeriesRef, Severity, Step, Steps, Timestamp, Usage, UsageKey, Window,
};

use super::device::{Device, physical};
use super::point::{Attributes, Points, Series};

/// A working GPU has at least one of these at every tick.
const VITAL: [Metric; 4] = [Metric::GpuUtilization, Metric::MemoryUsed, Metric::Temperature, Metric::PowerDraw];

/// What decides whether a GPU without samples is reported as down.
pub struct Presence<'a> {
    /// When export was first switched on.
    pub began: Timestamp,
    /// From here on the recorder was running, so a step without samples is news.
    pub watching_since: Timestamp,
    pub status_now: &'a dyn Fn(&GpuInfo) -> Option<GpuStatus>,
}

/// `up` and `info`, and `down` unless the status is `Ok`.
pub fn add_presence(points: &mut Points, gpu: &Attributes, info: &GpuInfo, statuses: &[(Timestamp, GpuStatus)]) {
    let (up, described) = (gpu.series(exported::GPU_UP), describe(gpu, info).series(exported::GPU_INFO));
    for &(at, status) in statuses {
        points.add(&up, at, f64::from(status.is_well()));
        points.add(&described, at, 1.0);
        if status != GpuStatus::Ok {
            points.add(&gpu.clone().with(key::STATUS, exported::word(status)).series(exported::GPU_DOWN), at, 1.0);
        }
    }
}

fn describe(gpu: &Attributes, info: &GpuInfo) -> Attributes {
    (gpu.clone().with("hw.vendor", "NVIDIA").with_texts(exported::gpu_texts(&mut info.clone())))
        .with_some(key::MIG_PROFILE, info.mig.as_ref().and_then(|mig| mig.profile.as_deref()))
}

/// A metric's points, from each step's value and maximum in the metric's unit.
pub fn add_value(
    points: &mut Points,
    gpu: &Attributes,
    metric: Metric,
    steps: impl IntoIterator<Item = (Timestamp, f64, f64)>,
) {
    let otel = &metric.info().otel;
    let own = otel.attributes.iter().fold(gpu.clone(), |attributes, &(key, value)| attributes.with(key, value));
    let (values, maxima) = (own.series(Instrument::of(metric)), Instrument::max_of(metric).map(|max| gpu.series(max)));
    // Dividing makes 57% 0.57, where multiplying by 0.01 leaves 0.5700000000000001.
    let scaled = |value: f64| if otel.factor < 1.0 { value / otel.factor.recip() } else { value * otel.factor };
    for (at, value, max) in steps {
        points.add(&values, at, scaled(value));
        maxima.iter().for_each(|maxima| points.add(maxima, at, scaled(max)));
    }
}

/// A point at the end of each step that has samples.
pub(super) fn add_steps(
    points: &mut Points,
    subject: &Attributes,
    metric: Metric,
    steps: Steps,
    found: &[Option<Step>],
) {
    // The mean of a counter or of flags means nothing.
    let value = |step: &Step| if metric.kind() == MetricKind::Gauge { step.mean } else { step.last };
    let sampled = found.iter().enumerate().filter_map(|(index, step)| Some((index, step.as_ref()?)));
    add_value(points, subject, metric, sampled.map(|(index, step)| (steps.span(index).end, value(step), step.max)));
}

/// Returns, for each device, the ends of the steps in which it was reported on, whether up or down.
pub fn add_stored_gpus(
    points: &mut Points,
    reader: &dyn Querier,
    devices: &[Device],
    steps: Steps,
    presence: &Presence,
) -> Result<Vec<Vec<Timestamp>>, ReadError> {
    let observed_ms = devices.iter().map(|device| add_metrics(points, reader, device, steps));
    let observed_ms = observed_ms.collect::<Result<Vec<_>, _>>()?;
    let any_observed = |index: usize| observed_ms.iter().any(|observed| observed[index].is_some());
    let mut reported = Vec::new();
    for (Device { gpu, attributes }, observed_ms) in devices.iter().zip(&observed_ms) {
        let seen = describe(attributes, &gpu.info).with(key::STEP_MS, steps.step_ms);
        let [first_seen, last_seen] =
            [exported::FIRST, exported::LAST].map(|edge| seen.clone().with(key::EDGE, edge).series(exported::GPU_SEEN));
        let observed_time = attributes.clone().with(key::STATE, exported::OBSERVED).series(exported::STEP_GPU_TIME);
        let sleeps = if observed_ms.contains(&None) { sleeps(reader, gpu, steps)? } else { Vec::new() };
        let mut statuses = Vec::new();
        for (index, observed_ms) in observed_ms.iter().enumerate() {
            let at = steps.span(index).end;
            let expected = !gpu.is_mig() && !gpu.retired && gpu.recorded.is_none_or(|span| span.start < at);
            let ended = gpu.recorded.map_or(Timestamp::EPOCH, |span| span.end);
            let status = match observed_ms {
                Some(_) => GpuStatus::Ok,
                None if sleeps.iter().any(|sleep| sleep.intersect(steps.span(index)).is_some()) => GpuStatus::Asleep,
                None if !expected || (at <= presence.watching_since && !any_observed(index)) => continue,
                None => ((presence.status_now)(&gpu.info).filter(|&now| now != GpuStatus::Ok && ended <= at))
                    .unwrap_or(GpuStatus::Unobserved),
            };
            statuses.push((at, status));
            points.add(&observed_time, at, observed_ms.map(|ms| ms as f64 / 1000.0));
            points.add(&first_seen, at, gpu.recorded.map_or(at, |span| span.start).max(presence.began).0 as f64);
            points.add(&last_seen, at, (status == GpuStatus::Ok || ended <= at).then_some(ended.min(at).0 as f64));
        }
        add_presence(points, attributes, &gpu.info, &statuses);
        reported.push(statuses.into_iter().map(|(at, _)| at).collect());
    }
    add_usage(points, reader, devices, steps, any_observed)?;
    Ok(reported)
}

/// When the GPU slept during `steps`.
fn sleeps(reader: &dyn Querier, gpu: &Gpu, steps: Steps) -> Result<Vec<Window>, ReadError> {
    const MOST_SLEEPS: usize = 10_000;
    let window = Window::new(steps.span(0).start, steps.span(steps.count() - 1).end);
    let query = EventQuery {
        gpus: vec![gpu.id],
        window,
        kinds: vec![EventKind::Sleep],
        min_severity: Severity::Info,
        limit: MOST_SLEEPS,
    };
    let events = reader.events(&query)?.items.into_iter().map(|record| record.event);
    Ok(events.map(|sleep| Window::new(sleep.at, sleep.ended_at.unwrap_or(window.end).max(sleep.at))).collect())
}

/// Returns how long the GPU was observed in each step.
fn add_metrics(
    points: &mut Points,
    reader: &dyn Querier,
    device: &Device,
    steps: Steps,
) -> Result<Vec<Option<i64>>, ReadError> {
    let series: Vec<_> = Metric::OF_GPUS.iter().map(|&metric| SeriesRef::of_gpu(device.gpu.id, metric)).collect();
    let mut observed_ms = vec![None; steps.count()];
    for (&metric, found) in Metric::OF_GPUS.iter().zip(reader.steps(&series, steps)?) {
        add_steps(points, &device.attributes, metric, steps, &found);
        let sampled = || found.iter().enumerate().filter_map(|(index, step)| Some((index, step.as_ref()?)));
        for (index, step) in sampled().filter(|_| VITAL.contains(&metric)) {
            observed_ms[index] = observed_ms[index].max(Some(step.covered_ms.min(steps.span(index).length_ms())));
        }
    }
    Ok(observed_ms)
}

fn add_usage(
    points: &mut Points,
    reader: &dyn Querier,
    devices: &[Device],
    steps: Steps,
    any_observed: impl Fn(usize) -> bool,
) -> Result<(), ReadError> {
    let gpus: Vec<_> = physical(devices).map(|device| device.gpu.id).collect();
    let series = |device: &Device| UsageSeries::new(&device.attributes, |amount| amount.of_a_gpu);
    let series: Vec<_> = physical(devices).map(series).collect();
    for span in (0..steps.count()).filter(|&index| any_observed(index)).map(|index| steps.span(index)) {
        for (key, usage) in usage_of_a_step(reader, &gpus, span, Grouping::Gpu)? {
            if let Some(position) = gpus.iter().position(|&gpu| key == UsageKey::Gpu(gpu)) {
                series[position].add(points, span.end, usage);
            }
        }
    }
    Ok(())
}

/// Whether a minute went unused is known only once it is over, so all of it counts in the step in which it ends.
pub(super) fn usage_of_a_step(
    reader: &dyn Querier,
    gpus: &[GpuId],
    span: Window,
    grouping: Grouping,
) -> Result<HashMap<UsageKey, Usage>, ReadError> {
    let read = |window| {
        Ok(reader.usage(gpus, window, grouping, None)?.groups.into_iter().map(|group| (group.key, group.usage)))
    };
    let minutes = Window::new(span.start.floor(MINUTE_MS), span.end.floor(MINUTE_MS));
    let own: Result<_, ReadError> = read(span);
    let mut groups: HashMap<UsageKey, Usage> = own?.collect();
    if minutes != span {
        groups.values_mut().for_each(|usage| usage.unused_ms = usage.unused_ms.and(Some(0.0)));
        if minutes.length_ms() > 0 {
            for (key, usage) in read(minutes)?.filter(|(_, usage)| usage.unused_ms > Some(0.0)) {
                groups.entry(key).or_default().unused_ms = usage.unused_ms;
            }
        }
    }
    Ok(groups)
}

/// Amounts per step rather than counters: their sum over a window is exact, also for a process of a single step.
pub(super) struct UsageSeries(Vec<Arc<Series>>);

impl UsageSeries {
    pub fn new(owner: &Attributes, instrument: fn(&Amount) -> Instrument) -> Self {
        let series = |amount: &Amount| owner.clone().with_some(key::STATE, amount.state).series(instrument(amount));
        Self(exported::AMOUNTS.iter().map(series).collect())
    }

    pub fn add(&self, points: &mut Points, at: Timestamp, usage: Usage) {
        // Thousandths are all that was measured, and further digits cost a backend several bytes a point.
        for (series, amount) in self.0.iter().zip(exported::AMOUNTS) {
            points.add(series, at, amount.get(usage).map(|value| (value * 1000.0).round() / 1000.0));
        }
    }
}

/// A time shortly before the first sample in `window`, or its end if it has none. Years take a few reads.
pub fn first_sampled(
    reader: &dyn Querier,
    devices: &[Device],
    mut window: Window,
    within_ms: i64,
) -> Result<Timestamp, ReadError> {
    let series = vital_series(devices);
    while window.length_ms() > within_ms {
        let steps = Steps::round(window, 100, 1);
        match reader.steps(&series, steps)?.iter().filter_map(|found| found.iter().position(Option::is_some)).min() {
            Some(index) => window = steps.span(index),
            None => return Ok(window.end),
        }
    }
    Ok(window.start)
}

/// How much of `steps` was recorded, but is left only as hourly summaries, from which no step can be made.
pub fn expired_ms(reader: &dyn Querier, devices: &[Device], steps: Steps) -> Result<i64, ReadError> {
    let found = reader.aggregates(&vital_series(devices), steps.window, Detail::Mean)?;
    let expired = found.iter().filter(|found| found.resolution_ms >= HOUR_MS && steps.step_ms < HOUR_MS);
    Ok(expired.map(|found| found.covered_ms).max().unwrap_or(0).min(steps.window.length_ms()))
}

fn vital_series(devices: &[Device]) -> Vec<SeriesRef> {
    physical(devices).flat_map(|device| VITAL.map(|metric| SeriesRef::of_gpu(device.gpu.id, metric))).collect()
}
