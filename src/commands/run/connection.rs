//! A run's way to a store: its owner's, this user's own, or else one that lasts only as long as the run.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gpulore_api::Operation;
use gpulore_collector::RunClaim;
use gpulore_query::{Answerer, Arguments, Call, Error, ErrorKind, Transport};
use serde_json::Value;
use tempfile::TempDir;

use super::report;
use crate::commands::common::start_runtime;
use crate::owner::Remote;
use crate::place::Place;
use crate::session::Session;
use crate::settings::{Role, Settings, own_slurm_job};

const SERVICE_WAIT: Duration = Duration::from_secs(2);

/// Dropping it closes the store.
pub(super) struct Connection {
    session: Arc<Session>,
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
        if source.data_dir.is_none() && source.socket.is_none() && Remote::find(&settings, SERVICE_WAIT).is_err() {
            settings.source.data_dir = Place::of(source).ok().map(|place| place.dir);
        }
        let runtime = start_runtime()?.handle();
        let claimed = |settings, scratch| {
            let connection = Self { session: Session::start(settings, runtime.clone(), Role::Quiet)?, scratch };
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

    /// Gives the name that finds this very run.
    pub(super) fn claim(&self, claim: &RunClaim) -> anyhow::Result<String> {
        let arguments = Arguments::from_iter([
            ("claim".into(), serde_json::to_string(claim)?.into()),
            ("slurm_job".into(), own_slurm_job().into()),
        ]);
        Ok(String::from_utf8(self.session.perform(Operation::Run, &Call::new(arguments, Transport::Cli))?)?)
    }

    /// Ends the run, and gives its report's JSON.
    pub(super) fn report(&self, ended: &RunClaim) -> anyhow::Result<String> {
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
