//! Reads all that is stored of the jobs that have been sighted. A store is searched for many of them at once.

use std::collections::HashMap;

use gpulore_model::time::DAY_MS;
use gpulore_model::{
    Allocation, Detail, Gpu, GpuId, JobKey, JobKind, Metric, Page, ProcessFilter, ProcessOrder, ProcessQuery,
    ProcessRecord, SeriesRef, Window,
};

use super::catalogue::{Catalogue, Sighting, filters_of_all, in_log};
use super::job::{Job, Traces, filters_for, stretch, whole_hours};
use crate::error::Error;

/// The most processes that are read of one job, or of several at once.
const MOST_PROCESSES: usize = 10_000;
const MOST_STRANGERS: usize = 64;
/// How far around a sighting a backend is asked for the rest of the job. A store is asked for all time.
const BACKEND_REACH_MS: i64 = 30 * DAY_MS;
/// How far around what is known of a job its accounts and allocations are looked for.
const REACH_MS: i64 = 7 * DAY_MS;
/// How many more jobs than are wanted may be loaded to find those that really started last.
pub(crate) const SPARE_LOADS: usize = 30;

impl Catalogue<'_, '_> {
    /// The `count` of `sightings` that started last. One that was first seen late may turn out to be an old job.
    pub fn load_latest(&self, sightings: &[Sighting], count: usize) -> Result<Vec<Job>, Error> {
        let (first, rest) = sightings.split_at(count.min(sightings.len()));
        let mut jobs = self.load(first)?;
        let earliest = jobs.iter().map(|job| job.window.start).min().filter(|_| jobs.len() == count);
        let rivals =
            rest.iter().take(SPARE_LOADS).take_while(|sighting| Some(sighting.window.start) > earliest).count();
        jobs.extend(self.load(&rest[..rivals])?);
        jobs.sort_by(|a, b| b.window.start.cmp(&a.window.start).then_with(|| a.key.cmp(&b.key)));
        jobs.truncate(count);
        Ok(jobs)
    }

    /// In the same order.
    pub fn load(&self, sightings: &[Sighting]) -> Result<Vec<Job>, Error> {
        // A lone process was sighted whole, so only its own time is searched.
        let (lone, others): (Vec<_>, Vec<_>) = sightings.iter().partition(|it| it.key.kind == JobKind::Pid);
        let mut jobs = self.load_together(&lone)?;
        jobs.extend(self.load_together(&others)?);
        jobs.sort_by_cached_key(|job| sightings.iter().position(|sighting| sighting.key == job.key));
        Ok(jobs)
    }

    fn load_together(&self, sightings: &[&Sighting]) -> Result<Vec<Job>, Error> {
        let Some(sighted) = sightings.iter().map(|sighting| sighting.window).reduce(Window::union) else {
            return Ok(Vec::new());
        };
        let is_several = sightings.len() > 1;
        let is_too_many = is_several && self.context.capabilities.of_other_machines;
        let found = if is_too_many { Page::default() } else { self.records(sightings, sighted)? };
        if is_too_many || (is_several && found.total > MOST_PROCESSES) {
            let (some, others) = sightings.split_at(sightings.len() / 2);
            return Ok([self.load_together(some)?, self.load_together(others)?].concat());
        }
        if found.total > MOST_PROCESSES {
            let total = found.total;
            self.context.incomplete(format!("Of a job's {total} processes, the {MOST_PROCESSES} largest were read."));
        }
        let logs: HashMap<GpuId, &str> =
            self.gpus.iter().filter(|gpu| gpu.imported).map(|gpu| (gpu.id, gpu.host.as_str())).collect();
        let holders = found.items.into_iter().filter(|record| record.process.is_holder());
        let records: Vec<(JobKey, ProcessRecord)> =
            holders.map(|record| (in_log(record.process.job(), logs.get(&record.gpu).copied()), record)).collect();
        let known =
            records.iter().map(|(_, record)| stretch(record.first_seen, record.last_seen)).fold(sighted, Window::union);
        // A backend is asked about one job at a time, and a store gives all whatever it is asked.
        let around =
            self.around(known, if self.context.capabilities.of_other_machines { BACKEND_REACH_MS } else { REACH_MS });
        let JobKey { kind, name, .. } = &sightings[0].key;
        let accounts = self.accounts(around, *kind, Some(name))?;
        let filters = if matches!(kind, JobKind::Slurm | JobKind::Pod) { filters_for(*kind, name) } else { Vec::new() };
        let allocations = self.allocations(&self.gpus, around, &filters)?;
        let mut jobs = Vec::new();
        for &sighting in sightings {
            let key = &sighting.key;
            let allocations: Vec<Allocation> =
                allocations.iter().filter(|own| is_its(own, sighting)).cloned().collect();
            let allocations = super::stand_in::of_one_pod(self, sighting, allocations)?;
            let own = records.iter().filter(|(job, record)| {
                job == key || allocations.iter().any(|allocation| allocation.has_process(&record.process))
            });
            let traces = Traces {
                records: own.map(|(_, record)| record.clone()).collect(),
                accounts: accounts.iter().filter(|account| account.job == *key).cloned().collect(),
                allocations,
            };
            jobs.extend(Job::new(key.clone(), traces, &self.gpus, self.context.now));
        }
        for job in jobs.iter_mut().filter(|job| job.records.is_empty()) {
            job.would_be_seen =
                self.lists_are_whole(if job.gpus.is_empty() { &self.gpus } else { &job.gpus }, job.window)?;
        }
        Ok(jobs)
    }

    fn around(&self, window: Window, reach_ms: i64) -> Window {
        Window::new(window.start - reach_ms, window.end + reach_ms).intersect(self.all_time).unwrap_or(window)
    }

    /// The processes of these jobs, which were seen in `sighted`, and a few others. The largest come first.
    fn records(&self, sightings: &[&Sighting], sighted: Window) -> Result<Page<ProcessRecord>, Error> {
        let are_lone = sightings.iter().all(|sighting| sighting.key.kind == JobKind::Pid);
        let any_of = filters_of_all(sightings.iter().copied());
        let read = |window, filter| {
            let gpus = self.gpus.iter().map(|gpu| gpu.id).collect();
            self.querier.processes(&ProcessQuery {
                gpus,
                window,
                filter,
                order: ProcessOrder::PeakMemory,
                limit: MOST_PROCESSES,
            })
        };
        if !self.context.capabilities.of_other_machines && !any_of.is_empty() {
            let window = if are_lone { whole_hours(sighted) } else { self.all_time };
            return Ok(read(window, ProcessFilter { any_of, ..ProcessFilter::default() })?);
        }
        // Some backends take no window much longer than that.
        let end = self.around(sighted, BACKEND_REACH_MS / 2).end;
        let around = Window::new((end - BACKEND_REACH_MS).max(self.all_time.start), end);
        for filter in any_of {
            let found = read(if are_lone { sighted } else { around }, filter)?;
            if found.total > 0 {
                return Ok(found);
            }
        }
        Ok(Page::default())
    }

    fn lists_are_whole(&self, gpus: &[Gpu], window: Window) -> Result<bool, Error> {
        let metrics = [Metric::ProcessCount, Metric::ProcessListPartial];
        let series: Vec<_> =
            gpus.iter().flat_map(|gpu| metrics.map(|metric| SeriesRef::of_gpu(gpu.id, metric))).collect();
        let found = self.querier.aggregates(&series, window, Detail::Mean)?;
        let pairs = found.as_chunks().0;
        if pairs.iter().all(|[lists, _]| lists.covered_ms == 0)
            || pairs.iter().any(|[_, partial]| partial.mean > Some(0.0))
        {
            return Ok(false);
        }
        // A process that could not be looked up may be the job's: in a container, the driver's PIDs are not ours.
        let gpus = gpus.iter().map(|gpu| gpu.id).collect();
        let filter = ProcessFilter::default();
        let query = ProcessQuery { gpus, window, filter, order: ProcessOrder::PeakMemory, limit: MOST_STRANGERS };
        Ok(self.querier.processes(&query)?.items.iter().all(|record| !record.process.is_unidentified()))
    }
}

/// A pod's name may be used again, so an allocation without a UID is that of the pod which ran meanwhile.
fn is_its(allocation: &Allocation, Sighting { key, window, .. }: &Sighting) -> bool {
    let job = &allocation.job;
    let lacks_its_uid = job.kind == JobKind::Pod && job.instance.is_empty();
    let is_meanwhile = || stretch(allocation.since, allocation.until).intersect(*window).is_some();
    job == key || (lacks_its_uid && key.kind == job.kind && key.name == job.name && is_meanwhile())
}
