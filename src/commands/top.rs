//! `gpulore top`: gives the view something to ask, and the terminal.

use std::io::stdout;
use std::sync::Arc;

use gpulore_model::time::{SECOND_MS, local_zone_name, parse_time};
use gpulore_model::{Clock, SystemClock};
use gpulore_query::{Answerer, Error};
use gpulore_top::Options;

use super::common::{connect, print, start_runtime};
use crate::cli::TopArguments;
use crate::owner::{PATIENCE, Remote};
use crate::recorder::{Recorder, Role};
use crate::session::Session;
use crate::settings::Settings;
use crate::terminal::{self, HeldOutput};

pub fn run(settings: Settings, arguments: TopArguments) -> anyhow::Result<()> {
    let fleet_url = settings.fleet.fleet_url.clone().filter(|_| settings.source.url.is_none());
    let is_once = arguments.once || !terminal::is_a_screen(stdout());
    // A fleet has nothing new between two exported points.
    let options = options(arguments, if fleet_url.is_some() { settings.recording.otlp_step_ms } else { SECOND_MS })?;
    if is_once {
        let connection = connect(&settings, Role::OneCommand)?;
        return print(&gpulore_top::once(
            connection.backend(),
            options,
            terminal::columns(stdout()),
            SystemClock.now(),
        )?);
    }
    let (_held, screen) = HeldOutput::begin()?;
    let mut session = None;
    let answerer: Arc<dyn Answerer> = if let Some(url) = fleet_url {
        Arc::new(Recorder::of_fleet(&settings, &url, Role::OneCommand)?)
    } else if let Some(remote) = lasting_owner(&settings)? {
        Arc::new(remote)
    } else {
        gpulore_otlp::Exporter::check_env().map_err(Error::bad_argument)?;
        session.insert(Session::start(settings, start_runtime()?.handle().clone(), Role::Quiet)?).clone()
    };
    let shown = gpulore_top::run(answerer, &SystemClock, options, screen);
    if let Some(session) = session {
        session.end();
    }
    Ok(shown?)
}

/// A `serve` is never taken over from, so one connection will do, where a session would look for the owner at each call.
fn lasting_owner(settings: &Settings) -> anyhow::Result<Option<Remote>> {
    let remote = Remote::find(settings, PATIENCE)?;
    // Only a session writes the caller's own audit log.
    Ok(remote.filter(|remote| remote.info.lasting && settings.access.audit_log.is_none()))
}

fn options(arguments: TopArguments, usual_refresh_ms: i64) -> Result<Options, Error> {
    let now = SystemClock.now();
    let at = arguments.at.map(|text| parse_time(&text, now)).transpose();
    let at = at.map_err(|error| Error::bad_argument(format!("--at: {error}")))?.map(|time| time.at);
    if let Some(at) = at.filter(|&at| at > now) {
        return Err(Error::bad_argument(format!("--at: {} is yet to come", at.to_local())));
    }
    Ok(Options {
        at,
        window_ms: arguments.window_ms,
        host: arguments.host,
        indices: arguments.indices,
        filter: arguments.filter.unwrap_or_default(),
        refresh_ms: arguments.refresh_ms.unwrap_or(usual_refresh_ms),
        user: std::env::var("USER").ok(),
        zone: local_zone_name(),
        colour: terminal::has_colour(stdout()),
        ascii: arguments.ascii || !terminal::has_unicode(),
    })
}
