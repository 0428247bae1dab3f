//! What expires, in which order, and how it is removed. The decisions here are plain functions of their arguments.

use crate::codec::buffer::GpuHour;
use crate::codec::owner::decode_members;
use crate::codec::time::{HOURS_PER_DAY, day_of, hour_bit, hour_of, hours_of_day, times_of};
use crate::codec::to_bytes;
use crate::error::{Result, intact};
use crate::file::meta::Limits;
use crate::file::rows::{Row, Rows, Table, WriteTables};
use crate::file::slabs::Bundle;
use crate::segment::accounts::AccountRow;
use crate::segment::events::EventRow;
use crate::segment::findings::FindingRow;
use crate::segment::inventory::Inventory;
use crate::segment::period::Period;
use crate::segment::schema::{DayRow, HourRow, LedgerRow, Part, ProcessRow, parse_period_key, period_key, process_key};

/// A tier is swept this often in its retention: hourly for 30 days.
const SWEEPS_PER_RETENTION: i64 = 720;
/// The share of the cap that is kept free, for the pages that a commit frees only afterwards.
const HEADROOM_DIVISOR: u64 = 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tier {
    /// Raw samples and process lists.
    Samples,
    /// Everything else.
    Summaries,
}

impl Tier {
    fn retention_ms(self, limits: Limits) -> i64 {
        if self == Self::Samples { limits.retention_ms } else { limits.summary_retention_ms.max(limits.retention_ms) }
    }
}

/// When expiry next has to look.
#[derive(Default)]
pub(crate) struct Schedule {
    /// For each tier, the `stored_by` from which another sweep is worth its while.
    next: [i64; 2],
    /// The commit after which the size was last judged.
    pub sized_at_commit: u32,
}

impl Schedule {
    /// The tiers to sweep at `age_ms`, each with the age by which a row must have been stored to expire.
    pub fn due(&self, limits: Limits, age_ms: i64) -> Vec<(Tier, i64)> {
        let tiers =
            [Tier::Samples, Tier::Summaries].map(|tier| (tier, age_ms.saturating_sub(tier.retention_ms(limits))));
        tiers.into_iter().filter(|&(tier, stored_by)| stored_by >= self.next[tier as usize]).collect()
    }

    pub fn note_sweep(&mut self, tier: Tier, limits: Limits, stored_by: i64) {
        self.next[tier as usize] = stored_by.saturating_add(tier.retention_ms(limits) / SWEEPS_PER_RETENTION);
    }
}

/// How many bytes the main file may use.
pub(crate) fn room_under_cap(cap: u64, journal_bytes: u64) -> u64 {
    (cap - cap / HEADROOM_DIVISOR).saturating_sub(journal_bytes)
}

/// The least cap under which a main file has room for `bytes`.
pub(crate) fn cap_with_room_for(bytes: u64, journal_bytes: u64) -> u64 {
    ((bytes + journal_bytes) * HEADROOM_DIVISOR).div_ceil(HEADROOM_DIVISOR - 1)
}

/// A row that can expire. They are ordered by which goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate {
    /// So that no import can push out what this machine has recorded.
    pub is_recorded: bool,
    stored_at: i64,
    first_hour: i64,
    table: Table,
    key: Vec<u8>,
    bytes: u64,
}

/// How many of the first candidates to remove before measuring again.
pub(crate) fn enough_to_free(candidates: &[Candidate], bytes: u64) -> usize {
    // Each takes a little more with it than its own bytes, so this errs on the side of another round.
    let mut freed = 0;
    let last = candidates.iter().position(|candidate| {
        freed += candidate.bytes;
        freed >= bytes * 3 / 4
    });
    last.map_or(candidates.len(), |last| last + 1)
}

/// The rows of a tier that were stored by the age `stored_by`, in order, and whether all rows were readable.
/// A damaged row is left for a repair, since nobody can tell how old it is.
pub(crate) fn find_candidates(
    rows: &dyn Rows,
    tier: Tier,
    stored_by: i64,
    inventory: &Inventory,
    is_current: &dyn Fn(GpuHour) -> bool,
) -> Result<(Vec<Candidate>, bool)> {
    let tables: &[_] = match tier {
        Tier::Samples => &[Table::Hours],
        Tier::Summaries => &[Table::Days, Table::Events, Table::Episodes, Table::Findings, Table::Accounts],
    };
    let mut found = Vec::new();
    let mut is_whole = true;
    for &table in tables {
        for row in rows.all(table) {
            match intact(as_candidate(table, row?, inventory, is_current))? {
                Some(candidate) => found.extend(candidate.filter(|own| own.stored_at <= stored_by)),
                None => is_whole = false,
            }
        }
    }
    found.sort_unstable();
    Ok((found, is_whole))
}

/// `None` for a row that has to stay.
fn as_candidate(
    table: Table,
    row: Row,
    inventory: &Inventory,
    is_current: &dyn Fn(GpuHour) -> bool,
) -> Result<Option<Candidate>> {
    let is_own = |gpu: Option<u32>| gpu.is_none_or(|gpu| inventory.is_local(gpu));
    let candidate = |is_recorded, stored_at, first_hour, bytes| Candidate {
        is_recorded,
        stored_at,
        first_hour,
        table,
        key: row.key.clone(),
        bytes,
    };
    Ok(match table {
        Table::Hours => {
            let (gpu, hour) = parse_period_key(&row.key)?;
            let own: HourRow = row.decode()?;
            let is_recorded = is_own(Some(gpu)) && !own.is_imported();
            (!is_current((gpu, hour))).then(|| candidate(is_recorded, own.stored_at, hour, own.chunks.len()))
        }
        Table::Days => {
            let (gpu, day) = parse_period_key(&row.key)?;
            let own: DayRow = row.decode()?;
            let is_past = !hours_of_day(day).any(|hour| is_current((gpu, hour)));
            is_past.then(|| candidate(is_own(Some(gpu)), own.stored_at, day * HOURS_PER_DAY, own.summaries.len()))
        }
        Table::Findings => {
            let own: FindingRow = row.decode()?;
            own.ended_at.map(|_| candidate(is_own(own.gpu), own.stored_at, hour_of(own.since), 500))
        }
        Table::Accounts => {
            let own: AccountRow = row.decode()?;
            Some(candidate(true, own.stored_at, hour_of(own.since), 200))
        }
        _ => {
            let own: EventRow = row.decode()?;
            Some(candidate(is_own(own.gpu), own.stored_at, hour_of(own.at), 200))
        }
    })
}

pub(crate) fn remove_candidates(tables: &mut WriteTables, candidates: &[Candidate]) -> Result<()> {
    candidates.iter().try_for_each(|Candidate { table, key, .. }| match table {
        Table::Hours => expire_samples(tables, parse_period_key(key)?),
        Table::Days => remove_day(tables, parse_period_key(key)?),
        Table::Findings => FindingRow::remove(tables, key),
        _ => tables.remove(*table, key),
    })
}

fn free(tables: &mut WriteTables, bundle: &mut Bundle) -> Result<()> {
    std::mem::take(bundle).free(tables)
}

fn expire_samples(tables: &mut WriteTables, (gpu, hour): GpuHour) -> Result<()> {
    let (key, day_key) = (period_key(gpu, hour), period_key(gpu, day_of(hour)));
    let Some(mut row) = tables.rows().get_intact::<HourRow>(Table::Hours, &key)? else { return Ok(()) };
    free(tables, &mut row.chunks)?;
    tables.remove(Table::Hours, &key)?;
    if let Some(mut day) = tables.rows().get_intact::<DayRow>(Table::Days, &day_key)? {
        day.expired |= hour_bit(hour);
        if day.expired == day.hours {
            free(tables, &mut day.minutes)?;
        }
        tables.put(Table::Days, &day_key, &to_bytes(&day))?;
    }
    if let Some(mut ledger) =
        tables.rows().get_intact::<LedgerRow>(Table::Ledgers, &key)?.filter(|ledger| ledger.curves.len() > 0)
    {
        free(tables, &mut ledger.curves)?;
        tables.put(Table::Ledgers, &key, &to_bytes(&ledger))?;
    }
    Ok(())
}

fn remove_day(tables: &mut WriteTables, (gpu, day): (u32, i64)) -> Result<()> {
    hours_of_day(day).try_for_each(|hour| expire_samples(tables, (gpu, hour)))?;
    if let Some(mut row) = tables.rows().get_intact::<DayRow>(Table::Days, &period_key(gpu, day))? {
        free(tables, &mut row.summaries)?;
        free(tables, &mut row.minutes)?;
    }
    tables.remove(Table::Days, &period_key(gpu, day))?;
    // The day's last samples may stand for some of the next day, which then has a ledger but nothing else.
    let is_followed = tables.rows().get_intact::<DayRow>(Table::Days, &period_key(gpu, day + 1))?.is_some();
    for hour in hours_of_day(day).chain((!is_followed).then(|| *hours_of_day(day + 1).start())) {
        let key = period_key(gpu, hour);
        if let Some(mut ledger) = tables.rows().get_intact::<LedgerRow>(Table::Ledgers, &key)? {
            let mut members = Vec::new();
            for bundle in [&ledger.processes, &ledger.others] {
                let own = bundle.read(tables.rows(), Part::Members.tag()).and_then(|bytes| decode_members(&bytes));
                members.extend(intact(own)?.unwrap_or_default());
            }
            for key in members.iter().map(|member| process_key(gpu, member.key)) {
                if tables
                    .rows()
                    .get_intact::<ProcessRow>(Table::Processes, &key)?
                    .is_none_or(|life| life.last_seen < times_of(hour).end)
                {
                    tables.remove(Table::Processes, &key)?;
                }
            }
            free(tables, &mut ledger.processes)?;
            free(tables, &mut ledger.others)?;
            free(tables, &mut ledger.curves)?;
        }
        tables.remove(Table::Ledgers, &key)?;
        Period::Hour(hour).remove_digest(tables, gpu)?;
        Period::Day(day_of(hour)).remove_digest(tables, gpu)?;
    }
    Ok(())
}
