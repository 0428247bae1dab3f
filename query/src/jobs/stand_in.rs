//! A job's memory where no process is known: that of the GPUs or MIG instances that were allocated to it alone.

use gpulore_model::{Detail, Gpu, GpuId, Metric, SeriesRef, Window};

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
