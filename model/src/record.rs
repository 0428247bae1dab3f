//! What sources hand on.

use serde::{Deserialize, Serialize};

use crate::{Allocation, AllocationWatch, Event, GpuInfo, GpuKey, JobAccount, Metric, ProcessSample, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// A GPU is there. Comes before its first samples, and again when something about it changes.
    /// A field that is `None` leaves what is already known.
    Gpu(GpuKey, GpuInfo),
    /// A known GPU is absent from the driver, so it holds no index until it is seen again.
    Absent(GpuKey),
    Samples(Samples),
    Processes(ProcessList),
    /// Without a GPU, it concerns this whole machine.
    Event(Option<GpuKey>, Event),
    Host(HostSamples),
    /// Takes the place of any earlier account with the same `job` and `since`.
    Job(JobAccount),
    /// Takes the place of any earlier one with the same `job` and `since`.
    Allocation(Allocation),
    /// Takes the place of any earlier one with the same `since`.
    AllocationWatch(AllocationWatch),
}

/// Plausible values of this machine's own metrics that were read together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostSamples {
    pub at: Timestamp,
    pub interval_ms: i64,
    /// In native units.
    pub values: Vec<(Metric, i64)>,
}

/// Plausible values of one GPU that were read together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Samples {
    pub gpu: GpuKey,
    pub at: Timestamp,
    /// How often these metrics are read.
    pub interval_ms: i64,
    /// In native units. Never [`Metric::ProcessCount`], which a store derives from the lists.
    pub values: Vec<(Metric, i64)>,
}

/// Everything that was on a physical GPU at one time. A list that could not be read is not sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessList {
    pub gpu: GpuKey,
    pub at: Timestamp,
    pub interval_ms: i64,
    /// One row per `pid` and `incarnation`.
    pub processes: Vec<ProcessSample>,
}

/// Takes records as they are observed. It never waits for a disk.
pub trait Sink: Send + Sync {
    fn record(&self, record: Record);
}

/// Small notes that a source or an exporter keeps across restarts, such as a cursor.
pub trait Memos: Send + Sync {
    fn memo(&self, key: &str) -> Option<String>;
    /// Durable with the next flush, together with the records before it.
    fn set_memo(&self, key: &str, value: String);
}
