//! CSV as people's own scripts write it: their headings, their times, and the ways in which they name a GPU or do not.

use super::*;

/// A header and `count` rows, each with its time in front.
fn csv(header: &str, count: i64, row: impl Fn(i64) -> (i64, String)) -> String {
    let rows: String = (0..count).map(row).map(|(ms, cells)| format!("{},{cells}\n", stamp(ms))).collect();
    format!("timestamp,{header}\n{rows}")
}

fn one_row(header: &str, cells: &str) -> Imported {
    import(&csv(header, 1, |_| (0, cells.into())))
}

fn starting(text: &str) -> Result<Imported, String> {
    import_with(LogOptions { start: Some(at(0)), ..LogOptions::default() }, &[text.as_bytes()])
}

fn offsets_ms(log: &Imported) -> Vec<i64> {
    log.samples().map(|samples| samples.at - at(0)).collect()
}

/// Imports with the `--columns` that the refusal suggests.
fn as_suggested(text: &str) -> Imported {
    let refusal = refusal(text);
    let columns = refusal.split('\'').nth(1).unwrap();
    import_with(LogOptions { start: Some(at(0)), ..named(columns, None) }, &[text.as_bytes()]).unwrap()
}

#[test]
fn no_line_that_may_be_a_row_vanishes_uncounted() {
    let row = |second: i64| format!("Tesla T4,{},{second},500\n", stamp(second * 1000));
    let text = format!("name,timestamp,gpu_util,mem_mb\n{}Tesla T4,{}\nStep 7 done\n{}", row(0), stamp(1000), row(2));
    let report = import(&text).report;
    assert_eq!((report.rows, report.skipped_rows, report.skipped[0].line), (2, 1, 3));
    assert!(report.notes.iter().any(|note| note.contains("Lines: 1, the first being line 4")), "{:?}", report.notes);
}

#[test]
fn rows_under_an_unknown_header_are_not_read_as_the_gpus() {
    let part = |from: i64| csv("gpu_util,mem_mb", 700, |n| ((from + n) * 1000, "50,900".into()));
    for header in ["timestamp,cpu,ram", "Zeit,Lüfter,Netzteil"] {
        let other = format!("{header}\n{},1,2\n", stamp(700_000));
        let log = import(&format!("{}{other}{}", part(0), part(701)));
        assert_eq!((log.values("0", Metric::GpuUtilization), log.report.skipped_rows), (vec![50; 1400], 1));
        assert!(log.report.skipped[0].why.contains("header in line 702"));
    }
    for harmless in ["N/A,N/A,N/A", "Out of memory, trying again, please wait.", "None,None,None"] {
        let text = format!("{}{harmless}\n{},50,900\n", part(0), stamp(700_000));
        assert_eq!(import(&text).report.rows, 701, "{harmless}");
    }
    assert_eq!(import(&part(0).replacen('\n', "\nlocal,percent,MB\n", 1)).report.rows, 700);
}

#[test]
fn the_columns_that_a_refusal_suggests_do_import_the_file() {
    let memory = csv("note,gpu_id,gpu_util,gpu_memory", 3, |n| (n * 1000, "x,1,7,11.5".into()));
    assert_eq!(as_suggested(&memory).values("1", Metric::MemoryUsed), [11_776; 3]);
    assert_eq!(offsets_ms(&as_suggested("time,gpu_util\n0,5\n500,6\n1000,7\n")), [0, 500, 1000]);
    let bare = refusal("0, 11409\n3, 11409\n");
    assert!(bare.contains("--columns ?,?") && bare.contains("--start and --every"), "{bare}");
    assert!(refusal(&format!("{}, 0, 11409\n", stamp(0))).contains("--columns timestamp,?,?,"));
}

#[test]
fn the_column_that_names_the_gpu_wins_over_one_that_counts_the_rows() {
    for (header, cells) in [
        ("id,gpu_id", (|n| format!("{n},{}", n % 2)) as fn(i64) -> String),
        ("index,gpu_id", |n| format!("{},{}", n / 2, n % 2)),
        ("index,gpu_index", |n| format!("{n},{}", n % 2)),
        ("step,rank", |n| format!("{n},{}", n % 2)),
        ("rank,gpu", |n| format!("{},{}", n % 2 + 8, n % 2)),
        ("id,local_rank", |n| format!("{n},{}", n % 2)),
    ] {
        let log = import(&csv(&format!("{header},util"), 8, |n| (n * 1000, format!("{},{}", cells(n), n % 2 * 90))));
        assert_eq!((log.values("1", Metric::GpuUtilization), log.infos().len()), (vec![90; 4], 2), "{header}");
    }
    assert_eq!(import(&csv("index,util", 300, |n| (n * 1000, format!("{},5", n % 100)))).infos().len(), 1);
}

#[test]
fn two_bus_ids_are_two_gpus() {
    for header in ["index,pci.bus_id", "step,slot"] {
        let row = |n: i64| (n * 1000, format!("0,00000000:{}B:00.0,{}", n % 2 + 3, n % 2 * 90));
        let log = import(&csv(&format!("{header},util"), 8, row));
        assert_eq!(log.values("00000000:4B:00.0", Metric::GpuUtilization), [90; 4], "{header}");
    }
}

#[test]
fn several_gpus_without_a_name_are_never_taken_for_one() {
    let slow_rounds = csv("util", 30, |n| (n / 3 * 60_000 + n % 3 * 1500, "50".into()));
    let by_load = csv("util", 30, |n| (n * 1000, (n % 3 * 45).to_string()));
    let by_unknown_column = csv("worker,util", 30, |n| (n * 1000, format!("{},50", n % 3)));
    let in_step = csv("util", 90, |n| (n / 3 * 1000, (n / 3 * 3).to_string())).replace(".000,", ",");
    for text in [slow_rounds, by_load, by_unknown_column, in_step] {
        assert!(refusal(&text).contains("--gpu-count 3"), "{text}");
        let options = LogOptions { gpu_count: Some(3), ..LogOptions::default() };
        assert_eq!(import_with(options, &[text.as_bytes()]).unwrap().infos().len(), 3);
    }
}

#[test]
fn one_gpu_that_is_read_more_often_than_its_clock_ticks_stays_one() {
    for per_second in [2, 4, 10] {
        let text = csv("util", 100, |n| (n / per_second * 1000, n.to_string())).replace(".000,", ",");
        let log = import(&text);
        assert_eq!(offsets_ms(&log), (0..100).map(|n| n * 1000 / per_second).collect::<Vec<_>>());
    }
    let minutes = csv("util", 48, |n| (n / 12 * MINUTE_MS, "7".into())).replace(":00.000,", ",");
    assert_eq!(offsets_ms(&import(&minutes))[13], 65_000);
}

#[test]
fn a_script_that_stalls_now_and_then_still_reads_one_gpu() {
    let log = import(&csv("util", 88, |n| (n * 200 + n / 11 * 1000, n.to_string())));
    assert_eq!(log.values("0", Metric::GpuUtilization).len(), 88);
}

#[test]
fn a_scripts_time_in_front_of_nvidia_smis_is_passed_over() {
    let log = import(&csv("gpu_id,power.draw_W", 2, |n| (n * 1000, format!("{}, 0, 7", stamp(n * 1000 + 250)))));
    assert_eq!((offsets_ms(&log), log.values("0", Metric::PowerDraw)), (vec![250, 1250], vec![7000; 2]));
}

#[test]
fn the_machines_memory_is_told_from_the_gpus() {
    for (header, cells) in [
        ("GPU RAM (MB),RAM (MB)", "900,30000"),
        ("memory_used_mib,gpu_memory_used_mb", "30000,900"),
        ("cpu,ram_mb,gpu_util,mem_used_mb", "1,30000,5,900"),
        ("cpu,gpu_util,mem_used_mb,power_w", "1,5,900,70"),
        ("gpu_util,mem_used_mb,cpu", "5,900,1"),
        ("内存(MB),显存使用(MB)", "30000,900"),
    ] {
        assert_eq!(one_row(header, cells).values("0", Metric::MemoryUsed), [900], "{header}");
    }
    let log = one_row("cpu_usage,gpu_usage,memory_used_mb", "1,5,30000");
    assert!(log.values("0", Metric::MemoryUsed).is_empty());
    assert!(log.report.notes.iter().any(|note| note.contains("memory_used_mb") && note.contains("--columns")));
}

#[test]
fn the_reading_itself_wins_over_figures_about_it() {
    for (header, metric) in [
        ("avg_gpu_util,gpu_util", Metric::GpuUtilization),
        ("gpu_util_mean,util", Metric::GpuUtilization),
        ("min_temp_c,temp_c", Metric::Temperature),
        ("gpu_memory_speed,gpu_memory_mb", Metric::MemoryUsed),
        ("gpu_memory_usage,gpu_memory_used_mb", Metric::MemoryUsed),
    ] {
        assert_eq!(one_row(header, "40,60").values("0", metric), [60], "{header}");
    }
}

#[test]
fn a_reading_may_have_its_limit_beside_it_and_a_total_that_changes_is_no_size() {
    let log = one_row("gpu_memory,gpu_power", "1.5 / 24 GB,70W / 300W");
    assert_eq!([Metric::MemoryUsed, Metric::PowerDraw].map(|metric| log.values("0", metric)[0]), [1536, 70_000]);
    let sums = import(&csv("util,gpu_total_mib", 9, |n| (n * 1000, format!("5,{}", 900 + n))));
    assert_eq!(sums.report.ignored_columns, ["gpu_total_mib"]);
}

#[test]
fn fractions_under_a_percent_heading_are_fractions() {
    let read = |cells: [&str; 2]| {
        import(&csv("GPU Load (%)", 2, |n| (n * 1000, cells[n as usize].into()))).values("0", Metric::GpuUtilization)
    };
    assert_eq!([read(["0.07", "0.98"]), read(["0", "1"]), read(["0.75", "40"])], [[7, 98], [0, 1], [1, 40]]);
}

#[test]
fn a_last_row_of_sums_is_no_reading_and_decides_no_unit() {
    let dated = csv("gpu_load", 3, |n| (n * 1000, "0.75".into())) + "Gesamt,2.25\n";
    let undated = "step,gpu_load\n1,0.75\n2,0.75\n3,0.75\nTotal,2.25\n";
    let options = LogOptions { start: Some(at(0)), every_ms: Some(1000), ..LogOptions::default() };
    for text in [&dated, undated] {
        let log = import_with(options.clone(), &[text.as_bytes()]).unwrap();
        assert_eq!((log.values("0", Metric::GpuUtilization), log.report.skipped_rows), (vec![75; 3], 1));
    }
}

#[test]
fn a_time_since_the_start_is_read_in_any_unit() {
    for (heading, cells) in [
        ("time_us", ["0", "1800000000"]),
        ("elapsed_hours", ["0", "0.5"]),
        ("Time (min)", ["0", "30"]),
        ("seconds", ["1e-05", "1.8e+03"]),
        ("elapsed", ["00:00", "30:00"]),
        ("time", ["0:00:00", "0:30:00"]),
        ("Elapsed (h:m:s)", ["0 days 00:00:00.000", "0 days 00:30:00.000"]),
        ("monotonic_s", ["86400.25", "88200.25"]),
    ] {
        let log = starting(&format!("{heading},gpu_util\n{},5\n{},6\n", cells[0], cells[1])).unwrap();
        assert_eq!(offsets_ms(&log), [0, 1_800_000], "{heading}");
    }
}

#[test]
fn a_date_is_read_however_it_is_spelt_or_its_doubt_is_named() {
    let start = |time: &str| import(&format!("time;gpu_util\n{time};5\n")).report.start;
    let afternoon = parse_stamp("2026-03-14 14:05:09").ok();
    for time in [
        "3/14/26 2:05:09 PM",
        "14.03.26 14:05:09",
        "2026-03-14 02:05:09 p.m.",
        "2026/3/14 下午2:05:09",
        "14-Mar-26 14:05:09",
        "Sa 14. Mär 14:05:09 2026",
        "sam. 14 mars 2026 14:05:09",
    ] {
        assert_eq!(start(time), afternoon, "{time}");
    }
    assert_eq!(start("1.773497109500000000e+09"), Some(Timestamp(1_773_497_109_500)));
    assert_eq!(start("26/03/09 14:05:09"), parse_stamp("2026-03-09 14:05:09").ok());
    for (times, cause) in [
        (["26/03/14 14:05:09", "26/03/14 14:05:10"], "--date-order dmy or --date-order ymd"),
        (["1.77350E+09", "1.77350E+09"], "rounded"),
        (["2026-03-14 12:59:59", "2026-03-14 01:00:00"], "AM or PM"),
    ] {
        let refused = refusal(&format!("time,gpu_util\n{},5\n{},6\n", times[0], times[1]));
        assert!(refused.contains(cause), "{refused}");
    }
    let year_first = LogOptions { date_order: "ymd".parse().ok(), ..LogOptions::default() };
    assert_eq!(import_with(year_first, &[b"time,util\n26/03/14 14:05:09,5\n"]).unwrap().report.start, afternoon);
    let over_midnight = import("time,gpu_util\n26/03/14 23:59:59,5\n26/03/15 00:00:00,6\n");
    assert_eq!(over_midnight.report.start, parse_stamp("2026-03-14 23:59:59").ok());
}

#[test]
fn a_round_is_dated_by_the_lines_above_it_however_they_are_spelt() {
    for date in [
        (|minute| format!("Wednesday, June 10, 2026 12:0{minute}:00 PM")) as fn(i64) -> String,
        |minute| format!("Mi 10. Jun 12:0{minute}:00 2026"),
        |minute| format!("Mittwoch, 10. Juni 2026 12:0{minute}:00"),
        |minute| format!("10.06.2026 12:0{minute}:00,00"),
        |minute| format!("Wed 2026-06-10 \n12:0{minute} PM"),
        |minute| format!("12:0{minute}:00"),
    ] {
        let round =
            |minute| format!("{}\nutilization.gpu [%], memory.used [MiB]\n5 %, 9 MiB\n6 %, 9 MiB\n", date(minute));
        let log = starting(&(0..3).map(round).collect::<String>()).unwrap();
        assert_eq!(offsets_ms(&log), [0, 0, 1, 1, 2, 2].map(|minute| minute * MINUTE_MS), "{}", date(0));
        assert_eq!((log.values("1", Metric::GpuUtilization), log.report.skipped_rows), (vec![6; 3], 0), "{}", date(0));
    }
}

#[test]
fn without_a_header_the_units_and_values_tell_the_columns() {
    let row = |n: i64| {
        let busy = n / 2 * 11;
        let used = 4 + busy * 100;
        let time = stamp(n / 2 * 1000);
        let state = format!("{}, Tesla T4, P0, 3, {}, {busy} %, {} %", n % 2, 40 + n, busy / 3);
        format!("{time}, {state}, 15360 MiB, {} MiB, {used} MiB, 70.00 W, {}.25 W\n", 15_000 - used, 10 + n)
    };
    let log = import(&(0..20).map(row).collect::<String>());
    let metrics =
        [Metric::GpuUtilization, Metric::MemoryUsed, Metric::MemoryTotal, Metric::Temperature, Metric::PowerDraw];
    assert_eq!(metrics.map(|metric| log.values("1", metric)[9]), [99, 9904, 15_360, 59, 29_250]);
    assert_eq!(log.report.ignored_columns, ["column 5", "column 10"]);
    assert!(log.report.notes[0].contains("--columns timestamp,index,gpu_name,pstate,-,temperature.gpu,"));

    let apps = import(&format!("{}, GPU-a, 4242, python, 900 MiB\n", stamp(0)));
    assert_eq!(apps.lists("GPU-a")[0].processes[0].process.name.as_deref(), Some("python"));
}

/// A log without a header, with nvidia-smi's time before each of these rows.
fn unheaded(rows: &[&str]) -> String {
    (0..).zip(rows).map(|(second, cells)| format!("{}, {cells}\n", stamp(second * 1000))).collect()
}

#[test]
fn free_memory_is_not_taken_for_the_total() {
    let log = import(&unheaded(&["0 %, 2 MiB, 20146 MiB", "0 %, 2 MiB, 20146 MiB", "50 %, 1949 MiB, 18199 MiB"]));
    assert_eq!(log.values("0", Metric::MemoryUsed), [2, 2, 1949]);
    assert!(log.values("0", Metric::MemoryTotal).is_empty());
    assert!(refusal(&unheaded(&["95 %, 5000 MiB, 76000 MiB"; 3])).contains("utilization.gpu,?,?"));
}

#[test]
fn without_units_a_cards_size_and_the_values_tell_the_columns() {
    let rows = ["Tesla T4, 88, 43, 15360, 4100, 11000, 65.70", "Tesla T4, 0, 0, 15360, 15000, 100, 10.00"];
    let log = import(&unheaded(&rows));
    let metrics = [Metric::GpuUtilization, Metric::MemoryUsed, Metric::MemoryTotal, Metric::PowerDraw];
    assert_eq!(metrics.map(|metric| log.values("0", metric)[0]), [88, 11_000, 15_360, 65_700]);
    assert!(refusal(&unheaded(&rows[..1])).contains("gpu_name,?,?,memory.total"));
}

#[test]
fn a_cut_number_and_a_minus_one_are_no_readings() {
    let cut = import(csv("memory.used", 3, |n| (n * 1000, "20000".into())).strip_suffix("000\n").unwrap());
    assert_eq!((cut.values("0", Metric::MemoryUsed), cut.report.skipped_rows), (vec![20_000; 2], 1));
    assert!(one_row("util,temp_c", "5,-1").values("0", Metric::Temperature).is_empty());
}

#[test]
fn units_that_fit_several_readings_are_asked_about() {
    let with =
        |header: &str, cells: &str| refusal(&format!("{header}{}, {cells}\n{}, {cells}\n", stamp(0), stamp(1000)));
    assert!(with("", "30 %, 0 %, 5 MiB").contains("--columns timestamp,?,?,memory.used"));
    assert!(with("", "4000 MiB, 4100 MiB, 90 %, 2 %, 0 %").contains("?,?,?"));
    assert!(refusal(&unheaded(&["0 %, 0 %", "35 %, 38 %", "36 %, 20 %"])).contains("timestamp,?,?"));
    assert!(with("Zeit, Prozessor\n", "0 %").contains("--columns"));
}
