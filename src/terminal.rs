//! What an output can show, and keeping other output off a screen that is in use.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};

use gpulore_model::text::inert;
use gpulore_query::Layout;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::stdio::{dup2_stderr, dup2_stdout};

use crate::logging;

const USUAL_COLUMNS: u16 = 80;
/// How much of the end of what was held back is shown.
const LAST_BYTES: u64 = 4096;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The terminal's own width. A pipe or a serial line has none.
pub fn columns(output: impl AsFd) -> u16 {
    let own = rustix::termios::tcgetwinsize(output).ok().map(|size| size.ws_col);
    let declared = variable("COLUMNS").and_then(|columns| columns.parse().ok());
    [own, declared].into_iter().flatten().find(|&columns| columns > 0).unwrap_or(USUAL_COLUMNS)
}

/// Whether it is a terminal that obeys escape sequences.
pub fn is_a_screen(output: impl AsFd) -> bool {
    output.as_fd().is_terminal() && variable("TERM").is_none_or(|name| name != "dumb")
}

pub fn has_colour(output: impl AsFd) -> bool {
    is_a_screen(output) && variable("NO_COLOR").is_none()
}

/// SSH and containers often lose the locale on the way, so only one that names another encoding counts against it.
pub fn has_unicode() -> bool {
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable);
    locale.is_none_or(|locale| locale.to_lowercase().replace('-', "").contains("utf8"))
}

pub fn layout(output: impl AsFd) -> Layout {
    let output = output.as_fd();
    if output.is_terminal() { Layout::terminal(columns(output).into(), has_colour(output)) } else { Layout::default() }
}

/// Holds back logs, panics and whatever the driver's library prints. Dropping it shows the last of them.
pub struct HeldOutput {
    held: File,
    stdout: OwnedFd,
    stderr: OwnedFd,
}

impl HeldOutput {
    /// Also gives the real standard output.
    pub fn begin() -> io::Result<(Self, File)> {
        let this = Self {
            held: memfd_create("output", MemfdFlags::CLOEXEC)?.into(),
            stdout: io::stdout().as_fd().try_clone_to_owned()?,
            stderr: io::stderr().as_fd().try_clone_to_owned()?,
        };
        let screen = this.stdout.try_clone()?.into();
        dup2_stdout(&this.held)?;
        dup2_stderr(&this.held)?;
        Ok((this, screen))
    }

    fn restore(&mut self) -> io::Result<()> {
        dup2_stdout(&self.stdout)?;
        dup2_stderr(&self.stderr)?;
        let skipped = self.held.stream_position()?.saturating_sub(LAST_BYTES);
        self.held.seek(SeekFrom::Start(skipped))?;
        let mut last = Vec::new();
        self.held.read_to_end(&mut last)?;
        if skipped > 0 {
            logging::write_line(&format!("gpulore: {skipped} bytes of earlier messages are left out"));
        }
        String::from_utf8_lossy(&last).lines().for_each(|line| logging::write_line(&inert(line)));
        Ok(())
    }
}

impl Drop for HeldOutput {
    fn drop(&mut self) {
        // Nowhere is left to tell of a failure.
        let _ = self.restore();
    }
}
