//! What the story's GPUs would report: each metric as a function of the job's load at that time, with some noise.

use std::sync::{Arc, LazyLock};

use gpulore_model::time::{DAY_MS, MINUTE_MS, SECOND_MS};
use gpulore_model::{
    Cause, Event, EventKind, GpuInfo, GpuKey, Metric, Process, ProcessList, ProcessSample, Record, Samples, Severity,
    Timestamp, Window, throttle, xid,
};

use super::host;
use super::story::{CRASHING_TRIAL, GPU_COUNT, HOT_GPU, Job, Load, OVERHEATING, SWEEP_GPU, chance};

const POWER_LIMIT_WATTS: f64 = 700.0;
const TOP_CLOCK_MHZ: f64 = 1980.0;
/// What the driver holds on a free GPU, and beside a process's own memory.
const DRIVER_MIB: f64 = 4.0;
const MEMORY_FAULT_XID: u32 = 31;
/// Counters start again after this many days, which keeps them plausible.
const DAYS_COUNTED: i64 = 4096;

/// Metrics that hardly move, and so are read less often.
const SLOW_VALUES: [(Metric, f64); 22] = [
    (Metric::MemoryReserved, 479.0),
    (Metric::MemoryTotal, 81_559.0),
    (Metric::PowerLimit, POWER_LIMIT_WATTS),
    (Metric::MemoryClock, 2619.0),
    (Metric::SmClockMax, TOP_CLOCK_MHZ),
    (Metric::EncoderUtilization, 0.0),
    (Metric::DecoderUtilization, 0.0),
    (Metric::PerformanceState, 0.0),
    (Metric::EccCorrected, 0.0),
    (Metric::EccUncorrected, 0.0),
    (Metric::RemappedCorrectable, 0.0),
    (Metric::RemappedUncorrectable, 0.0),
    (Metric::RemapPending, 0.0),
    (Metric::RemapFailed, 0.0),
    (Metric::PcieGeneration, 5.0),
    (Metric::PcieGenerationMax, 5.0),
    (Metric::PcieWidth, 16.0),
    (Metric::PcieWidthMax, 16.0),
    (Metric::NvlinkActive, 18.0),
    (Metric::NvlinkTotal, 18.0),
    (Metric::NvlinkErrors, 0.0),
    (Metric::RecoveryAction, 0.0),
];

pub fn uuid(gpu: usize) -> String {
    format!("GPU-de300000-0000-4000-8000-{gpu:012}")
}

pub fn info(gpu: usize) -> GpuInfo {
    GpuInfo {
        uuid: Some(uuid(gpu)),
        index: Some(gpu as u32),
        name: Some("Simulated H100 80GB".into()),
        pci_bus_id: Some(format!("00000000:{:02X}:00.0", 0x18 + 0x1d * gpu)),
        serial: None,
        driver_version: Some("570.124.06".into()),
        cuda_version: Some("12.8".into()),
        mig: None,
    }
}

/// One GPU at one moment, before noise.
struct State {
    load: Load,
    held: bool,
    /// How far into its thermal slowdown it is, from 0 to 1.
    overheated: f64,
}

impl State {
    fn of(gpu: usize, at: Timestamp) -> Self {
        let load = Job::all_on(gpu, at).map(|job| job.load(at)).reduce(Load::beside);
        let episode = OVERHEATING.during(at).filter(|_| gpu == HOT_GPU);
        let overheated = episode.map_or(0.0, |episode| (0.4 + (at - episode.start) as f64 / 6e5).min(1.0));
        Self { load: load.unwrap_or_default(), held: load.is_some(), overheated }
    }

    fn watts(&self, busy: f64) -> f64 {
        let resting = if self.held { 118.0 } else { 71.0 };
        resting + (POWER_LIMIT_WATTS - resting) * busy * self.load.intensity * (1.0 - 0.2 * self.overheated)
    }

    fn mean_watts(&self) -> f64 {
        self.watts(self.load.busy)
    }
}

/// Joules since midnight at each step of a day, so that the counter is a function of time like all else.
fn energy_joules(gpu: usize, at: Timestamp) -> f64 {
    const STEP_MS: i64 = 30 * SECOND_MS;
    static BY_STEP: LazyLock<[Vec<f64>; GPU_COUNT]> = LazyLock::new(|| {
        std::array::from_fn(|gpu| {
            let watts = |step| State::of(gpu, Timestamp(step * STEP_MS + STEP_MS / 2)).mean_watts();
            let add = |joules: &mut f64, step| {
                Some(std::mem::replace(joules, *joules + watts(step) * (STEP_MS / SECOND_MS) as f64))
            };
            (0..=DAY_MS / STEP_MS).scan(0.0, add).collect()
        })
    });
    let joules = &BY_STEP[gpu];
    let today_ms = at.0.rem_euclid(DAY_MS);
    let step = (today_ms / STEP_MS) as usize;
    let within_step = (joules[step + 1] - joules[step]) * (today_ms % STEP_MS) as f64 / STEP_MS as f64;
    joules[joules.len() - 1] * (at.0 / DAY_MS).rem_euclid(DAYS_COUNTED) as f64 + joules[step] + within_step
}

/// The quickly changing values in each metric's unit, with utilization first.
fn quick_values(gpu: usize, at: Timestamp) -> [(Metric, f64); 18] {
    let state = State::of(gpu, at);
    let Load { intensity, memory_mib, uses_nvlink, .. } = state.load;
    let noise = |stream: usize| 2.0 * chance(at.0, stream * GPU_COUNT + gpu) - 1.0;
    let busy = (state.load.busy + state.load.swing * (noise(0) + noise(1)) / 2.0).clamp(0.0, 1.0);
    let watts = (state.watts(busy) * (1.0 + 0.035 * noise(2))).min(POWER_LIMIT_WATTS);
    // The die follows the power of the last minute.
    let recent_watts =
        [0, 20, 50].map(|ago| State::of(gpu, at - ago * SECOND_MS).mean_watts()).iter().sum::<f64>() / 3.0;
    let cooled = 25.0 + 4.0 * chance(0, gpu) + 0.066 * recent_watts + 0.6 * noise(3);
    let celsius = if state.overheated > 0.0 { 86.0 + 2.0 * state.overheated + noise(3) } else { cooled };
    let (clock_mhz, reasons) = match state.held {
        _ if state.overheated > 0.0 => {
            (TOP_CLOCK_MHZ - 15.0 * (36.0 * state.overheated + 4.0 * noise(4)).round(), throttle::SW_THERMAL)
        }
        true => (TOP_CLOCK_MHZ, 0),
        false => (345.0, throttle::IDLE),
    };
    let hot_ms = OVERHEATING.total_ms(Timestamp(at.0.rem_euclid(DAYS_COUNTED * DAY_MS)));
    let work = 100.0 * busy * intensity;
    let nvlink_mbps = if uses_nvlink { 52_000.0 * (1.0 + 0.3 * noise(5)) } else { 0.0 };
    [
        (Metric::GpuUtilization, 100.0 * busy),
        (Metric::MemoryUtilization, 0.58 * work * (1.0 + 0.1 * noise(6))),
        (Metric::MemoryUsed, memory_mib + DRIVER_MIB),
        (Metric::Temperature, celsius),
        (Metric::MemoryTemperature, cooled + 6.0 + 8.0 * state.overheated),
        (Metric::PowerDraw, (watts * 10.0).round() / 10.0),
        (Metric::Energy, energy_joules(gpu, at)),
        (Metric::SmClock, clock_mhz),
        (Metric::ThrottleReasons, reasons as f64),
        (Metric::ThrottleSwThermal, if gpu == HOT_GPU { hot_ms as f64 / 1000.0 } else { 0.0 }),
        (Metric::PcieTx, 400.0 + 90_000.0 * busy * (1.0 + 0.5 * noise(7))),
        (Metric::PcieRx, 500.0 + 640_000.0 * busy * (1.0 + 0.5 * noise(8))),
        (Metric::NvlinkTx, nvlink_mbps),
        (Metric::NvlinkRx, nvlink_mbps * (1.0 + 0.02 * noise(9))),
        (Metric::SmActive, 0.92 * work),
        (Metric::SmOccupancy, 0.3 * work),
        (Metric::TensorActive, 0.55 * work * intensity),
        (Metric::DramActive, 0.42 * work),
    ]
}

pub fn values(gpu: usize, at: Timestamp) -> impl Iterator<Item = (Metric, i64)> {
    native(quick_values(gpu, at)).chain(native(SLOW_VALUES))
}

fn native(values: impl IntoIterator<Item = (Metric, f64)>) -> impl Iterator<Item = (Metric, i64)> {
    values.into_iter().filter_map(|(metric, value)| Some((metric, metric.to_native(value)?)))
}

/// Turns the story into records, and remembers what need not be made or sent again.
pub struct Node {
    keys: [GpuKey; GPU_COUNT],
    running: [Vec<(Job, Arc<Process>)>; GPU_COUNT],
    /// When the slow values and the process lists were last sent.
    slow_at: Option<Timestamp>,
    lists_at: Option<Timestamp>,
}

impl Node {
    pub fn new() -> Self {
        let keys = std::array::from_fn(|gpu| GpuKey::local(&uuid(gpu)));
        Self { keys, running: Default::default(), slow_at: None, lists_at: None }
    }

    pub fn inventory(&self) -> Vec<Record> {
        self.keys.iter().enumerate().map(|(gpu, key)| Record::Gpu(key.clone(), info(gpu))).collect()
    }

    pub fn processes(&mut self, gpu: usize, at: Timestamp) -> Vec<ProcessSample> {
        let running = &mut self.running[gpu];
        if !running.iter().map(|(job, _)| *job).eq(Job::all_on(gpu, at)) {
            *running = Job::all_on(gpu, at).map(|job| (job, Arc::new(job.process()))).collect();
        }
        let [(_, utilization), ..] = quick_values(gpu, at);
        let all_busy: f64 = running.iter().map(|(job, _)| job.load(at).busy).sum();
        let row = |(job, process): &(Job, Arc<Process>)| {
            let load = job.load(at);
            let share = if all_busy > 0.0 { load.busy / all_busy } else { 0.0 };
            let sm_percent = Some((utilization * share).round() as u8);
            ProcessSample { process: process.clone(), memory_mib: Some(load.memory_mib as u32), sm_percent }
        };
        running.iter().map(row).collect()
    }

    /// All that a collector would read in the tick at `at`.
    pub fn tick(&mut self, at: Timestamp, interval_ms: i64) -> Vec<Record> {
        let is_due = |last: &mut Option<Timestamp>, every_ms: i64| {
            let due = last.is_none_or(|last| last.floor(every_ms) != at.floor(every_ms));
            *last = Some(at);
            due.then_some(every_ms)
        };
        let slow_ms = is_due(&mut self.slow_at, (10 * interval_ms).min(MINUTE_MS).max(interval_ms));
        let lists_ms = is_due(&mut self.lists_at, interval_ms.max(SECOND_MS));
        let mut records = Vec::new();
        for gpu in 0..GPU_COUNT {
            let key = self.keys[gpu].clone();
            let samples = |interval_ms, values| Record::Samples(Samples { gpu: key.clone(), at, interval_ms, values });
            records.push(samples(interval_ms, native(quick_values(gpu, at)).collect()));
            records.extend(slow_ms.map(|interval_ms| samples(interval_ms, native(SLOW_VALUES).collect())));
            if let Some(interval_ms) = lists_ms {
                records.push(Record::Processes(ProcessList {
                    gpu: key,
                    at,
                    interval_ms,
                    processes: self.processes(gpu, at),
                }));
            }
        }
        records.extend(lists_ms.map(|interval_ms| host::samples(at, interval_ms)));
        records
    }

    /// The events that begin or end in `window`.
    pub fn events(&self, window: Window) -> Vec<Record> {
        let overheating = OVERHEATING.touching(window).map(|episode| {
            let message = "The GPU is slowing its clocks because it is too hot.";
            let event =
                Event::new(episode.start, EventKind::Throttle, Severity::Warning, message).caused_by(Cause::Thermal);
            (HOT_GPU, Event { ended_at: Some(episode.end).filter(|&end| end < window.end), ..event })
        });
        let crashes = CRASHING_TRIAL.touching(window).filter(|trial| window.contains(trial.end)).map(|trial| {
            let process = Job::regular(SWEEP_GPU, trial.start).map(Job::process).unwrap_or_default();
            let event = xid::event(trial.end, MEMORY_FAULT_XID, None);
            (SWEEP_GPU, Event { pid: Some(process.pid), process_name: process.name, ..event })
        });
        overheating.chain(crashes).map(|(gpu, event)| Record::Event(Some(self.keys[gpu].clone()), event)).collect()
    }
}
