//! The public answer types, and the tables and CSV that come from them.

use gpulore_model::Metric::*;
use gpulore_model::{Action, Event, EventKind, Process, Severity};
use gpulore_query::answer::Envelope;
use gpulore_query::{Entry, Transport, questions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::node::{Loaded, python};
use crate::{HOUR, event, free, one_gpu, time};

/// A job that an XID kills after an hour, whose user's name would be a formula.
fn crashed() -> Loaded {
    let job = Process {
        user: Some("=cmd|\u{1b}[2J".into()),
        script: Some("train.py".into()),
        slurm_job: Some("63680".into()),
        ..python(7)
    };
    let xid =
        Event { xid: Some(79), action: Some(Action::Reboot), ..event(HOUR + 5, EventKind::Xid, Severity::Critical) };
    let moment = |second: i64| free().with(Energy, second as f64).with(ThrottleReasons, 4.0);
    let node =
        one_gpu(|second| if second < HOUR { moment(second).held_by(job.clone(), 900.0) } else { moment(second) });
    node.event(Some(0), xid).load()
}

fn shown(
    node: &Loaded,
    question: &str,
    arguments: Value,
    form: fn(&Entry, &str) -> Result<String, gpulore_query::Error>,
) -> String {
    form(Entry::find(question).unwrap(), &node.call(question, &arguments, Transport::Cli).unwrap()).unwrap()
}

#[track_caller]
fn assert_reads_back<A: Serialize + DeserializeOwned>(node: &Loaded, question: &str, arguments: Value) {
    let json = node.call(question, &arguments, Transport::Cli).unwrap();
    assert_eq!(serde_json::to_string(&serde_json::from_str::<Envelope<A>>(&json).unwrap()).unwrap(), json);
}

#[test]
fn an_answer_is_read_back_into_its_type_without_loss() {
    let node = crashed();
    let moment = || json!({"at": time(600), "index": 0});
    let all = || json!({"window": "all"});
    let kinds = json!({"window": "all", "metrics": "power_draw_watts,energy_joules,throttle_reasons_mask"});
    assert_reads_back::<questions::gpus::Answer>(&node, "gpus", moment());
    assert_reads_back::<questions::metrics::Answer>(&node, "metrics", moment());
    assert_reads_back::<questions::processes::Answer>(&node, "processes", moment());
    assert_reads_back::<questions::summary::Answer>(&node, "summary", moment());
    assert_reads_back::<questions::peak::Answer>(&node, "peak", all());
    assert_reads_back::<questions::process_history::Answer>(&node, "process-history", all());
    assert_reads_back::<questions::stats::Answer>(&node, "stats", kinds.clone());
    assert_reads_back::<questions::history::Answer>(&node, "history", kinds);
    assert_reads_back::<questions::events::Answer>(&node, "events", all());
    assert_reads_back::<questions::usage::Answer>(&node, "usage", all());
    assert_reads_back::<questions::usage::Answer>(&node, "usage", json!({"window": "all", "group_by": "user"}));
    assert_reads_back::<questions::diagnose::Answer>(&node, "diagnose", all());
    assert_reads_back::<questions::status::Answer>(&node, "status", json!({}));
}

#[test]
fn csv_has_the_same_columns_with_and_without_rows_and_no_formula() {
    let node = crashed();
    let [held, empty] = [600, HOUR + 600].map(|at| shown(&node, "processes", json!({"at": time(at)}), Entry::csv));
    assert_eq!(held.lines().next(), Some(empty.trim_end()));
    assert!(held.lines().nth(1).unwrap().contains(",'=cmd|\\u{1b}[2J,train.py,"), "{held}");

    let steps =
        shown(&node, "history", json!({"window": "all", "step": "1h", "metrics": "power_draw_watts"}), Entry::csv);
    let lines: Vec<&str> = steps.lines().collect();
    assert!(lines.len() == 3 && lines[0].ends_with(",min,mean,max,unit"), "{steps}");
    assert!(lines[2].starts_with("2026-03-01T01:00:00Z,node,0,") && lines[2].ends_with(",70,70,70,watts"), "{steps}");
}

#[test]
fn bars_show_that_utilization_halved_and_that_memory_peaked() {
    let is_late = |second| second >= HOUR && second % 20 == 0;
    let node = one_gpu(|second| {
        crate::h100(if is_late(second) { 0.0 } else { 100.0 }, 70.0, if second == 600 { 8e4 } else { 0.0 })
    });
    let text =
        shown(&node.load(), "history", json!({"window": "all", "step": "30m", "metrics": "util,mem"}), Entry::text);
    assert!(text.contains("██▅▅\n") && text.contains("█▁▁▁\n"), "{text}");
}

#[test]
fn an_event_names_the_job_that_was_there_just_before_unless_processes_are_hidden() {
    let mut node = crashed();
    let xid = &node.ask("events", json!({"window": "all"}))["events"][0];
    assert_eq!(json!([xid["pid"], xid["script"], xid["job_id"]]), json!([7, "train.py", "slurm:63680"]), "{xid}");
    let table = shown(&node, "events", json!({"window": "all"}), Entry::text);
    assert!(table.contains("(python train.py, pid 7, =cmd|\\u{1b}[2J, slurm:63680)"), "{table}");

    node.engine.policy.access.hide_processes = true;
    let hidden = &node.ask("events", json!({"window": "all"}))["events"][0];
    assert_eq!(hidden["xid"], 79);
    assert!(["pid", "process_name", "user", "script", "job_id"].iter().all(|field| hidden.get(field).is_none()));
}

#[test]
fn a_fault_on_a_gpu_that_two_jobs_share_blames_neither() {
    let node = one_gpu(|_| free().held_by(python(1), 900.0).held_by(python(2), 800.0));
    let unnamed = Event { xid: Some(79), ..event(HOUR, EventKind::Xid, Severity::Critical) };
    let named = Event { xid: Some(31), pid: Some(2), ..event(HOUR + 60, EventKind::Xid, Severity::Warning) };
    let answer = node.event(Some(0), unnamed).event(Some(0), named).load().ask("events", json!({"window": "all"}));
    assert_eq!(json!([answer["events"][0]["job_id"], answer["events"][1]["job_id"]]), json!(["pid:2", null]));
}
