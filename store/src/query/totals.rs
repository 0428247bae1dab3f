//! What each process did over many hours, summed without allocating for any one: there may be a million.

use crate::codec::owner::{Member, Owner, ProcessKey};
use crate::codec::varint::{take_is_some, take_varint};
use crate::error::{Fault, Result};
use crate::segment::reader::QuickMap;

#[derive(Clone, Copy)]
pub(crate) struct ProcessTotal<T> {
    pub key: ProcessKey,
    /// Equal numbers are the same owner. One owner may have several.
    pub owner: u32,
    pub value: T,
}

/// Entries in the order of their processes' first appearance.
pub(crate) struct ProcessTotals<T> {
    pub entries: Vec<ProcessTotal<T>>,
    places: QuickMap<ProcessKey, u32>,
    /// Each owner's bytes end where the next one's begin.
    owner_bytes: Vec<u8>,
    owner_starts: Vec<u32>,
    join: fn(&mut T, T),
}

impl<T> ProcessTotals<T> {
    pub fn new(join: fn(&mut T, T)) -> Self {
        Self {
            entries: Vec::new(),
            places: QuickMap::default(),
            owner_bytes: Vec::new(),
            owner_starts: Vec::new(),
            join,
        }
    }

    /// Keeps its memory, for the next GPU.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.places.clear();
        self.owner_bytes.clear();
        self.owner_starts.clear();
    }

    pub fn owner_bytes(&self, owner: u32) -> &[u8] {
        let end = self.owner_starts.get(owner as usize + 1).map_or(self.owner_bytes.len(), |&end| end as usize);
        &self.owner_bytes[self.owner_starts[owner as usize] as usize..end]
    }

    pub fn member(&self, entry: &ProcessTotal<T>) -> Member {
        Member { key: entry.key, owner: Owner::from_bytes(self.owner_bytes(entry.owner)) }
    }

    fn add_owner(&mut self, bytes: &[u8]) -> u32 {
        self.owner_starts.push(self.owner_bytes.len() as u32);
        self.owner_bytes.extend_from_slice(bytes);
        self.owner_starts.len() as u32 - 1
    }

    #[inline(always)]
    fn add_entry(&mut self, entry: ProcessTotal<T>) {
        let place = *self.places.entry(entry.key).or_insert(self.entries.len() as u32) as usize;
        if place == self.entries.len() { self.entries.push(entry) } else { self.join_entry(place, entry) }
    }

    fn join_entry(&mut self, place: usize, entry: ProcessTotal<T>) {
        let known = &mut self.entries[place];
        (self.join)(&mut known.value, entry.value);
        let owners = [known.owner, entry.owner].map(|owner| self.owner_bytes(owner));
        if owners[0] != owners[1] {
            let [mut owner, later] = owners.map(Owner::from_bytes);
            owner.update(&later);
            self.entries[place].owner = self.add_owner(owner.as_bytes());
        }
    }

    pub fn add(&mut self, member: &Member, value: T) {
        let owner = self.add_owner(member.owner.as_bytes());
        self.add_entry(ProcessTotal { key: member.key, owner, value });
    }

    /// Adds a ledger's members, with what `take` makes of their entries in one of its lists.
    pub fn add_stored(
        &mut self,
        mut members: &[u8],
        mut list: &[u8],
        take: impl Fn(&mut &[u8]) -> Result<Option<T>>,
    ) -> Result<()> {
        let (first_owner, owners) = (self.owner_starts.len() as u64, take_varint(&mut members)?);
        for _ in 0..owners {
            let len = take_varint(&mut members)? as usize;
            let Some(owner) = members.split_off(..len) else { return Err(Fault::Damaged) };
            self.add_owner(owner);
        }
        let count = take_varint(&mut list)?.min(take_varint(&mut members)?);
        for _ in 0..count {
            let key = (take_varint(&mut members)? as u32, take_varint(&mut members)?);
            let owner = take_varint(&mut members)?;
            if owner >= owners {
                return Err(Fault::Damaged);
            }
            if take_is_some(&mut list)?
                && let Some(value) = take(&mut list)?
            {
                self.add_entry(ProcessTotal { key, owner: (first_owner + owner) as u32, value });
            }
        }
        Ok(())
    }
}
