//! The vocabulary that gpulore's crates share: what is observed, how it is handed on, and how it is read back.

mod access;
mod catalogue;
mod cause;
mod clock;
mod compat;
mod deadline;
mod event;
pub mod exported;
mod finding;
mod gpu;
mod live;
mod metric;
mod process;
mod read;
mod record;
pub mod text;
pub mod time;
mod usage;
pub mod xid;

pub use access::{Access, GpuFilter};
pub use catalogue::Metric;
pub use cause::{Action, Cause};
pub use clock::{Clock, ManualClock, SystemClock};
pub use compat::Finding;
pub use deadline::{Caller, Deadline, Interrupted};
pub use event::{Event, EventKind, Severity};
pub use finding::{Episode, FindingKind, FindingLog, Trouble};
pub use gpu::{Gpu, GpuId, GpuInfo, GpuKey, MigInfo};
pub use live::{Absence, DriverState, GpuStatus, Health, Live, LiveGpu, Reading, Snapshot, SourceHealth};
pub use metric::{MetricInfo, MetricKind, Otel, throttle};
pub use process::{Process, ProcessId, ProcessKind, ProcessRecord, ProcessSample};
pub use read::{
    Aggregate, Caveat, Detail, EventQuery, Extent, Focus, History, Page, ProcessFilter, ProcessOrder, ProcessQuery,
    ReadError, Reader, SeriesId, Step,
};
pub use record::{Memos, ProcessList, Record, Samples, Sink};
pub use time::{Steps, Timestamp, Window};
pub use usage::{Foremost, Grouping, Omitted, Usage, UsageGroup, UsageKey};
