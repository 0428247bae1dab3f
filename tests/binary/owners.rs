//! Who is on a GPU.

use std::fs;

use serde_json::{Value, json};

use crate::machine::{assert_says, table};
use crate::rig::{Node, column, eventually_eq};

/// Some fields of each process, in order of PID.
fn listed(answer: &Value, fields: &[&str]) -> Value {
    let mut rows = answer["processes"].clone();
    rows.as_array_mut().unwrap().sort_by_key(|row| (row["pid"].as_u64(), row["first_seen"].to_string()));
    table(&rows, fields)
}

#[test]
fn a_process_is_traced_to_its_pod_or_job_and_its_arguments_are_never_stored() {
    let (pod, container) = ("0a1b2c3d-1111-4222-8333-444455556666", "c0".repeat(32));
    let mut node = Node::new("gpu0.compute=11:900 12:500 13:100; gpu0.sm=11:60 12:25");
    let argv = ["/usr/bin/python3", "-u", "/srv/train.py", "--token", "s3cr3t"];
    node.stage_process(11, &argv, &format!("/kubepods/burstable/pod{pod}/{container}"), 100);
    node.stage_process(12, &["/opt/gmx"], "/system.slice/slurmstepd.scope/job_8812/step_0", 100);
    node.write("proc/12/status", "Uid:\t54321\t54321\t54321\t54321\n");
    node.write(&format!("pods/research_trainer-0_{pod}/log"), "");
    node.serve(&[]);
    let fields = ["name", "script", "user", "container_id", "pod", "namespace", "slurm_job", "sm_utilization_percent"];
    let expected = json!([
        ["python3", "train.py", "root", container, "trainer-0", "research", null, 60],
        ["gmx", null, "54321", null, null, null, "8812", 25],
        [null, null, null, null, null, null, null, 0],
    ]);
    assert_eq!(listed(&node.ask("processes"), &fields), expected);
    assert!(!node.ask("process-history").to_string().contains("s3cr3t"));
}

#[test]
fn a_process_in_two_lists_is_one_row_and_unknown_memory_is_null() {
    let node =
        Node::serving("gpu0.compute=11:500 13:? 14:99999999999; gpu0.graphics=11:500 12:40; gpu0.sm=11:4000000000");
    let expected = json!([
        [11, "compute", 500, null],
        [12, "graphics", 40, 0],
        [13, "compute", null, 0],
        [14, "compute", null, 0]
    ]);
    assert_eq!(listed(&node.ask("processes"), &["pid", "type", "memory_used_mib", "sm_utilization_percent"]), expected);
}

#[test]
fn stray_bytes_in_a_name_affect_nothing_else() {
    let mut node = Node::new("");
    node.write("script", b"gpu0.name=Stand\xffin\ngpu0.compute=11:500\ngpu0.util=7\n");
    node.stage_process(11, &["/opt/job"], "/", 100);
    node.write("proc/11/cmdline", b"/opt/j\xffb\0");
    node.write("proc/11/status", b"Name:\tj\xffb\nUid:\t0\t0\t0\t0\n");
    node.serve(&[]);
    assert_eq!(
        listed(&node.ask("processes"), &["name", "user", "memory_used_mib"]),
        json!([["j\u{fffd}b", "root", 500]])
    );
    assert_eq!(
        table(&node.ask("gpus")["devices"], &["name", "gpu_utilization_percent"]),
        json!([["Stand\u{fffd}in", 7]])
    );
}

#[test]
fn a_list_that_cannot_be_read_is_not_an_empty_one() {
    let mut node = Node::serving("gpu0.compute=11:500; gpu0.graphics=12:40");
    for list in ["compute", "graphics"] {
        node.drive(&format!("gpu0.{list}=error:4"));
        eventually_eq(|| node.ask("processes")["complete"].clone(), json!(false));
        assert_says(&node.source("processes")["detail"], "permission");
        node.drive("gpu0.compute=11:500; gpu0.graphics=12:40");
        eventually_eq(|| node.ask("processes")["count"].clone(), json!(2));
    }
    assert_eq!(node.events("process_exited"), json!([]));
    assert_eq!(node.ask("process-history")["count"], 2);
}

#[test]
fn a_failing_list_that_was_empty_leaves_the_others_with_a_note() {
    let node = Node::serving("gpu0.compute=11:500; gpu0.mps=error:999");
    let answer = node.ask("processes");
    assert_eq!(answer["count"], 1);
    assert_says(&answer["notes"], "MPS clients are not listed");
}

#[test]
fn a_list_longer_than_the_first_buffer_is_read_whole() {
    let rows: String = (1..=300).map(|pid| format!("{pid}:1 ")).collect();
    assert_eq!(Node::new(&format!("gpu0.compute={rows}")).cli(&["metrics", "--index", "0"])["process_count"], 300);
}

#[test]
fn the_wide_records_of_driver_535_give_right_rows() {
    for lacks_v2 in [false, true] {
        let mut node = Node::new("driver=535.54.03; gpu0.compute=11:100 12:200 13:300");
        if lacks_v2 {
            node.use_driver_without(&["*Processes_v2"]);
        }
        assert_eq!(
            listed(&node.cli(&["processes"]), &["pid", "memory_used_mib"]),
            json!([[11, 100], [12, 200], [13, 300]])
        );
    }
}

#[test]
fn a_pid_that_is_used_again_is_another_process() {
    let mut node = Node::new("gpu0.compute=11:500");
    node.stage_process(11, &["/opt/first"], "/", 100);
    node.serve(&[]);
    node.stage_process(11, &["/opt/second"], "/", 200);
    let history = || listed(&node.ask("process-history"), &["name", "running"]);
    eventually_eq(history, json!([["first", false], ["second", true]]));
}

#[test]
fn a_process_stays_one_across_a_restart_and_its_exit_from_proc() {
    let mut node = Node::new("gpu0.compute=11:500 12:100");
    node.stage_process(11, &["/opt/job"], "/", 100);
    node.serve(&[]);
    node.stop();
    node.serve(&[]);
    fs::remove_dir_all(node.path("proc/11")).unwrap();
    node.drive("gpu0.compute=11:600 12:100");
    let history = || listed(&node.ask("process-history"), &["pid", "name", "peak_memory_mib"]);
    eventually_eq(history, json!([[11, "job", 600], [12, null, 100]]));
}

#[test]
fn in_another_pid_namespace_only_a_process_with_a_gpu_open_is_named() {
    let node = Node::new("gpu0.compute=0:10 0:20 11:500 12:600 13:700");
    node.link("proc/self/ns/pid", "pid:[4026532777]");
    node.stage_process(11, &["/bin/stranger"], "/", 100);
    node.link("proc/11/fd/0", "/dev/null");
    node.stage_process(12, &["/opt/job"], "/", 100);
    node.link("proc/12/fd/7", "/dev/nvidia0");
    let expected = json!([[null, null, 30], [null, null, 500], ["job", "root", 600], [null, null, 700]]);
    assert_eq!(listed(&node.cli(&["processes"]), &["name", "user", "memory_used_mib"]), expected);
}

#[test]
fn the_mps_server_is_listed_but_its_clients_split_the_gpu() {
    let mut node = Node::new("gpu0.util=80; gpu0.compute=10:27; gpu0.mps=11:500 12:500; gpu0.sm=10:80");
    node.stage_process(10, &["nvidia-cuda-mps-server"], "/", 100);
    node.stage_process(11, &["/opt/a"], "/", 100);
    node.stage_process(12, &["/opt/b"], "/", 100);
    node.serve(&[]);
    assert_eq!(listed(&node.ask("processes"), &["pid", "memory_used_mib"]), json!([[10, 27], [11, 500], [12, 500]]));
    node.await_ticks(12);
    let usage = node.ask("usage?group_by=process");
    let holders: Vec<_> = usage["groups"].as_array().unwrap().iter().filter(|group| !group["pid"].is_null()).collect();
    assert!(
        matches!(holders[..], [a, b] if a["held_gpu_hours"] == b["held_gpu_hours"] && a["pid"] != 10 && b["pid"] != 10),
        "{usage}"
    );
}

#[test]
fn the_memory_of_a_peak_is_listed_with_it() {
    let mut node = Node::serving("gpu0.mem_used_mib=1000; gpu0.compute=11:1000");
    // The list is read every tenth tick, and one such read at a time can be brought forward.
    for mib in [2000, 3000] {
        node.await_ticks(23);
        node.drive(&format!("gpu0.mem_used_mib={mib}; gpu0.compute=11:{mib}"));
        eventually_eq(|| node.ask("peak")["gpus"][0]["peak_memory_used_mib"].clone(), json!(mib));
        node.await_ticks(2);
        assert_eq!(column(&node.ask("peak")["gpus"][0]["processes_at_peak_memory"], "memory_used_mib"), json!([mib]));
    }
}

#[test]
fn an_exited_process_leaves_the_export_and_stays_in_history() {
    let mut node = Node::serving("gpu0.compute=4190001:500");
    assert!(node.get("/metrics").1.contains("4190001"));
    node.drive("gpu0.compute=4190002:500");
    eventually_eq(|| node.get("/metrics").1.contains("4190001"), false);
    assert_eq!(listed(&node.ask("process-history"), &["pid", "running"]), json!([[4190001, false], [4190002, true]]));
    eventually_eq(|| column(&node.events("process_exited"), "pid"), json!([4190001]));
}

#[test]
fn without_processes_no_list_is_read_and_no_xid_names_one() {
    let mut node = Node::new("gpu0.compute=11:500");
    node.use_trace();
    node.log_xid(1, 0, 0, "31, pid=11, name=tenant");
    node.serve(&["--no-processes"]);
    eventually_eq(|| column(&node.events("xid"), "xid"), json!([31]));
    node.stop();
    assert!(!node.calls().iter().any(|call| call.0.contains("Process")));
    assert_eq!(
        table(&node.cli(&["events", "--kinds", "xid"])["events"], &["pid", "process_name"]),
        json!([[null, null]])
    );
}

#[test]
fn a_slurm_job_whose_cgroup_has_no_number_is_named_by_its_step_daemon() {
    let node = Node::new("gpu0.compute=11:500 12:500");
    let cgroup = |rest| format!("/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/{rest}");
    node.stage_process(9, &["slurmstepd: [3385.0]"], &cgroup("slurm"), 100);
    node.stage_process(10, &["slurmstepd: [1.0]"], &cgroup("user/task_0"), 100);
    node.stage_process(11, &["/opt/job"], &cgroup("user/task_0"), 100);
    node.stage_process(12, &["/opt/orphan"], &cgroup("user/task_0"), 100);
    for (pid, parent) in [(10, 9), (11, 10)] {
        let stat = fs::read_to_string(node.path(&format!("proc/{pid}/stat"))).unwrap();
        node.write(&format!("proc/{pid}/stat"), stat.replace(") S 0", &format!(") S {parent}")));
    }
    assert_eq!(listed(&node.cli(&["processes"]), &["slurm_job"]), json!([["3385"], ["sEKNKTV3WPV500"]]));
}

#[test]
fn a_blocked_read_of_proc_costs_only_that_owner_and_only_for_now() {
    let mut node = Node::new("gpu0.compute=11:500 12:100");
    node.stage_process(11, &["/opt/stuck"], "/", 100);
    node.stage_process(12, &["/opt/free"], "/", 100);
    let cmdline = node.path("proc/11/cmdline");
    fs::remove_file(&cmdline).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &cmdline, rustix::fs::Mode::RWXU).unwrap();
    node.serve(&[]);
    eventually_eq(|| node.source("owners")["ok"].clone(), json!(false));
    eventually_eq(|| listed(&node.ask("processes"), &["name", "memory_used_mib"]), json!([[null, 500], ["free", 100]]));
    assert_eq!((node.gpus("status"), node.run(&["pause", "--for", "1s"]).code), (json!(["ok"]), Some(0)));
    eventually_eq(|| node.gpus("status"), json!(["ok"]));

    fs::write(&cmdline, "/opt/stuck\0").unwrap();
    eventually_eq(|| listed(&node.ask("process-history"), &["pid", "name"]), json!([[11, "stuck"], [12, "free"]]));
    assert_eq!(node.source("owners")["ok"], true);
}

#[test]
fn a_placeholder_pid_is_no_process() {
    assert_eq!(Node::new("gpu0.compute=0:0; gpu0.graphics=0:?").cli(&["processes"])["count"], 0);
}

#[test]
fn a_call_that_is_exported_but_unsupported_gives_way_to_its_next_version() {
    let unsupported =
        "gpu0.fail.nvmlDeviceGetComputeRunningProcesses_v2=3; gpu0.fail.nvmlDeviceGetProcessUtilization=3";
    let node = Node::new(&format!("gpu0.compute=11:500; gpu0.sm=11:60; {unsupported}"));
    assert_eq!(listed(&node.cli(&["processes"]), &["pid", "sm_utilization_percent"]), json!([[11, 60]]));
}

#[test]
fn in_a_container_a_list_that_leaves_use_unexplained_is_partial() {
    let cases = [
        ("gpu0.util=95", 1),
        ("gpu0.mem_used_mib=9000; gpu0.compute=11:500", 1),
        ("gpu0.util=95; gpu0.mem_used_mib=510; gpu0.compute=11:500", 0),
        ("driver=535.183.01; gpu0.util=95", 0),
    ];
    for (script, is_partial) in cases {
        let node = Node::new(script);
        node.link("proc/self/ns/pid", "pid:[4026532777]");
        let answer = node.cli(&["metrics", "--index", "0"]);
        assert_eq!(answer["process_list_partial"], is_partial, "{script}");
        assert_eq!(answer["notes"].to_string().contains("PID namespace"), is_partial == 1, "{answer}");
    }
}
