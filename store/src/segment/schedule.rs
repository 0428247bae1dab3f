//! Reads the accounts and allocations of jobs, and puts one GPU's allocations within an hour as the charges need them.

use std::rc::Rc;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{Allocation, Allocations, JobAccount, Process};

use crate::codec::owner::{Member, Owner};
use crate::codec::time::{Times, hour_of, hours_in, overlap, times_of};
use crate::error::Result;
use crate::file::rows::Table;
use crate::segment::accounts::AccountRow;
use crate::segment::inventory::GpuRow;
use crate::segment::reader::{CacheKey, Reuse, Segments};

/// One that goes on is recorded anew more often than this, so it stands for this long after it was last.
const STANDS_MS: i64 = 10 * SECOND_MS;

#[derive(Default)]
pub(crate) struct Schedule {
    allocations: Vec<Allocation>,
    /// Each of those in the form of a process, with its time.
    pub members: Vec<(Member, Times)>,
    /// When allocations were known, by their starts.
    known: Vec<Times>,
}

impl Schedule {
    /// `times` lies within one hour.
    pub fn read(segments: &Segments, gpu: u32, times: &Times) -> Result<Self> {
        let hour = hour_of(times.start);
        let all = segments.cached(CacheKey::Allocations(hour), Reuse::Again, || {
            let Times { start, end } = times_of(hour);
            let all: Allocations = read_allocations(segments, &(start - STANDS_MS..end))?;
            let bytes = 300 * (all.items.len() + all.watches.len());
            Ok((Rc::new(all), bytes))
        })?;
        if all.items.is_empty() && all.watches.is_empty() {
            return Ok(Self::default());
        }
        let row = match &segments.inventory {
            Some(inventory) => inventory.rows().find(|(number, _)| *number == gpu).map(|(_, row)| row.clone()),
            None => segments.rows().get_intact::<GpuRow>(Table::Gpus, &gpu.to_be_bytes())?,
        };
        let Some(uuid) = row.filter(|row| row.host.is_none() && !row.is_mig()).and_then(|row| row.info().uuid) else {
            return Ok(Self::default());
        };
        let allocations: Vec<Allocation> = all.items.iter().filter(|own| own.has_gpu(&uuid)).cloned().collect();
        let member = |allocation: &Allocation| {
            let process = allocation.as_process();
            let member = Member { key: (process.pid, process.incarnation), owner: Owner::of(&process) };
            (member, allocation.since.0..allocation.until.0 + if allocation.has_ended { 0 } else { STANDS_MS })
        };
        let members: Vec<_> = allocations.iter().map(member).collect();
        let watches = all.watches.iter().filter(|watch| watch.has_gpu(&uuid));
        let watched = watches.map(|watch| watch.since.0..watch.until.0 + STANDS_MS);
        let mut known: Vec<Times> = watched.chain(members.iter().map(|(_, times)| times.clone())).collect();
        known.sort_by_key(|times| times.start);
        Ok(Self { allocations, members, known })
    }

    /// The parts of `times` in which allocations were not known.
    pub fn unknown_in(&self, times: &Times) -> Vec<Times> {
        let mut holes = Vec::new();
        let mut reached = times.start;
        for known in &self.known {
            holes.push(overlap(&(reached..known.start), times));
            reached = reached.max(known.end);
        }
        holes.push(reached..times.end);
        holes.retain(|hole| !hole.is_empty());
        holes
    }

    /// Whether `holder` could be working for `allocation`, which is one of the members.
    pub fn may_belong(&self, holder: &Member, allocation: &Member) -> bool {
        let process = holder.owner.process(holder.key);
        let mut stretches =
            self.allocations.iter().zip(&self.members).filter(|(_, (own, _))| own.key == allocation.key);
        stretches.any(|(own, _)| own.may_have_process(&process))
    }

    /// Gives a holder its allocation's account, and its user where it has none of its own.
    pub fn complete(&self, member: &mut Member) {
        if self.allocations.is_empty() {
            return;
        }
        let process = member.owner.process(member.key);
        if let Some(Allocation { user, account, .. }) = self.allocations.iter().find(|own| own.has_process(&process)) {
            let user = process.user.clone().or(user.clone());
            member.owner.update(&Owner::of(&Process { user, account: account.clone(), ..process }));
        }
    }
}

pub(crate) fn read_accounts(segments: &Segments, times: &Times) -> Result<Vec<JobAccount>> {
    Ok(account_rows(segments, times)?.into_iter().filter_map(AccountRow::account).collect())
}

pub(crate) fn read_allocations(segments: &Segments, times: &Times) -> Result<Allocations> {
    let (watches, others): (Vec<_>, Vec<_>) =
        account_rows(segments, times)?.into_iter().partition(AccountRow::is_watch);
    Ok(Allocations {
        items: others.into_iter().filter_map(AccountRow::allocation).collect(),
        watches: watches.into_iter().map(AccountRow::watch).collect(),
    })
}

fn account_rows(segments: &Segments, times: &Times) -> Result<Vec<AccountRow>> {
    let touches = |row: &AccountRow| row.since < times.end && row.until >= times.start;
    let in_head = &segments.open_accounts;
    let mut rows: Vec<AccountRow> =
        in_head.values().filter(|row| touches(row)).map(|row| AccountRow::clone(row)).collect();
    for (from, to) in AccountRow::key_ranges(times) {
        for found in segments.rows().scan(Table::Accounts, &from, Some(&to)) {
            let row = segments.tolerate(None, hours_in(times), found?.decode::<AccountRow>())?;
            rows.extend(row.filter(|row| touches(row) && !in_head.contains_key(&row.identity())));
        }
    }
    Ok(rows)
}
