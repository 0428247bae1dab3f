//! The main file: opened untouched, made writable by the first write, and opened afresh after a failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard, RwLock};
use redb::{Builder, CompactionError, CompactionMode, Database, ReadableDatabase, TableError};

use super::disk::{Disk, Inspected, open_untouched};
use super::rows::{ReadTables, Table, WriteTables};
use super::{distrusting, to_bytes, unseal};
use crate::error::{Fault, Result, intact};
use crate::schema::{FORMAT_VERSION, Meta};

pub(crate) const MAIN_FILE: &str = "gpulore.redb";
/// A new store is built under this name, so that a crash cannot leave half of one.
const NEW_FILE: &str = "gpulore.redb.new";
const CACHE_BYTES: usize = 4 << 20;
/// Nothing can be read without this row, so there are two of it.
const META_KEYS: [&[u8]; 2] = [b"0", b"1"];

pub(crate) fn builder() -> Builder {
    let mut builder = Builder::new();
    builder.set_cache_size(CACHE_BYTES);
    builder
}

enum Handle {
    Untouched(Inspected),
    Writable(Database),
    /// The last attempt to open it failed.
    Lost,
    Closed,
}

pub(crate) struct MainFile {
    disk: Arc<dyn Disk>,
    handle: RwLock<Handle>,
    /// Its lock is the right to write.
    meta: Mutex<Meta>,
    /// Until its first commit in this version's format.
    is_outdated: AtomicBool,
}

impl MainFile {
    /// Opens the file, or creates it from `fresh`.
    pub fn open(disk: Arc<dyn Disk>, mut fresh: Meta) -> Result<Self> {
        if disk.peek(MAIN_FILE)?.is_none() {
            disk.remove(NEW_FILE)?;
            let database = disk.open(NEW_FILE, &builder())?;
            commit(&database, &mut fresh, |_, _| Ok(()))?;
            database.close()?;
            disk.rename(NEW_FILE, MAIN_FILE)?;
        }
        let database = open_untouched(&*disk, MAIN_FILE, &builder())?.ok_or(Fault::Damaged)?;
        let meta = Mutex::new(distrusting(|| read_meta(database.database()?))?);
        let is_outdated = AtomicBool::new(meta.lock().version < FORMAT_VERSION);
        Ok(Self { disk, handle: RwLock::new(Handle::Untouched(database)), meta, is_outdated })
    }

    /// Marks a file of an earlier format as one of this. Its rows stay as they are, since each is read in either form.
    pub fn upgrade(&self) -> Result<()> {
        if self.is_outdated.load(Ordering::SeqCst) { self.writer().commit(|_, _| Ok(())) } else { Ok(()) }
    }

    pub fn read(&self) -> Result<ReadTables> {
        snapshot(self.handle.read().database()?)
    }

    /// Waits for the right to write.
    pub fn writer(&self) -> Writer<'_> {
        Writer { file: self, meta: self.meta.lock() }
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
        let mut handle = self.handle.write();
        if matches!(*handle, Handle::Closed) {
            return Err(Fault::Closed);
        }
        let _ = std::mem::replace(&mut *handle, Handle::Lost).close();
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

    pub fn close(&self) -> Result<()> {
        let _writer = self.meta.lock();
        std::mem::replace(&mut *self.handle.write(), Handle::Closed).close()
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
            Self::Writable(database) => Ok(database),
            Self::Lost => Err(Fault::Io(std::io::Error::other("it could not be opened again after a failure"))),
            Self::Closed => Err(Fault::Closed),
        }
    }

    fn close(self) -> Result<()> {
        match self {
            Self::Writable(database) => distrusting(|| Ok(database.close()?)),
            Self::Untouched(_) | Self::Lost | Self::Closed => Ok(()),
        }
    }
}

pub(crate) struct Writer<'a> {
    file: &'a MainFile,
    pub meta: MutexGuard<'a, Meta>,
}

impl Writer<'_> {
    pub fn make_writable(&self) -> Result<()> {
        let is_writable = matches!(*self.file.handle.read(), Handle::Writable(_));
        if is_writable { Ok(()) } else { self.file.reopen(true) }
    }

    /// Makes all of `change` durable, or none of it.
    pub fn commit<T>(&mut self, change: impl FnOnce(&mut WriteTables, &Meta) -> Result<T>) -> Result<T> {
        self.make_writable()?;
        let outcome = match &*self.file.handle.read() {
            Handle::Writable(database) => commit(database, &mut self.meta, change),
            _ => Err(Fault::Closed),
        };
        let has_failed = match &outcome {
            Ok(_) => self.file.handle.read().database().and_then(commit_nothing).is_err(),
            Err(fault) => matches!(fault, Fault::Io(_) | Fault::Damaged),
        };
        self.file.is_outdated.fetch_and(outcome.is_err(), Ordering::SeqCst);
        if has_failed {
            let _ = self.file.reopen(false);
        }
        outcome
    }

    /// Gives free pages back to the file system. Readers wait meanwhile.
    pub fn compact(&mut self) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(2);
        self.make_writable()?;
        let deadline = Instant::now() + PATIENCE;
        let outcome = match &mut *self.file.handle.write() {
            Handle::Writable(database) => distrusting(|| {
                loop {
                    match database.compact(CompactionMode::Balanced) {
                        Err(CompactionError::TransactionInProgress) if Instant::now() > deadline => return Ok(()),
                        Err(CompactionError::TransactionInProgress) => std::thread::sleep(PATIENCE / 200),
                        done => return Ok(done.map(drop)?),
                    }
                }
            }),
            _ => Err(Fault::Closed),
        };
        // Closing records the allocator's state, without which a start after a crash would scan the file.
        self.file.reopen(true).and(outcome)
    }

    /// Whether every page matches the checksum that redb keeps of it.
    pub fn pages_are_intact(&self) -> Result<bool> {
        let opened = open_untouched(&*self.file.disk, MAIN_FILE, builder().set_check_integrity_on_open(true));
        Ok(intact(opened)?.flatten().is_some())
    }
}

pub(crate) fn snapshot(database: &Database) -> Result<ReadTables> {
    distrusting(|| ReadTables::open(&database.begin_read()?))
}

pub(crate) fn commit<T>(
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
        if let Some(bytes) = table.get_owned(key)?.as_ref().and_then(|sealed| unseal(key, sealed.value())) {
            let version: u32 = postcard::from_bytes(bytes)?;
            return if version > FORMAT_VERSION {
                Err(Fault::Newer(version))
            } else {
                Ok(postcard::from_bytes(bytes)?)
            };
        }
    }
    Err(Fault::Damaged)
}
