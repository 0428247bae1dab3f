use gpulore_model::Cause;

use super::*;

fn lanes(count: f64) -> Moment {
    training().with(PcieWidth, count).with(PcieWidthMax, 16.0)
}

fn nvlinks(up: f64) -> Moment {
    free().with(NvlinkActive, up).with(NvlinkTotal, 18.0)
}

/// GPUs of one model, of which the third is `odd`.
fn host(count: u32, usual: Moment, odd: Moment) -> Node {
    let mut node = Node::new(10 * MINUTE, 10);
    (0..count).for_each(|index| node.gpu(index, "X1", |_| if index == 2 { odd.clone() } else { usual.clone() }));
    node
}

#[test]
fn links_that_sleep_at_idle_or_were_never_bridged_are_healthy() {
    let script = |t| {
        let (gpu, generation, lanes) = if t % 1200 < 600 { (training(), 5.0, 16.0) } else { (idle(), 1.0, 8.0) };
        gpu.with(PcieGeneration, generation)
            .with(PcieGenerationMax, 5.0)
            .with(PcieWidth, lanes)
            .with(PcieWidthMax, 16.0)
    };
    assert_no_warning(&one_gpu(script).answer());
    for up in [0.0, 4.0, 16.0, 18.0] {
        assert_no_warning(&one_gpu(|_| nvlinks(up)).answer());
    }
    assert_no_warning(&one_gpu(|t| nvlinks(if t < 70 { 0.0 } else { 18.0 })).answer());
}

#[test]
fn a_slot_that_is_narrower_than_the_chip_is_healthy_unless_like_peers_have_more() {
    assert_no_warning(&one_gpu(|_| lanes(8.0)).answer());
    assert_no_warning(&host(4, lanes(8.0), lanes(8.0)).answer());
    let found = only_warning(&host(4, lanes(16.0), lanes(8.0)).answer(), "link_degraded");
    assert_eq!(json!([found["index"], found["action"]]), json!([2, "inspect"]));

    let mut unlike = host(2, lanes(16.0), lanes(16.0));
    unlike.gpu(2, "T4", |_| lanes(8.0));
    assert_no_warning(&unlike.answer());
}

#[test]
fn light_work_in_a_saving_state_may_run_on_a_slow_link() {
    let gpu = |generation, state| training().with(PcieGeneration, generation).with(PerformanceState, state);
    assert_no_warning(&one_gpu(|t| if t < HOUR { gpu(4.0, 0.0) } else { gpu(1.0, 8.0) }).answer());
    only_warning(&one_gpu(|t| if t < HOUR { gpu(4.0, 0.0) } else { gpu(1.0, 0.0) }).answer(), "link_degraded");
}

#[test]
fn links_that_fell_long_before_the_window_are_found_with_their_true_start() {
    for (whole, fallen) in [(lanes(16.0), lanes(4.0)), (nvlinks(18.0), nvlinks(9.0))] {
        let node = one_gpu_for(100 * HOUR, |t| if t < 10 * HOUR { whole.clone() } else { fallen.clone() }).load();
        let found = only_warning(&node.diagnose(json!({"window": "5s"})), "link_degraded");
        assert_near(&json!(seconds_of(&found["since"])), 10.0 * HOUR as f64, 0.01);
    }
}

#[test]
fn a_gpu_that_was_moved_or_accepted_is_not_held_to_its_earlier_links() {
    for cause in [Cause::Moved, Cause::Accepted] {
        for (before, after) in [(lanes(16.0), lanes(4.0)), (nvlinks(18.0), nvlinks(0.0))] {
            let node = one_gpu(|t| if t < HOUR { before.clone() } else { after.clone() });
            assert_no_warning(
                &node.event(Some(0), event(HOUR, EventKind::Link, Severity::Info).caused_by(cause)).answer(),
            );
        }
    }
    let accepted = event(0, EventKind::Link, Severity::Info).caused_by(Cause::Accepted);
    assert_no_warning(&host(4, lanes(16.0), lanes(8.0)).event(Some(2), accepted).answer());
}

#[test]
fn nvlinks_that_were_never_up_are_critical_beside_peers_whose_are() {
    let found = only_warning(&host(8, nvlinks(18.0), nvlinks(0.0)).answer(), "link_degraded");
    assert_eq!(json!([found["index"], found["severity"], found["action"]]), json!([2, "critical", "reset_gpu"]));
    assert_no_warning(&host(3, nvlinks(12.0), nvlinks(0.0)).answer());
}

#[test]
fn mig_switches_nvlinks_off() {
    let mut partitioned = nvlinks(0.0);
    partitioned.values.retain(|(metric, _)| *metric != GpuUtilization);
    assert_no_warning(&host(8, nvlinks(18.0), partitioned.clone()).answer());

    let mut bridged = Node::new(HOUR, 10);
    bridged.gpu(0, "X1", |t| if t < 30 * MINUTE { nvlinks(12.0) } else { partitioned.clone() });
    bridged.gpu(1, "X1", |t| nvlinks(if t < 30 * MINUTE { 12.0 } else { 0.0 }));
    assert_no_warning(&bridged.answer());
}

#[test]
fn a_link_that_keeps_resending_is_degraded() {
    only_warning(&one_gpu(|t| training().with(PcieReplays, t as f64)).answer(), "link_degraded");
    assert_no_warning(&one_gpu(|t| training().with(PcieReplays, (t / 100) as f64)).answer());
}

#[test]
fn a_fall_that_the_collector_reported_counts_even_on_an_idle_gpu() {
    let narrow = || one_gpu(|t| free().with(PcieWidth, if t < HOUR { 16.0 } else { 4.0 }));
    assert_no_warning(&narrow().answer());
    let report = event(HOUR, EventKind::Link, Severity::Warning).caused_by(Cause::Pcie);
    only_warning(&narrow().event(Some(0), report).answer(), "link_degraded");
}

#[test]
fn an_acceptance_outlasts_the_memory_of_the_best() {
    let mut pair = Node::new(100 * 24 * HOUR, HOUR);
    pair.gpu(0, "X1", |_| nvlinks(12.0));
    pair.gpu(1, "X1", |_| nvlinks(0.0));
    assert_no_warning(
        &pair.event(Some(1), event(0, EventKind::Link, Severity::Info).caused_by(Cause::Accepted)).answer(),
    );
}
