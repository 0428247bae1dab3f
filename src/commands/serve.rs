//! `gpulore serve`: checks its settings, takes the store over from any `mcp`, and serves until a signal stops it.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use gpulore_api::{Guard, Tls};
use gpulore_query::Error;
use tokio::signal::unix::{SignalKind, signal};

use super::common::{start_runtime, stop_requested};
use crate::owner::{self, Owner, PATIENCE, RETRY};
use crate::place::{Lock, Place};
use crate::recorder::{Recorder, Role};
use crate::settings::{NetworkSettings, Settings};

/// How soon a deleted or replaced data directory is noticed.
const WATCH_EVERY: Duration = Duration::from_millis(500);

pub fn run(settings: &Settings, network: NetworkSettings) -> anyhow::Result<()> {
    let NetworkSettings { listen, insecure_no_auth, tls_cert, tls_key, allowed_hosts } = network;
    let guard = Guard { tokens: settings.source.tokens()?, allowed_hosts };
    let is_exposed = !listen.ip().to_canonical().is_loopback();
    if is_exposed && guard.tokens.is_none() && !insecure_no_auth {
        let why = format!(
            "--listen {listen} is open to the network; give --token-file, or --insecure-no-auth to let anyone read"
        );
        return Err(Error::bad_argument(why).into());
    }
    let tls = tls_cert.zip(tls_key).map(|(certificate, key)| Tls::load(&certificate, &key));
    let tls = tls.transpose().map_err(|why| anyhow!(why))?;
    gpulore_otlp::Exporter::check_env().map_err(Error::bad_argument)?;
    settings.notify.check(settings.fleet.fleet_url.is_some())?;
    let runtime = start_runtime()?;
    let stop = runtime.block_on(async {
        // logrotate scripts send it, and a terminal that closes is no reason to stop recording.
        drop(signal(SignalKind::hangup())?);
        stop_requested()
    })?;

    // In this order, a second `serve` names the first, and a taken port leaves the present owner undisturbed.
    let bind = || {
        TcpListener::bind(listen)
            .map_err(|error| anyhow!("cannot listen on {listen}: {error}; give --listen another address"))
    };
    let listener;
    let mut recorder;
    let mut owned = None;
    if let Some(url) = &settings.fleet.fleet_url {
        listener = bind()?;
        recorder = Arc::new(Recorder::of_fleet(settings, url, Role::Serve)?);
    } else {
        let place = Place::of(&settings.source)?;
        let claim = claim(&place)?;
        listener = bind()?;
        let lock = wait_for(PATIENCE, || place.try_own())?.ok_or_else(|| anyhow!(owner::silent_owner(&place)))?;
        let owner = Owner::take(settings, &place, lock, Role::Serve, Some(runtime.handle()))?;
        tracing::info!(
            "recording {} into {}",
            if settings.source.demo { "simulated GPUs" } else { "GPUs" },
            place.dir.display()
        );
        recorder = owner.recorder.clone();
        owned = Some((owner, claim, place));
    }
    if is_exposed && guard.tokens.is_some() && tls.is_none() {
        tracing::warn!("tokens cross the network in the clear; give --tls-cert and --tls-key");
    }
    tracing::info!("serving on {}://{}", if tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    let serve = |recorder: &Arc<Recorder>| {
        let _entered = runtime.enter();
        anyhow::Ok(owner::server(recorder).on_tcp(listener.try_clone()?, guard.clone(), tls.clone())?)
    };
    let mut listening = serve(&recorder)?;
    let mut serves_the_recorder = true;
    let mut stop = std::pin::pin!(stop);
    while runtime.block_on(async { tokio::time::timeout(WATCH_EVERY, &mut stop).await.is_err() }) {
        if let Some((owner, claim, place)) = &mut owned
            && owner.keep_place(settings, place, runtime.handle(), Some(claim))
        {
            recorder = owner.recorder.clone();
            serves_the_recorder = false;
        }
        // Recording goes on even if no descriptor is free just now.
        if !serves_the_recorder && let Ok(renewed) = serve(&recorder) {
            listening = renewed;
            serves_the_recorder = true;
        }
    }
    drop(listening);
    drop(listener);
    recorder.close()
}

fn claim(place: &Place) -> anyhow::Result<Lock> {
    // An `mcp` holds the lock for an instant to learn whether anyone else does.
    match wait_for(Duration::from_millis(300), || place.try_serve())? {
        Some(lock) => Ok(lock),
        None => bail!(
            "`gpulore serve` is already running on {}, as {}; stop it, or give another --data-dir",
            place.dir.display(),
            place.serve()
        ),
    }
}

fn wait_for(within: Duration, try_lock: impl Fn() -> anyhow::Result<Option<Lock>>) -> anyhow::Result<Option<Lock>> {
    let deadline = Instant::now() + within;
    loop {
        match try_lock()? {
            None if Instant::now() < deadline => std::thread::sleep(RETRY),
            lock => return Ok(lock),
        }
    }
}
