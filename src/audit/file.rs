//! The audit log's file, which holds whole lines only, also on a full disk.
//!
//! A thread of its own writes it, so that a hung disk or an unread pipe holds no call up for more than a second.
//! The file is opened for each line, so that rotating it needs no signal.

use std::fs::{File, OpenOptions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender, TrySendError};
use std::time::Duration;

use crate::logging;

const MAX_WAITING_LINES: usize = 32;
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub struct AuditFile {
    path: PathBuf,
    lines: SyncSender<Line>,
}

struct Line {
    /// A JSON object, without the answer.
    entry: String,
    answer: String,
    /// Dropped once the line has been dealt with.
    _done: SyncSender<()>,
}

impl AuditFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // A named pipe's reader would take a closed file for the end.
        let first_opened = open(path)?;
        let kept_open = (!first_opened.metadata()?.is_file()).then_some(first_opened);
        let (lines, waiting) = mpsc::sync_channel::<Line>(MAX_WAITING_LINES);
        let own_path = path.to_owned();
        std::thread::Builder::new().name("audit".into()).spawn(move || {
            let _kept_open = kept_open;
            let mut losses_told = logging::lost_audit_lines();
            for line in waiting {
                let losses = logging::lost_audit_lines();
                match append_whole(&own_path, &line.text(losses - losses_told)) {
                    Ok(()) => losses_told = losses,
                    Err(error) => line.lose(&own_path, &error.to_string()),
                }
            }
        })?;
        Ok(Self { path: path.into(), lines })
    }

    /// Returns once the line is written, or lost, or has waited too long.
    pub fn append(&self, entry: String, answer: String) {
        let (done, is_done) = mpsc::sync_channel(0);
        match self.lines.try_send(Line { entry, answer, _done: done }) {
            Ok(()) => drop(is_done.recv_timeout(LONGEST_WAIT)),
            Err(TrySendError::Full(line) | TrySendError::Disconnected(line)) => {
                line.lose(&self.path, "writing it hangs")
            }
        }
    }
}

impl Line {
    fn text(&self, lost_before: u64) -> String {
        let fields = self.entry.strip_suffix('}').unwrap_or(&self.entry);
        let loss = if lost_before > 0 { format!(",\"lines_lost_before\":{lost_before}") } else { String::new() };
        format!("{fields}{loss},\"answer\":{}}}\n", self.answer)
    }

    fn lose(&self, path: &Path, why: &str) {
        logging::note_lost_audit_line(format!("{}: {why}", path.display()));
        logging::write_line(&self.entry);
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

fn append_whole(path: &Path, line: &str) -> io::Result<()> {
    let mut file = open(path)?;
    if ends_in_a_torn_line(path, &file) {
        file.write_all(b"\n")?;
    }
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        match file.write(rest) {
            Ok(length) if length > 0 => rest = &rest[length..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            failed => {
                let _ = take_back(&mut file, (line.len() - rest.len()) as u64);
                return Err(failed.err().unwrap_or_else(|| io::ErrorKind::WriteZero.into()));
            }
        }
    }
    Ok(())
}

/// Removes the bytes that were just written, unless another process has appended to them.
fn take_back(file: &mut File, bytes: u64) -> io::Result<()> {
    let end = file.stream_position()?;
    if bytes > 0 && file.metadata()?.len() == end { file.set_len(end.saturating_sub(bytes)) } else { Ok(()) }
}

/// A power cut leaves one, and so does a full disk under a file that may only be appended to.
fn ends_in_a_torn_line(path: &Path, file: &File) -> bool {
    let length = file.metadata().ok().filter(|found| found.is_file()).map_or(0, |found| found.len());
    let mut last = [0];
    length > 0 && File::open(path).and_then(|file| file.read_exact_at(&mut last, length - 1)).is_ok() && last != *b"\n"
}
