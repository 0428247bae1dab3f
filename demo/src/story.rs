//! What runs on each GPU, and what goes wrong. The story repeats every day, so any 24 hours hold all of it.

use std::f64::consts::TAU;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
use gpulore_model::{Process, Timestamp, Window};

use super::recurring::{Recurring, every};

pub const GPU_COUNT: usize = 8;
pub const PRETRAINING_RANKS: usize = 4;
pub const HOT_GPU: usize = 2;
pub const SWEEP_GPU: usize = 7;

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
/// While the pretraining has its break, others take its GPUs.
const BATCH_32: Recurring = every(24, 8 * 60 + 12, 36);
const BATCH_64: Recurring = every(24, 8 * 60 + 52, 20);
const STARVED: Recurring = every(24, 8 * 60 + 15, 55);
const HALF_USED: Recurring = every(24, 8 * 60 + 20, 50);
/// The GPU that this job was given beside its own, and never uses.
const UNUSED_GPU: usize = 3;
/// A run that is started beside a trial of the sweep, and takes more and more until there is no more.
const CROWDED_TRIAL: Recurring = every(24, 14 * 60 + 5, 70);
const OUT_OF_MEMORY: Recurring = every(24, 14 * 60 + 25, 12);
const CROWDED_TRIAL_MIB: f64 = 42_000.0;
const USABLE_MIB: f64 = 81_000.0;
/// An interactive allocation of the sweep's GPU that its owner forgets, between a crash and the next trial.
pub const FORGOTTEN_SHELL: Recurring = every(12, 6 * 60 + 35, 85);
/// Under 1% of a day, so that a day's answers stay complete.
pub const OUTAGE: Recurring = every(12, 11 * 60 + 40, 6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Pretraining,
    ChatServer,
    LeakingServer,
    Notebook,
    Trial,
    Batch32,
    Batch64,
    Starved,
    HalfUsed,
    OutOfMemory,
}

/// One process's time on one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    pub work: Work,
    pub gpu: usize,
    pub span: Window,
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

impl Load {
    /// Two jobs on one GPU.
    pub fn beside(self, other: Self) -> Self {
        Self { busy: (self.busy + other.busy).min(1.0), memory_mib: self.memory_mib + other.memory_mib, ..self }
    }
}

/// A number from 0 to 1 that depends on nothing but its arguments.
pub fn chance(seed: i64, stream: usize) -> f64 {
    fastrand::Rng::with_seed((seed as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ (stream as u64) << 48).f64()
}

pub fn has_a_crash(window: Window) -> bool {
    [CRASHING_TRIAL, OUT_OF_MEMORY]
        .into_iter()
        .flat_map(|job| job.touching(window))
        .any(|span| window.contains(span.end))
}

/// No two Slurm jobs begin within five minutes.
pub fn slurm_id(start: Timestamp) -> String {
    (10_000 + start.0 / (5 * MINUTE_MS) % 90_000).to_string()
}

fn minute_of_day(at: Timestamp) -> i64 {
    at.0.rem_euclid(DAY_MS) / MINUTE_MS
}

impl Job {
    /// The GPU's regular job first.
    pub fn all_on(gpu: usize, at: Timestamp) -> impl Iterator<Item = Self> {
        const GUESTS: [(usize, Work, Recurring); 5] = [
            (0, Work::Batch32, BATCH_32),
            (0, Work::Batch64, BATCH_64),
            (1, Work::Starved, STARVED),
            (2, Work::HalfUsed, HALF_USED),
            (SWEEP_GPU, Work::OutOfMemory, OUT_OF_MEMORY),
        ];
        let here = GUESTS.into_iter().filter(move |guest| guest.0 == gpu);
        let guests = here.filter_map(move |(_, work, when)| Some(Self { work, gpu, span: when.during(at)? }));
        Self::regular(gpu, at).into_iter().chain(guests)
    }

    pub fn running(at: Timestamp) -> impl Iterator<Item = Self> {
        (0..GPU_COUNT).flat_map(move |gpu| Self::all_on(gpu, at))
    }

    /// The first rank of each job that ends in `window` or outlasts it. Every job ends on a whole minute.
    pub fn first_ranks(window: Window) -> impl Iterator<Item = Self> {
        let minutes = std::iter::successors(Some(window.start.ceil(MINUTE_MS)), |&at| Some(at + MINUTE_MS));
        let ending_at = |at: Timestamp| Self::running(at - 1).filter(move |job| job.span.end == at);
        let ended = minutes.take_while(move |&at| at < window.end).flat_map(ending_at);
        ended.chain(Self::running(window.end - 1)).filter(|job| job.given_gpus()[0] == job.gpu)
    }

    /// Those of its whole job.
    pub fn given_gpus(self) -> Vec<usize> {
        match self.work {
            Work::Pretraining => (0..PRETRAINING_RANKS).collect(),
            Work::HalfUsed => vec![self.gpu, UNUSED_GPU],
            _ => vec![self.gpu],
        }
    }

    pub fn regular(gpu: usize, at: Timestamp) -> Option<Self> {
        let (work, span) = match gpu {
            0..PRETRAINING_RANKS => (Work::Pretraining, PRETRAINING.during(at)?),
            4 => (Work::ChatServer, CHAT_SERVER.during(at)?),
            5 => (Work::LeakingServer, LEAKING_SERVER.during(at)?),
            6 => (Work::Notebook, NOTEBOOK.during(at)?),
            _ => {
                let start = SWEEP_SLOT.latest(at).start;
                let minutes = 45 + (chance(minute_of_day(start), 0) * 65.0) as i64;
                let scripted =
                    CRASHING_TRIAL.during(start).or(LONG_TRIAL.during(start)).or(CROWDED_TRIAL.during(start));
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
            Work::Batch32 => load(0.46, 0.08, 0.55, 24_310.0),
            Work::Batch64 => load(0.88, 0.05, 0.7, 44_870.0),
            Work::Starved => load(0.22, 0.2, 0.6, 52_480.0),
            Work::HalfUsed => load(0.93, 0.05, 0.8, 61_020.0),
            Work::OutOfMemory => {
                let grown = age_ms as f64 / self.span.length_ms() as f64;
                load(0.3, 0.05, 0.7, ((USABLE_MIB - CROWDED_TRIAL_MIB) * (0.4 + 0.6 * grown)).round())
            }
            Work::Trial if CROWDED_TRIAL.during(at).is_some() => load(0.62, 0.08, 0.7, CROWDED_TRIAL_MIB),
            Work::Trial => {
                let size = chance(minute_of_day(self.span.start), 2);
                let between_epochs = age_ms % (12 * MINUTE_MS) >= 11 * MINUTE_MS;
                let busy = if between_epochs { 0.35 } else { 0.74 + 0.18 * size };
                load(busy, 0.08, 0.62 + 0.25 * size, (9000.0 + 20_000.0 * size).round() * 2.0)
            }
        };
        // Every job first loads its weights.
        let loaded = age_ms as f64 / (90 * SECOND_MS) as f64;
        if loaded < 1.0 { load(0.02, 0.02, 0.2, (520.0 + (full.memory_mib - 520.0) * loaded).round()) } else { full }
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
        let in_slurm = |process| Process { slurm_job: Some(slurm_id(self.span.start)), ..process };
        let in_pod = |namespace: &str, deployment: &str, process| Process {
            container_id: Some(hex(3, 64)),
            pod_uid: Some([hex(4, 8), hex(5, 4), hex(6, 4), hex(7, 4), hex(8, 12)].join("-")),
            pod: Some(format!("{deployment}-{}", hex(9, 5))),
            namespace: Some(namespace.into()),
            ..process
        };
        let in_run =
            |label: &str, process| Process { run: Some(label.into()), run_id: Some(started.to_string()), ..process };
        match self.work {
            Work::Batch32 => in_run("bs32", process("vision", "python", "train.py")),
            Work::Batch64 => in_run("bs64", process("vision", "python", "train.py")),
            Work::OutOfMemory => in_run("finetune", process("nlp", "python", "finetune.py")),
            Work::Starved => in_slurm(process("research", "python", "train_audio.py")),
            Work::HalfUsed => in_slurm(process("research", "python", "distill.py")),
            Work::Pretraining => in_slurm(process("nlp", "python", "pretrain.py")),
            Work::ChatServer => in_pod("serving", "chat-7b9f6d", process("serving", "python3", "chat_server.py")),
            Work::LeakingServer => in_pod("search", "embedder-5c84d7", process("search", "python3", "embed_server.py")),
            Work::Notebook => process("research", "python", "ipykernel_launcher"),
            Work::Trial => in_slurm(process("vision", "python", "sweep.py")),
        }
    }
}
