//! What can go wrong: as callers hear of it, and as the layers inside pass it on.

use std::io;
use std::path::{Path, PathBuf};

use gpulore_model::Interrupted;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    #[error("cannot read or write {}: {cause}; {}", path.display(), remedy(cause))]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is not a gpulore store, and was left as it is; run `gpulore repair` if it once was one, or else choose another --data-dir", .0.display())]
    Foreign(PathBuf),
    #[error("{} was written by a newer gpulore (format {version}), and was left as it is; upgrade gpulore", path.display())]
    Newer { path: PathBuf, version: u32 },
    #[error("{} is damaged; run `gpulore repair`, or restore a backup", .0.display())]
    Damaged(PathBuf),
    /// An import holds something that cannot be stored.
    #[error("{0}")]
    Refused(String),
    #[error("cannot write the backup: {0}")]
    Backup(io::Error),
    #[error("the store is closed, since gpulore is stopping; try again")]
    Closed,
    #[error("{} has been deleted, moved or replaced, so nothing more is written to it", .0.display())]
    Displaced(PathBuf),
    #[error("the store was opened for reading alone")]
    ReadOnly,
    #[error(transparent)]
    Interrupted(Interrupted),
}

fn remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => "the disk is full: free some space, or lower --max-size",
        PermissionDenied | ReadOnlyFilesystem => "check its permissions, or choose another --data-dir",
        _ => "check the disk, or choose another --data-dir",
    }
}

#[derive(Debug)]
pub(crate) enum Fault {
    /// Bytes are not as they were written. Whoever knows what they stood for says so.
    Damaged,
    /// They were damaged once, and the store has been made sound without them.
    Lost,
    Io(io::Error),
    Foreign,
    Newer(u32),
    Closed,
    Displaced,
    ReadOnly,
    Interrupted(Interrupted),
    Refused(String),
}

pub(crate) type Result<T, E = Fault> = std::result::Result<T, E>;

impl Fault {
    pub fn at(self, path: &Path) -> StoreError {
        let path = path.to_owned();
        match self {
            Self::Damaged | Self::Lost => StoreError::Damaged(path),
            Self::Io(cause) => StoreError::Io { path, cause },
            Self::Foreign => StoreError::Foreign(path),
            Self::Newer(version) => StoreError::Newer { path, version },
            Self::Closed => StoreError::Closed,
            Self::Displaced => StoreError::Displaced(path.with_file_name("")),
            Self::ReadOnly => StoreError::ReadOnly,
            Self::Interrupted(why) => StoreError::Interrupted(why),
            Self::Refused(why) => StoreError::Refused(why),
        }
    }

    pub fn may_be_damage(&self) -> bool {
        matches!(self, Self::Damaged | Self::Foreign) || matches!(self, Self::Io(error) if is_bad_sector(error))
    }
}

pub(crate) fn is_bad_sector(error: &io::Error) -> bool {
    error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error())
}

/// `None` for what is damaged, for those who can go on without it.
pub(crate) fn intact<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Fault::Damaged | Fault::Lost) => Ok(None),
        other => other.map(Some),
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            // A page number that points past the file's end.
            UnexpectedEof => Self::Damaged,
            // How redb reports a file without its magic number.
            InvalidData => Self::Foreign,
            _ => Self::Io(error),
        }
    }
}

impl From<Interrupted> for Fault {
    fn from(why: Interrupted) -> Self {
        Self::Interrupted(why)
    }
}

impl From<postcard::Error> for Fault {
    fn from(_: postcard::Error) -> Self {
        Self::Damaged
    }
}

impl From<redb::Error> for Fault {
    fn from(error: redb::Error) -> Self {
        use redb::Error::*;
        match error {
            Io(error) => error.into(),
            PreviousIo | DatabaseClosed | DatabaseAlreadyOpen | LockProtocolMismatch | LockPoisoned(_) => {
                Self::Io(io::Error::other(error.to_string()))
            }
            _ => Self::Damaged,
        }
    }
}

macro_rules! through_redb_error {
    ($($error:ident),*) => {$(
        impl From<redb::$error> for Fault {
            fn from(error: redb::$error) -> Self {
                redb::Error::from(error).into()
            }
        }
    )*};
}

through_redb_error!(CommitError, CompactionError, DatabaseError, StorageError, TableError, TransactionError);
