//! The process lists of one GPU in one hour. Their times and lengths are the `process_count` series.

use std::collections::HashMap;
use std::sync::Arc;

use gpulore_model::{Process, ProcessSample};
use serde::{Deserialize, Serialize};

use crate::codec::chunk::{Arrival, Chunk, Neighbours};
use crate::codec::integers::Column;
use crate::codec::owner::{Member, Owner, StoredMembers, decode_members, encode_members};
use crate::codec::{integers, to_bytes};
use crate::error::{Fault, Result};

/// One process in one list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ListRow {
    pub member: u32,
    pub memory_mib: Option<u32>,
    pub sm_percent: Option<u8>,
}

impl ListRow {
    fn from_columns([member, memory, sm]: &[Vec<i64>; 3], members: usize) -> Result<Vec<Self>> {
        if member.iter().any(|&member| member as usize >= members) {
            return Err(Fault::Damaged);
        }
        let row = |((&member, &memory), &sm): ((&i64, &i64), &i64)| Self {
            member: member as u32,
            memory_mib: memory.try_into().ok(),
            sm_percent: sm.try_into().ok(),
        };
        Ok(member.iter().zip(memory).zip(sm).map(row).collect())
    }

    pub fn sample(self, Member { key, owner }: &Member) -> ProcessSample {
        ProcessSample {
            process: Arc::new(owner.process(*key)),
            memory_mib: self.memory_mib,
            sm_percent: self.sm_percent,
        }
    }

    fn numbers(self) -> [i64; 3] {
        [self.member.into(), self.memory_mib.map_or(-1, i64::from), self.sm_percent.map_or(-1, i64::from)]
    }
}

/// The latest numbers at each position of a list. Rows are stored as their differences from these, mostly 0.
#[derive(Clone, Debug, Default)]
struct Positions(Vec<[i64; 3]>);

impl Positions {
    fn at(&mut self, position: usize) -> &mut [i64; 3] {
        if position == self.0.len() {
            self.0.push([0; 3]);
        }
        &mut self.0[position]
    }

    fn differences(&mut self, position: usize, row: ListRow) -> [i64; 3] {
        let numbers = row.numbers();
        let before = std::mem::replace(self.at(position), numbers);
        std::array::from_fn(|column| numbers[column] - before[column])
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Lists {
    /// When each list was read, and how long it is.
    pub counts: Chunk,
    pub members: Vec<Member>,
    /// When each member was first and last listed, once the lists are in order.
    pub lifetimes: Vec<(i64, i64)>,
    rows: Vec<ListRow>,
    /// Where each list ends in `rows`.
    ends: Vec<u32>,
}

impl Lists {
    pub fn list(&self, index: usize) -> &[ListRow] {
        let end = self.ends[index] as usize;
        &self.rows[end - self.counts.values[index] as usize..end]
    }

    pub fn size(&self) -> usize {
        self.rows.len() * size_of::<ListRow>() + self.members.len() * 64 + self.ends.len() * 28
    }

    fn with_lifetimes(mut self) -> Self {
        let mut lifetimes = vec![(i64::MAX, i64::MIN); self.members.len()];
        for (index, &at) in self.counts.times.at.iter().enumerate() {
            for row in self.list(index) {
                let (first, last) = &mut lifetimes[row.member as usize];
                (*first, *last) = (at.min(*first), at);
            }
        }
        self.lifetimes = lifetimes;
        self
    }

    pub fn append(&mut self, other: Self) {
        let (members, rows) = (self.members.len() as u32, self.rows.len() as u32);
        self.rows.extend(other.rows.iter().map(|row| ListRow { member: row.member + members, ..*row }));
        self.ends.extend(other.ends.iter().map(|end| end + rows));
        self.members.extend(other.members);
        self.counts.append(other.counts);
    }

    /// These lists and those of `new` that [`Chunk::admit`] lets in.
    pub fn joined(mut self, new: Self, neighbours: Neighbours, arrival: Arrival) -> Self {
        let stored = self.counts.len();
        self.append(new);
        self.pick(&self.counts.admit(stored, neighbours, arrival).unwrap_or_else(|| (0..self.counts.len()).collect()))
    }

    /// The lists at `indices`, with one member for each process in them.
    fn pick(&self, indices: &[usize]) -> Self {
        let mut picked = Self { counts: self.counts.pick(indices), ..Self::default() };
        let (mut renumbered, mut by_key) = (vec![None; self.members.len()], HashMap::new());
        for &index in indices {
            let start = picked.rows.len();
            for row in self.list(index) {
                let member = *renumbered[row.member as usize].get_or_insert_with(|| {
                    let member = &self.members[row.member as usize];
                    let number = *by_key.entry(member.key).or_insert(picked.members.len());
                    match picked.members.get_mut(number) {
                        Some(known) => known.owner.update(&member.owner),
                        None => picked.members.push(member.clone()),
                    }
                    number as u32
                });
                picked.rows.push(ListRow { member, ..*row });
            }
            // The long-lived keep their positions, whatever comes and goes.
            picked.rows[start..].sort_unstable_by_key(|row| row.member);
            picked.ends.push(picked.rows.len() as u32);
        }
        picked.with_lifetimes()
    }

    pub fn encode(&self) -> Vec<u8> {
        let (mut positions, mut columns) = (Positions::default(), <[Vec<i64>; 3]>::default());
        for (position, row) in (0..self.ends.len()).flat_map(|index| self.list(index).iter().enumerate()) {
            let differences = positions.differences(position, *row);
            columns.iter_mut().zip(differences).for_each(|(column, difference)| column.push(difference));
        }
        to_bytes(&(encode_members(self.members.iter()), columns.map(|column| integers::encode(&column))))
    }

    pub fn decode(counts: Chunk, bytes: &[u8]) -> Result<Self> {
        let (members, [member, memory, sm]): (&[u8], [&[u8]; 3]) = postcard::from_bytes(bytes)?;
        let columns = [integers::decode(member)?, integers::decode(memory)?, integers::decode(sm)?];
        Self::from_differences(counts, decode_members(members)?, columns).map(Self::with_lifetimes)
    }

    /// The list at `index` alone, which is far less work, and less again without the SM shares.
    pub fn decode_one(counts: &[i64], bytes: &[u8], index: usize, with_sm: bool) -> Result<Vec<ProcessSample>> {
        let (members, [member, memory, sm]): (&[u8], [&[u8]; 3]) = postcard::from_bytes(bytes)?;
        let (counts, count) = (&counts[..=index], counts[index] as usize);
        if count == 0 {
            return Ok(Vec::new());
        }
        let total = counts.iter().sum::<i64>() as usize;
        let last_list = |bytes| {
            let mut numbers = undo_differences(counts, integers::decode_first(bytes, total)?)?;
            Ok::<_, Fault>(numbers.split_off(total - count))
        };
        let columns = [last_list(member)?, last_list(memory)?, if with_sm { last_list(sm)? } else { vec![-1; count] }];
        let (owners, members): StoredMembers = postcard::from_bytes(members)?;
        let sample = |row: ListRow| {
            let (pid, incarnation, owner) = members[row.member as usize];
            let owner = Owner::from_bytes(owners.get(owner as usize).ok_or(Fault::Damaged)?);
            Ok(row.sample(&Member { key: (pid, incarnation), owner }))
        };
        ListRow::from_columns(&columns, members.len())?.into_iter().map(sample).collect()
    }

    fn from_differences(counts: Chunk, members: Vec<Member>, columns: [Vec<i64>; 3]) -> Result<Self> {
        let [member, memory, sm] = columns.map(|column| undo_differences(&counts.values, column));
        let rows = ListRow::from_columns(&[member?, memory?, sm?], members.len())?;
        let mut ends: Vec<_> = counts.values.iter().map(|&count| count as u32).collect();
        (1..ends.len()).for_each(|list| ends[list] += ends[list - 1]);
        Ok(Self { counts, members, rows, ends, lifetimes: Vec::new() })
    }
}

/// Turns one column of the differences from [`Positions`] into the numbers themselves.
fn undo_differences(counts: &[i64], mut column: Vec<i64>) -> Result<Vec<i64>> {
    if counts.iter().sum::<i64>() != column.len() as i64 {
        return Err(Fault::Damaged);
    }
    let (mut latest, mut left) = (Vec::new(), column.as_mut_slice());
    // Lists of one length follow each other for long, and each position of those is one quick sum.
    for alike in counts.chunk_by(|a, b| a == b) {
        let count = alike[0] as usize;
        let Some(lists) = left.split_off_mut(..count * alike.len()) else { return Err(Fault::Damaged) };
        latest.resize(latest.len().max(count), 0);
        for (position, latest) in latest[..count].iter_mut().enumerate() {
            let mut sum = *latest;
            for list in lists.chunks_exact_mut(count) {
                sum += list[position];
                list[position] = sum;
            }
            *latest = sum;
        }
    }
    Ok(column)
}

/// Lists as they arrive. Of a process that has gone, only its [`Member`] is left.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ListLog {
    members: Vec<Member>,
    columns: [Column; 3],
    #[serde(skip)]
    pub rows: u32,
    #[serde(skip)]
    positions: Positions,
    /// The latest list, in the order of its keys, with each process's member.
    #[serde(skip)]
    living: Vec<(Arc<Process>, u32)>,
}

impl ListLog {
    /// Returns how many rows the list has, counting each process once.
    pub fn push(&mut self, list: &[ProcessSample]) -> usize {
        let key = |process: &Process| (process.pid, process.incarnation);
        let mut list: Vec<&ProcessSample> = list.iter().collect();
        list.sort_by_key(|sample| key(&sample.process));
        list.dedup_by_key(|sample| key(&sample.process));
        let before = std::mem::take(&mut self.living);
        for (position, &ProcessSample { ref process, memory_mib, sm_percent }) in list.iter().copied().enumerate() {
            let known = before.binary_search_by_key(&key(process), |(known, _)| key(known)).ok();
            let member = match known.map(|known| &before[known]) {
                Some((known, member)) if known == process => *member,
                _ => self.enrol(Member { key: key(process), owner: Owner::of(process) }),
            };
            self.living.push((process.clone(), member));
            let differences = self.positions.differences(position, ListRow { member, memory_mib, sm_percent });
            self.columns.iter_mut().zip(differences).for_each(|(column, difference)| column.push(difference));
        }
        self.rows = self.rows.saturating_add(list.len() as u32);
        list.len()
    }

    fn enrol(&mut self, mut member: Member) -> u32 {
        // Processes that come by the thousand come from a few owners.
        const RECENT: usize = 16;
        if let Some(alike) = self.members.iter().rev().take(RECENT).find(|other| other.owner == member.owner) {
            member.owner = alike.owner.clone();
        }
        self.members.push(member);
        self.members.len() as u32 - 1
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        self.members.len() * 160 + self.living.len() * 400 + self.columns.iter().map(Column::size).sum::<usize>()
    }

    /// In the order of arrival. A process may be several members.
    pub fn lists(&self, counts: Chunk) -> Result<Lists> {
        let total = counts.values.iter().sum::<i64>() as usize;
        let [member, memory, sm] = &self.columns;
        let columns = [member.numbers(total)?, memory.numbers(total)?, sm.numbers(total)?];
        Lists::from_differences(counts, self.members.clone(), columns)
    }
}
