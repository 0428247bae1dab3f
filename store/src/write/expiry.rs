//! Retention and the size cap.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;

use crate::error::{Result, StoreError, intact};
use crate::events::EventRow;
use crate::file::database::{MAIN_FILE, Writer};
use crate::file::rows::{Rows, Table, WriteTables};
use crate::file::slabs::Bundle;
use crate::file::to_bytes;
use crate::findings::FindingRow;
use crate::read::pieces::times_of;
use crate::read::view::hours_of_day;
use crate::schema::{
    DayRow, HourRow, LedgerRow, Part, ProcessRow, day_of, hour_bit, parse_period_key, period_key, process_key,
};
use crate::series::draft::GpuHour;
use crate::series::hour_of;
use crate::series::lists::decode_members;
use crate::store::Store;

/// A table is swept this often in its retention: hourly for 30 days.
const SWEEPS_PER_RETENTION: i64 = 720;
/// The share of the cap that is kept free, for the journal and for the pages that a commit frees only afterwards.
const HEADROOM_DIVISOR: u64 = 10;
/// So that a backlog delays no sealing for long, and needs little free space to work off.
const ROWS_PER_COMMIT: usize = 2000;

/// When expiry next has to look.
#[derive(Default)]
pub(crate) struct Schedule {
    /// The store's age at which samples and summaries are next swept.
    due: [i64; 2],
    /// The commit after which the size was last judged.
    sized_at_commit: u32,
}

/// A row that can expire. They are ordered by which goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    stored_at: i64,
    first_hour: i64,
    key: Vec<u8>,
    table: usize,
    bytes: u64,
    /// Damaged rows just before it, which are no younger as far as anyone can tell.
    damaged_keys: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Tier {
    Samples,
    Summaries,
}

impl Store {
    /// Removes what has outlived its retention or does not fit the cap. The background does so by itself.
    pub fn expire(&self) -> Result<(), StoreError> {
        let (mut writer, mut schedule) = (self.main.writer(), self.schedule.lock());
        let expired = self.apply_retention(&mut writer, &mut schedule).and_then(|()| {
            if schedule.sized_at_commit != writer.meta.commit {
                self.apply_cap(&mut writer)?;
                schedule.sized_at_commit = writer.meta.commit;
            }
            Ok(())
        });
        let expired = expired.map_err(|fault| self.error(fault));
        self.trouble.lock().expiry.note(&expired);
        expired
    }

    fn apply_retention(&self, writer: &mut Writer, schedule: &mut Schedule) -> Result<()> {
        let (now, samples_ms) = (self.age.now().age_ms, self.settings.retention_ms);
        let tiers =
            [(Tier::Samples, samples_ms), (Tier::Summaries, self.settings.summary_retention_ms.max(samples_ms))];
        for ((tier, retention_ms), due) in tiers.into_iter().zip(&mut schedule.due).filter(|(_, due)| **due <= now) {
            let expired = self.candidates(tier, now.saturating_sub(retention_ms))?;
            expired.chunks(ROWS_PER_COMMIT).try_for_each(|batch| self.remove(writer, batch))?;
            *due = now.saturating_add(retention_ms / SWEEPS_PER_RETENTION);
        }
        Ok(())
    }

    /// Freed pages are used again, so the file stops growing. Only one that is over the cap already is compacted.
    fn apply_cap(&self, writer: &mut Writer) -> Result<()> {
        let cap = self.settings.max_bytes;
        let journal_bytes = self.allocated_bytes().saturating_sub(self.disk.allocated_bytes(MAIN_FILE));
        let target = (cap - cap / HEADROOM_DIVISOR).saturating_sub(journal_bytes);
        if self.disk.allocated_bytes(MAIN_FILE) <= target {
            return Ok(());
        }
        let mut used = self.main.read()?.used_bytes()?;
        for tier in [Tier::Samples, Tier::Summaries] {
            let candidates = if used > target { self.candidates(tier, i64::MAX)? } else { Vec::new() };
            let mut left = candidates.as_slice();
            while used > target && !left.is_empty() {
                // Each takes a little more with it than its own bytes, so this errs on the side of another round.
                let mut excess = (used - target) as i64 * 3 / 4;
                let count = left.iter().take(ROWS_PER_COMMIT).take_while(|row| {
                    excess -= row.bytes as i64;
                    excess > 0
                });
                let batch;
                (batch, left) = left.split_at((count.count() + 1).min(left.len()));
                self.remove(writer, batch)?;
                used = self.main.read()?.used_bytes()?;
            }
        }
        if self.allocated_bytes() > cap && self.disk.allocated_bytes(MAIN_FILE) > used + used / 20 {
            writer.compact()
        } else {
            Ok(())
        }
    }

    /// The rows of a tier that were stored up to `age_ms`, oldest first. What is still being recorded is never one.
    fn candidates(&self, tier: Tier, age_ms: i64) -> Result<Vec<Candidate>> {
        let (this_hour, tables) = (hour_of(self.age.clock.now().0), self.main.read()?);
        let open: BTreeSet<GpuHour> = self.unsealed.lock().contents.drafts.keys().copied().collect();
        let is_current = |gpu, hour| hour == this_hour || open.contains(&(gpu, hour));
        let (rows, mut found) = (tables.rows(), Vec::new());
        if tier == Tier::Samples {
            gather(rows, Table::Hours, age_ms, &mut found, |key, row: HourRow| {
                let (gpu, hour) = parse_period_key(key).ok()?;
                (!is_current(gpu, hour)).then_some((row.stored_at, hour, row.chunks.len()))
            })?;
        } else {
            gather(rows, Table::Days, age_ms, &mut found, |key, row: DayRow| {
                let (gpu, day) = parse_period_key(key).ok()?;
                let is_past = !hours_of_day(day).any(|hour| is_current(gpu, hour));
                is_past.then_some((row.stored_at, *hours_of_day(day).start(), row.summaries.len()))
            })?;
            for table in [Table::Events, Table::Episodes] {
                gather(rows, table, age_ms, &mut found, |_, row: EventRow| {
                    Some((row.stored_at, hour_of(row.at), 200))
                })?;
            }
            gather(rows, Table::Findings, age_ms, &mut found, |_, row: FindingRow| {
                row.ended_at.map(|_| (row.stored_at, hour_of(row.since), 500))
            })?;
        }
        found.sort_unstable();
        Ok(found)
    }

    fn remove(&self, writer: &mut Writer, batch: &[Candidate]) -> Result<()> {
        let inventory = self.unsealed.lock().contents.inventory.clone();
        self.stamp(&mut writer.meta, &inventory);
        writer.commit(|tables, _| {
            for Candidate { key, table, damaged_keys, .. } in batch {
                let table = Table::ALL[*table];
                damaged_keys.iter().try_for_each(|key| tables.remove(table, key))?;
                match table {
                    Table::Hours => expire_samples(tables, parse_period_key(key)?)?,
                    Table::Days => remove_day(tables, parse_period_key(key)?)?,
                    Table::Findings => FindingRow::remove(tables, key)?,
                    _ => tables.remove(table, key)?,
                }
            }
            Ok(())
        })
    }
}

/// `describe` gives a row's age when it was stored, its first hour and its size, unless it has to stay.
fn gather<T: DeserializeOwned>(
    rows: &dyn Rows,
    table: Table,
    age_ms: i64,
    found: &mut Vec<Candidate>,
    describe: impl Fn(&[u8], T) -> Option<(i64, i64, u64)>,
) -> Result<()> {
    let mut damaged = Vec::new();
    for row in rows.all(table) {
        let row = row?;
        let Some(value) = intact(row.decode())? else {
            damaged.push(row.key);
            continue;
        };
        let damaged_keys = std::mem::take(&mut damaged);
        if let Some((stored_at, first_hour, bytes)) = describe(&row.key, value).filter(|found| found.0 <= age_ms) {
            found.push(Candidate { stored_at, first_hour, key: row.key, table: table as usize, bytes, damaged_keys });
        }
    }
    Ok(())
}

fn get<T: DeserializeOwned>(tables: &WriteTables, table: Table, key: &[u8]) -> Result<Option<T>> {
    Ok(intact(tables.rows().get(table, key))?.flatten())
}

fn free(tables: &mut WriteTables, bundle: &mut Bundle) -> Result<()> {
    std::mem::take(bundle).free(tables)
}

fn expire_samples(tables: &mut WriteTables, (gpu, hour): GpuHour) -> Result<()> {
    let (key, day_key) = (period_key(gpu, hour), period_key(gpu, day_of(hour)));
    let Some(mut row) = get::<HourRow>(tables, Table::Hours, &key)? else { return Ok(()) };
    free(tables, &mut row.chunks)?;
    tables.remove(Table::Hours, &key)?;
    if let Some(mut day) = get::<DayRow>(tables, Table::Days, &day_key)? {
        day.expired |= hour_bit(hour);
        if day.expired == day.hours {
            free(tables, &mut day.minutes)?;
        }
        tables.put(Table::Days, &day_key, &to_bytes(&day))?;
    }
    if let Some(mut ledger) = get::<LedgerRow>(tables, Table::Ledgers, &key)?.filter(|ledger| ledger.curves.len() > 0) {
        free(tables, &mut ledger.curves)?;
        tables.put(Table::Ledgers, &key, &to_bytes(&ledger))?;
    }
    Ok(())
}

fn remove_day(tables: &mut WriteTables, (gpu, day): (u32, i64)) -> Result<()> {
    hours_of_day(day).try_for_each(|hour| expire_samples(tables, (gpu, hour)))?;
    if let Some(mut row) = get::<DayRow>(tables, Table::Days, &period_key(gpu, day))? {
        free(tables, &mut row.summaries)?;
        free(tables, &mut row.minutes)?;
    }
    tables.remove(Table::Days, &period_key(gpu, day))?;
    // The day's last samples may stand for some of the next day, which then has a ledger but nothing else.
    let is_followed = get::<DayRow>(tables, Table::Days, &period_key(gpu, day + 1))?.is_some();
    for hour in hours_of_day(day).chain((!is_followed).then(|| *hours_of_day(day + 1).start())) {
        let key = period_key(gpu, hour);
        if let Some(mut ledger) = get::<LedgerRow>(tables, Table::Ledgers, &key)? {
            let mut members = Vec::new();
            for bundle in [&ledger.processes, &ledger.crowd] {
                let own = bundle.read(tables.rows(), Part::Members.tag()).and_then(|bytes| decode_members(&bytes));
                members.extend(intact(own)?.unwrap_or_default());
            }
            for key in members.iter().map(|member| process_key(gpu, member.key)) {
                if get::<ProcessRow>(tables, Table::Processes, &key)?
                    .is_none_or(|life| life.last_seen < times_of(hour).end)
                {
                    tables.remove(Table::Processes, &key)?;
                }
            }
            free(tables, &mut ledger.processes)?;
            free(tables, &mut ledger.crowd)?;
            free(tables, &mut ledger.curves)?;
        }
        tables.remove(Table::Ledgers, &key)?;
    }
    Ok(())
}
