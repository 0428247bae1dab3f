//! Who was on a GPU: a process with its labels, one row of a process list, and what a process did in a window.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::labels::process_labels;
use crate::{GpuId, JobKey, JobKind, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessKind {
    #[default]
    Compute,
    Graphics,
    /// The MPS server. It is listed as a compute process, but its clients do the work.
    MpsServer,
    /// No process, but an [allocation](crate::Allocation::as_process) where one is charged or named as a process is.
    Allocation,
}

macro_rules! define_process {
    ($($(#[$doc:meta])* $tag:literal $label:ident $field:ident, attribute $attribute:literal
        $(, or $stand_in:ident)? $(, within $scope:ident)? $(, omitted_if $omitted:literal)?
        $(, filter $matching:ident $help:literal)? $(, group $group:ident $(= $number:literal)?)?;)*) => {
        /// A row of the catalogue in `labels.rs`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum Label {
            $($(#[$doc])* $label = $tag,)*
        }

        impl Label {
            pub const ALL: &[Self] = &[$(Self::$label),*];

            /// Its name in the export.
            pub const fn attribute(self) -> &'static str {
                match self { $(Self::$label => $attribute,)* }
            }

            /// The label that stands in for it, as a pod's UID does for its name.
            pub fn stand_in(self) -> Option<Self> {
                match self { $($(Self::$label => Some(Self::$stand_in),)?)* _ => None }
            }

            /// The label within which its values are unique, as a pod's name is within a namespace.
            pub fn scope(self) -> Option<Self> {
                match self { $($(Self::$label => Some(Self::$scope),)?)* _ => None }
            }
        }

        /// A process on one GPU. Whatever cannot be known is `None`. Every text is bounded by `text::bounded`.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub struct Process {
            pub pid: u32,
            /// Tells apart the processes that have had one PID. Derived from the boot and the start ticks where those
            /// are known.
            pub incarnation: u64,
            pub kind: ProcessKind,
            $($(#[$doc])* pub $field: Option<String>,)*
        }

        impl Process {
            pub fn get(&self, label: Label) -> Option<&str> {
                match label { $(Label::$label => self.$field.as_deref(),)* }
            }

            pub fn set(&mut self, label: Label, text: Option<String>) {
                match label { $(Label::$label => self.$field = text,)* }
            }
        }

        // A process's labels as answers show them.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[non_exhaustive]
        pub struct ProcessLabels {
            $($(#[serde(skip_serializing_if = $omitted)])? pub $field: Option<String>,)*
        }

        impl From<&Process> for ProcessLabels {
            fn from(process: &Process) -> Self {
                Self { $($field: process.$field.clone(),)* }
            }
        }
    };
}

process_labels!(define_process);

impl Label {
    /// The number under which it is stored.
    pub fn tag(self) -> u8 {
        self as u8
    }

    /// `None` for a tag that a later version wrote.
    pub fn from_tag(tag: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|label| label.tag() == tag)
    }
}

impl Process {
    /// The labels that are known.
    pub fn labels(&self) -> impl Iterator<Item = (Label, &str)> {
        Label::ALL.iter().filter_map(|&label| Some((label, self.get(label)?)))
    }

    /// Whether it holds the GPU, for usage and findings.
    pub fn is_holder(&self) -> bool {
        self.kind == ProcessKind::Compute
    }

    /// The job that it belongs to: its run, else its Slurm job, pod, container or launcher, else itself.
    pub fn job(&self) -> JobKey {
        let text = |label| self.get(label).unwrap_or_default();
        if let Some(run) = &self.run {
            JobKey::new(JobKind::Run, run, text(Label::RunId))
        } else if let Some(job) = &self.slurm_job {
            JobKey::new(JobKind::Slurm, job, "")
        } else if let Some(pod) = self.pod.as_ref().or(self.pod_uid.as_ref()) {
            let name = self.namespace.as_ref().map_or_else(|| pod.clone(), |namespace| format!("{namespace}/{pod}"));
            JobKey::new(JobKind::Pod, name, text(Label::PodUid))
        } else if let Some(container) = &self.container_id {
            JobKey::new(JobKind::Container, format!("{container:.12}"), "")
        } else if let Some(launcher) = &self.launcher {
            let (pid, start_ticks) = launcher.split_once('@').unwrap_or((launcher, ""));
            JobKey::new(JobKind::Launcher, pid, start_ticks)
        } else {
            JobKey::new(JobKind::Pid, self.pid.to_string(), self.incarnation.to_string())
        }
    }

    /// Whether it holds a GPU and could be any job's, since its owner or its pod's name could not be looked up.
    pub fn is_unidentified(&self) -> bool {
        let is_unowned = self.user.is_none() && self.job().kind == JobKind::Pid;
        self.is_holder() && (is_unowned || (self.pod_uid.is_some() && self.pod.is_none()))
    }

    /// Whether its Slurm job is known only by its cgroup's name, a SLUID.
    pub fn lacks_slurm_number(&self) -> bool {
        self.slurm_job.as_ref().is_some_and(|job| job.starts_with('s'))
    }

    /// Its job as people name it, without what tells apart the jobs of one name.
    pub fn job_id(&self) -> String {
        self.job().to_string()
    }

    /// `python train.py (pid 4001)`, for a sentence.
    pub fn label(&self) -> String {
        if self.kind == ProcessKind::Allocation {
            return format!("the allocation of {}", self.job());
        }
        let names: Vec<&str> = [&self.name, &self.script].into_iter().flatten().map(String::as_str).collect();
        if names.is_empty() { format!("pid {}", self.pid) } else { format!("{} (pid {})", names.join(" "), self.pid) }
    }
}

/// One row of a GPU's process list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessSample {
    pub process: Arc<Process>,
    pub memory_mib: Option<u32>,
    pub sm_percent: Option<u8>,
}

/// A reader's handle for one process on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId(pub u64);

/// What a process did on one GPU within a window.
#[derive(Clone, Debug, PartialEq)]
pub struct ProcessRecord {
    pub id: ProcessId,
    pub gpu: GpuId,
    pub process: Arc<Process>,
    /// Its first and last sample of all, which may lie outside the window.
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    pub peak_memory_mib: Option<f64>,
    pub peak_at: Option<Timestamp>,
    pub mean_memory_mib: Option<f64>,
    pub last_memory_mib: Option<f64>,
}
