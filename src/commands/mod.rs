//! What each command does.

mod ask;
mod health;
mod import;
mod maintain;
mod mcp;
mod repair;
mod serve;

use std::io::{self, Write};

use anyhow::Context;
use gpulore_query::Error;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use crate::cli::{self, Invocation, Recorder, Task};
use crate::logging;
use crate::owner::Connection;
use crate::recorder::Role;
use crate::settings::Settings;

/// Gives the exit status.
pub fn run(invocation: Invocation) -> anyhow::Result<i32> {
    match invocation {
        Invocation::Task(settings, task) => run_task(*settings, task),
        Invocation::Completions(shell) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli::command(), "gpulore", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| 0)
        }
    }
}

fn run_task(settings: Settings, task: Task) -> anyhow::Result<i32> {
    let _logging = logging::start(if matches!(task, Task::Record(_)) { Level::INFO } else { Level::ERROR })?;
    let takes_a_url = matches!(task, Task::Ask(_) | Task::Health(_) | Task::Record(Recorder::Mcp));
    if settings.source.url.is_some() && !takes_a_url {
        let why = "this command works only on the GPUs' own machine, so it takes no --url";
        return Err(Error::bad_argument(why).into());
    }
    match task {
        Task::Ask(asked) => return ask::run(&settings, asked),
        Task::Health(arguments) => return health::run(settings, arguments),
        Task::Record(Recorder::Serve(network)) => serve::run(&settings, network)?,
        Task::Record(Recorder::Mcp) => mcp::run(settings)?,
        Task::Import { log, json } => import::run(&settings, log, json)?,
        Task::Export(arguments) => maintain::export(&settings, arguments.0)?,
        Task::Backup { file } => maintain::backup(&settings, &file)?,
        Task::Check { json } => maintain::check(&settings, json)?,
        Task::Repair { json } => repair::run(&settings, json)?,
        Task::Pause { for_ms } => maintain::pause(&settings, for_ms)?,
        Task::Resume => maintain::resume(&settings)?,
        Task::Forget { uuid, links } => maintain::forget(&settings, &uuid, links)?,
    }
    Ok(0)
}

fn connect(settings: &Settings, role: Role) -> anyhow::Result<Connection> {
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
fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

/// For a command that stays. It is leaked, since dropping it would wait for a read of stdin.
fn start_runtime() -> anyhow::Result<&'static Runtime> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    // The usual soft limit is below the number of connections that a listener takes.
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).max_blocking_threads(32).enable_all().build()?;
    Ok(Box::leak(Box::new(runtime)))
}

/// Takes over the signals at once, and completes on one that asks to stop.
fn stop_requested() -> io::Result<impl Future<Output = ()>> {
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
