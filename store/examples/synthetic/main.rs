//! Generated history for the benchmarks: 8 busy GPUs at 1 Hz, recorded as a collector would, on a clock of its own.
//!
//! ```text
//! synthetic record DIRECTORY FIRST_HOUR HOURS core|eight|crowds|catalogue FLUSH_SECONDS [SHORT_PROCESSES_FROM_HOUR]
//! synthetic print FIRST_HOUR HOURS
//! ```
//!
//! Hours count from the Unix epoch, and an hour's values depend on nothing else. `record` prints what it cost, as JSON.
//! `print` writes the core metrics as VictoriaMetrics's JSON lines.

mod load;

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

use crate::load::Load;

const USAGE: &str = "the arguments are described at the top of store/examples/synthetic/main.rs";
const GPUS: u32 = 8;
const SECONDS: i64 = 3600;
const CORE: [Metric; 4] = [GpuUtilization, MemoryUsed, PowerDraw, Temperature];
const JOB_HOURS: i64 = 30;

/// What is recorded.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// [`CORE`] alone.
    Core,
    /// Also one process on each GPU, which never ends.
    Eight,
    /// Also three short processes a minute on each GPU: a million in 29 days.
    Crowds,
    /// Every metric, a job on each GPU, and from some hour on short processes: 100,800 in a week.
    Catalogue,
}

impl Kind {
    fn named(name: &str) -> Option<Self> {
        let names =
            [("core", Self::Core), ("eight", Self::Eight), ("crowds", Self::Crowds), ("catalogue", Self::Catalogue)];
        names.into_iter().find_map(|(own, kind)| (own == name).then_some(kind))
    }

    fn seconds_per_short_process(self) -> Option<i64> {
        match self {
            Self::Core | Self::Eight => None,
            Self::Crowds => Some(20),
            Self::Catalogue => Some(48),
        }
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
    // By name, so that this builds against an earlier release too, and both record the same.
    let throttles = [ThrottleSwThermal, ThrottleHwThermal, ThrottlePowerBrake];
    let ecc = [EccCorrected, EccUncorrected, EccCorrectedLifetime, EccUncorrectedLifetime];
    let faults = [RemappedCorrectable, RemappedUncorrectable, PcieReplays, NvlinkErrors];
    let errors = throttles.into_iter().chain(ecc).chain(faults);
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
    errors.map(|metric| (metric, 0)).chain(links).chain(others).collect()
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

    /// A number that no other GPU has for its `nth`.
    fn own_number(&self, nth: i64) -> i64 {
        nth * i64::from(GPUS) + i64::from(self.index)
    }

    fn tick(&mut self, store: &Store, second: i64, kind: Kind, has_short_processes: bool) {
        if second % SECONDS == 0 {
            let hour = second / SECONDS;
            let job = if kind == Kind::Catalogue { (hour + i64::from(self.index) * 7) / JOB_HOURS } else { 0 };
            self.load = Load::new(self.index, hour);
            self.job = process(self.own_number(job), "train.py");
        }
        let at = Timestamp(second * SECOND_MS);
        let core = self.load.next();
        let mut values: Vec<_> = CORE.into_iter().zip(core).collect();
        if kind == Kind::Catalogue {
            self.millijoules += core[2] + self.random.i64(-3000..3000);
            self.capped_ms += if core[2] > 652_000 { self.random.i64(..).rem_euclid(1000) } else { 0 };
            values.extend(other_readings(&mut self.random, core, self.millijoules));
        }
        let read = |interval_ms, values| {
            store.record(Record::Samples(Samples { gpu: self.key.clone(), at, interval_ms, values }));
        };
        read(SECOND_MS, values);
        if kind == Kind::Catalogue && second % 10 == 0 {
            read(10 * SECOND_MS, slow_readings(self.capped_ms));
        }
        if kind != Kind::Core {
            let every = kind.seconds_per_short_process().filter(|_| has_short_processes);
            let processes = self.processes(second, every, core);
            store.record(Record::Processes(ProcessList {
                gpu: self.key.clone(),
                at,
                interval_ms: SECOND_MS,
                processes,
            }));
        }
    }

    /// The job, and a short process that is replaced `every` so many seconds.
    fn processes(&mut self, second: i64, every: Option<i64>, [busy, mib, ..]: [i64; 4]) -> Vec<ProcessSample> {
        if let Some(every) = every.filter(|every| second % every == 0) {
            self.short_lived = Some(process(self.own_number(second / every), "evaluate.py"));
        }
        let row = |process: &Arc<Process>, mib: i64, sm: i64| ProcessSample {
            process: process.clone(),
            memory_mib: Some(mib as u32),
            sm_percent: Some(sm as u8),
        };
        let short_lived = self.short_lived.iter().map(|process| row(process, 300 + i64::from(process.pid % 200), 1));
        [row(&self.job, mib - 500, busy)].into_iter().chain(short_lived).collect()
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
    kind: Kind,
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
        gpus.iter_mut().for_each(|gpu| gpu.tick(&store, second, kind, second / SECONDS >= processes_from));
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
        ["record", directory, first, count, kind, flush, ref rest @ ..] => {
            let processes_from = rest.first().map_or(Ok(0), |hour| hour.parse())?;
            let flush_seconds = flush.parse::<std::num::NonZeroU32>()?.get().into();
            record(
                Path::new(directory),
                hours(first, count)?,
                Kind::named(kind).ok_or(USAGE)?,
                flush_seconds,
                processes_from,
            )
        }
        _ => Err(USAGE.into()),
    }
}
