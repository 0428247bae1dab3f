//! `gpulore run` around real commands.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use crate::machine::{FOREVER, assert_says, table};
use crate::rig::{Node, Running, column, eventually, eventually_eq};

/// A shell script under `gpulore run`, in a process group of its own. It ends when its stdin is closed.
pub struct Run {
    pub process: Running,
    stdout: BufReader<ChildStdout>,
    report: std::path::PathBuf,
}

impl Run {
    pub fn start(node: &Node, label: &str, script: &str) -> Self {
        let report = node.path(&format!("{label}.json"));
        let mut command =
            node.command(&["run", "--label", label, "--report", report.to_str().unwrap(), "sh", "-c", script]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let mut process = Running(command.spawn().unwrap());
        Self { stdout: BufReader::new(process.0.stdout.take().unwrap()), process, report }
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim().into()
    }

    /// The next line, which is a PID.
    pub fn pid(&mut self) -> Pid {
        Pid::from_raw(self.line().parse().unwrap()).unwrap()
    }

    fn own_pid(&self) -> Pid {
        Pid::from_child(&self.process.0)
    }

    pub fn finish(&mut self) -> Value {
        self.process.0.stdin = None;
        self.process.exit();
        serde_json::from_slice(&fs::read(&self.report).unwrap()).unwrap()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if self.process.0.try_wait().unwrap().is_none() {
            _ = kill_process_group(self.own_pid(), Signal::KILL);
        }
    }
}

fn is_stopped(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
}

fn job_ids_on_gpus(node: &Node) -> Value {
    let mut ids = column(&node.cli(&["processes"])["processes"], "job_id");
    ids.as_array_mut().unwrap().sort_by_key(Value::to_string);
    ids
}

fn real_node(script: &str) -> Node {
    let mut node = Node::new(script);
    node.use_real_processes();
    node
}

#[test]
fn the_command_has_its_streams_and_gives_its_status_whatever_the_driver_or_the_store_does() {
    let hung = format!("delay_ms.nvmlInit_v2={FOREVER}");
    for (script, data_dir) in [("", "data"), ("fail.nvmlInit_v2=18", "data"), (&hung, "data"), ("", "kmsg/data")] {
        let mut node = real_node(script);
        node.set_env("GPULORE_DATA_DIR", node.path(data_dir));
        node.set_env("GPULORE_URL", "http://127.0.0.1:1");
        let mut command =
            node.command(&["run", "--report=r.json", "--", "sh", "-c", "cat; echo said >&2; exit 7", "s3cr3t"]);
        let output = command.stdin(fs::File::open(node.write("input", "through")).unwrap()).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(7), &b"through"[..]), "{script} {stderr}");
        assert!(stderr.starts_with("said\n") && stderr.contains("run:sh: failed"), "{script} {stderr}");
        let report: Value = serde_json::from_slice(&fs::read(node.path("r.json")).unwrap()).unwrap();
        assert_eq!(table(&json!([report]), &["job_id", "outcome", "exit_code"]), json!([["run:sh", "failed", 7]]));
        assert!(report["bottleneck"].is_object(), "{script} {report}");
        assert_eq!(report["notes"].to_string().contains("was not stored"), data_dir != "data", "{report}");
        assert!(!report.to_string().contains("s3cr3t"));
    }
}

#[test]
fn a_command_that_cannot_start_or_a_report_that_cannot_be_written_is_told_as_a_shell_would() {
    let node = real_node("");
    let missing = node.run(&["run", "--report", &node.write("r.json", "{}"), "no-such-program"]);
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(node.path("r.json")).unwrap()).unwrap()["exit_code"], 127);
    assert!(missing.code == Some(127) && missing.stderr.contains("no-such-program"), "{missing:?}");
    assert_eq!(node.run(&["run", "./kmsg"]).code, Some(126));
    let unwritten = node.run(&["run", "--report", "no/folder", "true"]);
    assert!(unwritten.code == Some(0) && unwritten.stderr.contains("cannot write --report"), "{unwritten:?}");
    let piped = node.run(&["run", "--report", "-", "true"]);
    assert_eq!(serde_json::from_str::<Value>(&piped.stdout).unwrap()["outcome"], "succeeded");
}

#[test]
fn a_wrong_variable_costs_only_the_report_and_a_wrong_flag_is_wrong_usage() {
    let mut node = real_node("");
    assert_eq!(node.run(&["run", "--retention", "x", "echo", "ran"]).code, Some(2));
    node.set_env("GPULORE_RETENTION", "x");
    let outcome = node.run(&["run", "echo", "ran"]);
    assert!(
        outcome.code == Some(0) && outcome.stdout == "ran\n" && outcome.stderr.contains("--retention"),
        "{outcome:?}"
    );
    assert_eq!(node.run(&["gpus"]).code, Some(2));
}

#[test]
fn a_run_claims_again_after_a_crash_of_the_service_and_records_by_itself_once_that_is_stopped() {
    let mut node = real_node("");
    node.serve(&["--flush-interval", "1h"]);
    let [mut long, mut short] = ["long", "short"].map(|label| Run::start(&node, label, "echo $$; cat; exit 3"));
    node.drive(&format!("gpu0.compute={}:500 {}:400", long.pid(), short.pid()));
    eventually_eq(|| job_ids_on_gpus(&node), json!(["run:long", "run:short"]));
    node.crash();
    node.serve(&[]);
    eventually_eq(|| job_ids_on_gpus(&node), json!(["run:long", "run:short"]));

    node.stop();
    assert_eq!(table(&json!([short.finish()]), &["exit_code", "peak_memory_mib"]), json!([[3, 400]]));
    eventually_eq(|| node.cli(&["status"])["collecting"].clone(), json!(true));
    assert_eq!(table(&json!([long.finish()]), &["exit_code", "peak_memory_mib"]), json!([[3, 500]]));
    assert_eq!(["long", "short"].map(|job| node.cli(&["job", job])["exit_code"].clone()), [3, 3]);
}

#[test]
fn the_command_inherits_what_it_would_alone() {
    let node = real_node("");
    let shown = |before: &str, wrapper: &str| {
        let look = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; ulimit -n; env";
        let script = format!("{before}; ulimit -Sn 200; exec {wrapper} sh -c \"{look}\" 7<kmsg");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script]).env_clear().envs(&node.env).current_dir(node.path(""));
        String::from_utf8(shell.output().unwrap().stdout).unwrap()
    };
    for before in [":", "trap '' HUP PIPE INT"] {
        let alone = shown(before, "");
        assert!(alone.contains("SigIgn") && alone.contains("\n7\n"), "{alone}");
        assert_eq!(shown(before, concat!(env!("CARGO_BIN_EXE_gpulore"), " run")), alone);
    }
}

#[test]
fn a_pipe_closes_when_the_command_closes_it() {
    let node = real_node("");
    let mut run = Run::start(&node, "quiet", "echo last; exec >&-; read line");
    let mut all = String::new();
    run.stdout.read_to_string(&mut all).unwrap();
    assert_eq!((&*all, run.process.0.try_wait().unwrap()), ("last\n", None));
    writeln!(run.process.0.stdin.as_ref().unwrap()).unwrap();
    assert_eq!(run.finish()["outcome"], "succeeded");
}

#[test]
fn a_signal_arrives_once_whether_it_is_sent_to_gpulore_or_to_the_group() {
    let node = real_node("");
    let script = "trap 'echo term' TERM; trap 'echo winch' WINCH; echo up; for n in $(seq 900); do sleep 0.05; done";
    let mut run = Run::start(&node, "signalled", script);
    assert_eq!(run.line(), "up");
    run.process.signal(Signal::TERM);
    assert_eq!(run.line(), "term");
    // While gpulore is stopped, a second copy cannot merge with the first.
    run.process.signal(Signal::STOP);
    kill_process_group(run.own_pid(), Signal::TERM).unwrap();
    assert_eq!(run.line(), "term");
    run.process.signal(Signal::WINCH);
    run.process.signal(Signal::CONT);
    assert_eq!(run.line(), "winch");

    run.process.signal(Signal::USR1);
    assert_eq!(run.process.exit().signal(), Some(Signal::USR1.as_raw()));
    assert_eq!(run.finish()["exit_code"], 128 + Signal::USR1.as_raw());
}

#[test]
fn it_stops_and_goes_on_with_the_command_and_the_recording_never_stops() {
    let mut node = real_node("");
    let mut run = Run::start(&node, "paused", "echo $$; read line; exit 0");
    let command = run.pid();
    node.drive(&format!("gpu0.compute={command}:500"));
    eventually("its socket", || node.path("data/gpulore.sock").exists().then_some(()));
    let state = || column(&node.cli(&["processes"])["processes"], "state");
    eventually_eq(state, json!(["sleeping"]));

    kill_process_group(run.own_pid(), Signal::TSTP).unwrap();
    eventually_eq(|| is_stopped(run.own_pid()), true);
    eventually_eq(state, json!(["stopped"]));
    run.process.signal(Signal::CONT);
    eventually_eq(|| is_stopped(command), false);

    kill_process(command, Signal::STOP).unwrap();
    eventually_eq(|| is_stopped(run.own_pid()), true);
    kill_process(command, Signal::CONT).unwrap();
    assert_eq!(run.finish()["outcome"], "succeeded");
}

#[test]
fn runs_overlap_hand_the_store_on_and_keep_what_they_put_in_the_background() {
    let mut node = real_node("gpus=3");
    let mut first = Run::start(&node, "first", "echo $$; read line; exit 0");
    node.drive(&format!("gpu0.compute={}:500", first.pid()));
    eventually("its socket", || node.path("data/gpulore.sock").exists().then_some(()));
    node.set_env("CUDA_VISIBLE_DEVICES", "1,2");
    let mut second = Run::start(&node, "second", "exec 3<&0; (setsid cat <&3 & echo $!); cat; exit 3");
    let stranger = Running(Command::new("sleep").arg("60").spawn().unwrap());
    node.drive(&format!("gpu1.compute={}:700 {}:100", second.pid(), stranger.0.id()));
    let strangers_job = format!("pid:{}", stranger.0.id());
    eventually_eq(|| job_ids_on_gpus(&node), json!([strangers_job, "run:first", "run:second"]));

    let fields = ["outcome", "gpu_indices", "peak_memory_mib"];
    assert_eq!(table(&json!([first.finish()]), &fields), json!([["succeeded", [0], 500]]));
    node.drive("gpu0.compute=");
    eventually("the next owner", || node.path("data/gpulore.sock").exists().then_some(()));
    eventually_eq(|| job_ids_on_gpus(&node), json!([strangers_job, "run:second"]));
    let report = second.finish();
    assert_eq!(table(&json!([report]), &fields), json!([["failed", [1], 700]]));
    assert_eq!(column(&report["gpus"], "index"), json!([1, 2]), "also the one that it was given and never used");
    assert_eq!(report["gpus"][0]["shared_with"], json!([strangers_job]));
}

#[test]
fn a_run_outlives_a_restart_of_the_service_and_the_death_of_gpulore_itself() {
    let mut node = real_node("");
    node.serve(&[]);
    let mut run = Run::start(&node, "long", "echo $$; read line; echo still; read line");
    node.drive(&format!("gpu0.compute={}:500", run.pid()));
    eventually_eq(|| job_ids_on_gpus(&node), json!(["run:long"]));
    node.stop();
    node.serve(&[]);
    assert_eq!(job_ids_on_gpus(&node), json!(["run:long"]));

    let stdin = run.process.0.stdin.take().unwrap();
    run.process.signal(Signal::KILL);
    run.process.exit();
    writeln!(&stdin).unwrap();
    assert_eq!(run.line(), "still");
    assert_eq!(node.ask("job?job=long")["outcome"], "running");
    drop(stdin);
    node.drive("gpu0.compute=");
    eventually_eq(|| node.ask("job?job=long")["outcome"].clone(), json!("exited"));
}

#[test]
fn a_service_that_hides_processes_or_is_frozen_leaves_the_command_alone() {
    let mut node = real_node("");
    node.serve(&["--no-processes"]);
    let hidden = Run::start(&node, "hidden", "exit 4").finish();
    assert_eq!((&hidden["exit_code"], &hidden["complete"]), (&json!(4), &json!(false)));
    assert_says(&hidden["notes"], "--no-processes");
    node.server.as_ref().unwrap().signal(Signal::STOP);
    assert_says(&Run::start(&node, "frozen", "exit 4").finish()["notes"], "suspended");
}

#[test]
fn runs_in_slurm_jobs_that_each_see_one_gpu_report_their_own_and_miss_no_other() {
    let mut node = real_node("");
    let mut start = |job: u32| {
        let script = node.path(&format!("script-{job}"));
        node.set_env("SLURM_JOB_ID", job.to_string());
        node.set_env("STANDIN_SCRIPT", &script);
        node.set_env("STANDIN_TRACE", node.write(&format!("trace-{job}"), ""));
        let driver = format!("printf 'gpu0.board={job}\\ngpu0.compute=%s:{job}00\\n' $$");
        fs::write(&script, format!("gpu0.board={job}\n")).unwrap();
        let mut run = Run::start(
            &node,
            &format!("job{job}"),
            &format!(
                "{driver} >draft; mv draft $STANDIN_SCRIPT; until [ $(grep -c ComputeRunning trace-{job}) -gt 2 ]; do sleep 0.1; done; echo; cat"
            ),
        );
        run.line();
        run
    };
    let [mut owner, mut beside] = [1, 2].map(&mut start);
    let report = beside.finish();
    assert_eq!(report["peak_memory_mib"], 200);
    assert_says(&report["notes"], "was not stored");
    assert_eq!(owner.finish()["peak_memory_mib"], 100);
    assert_eq!(start(3).finish()["peak_memory_mib"], 300);
    assert_eq!(node.cli(&["events", "--kinds", "gpu_lost"])["count"], 0);
}

#[test]
fn a_run_that_fills_its_gpu_and_fails_is_told_so_at_once() {
    let mut node = real_node("gpu0.mem_used_mib=30000");
    node.serve(&[]);
    let mut run = Run::start(&node, "greedy", "echo $$; read line; cp freed draft; mv draft script; exit 1");
    node.write("freed", "");
    let command = run.pid();
    for mib in [30_000, 81_000] {
        node.drive(&format!("gpu0.mem_used_mib={mib}; gpu0.compute={command}:{mib}"));
        eventually_eq(|| column(&node.ask("processes")["processes"], "memory_used_mib"), json!([mib]));
        eventually_eq(|| node.gpus("memory_used_mib"), json!([mib]));
    }
    assert_eq!(run.finish()["outcome"], "likely_gpu_oom");
}
