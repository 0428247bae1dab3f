//! How a process on a GPU is doing on its host just now. It is not stored.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProcessState {
    Running,
    Sleeping,
    // In a wait that no signal ends, as for a disk or the driver.
    Blocked,
    Zombie,
    Stopped,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vitals {
    /// That of its main thread.
    pub state: Option<ProcessState>,
    pub rss_mib: Option<u64>,
}

impl Vitals {
    pub fn new(state: Option<ProcessState>, rss_mib: Option<u64>) -> Self {
        Self { state, rss_mib }
    }
}
