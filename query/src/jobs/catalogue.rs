//! The jobs of some GPUs: which there were in a window, and all that is stored of one.
//!
//! A job shows in three ways: by its processes, by its allocations and, for a run, by its account. A [`Sighting`]
//! joins what a window holds of those, and is cheap. Loading it reads the job's whole life.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{
    Allocation, Detail, Gpu, GpuId, JobAccount, JobKey, JobKind, JobQuery, Metric, Process, ProcessFilter,
    ProcessOrder, ProcessQuery, ProcessRecord, Querier, SeriesRef, Timestamp, Window,
};

use super::job::{Job, Traces, filters_for, stretch};
use crate::context::Context;
use crate::error::Error;
use crate::select::row_order;

/// The most processes that are read of one job.
const MOST_PROCESSES: usize = 10_000;
const MOST_STRANGERS: usize = 64;
/// How far around a sighting a backend is asked for the rest of the job. A store is asked for all time.
const BACKEND_REACH_MS: i64 = 30 * DAY_MS;
/// How many more jobs than are wanted may be loaded to find those that really started last.
const SPARE_LOADS: usize = 30;

/// What a window holds of a job. The job may have begun earlier.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub key: JobKey,
    pub window: Window,
    /// One of its processes, or its allocation in the form of one.
    pub process: Arc<Process>,
}

pub(crate) struct Catalogue<'a, 'c> {
    pub(super) context: &'a Context<'c>,
    querier: &'a dyn Querier,
    /// Physical ones, in the order of rows.
    pub gpus: Vec<Gpu>,
    /// Whether it covers more than a log, and so has accounts and allocations.
    has_a_machine: bool,
    accounts: OnceCell<Vec<JobAccount>>,
    allocations: OnceCell<Vec<Allocation>>,
    /// All that is stored, and up to now.
    pub all_time: Window,
}

impl<'a, 'c> Catalogue<'a, 'c> {
    /// The jobs of `host`, or of all hosts.
    pub fn open(context: &'a Context<'c>, inventory: &[Gpu], host: Option<&str>) -> Result<Self, Error> {
        if context.hides_processes {
            return Err(Error::bad_argument("jobs are switched off by --no-processes"));
        }
        let is_asked = |gpu: &&Gpu| !gpu.is_mig() && host.is_none_or(|host| host == gpu.host);
        let mut gpus: Vec<Gpu> = inventory.iter().filter(is_asked).cloned().collect();
        gpus.sort_by(|a, b| row_order(a).cmp(&row_order(b)));
        let recorded = gpus.iter().filter_map(|gpu| gpu.recorded);
        let mut all_time = recorded.fold(Window::new(context.now, context.now + 1), Window::union);
        // A run is kept also where the driver has never worked.
        if !context.capabilities.of_other_machines {
            all_time.start = Timestamp::EPOCH;
        }
        Ok(Self {
            context,
            querier: context.querier()?,
            has_a_machine: host.is_none() || gpus.iter().any(|gpu| !gpu.imported),
            gpus,
            accounts: OnceCell::new(),
            allocations: OnceCell::new(),
            all_time,
        })
    }

    fn accounts(&self) -> Result<&[JobAccount], Error> {
        if self.accounts.get().is_none() && self.has_a_machine {
            _ = self.accounts.set(self.querier.job_accounts(self.all_time)?);
        }
        Ok(self.accounts.get().map_or(&[], Vec::as_slice))
    }

    fn allocations(&self) -> Result<&[Allocation], Error> {
        if self.allocations.get().is_none() && self.has_a_machine {
            _ = self.allocations.set(self.querier.allocations(self.all_time)?.items);
        }
        Ok(self.allocations.get().map_or(&[], Vec::as_slice))
    }

    /// The jobs that touch `window` on `gpus`, the one that was first seen last first. If those are all the GPUs, also
    /// the runs that never used one.
    pub fn sightings(&self, gpus: &[Gpu], window: Window, filter: &ProcessFilter) -> Result<Vec<Sighting>, Error> {
        let expected = |gpus: &[Gpu]| gpus.iter().filter(|gpu| !gpu.imported && !gpu.retired).count();
        // Under --gpus, a run that is not seen on a GPU may be on a hidden one.
        let with_runs = !self.context.hides_gpus && expected(gpus) >= expected(&self.gpus);
        self.gather(gpus, window, filter, with_runs)
    }

    pub fn on_one_gpu(&self, gpu: &Gpu, window: Window) -> Result<Vec<Sighting>, Error> {
        self.gather(std::slice::from_ref(gpu), window, &ProcessFilter::default(), false)
    }

    fn gather(
        &self,
        gpus: &[Gpu],
        window: Window,
        filter: &ProcessFilter,
        with_runs: bool,
    ) -> Result<Vec<Sighting>, Error> {
        let mut found: HashMap<JobKey, Sighting> = HashMap::new();
        for (log, gpus) in by_log(gpus) {
            let query = JobQuery { gpus, window, filter: filter.clone(), limit: usize::MAX };
            for span in self.querier.jobs(&query)?.items {
                let key = in_log(span.key, log);
                let window = Window::new(span.first_seen, span.last_seen + 1);
                found.insert(key.clone(), Sighting { key, window, process: span.process });
            }
        }
        let touches = |since: Timestamp, until: Timestamp| since < window.end && until >= window.start;
        let pods = found.keys().filter(|key| key.kind == JobKind::Pod);
        let pods: HashMap<String, JobKey> = pods.map(|key| (key.name.clone(), key.clone())).collect();
        let mut add = |key: &JobKey, window: Window, process: Process| {
            if let Some(known) = found.get_mut(key) {
                known.window = known.window.union(window);
            } else if filter.matches(&process) {
                found.insert(key.clone(), Sighting { key: key.clone(), window, process: Arc::new(process) });
            }
        };
        let local = gpus.iter().filter(|gpu| !gpu.imported);
        let uuids: HashSet<String> = local.filter_map(|gpu| Some(gpu.info.uuid.as_ref()?.to_lowercase())).collect();
        for allocation in self.allocations()?.iter().filter(|own| touches(own.since, own.until)) {
            if allocation.gpus.iter().any(|uuid| uuids.contains(&uuid.to_lowercase())) {
                // The kubelet does not give a pod's UID, which its processes have.
                let job = &allocation.job;
                let seen = pods.get(&job.name).filter(|_| job.kind == JobKind::Pod && job.instance.is_empty());
                add(seen.unwrap_or(job), stretch(allocation.since, allocation.until), allocation.as_process());
            }
        }
        let accounts = if with_runs { self.accounts()? } else { &[] };
        for run in accounts.iter().filter(|own| own.job.kind == JobKind::Run && touches(own.since, own.until)) {
            add(&run.job, stretch(run.since, run.until), run_as_process(run));
        }
        let mut found: Vec<Sighting> = found.into_values().collect();
        found.sort_by(|a, b| b.window.start.cmp(&a.window.start).then_with(|| a.key.cmp(&b.key)));
        Ok(found)
    }

    /// Ever longer ends of `whole`, so that a search for the latest seldom reads all of it.
    pub fn ends_of(whole: Window) -> impl Iterator<Item = Window> {
        let lengths = [HOUR_MS, DAY_MS, 8 * DAY_MS, 64 * DAY_MS].into_iter().filter(move |&ms| ms < whole.length_ms());
        lengths.map(move |ms| Window::new(whole.end - ms, whole.end)).chain([whole])
    }

    /// The `count` of `sightings` that started last. One that was first seen late may turn out to be an old job.
    pub fn load_latest(&self, sightings: &[Sighting], count: usize) -> Result<Vec<Job>, Error> {
        let mut jobs: Vec<Job> = Vec::new();
        for sighting in sightings.iter().take(count + SPARE_LOADS) {
            if jobs.iter().filter(|job| job.window.start >= sighting.window.start).count() >= count {
                break;
            }
            jobs.extend(self.load(sighting)?);
        }
        jobs.sort_by(|a, b| b.window.start.cmp(&a.window.start).then_with(|| a.key.cmp(&b.key)));
        jobs.truncate(count);
        Ok(jobs)
    }

    /// All that is stored of a job.
    pub fn load(&self, sighting: &Sighting) -> Result<Option<Job>, Error> {
        let key = &sighting.key;
        let is_its = |other: &JobKey| {
            let is_unsure = key.kind == JobKind::Pod && other.instance.is_empty();
            other.kind == key.kind && other.name == key.name && (other.instance == key.instance || is_unsure)
        };
        let mut traces = Traces { records: self.records(sighting)?, ..Traces::default() };
        traces.allocations = self.allocations()?.iter().filter(|own| is_its(&own.job)).cloned().collect();
        if !key.instance.is_empty() {
            // A pod's name may be used again, so an allocation without a UID is that of the pod which ran meanwhile.
            let meanwhile = |own: &Allocation| stretch(own.since, own.until).intersect(sighting.window).is_some();
            traces.allocations.retain(|own| own.job == *key || meanwhile(own));
        }
        let logs: HashMap<GpuId, &str> =
            self.gpus.iter().filter(|gpu| gpu.imported).map(|gpu| (gpu.id, gpu.host.as_str())).collect();
        traces.records.retain(|ProcessRecord { gpu, process, .. }| {
            in_log(process.job(), logs.get(gpu).copied()) == *key
                || traces.allocations.iter().any(|allocation| allocation.has_process(process))
        });
        traces.accounts = self.accounts()?.iter().filter(|account| account.job == *key).cloned().collect();
        let Some(mut job) = Job::new(key.clone(), traces, &self.gpus, self.context.now) else { return Ok(None) };
        if job.records.is_empty() {
            job.would_be_seen =
                self.lists_are_whole(if job.gpus.is_empty() { &self.gpus } else { &job.gpus }, job.window)?;
        }
        Ok(Some(job))
    }

    fn records(&self, Sighting { key, window, .. }: &Sighting) -> Result<Vec<ProcessRecord>, Error> {
        let window = match key.kind {
            JobKind::Pid => *window,
            _ if self.context.capabilities.of_other_machines => {
                let reach = Window::new(window.start - BACKEND_REACH_MS, window.end + BACKEND_REACH_MS);
                reach.intersect(self.all_time).unwrap_or(*window)
            }
            _ => self.all_time,
        };
        let mut records = Vec::new();
        for filter in filters_for(key.kind, &key.name) {
            let gpus = self.gpus.iter().map(|gpu| gpu.id).collect();
            let query = ProcessQuery { gpus, window, filter, order: ProcessOrder::PeakMemory, limit: MOST_PROCESSES };
            let found = self.querier.processes(&query)?;
            if found.total > MOST_PROCESSES {
                let total = found.total;
                self.context
                    .incomplete(format!("Of a job's {total} processes, the {MOST_PROCESSES} largest were read."));
            }
            records.extend(found.items.into_iter().filter(|record| record.process.is_holder()));
            if !records.is_empty() {
                break;
            }
        }
        Ok(records)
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

/// The GPUs of each imported log, and under `None` the others.
pub(crate) fn by_log<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> BTreeMap<Option<&'a str>, Vec<GpuId>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for gpu in gpus {
        groups.entry(gpu.imported.then_some(gpu.host.as_str())).or_default().push(gpu.id);
    }
    groups
}

/// A log does not say when a process started, so two logs' processes may have one key, and are two jobs all the same.
pub(crate) fn in_log(key: JobKey, log: Option<&str>) -> JobKey {
    match log {
        Some(host) => JobKey { instance: format!("{host}/{}", key.instance), ..key },
        None => key,
    }
}

/// A run without a process has only its account to be filtered by.
fn run_as_process(run: &JobAccount) -> Process {
    Process {
        name: run.program.clone(),
        user: run.user.clone(),
        run: Some(run.job.name.clone()),
        run_id: Some(run.job.instance.clone()),
        ..Process::default()
    }
}
