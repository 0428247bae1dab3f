//! The series that gpulore's own nodes push.
//!
//! The `inventory` says which GPUs there are and how a query selects some of them. Each other module answers one kind
//! of read, and [`Reader`] hands each of the model's reads to its module.

mod aggregates;
mod context;
mod events;
mod findings;
mod inventory;
mod jobs;
mod moments;
mod names;
mod processes;
mod steps;
mod usage;

use gpulore_model::{
    Aggregate, Allocations, Caveat, Detail, Episode, EventQuery, EventReader, EventRecord, Extent, FindingReader,
    FlagTimes, Gpu, GpuId, Grouping, Hints, InventoryReader, JobAccount, JobKind, JobQuery, JobReader, JobSpan,
    ListDetail, Metric, Page, PresentQuery, ProcessFilter, ProcessQuery, ProcessReader, ProcessRecord, ProcessSample,
    ProcessUsage, Querier, ReadError, Reading, SeriesReader, SeriesRef, Snapshot, Step, Steps, Subject, Timestamp,
    TopK, Usage, UsageKey, UsageReport, Window,
};

use self::context::Context;
use crate::settings::FleetSettings;
use crate::shares;
use crate::transport::Api;

pub struct Reader<'a>(Context<'a>);

impl<'a> Reader<'a> {
    pub fn new(api: Api<'a>, settings: &'a FleetSettings, hints: Hints) -> Self {
        Self(Context::new(api, settings, hints))
    }

    pub fn api(&self) -> &Api<'a> {
        &self.0.api
    }

    pub fn into_api(self) -> Api<'a> {
        self.0.api
    }

    pub fn has_gpus(&self) -> Result<bool, ReadError> {
        self.0.has_gpus()
    }
}

impl InventoryReader for Reader<'_> {
    fn gpus(&self) -> Result<Vec<Gpu>, ReadError> {
        Ok(self.0.inventory()?.devices.iter().map(|device| device.gpu.clone()).collect())
    }

    fn extent(&self) -> Result<Extent, ReadError> {
        let recorded =
            self.0.inventory()?.devices.iter().filter_map(|device| device.gpu.recorded).reduce(Window::union);
        let (oldest_sample_at, newest_sample_at) = recorded.map(|all| (all.start, all.end)).unzip();
        Ok(Extent { oldest_sample_at, newest_sample_at, bytes: None, fleet: true })
    }

    fn present(&self, query: &PresentQuery) -> Result<Option<Snapshot>, ReadError> {
        Ok(Some(Snapshot { gpus: moments::present(&self.0, query)?, notes: Vec::new() }))
    }
}

impl SeriesReader for Reader<'_> {
    fn readings_at(
        &self,
        subjects: &[Subject],
        metrics: &[Metric],
        at: Timestamp,
    ) -> Result<Vec<Option<Reading>>, ReadError> {
        moments::readings_at(&self.0, subjects, metrics, at)
    }

    fn aggregates(&self, series: &[SeriesRef], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        aggregates::read(&self.0, series, window, detail)
    }

    fn steps(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        steps::of_series(&self.0, series, steps)
    }

    fn samples(&self, _: &[SeriesRef], _: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        Err(ReadError::Refused("raw samples stay on the nodes; ask for history, or export on the node itself".into()))
    }

    fn flag_times(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<FlagTimes>>, ReadError> {
        steps::of_flags(&self.0, series, steps)
    }
}

impl ProcessReader for Reader<'_> {
    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        _: ListDetail,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        moments::processes_at(&self.0, moments)
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        processes::read(&self.0, query)
    }

    fn process_steps(&self, wanted: &[(&ProcessRecord, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        steps::of_processes(&self.0, wanted)
    }

    fn usage(
        &self,
        gpus: &[GpuId],
        window: Window,
        grouping: Grouping,
        _: Option<TopK>,
    ) -> Result<UsageReport, ReadError> {
        Ok(shares::report(usage::shares(&self.0, gpus, window, &[grouping])?, grouping))
    }

    fn usage_by_both(
        &self,
        gpus: &[GpuId],
        window: Window,
        groupings: [Grouping; 2],
    ) -> Result<Vec<([UsageKey; 2], Usage)>, ReadError> {
        Ok(shares::by_both(usage::shares(&self.0, gpus, window, &groupings)?, groupings))
    }
}

impl JobReader for Reader<'_> {
    fn jobs(&self, query: &JobQuery) -> Result<Page<JobSpan>, ReadError> {
        processes::jobs(&self.0, query)
    }

    fn usage_of(&self, gpus: &[GpuId], window: Window, filter: &ProcessFilter) -> Result<Vec<ProcessUsage>, ReadError> {
        Ok(shares::of_processes(usage::of_holders(&self.0, gpus, window, &processes::described(), filter)?))
    }

    fn accounts_of(&self, window: Window, kind: JobKind, name: Option<&str>) -> Result<Vec<JobAccount>, ReadError> {
        jobs::accounts(&self.0, window, kind, name)
    }
}

impl EventReader for Reader<'_> {
    fn events(&self, query: &EventQuery) -> Result<Page<EventRecord>, ReadError> {
        events::read(&self.0, query)
    }
}

impl FindingReader for Reader<'_> {
    fn reported_episodes(&self, gpus: &[GpuId], window: Window) -> Result<Option<Vec<(Subject, Episode)>>, ReadError> {
        findings::read(&self.0, gpus, window).map(Some)
    }
}

impl Querier for Reader<'_> {
    fn caveats(&self) -> Vec<Caveat> {
        self.0.api.caveats()
    }

    fn is_simulated(&self) -> bool {
        self.0.is_simulated()
    }

    fn allocations(&self, window: Window) -> Result<Allocations, ReadError> {
        let gpus = self
            .0
            .inventory()?
            .devices
            .iter()
            .filter(|device| !device.gpu.is_mig())
            .map(|device| device.gpu.id)
            .collect();
        self.allocations_of(&JobQuery { gpus, window, filter: ProcessFilter::default(), limit: usize::MAX })
    }

    fn allocations_of(&self, query: &JobQuery) -> Result<Allocations, ReadError> {
        jobs::allocations(&self.0, query)
    }
}
