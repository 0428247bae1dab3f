//! Why an event happened, and what to do about it. Programs go by these types; sentences are for people.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::Severity;

/// An event's `reason`. It is stored and shown as its word, such as `power_brake`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    // Of an XID.
    Application,
    Hardware,
    Unknown,
    // Of a throttle.
    Thermal,
    PowerBrake,
    HwSlowdown,
    // Of a memory error or a row's replacement.
    Corrected,
    Uncorrected,
    Remapped,
    Pending,
    Failed,
    // Of a link.
    Pcie,
    Nvlink,
    /// The kernel logged an NVSwitch's error.
    #[strum(serialize = "nvswitch")]
    NvSwitch,
    /// The GPU is at another PCI address, so its earlier links say nothing about the present ones.
    Moved,
    /// An operator has said that its links are as they should be.
    Accepted,
    // Of a lost GPU, or of a gap.
    Lost,
    Missing,
    /// The kernel logged that it has fallen off the bus.
    OffBus,
    /// The kernel logged that the driver could not start it.
    InitFailed,
    Stale,
    NoDriver,
    NotRunning,
    Paused,
    Suspend,
    // Of a gap that the store itself made.
    Damage,
    DamagedJournal,
    StoreFull,
    StoreReplaced,
}

impl Cause {
    pub fn word(self) -> &'static str {
        self.into()
    }
}

// From the least to the most drastic.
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
#[non_exhaustive]
pub enum Action {
    None,
    Watch,
    RestartJob,
    Inspect,
    ResetGpu,
    Reboot,
    Replace,
}

impl Action {
    pub fn word(self) -> &'static str {
        self.into()
    }

    /// For a finding from a release that gave no action.
    pub fn presumed(is_an_active_fault: bool, severity: Severity) -> Self {
        match severity {
            Severity::Info => Self::None,
            _ if is_an_active_fault => Self::Inspect,
            _ => Self::Watch,
        }
    }

    /// Whether it is work for the machine's operator, rather than for a job's owner or for nobody.
    pub fn concerns_the_node(self) -> bool {
        self >= Self::Inspect
    }

    /// Whether no job should start until it is done.
    pub fn needs_a_drain(self) -> bool {
        self >= Self::ResetGpu
    }
}
