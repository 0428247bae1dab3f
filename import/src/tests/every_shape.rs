//! Each shape of log, and the kinds of log that are easily misread.

use std::io::Write;

use super::*;

const GPUS: usize = 3;
const METRICS: [Metric; 4] = [Metric::GpuUtilization, Metric::MemoryUsed, Metric::PowerDraw, Metric::Temperature];

/// One GPU's readings in the order of `METRICS`, in whole percent, MiB, W and °C.
type Readings = [i64; 4];
type Writer = fn(usize, &[Readings]) -> String;

fn clock(round: usize) -> String {
    format!("12:{:02}:{:02}", round / 12, round % 12 * 5)
}

fn each(gpus: &[Readings], line: impl Fn(usize, Readings) -> String) -> String {
    gpus.iter().enumerate().map(|(index, readings)| line(index, *readings)).collect()
}

fn first(round: usize, header: &str) -> &str {
    if round == 0 { header } else { "" }
}

fn table(round: usize, gpus: &[Readings]) -> String {
    let rows = each(gpus, |index, [busy, mib, watts, heat]| {
        format!(
            "|   {index}  NVIDIA A100-SXM4-40GB   On  | 00000000:0{index}:00.0 Off |           0 |\n\
             | N/A   {heat}C    P0    {watts}W / 400W |  {mib}MiB / 40960MiB |    {busy}%      Default |\n\
             |                               |                      |             Disabled |\n\
             +-------------------------------+----------------------+----------------------+\n"
        )
    });
    format!(
        "Wed Jun 10 {} 2026\n\
         +-----------------------------------------------------------------------------+\n\
         | NVIDIA-SMI 525.60.13    Driver Version: 525.60.13    CUDA Version: 12.0     |\n\
         | GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |\n\
         | Fan  Temp  Perf  Pwr:Usage/Cap|         Memory-Usage | GPU-Util  Compute M. |\n\
         |===============================+======================+======================|\n\
         {rows}\n\
         +-----------------------------------------------------------------------------+\n\
         | Processes:                                                                  |\n\
         |  GPU   GI   CI        PID   Type   Process name                  GPU Memory |\n\
         |=============================================================================|\n\
         |    1   N/A  N/A       777      C   ...envs/train/bin/python          900MiB |\n\
         +-----------------------------------------------------------------------------+\n",
        clock(round)
    )
}

fn gpustat(round: usize, gpus: &[Readings]) -> String {
    let rows = each(gpus, |index, [busy, mib, watts, heat]| {
        format!(
            "[{index}] Tesla T4 | {heat}°C, {busy:3} %,  {watts} / 400 W | {mib} / 40960 MB | ann:python/777(900M)\n"
        )
    });
    format!("lab7   Wed Jun 10 {} 2026  535.54.03\n{rows}", clock(round))
}

fn dmon(round: usize, gpus: &[Readings]) -> String {
    let header = "#Date       Time        gpu    pwr  gtemp  mtemp     sm     fb\n\
                  #YYYYMMDD   HH:MM:SS    Idx      W      C      C      %     MB\n";
    let row = |index, [busy, mib, watts, heat]: Readings| {
        format!(" 20260610   {}      {index}    {watts}     {heat}      -     {busy}   {mib}\n", clock(round))
    };
    first(round % 10, header).to_owned() + &each(gpus, row)
}

fn under_dates(round: usize, gpus: &[Readings]) -> String {
    let header = "utilization.gpu [%], memory.used [MiB], power.draw [W], temperature.gpu";
    let rows = each(gpus, |_, [busy, mib, watts, heat]| format!("{busy} %, {mib} MiB, {watts}.00 W, {heat}\n"));
    format!("Wed Jun 10 {} 2026\n{header}\n{rows}", clock(round))
}

fn script(round: usize, gpus: &[Readings]) -> String {
    let row = |index, [busy, mib, watts, heat]: Readings| {
        format!("2026-06-10T{},{index},{:?},{},{},{heat}\n", clock(round), busy as f64 / 100.0, mib << 20, watts * 1000)
    };
    first(round, "time,gpu_id,gpu_load,gpu_mem_used_bytes,power_mw,temp\n").to_owned() + &each(gpus, row)
}

fn wide(round: usize, gpus: &[Readings]) -> String {
    let names = each(gpus, |n, _| format!(",gpu{n}_util,gpu{n}_mem_used_mb,gpu{n}_power_w,gpu{n}_temp_c"));
    let cells = each(gpus, |_, [busy, mib, watts, heat]| format!(",{busy},{mib},{watts},{heat}"));
    format!("{}2026-06-10 {},3.5{cells}\n", first(round, &format!("timestamp,cpu_percent{names}\n")), clock(round))
}

fn spreadsheet(round: usize, gpus: &[Readings]) -> String {
    let header = "Zeit;Index;utilization.gpu [%];memory.used [MiB];power.draw [W];temperature.gpu\n";
    let row = |index, [busy, mib, watts, heat]: Readings| {
        format!("10.06.2026 {};{index};{busy};{}.{:03};{watts},00;{heat}\n", clock(round), mib / 1000, mib % 1000)
    };
    first(round, header).to_owned() + &each(gpus, row)
}

const WRITERS: [(&str, Writer); 7] = [
    ("table", table),
    ("gpustat", gpustat),
    ("dmon", dmon),
    ("csv", under_dates),
    ("csv", script),
    ("csv", wide),
    ("csv", spreadsheet),
];

fn random_rounds(seed: u64) -> Vec<[Readings; GPUS]> {
    let mut random = fastrand::Rng::with_seed(seed);
    let count = random.usize(6..60);
    let mut readings = || [random.i64(0..=100), random.i64(1000..40_000), random.i64(30..400), random.i64(25..90)];
    (0..count).map(|_| std::array::from_fn(|_| readings())).collect()
}

fn written(write: Writer, rounds: &[[Readings; GPUS]]) -> String {
    rounds.iter().enumerate().map(|(round, gpus)| write(round, gpus)).collect()
}

#[test]
fn random_readings_come_back_from_every_shape() {
    for seed in 0..12 {
        let rounds = random_rounds(seed);
        for (format, write) in WRITERS {
            let text = written(write, &rounds);
            let log = import_with(LogOptions::default(), &[text.as_bytes()])
                .unwrap_or_else(|why| panic!("{why}\n{text:.600}"));
            assert_eq!((log.report.format.as_str(), &log.report.skipped[..]), (format, &[][..]), "{text:.600}");
            assert_eq!(
                (log.report.start, log.report.end),
                (Some(at(0)), Some(at(rounds.len() as i64 * 5000))),
                "{text:.600}"
            );
            for (gpu, (position, metric)) in
                (0..GPUS).flat_map(|gpu| METRICS.into_iter().enumerate().map(move |one| (gpu, one)))
            {
                let expected: Vec<_> =
                    rounds.iter().map(|gpus| metric.to_native(gpus[gpu][position] as f64).unwrap()).collect();
                assert_eq!(log.values(&gpu.to_string(), metric), expected, "{metric:?} of GPU {gpu} in\n{text:.600}");
            }
        }
    }
}

#[test]
fn every_shape_reads_the_same_when_it_is_saved_again_or_compressed() {
    for (_, write) in WRITERS {
        let clean = written(write, &random_rounds(1));
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(clean.as_bytes()).unwrap();
        let files = [
            [0xfeff].into_iter().chain(clean.replace('\n', "\r\n").encode_utf16()).flat_map(u16::to_le_bytes).collect(),
            format!("My night's run\n\n{}", clean.replace('\n', "\n\n")).into_bytes(),
            clean.lines().flat_map(|line| format!("\x1b[1;32m{line}\x1b[m\n").into_bytes()).collect(),
            clean.replace(' ', "\u{a0}").into_bytes(),
            gzip.finish().unwrap(),
            zstd::encode_all(clean.as_bytes(), 1).unwrap(),
        ];
        for (number, file) in files.iter().enumerate() {
            let log = import_with(LogOptions::default(), &[file]).unwrap();
            assert!(log.records == import(&clean).records, "file {number} of\n{clean:.600}");
        }
    }
}

#[test]
fn tables_and_dmon_read_the_same_in_another_case_behind_a_label_or_with_tabs() {
    let [table, dmon] = [table as Writer, dmon].map(|write| written(write, &random_rounds(4)));
    let labelled = table.lines().map(|line| format!("0: {line}\n")).collect();
    let with_tabs = dmon.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join("\t") + "\n").collect();
    for (clean, saved) in [(&table, table.to_lowercase()), (&table, labelled), (&dmon, with_tabs)] {
        let (clean, saved) = (import(clean), import(&saved));
        assert!(saved.samples().eq(clean.samples()) && saved.report.notes == clean.report.notes, "{:?}", saved.report);
    }
}

#[test]
fn no_damage_to_any_shape_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(5);
    for (_, write) in WRITERS {
        let clean = written(write, &random_rounds(2)[..5]).into_bytes();
        for _ in 0..60 {
            let mut damaged = clean[..random.usize(clean.len() / 2..=clean.len())].to_vec();
            for _ in 0..6 {
                let place = random.usize(..damaged.len());
                damaged[place] = random.choice(*b",;|\"\n \0\xff\xc39-[e.:/(").unwrap();
            }
            let _ = import_with(LogOptions::default(), &[&damaged]);
        }
    }
}

#[test]
fn tables_gpustat_and_pmon_bring_their_processes() {
    let rounds = random_rounds(3);
    let pmon = "#Date     Time      gpu  pid  type  sm  mem  fb   command\n\
                20260610  12:00:00  0    -    -     -   -    -    -\n\
                20260610  12:00:00  1    777  C     80  10   900  python\n";
    for text in [written(table, &rounds), written(gpustat, &rounds), pmon.into()] {
        let log = import(&text);
        let found = &log.lists("1")[0].processes[0];
        assert_eq!(
            (found.process.pid, found.process.name.as_deref(), found.memory_mib),
            (777, Some("python"), Some(900))
        );
    }
}

#[test]
fn a_log_without_times_takes_them_from_the_options() {
    let text = "# gpu   pwr  sm\n    0   50   1\n    1   60   2\n    0   70   3\n    1   80   4\n";
    assert!(refusal(text).contains("dmon log without times"));
    let options = LogOptions { start: Some(at(0)), every_ms: Some(2000), ..LogOptions::default() };
    let log = import_with(options, &[text.as_bytes()]).unwrap();
    assert_eq!((log.values("1", Metric::GpuUtilization), log.report.end), (vec![2, 4], Some(at(4000))));
}

#[test]
fn a_stall_in_the_middle_of_a_round_moves_no_row_to_another_gpu() {
    let row = |n: i64| format!("{}, {}\n", stamp(n / 4 * 1000 + n % 4 + if n >= 42 { 700 } else { 0 }), n % 4);
    let text: String = (0..80).map(row).collect();
    let log = import_with(named("timestamp,utilization.gpu", Some(4)), &[text.as_bytes()]).unwrap();
    assert_eq!((log.values("2", Metric::GpuUtilization), log.report.skipped_rows), (vec![2; 20], 0));
}

#[test]
fn each_part_of_a_log_has_the_interval_of_its_own_rate() {
    let log = import(&format!("{HEADER}{}", rows((0..30).chain((30..630).step_by(20)))));
    let intervals: Vec<_> = log.samples().map(|samples| samples.interval_ms).collect();
    assert_eq!((intervals[5], intervals[50]), (1000, 20_000));
}

#[test]
fn a_pid_beside_readings_does_not_make_a_process_list() {
    let log = import("pid,unix_time,GPU Power (W),GPU Util (%)\n9,1781092800.0,41.5,7\n9,1781092801.0,42.5,8\n");
    assert_eq!(log.values("0", Metric::GpuUtilization), [7, 8]);
    assert_eq!(log.report.ignored_columns, ["pid"]);
}

#[test]
fn a_unit_that_nothing_shows_is_asked_for() {
    let text = format!("timestamp,gpu_memory\n{},11.5\n{},12.5\n", stamp(0), stamp(1000));
    assert!(refusal(&text).contains("--columns"));
    let log = import_with(named("timestamp,memory.used[GiB]", None), &[text.as_bytes()]).unwrap();
    assert_eq!(log.values("0", Metric::MemoryUsed), [11_776, 12_800]);
}

#[test]
fn other_tools_files_are_refused_by_name() {
    for (text, name) in [
        ("<?xml version=\"1.0\" ?>\n<nvidia_smi_log>\n", "XML"),
        ("\n==============NVSMI LOG==============\n", "nvidia-smi -q"),
        ("timestamp, pid, max_memory_usage [MiB]\n2026/06/10 12:00:00.000, 7, 5 MiB\n", "--query-accounted-apps"),
    ] {
        assert!(refusal(text).contains(name), "{}", refusal(text));
    }
}

#[test]
fn times_are_read_as_date_writes_them_and_day_numbers_are_named() {
    let log = import("timestamp,power.draw,power.min_limit\n2026-06-10T12:00:00,250000000+02:00, 70, 50\n");
    assert_eq!(log.report.start, parse_stamp("2026-06-10T10:00:00.250Z").ok());
    assert_eq!(log.report.ignored_columns, ["power.min_limit"]);
    assert!(refusal("time,gpu_util\n46183.5,7\n46183.5001,9\n").contains("spreadsheet's number of a day"));
}

#[test]
fn columns_that_do_not_fit_the_file_are_answered_with_what_it_has() {
    let body = rows(0..3);
    let refusal = |columns| import_with(named(columns, None), &[body.as_bytes()]).unwrap_err();
    assert!(
        refusal("-,index,utilization.gpu,power.draw").contains("skips column 1 of logs/night.csv, which has its times")
    );
    assert!(refusal("index,utilization.gpu,power.draw").contains("4 cells for 3 columns"));
    let headed = import_with(named("index,utilization.gpu", None), &[format!("{HEADER}{body}").as_bytes()]);
    assert!(headed.unwrap_err().contains("header has 4 columns, but --columns names 2"));
}

#[test]
fn a_letter_alone_is_no_unit() {
    let log = import(&format!("time,gpu_util,b,c\n{},5,40,50\n", stamp(0)));
    assert_eq!(log.report.ignored_columns, ["b", "c"]);
}

#[test]
fn rows_that_workers_parse_ahead_follow_a_change_of_header_and_keep_their_line_numbers() {
    let swapped = "timestamp, index, power.draw [W], utilization.gpu [%]\n";
    let later: String = (1000..2000).map(|second| format!("{}, 0, 77, 7\n", stamp(second * 1000))).collect();
    let log = import(&format!("{HEADER}{}{swapped}{later}{HEADER}{}5 W\n", rows(0..1000), rows(2000..2500)));
    let expected: Vec<_> = (0..2500).map(|second| if second / 1000 == 1 { 7 } else { second % 100 }).collect();
    assert_eq!(log.values("0", Metric::GpuUtilization), expected);
    assert_eq!(log.report.skipped.iter().map(|row| row.line).collect::<Vec<_>>(), [2504]);
}
