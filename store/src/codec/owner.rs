//! Who a process is: its key, and its labels.
//!
//! Labels stay as bytes until somebody asks, since most questions never look at them and many processes share them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gpulore_model::{JobKey, Label, Process, ProcessKind};
use serde::{Deserialize, Serialize};

use crate::codec::to_bytes;
use crate::error::{Fault, Result};

/// What tells a process from every other on its GPU: its PID and incarnation.
pub(crate) type ProcessKey = (u32, u64);

/// A process's kind and labels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Owner(Arc<[u8]>);

const KINDS: [ProcessKind; 4] =
    [ProcessKind::Compute, ProcessKind::Graphics, ProcessKind::MpsServer, ProcessKind::Allocation];

/// Set in an owner's first byte where tagged labels follow. In format 1, nine optional texts follow by position.
const TAGGED: u8 = 0x80;

/// Texts by their tags.
type Labels<'a> = BTreeMap<u8, &'a str>;

fn by_position(texts: [Option<&str>; 9]) -> Labels<'_> {
    (0..).zip(texts).filter_map(|(tag, text)| Some((tag, text?))).collect()
}

impl Owner {
    pub fn of(process: &Process) -> Self {
        let kind = KINDS.iter().position(|&kind| kind == process.kind).unwrap_or(0);
        Self::new(kind as u8, &process.labels().map(|(label, text)| (label.tag(), text)).collect())
    }

    fn new(kind: u8, labels: &Labels) -> Self {
        Self(to_bytes(&(kind | TAGGED, labels)).into())
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    fn labels(&self) -> Labels<'_> {
        match self.0.split_first() {
            Some((first, rest)) if first & TAGGED != 0 => postcard::from_bytes(rest).unwrap_or_default(),
            Some((_, rest)) => by_position(postcard::from_bytes(rest).unwrap_or_default()),
            None => Labels::new(),
        }
    }

    fn kind_number(&self) -> u8 {
        self.0.first().map_or(0, |first| first & !TAGGED)
    }

    fn kind(&self) -> ProcessKind {
        KINDS.get(usize::from(self.kind_number())).copied().unwrap_or_default()
    }

    pub fn is_holder(&self) -> bool {
        Process { kind: self.kind(), ..Process::default() }.is_holder()
    }

    pub fn process(&self, (pid, incarnation): ProcessKey) -> Process {
        let mut process = Process { pid, incarnation, kind: self.kind(), ..Process::default() };
        for (tag, text) in self.labels() {
            if let Some(label) = Label::from_tag(tag) {
                process.set(label, Some(text.into()));
            }
        }
        process
    }

    /// Quicker than by way of its whole process.
    pub fn job(&self, (pid, incarnation): ProcessKey) -> JobKey {
        let mut process = Process { pid, incarnation, ..Process::default() };
        for (tag, text) in self.labels() {
            if let Some(label) =
                Label::from_tag(tag).filter(|label| !matches!(label, Label::Name | Label::User | Label::Script))
            {
                process.set(label, Some(text.into()));
            }
        }
        process.job()
    }

    /// Takes what was learnt later, and keeps what could no longer be read by then.
    pub fn update(&mut self, later: &Self) {
        if self != later {
            let mut labels = self.labels();
            labels.extend(later.labels());
            *self = Self::new(later.kind_number(), &labels);
        }
    }
}

/// A process as a member of an hour's lists or ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub key: ProcessKey,
    pub owner: Owner,
}

/// Each owner is written once.
pub(crate) fn encode_members<'a>(members: impl Iterator<Item = &'a Member>) -> Vec<u8> {
    let (mut owners, mut numbers) = (Vec::new(), HashMap::new());
    let row = |Member { key: (pid, incarnation), owner }: &'a Member| {
        let number = numbers.entry(owner).or_insert_with(|| {
            owners.push(owner);
            owners.len() as u32 - 1
        });
        (*pid, *incarnation, *number)
    };
    let rows: Vec<_> = members.map(row).collect();
    to_bytes(&(owners, rows))
}

/// The owners, and each member's key and owner's number.
pub(crate) type StoredMembers<'a> = (Vec<&'a [u8]>, Vec<(u32, u64, u32)>);

pub(crate) fn decode_members(bytes: &[u8]) -> Result<Vec<Member>> {
    let (owners, members): StoredMembers = postcard::from_bytes(bytes)?;
    let owners: Vec<Owner> = owners.into_iter().map(Owner::from_bytes).collect();
    let member = |(pid, incarnation, owner): (u32, u64, u32)| {
        Ok(Member { key: (pid, incarnation), owner: owners.get(owner as usize).ok_or(Fault::Damaged)?.clone() })
    };
    members.into_iter().map(member).collect()
}
