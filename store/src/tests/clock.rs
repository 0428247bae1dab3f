//! Clocks that go wrong.

use super::*;

const TEN_YEARS_MS: i64 = 3653 * DAY_MS;

#[test]
fn after_a_step_back_only_the_repeated_stretch_goes_unrecorded() {
    // Across sealed hours, within the open one, and off the old grid.
    for (step_ms, flushes) in [(HOUR_MS, true), (HOUR_MS, false), (10 * MINUTE_MS, true), (HOUR_MS - 4000, true)] {
        let mut rig = Rig::new();
        rig.tick(10 * SECOND_MS, [1; 540]);
        let before = rig.samples(UTILIZATION);
        if flushes {
            rig.store.flush().unwrap();
        }
        rig.clock.step_to(rig.clock.now() - step_ms);
        for _ in 0..12 {
            rig.tick(10 * SECOND_MS, [2; 60]);
            rig.store.flush().unwrap();
        }
        for _ in 0..2 {
            let after = rig.samples(UTILIZATION);
            assert_eq!(after[..540], before);
            assert!(after[540..].iter().all(|(_, value)| *value == 2.0), "{step_ms}");
            let all = Window::new(T0, rig.clock.now());
            assert_eq!(rig.aggregate(UTILIZATION, all).covered_ms, all.length_ms(), "{step_ms}");
            rig.crash();
        }
    }
}

#[test]
fn after_a_step_back_into_a_gap_recording_fills_it() {
    let rig = Rig::new();
    rig.advance_to(T0 + HOUR_MS);
    rig.tick(MINUTE_MS, [1; 5]);
    rig.clock.step_to(T0);
    rig.tick(MINUTE_MS, [2; 70]);
    let values: Vec<f64> = rig.samples(UTILIZATION).into_iter().map(|(_, value)| value).collect();
    assert_eq!(values, [vec![2.0; 60], vec![1.0; 5], vec![2.0; 5]].concat());
}

#[test]
fn a_leap_of_ten_years_expires_nothing_and_recording_goes_on_after_its_return() {
    for restarts in [false, true] {
        let mut rig = Rig::new();
        rig.tick(MINUTE_MS, [1; 120]);
        rig.store.flush().unwrap();
        for leap_ms in [TEN_YEARS_MS, -TEN_YEARS_MS] {
            rig.clock.step_to(rig.clock.now() + leap_ms);
            if restarts {
                rig.crash();
            }
            rig.tick(MINUTE_MS, [2; 120]);
            rig.store.flush().unwrap();
            rig.store.expire().unwrap();
        }
        assert_eq!(rig.samples(UTILIZATION).len(), 360);
        assert_eq!(rig.aggregate(UTILIZATION, window(0, 6 * HOUR_MS)).covered_ms, 4 * HOUR_MS);

        // What the leap stamped expires like the rest, and not ten years late.
        rig.clock.advance(402 * DAY_MS);
        rig.store.expire().unwrap();
        assert_eq!(rig.gpus()[0].recorded, None);
    }
}

#[test]
fn one_start_with_a_wrong_clock_expires_nothing_then_or_later() {
    for error_ms in [45 * DAY_MS, -45 * DAY_MS] {
        let mut rig = Rig::new();
        rig.tick(MINUTE_MS, [1; 90]);
        for step_ms in [error_ms, -error_ms] {
            rig.store.close().unwrap();
            rig.clock.step_to(rig.clock.now() + step_ms);
            rig.restart();
            rig.store.expire().unwrap();
            rig.tick(MINUTE_MS, [2; 2]);
        }
        rig.clock.advance(20 * DAY_MS);
        rig.store.expire().unwrap();
        assert_eq!(rig.samples(UTILIZATION).len(), 94, "{error_ms}");
    }
}

#[test]
fn a_long_sleep_is_believed_only_after_a_day_awake() {
    let rig = Rig::new();
    rig.tick(MINUTE_MS, [1; 60]);
    rig.store.flush().unwrap();
    rig.clock.suspend(45 * DAY_MS);
    for (awake_ms, left) in [(0, 60), (23 * HOUR_MS, 60), (2 * HOUR_MS, 0)] {
        rig.clock.advance(awake_ms);
        rig.store.expire().unwrap();
        assert_eq!(rig.samples(UTILIZATION).len(), left);
    }
}

#[test]
fn samples_for_a_time_that_the_clock_repeats_are_counted_once_and_the_store_is_not_ready() {
    let rig = Rig::new();
    rig.tick(MINUTE_MS, [1; 90]);
    rig.store.flush().unwrap();
    rig.clock.step_to(T0 + 50 * MINUTE_MS);
    for (dropped, is_ready) in [(15, true), (30, false), (40, false), (40, true)] {
        rig.tick(MINUTE_MS, [2; 15]);
        rig.store.shared.count_dropped().unwrap();
        rig.store.flush().unwrap();
        assert!(rig.store.figures().contains(&("dropped_samples", dropped.into())), "{:?}", rig.store.figures());
        assert_eq!(rig.store.not_ready().is_none(), is_ready);
    }
}
