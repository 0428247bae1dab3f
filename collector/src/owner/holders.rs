//! The processes in each GPU's latest list that `/proc` shows, for the other sources and for live answers.

use std::collections::HashMap;
use std::sync::Arc;

use gpulore_model::{GpuKey, Process, Timestamp, Vitals};
use parking_lot::Mutex;

use crate::proc_files::Identity;

#[derive(Clone)]
pub(crate) struct Holder {
    pub(crate) process: Arc<Process>,
    pub(crate) gpu: GpuKey,
    pub(crate) listed_at: Timestamp,
    pub(crate) vitals: Vitals,
    pub(crate) identity: Identity,
    /// Where its job's process tree begins, unless a run claims it.
    pub(crate) tree_root: Identity,
}

#[derive(Default)]
pub(crate) struct Holders(Mutex<HashMap<GpuKey, Vec<Holder>>>);

impl Holders {
    pub(super) fn set(&self, gpu: &GpuKey, holders: Vec<Holder>) {
        self.0.lock().insert(gpu.clone(), holders);
    }

    /// Without those that only draw, such as a desktop.
    pub(crate) fn computing(&self) -> Vec<Holder> {
        self.0.lock().values().flatten().filter(|holder| holder.process.is_holder()).cloned().collect()
    }

    pub(crate) fn vitals(&self, process: &Process) -> Vitals {
        let is_it = |known: &Process| (known.pid, known.incarnation) == (process.pid, process.incarnation);
        let lists = self.0.lock();
        let found = lists.values().flatten().filter(|holder| is_it(&holder.process));
        found.max_by_key(|holder| holder.listed_at).map(|holder| holder.vitals).unwrap_or_default()
    }
}
