//! Reading jobs: which there were, from the processes on the GPUs, and the accounts that their machines kept of them.

use std::collections::HashMap;
use std::sync::Arc;

use super::page::Page;
use super::processes::{ProcessOrder, ProcessQuery, ProcessReader};
use crate::{
    GpuId, Grouping, JobAccount, JobKey, JobKind, Process, ProcessFilter, ProcessRecord, ProcessUsage, ReadError,
    Timestamp, UsageGroup, UsageKey, Window,
};

/// The most processes that are read to find the jobs of a window.
const MOST_PROCESSES: usize = 200_000;

pub trait JobReader: ProcessReader {
    /// The jobs that had a matching compute process on a GPU in the window, the one that started last first. By default they
    /// are grouped from those processes; a reader with an index of jobs can be quicker.
    fn jobs(&self, query: &JobQuery) -> Result<Page<JobSpan>, ReadError> {
        let JobQuery { gpus, window, filter, limit } = query.clone();
        let order = ProcessOrder::PeakMemory;
        let found = self.processes(&ProcessQuery { gpus, window, filter, order, limit: MOST_PROCESSES })?;
        if found.total > found.items.len() && found.items.len() >= MOST_PROCESSES {
            let why = format!("{} processes are too many to group into jobs; ask about a shorter window", found.total);
            return Err(ReadError::Refused(why));
        }
        let mut jobs = JobSpan::all_of(&found.items);
        let total = jobs.len();
        jobs.truncate(limit);
        Ok(Page { total, items: jobs })
    }

    /// What each process and allocation used: at least those that match, and perhaps others too.
    fn usage_of(
        &self,
        gpus: &[GpuId],
        window: Window,
        _filter: &ProcessFilter,
    ) -> Result<Vec<ProcessUsage>, ReadError> {
        let of_a_process = |UsageGroup { key, usage }| match key {
            UsageKey::Process(gpu, process) => Some(ProcessUsage { gpu, process, usage }),
            _ => None,
        };
        Ok(self.usage(gpus, window, Grouping::Process, None)?.groups.into_iter().filter_map(of_a_process).collect())
    }

    /// The accounts of this machine whose `since` to `until` touches `window`, in no order.
    fn job_accounts(&self, _window: Window) -> Result<Vec<JobAccount>, ReadError> {
        Ok(Vec::new())
    }

    /// At least those accounts that are of this kind and name, also from a reader of many machines.
    fn accounts_of(&self, window: Window, _kind: JobKind, _name: Option<&str>) -> Result<Vec<JobAccount>, ReadError> {
        self.job_accounts(window)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobQuery {
    /// Physical GPUs.
    pub gpus: Vec<GpuId>,
    pub window: Window,
    pub filter: ProcessFilter,
    pub limit: usize,
}

/// The processes that have one key, as far as they lie in a window.
#[derive(Clone, Debug, PartialEq)]
pub struct JobSpan {
    pub key: JobKey,
    /// In order.
    pub gpus: Vec<GpuId>,
    /// The first and last sample of all of those processes, which may lie outside the window.
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// One of them, which gives the job its user and program.
    pub process: Arc<Process>,
}

impl JobSpan {
    /// The one that started last first. Each has the first of its `records` as its `process`.
    pub fn all_of(records: &[ProcessRecord]) -> Vec<Self> {
        let mut by_key: HashMap<JobKey, Self> = HashMap::new();
        for ProcessRecord { gpu, process, first_seen, last_seen, .. } in
            records.iter().filter(|record| record.process.is_holder())
        {
            let job = by_key.entry(process.job()).or_insert_with_key(|key| Self {
                key: key.clone(),
                gpus: Vec::new(),
                first_seen: *first_seen,
                last_seen: *last_seen,
                process: process.clone(),
            });
            job.first_seen = job.first_seen.min(*first_seen);
            job.last_seen = job.last_seen.max(*last_seen);
            if let Err(place) = job.gpus.binary_search(gpu) {
                job.gpus.insert(place, *gpu);
            }
        }
        let mut jobs: Vec<Self> = by_key.into_values().collect();
        jobs.sort_by(|a, b| b.first_seen.cmp(&a.first_seen).then_with(|| a.key.cmp(&b.key)));
        jobs
    }
}
