//! What the export's thread and its owner tell each other: how far it has got, and when to stop.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::time::format_duration_ms;
use gpulore_model::{Clock, Health, SourceHealth, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;

pub const LAG_FIGURE: &str = "export_lag_seconds";
pub const REFUSED_FIGURE: &str = "export_refused_points";
const SKIPPED_FIGURE: &str = "export_skipped_seconds";

pub struct Progress {
    address: String,
    clock: Arc<dyn Clock>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The backend has taken or refused every step up to here.
    cursor: Timestamp,
    refused: u64,
    skipped_ms: i64,
    failing: bool,
    last_error: Option<(Timestamp, String)>,
}

impl Progress {
    pub fn new(address: String, clock: Arc<dyn Clock>, cursor: Timestamp) -> Self {
        Self { address, clock, state: Mutex::new(State { cursor, ..State::default() }) }
    }

    pub fn cursor(&self) -> Timestamp {
        self.state.lock().cursor
    }

    pub fn move_cursor(&self, cursor: Timestamp) {
        self.state.lock().cursor = cursor;
    }

    pub fn refused_points(&self) -> u64 {
        self.state.lock().refused
    }

    fn lag_seconds(&self) -> f64 {
        (self.clock.now() - self.cursor()).max(0) as f64 / 1000.0
    }

    /// Logs the first of a run of failures.
    pub fn fail(&self, why: String) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.failing, true) {
            tracing::warn!("OTLP export to {}: {why}", self.address);
        }
        state.last_error = Some((self.clock.now(), why));
    }

    pub fn refuse(&self, points: u64, why: String) {
        self.state.lock().refused += points;
        self.fail(why);
    }

    /// Counts recorded time whose points could not all be made.
    pub fn skip(&self, ms: i64, why: &str) {
        if ms > 0 {
            self.state.lock().skipped_ms += ms;
            self.fail(why.into());
        }
    }

    pub fn succeed(&self) {
        if std::mem::take(&mut self.state.lock().failing) {
            tracing::info!("OTLP export to {} works again", self.address);
        }
    }
}

impl Health for Progress {
    fn sources(&self) -> Vec<SourceHealth> {
        let lag = format_duration_ms((self.lag_seconds() as i64).max(1) * 1000);
        let state = self.state.lock();
        let mut detail = format!("exporting to {}, {lag} behind", self.address);
        if state.refused > 0 {
            detail += &format!("; the backend refused {} points", state.refused);
        }
        if state.skipped_ms > 0 {
            detail += &format!("; {} of history could not be exported whole", format_duration_ms(state.skipped_ms));
        }
        if let Some((at, error)) = &state.last_error {
            detail += &format!("; last error, at {at}: {error}");
        }
        vec![SourceHealth::new("otlp", !state.failing, detail)]
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        let skipped_seconds = self.state.lock().skipped_ms as f64 / 1000.0;
        vec![
            (LAG_FIGURE, self.lag_seconds()),
            (REFUSED_FIGURE, self.refused_points() as f64),
            (SKIPPED_FIGURE, skipped_seconds),
        ]
    }
}

/// Becomes true when the exporter is stopped or dropped.
#[derive(Clone)]
pub struct StopSignal(pub watch::Receiver<bool>);

pub struct Stopped;

impl StopSignal {
    pub async fn wait(&mut self) {
        let _ = self.0.wait_for(|&stop| stop).await;
    }

    pub async fn sleep(&mut self, duration: Duration) -> Result<(), Stopped> {
        tokio::time::timeout(duration, self.wait()).await.map_or(Ok(()), |()| Err(Stopped))
    }
}
