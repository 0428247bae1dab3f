//! What several commands need: a way to the store, standard output, and a runtime for those that stay.

use std::io::{self, Write};

use anyhow::Context;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use crate::logging;
use crate::owner::Connection;
use crate::settings::{Role, Settings};

pub fn connect(settings: &Settings, role: Role) -> anyhow::Result<Connection> {
    let connection = Connection::open_as(settings, role)?;
    let recording = &settings.recording;
    if recording.retention_ms.or(recording.summary_retention_ms).is_some() || recording.max_bytes.is_some() {
        logging::write_line(match connection {
            Connection::Own(_) if role == Role::Change => {
                "gpulore: this command can raise a store's retention and size, but only `serve` and `mcp` lower them"
            }
            _ => "gpulore: retention and size stay as they are; give their flags to `serve` or `mcp`",
        });
    }
    Ok(connection)
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

/// For a command that stays. It is leaked, since dropping it would wait for a read of stdin.
pub fn start_runtime() -> anyhow::Result<&'static Runtime> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    // The usual soft limit is below the number of connections that a listener takes.
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).max_blocking_threads(32).enable_all().build()?;
    Ok(Box::leak(Box::new(runtime)))
}

/// Takes over the signals at once, and completes on one that asks to stop.
pub fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    // A file-size limit is then a failed write, like a full disk, rather than the end.
    drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
