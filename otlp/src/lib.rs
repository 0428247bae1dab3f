//! gpulore's OTLP export and Prometheus exposition.
//!
//! `series` turns history into points, `exporter` delivers them from a cursor, and `exposition` shows the latest ones.

mod config;
mod exporter;
mod exposition;
mod series;
mod traces;
mod transport;
mod wire;

use std::sync::Arc;

use gpulore_model::{Clock, Finding, History, Live, ReadError, Timestamp};

pub use config::ConfigError;
pub use exporter::Exporter;
pub use exposition::Exposition;
pub use traces::{TraceGuard, traces_from_env, traces_from_vars};

/// Findings of the day up to a time, to be exported besides those that the history has stored.
pub type Diagnose = dyn Fn(Timestamp) -> Result<Vec<Finding>, ReadError> + Send + Sync;

/// What is exported. `history` and `live` show only what may leave the machine.
#[derive(Clone)]
pub struct Sources {
    pub history: Arc<dyn History>,
    pub live: Arc<dyn Live>,
    pub findings: Arc<Diagnose>,
    pub clock: Arc<dyn Clock>,
    pub host_name: String,
    pub step_ms: i64,
    pub simulated: bool,
}
