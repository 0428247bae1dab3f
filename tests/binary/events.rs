//! XIDs, throttling, memory errors and links: each is one event, and normal behaviour is none.

use serde_json::{Value, json};

use crate::machine::{FOREVER, assert_says, table, time};
use crate::rig::{Node, column, eventually, eventually_eq, uuid};

fn xids(node: &Node) -> Value {
    table(&node.events("xid"), &["index", "xid", "pid"])
}

/// The reason of each episode, and whether it has ended.
fn episodes(node: &Node, kind: &str) -> Value {
    node.events(kind)
        .as_array()
        .unwrap()
        .iter()
        .map(|event| json!([event["reason"], event["ended_at"].is_string()]))
        .collect()
}

#[test]
fn an_xid_is_one_event_whichever_sources_saw_it_also_across_a_restart() {
    let mut node = Node::serving("gpus=2");
    node.drive("gpu0.xids=31");
    eventually_eq(|| xids(&node), json!([[0, 31, null]]));
    node.log_xid(1, 0, 0, "31, pid=77, name=python, Ch 00000008");
    eventually_eq(|| xids(&node), json!([[0, 31, 77]]));
    node.drive("gpu0.xids=31 31");
    eventually_eq(|| xids(&node), json!([[0, 31, 77], [0, 31, null]]));
    node.stop();
    node.log_xid(2, 0, 0, "31, pid=78, name=python, Ch 00000008");
    node.log_xid(3, 0, 1, "79, GPU has fallen off the bus.");
    node.serve(&[]);
    eventually_eq(|| column(&node.events("xid"), "xid"), json!([31, 31, 79]));
    let causes = json!([["application", "warning"], ["application", "warning"], ["hardware", "critical"]]);
    assert_eq!(table(&node.events("xid"), &["reason", "severity"]), causes);
}

#[test]
fn an_xid_from_before_the_start_keeps_its_own_time() {
    let mut node = Node::new("");
    node.log_xid(1, 9000, 0, "48");
    node.log_xid(2, 2000, 7, "79");
    node.serve(&[]);
    eventually_eq(|| xids(&node), json!([[0, 48, null], [null, 79, null]]));
    let events = node.events("xid");
    assert!((time(&events[1]["at"]) - time(&events[0]["at"]) - 7000).abs() < 1000, "{events}");
    assert_says(&events[1]["message"], "0000:a7:00");
}

#[test]
fn an_xid_belongs_to_the_gpu_that_its_event_names() {
    let mut node = Node::serving("gpus=2; gpu0.xids_of=1");
    node.drive("gpu0.xids=31");
    eventually_eq(|| xids(&node), json!([[1, 31, null]]));
}

#[test]
fn fatal_lines_without_an_xid_are_read_though_the_driver_does_not_start() {
    let mut node = Node::serving("");
    node.stop();
    node.drive("fail.nvmlInit_v2=9");
    node.log_line(1, 30, "NVRM: GPU 0000:a0:00.0: GPU has fallen off the bus.");
    node.log_line(2, 20, "NVRM: GPU 0000:b3:00.0: RmInitAdapter failed! (0x62:0x65:2119)");
    node.log_line(3, 10, "nvidia-nvswitch1: SXid (PCI:0000:10:00.0): 20034, Fatal, Link 12 LTSSM Fault Up");
    node.serve_until("/healthz", &[]);
    let expected =
        json!([[0, "off_bus", "critical"], [null, "init_failed", "critical"], [null, "nvswitch", "critical"]]);
    eventually_eq(|| table(&node.events("gpu_lost,link"), &["index", "reason", "severity"]), expected);
}

#[test]
fn a_line_of_an_earlier_boot_is_not_read_again() {
    let mut node = Node::serving("");
    node.log_xid(1, 0, 0, "79");
    eventually_eq(|| column(&node.events("xid"), "xid"), json!([79]));
    node.stop();
    node.write("proc/sys/kernel/random/boot_id", "0b007000-9999-4222-8333-444455556666\n");
    node.use_shim();
    node.shift_clocks(60_000, 0);
    node.log_xid(2, 0, 0, "31");
    node.serve(&[]);
    assert_eq!(column(&node.events("xid"), "xid"), json!([79, 31]));
}

#[test]
fn a_kernel_log_may_be_absent_full_of_junk_or_rotated() {
    let mut node = Node::new("");
    std::fs::remove_file(node.path("kmsg")).unwrap();
    node.serve(&[]);
    assert_eq!(node.source("kernel_log")["ok"], false);
    node.write("kmsg", [vec![0xff; 100_000], b"\n6,1,1,-;other\n".to_vec()].concat());
    node.log_xid(2, 0, 0, "13");
    eventually_eq(|| column(&node.events("xid"), "xid"), json!([13]));
    assert_eq!(node.source("kernel_log")["ok"], true);
    node.write("kmsg", "");
    node.log_xid(3, 0, 0, "43");
    eventually_eq(|| column(&node.events("xid"), "xid"), json!([13, 43]));
}

#[test]
fn the_xid_of_a_hung_or_lost_gpu_arrives() {
    let mut node = Node::serving("gpus=3; gpu2.fail.nvmlDeviceRegisterEvents=3");
    assert_says(&node.source("nvml_events")["detail"], "GPU 2");
    node.drive(&format!("gpu0.delay_ms={FOREVER}; gpu0.xids=119"));
    eventually_eq(|| xids(&node), json!([[0, 119, null]]));
    node.drive("gpu1.fail=15; gpu1.xids=79");
    eventually_eq(|| xids(&node), json!([[0, 119, null], [1, 79, null]]));
}

#[test]
fn a_storm_is_a_few_events_that_count_it_all_and_hides_no_other() {
    let mut node = Node::serving("");
    node.drive(&format!("gpu0.xids={}48", "13 ".repeat(1500)));
    (0..1500).for_each(|sequence| node.log_xid(sequence, 0, 0, "45"));
    let counted = |code| {
        let events = node.events("xid");
        let of_code = events.as_array().unwrap().iter().filter(|event| event["xid"] == code);
        of_code.fold((0, 0), |(events, sum), event| (events + 1, sum + event["occurrences"].as_u64().unwrap_or(1)))
    };
    eventually_eq(|| [13, 45, 48].map(counted), [(10, 1500), (10, 1500), (1, 1)]);
}

#[test]
fn a_throttle_episode_is_one_event_with_an_end() {
    let mut node = Node::serving("");
    node.drive("gpu0.throttle=0x48; gpu0.temp=88");
    eventually_eq(|| episodes(&node, "throttle"), json!([["thermal", false]]));
    node.drive("gpu0.throttle=0x20");
    node.await_ticks(12);
    node.drive("gpu0.throttle=0x88");
    eventually_eq(|| episodes(&node, "throttle"), json!([["thermal", true], ["power_brake", false]]));
    node.stop();
    node.drive("gpu0.throttle=0");
    node.serve(&[]);
    assert_eq!(episodes(&node, "throttle"), json!([["thermal", true], ["power_brake", true]]));
}

#[test]
fn an_episode_that_a_crash_left_open_is_ended() {
    let mut node = Node::new("gpu0.throttle=0x8");
    node.serve(&["--flush-interval", "100ms"]);
    eventually_eq(|| episodes(&node, "throttle"), json!([["hw_slowdown", false]]));
    node.await_ticks(20);
    node.crash();
    node.drive("gpu0.throttle=0");
    node.serve(&[]);
    assert_eq!(episodes(&node, "throttle"), json!([["hw_slowdown", true]]));
}

#[test]
fn a_throttle_between_two_ticks_is_found_in_its_counter() {
    let mut node = Node::serving("gpu0.power_brake_ns=0");
    node.drive("gpu0.power_brake_ns=400000000");
    eventually_eq(|| episodes(&node, "throttle"), json!([["power_brake", true]]));
}

#[test]
fn memory_errors_are_reported_once_even_if_they_came_while_nobody_watched() {
    let mut node = Node::serving("gpu0.ecc_corrected=7; gpu0.remapped_correctable=1");
    let reasons = |node: &Node| table(&node.events("ecc,row_remap"), &["reason", "severity"]);
    node.drive("gpu0.ecc_corrected=9");
    eventually_eq(|| reasons(&node), json!([["corrected", "info"]]));
    node.stop();
    node.drive("gpu0.ecc_uncorrected=1");
    node.serve(&[]);
    eventually_eq(|| reasons(&node)[1].clone(), json!(["uncorrected", "critical"]));
    node.drive("gpu0.remap_pending=1");
    eventually_eq(|| reasons(&node)[2].clone(), json!(["pending", "warning"]));
    node.stop();
    node.serve(&[]);
    node.drive("gpu0.remap_failed=1");
    let all =
        json!([["corrected", "info"], ["uncorrected", "critical"], ["pending", "warning"], ["failed", "critical"]]);
    eventually_eq(|| reasons(&node), all);
}

#[test]
fn a_degraded_link_is_an_episode() {
    let mut node = Node::serving("gpu0.util=95");
    node.drive("gpu0.pcie_gen=1");
    eventually_eq(|| episodes(&node, "link"), json!([["pcie", false]]));
    node.drive("gpu0.pcie_gen=; gpu0.nvlinks_down=2");
    eventually_eq(|| episodes(&node, "link"), json!([["pcie", true], ["nvlink", false]]));
    node.drive("gpu0.nvlinks_down=; gpu0.pcie_width=8");
    eventually_eq(|| episodes(&node, "link"), json!([["pcie", true], ["nvlink", true], ["pcie", false]]));
    assert_says(&node.events("link")[2]["message"], "8 of the 16 lanes");
}

#[test]
fn links_that_were_changed_on_purpose_can_be_accepted() {
    let mut node = Node::serving("");
    node.drive("gpu0.pcie_width=8");
    eventually_eq(|| episodes(&node, "link"), json!([["pcie", false]]));
    assert_eq!(node.run(&["forget", "--links", &uuid(0)]).code, Some(0));
    node.await_ticks(12);
    assert_eq!(episodes(&node, "link"), json!([["pcie", true], ["accepted", false]]));
    eventually_eq(|| column(&node.ask("diagnose")["findings"], "active").to_string().contains("true"), false);
    node.drive("gpu0.pcie_width=4");
    eventually_eq(|| episodes(&node, "link")[2].clone(), json!(["pcie", false]));
}

#[test]
fn normal_behaviour_raises_no_warning() {
    let idle = "gpu0.pcie_gen=1; gpu0.pcie_width=4; gpu0.pstate=8; gpu0.throttle=0x21";
    let at_the_cap = "gpu1.util=100; gpu1.power_mw=500000; gpu1.throttle=0x4";
    let unbridged = "gpu2.name=Stand-in PCIe; gpu2.nvlinks_down=12";
    let node = Node::serving(&format!("gpus=3; {idle}; {at_the_cap}; {unbridged}"));
    node.await_ticks(3 * 35);
    assert_eq!(node.ask("events?min_severity=warning")["events"], json!([]));
    eventually("a verdict of OK", || (node.ask("diagnose?window=2s")["verdict"] == "OK").then_some(()));
}
