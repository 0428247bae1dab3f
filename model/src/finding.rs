//! What a diagnosis found. One stretch of one trouble is an [`Episode`]. A recorder stores each as it begins and again
//! as it ends, and an answer shows the episodes of one trouble together, as one finding.

use std::cmp::Reverse;
use std::collections::BTreeMap;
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
    AllocatedUnused,
}

impl FindingKind {
    pub fn word(self) -> &'static str {
        self.into()
    }

    /// What it is called where its sentence is not at hand, as in a fleet.
    pub fn title(self) -> &'static str {
        match self {
            Self::GpuLost => "A lost GPU",
            Self::Xid => "An XID",
            Self::Ecc => "Memory errors",
            Self::RowRemap => "Remapping of memory rows",
            Self::ThermalThrottle => "Thermal throttling",
            Self::PowerBrake => "The power brake",
            Self::PowerCapped => "Running at the power limit",
            Self::LinkDegraded => "A degraded link",
            Self::MemoryLeak => "A job's memory growing as a leak does",
            Self::MemoryNearFull => "Memory nearly full",
            Self::IdleHolder => "A job holding memory without work",
            Self::SuspectedHang => "A job that seems to hang",
            Self::Straggler => "Slower than its peers",
            Self::DriverUnavailable => "A driver that does not start",
            Self::GpuUnresponsive => "Driver calls that do not return",
            Self::ResetRequired => "The driver asking for a reset",
            Self::OrphanedMemory => "Memory that no process accounts for",
            Self::LikelyOom => "A job that likely ran out of memory",
            Self::UtilizationDrop => "A job's utilization falling",
            Self::AllocatedUnused => "An allocated GPU without a process",
        }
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

    /// A job's trouble never does, nor does what needs no operator.
    pub fn counts_against_the_node(&self) -> bool {
        self.is_active() && self.hardware && self.action.concerns_the_node()
    }

    /// One number of its evidence.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.evidence.iter().find(|(own, _)| own == name).map(|&(_, value)| value)
    }

    /// Whether any of it lies in `window`. One that is over in an instant does if that instant does.
    pub fn touches(&self, window: Window) -> bool {
        self.since < window.end && self.ended_at.is_none_or(|end| end > window.start || self.since >= window.start)
    }
}

/// The episodes of one trouble on one GPU, which an answer shows as one finding.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub latest: Episode,
    /// Oldest first.
    pub earlier: Vec<Episode>,
}

impl Trouble {
    /// Worst first. A program's runs share a trouble, but two that go on at once are two.
    /// Where a trouble has been a warning, its episodes that were only information are left out.
    pub fn all_of(mut episodes: Vec<Episode>) -> Vec<Self> {
        episodes.sort_by_key(|episode| (episode.is_active(), episode.since));
        let mut alike: BTreeMap<_, Vec<Episode>> = BTreeMap::new();
        for episode in episodes {
            let program = episode.process.as_ref().filter(|_| episode.tells_of_processes);
            let what = match program {
                Some(process) => [process.user.clone(), process.name.clone(), process.script.clone()],
                None => [Some(episode.variant.clone()), None, None],
            };
            alike.entry((episode.gpu, episode.kind, what)).or_default().push(episode);
        }
        let mut troubles = Vec::new();
        for mut episodes in alike.into_values() {
            if episodes.iter().any(|episode| episode.severity > Severity::Info) {
                episodes.retain(|episode| episode.severity > Severity::Info);
            }
            let Some(latest) = episodes.pop() else { continue };
            let (at_once, earlier): (Vec<_>, _) = episodes.into_iter().partition(Episode::is_active);
            troubles.push(Self { latest, earlier });
            troubles.extend(at_once.into_iter().map(|latest| Self { latest, earlier: Vec::new() }));
        }
        troubles.sort_by_key(|Self { latest, .. }| {
            (
                Reverse((latest.severity, latest.is_active(), latest.hardware)),
                latest.kind,
                latest.gpu,
                Reverse(latest.since),
            )
        });
        troubles
    }
}

/// Keeps episodes. Readers see one at once, and it never waits for a disk.
pub trait FindingLog: Send + Sync {
    /// Takes the place of any earlier episode with the same `id`, whose `since` and `ended_at` may have differed.
    fn keep(&self, episode: Episode);
}
