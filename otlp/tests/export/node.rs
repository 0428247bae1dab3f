//! A machine with one GPU, a real store and a clock that the test moves.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpulore_model::{
    Access, Clock, Deadline, Event, EventKind, Finding, FindingKind, GpuInfo, GpuKey, GpuStatus, Health, Hints,
    History, Live, LiveGpu, ManualClock, Metric, Process, ProcessList, ProcessSample, ReadError, Reading, Record,
    Samples, Severity, Sink, Snapshot, Timestamp,
};
use gpulore_otlp::{Exporter, Sources};
use gpulore_store::{Options, Store};
use parking_lot::Mutex;

use crate::receiver::Receiver;

pub const START: Timestamp = Timestamp(1_772_323_200_000);
pub const STEP_MS: i64 = 15_000;
pub const UUID: &str = "GPU-00000000-0000-4000-8000-000000000000";
/// A step is exported this long after its end.
const SETTLE_SECONDS: i64 = 2;

pub struct Node {
    pub clock: Arc<ManualClock>,
    pub store: Arc<Store>,
    /// `None` is no driver.
    pub live: Arc<Mutex<Option<LiveGpu>>>,
    pub jobs: Mutex<Vec<ProcessSample>>,
    pub findings: Arc<Mutex<Vec<Finding>>>,
    pub access: Access,
    pub simulated: bool,
    folder: tempfile::TempDir,
}

struct Present(Arc<Mutex<Option<LiveGpu>>>);

impl Live for Present {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        let gpu = self.0.lock().clone().ok_or(ReadError::Unavailable("no driver".into()))?;
        Ok(Snapshot { gpus: vec![gpu], ..Snapshot::default() })
    }
}

fn info() -> GpuInfo {
    GpuInfo { uuid: Some(UUID.into()), index: Some(0), name: Some("Test GPU".into()), ..GpuInfo::default() }
}

impl Node {
    pub fn new() -> Self {
        let (clock, folder) = (Arc::new(ManualClock::new(START)), tempfile::tempdir().unwrap());
        let store = Store::open(folder.path(), Options::new("node-a", clock.clone())).unwrap();
        store.record(Record::Gpu(GpuKey::local(UUID), info()));
        let (live, jobs, findings, access) = Default::default();
        Self { clock, store, live, jobs, findings, access, simulated: false, folder }
    }

    /// Export was switched on at the start, and has `seconds` to catch up on. Two more have passed, to settle them.
    pub fn with_backlog(seconds: i64) -> Self {
        let node = Self::new();
        node.export_to(&Receiver::http(), &[]).stop();
        node.run(seconds + SETTLE_SECONDS, 10);
        node
    }

    pub fn restart(self) -> Self {
        self.store.close().unwrap();
        Self { store: Store::open(self.folder.path(), Options::new("node-a", self.clock.clone())).unwrap(), ..self }
    }

    /// Samples once a second.
    pub fn run(&self, seconds: i64, utilization: i64) {
        for _ in 0..seconds {
            let (gpu, at, processes) = (GpuKey::local(UUID), self.clock.now(), self.jobs.lock().clone());
            let values = vec![
                (Metric::GpuUtilization, utilization),
                (Metric::MemoryUsed, 2048),
                (Metric::PowerDraw, 300_500),
                (Metric::Energy, (at - START) % 1_000_000_000 * 300),
            ];
            let in_units = values.iter().map(|&(metric, value)| (metric, metric.to_unit(value as f64))).collect();
            *self.live.lock() = Some(LiveGpu {
                list_absence: None,
                fault: None,
                unanswered_ms: None,
                host: "node-a".into(),
                info: info(),
                status: GpuStatus::Ok,
                last_seen: Some(at),
                detail: None,
                reading: Some(Reading { at, values: in_units, ..Reading::default() }),
                processes: Ok(processes.clone()),
            });
            self.sample(gpu.clone(), at, 1000, values);
            self.store.record(Record::Processes(ProcessList { gpu, at, interval_ms: 1000, processes }));
            self.clock.advance(1000);
        }
    }

    pub fn sample(&self, gpu: GpuKey, at: Timestamp, interval_ms: i64, values: Vec<(Metric, i64)>) {
        self.store.record(Record::Samples(Samples { gpu, at, interval_ms, values }));
    }

    pub fn xid(&self) -> Event {
        Event { xid: Some(79), ..Event::new(self.clock.now(), EventKind::Xid, Severity::Critical, "XID") }
    }

    pub fn event(&self, event: Event) {
        self.store.record(Record::Event(Some(GpuKey::local(UUID)), event));
    }

    pub fn file(&self, name: &str, content: String) -> String {
        let path = self.folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.display().to_string()
    }

    pub fn sources(&self) -> Sources {
        let findings = self.findings.clone();
        Sources {
            history: self.access.history(self.store.clone()),
            live: self.access.live(Arc::new(Present(self.live.clone()))),
            findings: Arc::new(move |_| Ok(findings.lock().clone())),
            clock: self.clock.clone(),
            host_name: "node-a".into(),
            step_ms: STEP_MS,
            simulated: self.simulated,
        }
    }

    pub fn export_to(&self, receiver: &Receiver, vars: &[(&str, &str)]) -> Arc<Exporter> {
        Exporter::from_vars(self.sources(), self.store.clone(), "machine-id", &variables(receiver, vars))
            .unwrap()
            .unwrap()
    }

    /// Waits until every step that has settled is dealt with.
    pub fn await_export(&self, exporter: &Exporter) {
        let now = self.clock.now();
        let least_lag_ms = now - (now - SETTLE_SECONDS * 1000).floor(STEP_MS);
        eventually(|| figure(exporter, "export_lag_seconds") * 1000.0 <= least_lag_ms as f64);
    }
}

/// The variables that send to `receiver` every few milliseconds, and `more`.
pub fn variables(receiver: &Receiver, more: &[(&str, &str)]) -> impl Fn(&str) -> Option<String> {
    #[expect(deprecated, reason = "the provider that the binary uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let usual = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*receiver.url),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", if receiver.is_grpc() { "grpc" } else { "http/protobuf" }),
        ("OTEL_METRIC_EXPORT_INTERVAL", "5"),
    ];
    let all: HashMap<_, _> =
        usual.iter().chain(more).map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
    move |name| all.get(name).cloned()
}

pub fn job(pid: u32, memory_mib: Option<u32>) -> ProcessSample {
    let text = |text: &str| Some(text.to_owned());
    let process = Process { pid, name: text("python"), user: text("ada"), pod: text("train-0"), ..Process::default() };
    ProcessSample { process: Arc::new(process), memory_mib, sm_percent: None }
}

pub fn finding(node: &Node, since: Timestamp) -> Finding {
    Finding {
        kind: FindingKind::LinkDegraded,
        severity: Severity::Warning,
        gpu: node.store.querier(&Hints::default(), &Deadline::NEVER).unwrap().gpus().unwrap()[0].id,
        pid: None,
        since,
        active: true,
        hardware: true,
        summary: "A link is slow.".into(),
        evidence: vec![("lanes".into(), 8.0)],
        advice: "Reseat it.".into(),
    }
}

pub fn figure(exporter: &Exporter, name: &str) -> f64 {
    exporter.figures().into_iter().find(|figure| figure.0 == name).unwrap().1
}

/// When the accepted points of `name` are stamped, in seconds since the start and in the order of their arrival.
pub fn stamps(receiver: &Receiver, name: &str) -> Vec<i64> {
    receiver.accepted().iter().filter(|point| point.name == name).map(|point| (point.at_ms - START.0) / 1000).collect()
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "the condition never held");
        std::thread::sleep(Duration::from_millis(5));
    }
}
