//! The jobs of a window, and what some of them used.
//!
//! A digest has the hashes of its jobs. So the jobs of a crowd are counted by those, and only the latest periods are
//! opened, until no job in the others can have started later than those that have been found.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use gpulore_model::{GpuId, JobKey, JobQuery, JobSpan, Page, ProcessFilter, ProcessUsage, Timestamp};

use crate::codec::owner::Member;
use crate::codec::presence::Presence;
use crate::codec::time::{Times, times_in};
use crate::error::{Fault, Result};
use crate::query::cover::{FoldedPeriod, cover_window};
use crate::query::processes::read_lives;
use crate::query::sieve::{Sieve, rules_out};
use crate::query::top::unfold_all;
use crate::segment::digests::{JobHashes, JobSum, job_hash};
use crate::segment::lines::{Halves, Line};
use crate::segment::period::DigestPart;
use crate::segment::reader::{QuickMap, Segments};

/// The most jobs that are held in memory.
const MOST_JOBS: usize = 200_000;

struct Search<'a> {
    segments: &'a Segments<'a>,
    query: &'a JobQuery,
    sieve: Sieve<'a>,
    found: QuickMap<JobKey, (JobSum, BTreeSet<GpuId>)>,
    /// The periods of which only the hashes have been read.
    closed: Vec<(FoldedPeriod, JobHashes)>,
}

impl Search<'_> {
    fn holders(&mut self, lines: Vec<Line>) -> Vec<(Member, Presence)> {
        let passing = lines.into_iter().filter(|line| line.member.owner.is_holder() && self.sieve.passes(&line.member));
        passing.filter_map(|line| Some((line.member, line.presence?))).collect()
    }

    fn add(&mut self, gpu: u32, sum: JobSum) -> Result<()> {
        let key = sum.member.owner.job(sum.member.key);
        let (known, gpus) = self.found.entry(key).or_insert_with(|| (sum.clone(), BTreeSet::new()));
        known.join(sum);
        gpus.insert(GpuId(gpu));
        if self.found.len() > MOST_JOBS {
            return Err(Fault::Refused(format!("there were over {MOST_JOBS} jobs; ask about a shorter window")));
        }
        Ok(())
    }

    /// Leaves it closed if its hashes may be enough.
    fn meet(&mut self, period: FoldedPeriod) -> Result<()> {
        if self.sieve.passes_all()
            && self.query.limit < MOST_JOBS
            && let Some(hashes) = period.sums::<JobHashes>(self.segments, DigestPart::JobHashes)?
        {
            self.closed.push((period, hashes));
            return Ok(());
        }
        if rules_out(self.segments, &period, &self.query.filter)? { Ok(()) } else { self.open(period) }
    }

    fn open(&mut self, period: FoldedPeriod) -> Result<()> {
        let gpu = period.gpu;
        if self.sieve.passes_all()
            && let Some(sums) = period.sums::<Vec<JobSum>>(self.segments, DigestPart::Jobs)?
        {
            return sums.into_iter().filter(|sum| sum.member.owner.is_holder()).try_for_each(|sum| self.add(gpu, sum));
        }
        let (lines, finer) = period.unfold(self.segments, Halves::Presence)?;
        for (member, presence) in self.holders(lines) {
            self.add(gpu, JobSum::of(member, &presence))?;
        }
        finer.into_iter().try_for_each(|period| self.meet(period))
    }

    fn closed_until(&self) -> Option<i64> {
        self.closed.iter().map(|(period, _)| period.period.times().end).max()
    }

    /// The first `limit` of the jobs that started after every closed period, the latest first.
    fn latest(&self) -> Vec<JobSpan> {
        let closed_until = self.closed_until();
        let mut late: Vec<_> = self.found.iter().filter(|(_, (sum, _))| Some(sum.first_seen) >= closed_until).collect();
        late.sort_unstable_by_key(|&(key, (sum, _))| (Reverse(sum.first_seen), key));
        let is_whole = |key: &JobKey| {
            let hash = job_hash(key);
            self.closed.iter().all(|(_, hashes)| hashes.binary_search(&hash).is_err())
        };
        let whole = late.into_iter().filter(|(key, _)| is_whole(key)).take(self.query.limit);
        whole
            .map(|(key, (sum, gpus))| JobSpan {
                key: key.clone(),
                gpus: gpus.iter().copied().collect(),
                first_seen: Timestamp(sum.first_seen),
                last_seen: Timestamp(sum.last_seen),
                process: Arc::new(sum.member.owner.process(sum.member.key)),
            })
            .collect()
    }

    fn count(self) -> usize {
        let mut hashes: Vec<u64> = self.found.keys().map(job_hash).collect();
        hashes.extend(self.closed.into_iter().flat_map(|(_, hashes)| hashes));
        hashes.sort_unstable();
        hashes.dedup();
        hashes.len()
    }
}

pub(crate) fn read_jobs(segments: &Segments, query: &JobQuery) -> Result<Page<JobSpan>> {
    let sieve = Sieve::new(&query.filter);
    let mut search = Search { segments, query, sieve, found: QuickMap::default(), closed: Vec::new() };
    for &GpuId(gpu) in BTreeSet::from_iter(&query.gpus) {
        let cover = cover_window(segments, gpu, &times_in(query.window), Halves::Presence)?;
        let listed = search.holders(cover.lines);
        for ((member, presence), life) in listed.iter().zip(read_lives(segments, gpu, listed.iter())?) {
            let sum = JobSum::of(Member { key: member.key, owner: life.owner }, presence);
            search.add(gpu, JobSum { first_seen: life.first_seen, last_seen: life.last_seen, ..sum })?;
        }
        cover.folded.into_iter().try_for_each(|period| search.meet(period))?;
    }
    loop {
        let items = search.latest();
        let Some(end) = search.closed_until().filter(|_| items.len() < query.limit) else {
            return Ok(Page { total: search.count(), items });
        };
        let newest: Vec<_> = search.closed.extract_if(.., |(period, _)| period.period.times().end == end).collect();
        newest.into_iter().try_for_each(|(period, _)| search.open(period))?;
    }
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
