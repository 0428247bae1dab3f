//! The one way in which questions and exports read history. A store implements it, and so does a fleet's backend.
//!
//! Every method takes all the GPUs or series that a question needs, so that a backend can answer with one request.
//! Results are in the order of what was asked for, and values are in each metric's unit.

use crate::{
    Episode, Event, EventKind, Finding, Foremost, Gpu, GpuId, Grouping, Metric, Omitted, Process, ProcessId,
    ProcessRecord, ProcessSample, Reading, Severity, Snapshot, Steps, Timestamp, UsageGroup, Window,
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// There is no driver, or the backend cannot be reached. The text names the cause and the remedy.
    #[error("{0}")]
    Unavailable(String),
    /// More was asked for than this reader can give. The text says how to ask for less.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
    /// The question's deadline has passed. Nothing is wrong with what was being read.
    #[error(transparent)]
    Interrupted(#[from] crate::Interrupted),
}

pub trait History: Send + Sync {
    /// A view for one question, which may cache what it reads. Keep it briefly.
    fn reader(&self) -> Result<Box<dyn Reader + '_>, ReadError>;
}

pub trait Reader {
    fn extent(&self) -> Result<Extent, ReadError>;

    /// At least every GPU and MIG instance that was recorded in `window`. A store gives all that it knows.
    fn inventory(&self, window: Window) -> Result<Vec<Gpu>, ReadError>;

    /// The samples that stand for `at`, or `None` for a GPU that has none.
    fn readings_at(&self, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError>;

    /// The process list that stands for each moment, or `None` where none was read.
    fn processes_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError>;

    /// The same lists, from which a reader may leave out the SM shares to save time.
    fn memory_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.processes_at(moments)
    }

    fn aggregates(&self, series: &[SeriesId], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError>;

    /// For each series, `steps.count()` steps; `None` for one without a sample.
    fn steps(&self, series: &[SeriesId], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError>;

    /// Every sample of each series in `window`, oldest first. Ask for an hour or so at a time.
    fn samples(&self, series: &[SeriesId], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError>;

    /// The processes that have a sample in the window.
    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError>;

    /// The memory in MiB of processes that this reader has listed, each in steps of its own.
    fn process_steps(&self, wanted: &[(ProcessId, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError>;

    /// One group per key, in no order, adding up to all that `gpus` did. `gpus` are physical.
    fn usage(&self, gpus: &[GpuId], window: Window, grouping: Grouping) -> Result<Vec<UsageGroup>, ReadError>;

    /// As `usage` by process. There may be millions, so a reader may leave out any that are not among the foremost.
    fn usage_by_process(
        &self,
        gpus: &[GpuId],
        window: Window,
        _shown: Foremost,
    ) -> Result<(Vec<UsageGroup>, Omitted), ReadError> {
        Ok((self.usage(gpus, window, Grouping::Process)?, Omitted::default()))
    }

    /// Newest first, each with its GPU unless it concerns the whole machine.
    fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError>;

    /// The stored episodes that [touch](Episode::touches) `window`, in no order: those of `gpus`, and of this machine.
    fn episodes(&self, _gpus: &[GpuId], _window: Window) -> Result<Vec<Episode>, ReadError> {
        Ok(Vec::new())
    }

    /// What the nodes themselves have diagnosed, if this reader has that in place of the samples to diagnose from.
    fn reported_findings(&self, _gpus: &[GpuId], _window: Window) -> Result<Option<Vec<Finding>>, ReadError> {
        Ok(None)
    }

    /// The latest episode of each trouble that the nodes have diagnosed, in the same case.
    fn reported_episodes(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<Episode>>, ReadError> {
        Ok(self.reported_findings(gpus, window)?.map(|findings| findings.into_iter().map(Episode::from).collect()))
    }

    /// Says what the question needs, before the reads that it concerns. A backend may then leave out the rest.
    fn focus(&self, _focus: Focus) {}

    /// The present, if this reader is what knows it. Its caveats then hold for that too.
    fn present(&self) -> Result<Option<Snapshot>, ReadError> {
        Ok(None)
    }

    /// Among many machines, an event of a whole one comes with a handle that is no GPU's. This is its host.
    fn machine(&self, _handle: GpuId) -> Option<String> {
        None
    }

    /// Whether some of what was read came from a simulated node.
    fn is_simulated(&self) -> bool {
        false
    }

    /// What the asker should know about the reads so far, such as a damaged hour or a backend's warning.
    fn caveats(&self) -> Vec<Caveat>;
}

/// The part of a fleet that a question is about. The default is all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Focus {
    pub host: Option<String>,
    /// With `uuid`, the GPUs whose present values are needed.
    pub index: Option<u32>,
    pub uuid: Option<String>,
    /// The metrics that readings must have, if not all.
    pub metrics: Option<&'static [Metric]>,
    /// Whether the present is needed without its process lists.
    pub without_processes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caveat {
    pub note: String,
    /// Whether something may be missing from the answer.
    pub incomplete: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub oldest_sample_at: Option<Timestamp>,
    pub newest_sample_at: Option<Timestamp>,
    /// Bytes allocated on disk, where the reader has a disk.
    pub bytes: Option<u64>,
    /// Whether this is many machines' history, in which case no host is "this machine".
    pub fleet: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeriesId {
    pub gpu: GpuId,
    pub metric: Metric,
}

/// How much of an [`Aggregate`] is needed. A reader may leave out the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// `samples`, `covered_ms`, `resolution_ms` and `mean`.
    Mean,
    /// Also `max`.
    Max,
    /// Also `max_at`, which a backend finds for a few hundred series at most.
    Peak,
    /// All but the percentiles.
    Spread,
    Percentiles,
}

/// The samples of one series that are stamped in a window, each weighted by the time that it stands for in there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Aggregate {
    pub samples: u64,
    /// How much of the window samples stand for, the one before its start included.
    pub covered_ms: i64,
    /// The longest interval among the samples, or an hour where only hourly summaries are left. 0 without samples.
    pub resolution_ms: i64,
    /// Whether an end of the window lies in an hour of which only the summary is left, so that all of it was counted.
    pub widened: bool,
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// The first time.
    pub max_at: Option<Timestamp>,
    pub mean: Option<f64>,
    pub stddev: Option<f64>,
    /// Nearest-rank p50, p95 and p99 of a gauge.
    pub percentiles: Option<[f64; 3]>,
    /// Whether the percentiles (or, from a backend, `min` and `stddev` too) are estimates.
    pub approximate: bool,
    /// A counter's growth from each sample in the window to the next. After a fall, the new value counts.
    pub increase: Option<f64>,
    pub resets: Option<u64>,
}

/// The samples that are stamped in one step, each weighted by all the time that it stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub min: f64,
    pub mean: f64,
    pub max: f64,
    pub last: f64,
    pub covered_ms: i64,
}

/// The first few of `total` matches.
#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    pub total: usize,
    pub items: Vec<T>,
}

impl<T> Default for Page<T> {
    fn default() -> Self {
        Self { total: 0, items: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProcessQuery {
    /// Physical GPUs.
    pub gpus: Vec<GpuId>,
    pub window: Window,
    pub filter: ProcessFilter,
    pub order: ProcessOrder,
    pub limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessOrder {
    /// The highest memory in the window first.
    PeakMemory,
    /// Those whose growth is worth measuring first: from a store the longest-lived, from a backend the steepest.
    Lifetime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProcessFilter {
    pub pid: Option<u32>,
    /// Part of the name or the script, in lower case.
    pub name: Option<String>,
    pub user: Option<String>,
    /// A pod's name or UID.
    pub pod: Option<String>,
    pub slurm_job: Option<String>,
    pub mig_uuid: Option<String>,
}

impl ProcessFilter {
    pub fn matches(&self, process: &Process) -> bool {
        let same = |wanted: &Option<String>, has: &Option<String>| wanted.is_none() || wanted == has;
        let names = || [&process.name, &process.script].into_iter().flatten();
        self.pid.is_none_or(|pid| pid == process.pid)
            && same(&self.user, &process.user)
            && (same(&self.pod, &process.pod) || self.pod == process.pod_uid)
            && same(&self.slurm_job, &process.slurm_job)
            && same(&self.mig_uuid, &process.mig_uuid)
            && self.name.as_ref().is_none_or(|part| names().any(|name| name.to_lowercase().contains(part)))
    }
}

/// The events that began in the window, and the episodes that reach into it.
#[derive(Clone, Debug, PartialEq)]
pub struct EventQuery {
    /// Events of the whole machine come too, if one of these is its own.
    pub gpus: Vec<GpuId>,
    pub window: Window,
    /// Empty for every kind that is not about a process.
    pub kinds: Vec<EventKind>,
    pub min_severity: Severity,
    pub limit: usize,
}

impl EventQuery {
    pub fn wants(&self, kind: EventKind, severity: Severity) -> bool {
        let listed = if self.kinds.is_empty() { !kind.is_about_a_process() } else { self.kinds.contains(&kind) };
        listed && severity >= self.min_severity
    }
}
