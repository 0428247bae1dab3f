//! The jobs of a window, from its processes and the digests' sums by job, and what one of them used.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use gpulore_model::{GpuId, JobKey, JobQuery, JobSpan, Page, ProcessFilter, ProcessUsage, Timestamp};

use crate::codec::owner::Member;
use crate::codec::time::{Times, times_in};
use crate::error::{Fault, Result};
use crate::query::cover::{FoldedPeriod, cover_window};
use crate::query::processes::read_lives;
use crate::query::sieve::{Sieve, rules_out};
use crate::query::top::{Top, unfold_all};
use crate::segment::digests::JobSum;
use crate::segment::lines::{Halves, Line};
use crate::segment::period::DigestPart;
use crate::segment::reader::{QuickMap, Segments};

/// Jobs are counted by holding them all in memory.
const MOST_JOBS: usize = 200_000;

#[derive(Default)]
struct Jobs(QuickMap<JobKey, (JobSum, Vec<GpuId>)>);

impl Jobs {
    /// GPUs come in order.
    fn add(&mut self, gpu: GpuId, sum: JobSum) -> Result<()> {
        let (known, gpus) =
            self.0.entry(sum.member.owner.job(sum.member.key)).or_insert_with(|| (sum.clone(), Vec::new()));
        known.join(sum);
        gpus.extend(Some(gpu).filter(|gpu| gpus.last() != Some(gpu)));
        if self.0.len() > MOST_JOBS {
            return Err(Fault::Refused(format!("there were over {MOST_JOBS} jobs; ask about a shorter window")));
        }
        Ok(())
    }
}

pub(crate) fn read_jobs(segments: &Segments, query: &JobQuery) -> Result<Page<JobSpan>> {
    let jobs = RefCell::new(Jobs::default());
    let mut sieve = Sieve::new(&query.filter);
    let can_use_sums = sieve.passes_all();
    for &gpu in BTreeSet::from_iter(&query.gpus) {
        let cover = cover_window(segments, gpu.0, &times_in(query.window), Halves::Presence)?;
        let mut present = |line: Line| {
            line.presence
                .filter(|_| line.member.owner.is_holder() && sieve.passes(&line.member))
                .map(|own| (line.member, own))
        };
        let listed: Vec<_> = cover.lines.into_iter().filter_map(&mut present).collect();
        for ((member, presence), life) in listed.iter().zip(read_lives(segments, gpu.0, listed.iter())?) {
            let sum = JobSum::of(Member { key: member.key, owner: life.owner }, presence);
            jobs.borrow_mut().add(gpu, JobSum { first_seen: life.first_seen, last_seen: life.last_seen, ..sum })?;
        }
        let take_sums = |period: &FoldedPeriod| {
            let sums = if can_use_sums { period.sums::<Vec<JobSum>>(segments, DigestPart::Jobs)? } else { None };
            let Some(sums) = sums else { return rules_out(segments, period, &query.filter) };
            sums.into_iter()
                .filter(|sum| sum.member.owner.is_holder())
                .try_for_each(|sum| jobs.borrow_mut().add(gpu, sum))
                .map(|()| true)
        };
        let add =
            |line| present(line).map_or(Ok(()), |(member, own)| jobs.borrow_mut().add(gpu, JobSum::of(member, &own)));
        unfold_all(segments, cover.folded, Halves::Presence, take_sums, add)?;
    }
    let jobs = jobs.into_inner().0;
    let total = jobs.len();
    let mut latest = Top::new(query.limit);
    for (key, (sum, gpus)) in jobs {
        latest.offer((Reverse(sum.first_seen), key), (sum, gpus));
    }
    let span = |((_, key), (sum, gpus)): ((_, JobKey), (JobSum, _))| JobSpan {
        key,
        gpus,
        first_seen: Timestamp(sum.first_seen),
        last_seen: Timestamp(sum.last_seen),
        process: Arc::new(sum.member.owner.process(sum.member.key)),
    };
    Ok(Page { total, items: latest.items.into_iter().map(span).collect() })
}

/// What each matching process and allocation used.
pub(crate) fn read_usage_of(
    segments: &Segments,
    gpus: &[GpuId],
    times: &Times,
    filter: &ProcessFilter,
) -> Result<Vec<ProcessUsage>> {
    let mut found = Vec::new();
    let mut sieve = Sieve::new(filter);
    for &gpu in gpus {
        let cover = cover_window(segments, gpu.0, times, Halves::Usage)?;
        let mut add = |Line { member, usage, .. }: Line| {
            if let Some(usage) = usage.filter(|_| sieve.passes(&member)) {
                found.push(ProcessUsage { gpu, process: Arc::new(member.owner.process(member.key)), usage });
            }
            Ok(())
        };
        cover.lines.into_iter().try_for_each(&mut add)?;
        unfold_all(segments, cover.folded, Halves::Usage, |period| rules_out(segments, period, filter), add)?;
    }
    Ok(found)
}
