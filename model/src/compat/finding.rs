//! A finding as one value, from before episodes were stored.

use std::sync::Arc;

use crate::{Action, Episode, FindingKind, GpuId, Process, Severity, Timestamp};

/// A finding as it was before episodes were stored. [`Episode`] has taken its place.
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

impl Finding {
    /// `None` for a trouble of a whole machine.
    pub fn of(episode: Episode) -> Option<Self> {
        Some(Self {
            kind: episode.kind,
            severity: episode.severity,
            gpu: episode.gpu?,
            pid: episode.process.as_ref().map(|process| process.pid),
            since: episode.since,
            active: episode.is_active(),
            hardware: episode.hardware,
            summary: episode.summary,
            evidence: episode.evidence,
            advice: episode.advice,
        })
    }
}

impl From<Finding> for Episode {
    fn from(finding: Finding) -> Self {
        let id = format!("{}-{}-{}-{}", finding.gpu.0, finding.kind.word(), finding.pid.unwrap_or(0), finding.since.0);
        Self {
            variant: id.clone(),
            id,
            gpu: Some(finding.gpu),
            kind: finding.kind,
            since: finding.since,
            ended_at: (!finding.active).then_some(finding.since),
            severity: finding.severity,
            action: Action::presumed(finding.hardware && finding.active, finding.severity),
            hardware: finding.hardware,
            process: finding.pid.map(|pid| Arc::new(Process { pid, ..Process::default() })),
            tells_of_processes: false,
            summary: finding.summary,
            evidence: finding.evidence,
            advice: finding.advice,
        }
    }
}
