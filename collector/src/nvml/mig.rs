//! A GPU's MIG instances. Their handles go stale when the layout changes, so the layout is read again and again.

use gpulore_model::{GpuInfo, GpuKey, MigInfo, text};
use nvml_wrapper::Device;

use super::raw;
use super::traffic::Gpm;
use crate::driver::Fault;

const MAX_SLOTS: u32 = 64;

/// A compute instance. Those of one GPU instance share its memory and its GPM activity.
pub(super) struct Instance<'nvml> {
    pub(super) device: Device<'nvml>,
    pub(super) key: GpuKey,
    pub(super) info: GpuInfo,
    /// Its GPU instance and compute instance, as process lists name them.
    pub(super) ids: (u32, u32),
    pub(super) gpm: Gpm<'nvml>,
}

impl Instance<'_> {
    /// A reconfiguration leaves a handle dangling, or gives it to another instance.
    pub(super) fn is_still_there(&self) -> bool {
        self.device.uuid().is_ok_and(|uuid| *uuid == *self.key.id)
    }
}

/// `None` while MIG is off.
pub(super) fn layout<'nvml>(gpu: &Device<'nvml>, parent: &GpuInfo) -> Result<Option<Vec<Instance<'nvml>>>, Fault> {
    match gpu.mig_mode().map_err(Fault::from) {
        Ok(mode) if mode.current != 0 => {}
        Ok(_) | Err(Fault::Unsupported) => return Ok(None),
        Err(fault) => return Err(fault),
    }
    let mut instances = Vec::new();
    for slot in 0..gpu.mig_device_count()?.min(MAX_SLOTS) {
        match gpu.mig_device_by_index(slot).map_err(Fault::from).and_then(|device| describe(device, parent)) {
            Ok(instance) => instances.push(instance),
            Err(fault) if fault.is_fatal() => return Err(fault),
            // An empty slot, or an instance that this container was not given.
            Err(_) => {}
        }
    }
    Ok(Some(instances))
}

fn describe<'nvml>(device: Device<'nvml>, parent: &GpuInfo) -> Result<Instance<'nvml>, Fault> {
    let uuid = device.uuid()?;
    let name = raw::name(&device).ok().map(|name| text::bounded(&name));
    let from_shape = || {
        let shape = device.attributes().ok()?;
        Some(format!("{}g.{}gb", shape.gpu_instance_slice_count, shape.memory_size_mb.div_ceil(1024)))
    };
    let profile =
        name.as_deref().and_then(|name| name.split_once("MIG ")).map(|parts| parts.1.into()).or_else(from_shape);
    let mig = MigInfo { parent_uuid: parent.uuid.clone().unwrap_or_default(), profile };
    Ok(Instance {
        key: GpuKey::local(&uuid),
        info: GpuInfo {
            uuid: Some(uuid),
            name: name.or_else(|| parent.name.clone()),
            mig: Some(mig),
            ..parent.clone()
        },
        ids: raw::instance_ids(&device)?,
        gpm: Gpm::default(),
        device,
    })
}
