//! Events as they are stored.

use std::collections::BTreeMap;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Event, EventKind, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::codec::extras::Extras;
use crate::codec::to_bytes;
use crate::error::Result;
use crate::file::rows::{Rows, Table, WriteTables};

/// An event that may reach further than this is an episode, and has a table of its own. So a question need look back
/// only this far among the many others.
pub(crate) const LOOK_BACK_MS: i64 = HOUR_MS;
/// How far an imported episode without an end is taken to reach. Recorded ones get their end when recording stops.
const OPEN_REACH_MS: i64 = 7 * DAY_MS;

const ACTION_TAG: u8 = 0;
const PCI_BUS_ID_TAG: u8 = 1;

/// By their keys, so in the order of time.
pub(crate) type EventRows = BTreeMap<Vec<u8>, EventRow>;

/// `E` is `()` in a journal of format 1, where the next event follows at once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EventRow<E = Extras> {
    /// The store's age when it was last recorded.
    pub stored_at: i64,
    pub gpu: Option<u32>,
    pub at: i64,
    pub ended_at: Option<i64>,
    kind: u8,
    severity: u8,
    reason: Option<String>,
    message: String,
    count: u32,
    xid: Option<u32>,
    pid: Option<u32>,
    process_name: Option<String>,
    extras: E,
}

/// The variant at a position of an enum. Kinds and severities are stored so, and the fixtures notice if one moves.
pub(crate) fn variant_at<T: DeserializeOwned>(position: u8) -> Option<T> {
    postcard::from_bytes(&[position]).ok()
}

pub(crate) fn time_key(at: i64) -> [u8; 8] {
    at.max(0).to_be_bytes()
}

impl EventRow {
    pub fn new(gpu: Option<u32>, event: Event, stored_at: i64) -> Self {
        let mut extras = Extras::default();
        extras.set(ACTION_TAG, event.action.map(|action| action.word()));
        extras.set(PCI_BUS_ID_TAG, event.pci_bus_id);
        Self {
            stored_at,
            gpu,
            at: event.at.0,
            ended_at: event.ended_at.map(|end| end.0),
            kind: event.kind as u8,
            severity: event.severity as u8,
            reason: event.reason,
            message: event.message,
            count: event.count,
            xid: event.xid,
            pid: event.pid,
            process_name: event.process_name,
            extras,
        }
    }

    /// `None` for a kind that only a later version knows.
    pub fn event(self) -> Option<Event> {
        Some(Event {
            at: Timestamp(self.at),
            ended_at: self.ended_at.map(Timestamp),
            kind: variant_at(self.kind)?,
            reason: self.reason,
            severity: variant_at(self.severity)?,
            message: self.message,
            count: self.count,
            xid: self.xid,
            pid: self.pid,
            process_name: self.process_name,
            action: self.extras.get::<String>(ACTION_TAG).and_then(|word| word.parse().ok()),
            pci_bus_id: self.extras.get(PCI_BUS_ID_TAG),
        })
    }

    /// Its identity.
    pub fn key(&self) -> Vec<u8> {
        [&time_key(self.at)[..], &to_bytes(&(self.gpu, self.kind, self.xid, &self.reason))].concat()
    }

    pub fn is_ongoing(&self) -> bool {
        self.ended_at.is_none() && (self.kind == EventKind::Throttle as u8 || self.kind == EventKind::Sleep as u8)
    }

    /// The end of the time that it concerns.
    pub fn reach(&self) -> i64 {
        if self.is_ongoing() { self.at + OPEN_REACH_MS } else { self.ended_at.unwrap_or(0).max(self.at + 1) }
    }

    pub fn table(&self) -> Table {
        if self.reach() - self.at > LOOK_BACK_MS { Table::Episodes } else { Table::Events }
    }

    /// Orders the forms that one event has had.
    pub fn version(&self) -> (i64, u64) {
        (self.stored_at, u64::from(self.count) * 2 + u64::from(self.ended_at.is_some()))
    }

    pub fn get(rows: &dyn Rows, key: &[u8]) -> Result<Option<Self>> {
        Ok(rows.get_intact(Table::Events, key)?.or(rows.get_intact(Table::Episodes, key)?))
    }

    /// Stores it in place of any earlier form of it.
    pub fn put(&self, tables: &mut WriteTables) -> Result<()> {
        tables.remove(if self.table() == Table::Events { Table::Episodes } else { Table::Events }, &self.key())?;
        tables.put(self.table(), &self.key(), &to_bytes(self))
    }
}
