//! What a question knows of the process that answers it: whether it records, and how its parts are doing.

use std::sync::Arc;

use gpulore_model::{Clock, Health, SourceHealth};

use crate::diagnosis::Evaluator;

/// Whether new samples are arriving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recording {
    /// The store is open for one command. A live question takes a reading, and nothing else may.
    Off,
    /// Only for as long as an agent's session lasts.
    Session {
        interval_ms: i64,
    },
    Service {
        interval_ms: i64,
    },
    /// Other machines record into a backend.
    Fleet,
}

impl Recording {
    /// How often this process reads the GPUs, if it has a collector running.
    pub(crate) fn interval_ms(self) -> Option<i64> {
        match self {
            Self::Session { interval_ms } | Self::Service { interval_ms } => Some(interval_ms),
            Self::Off | Self::Fleet => None,
        }
    }
}

pub(crate) struct Recorder<'a> {
    pub recording: Recording,
    pub simulated: bool,
    pub clock: &'a dyn Clock,
    pub health: &'a [Arc<dyn Health>],
    pub host_name: Option<&'a str>,
    pub evaluator: Option<&'a Evaluator>,
    /// Its own `--gpus` and `--no-processes`, whatever the caller's are.
    pub hides_gpus: bool,
    pub hides_processes: bool,
}

impl Recorder<'_> {
    pub fn not_ready(&self) -> Option<String> {
        self.health.iter().find_map(|part| part.not_ready())
    }

    pub fn sources(&self) -> Vec<SourceHealth> {
        self.health.iter().flat_map(|part| part.sources()).collect()
    }

    /// Whether the present is known without loading the driver.
    pub fn knows_the_present(&self) -> bool {
        self.recording != Recording::Off || self.simulated
    }
}
