//! A JSON line for every call, kept where the caller's answer cannot change it.
//!
//! Lines go to stderr, or with their answers to a file. A call is answered even if its line cannot be written;
//! the line is then counted in `status`, and goes to stderr without its answer.

mod file;

use std::time::Instant;

use anyhow::Context;
use gpulore_api::Operation;
use gpulore_model::text::is_inert;
use gpulore_model::{Clock, SystemClock};
use gpulore_query::{Call, Entry, Error};
use serde_json::json;

use self::file::AuditFile;
use crate::logging;
use crate::settings::{Role, Settings};

/// No valid call comes near it, and one that is refused must not fill the disk.
const MAX_ARGUMENT_BYTES: usize = 16 << 10;

pub enum Audit {
    File(AuditFile),
    Stderr,
    Nowhere,
}

impl Audit {
    pub fn new(settings: &Settings, role: Role) -> anyhow::Result<Self> {
        let Some(path) = &settings.access.audit_log else {
            return Ok(if role.stays() && role != Role::Quiet { Self::Stderr } else { Self::Nowhere });
        };
        AuditFile::open(path).map(Self::File).with_context(|| format!("cannot write --audit-log {}", path.display()))
    }

    pub fn question(
        &self,
        question: &Entry,
        call: &Call,
        ask: impl FnOnce() -> Result<String, Error>,
    ) -> Result<String, Error> {
        let began = Instant::now();
        let answer = ask();
        self.write(question.tool, call, began, answer.as_ref().map(String::as_str));
        answer
    }

    pub fn operation(
        &self,
        operation: Operation,
        call: &Call,
        run: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let began = Instant::now();
        let done = run();
        self.write(operation.name(), call, began, done.as_ref().map(|()| "null"));
        done
    }

    fn write(&self, tool: &str, call: &Call, began: Instant, answer: Result<&str, &Error>) {
        let argument_bytes = serde_json::to_vec(&call.arguments).map_or(0, |text| text.len());
        let arguments = match argument_bytes {
            ..=MAX_ARGUMENT_BYTES => json!(call.arguments),
            _ => json!({"omitted_bytes": argument_bytes}),
        };
        let mut entry = json!({
            "time": SystemClock.now(),
            "transport": call.transport.name(),
            "tool": tool,
            "arguments": arguments,
            "outcome": answer.map_or_else(|error| json!(error.kind), |_| "ok".into()),
            "duration_ms": began.elapsed().as_micros() as f64 / 1000.0,
        });
        if let Err(error) = answer {
            entry["error"] = error.message.as_str().into();
        }
        match self {
            Self::Nowhere => {}
            Self::Stderr => logging::write_line(&as_inert_json(&entry.to_string())),
            Self::File(file) => file.append(as_inert_json(&entry.to_string()), as_inert_json(answer.unwrap_or("null"))),
        }
    }
}

/// The same JSON, with an escape for each character that JSON allows but a terminal would obey.
pub fn as_inert_json(json: &str) -> String {
    let mut inert = String::with_capacity(json.len());
    for c in json.chars() {
        // Inside a string, a line's end is escaped already.
        if is_inert(c) || c == '\n' { inert.push(c) } else { inert += &format!("\\u{:04x}", u32::from(c)) }
    }
    inert
}
