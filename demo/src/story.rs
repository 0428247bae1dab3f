//! What runs on each GPU, and what goes wrong. The story repeats every day, so any 24 hours hold all of it.

use std::f64::consts::TAU;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
use gpulore_model::{Process, Timestamp, Window};

pub const GPU_COUNT: usize = 8;
pub const HOT_GPU: usize = 2;
pub const SWEEP_GPU: usize = 7;

/// Something that lasts `length_ms`, `offset_ms` after each multiple of `period_ms`, which divides a day.
#[derive(Clone, Copy)]
pub struct Recurring {
    period_ms: i64,
    offset_ms: i64,
    length_ms: i64,
}

const fn every(period_hours: i64, offset_minutes: i64, length_minutes: i64) -> Recurring {
    Recurring {
        period_ms: period_hours * HOUR_MS,
        offset_ms: offset_minutes * MINUTE_MS,
        length_ms: length_minutes * MINUTE_MS,
    }
}

const PRETRAINING: Recurring = every(24, 9 * 60 + 20, 22 * 60 + 50);
const CHAT_SERVER: Recurring = every(24, 4 * 60, 24 * 60 - 2);
const LEAKING_SERVER: Recurring = every(24, 2 * 60 + 10, 24 * 60 - 3);
const NOTEBOOK: Recurring = every(24, 10 * 60 + 40, 21 * 60);
const SWEEP_SLOT: Recurring = every(2, 5, 120);
/// A trial of the sweep that outlasts the pretraining's break, so that a Slurm job runs whenever someone looks.
const LONG_TRIAL: Recurring = every(24, 8 * 60 + 5, 110);
pub const OVERHEATING: Recurring = every(12, 2 * 60 + 35, 50);
/// A trial of the sweep, which ends with a bad memory access.
pub const CRASHING_TRIAL: Recurring = every(12, 6 * 60 + 5, 23);
/// Under 1% of a day, so that a day's answers stay complete.
pub const OUTAGE: Recurring = every(12, 11 * 60 + 40, 6);

impl Recurring {
    /// The last one to have begun by `at`.
    pub fn latest(self, at: Timestamp) -> Window {
        let start = (at - self.offset_ms).floor(self.period_ms) + self.offset_ms;
        Window::new(start, start + self.length_ms)
    }

    /// How long all of them have lasted up to `at`.
    pub fn total_ms(self, at: Timestamp) -> i64 {
        let latest = self.latest(at);
        latest.start.0.max(0) / self.period_ms * self.length_ms + (at.min(latest.end) - latest.start)
    }

    pub fn during(self, at: Timestamp) -> Option<Window> {
        Some(self.latest(at)).filter(|window| window.contains(at))
    }

    /// Those that begin or end in `window`.
    pub fn touching(self, window: Window) -> impl Iterator<Item = Window> {
        let all = std::iter::successors(Some(self.latest(window.start)), move |one| {
            Some(self.latest(one.start + self.period_ms))
        });
        let begun = all.take_while(move |one| one.start < window.end);
        begun.filter(move |one| window.contains(one.start) || window.contains(one.end))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    Pretraining,
    ChatServer,
    LeakingServer,
    Notebook,
    Trial,
}

/// One process's time on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    work: Work,
    gpu: usize,
    span: Window,
}

/// What a job asks of its GPU, before noise.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Utilization, from 0 to 1, and how far it swings from moment to moment.
    pub busy: f64,
    pub swing: f64,
    /// How hard a busy moment is, from 0 to 1 (the power limit).
    pub intensity: f64,
    pub memory_mib: f64,
    pub uses_nvlink: bool,
}

/// A number from 0 to 1 that depends on nothing but its arguments.
pub fn chance(seed: i64, stream: usize) -> f64 {
    fastrand::Rng::with_seed((seed as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ (stream as u64) << 48).f64()
}

fn minute_of_day(at: Timestamp) -> i64 {
    at.0.rem_euclid(DAY_MS) / MINUTE_MS
}

impl Job {
    pub fn on(gpu: usize, at: Timestamp) -> Option<Self> {
        let (work, span) = match gpu {
            0..=3 => (Work::Pretraining, PRETRAINING.during(at)?),
            4 => (Work::ChatServer, CHAT_SERVER.during(at)?),
            5 => (Work::LeakingServer, LEAKING_SERVER.during(at)?),
            6 => (Work::Notebook, NOTEBOOK.during(at)?),
            _ => {
                let start = SWEEP_SLOT.latest(at).start;
                let minutes = 45 + (chance(minute_of_day(start), 0) * 65.0) as i64;
                let scripted = CRASHING_TRIAL.during(start).or(LONG_TRIAL.during(start));
                let span = scripted.unwrap_or(Window::new(start, start + minutes * MINUTE_MS));
                (Work::Trial, Some(span).filter(|span| span.contains(at))?)
            }
        };
        Some(Self { work, gpu, span })
    }

    pub fn load(self, at: Timestamp) -> Load {
        let age_ms = at - self.span.start;
        let hours = age_ms as f64 / HOUR_MS as f64;
        // From -1 to 1, through a new level every so many minutes.
        let drift = |minutes: i64| {
            let knot = age_ms / (minutes * MINUTE_MS);
            let part = (hours * 60.0 / minutes as f64).fract();
            let level = |knot| 2.0 * chance(knot * minutes, 10 + self.gpu) - 1.0;
            level(knot) * (1.0 - part) + level(knot + 1) * part
        };
        // Requests peak at 15:00 UTC.
        let daytime = 0.5 + 0.5 * (TAU * (at.0.rem_euclid(DAY_MS) as f64 / DAY_MS as f64 - 0.625)).cos();
        let load = |busy, swing, intensity, memory_mib| Load { busy, swing, intensity, memory_mib, uses_nvlink: false };
        let full = match self.work {
            Work::Pretraining => {
                let memory_mib = if self.gpu == 0 { 71_402.0 } else { 69_918.0 };
                match age_ms % (90 * MINUTE_MS) / MINUTE_MS {
                    82..88 => load(0.62, 0.1, 0.6, memory_mib), // evaluation
                    88.. => load(0.03, 0.03, 0.3, memory_mib),  // writing a checkpoint
                    _ => Load { uses_nvlink: true, ..load(0.975, 0.025, 0.95, memory_mib) },
                }
            }
            Work::ChatServer => load(0.2 + 0.52 * daytime + 0.08 * drift(70) + 0.07 * drift(7), 0.16, 0.62, 66_210.0),
            Work::LeakingServer => {
                load(0.34 + 0.22 * daytime + 0.12 * drift(23), 0.1, 0.5, 11_800.0 + (hours * 1250.0).floor() * 2.0)
            }
            Work::Notebook => {
                let running_a_cell = age_ms < 70 * MINUTE_MS && chance(age_ms / (3 * MINUTE_MS), 1) < 0.6;
                if running_a_cell { load(0.7, 0.2, 0.6, 38_644.0) } else { load(0.0, 0.0, 0.0, 38_644.0) }
            }
            Work::Trial => {
                let size = chance(minute_of_day(self.span.start), 2);
                let between_epochs = age_ms % (12 * MINUTE_MS) >= 11 * MINUTE_MS;
                let busy = if between_epochs { 0.35 } else { 0.74 + 0.18 * size };
                load(busy, 0.08, 0.62 + 0.25 * size, (9000.0 + 20_000.0 * size).round() * 2.0)
            }
        };
        // Every job first loads its weights.
        let loaded = age_ms as f64 / (90 * SECOND_MS) as f64;
        if loaded < 1.0 { load(0.08, 0.06, 0.2, (520.0 + (full.memory_mib - 520.0) * loaded).round()) } else { full }
    }

    pub fn process(self) -> Process {
        let started = self.span.start.0 / MINUTE_MS;
        let hex = |stream: usize, digits: usize| -> String {
            let mut random = fastrand::Rng::with_seed((chance(started, stream) * 1e15) as u64);
            (0..digits).map(|_| random.digit(16)).collect()
        };
        let process = |user: &str, name: &str, script: &str| Process {
            pid: (20_000 + started * 37 % 3_000_000) as u32 + self.gpu as u32,
            incarnation: started as u64,
            name: Some(name.into()),
            user: Some(user.into()),
            script: Some(script.into()),
            ..Process::default()
        };
        let in_slurm = |process| Process { slurm_job: Some((10_000 + started / 5 % 90_000).to_string()), ..process };
        let in_pod = |namespace: &str, deployment: &str, process| Process {
            container_id: Some(hex(3, 64)),
            pod_uid: Some([hex(4, 8), hex(5, 4), hex(6, 4), hex(7, 4), hex(8, 12)].join("-")),
            pod: Some(format!("{deployment}-{}", hex(9, 5))),
            namespace: Some(namespace.into()),
            ..process
        };
        match self.work {
            Work::Pretraining => in_slurm(process("nlp", "python", "pretrain.py")),
            Work::ChatServer => in_pod("serving", "chat-7b9f6d", process("serving", "python3", "chat_server.py")),
            Work::LeakingServer => in_pod("search", "embedder-5c84d7", process("search", "python3", "embed_server.py")),
            Work::Notebook => process("research", "python", "ipykernel_launcher"),
            Work::Trial => in_slurm(process("vision", "python", "sweep.py")),
        }
    }
}
