//! What the schedulers say at one moment.

use gpulore_model::JobKey;

use super::devices::Device;

/// One job's hold on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Grant {
    pub(super) job: JobKey,
    pub(super) device: Device,
    pub(super) uid: Option<u32>,
    pub(super) account: Option<String>,
    /// Such as `2_7`.
    pub(super) array_task: Option<String>,
}

impl Grant {
    pub(super) fn new(job: JobKey, device: Device) -> Self {
        Self { job, device, uid: None, account: None, array_task: None }
    }
}

#[derive(Default)]
pub(super) struct Answer {
    pub(super) grants: Vec<Grant>,
    /// The UUIDs of the GPUs that may have other grants than these.
    pub(super) unknown_gpus: Vec<String>,
    /// What was passed over, and why.
    pub(super) troubles: Vec<String>,
    /// The names that fit no watched GPU.
    pub(super) strange_devices: Vec<String>,
}
