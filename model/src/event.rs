//! Things that happened.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Action, Cause, Severity, Timestamp};

// Stored by position, so new kinds go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Xid,
    Throttle,
    Ecc,
    RowRemap,
    Link,
    GpuLost,
    GpuReturned,
    MigChanged,
    DriverChanged,
    Reboot,
    ClockStep,
    Gap,
    ProcessStarted,
    ProcessExited,
    Sleep,
}

impl EventKind {
    /// Process events are many, so they are shown only when asked for. A reader derives them from its process records.
    pub fn is_about_a_process(self) -> bool {
        matches!(self, Self::ProcessStarted | Self::ProcessExited)
    }
}

/// An event is identified by its GPU, `at`, `kind`, `reason` and `xid`. Recording it again replaces it, which is how
/// an episode gets its end and a storm its count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    /// The end of an episode, once it has one.
    pub ended_at: Option<Timestamp>,
    pub kind: EventKind,
    /// One word for programs, such as `thermal` for a throttle or `suspend` for a gap.
    pub reason: Option<String>,
    pub severity: Severity,
    /// Never names a process, so that it can be shown where processes are hidden.
    pub message: String,
    /// How many occurrences it stands for: more than one in a storm.
    pub count: u32,
    pub xid: Option<u32>,
    pub pid: Option<u32>,
    pub process_name: Option<String>,
    /// What the driver's report asks for. Events from the kernel log and XIDs have one, unless format 1 stored them.
    pub action: Option<Action>,
    /// The device that a kernel line named, which may be no GPU that the driver counts.
    pub pci_bus_id: Option<String>,
}

impl Event {
    pub fn new(at: Timestamp, kind: EventKind, severity: Severity, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            at,
            ended_at: None,
            kind,
            reason: None,
            severity,
            message,
            count: 1,
            xid: None,
            pid: None,
            process_name: None,
            action: None,
            pci_bus_id: None,
        }
    }

    pub fn because(self, reason: &str) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    pub fn caused_by(self, cause: Cause) -> Self {
        self.because(cause.word())
    }

    /// `None` also for a reason that only a later version knows.
    pub fn cause(&self) -> Option<Cause> {
        self.reason.as_deref()?.parse().ok()
    }
}
