//! The store: opening it, recording into it, and making that durable.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpulore_model::time::{DAY_MS, SECOND_MS};
use gpulore_model::{Episode, FindingLog, Memos, Record, Severity, Sink};
use parking_lot::Mutex;

use crate::age::Age;
use crate::background::Background;
use crate::bounds;
use crate::error::{Fault, Result, StoreError, intact};
use crate::file::database::{MAIN_FILE, MainFile};
use crate::file::disk::{Directory, Disk};
use crate::file::rows::{Rows, Table, WriteTables};
use crate::file::to_bytes;
use crate::findings::FindingRow;
use crate::health::Trouble;
use crate::inventory::{GpuRow, Inventory};
use crate::options::{DEFAULT_SETTINGS, Options};
use crate::read::Snapshot;
use crate::read::view::View;
use crate::schema::{AgeMark, FORMAT_VERSION, Meta, Settings};
use crate::series::hour_of;
use crate::series::run::Arrival;
use crate::unsealed::{Contents, Unsealed};
use crate::write::expiry::Schedule;
use crate::write::journal::{JOURNAL_FILE, Journal, REJECTED_FILE};
use crate::write::seal::store_hours;

/// How long after an hour's end the background waits for its last readings.
pub(crate) const SEAL_GRACE_MS: i64 = 2 * SECOND_MS;
/// Above this much memory, the open hours are sealed early.
const SEAL_EARLY_BYTES: usize = 16 << 20;
/// Above this much, which only failing writes lead to, new records are dropped.
const FULL_BYTES: usize = 64 << 20;

/// GPU history in one directory. Only one process at a time may have it open.
pub struct Store {
    pub(crate) directory: PathBuf,
    pub(crate) disk: Arc<dyn Disk>,
    id: u64,
    pub(crate) settings: Settings,
    pub(crate) age: Age,
    pub(crate) main: MainFile,
    journal: Mutex<Journal>,
    pub(crate) unsealed: Mutex<Unsealed>,
    pub(crate) schedule: Mutex<Schedule>,
    pub(crate) trouble: Mutex<Trouble>,
    pub(crate) background: Background,
    pub(crate) is_closing: AtomicBool,
    pub(crate) losses: Vec<Loss>,
}

/// Something that was found damaged on opening.
pub(crate) struct Loss {
    pub what: String,
    /// The store's age up to which every answer says so.
    pub noted_until: i64,
}

impl Store {
    /// Opens the store in `directory`, which must exist, or creates one there.
    pub fn open(directory: &Path, options: Options) -> Result<Arc<Self>, StoreError> {
        Self::open_on(Arc::new(Directory(directory.into())), directory, options)
    }

    pub(crate) fn open_on(disk: Arc<dyn Disk>, directory: &Path, options: Options) -> Result<Arc<Self>, StoreError> {
        let store = Self::load(disk, directory, &options).map_err(|fault| fault.at(&directory.join(MAIN_FILE)))?;
        if store.main.writer().meta.settings != store.settings {
            store.unsealed.lock().changes += 1;
            // History can be read all the same, and the next commit saves them.
            let _ = store.seal(|_| false);
        }
        Ok(Arc::new(store))
    }

    fn load(disk: Arc<dyn Disk>, directory: &Path, options: &Options) -> Result<Self> {
        let age = AgeMark { age_ms: 0, wall_ms: options.clock.now().0 };
        let settings = options.over(DEFAULT_SETTINGS);
        let fresh = Meta { version: FORMAT_VERSION, id: fastrand::u64(..), commit: 0, next_gpu: 0, settings, age };
        let main = MainFile::open(disk.clone(), fresh)?;
        let (mut meta, mut losses) = (main.writer().meta.clone(), Vec::new());
        let tables = main.read()?;
        let mut contents =
            load_contents(tables.rows(), Inventory::new(&options.host_name, meta.next_gpu), &mut losses)?;

        let (journal, mut has_changes) = (Journal::new(disk.clone()), false);
        let replayed = journal.replay(meta.id, |entry| {
            (meta.age, has_changes) = (std::cmp::max_by_key(meta.age, entry.age, |mark| mark.age_ms), true);
            contents.replay(entry)
        });
        let age = Age::resume(options.clock.clone(), meta.age);
        if let Err(fault) = replayed {
            match fault {
                Fault::Foreign => tracing::warn!("{JOURNAL_FILE} belongs to another store, and is now {REJECTED_FILE}"),
                Fault::Damaged => losses.push(Loss { what: format!(
                    "The journal was damaged, so up to an hour before the last crash is missing; it is now {REJECTED_FILE}"
                ), noted_until: age.now().age_ms + DAY_MS }),
                other => return Err(other),
            }
            let _ = disk.rename(JOURNAL_FILE, REJECTED_FILE);
        }
        let view = View::new(tables, contents.drafts.clone());
        contents.end_episodes(|gpu| view.span(gpu).ok().flatten().map(|span| span.last_at));
        losses.iter().for_each(|loss| tracing::warn!("{}", loss.what));
        Ok(Self {
            directory: directory.into(),
            disk,
            id: meta.id,
            settings: options.over(meta.settings),
            age,
            main,
            journal: Mutex::new(journal),
            unsealed: Mutex::new(Unsealed::new(contents, has_changes)),
            schedule: Mutex::default(),
            trouble: Mutex::default(),
            background: Background::new(options.flush_interval_ms),
            is_closing: AtomicBool::new(false),
            losses,
        })
    }

    /// Makes all that has been recorded durable, and seals the hours that are over.
    pub fn flush(&self) -> Result<(), StoreError> {
        let journalled = self.write_journal();
        self.seal_finished(0).and(journalled)
    }

    /// Seals everything, stops the background work and closes the files. Later records are dropped.
    pub fn close(&self) -> Result<(), StoreError> {
        if self.is_closing.swap(true, Ordering::SeqCst) {
            return Ok(());
        }
        // First, in case sealing fails or the process is not given the time for it.
        let journalled = self.write_journal();
        self.background.stop();
        let ends = self.snapshot().ok();
        let last_sample_at = |gpu| ends.as_ref()?.view.span(gpu).ok().flatten().map(|span| span.last_at);
        let mut unsealed = self.unsealed.lock();
        unsealed.changes += u64::from(unsealed.contents.events.values().any(|row| row.is_ongoing()));
        unsealed.contents.end_episodes(last_sample_at);
        drop((unsealed, ends));
        let sealed = self.seal(|_| true);
        let removed = if sealed.is_ok() { self.journal.lock().remove() } else { Ok(()) };
        self.journal.lock().finish();
        let closed = self.main.close();
        // Either of the two files keeps everything.
        if let Err(error) = sealed.and(removed.and(closed).map_err(|fault| self.error(fault))) {
            journalled?;
            tracing::warn!("the last hour stays in the journal: {error}");
        }
        Ok(())
    }

    /// Marks a GPU as retired until it is seen again. Returns whether the store knows it.
    pub fn forget(&self, uuid: &str) -> Result<bool, StoreError> {
        let is_known = self.unsealed.lock().inventory_mut().retire(uuid.trim());
        self.write_journal().map(|()| is_known)
    }

    pub(crate) fn error(&self, fault: Fault) -> StoreError {
        fault.at(&self.directory.join(MAIN_FILE))
    }

    pub(crate) fn allocated_bytes(&self) -> u64 {
        self.disk.allocated_bytes(MAIN_FILE) + self.disk.allocated_bytes(JOURNAL_FILE)
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        // Memory first: an hour that is sealed in between is then in both, which does no harm, and not in neither.
        let Contents { inventory, drafts, events, findings, .. } = self.unsealed.lock().contents.clone();
        Ok(Snapshot { view: View::new(self.main.read()?, drafts), inventory, events, findings })
    }

    pub(crate) fn write_journal(&self) -> Result<(), StoreError> {
        let unsealed = self.unsealed.lock();
        let has_changes = unsealed.changes != unsealed.sealed_changes;
        drop(unsealed);
        if has_changes {
            // An earlier version must refuse the store rather than misread its journal. Recording comes first, though.
            let _ = self.main.upgrade();
        }
        let mut journal = self.journal.lock();
        let mut unsealed = self.unsealed.lock();
        unsealed.is_full = unsealed.size() > FULL_BYTES;
        let is_all_sealed = unsealed.changes == unsealed.sealed_changes && unsealed.size() == 0;
        let mut entry = unsealed.take_entry(!journal.is_open());
        drop(unsealed);
        (entry.store_id, entry.age) = (self.id, self.age.now());
        let written = match journal.is_open() {
            true if entry.is_empty() => Ok(()),
            true => journal.append(&entry),
            false if is_all_sealed => journal.remove(),
            false => journal.restart(&entry),
        };
        let written = written.map_err(|fault| fault.at(&self.directory.join(JOURNAL_FILE)));
        self.trouble.lock().journal.note(&written);
        written
    }

    /// Seals the hours that have been over for `grace_ms`, and those that a clock step has left in the future.
    pub(crate) fn seal_finished(&self, grace_ms: i64) -> Result<(), StoreError> {
        let now = self.age.clock.now().0;
        let unsealed = self.unsealed.lock();
        let is_large = unsealed.size() > SEAL_EARLY_BYTES;
        let is_finished = |hour| is_large || !(hour_of(now - grace_ms)..=hour_of(now + SEAL_GRACE_MS)).contains(&hour);
        let is_due = is_large || unsealed.contents.drafts.keys().any(|&(_, hour)| is_finished(hour));
        drop(unsealed);
        if !is_due && !self.trouble.lock().sealing.is_failing() {
            return Ok(());
        }
        self.seal(is_finished)?;
        // The journal starts afresh, without what is sealed now.
        self.journal.lock().close();
        self.write_journal()
    }

    /// Moves the chosen hours, and all else that is in memory, to the main file.
    pub(crate) fn seal(&self, is_chosen: impl Fn(i64) -> bool) -> Result<(), StoreError> {
        let mut writer = self.main.writer();
        let (begun, mut sealed) = (self.unsealed.lock().begin_seal(is_chosen), Ok(()));
        if let Some((contents, _)) = &begun {
            self.stamp(&mut writer.meta, &contents.inventory);
            sealed = writer.commit(|tables, meta| store_contents(tables, meta, self.main.read()?.rows(), contents));
        }
        self.unsealed.lock().end_seal(begun.filter(|_| sealed.is_ok()));
        let sealed = sealed.map_err(|fault| self.error(fault));
        self.trouble.lock().sealing.note(&sealed);
        sealed
    }

    /// Brings `meta` up to date for a commit.
    pub(crate) fn stamp(&self, meta: &mut Meta, inventory: &Inventory) {
        (meta.settings, meta.age) = (self.settings, self.age.now());
        meta.next_gpu = meta.next_gpu.max(inventory.next_number);
    }
}

fn load_contents(rows: &dyn Rows, mut inventory: Inventory, losses: &mut Vec<Loss>) -> Result<Contents> {
    for row in rows.all(Table::Gpus) {
        let row = row?;
        match (row.key.as_slice().try_into(), row.decode()) {
            (Ok(key), Ok(gpu)) => inventory.restore(u32::from_be_bytes(key), gpu),
            _ => losses.push(Loss {
                what: "A GPU's record is damaged, so its history cannot be shown; restore a backup".into(),
                noted_until: i64::MAX,
            }),
        }
    }
    // A source that has lost its memo starts as it does the first time.
    let mut memos = BTreeMap::new();
    for row in rows.all(Table::Memos) {
        let row = row?;
        memos.extend(intact(row.decode())?.map(|value| (String::from_utf8_lossy(&row.key).into_owned(), value)));
    }
    Ok(Contents {
        inventory: Arc::new(inventory),
        drafts: BTreeMap::new(),
        events: Arc::default(),
        findings: Arc::default(),
        memos: Arc::new(memos),
    })
}

pub(crate) fn store_contents(
    tables: &mut WriteTables,
    meta: &Meta,
    before: &dyn Rows,
    contents: &Contents,
) -> Result<()> {
    store_inventory(tables, &contents.inventory)?;
    contents.events.values().try_for_each(|row| row.put(tables))?;
    contents.findings.values().try_for_each(|row| row.put(tables))?;
    contents.memos.iter().try_for_each(|(key, value)| tables.put(Table::Memos, key.as_bytes(), &to_bytes(value)))?;
    let hours: Vec<_> = contents.drafts.keys().copied().collect();
    let load = |hour| Ok(contents.drafts.get(&hour).cloned().into_iter().collect());
    store_hours(tables, meta, before, &hours, Arrival::Live, load).map(drop)
}

pub(crate) fn store_inventory(tables: &mut WriteTables, inventory: &Inventory) -> Result<()> {
    for (number, row) in inventory.rows() {
        let key = number.to_be_bytes();
        if intact(tables.rows().get::<GpuRow>(Table::Gpus, &key))?.flatten().as_ref() != Some(row) {
            tables.put(Table::Gpus, &key, &to_bytes(row))?;
        }
    }
    Ok(())
}

impl Sink for Store {
    fn record(&self, record: Record) {
        if let Err(fault) = bounds::check(&record) {
            tracing::debug!("a record is dropped: {fault}");
            self.unsealed.lock().rejected_samples += 1;
            return;
        }
        // The seconds before a crash are the ones that people want.
        let is_urgent = matches!(&record, Record::Event(_, event) if event.severity >= Severity::Warning);
        let age_ms = if matches!(record, Record::Event(..)) { self.age.now().age_ms } else { 0 };
        let mut unsealed = self.unsealed.lock();
        if !self.is_closing.load(Ordering::SeqCst) {
            unsealed.record(record, age_ms);
        }
        drop(unsealed);
        if is_urgent {
            self.background.hurry();
        }
    }
}

impl FindingLog for Store {
    fn keep(&self, episode: Episode) {
        let is_serious = episode.severity >= Severity::Warning;
        let row = FindingRow::new(episode, self.age.now().age_ms);
        if !self.is_closing.load(Ordering::SeqCst) && self.unsealed.lock().keep(row) && is_serious {
            self.background.hurry();
        }
    }
}

impl Memos for Store {
    fn memo(&self, key: &str) -> Option<String> {
        self.unsealed.lock().contents.memos.get(key).cloned()
    }

    fn set_memo(&self, key: &str, value: String) {
        let mut unsealed = self.unsealed.lock();
        // The records before it are being dropped, so it would mark as done what is not.
        if !self.is_closing.load(Ordering::SeqCst) {
            unsealed.set_memo(key, value);
        }
    }
}
