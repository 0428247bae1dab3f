//! What the push and the scrape read from.

use std::sync::Arc;

use gpulore_model::{Clock, Finding, History, Live, ReadError, Timestamp};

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
