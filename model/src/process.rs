//! Who was on a GPU.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{GpuId, Timestamp};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessKind {
    #[default]
    Compute,
    Graphics,
    /// The MPS server. It is listed as a compute process, but its clients do the work.
    MpsServer,
}

/// A process on one GPU. Whatever cannot be known is `None`. Every text is bounded by `text::bounded`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// Tells apart the processes that have had one PID. Derived from the boot and the start ticks where those are known.
    pub incarnation: u64,
    pub kind: ProcessKind,
    /// Without a path.
    pub name: Option<String>,
    pub user: Option<String>,
    /// The file or module that an interpreter runs.
    pub script: Option<String>,
    pub container_id: Option<String>,
    pub pod_uid: Option<String>,
    pub pod: Option<String>,
    pub namespace: Option<String>,
    pub slurm_job: Option<String>,
    /// The MIG instance that it runs in. The process itself always belongs to the physical GPU.
    pub mig_uuid: Option<String>,
}

impl Process {
    /// Whether it holds the GPU, for usage and findings.
    pub fn is_holder(&self) -> bool {
        self.kind == ProcessKind::Compute
    }

    /// The job that it belongs to: its Slurm job, else its pod, else its container, else itself.
    pub fn job_id(&self) -> String {
        match (&self.slurm_job, &self.namespace, self.pod.as_ref().or(self.pod_uid.as_ref()), &self.container_id) {
            (Some(job), ..) => format!("slurm:{job}"),
            (_, Some(namespace), Some(pod), _) => format!("pod:{namespace}/{pod}"),
            (_, _, Some(pod), _) => format!("pod:{pod}"),
            (.., Some(container)) => format!("container:{container:.12}"),
            _ => format!("pid:{}", self.pid),
        }
    }

    /// `python train.py (pid 4001)`, for a sentence.
    pub fn label(&self) -> String {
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
