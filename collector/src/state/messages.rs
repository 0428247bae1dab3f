//! What goes into the state machine, and what comes out of it.

use std::collections::BTreeSet;
use std::time::Duration;

use gpulore_model::{Cause, Event, GpuInfo, GpuKey, ProcessList, Record, Timestamp};

use crate::driver::{DriverInfo, Fault, LoadError, Pacing, Readings};

/// One use of the driver, from loading to letting go. A thread of an earlier one is not listened to, and ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Epoch(pub(super) u64);

/// A process list with its owners.
#[derive(Clone)]
pub(crate) struct Processes {
    pub(crate) list: ProcessList,
    /// Which processes may be left out, and why.
    pub(crate) lacks: Option<String>,
}

/// What a polling thread saw.
pub(crate) enum Report<'a> {
    DriverDown(LoadError),
    DriverUp(&'a DriverInfo),
    /// The driver should be loaded afresh.
    Outdated,
    Identified {
        index: u32,
        key: &'a GpuKey,
        info: &'a GpuInfo,
    },
    /// The GPU at this index is left out by `--gpus`.
    Hidden {
        index: u32,
        key: &'a GpuKey,
    },
    Failed {
        index: u32,
        fault: Fault,
    },
    /// Half a tick.
    Read {
        key: &'a GpuKey,
        readings: &'a Readings,
        processes: Option<Result<Processes, Fault>>,
    },
    /// All of a tick has been recorded, with its events.
    TickDone {
        key: &'a GpuKey,
        pacing: Pacing,
    },
    /// Whether a GPU's XIDs can be taken from the driver, or why not.
    XidStream {
        key: &'a GpuKey,
        fault: Option<Fault>,
    },
    XidsPolled,
}

#[derive(Debug, PartialEq)]
pub(super) enum Effect {
    Record(Record),
    Raise(Option<GpuKey>, Event),
    /// Starts an episode, unless it goes on.
    Begin(Option<GpuKey>, Event),
    /// Ends a gap of the whole machine.
    EndGap(Cause, Timestamp),
    /// Ends the episodes of one GPU, or with `None` those of every GPU.
    EndUnobserved(Option<GpuKey>, Timestamp),
    Save(Saved),
}

/// What outlives a restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Saved {
    /// The GPUs whose loss has been recorded, and whose return has not: by UUID, or else by index.
    pub(super) lost: BTreeSet<String>,
    pub(super) driver_version: Option<String>,
    /// The time since this boot at which a pause ends.
    pub(super) pause_ends: Option<Duration>,
}

/// Running totals for `status`.
#[derive(Default)]
pub(crate) struct Totals {
    pub(crate) ticks: u64,
    pub(crate) missed_ticks: u64,
    pub(crate) rejected_samples: u64,
    /// Read, but not recorded: the GPU at that index changed, or the driver was let go of, while they were being read.
    pub(crate) discarded_samples: u64,
}
