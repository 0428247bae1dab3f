//! MIG instances, and the physical GPU that they share.

use serde_json::{Value, json};

use crate::machine::{assert_says, table};
use crate::rig::{Node, column, eventually_eq};

const TWO_INSTANCES: &str =
    "gpu0.mig=1; gpu0.mig0=3g.40gb 1 0 40960 1024; gpu0.mig2=1g.10gb 5 0 10240 64; gpu0.compute=11:1000@0";

fn of_instance(node: &Node, position: usize, question: &str) -> Value {
    node.ask(format!("{question}?uuid={}", node.gpus("uuid")[position].as_str().unwrap()))
}

#[test]
fn an_instance_has_its_own_memory_processes_and_activity() {
    let node = Node::serving(&format!("{TWO_INSTANCES}; gpu0.gpm=1; gpu0.mig0.gpm2=75; gpu0.mig2.gpm2=5"));
    let devices =
        table(&node.ask("gpus")["devices"], &["index", "mig_profile", "memory_used_mib", "gpu_utilization_percent"]);
    assert_eq!(devices, json!([[0, "3g.40gb", 1024, null], [0, "1g.10gb", 64, null]]));
    let each = |question, field| [0, 1].map(|position| of_instance(&node, position, question)[field].as_f64());
    assert_eq!(each("metrics", "sm_active_percent"), [Some(75.0), Some(5.0)]);
    assert_eq!(each("processes", "count"), [Some(1.0), Some(0.0)]);
    assert_says(&node.ask("metrics?index=0")["unavailable"]["gpu_utilization_percent"], "MIG");
}

#[test]
fn one_call_gives_the_activity_of_every_instance() {
    let node = Node::serving(&format!("{TWO_INSTANCES}; gpu0.gpm=1; gpu0.mig0.gpm2=75; gpu0.mig2.gpm2=5"));
    let highest = |row: &Value| row["metrics"]["sm_active_percent"]["max"].clone();
    let of_each = || node.ask("stats")["instances"].as_array().map(|rows| rows.iter().map(highest).collect());
    eventually_eq(of_each, Some(json!([75, 5])));
    assert_eq!(highest(&of_instance(&node, 0, "stats")["gpus"][0]), 75);
    let series = table(&node.ask("history")["instances"], &["mig_profile", "metric"]);
    assert_eq!(series, json!([["3g.40gb", "sm_active_percent"], ["1g.10gb", "sm_active_percent"]]));
}

#[test]
fn seven_instances_draw_the_power_of_one_gpu() {
    let slices: String = (0..7).map(|slot| format!("; gpu0.mig{slot}=1g.10gb {slot} 0 10240 0")).collect();
    let node = Node::serving(&format!("gpu0.mig=1; gpu0.power_mw=250000{slices}"));
    assert_eq!(node.ask("gpus")["count"], 7);
    assert_eq!(node.ask("summary")["total_power_draw_watts"], 250);
}

#[test]
fn without_privileges_the_instances_stand_in_for_their_parent() {
    let shared_memory = "gpu0.mig3=1c.3g.40gb 1 1 40960 1024";
    let node = Node::serving(&format!(
        "{TWO_INSTANCES}; {shared_memory}; gpu0.parent_lists_fail=4; gpu0.mem_used_mib=error:4"
    ));
    assert_eq!(node.ask("metrics?index=0")["memory_used_mib"], 1088);
    assert_eq!(column(&of_instance(&node, 0, "processes")["processes"], "memory_used_mib"), json!([1000]));
}

#[test]
fn a_layout_may_change_while_it_runs() {
    let mut node = Node::serving("gpu0.util=40");
    node.drive(TWO_INSTANCES);
    eventually_eq(|| node.gpus("mig_profile"), json!(["3g.40gb", "1g.10gb"]));
    let replaced = node.gpus("uuid")[0].take();
    node.drive("gpu0.mig0=4g.40gb 2 0 40960 30000");
    eventually_eq(|| node.gpus("memory_used_mib"), json!([30000, 64]));
    let history = node.ask(format!("peak?uuid={}", replaced.as_str().unwrap()));
    assert_eq!(history["gpus"][0]["peak_memory_used_mib"], 1024);
    node.drive("gpu0.mig=0");
    eventually_eq(|| node.gpus("gpu_utilization_percent"), json!([40]));
    eventually_eq(
        || column(&node.events("mig_changed,gpu_lost"), "kind"),
        json!(["mig_changed", "mig_changed", "mig_changed"]),
    );
}
