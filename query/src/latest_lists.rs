//! Whether a process is still running, by the newest process list of its GPU.

use std::collections::HashMap;

use gpulore_model::{Gpu, GpuId, ListDetail, PresentQuery, ProcessRecord, ProcessSample};

use crate::context::Context;
use crate::error::Error;

/// The newest process list of each GPU, and whether it is the present one.
pub(crate) struct LatestLists(HashMap<GpuId, (Vec<ProcessSample>, bool)>);

impl LatestLists {
    pub fn read<'a>(
        context: &Context,
        needed: &PresentQuery,
        gpus: impl Iterator<Item = &'a Gpu>,
    ) -> Result<Self, Error> {
        let gpus: HashMap<GpuId, &Gpu> = gpus.map(|gpu| (gpu.id, gpu)).collect();
        let is_live = gpus.values().any(|gpu| !gpu.imported);
        let live = is_live.then(|| context.snapshot_if_recording(needed)).flatten().unwrap_or_default().gpus;
        let (mut lists, mut last_moments) = (HashMap::new(), Vec::new());
        for (id, gpu) in gpus {
            let present = live.iter().find(|live| live.host == gpu.host && live.info.uuid == gpu.info.uuid);
            match present.and_then(|live| live.processes.clone().ok()) {
                Some(list) => drop(lists.insert(id, (list, true))),
                None => last_moments.extend(gpu.recorded.map(|recorded| (id, recorded.end - gpu.interval_ms.max(1)))),
            }
        }
        let stored = context.querier()?.lists_at(&last_moments, ListDetail::Memory)?;
        lists.extend(last_moments.iter().zip(stored).filter_map(|(&(id, _), list)| Some((id, (list?, false)))));
        Ok(Self(lists))
    }

    /// `None` if it was still there when recording stopped.
    pub fn is_running(&self, ProcessRecord { gpu, process, .. }: &ProcessRecord) -> Option<bool> {
        let (list, is_present) = self.0.get(gpu)?;
        let is_listed =
            list.iter().any(|row| (row.process.pid, row.process.incarnation) == (process.pid, process.incarnation));
        (*is_present || !is_listed).then_some(is_listed)
    }
}
