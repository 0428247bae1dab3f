//! The other jobs that were on a job's GPU while it was.

use std::collections::HashSet;

use gpulore_model::time::DAY_MS;
use gpulore_model::{Allocation, Gpu, JobKey, Window};

use super::catalogue::{Catalogue, Sighting};
use super::job::{Job, stretch, whole_hours};
use crate::error::Error;

const MOST_NEIGHBOURS: usize = 5;
/// Of a GPU's latest jobs, this many are looked at.
const MOST_READ: usize = 200;

/// The latest few.
pub(crate) fn neighbours(all: &Catalogue, job: &Job, gpu: &Gpu) -> Result<Vec<JobKey>, Error> {
    let lives = job.records_on(gpu.id).map(|record| stretch(record.first_seen, record.last_seen + 1));
    let Some(meanwhile) = lives.reduce(Window::union).or_else(|| job.allocated_on(gpu)) else { return Ok(Vec::new()) };
    let window = if meanwhile.length_ms() > DAY_MS { whole_hours(meanwhile) } else { meanwhile };
    let mut found = all.latest_on(gpu, window, MOST_READ)?;
    if found.total > MOST_READ && window != meanwhile {
        found = all.latest_on(gpu, meanwhile, MOST_READ)?;
    }
    // MIG instances share neither memory nor work.
    let instances: HashSet<&str> = job.instances_on(gpu).collect();
    let is_another = |Sighting { key, process, .. }: &Sighting| {
        // A run inside a Slurm job or a pod is no neighbour of it, nor the other way round.
        let around = Allocation::new(key.clone(), Vec::new(), meanwhile.start);
        let is_around = job.records.iter().any(|record| around.has_process(&record.process));
        let is_beside =
            instances.is_empty() || process.mig_uuid.as_deref().is_some_and(|uuid| instances.contains(uuid));
        is_beside && *key != job.key && !job.has(gpu.id, process) && !is_around
    };
    let beside =
        found.items.into_iter().filter(|other| other.window.intersect(meanwhile).is_some() && is_another(other));
    Ok(beside.take(MOST_NEIGHBOURS).map(|other| other.key).collect())
}
