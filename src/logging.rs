//! Logs go to stderr through a bounded queue, so that a pipe which nobody reads stops neither calls nor recording.
//!
//! Whatever is lost of the log, the audit log or the traces is counted here, and shown in `status`.

use std::io::Write;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use gpulore_model::{Health, SourceHealth};
use gpulore_otlp::TraceGuard;
use gpulore_query::Error;
use parking_lot::Mutex;
use tracing::Level;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry};

static STDERR: OnceLock<NonBlocking> = OnceLock::new();
static TRACES: OnceLock<Arc<dyn Health>> = OnceLock::new();
static AUDIT_LOSSES: Mutex<Option<AuditLosses>> = Mutex::new(None);

/// How long `status` calls the audit log failing after it has lost a line. The count stays.
const AUDIT_FAILS_FOR: Duration = Duration::from_secs(3600);

struct AuditLosses {
    lines: u64,
    last_at: Instant,
    last_cause: String,
}

/// Flushes when dropped.
pub struct Logging {
    worker: Option<WorkerGuard>,
    _traces: Option<TraceGuard>,
}

/// Logs gpulore's own messages from `level` up, and its libraries' errors.
pub fn start(level: Level) -> anyhow::Result<Logging> {
    let (stderr, worker) = NonBlockingBuilder::default().buffered_lines_limit(1024).finish(std::io::stderr());
    let shown = Targets::new()
        .with_default(Level::ERROR)
        .with_target("gpulore", level)
        .with_target("gpulore::question", Level::ERROR);
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(STDERR.get_or_init(|| stderr).clone());
    let (spans, traces) = gpulore_otlp::traces_from_env::<Registry>().map_err(Error::bad_argument)?.unzip();
    if let Some(traces) = &traces {
        TRACES.get_or_init(|| traces.health());
    }
    tracing_subscriber::registry().with(spans).with(lines.with_filter(shown)).try_init()?;
    Ok(Logging { worker: Some(worker), _traces: traces })
}

impl Drop for Logging {
    fn drop(&mut self) {
        // Behind a full queue the guard complains on stdout, which belongs to the protocol.
        if dropped_lines() > 0 {
            std::mem::forget(self.worker.take());
        }
    }
}

pub fn write_line(line: &str) {
    if let Some(stderr) = STDERR.get() {
        let _ = stderr.clone().write_all(format!("{line}\n").as_bytes());
    }
}

fn dropped_lines() -> usize {
    STDERR.get().map_or(0, |stderr| stderr.error_counter().dropped_lines())
}

pub fn lost_audit_lines() -> u64 {
    AUDIT_LOSSES.lock().as_ref().map_or(0, |losses| losses.lines)
}

pub fn note_lost_audit_line(cause: String) {
    tracing::error!("the next line is missing from the audit log {cause}");
    let mut losses = AUDIT_LOSSES.lock();
    let lines = losses.as_ref().map_or(0, |losses| losses.lines) + 1;
    *losses = Some(AuditLosses { lines, last_at: Instant::now(), last_cause: cause });
}

pub struct LogHealth;

impl Health for LogHealth {
    fn sources(&self) -> Vec<SourceHealth> {
        let dropped = dropped_lines();
        let log = (dropped > 0).then(|| {
            SourceHealth::new("log", false, format!("{dropped} lines were dropped, since nothing read stderr"))
        });
        let audit_log = AUDIT_LOSSES.lock().as_ref().map(|losses| {
            let detail = format!("{} calls are missing from the audit log {}", losses.lines, losses.last_cause);
            SourceHealth::new("audit_log", losses.last_at.elapsed() > AUDIT_FAILS_FOR, detail)
        });
        log.into_iter().chain(audit_log).collect()
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        let lines = [("dropped_log_lines", dropped_lines() as f64), ("dropped_audit_lines", lost_audit_lines() as f64)];
        lines.into_iter().chain(TRACES.get().map(|traces| traces.figures()).unwrap_or_default()).collect()
    }
}
