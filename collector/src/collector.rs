//! The collector as its owner sees it. It starts the threads, answers from what they have reported, and stops them.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use gpulore_model::time::SECOND_MS;
use gpulore_model::{
    Allocations, Clock, DriverState, Gpu, GpuKey, Health, JobEnd, JobKey, Live, LiveGpu, Memos, Metric, Process,
    ReadError, Sink, Snapshot, SourceHealth, Vitals,
};
use parking_lot::Mutex;

use crate::allocations::{AllocationSettings, Schedulers};
use crate::context::Context;
use crate::events::accept_links;
use crate::host::Host;
use crate::jobs::{Accounts, RunClaim};
use crate::kernel_log::KernelLog;
use crate::nvml::NvmlDriver;
use crate::outlet::Outlet;
use crate::owner::Resolver;
use crate::poll;
use crate::power::PowerStates;
use crate::settings::Settings;
use crate::source::Polled;
use crate::state::{self, Machine, Tracker};
use crate::watchdog::Watchdog;

const PAUSE_WAIT: Duration = Duration::from_secs(5);
/// How long stopping waits for a thread that may be stuck.
const STOP_WAIT: Duration = Duration::from_secs(1);
const HURRIED_STOP_WAIT: Duration = Duration::from_millis(100);
/// How long the end of a run waits to be recorded.
const ACCOUNT_WAIT: Duration = Duration::from_secs(2);
/// And before that, for the kernel log's last lines.
const KERNEL_LOG_WAIT: Duration = Duration::from_millis(50);
/// And for the next process list, if it has failed on a GPU that is this full.
const LIST_WAIT: Duration = Duration::from_millis(1500);
const NEARLY_FULL_SHARE: f64 = 0.95;
/// How long the first answer waits for the other sources, once the GPUs have been read.
const FIRST_POLL_WAIT: Duration = Duration::from_secs(2);

/// Samples this machine's GPUs through NVML until it is stopped or dropped. No method of it calls the driver.
pub struct Collector {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    resolver: Arc<Resolver>,
    kernel_log: Arc<Polled>,
    host: Arc<Polled>,
    /// `None` where processes are hidden, or nothing is recorded.
    accounts: Option<Arc<Polled>>,
    schedulers: OnceLock<Arc<Polled>>,
    allocations: Arc<Mutex<Allocations>>,
    power_states: OnceLock<Arc<Polled>>,
    watchdog: Arc<Polled>,
    first_polls_due: OnceLock<Instant>,
    is_hurried: AtomicBool,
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
        let keeps_accounts = outlet.is_open() && !settings.access.hide_processes;
        let context = Arc::new(Context::new(settings, outlet, clock));
        let tracker = Arc::new(Tracker::new(context.clone(), known));
        let resolver = Arc::new(Resolver::new(context.clone()));
        // First, since it accounts for the time since the last collector stopped.
        let watchdog = Polled::start(Watchdog::new(context.clone(), tracker.clone()));
        poll::start(NvmlDriver::new(context.clone()), context.clone(), tracker.clone(), resolver.clone());
        Arc::new(Self {
            kernel_log: Polled::start(KernelLog::new(context.clone(), tracker.clone())),
            host: Polled::start(Host::new(context.clone())),
            accounts: keeps_accounts.then(|| Polled::start(Accounts::new(context.clone(), tracker.clone()))),
            schedulers: OnceLock::new(),
            allocations: Arc::default(),
            context,
            tracker,
            resolver,
            power_states: OnceLock::new(),
            watchdog,
            first_polls_due: OnceLock::new(),
            is_hurried: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        })
    }

    /// From now on, lets go of NVML while the GPUs are idle and may suspend, and watches them through `sys_root`.
    pub fn let_gpus_sleep(&self, sys_root: PathBuf) {
        self.power_states
            .get_or_init(|| Polled::start(PowerStates::new(self.context.clone(), self.tracker.clone(), sys_root)));
    }

    /// Begins to read allocations from the sources that `settings` name, if they name any. Only the first call counts.
    pub fn watch_allocations(&self, settings: AllocationSettings) {
        if settings.names_a_source() && !self.context.settings.access.hide_processes {
            self.schedulers.get_or_init(|| {
                let Self { context, tracker, resolver, allocations, .. } = self;
                Polled::start(Schedulers::new(
                    settings,
                    context.clone(),
                    tracker.clone(),
                    resolver.clone(),
                    allocations.clone(),
                ))
            });
        }
    }

    /// Labels the descendants of the parent of `pid`, or ends that run. `pid` and `uid` are the caller's, as the kernel
    /// gives them. A claim may be repeated.
    pub fn claim_run(&self, pid: u32, uid: u32, claim: RunClaim) -> Result<JobKey, String> {
        let accounts = self.accounts.as_ref().ok_or("this collector keeps no jobs")?;
        let has_failed = claim.end.as_ref().is_some_and(|end| end.end != JobEnd::Exited { code: 0 });
        let user = self.resolver.user_name(uid);
        let job =
            self.context.runs.claim(&self.context.settings.proc_root, self.context.now(), pid, uid, user, claim)?;
        if has_failed {
            self.await_exit_from_full_gpus(&job);
            self.kernel_log.poll_now(Instant::now() + KERNEL_LOG_WAIT);
        }
        accounts.poll_now(Instant::now() + ACCOUNT_WAIT);
        Ok(job)
    }

    /// That a job ran out of a GPU's memory shows only in the first readings without it.
    fn await_exit_from_full_gpus(&self, job: &JobKey) {
        let fills = |gpu: &LiveGpu| {
            let mib = |metric| gpu.reading.as_ref().and_then(|reading| reading.values.get(&metric).copied());
            // The list may be older than the reading, in which the memory is free again.
            let listed: f64 = gpu.processes.iter().flatten().filter_map(|row| row.memory_mib).map(f64::from).sum();
            let used = listed.max(mib(Metric::MemoryUsed).unwrap_or_default());
            let taken = used + mib(Metric::MemoryReserved).unwrap_or_default();
            mib(Metric::MemoryTotal).is_some_and(|total| taken >= NEARLY_FULL_SHARE * total)
        };
        let has_it = |gpu: &&LiveGpu| gpu.processes.iter().flatten().any(|row| row.process.job() == *job);
        let gpus = || self.tracker.read(state::snapshot).unwrap_or_default().gpus;
        if gpus().iter().filter(has_it).any(fills) {
            let deadline = Instant::now() + LIST_WAIT;
            while Instant::now() < deadline && gpus().iter().any(|gpu| has_it(&gpu)) {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    }

    /// For a process that is about to exit: from now on, neither answers nor [`Collector::stop`] wait for the driver.
    pub fn hurry(&self) {
        self.is_hurried.store(true, Ordering::SeqCst);
    }

    fn is_hurried(&self) -> bool {
        self.is_hurried.load(Ordering::SeqCst)
    }

    fn polled(&self) -> impl Iterator<Item = &Arc<Polled>> {
        [&self.kernel_log, &self.host]
            .into_iter()
            .chain(&self.accounts)
            .chain(self.schedulers.get())
            .chain(self.power_states.get())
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
            self.tracker.await_release(if self.is_hurried() { HURRIED_STOP_WAIT } else { STOP_WAIT });
            let deadline = Instant::now() + STOP_WAIT;
            for source in self.polled().chain([&self.watchdog]) {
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

    /// `false` if it is in a hurry, and they have not come.
    fn await_first_readings(&self) -> bool {
        let is_settled = self.tracker.await_settled_unless(|| self.is_hurried());
        for source in self.polled().filter(|_| is_settled) {
            source.await_first_poll(self.first_polls_due());
        }
        is_settled
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Live for Collector {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        if !self.await_first_readings() {
            return Err(ReadError::Unavailable(state::FIRST_READING.into()));
        }
        self.tracker.read(state::snapshot)
    }

    fn driver(&self) -> DriverState {
        self.await_first_readings();
        self.tracker.read(Machine::driver_state)
    }

    fn vitals(&self, process: &Process) -> Vitals {
        self.context.holders.vitals(process)
    }

    fn allocations(&self) -> Allocations {
        self.await_first_readings();
        self.allocations.lock().clone()
    }
}

impl Health for Collector {
    fn sources(&self) -> Vec<SourceHealth> {
        let mut sources = self.tracker.read(|machine| state::sources(machine, self.context.in_host_pid_namespace));
        sources.extend(self.polled().map(|source| source.health()));
        sources.extend(self.resolver.health());
        sources
    }

    fn not_ready(&self) -> Option<String> {
        self.tracker.read(state::not_ready).or_else(|| {
            let now = Instant::now();
            let waits = now < self.first_polls_due() && !self.polled().all(|source| source.await_first_poll(now));
            waits.then(|| state::FIRST_READING.into())
        })
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        self.tracker.read(state::figures)
    }
}
