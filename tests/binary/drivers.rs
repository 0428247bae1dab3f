//! A driver that is absent, hung, elsewhere, upgraded or wanted back.

use serde_json::{Value, json};

use crate::machine::{FOREVER, assert_says, table, time};
use crate::rig::{DRIVER, Node, eventually, eventually_eq};

/// Waits until live questions are refused for a cause.
fn await_refusal(node: &Node, cause: &str) {
    eventually(cause, || {
        Some(node.get("/api/v1/gpus")).filter(|(status, body)| *status == 503 && body.contains(cause))
    });
    assert_eq!(node.get("/readyz").0, 503);
}

#[test]
fn without_a_library_it_lists_the_places_tried() {
    let mut node = Node::new("");
    node.use_shim();
    node.set_env("SHIM_ROOT", node.path("empty"));
    let outcome = node.run(&["gpus"]);
    assert_eq!(outcome.code, Some(1));
    for part in ["driver", "the loader's path", "/usr/lib/wsl/lib", "--nvml-lib"] {
        assert!(outcome.stderr.contains(part), "{outcome:?}");
    }
}

#[test]
fn a_library_off_the_loaders_path_is_found() {
    for folder in ["usr/lib64-nvidia", "usr/lib/wsl/lib", "usr/local/nvidia/lib64", "run/nvidia/driver/usr/lib64"] {
        let mut node = Node::new("gpu0.util=9");
        node.use_shim();
        node.set_env("SHIM_ROOT", node.path("root"));
        node.link(&format!("root/{folder}"), DRIVER.to_str().unwrap());
        assert_eq!(node.cli(&["gpus"])["devices"][0]["gpu_utilization_percent"], 9, "{folder}");
    }
}

#[test]
fn nvml_lib_takes_a_file_or_its_folder_and_names_a_wrong_one() {
    let mut node = Node::new("");
    node.env.remove("LD_LIBRARY_PATH");
    for place in [DRIVER.clone(), DRIVER.join("libnvidia-ml.so.1")] {
        assert_eq!(node.cli(&["gpus", "--nvml-lib", place.to_str().unwrap()])["count"], 1);
    }
    let outcome = node.run(&["gpus", "--nvml-lib", &node.write("notes.txt", "no library")]);
    assert!(outcome.code == Some(1) && outcome.stderr.contains("notes.txt is not the NVIDIA driver's"), "{outcome:?}");
}

#[test]
fn a_version_mismatch_is_named_and_the_library_is_then_loaded_afresh() {
    let mut node = Node::new("fail.nvmlInit_v2=18");
    node.use_trace();
    node.serve_until("/healthz", &[]);
    await_refusal(&node, "version mismatch");
    assert_eq!(node.ask("peak")["gpus"], json!([]));
    node.drive("fail.nvmlInit_v2=");
    eventually_eq(|| node.gpus("status"), json!(["ok"]));
    assert!(node.count_calls("dlopen") >= 2);
    assert!(matches!(&node.gaps("no_driver")[..], [gap] if gap["ended_at"].is_string()));
}

#[test]
fn an_upgrade_underneath_is_one_event_and_loses_no_gpu() {
    let mut node = Node::serving("gpu0.util=70");
    node.drive("fail=9; gpu*.fail=9");
    await_refusal(&node, "not loaded");
    assert_eq!(node.ask("peak")["gpus"][0]["peak_percent"], 70);
    node.drive("fail=; gpu*.fail=; driver=575.57.08");
    eventually_eq(|| node.gpus("status"), json!(["ok"]));
    assert_eq!(node.ask("metrics?index=0")["driver_version"], "575.57.08");
    let events = node.events("driver_changed,gpu_lost");
    assert_eq!(table(&events, &["message"]), json!([["The NVIDIA driver changed from 570.124.06 to 575.57.08."]]));
}

#[test]
fn a_restart_notices_the_absence_a_reboot_and_a_new_driver() {
    let mut node = Node::serving("");
    node.stop();
    node.write("proc/sys/kernel/random/boot_id", "0b007000-9999-4222-8333-444455556666\n");
    node.drive("driver=575.57.08");
    node.use_shim();
    node.shift_clocks(600_000, 0);
    node.serve(&[]);
    assert_eq!(table(&node.events("reboot,driver_changed"), &["kind"]), json!([["reboot"], ["driver_changed"]]));
    let gap = &node.gaps("not_running")[0];
    assert!((600_000..660_000).contains(&(time(&gap["ended_at"]) - time(&gap["at"]))), "{gap}");
}

#[test]
fn a_driver_that_hangs_at_its_start_leaves_history_and_a_prompt_exit() {
    std::thread::scope(|cases| {
        for symbol in ["nvmlInit_v2", "nvmlDeviceGetCount_v2", "nvmlSystemGetDriverVersion"] {
            cases.spawn(move || {
                let mut node = Node::serving("gpu0.util=70");
                node.stop();
                node.drive(&format!("delay_ms.{symbol}={FOREVER}"));
                node.serve_until("/healthz", &[]);
                assert_eq!(node.ask("peak")["gpus"][0]["peak_percent"], 70);
                await_refusal(&node, "driver has been starting");
                assert_eq!(node.threads_named("nvml"), 1);
                node.stop();
            });
        }
    });
}

#[test]
fn a_hang_in_the_system_calls_leaves_the_gpus_recorded() {
    let mut node = Node::serving("");
    node.drive(&format!("delay_ms={FOREVER}"));
    eventually_eq(|| node.source("nvml_events")["ok"].clone(), json!(false));
    node.drive("gpu0.util=12");
    eventually_eq(|| node.gpus("gpu_utilization_percent"), json!([12]));
    node.stop();
}

#[test]
fn a_driver_without_gpus_is_not_ready_until_it_has_one() {
    let mut node = Node::new("gpus=0");
    node.serve_until("/healthz", &[]);
    assert_eq!(node.ask("gpus")["count"], 0);
    assert!(matches!(node.get("/readyz"), (503, body) if body.contains("no GPU")));
    node.drive("gpus=1");
    eventually_eq(|| node.get("/readyz").0, 200);
}

#[test]
fn a_pause_lets_go_of_the_driver_and_is_a_gap() {
    let mut node = Node::new("gpus=2");
    node.use_trace();
    node.serve(&[]);
    assert_eq!(node.run(&["pause", "--for", "1h"]).code, Some(0));
    assert_eq!(node.calls().last().unwrap().0, "nvmlShutdown");
    assert_eq!(node.count_calls("nvmlShutdown"), node.count_calls("nvmlInit_v2"));
    let (calls, answer) = (node.calls().len(), node.ask("gpus"));
    assert_eq!(table(&answer["devices"], &["status", "memory_used_mib"]), json!([["stale", null], ["stale", null]]));
    assert_says(&answer["notes"], "paused");
    assert_eq!((node.get("/readyz").0, node.calls().len()), (503, calls));

    assert_eq!(node.run(&["resume"]).code, Some(0));
    eventually_eq(|| node.gpus("status"), json!(["ok", "ok"]));
    assert!(matches!(&node.gaps("paused")[..], [gap] if gap["ended_at"].is_string()));
    assert_eq!(node.events("gpu_lost"), json!([]));
}

#[test]
fn a_pause_holds_when_the_store_changes_hands() {
    let mut node = Node::new("");
    node.use_trace();
    node.serve(&[]);
    assert_eq!(node.run(&["pause", "--for", "1h"]).code, Some(0));
    node.stop();
    let calls = node.calls().len();
    node.serve_until("/healthz", &[]);
    assert_says(&node.ask("gpus")["notes"], "paused");
    assert_eq!(node.calls().len(), calls);
    assert_eq!(node.run(&["resume"]).code, Some(0));
    node.stop();
    node.serve(&[]);
}

#[test]
fn a_pause_expires_by_itself() {
    let node = Node::serving("");
    assert_eq!(node.run(&["pause", "--for", "1s"]).code, Some(0));
    let gap = eventually("the pause's end", || node.gaps("paused").pop().filter(|gap| gap["ended_at"] != Value::Null));
    assert!(time(&gap["ended_at"]) - time(&gap["at"]) >= 990);
    eventually_eq(|| node.gpus("status"), json!(["ok"]));
}

#[test]
fn a_pause_that_cannot_let_go_says_so_and_adds_no_stuck_thread() {
    let mut node = Node::serving("gpus=2");
    node.drive(&format!("gpu0.delay_ms={FOREVER}"));
    eventually_eq(|| node.gpus("status"), json!(["stale", "ok"]));
    let outcome = node.run(&["pause", "--for", "1h"]);
    assert!(outcome.code == Some(1) && outcome.stderr.contains("has not returned"), "{outcome:?}");
    eventually_eq(|| node.gpus("status"), json!(["stale", "ok"]));
    assert_eq!(node.threads_named("gpu-"), 2);
    node.drive("gpu0.delay_ms=");
    eventually_eq(|| node.gpus("status"), json!(["ok", "ok"]));
}

#[test]
fn a_machine_whose_only_gpu_has_gone_has_a_missing_gpu_and_a_sound_driver() {
    let mut node = Node::serving("");
    node.stop();
    node.drive("gpus=0");
    assert_eq!(node.cli(&["gpus"])["devices"][0]["status"], "missing");
}

#[test]
fn cudas_stub_library_is_named_and_its_banner_stays_out_of_stdout() {
    let node = Node::new("stub=1");
    let outcome = node.run(&["gpus", "--json"]);
    assert!(outcome.stdout.is_empty() && outcome.stderr.contains("is the stub library"), "{outcome:?}");
    let reply = node.agent(&[]).request("tools/call", json!({"name": "list_gpus", "arguments": {}}));
    assert_says(&reply["result"]["content"], "is the stub library");
}
