//! GPUs and their process lists at one moment: the present, which is each node's last step, or a past step.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpulore_model::exported::{self, Instrument, key};
use gpulore_model::time::{SECOND_MS, format_duration_ms};
use gpulore_model::{
    GpuId, GpuStatus, LiveGpu, Metric, PresentQuery, ProcessSample, ReadError, Reading, Subject, Timestamp, Window,
};

use super::context::Context;
use super::inventory::{Device, Inventory};
use super::names::{BY_SUBJECT, in_unit, pushed, selector, values_of};
use super::processes::{describe, described, identify, newest, note_summed};
use crate::cache::Naming;
use crate::transport::{Fold, Matchers, NAME, Row, Selector, labels};

/// Slow metrics are read every ten ticks, so a shorter step may have none.
const SLOW_METRICS_MS: i64 = 15 * SECOND_MS;
/// A process that is still there was last listed at most this long before its GPU was last seen.
pub const LIST_INTERVAL_MS: i64 = SECOND_MS;

type Values = HashMap<Subject, BTreeMap<Metric, f64>>;

/// Each subject's last values of `metrics` that are stamped in `stamps`, which are means over `step_ms`.
fn values(
    context: &Context,
    matchers: &Matchers,
    metrics: &[Metric],
    stamps: Window,
    step_ms: i64,
) -> Result<Values, ReadError> {
    let inventory = context.inventory()?;
    let term = |&metric| values_of(metric).and(matchers).folded(Fold::Last, stamps.length_ms(), BY_SUBJECT);
    let terms: Vec<_> = metrics.iter().map(term).collect();
    let mut values = Values::new();
    for (&metric, rows) in metrics.iter().zip(context.api.instant(&terms, stamps.end)?) {
        for (subject, value) in rows.iter().filter_map(|row| inventory.subject(&row.labels).zip(row.value())) {
            values.entry(subject).or_default().insert(metric, in_unit(metric, value));
        }
    }
    if !metrics.is_empty() {
        context.api.note(format!("Values are means over a node's export step of {}.", format_duration_ms(step_ms)));
    }
    Ok(values)
}

fn reading(at: Timestamp, values: Option<BTreeMap<Metric, f64>>) -> Reading {
    Reading { at, values: values.unwrap_or_default(), ..Reading::default() }
}

pub fn readings_at(
    context: &Context,
    subjects: &[Subject],
    metrics: &[Metric],
    at: Timestamp,
) -> Result<Vec<Option<Reading>>, ReadError> {
    let inventory = context.inventory()?;
    let step_ms = inventory.step_ms(&inventory.witnesses(subjects));
    let step = Window::new(at.floor(step_ms), at.floor(step_ms) + step_ms);
    let matchers = inventory.matchers(subjects, step);
    let up = selector(exported::GPU_UP).and(&matchers).folded(Fold::Max, step_ms, BY_SUBJECT);
    let up = context.api.query(&format!("{up} > 0"), step.end)?;
    let up: HashSet<GpuId> = up.iter().filter_map(|row| inventory.find(&row.labels)).collect();
    let stamps = Window::new(step.end - step_ms.max(SLOW_METRICS_MS), step.end);
    let values = values(context, &matchers, metrics, stamps, step_ms)?;
    let observed = |subject: &Subject| {
        let is_up = subject.gpu().map_or_else(|| values.contains_key(subject), |gpu| up.contains(&gpu));
        is_up.then(|| reading(step.start, values.get(subject).cloned()))
    };
    Ok(subjects.iter().map(observed).collect())
}

/// All that the process lists of some GPUs are made of, in one term.
fn list_term(matchers: &Matchers, length_ms: i64, offset_ms: i64) -> String {
    let count = Instrument::of(Metric::ProcessCount);
    let parts = [exported::PROCESS_SEEN, exported::PROCESS_MEMORY_MAX, exported::PROCESS_UTILIZATION, count];
    format!(
        "last_over_time({})",
        Selector::any_of(parts.map(Instrument::prometheus_name))
            .and(&pushed())
            .and(matchers)
            .range(length_ms, offset_ms)
    )
}

/// The list of each GPU that has one, each process with its last sample.
type Lists = HashMap<GpuId, Vec<(Timestamp, ProcessSample)>>;

fn lists(context: &Context, inventory: &Inventory, rows: &[Row], is_asked: impl Fn(GpuId) -> bool) -> Lists {
    let named = |instrument: Instrument| {
        let name = instrument.prometheus_name();
        rows.iter().filter(move |row| row.labels.get(NAME) == Some(&name))
    };
    let by_process = |instrument| -> HashMap<_, _> {
        named(instrument).filter_map(|row| identify(inventory, &row.labels).zip(row.value())).collect()
    };
    let asked = |row: &Row| inventory.find(&row.labels).filter(|&gpu| is_asked(gpu));
    let memory = by_process(exported::PROCESS_MEMORY_MAX);
    let utilization = by_process(exported::PROCESS_UTILIZATION);
    let mut lists: Lists =
        named(Instrument::of(Metric::ProcessCount)).filter_map(asked).map(|gpu| (gpu, Vec::new())).collect();
    for (process, (seen, labels)) in newest(inventory, named(exported::PROCESS_SEEN)) {
        let sample = ProcessSample {
            process: describe(labels),
            memory_mib: memory.get(&process).map(|&bytes| in_unit(Metric::MemoryUsed, bytes).round() as u32),
            sm_percent: utilization.get(&process).map(|share| (share * 100.0).round() as u8),
        };
        lists.entry(process.0).or_default().push((seen, sample));
    }
    if named(exported::PROCESS_MEMORY_MAX).any(|row| row.labels.get(key::PID).is_none() && asked(row).is_some()) {
        note_summed(context);
    }
    lists
}

/// Everything that was there in the step that holds each moment.
pub fn processes_at(
    context: &Context,
    moments: &[(GpuId, Timestamp)],
) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
    let inventory = context.inventory()?;
    let step_of = |&(gpu, at): &(GpuId, Timestamp)| {
        let step_ms = inventory.step_ms(&[gpu]);
        (at.floor(step_ms) + step_ms, step_ms)
    };
    let mut by_step: BTreeMap<(Timestamp, i64), Vec<GpuId>> = BTreeMap::new();
    moments.iter().for_each(|moment| by_step.entry(step_of(moment)).or_default().push(moment.0));
    let Some(&(latest, _)) = by_step.keys().next_back() else { return Ok(Vec::new()) };
    let terms = by_step.iter().map(|(&(end, step_ms), gpus)| {
        list_term(&inventory.select(gpus, Window::new(end - step_ms, end)).matchers, step_ms, latest - end)
    });
    let answers = context.api.instant(&terms.collect::<Vec<_>>(), latest)?;
    let found: HashMap<_, _> = (by_step.into_iter().zip(answers))
        .map(|((step, mut gpus), rows)| {
            gpus.sort_unstable();
            (step, lists(context, inventory, &rows, |gpu| gpus.binary_search(&gpu).is_ok()))
        })
        .collect();
    let list =
        |moment| Some(found.get(&step_of(moment))?.get(&moment.0)?.iter().map(|(_, sample)| sample.clone()).collect());
    Ok(moments.iter().map(list).collect())
}

pub fn present(context: &Context, query: &PresentQuery) -> Result<Vec<LiveGpu>, ReadError> {
    let inventory = context.inventory()?;
    // An instance is there for as long as it is reported with its GPU.
    let parents_seen: HashMap<_, _> =
        inventory.devices.iter().map(|device| ((&*device.gpu.host, device.uuid()), device.last_seen)).collect();
    let is_there = |device: &&Device| match &device.gpu.info.mig {
        Some(mig) => device.last_seen >= parents_seen.get(&(&*device.gpu.host, &*mig.parent_uuid)).copied().flatten(),
        None => !device.gpu.retired,
    };
    let devices: Vec<&Device> = inventory.devices.iter().filter(is_there).collect();
    let named: Vec<_> =
        devices.iter().filter(|device| query.uuid.as_ref().is_some_and(|uuid| device.gpu.has_uuid(uuid))).collect();
    let is_needed = |device: &&&Device| {
        let host = &device.gpu.host;
        let index = device.gpu.info.index;
        query.index.is_none_or(|wanted| index == Some(wanted))
            && (query.uuid.is_none()
                || named.iter().any(|named| (&named.gpu.host, named.gpu.info.index) == (host, index)))
    };
    let needed: Vec<GpuId> = devices.iter().filter(is_needed).map(|device| device.gpu.id).collect();

    let mut values = Values::new();
    let mut lists = Lists::new();
    if !needed.is_empty() {
        let step_ms = inventory.step_ms(&needed);
        let length_ms = inventory.recent_ms.max(3 * step_ms).max(SLOW_METRICS_MS);
        let recent = Window::new(context.api.now - length_ms, context.api.now);
        let selection = inventory.select(&needed, recent);
        values = self::values(context, &selection.matchers, query.metrics, recent, step_ms)?;
        if query.with_processes {
            let term =
                format!("max by ({NAME},{}) ({})", labels(&described()), list_term(&selection.matchers, length_ms, 0));
            lists =
                self::lists(context, inventory, &context.api.query(&term, context.api.now)?, |gpu| selection.has(gpu));
        }
    }
    let live = |device: &Device| {
        let id = device.gpu.id;
        let current = device.last_seen.filter(|_| device.status == GpuStatus::Ok);
        let list = current.zip(lists.remove(&id)).map(|(seen, list)| {
            list.into_iter()
                .filter(|(listed, _)| seen - *listed <= LIST_INTERVAL_MS)
                .map(|(_, sample)| sample)
                .collect()
        });
        LiveGpu {
            list_absence: None,
            fault: None,
            unanswered_ms: None,
            host: device.gpu.host.clone(),
            info: device.gpu.info.clone(),
            status: device.status,
            last_seen: device.last_seen,
            detail: (device.status == GpuStatus::Stale).then(|| why_stale(device).into()),
            reading: current.map(|seen| reading(seen, values.remove(&Subject::Gpu(id)))),
            processes: list.ok_or_else(|| "its node exports none".into()),
        }
    };
    Ok(devices.into_iter().map(live).collect())
}

fn why_stale(device: &Device) -> &'static str {
    if device.is_reported {
        "its node has stopped observing it, or has gone silent"
    } else {
        "its node has gone silent"
    }
}
