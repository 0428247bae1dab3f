//! The parts that several answers share: how a GPU, a host and a process are named, and how a list is cut.

use gpulore_model::{Gpu, Process, ProcessKind, ProcessLabels};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::render::{Table, joined};

/// The most rows in a list, whatever `limit` says.
const MAX_ROWS: usize = 10_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct GpuName {
    // Required when read back, which tells a row without a GPU from one whose host is not known.
    #[serde(deserialize_with = "Option::deserialize")]
    pub host: Option<String>,
    pub index: Option<u32>,
    /// The index that a GPU had before it went missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_index: Option<u32>,
    pub uuid: Option<String>,
    pub name: Option<String>,
    #[serde(flatten)]
    pub mig: Option<MigName>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct MigName {
    pub is_mig: bool,
    /// The UUID of the physical GPU.
    pub parent_gpu: String,
    pub mig_profile: Option<String>,
}

impl GpuName {
    /// For what concerns a whole machine.
    pub(crate) fn of_host(host: Option<String>) -> Self {
        Self { host, ..Self::default() }
    }

    /// Its index, with a MIG instance's profile, or a missing GPU's last index.
    pub fn short(&self) -> Option<String> {
        match (self.index, self.mig.as_ref().and_then(|mig| mig.mig_profile.as_ref())) {
            (Some(index), Some(profile)) => Some(format!("{index} {profile}")),
            (Some(index), None) => Some(index.to_string()),
            (None, _) => self.last_index.map(|last| format!("(was {last})")),
        }
    }

    /// Its name without the brand.
    pub fn model(&self) -> Option<&str> {
        self.name.as_deref().map(|name| name.trim_start_matches("NVIDIA ").trim_start_matches("GeForce "))
    }

    /// A table that begins with each row's GPU.
    pub(crate) fn table<'a, R>(rows: &'a [R], gpu: impl Fn(&'a R) -> &'a Self) -> Table<'a, R> {
        Table::of(rows).hosts(|row| gpu(row).host.as_deref()).left("GPU", |row| gpu(row).short())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct HostName {
    pub host: String,
}

/// A host's row stands in a table or CSV as a GPU's would, with the GPU's cells empty.
impl From<&HostName> for GpuName {
    fn from(name: &HostName) -> Self {
        Self::of_host(Some(name.host.clone()))
    }
}

impl From<&Gpu> for GpuName {
    fn from(gpu: &Gpu) -> Self {
        let mig = gpu.info.mig.clone();
        Self {
            host: Some(gpu.host.clone()),
            index: gpu.index(),
            last_index: gpu.info.index.filter(|_| gpu.displaced),
            uuid: gpu.info.uuid.clone(),
            name: gpu.info.name.clone(),
            mig: mig.map(|mig| MigName { is_mig: true, parent_gpu: mig.parent_uuid, mig_profile: mig.profile }),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ProcessName {
    pub host: String,
    pub pid: u32,
    #[serde(flatten)]
    pub labels: ProcessLabels,
    pub gpu_index: Option<u32>,
    pub gpu_uuid: Option<String>,
    /// `compute` or `graphics`.
    pub r#type: String,
    #[serde(default)]
    pub job_id: String,
}

impl ProcessName {
    pub(crate) fn new(gpu: &Gpu, process: &Process) -> Self {
        Self {
            host: gpu.host.clone(),
            pid: process.pid,
            labels: process.into(),
            job_id: process.job_id(),
            gpu_index: gpu.index(),
            gpu_uuid: gpu.info.uuid.clone(),
            r#type: if process.kind == ProcessKind::Graphics { "graphics" } else { "compute" }.into(),
        }
    }

    /// A table that begins with each row's GPU, PID, user and program.
    pub(crate) fn table<'a, R>(rows: &'a [R], process: impl Fn(&'a R) -> &'a Self) -> Table<'a, R> {
        Table::of(rows)
            .hosts(|row| Some(&process(row).host))
            .left("GPU", |row| process(row).gpu_index)
            .right("PID", |row| process(row).pid)
            .left("USER", |row| &process(row).labels.user)
            .left("PROGRAM", |row| process(row).program())
    }

    /// `python train.py`.
    pub fn program(&self) -> Option<String> {
        joined([self.labels.name.as_deref(), self.labels.script.as_deref()], " ")
    }

    /// Its run, pod, Slurm job or container.
    pub(crate) fn workload(&self) -> Option<String> {
        let labels = &self.labels;
        let pod = labels.pod.as_deref().and_then(|pod| joined([labels.namespace.as_deref(), Some(pod)], "/"));
        (labels.run.as_ref().map(|run| format!("run {run}")))
            .or_else(|| pod.map(|pod| format!("pod {pod}")))
            .or_else(|| labels.slurm_job.as_ref().map(|job| format!("job {job}")))
            .or_else(|| labels.container_id.as_ref().map(|container| format!("container {container:.12}")))
    }
}

// Whose process an event or a finding concerns.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Owner {
    pub user: Option<String>,
    pub script: Option<String>,
    pub slurm_job: Option<String>,
    pub pod: Option<String>,
    pub namespace: Option<String>,
    pub job_id: String,
}

impl From<&Process> for Owner {
    fn from(process: &Process) -> Self {
        let Process { user, script, slurm_job, pod, namespace, .. } = process.clone();
        Self { user, script, slurm_job, pod, namespace, job_id: process.job_id() }
    }
}

impl Owner {
    /// For an id that tells the job from later ones of its name.
    pub(crate) fn set_job_id(owner: &mut Option<Self>, job_id: Option<String>) {
        if let Some((owner, job_id)) = owner.as_mut().zip(job_id) {
            owner.job_id = job_id;
        }
    }
}

pub(crate) fn row_limit(limit: Option<u32>, default: usize) -> usize {
    limit.map_or(default, |limit| limit as usize).min(MAX_ROWS)
}

/// A list that knows how long it would be, and says so when it is shorter.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[non_exhaustive]
pub struct Rows<T> {
    pub items: Vec<T>,
    #[serde(skip)]
    total: usize,
    #[serde(skip)]
    wording: Wording,
}

/// For the note "Only the `kept` 10 of 80 `field` are listed; `remedy`."
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wording {
    pub field: &'static str,
    pub kept: &'static str,
    pub remedy: &'static str,
}

impl Wording {
    pub const fn gpus(kept: &'static str) -> Self {
        Self { field: "GPUs", kept, remedy: "give host or index to see others" }
    }
}

impl<T> Default for Rows<T> {
    fn default() -> Self {
        Self::all(Vec::new(), Wording::default())
    }
}

impl<T> Rows<T> {
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn all(items: Vec<T>, wording: Wording) -> Self {
        Self { total: items.len(), items, wording }
    }

    pub(crate) fn first_of(context: &Context, total: usize, items: Vec<T>, wording: Wording) -> Self {
        let rows = Self { items, total, wording };
        rows.note_cut(context);
        rows
    }

    /// Keeps about `share` of the rows, in their order: those that weigh most, and the first among equals.
    pub(crate) fn shrink(&mut self, context: &Context, share: f64, weight: impl Fn(&T) -> f64) -> bool {
        let length = self.items.len();
        if length <= 1 {
            return false;
        }
        let mut by_weight: Vec<(f64, usize)> = self.items.iter().map(weight).zip(0..).collect();
        by_weight.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut kept = vec![false; length];
        let count = ((length as f64 * share) as usize).clamp(1, length - 1);
        by_weight[..count].iter().for_each(|&(_, place)| kept[place] = true);
        let mut kept = kept.into_iter();
        self.items.retain(|_| kept.next() == Some(true));
        self.note_cut(context);
        true
    }

    fn note_cut(&self, context: &Context) {
        let (Wording { field, kept, remedy }, listed, total) = (self.wording, self.items.len(), self.total);
        if listed < total {
            context.truncated(field, format!("Only {listed} of {total} {field} are listed, the {kept}; {remedy}."));
        }
    }
}
