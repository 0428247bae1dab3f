//! How a store is opened.

use std::sync::Arc;

use gpulore_model::Clock;
use gpulore_model::time::{DAY_MS, SECOND_MS};

use crate::file::meta::Limits;

pub(crate) const DEFAULT_LIMITS: Limits =
    Limits { retention_ms: 30 * DAY_MS, summary_retention_ms: 400 * DAY_MS, max_bytes: 2 << 30 };

/// What a store is opened for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Anything. A file that cannot be opened is an error.
    #[default]
    Write,
    /// As `Write`, but a file that cannot be opened is set aside, and recording goes on with what was readable in it.
    Record,
    /// As `Write`, but the retention and the cap can only be raised.
    Amend,
    /// For a moment's records: no limit changes, and a damaged file is neither written to nor repaired.
    Append,
    /// Nothing in the directory changes, so it may be read-only or absent. Past damage, all that is readable answers.
    Read,
}

/// A limit that is `Some` is saved in the store, as far as `mode` allows. One that is `None` is as last saved, or else
/// its default.
#[derive(Clone)]
pub struct Options {
    pub host_name: String,
    /// The most that a crash can lose.
    pub flush_interval_ms: i64,
    /// How long raw samples are kept: 30 days by default.
    pub retention_ms: Option<i64>,
    /// How long hourly summaries, events and process records are kept: 400 days by default.
    pub summary_retention_ms: Option<i64>,
    /// The cap on allocated bytes: 2 GiB by default.
    pub max_bytes: Option<u64>,
    pub clock: Arc<dyn Clock>,
    pub mode: Mode,
}

impl Options {
    pub fn new(host_name: &str, clock: Arc<dyn Clock>) -> Self {
        Self {
            host_name: host_name.into(),
            flush_interval_ms: 5 * SECOND_MS,
            retention_ms: None,
            summary_retention_ms: None,
            max_bytes: None,
            clock,
            mode: Mode::default(),
        }
    }

    /// The limits in force, given those that the store has saved.
    pub(crate) fn limits(&self, saved: Limits) -> Limits {
        fn choose<T: Ord + Copy>(mode: Mode, given: Option<T>, saved: T) -> T {
            match (mode, given) {
                (Mode::Read | Mode::Append, _) | (_, None) => saved,
                (Mode::Amend, Some(given)) => given.max(saved),
                (Mode::Write | Mode::Record, Some(given)) => given,
            }
        }
        Limits {
            retention_ms: choose(self.mode, self.retention_ms, saved.retention_ms),
            summary_retention_ms: choose(self.mode, self.summary_retention_ms, saved.summary_retention_ms),
            max_bytes: choose(self.mode, self.max_bytes, saved.max_bytes),
        }
    }
}
