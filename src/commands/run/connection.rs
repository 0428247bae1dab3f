//! A run's way to a store: its owner's, this user's own, or else one that lasts only as long as the run.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use gpulore_api::Operation;
use gpulore_collector::RunClaim;
use gpulore_query::{Answerer, Arguments, Call, Error, ErrorKind, Transport};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Handle;

use super::report;
use crate::commands::common::start_runtime;
use crate::owner::{Remote, listening, names_nothing};
use crate::place::Place;
use crate::session::Session;
use crate::settings::{Role, Settings, own_slurm_job};

const SERVICE_WAIT: Duration = Duration::from_secs(2);
/// A service that has not come back by then has been stopped, and the run records by itself.
const GRACE: Duration = Duration::from_secs(3);

/// Dropping it closes the store.
pub(super) struct Connection {
    settings: Settings,
    runtime: &'static Handle,
    session: Arc<Session>,
    /// The owner that has taken the claim, and when it was last there.
    owner: Option<(u64, SystemTime)>,
    owner_seen: Instant,
    /// A store for this run alone, and why the usual one would not do.
    scratch: Option<(TempDir, String)>,
}

impl Connection {
    /// Makes the first claim too.
    pub(super) fn open(mut settings: Settings, claim: &RunClaim) -> anyhow::Result<Self> {
        anyhow::ensure!(!settings.source.demo, "the demo's GPUs run only its own simulated jobs");
        // A run is on this machine, whatever its user's questions go to.
        settings.source.url = None;
        // Whoever may not use the system service records into a store of their own.
        let source = &settings.source;
        if names_nothing(source) && Remote::find(&settings, SERVICE_WAIT).is_err() {
            settings.source.data_dir = Place::of(source).ok().map(|place| place.dir);
        }
        let runtime = start_runtime()?.handle();
        let claimed = |settings: Settings, scratch| {
            let session = Session::start(settings.clone(), runtime.clone(), Role::Quiet)?;
            let mut connection = Self { settings, runtime, session, owner: None, owner_seen: Instant::now(), scratch };
            connection.claim(claim).map(|_| connection)
        };
        let refusal = match claimed(settings.clone(), None) {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        // That is how an operator's --no-processes answers, which is not to be got around.
        if refusal.downcast_ref::<Error>().is_some_and(|error| error.kind == ErrorKind::BadArgument) {
            return Err(refusal);
        }
        let Ok(scratch) = tempfile::tempdir() else { return Err(refusal) };
        settings.source.data_dir = Some(scratch.path().into());
        settings.source.socket = None;
        claimed(settings, Some((scratch, format!("{refusal:#}")))).or(Err(refusal))
    }

    /// Repeats the claim to each new owner, since a crash may have lost it, and takes the place of one that has left.
    pub(super) fn keep_claim(&mut self, claim: &RunClaim) -> anyhow::Result<()> {
        match listening(&self.settings) {
            None if self.owner_seen.elapsed() < GRACE => {}
            None => self.renew_session().and_then(|()| self.claim(claim).map(drop))?,
            owner if owner == self.owner => self.owner_seen = Instant::now(),
            Some(_) => _ = self.claim(claim)?,
        }
        Ok(())
    }

    /// A session that has been a service's client never takes the store itself.
    fn renew_session(&mut self) -> anyhow::Result<()> {
        self.session.end();
        self.session = Session::start(self.settings.clone(), self.runtime.clone(), Role::Quiet)?;
        Ok(())
    }

    /// Gives the name that finds this very run.
    fn claim(&mut self, claim: &RunClaim) -> anyhow::Result<String> {
        let arguments = Arguments::from_iter([
            ("claim".into(), serde_json::to_string(claim)?.into()),
            ("slurm_job".into(), own_slurm_job().into()),
        ]);
        let reply = self.session.perform(Operation::Run, &Call::new(arguments, Transport::Cli));
        // An owner that has refused is not asked again.
        self.owner = listening(&self.settings);
        self.owner_seen = Instant::now();
        Ok(String::from_utf8(reply?)?)
    }

    /// Ends the run, and gives its report's JSON.
    pub(super) fn report(&mut self, ended: &RunClaim) -> anyhow::Result<String> {
        if listening(&self.settings).is_none() {
            self.renew_session()?;
        }
        self.session.hurry();
        let call = Call::new(Arguments::from_iter([("job".into(), self.claim(ended)?.into())]), Transport::Cli);
        let json = self.session.ask(report::question().context("there is no such question")?, &call)?;
        let Some((_, why)) = &self.scratch else { return Ok(json) };
        let mut report: Value = serde_json::from_str(&json)?;
        let notes = report.get_mut("notes").and_then(Value::as_array_mut).context("the report has no notes")?;
        notes.push(format!("This run was not stored, so `gpulore job` will not find it: {why}.").into());
        Ok(report.to_string())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.session.end();
    }
}
