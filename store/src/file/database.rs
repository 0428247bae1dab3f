//! The main file. It is opened untouched, made writable by the first write, and opened afresh after a failure.
//! Once another file has taken its name, nothing more is written.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use gpulore_model::Deadline;
use parking_lot::{Mutex, MutexGuard, RwLock};
use redb::backends::InMemoryBackend;
use redb::{Builder, CompactionError, CompactionMode, Database, ReadableDatabase, TableError};

use crate::codec::to_bytes;
use crate::error::{Fault, Result};
use crate::file::carve::read_padded;
use crate::file::disk::{Disk, FileId, Inspected, free_name, open_untouched};
use crate::file::meta::{FORMAT_VERSION, META_KEYS, Meta};
use crate::file::rows::{ReadTables, Table, WriteTables};
use crate::file::{distrusting, verified};

pub(crate) const MAIN_FILE: &str = "gpulore.redb";
/// A new store is built under this name, so that a crash cannot leave half of one.
const NEW_FILE: &str = "gpulore.redb.new";
/// A whole store that is about to take the place of a damaged one.
const REPAIRED_FILE: &str = "gpulore.redb.repaired";
const DAMAGED_FILE: &str = "gpulore.redb.damaged";
const HEADER_BYTES: usize = 320;
const CACHE_BYTES: usize = 4 << 20;

pub(crate) fn builder() -> Builder {
    let mut builder = Builder::new();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

enum Handle {
    Untouched(Inspected),
    Writable(Database),
    /// A copy that answers in the file's place, for a store that must not be written.
    Substitute(Database),
    /// The last attempt to open it failed.
    Failed,
    Closed,
}

/// How this process left the file.
#[derive(Clone, Default, PartialEq)]
struct Expected {
    /// `None` while its name is being handed on.
    identity: Option<FileId>,
    /// redb's header, which every commit changes. It tells of a copy over the file. `None` during a write.
    header: Option<Vec<u8>>,
    writes: u64,
}

pub(crate) struct MainFile {
    disk: Arc<dyn Disk>,
    is_read_only: bool,
    handle: RwLock<Handle>,
    /// Its lock is the right to write.
    meta: Mutex<Meta>,
    expected: Mutex<Expected>,
    /// Until its first commit in this version's format.
    is_outdated: AtomicBool,
}

impl MainFile {
    /// `fresh` describes the store if there turns out to be none.
    pub fn new(disk: Arc<dyn Disk>, fresh: Meta, is_read_only: bool) -> Self {
        Self {
            disk,
            is_read_only,
            handle: RwLock::new(Handle::Failed),
            meta: Mutex::new(fresh),
            expected: Mutex::default(),
            is_outdated: AtomicBool::default(),
        }
    }

    pub fn read(&self) -> Result<ReadTables> {
        read_tables(self.handle.read().database()?)
    }

    /// Waits until it can be read, which it cannot during a compaction.
    pub fn await_readable(&self, deadline: &Deadline) -> Result<()> {
        while self.handle.try_read_for(Duration::from_millis(20)).is_none() {
            deadline.check()?;
        }
        Ok(())
    }

    /// Waits for the right to write.
    pub fn writer(&self) -> Writer<'_> {
        Writer { file: self, meta: self.meta.lock() }
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::SeqCst)
    }

    /// Whether the file or its directory has been deleted, moved, replaced or overwritten.
    pub fn is_displaced(&self) -> bool {
        let expected = self.expected.lock().clone();
        let is_another = || self.disk.identity(MAIN_FILE).is_ok_and(|found| found != expected.identity);
        let is_overwritten = || expected.header.as_ref().zip(self.header()).is_some_and(|(own, found)| *own != found);
        // This process may have begun to write in between.
        expected.identity.is_some() && (is_another() || is_overwritten()) && *self.expected.lock() == expected
    }

    fn header(&self) -> Option<Vec<u8>> {
        self.disk.peek(MAIN_FILE).ok()?.map_or(Some(Vec::new()), |file| read_padded(&*file, 0, HEADER_BYTES).ok())
    }

    /// Does something that may change the header, with the right to write.
    fn writing<T>(&self, write: impl FnOnce() -> T) -> T {
        let mut expected = self.expected.lock();
        expected.header = None;
        expected.writes += 1;
        drop(expected);
        let outcome = write();
        let header = self.header();
        self.expected.lock().header = header;
        outcome
    }

    /// After a failed read: redb refuses all uncached reads from then on, until it is opened afresh.
    pub fn recover(&self) {
        // A writer that met the failure too is about to do this, or has just done it.
        if let Some(_writer) = self.meta.try_lock_for(Duration::from_secs(1))
            && distrusting(|| Ok(self.handle.read().database()?.begin_write()?.abort()?)).is_err()
        {
            let _ = self.reopen(false);
        }
    }

    /// Opens it for writing if that is wanted and works, and otherwise for reading.
    fn reopen(&self, for_writing: bool) -> Result<()> {
        if self.is_displaced() { Err(Fault::Displaced) } else { self.writing(|| self.reopen_in_place(for_writing)) }
    }

    fn reopen_in_place(&self, for_writing: bool) -> Result<()> {
        let mut handle = self.handle.write();
        if matches!(*handle, Handle::Closed) {
            return Err(Fault::Closed);
        }
        let _ = std::mem::replace(&mut *handle, Handle::Failed).close();
        let writable = for_writing.then(|| distrusting(|| self.disk.open(MAIN_FILE, &builder())));
        let failure = match writable.transpose() {
            Ok(Some(database)) => {
                *handle = Handle::Writable(database);
                return Ok(());
            }
            other => other.err(),
        };
        *handle = Handle::Untouched(open_untouched(&*self.disk, MAIN_FILE, &builder())?.ok_or(Fault::Damaged)?);
        failure.map_or(Ok(()), Err)
    }

    /// Has a damaged or displaced file closed without the last commit that redb would make.
    fn stop_writing(&self) {
        let mut handle = self.handle.write();
        *handle = match std::mem::replace(&mut *handle, Handle::Failed) {
            Handle::Writable(database) => Handle::Untouched(Inspected::new(database)),
            other => other,
        };
    }

    pub fn close(&self) -> Result<()> {
        let _writer = self.meta.lock();
        let close = || std::mem::replace(&mut *self.handle.write(), Handle::Closed).close();
        if self.is_displaced() {
            self.stop_writing();
            return close();
        }
        self.writing(close)
    }
}

impl Drop for MainFile {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl Handle {
    fn database(&self) -> Result<&Database> {
        match self {
            Self::Untouched(inspected) => inspected.database(),
            Self::Writable(database) | Self::Substitute(database) => Ok(database),
            Self::Failed => Err(Fault::Io(std::io::Error::other("it could not be opened again after a failure"))),
            Self::Closed => Err(Fault::Closed),
        }
    }

    fn close(self) -> Result<()> {
        match self {
            Self::Writable(database) => distrusting(|| Ok(database.close()?)),
            Self::Untouched(_) | Self::Substitute(_) | Self::Failed | Self::Closed => Ok(()),
        }
    }
}

pub(crate) struct Writer<'a> {
    file: &'a MainFile,
    pub meta: MutexGuard<'a, Meta>,
}

impl Writer<'_> {
    /// Opens the file, or creates it if there is none.
    pub fn open(&mut self) -> Result<()> {
        let disk = &*self.file.disk;
        if disk.identity(MAIN_FILE)?.is_none() {
            if self.file.is_read_only {
                // This fails where the directory could never have one, being a file.
                disk.peek(MAIN_FILE)?;
                let empty = builder().create_with_backend(InMemoryBackend::new())?;
                commit_to(&empty, &mut self.meta, |_, _| Ok(()))?;
                self.substitute(empty, self.meta.clone());
                return Ok(());
            } else if disk.identity(REPAIRED_FILE)?.is_some() {
                disk.rename(REPAIRED_FILE, MAIN_FILE)?;
            } else {
                disk.remove(NEW_FILE)?;
                let database = disk.open(NEW_FILE, &builder())?;
                commit_to(&database, &mut self.meta, |_, _| Ok(()))?;
                database.close()?;
                disk.rename(NEW_FILE, MAIN_FILE)?;
            }
        }
        *self.file.expected.lock() = Expected { identity: disk.identity(MAIN_FILE)?, ..Expected::default() };
        self.file.reopen(false)?;
        *self.meta = distrusting(|| read_meta(self.file.handle.read().database()?))?;
        self.file.is_outdated.store(self.meta.version < FORMAT_VERSION, Ordering::SeqCst);
        Ok(())
    }

    pub fn substitute(&mut self, copy: Database, meta: Meta) {
        *self.meta = meta;
        *self.file.handle.write() = Handle::Substitute(copy);
    }

    /// A name for the file, should it be set aside.
    pub fn name_aside(&self) -> Result<String> {
        Ok(free_name(&*self.file.disk, DAMAGED_FILE)?)
    }

    /// Keeps the file under the name `aside`, and goes on with `repaired` or else with an empty store.
    pub fn replace(&mut self, aside: &str, repaired: Option<&File>) -> Result<()> {
        self.check_may_write()?;
        let disk = &*self.file.disk;
        if let Some(repaired) = repaired {
            disk.remove(NEW_FILE)?;
            disk.adopt(repaired, NEW_FILE)?;
            disk.rename(NEW_FILE, REPAIRED_FILE)?;
        }
        self.file.stop_writing();
        let own = self.file.expected.lock().identity.take();
        let replaced = disk.rename(MAIN_FILE, aside).map_err(Fault::from).and_then(|()| self.open());
        let mut expected = self.file.expected.lock();
        expected.identity = expected.identity.or(own);
        replaced
    }

    fn check_may_write(&self) -> Result<()> {
        if self.file.is_read_only {
            Err(Fault::ReadOnly)
        } else if self.file.is_displaced() {
            Err(Fault::Displaced)
        } else {
            Ok(())
        }
    }

    fn make_writable(&self) -> Result<()> {
        self.check_may_write()?;
        let is_writable = matches!(*self.file.handle.read(), Handle::Writable(_));
        if is_writable { Ok(()) } else { self.file.reopen(true) }
    }

    /// Makes all of `change` durable, or none of it.
    pub fn commit<T>(&mut self, change: impl FnOnce(&mut WriteTables, &Meta) -> Result<T>) -> Result<T> {
        self.make_writable()?;
        let outcome = match &*self.file.handle.read() {
            Handle::Writable(database) => self.file.writing(|| {
                commit_to(database, &mut self.meta, change).map(|result| (result, commit_nothing(database).is_ok()))
            }),
            _ => Err(Fault::Closed),
        };
        let has_failed = match &outcome {
            Ok((_, has_settled)) => !has_settled,
            Err(fault) => matches!(fault, Fault::Io(_) | Fault::Damaged),
        };
        self.file.is_outdated.fetch_and(outcome.is_err(), Ordering::SeqCst);
        if matches!(outcome, Err(Fault::Damaged)) {
            self.file.stop_writing();
        }
        if has_failed {
            let _ = self.file.reopen(false);
        }
        outcome.map(|(result, _)| result)
    }

    /// Gives free pages back to the file system. Readers wait meanwhile.
    pub fn compact(&mut self) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(2);
        self.make_writable()?;
        let deadline = Instant::now() + PATIENCE;
        let outcome = match &mut *self.file.handle.write() {
            Handle::Writable(database) => self.file.writing(|| {
                distrusting(|| {
                    loop {
                        match database.compact(CompactionMode::Balanced) {
                            Err(CompactionError::TransactionInProgress) if Instant::now() > deadline => return Ok(()),
                            Err(CompactionError::TransactionInProgress) => std::thread::sleep(PATIENCE / 200),
                            done => return Ok(done.map(drop)?),
                        }
                    }
                })
            }),
            _ => Err(Fault::Closed),
        };
        // Closing records the allocator's state, without which a start after a crash would scan the file.
        self.file.reopen(true).and(outcome)
    }

    /// Whether every page matches the checksum that redb keeps of it. This reads the whole file.
    pub fn pages_are_intact(&self) -> Result<bool> {
        match open_untouched(&*self.file.disk, MAIN_FILE, builder().set_check_integrity_on_open(true)) {
            Err(Fault::Damaged | Fault::Foreign) => Ok(false),
            Ok(None) => Ok(self.file.disk.identity(MAIN_FILE)?.is_none()),
            opened => opened.map(|_| true),
        }
    }
}

pub(crate) fn read_tables(database: &Database) -> Result<ReadTables> {
    distrusting(|| ReadTables::open(&database.begin_read()?))
}

/// Every commit is in this version's format. Rows of an earlier one stay, since each is read in either form.
pub(crate) fn commit_to<T>(
    database: &Database,
    meta: &mut Meta,
    change: impl FnOnce(&mut WriteTables, &Meta) -> Result<T>,
) -> Result<T> {
    // Also for one that fails, which may have reached the disk all the same.
    meta.commit += 1;
    meta.version = meta.version.max(FORMAT_VERSION);
    distrusting(|| {
        let mut transaction = database.begin_write()?;
        transaction.set_quick_repair(true);
        let mut tables = WriteTables::create(&transaction)?;
        let result = change(&mut tables, meta)?;
        META_KEYS.iter().try_for_each(|key| tables.put(Table::Meta, key, &to_bytes(meta)))?;
        tables.put(Table::Spares, META_KEYS[0], &to_bytes(meta))?;
        drop(tables);
        transaction.commit()?;
        Ok(result)
    })
}

/// redb follows a commit that frees pages with one that stays in memory. Until the next durable commit, every read
/// that misses the cache then searches the write buffer for room, which more than doubles its cost.
fn commit_nothing(database: &Database) -> Result<()> {
    distrusting(|| {
        let mut transaction = database.begin_write()?;
        transaction.set_quick_repair(true);
        Ok(transaction.commit()?)
    })
}

fn read_meta(database: &Database) -> Result<Meta> {
    let transaction = database.begin_read()?;
    let table = match transaction.open_table(Table::Meta.definition()) {
        Err(TableError::Storage(error)) => return Err(error.into()),
        Err(_) if transaction.open_table(Table::Slabs.definition()).is_err() => return Err(Fault::Foreign),
        table => table?,
    };
    for key in META_KEYS {
        if let Some(bytes) = table.get_owned(key)?.as_ref().and_then(|stored| verified(key, stored.value())) {
            return Meta::decode(bytes);
        }
    }
    Err(Fault::Damaged)
}
