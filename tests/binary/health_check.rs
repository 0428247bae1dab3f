//! `health` and `diagnose --exit-code`, as Slurm runs them.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::{Node, eventually, eventually_eq, uuid};

/// The exit status and the one line.
fn health(node: &Node, flags: &[&str]) -> (i32, String) {
    let outcome = node.run(&[&["health", "--timeout", "60s"], flags].concat());
    assert_eq!(outcome.stdout.lines().count(), 1, "{outcome:?}");
    (outcome.code.unwrap(), outcome.stdout.trim_end().into())
}

fn finding(node: &Node, kind: &str) -> Value {
    eventually(kind, || {
        let findings = node.ask("diagnose?window=1s&active=true")["findings"].clone();
        findings.as_array()?.iter().find(|finding| finding["kind"] == kind).cloned()
    })
}

fn exit_code(node: &Node, window: &str) -> Option<i32> {
    node.run(&["diagnose", "--exit-code", "--window", window]).code
}

#[test]
fn a_hardware_xid_drains_the_node_until_a_reboot_however_short_the_window() {
    let mut node = Node::serving("");
    node.drive("gpu0.xids=31");
    eventually_eq(|| node.ask("diagnose")["verdict"].clone(), "WARNING".into());
    assert_eq!(exit_code(&node, "1h"), Some(0));

    node.drive("gpu0.xids=31 48");
    eventually_eq(|| exit_code(&node, "1h"), Some(4));
    eventually("the XID to leave the window", || (node.ask("events?window=1s")["count"] == 0).then_some(()));
    assert_eq!(exit_code(&node, "1s"), Some(4));

    node.stop();
    node.write("proc/sys/kernel/random/boot_id", "another-boot\n");
    node.serve(&[]);
    assert_eq!([exit_code(&node, "1h"), exit_code(&node, "1s")], [Some(0); 2]);
}

#[test]
fn a_node_that_is_not_observed_is_not_healthy_and_the_answer_says_why() {
    let mut node = Node::new("fail.nvmlInit_v2=9");
    let outcome = node.run(&["diagnose", "--exit-code"]);
    assert!(outcome.code == Some(5) && outcome.stdout.contains("gpulore serve"), "{outcome:?}");
    node.serve_until("/healthz", &[]);
    let outcome = node.run(&["diagnose", "--exit-code"]);
    assert!(outcome.code == Some(4) && outcome.stdout.contains("driver"), "{outcome:?}");
}

#[test]
fn a_node_that_cannot_work_is_unfit_on_every_surface_and_fit_once_it_can() {
    for (fault, cure, kind, action) in [
        ("gpu0.field230=1", "gpu0.field230=0", "reset_required", "reset_gpu"),
        ("gpu0.ecc_uncorrected=error:16", "gpu0.ecc_uncorrected=0", "reset_required", "reset_gpu"),
        ("fail.nvmlInit_v2=18", "fail.nvmlInit_v2=0", "driver_unavailable", "reboot"),
    ] {
        let mut node = Node::new(fault);
        node.serve_until("/healthz", &[]);
        let found = finding(&node, kind);
        assert_eq!(json!([found["severity"], found["action"]]), json!(["critical", action]));
        let (status, line) = health(&node, &[]);
        assert!(status == 1 && line.contains(&format!("({action})")), "{line}");
        assert_eq!(node.get("/api/v1/health").0, 503);
        let metrics = node.get("/metrics").1;
        let series = metrics.lines().find(|line| line.starts_with("gpulore_finding{") && line.contains(kind)).unwrap();
        assert!(series.contains(&format!("action=\"{action}\"")) && series.ends_with(" 1"), "{series}");

        node.stop();
        node.serve_until("/healthz", &[]);
        assert_eq!(finding(&node, kind)["id"], found["id"]);
        node.stop();
        node.drive(cure);
        node.serve(&[]);
        eventually_eq(|| health(&node, &[]), (0, "healthy: 1 GPU".into()));
        assert_eq!(node.get("/api/v1/health").0, 200);
    }
}

#[test]
fn without_a_recorder_health_reads_the_gpus_and_the_kernel_log_and_remembers() {
    let mut node = Node::new("gpus=2");
    assert_eq!(health(&node, &[]), (0, "healthy: 2 GPUs (no recorder is running)".into()));
    assert_eq!(health(&node, &["--expect-gpus", "8"]), (1, "2 of the 8 expected GPUs answer".into()));
    let (status, line) = health(&node, &["--kernel-log", "/nonexistent"]);
    assert!(status == 1 && line.starts_with("XIDs cannot be checked"), "{line}");
    assert_eq!(health(&node, &["--data-dir", "/proc/nonexistent"]).0, 0);

    node.drive("gpus=1");
    assert_eq!(health(&node, &[]), (1, format!("{}: gpu_lost (reboot)", uuid(1))));
    node.drive("gpus=2");
    node.write("kmsg", "4,1,1,-;NVRM: Xid (PCI:0000:a1:00): 95, pid=7, name=python, Uncontained: RST: Yes\n");
    assert_eq!(health(&node, &[]), (1, "GPU 1: XID 95 (reset_gpu)".into()));
}

#[test]
fn health_waits_neither_for_a_wedged_driver_nor_for_a_stopped_recorder() {
    let is_overdue = |node: &Node| {
        let outcome = node.run(&["health", "--timeout", "300ms", "--json"]);
        let verdict: Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!((outcome.code, &verdict["healthy"]), (Some(1), &json!(false)), "{outcome:?}");
    };
    is_overdue(&Node::new("delay_ms.nvmlInit_v2=600000"));
    let node = Node::serving("");
    node.server.as_ref().unwrap().signal(Signal::STOP);
    is_overdue(&node);
    node.server.as_ref().unwrap().signal(Signal::CONT);
}

#[test]
fn the_slurm_script_drains_and_resumes_and_leaves_an_administrators_reason_alone() {
    let mut node = Node::serving("");
    let program = |name: &str, script: &str| {
        let path = node.write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}\n"));
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
    };
    program("sinfo", "[ \"$REASON\" != fails ] && echo \"$REASON\"");
    program("scontrol", "echo \"$*\"");
    node.link("bin/gpulore", env!("CARGO_BIN_EXE_gpulore"));
    let check = |node: &Node, reason: &str, options: &str| {
        let settings = node.write("settings", format!("OPTIONS='--timeout 60s {options}'"));
        let gpulore = node.command(&[]);
        let mut script = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/slurm/health-check"));
        script.env_clear().envs(gpulore.get_envs().filter_map(|(name, value)| Some((name, value?))));
        script.env("PATH", node.path("bin")).env("SLURMD_NODENAME", "n7").env("REASON", reason);
        String::from_utf8(script.env("HEALTH_CHECK_SETTINGS", settings).output().unwrap().stdout).unwrap()
    };
    assert_eq!(check(&node, "none", ""), "");
    assert_eq!(check(&node, "gpulore: GPU 0: XID 79 (reboot)", ""), "update NodeName=n7 State=RESUME\n");
    assert_eq!(check(&node, "new fans", ""), "");

    node.drive("gpu0.xids=95");
    finding(&node, "xid");
    assert_eq!(check(&node, "none", ""), "update NodeName=n7 State=DRAIN Reason=gpulore: GPU 0: XID 95 (reset_gpu)\n");
    for (reason, options) in
        [("gpulore: GPU 0: XID 95 (reset_gpu)", ""), ("new fans", ""), ("none", "--misspelt"), ("fails", "")]
    {
        assert_eq!(check(&node, reason, options), "", "{reason}");
    }

    // Without the recorder's history, a fault may merely have been forgotten.
    node.stop();
    node.drive("gpu0.xids=");
    let elsewhere = format!("--data-dir {}", node.path("elsewhere").display());
    assert_eq!(check(&node, "gpulore: GPU 0: XID 95 (reset_gpu)", &elsewhere), "");
}
