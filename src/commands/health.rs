//! `gpulore health`. Whatever goes wrong, it gives one line and a status in time: a scheduler acts on nothing else.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpulore_api::Service;
use gpulore_query::{Arguments, Call, Error, Fitness, Transport};

use super::common::print;
use crate::audit::as_inert_json;
use crate::cli::HealthArguments;
use crate::owner::Connection;
use crate::place::Place;
use crate::recorder::{Recorder, Role};
use crate::settings::Settings;

/// Slurm shows a node's reason in tables, and keeps it in its database.
const MAX_LINE_CHARS: usize = 250;

/// Gives the exit status.
pub fn run(settings: Settings, given: HealthArguments) -> anyhow::Result<i32> {
    if settings.fleet.fleet_url.is_some() && settings.source.url.is_none() {
        return Err(Error::bad_argument("health judges one node, so it takes no --fleet-url; use diagnose").into());
    }
    let timeout = Duration::from_millis(given.timeout_ms.unsigned_abs());
    let deadline = Instant::now() + timeout;
    let arguments = Arguments::from_iter([
        ("expect_gpus".into(), given.expect_gpus.map(|count| count.to_string()).unwrap_or_default().into()),
        ("strict".into(), given.strict.to_string().into()),
        ("timeout".into(), format!("{}ms", given.timeout_ms).into()),
    ]);
    let (sender, verdicts) = mpsc::channel();
    std::thread::Builder::new().name("health".into()).spawn(move || {
        let call = Call::new(arguments, Transport::Cli);
        if let Err(error) = judge(&settings, &call, timeout, |fitness| _ = sender.send(fitness)) {
            _ = sender.send(Fitness::unfit(&format!("{error:#}")));
        }
    })?;
    let fitness = verdicts.recv_timeout(timeout).unwrap_or_else(|_| Fitness::overdue(given.timeout_ms));
    let text = if given.json { as_inert_json(&serde_json::to_string(&fitness)?) } else { line(&fitness) };
    print(&(text + "\n"))?;
    // What it has just recorded is stored as the thread ends.
    _ = verdicts.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    Ok(if fitness.healthy { 0 } else { 1 })
}

/// Asks the store's owner. Without one it records for a moment, into the store if it can, so that each check knows
/// which GPUs and links the earlier ones saw.
fn judge(settings: &Settings, call: &Call, timeout: Duration, tell: impl Fn(Fitness)) -> anyhow::Result<()> {
    let answer = |(_, json): (bool, String)| -> anyhow::Result<()> {
        tell(serde_json::from_str(&json)?);
        Ok(())
    };
    match Connection::open_as(settings, Role::HealthCheck) {
        Ok(Connection::Remote(remote)) => answer(remote.health(call, timeout)?),
        Ok(Connection::Own(owner)) => answer(owner.recorder.health(call)?),
        Ok(Connection::Fleet(recorder)) => answer(recorder.health(call)?),
        Err(error) if should_have_an_owner(settings) => Err(error),
        // A home that is full or read-only says nothing about the GPUs.
        Err(error) => {
            crate::logging::write_line(&format!("gpulore: checking without the store: {error:#}"));
            let scratch = tempfile::tempdir()?;
            let recorder = Recorder::open(settings, scratch.path(), Role::HealthCheck)?;
            answer(recorder.health(call)?).and(recorder.close())
        }
    }
}

/// A recorder that does not answer may know of a fault, so the GPUs alone cannot stand in for it.
fn should_have_an_owner(settings: &Settings) -> bool {
    let source = &settings.source;
    source.url.is_some() || source.socket.is_some() || Place::of(source).is_ok_and(|place| place.socket.exists())
}

fn line(fitness: &Fitness) -> String {
    let label = if fitness.simulated { "SIMULATED " } else { "" };
    let text = match fitness.gpu_count {
        Some(count) if fitness.healthy => {
            let caveat = if fitness.is_a_first_look { " (no recorder is running)" } else { "" };
            format!("{label}healthy: {count} GPU{}{caveat}", if count == 1 { "" } else { "s" })
        }
        _ => format!("{label}{}", fitness.reasons.join("; ")),
    };
    // scontrol strips quotation marks from a reason's ends, and sacctmgr parts its columns with bars.
    let plain = gpulore_model::text::inert(&text).replace(['"', '\'', '`', '|'], "");
    match plain.char_indices().nth(MAX_LINE_CHARS) {
        Some((cut, _)) => format!("{}...", &plain[..cut]),
        None => plain,
    }
}
