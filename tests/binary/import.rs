use std::fs::File;

use serde_json::{Value, json};

use crate::rig::{Node, column};

const HEADER: &str = "timestamp, index, uuid, utilization.gpu [%], power.draw [W]\n";

/// One GPU at 1 s, whose utilization is the second.
fn log(seconds: std::ops::Range<u32>) -> String {
    let row = |second| format!("2026/03/01 00:00:{second:02}.250, 0, GPU-a, {second} %, 100.25 W\n");
    HEADER.to_owned() + &seconds.map(row).collect::<String>()
}

fn utilization(node: &Node) -> Value {
    node.cli(&["stats", "--window", "all"])["gpus"][0]["metrics"]["gpu_utilization_percent"].take()
}

#[test]
fn a_log_answers_questions_and_importing_it_again_changes_nothing() {
    let node = Node::new("");
    let path = node.write("night.csv", log(0..40) + "2026/03/01 00:00:40.250, 0, GP");
    let report = node.cli(&["import", &path]);
    assert_eq!(
        ["host", "rows", "samples", "skipped_rows", "start", "end"].map(|field| report[field].clone()),
        [
            json!("night"),
            json!(40),
            json!(80),
            json!(1),
            json!("2026-03-01T00:00:00.250Z"),
            json!("2026-03-01T00:00:40.250Z")
        ]
    );
    let first = utilization(&node);
    assert_eq!((&first["samples"], &first["mean"], &first["coverage"]), (&json!(40), &json!(19.5), &json!(1)));

    let again = node.run(&["import", &path]);
    assert!(again.code == Some(0) && again.stdout.contains("42"), "the torn row's line is named: {again:?}");
    assert_eq!(utilization(&node), first);
}

#[test]
fn overlapping_files_in_any_order_and_standard_input_make_one_series() {
    let mut node = Node::new("");
    node.serve(&[]);
    let files = [node.write("late.csv", log(20..50)), node.write("early.csv", log(0..30))];
    assert_eq!(node.cli(&["import", &files[0], &files[1], "--host", "lab"])["samples"], 100);
    let piped = File::open(node.write("piped", log(40..60))).unwrap();
    assert!(node.command(&["import", "-", "--host", "lab"]).stdin(piped).output().unwrap().status.success());
    assert_eq!(node.ask("stats?host=lab&window=all")["gpus"][0]["metrics"]["power_draw_watts"]["samples"], 60);
}

#[test]
fn hidden_gpus_and_processes_are_not_stored() {
    let node = Node::new("");
    let row = |index| format!("[{index}] Tesla T4 | 50'C, 9 % | 900 / 15360 MB | ann:python/77(900M)\n");
    let path = node.write("gpustat.log", format!("lab  Sun Mar  1 10:00:00 2026  550.54\n{}{}", row(0), row(1)));
    assert!(
        node.cli(&["import", &path, "--gpus", "1", "--no-processes"])["notes"].to_string().contains("was not stored")
    );
    assert_eq!(column(&node.cli(&["stats", "--window", "all"])["gpus"], "index"), json!([1]));
    assert_eq!(node.cli(&["process-history", "--window", "all"])["processes"], json!([]));
}

#[test]
fn a_refused_import_stores_nothing_and_names_the_remedy() {
    let node = Node::new("");
    let good = node.write("good.csv", log(0..9));
    let headless = node.write("headless.csv", log(10..19).replace(HEADER, "").replace(" %", "").replace(" W", ""));
    let refused = node.run(&["import", &good, &headless]);
    assert!(refused.code == Some(1) && refused.stderr.contains("headless.csv") && refused.stderr.contains("--columns"));
    assert_eq!(node.run(&["import", &headless, "--columns", "timestamp,index"]).code, Some(2));
    assert_eq!(node.cli(&["peak", "--window", "all"])["gpus"], json!([]));

    node.cli(&["import", &headless, "--columns", "timestamp,index,-,utilization.gpu,-"]);
    assert_eq!(utilization(&node)["max"], 18);
}

#[test]
fn a_process_log_joins_its_gpus_and_a_job_stays_one_process_over_two_imports() {
    let node = Node::new("");
    node.cli(&["import", &node.write("gpus.csv", log(0..60)), "--host", "lab"]);
    for seconds in [0..40, 0..40, 30..60] {
        let row = |second| format!("2026/03/01 00:00:{second:02}.100, GPU-a, 7, /usr/bin/python, {second} MiB\n");
        let apps = format!(
            "timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB]\n{}",
            seconds.map(row).collect::<String>()
        );
        node.cli(&["import", &node.write("apps.csv", apps), "--host", "lab"]);
    }
    let processes = &node.cli(&["process-history", "--window", "all"])["processes"];
    assert_eq!(
        ["name", "gpu_index", "peak_memory_mib"].map(|field| column(processes, field)),
        [json!(["python"]), json!([0]), json!([59])]
    );
    assert_eq!(node.cli(&["peak", "--window", "all"])["gpus"][0]["processes_at_peak"][0]["pid"], 7);
}

#[test]
fn local_times_follow_the_zone_through_the_repeated_hour() {
    let mut node = Node::new("");
    node.set_env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3");
    let log = |day: &str, times: &[&str]| {
        let rows = times.iter().enumerate().map(|(n, time)| format!("2026/{day} {time}:00.000, {n} %\n"));
        node.write("log.csv", format!("timestamp, utilization.gpu [%]\n{}", rows.collect::<String>()))
    };
    for (day, times, cause) in [("10/25", ["02:10", "02:20"], "ambiguous"), ("03/29", ["01:50", "02:10"], "set TZ")] {
        let refused = node.run(&["import", &log(day, &times)]);
        assert!(refused.code == Some(1) && refused.stderr.contains(cause), "{refused:?}");
    }
    node.cli(&["import", &log("10/25", &["01:30", "02:00", "02:30", "02:00", "02:30", "03:00"])]);
    let history = node.cli(&["history", "--window", "all", "--step", "30m"]);
    assert_eq!(history["first_step_at"], "2026-10-24T23:30:00Z");
    assert_eq!(history["series"][0]["max"], json!([0, 1, 2, 3, 4, 5]));
}

#[test]
fn an_export_comes_back_as_the_same_export() {
    let (node, other) = (Node::new(""), Node::new(""));
    node.cli(&["import", &node.write("log.csv", log(0..30)), "--host", "=lab, \"east\""]);
    let export = node.run(&["export", "--window", "all"]).stdout;
    assert_eq!(other.cli(&["import", &other.write("export.csv", &export)])["host"], "=lab, \"east\"");
    assert_eq!(other.run(&["export", "--window", "all"]).stdout, export);
}

#[test]
fn a_log_without_times_is_dated_by_flags() {
    let node = Node::new("");
    let path = node.write("monitor.txt", "# gpu  pwr  sm\n# Idx    W   %\n    0   50  10\n    0   70  30\n");
    let refused = node.run(&["import", &path]);
    assert!(refused.code == Some(1) && refused.stderr.contains("dmon") && refused.stderr.contains("--every"));
    let report = node.cli(&["import", &path, "--start", "2026-03-01 14:00", "--every", "5s"]);
    assert_eq!([&report["format"], &report["end"]], ["dmon", "2026-03-01T14:00:10Z"]);
    assert_eq!(utilization(&node)["mean"], 20);
}

#[test]
fn a_date_that_reads_two_ways_is_settled_by_a_flag() {
    let node = Node::new("");
    let path = node.write("sheet.csv", "Time;GPU load (%)\n01/02/2026 10:00:00;5\n01/02/2026 10:00:01;7\n");
    assert!(node.run(&["import", &path]).stderr.contains("--date-order"));
    let done = node.run(&["import", &path, "--date-order", "dmy"]).stdout;
    assert!(done.contains("2026-02-01 10:00:00") && done.contains("as gpu_utilization_percent"), "{done}");
}
