//! The rows of the main file, and their keys. docs/internals/format.md describes them, and changes with them.
//!
//! No type from another crate is stored, so that nothing changes the format from afar.

use gpulore_model::time::DAY_MS;
use gpulore_model::{Metric, Usage};
use serde::{Deserialize, Serialize};

use crate::codec::extras::Extras;
use crate::codec::owner::{Owner, ProcessKey};
use crate::codec::presence::{StoredUsage, StoredWaste, load_usage, store_usage, store_waste};
use crate::codec::summary::Span;
use crate::codec::time::{day_of, hour_bit, hour_of};
use crate::codec::to_bytes;
use crate::error::{Fault, Result};
use crate::file::rows::{Table, WriteTables};
use crate::file::slabs::{Bundle, HEADER_TAG};
use crate::segment::period::Period;

/// A GPU's samples in one hour.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HourRow {
    /// The store's age when it last gained a sample.
    pub stored_at: i64,
    pub chunks: Bundle,
    pub extras: Extras,
}

impl HourRow {
    pub const IMPORTED_TAG: u8 = 0;

    /// Whether all its samples come from logs. Format 1 does not say.
    pub fn is_imported(&self) -> bool {
        self.extras.get::<()>(Self::IMPORTED_TAG).is_some()
    }
}

/// A GPU's summaries for one day.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DayRow {
    pub stored_at: i64,
    pub span: Span,
    /// A bit for each hour that has, or had, samples.
    pub hours: u32,
    /// A bit for each of those whose samples have expired.
    pub expired: u32,
    pub summaries: Bundle,
    pub minutes: Bundle,
    pub extras: Extras,
}

impl DayRow {
    const LOST_TAG: u8 = 0;

    /// A bit for each hour of which some summaries were lost to damage.
    pub fn lost_hours(&self) -> u32 {
        self.extras.get(Self::LOST_TAG).unwrap_or(0)
    }

    pub fn mark_lost(&mut self, hour: i64) {
        self.extras.set(Self::LOST_TAG, Some(self.lost_hours() | hour_bit(hour)));
    }
}

/// How a [`DayRow`] begins, which is far quicker to read.
#[derive(Deserialize)]
pub(crate) struct DayHead {
    _stored_at: i64,
    pub span: Span,
}

/// Who was on a GPU in one hour, and what they used.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LedgerRow {
    pub total: StoredUsage,
    pub nobody: StoredUsage,
    /// Those that held most memory.
    pub processes: Bundle,
    /// The other processes, which a question about one of the largest need not read.
    pub others: Bundle,
    pub others_peak_mib: Option<u32>,
    pub curves: Bundle,
    pub extras: Extras,
}

impl LedgerRow {
    const LOST_TAG: u8 = 0;
    const WASTE_TAG: u8 = 1;

    /// Its total, and nobody's part of that.
    pub fn sums(&self) -> [Usage; 2] {
        let wastes: Option<[StoredWaste; 2]> = self.extras.get(Self::WASTE_TAG);
        [load_usage(self.total, wastes.map(|[own, _]| own)), load_usage(self.nobody, wastes.map(|[_, own]| own))]
    }

    pub fn set_sums(&mut self, sums: [Usage; 2]) {
        [self.total, self.nobody] = sums.map(store_usage);
        self.extras.set(Self::WASTE_TAG, Some(sums.map(store_waste)));
    }

    /// Whether an earlier release wrote it, without unused time and memory, although the GPU was held.
    pub fn is_outdated(&self) -> bool {
        self.total[0] > Some(0) && self.extras.get::<[StoredWaste; 2]>(Self::WASTE_TAG).is_none()
    }

    /// Whether its processes, and perhaps its totals, were lost to damage.
    pub fn is_lost(&self) -> bool {
        self.extras.get::<()>(Self::LOST_TAG).is_some()
    }

    pub fn mark_lost(&mut self) {
        self.extras.set(Self::LOST_TAG, Some(()));
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MemoRow {
    pub text: String,
    extras: Extras,
}

impl MemoRow {
    const STORED_AT_TAG: u8 = 0;

    pub fn new(text: &str, stored_at: i64) -> Self {
        let mut extras = Extras::default();
        extras.set(Self::STORED_AT_TAG, Some(stored_at));
        Self { text: text.into(), extras }
    }

    pub fn stored_at(&self) -> i64 {
        self.extras.get(Self::STORED_AT_TAG).unwrap_or(0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProcessRow {
    pub first_seen: i64,
    pub last_seen: i64,
    pub owner: Owner,
}

impl ProcessRow {
    pub fn join(self, other: Self) -> Self {
        let first_seen = self.first_seen.min(other.first_seen);
        let (mut earlier, later) = if self.last_seen <= other.last_seen { (self, other) } else { (other, self) };
        earlier.owner.update(&later.owner);
        Self { first_seen, last_seen: later.last_seen, owner: earlier.owner }
    }

    /// Joins it with what is stored of the same process.
    pub fn merge_into(self, tables: &mut WriteTables, gpu: u32, process: ProcessKey) -> Result<()> {
        let key = process_key(gpu, process);
        let known = tables.rows().get_intact::<Self>(Table::Processes, &key)?;
        let life = known.iter().cloned().fold(self, |seen, known| known.join(seen));
        if known.as_ref() == Some(&life) {
            return Ok(());
        }
        // A digest may have folded it, as one whose whole life lay in that hour or day.
        if let Some(known) = known.filter(|known| known.first_seen / DAY_MS == known.last_seen / DAY_MS) {
            let hour = hour_of(known.first_seen);
            Period::Day(day_of(hour)).remove_digest(tables, gpu)?;
            if hour == hour_of(known.last_seen) {
                Period::Hour(hour).remove_digest(tables, gpu)?;
            }
        }
        tables.put(Table::Processes, &key, &to_bytes(&life))
    }
}

/// What a part of a bundle holds. Its tag is this number times 256, plus that of a metric or a timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Values,
    Timeline,
    Lists,
    DaySummary,
    DayHistogram,
    HourSummaries,
    HourHistograms,
    Minutes,
    Members,
    Presences,
    Shares,
    Curves,
    #[expect(dead_code, reason = "format 1 wrote it, and its number stays taken")]
    OtherKeys,
    Header = HEADER_TAG as isize >> 8,
    SpareTimeline,
    FiveMinutes = 32,
    Wastes,
}

impl Part {
    pub fn tag(self) -> u16 {
        self.numbered(0)
    }

    pub fn of(self, metric: Metric) -> u16 {
        self.numbered(metric.id())
    }

    pub fn numbered(self, number: u8) -> u16 {
        u16::from_be_bytes([self as u8, number])
    }

    /// The numbers of the parts of this kind in `bundle`.
    pub fn numbers_in(self, bundle: &Bundle) -> impl Iterator<Item = u8> {
        bundle.tags().map(u16::to_be_bytes).filter(move |[kind, _]| *kind == self as u8).map(|[_, number]| number)
    }
}

/// The key of a GPU's hour or day.
pub(crate) fn period_key(gpu: u32, period: i64) -> [u8; 8] {
    (u64::from(gpu) << 32 | period.clamp(0, u32::MAX.into()) as u64).to_be_bytes()
}

pub(crate) fn parse_period_key(key: &[u8]) -> Result<(u32, i64)> {
    let key = u64::from_be_bytes(key.try_into().map_err(|_| Fault::Damaged)?);
    Ok(((key >> 32) as u32, (key as u32).into()))
}

pub(crate) fn process_key(gpu: u32, (pid, incarnation): ProcessKey) -> [u8; 16] {
    (u128::from(gpu) << 96 | u128::from(pid) << 64 | u128::from(incarnation)).to_be_bytes()
}
