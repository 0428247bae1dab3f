//! Stores each changed hour's ledger, from the samples that the same transaction has just written, and then the
//! digests of its day.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::Usage;
use gpulore_model::time::HOUR_MS;

use crate::codec::buffer::GpuHour;
use crate::codec::owner::ProcessKey;
use crate::codec::time::{day_of, hours_of_day, times_of};
use crate::codec::{Sample, minutes, to_bytes};
use crate::error::{Result, intact};
use crate::file::rows::{Table, WriteTables};
use crate::file::slabs::{Packer, Parts, Stream};
use crate::segment::charges::Shares;
use crate::segment::digests::digest_day;
use crate::segment::lines::{Line, StoredLines};
use crate::segment::reader::{Reuse, Segments, process_counts};
use crate::segment::schema::{LedgerRow, Part, period_key};
use crate::segment::standing::{read_presences, read_shares};

/// Hours that share a reader, and so the decoding of each one's neighbours. Few, since the reader keeps them all.
const HOURS_AT_ONCE: usize = 4;
/// How many of an hour's processes are kept apart from the others. A GPU has up to seven MIG instances.
const LARGEST: usize = 8;

struct Ledger {
    total: Usage,
    nobody: Usage,
    processes: Parts,
    others: Parts,
    others_peak_mib: Option<u32>,
    curves: Parts,
}

pub(crate) fn store(tables: &mut WriteTables, packer: &mut Packer, hours: &[GpuHour]) -> Result<()> {
    for batch in hours.chunk_by(|a, b| a.0 == b.0).flat_map(|of_one_gpu| of_one_gpu.chunks(HOURS_AT_ONCE)) {
        let segments = Segments::new(tables.rows(), BTreeMap::new());
        let ledgers = batch.iter().map(|&hour| work_out(&segments, hour)).collect::<Result<Vec<_>>>()?;
        drop(segments);
        for (&(gpu, hour), ledger) in batch.iter().zip(ledgers) {
            let Some(Ledger { total, nobody, processes, others, others_peak_mib, curves }) = ledger else { continue };
            let key = period_key(gpu, hour);
            if let Some(old) = tables.rows().get_intact::<LedgerRow>(Table::Ledgers, &key)? {
                [old.processes, old.others, old.curves].iter().try_for_each(|bundle| bundle.free(tables))?;
            }
            let processes = packer.pack(tables, Stream::Ledgers, &processes)?;
            let others = packer.pack(tables, Stream::Others, &others)?;
            let curves = packer.pack(tables, Stream::Curves, &curves)?;
            let mut row = LedgerRow { processes, others, others_peak_mib, curves, ..LedgerRow::default() };
            row.set_sums([total, nobody]);
            tables.put(Table::Ledgers, &key, &to_bytes(&row))?;
        }
    }
    packer.settle(tables)?;
    let days: BTreeSet<_> = hours.iter().map(|&(gpu, hour)| (gpu, day_of(hour))).collect();
    days.into_iter().try_for_each(|(gpu, day)| digest_day(tables, gpu, day))
}

/// `None` where there is nothing to store, or where the stored ledger knows more than the samples that are left.
fn work_out(segments: &Segments, (gpu, hour): GpuHour) -> Result<Option<Ledger>> {
    if segments.is_expired((gpu, hour))? {
        return Ok(None);
    }
    let shares = read_shares(segments, gpu, &times_of(hour))?;
    let is_damaged = segments.has_damage(gpu, hour..=hour);
    let is_stored = || intact(segments.rows().get::<LedgerRow>(Table::Ledgers, &period_key(gpu, hour)));
    if shares.total == Usage::default() || is_damaged && is_stored()?.flatten().is_some() {
        return Ok(None);
    }
    let mut rows = BTreeMap::<ProcessKey, Line>::new();
    for (member, presence) in read_presences(segments, gpu, &times_of(hour))? {
        rows.insert(member.key, Line { member, presence: Some(presence), usage: None });
    }
    let Shares { total, nobody, holders } = shares.rounded();
    for (member, usage) in holders {
        let line = rows.entry(member.key).or_insert(Line { member: member.clone(), presence: None, usage: None });
        line.member.owner.update(&member.owner);
        line.usage = Some(usage);
    }
    let peak_mib = |row: &Line| row.presence?.peak_mib();
    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_by_key(|row| Reverse(peak_mib(row)));
    let (largest, others) = rows.split_at(LARGEST.min(rows.len()));
    let others_peak_mib = others.first().and_then(peak_mib);
    let [processes, others] = [largest, others].map(|lines| StoredLines::new(lines, hour * HOUR_MS).into_parts());
    let curves = curves(segments, (gpu, hour))?;
    let curves = Vec::from_iter((!curves.is_empty()).then(|| (Part::Curves.tag(), to_bytes(&curves))));
    Ok(Some(Ledger { total, nobody, processes, others, others_peak_mib, curves }))
}

/// The memory, by the minute, of each process that has enough samples.
fn curves(segments: &Segments, (gpu, hour): GpuHour) -> Result<Vec<(ProcessKey, Vec<u8>)>> {
    let (lists, after) =
        (segments.lists((gpu, hour), Reuse::Again)?, segments.next_at(process_counts(gpu), times_of(hour).end)?);
    let mut curves = Vec::new();
    for (number, (member, &(first, last))) in lists.members.iter().zip(&lists.lifetimes).enumerate() {
        let range = lists.counts.between(first, last + 1);
        if range.len() >= minutes::WORTHWHILE_SAMPLES {
            let samples =
                range.clone().zip(lists.counts.weighted(range, after)).filter_map(|(index, (list, stands))| {
                    let rows = lists.list(index);
                    let row = rows[rows.binary_search_by_key(&(number as u32), |row| row.member).ok()?];
                    Some((Sample { value: row.memory_mib?.into(), ..list }, stands))
                });
            curves.extend(minutes::encode(hour * HOUR_MS, samples).map(|bytes| (member.key, bytes)));
        }
    }
    Ok(curves)
}

/// Works out afresh the ledgers of a day that an earlier release wrote, where their samples are left, and its digests.
pub(crate) fn update_day(tables: &mut WriteTables, packer: &mut Packer, gpu: u32, day: i64) -> Result<()> {
    let mut outdated = Vec::new();
    for hour in hours_of_day(day) {
        let ledger = tables.rows().get_intact::<LedgerRow>(Table::Ledgers, &period_key(gpu, hour))?;
        outdated.extend(ledger.filter(LedgerRow::is_outdated).map(|_| (gpu, hour)));
    }
    if outdated.is_empty() { digest_day(tables, gpu, day) } else { store(tables, packer, &outdated) }
}
