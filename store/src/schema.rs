//! The rows of the main file, and their keys. docs/format.md describes them, and changes with them.
//!
//! No type from another crate is stored, so that nothing changes the format from afar.

use gpulore_model::Metric;
use serde::{Deserialize, Serialize};

use crate::error::{Fault, Result};
use crate::file::slabs::Bundle;
use crate::series::lists::{Owner, ProcessKey};
use crate::series::summary::Span;

pub(crate) const FORMAT_VERSION: u32 = 2;
pub(crate) const HOURS_PER_DAY: i64 = 24;
pub(crate) const CROWD_KEY_BYTES: usize = 12;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub version: u32,
    /// Ties a journal to its store.
    pub id: u64,
    /// Counts commits, which name their slabs by it.
    pub commit: u32,
    /// Above the number of every GPU that has rows.
    pub next_gpu: u32,
    pub settings: Settings,
    pub age: AgeMark,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub retention_ms: i64,
    pub summary_retention_ms: i64,
    pub max_bytes: u64,
}

/// The store's age at some moment, and what the wall clock said then.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct AgeMark {
    pub age_ms: i64,
    pub wall_ms: i64,
}

/// A GPU's samples in one hour.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HourRow {
    /// The store's age when it last gained a sample.
    pub stored_at: i64,
    pub chunks: Bundle,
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
}

/// How a [`DayRow`] begins, which is far quicker to read.
#[derive(Deserialize)]
pub(crate) struct DayHead {
    _stored_at: i64,
    pub span: Span,
}

/// Who was on a GPU in one hour, and what they used.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LedgerRow {
    pub total: StoredUsage,
    pub nobody: StoredUsage,
    /// Those that held most memory, and the keys of the crowd.
    pub processes: Bundle,
    /// The other processes, which a search for the largest seldom has to read.
    pub crowd: Bundle,
    pub crowd_peak_mib: Option<u32>,
    pub curves: Bundle,
}

/// Held, busy and idle milliseconds, and millijoules.
pub(crate) type StoredUsage = [Option<u64>; 4];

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
    Stays,
    Shares,
    Curves,
    CrowdKeys,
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

/// Of a fixed width, so that counting a crowd takes no parsing.
pub(crate) fn crowd_key(key: ProcessKey) -> [u8; CROWD_KEY_BYTES] {
    let [_, _, _, _, bytes @ ..] = process_key(0, key);
    bytes
}

pub(crate) fn parse_crowd_key([a, b, c, d, incarnation @ ..]: [u8; CROWD_KEY_BYTES]) -> ProcessKey {
    (u32::from_be_bytes([a, b, c, d]), u64::from_be_bytes(incarnation))
}

pub(crate) fn day_of(hour: i64) -> i64 {
    hour.div_euclid(HOURS_PER_DAY)
}

/// An hour's bit in the masks of its day.
pub(crate) fn hour_bit(hour: i64) -> u32 {
    1 << hour.rem_euclid(HOURS_PER_DAY)
}

/// The byte strings in a part that has one for each of some hours, by their number in the day.
pub(crate) fn by_hour(bytes: &[u8]) -> Result<Vec<(u8, &[u8])>> {
    Ok(postcard::from_bytes(bytes)?)
}
