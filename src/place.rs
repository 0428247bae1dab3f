//! A store's folder, its socket, and the locks that say who owns it.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use crate::settings::{SourceSettings, machine_name};

/// Held by whichever process has the store open.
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
    _file: File,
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
        self.dir.join("gpulore.redb").exists()
    }

    /// `None` while another process owns the store. An error if that one is suspended, since waiting will not help.
    pub fn try_own(&self) -> anyhow::Result<Option<Lock>> {
        let lock = self.try_lock(OWNER_LOCK)?;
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

    fn try_lock(&self, name: &str) -> anyhow::Result<Option<Lock>> {
        let attempt = || -> io::Result<Option<Lock>> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            let mut file = OpenOptions::new().write(true).create(true).truncate(false).open(self.dir.join(name))?;
            match file.try_lock() {
                Ok(()) => {
                    // Only for messages, so a full disk must not keep the store from opening.
                    let _ = writeln!(file, "{:<10}", std::process::id());
                    Ok(Some(Lock { _file: file }))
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
    pub fn listen(&self) -> anyhow::Result<UnixListener> {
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
            Ok(listener)
        };
        bind().map_err(|error| {
            anyhow::anyhow!("cannot listen on {}: {error}; give --socket another path", self.socket.display())
        })
    }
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
