//! What a diagnosis found. One stretch of one trouble is an [`Episode`]. A recorder stores each as it begins and again
//! as it ends, and an answer shows the episodes of one trouble together, as one finding.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::{Action, GpuId, Process, Severity, Timestamp, Window};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    EnumString,
    IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingKind {
    GpuLost,
    Xid,
    Ecc,
    RowRemap,
    ThermalThrottle,
    PowerBrake,
    PowerCapped,
    LinkDegraded,
    MemoryLeak,
    MemoryNearFull,
    IdleHolder,
    SuspectedHang,
    Straggler,
    DriverUnavailable,
    GpuUnresponsive,
    ResetRequired,
    OrphanedMemory,
    LikelyOom,
    UtilizationDrop,
}

impl FindingKind {
    pub fn word(self) -> &'static str {
        self.into()
    }
}

/// One stretch of one trouble. A store keeps `kind` and `action` as their words, which `parse` reads back.
#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    /// The same for as long as it lasts.
    pub id: String,
    /// `None` for a trouble of this whole machine.
    pub gpu: Option<GpuId>,
    pub kind: FindingKind,
    /// Tells apart the troubles of one kind on one GPU, such as `nvlink`, an XID's number or a process.
    pub variant: String,
    pub since: Timestamp,
    /// `None` until there is evidence that its cause has gone.
    pub ended_at: Option<Timestamp>,
    pub severity: Severity,
    pub action: Action,
    /// Whether the machine is at fault, rather than a job.
    pub hardware: bool,
    /// The process that it is about, or that it hit.
    pub process: Option<Arc<Process>>,
    /// Whether `summary` or `evidence` tells of processes, so that it cannot be shown where those are hidden.
    pub tells_of_processes: bool,
    pub summary: String,
    /// Numbers from this episode alone, each named with its unit.
    pub evidence: Vec<(String, f64)>,
    /// One of a few fixed texts, so it names no process and can be exported as a label.
    pub advice: String,
}

impl Episode {
    pub fn is_active(&self) -> bool {
        self.ended_at.is_none()
    }

    /// Whether any of it lies in `window`. One that is over in an instant does if that instant does.
    pub fn touches(&self, window: Window) -> bool {
        self.since < window.end && self.ended_at.is_none_or(|end| end > window.start || self.since >= window.start)
    }
}

/// Keeps episodes. Readers see one at once, and it never waits for a disk.
pub trait FindingLog: Send + Sync {
    /// Takes the place of any earlier episode with the same `id`, whose `since` and `ended_at` may have differed.
    fn keep(&self, episode: Episode);
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    pub gpu: GpuId,
    pub pid: Option<u32>,
    pub since: Timestamp,
    /// False once its cause has ended, or a reset or reboot has cured it.
    pub active: bool,
    /// Whether the machine is at fault, rather than a job. Only these may drain a node.
    pub hardware: bool,
    pub summary: String,
    /// Numbers, each named with its unit.
    pub evidence: Vec<(String, f64)>,
    /// One of a few fixed texts, so it names no process and can be exported as a label.
    pub advice: String,
}
