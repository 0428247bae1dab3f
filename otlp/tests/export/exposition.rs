//! What a scrape shows.

use std::sync::Arc;

use gpulore_model::{Access, GpuStatus, Process, ProcessSample};
use gpulore_otlp::Exposition;

use crate::node::{Node, START, UUID, finding, job};
use crate::receiver::Receiver;

/// The values of the lines that begin with `name` and hold `part`.
fn values<'a>(text: &'a str, name: &str, part: &str) -> Vec<&'a str> {
    let lines = text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(part));
    lines.map(|line| line.rsplit_once(' ').unwrap().1).collect()
}

#[test]
fn a_scrape_has_the_latest_values_and_the_last_steps_peaks() {
    let node = Node::with_backlog(0);
    let exporter = node.export_to(&Receiver::http(), &[]);
    let exposition = Exposition::new(node.sources(), vec![exporter]);
    *node.jobs.lock() = vec![job(7, Some(3))];
    node.event(node.xid());
    node.run(1, 96);
    *node.jobs.lock() = vec![job(7, Some(1))];
    *node.findings.lock() = vec![finding(&node, START)];
    node.run(5, 57);
    let text = exposition.render().unwrap();
    assert!(text.contains(&format!(
        "hw_power_watts{{host_name=\"node-a\",hw_id=\"{UUID}\",gpu_index=\"0\",hw_type=\"gpu\",scraped=\"true\"}} 300.5\n"
    )));
    for (name, part, value) in [
        ("hw_gpu_utilization_ratio", "general", "0.57"),
        ("gpulore_gpu_utilization_max_ratio", "", "0.96"),
        ("gpulore_process_memory_usage_bytes", "process_pid=\"7\"", "1048576"),
        ("gpulore_process_memory_usage_max_bytes", "", "3145728"),
        ("gpulore_gpu_up", "", "1"),
        ("gpulore_xid_count_total", "xid=\"79\"", "1"),
        ("gpulore_xid_last_seen_seconds", "", &(START.0 / 1000 + 2).to_string()),
        ("gpulore_finding", "link_degraded", "1"),
        ("gpulore_export_refused_points_total", "", "0"),
        ("gpulore_source_up", "otlp", "1"),
    ] {
        assert_eq!(values(&text, name, part), [value], "{name}");
    }
    node.run(15, 57);
    assert_eq!(values(&exposition.render().unwrap(), "gpulore_gpu_utilization_max_ratio", ""), ["0.57"]);
}

#[test]
fn a_stale_gpu_or_a_missing_driver_shows_as_down_without_values() {
    let node = Node::with_backlog(5);
    let exposition = Exposition::new(node.sources(), Vec::new());
    node.live.lock().iter_mut().for_each(|gpu| (gpu.status, gpu.reading) = (GpuStatus::Stale, None));
    for status in ["stale", "unobserved"] {
        let text = exposition.render().unwrap();
        assert_eq!(
            (values(&text, "gpulore_gpu_up", ""), values(&text, "gpulore_gpu_down", status)),
            (vec!["0"], vec!["1"])
        );
        assert!(!text.contains("hw_power_watts") && !text.contains("_max_"));
        node.live.lock().take();
    }
}

#[test]
fn a_process_name_cannot_break_out_of_its_label_and_can_be_hidden() {
    let mut node = Node::new();
    let process = Arc::new(Process { name: Some("a\"} 1\nfake{b=\"\\\r\u{202e}".into()), ..Process::default() });
    *node.jobs.lock() = vec![ProcessSample { process, ..job(7, Some(1)) }];
    node.run(1, 50);
    let text = Exposition::new(node.sources(), Vec::new()).render().unwrap();
    assert_eq!(
        values(&text, "gpulore_process_memory_usage_bytes", "=\"a\\\"} 1\\nfake{b=\\\"\\\\\u{fffd}\u{fffd}\""),
        ["1048576"]
    );
    node.access = Access { gpus: None, hide_processes: true };
    assert!(!Exposition::new(node.sources(), Vec::new()).render().unwrap().contains("process"));
}

#[test]
fn dcgm_exporters_series_have_its_units_and_are_repeated_for_each_job() {
    let mut node = Node::new();
    let exposition = Exposition::new(node.sources(), Vec::new());
    let owned = |process| ProcessSample { process: Arc::new(process), ..job(7, Some(1)) };
    *node.jobs.lock() = vec![
        owned(Process { pid: 1, pod: Some("a\"b".into()), namespace: Some("ml".into()), ..Process::default() }),
        owned(Process { pid: 2, slurm_job: Some("77".into()), ..Process::default() }),
        owned(Process { pid: 3, slurm_job: Some("77".into()), ..Process::default() }),
        owned(Process { pid: 4, ..Process::default() }),
    ];
    node.run(2, 57);
    assert_eq!(values(&exposition.render_as_dcgm().unwrap(), "DCGM_FI_DEV_XID_ERRORS", "err_code=\"0\""), ["0"; 2]);
    node.event(node.xid());
    let text = exposition.render_as_dcgm().unwrap();
    for (name, value) in [
        ("DEV_GPU_UTIL", "57"),
        ("PROF_GR_ENGINE_ACTIVE", "0.57"),
        ("DEV_POWER_USAGE", "300.5"),
        ("DEV_TOTAL_ENERGY_CONSUMPTION", "300000"),
        ("DEV_XID_ERRORS", "79"),
    ] {
        let of = |part| values(&text, &format!("DCGM_FI_{name}"), part);
        assert_eq!([of(r#"namespace="ml",pod="a\"b""#), of(r#"hpc_job="77""#)], [[value]; 2], "{name}");
        assert_eq!(of("").len(), 2, "{name}");
    }

    node.access = Access { gpus: None, hide_processes: true };
    let hidden = Exposition::new(node.sources(), Vec::new()).render_as_dcgm().unwrap();
    assert!(
        values(&hidden, "DCGM_FI_DEV_GPU_UTIL", "") == ["57"] && !hidden.contains("pod=") && !hidden.contains("hpc_")
    );
    node.live.lock().take();
    assert!(exposition.render_as_dcgm().is_err());
}
