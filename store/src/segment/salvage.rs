//! All that is readable in a main file, whatever state it is in.
//!
//! A row is read through redb where its table leads to it. Where that way is damaged, the file's pages are searched,
//! and the newest version that passes its checksum is taken. An hour whose row is gone is found by its own header.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};

use redb::StorageBackend;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::to_bytes;
use crate::error::{Result, intact};
use crate::file::carve::{CarvedEntry, carve, read_padded};
use crate::file::database::MAIN_FILE;
use crate::file::disk::Disk;
use crate::file::meta::{META_KEYS, Meta};
use crate::file::rows::{ReadTables, Row, Rows, Table};
use crate::file::slabs::{Bundle, SlabKey, Stream, as_slab};
use crate::file::verified;
use crate::progress::Progress;
use crate::segment::accounts::AccountRow;
use crate::segment::events::EventRow;
use crate::segment::findings::FindingRow;
use crate::segment::inventory::GpuRow;
use crate::segment::raw::HourHeader;
use crate::segment::schema::{DayRow, HourRow, LedgerRow, MemoRow, parse_period_key, period_key};

/// Orders the versions of one row.
type Version = (i64, u64);
type KeyedRows = BTreeMap<Vec<u8>, Vec<u8>>;
type NewestRows = BTreeMap<Vec<u8>, (Version, Vec<u8>)>;

pub(crate) struct Salvage<'a> {
    /// `None` if redb cannot open the file.
    tables: Option<ReadTables>,
    whole: BTreeSet<Table>,
    file: Option<Box<dyn StorageBackend>>,
    /// Searching reads the whole file, so it waits until something is missing.
    carved: OnceCell<Carved>,
    pub progress: &'a dyn Fn(Progress),
}

#[derive(Default)]
struct Carved {
    rows: BTreeMap<Table, NewestRows>,
    /// Where the value of each lies in the file.
    slabs: BTreeMap<SlabKey, Range<u64>>,
}

impl Carved {
    fn offer(&mut self, table: Table, key: &[u8], version: Version, value: &[u8]) {
        let rows = self.rows.entry(table).or_default();
        if rows.get(key).is_none_or(|(known, _)| *known < version) {
            rows.insert(key.to_vec(), (version, value.to_vec()));
        }
    }
}

struct CarvedSlabs<'a> {
    file: &'a dyn StorageBackend,
    places: &'a BTreeMap<SlabKey, Range<u64>>,
}

impl Rows for CarvedSlabs<'_> {
    fn with_value(&self, _: Table, key: &[u8], read: &mut dyn FnMut(&[u8])) -> Result<bool> {
        let Some(place) = self.places.get(key) else { return Ok(false) };
        read(&read_padded(self.file, place.start, (place.end - place.start) as usize)?);
        Ok(true)
    }

    fn walk(&self, _: Table, _: Bound<&[u8]>, _: &mut dyn FnMut(Row) -> bool) -> Result<Option<Row>> {
        Ok(None)
    }
}

impl<'a> Salvage<'a> {
    pub fn new(disk: &dyn Disk, tables: Option<ReadTables>, progress: &'a dyn Fn(Progress)) -> Result<Self> {
        let whole = tables.as_ref().map(ReadTables::whole_tables).transpose()?.unwrap_or_default();
        Ok(Self { tables, whole, file: disk.peek(MAIN_FILE)?, carved: OnceCell::new(), progress })
    }

    pub fn is_whole(&self, table: Table) -> bool {
        self.whole.contains(&table)
    }

    /// How many rows a table says that it has.
    pub fn row_count(&self, table: Table) -> Option<u64> {
        self.tables.as_ref()?.row_count(table).ok()
    }

    /// Shows `visit` the key and value of each row, in order.
    pub fn each_row(&self, table: Table, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let mut found = KeyedRows::new();
        for row in self.tables.iter().flat_map(|tables| tables.rows().all(table)) {
            let Row { key, value: Some(value) } = row? else { continue };
            if self.is_whole(table) {
                visit(&key, &value)?;
            } else if recognize(&key, &value).is_some_and(|(own, _)| own == table) {
                found.insert(key, value);
            }
        }
        if self.is_whole(table) {
            return Ok(());
        }
        for (key, (_, carved)) in self.carved()?.rows.get(&table).into_iter().flatten() {
            let listed = self.tables.as_ref().map(|tables| intact(tables.rows().get_bytes(table, key))).transpose()?;
            // A row that an undamaged part of the table lacks has been removed.
            if let Some(value) = listed.flatten().unwrap_or_else(|| Some(carved.clone())) {
                found.entry(key.clone()).or_insert(value);
            }
        }
        found.iter().try_for_each(|(key, value)| visit(key, value))
    }

    pub fn meta(&self) -> Result<Option<Meta>> {
        let mut found = Vec::new();
        self.each_row(Table::Meta, |_, value| Meta::decode(value).map(|meta| found.push(meta)))?;
        Ok(found.into_iter().max_by_key(|meta| meta.commit))
    }

    /// `None` if it is lost.
    pub fn part(&self, bundle: &Bundle, tag: u16) -> Result<Option<Vec<u8>>> {
        if let Some(tables) = &self.tables
            && let Some(bytes) = intact(bundle.read(tables.rows(), tag))?
        {
            return Ok(Some(bytes));
        }
        let Some(file) = self.file.as_deref() else { return Ok(None) };
        intact(bundle.read(&CarvedSlabs { file, places: &self.carved()?.slabs }, tag))
    }

    fn carved(&self) -> Result<&Carved> {
        match self.carved.get() {
            Some(carved) => Ok(carved),
            None => self.search().map(|carved| self.carved.get_or_init(|| carved)),
        }
    }

    fn search(&self) -> Result<Carved> {
        let mut carved = Carved::default();
        let Some(file) = self.file.as_deref() else { return Ok(carved) };
        carve(file, None, self.progress, |CarvedEntry { key, value, offset }| {
            if let Some(value) = verified(key, value) {
                let wanted = recognize(key, value).filter(|(table, _)| !self.is_whole(*table));
                wanted.into_iter().for_each(|(table, version)| carved.offer(table, key, version, value));
            } else if let Some(key) = as_slab(key, value) {
                // A commit may write a stream's last slab before it is full, and again later.
                let place = carved.slabs.entry(key).or_insert(0..0);
                if place.end - place.start < value.len() as u64 {
                    *place = offset..offset + value.len() as u64;
                }
            }
        })?;
        if !self.is_whole(Table::Hours) {
            let slabs = CarvedSlabs { file, places: &carved.slabs };
            for (header, chunks) in Bundle::find_by_headers(&slabs, Stream::Raw, carved.slabs.keys())? {
                let Ok(HourHeader { gpu, hour, stored_at, extras }) = postcard::from_bytes(&header) else { continue };
                let version = (chunks.commit().into(), 0);
                carved.offer(
                    Table::Hours,
                    &period_key(gpu, hour),
                    version,
                    &to_bytes(&HourRow { stored_at, chunks, extras }),
                );
            }
        }
        Ok(carved)
    }
}

/// A `T`, if `value` is exactly one. A row of format 1 lacks the last byte, which says that there are no extras.
fn exactly<T: Serialize + DeserializeOwned>(value: &[u8]) -> Option<T> {
    let decoded = postcard::from_bytes(value).ok()?;
    matches!(to_bytes(&decoded).strip_prefix(value)?, [] | [0]).then_some(decoded)
}

/// The table of a row that has passed its checksum, and the row's version. Process rows and digests are not looked for, since the
/// ledgers have all that they say.
fn recognize(key: &[u8], value: &[u8]) -> Option<(Table, Version)> {
    let meta = || {
        let commit = Meta::decode(META_KEYS.contains(&key).then_some(value)?).map_or(u32::MAX, |meta| meta.commit);
        Some((Table::Meta, (commit.into(), 0)))
    };
    let gpu = || Some((Table::Gpus, (0, exactly::<GpuRow>(value).filter(|_| key.len() == 4)?.revision)));
    let period = || {
        parse_period_key(key).ok()?;
        if let Some(row) = exactly::<HourRow>(value).filter(|row| row.chunks.is_in(Stream::Raw)) {
            Some((Table::Hours, (row.chunks.commit().into(), 0)))
        } else if let Some(row) = exactly::<DayRow>(value) {
            Some((Table::Days, (row.summaries.commit().into(), row.expired.count_ones().into())))
        } else {
            let row = exactly::<LedgerRow>(value)?;
            let total = row.total.into_iter().flatten().fold(0, u64::saturating_add);
            Some((Table::Ledgers, (row.processes.commit().into(), total)))
        }
    };
    let event = || {
        let row = exactly::<EventRow>(value).filter(|row| row.key() == key)?;
        Some((row.table(), row.version()))
    };
    let finding = || Some((Table::Findings, exactly::<FindingRow>(value).filter(|row| row.key() == key)?.version()));
    let account = || Some((Table::Accounts, exactly::<AccountRow>(value).filter(|row| row.key() == key)?.version()));
    let memo =
        || Some((Table::Memos, (exactly::<MemoRow>(value).filter(|_| str::from_utf8(key).is_ok())?.stored_at(), 0)));
    meta().or_else(event).or_else(finding).or_else(account).or_else(gpu).or_else(period).or_else(memo)
}
