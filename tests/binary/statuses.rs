//! GPUs that are stale, lost, missing, renumbered or left out.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::machine::{FOREVER, table, time};
use crate::rig::{Node, column, eventually, eventually_eq, uuid};

fn losses(node: &Node) -> Value {
    table(&node.events("gpu_lost,gpu_returned"), &["kind", "uuid"])
}

#[test]
fn a_lost_gpu_is_one_event_whatever_the_error_and_the_rest_go_on() {
    let mut node = Node::serving("gpus=4; gpu*.util=30");
    node.drive("gpu0.fail=15; gpu1.fail=16; gpu2.fail=999; gpu3.util=77");
    eventually_eq(|| node.gpus("gpu_utilization_percent"), json!([null, null, null, 77]));
    assert_eq!(node.gpus("status"), json!(["lost", "lost", "lost", "ok"]));
    assert_eq!(node.ask("gpus")["complete"], false);
    node.await_ticks(15);
    assert_eq!(column(&node.events("gpu_lost"), "severity"), json!(["critical", "critical", "critical"]));
    node.drive("gpu0.fail=; gpu1.fail=; gpu2.fail=");
    eventually_eq(|| node.gpus("status"), json!(["ok", "ok", "ok", "ok"]));
    assert_eq!(node.events("gpu_returned").as_array().unwrap().len(), 3);
    assert_eq!(node.gaps("lost").iter().filter(|gap| gap["ended_at"].is_string()).count(), 3);
}

#[test]
fn a_gpu_whose_lookup_fails_is_lost_with_its_uuid_and_one_event_across_restarts() {
    let mut node = Node::serving("gpus=4");
    for error in [15, 4, 999] {
        node.stop();
        node.drive(&format!("gpu2.fail.nvmlDeviceGetHandleByIndex_v2={error}"));
        node.serve(&[]);
        assert_eq!(node.gpus("status"), json!(["ok", "ok", "lost", "ok"]));
        assert_eq!(node.gpus("uuid")[2], uuid(2));
    }
    assert_eq!(losses(&node), json!([["gpu_lost", uuid(2)]]));
}

#[test]
fn a_gpu_that_was_never_identified_is_listed_by_its_index() {
    let mut node = Node::serving("gpus=2; gpu0.fail=15");
    assert_eq!(
        table(&node.ask("gpus")["devices"], &["index", "uuid", "status"]),
        json!([[0, null, "lost"], [1, uuid(1), "ok"]])
    );
    assert_eq!(losses(&node), json!([["gpu_lost", null]]));
    let diagnosis = node.ask("diagnose");
    assert_eq!(diagnosis["verdict"], "CRITICAL");
    assert_eq!(table(&diagnosis["findings"], &["kind", "index"]), json!([["gpu_lost", 0]]));
    node.drive("gpu0.fail=");
    eventually_eq(|| node.gpus("status"), json!(["ok", "ok"]));
    assert_eq!(losses(&node), json!([["gpu_lost", null], ["gpu_returned", null]]));
}

#[test]
fn the_only_gpu_stays_lost_with_one_event_while_the_driver_is_loaded_again() {
    let mut node = Node::new("");
    node.use_trace();
    node.serve(&[]);
    node.drive("gpu0.fail=15");
    eventually("another start of NVML", || (node.count_calls("nvmlInit_v2") >= 2).then_some(()));
    assert_eq!((node.gpus("status"), node.get("/readyz").0), (json!(["lost"]), 503));
    assert_eq!(losses(&node), json!([["gpu_lost", uuid(0)]]));
}

#[test]
fn a_gpu_absent_from_boot_is_missing_until_it_is_forgotten() {
    let mut node = Node::serving("gpus=3; gpu1.util=60");
    assert_eq!(node.run(&["forget", &uuid(1)]).code, Some(1));
    node.stop();
    node.drive("gpus=2; gpu1.board=2; gpu1.util=");
    assert_eq!(column(&node.cli(&["gpus"])["devices"], "status"), json!(["ok", "ok", "missing"]));
    node.serve(&[]);
    let devices = table(&node.ask("gpus")["devices"], &["index", "uuid", "status"]);
    assert_eq!(devices, json!([[0, uuid(0), "ok"], [1, uuid(2), "ok"], [null, uuid(1), "missing"]]));
    assert_eq!(losses(&node), json!([["gpu_lost", uuid(1)]]));

    assert_eq!(node.run(&["forget", &uuid(1).to_uppercase()]).code, Some(0));
    assert_eq!(node.gpus("status"), json!(["ok", "ok"]));
    node.stop();
    node.serve(&[]);
    assert_eq!(node.gpus("status"), json!(["ok", "ok"]));
    assert_eq!(node.ask(format!("peak?uuid={}", uuid(1)))["gpus"][0]["peak_percent"], 60);
}

#[test]
fn history_follows_a_gpu_when_indices_close_up_around_another() {
    let mut node = Node::serving("gpus=3; gpu0.util=10; gpu1.util=20; gpu2.util=90");
    node.drive("gpus=2; gpu1.board=2; gpu1.util=90");
    eventually_eq(|| node.gpus("uuid"), json!([uuid(0), uuid(2), uuid(1)]));
    eventually_eq(|| node.gpus("status"), json!(["ok", "ok", "missing"]));
    node.await_ticks(6);
    let peaks = table(&node.ask("peak")["gpus"], &["uuid", "peak_percent", "mean_percent"]);
    assert_eq!(peaks, json!([[uuid(0), 10, 10], [uuid(2), 90, 90], [uuid(1), 20, 20]]));
    assert_eq!(losses(&node), json!([["gpu_lost", uuid(1)]]));
}

#[test]
fn a_hung_gpu_is_stale_without_values_and_its_gap_is_recorded() {
    let mut node = Node::serving("gpus=2; gpu*.util=90; gpu0.compute=4001:500");
    node.drive(&format!("gpu0.delay_ms={FOREVER}; gpu1.util=12"));
    eventually_eq(|| node.gpus("status"), json!(["stale", "ok"]));
    assert_eq!(node.gpus("gpu_utilization_percent"), json!([null, 12]));
    assert_eq!(node.ask("processes")["complete"], false);
    let exposition = node.get("/metrics").1;
    let exported =
        |board| exposition.lines().any(|line| line.starts_with("hw_power_watts") && line.contains(&uuid(board)));
    assert_eq!((exported(0), exported(1)), (false, true));

    node.drive("gpu0.delay_ms=");
    eventually_eq(|| node.gpus("status"), json!(["ok", "ok"]));
    let gap = node.gaps("stale").into_iter().find(|gap| gap["index"] == 0).unwrap();
    let (start, end) = (time(&gap["at"]), time(&gap["ended_at"]));
    let during = node.ask(format!("stats?index=0&start={}&end={}", (start + 500).0, (end - 500).0));
    assert_eq!(during["gpus"][0]["metrics"]["gpu_utilization_percent"]["coverage"], 0);
    assert_eq!(losses(&node), json!([]));
}

#[test]
fn a_gpu_that_is_left_out_is_never_sampled_shown_or_missed() {
    let mut node = Node::serving("gpus=3");
    node.stop();
    node.drive("gpus=2");
    node.use_trace();
    node.serve(&["--gpus", &uuid(1)]);
    node.log_xid(1, 0, 0, "79");
    node.log_xid(2, 0, 1, "31");
    eventually_eq(|| column(&node.events("xid"), "xid"), json!([31]));
    assert_eq!(node.gpus("uuid"), json!([uuid(1)]));
    let on_hidden: Vec<_> = node.calls().into_iter().filter(|call| call.1 == 0).map(|call| call.0).collect();
    assert_eq!(on_hidden, ["nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID"]);
    node.stop();
    assert_eq!(column(&node.cli(&["events", "--kinds", "xid,gpu_lost"])["events"], "xid"), json!([31]));
}

#[test]
fn the_gap_of_a_recorder_that_was_stopped_does_not_blame_the_driver() {
    let node = Node::serving("");
    let server = node.server.as_ref().unwrap();
    server.signal(Signal::STOP);
    std::thread::sleep(std::time::Duration::from_millis(2300));
    server.signal(Signal::CONT);
    eventually_eq(|| node.gpus("status"), json!(["ok"]));
    let reasons = column(&node.events("gap"), "reason");
    assert!(reasons[0] == "not_running" && node.gaps("stale").is_empty(), "{reasons}");
}
