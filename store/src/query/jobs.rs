//! The jobs of a window, from its processes and the digests' sums by job, and the accounts that were kept of them.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use gpulore_model::{Allocations, GpuId, JobAccount, JobKey, JobQuery, JobSpan, Page, Timestamp};

use crate::codec::owner::Member;
use crate::codec::time::{Times, hours_in, times_in};
use crate::error::{Fault, Result};
use crate::file::rows::Table;
use crate::query::cover::{FoldedPeriod, cover_window};
use crate::query::processes::read_lives;
use crate::query::ranking::{Sieve, lacks_pid};
use crate::query::snapshot::Snapshot;
use crate::query::top::{Top, unfold_all};
use crate::segment::accounts::AccountRow;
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
        let key = sum.member.owner.process(sum.member.key).job();
        let (known, gpus) = self.0.entry(key).or_insert_with(|| (sum.clone(), Vec::new()));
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
        let mut present =
            |line: Line| line.presence.filter(|_| sieve.passes(&line.member)).map(|own| (line.member, own));
        let listed: Vec<_> = cover.lines.into_iter().filter_map(&mut present).collect();
        for ((member, presence), life) in listed.iter().zip(read_lives(segments, gpu.0, listed.iter())?) {
            let sum = JobSum::of(Member { key: member.key, owner: life.owner }, presence);
            jobs.borrow_mut().add(gpu, JobSum { first_seen: life.first_seen, last_seen: life.last_seen, ..sum })?;
        }
        let take_sums = |period: &FoldedPeriod| {
            let sums = if can_use_sums { period.sums::<Vec<JobSum>>(segments, DigestPart::Jobs)? } else { None };
            let Some(sums) = sums else { return Ok(lacks_pid(period, query.filter.pid)) };
            sums.into_iter().try_for_each(|sum| jobs.borrow_mut().add(gpu, sum)).map(|()| true)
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

pub(crate) fn read_accounts(snapshot: &Snapshot, times: &Times) -> Result<Vec<JobAccount>> {
    Ok(account_rows(snapshot, times)?.into_iter().filter_map(AccountRow::account).collect())
}

pub(crate) fn read_allocations(snapshot: &Snapshot, times: &Times) -> Result<Allocations> {
    let (watches, others): (Vec<_>, Vec<_>) =
        account_rows(snapshot, times)?.into_iter().partition(AccountRow::is_watch);
    Ok(Allocations {
        items: others.into_iter().filter_map(AccountRow::allocation).collect(),
        watches: watches.into_iter().map(AccountRow::watch).collect(),
    })
}

fn account_rows(snapshot: &Snapshot, times: &Times) -> Result<Vec<AccountRow>> {
    let in_head = &snapshot.head.accounts;
    let mut rows: Vec<AccountRow> = in_head.values().map(|row| AccountRow::clone(row)).collect();
    for (from, to) in AccountRow::key_ranges(times) {
        for found in snapshot.segments.rows().scan(Table::Accounts, &from, Some(&to)) {
            let row = snapshot.segments.tolerate(None, hours_in(times), found?.decode::<AccountRow>())?;
            rows.extend(row.filter(|row| !in_head.contains_key(&row.identity())));
        }
    }
    rows.retain(|row| row.since < times.end && row.until >= times.start);
    Ok(rows)
}
