//! Who is charged for what.

use gpulore_model::{Process, ProcessKind};
use serde_json::{Value, json};

use crate::node::{Loaded, Node, python};
use crate::{HOUR, free, h100, noted};

fn of_user(pid: u32, user: &str) -> Process {
    Process { user: Some(user.into()), ..python(pid) }
}

/// Two hours. GPU 0 is shared by two users beside an MPS server; GPU 1 is held idle for one hour by nobody known.
fn shared() -> Loaded {
    let mut node = Node::new(2 * HOUR, 10);
    let server = Process { kind: ProcessKind::MpsServer, ..of_user(3, "root") };
    node.gpu(0, "H100", |_| {
        h100(50.0, 500.0, 0.0)
            .held_by(of_user(1, "vision"), 1.0)
            .held_by(of_user(2, "nlp"), 1.0)
            .held_by(server.clone(), 27.0)
    });
    node.gpu(1, "H100", |second| if second < HOUR { h100(0.0, 70.0, 0.0).held_by(python(4), 1.0) } else { free() });
    node.load()
}

fn figures(row: &Value) -> Value {
    json!([row["held_gpu_hours"], row["busy_gpu_hours"], row["idle_gpu_hours"], row["energy_kwh"]])
}

#[test]
fn sharers_split_a_gpu_and_what_nobody_held_has_no_key() {
    let answer = shared().ask("usage", json!({"window": "2h", "group_by": "user", "sort": "idle"}));
    let groups: Vec<Value> =
        answer["groups"].as_array().unwrap().iter().map(|group| json!([group["key"], figures(group)])).collect();
    let expected = json!([
        ["unknown", [1, 0, 1, 0.07]],
        ["nlp", [1, 0.5, 0.5, 0.5]],
        ["vision", [1, 0.5, 0.5, 0.5]],
        [null, [0, 0, 0, 0.07]],
    ]);
    assert_eq!(json!(groups), expected);
    assert!(noted(&answer, "integrated from power"), "{answer}");
}

#[test]
fn every_grouping_adds_up_to_one_total_also_past_the_limit() {
    let node = shared();
    for group_by in ["gpu", "host", "user", "process", "container", "pod", "namespace", "slurm_job"] {
        let answer = node.ask("usage", json!({"window": "2h", "group_by": group_by, "limit": 1}));
        assert_eq!(figures(&answer["total"]), json!([3, 1, 2, 1.14]), "{group_by}");
        let groups = answer["groups"].as_array().unwrap();
        let energy: f64 = groups.iter().filter_map(|group| group["energy_kwh"].as_f64()).sum();
        assert!((energy - 1.14).abs() < 1e-6 && groups.len() <= 2, "{answer}");
    }
}

#[test]
fn lists_that_are_read_less_often_do_not_hide_short_outages() {
    let mut node = Node::new(HOUR, 1);
    let busy = || h100(50.0, 500.0, 0.0).held_by(python(1), 1.0);
    node.gpu(0, "H100", |second| if second % 10 < 6 { busy() } else { Default::default() });
    node.records.retain_mut(|record| {
        let gpulore_model::Record::Processes(list) = record else { return true };
        list.interval_ms = 10_000;
        list.at.0 % 10_000 == 0
    });
    let node = node.load();
    let stats = node.ask("stats", json!({}));
    assert_eq!(stats["gpus"][0]["metrics"]["gpu_utilization_percent"]["coverage"], 0.6);
    assert_eq!(node.ask("peak", json!({}))["gpus"][0]["coverage"], 0.6);
    assert_eq!(figures(&node.ask("usage", json!({}))["total"]), json!([0.6, 0.3, 0.3, 0.3]));
}
