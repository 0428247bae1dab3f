use std::collections::BTreeSet;

use gpulore_model::{Clock, SystemClock};
use serde_json::json;

use crate::machine::time;
use crate::rig::{Node, column, eventually};

#[test]
fn the_demo_tells_its_story_without_a_driver_and_stays_out_of_real_history() {
    let mut node = Node::new("");
    node.env.remove("LD_LIBRARY_PATH");
    node.use_shim();
    let start = std::env::var("DEMO_TIME").unwrap_or("2026-03-01T09:15:45Z".into());
    node.shift_clocks(time(&json!(start)) - SystemClock.now(), 0);
    node.serve(&["--demo"]);
    let peak = node.ask("peak?window=48h");
    assert_eq!((&peak["simulated"], &peak["complete"], &peak["count"]), (&json!(true), &json!(true), &json!(8)));

    // The story repeats daily, so these ends stand for every time of day at which it can be asked.
    for hours_ago in (0..24).step_by(3) {
        let diagnosis = node.ask(format!("diagnose?end=now-{hours_ago}h"));
        let findings = diagnosis["findings"].as_array().unwrap().iter();
        let mut found: BTreeSet<_> =
            findings.map(|found| (found["index"].as_u64().unwrap(), found["kind"].as_str().unwrap())).collect();
        found.remove(&(2, "straggler"));
        let expected = [
            (2, "thermal_throttle"),
            (3, "allocated_unused"),
            (5, "memory_leak"),
            (6, "idle_holder"),
            (7, "allocated_unused"),
            (7, "likely_oom"),
            (7, "memory_near_full"),
            (7, "xid"),
        ];
        assert_eq!(Vec::from_iter(found), expected);
    }
    check_jobs(&node);
    assert!(node.ask("events?window=24h&kinds=gap")["count"].as_u64().unwrap() > 0);
    let idlest = node.ask("usage?window=24h&group_by=user&sort=idle&limit=1");
    assert_eq!(column(&idlest["groups"], "key"), json!(["research", "other"]));

    let newest = node.ask("status")["newest_sample_at"].take();
    eventually("a live sample", || (node.ask("status")["newest_sample_at"] != newest).then_some(()));
    let jobs = |node: &Node| {
        node.ask(format!("process-history?window=24h&end={}", peak["end"].as_str().unwrap()))["count"].take()
    };
    let before = jobs(&node);
    node.stop();
    node.serve(&["--demo"]);
    assert_eq!(jobs(&node), before, "a restart continues the same processes");
    node.stop();
    assert_eq!(node.cli(&["peak", "--window", "all"])["gpus"], json!([]));
}

/// The store has each story two or three times, made up at different intervals.
fn check_jobs(node: &Node) {
    let stories = [
        ("bs32", "succeeded", "light_load"),
        ("bs64", "succeeded", "gpu"),
        ("train_audio", "exited", "cpu"),
        ("distill", "exited", "unused"),
        ("finetune", "likely_gpu_oom", "shared_gpu"),
    ];
    for (name, outcome, bottleneck) in stories {
        let mut jobs = node.ask(format!("jobs?window=47h&name={name}"))["jobs"].as_array().unwrap().clone();
        jobs.retain(|job| job["outcome"] != "running");
        assert!(!jobs.is_empty(), "{name}");
        for job in jobs {
            let report = node.ask(format!("job?job={}", job["job_id"].as_str().unwrap()));
            assert_eq!([&report["outcome"], &report["bottleneck"]["kind"]], [outcome, bottleneck], "{report}");
        }
    }
    let wasters = node.ask("usage?window=24h&group_by=user&sort=unused&limit=2");
    assert_eq!(column(&wasters["groups"], "key"), json!(["research", "robotics", "other"]));
}
