//! Sources other than the GPU driver. Each is polled on a thread of its own, so one that blocks holds up no other,
//! and the outcome of its latest poll is its row in `status`.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpulore_model::SourceHealth;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// Longer than a source may have to wait for the driver to start.
const STUCK_AFTER: Duration = Duration::from_secs(15);

pub(crate) trait Source: Send + 'static {
    /// Its name in `status`, and its thread's.
    const NAME: &str;
    /// The rest between two polls.
    const PERIOD: Duration;

    /// Records what is new. Says what the source gives, or else why it cannot and what would help.
    fn poll(&mut self) -> Result<String, String>;

    /// Called once when the collector stops, while records are still taken.
    fn finish(&mut self) {}
}

#[derive(Default)]
struct Progress {
    outcome: Option<Result<String, String>>,
    polling_since: Option<Instant>,
    /// How many polls have ended, and how many should have without a rest.
    polls: u64,
    wanted_polls: u64,
    stopping: bool,
    finished: bool,
}

/// A source's thread.
pub(crate) struct Polled {
    name: &'static str,
    progress: Mutex<Progress>,
    changed: Condvar,
}

impl Polled {
    pub(crate) fn start<S: Source>(source: S) -> Arc<Self> {
        let polled = Arc::new(Self { name: S::NAME, progress: Mutex::default(), changed: Condvar::new() });
        let for_thread = polled.clone();
        spawn(S::NAME.into(), move || for_thread.run(source));
        polled
    }

    fn run<S: Source>(&self, mut source: S) {
        let mut progress = self.progress.lock();
        while !progress.stopping {
            progress.polling_since = Some(Instant::now());
            let outcome = MutexGuard::unlocked(&mut progress, || source.poll());
            progress.outcome = Some(outcome);
            progress.polling_since = None;
            progress.polls += 1;
            self.changed.notify_all();
            let rests = |progress: &mut Progress| !progress.stopping && progress.polls >= progress.wanted_polls;
            self.changed.wait_while_for(&mut progress, rests, S::PERIOD);
        }
        MutexGuard::unlocked(&mut progress, || source.finish());
        progress.finished = true;
        self.changed.notify_all();
    }

    /// Whether its first poll has ended by `deadline`.
    pub(crate) fn await_first_poll(&self, deadline: Instant) -> bool {
        let mut progress = self.progress.lock();
        self.changed.wait_while_until(&mut progress, |progress| progress.outcome.is_none(), deadline);
        progress.outcome.is_some()
    }

    /// Cuts its rest short, and waits until `deadline` at most for a poll that begins after this call.
    pub(crate) fn poll_now(&self, deadline: Instant) {
        let mut progress = self.progress.lock();
        let wanted = progress.polls + 1 + u64::from(progress.polling_since.is_some());
        progress.wanted_polls = wanted;
        self.changed.notify_all();
        self.changed.wait_while_until(
            &mut progress,
            |progress| progress.polls < wanted && !progress.finished,
            deadline,
        );
    }

    /// A thread that is stuck until `deadline` is left behind.
    pub(crate) fn stop(&self, deadline: Instant) {
        let mut progress = self.progress.lock();
        progress.stopping = true;
        self.changed.notify_all();
        self.changed.wait_while_until(&mut progress, |progress| !progress.finished, deadline);
    }

    pub(crate) fn health(&self) -> SourceHealth {
        let progress = self.progress.lock();
        let stuck_for = progress.polling_since.map(|since| since.elapsed()).filter(|time| *time > STUCK_AFTER);
        match (stuck_for, &progress.outcome) {
            (Some(time), _) => {
                SourceHealth::new(self.name, false, format!("a read has not returned for {} s", time.as_secs()))
            }
            (None, Some(Ok(detail))) => SourceHealth::new(self.name, true, detail),
            (None, Some(Err(trouble))) => SourceHealth::new(self.name, false, trouble),
            (None, None) => SourceHealth::new(self.name, false, "it has not been read yet"),
        }
    }
}

pub(crate) fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Option<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name).spawn(work);
    thread.inspect_err(|error| tracing::error!("cannot start a collector thread: {error}")).ok()
}
