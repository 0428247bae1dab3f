//! The files of one process in `/proc`. Any of these reads may block.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use procfs::FromRead;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};

const MAX_FILE_BYTES: u64 = 32 * 1024;
/// An environment holds far more than the other files.
const MAX_ENVIRONMENT_BYTES: u64 = 1 << 20;

/// One process of this boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) pid: u32,
    pub(crate) start_ticks: u64,
}

impl Identity {
    pub(crate) fn of(stat: &Stat) -> Self {
        Self { pid: stat.pid.unsigned_abs(), start_ticks: stat.starttime }
    }

    /// `None` once it has gone, also if another process has its PID by now.
    pub(crate) fn stat(self, proc_root: &Path) -> Option<Stat> {
        stat(proc_root, self.pid).filter(|stat| stat.starttime == self.start_ticks)
    }
}

pub(crate) fn read(proc_root: &Path, pid: u32, file: &str) -> Option<String> {
    read_at_most(&proc_root.join(format!("{pid}/{file}")), MAX_FILE_BYTES)
}

/// Only its owner and root may read it.
pub(crate) fn environment(proc_root: &Path, pid: u32) -> Option<String> {
    read_at_most(&proc_root.join(format!("{pid}/environ")), MAX_ENVIRONMENT_BYTES)
}

/// procfs's own readers refuse a file that is not UTF-8, and a process chooses its name.
fn read_at_most(path: &Path, max_bytes: u64) -> Option<String> {
    let mut bytes = Vec::with_capacity(1024);
    File::open(path).ok()?.take(max_bytes).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub(crate) fn stat(proc_root: &Path, pid: u32) -> Option<Stat> {
    Stat::from_read(read(proc_root, pid, "stat")?.as_bytes()).ok()
}

/// The first word of a line of `status`.
pub(crate) fn status_field(proc_root: &Path, pid: u32, name: &str) -> Option<String> {
    let status = read(proc_root, pid, "status")?;
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(Into::into)
}

/// The real user.
pub(crate) fn uid(proc_root: &Path, pid: u32) -> Option<u32> {
    status_field(proc_root, pid, "Uid")?.parse().ok()
}

pub(crate) fn rss_bytes(stat: &Stat) -> u64 {
    stat.rss.saturating_mul(procfs::page_size())
}

pub(crate) fn ticks_to_ms(ticks: u64) -> i64 {
    i64::try_from(u128::from(ticks) * 1000 / u128::from(procfs::ticks_per_second())).unwrap_or(i64::MAX)
}

pub(crate) fn ticks_in(time: Duration) -> u64 {
    time.as_millis() as u64 * procfs::ticks_per_second() / 1000
}
