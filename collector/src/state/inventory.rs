//! The watched GPUs by every name that a scheduler or a user may have for them.

use super::gpu::GpuState;
use super::machine::Machine;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct KnownGpu {
    pub(crate) uuid: String,
    /// The one that it holds now.
    pub(crate) index: Option<u32>,
    pub(crate) name: Option<String>,
    /// The UUIDs of its MIG instances, each with the id of its GPU instance.
    pub(crate) instances: Vec<(String, u32)>,
}

/// Also those that are lost or missing, since a scheduler goes on giving them out.
pub(crate) fn inventory(machine: &Machine) -> Vec<KnownGpu> {
    let known = |gpu: &GpuState| {
        Some(KnownGpu {
            uuid: gpu.info.uuid.clone()?,
            index: gpu.info.index.filter(|_| !gpu.displaced),
            name: gpu.info.name.clone(),
            instances: gpu.instances.iter().map(|one| (one.key.id.to_string(), one.gpu_instance)).collect(),
        })
    };
    machine.gpus.values().filter(|gpu| machine.settings.watches(gpu.info.index, &gpu.info)).filter_map(known).collect()
}
