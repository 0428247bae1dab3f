//! Whose a finding is where no process is known: the job's to which the GPU was allocated.

use std::collections::BTreeSet;
use std::sync::Arc;

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Allocation, Episode, FindingKind, Timestamp};

use super::case::Case;

/// A drop of utilization is one job's own if the GPU had the same jobs this long before and after it.
const AROUND_A_DROP_MS: i64 = 15 * MINUTE_MS;

/// `episode` with the one job that had the GPU at its end. `None` if it only shows one job following another.
pub fn attribute(case: &Case, mut episode: Episode) -> Option<Episode> {
    if case.inquiry.reader.why_no_processes().is_none() {
        return Some(episode);
    }
    episode.advice = without_gpulore(&episode.advice);
    if episode.process.is_some() || episode.hardware {
        return Some(episode);
    }
    // An episode's times are those of its slots, so the next job may have begun just before its end.
    let end = episode.ended_at.unwrap_or(case.observed_until());
    let at = (end - 5 * MINUTE_MS).max(episode.since - case.gpu.interval_ms);
    let own = case.gpu.info.uuid.as_deref().and_then(|uuid| case.allocations.of_gpu(uuid)).unwrap_or_default();
    let allocated_at = |at: Timestamp| own.iter().copied().filter(move |one| one.since <= at && at <= one.until);
    let jobs_at = |at| allocated_at(at).map(|one| &one.job).collect::<BTreeSet<_>>();
    let is_a_change_of_jobs = jobs_at(episode.since - AROUND_A_DROP_MS) != jobs_at(episode.since + AROUND_A_DROP_MS);
    if episode.kind == FindingKind::UtilizationDrop && is_a_change_of_jobs {
        return None;
    }
    let there: Vec<&Allocation> = allocated_at(at).collect();
    let Some(&job) = there.first().filter(|first| there.iter().all(|other| other.job == first.job)) else {
        return Some(episode);
    };
    let starts = own.iter().filter(|other| other.job == job.job).map(|other| other.since);
    episode.since = episode.since.max(starts.fold(job.since, Timestamp::min));
    episode.variant = format!("{} {}", episode.variant, job.job);
    episode.process = Some(Arc::new(job.as_process()));
    Some(episode)
}

/// For a node on which gpulore does not run.
fn without_gpulore(advice: &str) -> String {
    let sentences = advice.split_inclusive(". ").filter(|sentence| !sentence.contains("gpulore forget"));
    sentences.collect::<String>().trim_end().replace("gpulore pause, ", "")
}
