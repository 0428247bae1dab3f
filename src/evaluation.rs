//! The thread on which a recorder's findings are kept up to date.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use gpulore_query::Evaluator;
use parking_lot::Mutex;

/// How long a fault of the hardware may wait to become a finding.
const POLL: Duration = Duration::from_secs(2);

pub struct Evaluation {
    /// Dropping the sender ends the thread.
    running: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
}

impl Evaluation {
    pub fn start(evaluator: Arc<Evaluator>) -> std::io::Result<Self> {
        let (keep_going, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("findings".into()).spawn(move || {
            evaluator.poll();
            while stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                evaluator.poll();
            }
        })?;
        Ok(Self { running: Mutex::new(Some((keep_going, thread))) })
    }

    /// No finding is stored once this returns. `stop_source` runs first, since an evaluation may be waiting for it.
    pub fn stop(&self, stop_source: impl FnOnce()) {
        let thread = self.running.lock().take().map(|(_keep_going, thread)| thread);
        stop_source();
        if let Some(thread) = thread {
            _ = thread.join();
        }
    }
}
