//! Builds a sound store from a [`Salvage`]. A backup and a repair are both this.
//!
//! The first commit copies all that is readable, without decoding it. The second works out afresh, from the samples,
//! the summaries and ledgers that were damaged or out of date, and all digests. What neither can restore is named.

use std::collections::BTreeSet;

use redb::Database;

use crate::codec::buffer::GpuHour;
use crate::codec::presence::Presence;
use crate::codec::time::day_of;
use crate::error::{Fault, Result};
use crate::file::database::{commit_to, read_tables};
use crate::file::meta::Meta;
use crate::file::rows::{Table, WriteTables};
use crate::file::slabs::Packer;
use crate::progress::Progress;
use crate::segment::accounts::AccountRow;
use crate::segment::copy::SegmentCopy;
use crate::segment::digests::digest_day;
use crate::segment::events::EventRow;
use crate::segment::findings::FindingRow;
use crate::segment::inventory::Inventory;
use crate::segment::lines::{Halves, Line, ledger_lines};
use crate::segment::losses::{Loss, describe_losses};
use crate::segment::salvage::Salvage;
use crate::segment::schema::{LedgerRow, ProcessRow, period_key};

/// Fills the empty database `copy`, and adds the GPUs that it finds to `inventory`.
pub(crate) fn rebuild(
    salvage: &Salvage,
    copy: &Database,
    meta: &mut Meta,
    inventory: &mut Inventory,
) -> Result<Vec<Loss>> {
    let mut losses = Vec::new();
    let mut segments = SegmentCopy::new(salvage)?;
    salvage.each_row(Table::Gpus, |key, value| {
        let number = u32::from_be_bytes(key.try_into().map_err(|_| Fault::Damaged)?);
        postcard::from_bytes(value).map(|row| inventory.restore(number, row)).map_err(Fault::from)
    })?;
    commit_to(copy, meta, |tables, meta| {
        losses.extend(copy_records(salvage, tables)?);
        segments.copy(tables, &mut Packer::new(meta.commit))
    })?;
    for gpu in segments.gpus() {
        if inventory.adopt(gpu) {
            let label = inventory.label(gpu);
            losses.push(Loss::unplaced(format!("A GPU's name was lost to damage on disk; it is now {label}.")));
        }
    }
    meta.next_gpu = meta.next_gpu.max(inventory.next_number);
    commit_to(copy, meta, |tables, meta| {
        inventory.store(tables)?;
        segments.work_out_afresh(tables, &mut Packer::new(meta.commit), read_tables(copy)?.rows())?;
        if salvage.is_whole(Table::Processes) {
            salvage.each_row(Table::Processes, |key, value| tables.put(Table::Processes, key, value))?;
        } else {
            segments.ledger_hours().try_for_each(|hour| index_processes(tables, hour))?;
        }
        let days: BTreeSet<_> = segments.ledger_hours().map(|(gpu, hour)| (gpu, day_of(hour))).collect();
        for (done, &(gpu, day)) in (0..).zip(&days) {
            (salvage.progress)(Progress { step: "indexing", done, total: days.len() as u64 });
            digest_day(tables, gpu, day)?;
        }
        Ok(())
    })?;
    Ok(describe_losses(&segments.lost, inventory).into_iter().chain(losses).collect())
}

/// Copies memos, events, findings and accounts. A search may turn up an older form of one under another key.
fn copy_records(salvage: &Salvage, tables: &mut WriteTables) -> Result<Option<Loss>> {
    let mut short = BTreeSet::new();
    for (table, name) in [
        (Table::Memos, "cursors of the export and the kernel log"),
        (Table::Events, "events"),
        (Table::Episodes, "events"),
        (Table::Findings, "findings"),
        (Table::Accounts, "accounts of jobs"),
    ] {
        let mut count = 0;
        salvage.each_row(table, |key, value| {
            count += 1;
            match table {
                Table::Memos => tables.put(table, key, value),
                Table::Findings => {
                    let row: FindingRow = postcard::from_bytes(value)?;
                    let is_newest =
                        FindingRow::get(tables.rows(), &row.id)?.is_none_or(|own| own.version() < row.version());
                    if is_newest { row.put(tables) } else { Ok(()) }
                }
                Table::Accounts => postcard::from_bytes::<AccountRow>(value)?.put_if_newer(tables),
                _ => {
                    let row: EventRow = postcard::from_bytes(value)?;
                    let is_newest = EventRow::get(tables.rows(), key)?.is_none_or(|own| own.version() < row.version());
                    if is_newest { row.put(tables) } else { Ok(()) }
                }
            }
        })?;
        if !salvage.is_whole(table) && salvage.row_count(table).is_none_or(|expected| count < expected) {
            short.insert(name);
        }
    }
    let names = Vec::from_iter(short).join(", ");
    Ok((!names.is_empty()).then(|| Loss::unplaced(format!("Some of these may be lost to damage on disk: {names}."))))
}

/// Enters the processes of an hour's ledger in the table of their lives.
fn index_processes(tables: &mut WriteTables, (gpu, hour): GpuHour) -> Result<()> {
    let Some(ledger) = tables.rows().get::<LedgerRow>(Table::Ledgers, &period_key(gpu, hour))? else { return Ok(()) };
    for Line { member, presence, .. } in ledger_lines(tables.rows(), &ledger, hour, Halves::Presence)? {
        if let Some(Presence { first_at, last_at, .. }) = presence {
            ProcessRow { first_seen: first_at, last_seen: last_at, owner: member.owner }
                .merge_into(tables, gpu, member.key)?;
        }
    }
    Ok(())
}
