//! What has been recorded but not sealed, in a small file of its own: a commit to the main file writes far more.
//!
//! Each flush appends an entry. After a seal the journal starts afresh, with one entry for all that is still open.

use std::collections::BTreeMap;
use std::sync::Arc;

use redb::{Builder, Database, ReadableDatabase, ReadableTable, TableDefinition};

use crate::age::{Age, AgeMark};
use crate::codec::buffer::Buffers;
use crate::codec::extras::Extras;
use crate::codec::to_bytes;
use crate::error::{Fault, Result, intact};
use crate::file::carve::{CarvedEntry, carve};
use crate::file::disk::{Disk, FileId, free_name, open_untouched};
use crate::file::distrusting;
use crate::segment::accounts::{AccountRow, AccountRows};
use crate::segment::events::EventRow;
use crate::segment::findings::{FindingRow, FindingRows};
use crate::segment::inventory::GpuRow;

pub(crate) const JOURNAL_FILE: &str = "gpulore.journal";
/// Where a journal that cannot be used is moved to, in place of being destroyed.
const REJECTED_FILE: &str = "gpulore.journal.rejected";
/// A new journal gets its first entry under this name, so that a crash cannot leave half of one.
const NEW_FILE: &str = "gpulore.journal.new";
const ENTRIES: TableDefinition<u64, &[u8]> = TableDefinition::new("entries");
/// Where no hour is ever sealed, as without a driver, nothing else would end its growth.
const MOST_ENTRIES: u64 = 10_000;

const EVENTS_TAG: u8 = 0;
const FINDINGS_TAG: u8 = 1;
const CLOCK_TAG: u8 = 2;
const GPUS_TAG: u8 = 3;
const ACCOUNTS_TAG: u8 = 4;

/// One flush.
#[derive(Debug, Default)]
pub(crate) struct JournalEntry {
    pub store_id: u64,
    pub age: Age,
    pub gpus: Vec<(u32, GpuRow)>,
    pub buffers: Buffers,
    pub events: Vec<EventRow>,
    pub findings: FindingRows,
    pub accounts: AccountRows,
    pub memos: BTreeMap<String, String>,
}

/// An entry's bytes. Format 2 has its GPUs and events among the extras.
type Stored = (u64, AgeMark, Vec<(u32, GpuRow<()>)>, Buffers, Vec<EventRow<()>>, BTreeMap<String, String>, Extras);

impl JournalEntry {
    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty()
            && self.buffers.is_empty()
            && self.events.is_empty()
            && self.findings.is_empty()
            && self.accounts.is_empty()
            && self.memos.is_empty()
    }

    fn encode(&self) -> Result<Vec<u8>> {
        let mut extras = Extras::default();
        extras.set(EVENTS_TAG, Some(&self.events).filter(|events| !events.is_empty()));
        extras.set(FINDINGS_TAG, (!self.findings.is_empty()).then(|| self.findings.values().collect::<Vec<_>>()));
        extras.set(CLOCK_TAG, Some(&self.age.clock));
        extras.set(GPUS_TAG, Some(&self.gpus).filter(|gpus| !gpus.is_empty()));
        extras.set(ACCOUNTS_TAG, (!self.accounts.is_empty()).then(|| self.accounts.values().collect::<Vec<_>>()));
        let no_gpus: &[(u32, GpuRow<()>)] = &[];
        let no_events: &[EventRow<()>] = &[];
        let stored = (self.store_id, self.age.mark, no_gpus, &self.buffers, no_events, &self.memos, extras);
        let mut compressor = zstd::bulk::Compressor::new(1)?;
        compressor.include_checksum(true)?;
        Ok(compressor.compress(&to_bytes(&stored))?)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let len = zstd::zstd_safe::get_frame_content_size(bytes).ok().flatten().filter(|&len| len < 1 << 30);
        let bytes = len.and_then(|len| zstd::bulk::decompress(bytes, len as usize).ok()).ok_or(Fault::Damaged)?;
        let (store_id, mark, old_gpus, buffers, old_events, memos, extras): Stored = postcard::from_bytes(&bytes)?;
        let mut gpus: Vec<(u32, GpuRow)> = extras.get(GPUS_TAG).unwrap_or_default();
        for row in old_gpus {
            gpus.push(postcard::from_bytes(&to_bytes(&row))?);
        }
        let accounts: Vec<Arc<AccountRow>> = extras.get(ACCOUNTS_TAG).unwrap_or_default();
        let accounts = accounts.into_iter().map(|row| (row.identity(), row)).collect();
        let mut events: Vec<EventRow> = extras.get(EVENTS_TAG).unwrap_or_default();
        for row in old_events {
            events.push(postcard::from_bytes(&to_bytes(&row))?);
        }
        let findings: Vec<Arc<FindingRow>> = extras.get(FINDINGS_TAG).unwrap_or_default();
        let findings = findings.into_iter().map(|row| (row.id.clone(), row)).collect();
        let age = Age { mark, clock: extras.get(CLOCK_TAG).unwrap_or_default() };
        Ok(Self { store_id, age, gpus, buffers, events, findings, accounts, memos })
    }
}

fn journal_builder() -> Builder {
    let mut builder = Builder::new();
    builder.set_cache_size(128 << 10);
    builder
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Replayed {
    /// The store was closed cleanly.
    Nothing,
    Whole,
    /// All that was readable has been replayed. `whole_until` is the time of the last flush before the damage.
    Damaged {
        whole_until: Option<i64>,
    },
}

/// Shows `take` each readable entry of the journal, oldest first.
pub(crate) fn replay_journal(disk: &dyn Disk, mut take: impl FnMut(JournalEntry) -> Result<()>) -> Result<Replayed> {
    if disk.identity(JOURNAL_FILE)?.is_none() {
        return Ok(Replayed::Nothing);
    }
    let mut next = 0;
    let mut whole_until = None;
    let opened = open_untouched(disk, JOURNAL_FILE, &journal_builder());
    let opened = opened.map_err(|fault| if matches!(fault, Fault::Foreign) { Fault::Damaged } else { fault });
    let replayed = distrusting(|| {
        let database = opened?.ok_or(Fault::Damaged)?;
        let table = database.database()?.begin_read()?.open_table(ENTRIES)?;
        for found in table.range(..)? {
            let (number, bytes) = found?;
            let entry = JournalEntry::decode(if number.value() == next { bytes.value() } else { &[] })?;
            whole_until = Some(entry.age.mark.wall_ms);
            next += 1;
            take(entry)?;
        }
        Ok(())
    });
    if intact(replayed)?.is_some() {
        return Ok(Replayed::Whole);
    }
    let mut entries = BTreeMap::new();
    if let Some(file) = disk.peek(JOURNAL_FILE)? {
        carve(&*file, Some(size_of::<u64>()), &|_| {}, |CarvedEntry { key, value, .. }| {
            let number = key.try_into().map_or(0, u64::from_le_bytes);
            if number >= next && !entries.contains_key(&number) {
                entries.extend(JournalEntry::decode(value).map(|entry| (number, entry)));
            }
        })?;
    }
    for (number, entry) in entries {
        if number == next {
            whole_until = Some(entry.age.mark.wall_ms);
            next += 1;
        }
        intact(take(entry))?;
    }
    Ok(Replayed::Damaged { whole_until })
}

pub(crate) struct Journal {
    disk: Arc<dyn Disk>,
    /// Once this process has written one.
    open: Option<OpenJournal>,
    /// The name under which the file that was found has to be kept.
    keep_as: Option<String>,
    /// The directory may be another process's by now.
    is_finished: bool,
}

struct OpenJournal {
    database: Database,
    identity: Option<FileId>,
    entries: u64,
}

impl Journal {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, open: None, keep_as: None, is_finished: false }
    }

    /// Has the file that is there set aside, rather than replaced or removed. Returns the name that it will have.
    pub fn reject(&mut self) -> Result<String> {
        Ok(self.keep_as.insert(free_name(&*self.disk, REJECTED_FILE)?).clone())
    }

    /// Whether an entry can be added. If not, the next one has to hold everything.
    pub fn is_open(&self) -> bool {
        let is_in_place =
            |open: &OpenJournal| self.disk.identity(JOURNAL_FILE).is_ok_and(|found| found == open.identity);
        self.open.as_ref().is_some_and(|open| open.entries < MOST_ENTRIES && is_in_place(open))
    }

    pub fn append(&mut self, entry: &JournalEntry) -> Result<()> {
        let open = self.open.take().ok_or(Fault::Closed)?;
        put(&open.database, open.entries, entry)?;
        self.open = Some(OpenJournal { entries: open.entries + 1, ..open });
        Ok(())
    }

    /// Replaces the journal with one of a single entry.
    pub fn restart(&mut self, entry: &JournalEntry) -> Result<()> {
        self.let_go()?;
        self.disk.remove(NEW_FILE)?;
        let database = self.disk.open(NEW_FILE, &journal_builder())?;
        put(&database, 0, entry)?;
        self.set_aside_if_rejected()?;
        self.disk.rename(NEW_FILE, JOURNAL_FILE)?;
        self.open = Some(OpenJournal { database, identity: self.disk.identity(JOURNAL_FILE)?, entries: 1 });
        Ok(())
    }

    pub fn remove(&mut self) -> Result<()> {
        self.let_go()?;
        self.set_aside_if_rejected()?;
        // Looking first lets a store on a read-only file system close cleanly.
        for name in [NEW_FILE, JOURNAL_FILE] {
            if self.disk.identity(name)?.is_some() {
                self.disk.remove(name)?;
            }
        }
        Ok(())
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    /// Closes it for good.
    pub fn finish(&mut self) {
        self.close();
        self.is_finished = true;
    }

    fn let_go(&mut self) -> Result<()> {
        self.close();
        if self.is_finished { Err(Fault::Closed) } else { Ok(()) }
    }

    fn set_aside_if_rejected(&mut self) -> Result<()> {
        if let Some(name) = &self.keep_as
            && self.disk.identity(JOURNAL_FILE)?.is_some()
        {
            self.disk.rename(JOURNAL_FILE, name)?;
        }
        self.keep_as = None;
        Ok(())
    }
}

fn put(database: &Database, number: u64, entry: &JournalEntry) -> Result<()> {
    let bytes = entry.encode()?;
    distrusting(|| {
        let transaction = database.begin_write()?;
        transaction.open_table(ENTRIES)?.insert(number, bytes.as_slice())?;
        Ok(transaction.commit()?)
    })
}
