//! The threads: one for each target, so that a dead one holds up no other, and one that follows the file of targets.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpulore_model::{Action, Clock, Episode, FindingKind, Health, History, Memos, Severity, SourceHealth, Timestamp};
use parking_lot::Mutex;
use url::Url;

use crate::alert::{Origin, Realness};
use crate::body::body;
use crate::finding::Finding;
use crate::ledger::Ledger;
use crate::sender::{Context, Sender, State};
use crate::target::{Target, TargetFile};
use crate::transport::{TIMEOUT, post};

const TURN_EVERY: Duration = Duration::from_secs(1);
const READ_FILE_EVERY: Duration = Duration::from_secs(2);
/// How long a stop waits for requests in flight, so that their messages are not sent again after the restart.
const STOP_WITHIN: Duration = Duration::from_secs(3);
const TEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    pub file: PathBuf,
    pub host_name: String,
    pub least_severity: Severity,
    pub public_url: Option<Url>,
    pub simulated: bool,
    pub hides_processes: bool,
}

impl Settings {
    pub fn new(file: PathBuf, host_name: String) -> Self {
        Self {
            file,
            host_name,
            least_severity: Severity::Warning,
            public_url: None,
            simulated: false,
            hides_processes: false,
        }
    }

    fn origin(&self, realness: Realness) -> Origin {
        Origin { host: self.host_name.clone(), public_url: self.public_url.clone(), realness }
    }
}

pub struct Sources {
    /// It shows only what may leave the machine.
    pub history: Arc<dyn History>,
    /// Keeps the ledgers. A message is repeated after a crash unless its memo was durable by then.
    pub memos: Arc<dyn Memos>,
    pub clock: Arc<dyn Clock>,
}

pub struct Notifier {
    file: PathBuf,
    history: Arc<dyn History>,
    context: Context,
    /// By their targets' ids. `None` once stopped.
    workers: Mutex<Option<BTreeMap<String, Worker>>>,
    file_problem: Mutex<Option<String>>,
}

struct Worker {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
}

struct Shared {
    /// Its line and its password may change.
    target: Mutex<Target>,
    state: Mutex<State>,
    is_stopped: AtomicBool,
}

impl Notifier {
    pub fn start(settings: &Settings, sources: Sources) -> std::io::Result<Arc<Self>> {
        let context = Context {
            origin: settings.origin(if settings.simulated { Realness::Simulated } else { Realness::Observed }),
            least_severity: settings.least_severity,
            hides_processes: settings.hides_processes,
            memos: sources.memos,
            clock: sources.clock,
        };
        let notifier = Arc::new(Self {
            file: settings.file.clone(),
            history: sources.history,
            context,
            workers: Mutex::new(Some(BTreeMap::new())),
            file_problem: Mutex::default(),
        });
        notifier.follow_file();
        let watched = Arc::downgrade(&notifier);
        thread::Builder::new().name("notify-file".into()).spawn(move || watch(&watched))?;
        Ok(notifier)
    }

    pub fn stop(&self) {
        let workers = self.workers.lock().take().unwrap_or_default();
        workers.values().for_each(Worker::stop);
        let deadline = Instant::now() + STOP_WITHIN;
        while workers.values().any(|worker| !worker.thread.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn follow_file(&self) {
        let problem = match TargetFile::read(&self.file) {
            Ok(file) => self.adopt(&file).err().or(file.problem),
            Err(why) => Some(why),
        };
        let earlier = std::mem::replace(&mut *self.file_problem.lock(), problem.clone());
        if let Some(problem) = problem.filter(|problem| Some(problem) != earlier.as_ref()) {
            tracing::warn!("--notify-file: {problem}");
        }
    }

    fn adopt(&self, file: &TargetFile) -> Result<(), String> {
        let mut workers = self.workers.lock();
        let Some(workers) = workers.as_mut() else { return Ok(()) };
        // A line that has been mistyped is no sign that its target is unwanted.
        if file.problem.is_none() {
            let is_gone = |id: &String, _: &mut Worker| file.targets.iter().all(|target| target.id() != *id);
            workers.extract_if(.., is_gone).for_each(|(_, worker)| worker.stop());
        }
        for target in &file.targets {
            match workers.get(&target.id()) {
                Some(worker) => *worker.shared.target.lock() = target.clone(),
                None => _ = workers.insert(target.id(), self.spawn(target)?),
            }
        }
        Ok(())
    }

    fn spawn(&self, target: &Target) -> Result<Worker, String> {
        let shared =
            Arc::new(Shared { target: target.clone().into(), state: Mutex::default(), is_stopped: false.into() });
        let sender = Sender::new(target, self.context.clone());
        let own = shared.clone();
        let history = self.history.clone();
        let thread = thread::Builder::new().name("notify".into()).spawn(move || send(sender, &own, history.as_ref()));
        Ok(Worker { shared, thread: thread.map_err(|error| format!("cannot start a thread for {target}: {error}"))? })
    }
}

fn watch(notifier: &Weak<Notifier>) {
    loop {
        thread::sleep(READ_FILE_EVERY);
        let Some(notifier) = notifier.upgrade().filter(|notifier| notifier.workers.lock().is_some()) else { return };
        notifier.follow_file();
    }
}

fn send(mut sender: Sender, shared: &Shared, history: &dyn History) {
    while !shared.is_stopped.load(Ordering::Relaxed) {
        // A store that cannot be read says so in its own row of the status, and is read again at the next turn.
        if let Ok(findings) = Finding::read_all(history, sender.horizon()) {
            let target = shared.target.lock().clone();
            sender.take_turn(&target, findings, |body| post(&target, body, TIMEOUT));
            *shared.state.lock() = sender.state.clone();
        }
        thread::park_timeout(TURN_EVERY);
    }
}

impl Worker {
    fn stop(&self) {
        self.shared.is_stopped.store(true, Ordering::Relaxed);
        self.thread.thread().unpark();
    }
}

impl Health for Notifier {
    fn sources(&self) -> Vec<SourceHealth> {
        let workers = self.workers.lock();
        let of_target = |worker: &Worker| worker.shared.state.lock().health(&worker.shared.target.lock());
        let of_file = self.file_problem.lock().clone().map(|problem| SourceHealth::new("notify_file", false, problem));
        workers.iter().flat_map(BTreeMap::values).map(of_target).chain(of_file).collect()
    }
}

/// Sends `target` one message that is labelled as a test. The error holds no part of the URL.
pub fn send_test(target: &Target, settings: &Settings, now: Timestamp) -> Result<(), String> {
    let episode = Episode {
        id: "test".into(),
        gpu: None,
        // `Realness::Test` replaces it wherever it would show.
        kind: FindingKind::GpuLost,
        variant: format!("test at {now}"),
        since: now,
        ended_at: Some(now),
        severity: settings.least_severity,
        action: Action::None,
        hardware: false,
        process: None,
        tells_of_processes: false,
        summary: "This is a test, sent by gpulore notify-test. No GPU is concerned.".into(),
        evidence: Vec::new(),
        advice: "Nothing.".into(),
    };
    let mut ledger = Ledger::new(now);
    let troubles = ledger.review(vec![Finding { episode, gpu: None }], Severity::Info, now);
    let body = body(target, &ledger.news(&troubles, now), &settings.origin(Realness::Test), now);
    post(target, &body.ok_or("there was nothing to send")?, TEST_TIMEOUT).map_err(|failure| failure.why)
}
