//! Reading what happened, and what was found to be wrong.

use std::sync::Arc;

use super::page::Page;
use crate::{Episode, Event, EventKind, FindingKind, GpuId, Process, ReadError, Severity, Subject, Window};

pub trait EventReader {
    /// Newest first.
    fn events(&self, query: &EventQuery) -> Result<Page<EventRecord>, ReadError>;
}

pub trait FindingReader {
    /// The stored episodes that [touch](Episode::touches) `window`, in no order: those of `gpus`, and of this machine.
    fn episodes(&self, _gpus: &[GpuId], _window: Window) -> Result<Vec<Episode>, ReadError> {
        Ok(Vec::new())
    }

    /// The latest episode of each trouble that the nodes themselves have diagnosed, if this reader has that in place
    /// of the samples to diagnose from.
    fn reported_episodes(
        &self,
        _gpus: &[GpuId],
        _window: Window,
    ) -> Result<Option<Vec<(Subject, Episode)>>, ReadError> {
        Ok(None)
    }

    /// Where diagnosis should look, from a reader of many machines' samples, which are too many to examine them all.
    fn screen(&self, _gpus: &[GpuId], _window: Window, _hardware_only: bool) -> Result<Option<Screening>, ReadError> {
        Ok(None)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Screening {
    /// The GPUs that show a sign of trouble, the most urgent first. `None` if all are to be examined.
    pub suspects: Option<Vec<(GpuId, FindingKind)>>,
    /// The checks for which the reader has no data, each with the reason.
    pub skipped: Vec<(FindingKind, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EventRecord {
    pub subject: Subject,
    pub event: Event,
    /// The process that started or exited, where the reader has it at hand.
    pub process: Option<Arc<Process>>,
}

/// The events that began in the window, and the episodes that reach into it.
#[derive(Clone, Debug, PartialEq)]
pub struct EventQuery {
    /// Events of the whole machine come too, if one of these is its own.
    pub gpus: Vec<GpuId>,
    pub window: Window,
    /// Empty for every kind but the many about processes and sleep.
    pub kinds: Vec<EventKind>,
    pub min_severity: Severity,
    pub limit: usize,
}

impl EventQuery {
    pub fn wants(&self, kind: EventKind, severity: Severity) -> bool {
        let is_routine = kind.is_about_a_process() || kind == EventKind::Sleep;
        let listed = if self.kinds.is_empty() { !is_routine } else { self.kinds.contains(&kind) };
        listed && severity >= self.min_severity
    }
}
