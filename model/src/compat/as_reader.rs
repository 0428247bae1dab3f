//! A querier, for a program that calls [`Reader`].

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::finding::Finding;
use super::reader::{Focus, Reader, SeriesId};
use crate::{
    Aggregate, Caveat, Detail, Episode, Event, EventQuery, EventRecord, Extent, Gpu, GpuId, Grouping, Hints,
    ListDetail, Metric, Omitted, Page, PresentQuery, ProcessId, ProcessQuery, ProcessRecord, ProcessSample, Querier,
    ReadError, Reading, SeriesRef, Snapshot, Step, Steps, Subject, Timestamp, TopK, UsageGroup, Window,
};

/// A reader is told its window only after it is opened, so it must cover all time.
pub(crate) fn hints() -> Hints {
    Hints::new(None, Some(Timestamp::EPOCH))
}

pub(crate) fn reader_of<'a>(querier: Box<dyn Querier + 'a>) -> Box<dyn Reader + 'a> {
    Box::new(AsReader {
        querier,
        needed: RefCell::new(PresentQuery::ALL),
        listed: RefCell::default(),
        hosts: RefCell::default(),
    })
}

struct AsReader<'a> {
    querier: Box<dyn Querier + 'a>,
    needed: RefCell<PresentQuery>,
    listed: RefCell<HashMap<ProcessId, ProcessRecord>>,
    /// The hosts that `machine` names. Their handles count down from the highest.
    hosts: RefCell<Vec<Arc<str>>>,
}

fn refs(series: &[SeriesId]) -> Vec<SeriesRef> {
    series.iter().map(|series| SeriesRef::of_gpu(series.gpu, series.metric)).collect()
}

impl Reader for AsReader<'_> {
    fn extent(&self) -> Result<Extent, ReadError> {
        self.querier.extent()
    }

    fn inventory(&self, _: Window) -> Result<Vec<Gpu>, ReadError> {
        self.querier.gpus()
    }

    fn readings_at(&self, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError> {
        let subjects: Vec<_> = gpus.iter().copied().map(Subject::Gpu).collect();
        self.querier.readings_at(&subjects, self.needed.borrow().metrics, at)
    }

    fn processes_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.querier.lists_at(moments, ListDetail::All)
    }

    fn aggregates(&self, series: &[SeriesId], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        self.querier.aggregates(&refs(series), window, detail)
    }

    fn steps(&self, series: &[SeriesId], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        self.querier.steps(&refs(series), steps)
    }

    fn samples(&self, series: &[SeriesId], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        self.querier.samples(&refs(series), window)
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        let page = self.querier.processes(query)?;
        self.listed.borrow_mut().extend(page.items.iter().map(|record| (record.id, record.clone())));
        Ok(page)
    }

    fn process_steps(&self, wanted: &[(ProcessId, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        let listed = self.listed.borrow();
        let known: Vec<_> = wanted.iter().filter_map(|(id, steps)| Some((listed.get(id)?, *steps))).collect();
        let mut found = self.querier.process_steps(&known)?.into_iter();
        let next =
            |(id, steps): &(_, Steps)| listed.get(id).and_then(|_| found.next()).unwrap_or(vec![None; steps.count()]);
        Ok(wanted.iter().map(next).collect())
    }

    fn usage(&self, gpus: &[GpuId], window: Window, grouping: Grouping) -> Result<Vec<UsageGroup>, ReadError> {
        Ok(self.querier.usage(gpus, window, grouping, None)?.groups)
    }

    fn usage_by_process(
        &self,
        gpus: &[GpuId],
        window: Window,
        shown: TopK,
    ) -> Result<(Vec<UsageGroup>, Omitted), ReadError> {
        self.querier.usage(gpus, window, Grouping::Process, Some(shown)).map(|found| (found.groups, found.omitted))
    }

    fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError> {
        let Page { total, items } = self.querier.events(query)?;
        let needs_handles = items.iter().any(|record| record.subject.gpu().is_none()) && self.extent()?.fleet;
        let mut hosts = self.hosts.borrow_mut();
        let with_handle = |EventRecord { subject, event, .. }| match subject {
            Subject::Host(host) if needs_handles => {
                let place = hosts.iter().position(|known| *known == host).unwrap_or(hosts.len());
                if place == hosts.len() {
                    hosts.push(host);
                }
                (Some(GpuId(u32::MAX - place as u32)), event)
            }
            subject => (subject.gpu(), event),
        };
        Ok(Page { total, items: items.into_iter().map(with_handle).collect() })
    }

    fn episodes(&self, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
        self.querier.episodes(gpus, window)
    }

    fn reported_findings(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<Finding>>, ReadError> {
        let episodes = self.querier.reported_episodes(gpus, window)?;
        Ok(episodes.map(|episodes| episodes.into_iter().filter_map(|(_, episode)| Finding::of(episode)).collect()))
    }

    fn focus(&self, Focus { index, uuid, metrics, without_processes, .. }: Focus) {
        let metrics = metrics.unwrap_or(Metric::OF_GPUS);
        self.needed.replace(PresentQuery { index, uuid, metrics, with_processes: !without_processes });
    }

    fn present(&self) -> Result<Option<Snapshot>, ReadError> {
        self.querier.present(&self.needed.borrow())
    }

    fn machine(&self, handle: GpuId) -> Option<String> {
        self.hosts.borrow().get((u32::MAX - handle.0) as usize).map(|host| host.to_string())
    }

    fn is_simulated(&self) -> bool {
        self.querier.is_simulated()
    }

    fn caveats(&self) -> Vec<Caveat> {
        self.querier.caveats()
    }
}
