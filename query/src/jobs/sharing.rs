//! How much of a GPU a job had, where others were on it too.

use gpulore_model::{ListDetail, ProcessSample};

use super::job::Job;
use super::summary::Use;
use crate::context::Context;
use crate::error::Error;

/// A job that is charged less than this share of its time on a GPU has had to split it.
const OWN_SHARE: f64 = 0.75;
const LISTS_READ: i64 = 8;

pub(crate) struct Sharing {
    /// Its label.
    pub gpu: String,
    pub share: Share,
}

#[derive(Clone, Copy)]
pub(crate) enum Share {
    OfWork(f64),
    /// Where the driver does not say whose the work was. Usage is then split equally, which is no evidence.
    OfMemory(f64),
}

impl Sharing {
    /// Of the first GPU that the job has had to split.
    pub fn read(context: &Context, job: &Job, uses: &[Use], unobserved_ms: i64) -> Result<Option<Self>, Error> {
        let split = |Use { gpu, usage, .. }: &Use| {
            let presence = job.presence_on(gpu)?;
            let mut lives: Vec<_> = job.records_on(gpu.id).map(|record| record.first_seen..record.last_seen).collect();
            lives.sort_by_key(|life| life.start);
            // Between its processes a job is not charged either, and nobody is in its way.
            lives.iter().try_fold(lives.first()?.end, |end, life| (life.start <= end).then_some(end.max(life.end)))?;
            let share = usage.held_ms? / (presence.length_ms() - unobserved_ms).max(1) as f64;
            (share < OWN_SHARE).then_some((gpu.id, gpu.label(), presence, share))
        };
        let Some((id, gpu, presence, charged)) = uses.iter().find_map(split) else { return Ok(None) };
        let at = |number: i64| presence.start + presence.length_ms() * (2 * number + 1) / (2 * LISTS_READ);
        let moments: Vec<_> = (0..LISTS_READ).map(|number| (id, at(number))).collect();
        let lists = context.querier()?.lists_at(&moments, ListDetail::All)?;
        let holders = lists.iter().flatten().flatten().filter(|row| row.process.is_holder());
        let (own, others): (Vec<_>, Vec<_>) = holders.partition(|row| job.has(id, &row.process));
        let mib = |rows: &[&ProcessSample]| rows.iter().filter_map(|row| row.memory_mib).map(f64::from).sum::<f64>();
        let share = if own.iter().chain(&others).any(|row| row.sm_percent > Some(0)) {
            Some(Share::OfWork(charged))
        } else {
            (mib(&others) > 0.0).then(|| Share::OfMemory(mib(&own) / (mib(&own) + mib(&others))))
        };
        Ok(share.map(|share| Self { gpu, share }))
    }
}
