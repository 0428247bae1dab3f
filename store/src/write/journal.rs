//! What has been recorded but not sealed, in a small file of its own: a commit to the main file writes far more.

use std::collections::BTreeMap;
use std::sync::Arc;

use redb::{Builder, Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use crate::error::{Fault, Result};
use crate::events::EventRow;
use crate::extras::Extras;
use crate::file::disk::{Disk, open_untouched};
use crate::file::{distrusting, to_bytes};
use crate::findings::{FindingRow, FindingRows};
use crate::inventory::GpuRow;
use crate::read::view::Drafts;
use crate::schema::AgeMark;

pub(crate) const JOURNAL_FILE: &str = "gpulore.journal";
/// Where a journal that cannot be used is moved to, in place of being destroyed.
pub(crate) const REJECTED_FILE: &str = "gpulore.journal.rejected";
/// A new journal gets its first entry under this name, so that a crash cannot leave half of one.
const NEW_FILE: &str = "gpulore.journal.new";
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");

const EVENTS_TAG: u8 = 0;
const FINDINGS_TAG: u8 = 1;

/// One flush.
#[derive(Debug, Default)]
pub(crate) struct Entry {
    pub store_id: u64,
    pub age: AgeMark,
    pub gpus: Vec<(u32, GpuRow)>,
    pub drafts: Drafts,
    pub events: Vec<EventRow>,
    pub findings: FindingRows,
    pub memos: BTreeMap<String, String>,
}

/// An entry's bytes. Format 2 has its events among the extras.
type Stored = (u64, AgeMark, Vec<(u32, GpuRow)>, Drafts, Vec<EventRow<()>>, BTreeMap<String, String>, Extras);

impl Entry {
    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty()
            && self.drafts.is_empty()
            && self.events.is_empty()
            && self.findings.is_empty()
            && self.memos.is_empty()
    }

    fn encode(&self) -> Result<Vec<u8>> {
        let mut extras = Extras::default();
        extras.set(EVENTS_TAG, Some(&self.events).filter(|events| !events.is_empty()));
        extras.set(FINDINGS_TAG, (!self.findings.is_empty()).then(|| self.findings.values().collect::<Vec<_>>()));
        let no_events: &[EventRow<()>] = &[];
        let stored = (self.store_id, self.age, &self.gpus, &self.drafts, no_events, &self.memos, extras);
        let mut compressor = zstd::bulk::Compressor::new(1)?;
        compressor.include_checksum(true)?;
        Ok(compressor.compress(&to_bytes(&stored))?)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let len = zstd::zstd_safe::get_frame_content_size(bytes).ok().flatten().filter(|&len| len < 1 << 30);
        let bytes = len.and_then(|len| zstd::bulk::decompress(bytes, len as usize).ok()).ok_or(Fault::Damaged)?;
        let (store_id, age, gpus, drafts, old_events, memos, extras): Stored = postcard::from_bytes(&bytes)?;
        let mut events: Vec<EventRow> = extras.get(EVENTS_TAG).unwrap_or_default();
        for row in old_events {
            events.push(postcard::from_bytes(&to_bytes(&row))?);
        }
        let findings: Vec<Arc<FindingRow>> = extras.get(FINDINGS_TAG).unwrap_or_default();
        let findings = findings.into_iter().map(|row| (row.id.clone(), row)).collect();
        Ok(Self { store_id, age, gpus, drafts, events, findings, memos })
    }
}

fn builder() -> Builder {
    let mut builder = Builder::new();
    builder.set_cache_size(128 << 10);
    builder
}

pub(crate) struct Journal {
    disk: Arc<dyn Disk>,
    /// The file and the number of its next entry, once this run has written one.
    open: Option<(Database, u64)>,
    /// The directory may be another process's by now.
    is_finished: bool,
}

impl Journal {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, open: None, is_finished: false }
    }

    /// Shows `take` every entry, oldest first. `Foreign` if it belongs to another store.
    pub fn replay(&self, store_id: u64, mut take: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        let Some(database) = open_untouched(&*self.disk, JOURNAL_FILE, &builder()).map_err(|fault| match fault {
            Fault::Foreign => Fault::Damaged,
            other => other,
        })?
        else {
            return Ok(());
        };
        distrusting(move || {
            let table = match database.database()?.begin_read()?.open_table(ENTRIES) {
                Err(TableError::Storage(error)) => return Err(error.into()),
                table => table?,
            };
            let mut outcome = Ok(());
            for (expected, found) in (0..).zip(table.range(..)?) {
                let (number, bytes) = found?;
                match Entry::decode(bytes.value()) {
                    Ok(entry) if entry.store_id != store_id => return Err(Fault::Foreign),
                    Ok(entry) if number.value() == expected => take(entry)?,
                    _ => outcome = Err(Fault::Damaged),
                }
            }
            outcome
        })
    }

    /// Whether an entry can be added. If not, the next one has to hold everything.
    pub fn is_open(&self) -> bool {
        // Where no hour is ever sealed, as without a driver, nothing else would end its growth.
        const MOST_ENTRIES: u64 = 10_000;
        self.open.as_ref().is_some_and(|(_, entries)| *entries < MOST_ENTRIES)
    }

    pub fn append(&mut self, entry: &Entry) -> Result<()> {
        let (database, number) = self.open.take().ok_or(Fault::Closed)?;
        put(&database, number, entry)?;
        self.open = Some((database, number + 1));
        Ok(())
    }

    /// Replaces the journal with one of a single entry.
    pub fn restart(&mut self, entry: &Entry) -> Result<()> {
        self.let_go()?;
        self.disk.remove(NEW_FILE)?;
        let database = self.disk.open(NEW_FILE, &builder())?;
        put(&database, 0, entry)?;
        self.disk.rename(NEW_FILE, JOURNAL_FILE)?;
        self.open = Some((database, 1));
        Ok(())
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    /// Closes it for good.
    pub fn finish(&mut self) {
        (self.open, self.is_finished) = (None, true);
    }

    fn let_go(&mut self) -> Result<()> {
        self.close();
        if self.is_finished { Err(Fault::Closed) } else { Ok(()) }
    }

    pub fn remove(&mut self) -> Result<()> {
        self.let_go()?;
        // Looking first lets a store on a read-only file system close cleanly.
        for name in [NEW_FILE, JOURNAL_FILE] {
            if self.disk.peek(name)?.is_some() {
                self.disk.remove(name)?;
            }
        }
        Ok(())
    }
}

fn put(database: &Database, number: u64, entry: &Entry) -> Result<()> {
    let bytes = entry.encode()?;
    distrusting(|| {
        let transaction = database.begin_write()?;
        transaction.open_table(ENTRIES)?.insert(number, bytes.as_slice())?;
        Ok(transaction.commit()?)
    })
}
