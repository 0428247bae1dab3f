//! Whose process an event concerns. A fault often kills its job, so the process is looked for just before the event.

use std::sync::Arc;

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{
    Allocation, Cause, Detail, Event, EventKind, GpuId, JobQuery, Metric, Process, ProcessFilter, ProcessOrder,
    ProcessQuery, ProcessRecord, Querier, ReadError, SeriesRef, Timestamp, Window,
};

/// How long before a report its process may have left the driver's list.
const JUST_BEFORE_MS: i64 = MINUTE_MS;
/// A fault that names no process may be noticed this long after it has killed one, since counters are read slowly.
const NOTICED_WITHIN_MS: i64 = 12 * SECOND_MS;
/// The firmware's timeout names whoever made the call, which is often a monitor.
const NAMES_ITS_CALLER: u32 = 119;

/// The process that `event` names or, for a fault that names none, the one job that it can have hit.
pub(crate) fn process_of(querier: &dyn Querier, gpu: GpuId, event: &Event) -> Result<Option<Arc<Process>>, ReadError> {
    if let Some(pid) = event.pid.filter(|_| event.xid != Some(NAMES_ITS_CALLER)) {
        let filter = ProcessFilter { pid: Some(pid), ..ProcessFilter::default() };
        let unlisted = || Arc::new(Process { pid, name: event.process_name.clone(), ..Process::default() });
        return Ok(Some(
            last_seen(querier, gpu, event.at, filter)?
                .into_iter()
                .next()
                .map_or_else(unlisted, |record| record.process),
        ));
    }
    if concerns_a_process(event) { only_job(querier, gpu, event.at) } else { Ok(None) }
}

/// Whether `event` names a process, or is a fault that would hit one.
pub(crate) fn concerns_a_process(event: &Event) -> bool {
    event.pid.is_some()
        || matches!(event.kind, EventKind::Xid | EventKind::GpuLost)
        || (event.kind == EventKind::Ecc && event.cause() == Some(Cause::Uncorrected))
}

/// The largest process in the last list of `gpu` before `at`, or else its allocation, if all of those are of one job.
/// Otherwise it would be a guess.
pub(crate) fn only_job(querier: &dyn Querier, gpu: GpuId, at: Timestamp) -> Result<Option<Arc<Process>>, ReadError> {
    let mut jobs = last_holders(querier, gpu, at)?;
    if jobs.is_empty() {
        jobs = allocated(querier, gpu, at)?;
    }
    let is_one_job = jobs.windows(2).all(|pair| pair[0].job_id() == pair[1].job_id());
    Ok(jobs.into_iter().next().filter(|_| is_one_job))
}

/// Those that were there last, unless the GPU has been seen without them for a while since.
fn last_holders(querier: &dyn Querier, gpu: GpuId, at: Timestamp) -> Result<Vec<Arc<Process>>, ReadError> {
    let mut records = last_seen(querier, gpu, at, ProcessFilter::default())?;
    records.retain(|record| record.process.is_holder());
    let Some(latest) = records.iter().map(|record| record.last_seen.min(at)).max() else { return Ok(Vec::new()) };
    let series = [SeriesRef::of_gpu(gpu, Metric::ProcessCount)];
    let lists = querier.aggregates(&series, Window::new(latest, at + 1), Detail::Mean)?.pop().unwrap_or_default();
    let interval_ms = lists.resolution_ms.max(SECOND_MS);
    let has_long_gone = lists.covered_ms > NOTICED_WITHIN_MS + 2 * interval_ms;
    records.retain(|record| !has_long_gone && latest - record.last_seen < interval_ms / 2);
    Ok(records.into_iter().map(|record| record.process).collect())
}

fn allocated(querier: &dyn Querier, gpu: GpuId, at: Timestamp) -> Result<Vec<Arc<Process>>, ReadError> {
    let window = Window::new(at - JUST_BEFORE_MS, at + 1);
    let query = JobQuery { gpus: vec![gpu], window, filter: ProcessFilter::default(), limit: usize::MAX };
    let mut allocations = querier.allocations_of(&query)?.items;
    if !allocations.is_empty() && querier.why_no_processes().is_none() {
        let own = querier.gpus()?.into_iter().find(|own| own.id == gpu && !own.imported).and_then(|own| own.info.uuid);
        let is_its = |allocation: &Allocation| own.as_deref().is_some_and(|uuid| allocation.has_gpu(uuid));
        allocations.retain(|allocation| is_its(allocation) && (!allocation.has_ended || allocation.until >= at));
    }
    Ok(allocations.iter().map(|allocation| Arc::new(allocation.as_process())).collect())
}

/// The matching processes just before `at`, the largest first.
fn last_seen(
    querier: &dyn Querier,
    gpu: GpuId,
    at: Timestamp,
    filter: ProcessFilter,
) -> Result<Vec<ProcessRecord>, ReadError> {
    const MOST: usize = 16;
    let window = Window::new(at - JUST_BEFORE_MS, at + 1);
    let query = ProcessQuery { gpus: vec![gpu], window, filter, order: ProcessOrder::PeakMemory, limit: MOST };
    Ok(querier.processes(&query)?.items)
}
