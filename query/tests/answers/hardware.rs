use gpulore_model::{Metric, throttle};

use super::*;

/// Training, with `metric` at `during` from the 40th minute up to `until_minute`, and otherwise at `normal`.
fn episode(metric: Metric, normal: f64, during: f64, until_minute: i64) -> Node {
    one_gpu(|t| training().with(metric, if (40..until_minute).contains(&(t / MINUTE)) { during } else { normal }))
}

#[test]
fn a_hardware_fault_is_active_for_as_long_as_it_lasts() {
    let thermal = (throttle::HW_THERMAL | throttle::HW_SLOWDOWN) as f64;
    for (kind, severity, metric, normal, during) in [
        ("thermal_throttle", "warning", ThrottleReasons, 0.0, thermal),
        ("thermal_throttle", "warning", ThrottleReasons, 256.0, throttle::SW_THERMAL as f64),
        ("power_brake", "warning", ThrottleReasons, 4.0, (throttle::POWER_BRAKE | throttle::HW_SLOWDOWN) as f64),
        ("power_brake", "warning", ThrottleReasons, 0.0, throttle::HW_SLOWDOWN as f64),
        ("ecc", "critical", EccUncorrected, 0.0, 2.0),
        ("row_remap", "warning", RemapPending, 0.0, 1.0),
        ("row_remap", "critical", RemapFailed, 0.0, 1.0),
        ("link_degraded", "warning", PcieWidth, 16.0, 4.0),
        ("link_degraded", "warning", PcieGeneration, 5.0, 1.0),
        ("link_degraded", "warning", NvlinkActive, 18.0, 17.0),
        ("link_degraded", "critical", NvlinkActive, 18.0, 0.0),
        ("reset_required", "critical", RecoveryAction, 0.0, 1.0),
    ] {
        for (until_minute, active) in [(120, true), (60, false)] {
            let found = only_warning(&episode(metric, normal, during, until_minute).answer(), kind);
            let expected = json!([severity, time(40 * MINUTE), active, true]);
            assert_eq!(
                json!([found["severity"], found["since"], found["active"], found["hardware"]]),
                expected,
                "{found}"
            );
            assert_eq!(found["ended_at"], if active { Value::Null } else { time(60 * MINUTE) }, "{found}");
            assert_eq!(found["action"] == "watch", !active, "{found}");
        }
    }
}

#[test]
fn a_fault_from_before_the_window_is_found_while_it_holds() {
    for (kind, metric) in [("ecc", EccUncorrected), ("row_remap", RemapPending), ("row_remap", RemapFailed)] {
        let answer = episode(metric, 0.0, 1.0, 120).load().diagnose(json!({"window": "10m"}));
        assert_eq!(only_warning(&answer, kind)["active"], true);
    }
    assert_no_warning(&episode(EccUncorrected, 0.0, 1.0, 60).load().diagnose(json!({"window": "10m"})));
}

#[test]
fn a_window_before_a_fault_does_not_show_it() {
    assert_no_warning(&episode(EccUncorrected, 0.0, 1.0, 120).load().diagnose(json!({"end": time(30 * MINUTE)})));
}

#[test]
fn throttling_is_timed_to_the_sample_even_behind_a_higher_bit() {
    let mask = |t| if t % MINUTE == 20 { throttle::SW_THERMAL } else { throttle::DISPLAY_CLOCKS };
    let found =
        only_warning(&one_gpu(|t| training().with(ThrottleReasons, mask(t) as f64)).answer(), "thermal_throttle");
    assert_eq!((&found["evidence"]["throttled_seconds"], &found["active"]), (&json!(1200), &json!(true)));
}

#[test]
fn throttling_between_samples_is_seen_in_the_drivers_counter() {
    let script = |t| training().with(ThrottleReasons, 0.0).with(ThrottleSwThermal, t as f64 / 10.0);
    assert_near(
        &only_warning(&one_gpu(script).answer(), "thermal_throttle")["evidence"]["throttled_seconds"],
        720.0,
        0.01,
    );
}

#[test]
fn a_moment_of_throttling_and_a_cool_idle_gpu_are_information() {
    let blip =
        |bit: u64| one_gpu(|t| training().with(ThrottleReasons, if t == HOUR { bit as f64 } else { 0.0 })).answer();
    assert_only_information(&blip(throttle::SW_THERMAL), "thermal_throttle");
    assert_only_information(&blip(throttle::HW_SLOWDOWN), "power_brake");
    let cool = free().with(ThrottleReasons, throttle::SW_THERMAL as f64).with(Temperature, 41.0);
    assert_only_information(&one_gpu(|_| cool.clone()).answer(), "thermal_throttle");
}

#[test]
fn corrected_errors_are_a_warning_only_in_a_storm() {
    assert_only_information(&one_gpu(|t| training().with(EccCorrected, (t / 1000) as f64)).answer(), "ecc");
    assert_eq!(only_warning(&one_gpu(|t| training().with(EccCorrected, t as f64)).answer(), "ecc")["active"], true);
    let old =
        training().with(EccCorrected, 90_000.0).with(EccUncorrectedLifetime, 3.0).with(RemappedUncorrectable, 1.0);
    assert_eq!(one_gpu(|_| old.clone()).answer()["findings"], json!([]));
}

#[test]
fn a_lifetime_count_shows_an_uncorrected_error_where_there_is_no_volatile_one() {
    assert_eq!(
        only_warning(&episode(EccUncorrectedLifetime, 3.0, 4.0, 120).answer(), "ecc")["since"],
        time(40 * MINUTE)
    );
}

#[test]
fn a_row_that_was_replaced_is_information() {
    assert_only_information(&episode(RemappedCorrectable, 0.0, 1.0, 120).answer(), "row_remap");
}

#[test]
fn a_laptop_that_claims_heat_whenever_it_idles_is_healthy() {
    let dozing = |t| {
        free().with(ThrottleReasons, (throttle::IDLE | throttle::SW_THERMAL) as f64).with(ThrottleSwThermal, t as f64)
    };
    assert_eq!(one_gpu(dozing).answer()["findings"], json!([]));
}

#[test]
fn heat_is_not_blamed_on_a_gpu_that_is_cool() {
    let answer =
        one_gpu(|_| training().with(ThrottleReasons, throttle::SW_THERMAL as f64).with(Temperature, 38.0)).answer();
    assert_only_information(&answer, "thermal_throttle");
    let said = answer["findings"].to_string();
    assert!(said.contains("38 °C") && !said.contains("by heat") && !said.contains("fans"), "{said}");
}

#[test]
fn the_power_limit_is_not_blamed_on_a_gpu_that_draws_far_less() {
    let answer = one_gpu(|_| job(99.0, 510.0, 9000.0).with(PowerLimit, 600.0).with(ThrottleReasons, 4.0)).answer();
    let summary = answer["findings"][0]["summary"].as_str().unwrap();
    assert!(summary.contains("510 of 600 W") && !summary.contains("at its power limit"), "{summary}");
}

#[test]
fn a_repeat_is_one_finding_with_the_latest_episodes_own_evidence() {
    let hot =
        |mhz| training().with(ThrottleReasons, throttle::SW_THERMAL as f64).with(SmClock, mhz).with(Temperature, 88.0);
    let script = |t| match t / HOUR {
        1 => hot(1100.0),
        5 => idle().with(ThrottleReasons, 1.0).with(SmClock, 345.0),
        13 => hot(1380.0),
        _ => training().with(ThrottleReasons, 0.0),
    };
    let node = one_gpu_for(13 * HOUR + 50 * MINUTE, script).load();
    let found = only_warning(&node.diagnose(json!({})), "thermal_throttle");
    let episodes =
        json!([{"since": time(HOUR), "ended_at": time(2 * HOUR)}, {"since": time(13 * HOUR), "ended_at": null}]);
    assert_eq!((&found["episodes"], &found["since"]), (&episodes, &time(13 * HOUR)));
    assert_eq!(
        (&found["evidence"]["min_sm_clock_mhz"], &found["evidence"]["throttled_seconds"]),
        (&json!(1380), &json!(3000))
    );

    // The morning's is over, also when the window ends in the middle of it.
    for end in [90 * MINUTE, 3 * HOUR] {
        let morning = only_warning(&node.diagnose(json!({"window": "1h20m", "end": time(end)})), "thermal_throttle");
        assert_eq!(
            json!([morning["active"], morning["since"], morning["ended_at"]]),
            json!([false, time(HOUR), time(2 * HOUR)])
        );
    }
}

#[test]
fn a_lost_gpu_is_critical_until_it_returns_however_long_ago() {
    let loss = || event(HOUR, EventKind::GpuLost, Severity::Critical);
    let gone = one_gpu(|t| if t < HOUR { training() } else { Moment::default() }).event(Some(0), loss()).load();
    for window in ["2h", "10m"] {
        let found = only_warning(&gone.diagnose(json!({"window": window})), "gpu_lost");
        assert_eq!(json!([found["severity"], found["active"], found["since"]]), json!(["critical", true, time(HOUR)]));
    }
    let back = one_gpu(|t| if t / HOUR == 1 && t < HOUR + 600 { Moment::default() } else { training() });
    let back = back.event(Some(0), loss()).event(Some(0), event(HOUR + 600, EventKind::GpuReturned, Severity::Info));
    assert_eq!(only_warning(&back.answer(), "gpu_lost")["active"], false);
}

#[test]
fn what_a_restart_has_cured_is_over_also_if_nobody_watched() {
    let errors = |t| training().with(EccUncorrected, 0.0).with(EccUncorrectedLifetime, f64::from(t >= HOUR));
    assert_eq!(only_warning(&one_gpu(errors).answer(), "ecc")["active"], false);

    let older_driver = || one_gpu(|t| if t < HOUR { training().with(RecoveryAction, 1.0) } else { training() });
    assert_eq!(only_warning(&older_driver().answer(), "reset_required")["active"], true);
    let changed = older_driver().event(None, event(HOUR, EventKind::DriverChanged, Severity::Info));
    assert_eq!(only_warning(&changed.answer(), "reset_required")["active"], false);
}
