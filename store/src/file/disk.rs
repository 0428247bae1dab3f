//! The data directory, behind a trait so that tests can fail any operation on it.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;

use parking_lot::RwLock;
use redb::backends::FileBackend;
use redb::{BackendError, Builder, Database, StorageBackend};
use rustix::fs::{AtFlags, CWD};

use crate::error::{Fault, Result, is_bad_sector};
use crate::file::distrusting;

/// A device and an inode.
pub(crate) type FileId = (u64, u64);

pub(crate) trait Disk: Send + Sync {
    /// Opens a database for writing, or creates it.
    fn open(&self, name: &str, builder: &Builder) -> Result<Database>;
    /// A file for reading, unless it is absent or empty.
    fn peek(&self, name: &str) -> io::Result<Option<Box<dyn StorageBackend>>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Succeeds if there is no such file.
    fn remove(&self, name: &str) -> io::Result<()>;
    fn allocated_bytes(&self, name: &str) -> u64;
    /// Which file has that name now, if any has.
    fn identity(&self, name: &str) -> io::Result<Option<FileId>>;
    /// Gives a name to a file that has none.
    fn adopt(&self, file: &File, name: &str) -> io::Result<()>;
}

/// `name`, or else the first of `name.2`, `name.3` and so on that no file has.
pub(crate) fn free_name(disk: &dyn Disk, name: &str) -> io::Result<String> {
    let mut free = name.to_owned();
    let mut number = 1;
    while disk.identity(&free)?.is_some() {
        number += 1;
        free = format!("{name}.{number}");
    }
    Ok(free)
}

/// What the disk cannot read comes back as zeros, and is then found to be damaged like any other page.
pub(crate) fn read_past_bad_sectors(
    file: &dyn StorageBackend,
    offset: u64,
    out: &mut [u8],
) -> Result<(), BackendError> {
    match file.read(offset, out) {
        Err(BackendError::Io(error)) if is_bad_sector(&error) => {
            out.fill(0);
            Ok(())
        }
        read => read,
    }
}

pub(crate) struct Directory(pub PathBuf);

impl Directory {
    fn sync(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }
}

impl Disk for Directory {
    fn open(&self, name: &str, builder: &Builder) -> Result<Database> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).truncate(false).mode(0o600).open(self.0.join(name))?;
        if file.metadata()?.len() == 0 {
            self.sync()?;
        }
        Ok(builder.create_with_backend(FileBackend::new(file))?)
    }

    fn peek(&self, name: &str) -> io::Result<Option<Box<dyn StorageBackend>>> {
        match File::open(self.0.join(name)) {
            Ok(file) if file.metadata()?.len() > 0 => Ok(Some(Box::new(FileBackend::new(file)))),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(None),
        }
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.0.join(from), self.0.join(to))?;
        self.sync()
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.0.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| self.sync()),
        }
    }

    fn allocated_bytes(&self, name: &str) -> u64 {
        fs::metadata(self.0.join(name)).map_or(0, |metadata| metadata.blocks() * 512)
    }

    fn identity(&self, name: &str) -> io::Result<Option<FileId>> {
        match fs::metadata(self.0.join(name)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            found => found.map(|metadata| Some((metadata.dev(), metadata.ino()))),
        }
    }

    fn adopt(&self, mut file: &File, name: &str) -> io::Result<()> {
        let path = self.0.join(name);
        let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
        // It may lie on another file system, or on one that cannot link it.
        if rustix::fs::linkat(CWD, unnamed, CWD, &path, AtFlags::SYMLINK_FOLLOW).is_err() {
            file.rewind()?;
            io::copy(&mut file, &mut File::options().write(true).create_new(true).mode(0o600).open(&path)?)?;
        }
        let named = File::open(&path)?;
        named.set_permissions(fs::Permissions::from_mode(0o600))?;
        // Root may be repairing a service's store. Nobody else can give a file away, or needs to.
        let directory = fs::metadata(&self.0)?;
        let _ = std::os::unix::fs::fchown(&named, Some(directory.uid()), Some(directory.gid()));
        named.sync_all()
    }
}

/// Opens a database without writing a byte to it, even one that needs recovery. `None` if there is no such file.
pub(crate) fn open_untouched(disk: &dyn Disk, name: &str, builder: &Builder) -> Result<Option<Inspected>> {
    let Some(file) = disk.peek(name)? else { return Ok(None) };
    let len = file.len().map_err(redb::StorageError::from)?;
    let changes = RwLock::new(Changes { len, file_len: len, writes: Vec::new() });
    distrusting(|| Ok(Some(Inspected::new(builder.create_with_backend(Untouched { file, changes })?))))
}

/// A database that writes nothing when it is dropped.
pub(crate) struct Inspected(Option<Database>);

impl Inspected {
    pub fn new(database: Database) -> Self {
        Self(Some(database))
    }

    pub fn database(&self) -> Result<&Database> {
        self.0.as_ref().ok_or(Fault::Closed)
    }
}

impl Drop for Inspected {
    /// Closing makes a last commit, which is wasted here and can abort the process on a damaged list of freed pages.
    /// redb skips it only while unwinding.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let database = self.0.take();
            let _ = panic::catch_unwind(AssertUnwindSafe(move || {
                let _dropped_while_unwinding = database;
                panic::resume_unwind(Box::new(()))
            }));
        }
    }
}

/// A file whose writes stay in memory. redb makes only a few, on opening.
#[derive(Debug)]
struct Untouched {
    file: Box<dyn StorageBackend>,
    changes: RwLock<Changes>,
}

#[derive(Debug)]
struct Changes {
    len: u64,
    /// How much of the real file has not been cut off.
    file_len: u64,
    writes: Vec<(u64, Vec<u8>)>,
}

impl StorageBackend for Untouched {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes.read().len)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let changes = self.changes.read();
        let end = offset.saturating_add(out.len() as u64);
        // A damaged page number can point past the end. That reads as zeros: after an error redb would read no more.
        let (real, beyond) = out.split_at_mut(end.min(changes.file_len).saturating_sub(offset) as usize);
        read_past_bad_sectors(&*self.file, offset.min(changes.file_len), real)?;
        beyond.fill(0);
        for (at, bytes) in &changes.writes {
            let (from, to) = (offset.max(*at), end.min(at + bytes.len() as u64));
            if from < to {
                let within = |start: u64| (from - start) as usize..(to - start) as usize;
                out[within(offset)].copy_from_slice(&bytes[within(*at)]);
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut changes = self.changes.write();
        (changes.len, changes.file_len) = (len, changes.file_len.min(len));
        changes.writes.iter_mut().for_each(|(at, bytes)| bytes.truncate(len.saturating_sub(*at) as usize));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.changes.write().writes.push((offset, data.to_vec()));
        Ok(())
    }
}
