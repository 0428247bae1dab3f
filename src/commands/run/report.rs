//! Where a run's report goes. Without one from the store, what the command's parent knows stands in for it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use gpulore_collector::{RunClaim, RunEnd};
use gpulore_model::text::inert;
use gpulore_model::{JobEnd, Timestamp};
use gpulore_query::Entry;
use serde_json::json;

use crate::audit::as_inert_json;

pub(super) fn question() -> Option<&'static Entry> {
    Entry::find("job")
}

/// Standard error, and the file of `--report`.
pub(super) struct Destination(Option<PathBuf>);

impl Destination {
    pub(super) fn new(file: Option<PathBuf>) -> Self {
        Self(file)
    }

    /// Whether it names a descriptor that must stay open, as `-` and a shell's `>(jq)` do.
    pub(super) fn is_a_descriptor(&self) -> bool {
        self.0.as_ref().is_some_and(|file| is_stdout(file) || file.starts_with("/dev") || file.starts_with("/proc"))
    }

    /// `report` is its JSON, or why there is none. Nothing that fails here changes the exit status.
    pub(super) fn deliver(&self, report: Result<String, String>, claim: &RunClaim, end: &RunEnd) {
        let with_text = |json: String| {
            let layout = crate::terminal::layout(std::io::stderr());
            let text = question().ok_or("it cannot be shown")?.text_in(&json, layout).map_err(|error| error.message)?;
            Ok((text, json))
        };
        let (text, json) = report.and_then(with_text).unwrap_or_else(|why| stand_in(&why, claim, end.end, end.at));
        self.send(&format!("\n{text}"), &json);
    }

    /// The file is written all the same, or an earlier run's report would pass for this one's.
    pub(super) fn tell_of_no_start(&self, why: &str, claim: &RunClaim, code: i32) {
        let (_, json) = stand_in(why, claim, JobEnd::Exited { code }, claim.started_at);
        self.send(&format!("gpulore: {why}\n"), &json);
    }

    fn send(&self, text: &str, json: &str) {
        let written = self.0.as_ref().map(|file| (file, write(file, &(as_inert_json(json) + "\n"))));
        _ = write!(io::stderr(), "{text}");
        if let Some((file, Err(error))) = written {
            _ = writeln!(io::stderr(), "gpulore: cannot write --report {}: {error}", inert(&file.to_string_lossy()));
        }
    }
}

fn is_stdout(file: &Path) -> bool {
    file == "-" || file == "/dev/stdout"
}

fn write(file: &Path, json: &str) -> io::Result<()> {
    if is_stdout(file) {
        return io::stdout().write_all(json.as_bytes());
    }
    // A named pipe that nobody reads is then an error, not a wait.
    let mut options = File::options();
    options.write(true).create(true).truncate(true).custom_flags(libc::O_NONBLOCK);
    options.open(file)?.write_all(json.as_bytes())
}

/// Its text and its JSON.
fn stand_in(why: &str, claim: &RunClaim, end: JobEnd, ended_at: Timestamp) -> (String, String) {
    let (outcome, exit_code) = match end {
        JobEnd::Exited { code: 0 } => ("succeeded", Some(0)),
        JobEnd::Exited { code } => ("failed", Some(code)),
        JobEnd::Killed { signal } => ("failed", Some(128 + signal)),
        _ => ("unknown", None),
    };
    let job_id = format!("run:{}", claim.label);
    let seconds = (ended_at - claim.started_at).max(0) as f64 / 1000.0;
    let note = format!("There is no report on its GPUs: {}.", why.trim_end_matches('.'));
    let code = exit_code.filter(|&code| code != 0).map(|code| format!(" with exit code {code}")).unwrap_or_default();
    let text = format!("{job_id}: {outcome}{code} after {seconds:.1}s\nnote: {}\n", inert(&note));
    let json = json!({
        "complete": false,
        "notes": [note],
        "job_id": job_id,
        "name": claim.program,
        "started_at": claim.started_at,
        "ended_at": ended_at,
        "duration_seconds": seconds,
        "outcome": outcome,
        "exit_code": exit_code,
    });
    (text, json.to_string())
}
