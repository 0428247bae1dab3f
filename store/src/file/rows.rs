//! Tables of checksummed rows.
//!
//! redb checks its own checksums only when it repairs a file. A damaged key can hide a row from a search, but a search
//! that goes astray ends beside that key, so every scan also verifies the row on each side of its range.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Bound;

use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, TableDefinition, TableError, WriteTransaction};
use serde::de::DeserializeOwned;

use crate::error::{Fault, Result, intact};
use crate::file::{PAGE_BYTES, checksummed, distrusting, verified};

type Bytes = &'static [u8];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    /// Second copies of the rows of `Meta` and `Gpus`, without which nothing else makes sense.
    Spares,
    Accounts,
    Digests,
    Slabs,
}

impl Table {
    pub const ALL: [Self; 15] = {
        use Table::*;
        [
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
            Spares,
            Accounts,
            Digests,
            Slabs,
        ]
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
            Self::Spares => "spares",
            Self::Accounts => "accounts",
            Self::Digests => "digests",
            Self::Slabs => "slabs",
        }
    }

    /// Those that format 1 lacks, in the order in which they came. A store has those that its last writer knew.
    const ADDED: [Self; 5] = [Self::Findings, Self::FindingKeys, Self::Spares, Self::Accounts, Self::Digests];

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
    fn verify(key: &[u8], stored: &[u8]) -> Self {
        Self { key: key.to_vec(), value: verified(key, stored).map(<[u8]>::to_vec) }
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
        self.get_with(table, key, |value| postcard::from_bytes(value).ok())
    }

    pub fn get_bytes(&self, table: Table, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.get_with(table, key, |value| Some(value.to_vec()))
    }

    /// `None` also for a row that is damaged.
    pub fn get_intact<T: DeserializeOwned>(&self, table: Table, key: &[u8]) -> Result<Option<T>> {
        Ok(intact(self.get(table, key))?.flatten())
    }

    fn get_with<T>(&self, table: Table, key: &[u8], decode: impl Fn(&[u8]) -> Option<T>) -> Result<Option<T>> {
        let mut decoded = None;
        self.with_value(table, key, &mut |stored| decoded = Some(verified(key, stored).and_then(&decode)))?;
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
            Err(TableError::TableDoesNotExist(_)) if Table::ADDED.contains(&table) => Ok(None),
            opened => Ok(Some(opened?)),
        };
        let tables: Vec<_> = Table::ALL.into_iter().map(open).collect::<Result<_>>()?;
        // One that is missing before a later one has had its name damaged.
        let is_missing = Table::ADDED.map(|table| tables[table as usize].is_none());
        if is_missing.is_sorted() { Ok(Self(tables)) } else { Err(Fault::Damaged) }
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
        self.put_bare(table, key, &checksummed(key, value))
    }

    pub fn put_bare(&mut self, table: Table, key: &[u8], value: &[u8]) -> Result<()> {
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
        distrusting(|| {
            // Slabs are counted, not read. About one page in 40 of their table is a branch.
            let mut pages = self.0[Table::Slabs as usize].as_ref().ok_or(Fault::Damaged)?.len()? * 41 / 40;
            for table in self.0[..Table::Slabs as usize].iter().flatten() {
                let stats = table.stats()?;
                pages += stats.leaf_pages() + stats.branch_pages();
            }
            Ok(pages.saturating_mul(PAGE_BYTES as u64))
        })
    }

    pub fn row_count(&self, table: Table) -> Result<u64> {
        distrusting(|| Ok(self.0[table as usize].as_ref().map(|rows| rows.len()).transpose()?.unwrap_or(0)))
    }

    /// The tables that have as many rows as they say, all intact. Slabs are verified part by part instead.
    pub fn whole_tables(&self) -> Result<BTreeSet<Table>> {
        let mut whole = BTreeSet::from([Table::Slabs]);
        for table in Table::ALL.into_iter().filter(|&table| table != Table::Slabs) {
            let count_intact =
                |count: Option<u64>, row: Result<Row>| Ok::<_, Fault>(row?.value.and(count).map(|count| count + 1));
            let count = self.rows().all(table).try_fold(Some(0), count_intact)?;
            if count.is_some() && count == intact(self.row_count(table))? {
                whole.insert(table);
            }
        }
        Ok(whole)
    }

    pub fn are_whole(&self) -> Result<bool> {
        Ok(self.whole_tables()?.len() == Table::ALL.len())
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
            // A page whose count of rows is damaged to 0 would pass for an empty table.
            if before.is_none() && cursor.peek_next()?.is_none() && table.len()? > 0 {
                return Err(Fault::Damaged);
            }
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
