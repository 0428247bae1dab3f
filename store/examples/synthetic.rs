//! Generated history for the benchmarks: 8 busy GPUs at 1 Hz, recorded as a collector would, on a clock of its own.
//!
//! ```text
//! synthetic record DIRECTORY FIRST_HOUR HOURS core|catalogue FLUSH_SECONDS [PROCESSES_FROM_HOUR]
//! synthetic print FIRST_HOUR HOURS
//! ```
//!
//! Hours count from the Unix epoch, and an hour's values depend on nothing else. `record` prints what it cost, as JSON.
//! `print` writes the core metrics as VictoriaMetrics's JSON lines.

use std::error::Error;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use gpulore_model::Metric::*;
use gpulore_model::time::{HOUR_MS, SECOND_MS};
use gpulore_model::{
    GpuInfo, GpuKey, ManualClock, Metric, Process, ProcessList, ProcessSample, Record, Samples, Sink, Timestamp,
};
use gpulore_store::{Options, Store};

const GPUS: u32 = 8;
const SECONDS: i64 = 3600;
const CORE: [Metric; 4] = [GpuUtilization, MemoryUsed, PowerDraw, Temperature];
const JOB_HOURS: i64 = 30;
/// Over 8 GPUs, that is 100,800 in a week.
const SECONDS_PER_SHORT_PROCESS: i64 = 48;

/// One GPU in one hour of a job: bursts of work between short stalls, with a sensor's noise on top.
struct Load {
    random: fastrand::Rng,
    job: i64,
    is_training: bool,
    stalled_for: u32,
    utilization: f64,
    watts: f64,
    celsius: f64,
    job_mib: i64,
}

impl Load {
    fn new(gpu: u32, hour: i64) -> Self {
        let job = (hour + i64::from(gpu) * 7) / JOB_HOURS;
        let job_mib = 30_000 + (job * 7919 + i64::from(gpu) * 4099) % 40_000;
        let (random, is_training) = (fastrand::Rng::with_seed(hour as u64 * 64 + u64::from(gpu)), gpu < 6);
        Self { random, job, is_training, stalled_for: 0, utilization: 90.0, watts: 500.0, celsius: 62.0, job_mib }
    }

    /// The values of [`CORE`] for the next second.
    fn next(&mut self) -> [i64; 4] {
        let noise = self.random.f64() + self.random.f64() - 1.0;
        self.stalled_for =
            if self.random.u8(..40) == 0 { self.random.u32(1..6) } else { self.stalled_for.saturating_sub(1) };
        self.utilization = match (self.stalled_for, self.is_training) {
            (0, true) => (101.0 + 5.0 * noise).min(100.0),
            (0, false) => (0.7 * self.utilization + 19.0 + 20.0 * noise).clamp(0.0, 100.0),
            _ => self.random.f64() * 40.0,
        };
        self.watts += (120.0 + 5.3 * self.utilization - self.watts) * 0.6;
        self.celsius += (30.0 + self.watts / 16.0 - self.celsius) * 0.08;
        if self.random.u16(..300) == 0 {
            self.job_mib += self.random.i64(-20..=20) * 2;
        }
        // Logs have power to 10 mW.
        let milliwatts = ((self.watts + 12.0 * (self.random.f64() - 0.5)) * 100.0) as i64 * 10;
        [self.utilization as i64, self.job_mib + 500, milliwatts, self.celsius as i64]
    }
}

/// What else an H100 reports each second.
fn other_readings(
    random: &mut fastrand::Rng,
    [busy, _, milliwatts, celsius]: [i64; 4],
    millijoules: i64,
) -> [(Metric, i64); 20] {
    let mut near = |most: i64| most * busy / 100 * random.i64(850..1000) / 1000;
    let is_capped = milliwatts > 652_000;
    [
        (MemoryUtilization, near(60)),
        (MemoryReserved, 512),
        (MemoryTotal, 81_559),
        (MemoryTemperature, celsius + 6),
        (PowerLimit, 700_000),
        (Energy, millijoules),
        (SmClock, if is_capped { 1980 - near(60) / 4 * 15 } else { 1980 }),
        (MemoryClock, 2619),
        (EncoderUtilization, 0),
        (DecoderUtilization, 0),
        (PcieTx, near(2_000_000)),
        (PcieRx, near(9_000_000)),
        (NvlinkTx, near(90_000)),
        (NvlinkRx, near(90_000)),
        (SmActive, near(950)),
        (SmOccupancy, near(400)),
        (TensorActive, near(600)),
        (DramActive, near(500)),
        (PerformanceState, 0),
        (ThrottleReasons, if is_capped { 4 } else { 0 }),
    ]
}

/// What it reports every ten seconds.
fn slow_readings(capped_ms: i64) -> Vec<(Metric, i64)> {
    let errors =
        Metric::OF_GPUS.iter().filter(|metric| metric.is_counter() && ![Energy, ThrottlePowerCap].contains(metric));
    let links = [
        (PcieGeneration, 5),
        (PcieGenerationMax, 5),
        (PcieWidth, 16),
        (PcieWidthMax, 16),
        (NvlinkActive, 18),
        (NvlinkTotal, 18),
    ];
    let others =
        [(SmClockMax, 1980), (ThrottlePowerCap, capped_ms), (RemapPending, 0), (RemapFailed, 0), (FanSpeed, 60)];
    errors.map(|&metric| (metric, 0)).chain(links).chain(others).collect()
}

fn process(number: i64, script: &str) -> Arc<Process> {
    let hash = fastrand::Rng::with_seed(number as u64).u64(..);
    Arc::new(Process {
        pid: (number % 4_000_000) as u32 + 1000,
        incarnation: hash,
        name: Some("python3".into()),
        script: Some(script.into()),
        user: Some(format!("user{}", hash % 12)),
        slurm_job: Some((number / 100).to_string()),
        ..Process::default()
    })
}

struct Gpu {
    index: u32,
    key: GpuKey,
    load: Load,
    /// For all but the core metrics, which are then the same with and without them.
    random: fastrand::Rng,
    millijoules: i64,
    capped_ms: i64,
    job: Arc<Process>,
    short_lived: Option<Arc<Process>>,
}

impl Gpu {
    fn new(index: u32) -> Self {
        // The stand-in driver's, so that recording over it goes on in the same series.
        let key = GpuKey::local(&format!("GPU-57a9d000-0000-4000-8000-{index:012x}"));
        let (load, random, job) = (Load::new(index, 0), fastrand::Rng::with_seed(index.into()), process(0, ""));
        Self { index, key, load, random, millijoules: 0, capped_ms: 0, job, short_lived: None }
    }

    fn tick(&mut self, store: &Store, second: i64, is_whole_catalogue: bool, has_short_processes: bool) {
        if second % SECONDS == 0 {
            self.load = Load::new(self.index, second / SECONDS);
            self.job = process(self.load.job * i64::from(GPUS) + i64::from(self.index), "train.py");
        }
        let (gpu, at, core) = (self.key.clone(), Timestamp(second * SECOND_MS), self.load.next());
        let read =
            |interval_ms, values| store.record(Record::Samples(Samples { gpu: gpu.clone(), at, interval_ms, values }));
        if !is_whole_catalogue {
            return read(SECOND_MS, CORE.into_iter().zip(core).collect());
        }
        self.millijoules += core[2] + self.random.i64(-3000..3000);
        self.capped_ms += if core[2] > 652_000 { self.random.i64(..).rem_euclid(1000) } else { 0 };
        read(
            SECOND_MS,
            CORE.into_iter().zip(core).chain(other_readings(&mut self.random, core, self.millijoules)).collect(),
        );
        if second % 10 == 0 {
            read(10 * SECOND_MS, slow_readings(self.capped_ms));
        }
        if has_short_processes && second % SECONDS_PER_SHORT_PROCESS == 0 {
            self.short_lived = Some(process(
                second / SECONDS_PER_SHORT_PROCESS * i64::from(GPUS) + i64::from(self.index),
                "evaluate.py",
            ));
        }
        let row = |process: &Arc<Process>, mib: i64, sm: i64| ProcessSample {
            process: process.clone(),
            memory_mib: Some(mib as u32),
            sm_percent: Some(sm as u8),
        };
        let short_lived = self.short_lived.iter().map(|process| row(process, 300 + i64::from(process.pid % 200), 1));
        let processes = [row(&self.job, self.load.job_mib, core[0])].into_iter().chain(short_lived).collect();
        store.record(Record::Processes(ProcessList { gpu, at, interval_ms: SECOND_MS, processes }));
    }
}

/// A figure from one of the kernel's reports on this process.
fn own_figure(report: &str, name: &str) -> Result<u64, Box<dyn Error>> {
    let text = std::fs::read_to_string(format!("/proc/self/{report}"))?;
    Ok(text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()).ok_or(name)?.parse()?)
}

fn record(
    directory: &Path,
    hours: std::ops::Range<i64>,
    is_whole_catalogue: bool,
    flush_seconds: i64,
    processes_from: i64,
) -> Result<(), Box<dyn Error>> {
    let clock = Arc::new(ManualClock::new(Timestamp(hours.start * HOUR_MS)));
    let store = Store::open(directory, Options::new("bench", clock.clone()))?;
    let mut gpus: Vec<Gpu> = (0..GPUS).map(Gpu::new).collect();
    for gpu in &gpus {
        let info = GpuInfo { uuid: Some(gpu.key.id.to_string()), index: Some(gpu.index), ..GpuInfo::default() };
        store.record(Record::Gpu(gpu.key.clone(), info));
    }
    for second in hours.start * SECONDS..hours.end * SECONDS {
        gpus.iter_mut()
            .for_each(|gpu| gpu.tick(&store, second, is_whole_catalogue, second / SECONDS >= processes_from));
        clock.advance(SECOND_MS);
        if (second + 1) % flush_seconds == 0 {
            store.flush()?;
            store.expire()?;
        }
    }
    store.close()?;
    let (written, peak_kib) = (own_figure("io", "write_bytes:")?, own_figure("status", "VmHWM:")?);
    println!(r#"{{"written_bytes": {written}, "peak_resident_kib": {peak_kib}}}"#);
    Ok(())
}

fn print(hours: std::ops::Range<i64>) -> Result<(), Box<dyn Error>> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    for (hour, gpu) in hours.flat_map(|hour| (0..GPUS).map(move |gpu| (hour, gpu))) {
        let mut load = Load::new(gpu, hour);
        let rows: Vec<_> = (0..SECONDS).map(|_| load.next()).collect();
        let times: Vec<_> = (0..SECONDS).map(|second| hour * HOUR_MS + second * SECOND_MS).collect();
        for (column, metric) in CORE.into_iter().enumerate() {
            let values: Vec<_> = rows.iter().map(|row| metric.to_unit(row[column] as f64)).collect();
            let labels = format!(r#"{{"__name__":"{}","gpu":"{gpu}"}}"#, metric.name());
            writeln!(out, r#"{{"metric":{labels},"values":{values:?},"timestamps":{times:?}}}"#)?;
        }
    }
    Ok(out.flush()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let hours = |first: &str, count: &str| {
        Ok::<_, Box<dyn Error>>(first.parse()?..first.parse::<i64>()? + count.parse::<i64>()?)
    };
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["print", first, count] => print(hours(first, count)?),
        ["record", directory, first, count, metrics @ ("core" | "catalogue"), flush, ref rest @ ..] => {
            let processes_from = rest.first().map_or(Ok(i64::MAX), |hour| hour.parse())?;
            let flush_seconds = flush.parse::<std::num::NonZeroU32>()?.get().into();
            record(Path::new(directory), hours(first, count)?, metrics == "catalogue", flush_seconds, processes_from)
        }
        _ => Err("the arguments are described at the top of store/examples/synthetic.rs".into()),
    }
}
