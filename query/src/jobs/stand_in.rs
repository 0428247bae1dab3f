//! A job where no process is known: the GPUs or MIG instances that were allocated to it stand in for those.

use gpulore_model::text::inert;
use gpulore_model::{Allocation, Detail, Gpu, GpuId, JobKind, Metric, SeriesRef, Window};

use super::catalogue::{Catalogue, Sighting};
use super::job::Job;
use super::summary::Use;
use crate::context::Context;
use crate::error::Error;

/// A job that was charged less of a GPU's observed time than this shared it.
const ALONE: f64 = 0.75;

/// Each with its physical GPU and the time for which it was the job's. Empty where processes are known.
fn devices<'a>(context: &Context, job: &'a Job) -> Result<Vec<(GpuId, &'a Gpu, Window)>, Error> {
    let querier = context.querier()?;
    if querier.why_no_processes().is_none() {
        return Ok(Vec::new());
    }
    let mut instances = Vec::new();
    if job.allocations.iter().any(|allocation| !allocation.mig_uuids.is_empty()) {
        instances = querier.gpus()?;
        let is_its = |uuid: &str| job.allocations.iter().any(|allocation| allocation.has_gpu(uuid));
        instances.retain(|gpu| gpu.is_mig() && gpu.info.uuid.as_deref().is_some_and(is_its));
    }
    let mut devices = Vec::new();
    for (gpu, window) in job.gpus.iter().filter_map(|gpu| Some((gpu, job.allocated_on(gpu)?))) {
        let has_all = |uuid: &str| job.allocations.iter().any(|own| own.has_gpu(uuid) && own.mig_uuids.is_empty());
        let parts = instances.iter().filter(|instance| instance.is_instance_of(gpu)).map(|instance| instance.id);
        let whole = gpu.info.uuid.as_deref().is_some_and(has_all).then_some(gpu.id);
        devices.extend(whole.into_iter().chain(parts).map(|device| (device, gpu, window)));
    }
    Ok(devices)
}

/// The series of each of `gpus`, or of the job's MIG instance where it has just one there.
pub(super) fn series<'a>(
    context: &Context,
    job: &Job,
    gpus: impl Iterator<Item = &'a Gpu>,
    metric: Metric,
) -> Result<Vec<SeriesRef>, Error> {
    let devices = devices(context, job)?;
    let of = |gpu: &Gpu| {
        let mut own = devices.iter().filter(|(_, card, _)| card.id == gpu.id).map(|&(device, ..)| device);
        SeriesRef::of_gpu(own.next().filter(|_| own.next().is_none()).unwrap_or(gpu.id), metric)
    };
    Ok(gpus.map(of).collect())
}

/// Of the allocations under a pod's name without a UID, those of the last pod that was sighted. Another pod begins on
/// another host, or after the GPU of the one before was seen without it.
pub(super) fn of_one_pod(
    all: &Catalogue,
    Sighting { key, window, .. }: &Sighting,
    mut allocations: Vec<Allocation>,
) -> Result<Vec<Allocation>, Error> {
    if key.kind != JobKind::Pod || !key.instance.is_empty() || all.querier.why_no_processes().is_none() {
        return Ok(allocations);
    }
    allocations.sort_by_key(|allocation| allocation.since);
    let gpu_of = |own: &Allocation| all.gpus.iter().find(|gpu| own.gpus.iter().any(|uuid| gpu.has_uuid(uuid)));
    let begins_a_pod = |place: usize| -> Result<bool, Error> {
        let next = &allocations[place];
        let Some(last) = allocations[..place].iter().max_by_key(|own| own.until) else { return Ok(false) };
        let Some((before, after)) = gpu_of(last).zip(gpu_of(next)) else { return Ok(false) };
        let gap_ms = next.since - last.until;
        if before.host != after.host || gap_ms < 2 * before.interval_ms {
            return Ok(before.host != after.host && gap_ms > -before.interval_ms);
        }
        let series = [SeriesRef::of_gpu(before.id, Metric::MemoryUsed)];
        let meanwhile = all.querier.aggregates(&series, Window::new(last.until, next.since), Detail::Mean)?;
        Ok(meanwhile.iter().any(|found| found.covered_ms >= 2 * before.interval_ms))
    };
    let mut kept = 0..allocations.len();
    for place in (1..allocations.len()).rev() {
        if kept.start > 0 || !begins_a_pod(place)? {
            continue;
        }
        if allocations[place].since < window.end { kept.start = place } else { kept.end = place }
    }
    if kept.start > 0 {
        let (name, before) = (inert(&key.to_string()), allocations[kept.start - 1].until);
        all.context.note(format!("{name} is the latest pod of that name; one before it ended at {before}."));
    }
    Ok(allocations.drain(kept).collect())
}

pub(super) fn add_peaks(context: &Context, job: &Job, uses: &mut [Use]) -> Result<(), Error> {
    let mut devices = devices(context, job)?;
    // The GPUs of one host are scraped together, so few windows differ by more than a scrape.
    let rounded = |&(_, gpu, window): &(GpuId, &Gpu, Window)| {
        [window.start, window.end].map(|at| at.floor(4 * gpu.interval_ms.max(1)))
    };
    devices.sort_by_key(rounded);
    for alike in devices.chunk_by(|a, b| rounded(a) == rounded(b)) {
        let windows = alike.iter().map(|&(_, _, window)| window);
        let common = windows.fold(alike[0].2, |common, window| common.intersect(window).unwrap_or(common));
        let series: Vec<_> = alike.iter().map(|&(device, ..)| SeriesRef::of_gpu(device, Metric::MemoryUsed)).collect();
        for (&(device, gpu, _), found) in
            alike.iter().zip(context.querier()?.aggregates(&series, common, Detail::Peak)?)
        {
            let Some(own) = uses.iter_mut().find(|own| own.gpu.id == gpu.id) else { continue };
            if device == gpu.id && own.usage.allocated_ms < Some(ALONE * (found.covered_ms - gpu.interval_ms) as f64) {
                context
                    .note("On a GPU that jobs share, one job's memory is not known, and its utilization is the GPU's.");
            } else if let Some((mib, at)) = found.max.zip(found.max_at) {
                own.peak = Some((mib + own.peak.map_or(0.0, |(others, _)| others), at));
            }
        }
    }
    Ok(())
}
