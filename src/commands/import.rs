//! `gpulore import`. This process reads and checks the files, in its own zone; the store's owner gets only records.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::Context;
use gpulore_api::Operation;
use gpulore_import::{LogImport, LogOptions, LogReport};
use gpulore_model::{Access, Record};
use gpulore_query::{Arguments, Call, Transport};
use gpulore_store::ImportReport;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::common::{connect, print};
use crate::audit::as_inert_json;
use crate::cli::ImportArguments;
use crate::import_stream::Sender;
use crate::owner::Connection;
use crate::recorder::Role;
use crate::settings::Settings;
use crate::{import_report, import_summary};

pub fn run(settings: &Settings, arguments: ImportArguments, as_json: bool) -> anyhow::Result<()> {
    let ImportArguments { files, host, columns, gpu_count, start, every_ms, date_order } = arguments;
    let mut log = LogImport::new(LogOptions { host, columns, gpu_count, start, every_ms, date_order })?;
    for path in &files {
        let (input, bytes) = open(path).with_context(|| format!("cannot read {}", path.display()))?;
        log.read(&path.to_string_lossy(), progress(bytes, "reading")?.wrap_read(input))?;
    }
    let connection = connect(settings, Role::Change)?;
    let (report, samples) = store(&connection, log, settings.access.policy().access)?;
    if as_json {
        return print(&(as_inert_json(&import_report::json(&report, samples)?) + "\n"));
    }
    print(&import_report::text(&report, samples))?;
    if io::stdout().is_terminal() {
        let summary = import_summary::text(&report, |question, call| connection.backend().ask(question, call));
        print(&summary.unwrap_or_default())?;
    }
    print(&import_report::next_steps(&report, settings.source.data_dir.as_deref()))
}

/// A file, and its length if it has one.
fn open(path: &Path) -> io::Result<(Box<dyn Read>, Option<u64>)> {
    if path == Path::new("-") {
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    Ok((Box::new(file), metadata.is_file().then_some(metadata.len())))
}

/// Drawn only on a terminal.
fn progress(bytes: Option<u64>, doing: &'static str) -> anyhow::Result<ProgressBar> {
    let (bar, template) = match bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left"),
        None => (ProgressBar::no_length(), "{msg} {spinner} {bytes}"),
    };
    Ok(bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear))
}

/// Says of each record whether `access` lets it be stored. A GPU's own record comes before its others.
fn filter(access: &Access) -> impl FnMut(&Record) -> bool {
    let mut hidden = HashSet::new();
    move |record| match record {
        Record::Gpu(key, info) if access.gpus.as_ref().is_some_and(|gpus| !gpus.allows(info.index, info)) => {
            hidden.insert(key.clone());
            false
        }
        Record::Samples(samples) => !hidden.contains(&samples.gpu),
        Record::Processes(list) => !access.hide_processes && !hidden.contains(&list.gpu),
        _ => true,
    }
}

fn store(connection: &Connection, log: LogImport, access: Access) -> anyhow::Result<(LogReport, u64)> {
    let (records, pipe) = io::pipe()?;
    let mut reply = Vec::new();
    let sending = std::thread::spawn(move || {
        let mut sender = Sender::new(pipe)?;
        let mut is_allowed = filter(&access);
        let mut has_left_out = false;
        let mut report = log.finish_borrowed(&mut |record| {
            let is_kept = is_allowed(record);
            has_left_out |= !is_kept;
            if is_kept { sender.send(record) } else { Ok(()) }
        })?;
        report.notes.extend(has_left_out.then(|| "What --gpus or --no-processes hides was not stored.".to_owned()));
        sender.finish()?;
        anyhow::Ok(report)
    });
    let records = Box::new(progress(None, "storing")?.wrap_read(records));
    let stored = connection.backend().perform(
        Operation::Import,
        &Call::new(Arguments::new(), Transport::Cli),
        records,
        &mut reply,
    );
    let sent = sending.join().map_err(|_| anyhow::anyhow!("reading the log stopped unexpectedly"))?;
    // When one side fails the other sees only a closed pipe, so the one that has more to say is heard.
    let is_closed_pipe =
        |error: &anyhow::Error| format!("{error:#}").contains(&io::Error::from(rustix::io::Errno::PIPE).to_string());
    let mut report = match sent {
        Err(error) if is_closed_pipe(&error) => return Err(stored.err().map_or(error, Into::into)),
        sent => sent?,
    };
    stored?;
    let ImportReport { added, expired, .. } = serde_json::from_slice(&reply)?;
    report.notes.extend((expired > 0).then(|| {
        format!("{expired} values were left out, since their hours have expired in this store; import them under another --host.")
    }));
    Ok((report, added))
}
