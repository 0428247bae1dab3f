//! Orphaned memory, deaths for want of memory, falls in utilization, and when a job's trouble begins and ends.

use gpulore_model::Process;

use super::*;

fn named(pid: u32, script: &str) -> Process {
    Process { script: Some(script.into()), ..python(pid) }
}

fn with_shares(mut moment: Moment, shares: &[u8]) -> Moment {
    moment.processes.iter_mut().flatten().zip(shares).for_each(|(row, &share)| row.sm_percent = Some(share));
    moment
}

fn log_of(length_s: i64, script: impl FnMut(i64) -> Moment) -> Node {
    let mut log = Node { host: Some("lab"), ..Node::new(length_s, 10) };
    log.gpu(0, "H100", script);
    log
}

#[test]
fn what_goes_on_is_found_in_a_short_window_with_its_true_start() {
    let leaking = |t: i64| job(99.0, 620.0, 20_000.0 + t as f64 / 8.0);
    for hours in [7, 70] {
        let length = (hours + 3) * HOUR;
        let idle_holder = one_gpu_for(length, |t| if t < 3 * HOUR { training() } else { idle() });
        let leak = one_gpu_for(length, |t| leaking((t - 3 * HOUR).max(0)));
        for (node, kind) in [(idle_holder, "idle_holder"), (leak, "memory_leak")] {
            let found = only_warning(&node.load().diagnose(json!({"window": "15m"})), kind);
            assert!((seconds_of(&found["since"]) - 3 * HOUR).abs() <= hours * MINUTE, "{found}");
        }
    }
    let notebook = one_gpu_for(7 * HOUR, |_| idle()).load().diagnose(json!({"window": "1h"}));
    assert!(notebook["findings"][0]["summary"].as_str().unwrap().contains("for 7h"), "{notebook}");
}

#[test]
fn a_leak_in_a_log_that_is_over_has_ended_and_gets_no_forecast() {
    let log = log_of(2 * HOUR, |t| job(99.0, 620.0, 20_000.0 + 2.0 * t as f64)).load();
    assert_eq!(only_warning(&log.diagnose(json!({})), "memory_leak")["active"], true);
    log.clock.advance(3 * HOUR * 1000);
    let found = only_warning(&log.diagnose(json!({})), "memory_leak");
    assert_eq!(json!([found["ended_at"], found["evidence"]["hours_until_full"]]), json!([time(2 * HOUR), null]));
    assert!(!found["summary"].as_str().unwrap().contains("runs out"), "{found}");
}

#[test]
fn a_process_that_idles_beside_a_busy_one_is_an_idle_holder() {
    let shared = |own_share| {
        let both =
            h100(95.0, 600.0, 70_000.0).held_by(named(1, "notebook"), 60_000.0).held_by(named(2, "train"), 10_000.0);
        with_shares(both, &[own_share, 95 - own_share])
    };
    let found = only_warning(&one_gpu(|t| shared(if t < 30 * MINUTE { 50 } else { 0 })).answer(), "idle_holder");
    assert_eq!(json!([found["script"], found["since"], found["active"]]), json!(["notebook", time(30 * MINUTE), true]));

    assert_no_warning(&one_gpu(|t| shared(if t % (20 * MINUTE) < 20 { 50 } else { 0 })).answer());
    let without_shares = h100(95.0, 600.0, 70_000.0).held_by(python(1), 60_000.0).held_by(python(2), 10_000.0);
    assert_no_warning(&one_gpu(|_| without_shares.clone()).answer());
}

#[test]
fn memory_that_a_dead_job_left_behind_is_orphaned_until_it_is_freed() {
    let script = |freed_at| {
        move |t| match t {
            _ if t < HOUR => training(),
            _ if t < freed_at => h100(0.0, 90.0, 60_000.0),
            _ => free(),
        }
    };
    let found = only_warning(&one_gpu(script(2 * HOUR)).answer(), "orphaned_memory");
    let facts = json!([found["pid"], found["since"], found["active"], found["evidence"]["orphaned_memory_mib"]]);
    assert_eq!(facts, json!([100, time(HOUR), true, 60_000]));
    assert_eq!(only_warning(&one_gpu(script(90 * MINUTE)).answer(), "orphaned_memory")["ended_at"], time(90 * MINUTE));
    assert_no_warning(&one_gpu(script(HOUR + 4 * MINUTE)).answer());

    let beside = |t| {
        let gpu = h100(99.0, 620.0, 50_000.0).held_by(python(2), 20_000.0);
        if t < HOUR { gpu.held_by(python(1), 30_000.0) } else { gpu }
    };
    assert_eq!(only_warning(&one_gpu(beside).answer(), "orphaned_memory")["pid"], 1);
}

#[test]
fn memory_that_the_list_may_not_account_for_is_not_orphaned() {
    let unlisted = h100(0.0, 90.0, 3000.0);
    let mut of_unknown_size = unlisted.clone().held_by(Process { name: Some("Xorg".into()), ..python(1) }, 0.0);
    of_unknown_size.processes.iter_mut().flatten().for_each(|row| row.memory_mib = None);
    for (moment, what) in [
        (unlisted.clone().with(ProcessListPartial, 1.0), "a container's list"),
        (Moment { processes: None, ..unlisted.clone() }, "no list"),
        (of_unknown_size, "a process of unknown size"),
        (h100(99.0, 620.0, 60_000.0), "work, so someone is alive"),
        (h100(99.0, 620.0, 60_000.0).held_by(python(1), 600.0), "managed memory"),
    ] {
        assert!(warnings(&one_gpu(|_| moment.clone()).answer()).is_empty(), "{what}");
    }
    assert_no_warning(&log_of(HOUR, |_| unlisted.clone()).answer());
    only_warning(&one_gpu(|_| unlisted.clone()).answer(), "orphaned_memory");
}

#[test]
fn a_process_that_ends_as_memory_fills_up_likely_ran_out_and_its_neighbours_are_named() {
    let script = |t: i64| {
        let own_mib = (1000 * (t - HOUR + 10)) as f64;
        let alone = |mib| h100(99.0, 620.0, 50_000.0 + mib).held_by(named(1, "server.py"), 50_000.0);
        if (HOUR..HOUR + 30).contains(&t) { alone(own_mib).held_by(named(2, "train.py"), own_mib) } else { alone(0.0) }
    };
    let found = only_warning(&one_gpu(script).answer(), "likely_oom");
    assert_eq!(json!([found["script"], found["action"], found["active"]]), json!(["train.py", "restart_job", false]));
    assert!(found["summary"].as_str().unwrap().contains("server.py (pid 1) with 50000 MiB"), "{found}");

    let growing = |t| if t < 1000 { job(99.0, 620.0, 61_500.0 + 20.0 * t as f64) } else { free() };
    assert_eq!(only_warning(&one_gpu(growing).answer(), "likely_oom")["pid"], 100);
    let unlisted = one_gpu(|t| Moment { processes: None, ..growing(t) });
    assert_eq!(only_warning(&unlisted.answer(), "likely_oom")["pid"], Value::Null);
}

#[test]
fn a_job_that_was_full_all_along_or_ended_with_room_did_not_run_out() {
    let shapes: [fn(i64) -> i64; 4] =
        [|_| 81_000, |t| (100 * t).min(81_000), |t| 75_000 + t % 120 * 55, |t| 50_000 + 20 * t];
    for shape in shapes {
        assert_no_warning(&one_gpu(|t| if t < 1200 { job(99.0, 620.0, shape(t) as f64) } else { free() }).answer());
    }
}

#[test]
fn a_fall_in_utilization_is_a_warning_while_it_lasts() {
    let script = |until| move |t| job(if (HOUR..until).contains(&t) { 45.0 } else { 96.0 }, 400.0, 30_000.0);
    let found = only_warning(&one_gpu(script(2 * HOUR)).answer(), "utilization_drop");
    let facts = json!([found["pid"], found["since"], found["evidence"]["earlier_utilization_percent"]]);
    assert_eq!(facts, json!([100, time(HOUR), 96]));
    assert_only_information(&one_gpu(script(100 * MINUTE)).answer(), "utilization_drop");
    assert_eq!(one_gpu(script(85 * MINUTE)).answer()["findings"], json!([]));

    let slowly = one_gpu_for(20 * HOUR, |t| job(98.0 - 3.0 * (t / HOUR) as f64, 400.0, 30_000.0));
    only_warning(&slowly.answer(), "utilization_drop");
}

#[test]
fn a_lighter_job_a_neighbour_that_leaves_and_a_servers_day_are_no_fall() {
    let alone = |pid, percent| h100(percent, 400.0, 30_000.0).held_by(python(pid), 30_000.0);
    assert_no_warning(&one_gpu(|t| if t < HOUR { alone(1, 96.0) } else { alone(2, 45.0) }).answer());
    assert_no_warning(
        &one_gpu(|t| if t < HOUR { alone(1, 96.0).held_by(python(2), 900.0) } else { alone(1, 45.0) }).answer(),
    );
    assert_no_warning(&one_gpu(|t| alone(1, if t < HOUR { 96.0 } else { 70.0 })).answer());
    let daily = |t| alone(1, 45.0 + 30.0 * (t as f64 / (24 * HOUR) as f64 * std::f64::consts::TAU).cos());
    assert_no_warning(&one_gpu_for(12 * HOUR, daily).answer());
}
