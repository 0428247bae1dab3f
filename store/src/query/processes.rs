//! Single processes: their whole lives, and their memory over time.

use std::collections::HashMap;

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Step, Steps};

use crate::codec::minutes::Rollup;
use crate::codec::owner::{Member, ProcessKey};
use crate::codec::presence::Presence;
use crate::codec::time::{Times, hours_in, overlap, times_of};
use crate::error::{Result, intact};
use crate::file::rows::Table;
use crate::query::cover::{LedgerHour, ledger_hours};
use crate::query::steps::Grid;
use crate::segment::lines::{Halves, StoredLines};
use crate::segment::reader::{Reuse, Segments, process_counts};
use crate::segment::schema::{LedgerRow, Part, ProcessRow, process_key};

pub(crate) fn whole_hours(times: &Times) -> Times {
    let hours = hours_in(times);
    if times.is_empty() { times.clone() } else { times_of(*hours.start()).start..times_of(*hours.end()).end }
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
    // The line of a whole hour is quicker to read than its curve.
    let is_one_step = *times == hour && grid.is_one_step(hour.start, hour.end - 1);
    if grid.has_whole_minutes()
        && !is_one_step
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
    let find_in = |bundle| {
        let lines =
            StoredLines::read(segments.rows(), bundle, Halves::Presence)?.lines(hour.start, Halves::Presence)?;
        Ok(lines.into_iter().find(|line| line.member.key == key).and_then(|line| line.presence))
    };
    let found =
        [&ledger.processes, &ledger.others].into_iter().find_map(|bundle| find_in(bundle).transpose()).transpose();
    let presence = segments.tolerate(gpu, ledger_hour.hour..=ledger_hour.hour, found)?.flatten();
    let Some(Presence { first_at, last_at, memory: Some(memory) }) = presence else { return Ok(true) };
    let is_enough = grid.is_one_step(first_at, last_at) || is_expired;
    if is_enough {
        let (min, max, last) = (memory.min.into(), memory.max.into(), memory.last.into());
        grid.add(first_at, Rollup { min, max, last, weight: memory.weight as i64, sum: memory.sum as f64 });
    }
    Ok(is_enough)
}
