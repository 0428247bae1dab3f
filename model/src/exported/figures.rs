//! How a step's usage and a job's account become numbers, and come back.

use super::{
    ALLOCATED, BILLED, BUSY, HELD, IDLE, Instrument, STEP_GPU_ENERGY, STEP_GPU_MEMORY_TIME, STEP_GPU_TIME,
    STEP_PROCESS_ENERGY, STEP_PROCESS_MEMORY_TIME, STEP_PROCESS_TIME, UNUSED,
};
use crate::{JobAccount, JobEnd, Timestamp, Usage};

/// One part of [`Usage`], as it is exported for each step.
#[non_exhaustive]
pub struct Amount {
    pub of_a_gpu: Instrument,
    pub of_a_process: Instrument,
    pub state: Option<&'static str>,
    field: fn(&mut Usage) -> &mut Option<f64>,
    /// The field's value of one exported unit.
    per_unit: f64,
}

const fn time(state: &'static str, field: fn(&mut Usage) -> &mut Option<f64>) -> Amount {
    Amount { of_a_gpu: STEP_GPU_TIME, of_a_process: STEP_PROCESS_TIME, state: Some(state), field, per_unit: 1000.0 }
}

pub const AMOUNTS: &[Amount] = &[
    time(HELD, |usage| &mut usage.held_ms),
    time(BUSY, |usage| &mut usage.busy_ms),
    time(IDLE, |usage| &mut usage.idle_ms),
    time(ALLOCATED, |usage| &mut usage.allocated_ms),
    time(UNUSED, |usage| &mut usage.unused_ms),
    time(BILLED, |usage| &mut usage.billed_ms),
    Amount {
        of_a_gpu: STEP_GPU_ENERGY,
        of_a_process: STEP_PROCESS_ENERGY,
        state: None,
        field: |usage| &mut usage.energy_joules,
        per_unit: 1.0,
    },
    Amount {
        of_a_gpu: STEP_GPU_MEMORY_TIME,
        of_a_process: STEP_PROCESS_MEMORY_TIME,
        state: None,
        field: |usage| &mut usage.memory_mib_ms,
        per_unit: 1000.0,
    },
];

impl Amount {
    /// In its instruments' unit.
    pub fn get(&self, mut usage: Usage) -> Option<f64> {
        (self.field)(&mut usage).map(|value| value / self.per_unit)
    }

    pub fn set(&self, usage: &mut Usage, exported: Option<f64>) {
        *(self.field)(usage) = exported.map(|value| value * self.per_unit);
    }
}

/// The known figures of an account, by the value of their attribute.
pub fn job_figures(account: &JobAccount) -> impl Iterator<Item = (&'static str, f64)> + use<> {
    let tree = &account.tree;
    let number = |ms: Option<i64>| ms.map(|ms| ms as f64);
    let end = account.end.map(|end| match end {
        JobEnd::Gone => ("gone", 1.0),
        JobEnd::Exited { code } => ("exit_code", code.into()),
        JobEnd::Killed { signal } => ("signal", signal.into()),
    });
    let all = [
        ("last_seen_ms", number(Some(account.until.0))),
        ("measured_ms", number(Some(tree.measured_ms))),
        ("cpu_ms", number(tree.cpu_ms)),
        ("cpu_wait_ms", number(tree.cpu_wait_ms)),
        ("io_wait_ms", number(tree.io_wait_ms)),
        ("allowed_cores", tree.allowed_cores),
        ("peak_rss_mib", tree.peak_rss_mib.map(|mib| mib as f64)),
        ("host_oom_kill", account.host_oom_kill.then_some(1.0)),
    ];
    all.into_iter().filter_map(|(figure, value)| Some((figure, value?))).chain(end)
}

/// Undoes [`job_figures`]. An account whose user was found late has two series of a figure, of which the higher holds.
pub fn set_job_figure(account: &mut JobAccount, figure: &str, value: f64) {
    let tree = &mut account.tree;
    let whole = Some(value as i64);
    match figure {
        "last_seen_ms" => account.until = account.until.max(Timestamp(value as i64).min(Timestamp::MAX)),
        "measured_ms" => tree.measured_ms = tree.measured_ms.max(value as i64),
        "cpu_ms" => tree.cpu_ms = tree.cpu_ms.max(whole),
        "cpu_wait_ms" => tree.cpu_wait_ms = tree.cpu_wait_ms.max(whole),
        "io_wait_ms" => tree.io_wait_ms = tree.io_wait_ms.max(whole),
        "allowed_cores" => tree.allowed_cores = Some(value),
        "peak_rss_mib" => tree.peak_rss_mib = tree.peak_rss_mib.max(Some(value as u64)),
        "host_oom_kill" => account.host_oom_kill = true,
        "gone" => account.end = account.end.or(Some(JobEnd::Gone)),
        "exit_code" => account.end = Some(JobEnd::Exited { code: value as i32 }),
        "signal" => account.end = Some(JobEnd::Killed { signal: value as i32 }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{JobKey, JobKind, TreeUsage};

    #[test]
    fn an_account_comes_back_from_its_figures() {
        let new = JobAccount::new(JobKey::new(JobKind::Run, "bs64", "1"), Timestamp(5));
        let tree = TreeUsage {
            measured_ms: 1,
            cpu_ms: Some(2),
            cpu_wait_ms: Some(3),
            io_wait_ms: Some(4),
            allowed_cores: Some(0.5),
            peak_rss_mib: Some(6),
            unreadable: None,
        };
        for end in [None, Some(JobEnd::Gone), Some(JobEnd::Exited { code: 3 }), Some(JobEnd::Killed { signal: 9 })] {
            let account =
                JobAccount { until: Timestamp(9), end, tree: tree.clone(), host_oom_kill: true, ..new.clone() };
            let mut read = new.clone();
            job_figures(&account).for_each(|(figure, value)| set_job_figure(&mut read, figure, value));
            assert_eq!(read, account);
        }
    }
}
