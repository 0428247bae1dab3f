//! Real cards, idle and loaded: their readings come back, and nothing about them is a fault.

use gpulore_model::Metric;
use serde_json::{Value, json};

use crate::machine::table;
use crate::rig::{Node, eventually_eq};

/// The script's keys that are compared, each with its metric.
const COMPARED: [(&str, Metric); 8] = [
    ("mem_total_mib", Metric::MemoryTotal),
    ("temp", Metric::Temperature),
    ("power_mw", Metric::PowerDraw),
    ("power_limit_mw", Metric::PowerLimit),
    ("sm_mhz", Metric::SmClock),
    ("util", Metric::GpuUtilization),
    ("pcie_gen", Metric::PcieGeneration),
    ("pcie_width", Metric::PcieWidth),
];

/// Plays half of a card's script for longer than it takes to judge a link.
fn play(node: &mut Node, script: &str) {
    node.drive(&script.replace('\n', ";"));
    if node.server.is_none() {
        node.serve(&[]);
    }
    for (key, metric) in COMPARED {
        let Some(text) = script.lines().find_map(|line| line.strip_prefix(&format!("gpu*.{key}="))) else { continue };
        let expected = text.parse::<i64>().ok().map(|native| native / metric.info().native_per_unit);
        eventually_eq(|| node.ask("metrics?index=0")[metric.name()].as_f64().map(|value| value as i64), expected);
    }
    node.await_ticks(22);
    assert_eq!(node.ask("events?min_severity=warning")["events"], json!([]));
    let findings = table(&node.ask("diagnose")["findings"], &["severity", "kind"]);
    assert!(findings.as_array().unwrap().iter().all(|finding| finding[0] == "info"), "{findings}");
    assert_eq!(
        (&node.source("readings")["ok"], &node.ask("status")["rejected_samples"]),
        (&Value::Bool(true), &json!(0))
    );
}

#[test]
fn each_real_card_is_recorded_idle_and_loaded_with_no_warning() {
    let cards = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver/cards")).unwrap();
    let cards: Vec<_> = cards.map(|entry| entry.unwrap().path()).collect();
    assert_eq!(cards.len(), 6);
    std::thread::scope(|cases| {
        for card in &cards {
            let case = move || {
                let script = std::fs::read_to_string(card).unwrap();
                let (idle, loaded) = script.split_once("# loaded\n").unwrap();
                let mut node = Node::new("");
                play(&mut node, idle);
                play(&mut node, loaded);
            };
            std::thread::Builder::new().name(card.display().to_string()).spawn_scoped(cases, case).unwrap();
        }
    });
}
