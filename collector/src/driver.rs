//! What the collector needs of a GPU driver, and what it gets back.
//!
//! A [`Driver`] is loaded into a [`Session`], which opens a [`Device`] for each index. Any of these calls may block
//! for good, so only the threads of `poll` make them.

use std::path::PathBuf;
use std::time::Duration;

use gpulore_model::{Absence, GpuInfo, GpuKey, Metric, ProcessKind, Timestamp};

/// The share of all time that slow driver calls may take, over all GPUs. They hold a lock that jobs need too.
pub(crate) const TIME_BUDGET: f64 = 0.05;

pub(crate) trait Driver: Send + 'static {
    fn load(&self) -> Result<Box<dyn Session>, LoadError>;
}

/// One loading of the driver's library. Dropping it lets go of the GPUs.
pub(crate) trait Session: Send + Sync {
    fn info(&self) -> &DriverInfo;

    /// Whether the driver has gone, changed its version, or counts other GPUs than when it was loaded.
    fn is_outdated(&self) -> bool;

    /// Finds out which GPU is at an index, and asks nothing else about it.
    fn open(&self, index: u32) -> Result<Box<dyn Device + '_>, Fault>;

    /// The XIDs that have come since the last call. It works while a GPU is lost or hung.
    fn take_xids(&self) -> Xids;
}

pub(crate) trait Device {
    /// Its UUID, index and driver at first, and all the rest after [`Device::describe`].
    fn info(&self) -> &GpuInfo;

    fn describe(&mut self);

    /// Has the session collect this GPU's XIDs. Once that has worked, it does nothing.
    fn subscribe(&self) -> Result<(), Fault>;

    /// Takes the first of the two readings that rates need, and says how long to wait for the second.
    fn prime(&mut self) -> Duration;

    /// The readings of every tick. An error means that the GPU is lost.
    fn read_cheap(&mut self, tick: Timestamp) -> Result<Readings, Fault>;

    /// The rest of the tick, which is read once the cheap values have been recorded.
    fn read_costly(&mut self) -> Readings;

    /// Indices close up around a drained GPU, so a handle may come to mean another.
    fn is_same_gpu(&self) -> Result<bool, Fault>;

    fn pacing(&self) -> Pacing;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LoadError {
    /// Whether there is a library at all.
    pub(crate) is_installed: bool,
    /// With the remedy.
    pub(crate) cause: String,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct DriverInfo {
    pub(crate) library: PathBuf,
    pub(crate) version: Option<String>,
    pub(crate) gpu_count: u32,
}

#[derive(Default)]
pub(crate) struct Xids {
    pub(crate) codes: Vec<(GpuKey, u32)>,
    /// Each subscribed GPU, and why its XIDs could not be taken.
    pub(crate) streams: Vec<(GpuKey, Option<Fault>)>,
}

/// What one reading gave for each of its metrics, in native units.
pub(crate) type Values = Vec<(Metric, Result<i64, Fault>)>;

/// Values of one GPU or MIG instance that share a stamp and an interval.
pub(crate) struct Batch {
    pub(crate) gpu: GpuKey,
    pub(crate) at: Timestamp,
    pub(crate) interval_ms: i64,
    pub(crate) values: Values,
}

impl Batch {
    pub(crate) fn samples(&self) -> impl Iterator<Item = (Metric, i64)> {
        self.values.iter().filter_map(|(metric, value)| Some((*metric, value.ok()?)))
    }
}

/// What half a tick gave. `None` is a part that was not read this time.
#[derive(Default)]
pub(crate) struct Readings {
    pub(crate) batches: Vec<Batch>,
    /// The MIG instances, each with the id of its GPU instance.
    pub(crate) layout: Option<Vec<(GpuKey, GpuInfo, u32)>>,
    pub(crate) listing: Option<Result<Listing, Fault>>,
    /// How many implausible values were dropped.
    pub(crate) rejected: u64,
}

/// A GPU's processes as the driver gives them, without their owners.
pub(crate) struct Listing {
    pub(crate) at: Timestamp,
    pub(crate) interval_ms: i64,
    pub(crate) rows: Vec<Listed>,
    /// Which processes may be left out, and why.
    pub(crate) lacks: Option<String>,
}

pub(crate) struct Listed {
    pub(crate) pid: u32,
    pub(crate) kind: ProcessKind,
    pub(crate) mig_uuid: Option<String>,
    pub(crate) memory_mib: Option<u32>,
    pub(crate) sm_percent: Option<u8>,
}

/// What reading one GPU costs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pacing {
    /// The share of all time that its calls take.
    pub(crate) load: f64,
    /// The readings that are taken less often than usual, each with the milliseconds between its turns.
    pub(crate) slowed: Vec<(&'static str, i64)>,
}

/// Why a reading has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("this GPU or driver does not support it")]
    Unsupported,
    /// Unsupported, for a reason that is known.
    #[error("{0}")]
    Lacking(&'static str),
    #[error("process data is switched off by --no-processes")]
    Hidden,
    #[error("the driver denies this user permission")]
    NoPermission,
    #[error("the driver cannot reach the GPU")]
    Lost,
    #[error("the GPU needs a reset")]
    ResetRequired,
    #[error("the driver is no longer loaded")]
    DriverGone,
    #[error("the driver gave an implausible value")]
    Implausible,
    #[error("it has not been read yet")]
    NotYetRead,
    #[error("it is a rate, and waits for a second reading")]
    NeedsTwo,
    #[error("the driver has no data for it")]
    NoData,
    #[error("its last reading is too old")]
    Expired,
    #[error("the driver call failed with NVML error {0}")]
    Failed(u32),
}

impl Fault {
    pub(crate) fn absence(self) -> Absence {
        match self {
            Self::Unsupported | Self::Lacking(_) => Absence::Unsupported,
            Self::Hidden => Absence::Hidden,
            Self::NoPermission => Absence::NoPermission,
            Self::ResetRequired => Absence::ResetRequired,
            Self::Implausible => Absence::Implausible,
            Self::NotYetRead | Self::NeedsTwo | Self::NoData => Absence::Pending,
            Self::Lost | Self::DriverGone | Self::Expired | Self::Failed(_) => Absence::Failed,
        }
    }

    /// Whether asking again soon is pointless.
    pub(crate) fn is_unsupported(self) -> bool {
        self.absence() == Absence::Unsupported
    }

    /// Whether it concerns the whole GPU, not one reading.
    pub(crate) fn is_fatal(self) -> bool {
        matches!(self, Self::Lost | Self::ResetRequired | Self::DriverGone)
    }
}
