//! `--gpus` and `--no-processes`, enforced here and nowhere else: everything above sees only what has passed through.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;

use crate::{
    Absence, Aggregate, Allocations, Capabilities, Caveat, Deadline, Detail, DriverState, Episode, EventKind,
    EventQuery, EventReader, EventRecord, Extent, FindingReader, FlagTimes, Gpu, GpuFilter, GpuId, GpuInfo, Grouping,
    Hints, History, InventoryReader, JobAccount, JobKind, JobQuery, JobReader, JobSpan, ListDetail, Live, Metric, Page,
    PresentQuery, Process, ProcessFilter, ProcessQuery, ProcessReader, ProcessRecord, ProcessSample, ProcessUsage,
    Querier, ReadError, Reading, Screening, SeriesReader, SeriesRef, Snapshot, Step, Steps, Subject, Timestamp, TopK,
    Usage, UsageKey, UsageReport, Vitals, Window,
};

const PROCESSES_ARE_OFF: &str = "process data is switched off by --no-processes";

/// What a caller may see. Applying a second one can only narrow the first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Access {
    /// `None` for all.
    pub gpus: Option<GpuFilter>,
    pub hide_processes: bool,
}

impl Access {
    pub fn history(&self, inner: Arc<dyn History>) -> Arc<dyn History> {
        if *self == Self::default() { inner } else { Arc::new(Restricted { access: self.clone(), inner }) }
    }

    pub fn live(&self, inner: Arc<dyn Live>) -> Arc<dyn Live> {
        if *self == Self::default() { inner } else { Arc::new(Restricted { access: self.clone(), inner }) }
    }

    fn allows(&self, index: Option<u32>, info: &GpuInfo) -> bool {
        self.gpus.as_ref().is_none_or(|gpus| gpus.allows(index, info))
    }

    fn narrow(&self, mut snapshot: Snapshot) -> Snapshot {
        // A missing GPU's last index is another's by now, unless nobody has taken it.
        let held: HashSet<_> = (snapshot.gpus.iter().filter(|gpu| gpu.status != crate::GpuStatus::Missing))
            .map(|gpu| (gpu.host.clone(), gpu.info.index))
            .collect();
        snapshot.gpus.retain(|gpu| {
            let taken = gpu.status == crate::GpuStatus::Missing && held.contains(&(gpu.host.clone(), gpu.info.index));
            self.allows(gpu.info.index.filter(|_| !taken), &gpu.info)
        });
        for gpu in snapshot.gpus.iter_mut().filter(|_| self.hide_processes) {
            gpu.processes = Err(PROCESSES_ARE_OFF.into());
            gpu.list_absence = Some(Absence::Hidden);
            gpu.reading.iter_mut().for_each(|reading| self.strip(reading));
        }
        snapshot
    }

    /// `None` for one that cannot be told without its processes.
    fn shown(&self, episode: Episode) -> Option<Episode> {
        if !self.hide_processes {
            return Some(episode);
        }
        (!episode.tells_of_processes).then_some(Episode { process: None, ..episode })
    }

    fn strip(&self, reading: &mut Reading) {
        if self.hide_processes {
            reading.values.remove(&Metric::ProcessCount);
            reading.unavailable.insert(Metric::ProcessCount, PROCESSES_ARE_OFF.into());
            reading.absences.insert(Metric::ProcessCount, Absence::Hidden);
        }
    }
}

struct Restricted<T> {
    access: Access,
    inner: T,
}

impl Live for Restricted<Arc<dyn Live>> {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        Ok(self.access.narrow(self.inner.snapshot()?))
    }

    fn driver(&self) -> DriverState {
        self.inner.driver()
    }

    fn vitals(&self, process: &Process) -> Vitals {
        if self.access.hide_processes { Vitals::default() } else { self.inner.vitals(process) }
    }

    fn allocations(&self) -> Allocations {
        if self.access.hide_processes {
            return Allocations::default();
        }
        let shown = self.snapshot().unwrap_or_default().gpus;
        let uuids: HashSet<&str> = shown.iter().filter_map(|gpu| gpu.info.uuid.as_deref()).collect();
        self.inner.allocations().narrowed(|uuid| uuids.contains(uuid))
    }
}

impl History for Restricted<Arc<dyn History>> {
    fn querier(&self, hints: &Hints, deadline: &Deadline) -> Result<Box<dyn Querier + '_>, ReadError> {
        let inner = self.inner.querier(hints, deadline)?;
        Ok(Box::new(RestrictedQuerier { access: &self.access, inner, allowed: OnceCell::new() }))
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }
}

struct RestrictedQuerier<'a> {
    access: &'a Access,
    inner: Box<dyn Querier + 'a>,
    /// The GPUs that may be read, found when they are first needed.
    allowed: OnceCell<HashSet<GpuId>>,
}

impl RestrictedQuerier<'_> {
    fn check(&self, gpus: impl IntoIterator<Item = GpuId>) -> Result<(), ReadError> {
        if self.access.gpus.is_none() {
            return Ok(());
        }
        if self.allowed.get().is_none() {
            self.gpus()?;
        }
        let is_allowed = |gpu| self.allowed.get().is_some_and(|allowed| allowed.contains(&gpu));
        if gpus.into_iter().all(is_allowed) {
            Ok(())
        } else {
            Err(ReadError::Refused("that GPU is hidden by --gpus".into()))
        }
    }

    fn shown_allocations(
        &self,
        read: impl FnOnce() -> Result<Allocations, ReadError>,
    ) -> Result<Allocations, ReadError> {
        if self.access.hide_processes {
            return Ok(Allocations::default());
        }
        let shown = self.gpus()?;
        let uuids: HashSet<&str> = shown.iter().filter_map(|gpu| gpu.info.uuid.as_deref()).collect();
        Ok(read()?.narrowed(|uuid| uuids.contains(uuid)))
    }

    /// Reads `series`, and blanks the one that would tell of processes.
    fn series<T>(
        &self,
        series: &[SeriesRef],
        read: impl FnOnce() -> Result<Vec<T>, ReadError>,
        blank: impl Fn(&mut T),
    ) -> Result<Vec<T>, ReadError> {
        self.check(series.iter().filter_map(|series| series.subject.gpu()))?;
        let mut results = read()?;
        let hidden = |series: &SeriesRef| self.access.hide_processes && series.metric == Metric::ProcessCount;
        results.iter_mut().zip(series).filter(|(_, series)| hidden(series)).for_each(|(result, _)| blank(result));
        Ok(results)
    }
}

impl InventoryReader for RestrictedQuerier<'_> {
    fn gpus(&self) -> Result<Vec<Gpu>, ReadError> {
        let mut gpus = self.inner.gpus()?;
        let held: HashSet<_> = gpus.iter().map(|gpu| (gpu.host.clone(), gpu.index())).collect();
        gpus.retain(|gpu| {
            let taken = gpu.displaced && held.contains(&(gpu.host.clone(), gpu.info.index));
            self.access.allows(gpu.info.index.filter(|_| !taken), &gpu.info)
        });
        self.allowed.get_or_init(|| gpus.iter().map(|gpu| gpu.id).collect());
        Ok(gpus)
    }

    fn extent(&self) -> Result<Extent, ReadError> {
        self.inner.extent()
    }

    fn present(&self, query: &PresentQuery) -> Result<Option<Snapshot>, ReadError> {
        Ok(self.inner.present(query)?.map(|snapshot| self.access.narrow(snapshot)))
    }
}

impl SeriesReader for RestrictedQuerier<'_> {
    fn readings_at(
        &self,
        subjects: &[Subject],
        metrics: &[Metric],
        at: Timestamp,
    ) -> Result<Vec<Option<Reading>>, ReadError> {
        self.check(subjects.iter().filter_map(Subject::gpu))?;
        let mut readings = self.inner.readings_at(subjects, metrics, at)?;
        readings.iter_mut().flatten().for_each(|reading| self.access.strip(reading));
        Ok(readings)
    }

    fn aggregates(&self, series: &[SeriesRef], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        self.series(series, || self.inner.aggregates(series, window, detail), |found| *found = Aggregate::default())
    }

    fn steps(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        self.series(series, || self.inner.steps(series, steps), |found| found.fill(None))
    }

    fn samples(&self, series: &[SeriesRef], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        self.series(series, || self.inner.samples(series, window), Vec::clear)
    }

    fn flag_times(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<FlagTimes>>, ReadError> {
        self.series(series, || self.inner.flag_times(series, steps), |found| found.fill(FlagTimes::default()))
    }
}

impl ProcessReader for RestrictedQuerier<'_> {
    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        detail: ListDetail,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.check(moments.iter().map(|&(gpu, _)| gpu))?;
        if self.access.hide_processes { Ok(vec![None; moments.len()]) } else { self.inner.lists_at(moments, detail) }
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        self.check(query.gpus.iter().copied())?;
        if self.access.hide_processes { Ok(Page::default()) } else { self.inner.processes(query) }
    }

    fn process_steps(&self, wanted: &[(&ProcessRecord, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        self.check(wanted.iter().map(|(record, _)| record.gpu))?;
        if self.access.hide_processes && !wanted.is_empty() {
            return Err(ReadError::Refused(PROCESSES_ARE_OFF.into()));
        }
        self.inner.process_steps(wanted)
    }

    fn usage(
        &self,
        gpus: &[GpuId],
        window: Window,
        grouping: Grouping,
        top: Option<TopK>,
    ) -> Result<UsageReport, ReadError> {
        self.check(gpus.iter().copied())?;
        if !self.access.hide_processes {
            return self.inner.usage(gpus, window, grouping, top);
        }
        if grouping.needs_processes() {
            return Err(ReadError::Refused(format!("{PROCESSES_ARE_OFF}; group by gpu, host, day or week")));
        }
        let mut report = self.inner.usage(gpus, window, grouping, None)?;
        for group in &mut report.groups {
            let Usage { busy_ms, energy_joules, .. } = group.usage;
            group.usage = Usage { busy_ms, energy_joules, ..Usage::default() };
        }
        Ok(report)
    }

    fn usage_by_both(
        &self,
        gpus: &[GpuId],
        window: Window,
        groupings: [Grouping; 2],
    ) -> Result<Vec<([UsageKey; 2], Usage)>, ReadError> {
        self.check(gpus.iter().copied())?;
        if self.access.hide_processes {
            return Err(ReadError::Refused(PROCESSES_ARE_OFF.into()));
        }
        self.inner.usage_by_both(gpus, window, groupings)
    }

    fn why_no_processes(&self) -> Option<&'static str> {
        self.inner.why_no_processes()
    }
}

impl JobReader for RestrictedQuerier<'_> {
    fn jobs(&self, query: &JobQuery) -> Result<Page<JobSpan>, ReadError> {
        self.check(query.gpus.iter().copied())?;
        if self.access.hide_processes { Ok(Page::default()) } else { self.inner.jobs(query) }
    }

    fn usage_of(&self, gpus: &[GpuId], window: Window, filter: &ProcessFilter) -> Result<Vec<ProcessUsage>, ReadError> {
        self.check(gpus.iter().copied())?;
        if self.access.hide_processes { Ok(Vec::new()) } else { self.inner.usage_of(gpus, window, filter) }
    }

    fn accounts_of(&self, window: Window, kind: JobKind, name: Option<&str>) -> Result<Vec<JobAccount>, ReadError> {
        if self.access.hide_processes { Ok(Vec::new()) } else { self.inner.accounts_of(window, kind, name) }
    }

    fn job_accounts(&self, window: Window) -> Result<Vec<JobAccount>, ReadError> {
        if self.access.hide_processes { Ok(Vec::new()) } else { self.inner.job_accounts(window) }
    }
}

impl EventReader for RestrictedQuerier<'_> {
    fn events(&self, query: &EventQuery) -> Result<Page<EventRecord>, ReadError> {
        self.check(query.gpus.iter().copied())?;
        if !self.access.hide_processes {
            return self.inner.events(query);
        }
        let kinds: Vec<EventKind> = query.kinds.iter().copied().filter(|kind| !kind.is_about_a_process()).collect();
        if kinds.is_empty() && !query.kinds.is_empty() {
            return Ok(Page::default());
        }
        let mut page = self.inner.events(&EventQuery { kinds, ..query.clone() })?;
        for record in &mut page.items {
            record.process = None;
            record.event.pid = None;
            record.event.process_name = None;
        }
        Ok(page)
    }
}

impl FindingReader for RestrictedQuerier<'_> {
    fn episodes(&self, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
        self.check(gpus.iter().copied())?;
        Ok(self.inner.episodes(gpus, window)?.into_iter().filter_map(|episode| self.access.shown(episode)).collect())
    }

    fn screen(&self, gpus: &[GpuId], window: Window, hardware_only: bool) -> Result<Option<Screening>, ReadError> {
        self.check(gpus.iter().copied())?;
        self.inner.screen(gpus, window, hardware_only)
    }

    fn reported_episodes(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<(Subject, Episode)>>, ReadError> {
        self.check(gpus.iter().copied())?;
        let shown = |(subject, episode)| Some((subject, self.access.shown(episode)?));
        Ok(self.inner.reported_episodes(gpus, window)?.map(|episodes| episodes.into_iter().filter_map(shown).collect()))
    }
}

impl Querier for RestrictedQuerier<'_> {
    fn caveats(&self) -> Vec<Caveat> {
        self.inner.caveats()
    }

    fn is_simulated(&self) -> bool {
        self.inner.is_simulated()
    }

    fn allocations(&self, window: Window) -> Result<Allocations, ReadError> {
        self.shown_allocations(|| self.inner.allocations(window))
    }

    fn allocations_of(&self, query: &JobQuery) -> Result<Allocations, ReadError> {
        self.check(query.gpus.iter().copied())?;
        self.shown_allocations(|| self.inner.allocations_of(query))
    }
}
