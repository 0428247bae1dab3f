//! Applies the retention and the cap to an open store. [`expiry`](crate::segment::expiry) decides what goes.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use crate::codec::buffer::GpuHour;
use crate::codec::time::hour_of;
use crate::error::{Result, StoreError};
use crate::file::database::{MAIN_FILE, Writer};
use crate::segment::expiry::{
    Candidate, Schedule, Tier, enough_to_free, find_candidates, remove_candidates, room_under_cap,
};
use crate::segment::journal::JOURNAL_FILE;
use crate::shared::Shared;

/// So that a backlog delays no sealing for long, and needs little free space to work off.
const ROWS_PER_COMMIT: usize = 2000;

pub(crate) fn expire(shared: &Shared) -> Result<(), StoreError> {
    if shared.is_read_only() {
        return Ok(());
    }
    let mut writer = shared.main.writer();
    let mut schedule = shared.schedule.lock();
    let expired = apply_retention(shared, &mut writer, &mut schedule).and_then(|()| {
        if schedule.sized_at_commit != writer.meta.commit {
            apply_cap(shared, &mut writer)?;
            schedule.sized_at_commit = writer.meta.commit;
        }
        Ok(())
    });
    let expired = expired.inspect_err(|fault| shared.suspect(fault)).map_err(|fault| shared.error(fault));
    shared.condition.lock().expiry.note(&expired);
    expired
}

fn apply_retention(shared: &Shared, writer: &mut Writer, schedule: &mut Schedule) -> Result<()> {
    for (tier, stored_by) in schedule.due(shared.limits, shared.age.now().trusted_ms()) {
        for batch in candidates(shared, tier, stored_by)?.chunks(ROWS_PER_COMMIT) {
            shared.commit(writer, |tables, _| remove_candidates(tables, batch))?;
        }
        schedule.note_sweep(tier, shared.limits, stored_by);
    }
    Ok(())
}

/// Freed pages are used again, so the file stops growing. Only one that is over the cap already is compacted.
fn apply_cap(shared: &Shared, writer: &mut Writer) -> Result<()> {
    let main_bytes = || shared.disk.allocated_bytes(MAIN_FILE);
    let room = room_under_cap(shared.limits.max_bytes, shared.disk.allocated_bytes(JOURNAL_FILE));
    if main_bytes() <= room {
        return Ok(());
    }
    // The count of pages is evidence only if the file is sound.
    shared.repair_if_suspect(writer);
    let mut used = shared.main.read()?.used_bytes()?;
    // Nothing that was recorded goes while anything that was imported is left.
    for (is_recorded, tier) in [false, true].into_iter().flat_map(|own| [(own, Tier::Samples), (own, Tier::Summaries)])
    {
        let mut candidates = if used > room { candidates(shared, tier, i64::MAX)? } else { Vec::new() };
        candidates.retain(|candidate| candidate.is_recorded == is_recorded);
        let mut left = candidates.as_slice();
        while used > room && !left.is_empty() {
            let batch;
            (batch, left) = left.split_at(enough_to_free(left, used - room).min(ROWS_PER_COMMIT));
            shared.commit(writer, |tables, _| remove_candidates(tables, batch))?;
            shared.condition.lock().evicted_hours += if tier == Tier::Samples { batch.len() as u64 } else { 0 };
            used = shared.main.read()?.used_bytes()?;
        }
    }
    let is_worth_compacting = shared.allocated_bytes() > shared.limits.max_bytes && main_bytes() > used + used / 20;
    if is_worth_compacting { writer.compact() } else { Ok(()) }
}

/// What is still being recorded is never one.
fn candidates(shared: &Shared, tier: Tier, stored_by: i64) -> Result<Vec<Candidate>> {
    let this_hour = hour_of(shared.options.clock.now().0);
    let head = shared.head.lock();
    let open: BTreeSet<GpuHour> = head.state.buffers.keys().copied().collect();
    let inventory = head.state.inventory.clone();
    drop(head);
    let is_current = |hour: GpuHour| hour.1 == this_hour || open.contains(&hour);
    let (found, is_whole) = find_candidates(shared.main.read()?.rows(), tier, stored_by, &inventory, &is_current)?;
    shared.is_suspect.fetch_or(!is_whole, Ordering::SeqCst);
    Ok(found)
}
