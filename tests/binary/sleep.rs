//! `--let-gpus-sleep`, over a sysfs that the test writes.

use serde_json::{Value, json};

use crate::machine::time;
use crate::rig::{Node, eventually, eventually_eq};

/// Its power folder, and a node that is serving with one idle GPU that may suspend.
fn laptop(supply: &str, script: &str, flags: &[&str]) -> (String, Node) {
    let mut node = Node::new(script);
    node.use_trace();
    node.set_env("GPULORE_SYS_ROOT", node.path("sys"));
    node.write("sys/class/power_supply/supply0/type", format!("{supply}\n"));
    node.serve(flags);
    let bus_id = node.ask("metrics?index=0")["pci_bus_id"].as_str().unwrap().to_lowercase();
    let power = format!("sys/bus/pci/drivers/nvidia/{}/power", &bus_id[4..]);
    node.write(&format!("{power}/runtime_status"), "active\n");
    node.write(&format!("{power}/control"), "auto\n");
    (power, node)
}

#[test]
fn an_idle_gpu_sleeps_untouched_and_is_recorded_again_when_it_wakes() {
    let (power, mut node) = laptop("Battery", "gpu0.util=0", &[]);
    eventually_eq(|| node.gpus("status"), json!(["asleep"]));
    eventually_eq(|| node.calls().pop().unwrap().0, "nvmlShutdown".to_owned());
    assert_eq!((&node.ask("processes")["complete"], &node.ask("free")["enough"]), (&json!(false), &json!(false)));
    node.write(&format!("{power}/runtime_status"), "suspended\n");
    eventually_eq(|| node.source("sleep")["detail"].take(), json!("the GPUs are suspended"));
    let calls = node.calls().len();
    let sleep = node.events("sleep")[0].take();
    eventually("a second of sleep", || {
        node.ask("stats?window=1s")["notes"].to_string().contains("slept for 1s").then_some(())
    });

    assert_eq!((node.get("/readyz").0, &node.ask("gpus")["complete"]), (200, &json!(true)));
    assert_eq!(node.run(&["health"]).code, Some(0));
    assert_eq!(["free", "free?memory_mib=1000"].map(|question| node.ask(question)["enough"] == true), [true; 2]);
    assert_eq!(["processes", "peak?window=1s"].map(|question| node.ask(question)["complete"] == true), [true; 2]);
    assert_eq!(node.ask("events")["events"], json!([]));
    assert_eq!(node.ask("diagnose")["findings"], json!([]));
    assert!(node.get("/metrics").1.lines().any(|line| line.starts_with("gpulore_gpu_up") && line.ends_with(" 1")));
    assert_eq!(node.calls().len(), calls);

    node.drive("gpu0.util=80");
    node.write(&format!("{power}/runtime_status"), "active\n");
    eventually_eq(|| node.gpus("gpu_utilization_percent"), json!([80]));
    assert_ne!(node.events("sleep")[0]["ended_at"], Value::Null);
    assert_eq!(node.events("gap,gpu_lost"), json!([]));
    let at = time(&sleep["at"]) + 900;
    assert_eq!(node.ask(format!("gpus?at={at}"))["devices"][0]["status"], "asleep");
}

#[test]
fn a_gpu_is_kept_awake_while_it_is_held_or_where_sleep_is_not_wanted() {
    let nodes = [
        laptop("Battery", "gpu0.util=0; gpu0.compute=4001:900", &[]),
        laptop("Battery", "gpu0.util=3", &[]),
        laptop("Battery", "gpu0.util=0", &["--let-gpus-sleep", "never"]),
        laptop("Mains", "gpu0.util=0", &[]),
    ];
    let (_, willing) = laptop("Mains", "gpu0.util=0", &["--let-gpus-sleep", "always"]);
    eventually_eq(|| willing.gpus("status"), json!(["asleep"]));
    for (_, node) in &nodes {
        node.await_ticks(3);
        assert_eq!(node.events("sleep"), json!([]));
    }
}
