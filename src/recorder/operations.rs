//! What a recorder does for the commands that are no questions, such as `import`, `pause` and `run`.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use gpulore_api::{Controller, Operation};
use gpulore_collector::Collector;
use gpulore_model::text::quoted;
use gpulore_query::{Call, Error, ErrorKind};
use gpulore_store::Store;

use super::{Recorder, Source, inventory};
use crate::import_stream;
use crate::settings::own_slurm_job;

const REMEMBERED_BACKUPS: usize = 16;

impl Controller for Recorder {
    fn perform(
        &self,
        operation: Operation,
        call: &Call,
        input: Box<dyn Read + Send>,
        output: &mut dyn Write,
    ) -> Result<(), Error> {
        let no_store =
            || Error::bad_argument(format!("{} works on a store, which --fleet-url has none of", operation.name()));
        let store = self.store.as_ref().ok_or_else(no_store)?;
        let argument = |name: &str| call.arguments.get(name).and_then(|value| value.as_str()).unwrap_or_default();
        self.audit.operation(operation, call, || match operation {
            Operation::Export => self.engine.export(call, output),
            // A backup's reply is the file itself, so its caller asks afterwards what that lacks.
            Operation::Check if !argument("backup").is_empty() => {
                let of_backup = self.backup_losses.lock().iter().find(|(id, _)| id == argument("backup")).cloned();
                serde_json::to_writer(output, &of_backup.unwrap_or_default().1).map_err(Error::failed)
            }
            Operation::Check => {
                let report = store.check_within(&call.deadline).map_err(Error::failed)?;
                serde_json::to_writer(output, &report).map_err(Error::failed)
            }
            Operation::Repair => {
                serde_json::to_writer(output, &store.repair(&|_| {}).map_err(Error::failed)?).map_err(Error::failed)
            }
            Operation::Backup => {
                let report = store.backup_with_report(output).map_err(Error::failed)?;
                let mut losses = self.backup_losses.lock();
                losses.push_front((argument("backup").into(), report.lost));
                losses.truncate(REMEMBERED_BACKUPS);
                Ok(())
            }
            Operation::Import => {
                let stored =
                    import_stream::receive(input, store).map_err(|error| Error::failed(format!("{error:#}")))?;
                serde_json::to_writer(output, &stored).map_err(Error::failed)
            }
            Operation::Pause => {
                let for_ms: i64 = argument("for_ms").parse().map_err(Error::bad_argument)?;
                self.collector()?.pause(for_ms).map_err(Error::failed)?;
                *self.paused_until.lock() = Instant::now().checked_add(Duration::from_millis(for_ms.unsigned_abs()));
                Ok(())
            }
            Operation::Resume => {
                *self.paused_until.lock() = None;
                self.collector().map(Collector::resume)
            }
            Operation::Run => output
                .write_all(self.claim_run(call, argument("claim"), argument("slurm_job"))?.as_bytes())
                .map_err(Error::failed),
            Operation::Forget => self.forget(store, argument("uuid"), argument("links") == "true"),
        })
    }
}

impl Recorder {
    fn collector(&self) -> Result<&Collector, Error> {
        match &self.source {
            Source::Gpus(collector) => Ok(collector),
            _ => Err(Error::failed("nothing here holds the driver, so there is nothing to pause or resume")),
        }
    }

    /// Gives the name that finds the run.
    fn claim_run(&self, call: &Call, claim: &str, slurm_job: &str) -> Result<String, Error> {
        let _open = self.stay_open()?;
        if self.engine.policy.access.hide_processes || call.access.hide_processes {
            return Err(Error::bad_argument("jobs are switched off by --no-processes"));
        }
        if let Some(own) = own_slurm_job().filter(|own| own != slurm_job) {
            let why = format!("the store's owner runs in the Slurm job {}, and may not see others' GPUs", quoted(&own));
            return Err(Error::failed(why));
        }
        let Source::Gpus(collector) = &self.source else { return Err(Error::failed("nothing here records real GPUs")) };
        let (pid, uid) =
            call.pid.zip(call.uid).ok_or_else(|| Error::failed("the recorder cannot tell who is calling"))?;
        let claim = serde_json::from_str(claim).map_err(Error::bad_argument)?;
        let job = collector.claim_run(pid, uid, claim).map_err(Error::failed)?;
        Ok(format!("{job}@{}", job.instance))
    }

    fn forget(&self, store: &Store, uuid: &str, only_links: bool) -> Result<(), Error> {
        let inventory = inventory(self.engine.visible_history().as_ref())?;
        let known =
            inventory.iter().filter(|gpu| !gpu.imported && !gpu.is_mig()).filter_map(|gpu| gpu.info.uuid.as_deref());
        let Some(uuid) = known.clone().find(|known| known.eq_ignore_ascii_case(uuid.trim())) else {
            let message = format!(
                "no GPU of this machine has the uuid {}; it has [{}]",
                quoted(uuid),
                known.collect::<Vec<_>>().join(", ")
            );
            return Err(Error::new(ErrorKind::UnknownGpu, message));
        };
        match &self.source {
            Source::Gpus(collector) if only_links => {
                collector.forget_links(uuid);
                return Ok(());
            }
            _ if only_links => return Err(Error::failed("--links needs a running recorder; start `gpulore serve`")),
            Source::Gpus(collector) => collector.forget(uuid).map_err(Error::failed)?,
            _ => {}
        }
        store.forget(uuid).map(drop).map_err(Error::failed)
    }
}
