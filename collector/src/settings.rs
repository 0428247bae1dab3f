//! What a collector is told at its start.

use std::path::PathBuf;

use gpulore_model::{Access, GpuInfo};

#[derive(Clone, Debug)]
pub struct Settings {
    pub host_name: String,
    pub interval_ms: i64,
    /// The library or its folder. `None` searches for it.
    pub nvml_lib: Option<PathBuf>,
    pub proc_root: PathBuf,
    pub kernel_log: PathBuf,
    pub pod_log_dir: PathBuf,
    pub access: Access,
}

impl Settings {
    pub(crate) fn watches(&self, index: Option<u32>, info: &GpuInfo) -> bool {
        self.access.gpus.as_ref().is_none_or(|gpus| gpus.allows(index, info))
    }
}
