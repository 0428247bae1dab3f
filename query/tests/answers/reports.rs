//! Jobs: how they are found, their reports, and the GPUs that are free for one.

use gpulore_model::Metric::*;
use gpulore_model::time::HOUR_MS;
use gpulore_model::{Event, EventKind, JobAccount, JobEnd, Process, Record, Severity};
use gpulore_query::{Entry, ErrorKind, Transport};
use serde_json::{Value, json};

use crate::node::{Loaded, Moment, Node, START, python};
use crate::{HOUR, MINUTE, assert_near, event, free, h100, noted, one_gpu, time};

fn slurm(pid: u32, job: &str) -> Process {
    Process { slurm_job: Some(job.into()), user: Some("ada".into()), ..python(pid) }
}

fn run(pid: u32, label: &str) -> Process {
    Process { run: Some(label.into()), run_id: Some(pid.to_string()), ..python(pid) }
}

fn report(node: &Loaded, job: &str) -> Value {
    node.ask("job", json!({"job": job}))
}

fn ids(answer: &Value) -> Vec<&str> {
    answer["jobs"].as_array().unwrap().iter().map(|job| job["job_id"].as_str().unwrap()).collect()
}

/// A Slurm job on GPUs 0 and 2 for the first hour. On GPU 1 two runs of one label, a pod, and a process with the
/// Slurm job's number.
fn busy_morning() -> Loaded {
    let pod = Process {
        pod: Some("embedder-0".into()),
        script: Some("embed.py".into()),
        namespace: Some("search".into()),
        container_id: Some("abc123".repeat(4)),
        ..python(30)
    };
    let mut node = Node::new(2 * HOUR, 10);
    let rank = |pid, mib| {
        move |second| if second < HOUR { h100(90.0, 500.0, mib).held_by(slurm(pid, "63680"), mib) } else { free() }
    };
    node.gpu(0, "H100", rank(4001, 900.0));
    node.gpu(1, "H100", |second| match second / (10 * MINUTE) {
        1 => h100(40.0, 200.0, 40_000.0).held_by(run(10, "bs"), 40_000.0),
        3 => h100(80.0, 400.0, 30_000.0).held_by(run(20, "bs"), 30_000.0),
        5 => free().held_by(pod.clone(), 500.0),
        7 => free().held_by(python(63680), 500.0),
        _ => free(),
    });
    node.gpu(2, "H100", rank(4002, 700.0));
    node.load()
}

#[test]
fn a_job_is_found_by_what_people_have_at_hand() {
    let node = busy_morning();
    for name in ["slurm:63680", "4002"] {
        let job = report(&node, name);
        assert_eq!(
            json!([job["job_id"], job["gpu_indices"], job["peak_memory_mib"]]),
            json!(["slurm:63680", [0, 2], 900])
        );
        assert_eq!(json!([job["gpu_hours"], job["energy_kwh"], job["outcome"]]), json!([2, 1, "exited"]));
    }
    for name in ["embedder-0", "search/embedder-0", "pod:search/embedder-0", "abc123", "embed.py"] {
        assert_eq!(report(&node, name)["job_id"], "pod:search/embedder-0", "{name}");
    }
    assert_eq!(report(&node, "last")["job_id"], "pid:63680");

    let ambiguous = node.refusal("job", json!({"job": "63680"}));
    assert!(
        ambiguous.kind == ErrorKind::BadArgument && ambiguous.message.contains("slurm:63680, pid:63680"),
        "{ambiguous}"
    );
    let unknown = node.refusal("job", json!({"job": "other/embedder-0"}));
    assert!(
        unknown.kind == ErrorKind::UnknownJob && unknown.message.contains("are: pod:search/embedder-0"),
        "{unknown}"
    );
}

#[test]
fn a_name_that_was_used_again_means_the_latest_and_each_listed_id_finds_its_own() {
    let node = busy_morning();
    let latest = report(&node, "bs");
    assert!(latest["peak_memory_mib"] == 30_000 && noted(&latest, "fits 2 jobs"), "{latest}");
    let listed = node.ask("jobs", json!({}));
    assert_eq!(listed["count"], 5);
    for job in listed["jobs"].as_array().unwrap() {
        let found = report(&node, job["job_id"].as_str().unwrap());
        assert_eq!(json!([found["job_id"], found["started_at"]]), json!([job["job_id"], job["started_at"]]));
    }
    let earlier = node.ask("jobs", json!({"name": "BS", "end": time(25 * MINUTE)}));
    let compared = node.ask("job", json!({"job": "bs", "compare_to": ids(&earlier)[0]}));
    assert_eq!(
        compared["comparison"]["peak_memory_mib"],
        json!({"this": 30_000, "other": 40_000, "change_percent": -25})
    );
    assert_eq!(ids(&node.ask("jobs", json!({"sort": "gpu_hours", "limit": 1}))), ["slurm:63680"]);
}

#[test]
fn a_job_sets_the_gpus_and_the_window_of_any_question_and_a_filter_says_when_it_last_matched() {
    let mut node = busy_morning();
    let peak = node.ask("peak", json!({"job": "slurm:63680"}));
    assert_eq!(json!([peak["start"], peak["end"], peak["count"]]), json!([time(0), time(HOUR), 2]));
    assert_eq!(node.ask("peak", json!({"indices": "0,1"}))["count"], 2);
    assert_eq!(node.refusal("peak", json!({"indices": "0,9"})).kind, ErrorKind::UnknownGpu);
    let lately = node.ask("process-history", json!({"slurm_job": "63680", "window": "10m"}));
    assert!(lately["count"] == 0 && noted(&lately, "last match was at 2026-03-01T00:59:50Z"), "{lately}");

    node.engine.policy.access.hide_processes = true;
    assert!(node.refusal("peak", json!({"job": "bs"})).message.contains("--no-processes"));
    assert_eq!(node.refusal("jobs", json!({})).kind, ErrorKind::UnknownTool);
}

#[test]
fn a_report_says_where_the_time_went_in_one_screen() {
    let node = one_gpu(|second| match second {
        3000..3120 => Moment::default(),
        600..6000 if second % 600 < 360 => h100(95.0, 600.0, 50_000.0).held_by(python(7), 50_000.0),
        _ => h100(0.0, 100.0, 50_000.0).held_by(python(7), 50_000.0),
    });
    let node = node.load();
    let job = report(&node, "7");
    let spent = ["startup", "working", "paused", "idle_tail", "unobserved"]
        .map(|part| job["time"][format!("{part}_seconds")].clone());
    assert_eq!(json!(spent), json!([600, 9 * 360 - 120, 8 * 240, 1440, 120]));
    assert_eq!(
        json!([job["bottleneck"]["kind"], job["outcome"], job["cpu"]["mean_cores"]]),
        json!(["pauses", "unknown", null])
    );
    assert_near(&job["energy_kwh"], (3120.0 * 600.0 + 3960.0 * 100.0) / 3.6e6, 0.01);
    let json = node.call("job", &json!({}), Transport::McpStdio).unwrap();
    let text = Entry::find("job").unwrap().text(&json).unwrap();
    assert!(json.len() < 3500 && text.lines().count() <= 24 && text.contains("Bottleneck: pauses."), "{text}");
}

#[test]
fn a_bottleneck_is_named_only_on_evidence() {
    let alone = |percent, mib| h100(percent, 300.0, mib).held_by(python(7), mib);
    for (moment, kind) in [
        (alone(97.0, 60_000.0), "gpu"),
        (alone(30.0, 8_000.0), "light_load"),
        (alone(30.0, 70_000.0), "unknown"),
        (alone(0.0, 70_000.0), "unused"),
        (alone(97.0, 30_000.0).held_by(python(8), 30_000.0), "shared_gpu"),
    ] {
        let job = report(&one_gpu(|_| moment.clone()).load(), "7");
        assert_eq!(job["bottleneck"]["kind"], kind, "{job}");
        assert_eq!(job["gpus"][0]["shared_with"], if kind == "shared_gpu" { json!(["pid:8"]) } else { json!([]) });
    }
}

#[test]
fn a_fault_is_the_outcome_only_of_the_job_that_it_ended() {
    let node = one_gpu(|second| match second {
        ..HOUR => h100(90.0, 300.0, 900.0).held_by(python(7), 400.0).held_by(python(8), 400.0),
        _ => free(),
    });
    let xid = Event { xid: Some(31), pid: Some(7), ..event(HOUR - 5, EventKind::Xid, Severity::Warning) };
    let node = node.event(Some(0), xid).load();
    assert_eq!(json!([report(&node, "7")["outcome"], report(&node, "8")["outcome"]]), json!(["xid", "exited"]));
    assert_eq!(report(&node, "7")["findings"][0]["kind"], "xid");
}

#[test]
fn a_jobs_peak_is_that_of_its_processes_together() {
    let node = one_gpu(|second| {
        let first = free().with(MemoryUsed, 9000.0).held_by(slurm(1, "9"), if second < HOUR { 5000.0 } else { 1000.0 });
        first.held_by(slurm(2, "9"), if second < HOUR { 2000.0 } else { 4000.0 })
    });
    assert_eq!(report(&node.load(), "9")["peak_memory_mib"], 7000);
}

/// The report of a run that holds 60,000 MiB at `percent` for an hour, and whose account `complete` fills in.
fn report_of_a_run(percent: f64, complete: impl Fn(&mut JobAccount)) -> Value {
    let mut node = one_gpu(|second| match second {
        ..HOUR => h100(percent, 300.0, 60_000.0).held_by(run(7, "train"), 60_000.0),
        _ => free(),
    });
    node.gpu(1, "H100", |_| free());
    let mut account = JobAccount::new(run(7, "train").job(), START);
    account.until = START + HOUR_MS;
    account.end = Some(JobEnd::Exited { code: 0 });
    account.tree.measured_ms = HOUR_MS;
    account.tree.cpu_ms = Some(HOUR_MS);
    account.tree.cpu_wait_ms = Some(0);
    account.tree.io_wait_ms = Some(0);
    account.tree.allowed_cores = Some(1.0);
    complete(&mut account);
    node.records.push(Record::Job(account));
    report(&node.load(), "train")
}

#[test]
fn the_host_is_blamed_only_for_waiting_beside_a_gpu_that_has_room() {
    type Case = (f64, fn(&mut JobAccount), &'static str);
    let cases: [Case; 6] = [
        (30.0, |account| account.tree.cpu_wait_ms = Some(HOUR_MS), "cpu"),
        (95.0, |account| account.tree.cpu_wait_ms = Some(HOUR_MS), "gpu"),
        (30.0, |account| account.tree.io_wait_ms = Some(HOUR_MS / 2), "io"),
        (95.0, |account| account.tree.io_wait_ms = Some(HOUR_MS / 2), "gpu"),
        // CUDA spins on one core while it waits.
        (30.0, |_| {}, "unknown"),
        (95.0, |account| account.given_gpus = vec!["0".into(), "GPU-1".into()], "unused"),
    ];
    for (percent, complete, kind) in cases {
        let job = report_of_a_run(percent, complete);
        assert_eq!(json!([job["bottleneck"]["kind"], job["cpu"]["mean_cores"]]), json!([kind, 1]), "{job}");
    }
}

#[test]
fn a_runs_outcome_is_its_exit_status_unless_the_kernel_killed_it_for_memory() {
    let outcome = |end, host_oom_kill| {
        let job = report_of_a_run(90.0, |account| {
            account.end = end;
            account.host_oom_kill = host_oom_kill;
        });
        json!([job["outcome"], job["exit_code"]])
    };
    assert_eq!(outcome(Some(JobEnd::Exited { code: 0 }), true), json!(["succeeded", 0]));
    assert_eq!(outcome(Some(JobEnd::Exited { code: 3 }), false), json!(["failed", 3]));
    assert_eq!(outcome(Some(JobEnd::Killed { signal: 9 }), true), json!(["host_oom_kill", 137]));
}

#[test]
fn a_job_that_dies_as_memory_fills_ran_out_of_it_and_its_neighbour_is_named() {
    let node = one_gpu(|second| {
        let own_mib = (second < HOUR).then_some(20_000.0 + 11.5 * second as f64);
        let beside = h100(90.0, 500.0, 20_000.0 + own_mib.unwrap_or(0.0)).held_by(slurm(8, "55"), 20_000.0);
        own_mib.into_iter().fold(beside, |moment, mib| moment.held_by(python(7), mib))
    });
    let node = node.load();
    let job = report(&node, "7");
    assert_eq!(
        json!([job["outcome"], job["gpus"][0]["shared_with"]]),
        json!(["likely_gpu_oom", ["slurm:55"]]),
        "{job}"
    );
    assert_eq!(node.ask("jobs", json!({"name": "pid:7"}))["jobs"][0]["outcome"], "likely_gpu_oom");
    let exits = node.ask("events", json!({"job": "7", "kinds": "process_exited"}));
    assert_eq!(exits["events"][0]["job_id"], "pid:7", "{exits}");
}

#[test]
fn the_pauses_of_a_long_job_are_estimated_and_lulls_between_batches_are_none() {
    for (cycle_s, paused_share) in [(10 * MINUTE, 0.4), (10, 0.0)] {
        let mut node = Node::new(26 * HOUR, 2);
        let percent = |second: i64| if second % cycle_s < cycle_s * 6 / 10 { 95.0 } else { 0.0 };
        node.gpu(0, "H100", |second| {
            Moment { values: vec![(GpuUtilization, percent(second))], processes: None }.held_by(python(7), 900.0)
        });
        let job = report(&node.load(), "7");
        assert_near(&job["time"]["paused_seconds"], paused_share * 26.0 * HOUR as f64, 0.05);
        let spent: f64 = job["time"].as_object().unwrap().values().filter_map(Value::as_f64).sum();
        assert_near(&job["duration_seconds"], spent, 1e-9);
        assert_eq!(job["chart"]["memory_mib"][3], 900);
    }
}

#[test]
fn a_crowd_of_jobs_is_counted_whole_and_a_run_among_them_once() {
    let mut node = Node::new(30 * HOUR, MINUTE);
    for gpu in 0..2 {
        let process = |minute: u32| if minute == 70 { run(70, "early") } else { python(1000 + minute) };
        node.gpu(gpu, "H100", |second| free().held_by(process((second / MINUTE) as u32), 500.0));
    }
    for (pid, label) in [(70, "early"), (71, "without a GPU")] {
        node.records.push(Record::Job(JobAccount::new(run(pid, label).job(), START + 70 * MINUTE * 1000)));
    }
    let listed = node.load().ask("jobs", json!({"window": "30h", "limit": 2}));
    assert_eq!(json!([listed["count"], ids(&listed)]), json!([30 * 60 + 1, ["pid:2799", "pid:2798"]]));
    assert_eq!(listed["jobs"][1]["gpu_indices"], json!([0, 1]));
}

#[test]
fn a_jobs_end_is_judged_at_the_interval_of_its_own_time() {
    let mut node = Node::new(HOUR, MINUTE);
    node.gpu(0, "H100", |second| if second < 30 * MINUTE { free().held_by(python(7), 500.0) } else { free() });
    node.interval_s = 1;
    node.length_s += MINUTE;
    node.gpu(0, "H100", |second| if second < HOUR { Moment::default() } else { free() });
    let xid = Event { xid: Some(31), pid: Some(7), ..event(30 * MINUTE - 5, EventKind::Xid, Severity::Warning) };
    assert_eq!(report(&node.event(Some(0), xid).load(), "7")["outcome"], "xid");
}

#[test]
fn a_context_on_a_gpu_that_never_works_is_an_unused_gpu() {
    let mut node = one_gpu(|_| h100(97.0, 600.0, 30_000.0).held_by(python(7), 30_000.0));
    node.gpu(1, "H100", |_| h100(0.0, 70.0, 500.0).held_by(python(7), 500.0));
    let bottleneck = &report(&node.load(), "7")["bottleneck"];
    assert!(bottleneck["kind"] == "unused" && bottleneck["evidence"].to_string().contains("GPU 1"), "{bottleneck}");
}

#[test]
fn without_measured_shares_a_tiny_neighbour_is_no_rival_and_takes_no_credit() {
    let node = one_gpu(|_| h100(95.0, 600.0, 60_600.0).held_by(python(7), 60_000.0).held_by(python(8), 600.0)).load();
    assert_eq!(["7", "8"].map(|job| report(&node, job)["bottleneck"]["kind"].clone()), ["gpu", "unknown"]);
}

#[test]
fn a_job_in_a_log_has_exited_if_its_memory_goes_although_no_list_follows() {
    let outcome = |later_mib| {
        let node = one_gpu(|second| match second {
            ..HOUR => h100(90.0, 300.0, 900.0).held_by(python(7), 900.0),
            _ => Moment { processes: None, ..h100(0.0, 70.0, later_mib) },
        });
        report(&node.load(), "7")["outcome"].clone()
    };
    assert_eq!([0.0, 900.0].map(outcome), ["exited", "unknown"]);
}

#[test]
fn a_run_that_is_interrupted_on_a_full_gpu_did_not_run_out_of_memory() {
    let outcome = |end| {
        let mut node = one_gpu(|second| match 40_000.0 + 11.5 * second as f64 {
            mib if second < HOUR => h100(90.0, 500.0, mib).held_by(run(7, "run:x"), mib),
            _ => free(),
        });
        let mut account = JobAccount::new(run(7, "run:x").job(), START);
        account.until = START + HOUR_MS;
        account.end = Some(end);
        node.records.push(Record::Job(account));
        report(&node.load(), "run:x")["outcome"].clone()
    };
    assert_eq!([JobEnd::Exited { code: 1 }, JobEnd::Killed { signal: 15 }].map(outcome), ["likely_gpu_oom", "failed"]);
}

#[test]
fn a_mig_instance_bounds_a_jobs_memory_and_its_neighbours() {
    let in_instance = |pid, number: u32| Process { mig_uuid: Some(format!("GPU-{number}")), ..python(pid) };
    let own_mib = |second: i64| if second < HOUR { 22_000.0 + 5.0 * second as f64 } else { 0.0 };
    let mut node = one_gpu(|second| {
        let beside = h100(0.0, 300.0, 900.0 + own_mib(second)).held_by(in_instance(8, 2), 900.0);
        if second < HOUR { beside.held_by(in_instance(7, 1), own_mib(second)) } else { beside }
    });
    node.gpu(1, "H100", |second| Moment {
        values: vec![(MemoryUsed, own_mib(second)), (MemoryTotal, 40_000.0)],
        processes: None,
    });
    for record in &mut node.records {
        if let Record::Gpu(_, info) = record
            && info.index == Some(1)
        {
            info.index = Some(0);
            info.mig = Some(gpulore_model::MigInfo { parent_uuid: "GPU-0".into(), profile: Some("3g.40gb".into()) });
        }
    }
    let node = node.load();
    let job = report(&node, "7");
    let gpu = &job["gpus"][0];
    assert_eq!(
        json!([job["outcome"], gpu["memory_total_mib"], gpu["shared_with"]]),
        json!(["likely_gpu_oom", 40_000, []])
    );
    assert_eq!(node.ask("jobs", json!({"name": "pid:7"}))["jobs"][0]["outcome"], "likely_gpu_oom");
}
