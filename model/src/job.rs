//! What a machine knows of a job beyond its use of the GPUs: when it ran, how it ended, and its whole process tree.
//!
//! A source records a [`JobAccount`] when it begins to watch a job, again from time to time, and when the job ends.
//! Its figures are running totals, so each one replaces the last and a lost one costs little.

use serde::{Deserialize, Serialize};

use crate::{JobKey, Timestamp};

/// One stretch for which a job was watched. It is identified by `job` and `since`; after a restart there is another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobAccount {
    pub job: JobKey,
    /// For a run, when its command started.
    pub since: Timestamp,
    /// When it was last seen, or ended.
    pub until: Timestamp,
    /// `None` unless it was seen to end.
    pub end: Option<JobEnd>,
    pub user: Option<String>,
    /// A run's program and script, without arguments, such as `python train.py`.
    pub program: Option<String>,
    /// The UUIDs or indices of the GPUs that it was given, used or not. Empty where that is not known.
    pub given_gpus: Vec<String>,
    pub tree: TreeUsage,
    /// Whether the kernel killed one of its processes for want of the host's memory.
    pub host_oom_kill: bool,
}

impl JobAccount {
    pub fn new(job: JobKey, since: Timestamp) -> Self {
        Self {
            job,
            since,
            until: since,
            end: None,
            user: None,
            program: None,
            given_gpus: Vec::new(),
            tree: TreeUsage::default(),
            host_oom_kill: false,
        }
    }
}

/// Stored by position, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum JobEnd {
    /// Its processes are gone. Only a parent learns more.
    Gone,
    Exited {
        code: i32,
    },
    Killed {
        signal: i32,
    },
}

/// Totals over a job's whole process tree, loaders included. What could not be read is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TreeUsage {
    /// The time that the totals cover.
    pub measured_ms: i64,
    /// User and system time, summed over the tree.
    pub cpu_ms: Option<i64>,
    /// The time that its threads were ready to run and had no core, or were throttled, summed.
    pub cpu_wait_ms: Option<i64>,
    /// The time in which at least one of its processes waited for a disk. At most `measured_ms`.
    pub io_wait_ms: Option<i64>,
    /// By its affinity, its cpuset and its quota, whichever allows least.
    pub allowed_cores: Option<f64>,
    /// The highest sum over the tree.
    pub peak_rss_mib: Option<u64>,
    /// Why a figure is `None`, for a note.
    pub unreadable: Option<String>,
}
