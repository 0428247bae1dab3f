//! The present, which is known without the store: it goes on through a full disk or a clock step.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Allocations, GpuInfo, Metric, Process, ProcessSample, ReadError, Timestamp, Vitals};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GpuStatus {
    Ok,
    // No reading for three intervals, and at least 2 s.
    Stale,
    // The driver counts it, but gives errors for it.
    Lost,
    // Known to the store, and absent from the driver.
    Missing,
    // No sample at the time asked.
    Unobserved,
    // Idle, and left alone so that it can suspend.
    Asleep,
}

impl GpuStatus {
    /// Whether all is as it should be, even if there is no reading.
    pub fn is_well(self) -> bool {
        matches!(self, Self::Ok | Self::Asleep)
    }
}

/// Why a reading, a process list or a whole GPU gives nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Absence {
    /// The hardware or the driver does not have it.
    Unsupported,
    /// The operator has switched it off.
    Hidden,
    /// It has not been read yet, or the driver has no data for it just now.
    Pending,
    NoPermission,
    /// The driver gave a value that cannot be.
    Implausible,
    /// The driver answered that the GPU needs a reset.
    ResetRequired,
    /// The call failed in another way, or its last answer is too old.
    Failed,
}

impl Absence {
    /// Whether there should have been a value.
    pub fn is_a_failure(self) -> bool {
        !matches!(self, Self::Unsupported | Self::Hidden | Self::Pending)
    }
}

/// Whether the recorder has the use of the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverState {
    /// It is not being asked: there is no collector, or that is paused, or its first attempt has just begun.
    Unknown,
    Running,
    /// No library was found. The cause names the places that were tried.
    NotInstalled {
        since: Timestamp,
        cause: String,
    },
    /// A library is there, but it does not start, or its start has not returned for a long time.
    Failing {
        since: Timestamp,
        cause: String,
    },
}

/// A GPU's values at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    /// When its newest value was sampled.
    pub at: Timestamp,
    /// In each metric's unit.
    pub values: BTreeMap<Metric, f64>,
    /// Why a metric has no value, where that is known.
    pub unavailable: BTreeMap<Metric, String>,
    /// The same reasons as types. Only a collector gives them.
    pub absences: BTreeMap<Metric, Absence>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LiveGpu {
    pub host: String,
    pub info: GpuInfo,
    pub status: GpuStatus,
    pub last_seen: Option<Timestamp>,
    /// Why it is not `Ok`.
    pub detail: Option<String>,
    /// Only while it is `Ok`.
    pub reading: Option<Reading>,
    /// Or why the list cannot be read. A MIG instance's processes are in its parent's list.
    pub processes: Result<Vec<ProcessSample>, String>,
    /// Why `processes` is an error.
    pub list_absence: Option<Absence>,
    /// What the driver answers for it, while it is `Lost`.
    pub fault: Option<Absence>,
    /// While it is `Stale` because a driver call has not returned: for how long, counting only time in which the
    /// recorder itself ran (not suspended, stopped or paused).
    pub unanswered_ms: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    /// Every watched GPU that is or should be there, missing ones included, and their present MIG instances.
    pub gpus: Vec<LiveGpu>,
    /// Sentences for whoever asks, such as that collection is paused.
    pub notes: Vec<String>,
}

pub trait Live: Send + Sync {
    /// The latest readings. It may wait briefly for the very first, and never calls the driver.
    /// Without a driver it is [`ReadError::Unavailable`], with the cause and the remedy.
    fn snapshot(&self) -> Result<Snapshot, ReadError>;

    /// It may wait as `snapshot` does.
    fn driver(&self) -> DriverState {
        DriverState::Unknown
    }

    /// Of a process in the latest snapshot. It waits for nothing.
    fn vitals(&self, _process: &Process) -> Vitals {
        Vitals::default()
    }

    /// Those that hold now, and a watch for the GPUs whose allocations are known. It may wait as `snapshot` does.
    fn allocations(&self) -> Allocations {
        Allocations::default()
    }
}

/// How one part of the recorder is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SourceHealth {
    pub name: String,
    pub ok: bool,
    pub detail: String,
}

impl SourceHealth {
    /// NVML's own event stream, which diagnosis needs for XIDs unless the kernel log can be read.
    pub const NVML_EVENTS: &str = "nvml_events";
    pub const KERNEL_LOG: &str = "kernel_log";
    /// Not ok while lookups of process owners are blocked, or the proc root cannot be read.
    pub const OWNERS: &str = "owners";
    /// There only with a source of allocations.
    pub const ALLOCATIONS: &str = "allocations";

    pub fn new(name: impl Into<String>, ok: bool, detail: impl Into<String>) -> Self {
        Self { name: name.into(), ok, detail: detail.into() }
    }
}

/// A part that reports on itself, without waiting for anything.
pub trait Health: Send + Sync {
    fn sources(&self) -> Vec<SourceHealth>;

    /// Why samples are not being stored, if this part is the cause.
    fn not_ready(&self) -> Option<String> {
        None
    }

    /// Running totals for `status`, such as `rejected_samples`. Parts that give the same name are added up.
    fn figures(&self) -> Vec<(&'static str, f64)> {
        Vec::new()
    }
}
