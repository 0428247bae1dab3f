//! A store's folder, its socket, and the locks that say who owns it.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};

use crate::settings::{SourceSettings, machine_name};

/// Held by whichever process has the store open, or shared by those that only read it.
const OWNER_LOCK: &str = "owner.lock";
/// Held by a `serve` from before it owns the store, which is how an owning `mcp` learns to leave.
const SERVE_LOCK: &str = "serve.lock";

#[derive(Clone)]
pub struct Place {
    pub dir: PathBuf,
    pub socket: PathBuf,
}

/// Released when dropped, or by the kernel when its process dies.
pub struct Lock {
    name: &'static str,
    /// `None` for a reader of a directory in which no lock can be made.
    file: Option<File>,
}

/// A device and an inode, which tell a file from another that has taken its name.
fn identity(metadata: io::Result<fs::Metadata>) -> Option<(u64, u64)> {
    metadata.ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// The file of a socket that this process has bound. Dropping it removes the file, unless that is another's by now.
pub struct SocketFile {
    path: PathBuf,
    identity: Option<(u64, u64)>,
}

impl SocketFile {
    pub fn is_in_place(&self) -> bool {
        identity(fs::symlink_metadata(&self.path)) == self.identity
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.is_in_place() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Place {
    pub fn of(settings: &SourceSettings) -> anyhow::Result<Self> {
        // Homes are shared between nodes, so each machine has a folder of its own.
        let default = || dirs::data_dir().map(|data| data.join("gpulore").join(machine_id()));
        let dir = settings.data_dir.clone().or_else(default).context("there is no home directory; give --data-dir")?;
        let dir = if settings.demo { dir.join("demo") } else { dir };
        Ok(Self { socket: settings.socket.clone().unwrap_or_else(|| dir.join("gpulore.sock")), dir })
    }

    pub fn has_a_store(&self) -> bool {
        self.store_version().is_some()
    }

    /// The length of the store's file and when it last changed.
    pub fn store_version(&self) -> Option<(u64, SystemTime)> {
        let metadata = fs::metadata(self.dir.join("gpulore.redb")).ok()?;
        Some((metadata.len(), metadata.modified().ok()?))
    }

    pub fn no_store(&self) -> String {
        format!("there is no gpulore.redb in {}; give the --data-dir that has it", self.dir.display())
    }

    /// `None` while another process owns the store. An error if that one is suspended, since waiting will not help.
    pub fn try_own(&self) -> anyhow::Result<Option<Lock>> {
        self.unless_suspended(self.try_lock(OWNER_LOCK)?)
    }

    /// As `try_own`, but beside other readers, and also in a directory that cannot be written.
    pub fn try_read(&self) -> anyhow::Result<Option<Lock>> {
        // Or else readers who take turns would keep it out for good.
        if self.has_a_serve() {
            return self.unless_suspended(None);
        }
        let Ok(mut file) = self.open_lock(OWNER_LOCK).or_else(|_| File::open(self.dir.join(OWNER_LOCK))) else {
            return Ok(Some(Lock { name: OWNER_LOCK, file: None }));
        };
        if matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) {
            return self.unless_suspended(None);
        }
        write_pid(&mut file);
        Ok(Some(Lock { name: OWNER_LOCK, file: Some(file) }))
    }

    /// Whether `lock` still keeps others out, which it does not once its file is deleted or moved.
    pub fn is_locked_by(&self, lock: &Lock) -> bool {
        lock.file
            .as_ref()
            .is_none_or(|file| identity(file.metadata()) == identity(fs::metadata(self.dir.join(lock.name))))
    }

    /// Takes `lock` again if its file has gone. Returns whether it is held now.
    pub fn relock(&self, lock: &mut Lock) -> bool {
        self.is_locked_by(lock) || self.try_lock(lock.name).ok().flatten().map(|taken| *lock = taken).is_some()
    }

    fn unless_suspended(&self, lock: Option<Lock>) -> anyhow::Result<Option<Lock>> {
        match self.holder_pid(OWNER_LOCK).filter(|_| lock.is_none()).and_then(gpulore_api::suspended) {
            Some(why) => bail!(why),
            None => Ok(lock),
        }
    }

    pub fn try_serve(&self) -> anyhow::Result<Option<Lock>> {
        self.try_lock(SERVE_LOCK)
    }

    pub fn has_a_serve(&self) -> bool {
        File::open(self.dir.join(SERVE_LOCK))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// `PID 4711`, for a message.
    pub fn owner(&self) -> String {
        self.holder(OWNER_LOCK)
    }

    pub fn serve(&self) -> String {
        self.holder(SERVE_LOCK)
    }

    fn holder(&self, name: &str) -> String {
        self.holder_pid(name).map_or("an unknown PID".into(), |pid| format!("PID {pid}"))
    }

    fn holder_pid(&self, name: &str) -> Option<u32> {
        fs::read_to_string(self.dir.join(name)).ok()?.trim().parse().ok()
    }

    fn open_lock(&self, name: &str) -> io::Result<File> {
        let file = OpenOptions::new().read(true).write(true).create_new(true).open(self.dir.join(name));
        let file = match file {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return OpenOptions::new().read(true).write(true).open(self.dir.join(name));
            }
            created => created?,
        };
        // A lock that root leaves in a service's directory would shut the service out. Others cannot give a file away.
        let directory = fs::metadata(&self.dir)?;
        let _ = std::os::unix::fs::fchown(&file, Some(directory.uid()), None);
        Ok(file)
    }

    fn try_lock(&self, name: &'static str) -> anyhow::Result<Option<Lock>> {
        let attempt = || -> io::Result<Option<Lock>> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            let mut file = self.open_lock(name)?;
            match file.try_lock() {
                Ok(()) => {
                    write_pid(&mut file);
                    Ok(Some(Lock { name, file: Some(file) }))
                }
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        attempt().map_err(|error| {
            anyhow::anyhow!(
                "cannot write to the data directory {}: {error}; give --data-dir one that you may write",
                self.dir.display()
            )
        })
    }

    /// Binds the socket: for this user alone in the data directory, and for its group too anywhere else.
    pub fn listen(&self) -> anyhow::Result<(UnixListener, SocketFile)> {
        let bind = || {
            if let Some(parent) = self.socket.parent() {
                fs::create_dir_all(parent)?;
            }
            let path = ShortPath::to(&self.socket);
            match fs::symlink_metadata(&self.socket) {
                Ok(found) if !found.file_type().is_socket() => bail!("something else has that name"),
                Ok(_) if UnixStream::connect(&path.path).is_ok() => bail!("another process listens there"),
                Ok(_) => fs::remove_file(&self.socket)?,
                Err(_) => {}
            }
            let listener = UnixListener::bind(&path.path)?;
            let mode = if self.socket.parent() == Some(&self.dir) { 0o600 } else { 0o660 };
            fs::set_permissions(&self.socket, Permissions::from_mode(mode))?;
            Ok((
                listener,
                SocketFile { path: self.socket.clone(), identity: identity(fs::symlink_metadata(&self.socket)) },
            ))
        };
        bind().map_err(|error| {
            anyhow::anyhow!("cannot listen on {}: {error}; give --socket another path", self.socket.display())
        })
    }
}

/// It is only for messages, so a full disk must not keep the store from opening.
fn write_pid(lock: &mut File) {
    let _ = writeln!(lock, "{:<10}", std::process::id());
}

/// A way to a socket that fits the kernel's 108 bytes, however deep its folder lies.
pub struct ShortPath {
    pub path: PathBuf,
    _folder: Option<File>,
}

impl ShortPath {
    pub fn to(socket: &Path) -> Self {
        let is_long = socket.as_os_str().len() >= 108;
        let folder = socket.parent().filter(|_| is_long).and_then(|parent| File::open(parent).ok());
        let through = |folder: &File| {
            Some(Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(socket.file_name()?))
        };
        Self { path: folder.as_ref().and_then(through).unwrap_or_else(|| socket.into()), _folder: folder }
    }
}

/// systemd's machine id or, in a container without one, the machine's name.
pub fn machine_id() -> String {
    let id = fs::read_to_string("/etc/machine-id").unwrap_or_default();
    if id.trim().is_empty() { machine_name() } else { id.trim().into() }
}
