//! `export`, `backup`, `check`, `pause`, `resume` and `forget`.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use gpulore_api::Operation;
use gpulore_model::text::inert;
use gpulore_model::time::format_duration_ms;
use gpulore_query::{Arguments, Call, Transport};
use serde_json::Value;

use super::{connect, print};
use crate::owner::{PATIENCE, Remote};
use crate::place::Place;
use crate::settings::Settings;

fn perform(
    settings: &Settings,
    operation: Operation,
    arguments: Arguments,
    output: &mut dyn Write,
) -> anyhow::Result<()> {
    // Opening would make an empty store, and a mistyped path would then pass for a sound one.
    let place = Place::of(&settings.source)?;
    if matches!(operation, Operation::Backup | Operation::Check) && !settings.source.demo && !place.has_a_store() {
        let has_an_owner = Remote::find(settings, PATIENCE)?.is_some();
        ensure!(has_an_owner, "there is no gpulore.redb in {}; give the --data-dir that has it", place.dir.display());
    }
    Ok(connect(settings)?.backend().perform(
        operation,
        &Call::new(arguments, Transport::Cli),
        Box::new(io::empty()),
        output,
    )?)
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

pub fn backup(settings: &Settings, path: &Path) -> anyhow::Result<()> {
    if path == Path::new("-") {
        perform(settings, Operation::Backup, Arguments::new(), &mut io::stdout())?;
        return Ok(io::stdout().flush()?);
    }
    ensure!(
        !path.exists(),
        "{} exists, and is never overwritten; give another name, or remove it first",
        path.display()
    );
    let cannot_write = || format!("cannot write {}", path.display());
    // It gets its name only when it is whole.
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut copy = tempfile::NamedTempFile::new_in(folder).with_context(cannot_write)?;
    perform(settings, Operation::Backup, Arguments::new(), &mut copy)?;
    copy.as_file().sync_all().with_context(cannot_write)?;
    let bytes = copy.persist_noclobber(path).with_context(cannot_write)?.metadata()?.len();
    print(&format!(
        "Wrote {} to {}. To restore it, make it the gpulore.redb of an empty data directory.\n",
        ByteSize(bytes),
        path.display()
    ))
}

pub fn check(settings: &Settings, as_json: bool) -> anyhow::Result<()> {
    let mut json = Vec::new();
    perform(settings, Operation::Check, Arguments::new(), &mut json)?;
    let report: Value = serde_json::from_slice(&json)?;
    let damaged: Vec<_> =
        report["damaged"].as_array().into_iter().flatten().filter_map(Value::as_str).map(inert).collect();
    if as_json {
        print(&format!("{report}\n"))?;
    } else if damaged.is_empty() {
        print(&format!("The store is sound: {} chunks were checked.\n", report["chunks"]))?;
    } else {
        print(&damaged.iter().map(|what| format!("damaged: {what}\n")).collect::<String>())?;
    }
    ensure!(
        damaged.is_empty(),
        "the store is damaged in {} places; the rest still answers, and a backup brings them back",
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
