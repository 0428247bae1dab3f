//! Whose process an event concerns. A fault often kills its job, so the process is looked for just before the event.

use std::sync::Arc;

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{
    Cause, Event, EventKind, GpuId, JobQuery, Process, ProcessFilter, ProcessOrder, ProcessQuery, Querier, ReadError,
    Timestamp, Window,
};

/// How long before a report its process may have left the driver's list.
const JUST_BEFORE_MS: i64 = MINUTE_MS;
/// The firmware's timeout names whoever made the call, which is often a monitor.
const NAMES_ITS_CALLER: u32 = 119;

/// The process that `event` names or, for a fault that names none, the one job that it can have hit.
pub(crate) fn process_of(querier: &dyn Querier, gpu: GpuId, event: &Event) -> Result<Option<Arc<Process>>, ReadError> {
    if let Some(pid) = event.pid.filter(|_| event.xid != Some(NAMES_ITS_CALLER)) {
        let filter = ProcessFilter { pid: Some(pid), ..ProcessFilter::default() };
        let unlisted = || Arc::new(Process { pid, name: event.process_name.clone(), ..Process::default() });
        return Ok(Some(last_seen(querier, gpu, event.at, filter)?.into_iter().next().unwrap_or_else(unlisted)));
    }
    if concerns_a_process(event) { only_job(querier, gpu, event.at) } else { Ok(None) }
}

/// Whether `event` names a process, or is a fault that would hit one.
pub(crate) fn concerns_a_process(event: &Event) -> bool {
    event.pid.is_some()
        || matches!(event.kind, EventKind::Xid | EventKind::GpuLost)
        || (event.kind == EventKind::Ecc && event.cause() == Some(Cause::Uncorrected))
}

/// The largest process on `gpu` just before `at`, if all that held it were of one job. Otherwise it would be a guess.
pub(crate) fn only_job(querier: &dyn Querier, gpu: GpuId, at: Timestamp) -> Result<Option<Arc<Process>>, ReadError> {
    let mut holders = last_seen(querier, gpu, at, ProcessFilter::default())?;
    holders.retain(|process| process.is_holder());
    if querier.why_no_processes().is_some() {
        let window = Window::new(at - JUST_BEFORE_MS, at);
        let query = JobQuery { gpus: vec![gpu], window, filter: ProcessFilter::default(), limit: usize::MAX };
        holders
            .extend(querier.allocations_of(&query)?.items.iter().map(|allocation| Arc::new(allocation.as_process())));
    }
    let is_one_job = holders.windows(2).all(|pair| pair[0].job_id() == pair[1].job_id());
    Ok(holders.into_iter().next().filter(|_| is_one_job))
}

/// The matching processes just before `at`, the largest first.
fn last_seen(
    querier: &dyn Querier,
    gpu: GpuId,
    at: Timestamp,
    filter: ProcessFilter,
) -> Result<Vec<Arc<Process>>, ReadError> {
    const MOST: usize = 16;
    let window = Window::new(at - JUST_BEFORE_MS, at + 1);
    let query = ProcessQuery { gpus: vec![gpu], window, filter, order: ProcessOrder::PeakMemory, limit: MOST };
    Ok(querier.processes(&query)?.items.into_iter().map(|record| record.process).collect())
}
