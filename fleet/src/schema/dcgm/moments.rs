//! GPUs at one moment: the values of the last scrape up to the present, or up to a past time.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpulore_model::dcgm::{UnderMig, key, under_mig};
use gpulore_model::{GpuId, GpuStatus, LiveGpu, Metric, PresentQuery, ReadError, Reading, Subject, Timestamp, Window};

use super::NO_PROCESSES;
use super::context::Context;
use super::dialect::{BY_GPU, BY_INSTANCE, SIGNS_OF_LIFE};
use super::inventory::{Device, GRID_BYTES};
use super::terms::either;
use crate::aggregate::without_noise;
use crate::transport::{Fold, Matchers, Selector, labels, seconds};

/// The most rows that are asked for in one go.
const MOST_ROWS: usize = 20_000;

/// Which of a GPU's series are read.
#[derive(Clone, Copy)]
enum Scrapes {
    /// Those of its last scrape. A backend without staleness markers shows the job before for five minutes more.
    Last,
    /// Also those that the backend counts as ended, after a failed scrape or five minutes.
    Ended,
}

/// The readings of `gpus` and of their MIG instances, from scrapes of the `within_ms` up to `at`.
fn readings(
    context: &Context,
    gpus: &[GpuId],
    metrics: &[Metric],
    at: Timestamp,
    within_ms: i64,
    scrapes: Scrapes,
) -> Result<HashMap<GpuId, Reading>, ReadError> {
    let inventory = &context.inventory;
    let terms = context.terms(Window::new(at, at));
    let is_recent = format!(">= {}", seconds((at - within_ms).0));
    let mut found: HashMap<GpuId, Reading> = HashMap::new();
    for batch in inventory.whole_or_batches(gpus, GRID_BYTES) {
        let newest = |selector: &Selector, more: &Matchers| {
            let series = selector.and(&batch.matchers).and(more);
            if let Scrapes::Ended = scrapes {
                return series.over(Fold::Last, within_ms);
            }
            let last = Fold::Max.across(BY_GPU, &format!("timestamp({series}) {is_recent}"));
            format!("({series} and (timestamp({series}) == on ({}) group_left () {last}))", labels(BY_GPU))
        };
        let of_instances = Matchers::default().present(key::MIG_ID);
        let of_cards = Matchers::default().equal(key::MIG_ID, "");
        let term = |metric: Metric| {
            let values = |on_instances, more| terms.readings(metric, on_instances, |selector| newest(selector, more));
            let all = match under_mig(metric) {
                UnderMig::Activity => either([values(false, &of_cards), values(true, &of_instances)]),
                _ => terms.readings(metric, false, |selector| newest(selector, &Matchers::default())),
            };
            all.map(|all| Fold::Max.across(BY_INSTANCE, &all)).unwrap_or_default()
        };
        // An instance's memory says how much its activity weighs in its GPU's.
        let has_activity = metrics.iter().any(|&metric| under_mig(metric) == UnderMig::Activity);
        let has_instances = has_activity && inventory.devices.iter().any(|device| device.gpu.is_mig());
        let weight = (has_instances && !metrics.contains(&Metric::MemoryTotal)).then_some(Metric::MemoryTotal);
        let wanted: Vec<_> = metrics.iter().copied().chain(weight).collect();
        for some in wanted.chunks((MOST_ROWS / batch.gpus.len().max(1)).max(1)) {
            let answers = context.api.instant(&some.iter().copied().map(term).collect::<Vec<_>>(), at)?;
            for (&metric, row) in
                some.iter().zip(answers).flat_map(|(metric, rows)| rows.into_iter().map(move |row| (metric, row)))
            {
                let whose = match under_mig(metric) {
                    UnderMig::Repeated => inventory.card(&row.labels),
                    _ => inventory.find(&row.labels),
                };
                if let Some((gpu, value)) = whose.zip(row.value()) {
                    found.entry(gpu).or_default().values.insert(metric, without_noise(value));
                }
            }
        }
    }
    add_up_instances(context, &mut found);
    context.note_resolution();
    Ok(found)
}

/// Gives a GPU in MIG mode the sum of its instances' memory, and their activity weighted by memory.
fn add_up_instances(context: &Context, found: &mut HashMap<GpuId, Reading>) {
    let mut sums: BTreeMap<(GpuId, Metric), (f64, f64)> = BTreeMap::new();
    for instance in context.inventory.devices.iter().filter(|device| device.gpu.is_mig()) {
        let Some(Reading { values, .. }) = found.get(&instance.gpu.id) else { continue };
        let size = values.get(&Metric::MemoryTotal).copied().unwrap_or(1.0);
        for (&metric, value) in values {
            let (sum, weights) = sums.entry((instance.card, metric)).or_default();
            let is_a_part = under_mig(metric) == UnderMig::Part;
            *sum += if is_a_part { *value } else { value * size };
            *weights = if is_a_part { 1.0 } else { *weights + size };
        }
    }
    for ((card, metric), (sum, weights)) in sums {
        found.entry(card).or_default().values.entry(metric).or_insert(without_noise(sum / weights));
    }
}

pub fn readings_at(
    context: &Context,
    subjects: &[Subject],
    metrics: &[Metric],
    at: Timestamp,
) -> Result<Vec<Option<Reading>>, ReadError> {
    let gpus: Vec<GpuId> = subjects.iter().filter_map(Subject::gpu).collect();
    let within_ms = 2 * context.interval_ms();
    let mut scraped: HashMap<GpuId, Timestamp> = HashMap::new();
    for batch in context.inventory.raw_batches(&gpus) {
        let stamps =
            |sign: Selector| Some(Fold::Max.across(BY_INSTANCE, &format!("timestamp({})", sign.and(&batch.matchers))));
        let Some(query) = either(context.dialect.signs_of_life().map(stamps)) else { continue };
        for row in context.api.query(&query, at)? {
            let Some(stamp) = row.stamp() else { continue };
            let devices = [context.inventory.card(&row.labels), context.inventory.find(&row.labels)];
            for gpu in devices.into_iter().flatten().filter(|_| at - stamp <= within_ms) {
                scraped.entry(gpu).and_modify(|known| *known = stamp.max(*known)).or_insert(stamp);
            }
        }
    }
    let found = readings(context, &gpus, metrics, at, within_ms, Scrapes::Last)?;
    let reading = |subject: &Subject| {
        let gpu = subject.gpu()?;
        Some(Reading { at: *scraped.get(&gpu)?, ..found.get(&gpu).cloned().unwrap_or_default() })
    };
    Ok(subjects.iter().map(reading).collect())
}

pub fn present(context: &Context, query: &PresentQuery) -> Result<Vec<LiveGpu>, ReadError> {
    let all = &context.inventory.devices;
    let card = |device: &Device| &all[device.card.0 as usize];
    // An instance is there for as long as it is scraped with its GPU.
    let is_there = |device: &&Device| {
        !card(device).gpu.retired && card(device).last_seen - device.last_seen < context.interval_ms()
    };
    let devices: Vec<&Device> = all.iter().filter(is_there).collect();
    let is_needed = |device: &&&Device| {
        device.status == GpuStatus::Ok
            && query.index.is_none_or(|index| device.gpu.info.index == Some(index))
            && query.uuid.as_ref().is_none_or(|uuid| device.gpu.has_uuid(uuid))
    };
    let needed: Vec<GpuId> = devices.iter().filter(is_needed).map(|device| device.card).collect();
    let oldest = needed.iter().map(|gpu| all[gpu.0 as usize].last_seen).min().unwrap_or(context.api.now);
    let within_ms = context.api.now - oldest + context.interval_ms();
    let mut found = readings(context, &needed, query.metrics, context.api.now, within_ms, Scrapes::Last)?;
    let ended: Vec<GpuId> = needed.iter().copied().filter(|gpu| !found.contains_key(gpu)).collect();
    for (gpu, reading) in readings(context, &ended, query.metrics, context.api.now, within_ms, Scrapes::Ended)? {
        found.entry(gpu).or_insert(reading);
    }

    let mut signs = SIGNS_OF_LIFE.iter().filter(|&&sign| context.dialect.field(sign).is_some());
    let would_tell =
        signs.all(|sign| query.metrics.contains(sign)) && !context.api.caveats().iter().any(|caveat| caveat.incomplete);
    let asked: HashSet<GpuId> = needed.into_iter().filter(|_| would_tell).collect();
    let live = |device: &Device| {
        let reading = found.remove(&device.gpu.id).unwrap_or_default();
        let is_blank =
            asked.contains(&device.gpu.id) && !SIGNS_OF_LIFE.iter().any(|sign| reading.values.contains_key(sign));
        let status = if is_blank { GpuStatus::Lost } else { device.status };
        let is_current = status == GpuStatus::Ok;
        let why_not = match status {
            GpuStatus::Lost => "its exporter shows only DCGM's marks for a failed reading",
            GpuStatus::Missing => "its exporter goes on without it",
            _ => "its exporter has gone silent",
        };
        LiveGpu {
            list_absence: None,
            fault: None,
            unanswered_ms: None,
            host: device.gpu.host.clone(),
            info: device.gpu.info.clone(),
            status,
            last_seen: Some(device.last_seen),
            detail: (!is_current).then(|| why_not.into()),
            reading: is_current.then_some(Reading { at: device.last_seen, ..reading }),
            processes: Err(NO_PROCESSES.into()),
        }
    };
    Ok(devices.into_iter().map(live).collect())
}
