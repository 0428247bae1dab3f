//! The GPUs and MIG instances that are exported, each with the attributes of all its points.

use gpulore_model::{Gpu, Querier, ReadError, Window};

use super::point::Attributes;

/// A GPU or MIG instance of this machine.
pub struct Device {
    pub gpu: Gpu,
    pub attributes: Attributes,
}

pub fn devices(reader: &dyn Querier, host: &Attributes, window: Window) -> Result<Vec<Device>, ReadError> {
    let own = reader.gpus()?.into_iter().filter(|gpu| !gpu.imported && gpu.info.uuid.is_some());
    // Instances come and go, and the store remembers them all.
    let current = own.filter(|gpu| !gpu.is_mig() || gpu.recorded.is_some_and(|span| span.intersect(window).is_some()));
    Ok(current.map(|gpu| Device { attributes: host.clone().and_gpu(&gpu.info), gpu }).collect())
}

pub(super) fn physical(devices: &[Device]) -> impl Iterator<Item = &Device> + Clone {
    devices.iter().filter(|device| !device.gpu.is_mig())
}

/// A read that `--no-processes` forbids has nothing to export.
pub(super) fn unless_refused<T: Default>(read: Result<T, ReadError>) -> Result<T, ReadError> {
    if matches!(read, Err(ReadError::Refused(_))) { Ok(T::default()) } else { read }
}
