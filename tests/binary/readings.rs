//! Every metric of the catalogue, from the driver to an answer: right where it can be read, and null with a reason
//! where it cannot.

use std::collections::BTreeSet;

use gpulore_model::Metric;
use serde_json::{Value, json};

use crate::machine::{FOREVER, assert_says};
use crate::rig::{Node, eventually, eventually_eq, uuid};

/// A distinct value for each of the stand-in's keys, and what it must come out as.
const READINGS: &[(&str, u64, &str, u64)] = &[
    ("util", 81, "gpu_utilization_percent", 81),
    ("mem_util", 42, "memory_utilization_percent", 42),
    ("mem_used_mib", 8, "memory_used_mib", 8),
    ("mem_reserved_mib", 904, "memory_reserved_mib", 904),
    ("mem_total_mib", 40960, "memory_total_mib", 40960),
    ("temp", 66, "temperature_celsius", 66),
    ("mem_temp", 71, "memory_temperature_celsius", 71),
    ("power_mw", 312_000, "power_draw_watts", 312),
    ("power_instant_mw", 340_000, "power_instant_watts", 340),
    ("power_limit_mw", 450_000, "power_limit_watts", 450),
    ("energy_mj", 9_000_000, "energy_joules", 9000),
    ("sm_mhz", 1755, "sm_clock_mhz", 1755),
    ("mem_mhz", 1215, "memory_clock_mhz", 1215),
    ("sm_max_mhz", 1980, "sm_clock_max_mhz", 1980),
    ("fan1", 104, "fan_speed_percent", 104),
    ("encoder_util", 11, "encoder_utilization_percent", 11),
    ("decoder_util", 12, "decoder_utilization_percent", 12),
    ("gpm2", 77, "sm_active_percent", 77),
    ("gpm3", 33, "sm_occupancy_percent", 33),
    ("gpm5", 55, "tensor_active_percent", 55),
    ("gpm10", 44, "dram_active_percent", 44),
    ("gpm20", 100, "pcie_tx_kbps", 102_400),
    ("gpm21", 20_000, "pcie_rx_kbps", 20_480_000),
    ("gpm60", 6000, "nvlink_rx_mbps", 6000),
    ("gpm61", 7000, "nvlink_tx_mbps", 7000),
    ("pstate", 2, "performance_state", 2),
    ("throttle", 0x404, "throttle_reasons_mask", 0x404),
    ("power_cap_ns", 21_000_000_000, "throttle_power_cap_seconds", 21),
    ("sw_thermal_ns", 22_000_000_000, "throttle_sw_thermal_seconds", 22),
    ("hw_thermal_ns", 23_000_000_000, "throttle_hw_thermal_seconds", 23),
    ("power_brake_ns", 24_000_000_000, "throttle_power_brake_seconds", 24),
    ("ecc_corrected", 5, "ecc_corrected_errors", 5),
    ("ecc_uncorrected", 6, "ecc_uncorrected_errors", 6),
    ("ecc_corrected_lifetime", 15, "ecc_corrected_lifetime_errors", 15),
    ("ecc_uncorrected_lifetime", 16, "ecc_uncorrected_lifetime_errors", 16),
    ("remapped_correctable", 3, "remapped_correctable_rows", 3),
    ("remapped_uncorrectable", 4, "remapped_uncorrectable_rows", 4),
    ("remap_pending", 1, "row_remap_pending", 1),
    ("remap_failed", 0, "row_remap_failed", 0),
    ("recovery_action", 4, "recovery_action", 4),
    ("pcie_gen", 3, "pcie_generation", 3),
    ("pcie_gen_max", 4, "pcie_max_generation", 4),
    ("pcie_width", 8, "pcie_width_lanes", 8),
    ("pcie_width_max", 16, "pcie_max_width_lanes", 16),
    ("pcie_replays", 19, "pcie_replays", 19),
    ("nvlinks", 18, "nvlink_total_links", 18),
    ("nvlinks_down", 1, "nvlink_active_links", 17),
    ("nvlink_errors_per_link", 2, "nvlink_errors", 36),
];

/// A GPU that has everything.
fn script() -> String {
    READINGS.iter().fold("gpu*.gpm=1; gpu*.fans=2".into(), |all, (key, value, ..)| format!("{all}; gpu*.{key}={value}"))
}

/// The metrics whose values are not the scripted ones.
fn wrong(answer: &Value) -> Vec<(&'static str, Value)> {
    let differs = |row: &&(_, _, &str, u64)| answer[row.2].as_f64() != Some(row.3 as f64);
    READINGS.iter().filter(differs).map(|row| (row.2, answer[row.2].clone())).collect()
}

#[test]
fn the_first_answer_has_every_metric_in_its_unit_on_every_surface() {
    let mut node = Node::new(&script());
    assert_eq!(READINGS.len() + 2, Metric::OF_GPUS.len(), "a metric besides the process list's two has no row here");
    assert_eq!(wrong(&node.cli(&["metrics", "--index", "0"])), []);
    assert_eq!(wrong(&node.agent(&[]).tool("get_gpu_metrics", json!({"index": 0}))), []);
    node.serve(&[]);
    let answer = node.ask("metrics?index=0");
    assert_eq!(wrong(&answer), []);
    let identity =
        ["uuid", "driver_version", "cuda_version", "pci_bus_id", "serial"].map(|field| answer[field].clone());
    assert_eq!(identity, [uuid(0).as_str(), "570.124.06", "12.8", "00000000:A0:00.0", "57000000"]);
    node.drive("gpu0.util=3");
    eventually_eq(|| node.ask("metrics?index=0")["gpu_utilization_percent"].clone(), json!(3));
}

/// Sets every reading of GPU 0 to one value.
fn all_set_to(value: &str) -> String {
    READINGS.iter().map(|row| format!("gpu0.{}={value};", row.0)).collect()
}

fn metrics_with_values(node: &Node) -> Vec<&'static str> {
    let answer = node.ask("metrics?index=0");
    READINGS.iter().map(|row| row.2).filter(|metric| !answer[metric].is_null()).collect()
}

#[test]
fn junk_in_any_metric_is_dropped_and_counted_but_never_clamped() {
    let mut node = Node::serving(&script());
    node.drive(&all_set_to("0xffffffffffffffff"));
    // One sound reading, since a GPU that gives none at all is lost.
    node.drive("gpu0.temp=149");
    eventually_eq(|| metrics_with_values(&node), vec!["temperature_celsius"]);
    assert_says(&node.ask("metrics?index=0")["unavailable"]["gpu_utilization_percent"], "implausible");
    assert!(node.ask("status")["rejected_samples"].as_u64().unwrap() >= READINGS.len() as u64 - 1);
    assert_eq!(node.source("readings")["ok"], false);

    node.drive(&all_set_to(""));
    eventually_eq(|| wrong(&node.ask("metrics?index=0")), vec![]);
    let gauges = READINGS.iter().filter(|row| !Metric::from_name(row.2).unwrap().is_counter());
    for (_, _, metric, value) in gauges {
        let highest = if *metric == "temperature_celsius" { 149 } else { *value };
        let stats = node.ask(format!("stats?metrics={metric}"));
        assert_eq!(stats["gpus"][0]["metrics"][metric]["max"].as_f64(), Some(highest as f64), "{metric}");
    }
    assert_eq!(node.ask("peak")["gpus"][0]["peak_percent"], 81);
}

#[test]
fn what_is_unsupported_is_null_with_a_reason_and_is_picked_up_when_it_appears() {
    let mut node = Node::new(&script());
    node.drive(&all_set_to("error:3"));
    node.drive("gpu0.pcie_tx_kib_s=error:3; gpu0.pcie_rx_kib_s=error:3; gpu0.nvlink_kib=error:3");
    node.serve(&[]);
    assert_eq!(metrics_with_values(&node), [""; 0]);
    let answer = node.ask("metrics?index=0");
    assert_eq!(answer["status"], "ok");
    assert!(READINGS.iter().all(|row| answer["unavailable"][row.2].is_string()), "{answer}");
    assert_eq!(node.ask("status")["rejected_samples"], 0);
    node.drive(&all_set_to(""));
    eventually_eq(|| wrong(&node.ask("metrics?index=0")), vec![]);
}

#[test]
fn a_machine_without_device_memory_records_all_else() {
    let node = Node::serving("gpu0.util=50; gpu0.mem_total_mib=error:3");
    let gpu = &node.ask("peak")["gpus"][0];
    assert_eq!([&gpu["peak_percent"], &gpu["peak_memory_used_mib"]], [&json!(50), &Value::Null]);
    assert_eq!(node.ask("summary")["total_memory_used_mib"], Value::Null);
}

/// Every call that the collector makes for a GPU that has everything.
fn calls_on_a_gpu() -> Vec<String> {
    let mut node = Node::new(&script());
    node.drive("gpus=2; gpu1.gpm=0; gpu*.compute=4001:10");
    node.use_trace();
    node.cli(&["gpus"]);
    let symbols: BTreeSet<_> = node.calls().into_iter().filter(|call| call.1 >= 0).map(|call| call.0).collect();
    assert!(symbols.len() > 25, "{symbols:?}");
    symbols.into_iter().collect()
}

/// Gives GPU N a fault in the Nth call. One more GPU stays healthy.
fn one_fault_each(symbols: &[String], fault: &str, value: u64) -> String {
    symbols.iter().enumerate().map(|(gpu, symbol)| format!("gpu{gpu}.{fault}.{symbol}={value};")).collect()
}

fn node_with_a_gpu_for_each(symbols: &[String]) -> Node {
    let mut node = Node::new(&script());
    node.drive(&format!("gpus={}; gpu*.compute=4001:10", symbols.len() + 1));
    let without_gpm = symbols.iter().position(|symbol| symbol == "nvmlDeviceGetPcieThroughput").unwrap();
    node.drive(&format!("gpu{without_gpm}.gpm=0"));
    node
}

#[test]
fn any_call_may_fail_and_costs_only_its_own_metrics() {
    let symbols = calls_on_a_gpu();
    let mut node = node_with_a_gpu_for_each(&symbols);
    node.drive(&one_fault_each(&symbols, "fail", 999));
    node.serve(&["--interval", "1s"]);
    for (index, symbol) in symbols.iter().enumerate() {
        let is_nameless = ["nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID"].contains(&symbol.as_str());
        let answer = eventually(symbol, || {
            Some(node.ask(format!("metrics?index={index}")))
                .filter(|answer| answer["status"] == if is_nameless { "lost" } else { "ok" })
        });
        let lost_metrics = wrong(&answer);
        assert!(is_nameless || lost_metrics.len() < READINGS.len() / 2, "{symbol}: {lost_metrics:?}");
        for (metric, value) in lost_metrics.into_iter().filter(|_| !is_nameless) {
            // Without GPM, traffic comes from the older calls.
            let has_other_source = metric.ends_with("bps") && value == 0;
            assert!(
                has_other_source || (value.is_null() && answer["unavailable"][metric].is_string()),
                "{symbol}: {metric}"
            );
        }
    }
}

#[test]
fn any_call_may_hang_from_the_start_and_stalls_only_its_own_gpu() {
    let symbols = calls_on_a_gpu();
    let mut node = node_with_a_gpu_for_each(&symbols);
    node.drive(&one_fault_each(&symbols, "delay_ms", FOREVER));
    node.serve(&[]);
    let mut expected = vec!["stale"; symbols.len()];
    expected.push("ok");
    eventually_eq(|| node.gpus("status"), json!(expected));
    assert_eq!(node.threads_named("gpu-"), expected.len());
    node.stop();
}

#[test]
fn an_old_driver_gives_what_it_has() {
    let mut node =
        Node::new("gpu0.mem_used_mib=8; gpu0.mem_reserved_mib=904; gpu0.throttle=4; gpu0.compute=7:100 8:200");
    let newer = [
        "nvmlDeviceGetMemoryInfo_v2",
        "nvmlGpm*",
        "*Processes_v2",
        "*Processes_v3",
        "*EventReasons",
        "*Mig*",
        "*NumFans",
    ];
    node.use_driver_without(&newer);
    let answer = node.cli(&["metrics", "--index", "0"]);
    assert_eq!([&answer["memory_used_mib"], &answer["throttle_reasons"]], [&json!(912), &json!(["sw_power_cap"])]);
    assert_says(&answer["unavailable"]["memory_reserved_mib"], "counts reserved memory as used");
    assert_eq!(answer["process_count"], 2);
}

#[test]
fn a_new_driver_is_read_through_its_renumbered_fields_and_newer_calls() {
    let mut node = Node::new(&script());
    node.drive("driver=580.95.05");
    node.use_driver_without(&["nvmlDeviceGetTemperature", "*ThrottleReasons"]);
    assert_eq!(wrong(&node.cli(&["metrics", "--index", "0"])), []);
}

#[test]
fn a_field_is_read_in_whichever_type_it_comes() {
    for value_type in 0..=6 {
        let node = Node::new(&format!("gpu0.field_type={value_type}; gpu0.mem_temp=71"));
        assert_eq!(node.cli(&["metrics", "--index", "0"])["memory_temperature_celsius"], 71, "type {value_type}");
    }
}

#[test]
fn an_integer_that_the_driver_tags_as_a_double_is_read_as_the_integer() {
    let node = Node::new("gpu0.field_type=0; gpu0.field_mistagged=1; gpu0.mem_temp=71; gpu0.ecc_corrected=3");
    let answer = node.cli(&["metrics", "--index", "0"]);
    assert_eq!([&answer["memory_temperature_celsius"], &answer["ecc_corrected_errors"]], [71, 3]);
}

#[test]
fn power_far_over_the_limit_is_rejected_and_an_overshoot_is_kept() {
    let mut node = Node::serving("gpu0.power_limit_mw=300000; gpu0.power_mw=3700000");
    assert_says(&node.ask("metrics?index=0")["unavailable"]["power_draw_watts"], "implausible");
    node.drive("gpu0.power_mw=320000");
    eventually_eq(|| node.ask("metrics?index=0")["power_draw_watts"].clone(), json!(320));
    let metrics = &node.ask("stats?metrics=power_draw_watts")["gpus"][0]["metrics"];
    assert_eq!(metrics["power_draw_watts"]["max"].as_f64(), Some(320.0));
}

#[test]
fn without_gpm_traffic_comes_from_all_nvlinks_and_the_spot_sample() {
    let node = Node::serving("gpu0.nvlink_tx_mib_s=12000; gpu0.pcie_rx_kib_s=20000000");
    eventually("NVLink's rate", || {
        node.ask("metrics?index=0")["nvlink_tx_mbps"].as_u64().filter(|rate| rate.abs_diff(12_000) < 240)
    });
    assert_eq!(node.ask("metrics?index=0")["pcie_rx_kbps"], 20_000_000);
}

#[test]
fn a_counter_that_restarts_never_gives_a_negative_amount() {
    let mut node = Node::serving("gpu0.energy_mj=9000000; gpu0.nvlink_kib=900000000");
    for (millijoules, joules) in [(9_030_000, 9030), (20_000, 20)] {
        node.drive(&format!("gpu0.energy_mj={millijoules}; gpu0.nvlink_kib=0"));
        eventually_eq(|| node.ask("metrics?index=0")["energy_joules"].as_f64(), Some(joules.into()));
    }
    node.await_ticks(25);
    let metrics = &node.ask("stats?metrics=energy_joules,nvlink_tx_mbps")["gpus"][0]["metrics"];
    let figures =
        [&metrics["energy_joules"]["increase"], &metrics["energy_joules"]["resets"], &metrics["nvlink_tx_mbps"]["max"]];
    assert_eq!(figures.map(Value::as_f64), [50.0, 1.0, 0.0].map(Some));
}

#[test]
fn a_gpu_without_an_energy_counter_has_its_power_integrated_with_a_note() {
    let node = Node::serving("gpu0.energy_mj=error:3; gpu0.power_mw=360000");
    node.await_ticks(10);
    let usage = node.ask("usage?window=all");
    assert!(usage["total"]["energy_kwh"].as_f64().unwrap() >= 0.9e-4, "{usage}");
    assert_says(&usage["notes"], "power");
}

#[test]
fn questions_cause_no_driver_call() {
    let mut node = Node::new("gpus=2; gpu*.compute=4001:10");
    node.use_trace();
    node.serve(&["--interval", "1h"]);
    // All that goes on between two ticks: the wait for XIDs, and the check for a new driver.
    let background = ["nvmlEventSetWait_v2", "nvmlDeviceGetCount_v2", "nvmlSystemGetDriverVersion"];
    let calls = || node.calls().into_iter().filter(|call| !background.contains(&call.0.as_str())).count();
    let questions = ["gpus", "metrics?index=1", "processes", "summary", "diagnose", "status"];
    // Tried again if the hour turns meanwhile.
    eventually("a hundred questions without a call", || {
        let before = calls();
        std::thread::scope(|clients| {
            for question in questions.iter().cycle().take(100) {
                clients.spawn(|| assert!(matches!(node.get(&format!("/api/v1/{}", *question)).0, 200 | 429)));
            }
        });
        (calls() == before).then_some(())
    });
}

#[test]
fn a_slow_call_is_made_less_often_until_it_recovers_and_status_says_so() {
    let mut node = Node::new("gpu0.delay_ms.nvmlDeviceGetTotalEnergyConsumption=30");
    node.use_trace();
    node.serve(&[]);
    eventually_eq(|| node.source("pacing")["ok"].clone(), json!(false));
    assert_says(&node.source("pacing")["detail"], "slow calls are made less often: energy");
    let counts =
        || ["nvmlDeviceGetTotalEnergyConsumption", "nvmlDeviceGetPowerUsage"].map(|symbol| node.count_calls(symbol));
    let before = counts();
    node.await_ticks(24);
    let after = counts();
    assert!((after[0] - before[0]) * 3 <= after[1] - before[1], "{before:?} {after:?}");
    assert!(node.ask("metrics?index=0")["energy_joules"].is_number());
    node.drive("gpu0.delay_ms.nvmlDeviceGetTotalEnergyConsumption=");
    eventually_eq(|| node.source("pacing")["ok"].clone(), json!(true));
}

#[test]
fn process_lists_of_a_few_milliseconds_are_held_to_the_budget_that_all_gpus_share() {
    let lists = ["Compute", "Graphics", "MPSCompute"];
    let delays = lists.map(|list| format!("gpu*.delay_ms.nvmlDeviceGet{list}RunningProcesses_v2=5")).join(";");
    let node = Node::serving(&format!("gpus=12; gpu*.compute=4001:10; {delays}"));
    eventually("slower lists", || node.source("pacing")["detail"].as_str()?.contains("processes (every").then_some(()));
    let status = node.ask("status");
    assert_eq!(status["driver_budget_percent"], 5);
    assert!(status["driver_time_percent"].as_f64().unwrap() > 0.0, "{status}");
    assert_eq!(node.ask("processes")["count"], 12);
}
