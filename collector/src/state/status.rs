//! Which GPUs are ok, stale, lost or missing.
//!
//! The driver counts indices, and the store knows UUIDs. An index that names its GPU is simple. One that fails or hangs
//! is matched with the known GPU that last held it, and a known GPU that is left without an index is missing.

use std::collections::BTreeMap;
use std::time::Duration;

use gpulore_model::{GpuInfo, GpuKey, GpuStatus};

use super::gpu::{GpuState, shelf_life};
use crate::driver::Fault;
use crate::settings::Settings;

/// What is at one of the driver's indices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Index {
    Opening,
    /// The driver does not say which GPU it is.
    Failed(Fault),
    Identified(GpuKey),
    /// Left out by `--gpus`.
    Hidden,
}

/// The indices that have not named their GPU, each with its error, or `None` where the call has not returned.
pub(super) type Silent = BTreeMap<u32, Option<Fault>>;

pub(super) fn of_silent(fault: Option<Fault>) -> GpuStatus {
    if fault.is_some() { GpuStatus::Lost } else { GpuStatus::Stale }
}

/// `overdue` says that a first reading should have come by now.
pub(super) fn of_identified(gpu: &GpuState, interval_ms: i64, awake: Duration, overdue: bool) -> Option<GpuStatus> {
    match gpu.heard {
        _ if gpu.fault.is_some() => Some(GpuStatus::Lost),
        Some(heard) if awake <= heard.awake + shelf_life(interval_ms) => Some(GpuStatus::Ok),
        None if !overdue => None,
        _ => Some(GpuStatus::Stale),
    }
}

/// Returns the status of each known GPU that no index has named, and the silent indices that none of them explains.
pub(super) fn of_unidentified(
    indices: &[Index],
    gpus: &mut BTreeMap<GpuKey, GpuState>,
    settings: &Settings,
) -> (Vec<(GpuKey, GpuStatus)>, Silent) {
    let mut silent: Silent = (0..)
        .zip(indices)
        .filter_map(|(number, index)| match index {
            Index::Opening => Some((number, None)),
            Index::Failed(fault) => Some((number, Some(*fault))),
            _ => None,
        })
        .collect();
    let is_identified =
        |key: &GpuKey| indices.iter().any(|index| matches!(index, Index::Identified(own) if own == key));
    let mut unidentified: Vec<_> = gpus.iter_mut().filter(|(key, _)| !is_identified(key)).collect();
    // One that was there last time has the better claim to an index.
    unidentified.sort_by_key(|(_, gpu)| gpu.displaced);
    let mut statuses = Vec::new();
    for (key, gpu) in unidentified {
        let matched = gpu.info.index.and_then(|index| silent.remove(&index));
        gpu.fault = matched.flatten();
        // An index on the command line means whichever GPU holds it now.
        let holds_index = matched.is_some() || gpu.info.index.is_some_and(|index| index as usize >= indices.len());
        if settings.watches(gpu.info.index.filter(|_| holds_index), &gpu.info) {
            statuses.push((key.clone(), matched.map_or(GpuStatus::Missing, of_silent)));
        } else {
            gpu.status = None;
        }
    }
    silent.retain(|index, _| settings.watches(Some(*index), &GpuInfo::default()));
    (statuses, silent)
}
