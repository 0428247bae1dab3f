//! The highest-ranking processes of a window, and how many there were in all.
//!
//! A ledger keeps its hour's few largest processes apart from the others. A search for the largest reads those others
//! only in the hours where they could change the answer, and otherwise just counts their keys.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use gpulore_model::{GpuId, Page, ProcessFilter, ProcessId, ProcessOrder, ProcessQuery, ProcessRecord, Timestamp};

use crate::codec::owner::{Member, Owner, ProcessKey};
use crate::codec::presence::Presence;
use crate::codec::time::{Times, times_in, times_of};
use crate::error::{Result, intact};
use crate::query::processes::{LedgerHour, LedgerScope, add_presences, collect_all, ledger_hours, read_lives};
use crate::query::totals::ProcessTotals;
use crate::segment::reader::{QuickMap, Segments};
use crate::segment::schema::{LISTED_KEY_BYTES, LedgerRow, Part, parse_listed_key};

/// In no order.
fn keep_least<T, K: Ord>(items: &mut Vec<T>, limit: usize, key: impl FnMut(&T) -> K) {
    if items.len() > limit {
        items.select_nth_unstable_by_key(limit, key);
        items.truncate(limit);
    }
}

/// The ledger of a whole hour that has more processes than its largest.
fn with_others(ledger_hour: &LedgerHour) -> Option<&LedgerRow> {
    let is_whole = ledger_hour.times == times_of(ledger_hour.hour);
    ledger_hour.stored.as_ref().filter(|ledger| is_whole && ledger.processes.has(Part::OtherKeys.tag()))
}

pub(crate) fn ranked_processes(segments: &Segments, query: &ProcessQuery) -> Result<Page<ProcessRecord>> {
    let place = |gpu: u32, key: ProcessKey, presence: &Presence| {
        let size = match query.order {
            ProcessOrder::PeakMemory => presence.peak_mib().map_or(-1, i64::from),
            ProcessOrder::Lifetime => presence.last_at - presence.first_at,
        };
        (Reverse(size), presence.first_at, gpu, key)
    };
    let rank = |(gpu, (member, presence)): &(u32, (Member, Presence))| place(*gpu, member.key, presence);
    let (mut best, mut total, mut totals) =
        (Vec::<(u32, (Member, Presence))>::new(), 0, ProcessTotals::new(Presence::extend));
    let rest = ProcessFilter { pid: None, ..query.filter.clone() };
    let is_by_owner = rest != ProcessFilter::default();
    let times = times_in(query.window);
    for &GpuId(gpu) in &query.gpus {
        if query.order == ProcessOrder::PeakMemory && query.filter == ProcessFilter::default() {
            let rivals: Vec<_> = best.iter().map(|(_, (_, presence))| presence.peak_mib()).collect();
            total += collect_largest(segments, &mut totals, gpu, &times, query.limit, &rivals)?;
        } else {
            collect_all(segments, &mut totals, gpu, &times)?;
        }
        let mut verdicts = QuickMap::default();
        let mut found: Vec<_> = totals.entries.iter().collect();
        found.retain(|entry| {
            let judge = |owner: &&[u8]| rest.matches(&Owner::from_bytes(owner).process(entry.key));
            query.filter.pid.is_none_or(|pid| pid == entry.key.0)
                && (!is_by_owner || *verdicts.entry(totals.owner_bytes(entry.owner)).or_insert_with_key(judge))
        });
        total += found.len();
        keep_least(&mut found, query.limit, |entry| place(gpu, entry.key, &entry.value));
        best.extend(found.into_iter().map(|entry| (gpu, (totals.member(entry), entry.value))));
        keep_least(&mut best, query.limit, rank);
    }
    best.sort_unstable_by_key(|(gpu, _)| *gpu);
    let mut records = Vec::new();
    for of_one_gpu in best.chunk_by(|a, b| a.0 == b.0) {
        let lives = read_lives(segments, of_one_gpu[0].0, of_one_gpu.iter().map(|(_, present)| present))?;
        records.extend(of_one_gpu.iter().zip(lives).map(|(found @ (gpu, (member, presence)), life)| {
            let record = ProcessRecord {
                id: ProcessId(BuildHasherDefault::<DefaultHasher>::new().hash_one((gpu, member.key))),
                gpu: GpuId(*gpu),
                process: Arc::new(life.owner.process(member.key)),
                first_seen: Timestamp(life.first_seen),
                last_seen: Timestamp(life.last_seen),
                peak_memory_mib: presence.peak_mib().map(f64::from),
                peak_at: presence.memory.map(|memory| Timestamp(memory.max_at)),
                mean_memory_mib: presence.memory.map(|memory| memory.sum as f64 / memory.weight as f64),
                last_memory_mib: presence.memory.map(|memory| memory.last.into()),
            };
            (rank(found), record)
        }));
    }
    records.sort_unstable_by_key(|(rank, _)| *rank);
    Ok(Page { total, items: records.into_iter().map(|(_, record)| record).collect() })
}

/// Fills `totals` with all that is known of the processes whose peaks are among the `limit` highest, beside
/// `rivals`, and with parts of some others. Returns how many processes it leaves out.
fn collect_largest(
    segments: &Segments,
    totals: &mut ProcessTotals<Presence>,
    gpu: u32,
    times: &Times,
    limit: usize,
    rivals: &[Option<u32>],
) -> Result<usize> {
    let scope = |ledger_hour: LedgerHour| {
        (if with_others(&ledger_hour).is_some() { LedgerScope::Largest } else { LedgerScope::All }, ledger_hour)
    };
    let mut ledger_hours: Vec<_> = ledger_hours(segments, gpu, times)?.into_iter().map(scope).collect();
    let keys = ledger_hours.iter().filter_map(|(_, own)| with_others(own)?.processes.find(Part::OtherKeys.tag()).ok());
    let other_keys = keys.map(|bytes| (bytes.end - bytes.start) as usize / LISTED_KEY_BYTES).sum::<usize>();
    // Presences join in the order of time, so reading more of one hour means starting again.
    let collect = |totals: &mut ProcessTotals<Presence>, ledger_hours: &[(LedgerScope, LedgerHour)]| {
        totals.clear();
        ledger_hours
            .iter()
            .try_for_each(|(scope, ledger_hour)| add_presences(segments, totals, gpu, ledger_hour, *scope))
    };
    collect(totals, &ledger_hours)?;
    let mut read_others = |totals: &mut ProcessTotals<Presence>,
                           matters: &mut dyn FnMut(&LedgerRow) -> Result<bool>| {
        let mut is_changed = false;
        for (scope, ledger_hour) in ledger_hours.iter_mut().filter(|(scope, _)| *scope == LedgerScope::Largest) {
            if with_others(ledger_hour).map_or(Ok(true), &mut *matters)? {
                (*scope, is_changed) = (LedgerScope::All, true);
            }
        }
        if is_changed { collect(totals, &ledger_hours) } else { Ok(()) }
    };

    let mut peaks: Vec<_> = totals.entries.iter().map(|entry| entry.value.peak_mib()).chain(rivals.to_vec()).collect();
    keep_least(&mut peaks, limit, |&peak| Reverse(peak));
    let floor = if peaks.len() < limit { None } else { peaks.into_iter().min().unwrap_or(Some(u32::MAX)) };
    read_others(totals, &mut |ledger| Ok(ledger.others_peak_mib >= floor))?;

    // One of the largest may have spent another hour among the others.
    let mut is_wanted: QuickMap<_, _> =
        totals.entries.iter().map(|entry| (entry.key, entry.value.peak_mib() >= floor)).collect();
    // The same processes may be among the others of every hour.
    is_wanted.reserve(other_keys.min(1 << 16));
    read_others(totals, &mut |ledger| {
        let Some(keys) = intact(ledger.processes.read(segments.rows(), Part::OtherKeys.tag()))? else {
            return Ok(true);
        };
        // Every key is entered, since the map also gives the count.
        let mut has_wanted = false;
        for &key in keys.as_chunks().0 {
            has_wanted |= *is_wanted.entry(parse_listed_key(key)).or_insert(false);
        }
        Ok(has_wanted)
    })?;
    // If an hour's keys are damaged, its processes were read instead, and the caller counts them.
    let collected = totals.entries.iter().filter(|entry| is_wanted.contains_key(&entry.key)).count();
    Ok(is_wanted.len() - collected)
}
