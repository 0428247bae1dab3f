//! A machine whose GPUs follow a script, recorded into a real store and asked through the engine.

use std::sync::Arc;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{
    GpuInfo, GpuKey, ManualClock, Metric, Process, ProcessList, ProcessSample, Record, Samples, Timestamp,
};
use gpulore_query::{Answerer, Call, Engine, Entry, Error, Transport};
use gpulore_store::{Options, Store};
use serde_json::Value;

pub const HOST: &str = "node";
/// 2026-03-01, at midnight in UTC.
pub const START: Timestamp = Timestamp(1_772_323_200_000);

/// One GPU at one moment. Nothing is recorded for a moment without values.
#[derive(Clone, Default)]
pub struct Moment {
    pub values: Vec<(Metric, f64)>,
    /// `None` where the list is not read.
    pub processes: Option<Vec<ProcessSample>>,
}

impl Moment {
    pub fn with(mut self, metric: Metric, value: f64) -> Self {
        self.values.retain(|(other, _)| *other != metric);
        self.values.push((metric, value));
        self
    }

    pub fn held_by(mut self, process: Process, mib: f64) -> Self {
        let row = ProcessSample { process: Arc::new(process), memory_mib: Some(mib as u32), sm_percent: None };
        self.processes.get_or_insert_default().push(row);
        self
    }
}

pub fn python(pid: u32) -> Process {
    Process { pid, name: Some("python".into()), ..Process::default() }
}

pub struct Node {
    /// A log's host, or `None` for this machine.
    pub host: Option<&'static str>,
    pub interval_s: i64,
    pub length_s: i64,
    pub records: Vec<Record>,
}

impl Node {
    pub fn new(length_s: i64, interval_s: i64) -> Self {
        Self { host: None, interval_s, length_s, records: Vec::new() }
    }

    pub fn key(&self, index: u32) -> GpuKey {
        GpuKey { host: self.host.map(Arc::from), id: format!("GPU-{index}").into() }
    }

    /// Adds a GPU. `script` is given the seconds since [`START`].
    pub fn gpu(&mut self, index: u32, model: &str, mut script: impl FnMut(i64) -> Moment) {
        let (gpu, interval_ms) = (self.key(index), self.interval_s * SECOND_MS);
        let (uuid, name) = (Some(gpu.id.to_string()), Some(model.into()));
        self.records.push(Record::Gpu(gpu.clone(), GpuInfo { uuid, index: Some(index), name, ..GpuInfo::default() }));
        for second in (0..self.length_s).step_by(self.interval_s as usize) {
            let (Moment { values, processes }, at) = (script(second), START + second * SECOND_MS);
            if values.is_empty() {
                continue;
            }
            let values = values.into_iter().filter_map(|(metric, value)| Some((metric, metric.to_native(value)?)));
            self.records.push(Record::Samples(Samples { gpu: gpu.clone(), at, interval_ms, values: values.collect() }));
            let list = processes.map(|processes| ProcessList { gpu: gpu.clone(), at, interval_ms, processes });
            self.records.extend(list.map(Record::Processes));
        }
    }

    /// An engine whose present is the end of the recording.
    pub fn load(self) -> Loaded {
        let clock = Arc::new(ManualClock::new(START + self.length_s * SECOND_MS));
        let directory = tempfile::tempdir().expect("a temporary directory");
        let store = Store::open(directory.path(), Options::new(HOST, clock.clone())).expect("a new store opens");
        let mut import = store.import().expect("an import begins");
        self.records.into_iter().try_for_each(|record| import.add(record)).expect("the records are taken");
        import.publish().expect("the import is stored");
        Loaded { engine: Engine::new(store.clone(), clock.clone()), store, clock, _directory: directory }
    }
}

pub struct Loaded {
    pub engine: Engine,
    pub store: Arc<Store>,
    pub clock: Arc<ManualClock>,
    _directory: tempfile::TempDir,
}

impl Loaded {
    pub fn call(&self, question: &str, arguments: &Value, transport: Transport) -> Result<String, Error> {
        let call = Call::new(arguments.as_object().cloned().unwrap_or_default(), transport);
        self.engine.ask(Entry::find(question).expect("it is a question"), &call)
    }

    pub fn ask(&self, question: &str, arguments: Value) -> Value {
        let answer = self.call(question, &arguments, Transport::Cli).expect("it is answered");
        serde_json::from_str(&answer).expect("the answer is JSON")
    }

    pub fn diagnose(&self, arguments: Value) -> Value {
        self.ask("diagnose", arguments)
    }
}

/// The findings above `info`.
pub fn warnings(answer: &Value) -> Vec<&Value> {
    answer["findings"].as_array().into_iter().flatten().filter(|finding| finding["severity"] != "info").collect()
}
