//! The parts, wired together: a source, the store, the questions and the export.

mod operations;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use gpulore_api::Service;
use gpulore_collector::{AllocationSettings, Collector};
use gpulore_demo::Demo;
use gpulore_fleet::{Fleet, FleetSchema, FleetSettings};
use gpulore_model::{
    Access, Allocations, Deadline, Gpu, Health, Hints, History, Live, Process, ReadError, Snapshot, SystemClock, Vitals,
};
use gpulore_notify::Notifier;
use gpulore_otlp::{Exporter, Exposition, Sources};
use gpulore_query::{Answerer, Call, Engine, Entry, Error, ErrorKind, Evaluator, Recording, Tools};
use gpulore_store::{Loss, Mode, Options, Store};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::audit::Audit;
use crate::evaluation::Evaluation;
pub use crate::settings::Role;
use crate::settings::{Settings, own_slurm_job};
use crate::{logging, place};

pub fn store_options(settings: &Settings, role: Role) -> Options {
    let recording = &settings.recording;
    let mut options = Options::new(&recording.host_name(), Arc::new(SystemClock));
    options.flush_interval_ms = recording.flush_interval_ms;
    options.retention_ms = recording.retention_ms;
    options.summary_retention_ms = recording.summary_retention_ms;
    options.max_bytes = recording.max_bytes;
    options.mode = match role {
        Role::Serve | Role::Mcp | Role::Quiet => Mode::Record,
        Role::Change => Mode::Amend,
        // The demo catches up with the present before it answers.
        Role::OneCommand if !settings.source.demo => Mode::Read,
        Role::OneCommand | Role::HealthCheck => Mode::Append,
    };
    options
}

enum Source {
    Gpus(Arc<Collector>),
    Demo(Arc<Demo>),
    None,
}

pub struct Recorder {
    engine: Engine,
    role: Role,
    audit: Audit,
    source: Source,
    /// `None` for a fleet.
    store: Option<Arc<Store>>,
    exporter: Option<Arc<Exporter>>,
    exposition: Option<Exposition>,
    evaluation: Option<Evaluation>,
    notifier: Option<Arc<Notifier>>,
    /// What the latest backups lack, by the ids that their callers gave them.
    backup_losses: Mutex<VecDeque<(String, Vec<Loss>)>>,
    paused_until: Mutex<Option<Instant>>,
    /// Read for the length of a question, so that closing lets it finish and sends later ones to the next owner.
    is_open: RwLock<bool>,
}

impl Recorder {
    pub fn open(settings: &Settings, dir: &Path, role: Role) -> anyhow::Result<Self> {
        let audit = Audit::new(settings, role)?;
        Self::start(settings, role, audit, Store::open(dir, store_options(settings, role))?)
    }

    /// Closes this recorder, whose store is displaced, and starts one on the store that is there now. If that cannot
    /// be opened, this one goes on.
    pub fn hand_over(&self, settings: &Settings) -> anyhow::Result<Self> {
        let displaced = self.store.as_ref().context("there is no store")?;
        let audit = Audit::new(settings, self.role)?;
        let store = displaced.open_successor()?;
        let _ = self.close();
        store.take_over(displaced);
        Self::start(settings, self.role, audit, store)
    }

    fn start(settings: &Settings, role: Role, audit: Audit, store: Arc<Store>) -> anyhow::Result<Self> {
        let recording = &settings.recording;
        let mut engine = Engine::new(store.clone(), Arc::new(SystemClock));
        engine.policy = settings.access.policy();
        engine.simulated = settings.source.demo;
        engine.recording = match role {
            Role::Serve => Recording::Service { interval_ms: recording.interval_ms },
            Role::Mcp | Role::Quiet => Recording::Session { interval_ms: recording.interval_ms },
            Role::OneCommand | Role::Change | Role::HealthCheck => Recording::Off,
        };
        let source = start_source(settings, role, &store, &mut engine)?;
        engine.host_name = Some(recording.host_name());
        if role.records() {
            let evaluator = Arc::new(Evaluator::new(engine.machine(&Access::default()), store.clone()));
            engine.health.push(evaluator.clone());
            engine.evaluator = Some(evaluator);
        }
        engine.health.push(store.clone());
        let mut recorder = Self {
            engine,
            role,
            audit,
            source,
            store: Some(store.clone()),
            exporter: None,
            exposition: None,
            evaluation: None,
            notifier: None,
            backup_losses: Mutex::default(),
            paused_until: Mutex::default(),
            is_open: true.into(),
        };
        if role.stays() {
            store.start_background();
            recorder.evaluation = recorder.engine.evaluator.clone().map(Evaluation::start).transpose()?;
            recorder.engine.health.push(Arc::new(logging::LogHealth));
            recorder.start_notifier(settings, store.clone()).inspect_err(|_| drop(recorder.close()))?;
            recorder.start_export(settings, store).inspect_err(|_| drop(recorder.close()))?;
        }
        Ok(recorder)
    }

    pub fn of_fleet(settings: &Settings, url: &str, role: Role) -> anyhow::Result<Self> {
        let fleet = settings.fleet.clone();
        let clock = Arc::new(SystemClock);
        let fleet_settings = FleetSettings {
            url: url.into(),
            token_file: fleet.fleet_token_file,
            basic_auth_file: fleet.fleet_basic_auth_file,
            tenant: fleet.fleet_tenant,
            ca_file: fleet.fleet_ca_file,
            timeout_ms: fleet.fleet_timeout_ms,
            stale_after_ms: fleet.fleet_stale_after_ms,
            step_ms: settings.recording.otlp_step_ms,
        };
        let schema = match fleet.fleet_schema.as_str() {
            "gpulore" => FleetSchema::Gpulore,
            "dcgm" => FleetSchema::Dcgm,
            _ => FleetSchema::Auto,
        };
        let fleet = Fleet::with_schema(fleet_settings, schema, clock.clone())?;
        let mut engine = Engine::new(fleet.clone(), clock);
        (engine.live, engine.recording, engine.policy) = (fleet.clone(), Recording::Fleet, settings.access.policy());
        engine.health.push(fleet);
        engine.health.push(Arc::new(logging::LogHealth));
        let audit = Audit::new(settings, role)?;
        Ok(Self {
            engine,
            role,
            audit,
            source: Source::None,
            store: None,
            exporter: None,
            exposition: None,
            evaluation: None,
            notifier: None,
            backup_losses: Mutex::default(),
            paused_until: Mutex::default(),
            is_open: true.into(),
        })
    }

    fn start_notifier(&mut self, settings: &Settings, store: Arc<Store>) -> std::io::Result<()> {
        self.notifier = settings.notify.start(settings.recording.host_name(), &self.engine, store)?;
        self.engine.health.extend(self.notifier.clone().map(|notifier| notifier as Arc<dyn Health>));
        Ok(())
    }

    fn start_export(&mut self, settings: &Settings, store: Arc<Store>) -> anyhow::Result<()> {
        let sources = Sources {
            history: self.engine.visible_history(),
            live: self.engine.visible_live(),
            findings: Arc::new(|_| Ok(Vec::new())),
            clock: self.engine.clock.clone(),
            host_name: settings.recording.host_name(),
            step_ms: settings.recording.otlp_step_ms,
            simulated: self.engine.simulated,
        };
        self.exporter = Exporter::from_env(sources.clone(), store, &place::machine_id())?;
        self.engine.health.extend(self.exporter.clone().map(|exporter| exporter as Arc<dyn Health>));
        self.exposition = Some(Exposition::new(sources, self.engine.health.clone()));
        Ok(())
    }

    /// Stops recording and makes everything durable. Doing so twice does nothing.
    pub fn close(&self) -> anyhow::Result<()> {
        if let Some(mut is_open) = self.is_open.try_write_for(Duration::from_secs(2))
            && !std::mem::take(&mut *is_open)
        {
            return Ok(());
        }
        let stop_source = || match &self.source {
            Source::Gpus(collector) => collector.stop(),
            Source::Demo(demo) => demo.stop(),
            Source::None => {}
        };
        match &self.evaluation {
            Some(evaluation) => evaluation.stop(stop_source),
            None => stop_source(),
        }
        if let Some(notifier) = &self.notifier {
            notifier.stop();
        }
        self.exporter.iter().for_each(|exporter| exporter.stop());
        self.store.iter().try_for_each(|store| store.close()).context("the newest samples could not be stored")
    }

    /// Whether its store has been deleted, moved or replaced.
    pub fn is_displaced(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.is_displaced())
    }

    pub fn is_paused(&self) -> bool {
        self.paused_until.lock().is_some_and(|until| Instant::now() < until)
    }

    pub fn stranded_samples(&self) -> u64 {
        self.store.as_ref().map_or(0, |store| store.stranded_samples())
    }

    /// For a process that is about to exit.
    pub fn hurry(&self) {
        if let Source::Gpus(collector) = &self.source {
            collector.hurry();
        }
    }

    fn stay_open(&self) -> Result<RwLockReadGuard<'_, bool>, Error> {
        let is_open = Some(self.is_open.read()).filter(|is_open| **is_open);
        is_open.ok_or_else(|| Error::new(ErrorKind::Unreachable, "gpulore is shutting down; ask again"))
    }
}

fn inventory(history: &dyn History) -> Result<Vec<Gpu>, ReadError> {
    history.querier(&Hints::default(), &Deadline::NEVER)?.gpus()
}

/// Starts what `role` calls for, and makes it the engine's present.
fn start_source(settings: &Settings, role: Role, store: &Arc<Store>, engine: &mut Engine) -> anyhow::Result<Source> {
    let recording = &settings.recording;
    let clock = engine.clock.clone();
    if settings.source.demo {
        let mut import = store.import()?.backfill();
        let recorded_until = store.querier(&Hints::default(), &Deadline::NEVER)?.extent()?.newest_sample_at;
        Demo::backfill(recorded_until, clock.now(), &mut |record| import.add(record).map_err(std::io::Error::other))?;
        import.publish()?;
        let demo = Demo::start(recording.host_name(), recording.interval_ms, store.clone(), clock);
        engine.live = demo.clone();
        engine.health.push(demo.clone());
        return Ok(Source::Demo(demo));
    }
    // Each Slurm job may see other GPUs, and those of the last one are not missing.
    let sees_only_some = role == Role::Quiet && own_slurm_job().is_some();
    let known = if sees_only_some { Vec::new() } else { inventory(store.as_ref())? };
    let collector_settings = gpulore_collector::Settings {
        host_name: recording.host_name(),
        interval_ms: recording.interval_ms,
        nvml_lib: recording.nvml_lib.clone(),
        proc_root: recording.proc_root.clone(),
        kernel_log: recording.kernel_log.clone(),
        pod_log_dir: recording.pod_log_dir.clone(),
        access: engine.policy.access.clone(),
    };
    let allocations = AllocationSettings {
        dir: recording.allocation_dir.clone(),
        max_age_ms: recording.allocation_max_age_ms,
        pod_resources_socket: recording.pod_resources_socket.clone(),
    };
    if !role.records() {
        engine.live = Arc::new(OnDemand(LazyLock::new(move || {
            let collector = Collector::read_once(collector_settings, known, clock);
            collector.watch_allocations(allocations);
            collector
        })));
        return Ok(Source::None);
    }
    let collector = Collector::start(collector_settings, known, store.clone(), store.clone(), clock);
    collector.watch_allocations(allocations);
    if recording.lets_gpus_sleep() {
        collector.let_gpus_sleep(recording.sys_root.clone());
    }
    engine.live = collector.clone();
    engine.health.push(collector.clone());
    Ok(Source::Gpus(collector))
}

/// Loads the driver only if a live question is asked.
struct OnDemand<F>(LazyLock<Arc<Collector>, F>);

impl<F: FnOnce() -> Arc<Collector> + Send> Live for OnDemand<F> {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        self.0.snapshot()
    }

    fn vitals(&self, process: &Process) -> Vitals {
        self.0.vitals(process)
    }

    fn allocations(&self) -> Allocations {
        self.0.allocations()
    }
}

impl Answerer for Recorder {
    fn tools(&self) -> Tools {
        self.engine.tools()
    }

    fn ask(&self, question: &'static Entry, call: &Call) -> Result<String, Error> {
        let _open = self.stay_open()?;
        self.audit.question(question, call, || self.engine.ask(question, call))
    }
}

impl Service for Recorder {
    fn is_lasting(&self) -> bool {
        self.role == Role::Serve
    }

    fn not_ready(&self) -> Option<String> {
        self.engine.not_ready()
    }

    fn health(&self, call: &Call) -> Result<(bool, String), Error> {
        if let Some(evaluator) = &self.engine.evaluator {
            evaluator.poll();
        }
        let fitness = self.engine.fitness(call)?;
        Ok((fitness.healthy, serde_json::to_string(&fitness).map_err(Error::failed)?))
    }

    fn exposition(&self) -> Result<String, Error> {
        Ok(self.exposition.as_ref().ok_or_else(no_scrape_of_a_fleet)?.render()?)
    }

    fn dcgm_exposition(&self) -> Result<String, Error> {
        Ok(self.exposition.as_ref().ok_or_else(no_scrape_of_a_fleet)?.render_as_dcgm()?)
    }
}

fn no_scrape_of_a_fleet() -> Error {
    Error::new(ErrorKind::UnknownTool, "there is no /metrics with --fleet-url; the backend has the series")
}
