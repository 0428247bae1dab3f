//! Load this, expect that answer.
#![allow(clippy::unwrap_used)]

mod episodes;
mod forms;
mod hardware;
mod job_troubles;
mod jobs;
mod links;
mod node;
mod reports;
#[path = "../../../benches/diagnosis/scenario.rs"]
mod scenario;
mod series;
#[path = "../../../benches/diagnosis/trial.rs"]
mod trial;
mod usage;
mod verdict;
mod waste;
mod windows;
#[path = "../../../benches/diagnosis/workload.rs"]
mod workload;
mod xids;

use gpulore_model::Metric::*;
use gpulore_model::{Event, EventKind, Record, Severity};
use serde_json::{Value, json};

use node::{Moment, Node, START, python, warnings};

const MINUTE: i64 = 60;
const HOUR: i64 = 3600;

/// An H100 without a process.
fn h100(percent: f64, watts: f64, mib: f64) -> Moment {
    let values = vec![
        (GpuUtilization, percent),
        (PowerDraw, watts),
        (PowerLimit, 700.0),
        (MemoryUsed, mib),
        (MemoryTotal, 81_559.0),
        (SmClock, 1980.0),
    ];
    Moment { values, processes: Some(Vec::new()) }
}

fn job(percent: f64, watts: f64, mib: f64) -> Moment {
    h100(percent, watts, mib).held_by(python(100), mib)
}

fn training() -> Moment {
    job(99.0, 620.0, 60_000.0)
}

fn idle() -> Moment {
    job(0.0, 110.0, 60_000.0)
}

fn free() -> Moment {
    h100(0.0, 70.0, 0.0)
}

/// Two hours of one GPU.
fn one_gpu(script: impl FnMut(i64) -> Moment) -> Node {
    one_gpu_for(2 * HOUR, script)
}

fn one_gpu_for(length_s: i64, script: impl FnMut(i64) -> Moment) -> Node {
    let mut node = Node::new(length_s, (length_s / 1000).clamp(1, 120) / 10 * 10 + 10);
    node.gpu(0, "H100", script);
    node
}

impl Node {
    fn answer(self) -> Value {
        self.load().diagnose(json!({}))
    }

    fn event(mut self, gpu: Option<u32>, event: Event) -> Self {
        self.records.push(Record::Event(gpu.map(|index| self.key(index)), event));
        self
    }
}

impl node::Loaded {
    fn refusal(&self, question: &str, arguments: Value) -> gpulore_query::Error {
        self.call(question, &arguments, gpulore_query::Transport::Cli).unwrap_err()
    }
}

fn noted(answer: &Value, words: &str) -> bool {
    answer["notes"].to_string().contains(words)
}

fn event(second: i64, kind: EventKind, severity: Severity) -> Event {
    Event::new(START + second * 1000, kind, severity, "It happened.")
}

/// An XID as the kernel's `line` reports it.
fn xid(second: i64, number: u32, line: &str) -> Event {
    gpulore_model::xid::event(START + second * 1000, number, Some(line))
}

/// The one finding of the answer above `info`, which must be of this kind.
#[track_caller]
fn only_warning(answer: &Value, kind: &str) -> Value {
    let found = warnings(answer);
    assert!(found.len() == 1 && found[0]["kind"] == kind, "{answer}");
    assert!(found[0]["evidence"] != json!({}) && found[0]["advice"] != "", "{answer}");
    found[0].clone()
}

#[track_caller]
fn assert_no_warning(answer: &Value) {
    assert!(warnings(answer).is_empty(), "{answer}");
}

#[track_caller]
fn assert_only_information(answer: &Value, kind: &str) {
    assert_no_warning(answer);
    assert!(answer["findings"].as_array().unwrap().iter().any(|finding| finding["kind"] == kind), "{answer}");
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, share: f64) {
    assert!(value.as_f64().is_some_and(|value| (value - expected).abs() <= share * expected), "{value} for {expected}");
}

fn time(second: i64) -> Value {
    json!(START + second * 1000)
}

/// The seconds from the start to a time in an answer.
fn seconds_of(time: &Value) -> i64 {
    (serde_json::from_value::<gpulore_model::Timestamp>(time.clone()).unwrap() - START) / 1000
}
