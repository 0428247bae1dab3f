//! The vocabulary that gpulore's crates share: what is observed, how it is handed on, and how it is read back.

mod access;
mod allocation;
mod catalogue;
mod cause;
mod clock;
mod compat;
pub mod dcgm;
mod deadline;
mod error;
mod event;
pub mod exported;
mod finding;
mod gpu;
mod gpu_filter;
mod history;
mod job;
mod job_key;
mod labels;
mod live;
mod metric;
mod process;
mod process_filter;
mod read;
mod record;
mod severity;
mod subject;
pub mod text;
pub mod time;
mod usage;
mod vitals;
pub mod xid;

pub use access::Access;
pub use allocation::{Allocation, AllocationWatch, Allocations};
pub use catalogue::Metric;
pub use cause::{Action, Cause};
pub use clock::{Clock, ManualClock, SystemClock};
#[allow(deprecated)]
pub use compat::{Finding, Focus, Foremost, Reader, SeriesId};
pub use deadline::{Caller, Deadline, Interrupted};
pub use error::ReadError;
pub use event::{Event, EventKind};
pub use finding::{Episode, FindingKind, FindingLog, Trouble};
pub use gpu::{Gpu, GpuId, GpuInfo, GpuKey, MigInfo};
pub use gpu_filter::GpuFilter;
pub use history::{Capabilities, History};
pub use job::{JobAccount, JobEnd, TreeUsage};
pub use job_key::{JobKey, JobKind};
pub use live::{Absence, DriverState, GpuStatus, Health, Live, LiveGpu, Reading, Snapshot, SourceHealth};
pub use metric::{MetricInfo, MetricKind, Otel, SubjectKind, throttle};
pub use process::{Label, Process, ProcessId, ProcessKind, ProcessLabels, ProcessRecord, ProcessSample};
pub use process_filter::{Condition, Matching, ProcessFilter};
pub use read::{
    Aggregate, Caveat, Detail, EventQuery, EventReader, EventRecord, Extent, FindingReader, FlagTimes, Hints,
    InventoryReader, JobQuery, JobReader, JobSpan, ListDetail, Page, PresentQuery, ProcessOrder, ProcessQuery,
    ProcessReader, Querier, Screening, SeriesReader, Step,
};
pub use record::{HostSamples, Memos, ProcessList, Record, Samples, Sink};
pub use severity::Severity;
pub use subject::{SeriesRef, Subject};
pub use time::{Steps, Timestamp, Window};
pub use usage::{Grouping, Omitted, ProcessUsage, TopK, Usage, UsageGroup, UsageKey, UsageReport};
pub use vitals::{ProcessState, Vitals};
