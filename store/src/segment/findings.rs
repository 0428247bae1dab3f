//! The episodes of findings as they are stored.
//!
//! They are ordered by how long they lasted (an hour at most, a day at most, or longer) and then by their end. So a
//! window needs three short scans, and the open ones lie at the very end. A second table finds an episode by its id.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Episode, GpuId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::codec::extras::Extras;
use crate::codec::owner::{Member, Owner};
use crate::codec::to_bytes;
use crate::error::Result;
use crate::file::rows::{Rows, Table, WriteTables};
use crate::segment::events::{time_key, variant_at};

/// The longest episode of each class.
const CLASSES_MS: [i64; 3] = [HOUR_MS, DAY_MS, i64::MAX];

/// By their ids.
pub(crate) type FindingRows = BTreeMap<String, Arc<FindingRow>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FindingRow {
    /// The store's age when it was last kept.
    pub stored_at: i64,
    pub id: String,
    pub gpu: Option<u32>,
    pub since: i64,
    pub ended_at: Option<i64>,
    kind: String,
    variant: String,
    pub severity: u8,
    action: String,
    hardware: bool,
    process: Option<Member>,
    tells_of_processes: bool,
    summary: String,
    evidence: Vec<(String, f64)>,
    advice: String,
    extras: Extras,
}

impl FindingRow {
    pub fn new(episode: Episode, stored_at: i64) -> Self {
        Self {
            stored_at,
            id: episode.id,
            gpu: episode.gpu.map(|gpu| gpu.0),
            since: episode.since.0,
            ended_at: episode.ended_at.map(|end| end.0),
            kind: episode.kind.word().into(),
            variant: episode.variant,
            severity: episode.severity as u8,
            action: episode.action.word().into(),
            hardware: episode.hardware,
            process: episode.process.map(|own| Member { key: (own.pid, own.incarnation), owner: Owner::of(&own) }),
            tells_of_processes: episode.tells_of_processes,
            summary: episode.summary,
            evidence: episode.evidence,
            advice: episode.advice,
            extras: Extras::default(),
        }
    }

    /// `None` for a kind or an action that only a later version knows.
    pub fn episode(self) -> Option<Episode> {
        Some(Episode {
            id: self.id,
            gpu: self.gpu.map(GpuId),
            kind: self.kind.parse().ok()?,
            variant: self.variant,
            since: Timestamp(self.since),
            ended_at: self.ended_at.map(Timestamp),
            severity: variant_at(self.severity)?,
            action: self.action.parse().ok()?,
            hardware: self.hardware,
            process: self.process.map(|member| Arc::new(member.owner.process(member.key))),
            tells_of_processes: self.tells_of_processes,
            summary: self.summary,
            evidence: self.evidence,
            advice: self.advice,
        })
    }

    pub fn key(&self) -> Vec<u8> {
        let end = self.ended_at.map_or(i64::MAX, |end| end.max(self.since));
        let class = CLASSES_MS.partition_point(|&longest| longest < end.saturating_sub(self.since));
        [&end_key(class, end), self.id.as_bytes()].concat()
    }

    /// The ranges of keys that hold every episode that touches the time from `start` to `end`.
    pub fn key_ranges(start: i64, end: i64) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> {
        CLASSES_MS.into_iter().enumerate().map(move |(class, longest)| {
            let past_every_id = [end_key(class, end.saturating_add(longest)), vec![0xff]].concat();
            (end_key(class, start), past_every_id)
        })
    }

    /// Orders the forms that one episode has had.
    pub fn version(&self) -> (i64, u64) {
        (self.stored_at, self.ended_at.is_some().into())
    }

    pub fn get(rows: &dyn Rows, id: &str) -> Result<Option<Self>> {
        let key = rows.get_intact::<Vec<u8>>(Table::FindingKeys, &id_key(id))?;
        key.map_or(Ok(None), |key| rows.get_intact(Table::Findings, &key))
    }

    /// Stores it in place of any earlier episode with its id.
    pub fn put(&self, tables: &mut WriteTables) -> Result<()> {
        if let Some(key) = tables.rows().get_intact::<Vec<u8>>(Table::FindingKeys, &id_key(&self.id))? {
            tables.remove(Table::Findings, &key)?;
        }
        tables.put(Table::FindingKeys, &id_key(&self.id), &to_bytes(&self.key()))?;
        tables.put(Table::Findings, &self.key(), &to_bytes(self))
    }

    pub fn remove(tables: &mut WriteTables, key: &[u8]) -> Result<()> {
        if let Some(row) = tables.rows().get_intact::<Self>(Table::Findings, key)? {
            tables.remove(Table::FindingKeys, &id_key(&row.id))?;
        }
        tables.remove(Table::Findings, key)
    }
}

fn end_key(class: usize, end: i64) -> Vec<u8> {
    [&[class as u8][..], &time_key(end)].concat()
}

/// It begins with a byte that no text has, so that a repair cannot take the row for a memo.
fn id_key(id: &str) -> Vec<u8> {
    [&[0xff], id.as_bytes()].concat()
}
