//! `--allocation-dir`, and the prolog and epilog that write it. The second suite has a real Slurm, and the kubelet.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::machine::{assert_says, table};
use crate::rig::{Node, column, eventually, eventually_eq, uuid};

const DAY: Duration = Duration::from_secs(86_400);

fn with_folder(script: &str) -> Node {
    let mut node = Node::new(script);
    fs::create_dir(node.path("jobs")).unwrap();
    node.set_env("GPULORE_ALLOCATION_DIR", node.path("jobs"));
    node
}

fn backdate(file: &str, age: Duration) {
    File::options().write(true).open(file).unwrap().set_modified(SystemTime::now() - age).unwrap();
}

/// Runs a script of deploy/slurm as slurmd does: without a PATH. It must never fail.
fn hook(node: &Node, name: &str, settings: &str, variables: &[(&str, &str)]) {
    let settings = node.write("settings", format!("DIR={}\n{settings}\n", node.path("jobs").display()));
    let mut script = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy/slurm").join(name));
    script.env_clear().env("GPULORE_SLURM_SETTINGS", settings).env("SLURM_CONF", node.path("slurm/slurm.conf"));
    assert!(script.envs(variables.iter().copied()).output().unwrap().status.success());
}

#[test]
fn files_as_people_and_other_tools_write_them_allocate_and_a_bad_line_stops_nothing_else() {
    let mut node = with_folder("gpus=4; gpu3.mig=1; gpu3.mig0=3g.40gb 2 0 40448 26; gpu3.mig1=2g.20gb 3 0 20096 17");
    node.write("jobs/0", "\u{feff}# ours\r\n\r\n11 0 physics\r\n\x1b[2J oops\r\n12\tada\r\n");
    node.write(&format!("jobs/{}", uuid(1).to_uppercase()), "11 0");
    node.write("jobs/2", "19,0,physics\n");
    node.write("jobs/3.3", b"# J\xfcrgen\n13 ada chemistry\n");
    node.write("jobs/9", "14\n");
    node.write("jobs/.draft", "15\n");
    let expected = json!([["slurm:11", "slurm:12"], ["slurm:11"], null, [], ["slurm:13"]]);
    assert_eq!(column(&node.cli(&["gpus"])["devices"], "allocated_to"), expected, "also with no recorder");
    node.serve(&[]);
    assert_eq!(node.gpus("allocated_to"), expected);
    assert_eq!(table(&json!([node.ask("job?job=11")]), &["user", "gpu_indices"]), json!([["root", [0, 1]]]));
    assert_eq!(node.ask("job?job=13")["account"], "chemistry");
    let source = node.source("allocations");
    assert_eq!(source["ok"], false);
    for part in ["jobs/0 line 4", "is no job id", "jobs/0 line 5", "is no UID", "names no GPU"] {
        assert_says(&source["detail"], part);
    }
    eventually("the log to name the line", || node.log().contains("jobs/0 line 4").then_some(()));
    assert!(!node.log().contains("\x1b[2J"));
}

#[test]
fn what_cannot_be_read_is_unknown_and_ends_no_allocation() {
    let mut node = with_folder("gpus=2");
    node.write("jobs/0", "11\n");
    rustix::fs::mkfifoat(rustix::fs::CWD, node.path("jobs/1"), rustix::fs::Mode::RWXU).unwrap();
    node.serve(&[]);
    assert_eq!(node.gpus("allocated_to"), json!([["slurm:11"], null]));
    fs::rename(node.path("jobs"), node.path("away")).unwrap();
    eventually_eq(|| node.gpus("allocated_to"), json!([null, null]));
    assert_says(&node.source("allocations")["detail"], "cannot be read");
    assert_eq!(node.ask("free")["gpus"], json!([]), "one that may be allocated is not offered");
    assert_eq!(node.ask("job?job=11")["outcome"], "running");
    fs::create_dir(node.path("jobs")).unwrap();
    eventually_eq(|| node.gpus("allocated_to"), json!([[], []]));
    assert_eq!(node.ask("job?job=11")["outcome"], "exited");
}

#[test]
fn a_line_that_a_crash_left_is_passed_over_unless_its_job_is_on_a_gpu() {
    let mut node = with_folder("gpus=4; gpu2.compute=4001:500");
    let booted = (SystemTime::now() - 30 * DAY).duration_since(SystemTime::UNIX_EPOCH).unwrap();
    node.write("proc/stat", format!("cpu 1 1 1 1\nbtime {}\n", booted.as_secs()));
    node.stage_process(4001, &["/opt/job"], "/slurm/uid_0/job_12/step_0", 100);
    for (gpu, days) in [(0, 31), (1, 15), (2, 15), (3, 13)] {
        backdate(&node.write(&format!("jobs/{gpu}"), format!("1{gpu}\n")), days * DAY);
    }
    node.serve(&[]);
    assert_eq!(node.gpus("allocated_to"), json!([[], [], ["slurm:12"], ["slurm:13"]]));
    let detail = &node.source("allocations")["detail"];
    assert_says(detail, "line 1: job 10 is passed over, since it was written before this boot");
    assert_says(detail, "job 11 is passed over, since it is older than --allocation-max-age");
    assert_eq!(node.ask("job?job=12")["user"], "root");

    // A later job renews the file, and not the line.
    node.stop();
    node.write("jobs/1", "11\n14\n");
    node.serve(&[]);
    assert_eq!(node.gpus("allocated_to")[1], json!(["slurm:14"]));
}

#[test]
fn an_arrays_task_is_known_from_its_environment_or_its_line_which_also_numbers_a_sluid() {
    let mut node = with_folder("gpu0.compute=4001:500 4002:400");
    node.stage_process(4001, &["/opt/job"], "/slurm/uid_0/job_9/step_0", 100);
    node.write("proc/4001/environ", "KEY=s3cr3t\0SLURM_JOB_ID=9\0SLURM_ARRAY_JOB_ID=2\0SLURM_ARRAY_TASK_ID=7\0");
    node.stage_process(4002, &["/opt/job"], "/slurmstepd.scope/sEKNKTV3WPV500/step_0", 100);
    node.write("jobs/0", "10 0 - 2_8\n");
    node.serve(&[]);
    eventually_eq(|| column(&node.ask("processes")["processes"], "slurm_array_task"), json!(["2_7", "2_8"]));
    assert_eq!(node.ask("job?job=2_8")["job_id"], "slurm:10");
}

#[test]
fn the_prolog_and_the_epilog_keep_other_jobs_lines_and_never_fail() {
    let node = with_folder("gpus=3");
    let allocated = || -> Value { column(&node.cli(&["gpus"])["devices"], "allocated_to") };
    let job = |id, gpus| {
        [("SLURM_JOB_ID", id), ("SLURM_JOB_GPUS", gpus), ("SLURM_JOB_UID", "0"), ("SLURM_JOB_ACCOUNT", "a b")]
    };
    for (id, gpus) in [("1", "0,1"), ("1", "0,1"), ("11", "1"), ("12", "")] {
        hook(&node, "prolog", "", &job(id, gpus));
    }
    assert_eq!(fs::read_to_string(node.path("jobs/1")).unwrap(), "1 0 a_b\n11 0 a_b\n");
    hook(&node, "epilog", "", &job("1", ""));
    assert_eq!(allocated(), json!([[], ["slurm:11"], []]));

    // Where Slurm confines a job to /dev/nvidia0, that is the GPU, whatever its index.
    node.write("slurm/cgroup.conf", "ConstrainDevices=yes\n");
    node.write("driver/0000:a2:00.0/information", format!("GPU UUID: \t {}\nDevice Minor: \t 0\n", uuid(2)));
    hook(&node, "prolog", &format!("DRIVER_GPUS={}", node.path("driver").display()), &job("13", "0"));
    assert_eq!(allocated(), json!([[], ["slurm:11"], ["slurm:13"]]));

    for name in ["prolog", "epilog"] {
        for settings in ["DIR=/dev/null/jobs", "if (", "exit 3", "PATH=/nowhere"] {
            hook(&node, name, settings, &job("14", "0"));
        }
        hook(&node, name, "", &[]);
    }
}
