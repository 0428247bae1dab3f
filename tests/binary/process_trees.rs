//! What a job's real processes use of the host: competing for a core, blocked, idle and killed.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use crate::machine::table;
use crate::rig::{Node, Running, column, eventually, eventually_eq};
use crate::run::Run;

/// A parent cannot be woken while its `vfork` child lives, just as while it waits for a disk.
const BLOCKED: &str = "#include <unistd.h>\nint main(void) { char c; if (!vfork()) _exit(read(0, &c, 1)); }";

fn serving(script: &str) -> Node {
    let mut node = Node::new(script);
    node.use_real_processes();
    node.serve(&[]);
    node
}

/// Its report, once it has worked for long enough to be judged.
fn judged(node: &Node, job: &str) -> Value {
    eventually("a report of some length", || {
        let report: Value = serde_json::from_str(&node.get(&format!("/api/v1/job?job={job}")).1).unwrap();
        (report["time"]["working_seconds"].as_f64()? > 11.0 && report["cpu"]["waiting_for_io_percent"].is_number())
            .then_some(report)
    })
}

#[test]
fn waiting_for_a_core_or_a_disk_is_named_and_waiting_on_a_pipe_is_neither() {
    let mut node = serving("gpus=3; gpu*.util=20; gpu*.mem_used_mib=60000");
    let compiled =
        Command::new("cc").arg(node.write("blocked.c", BLOCKED)).arg("-o").arg(node.path("blocked")).status();
    assert!(compiled.unwrap().success());
    let cores = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..).find(|&core| cores.is_set(core)).unwrap();
    let loaders = format!("for n in 1 2 3; do taskset -c {core} nice timeout --foreground 60 yes >/dev/null & done");
    let mut runs = [
        Run::start(&node, "starved", &format!("{loaders}; echo $$; read line")),
        Run::start(&node, "reading", "echo $$; exec ./blocked"),
        Run::start(&node, "piped", "echo $$; cat | cat"),
    ];
    for (gpu, run) in runs.iter_mut().enumerate() {
        node.drive(&format!("gpu{gpu}.compute={}:60000", run.pid()));
    }

    let reports = ["starved", "reading", "piped"].map(|job| judged(&node, job));
    assert_eq!(reports.each_ref().map(|report| &report["bottleneck"]["kind"]), ["cpu", "io", "unknown"], "{reports:?}");
    let [starved, reading, piped] = reports.map(|report| report["cpu"].clone());
    assert_eq!(starved["allowed_cores"], 1);
    assert!(starved["waiting_for_cpu_percent"].as_f64() > Some(60.0), "three on one core: {starved}");
    assert!(starved["mean_cores"].as_f64() > Some(0.0) && starved["mean_cores"].as_f64() < Some(1.1), "{starved}");
    assert!(reading["waiting_for_io_percent"].as_f64() > Some(70.0), "{reading}");
    assert!(
        piped["mean_cores"].as_f64() < Some(0.02) && piped["waiting_for_io_percent"].as_f64() < Some(20.0),
        "{piped}"
    );
    assert!(piped["waiting_for_cpu_percent"].as_f64().unwrap() < 10.0, "{piped}");
    let rows = node.ask("processes?index=1")["processes"].clone();
    assert_eq!(table(&rows, &["job_id", "state"]), json!([["run:reading", "blocked"]]));
}

#[test]
fn a_launchers_ranks_are_one_job_with_their_loaders_memory_and_the_kernels_kill() {
    let mut node = serving("gpus=2");
    // Each rank has a loader that holds 40 MB.
    let rank = "(held=$(head -c 40000000 /dev/zero | tr '\\0' x); sleep 60; :) & echo $$ $!; wait";
    node.write("rank", rank);
    let mut command = Command::new("/bin/sh");
    command.arg0("mpirun").args(["-c", "sh rank & sh rank & wait"]).current_dir(node.path(""));
    let mut launcher = Running(command.stdout(Stdio::piped()).process_group(0).spawn().unwrap());
    let lines = BufReader::new(launcher.0.stdout.take().unwrap()).lines().take(2);
    let pids: Vec<Vec<i32>> =
        lines.map(|line| line.unwrap().split(' ').map(|pid| pid.parse().unwrap()).collect()).collect();
    node.drive(&format!("gpu0.compute={}:500; gpu1.compute={}:500", pids[0][0], pids[1][0]));
    let job = format!("launcher:{}", launcher.0.id());
    eventually_eq(|| column(&node.ask("processes")["processes"], "job_id"), json!([job, job]));
    let report = |node: &Node| node.ask(format!("job?job={job}"));
    eventually("both loaders' memory", || report(&node)["cpu"]["peak_rss_mib"].as_u64().filter(|&mib| mib > 75));
    assert!(node.ask("processes")["processes"][0]["rss_mib"].as_u64().unwrap() < 20);

    kill_process(Pid::from_raw(pids[1][1]).unwrap(), Signal::KILL).unwrap();
    node.log_line(1, 0, &format!("Memory cgroup out of memory: Killed process {} (sh) total-vm:90kB", pids[1][1]));
    kill_process_group(Pid::from_child(&launcher.0), Signal::KILL).unwrap();
    launcher.exit();
    node.drive("gpu0.compute=; gpu1.compute=");
    eventually_eq(|| table(&json!([report(&node)]), &["outcome", "gpu_indices"]), json!([["host_oom_kill", [0, 1]]]));
}

#[test]
fn a_killed_run_is_out_of_memory_only_if_the_kernel_says_so_of_one_of_its_processes() {
    let mut node = serving("");
    for (sequence, label, outcome) in [(1, "bystander", "failed"), (2, "victim", "host_oom_kill")] {
        let mut run = Run::start(&node, label, "echo $$; read line");
        let command = run.pid();
        node.drive(&format!("gpu0.compute={command}:500"));
        eventually_eq(|| column(&node.ask("processes")["processes"], "job_id"), json!([format!("run:{label}")]));
        let victim = if label == "victim" { command.as_raw_pid() } else { 1 };
        node.log_line(sequence, 0, &format!("Out of memory: Killed process {victim} (sh) total-vm:90kB"));
        kill_process(command, Signal::KILL).unwrap();
        assert_eq!(run.finish()["exit_code"], 137);
        eventually_eq(|| node.ask(format!("job?job={label}"))["outcome"].clone(), json!(outcome));
    }
}

#[test]
fn a_process_that_has_died_and_not_been_waited_for_is_a_zombie_and_the_past_has_no_states() {
    let mut node = serving("");
    let unreaped = Running(Command::new("sleep").arg("60").spawn().unwrap());
    node.drive(&format!("gpu0.compute={}:500", unreaped.0.id()));
    eventually_eq(|| column(&node.ask("processes")["processes"], "state"), json!(["sleeping"]));
    unreaped.signal(Signal::KILL);
    eventually_eq(|| table(&node.ask("processes")["processes"], &["state", "rss_mib"]), json!([["zombie", 0]]));
    eventually_eq(
        || table(&node.ask("processes?at=now-1s")["processes"], &["state", "rss_mib"]),
        json!([[null, null]]),
    );
}

#[test]
fn a_run_that_is_stopped_for_a_while_has_paused() {
    let mut node = serving("gpu0.util=90; gpu0.mem_used_mib=60000");
    let mut run = Run::start(&node, "paused", "echo $$; read line");
    let command = run.pid();
    node.drive(&format!("gpu0.compute={command}:60000"));
    let await_time = |node: &Node, part: &str, seconds: f64| {
        eventually(part, || {
            let report: Value = serde_json::from_str(&node.get("/api/v1/job?job=paused").1).unwrap();
            (report["time"][part].as_f64()? >= seconds).then_some(report)
        })
    };
    await_time(&node, "working_seconds", 1.0);
    kill_process(command, Signal::STOP).unwrap();
    node.drive("gpu0.util=0");
    await_time(&node, "idle_tail_seconds", 11.0);
    assert_eq!(node.ask("processes")["processes"][0]["state"], "stopped");
    kill_process(command, Signal::CONT).unwrap();
    node.drive("gpu0.util=90");
    assert_eq!(await_time(&node, "paused_seconds", 10.0)["bottleneck"]["kind"], "pauses");
}
