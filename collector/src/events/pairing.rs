//! NVML and the kernel log each report most XIDs. A report waits here for its twin from the other, so that the two
//! become one event.

use std::collections::VecDeque;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{Action, GpuKey, Timestamp};
use serde::{Deserialize, Serialize};

use crate::outlet::Outlet;

/// How far apart the two reports of one XID can be.
const PAIRING_MS: i64 = 5 * SECOND_MS;
/// Past this many, the oldest report is forgotten. Its twin then counts as another occurrence.
const MAX_UNPAIRED: usize = 4096;
/// How many of NVML's reports are kept for a kernel log that is read only after a restart.
const MAX_REMEMBERED: usize = 128;
const MEMO: &str = "collector.unpaired_xids";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Reporter {
    Nvml,
    KernelLog,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Sighting {
    pub(super) source: Reporter,
    pub(super) gpu: Option<GpuKey>,
    pub(super) code: Option<u32>,
    pub(super) action: Option<Action>,
    pub(super) seen_at: Timestamp,
    /// The time of the event that stands for it, which is earlier in a storm.
    pub(super) recorded_at: Timestamp,
}

pub(super) struct Unpaired {
    reports: VecDeque<Sighting>,
    changed: bool,
}

impl Unpaired {
    pub(super) fn recall(outlet: &Outlet) -> Self {
        Self { reports: outlet.recall(MEMO).unwrap_or_default(), changed: false }
    }

    pub(super) fn take_twin(&mut self, report: &Sighting) -> Option<Sighting> {
        let position = self.reports.iter().position(|other| {
            other.source != report.source
                && other.code == report.code
                && (report.seen_at - other.seen_at).abs() <= PAIRING_MS
                && other.gpu == report.gpu
        })?;
        self.changed = true;
        self.reports.remove(position)
    }

    pub(super) fn add(&mut self, report: Sighting) {
        if self.reports.len() == MAX_UNPAIRED {
            self.reports.pop_front();
        }
        self.reports.push_back(report);
        self.changed = true;
    }

    pub(super) fn save(&mut self, outlet: &Outlet) {
        if std::mem::take(&mut self.changed) {
            let newest = self.reports.iter().rev().filter(|one| one.source == Reporter::Nvml).take(MAX_REMEMBERED);
            outlet.remember(MEMO, &newest.collect::<Vec<_>>());
        }
    }
}
