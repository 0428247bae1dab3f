mod every_shape;
mod scripts;

use gpulore_model::time::{HOUR_MS, MINUTE_MS, parse_stamp};
use gpulore_model::{GpuInfo, Metric, ProcessKind, ProcessList, Samples, Timestamp};

use super::daylight::Daylight;
use super::spool::{Kind, Row, Spool};
use super::*;

const HEADER: &str = "timestamp, index, utilization.gpu [%], power.draw [W]\n";
const APPS: &str = "timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB]\n";

fn stamp(ms: i64) -> String {
    format!("2026/06/10 12:{:02}:{:02}.{:03}", ms / 60_000, ms / 1000 % 60, ms % 1000)
}

fn at(ms: i64) -> Timestamp {
    parse_stamp(&stamp(ms)).unwrap()
}

fn rows(seconds: impl Iterator<Item = i64>) -> String {
    seconds.map(|second| format!("{}, 0, {} %, {}.25 W\n", stamp(second * 1000), second % 100, 100 + second)).collect()
}

#[derive(Debug)]
struct Imported {
    report: LogReport,
    records: Vec<Record>,
}

impl Imported {
    fn samples(&self) -> impl Iterator<Item = &Samples> {
        self.records
            .iter()
            .filter_map(|record| if let Record::Samples(samples) = record { Some(samples) } else { None })
    }

    fn values(&self, gpu: &str, metric: Metric) -> Vec<i64> {
        let values = self.samples().filter(|samples| &*samples.gpu.id == gpu).flat_map(|samples| &samples.values);
        values.filter(|value| value.0 == metric).map(|value| value.1).collect()
    }

    fn infos(&self) -> Vec<&GpuInfo> {
        self.records
            .iter()
            .filter_map(|record| if let Record::Gpu(_, info) = record { Some(info) } else { None })
            .collect()
    }

    fn lists(&self, gpu: &str) -> Vec<&ProcessList> {
        let lists = self
            .records
            .iter()
            .filter_map(|record| if let Record::Processes(list) = record { Some(list) } else { None });
        lists.filter(|list| &*list.gpu.id == gpu).collect()
    }

    /// The incarnation of each list's first process.
    fn incarnations(&self, gpu: &str) -> Vec<u64> {
        self.lists(gpu).iter().filter_map(|list| Some(list.processes.first()?.process.incarnation)).collect()
    }
}

fn import_with(options: LogOptions, files: &[&[u8]]) -> Result<Imported, String> {
    let run = || {
        let mut log = LogImport::new(options)?;
        files.iter().try_for_each(|&file| log.read("logs/night.csv", file))?;
        let mut records = Vec::new();
        let report = log.finish(&mut |record| {
            records.push(record);
            Ok(())
        })?;
        Ok(Imported { report, records })
    };
    run().map_err(|error: LogError| error.to_string())
}

fn import(text: &str) -> Imported {
    import_with(LogOptions::default(), &[text.as_bytes()]).unwrap()
}

fn refusal(text: &str) -> String {
    import_with(LogOptions::default(), &[text.as_bytes()]).unwrap_err()
}

fn named(columns: &str, gpu_count: Option<u32>) -> LogOptions {
    LogOptions { columns: Some(columns.split(',').map(String::from).collect()), gpu_count, ..LogOptions::default() }
}

#[test]
fn a_log_becomes_native_samples_at_its_median_interval() {
    let log = import(&format!("{HEADER}{}", rows([0, 5, 10, 600, 605].into_iter())));
    assert_eq!(log.values("0", Metric::PowerDraw), [100_250, 105_250, 110_250, 700_250, 705_250]);
    assert!(log.samples().all(|samples| samples.interval_ms == 5000 && samples.gpu.host.as_deref() == Some("night")));
    assert_eq!((log.report.rows, log.report.start, log.report.end), (5, Some(at(0)), Some(at(610_000))));
}

#[test]
fn a_log_as_people_save_it_reads_like_a_clean_one() {
    let clean = format!("{HEADER}{}", rows(0..30));
    let utf16 =
        [0xfeff].into_iter().chain(clean.replace('\n', "\r\n").encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let quoted: String = clean.lines().map(|line| format!("\"{}\"\n", line.replace(", ", "\",\""))).collect();
    let texts = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r"),
        clean.trim_end().into(),
        clean.replace(" %", "").replace(" W", ""),
        clean.replace("\n2026", &format!("\n\n{HEADER}2026")),
        clean.replace("\n2026", "\n=== run 2 ===\n  \n\0\0\x002026"),
        format!("Night run, 2026-06-10\nTimestamp,2026-06-10\n\n{clean},,,\n"),
        clean.replace(',', ";"),
        clean.replace(", ", "\t"),
        clean.replace('\n', ",\n"),
        clean.replace(HEADER, "Timestamp, INDEX, Utilization GPU (%), Power Draw (W)\n"),
        format!("{HEADER}{}", rows((0..30).rev())),
        clean.replace(", 0, ", ", 0.0E+00, "),
        quoted,
    ];
    let expected = import(&clean);
    for file in texts.into_iter().map(String::into_bytes).chain([utf16]) {
        let log = import_with(LogOptions::default(), &[&file]).unwrap();
        assert_eq!((&log.records, log.report.skipped_rows), (&expected.records, 0), "{}", file.escape_ascii());
    }
}

#[test]
fn shuffled_rows_come_out_in_order_of_time() {
    let mut seconds: Vec<i64> = (0..900).collect();
    fastrand::Rng::with_seed(3).shuffle(&mut seconds);
    let shuffled = import(&format!("{HEADER}{}", rows(seconds.into_iter())));
    assert_eq!(shuffled.records, import(&format!("{HEADER}{}", rows(0..900))).records);
}

#[test]
fn torn_rows_are_skipped_and_named_by_line() {
    let (a, b) = (stamp(50_000), stamp(51_000));
    let torn = format!("{a}, 0, 9\n1.000, 0, 9 %, 9.25 W\n{a}, 0, 9 %, 10{b}, 0, 9 %, 9.25 W\n5 W\n");
    let log = import(&format!("{HEADER}{}{torn}{}{a}, 0, 9 %, 10", rows(0..3), rows(3..6)).replace('\n', "\r\n"));
    assert_eq!(log.report.skipped.iter().map(|row| row.line).collect::<Vec<_>>(), [5, 6, 7, 8, 12]);
    assert_eq!((log.report.skipped_rows, log.values("0", Metric::GpuUtilization)), (5, vec![0, 1, 2, 3, 4, 5]));
}

#[test]
fn a_title_that_looks_like_a_row_does_not_hide_the_header() {
    let log = import(&format!("2026-06-10 12:00, 8 GPUs\n{HEADER}{}", rows(0..3)));
    assert_eq!((log.report.rows, log.report.skipped[0].line), (3, 1));
}

#[test]
fn absent_cells_are_no_samples_and_junk_is_counted() {
    let cells = ["40 %", "[N/A]", "[Unknown Error]", "", "4294967295 %", "42 %"];
    let body: String = (0..).zip(cells).map(|(i, cell)| format!("{}, 0, {cell}, 1 W\n", stamp(i * 1000))).collect();
    let log = import(&format!("{HEADER}{body}"));
    assert_eq!(log.values("0", Metric::GpuUtilization), [40, 42]);
    assert_eq!((log.report.rows, log.report.rejected_samples), (6, 1));
}

#[test]
fn states_flags_masks_and_microseconds_are_understood() {
    let log = import(&format!(
        "pstate, timestamp, clocks_event_reasons.active, remapped_rows.pending, memory.free [MiB], \
         clocks_event_reasons_counters.sw_power_cap [us], power.draw.instant [W], power.draw [W], clocks.current.sm [MHz]\n\
         P2, {}, 0x0000000000000024, Yes, 5 MiB, 2500000 us, 9.00 W, 7.00 W, 1410 MHz\n",
        stamp(0)
    ));
    let metrics = [
        Metric::PerformanceState,
        Metric::ThrottleReasons,
        Metric::RemapPending,
        Metric::ThrottlePowerCap,
        Metric::PowerDraw,
        Metric::SmClock,
    ];
    assert_eq!(metrics.map(|metric| log.values("0", metric)[0]), [2, 0x24, 1, 2500, 7000, 1410]);
    assert_eq!(log.report.ignored_columns, ["memory.free", "power.draw.instant"]);

    let header = "timestamp, clocks_throttle_reasons.hw_slowdown, clocks_throttle_reasons.sw_thermal_slowdown";
    let log = import(&format!("{header}\n{}, Not Active, Active\n{}, Not Active, Not Active\n", stamp(0), stamp(1000)));
    assert_eq!(log.values("0", Metric::ThrottleReasons), [0x20, 0]);
}

#[test]
fn a_gpu_keeps_its_identity_when_its_uuid_fails_and_its_name_has_commas() {
    let log = import(&format!(
        "timestamp, index, uuid, name, utilization.gpu [%]\n{}, 3, GPU-a, Tesla \"X, rev. B, 7 %\n{}, 3, [GPU is lost], [N/A], 8 %\n",
        stamp(0),
        stamp(1000)
    ));
    assert_eq!(log.values("GPU-a", Metric::GpuUtilization), [7, 8]);
    assert_eq!((log.infos()[0].index, log.infos()[0].name.as_deref()), (Some(3), Some("Tesla \"X, rev. B")));
}

fn bursts(keep: impl Fn(i64, i64) -> bool) -> Vec<u8> {
    let places = (0..20).flat_map(|round| (0..4).map(move |gpu| (round, gpu))).filter(|&(round, gpu)| keep(round, gpu));
    places.flat_map(|(round, gpu)| format!("{}, {gpu}\n", stamp(round * 1000 + gpu)).into_bytes()).collect()
}

#[test]
fn a_log_that_names_neither_columns_nor_gpus_is_refused_until_both_are_given() {
    let log = bursts(|_, _| true);
    assert!(import_with(LogOptions::default(), &[&log]).unwrap_err().contains("--columns"));
    for wrong in [None, Some(2), Some(3), Some(8)] {
        let refused = import_with(named("timestamp,utilization.gpu", wrong), &[&log]).unwrap_err();
        assert!(refused.contains("--gpu-count"), "{wrong:?}: {refused}");
    }
    let log = import_with(named("timestamp,utilization.gpu", Some(4)), &[&log]).unwrap();
    assert_eq!(log.values("2", Metric::GpuUtilization), [2; 20]);
}

#[test]
fn a_short_round_does_not_shift_the_gpus_after_it() {
    let log = bursts(|round, gpu| !matches!((round, gpu), (0, 0) | (7, 1) | (12, 0..=2) | (19, 3)));
    let log = import_with(named("timestamp,utilization.gpu", Some(4)), &[&log]).unwrap();
    assert_eq!(log.values("1", Metric::GpuUtilization), [1; 17]);
    assert_eq!(log.values("3", Metric::GpuUtilization), [3; 16]);
    assert_eq!(log.report.skipped_rows, 7);
}

#[test]
fn what_is_not_a_log_is_refused_with_its_cause() {
    let row = stamp(0);
    for (text, cause) in [
        (String::new(), "empty"),
        ("hello\nworld\n".into(), "neither a header nor a row"),
        ("index, utilization.gpu [%]\n0, 5 %\n".into(), "--start '2026-03-01 14:00' --every 1s"),
        (format!("timestamp;memory.used\n{row};11.409\n"), "separators of thousands"),
        (format!("timestamp,memory.used\n{row},１２\n"), "not a value of memory.used"),
        (format!("timestamp, power.draw [MHz]\n{row}, 5\n"), "unit"),
        (format!("{HEADER}01/02/2026 10:00, 0, 5 %, 5 W\n"), "--date-order"),
        ("x".repeat(2 << 20), "longer than"),
        (format!("timestamp{}\n", ",fan.speed".repeat(2000)), "limit is 1024"),
        (HEADER.to_owned() + &(0..5000).map(|gpu| format!("{row}, {gpu}, 5, 5\n")).collect::<String>(), "4096 GPUs"),
    ] {
        assert!(refusal(&text).contains(cause), "{}", refusal(&text));
    }
    assert_eq!(import(HEADER).records, []);
}

#[test]
fn no_damage_to_a_log_causes_a_panic() {
    let apps: String = (0..9).map(|second| format!("{}, GPU-a, 7, a, \"b\", 5 MiB\n", stamp(second * 1000))).collect();
    let clean = format!("{HEADER}{}{APPS}{apps}", rows(0..9)).into_bytes();
    let mut random = fastrand::Rng::with_seed(11);
    let imported = (0..300).filter(|_| {
        let mut damaged = clean.clone();
        for _ in 0..6 {
            let place = random.usize(..damaged.len());
            damaged[place] = random.choice(*b",\"\n\r\0\xff9-[e.").unwrap();
        }
        import_with(LogOptions::default(), &[&damaged]).is_ok()
    });
    assert!(imported.count() > 100);
}

#[test]
fn an_export_keeps_its_hosts_instances_and_each_columns_interval() {
    let mut text = String::from("timestamp,host,index,uuid,name,power_draw_watts,pcie_replays,process_count\n");
    for second in 0..21 {
        let replays = if second % 10 == 0 { "3" } else { "" };
        text += &format!("{0},'=a,0,GPU-a,\"A, B\",70.5,{replays},1\n{0},'=a,0,MIG-b,,1,,\n", at(second * 1000));
    }
    text += &format!("{},b,5,MIG-c,,1,,\n", at(0));
    let log = import(&text);
    let interval_of = |metric| log.samples().find(|samples| samples.values[0].0 == metric).unwrap().interval_ms;
    assert_eq!([Metric::PowerDraw, Metric::PcieReplays].map(interval_of), [1000, 10_000]);
    assert_eq!((log.report.host.as_str(), &log.report.ignored_columns[..]), ("=a", &["process_count".to_owned()][..]));
    let [parent, instance, orphan] = log.infos()[..] else { panic!() };
    assert_eq!((parent.name.as_deref(), instance.mig.as_ref().unwrap().parent_uuid.as_str()), (Some("A, B"), "GPU-a"));
    assert_eq!((orphan.index, &orphan.mig), (None, &None));

    let one_host = LogOptions { host: Some("lab".into()), ..LogOptions::default() };
    assert!(import_with(one_host, &[text.as_bytes()]).unwrap_err().contains("--host would mix"));
}

/// GPU-b always runs one process, and GPU-a runs PID 7 under the name that `name` gives for the round.
fn apps(rounds: std::ops::Range<i64>, name: impl Fn(i64) -> Option<&'static str>) -> String {
    let round = |round| {
        let on_a = name(round).map(|name| format!("{}, GPU-a, 7, {name}, 500 MiB\n", stamp(round * 1000)));
        format!("{}{}, GPU-b, 8, nvidia-cuda-mps-server, [N/A]\n", on_a.unwrap_or_default(), stamp(round * 1000 + 3))
    };
    APPS.to_owned() + &rounds.map(round).collect::<String>()
}

#[test]
fn a_gpu_without_a_row_in_a_round_has_an_empty_list() {
    let log = import(&apps(0..4, |round| (round < 2).then_some("/opt/a,b/run, now --key=/secret")));
    assert_eq!(log.lists("GPU-a").iter().map(|list| list.processes.len()).collect::<Vec<_>>(), [1, 1, 0, 0]);
    let (first, server) = (&log.lists("GPU-a")[0].processes[0], &log.lists("GPU-b")[0].processes[0]);
    assert_eq!((first.process.name.as_deref(), first.memory_mib), (Some("run, now"), Some(500)));
    assert_eq!(
        (server.process.kind, server.memory_mib, log.lists("GPU-b")[0].interval_ms),
        (ProcessKind::MpsServer, None, 1000)
    );
}

#[test]
fn a_reused_pid_is_another_process() {
    let names = [Some("a"), None, Some("a"), Some("b"), None, None, Some("b"), Some("b")];
    let [a, still_a, b, next_b, still_next_b] =
        import(&apps(0..8, |round| names[round as usize])).incarnations("GPU-a")[..]
    else {
        panic!()
    };
    assert!(a == still_a && a != b && b != next_b && next_b == still_next_b);
}

#[test]
fn overlapping_process_logs_give_the_same_process_together_or_one_by_one() {
    let (early, late) = (apps(0..6, |_| Some("a")), apps(3..9, |_| Some("a")));
    let together = import_with(LogOptions::default(), &[late.as_bytes(), early.as_bytes()]).unwrap();
    let mut all = [together, import(&early), import(&late)].map(|log| log.incarnations("GPU-a")).concat();
    all.dedup();
    assert_eq!(all.len(), 1);
}

#[test]
fn the_repeated_hour_is_settled_by_the_order_of_the_rows() {
    // Minutes on the wall clock, of which 60 to 119 come twice. True minutes from 120 on are an hour later.
    let settle = |minutes: &[i64]| {
        let (mut daylight, mut spool) = (Daylight::default(), Spool::default());
        for &minute in minutes {
            let at = Timestamp(minute * MINUTE_MS + if minute >= 120 { HOUR_MS } else { 0 });
            let row = Row { at, file: 0, gpu: 0, kind: Kind::Readings, body: &[] };
            daylight.add(row, (60..120).contains(&minute).then_some(HOUR_MS), &mut spool).unwrap();
        }
        let settled = daylight.finish(&mut spool).unwrap().is_none();
        let mut sorted = spool.sorted().unwrap();
        let minutes = std::iter::from_fn(|| sorted.next().unwrap().map(|row| row.at.0 / MINUTE_MS));
        settled.then(|| minutes.collect::<Vec<_>>())
    };
    assert_eq!(settle(&[50, 70, 110, 70, 110, 130]).unwrap(), [50, 70, 110, 130, 170, 190]);
    assert_eq!(settle(&[50, 70, 80]).unwrap(), [50, 70, 80]);
    assert_eq!(settle(&[100, 110, 120]).unwrap(), [160, 170, 180]);
    assert_eq!(settle(&[100, 110, 60]).unwrap(), [100, 110, 120]);
    assert_eq!(settle(&[70, 80]), None);
}

#[test]
fn recovery_actions_are_read_as_their_numbers_and_power_far_over_the_limit_is_rejected() {
    let header = "timestamp, index, gpu_recovery_action, power.draw [W], power.limit [W]\n";
    let cells = ["None, 320.00 W", "Drain P2P, 3700.00 W", "[N/A], 90.00 W"];
    let rows: String =
        (0..).zip(cells).map(|(at, cells)| format!("{}, 0, {cells}, 300.00 W\n", stamp(at * 1000))).collect();
    let log = import(&format!("{header}{rows}"));
    assert_eq!(log.values("0", Metric::RecoveryAction), [0, 3]);
    assert_eq!((log.values("0", Metric::PowerDraw), log.report.rejected_samples), (vec![320_000, 90_000], 1));
}
