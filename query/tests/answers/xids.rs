use gpulore_model::{Cause, Process};

use super::*;

fn with_xid(node: Node, number: u32, line: &str) -> Node {
    node.event(Some(0), xid(HOUR, number, line))
}

fn working() -> Node {
    one_gpu(|_| training())
}

#[test]
fn an_xid_counts_against_the_node_only_if_it_needs_an_operator() {
    for (number, line, action, active) in [
        (31, "", "restart_job", false),
        (94, "Contained: SM (0x1). RST: No, D-RST: No", "restart_job", false),
        (95, "Uncontained: FBHUB. RST: Yes, D-RST: No", "reset_gpu", true),
        (145, "RLW_RXPIPE Fatal XC0 i0 Link 03", "reset_gpu", true),
        (79, "GPU has fallen off the bus.", "reboot", true),
        (43, "", "none", false),
    ] {
        let answer = with_xid(working(), number, line).answer();
        let found = &answer["findings"][0];
        assert_eq!(
            json!([found["action"], found["active"], found["evidence"]["xid"]]),
            json!([action, active, number])
        );
        assert_eq!(answer["node_health"] == "CRITICAL", active, "{answer}");
    }
    assert_eq!(with_xid(working(), 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 03").answer()["findings"][0]["active"], false);
}

#[test]
fn an_xid_from_format_1_gets_its_action_from_its_number() {
    let stored = Event { action: None, severity: Severity::Warning, ..xid(HOUR, 155, "") };
    assert_eq!(only_warning(&working().event(Some(0), stored).answer(), "xid")["action"], "reset_gpu");
}

#[test]
fn a_recovery_that_the_driver_withdraws_has_ended() {
    let asked = with_xid(working(), 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)");
    let withdrawn = xid(HOUR + 60, 154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)");
    assert_eq!(only_warning(&asked.event(Some(0), withdrawn).answer(), "xid")["ended_at"], time(HOUR + 60));
}

#[test]
fn only_a_later_reboot_or_counters_near_zero_cure_an_xid() {
    let is_active = |node: Node| only_warning(&with_xid(node, 95, "").answer(), "xid")["active"] == true;
    let with_energy = |joules: &dyn Fn(i64) -> i64| one_gpu(|t| training().with(Energy, joules(t) as f64));
    let usual = |t| 900_000_000 + 600 * t;
    for (second, stays) in [(HOUR - 600, true), (HOUR + 600, false)] {
        assert_eq!(is_active(working().event(None, event(second, EventKind::Reboot, Severity::Info))), stays);
        assert_eq!(is_active(with_energy(&|t| if t < second { usual(t) } else { 600 * (t - second) })), stays);
    }

    let later = HOUR + 600;
    let soon_regrown =
        one_gpu_for(40 * HOUR, |t| training().with(Energy, if t < later { 70 * t } else { 600 * (t - later) } as f64));
    assert_eq!(warnings(&with_xid(soon_regrown, 95, "").load().diagnose(json!({"window": "1m"}))).len(), 0);
    assert!(is_active(with_energy(&|t| usual(t) - 7000 * i64::from(t >= later))), "a dip");
    assert!(is_active(with_energy(&|t| if t < later { usual(t) } else { usual(t) / 3 })), "a fall, but not to zero");
    assert!(is_active(with_energy(&|t| if (later..later + 120).contains(&t) { 0 } else { usual(t) })), "wrong zeros");
    let blip = working().event(Some(0), event(later, EventKind::GpuLost, Severity::Critical));
    let answer =
        with_xid(blip, 95, "").event(Some(0), event(later + 2, EventKind::GpuReturned, Severity::Info)).answer();
    assert_eq!(json!([answer["findings"][0]["kind"], answer["findings"][0]["active"]]), json!(["xid", true]));
}

#[test]
fn a_fatal_xid_is_found_days_later_in_the_shortest_window() {
    let node = with_xid(one_gpu_for(100 * HOUR, |_| training()), 48, "").load();
    assert_eq!(only_warning(&node.diagnose(json!({"window": "1s"})), "xid")["since"], time(HOUR));
}

#[test]
fn an_xid_names_the_job_that_it_killed() {
    let sweep = Process {
        user: Some("vision".into()),
        script: Some("sweep.py".into()),
        slurm_job: Some("77".into()),
        ..python(4001)
    };
    let script = |t| if t < HOUR { h100(99.0, 620.0, 900.0).held_by(sweep.clone(), 900.0) } else { free() };
    for pid in [Some(4001), None] {
        let found =
            only_warning(&one_gpu(script).event(Some(0), Event { pid, ..xid(HOUR + 2, 31, "") }).answer(), "xid");
        let owner = json!([found["pid"], found["user"], found["script"], found["slurm_job"], found["job_id"]]);
        assert_eq!(owner, json!([4001, "vision", "sweep.py", "77", "slurm:77"]));
        assert!(found["summary"].as_str().unwrap().contains("sweep.py (pid 4001) of user vision"), "{found}");
    }
}

#[test]
fn a_gpu_that_fell_off_the_bus_is_lost_until_a_reboot_even_if_it_was_never_counted() {
    let off_the_bus = || Event {
        pci_bus_id: Some("00000000:B3:00".into()),
        ..event(HOUR, EventKind::GpuLost, Severity::Critical).caused_by(Cause::OffBus)
    };
    for gpu in [Some(0), None] {
        let found =
            only_warning(&working().event(gpu, off_the_bus()).load().diagnose(json!({"window": "1m"})), "gpu_lost");
        assert_eq!(json!([found["index"], found["action"], found["host"]]), json!([gpu, "reboot", node::HOST]));
        let rebooted =
            working().event(gpu, off_the_bus()).event(None, event(HOUR + 600, EventKind::Reboot, Severity::Info));
        assert_eq!(only_warning(&rebooted.answer(), "gpu_lost")["ended_at"], time(HOUR + 600));
    }
}
