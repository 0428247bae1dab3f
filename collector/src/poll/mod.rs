//! The threads that call the driver. Any call can block for good, so none of them is ever joined.
//!
//! A supervisor loads the driver, keeps a worker on each index and a listener on the XIDs, and starts afresh when the
//! driver changes underneath. A thread that is stuck keeps its place, so their number is bounded.

mod loaded;
mod worker;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use gpulore_model::xid;

use crate::context::Context;
use crate::driver::Driver;
use crate::events::Reporter;
use crate::owner::Resolver;
use crate::source::spawn;
use crate::state::{Machine, Report, Tracker};
use loaded::Loaded;
use worker::Worker;

const CHECK: Duration = Duration::from_secs(1);
/// A thread that has just let go of the driver has ended by then, and its place can be filled.
const FIRST_CHECK: Duration = Duration::from_millis(50);
const LONGEST_LOAD_RETRY: Duration = Duration::from_secs(8);
/// How long a driver that gives no working GPU is kept at first, and at most.
const LEAST_PATIENCE: Duration = Duration::from_secs(4);
const MOST_PATIENCE: Duration = Duration::from_secs(64);
const RELEASE_WAIT: Duration = Duration::from_secs(1);
/// Each poll asks every GPU. At twice this rate, that took a tenth of the recorder's CPU time.
const XID_POLL: Duration = Duration::from_millis(500);

pub(crate) fn start(driver: impl Driver, context: Arc<Context>, tracker: Arc<Tracker>, resolver: Arc<Resolver>) {
    let supervisor =
        Supervisor { context, tracker, resolver, workers: Vec::new(), listener: None, patience: LEAST_PATIENCE };
    spawn("nvml".into(), move || supervisor.run(&driver));
}

struct Supervisor {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    resolver: Arc<Resolver>,
    workers: Vec<Option<JoinHandle<()>>>,
    listener: Option<JoinHandle<()>>,
    patience: Duration,
}

impl Supervisor {
    fn run(mut self, driver: &impl Driver) {
        let mut retry = CHECK;
        while let Some((epoch, hold)) = self.tracker.await_turn() {
            match driver.load() {
                Ok(session) => {
                    retry = CHECK;
                    let context = self.context.clone();
                    let tracker = self.tracker.clone();
                    self.watch(&Arc::new(Loaded { session, _hold: hold, epoch, context, tracker }));
                    self.tracker.report(epoch, Report::Outdated);
                    self.tracker.await_release(RELEASE_WAIT);
                }
                Err(error) => {
                    drop(hold);
                    self.tracker.report(epoch, Report::DriverDown(error));
                    self.tracker.sleep(epoch, retry);
                    retry = (retry * 2).min(LONGEST_LOAD_RETRY);
                }
            }
        }
    }

    /// Returns when the driver should be loaded afresh, or let go.
    fn watch(&mut self, loaded: &Arc<Loaded>) {
        if !loaded.report(Report::DriverUp(loaded.session.info())) {
            return;
        }
        let mut useful_at = self.context.clock.awake();
        let mut rest = FIRST_CHECK;
        loop {
            self.start_threads(loaded);
            if !loaded.sleep(std::mem::replace(&mut rest, CHECK)) || loaded.session.is_outdated() {
                return;
            }
            // The driver lists the GPUs when it is loaded, so only a new loading finds one that has come back.
            if !self.tracker.read(Machine::every_gpu_fails) {
                useful_at = self.context.clock.awake();
                self.patience = LEAST_PATIENCE;
            } else if self.context.clock.awake() > useful_at + self.patience {
                self.patience = (self.patience * 2).min(MOST_PATIENCE);
                return;
            }
        }
    }

    fn start_threads(&mut self, loaded: &Arc<Loaded>) {
        let count = loaded.session.info().gpu_count;
        let is_free = |place: &Option<JoinHandle<()>>| place.as_ref().is_none_or(JoinHandle::is_finished);
        self.workers.resize_with(self.workers.len().max(count as usize), || None);
        for (index, place) in (0..count).zip(&mut self.workers).filter(|(_, place)| is_free(place)) {
            let worker = Worker::new(loaded.clone(), self.resolver.clone(), index);
            *place = spawn(format!("gpu-{index}"), move || worker.run());
        }
        if is_free(&self.listener) {
            let loaded = loaded.clone();
            self.listener = spawn("nvml-events".into(), move || listen(&loaded));
        }
    }
}

/// On a thread of its own: the XID that explains a hung GPU must not wait behind it.
fn listen(loaded: &Loaded) {
    let mut known_streams = Vec::new();
    loop {
        let goes_on = loaded.sleep(XID_POLL);
        let xids = loaded.session.take_xids();
        for (gpu, code) in xids.codes {
            if loaded.tracker.update(|machine| machine.knows(&gpu)) {
                let event = xid::event(loaded.context.clock.now(), code, None);
                loaded.context.events.lock().xid(Some(&gpu), Reporter::Nvml, event);
            }
        }
        for (key, fault) in xids.streams.iter().filter(|stream| !known_streams.contains(*stream)) {
            loaded.report(Report::XidStream { key, fault: *fault });
        }
        known_streams = xids.streams;
        if !loaded.report(Report::XidsPolled) && !goes_on {
            return;
        }
    }
}
