//! What the user has chosen to see.

use std::hash::{DefaultHasher, Hash, Hasher};

use gpulore_model::{Severity, Timestamp};
use gpulore_query::answer::GpuName;
use gpulore_query::questions::events;

use crate::charts::Charted;
use crate::processes::ProcessView;
use crate::timeline::Timeline;

pub(crate) struct View {
    pub timeline: Timeline,
    pub host: Option<String>,
    /// The one GPU that the large charts and the processes are of.
    pub gpu: Option<GpuKey>,
    pub charted: Charted,
    pub shows_charts: bool,
    pub processes: ProcessView,
    /// What covers the main screen, and how far it is scrolled.
    pub page: Option<(Page, usize)>,
    pub prompt: Option<(Prompt, String)>,
    /// The search for an event that is under way.
    pub jump: Option<Jump>,
    /// The end of the recording that is being looked up.
    pub edge: Option<Edge>,
    /// The event that was jumped to, until the moment changes.
    pub event: Option<events::Row>,
    /// Said until the next key.
    pub message: Option<String>,
}

impl View {
    /// The user has chosen another moment, which no reply that is under way may undo.
    pub fn note_move(&mut self) {
        self.event = None;
        self.jump = None;
        self.edge = None;
    }
}

/// Tells GPUs apart across answers. One from a log may have no UUID.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GpuKey {
    pub host: Option<String>,
    pub uuid: Option<String>,
    pub index: Option<u32>,
}

impl GpuKey {
    pub fn of(gpu: &GpuName) -> Self {
        Self { host: gpu.host.clone(), uuid: gpu.uuid.clone(), index: gpu.index.filter(|_| gpu.uuid.is_none()) }
    }

    /// That of a MIG instance's physical GPU, or of the GPU itself.
    pub fn physical(gpu: &GpuName) -> Self {
        let own = Self::of(gpu);
        Self { uuid: gpu.mig.as_ref().map(|mig| mig.parent_gpu.clone()).or(own.uuid), ..own }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Page {
    Keys,
    Job { id: String, host: Option<String> },
    Jobs,
    Findings,
    Events,
    Readings(GpuKey),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Prompt {
    Filter,
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Edge {
    First,
    Last,
}

/// A place in the order of events, in which those of one instant follow each other too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub at: Timestamp,
    /// `None` is before them all. The worst comes last, so it is the first that is met on the way back.
    among_equals: Option<(Severity, Option<u32>, u64)>,
}

impl Place {
    pub fn before(at: Timestamp) -> Self {
        Self { at, among_equals: None }
    }

    pub fn of(event: &events::Row) -> Self {
        let mut identity = DefaultHasher::new();
        (GpuKey::of(&event.gpu), event.kind, &event.reason, event.xid, event.pid).hash(&mut identity);
        Self { at: event.at, among_equals: Some((event.severity, event.gpu.index, identity.finish())) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Jump {
    pub from: Place,
    pub is_backwards: bool,
    /// To where a process started or exited, rather than to any other event.
    pub of_processes: bool,
}
