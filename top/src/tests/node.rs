//! A scripted machine in a real store, behind the real questions, and a view of it that takes keys.

use std::sync::Arc;

use gpulore_model::time::{SECOND_MS, parse_stamp};
use gpulore_model::{
    GpuInfo, GpuKey, GpuStatus, HostSamples, Live, LiveGpu, ManualClock, Metric, MigInfo, Process, ProcessList,
    ProcessSample, ReadError, Reading, Record, Samples, Snapshot, SourceHealth, Timestamp,
};
use gpulore_query::{Engine, Recording};
use gpulore_store::Store;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;

use crate::app::App;
use crate::{Options, keys, screen};

const HOST: &str = "node7";
/// How long the machine has been recorded for.
pub const LENGTH_S: i64 = 1200;
const INTERVAL_S: i64 = 5;

/// The recording begins at noon in the local zone, so that the screens are the same in every zone.
pub fn time(second: i64) -> Timestamp {
    parse_stamp("2026-03-01 12:00").unwrap() + second * SECOND_MS
}

/// One GPU at one second. Without values it is lost.
#[derive(Clone, Default)]
pub struct State {
    pub values: Vec<(Metric, f64)>,
    pub processes: Vec<ProcessSample>,
}

impl State {
    pub fn busy(percent: f64, mib: f64) -> Self {
        let values = vec![
            (Metric::GpuUtilization, percent),
            (Metric::MemoryUsed, mib),
            (Metric::MemoryTotal, 81_920.0),
            (Metric::PowerDraw, 100.0 + 5.0 * percent),
            (Metric::PowerLimit, 700.0),
            (Metric::Temperature, 35.0 + 0.4 * percent),
            (Metric::SmClock, 1980.0),
        ];
        Self { values, processes: Vec::new() }
    }

    pub fn held_by(mut self, process: Process, mib: u32) -> Self {
        self.processes.push(ProcessSample { process: Arc::new(process), memory_mib: Some(mib), sm_percent: None });
        self
    }
}

pub fn python(pid: u32, user: &str, script: &str) -> Process {
    Process {
        pid,
        name: Some("python".into()),
        user: Some(user.into()),
        script: Some(script.into()),
        ..Process::default()
    }
}

#[derive(Default)]
pub struct Node {
    records: Vec<Record>,
    present: Vec<LiveGpu>,
}

impl Node {
    pub fn gpu(&mut self, index: u32, script: impl Fn(i64) -> State) {
        self.add(format!("GPU-{index}"), index, None, script);
    }

    pub fn instance(&mut self, index: u32, profile: &str, script: impl Fn(i64) -> State) {
        let mig = MigInfo { parent_uuid: format!("GPU-{index}"), profile: Some(profile.into()) };
        self.add(format!("MIG-{profile}"), index, Some(mig), script);
    }

    pub fn record(&mut self, record: Record) {
        self.records.push(record);
    }

    fn add(&mut self, uuid: String, index: u32, mig: Option<MigInfo>, script: impl Fn(i64) -> State) {
        let gpu = GpuKey::local(&uuid);
        let info = GpuInfo {
            uuid: Some(uuid),
            index: Some(index),
            name: Some("NVIDIA H100 80GB HBM3".into()),
            driver_version: Some("570.124.06".into()),
            cuda_version: Some("12.8".into()),
            mig,
            ..GpuInfo::default()
        };
        self.records.push(Record::Gpu(gpu.clone(), info.clone()));
        let mut last_seen = None;
        for second in (0..=LENGTH_S).step_by(INTERVAL_S as usize).filter(|&second| !script(second).values.is_empty()) {
            let State { values, processes } = script(second);
            let (at, interval_ms) = (time(second), INTERVAL_S * SECOND_MS);
            self.records.push(Record::Samples(Samples { gpu: gpu.clone(), at, interval_ms, values: native(values) }));
            let list = ProcessList { gpu: gpu.clone(), at, interval_ms, processes };
            self.records.extend(info.mig.is_none().then_some(Record::Processes(list)));
            last_seen = Some(at);
        }
        let State { values, processes } = script(LENGTH_S);
        let is_ok = !values.is_empty();
        self.present.push(LiveGpu {
            host: HOST.into(),
            info,
            status: if is_ok { GpuStatus::Ok } else { GpuStatus::Lost },
            last_seen,
            detail: (!is_ok).then(|| "it has fallen off the bus".into()),
            reading: is_ok.then(|| Reading {
                at: time(LENGTH_S),
                values: values.into_iter().collect(),
                ..Reading::default()
            }),
            processes: if is_ok { Ok(processes) } else { Err("it is lost".into()) },
            list_absence: None,
            fault: None,
            unanswered_ms: None,
        });
    }

    pub fn watch(mut self, columns: u16, rows: u16) -> Watcher {
        let now = time(LENGTH_S) + 200;
        let load =
            [(Metric::HostCpu, 34.0), (Metric::HostMemoryUsed, 217_000.0), (Metric::HostMemoryTotal, 1_032_000.0)];
        for second in (0..=LENGTH_S).step_by(5) {
            self.records.push(Record::Host(HostSamples {
                at: time(second),
                interval_ms: 5000,
                values: native(load.into()),
            }));
        }
        let clock = Arc::new(ManualClock::new(now));
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path(), gpulore_store::Options::new(HOST, clock.clone())).unwrap();
        let mut import = store.import().unwrap().backfill();
        self.records.into_iter().try_for_each(|record| import.add(record)).unwrap();
        import.publish().unwrap();
        let mut engine = Engine::new(store, clock);
        let present = Arc::new(Present(self.present));
        engine.live = present.clone();
        engine.health.push(present);
        engine.recording = Recording::Service { interval_ms: INTERVAL_S * SECOND_MS };
        let user = Some("grace".into());
        let options = Options { refresh_ms: SECOND_MS, user, zone: "local".into(), colour: true, ..Options::default() };
        Watcher { app: App::new(options, columns, now), engine, rows, _directory: directory }
    }
}

fn native(values: Vec<(Metric, f64)>) -> Vec<(Metric, i64)> {
    values.into_iter().map(|(metric, value)| (metric, metric.to_native(value).unwrap())).collect()
}

struct Present(Vec<LiveGpu>);

impl Live for Present {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        Ok(Snapshot { gpus: self.0.clone(), notes: Vec::new() })
    }
}

impl gpulore_model::Health for Present {
    fn sources(&self) -> Vec<SourceHealth> {
        vec![SourceHealth::new(SourceHealth::NVML_EVENTS, true, "scripted")]
    }
}

pub struct Watcher {
    pub app: App,
    pub engine: Engine,
    pub rows: u16,
    _directory: tempfile::TempDir,
}

impl Watcher {
    pub fn press(&mut self, key: KeyCode) -> &mut Self {
        self.app.settle(&self.engine);
        keys::press(&mut self.app, key.into(), screen::page_rows(self.rows));
        self
    }

    /// A line's end is Enter.
    pub fn type_in(&mut self, text: &str) -> &mut Self {
        text.chars().fold(self, |this, c| this.press(if c == '\n' { KeyCode::Enter } else { KeyCode::Char(c) }))
    }

    /// Once every reply is in.
    pub fn screen(&mut self) -> String {
        self.app.settle(&self.engine);
        screen::text_of(&self.drawn())
    }

    /// With the replies that it has.
    pub fn drawn(&self) -> Buffer {
        let mut buffer = Buffer::empty(Rect::new(0, 0, self.app.columns, self.rows));
        screen::draw(&self.app, &mut buffer);
        buffer
    }
}
