//! Which jobs there were on some GPUs in a window.
//!
//! A job shows in three ways: by its processes, by its allocations and, for a run, by its account. A [`Sighting`]
//! joins what a window holds of those, and is cheap. [Loading](super::loading) it reads the job's whole life.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{
    Allocation, Gpu, GpuId, JobAccount, JobKey, JobKind, JobQuery, Label, Matching, Page, Process, ProcessFilter,
    Querier, Timestamp, Window,
};

use super::job::{filters_for, stretch};
use crate::context::Context;
use crate::error::Error;
use crate::select::row_order;

/// With more runs and allocations than this, it is quicker to read all jobs than to look each of those up.
const MOST_LOOKED_UP: usize = 200;

/// What a window holds of a job. The job may have begun earlier.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub key: JobKey,
    pub window: Window,
    /// One of its processes, or its allocation in the form of one.
    pub process: Arc<Process>,
}

impl Sighting {
    fn of_allocation(allocation: &Allocation) -> Self {
        let window = stretch(allocation.since, allocation.until);
        Self { key: allocation.job.clone(), window, process: Arc::new(allocation.as_process()) }
    }

    /// A run without a process has only its account to be filtered by.
    fn of_run(run: &JobAccount) -> Self {
        let process = Process {
            name: run.program.clone(),
            user: run.user.clone(),
            run: Some(run.job.name.clone()),
            run_id: Some(run.job.instance.clone()),
            ..Process::default()
        };
        Self { key: run.job.clone(), window: stretch(run.since, run.until), process: Arc::new(process) }
    }
}

/// What was last read, with the window that it was read for.
struct Kept<T>(RefCell<Option<(Window, Rc<[T]>)>>);

impl<T> Kept<T> {
    fn covering(&self, window: Window, read: impl FnOnce() -> Result<Vec<T>, Error>) -> Result<Rc<[T]>, Error> {
        let mut kept = self.0.borrow_mut();
        match &*kept {
            Some((covered, items)) if covered.union(window) == *covered => Ok(items.clone()),
            _ => Ok(kept.insert((window, read()?.into())).1.clone()),
        }
    }
}

pub(crate) struct Catalogue<'a, 'c> {
    pub(super) context: &'a Context<'c>,
    pub(super) querier: &'a dyn Querier,
    /// Physical ones, in the order of rows.
    pub gpus: Vec<Gpu>,
    /// Whether it covers more than a log, and so has accounts and allocations.
    has_a_machine: bool,
    accounts: Kept<JobAccount>,
    allocations: Kept<Allocation>,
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
            accounts: Kept(RefCell::new(None)),
            allocations: Kept(RefCell::new(None)),
            all_time,
        })
    }

    /// At least those of this kind and name that touch `window`. A backend is asked for no more, and a store for all.
    pub(super) fn accounts(
        &self,
        window: Window,
        kind: JobKind,
        name: Option<&str>,
    ) -> Result<Rc<[JobAccount]>, Error> {
        if self.context.capabilities.of_other_machines {
            return Ok(self.querier.accounts_of(window, kind, name)?.into());
        }
        self.accounts
            .covering(window, || Ok(if self.has_a_machine { self.querier.job_accounts(window)? } else { Vec::new() }))
    }

    /// At least those on `gpus` that touch `window` and pass one of `filters`, in the same way.
    pub(super) fn allocations(
        &self,
        gpus: &[Gpu],
        window: Window,
        filters: &[ProcessFilter],
    ) -> Result<Rc<[Allocation]>, Error> {
        if self.context.capabilities.of_other_machines {
            let mut all = Vec::new();
            for filter in filters.iter().cloned() {
                let gpus = gpus.iter().map(|gpu| gpu.id).collect();
                all.append(
                    &mut self.querier.allocations_of(&JobQuery { gpus, window, filter, limit: usize::MAX })?.items,
                );
            }
            return Ok(all.into());
        }
        let read = || Ok(if self.has_a_machine { self.querier.allocations(window)?.items } else { Vec::new() });
        self.allocations.covering(window, read)
    }

    /// The jobs that touch `window` on `gpus`, the one that was first seen last first. If those are all the GPUs, also
    /// the runs that never used one.
    pub fn sightings(&self, gpus: &[Gpu], window: Window, filter: &ProcessFilter) -> Result<Vec<Sighting>, Error> {
        Ok(self.latest(gpus, window, filter, usize::MAX)?.items)
    }

    /// The same, but all those after the first `limit` may be left out.
    pub fn latest(
        &self,
        gpus: &[Gpu],
        window: Window,
        filter: &ProcessFilter,
        limit: usize,
    ) -> Result<Page<Sighting>, Error> {
        let expected = |gpus: &[Gpu]| gpus.iter().filter(|gpu| !gpu.imported && !gpu.retired).count();
        let mut others = self.allocated(gpus, window, filter)?;
        // Under --gpus, a run that is not seen on a GPU may be on a hidden one.
        let could_be_a_run =
            filter.pid.is_none() && matches!(filter.label, None | Some((Label::Run | Label::RunId, ..)));
        if could_be_a_run && !self.context.hides_gpus && expected(gpus) >= expected(&self.gpus) {
            let name = filter
                .label
                .as_ref()
                .filter(|(label, matching, _)| (*label, *matching) == (Label::Run, Matching::Whole));
            let accounts = self.accounts(window, JobKind::Run, name.map(|(_, _, name)| name.as_str()))?;
            let runs =
                accounts.iter().filter(|own| own.job.kind == JobKind::Run && touches(window, own.since, own.until));
            others.extend(runs.map(Sighting::of_run));
        }
        self.gather(gpus, window, filter, limit, others)
    }

    /// Of one GPU, and without the runs that were not seen on it.
    pub fn latest_on(&self, gpu: &Gpu, window: Window, limit: usize) -> Result<Page<Sighting>, Error> {
        let gpus = std::slice::from_ref(gpu);
        let all = ProcessFilter::default();
        self.gather(gpus, window, &all, limit, self.allocated(gpus, window, &all)?)
    }

    fn allocated(&self, gpus: &[Gpu], window: Window, filter: &ProcessFilter) -> Result<Vec<Sighting>, Error> {
        let local = gpus.iter().filter(|gpu| !gpu.imported);
        let uuids: HashSet<String> = local.filter_map(|gpu| Some(gpu.info.uuid.as_ref()?.to_lowercase())).collect();
        let is_there = |own: &&Allocation| {
            touches(window, own.since, own.until) && own.gpus.iter().any(|uuid| uuids.contains(&uuid.to_lowercase()))
        };
        Ok(self
            .allocations(gpus, window, std::slice::from_ref(filter))?
            .iter()
            .filter(is_there)
            .map(Sighting::of_allocation)
            .collect())
    }

    /// Joins the jobs that processes show with the `others`.
    fn gather(
        &self,
        gpus: &[Gpu],
        window: Window,
        filter: &ProcessFilter,
        limit: usize,
        others: Vec<Sighting>,
    ) -> Result<Page<Sighting>, Error> {
        let can_look_up = others.len() <= MOST_LOOKED_UP && !self.context.capabilities.of_other_machines;
        let limit = if can_look_up { limit } else { usize::MAX };
        let mut found: HashMap<JobKey, Sighting> = HashMap::new();
        let mut total = 0;
        for (log, gpus) in by_log(gpus) {
            let query = JobQuery { gpus, window, filter: filter.clone(), limit };
            let mut spans = self.querier.jobs(&query)?;
            total += spans.total;
            // One of the others that has processes too must not be counted twice.
            if log.is_none() && !others.is_empty() && spans.total > spans.items.len() && can_look_up {
                let filter = ProcessFilter { any_of: filters_of_all(&others), ..filter.clone() };
                spans.items.extend(self.querier.jobs(&JobQuery { filter, limit: usize::MAX, ..query })?.items);
            }
            for span in spans.items {
                let key = in_log(span.key, log);
                let window = Window::new(span.first_seen, span.last_seen + 1);
                found.entry(key.clone()).or_insert(Sighting { key, window, process: span.process });
            }
        }
        let pods = found.keys().filter(|key| key.kind == JobKind::Pod);
        let pods: HashMap<String, JobKey> = pods.map(|key| (key.name.clone(), key.clone())).collect();
        for other in others {
            // The kubelet does not give a pod's UID, which its processes have.
            let lacks_its_uid = other.key.kind == JobKind::Pod && other.key.instance.is_empty();
            let key = pods.get(&other.key.name).filter(|_| lacks_its_uid).unwrap_or(&other.key);
            if let Some(known) = found.get_mut(key) {
                known.window = known.window.union(other.window);
            } else if filter.matches(&other.process) {
                total += 1;
                found.insert(other.key.clone(), other);
            }
        }
        let mut items: Vec<Sighting> = found.into_values().collect();
        items.sort_by(|a, b| b.window.start.cmp(&a.window.start).then_with(|| a.key.cmp(&b.key)));
        Ok(Page { total, items })
    }

    /// Ever longer ends of `whole`, so that a search for the latest seldom reads all of it.
    pub fn ends_of(whole: Window) -> impl Iterator<Item = Window> {
        let lengths = [HOUR_MS, DAY_MS, 8 * DAY_MS, 64 * DAY_MS].into_iter().filter(move |&ms| ms < whole.length_ms());
        lengths.map(move |ms| Window::new(whole.end - ms, whole.end)).chain([whole])
    }
}

fn touches(window: Window, since: Timestamp, until: Timestamp) -> bool {
    since < window.end && until >= window.start
}

/// A process of any of these jobs passes one of them.
pub(super) fn filters_of_all<'a>(sightings: impl IntoIterator<Item = &'a Sighting>) -> Vec<ProcessFilter> {
    let names: BTreeSet<_> = sightings.into_iter().map(|Sighting { key, .. }| (key.kind, &key.name)).collect();
    names.into_iter().flat_map(|(kind, name)| filters_for(kind, name)).collect()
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
