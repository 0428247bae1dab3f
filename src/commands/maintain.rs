//! `export`, `backup`, `check`, `pause`, `resume` and `forget`.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use gpulore_api::Operation;
use gpulore_model::text::inert;
use gpulore_model::time::format_duration_ms;
use gpulore_model::{Clock, SystemClock};
use gpulore_query::{Arguments, Call, Transport};
use gpulore_store::{CheckReport, Loss};
use rustix::fs::{AtFlags, CWD};

use super::common::{connect, print};
use crate::owner::{Connection, PATIENCE, Remote};
use crate::place::Place;
use crate::recorder::Role;
use crate::settings::Settings;

/// How long a `serve` that is starting waits for a command that reads the store by itself.
const SERVE_WAITS: Duration = Duration::from_secs(10);

fn connect_for(settings: &Settings, operation: Operation) -> anyhow::Result<Connection> {
    // A mistyped path would otherwise pass for a sound and empty store.
    let place = Place::of(&settings.source)?;
    if matches!(operation, Operation::Backup | Operation::Check) && !settings.source.demo && !place.has_a_store() {
        ensure!(Remote::find(settings, PATIENCE)?.is_some(), place.no_store());
    }
    let role = if operation == Operation::Forget { Role::Change } else { Role::OneCommand };
    let connection = connect(settings, role)?;
    if matches!(connection, Connection::Own(_)) && role == Role::OneCommand {
        std::thread::Builder::new().name("yield".into()).spawn(move || make_way_for_a_serve(&place))?;
    }
    Ok(connection)
}

/// Ends this process, which may be stuck on a pipe that nobody reads, rather than keep a `serve` from recording.
fn make_way_for_a_serve(place: &Place) {
    let mut last_alone = Instant::now();
    while last_alone.elapsed() < SERVE_WAITS {
        std::thread::sleep(SERVE_WAITS / 20);
        last_alone = if place.has_a_serve() { last_alone } else { Instant::now() };
    }
    let _ = writeln!(io::stderr(), "gpulore: stopped, since `gpulore serve` needs the store; run this command again");
    std::process::exit(1);
}

fn call(
    connection: &Connection,
    operation: Operation,
    arguments: Arguments,
    output: &mut dyn Write,
) -> anyhow::Result<()> {
    Ok(connection.backend().perform(operation, &Call::new(arguments, Transport::Cli), Box::new(io::empty()), output)?)
}

fn perform(
    settings: &Settings,
    operation: Operation,
    arguments: Arguments,
    output: &mut dyn Write,
) -> anyhow::Result<()> {
    call(&connect_for(settings, operation)?, operation, arguments, output)
}

/// A line for each of a list of losses.
pub fn loss_lines(losses: &[Loss]) -> Vec<String> {
    losses.iter().map(|loss| format!("lost: {}", inert(&loss.message))).collect()
}

fn argument(name: &str, value: impl ToString) -> Arguments {
    Arguments::from_iter([(name.into(), value.to_string().into())])
}

/// Standard output, remembering how much went out and whether its reader has gone.
struct Stdout {
    output: BufWriter<io::Stdout>,
    is_closed: bool,
    lines: usize,
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written =
            self.output.write(bytes).inspect_err(|error| self.is_closed = error.kind() == io::ErrorKind::BrokenPipe)?;
        self.lines += bytes[..written].iter().filter(|&&byte| byte == b'\n').count();
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush().inspect_err(|error| self.is_closed = error.kind() == io::ErrorKind::BrokenPipe)
    }
}

pub fn export(settings: &Settings, arguments: Arguments) -> anyhow::Result<()> {
    let mut stdout = Stdout { output: BufWriter::with_capacity(64 << 10, io::stdout()), is_closed: false, lines: 0 };
    let done = perform(settings, Operation::Export, arguments, &mut stdout).and_then(|()| Ok(stdout.flush()?));
    if done.is_ok() && stdout.lines <= 1 {
        crate::logging::write_line("gpulore: this window has no raw samples; try --window all, within --retention");
    }
    if stdout.is_closed { Ok(()) } else { done }
}

/// Writes the copy, and names what damage has kept out of it.
fn copy_store(settings: &Settings, output: &mut dyn Write) -> anyhow::Result<()> {
    let connection = connect_for(settings, Operation::Backup)?;
    let id = argument("backup", format!("{}-{}", std::process::id(), SystemClock.now().0));
    call(&connection, Operation::Backup, id.clone(), output)?;
    let mut json = Vec::new();
    call(&connection, Operation::Check, id, &mut json)?;
    let lines = loss_lines(&serde_json::from_slice::<Vec<Loss>>(&json)?);
    let _ =
        io::stderr().write_all(lines.iter().map(|line| format!("gpulore: {line}\n")).collect::<String>().as_bytes());
    Ok(output.flush()?)
}

/// Gives a file that has no name the name `path`, unless another file has that.
fn give_name(file: &mut File, folder: &Path, path: &Path) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.sync_all()?;
    let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
    if rustix::fs::linkat(CWD, unnamed, CWD, path, AtFlags::SYMLINK_FOLLOW).is_err() {
        // NFS, for one, cannot link such a file.
        let mut named = tempfile::NamedTempFile::new_in(folder)?;
        file.rewind()?;
        io::copy(file, &mut named)?;
        named.as_file().sync_all()?;
        named.persist_noclobber(path)?;
    }
    Ok(())
}

pub fn backup(settings: &Settings, path: &Path) -> anyhow::Result<()> {
    if path == Path::new("-") {
        return copy_store(settings, &mut io::stdout());
    }
    ensure!(
        !path.exists(),
        "{} exists, and is never overwritten; give another name, or remove it first",
        path.display()
    );
    let cannot_write = || format!("cannot write {}", path.display());
    // It has no name until it is whole, so nothing is left of it if this process is ended.
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut copy = tempfile::tempfile_in(folder).with_context(cannot_write)?;
    copy_store(settings, &mut copy)?;
    give_name(&mut copy, folder, path).with_context(cannot_write)?;
    let bytes = copy.metadata()?.len();
    print(&format!(
        "Wrote {} to {}. To restore it, make it the gpulore.redb of an empty data directory.\n",
        ByteSize(bytes),
        path.display()
    ))
}

pub fn check(settings: &Settings, as_json: bool) -> anyhow::Result<()> {
    let mut json = Vec::new();
    perform(settings, Operation::Check, Arguments::new(), &mut json)?;
    let report: CheckReport = serde_json::from_slice(&json)?;
    let damaged: Vec<_> = report.damaged.iter().map(|what| inert(what)).collect();
    if as_json {
        print(&(serde_json::to_string(&report)? + "\n"))?;
    } else if damaged.is_empty() {
        print(&format!("The store is sound: {} chunks were checked.\n", report.chunks))?;
    } else {
        print(&damaged.iter().map(|what| format!("damaged: {what}\n")).collect::<String>())?;
    }
    ensure!(
        damaged.is_empty(),
        "the store is damaged in {} places; the rest still answers, and `gpulore repair` saves all that is readable",
        damaged.len()
    );
    Ok(())
}

pub fn pause(settings: &Settings, for_ms: i64) -> anyhow::Result<()> {
    perform(settings, Operation::Pause, argument("for_ms", for_ms), &mut io::sink())?;
    print(&format!("The driver is released for {}, or until `gpulore resume`.\n", format_duration_ms(for_ms)))
}

pub fn resume(settings: &Settings) -> anyhow::Result<()> {
    perform(settings, Operation::Resume, Arguments::new(), &mut io::sink())?;
    print("Recording goes on.\n")
}

pub fn forget(settings: &Settings, uuid: &str, only_links: bool) -> anyhow::Result<()> {
    let mut arguments = argument("uuid", uuid);
    if only_links {
        arguments.extend(argument("links", true));
    }
    perform(settings, Operation::Forget, arguments, &mut io::sink())?;
    let outcome = if only_links {
        "has its links accepted as they are"
    } else {
        "is no longer reported missing. Its history stays"
    };
    print(&format!("{} {outcome}.\n", inert(uuid)))
}
