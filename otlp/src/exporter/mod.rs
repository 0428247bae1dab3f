//! The OTLP push, on a thread of its own.
//!
//! The store is its queue. `backlog` reads the steps after a cursor, as far as `horizon` trusts the clock, and
//! `delivery` gets their points to the backend. The cursor is kept in the store, and moves only past points that the
//! backend has taken, or that `progress` has counted as lost.

mod backlog;
mod delivery;
mod horizon;
mod progress;
mod sender;
mod split;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use gpulore_model::{Health, Memos, SourceHealth, Timestamp};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::backlog::Backlog;
use self::delivery::Delivery;
use self::horizon::Horizon;
pub use self::progress::{LAG_FIGURE, REFUSED_FIGURE};
use self::progress::{Progress, StopSignal, Stopped};
use self::sender::{INSTANCE_KEY, Sender};
use crate::Sources;
use crate::config::{ConfigError, Signal, Vars, from_process};
use crate::series::Attributes;
use crate::transport::{Transport, runtime};

const CURSOR_MEMO: &str = "otlp.cursor";
const BEGAN_MEMO: &str = "otlp.began";
const LEFT_MEMO: &str = "otlp.left_at";
/// A step is read this long after its end, when a slow driver call's samples are in too.
const SETTLE_MS: i64 = 2000;
/// How long a stop waits for the last steps to be delivered. What is left goes out after the next start.
const STOP_GRACE: Duration = Duration::from_secs(1);

pub struct Exporter {
    progress: Arc<Progress>,
    stop: watch::Sender<bool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Exporter {
    /// Finds what [`Self::from_env`] would refuse, without starting anything.
    pub fn check_env() -> Result<(), ConfigError> {
        let vars = Vars(&from_process);
        let Some(target) = vars.target(Signal::Metrics)? else { return Ok(()) };
        vars.resource(&[])?;
        vars.export_interval()?;
        Transport::new(target).map(drop)
    }

    /// Starts the export on a thread of its own, if the standard variables switch it on.
    pub fn from_env(
        sources: Sources,
        memos: Arc<dyn Memos>,
        instance_id: &str,
    ) -> Result<Option<Arc<Self>>, ConfigError> {
        Self::from_vars(sources, memos, instance_id, &from_process)
    }

    /// As [`Self::from_env`], with the variables that `lookup` gives.
    pub fn from_vars(
        sources: Sources,
        memos: Arc<dyn Memos>,
        instance_id: &str,
        lookup: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Option<Arc<Self>>, ConfigError> {
        let vars = Vars(lookup);
        let Some(target) = vars.target(Signal::Metrics)? else { return Ok(None) };
        // Machines that were cloned from one image share their id.
        let resource = vars.resource(&[(INSTANCE_KEY, &format!("{}/{instance_id}", sources.host_name))])?;
        let interval = vars.export_interval()?;
        let address = target.address();
        let transport = Transport::new(target)?;

        let this_step = sources.clock.now().floor(sources.step_ms);
        let remembered = |key| memos.memo(key).and_then(|text| text.parse().ok()).map(Timestamp);
        let [cursor, began] = [CURSOR_MEMO, BEGAN_MEMO].map(|key| remembered(key).unwrap_or(this_step));
        let left_at = memos.memo(LEFT_MEMO).unwrap_or_default();
        let left_at = left_at.split(',').filter_map(|text| text.parse().ok().map(Timestamp)).collect();
        memos.set_memo(BEGAN_MEMO, began.0.to_string());
        memos.set_memo(CURSOR_MEMO, cursor.0.to_string());

        let progress = Arc::new(Progress::new(address, sources.clock.clone(), cursor));
        let (stop, stop_signal) = watch::channel(false);
        let stop_signal = StopSignal(stop_signal);
        let sender = Sender {
            transport,
            resource,
            host: Attributes::of_host(&sources),
            interval,
            progress: progress.clone(),
            stop: stop_signal.clone(),
            pauses: 0,
        };
        let mut worker = Worker {
            horizon: Horizon::new(sources.clock.clone(), cursor, left_at),
            backlog: Backlog::new(sources, began.min(this_step), cursor),
            delivery: Delivery::new(sender),
            progress: progress.clone(),
            memos,
        };
        let runtime = runtime()?;
        let work = move || {
            runtime.block_on(worker.run(interval, stop_signal));
            // A name lookup may still hang.
            runtime.shutdown_background();
        };
        let thread = (std::thread::Builder::new().name("otlp".into()).spawn(work))
            .map_err(|error| ConfigError(format!("cannot start the OTLP export: {error}")))?;
        Ok(Some(Arc::new(Self { progress, stop, thread: Mutex::new(Some(thread)) })))
    }

    /// Sends the steps that have ended, for a second at most, and lets go of the sources.
    pub fn stop(&self) {
        self.stop.send_replace(true);
        if self.thread.lock().take().is_some_and(|thread| thread.join().is_err()) {
            self.progress.fail("the export's thread ended in a panic".into());
        }
    }
}

impl Health for Exporter {
    fn sources(&self) -> Vec<SourceHealth> {
        self.progress.sources()
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        self.progress.figures()
    }
}

struct Worker {
    horizon: Horizon,
    backlog: Backlog,
    delivery: Delivery,
    progress: Arc<Progress>,
    memos: Arc<dyn Memos>,
}

impl Worker {
    async fn run(&mut self, interval: Duration, mut stop: StopSignal) {
        let mut deadline = stop.clone();
        let rounds = async {
            loop {
                self.catch_up(SETTLE_MS).await?;
                if stop.sleep(interval).await.is_err() {
                    return self.catch_up(0).await;
                }
            }
        };
        tokio::select! {
            _ = rounds => {}
            () = async { deadline.wait().await; tokio::time::sleep(STOP_GRACE).await } => {}
        }
    }

    async fn catch_up(&mut self, settle_ms: i64) -> Result<(), Stopped> {
        loop {
            let view = self.horizon.look(self.progress.cursor());
            if let Some(why) = view.held_because {
                self.progress.fail(why);
            }
            if let Some(stepped_at) = view.stepped_at {
                self.backlog.watch_from(stepped_at);
            }
            self.progress.skip(view.abandoned_ms, "the clock stepped, and export goes on from its new time");
            if let Some(cursor) = view.new_cursor {
                let left_at: Vec<String> = self.horizon.left_at.iter().map(|at| at.0.to_string()).collect();
                self.memos.set_memo(LEFT_MEMO, left_at.join(","));
                let cursor = self.backlog.restart_at(cursor);
                self.move_cursor(cursor);
            }
            let refused = self.progress.refused_points();
            let stretch = match self.backlog.next(view.until - settle_ms, refused) {
                Ok(Some(stretch)) => stretch,
                Ok(None) => return Ok(()),
                Err(error) => {
                    self.progress.fail(format!("history cannot be read: {error}"));
                    return Ok(());
                }
            };
            self.progress.skip(stretch.expired_ms, "samples expired before they could be exported");
            self.progress.skip(stretch.damaged_ms, "a part of the store is damaged; `gpulore check` says which");
            let mut rest = &stretch.points[..];
            while !rest.is_empty() {
                let (done, left) = rest.split_at(self.delivery.deliver_some(rest, &mut self.horizon).await?);
                rest = left;
                if let Some(whole_until) = self.backlog.whole_steps_until(done, left) {
                    self.move_cursor(whole_until);
                }
            }
            self.move_cursor(stretch.end);
            // A stretch without points awaits nothing, and a stop must get its turn.
            tokio::task::yield_now().await;
        }
    }

    fn move_cursor(&self, cursor: Timestamp) {
        self.memos.set_memo(CURSOR_MEMO, cursor.0.to_string());
        self.progress.move_cursor(cursor);
    }
}
