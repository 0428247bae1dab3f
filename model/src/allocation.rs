//! Which GPUs a scheduler has set aside for which job, whether or not that job has a process on them.
//!
//! A source records an [`Allocation`] for each job, and an [`AllocationWatch`] for the time in which it could tell.
//! Both are recorded when they begin, again from time to time, and when they end; each replaces its earlier form.
//! Outside every watch, a GPU's allocations are unknown, which is not the same as none. GPUs are named by UUID.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde::{Deserialize, Serialize};

use crate::{JobKey, JobKind, Process, ProcessKind, Timestamp, Window};

/// One stretch for which a job had some GPUs. It is identified by `job` and `since`. After a restart of the recorder,
/// or a change of its GPUs, there is another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Allocation {
    /// The key that its processes have, unless a run has claimed them.
    pub job: JobKey,
    pub since: Timestamp,
    /// When it was last seen, or ended.
    pub until: Timestamp,
    /// Whether it was seen to end.
    pub has_ended: bool,
    /// Physical GPUs. Several jobs may have one at the same time.
    pub gpus: Vec<String>,
    /// Where it has only MIG instances of those GPUs, these.
    pub mig_uuids: Vec<String>,
    pub user: Option<String>,
    /// Slurm's account.
    pub account: Option<String>,
}

impl Allocation {
    pub fn new(job: JobKey, gpus: Vec<String>, since: Timestamp) -> Self {
        Self { job, since, until: since, has_ended: false, gpus, mig_uuids: Vec::new(), user: None, account: None }
    }

    pub fn window(&self) -> Window {
        Window::new(self.since, self.until)
    }

    /// Whether it has this GPU or MIG instance.
    pub fn has_gpu(&self, uuid: &str) -> bool {
        has_uuid(&self.gpus, uuid) || has_uuid(&self.mig_uuids, uuid)
    }

    /// A pod's namespace and name.
    pub fn pod(&self) -> Option<(&str, &str)> {
        self.job.name.split_once('/').filter(|_| self.job.kind == JobKind::Pod)
    }

    /// In the form of a process with its job's labels, so that it is filtered, grouped and named as one is.
    pub fn as_process(&self) -> Process {
        let JobKey { kind, name, instance } = &self.job;
        let mut process = Process {
            incarnation: BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.job),
            kind: ProcessKind::Allocation,
            user: self.user.clone(),
            account: self.account.clone(),
            ..Process::default()
        };
        if *kind == JobKind::Pod {
            process.namespace = self.pod().map(|(namespace, _)| namespace.into());
            process.pod = Some(self.pod().map_or(name.as_str(), |(_, pod)| pod).into());
            process.pod_uid = Some(instance.clone()).filter(|uid| !uid.is_empty());
        } else {
            process.slurm_job = Some(name.clone());
        }
        process
    }

    /// Whether `process` could be working for its job. A Slurm job also works through Docker's daemon, or in a shell
    /// that its user opens with ssh, and neither is in the job's cgroup.
    pub fn may_have_process(&self, process: &Process) -> bool {
        let is_its_users = self.user.is_none() || process.user == self.user;
        let is_in_no_job = process.slurm_job.is_none() && process.pod_uid.is_none() && process.is_holder();
        let could_be_slurms = is_in_no_job && (is_its_users || process.container_id.is_some());
        self.has_process(process)
            || process.is_unidentified()
            || (self.job.kind == JobKind::Slurm && (could_be_slurms || (process.lacks_slurm_number() && is_its_users)))
    }

    /// Whether `process` is one of its job's, also under a `gpulore run`.
    pub fn has_process(&self, process: &Process) -> bool {
        let JobKey { kind, name, instance } = &self.job;
        match kind {
            JobKind::Slurm => {
                [&process.slurm_job, &process.slurm_array_task].iter().any(|id| id.as_ref() == Some(name))
            }
            JobKind::Pod if !instance.is_empty() && process.pod_uid.is_some() => {
                process.pod_uid.as_ref() == Some(instance)
            }
            JobKind::Pod => {
                self.pod().is_some_and(|pod| Some(pod) == process.namespace.as_deref().zip(process.pod.as_deref()))
            }
            _ => process.job() == self.job,
        }
    }
}

/// One stretch in which all the allocations of some GPUs were known. It is identified by `since`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AllocationWatch {
    pub since: Timestamp,
    pub until: Timestamp,
    /// Physical GPUs.
    pub gpus: Vec<String>,
}

impl AllocationWatch {
    pub fn new(gpus: Vec<String>, since: Timestamp, until: Timestamp) -> Self {
        Self { since, until, gpus }
    }

    pub fn window(&self) -> Window {
        Window::new(self.since, self.until)
    }

    pub fn has_gpu(&self, uuid: &str) -> bool {
        has_uuid(&self.gpus, uuid)
    }
}

/// What is known of the allocations of a window, or of the present. By default that is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocations {
    pub items: Vec<Allocation>,
    pub watches: Vec<AllocationWatch>,
}

impl Allocations {
    /// Those of a physical GPU. `None` if it was never watched.
    pub fn of_gpu(&self, uuid: &str) -> Option<Vec<&Allocation>> {
        let is_watched = self.watches.iter().any(|watch| watch.has_gpu(uuid));
        is_watched.then(|| self.items.iter().filter(|allocation| allocation.has_gpu(uuid)).collect())
    }

    /// Leaves out every GPU and MIG instance that `is_kept` refuses.
    pub(crate) fn narrowed(mut self, is_kept: impl Fn(&str) -> bool) -> Self {
        self.items.retain_mut(|Allocation { gpus, mig_uuids, .. }| {
            gpus.retain(|uuid| is_kept(uuid));
            mig_uuids.retain(|uuid| is_kept(uuid));
            !gpus.is_empty()
        });
        self.watches.retain_mut(|watch| {
            watch.gpus.retain(|uuid| is_kept(uuid));
            !watch.gpus.is_empty()
        });
        self
    }
}

fn has_uuid(uuids: &[String], uuid: &str) -> bool {
    uuids.iter().any(|own| own.eq_ignore_ascii_case(uuid))
}
