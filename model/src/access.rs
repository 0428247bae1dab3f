//! `--gpus` and `--no-processes`, enforced here and nowhere else: everything above sees only what has passed through.

use std::collections::HashSet;
use std::str::FromStr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::text::quoted;
use crate::{
    Absence, Aggregate, Caveat, Detail, DriverState, Episode, Event, EventKind, EventQuery, Extent, Finding, Focus,
    Foremost, Gpu, GpuId, GpuInfo, Grouping, History, Live, Metric, Omitted, Page, ProcessId, ProcessQuery,
    ProcessRecord, ProcessSample, ReadError, Reader, Reading, SeriesId, Snapshot, Step, Steps, Timestamp, UsageGroup,
    Window,
};

const PROCESSES_ARE_OFF: &str = "process data is switched off by --no-processes";

/// The GPUs that `--gpus` names, by index or UUID. A MIG instance goes with its parent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuFilter {
    indices: Vec<u32>,
    uuids: Vec<String>,
}

impl GpuFilter {
    /// Whether a GPU that holds `index` now is among them.
    pub fn allows(&self, index: Option<u32>, info: &GpuInfo) -> bool {
        let mut own = info.uuid.iter().chain(info.mig.as_ref().map(|mig| &mig.parent_uuid));
        index.is_some_and(|index| self.indices.contains(&index))
            || own.any(|own| self.uuids.iter().any(|uuid| uuid.eq_ignore_ascii_case(own)))
    }
}

impl FromStr for GpuFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut filter = Self { indices: Vec::new(), uuids: Vec::new() };
        for item in text.split([',', ' ']).filter(|item| !item.is_empty()) {
            let is_uuid = item.get(..4).is_some_and(|prefix| prefix.eq_ignore_ascii_case("GPU-"))
                && item.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            match item.parse() {
                Ok(index) => filter.indices.push(index),
                Err(_) if is_uuid => filter.uuids.push(item.into()),
                Err(_) => return Err(format!("{} is neither an index nor a UUID that begins with GPU-", quoted(item))),
            }
        }
        if filter.indices.is_empty() && filter.uuids.is_empty() { Err("no GPU is named".into()) } else { Ok(filter) }
    }
}

impl std::fmt::Display for GpuFilter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let items: Vec<String> = self.indices.iter().map(u32::to_string).chain(self.uuids.iter().cloned()).collect();
        f.write_str(&items.join(","))
    }
}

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

    fn without_processes(&self, mut episodes: Vec<Episode>) -> Vec<Episode> {
        if self.hide_processes {
            episodes.retain(|episode| !episode.tells_of_processes);
            episodes.iter_mut().for_each(|episode| episode.process = None);
        }
        episodes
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
}

impl History for Restricted<Arc<dyn History>> {
    fn reader(&self) -> Result<Box<dyn Reader + '_>, ReadError> {
        Ok(Box::new(RestrictedReader { access: &self.access, inner: self.inner.reader()?, shown: Mutex::default() }))
    }
}

struct RestrictedReader<'a> {
    access: &'a Access,
    inner: Box<dyn Reader + 'a>,
    /// The GPUs that `inventory` has handed out, which are the only ones that may be read.
    shown: Mutex<HashSet<GpuId>>,
}

impl RestrictedReader<'_> {
    fn check(&self, mut gpus: impl Iterator<Item = GpuId>) -> Result<(), ReadError> {
        let shown = self.shown.lock();
        let allowed = self.access.gpus.is_none() || gpus.all(|gpu| shown.contains(&gpu));
        if allowed { Ok(()) } else { Err(ReadError::Refused("that GPU is hidden by --gpus".into())) }
    }

    /// Reads the process lists of `moments`, unless processes are hidden.
    fn lists(
        &self,
        moments: &[(GpuId, Timestamp)],
        read: impl FnOnce() -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError>,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.check(moments.iter().map(|moment| moment.0))?;
        if self.access.hide_processes { Ok(vec![None; moments.len()]) } else { read() }
    }

    /// Reads `series`, and blanks the one that would tell of processes.
    fn series<T>(
        &self,
        series: &[SeriesId],
        read: impl FnOnce() -> Result<Vec<T>, ReadError>,
        blank: impl Fn(&mut T),
    ) -> Result<Vec<T>, ReadError> {
        self.check(series.iter().map(|series| series.gpu))?;
        let mut results = read()?;
        let hidden = |series: &SeriesId| self.access.hide_processes && series.metric == Metric::ProcessCount;
        results.iter_mut().zip(series).filter(|(_, series)| hidden(series)).for_each(|(result, _)| blank(result));
        Ok(results)
    }
}

impl Reader for RestrictedReader<'_> {
    fn extent(&self) -> Result<Extent, ReadError> {
        self.inner.extent()
    }

    fn inventory(&self, window: Window) -> Result<Vec<Gpu>, ReadError> {
        let mut gpus = self.inner.inventory(window)?;
        let held: HashSet<_> = gpus.iter().map(|gpu| (gpu.host.clone(), gpu.index())).collect();
        gpus.retain(|gpu| {
            let taken = gpu.displaced && held.contains(&(gpu.host.clone(), gpu.info.index));
            self.access.allows(gpu.info.index.filter(|_| !taken), &gpu.info)
        });
        self.shown.lock().extend(gpus.iter().map(|gpu| gpu.id));
        Ok(gpus)
    }

    fn readings_at(&self, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError> {
        self.check(gpus.iter().copied())?;
        let mut readings = self.inner.readings_at(gpus, at)?;
        readings.iter_mut().flatten().for_each(|reading| self.access.strip(reading));
        Ok(readings)
    }

    fn processes_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.lists(moments, || self.inner.processes_at(moments))
    }

    fn memory_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.lists(moments, || self.inner.memory_at(moments))
    }

    fn aggregates(&self, series: &[SeriesId], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        self.series(series, || self.inner.aggregates(series, window, detail), |found| *found = Aggregate::default())
    }

    fn steps(&self, series: &[SeriesId], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        self.series(series, || self.inner.steps(series, steps), |found| found.fill(None))
    }

    fn samples(&self, series: &[SeriesId], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        self.series(series, || self.inner.samples(series, window), Vec::clear)
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        self.check(query.gpus.iter().copied())?;
        if self.access.hide_processes { Ok(Page::default()) } else { self.inner.processes(query) }
    }

    fn process_steps(&self, wanted: &[(ProcessId, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        if self.access.hide_processes && !wanted.is_empty() {
            return Err(ReadError::Refused(PROCESSES_ARE_OFF.into()));
        }
        self.inner.process_steps(wanted)
    }

    fn usage(&self, gpus: &[GpuId], window: Window, grouping: Grouping) -> Result<Vec<UsageGroup>, ReadError> {
        self.check(gpus.iter().copied())?;
        if !self.access.hide_processes {
            return self.inner.usage(gpus, window, grouping);
        }
        if grouping.needs_processes() {
            return Err(ReadError::Refused(format!("{PROCESSES_ARE_OFF}; group by gpu or host")));
        }
        let mut groups = self.inner.usage(gpus, window, grouping)?;
        groups.iter_mut().for_each(|group| (group.usage.held_ms, group.usage.idle_ms) = (None, None));
        Ok(groups)
    }

    fn usage_by_process(
        &self,
        gpus: &[GpuId],
        window: Window,
        shown: Foremost,
    ) -> Result<(Vec<UsageGroup>, Omitted), ReadError> {
        if self.access.hide_processes {
            return Ok((self.usage(gpus, window, Grouping::Process)?, Omitted::default()));
        }
        self.check(gpus.iter().copied())?;
        self.inner.usage_by_process(gpus, window, shown)
    }

    fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError> {
        self.check(query.gpus.iter().copied())?;
        if !self.access.hide_processes {
            return self.inner.events(query);
        }
        let kinds: Vec<EventKind> = query.kinds.iter().copied().filter(|kind| !kind.is_about_a_process()).collect();
        if kinds.is_empty() && !query.kinds.is_empty() {
            return Ok(Page::default());
        }
        let mut page = self.inner.events(&EventQuery { kinds, ..query.clone() })?;
        page.items.iter_mut().for_each(|(_, event)| (event.pid, event.process_name) = (None, None));
        Ok(page)
    }

    fn episodes(&self, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
        self.check(gpus.iter().copied())?;
        Ok(self.access.without_processes(self.inner.episodes(gpus, window)?))
    }

    fn reported_findings(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<Finding>>, ReadError> {
        Ok(self.reported_episodes(gpus, window)?.map(|episodes| episodes.into_iter().filter_map(Finding::of).collect()))
    }

    fn reported_episodes(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<Episode>>, ReadError> {
        self.check(gpus.iter().copied())?;
        Ok(self.inner.reported_episodes(gpus, window)?.map(|episodes| self.access.without_processes(episodes)))
    }

    fn focus(&self, focus: Focus) {
        self.inner.focus(focus);
    }

    fn present(&self) -> Result<Option<Snapshot>, ReadError> {
        Ok(self.inner.present()?.map(|snapshot| self.access.narrow(snapshot)))
    }

    fn machine(&self, handle: GpuId) -> Option<String> {
        self.inner.machine(handle)
    }

    fn is_simulated(&self) -> bool {
        self.inner.is_simulated()
    }

    fn caveats(&self) -> Vec<Caveat> {
        self.inner.caveats()
    }
}
