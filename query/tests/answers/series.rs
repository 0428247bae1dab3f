//! Steps, counters, and answers that are cut to fit an agent.

use gpulore_model::Metric::*;
use gpulore_model::throttle;
use gpulore_query::{ErrorKind, Transport};
use serde_json::{Value, json};

use crate::node::{Loaded, Moment, Node, python};
use crate::{HOUR, MINUTE, free, h100, noted, one_gpu, one_gpu_for, time};

#[test]
fn steps_are_round_begin_at_their_multiples_and_show_gaps() {
    let node = one_gpu(|second| {
        if (600..1200).contains(&second) { Moment::default() } else { h100((second / 60 % 10) as f64, 70.0, 0.0) }
    });
    let answer = node.load().ask("history", json!({"start": time(300), "end": time(1500), "points": 3}));
    assert_eq!(json!([answer["first_step_at"], answer["step_seconds"]]), json!([time(0), 600]));
    let series = &answer["series"][0];
    assert_eq!(
        json!([series["min"], series["mean"], series["max"]]),
        json!([[5, null, 0], [7, null, 2], [9, null, 4]])
    );
}

#[test]
fn a_step_is_never_finer_than_the_samples_nor_gives_too_many_points() {
    let node = one_gpu(|_| free()).load();
    let coarser = node.ask("history", json!({"window": "10m", "step": "1s"}));
    assert_eq!(json!([coarser["step_seconds"], coarser["truncated"]]), json!([10, true]));
    assert_eq!(node.ask("history", json!({"window": "1m", "points": 2000}))["step_seconds"], 10);
    for step in ["1s", "0s"] {
        assert_eq!(node.refusal("history", json!({"step": step})).kind, ErrorKind::BadArgument);
    }
}

#[test]
fn a_counter_has_an_increase_through_its_reset() {
    let node = one_gpu(|second| free().with(Energy, (second % HOUR + 5) as f64)).load();
    let found =
        &node.ask("stats", json!({"metrics": "energy_joules", "window": "2h"}))["gpus"][0]["metrics"]["energy_joules"];
    assert_eq!(*found, json!({"samples": 720, "coverage": 1, "increase": 2 * 3590 + 5, "resets": 1, "unit": "joules"}));
}

#[test]
fn energy_without_a_counter_is_integrated_from_power_and_never_across_a_gap() {
    let node = one_gpu(|second| if (600..1200).contains(&second) { Moment::default() } else { free() }).load();
    let answer = node.ask("stats", json!({"metrics": "energy_joules", "window": "2h"}));
    let joules = &answer["gpus"][0]["metrics"]["energy_joules"]["increase"];
    assert_eq!(*joules, 70 * (2 * HOUR - 600));
    assert!(noted(&answer, "integrated from power") && !noted(&answer, "want of samples"), "{answer}");
    let kwh = node.ask("usage", json!({"window": "2h"}))["total"]["energy_kwh"].as_f64().unwrap();
    crate::assert_near(joules, kwh * 3.6e6, 1e-4);
}

#[test]
fn a_mask_has_the_seconds_under_each_flag_and_no_mean() {
    let mask = |second: i64| match second {
        ..600 => throttle::IDLE,
        4000..4100 => throttle::POWER_CAP | throttle::HW_THERMAL | 0x400,
        _ => throttle::POWER_CAP,
    };
    let node = one_gpu_for(50 * HOUR, |second| free().with(ThrottleReasons, mask(second) as f64)).load();
    let short = one_gpu(|second| free().with(ThrottleReasons, mask(second) as f64)).load();
    let arguments = json!({"metrics": "throttle_reasons_mask", "window": "all"});
    let figures =
        |node: &Loaded| node.ask("stats", arguments.clone())["gpus"][0]["metrics"]["throttle_reasons_mask"].take();
    let found = figures(&short);
    let seconds = json!({"gpu_idle": 600, "sw_power_cap": 6600, "hw_thermal_slowdown": 100, "unknown_0x400": 100});
    assert_eq!(found["seconds_by_flag"], seconds);
    for field in ["mean", "stddev", "p50", "p95", "p99", "previous_mean"] {
        assert_eq!(found.get(field), Some(&Value::Null), "{field}");
    }
    // Samples are 130 s apart there, and five of them are idle.
    let days = figures(&node);
    assert_eq!(
        json!([days["seconds_by_flag"]["gpu_idle"], days["seconds_by_flag"]["hw_thermal_slowdown"]]),
        json!([650, 130])
    );

    let history = short.ask("history", json!({"metrics": "throttle_reasons_mask", "window": "all", "step": "30m"}));
    let series = &history["series"][0];
    assert_eq!(series["mean"], json!([null, 4, null, 4]));
    assert_eq!(series["seconds_by_flag"]["sw_power_cap"], json!([1200, 1800, 1800, 1800]));
}

#[test]
fn a_partial_process_list_makes_the_process_questions_incomplete_while_it_lasts() {
    let node = one_gpu(|second| free().with(ProcessListPartial, f64::from(second >= HOUR))).load();
    for (start, is_partial) in [(0, false), (HOUR, true)] {
        let window = json!({"start": time(start), "window": "1h"});
        let moment = json!({"at": time(start + 600)});
        for answer in
            [node.ask("processes", moment), node.ask("process-history", window.clone()), node.ask("usage", window)]
        {
            assert!(answer["complete"] == !is_partial && noted(&answer, "PID namespace") == is_partial, "{answer}");
        }
    }
}

/// Eight GPUs of noise, with one short spike on GPU 5 and hundreds of processes on GPU 0.
fn crowded() -> Node {
    let mut node = Node::new(3 * HOUR, 10);
    for index in 0..8 {
        node.gpu(index, "H100", |second| {
            let percent = if (index, second) == (5, 7770) { 100 } else { second % 47 };
            let moment = h100(percent as f64, 100.0 + (second % 97) as f64 * 1.37, 1000.0);
            if index == 0 { moment.held_by(python(1 + (second / 20) as u32), (second / 20) as f64) } else { moment }
        });
    }
    node
}

#[test]
fn an_agents_answer_is_bounded_and_keeps_what_matters_most() {
    let node = crowded().load();
    let ask = |question: &str, mut arguments: Value| {
        arguments["window"] = "all".into();
        let [whole, cut] =
            [Transport::Http, Transport::McpStdio].map(|transport| node.call(question, &arguments, transport).unwrap());
        let most = if question.ends_with("history") { 20_000 } else { 40_000 };
        assert!(whole.len() > 40_000 && cut.len() <= most, "{question}: {} and {}", whole.len(), cut.len());
        let cut: Value = serde_json::from_str(&cut).unwrap();
        assert!(cut["truncated"] == true && cut["notes"] != json!([]), "{question}");
        cut
    };
    let history = ask("history", json!({"points": 2000, "metrics": "gpu_utilization_percent,power_draw_watts"}));
    let (step_s, spiked) = (history["step_seconds"].as_u64().unwrap(), &history["series"][10]);
    assert_eq!(spiked["max"][(7770 / step_s) as usize], 100);

    let processes = ask("process-history", json!({"limit": 1000}));
    assert_eq!(json!([processes["count"], processes["processes"][0]["peak_memory_mib"]]), json!([540, 539]));

    let usage = ask("usage", json!({"group_by": "process", "limit": 1000}));
    let held: f64 =
        usage["groups"].as_array().unwrap().iter().filter_map(|group| group["held_gpu_hours"].as_f64()).sum();
    assert!((held - 3.0).abs() < 1e-3 && noted(&usage, "other"), "{held}");

    let events = ask("events", json!({"kinds": "process_started", "limit": 1000}));
    assert_eq!(events["events"][0]["pid"], 540);

    let every_metric: Vec<_> = gpulore_model::Metric::ALL.iter().map(|metric| metric.name()).collect();
    assert_eq!(ask("stats", json!({"metrics": every_metric}))["count"], 8);
    let all_series = ask("history", json!({"metrics": every_metric}));
    assert!(
        all_series["series"]
            .as_array()
            .unwrap()
            .iter()
            .any(|series| series["max"].as_array().unwrap().contains(&json!(100)))
    );
}

#[test]
fn growth_leaves_out_the_start_and_finds_the_small_process_that_leaks() {
    let node = one_gpu(|second| {
        let settled = free()
            .held_by(python(1), (second * 200).min(50_000) as f64)
            .held_by(python(2), (1000 + second / 10) as f64);
        if second < 9 * MINUTE { settled.held_by(python(3), second as f64) } else { settled }
    });
    let answer = node.load().ask("process-history", json!({"window": "all", "sort": "growth"}));
    let rows = answer["processes"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["pid"]).collect::<Vec<_>>(), [2, 1, 3]);
    crate::assert_near(&rows[0]["growth_mib_per_hour"], 360.0, 0.02);
    assert_eq!(json!([rows[1]["growth_mib_per_hour"], rows[2]["growth_mib_per_hour"]]), json!([0, null]));
    // Nothing records now, so whether the first two still run is not known.
    assert_eq!(json!([rows[0]["running"], rows[2]["running"]]), json!([null, false]));
}
