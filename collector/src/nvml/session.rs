//! One loading of NVML: the driver's versions, its GPUs, and their XIDs.

use std::sync::Arc;

use gpulore_model::{GpuInfo, GpuKey, text};
use nvml_wrapper::{Nvml, cuda_driver_version_major, cuda_driver_version_minor};

use super::library;
use super::sampler::Sampler;
use super::xids::Subscriptions;
use crate::context::Context;
use crate::driver::{Device, Driver, DriverInfo, Fault, LoadError, Session, Xids};

/// The most GPUs that are watched, and so the most threads that can be stuck on one.
const MAX_GPUS: u32 = 256;

pub(crate) struct NvmlDriver(Arc<Context>);

impl NvmlDriver {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self(context)
    }
}

impl Driver for NvmlDriver {
    fn load(&self) -> Result<Box<dyn Session>, LoadError> {
        let (nvml, library) = library::load(self.0.settings.nvml_lib.as_deref())?;
        let gpu_count = gpu_count(&nvml).map_err(|fault| LoadError {
            is_installed: true,
            cause: format!("the NVIDIA driver cannot count its GPUs ({fault}). See whether nvidia-smi works"),
        })?;
        let cuda = |number| format!("{}.{}", cuda_driver_version_major(number), cuda_driver_version_minor(number));
        let nvml = Arc::new(nvml);
        Ok(Box::new(NvmlSession {
            context: self.0.clone(),
            info: DriverInfo { library, version: driver_version(&nvml), gpu_count },
            cuda_version: nvml.sys_cuda_driver_version().ok().map(cuda),
            subscriptions: Subscriptions::new(nvml.clone()),
            nvml,
        }))
    }
}

fn gpu_count(nvml: &Nvml) -> Result<u32, Fault> {
    Ok(nvml.device_count()?.min(MAX_GPUS))
}

fn driver_version(nvml: &Nvml) -> Option<String> {
    nvml.sys_driver_version().ok().map(|version| text::bounded(&version))
}

struct NvmlSession {
    context: Arc<Context>,
    info: DriverInfo,
    cuda_version: Option<String>,
    subscriptions: Subscriptions,
    nvml: Arc<Nvml>,
}

impl Session for NvmlSession {
    fn info(&self) -> &DriverInfo {
        &self.info
    }

    fn is_outdated(&self) -> bool {
        gpu_count(&self.nvml).map_or_else(Fault::is_fatal, |count| count != self.info.gpu_count)
            || driver_version(&self.nvml).is_some_and(|version| Some(version) != self.info.version)
    }

    fn open(&self, index: u32) -> Result<Box<dyn Device + '_>, Fault> {
        let device = self.nvml.device_by_index(index)?;
        let uuid = device.uuid()?;
        let key = GpuKey::local(&uuid);
        self.subscriptions.note_handle(&device, &key);
        let info = GpuInfo {
            uuid: Some(uuid),
            index: Some(index),
            driver_version: self.info.version.clone(),
            cuda_version: self.cuda_version.clone(),
            ..GpuInfo::default()
        };
        Ok(Box::new(Sampler::new(&self.context, &self.subscriptions, self.info.gpu_count, device, key, info)))
    }

    fn take_xids(&self) -> Xids {
        self.subscriptions.take()
    }
}
