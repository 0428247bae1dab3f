//! A program's own [`Reader`], for the code that needs a querier.

use super::finding::Finding;
use super::reader::{Focus, Reader, SeriesId};
use crate::{
    Aggregate, Caveat, Deadline, Detail, Episode, EventQuery, EventReader, EventRecord, Extent, FindingReader, Gpu,
    GpuId, Grouping, Hints, InventoryReader, JobReader, ListDetail, Metric, Omitted, Page, PresentQuery, ProcessQuery,
    ProcessReader, ProcessRecord, ProcessSample, Querier, ReadError, Reading, SeriesReader, SeriesRef, Snapshot, Step,
    Steps, Subject, Timestamp, TopK, UsageReport, Window,
};

pub(crate) fn querier_of<'a>(
    reader: Box<dyn Reader + 'a>,
    hints: &Hints,
    deadline: &Deadline,
) -> Box<dyn Querier + 'a> {
    reader.focus(Focus { host: hints.host.clone(), ..Focus::default() });
    Box::new(AsQuerier { reader, hints: hints.clone(), deadline: deadline.clone() })
}

struct AsQuerier<'a> {
    reader: Box<dyn Reader + 'a>,
    hints: Hints,
    deadline: Deadline,
}

impl AsQuerier<'_> {
    fn reader(&self) -> Result<&dyn Reader, ReadError> {
        self.deadline.check()?;
        Ok(self.reader.as_ref())
    }
}

/// A reader knows only GPUs, so a host's series are empty.
fn of_gpus<T: Clone>(
    series: &[SeriesRef],
    empty: T,
    read: impl FnOnce(&[SeriesId]) -> Result<Vec<T>, ReadError>,
) -> Result<Vec<T>, ReadError> {
    let id = |series: &SeriesRef| Some(SeriesId { gpu: series.subject.gpu()?, metric: series.metric });
    let mut found = read(&series.iter().filter_map(id).collect::<Vec<_>>())?.into_iter();
    Ok(series.iter().map(|series| id(series).and_then(|_| found.next()).unwrap_or_else(|| empty.clone())).collect())
}

impl InventoryReader for AsQuerier<'_> {
    fn gpus(&self) -> Result<Vec<Gpu>, ReadError> {
        self.reader()?.inventory(self.hints.since.map_or(Window::ALL, |since| Window::new(since, Timestamp::MAX)))
    }

    fn extent(&self) -> Result<Extent, ReadError> {
        self.reader()?.extent()
    }

    fn present(&self, query: &PresentQuery) -> Result<Option<Snapshot>, ReadError> {
        let PresentQuery { index, uuid, metrics, with_processes } = query.clone();
        let host = self.hints.host.clone();
        self.reader.focus(Focus { host, index, uuid, metrics: Some(metrics), without_processes: !with_processes });
        self.reader()?.present()
    }
}

impl SeriesReader for AsQuerier<'_> {
    fn readings_at(
        &self,
        subjects: &[Subject],
        _: &[Metric],
        at: Timestamp,
    ) -> Result<Vec<Option<Reading>>, ReadError> {
        let gpus: Vec<_> = subjects.iter().filter_map(Subject::gpu).collect();
        let mut found = self.reader()?.readings_at(&gpus, at)?.into_iter();
        Ok(subjects.iter().map(|subject| subject.gpu().and_then(|_| found.next()?)).collect())
    }

    fn aggregates(&self, series: &[SeriesRef], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        of_gpus(series, Aggregate::default(), |series| self.reader()?.aggregates(series, window, detail))
    }

    fn steps(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        let mut found = of_gpus(series, Vec::new(), |series| self.reader()?.steps(series, steps))?;
        found.iter_mut().for_each(|series| series.resize(steps.count(), None));
        Ok(found)
    }

    fn samples(&self, series: &[SeriesRef], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        of_gpus(series, Vec::new(), |series| self.reader()?.samples(series, window))
    }
}

impl ProcessReader for AsQuerier<'_> {
    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        detail: ListDetail,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        match detail {
            ListDetail::Memory => self.reader()?.memory_at(moments),
            ListDetail::All => self.reader()?.processes_at(moments),
        }
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        self.reader()?.processes(query)
    }

    fn process_steps(&self, wanted: &[(&ProcessRecord, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        self.reader()?.process_steps(&wanted.iter().map(|(record, steps)| (record.id, *steps)).collect::<Vec<_>>())
    }

    fn usage(
        &self,
        gpus: &[GpuId],
        window: Window,
        grouping: Grouping,
        top: Option<TopK>,
    ) -> Result<UsageReport, ReadError> {
        let (groups, omitted) = match top.filter(|_| grouping == Grouping::Process) {
            Some(top) => self.reader()?.usage_by_process(gpus, window, top)?,
            None => (self.reader()?.usage(gpus, window, grouping)?, Omitted::default()),
        };
        Ok(UsageReport { groups, omitted })
    }
}

impl JobReader for AsQuerier<'_> {}

impl EventReader for AsQuerier<'_> {
    fn events(&self, query: &EventQuery) -> Result<Page<EventRecord>, ReadError> {
        let Page { total, items } = self.reader()?.events(query)?;
        let known = if items.iter().any(|(gpu, _)| gpu.is_none()) { self.gpus()? } else { Vec::new() };
        let this_host = known.iter().find(|gpu| !gpu.imported).map_or("", |gpu| &gpu.host);
        let subject = |id: Option<GpuId>| match id {
            Some(id) => self.reader.machine(id).map_or(Subject::Gpu(id), |host| Subject::Host(host.into())),
            None => Subject::Host(this_host.into()),
        };
        let record = |(id, event)| EventRecord { subject: subject(id), event, process: None };
        Ok(Page { total, items: items.into_iter().map(record).collect() })
    }
}

impl FindingReader for AsQuerier<'_> {
    fn episodes(&self, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
        self.reader()?.episodes(gpus, window)
    }

    fn reported_episodes(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<(Subject, Episode)>>, ReadError> {
        let episode = |finding: Finding| (Subject::Gpu(finding.gpu), finding.into());
        Ok(self.reader()?.reported_findings(gpus, window)?.map(|findings| findings.into_iter().map(episode).collect()))
    }
}

impl Querier for AsQuerier<'_> {
    fn caveats(&self) -> Vec<Caveat> {
        self.reader.caveats()
    }

    fn is_simulated(&self) -> bool {
        self.reader.is_simulated()
    }
}
