//! What the schedulers say at one moment.

use std::sync::Arc;

use gpulore_model::{JobKey, JobKind, Process};

use super::devices::Device;

/// One job's hold on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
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

    /// Gives a process on `gpu` the names of its Slurm job that only an allocation has.
    pub(crate) fn complete_labels(grants: &[Self], process: &mut Arc<Process>, gpu: &str, uid: Option<u32>) {
        let of_slurm = grants.iter().filter(|grant| grant.job.kind == JobKind::Slurm);
        if process.lacks_slurm_number() {
            let mut possible =
                of_slurm.clone().filter(|grant| grant.device.gpu == gpu && (grant.uid.is_none() || grant.uid == uid));
            if let Some(only) = possible.next().filter(|first| possible.all(|other| other.job == first.job))
                && process.slurm_job.as_ref() != Some(&only.job.name)
            {
                Arc::make_mut(process).slurm_job = Some(only.job.name.clone());
            }
        }
        let mut own = of_slurm.filter(|grant| process.slurm_job.as_ref() == Some(&grant.job.name));
        if let Some(task) =
            own.find_map(|grant| grant.array_task.clone()).filter(|_| process.slurm_array_task.is_none())
        {
            Arc::make_mut(process).slurm_array_task = Some(task);
        }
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
