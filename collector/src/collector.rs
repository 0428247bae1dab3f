//! The collector as its owner sees it. It starts the threads, answers from what they have reported, and stops them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use gpulore_model::time::SECOND_MS;
use gpulore_model::{Clock, DriverState, Gpu, GpuKey, Health, Live, Memos, ReadError, Sink, Snapshot, SourceHealth};

use crate::context::Context;
use crate::events::accept_links;
use crate::host::Host;
use crate::kernel_log::KernelLog;
use crate::nvml::NvmlDriver;
use crate::outlet::Outlet;
use crate::owner::Resolver;
use crate::poll;
use crate::settings::Settings;
use crate::source::Polled;
use crate::state::{self, Machine, Tracker};
use crate::watchdog::Watchdog;

const PAUSE_WAIT: Duration = Duration::from_secs(5);
/// How long stopping waits for a thread that may be stuck.
const STOP_WAIT: Duration = Duration::from_secs(1);
/// How long the first answer waits for the other sources, once the GPUs have been read.
const FIRST_POLL_WAIT: Duration = Duration::from_secs(2);

/// Samples this machine's GPUs through NVML until it is stopped or dropped. No method of it calls the driver.
pub struct Collector {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    resolver: Arc<Resolver>,
    sources: Vec<Arc<Polled>>,
    watchdog: Arc<Polled>,
    first_polls_due: OnceLock<Instant>,
    is_stopped: AtomicBool,
}

impl Collector {
    /// Returns at once. `known` is the store's inventory, by which a missing GPU is noticed.
    ///
    /// The first [`Live::snapshot`] waits a few seconds at most, until every GPU's first full reading and the kernel
    /// log's backlog are in `sink`.
    pub fn start(
        settings: Settings,
        known: Vec<Gpu>,
        sink: Arc<dyn Sink>,
        memos: Arc<dyn Memos>,
        clock: Arc<dyn Clock>,
    ) -> Arc<Self> {
        Self::launch(settings, known, Outlet::to(sink, memos), clock)
    }

    /// For a command without an owner: it gives live readings, and records nothing.
    pub fn read_once(settings: Settings, known: Vec<Gpu>, clock: Arc<dyn Clock>) -> Arc<Self> {
        Self::launch(Settings { interval_ms: SECOND_MS, ..settings }, known, Outlet::default(), clock)
    }

    fn launch(mut settings: Settings, known: Vec<Gpu>, outlet: Outlet, clock: Arc<dyn Clock>) -> Arc<Self> {
        settings.interval_ms = settings.interval_ms.max(1);
        let context = Arc::new(Context::new(settings, outlet, clock));
        let tracker = Arc::new(Tracker::new(context.clone(), known));
        let resolver = Arc::new(Resolver::new(context.clone()));
        // First, since it accounts for the time since the last collector stopped.
        let watchdog = Polled::start(Watchdog::new(context.clone(), tracker.clone()));
        poll::start(NvmlDriver::new(context.clone()), context.clone(), tracker.clone(), resolver.clone());
        let sources = vec![
            Polled::start(KernelLog::new(context.clone(), tracker.clone())),
            Polled::start(Host::new(context.clone())),
        ];
        Arc::new(Self {
            context,
            tracker,
            resolver,
            sources,
            watchdog,
            first_polls_due: OnceLock::new(),
            is_stopped: AtomicBool::new(false),
        })
    }

    /// Lets go of NVML for `for_ms`, and returns once it has. If it cannot, recording goes on.
    pub fn pause(&self, for_ms: i64) -> Result<(), String> {
        self.tracker.update(|machine| machine.pause(Duration::from_millis(for_ms.max(0) as u64)));
        if self.tracker.await_release(PAUSE_WAIT) {
            return Ok(());
        }
        self.resume();
        Err("a call into the NVIDIA driver has not returned, so gpulore cannot let go of it. Stop gpulore instead"
            .into())
    }

    pub fn resume(&self) {
        self.tracker.update(Machine::resume);
    }

    /// Stops expecting a GPU that has been removed.
    pub fn forget(&self, uuid: &str) -> Result<(), String> {
        self.tracker.await_settled();
        self.tracker.update(|machine| machine.forget(uuid))
    }

    /// Takes a GPU's PCIe link and NVLinks as they are now for its best, after they were changed on purpose.
    pub fn forget_links(&self, uuid: &str) {
        let Context { outlet, events, clock, .. } = &*self.context;
        accept_links(outlet, &mut events.lock(), &GpuKey::local(uuid), clock.now());
    }

    /// Ends open episodes. Once it returns, nothing more is recorded and the sink is no longer held.
    pub fn stop(&self) {
        if !self.is_stopped.swap(true, Ordering::SeqCst) {
            self.tracker.update(Machine::stop);
            self.tracker.await_release(STOP_WAIT);
            let deadline = Instant::now() + STOP_WAIT;
            for source in self.sources.iter().chain([&self.watchdog]) {
                source.stop(deadline);
            }
            self.context.events.lock().close(self.context.clock.now());
        }
        self.context.outlet.close();
    }

    /// When to stop waiting for the sources' first polls. It is set once the GPUs have been read.
    fn first_polls_due(&self) -> Instant {
        *self.first_polls_due.get_or_init(|| Instant::now() + FIRST_POLL_WAIT)
    }

    fn await_first_readings(&self) {
        self.tracker.await_settled();
        for source in &self.sources {
            source.await_first_poll(self.first_polls_due());
        }
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Live for Collector {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        self.await_first_readings();
        self.tracker.read(state::snapshot)
    }

    fn driver(&self) -> DriverState {
        self.await_first_readings();
        self.tracker.read(Machine::driver_state)
    }
}

impl Health for Collector {
    fn sources(&self) -> Vec<SourceHealth> {
        let mut sources = self.tracker.read(|machine| state::sources(machine, self.context.in_host_pid_namespace));
        sources.extend(self.sources.iter().map(|source| source.health()));
        sources.extend(self.resolver.health());
        sources
    }

    fn not_ready(&self) -> Option<String> {
        self.tracker.read(state::not_ready).or_else(|| {
            let now = Instant::now();
            let waits = now < self.first_polls_due() && !self.sources.iter().all(|source| source.await_first_poll(now));
            waits.then(|| state::FIRST_READING.into())
        })
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        self.tracker.read(state::figures)
    }
}
