//! Which GPUs a scheduler has set aside for which job.
//!
//! `folder` reads what Slurm's prolog writes, and `kubelet` asks Kubernetes. Both name GPUs in the ways that `devices`
//! knows. `stretches` turns their answers into records. While either cannot be read, allocations are unknown.

mod answer;
mod devices;
mod folder;
mod kubelet;
mod stretches;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::{Allocation, Allocations, JobKey, Timestamp};
use parking_lot::Mutex;

use crate::context::Context;
use crate::owner::Resolver;
use crate::source::Source;
use crate::state::{self, KnownGpu, Tracker};
use answer::Answer;
pub(crate) use answer::Grant;
use folder::Folder;
use kubelet::Kubelet;
use stretches::Stretches;

const MOST_TROUBLES_SHOWN: usize = 8;

#[derive(Clone, Debug)]
pub struct AllocationSettings {
    pub dir: Option<PathBuf>,
    /// After this long, a line in `dir` counts only while its job has a process on a GPU.
    pub max_age_ms: i64,
    pub pod_resources_socket: Option<PathBuf>,
}

impl AllocationSettings {
    pub(crate) fn names_a_source(&self) -> bool {
        self.dir.is_some() || self.pod_resources_socket.is_some()
    }
}

pub(crate) struct Schedulers {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    resolver: Arc<Resolver>,
    folder: Option<Folder>,
    kubelet: Option<Kubelet>,
    gpus: Vec<KnownGpu>,
    /// The names of the users that have allocations.
    users: HashMap<u32, String>,
    stretches: Stretches,
    present: Arc<Mutex<Allocations>>,
    logged: Vec<String>,
}

impl Source for Schedulers {
    const NAME: &str = gpulore_model::SourceHealth::ALLOCATIONS;
    const PERIOD: Duration = Duration::from_secs(2);

    fn poll(&mut self) -> Result<String, String> {
        // Schedulers name GPUs that are known only once the driver has been asked.
        self.tracker.await_settled();
        self.learn_gpus();
        let Answer { grants, unknown_gpus, troubles, .. } = self.ask();
        let now = self.context.clock.now();
        self.context.grants.lock().clone_from(&grants);
        let found = self.by_job(grants, now);
        let watched = self.gpus.iter().map(|gpu| gpu.uuid.clone()).filter(|uuid| !unknown_gpus.contains(uuid));
        let (present, records) = self.stretches.advance(now, found, watched.collect());
        for record in records {
            self.context.outlet.record(record);
        }
        let count = present.items.len();
        *self.present.lock() = present;
        self.tell(troubles).map_or_else(|| Ok(format!("jobs that have GPUs allocated: {count}")), Err)
    }
}

impl Schedulers {
    /// It keeps `present` up to date.
    pub(crate) fn new(
        settings: AllocationSettings,
        context: Arc<Context>,
        tracker: Arc<Tracker>,
        resolver: Arc<Resolver>,
        present: Arc<Mutex<Allocations>>,
    ) -> Self {
        Self {
            folder: settings.dir.map(|dir| Folder::new(context.clone(), dir, settings.max_age_ms)),
            kubelet: settings.pod_resources_socket.map(Kubelet::new),
            gpus: Vec::new(),
            users: HashMap::new(),
            stretches: Stretches::default(),
            logged: Vec::new(),
            context,
            tracker,
            resolver,
            present,
        }
    }

    fn learn_gpus(&mut self) {
        let mut gpus = self.tracker.read(state::inventory);
        // A GPU has no instances for a moment whenever the driver is loaded afresh.
        for gpu in gpus.iter_mut().filter(|gpu| gpu.instances.is_empty()) {
            if let Some(before) = self.gpus.iter_mut().find(|before| before.uuid == gpu.uuid) {
                gpu.instances = std::mem::take(&mut before.instances);
            }
        }
        self.gpus = gpus;
    }

    fn ask(&mut self) -> Answer {
        let mut answer = Answer::default();
        let of_folder = self.folder.as_mut().and_then(|folder| folder.read(&self.gpus, &mut answer).err());
        let of_kubelet = self.kubelet.as_mut().and_then(|kubelet| kubelet.read(&self.gpus, &mut answer).err());
        for failure in [of_folder, of_kubelet].into_iter().flatten() {
            answer.troubles.insert(0, failure);
            answer.unknown_gpus = self.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        }
        // Under --gpus, they may be the GPUs that are not to be shown.
        if self.context.settings.access.gpus.is_none() {
            answer
                .troubles
                .extend(answer.strange_devices.drain(..).map(|name| format!("{name} names no GPU that is known")));
        }
        answer
    }

    fn by_job(&mut self, grants: Vec<Grant>, now: Timestamp) -> Vec<Allocation> {
        self.users.retain(|uid, _| grants.iter().any(|grant| grant.uid == Some(*uid)));
        let mut jobs: BTreeMap<JobKey, Allocation> = BTreeMap::new();
        let mut user_database_answers = true;
        for Grant { job, device, uid, account, .. } in grants {
            if let Some(uid) = uid.filter(|uid| user_database_answers && !self.users.contains_key(uid)) {
                self.users.extend(self.resolver.user_name(uid).map(|name| (uid, name)));
                user_database_answers = self.users.contains_key(&uid);
            }
            let allocation = jobs.entry(job.clone()).or_insert_with(|| Allocation::new(job, Vec::new(), now));
            allocation.gpus.push(device.gpu);
            allocation.mig_uuids.extend(device.mig_uuids);
            allocation.user = allocation.user.take().or(uid.and_then(|uid| self.users.get(&uid).cloned()));
            allocation.account = allocation.account.take().or(account);
        }
        let holders = self.context.holders.computing();
        for allocation in jobs.values_mut() {
            for uuids in [&mut allocation.gpus, &mut allocation.mig_uuids] {
                uuids.sort();
                uuids.dedup();
            }
            if allocation.user.is_none() {
                let mut own = holders.iter().filter(|holder| allocation.has_process(&holder.process));
                allocation.user = own.find_map(|holder| holder.process.user.clone());
            }
        }
        jobs.into_values().collect()
    }

    /// Logs each trouble when it begins, and gives them all as one text.
    fn tell(&mut self, mut troubles: Vec<String>) -> Option<String> {
        if troubles.len() > MOST_TROUBLES_SHOWN {
            let more = troubles.split_off(MOST_TROUBLES_SHOWN).len();
            troubles.push(format!("and {more} more"));
        }
        for trouble in troubles.iter().filter(|trouble| !self.logged.contains(trouble)) {
            tracing::warn!("{trouble}");
        }
        self.logged = troubles;
        (!self.logged.is_empty()).then(|| self.logged.join(". "))
    }
}
