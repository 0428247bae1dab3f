//! The pieces of a finding's sentence and evidence.

use gpulore_model::time::{MINUTE_MS, format_duration_ms};
use gpulore_model::{Process, ProcessRecord, text};

/// The numbers that are known, rounded for reading.
pub fn evidence<const N: usize>(numbers: [(&str, Option<f64>); N]) -> Vec<(String, f64)> {
    let known = numbers.into_iter().filter_map(|(name, value)| Some((name, value.filter(|value| value.is_finite())?)));
    known.map(|(name, value)| (name.to_owned(), (value * 100.0).round() / 100.0)).collect()
}

pub fn seconds(ms: i64) -> Option<f64> {
    Some(ms as f64 / 1000.0)
}

/// `1h 40m`.
pub fn whole_minutes(ms: i64) -> String {
    format_duration_ms(ms - ms % MINUTE_MS)
}

/// `1 error`, `2 errors`.
pub fn counted(count: f64, noun: &str) -> String {
    format!("{count:.0} {noun}{}", if count == 1.0 { "" } else { "s" })
}

/// `python train.py (pid 4001) of user ada in Slurm job 77`.
pub fn owner(process: &Process) -> String {
    let user = process.user.as_ref().map(|user| format!(" of user {user}"));
    let job = process.slurm_job.as_ref().map(|job| format!(" in Slurm job {job}"));
    text::inert(&format!("{}{}{}", process.label(), user.unwrap_or_default(), job.unwrap_or_default()))
}

/// Who a sentence is about: a process, or whatever is on the GPU where processes are not known.
pub fn culprit(holder: Option<&ProcessRecord>) -> String {
    holder.map_or("A job".into(), |holder| owner(&holder.process))
}
