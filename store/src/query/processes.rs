//! Processes over any window, from the ledgers of its hours.

use std::collections::{BTreeMap, HashMap};

use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{Step, Steps};

use crate::codec::minutes::Rollup;
use crate::codec::owner::{Member, ProcessKey};
use crate::codec::presence::Presence;
use crate::codec::time::{Times, hours_in, overlap, times_of};
use crate::error::{Result, intact};
use crate::file::rows::Table;
use crate::query::steps::Grid;
use crate::query::totals::ProcessTotals;
use crate::segment::reader::{Reuse, Segments, process_counts};
use crate::segment::schema::{LedgerRow, Part, ProcessRow, parse_period_key, period_key, process_key};
use crate::segment::standing::read_presences;

/// Some of an hour, and its stored ledger if that answers for it.
pub(crate) struct LedgerHour {
    pub hour: i64,
    pub times: Times,
    pub stored: Option<LedgerRow>,
}

fn whole_hours(times: &Times) -> Times {
    let hours = hours_in(times);
    if times.is_empty() { times.clone() } else { times_of(*hours.start()).start..times_of(*hours.end()).end }
}

/// Which of a stored hour's processes are read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LedgerScope {
    Largest,
    All,
}

pub(crate) fn ledger_hours(segments: &Segments, gpu: u32, times: &Times) -> Result<Vec<LedgerHour>> {
    let (hours, mut stored) = (hours_in(times), BTreeMap::new());
    if times.is_empty() {
        return Ok(Vec::new());
    }
    let (from, to) = (period_key(gpu, *hours.start()), period_key(gpu, hours.end() + 1));
    for row in segments.rows().scan(Table::Ledgers, &from, Some(&to)) {
        let row = row?;
        let ledger = row.decode().and_then(|ledger| Ok((parse_period_key(&row.key)?.1, Some(ledger))));
        stored.extend(segments.tolerate(gpu, hours.clone(), ledger)?);
    }
    // A sample's time reaches into the next hour, and ends at that hour's first.
    let near_open = segments.open_hours(gpu, hours.start() - 1..=hours.end() + 1).flat_map(|hour| hour - 1..=hour + 1);
    let cut =
        [*hours.start(), *hours.end()].into_iter().filter(|&hour| overlap(&times_of(hour), times) != times_of(hour));
    for hour in near_open.filter(|hour| hours.contains(hour)).chain(cut) {
        if !segments.is_expired((gpu, hour))? {
            stored.insert(hour, None);
        }
    }
    for (&hour, _) in stored.iter().filter(|(_, ledger)| ledger.as_ref().is_some_and(LedgerRow::is_lost)) {
        segments.note_lost(gpu, hour);
    }
    let ledger_hour = |(hour, stored)| LedgerHour { hour, times: overlap(&times_of(hour), times), stored };
    Ok(stored.into_iter().map(ledger_hour).collect())
}

/// Adds one of a stored ledger's lists to `totals`.
pub(crate) fn add_ledger<T>(
    segments: &Segments,
    totals: &mut ProcessTotals<T>,
    (ledger, scope): (&LedgerRow, LedgerScope),
    part: Part,
    take: impl Fn(&mut &[u8]) -> Result<Option<T>>,
) -> Result<()> {
    let bundles = [&ledger.processes].into_iter().chain((scope == LedgerScope::All).then_some(&ledger.others));
    for bundle in bundles.filter(|bundle| bundle.has(part.tag())) {
        let tags = [Part::Members.tag(), part.tag()];
        bundle.read_pair(segments.rows(), tags, |members, list| totals.add_stored(members, list, &take))?;
    }
    Ok(())
}

pub(crate) fn add_presences(
    segments: &Segments,
    totals: &mut ProcessTotals<Presence>,
    gpu: u32,
    ledger_hour: &LedgerHour,
    scope: LedgerScope,
) -> Result<()> {
    let LedgerHour { hour, times, stored } = ledger_hour;
    let Some(ledger) = stored else {
        read_presences(segments, gpu, times)?.iter().for_each(|(member, presence)| totals.add(member, *presence));
        return Ok(());
    };
    let take = |bytes: &mut &[u8]| {
        let presence = Presence::take(bytes)?.shifted(hour * HOUR_MS);
        Ok((presence.first_at < times.end && presence.last_at >= times.start).then_some(presence))
    };
    segments
        .tolerate(gpu, *hour..=*hour, add_ledger(segments, totals, (ledger, scope), Part::Presences, take))
        .map(drop)
}

/// Fills `totals` with every process that has a sample in `times`.
pub(crate) fn collect_all(
    segments: &Segments,
    totals: &mut ProcessTotals<Presence>,
    gpu: u32,
    times: &Times,
) -> Result<()> {
    totals.clear();
    ledger_hours(segments, gpu, times)?
        .iter()
        .try_for_each(|ledger_hour| add_presences(segments, totals, gpu, ledger_hour, LedgerScope::All))
}

/// The whole life of each of these processes, and all that was ever learnt of it.
pub(crate) fn read_lives<'v>(
    segments: &Segments,
    gpu: u32,
    present: impl Iterator<Item = &'v (Member, Presence)>,
) -> Result<Vec<ProcessRow>> {
    let (mut lives, mut numbers) = (Vec::new(), HashMap::new());
    for (Member { key, owner }, presence) in present {
        let seen = ProcessRow { first_seen: presence.first_at, last_seen: presence.last_at, owner: owner.clone() };
        let stored = segments.rows().get::<ProcessRow>(Table::Processes, &process_key(gpu, *key));
        let stored = segments.tolerate(gpu, hours_in(&(presence.first_at..presence.last_at + 1)), stored)?.flatten();
        numbers.insert(*key, lives.len());
        lives.push(stored.into_iter().fold(seen, ProcessRow::join));
    }
    for hour in segments.open_hours(gpu, 0..=i64::MAX).filter(|_| !numbers.is_empty()) {
        let lists = segments.lists((gpu, hour), Reuse::Again)?;
        for (Member { key, owner }, &(first_seen, last_seen)) in lists.members.iter().zip(&lists.lifetimes) {
            if let Some(&number) = numbers.get(key) {
                lives[number] = lives[number].clone().join(ProcessRow { first_seen, last_seen, owner: owner.clone() });
            }
        }
    }
    Ok(lives)
}

/// A process's memory in steps. `life` bounds the hours that are read.
pub(crate) fn process_steps(
    segments: &Segments,
    gpu: u32,
    key: ProcessKey,
    life: &Times,
    steps: Steps,
) -> Result<Vec<Option<Step>>> {
    let mut grid = Grid::new(steps);
    for mut ledger_hour in ledger_hours(segments, gpu, &whole_hours(&overlap(&grid.times, &whole_hours(life))))? {
        ledger_hour.times = overlap(&ledger_hour.times, &grid.times);
        if let Some(ledger) = &ledger_hour.stored
            && add_from_ledger(segments, &mut grid, gpu, key, &ledger_hour, ledger)?
        {
            continue;
        }
        let lists = segments.lists((gpu, ledger_hour.hour), Reuse::Again)?;
        let Some(member) = lists.members.iter().position(|member| member.key == key) else { continue };
        let (first, last) = lists.lifetimes[member];
        let range = lists.counts.between(ledger_hour.times.start.max(first), ledger_hour.times.end.min(last + 1));
        let after = segments.next_at(process_counts(gpu), times_of(ledger_hour.hour).end)?;
        for (index, (list, stands)) in range.clone().zip(lists.counts.weighted(range, after)) {
            let row = lists.list(index).iter().find(|row| row.member as usize == member);
            if let Some(mib) = row.and_then(|row| row.memory_mib) {
                grid.add(list.at, Rollup::of(mib.into(), stands));
            }
        }
    }
    Ok(grid.finish(|mib| mib))
}

/// Whether the ledger was enough.
fn add_from_ledger(
    segments: &Segments,
    grid: &mut Grid,
    gpu: u32,
    key: ProcessKey,
    ledger_hour: &LedgerHour,
    ledger: &LedgerRow,
) -> Result<bool> {
    // An expired hour cannot be cut.
    let (is_expired, hour) = (segments.is_expired((gpu, ledger_hour.hour))?, times_of(ledger_hour.hour));
    let times = if is_expired { &hour } else { &ledger_hour.times };
    if grid.has_whole_minutes()
        && [times.start, times.end].iter().all(|cut| cut % MINUTE_MS == 0)
        && let Some(curves) = intact(ledger.curves.read(segments.rows(), Part::Curves.tag()))?
        && let Ok(curves) = postcard::from_bytes::<Vec<(ProcessKey, &[u8])>>(&curves)
        && let Some((_, bytes)) = curves.iter().find(|(own, _)| *own == key)
    {
        return Ok(intact(grid.add_minutes(ledger_hour.hour, bytes, times))?.is_some());
    }
    if *times != hour {
        return Ok(false);
    }
    let mut totals = ProcessTotals::new(Presence::extend);
    add_presences(segments, &mut totals, gpu, ledger_hour, LedgerScope::All)?;
    let presence = totals.entries.iter().find(|entry| entry.key == key).map(|entry| entry.value);
    let Some(Presence { first_at, last_at, memory: Some(memory) }) = presence else { return Ok(true) };
    let is_enough = grid.is_one_step(first_at, last_at) || is_expired;
    if is_enough {
        let (min, max, last) = (memory.min.into(), memory.max.into(), memory.last.into());
        grid.add(first_at, Rollup { min, max, last, weight: memory.weight as i64, sum: memory.sum as f64 });
    }
    Ok(is_enough)
}
