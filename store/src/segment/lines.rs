//! A line is what one process did on one GPU in some stretch of time. A ledger holds an hour's lines.

use gpulore_model::Usage;
use gpulore_model::time::HOUR_MS;
use serde::{Deserialize, Serialize};

use crate::codec::owner::{Member, ProcessKey, decode_members, encode_members};
use crate::codec::presence::{Presence, StoredUsage, StoredWaste, load_usage, store_usage, store_waste};
use crate::codec::to_bytes;
use crate::error::{Fault, Result};
use crate::file::rows::Rows;
use crate::file::slabs::{Bundle, Parts};
use crate::segment::reader::QuickMap;
use crate::segment::schema::{LedgerRow, Part};

#[derive(Clone, Debug)]
pub(crate) struct Line {
    pub member: Member,
    /// `None` if it has only usage here, from a list that was read just before.
    pub presence: Option<Presence>,
    /// `None` if it held nothing.
    pub usage: Option<Usage>,
}

/// Which halves of a line are needed. A line with none of those is left out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Halves {
    Neither,
    Presence,
    Usage,
    Both,
}

impl Halves {
    pub fn has_presence(self) -> bool {
        matches!(self, Self::Presence | Self::Both)
    }

    pub fn has_usage(self) -> bool {
        matches!(self, Self::Usage | Self::Both)
    }
}

/// One line for each process, in the order of their first appearance.
#[derive(Default)]
pub(crate) struct JoinedLines {
    pub lines: Vec<Line>,
    places: QuickMap<ProcessKey, usize>,
}

impl JoinedLines {
    /// Lines have to come in the order of time.
    pub fn add(&mut self, line: Line) {
        let place = *self.places.entry(line.member.key).or_insert(self.lines.len());
        let Some(known) = self.lines.get_mut(place) else { return self.lines.push(line) };
        known.member.owner.update(&line.member.owner);
        match (&mut known.presence, line.presence) {
            (Some(own), Some(next)) => own.extend(next),
            (own, next) => *own = own.or(next),
        }
        if let Some(usage) = line.usage {
            *known.usage.get_or_insert_default() += usage;
        }
    }
}

/// Lines as they are stored: by column, with times from some start.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct StoredLines {
    members: Vec<u8>,
    presences: Vec<Option<Presence>>,
    usages: Vec<Option<StoredUsage>>,
    /// Empty where an earlier release wrote the rest.
    #[serde(skip)]
    pub wastes: Vec<StoredWaste>,
}

impl StoredLines {
    pub fn new(lines: &[Line], start: i64) -> Self {
        Self {
            members: encode_members(lines.iter().map(|line| &line.member)),
            presences: lines.iter().map(|line| line.presence.map(|own| own.shifted(-start))).collect(),
            usages: lines.iter().map(|line| line.usage.map(store_usage)).collect(),
            wastes: lines.iter().map(|line| store_waste(line.usage.unwrap_or_default())).collect(),
        }
    }

    /// The members lie in the middle, since either other column is read together with them.
    pub fn into_parts(self) -> Parts {
        if self.usages.is_empty() {
            return Parts::new();
        }
        let usages = (Part::Shares.tag(), to_bytes(&self.usages));
        vec![
            (Part::Wastes.tag(), to_bytes(&self.wastes)),
            usages,
            (Part::Members.tag(), self.members),
            (Part::Presences.tag(), to_bytes(&self.presences)),
        ]
    }

    /// From one of a ledger's two bundles.
    pub fn read(rows: &dyn Rows, bundle: &Bundle, halves: Halves) -> Result<Self> {
        let mut stored = Self::default();
        if halves.has_presence() && bundle.has(Part::Members.tag()) {
            bundle.read_pair(rows, [Part::Members.tag(), Part::Presences.tag()], |members, presences| {
                stored.members = members.to_vec();
                postcard::from_bytes(presences).map(|presences| stored.presences = presences).map_err(Fault::from)
            })?;
        }
        if halves.has_usage() && bundle.has(Part::Members.tag()) {
            bundle.read_pair(rows, [Part::Members.tag(), Part::Shares.tag()], |members, usages| {
                stored.members = members.to_vec();
                postcard::from_bytes(usages).map(|usages| stored.usages = usages).map_err(Fault::from)
            })?;
            if bundle.has(Part::Wastes.tag()) {
                stored.wastes = postcard::from_bytes(&bundle.read(rows, Part::Wastes.tag())?)?;
            }
        }
        Ok(stored)
    }

    pub fn lines(&self, start: i64, halves: Halves) -> Result<Vec<Line>> {
        if self.members.is_empty() || halves == Halves::Neither {
            return Ok(Vec::new());
        }
        let line = |(place, member): (usize, Member)| {
            let presence = self.presences.get(place).copied().flatten().filter(|_| halves.has_presence());
            let usage = self.usages.get(place).copied().flatten().filter(|_| halves.has_usage());
            let usage = usage.map(|usage| load_usage(usage, self.wastes.get(place).copied()));
            let line = Line { member, presence: presence.map(|own| own.shifted(start)), usage };
            (presence.is_some() || usage.is_some()).then_some(line)
        };
        Ok(decode_members(&self.members)?.into_iter().enumerate().filter_map(line).collect())
    }
}

pub(crate) fn ledger_lines(rows: &dyn Rows, ledger: &LedgerRow, hour: i64, halves: Halves) -> Result<Vec<Line>> {
    let mut lines = StoredLines::read(rows, &ledger.processes, halves)?.lines(hour * HOUR_MS, halves)?;
    lines.extend(StoredLines::read(rows, &ledger.others, halves)?.lines(hour * HOUR_MS, halves)?);
    Ok(lines)
}
