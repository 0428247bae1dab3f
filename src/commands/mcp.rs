//! `gpulore mcp`: speaks MCP on stdin and stdout for a [`Session`], until its client leaves.

use std::sync::Arc;
use std::time::Duration;

use gpulore_query::{Answerer, Error};
use tokio::signal::unix::{SignalKind, signal};

use super::common::{start_runtime, stop_requested};
use crate::recorder::{Recorder, Role};
use crate::session::Session;
use crate::settings::Settings;

/// How soon a dead parent is noticed.
const WATCH_EVERY: Duration = Duration::from_millis(250);

pub fn run(settings: Settings) -> anyhow::Result<()> {
    if settings.source.url.is_none() {
        gpulore_otlp::Exporter::check_env().map_err(Error::bad_argument)?;
    }
    let stdout = crate::system::take_stdout()?;
    let parent = rustix::process::getppid();
    let runtime = start_runtime()?;
    let (stop, mut hangup) =
        runtime.block_on(async { anyhow::Ok((stop_requested()?, signal(SignalKind::hangup())?)) })?;
    let mut session = None;
    let answerer: Arc<dyn Answerer> = match settings.fleet.fleet_url.as_ref().filter(|_| settings.source.url.is_none())
    {
        Some(url) => Arc::new(Recorder::of_fleet(&settings, url, Role::Mcp)?),
        None => session.insert(Session::start(settings, runtime.handle().clone(), Role::Mcp)?).clone(),
    };
    let orphaned = async {
        while rustix::process::getppid() == parent {
            tokio::time::sleep(WATCH_EVERY).await;
        }
    };
    let served = runtime.block_on(async {
        tokio::select! {
            served = gpulore_mcp::serve_stdin(answerer.clone(), stdout) => served,
            () = stop => Ok(()),
            _ = hangup.recv() => Ok(()),
            () = orphaned => Ok(()),
        }
    });
    if let Some(session) = session {
        session.end();
    }
    Ok(served?)
}
