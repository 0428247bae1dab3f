//! Usage over any window, from the ledgers of its hours.

use std::ops::AddAssign;
use std::sync::Arc;

use gpulore_model::{Foremost, GpuId, Grouping, Omitted, Usage, UsageGroup, UsageKey};

use crate::codec::owner::Owner;
use crate::codec::presence::{load_usage, take_usage};
use crate::codec::time::Times;
use crate::error::Result;
use crate::query::processes::{LedgerHour, LedgerScope, add_ledger, ledger_hours};
use crate::query::totals::ProcessTotals;
use crate::segment::charges::Shares;
use crate::segment::reader::{QuickMap, Segments};
use crate::segment::schema::Part;
use crate::segment::standing::read_shares;

/// In the order of their appearance, so that sums round alike each time.
#[derive(Default)]
struct Groups {
    places: QuickMap<UsageKey, usize>,
    groups: Vec<UsageGroup>,
}

impl Groups {
    fn place(&mut self, key: UsageKey) -> usize {
        *self.places.entry(key).or_insert_with_key(|key| {
            self.groups.push(UsageGroup { key: key.clone(), usage: Usage::default() });
            self.groups.len() - 1
        })
    }

    fn add(&mut self, key: UsageKey, usage: Usage) {
        let place = self.place(key);
        self.groups[place].usage += usage;
    }
}

/// With `shown`, only that many of each GPU's processes are given a group.
pub(crate) fn usage_groups(
    segments: &Segments,
    gpus: &[GpuId],
    times: &Times,
    grouping: Grouping,
    shown: Option<Foremost>,
) -> Result<(Vec<UsageGroup>, Omitted)> {
    let (mut groups, mut omitted) = (Groups::default(), Omitted::default());
    let (mut totals, mut places) = (ProcessTotals::new(Usage::add_assign), QuickMap::<Box<[u8]>, usize>::default());
    for &gpu in gpus {
        totals.clear();
        let (total, nobody) = add_shares(segments, grouping.needs_processes().then_some(&mut totals), gpu.0, times)?;
        if !grouping.needs_processes() {
            groups.add(grouping.key(gpu, None), total);
        } else if nobody != Usage::default() {
            groups.add(grouping.key(gpu, None), nobody);
        }
        if let Some(Foremost { rank, limit }) = shown.filter(|shown| totals.entries.len() > shown.limit) {
            totals.entries.select_nth_unstable_by(limit, |a, b| {
                rank(&b.value).total_cmp(&rank(&a.value)).then(a.key.cmp(&b.key))
            });
            omitted.groups += totals.entries.len() - limit;
            totals.entries.drain(limit..).for_each(|entry| omitted.usage += entry.value);
        }
        for entry in &totals.entries {
            let owner = totals.owner_bytes(entry.owner);
            let place = places.get(owner).copied().unwrap_or_else(|| {
                let place =
                    groups.place(grouping.key(gpu, Some(&Arc::new(Owner::from_bytes(owner).process(entry.key)))));
                // Any other group goes by the owner alone.
                places.extend((grouping != Grouping::Process).then(|| (owner.into(), place)));
                place
            });
            groups.groups[place].usage += entry.value;
        }
    }
    Ok((groups.groups, omitted))
}

/// Adds the holders' shares to `totals`, and returns the total and what nobody held.
fn add_shares(
    segments: &Segments,
    mut totals: Option<&mut ProcessTotals<Usage>>,
    gpu: u32,
    times: &Times,
) -> Result<(Usage, Usage)> {
    let (mut total, mut nobody) = (Usage::default(), Usage::default());
    for LedgerHour { hour, times, stored } in ledger_hours(segments, gpu, times)? {
        let shares = match stored {
            None => read_shares(segments, gpu, &times)?,
            Some(ledger) => {
                if let Some(totals) = &mut totals {
                    let take = |bytes: &mut &[u8]| take_usage(bytes).map(Some);
                    segments.tolerate(
                        gpu,
                        hour..=hour,
                        add_ledger(segments, totals, (&ledger, LedgerScope::All), Part::Shares, take),
                    )?;
                }
                Shares { total: load_usage(ledger.total), nobody: load_usage(ledger.nobody), holders: Vec::new() }
            }
        };
        total += shares.total;
        nobody += shares.nobody;
        if let Some(totals) = &mut totals {
            shares.holders.iter().for_each(|(member, usage)| totals.add(member, *usage));
        }
    }
    Ok((total, nobody))
}
