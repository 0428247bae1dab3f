//! What the story's jobs do on the host: the machine's own metrics, and each job's account of its process tree.

use gpulore_model::{
    HostSamples, JobAccount, JobEnd, Metric, Process, ProcessState, Record, Timestamp, Vitals, Window,
};

use super::story::{Job, PRETRAINING_RANKS, Work, chance};

const CORES: f64 = 128.0;
const MEMORY_MIB: f64 = 1_031_600.0;
const SYSTEM_MIB: f64 = 9000.0;
/// Of a tree's resident memory. Its loaders have the rest.
const MAIN_PROCESS_SHARE: f64 = 0.4;

/// The process tree of one rank.
struct Tree {
    cores: f64,
    allowed_cores: f64,
    /// How many of its threads wait for a core, on average.
    waiting: f64,
    rss_mib: f64,
}

fn tree(work: Work) -> Tree {
    match work {
        Work::Starved => Tree { cores: 2.0, allowed_cores: 2.0, waiting: 6.5, rss_mib: 14_200.0 },
        Work::Notebook => Tree { cores: 0.05, allowed_cores: CORES, waiting: 0.0, rss_mib: 6100.0 },
        Work::ChatServer | Work::LeakingServer => {
            Tree { cores: 1.6, allowed_cores: 8.0, waiting: 0.01, rss_mib: 9400.0 }
        }
        _ => Tree { cores: 3.4, allowed_cores: 16.0, waiting: 0.02, rss_mib: 21_500.0 },
    }
}

pub fn samples(at: Timestamp, interval_ms: i64) -> Record {
    let sum = |part: fn(Tree) -> f64| Job::running(at).map(|job| part(tree(job.work))).sum::<f64>();
    let noise = |stream| 0.9 + 0.2 * chance(at.0, stream);
    let values = [
        (Metric::HostCpu, 100.0 * (1.0 + sum(|tree| tree.cores)) / CORES * noise(100)),
        (Metric::HostMemoryUsed, SYSTEM_MIB + sum(|tree| tree.rss_mib)),
        (Metric::HostMemoryTotal, MEMORY_MIB),
        (Metric::HostCpuPressure, sum(|tree| tree.waiting) * noise(101)),
        (Metric::HostIoPressure, 0.4 * noise(102)),
        (Metric::HostMemoryPressure, 0.0),
    ];
    let values = values.into_iter().filter_map(|(metric, value)| Some((metric, metric.to_native(value)?))).collect();
    Record::Host(HostSamples { at, interval_ms, values })
}

pub fn vitals(process: &Process, at: Timestamp) -> Vitals {
    let Some(job) = Job::running(at).find(|job| job.process().pid == process.pid) else { return Vitals::default() };
    let is_waiting = job.work == Work::Starved || job.load(at).busy == 0.0;
    let state = if is_waiting { ProcessState::Sleeping } else { ProcessState::Running };
    Vitals::new(Some(state), Some((MAIN_PROCESS_SHARE * tree(job.work).rss_mib) as u64))
}

/// Of the jobs that end in `window` or outlast it, as they stand at its end. None is known from before `known_since`.
pub fn accounts(window: Window, known_since: Timestamp) -> impl Iterator<Item = JobAccount> {
    Job::first_ranks(window).map(move |job| account(job, known_since, window.end - 1))
}

fn account(job: Job, known_since: Timestamp, at: Timestamp) -> JobAccount {
    let process = job.process();
    let end = match job.work {
        Work::Batch32 | Work::Batch64 => JobEnd::Exited { code: 0 },
        Work::OutOfMemory => JobEnd::Exited { code: 1 },
        _ => JobEnd::Gone,
    };
    let ranks = if job.work == Work::Pretraining { PRETRAINING_RANKS as f64 } else { 1.0 };
    let tree = tree(job.work);
    let mut account = JobAccount::new(process.job(), job.span.start.max(known_since));
    account.until = at.min(job.span.end);
    account.end = (at >= job.span.end).then_some(end);
    account.program = process.name.zip(process.script).map(|(name, script)| format!("{name} {script}"));
    account.user = process.user;
    account.given_gpus = job.given_gpus().iter().map(usize::to_string).collect();
    let ms = account.until - account.since;
    account.tree.measured_ms = ms;
    account.tree.cpu_ms = Some((ranks * tree.cores * ms as f64) as i64);
    account.tree.cpu_wait_ms = Some((ranks * tree.waiting * ms as f64) as i64);
    account.tree.io_wait_ms = Some(ms / 250);
    account.tree.allowed_cores = Some(ranks * tree.allowed_cores);
    account.tree.peak_rss_mib = Some((ranks * tree.rss_mib) as u64);
    account
}
