//! Tables of checksummed rows.
//!
//! redb checks its own checksums only when it repairs a file. A damaged key can hide a row from a search, but a search
//! that goes astray ends beside that key, so every scan also verifies the row on each side of its range.

use std::collections::VecDeque;
use std::ops::Bound;

use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition, TableError, WriteTransaction};
use serde::de::DeserializeOwned;

use super::{distrusting, seal, unseal};
use crate::error::{Fault, Result};

type Bytes = &'static [u8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    Meta,
    Gpus,
    Memos,
    Hours,
    Days,
    Ledgers,
    Processes,
    Events,
    Episodes,
    Findings,
    FindingKeys,
    Slabs,
}

impl Table {
    pub const ALL: [Self; 12] = {
        use Table::*;
        [Meta, Gpus, Memos, Hours, Days, Ledgers, Processes, Events, Episodes, Findings, FindingKeys, Slabs]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Meta => "gpulore",
            Self::Gpus => "gpus",
            Self::Memos => "memos",
            Self::Hours => "hours",
            Self::Days => "days",
            Self::Ledgers => "ledgers",
            Self::Processes => "processes",
            Self::Events => "events",
            Self::Episodes => "episodes",
            Self::Findings => "findings",
            Self::FindingKeys => "finding_keys",
            Self::Slabs => "slabs",
        }
    }

    /// Whether a store may lack it, having been written before the table was added.
    fn is_optional(self) -> bool {
        matches!(self, Self::Findings | Self::FindingKeys)
    }

    pub fn definition(self) -> TableDefinition<'static, Bytes, Bytes> {
        TableDefinition::new(self.name())
    }
}

/// A row as it was found. A damaged one has no value, and its key may be wrong.
pub(crate) struct Row {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

impl Row {
    fn verify(key: &[u8], sealed: &[u8]) -> Self {
        Self { key: key.to_vec(), value: unseal(key, sealed).map(<[u8]>::to_vec) }
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(postcard::from_bytes(self.value.as_deref().ok_or(Fault::Damaged)?)?)
    }
}

/// What a read and a write transaction can both do.
pub(crate) trait Rows {
    /// Shows `read` the stored bytes, unverified, and returns whether there were any.
    fn with_value(&self, table: Table, key: &[u8], read: &mut dyn FnMut(&[u8])) -> Result<bool>;
    /// The row before `from`, and those from there on while `more` says so.
    fn walk(&self, table: Table, from: Bound<&[u8]>, more: &mut dyn FnMut(Row) -> bool) -> Result<Option<Row>>;
}

impl dyn Rows + '_ {
    pub fn get<T: DeserializeOwned>(&self, table: Table, key: &[u8]) -> Result<Option<T>> {
        let mut decoded = None;
        self.with_value(table, key, &mut |sealed| {
            decoded = Some(unseal(key, sealed).and_then(|value| postcard::from_bytes(value).ok()));
        })?;
        match decoded {
            Some(value) => value.map(Some).ok_or(Fault::Damaged),
            None if self.scan(table, key, Some(key)).next().transpose()?.is_some() => Err(Fault::Damaged),
            None => Ok(None),
        }
    }

    /// The rows from `from` up to `to`, and the damaged ones that touch that range.
    pub fn scan(&self, table: Table, from: &[u8], to: Option<&[u8]>) -> Scan<'_> {
        let (from, to) = (Some(Bound::Included(from.to_vec())), to.map(<[u8]>::to_vec));
        Scan { rows: self, table, from, to, batch: VecDeque::new() }
    }

    pub fn all(&self, table: Table) -> Scan<'_> {
        self.scan(table, &[], None)
    }

    /// The rows just before `key` and at or just after it. One on the wrong side counts as damaged.
    pub fn around(&self, table: Table, key: &[u8]) -> Result<[Option<Row>; 2]> {
        let mut after = None;
        let before = self.walk(table, Bound::Included(key), &mut |row| after.replace(row).is_some())?;
        let placed =
            |row: Row, is_before| Row { value: row.value.filter(|_| (*row.key < *key) == is_before), key: row.key };
        Ok([before.map(|row| placed(row, true)), after.map(|row| placed(row, false))])
    }
}

pub(crate) struct Scan<'a> {
    rows: &'a dyn Rows,
    table: Table,
    from: Option<Bound<Vec<u8>>>,
    to: Option<Vec<u8>>,
    batch: VecDeque<Row>,
}

impl Scan<'_> {
    const BATCH_ROWS: usize = 256;

    fn fill(&mut self, from: Bound<Vec<u8>>) -> Result<()> {
        let bound = from.as_ref().map(Vec::as_slice);
        let precedes = |key: &[u8]| match bound {
            Bound::Included(from) => key < from,
            Bound::Excluded(from) => key <= from,
            Bound::Unbounded => false,
        };
        let before = self.rows.walk(self.table, bound, &mut |mut row| {
            row.value = row.value.filter(|_| !precedes(&row.key));
            let is_intact = row.value.is_some();
            if is_intact && self.to.as_ref().is_some_and(|to| row.key >= *to) {
                return false;
            }
            if is_intact && self.batch.len() >= Self::BATCH_ROWS {
                self.from = Some(Bound::Excluded(row.key.clone()));
            }
            self.batch.push_back(row);
            self.from.is_none()
        })?;
        if let Some(row) = before.filter(|row| row.value.is_none() || !precedes(&row.key)) {
            self.batch.push_front(Row { value: None, ..row });
        }
        Ok(())
    }
}

impl Iterator for Scan<'_> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.batch.is_empty() {
            let from = self.from.take()?;
            match self.fill(from) {
                // A page that cannot be read ends the scan as one damaged row.
                Err(Fault::Damaged) => self.batch.push_back(Row { key: Vec::new(), value: None }),
                Err(fault) => return Some(Err(fault)),
                Ok(()) => {}
            }
        }
        self.batch.pop_front().map(Ok)
    }
}

/// Every table of a transaction, in the order of [`Table::ALL`].
pub(crate) struct Tables<T>(Vec<Option<T>>);

pub(crate) type ReadTables = Tables<ReadOnlyTable<Bytes, Bytes>>;
pub(crate) type WriteTables<'a> = Tables<redb::Table<'a, Bytes, Bytes>>;

impl ReadTables {
    pub fn open(transaction: &ReadTransaction) -> Result<Self> {
        let open = |table: Table| match transaction.open_table(table.definition()) {
            Err(TableError::TableDoesNotExist(_)) if table.is_optional() => Ok(None),
            opened => Ok(Some(opened?)),
        };
        Table::ALL.into_iter().map(open).collect::<Result<_>>().map(Self)
    }
}

impl<'a> WriteTables<'a> {
    pub fn create(transaction: &'a WriteTransaction) -> Result<Self> {
        let open = |table: Table| Ok(Some(transaction.open_table(table.definition())?));
        Table::ALL.into_iter().map(open).collect::<Result<_>>().map(Self)
    }

    fn table(&mut self, table: Table) -> Result<&mut redb::Table<'a, Bytes, Bytes>> {
        self.0[table as usize].as_mut().ok_or(Fault::Damaged)
    }

    pub fn put(&mut self, table: Table, key: &[u8], value: &[u8]) -> Result<()> {
        self.put_unsealed(table, key, &seal(key, value))
    }

    pub fn put_unsealed(&mut self, table: Table, key: &[u8], value: &[u8]) -> Result<()> {
        self.table(table)?.insert(key, value)?;
        Ok(())
    }

    pub fn remove(&mut self, table: Table, key: &[u8]) -> Result<()> {
        self.table(table)?.remove(key)?;
        Ok(())
    }
}

impl<T: ReadableTable<Bytes, Bytes>> Tables<T> {
    pub fn rows(&self) -> &dyn Rows {
        self
    }

    /// About how many bytes the pages in use take.
    pub fn used_bytes(&self) -> Result<u64> {
        const PAGE_BYTES: u64 = 4096;
        distrusting(|| {
            // Slabs are counted, not read. About one page in 40 of their table is a branch.
            let mut pages = self.0[Table::Slabs as usize].as_ref().ok_or(Fault::Damaged)?.len()? * 41 / 40;
            for table in self.0[..Table::Slabs as usize].iter().flatten() {
                let stats = table.stats()?;
                pages += stats.leaf_pages() + stats.branch_pages();
            }
            Ok(pages * PAGE_BYTES)
        })
    }

    pub fn copy_to(&self, copy: &mut WriteTables) -> Result<()> {
        for table in Table::ALL {
            let Some(rows) = &self.0[table as usize] else { continue };
            for entry in rows.range(..)? {
                let (key, value) = entry?;
                copy.put_unsealed(table, key.value(), value.value())?;
            }
        }
        Ok(())
    }
}

impl<T: ReadableTable<Bytes, Bytes>> Rows for Tables<T> {
    fn with_value(&self, table: Table, key: &[u8], read: &mut dyn FnMut(&[u8])) -> Result<bool> {
        let Some(table) = &self.0[table as usize] else { return Ok(false) };
        distrusting(|| Ok(table.get(key)?.map(|value| read(value.value())).is_some()))
    }

    fn walk(&self, table: Table, from: Bound<&[u8]>, more: &mut dyn FnMut(Row) -> bool) -> Result<Option<Row>> {
        let Some(table) = &self.0[table as usize] else { return Ok(None) };
        distrusting(|| {
            let mut cursor = table.lower_bound(from)?;
            let before = cursor.peek_prev()?.map(|(key, value)| Row::verify(key.value(), value.value()));
            while let Some((key, value)) = cursor.next()? {
                if !more(Row::verify(key.value(), value.value())) {
                    break;
                }
            }
            Ok(before)
        })
    }
}

impl Rows for &dyn Rows {
    fn with_value(&self, table: Table, key: &[u8], read: &mut dyn FnMut(&[u8])) -> Result<bool> {
        (**self).with_value(table, key, read)
    }

    fn walk(&self, table: Table, from: Bound<&[u8]>, more: &mut dyn FnMut(Row) -> bool) -> Result<Option<Row>> {
        (**self).walk(table, from, more)
    }
}
