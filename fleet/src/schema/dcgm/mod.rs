//! The series that NVIDIA's dcgm-exporter shows, as a Prometheus has scraped them.
//!
//! The `dialect` says which fields and labels this backend has, the `inventory` which GPUs, and the `pace` how often
//! they are read. `terms` writes a metric as PromQL, whatever repeats or spoils its series. Each other module answers
//! one kind of read, and [`Reader`] hands each of the model's reads to its module.

mod allocations;
mod context;
mod dialect;
mod inventory;
mod moments;
mod pace;
mod screening;
mod series;
mod stretches;
mod terms;
mod usage;
mod xids;

use gpulore_model::{
    Aggregate, Allocations, Caveat, Detail, EventQuery, EventReader, EventRecord, Extent, FindingReader, FlagTimes,
    Gpu, GpuId, Grouping, Hints, InventoryReader, JobQuery, JobReader, ListDetail, Metric, Page, PresentQuery,
    ProcessFilter, ProcessQuery, ProcessReader, ProcessRecord, ProcessSample, ProcessUsage, Querier, ReadError,
    Reading, Screening, SeriesReader, SeriesRef, Snapshot, Step, Steps, Subject, Timestamp, TopK, Usage, UsageKey,
    UsageReport, Window,
};

use self::context::Context;
use crate::settings::FleetSettings;
use crate::shares;
use crate::transport::Api;

pub use dialect::is_among;

const NO_PROCESSES: &str = "dcgm-exporter shows no processes or users";

pub struct Reader<'a>(Context<'a>);

impl<'a> Reader<'a> {
    pub fn open(api: Api<'a>, settings: &FleetSettings, hints: &Hints) -> Result<Self, ReadError> {
        Context::open(api, settings, hints).map(Self)
    }
}

impl InventoryReader for Reader<'_> {
    fn gpus(&self) -> Result<Vec<Gpu>, ReadError> {
        let oldest = self.0.oldest()?;
        let gpu = |device: &inventory::Device| {
            let end = (device.last_seen + self.0.interval_ms()).min(self.0.api.now).max(device.last_seen + 1);
            Gpu { recorded: Some(Window::new(device.first_seen.unwrap_or(oldest), end)), ..device.gpu.clone() }
        };
        Ok(self.0.inventory.devices.iter().map(gpu).collect())
    }

    fn extent(&self) -> Result<Extent, ReadError> {
        let newest_sample_at = self.0.inventory.devices.iter().map(|device| device.last_seen).max();
        let oldest_sample_at = newest_sample_at.map(|_| self.0.oldest()).transpose()?;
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
        series::aggregates(&self.0, series, window, detail)
    }

    fn steps(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        series::steps(&self.0, series, steps)
    }

    fn samples(&self, series: &[SeriesRef], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        series::samples(&self.0, series, window)
    }

    fn flag_times(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<FlagTimes>>, ReadError> {
        series::flag_times(&self.0, series, steps)
    }
}

impl ProcessReader for Reader<'_> {
    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        _: ListDetail,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        Ok(vec![None; moments.len()])
    }

    fn processes(&self, _: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        Ok(Page::default())
    }

    fn process_steps(&self, wanted: &[(&ProcessRecord, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        Ok(wanted.iter().map(|(_, steps)| vec![None; steps.count()]).collect())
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

    fn why_no_processes(&self) -> Option<&'static str> {
        Some(NO_PROCESSES)
    }
}

impl JobReader for Reader<'_> {
    fn usage_of(&self, gpus: &[GpuId], window: Window, _: &ProcessFilter) -> Result<Vec<ProcessUsage>, ReadError> {
        Ok(shares::of_processes(usage::shares(&self.0, gpus, window, &[Grouping::Job])?))
    }
}

impl EventReader for Reader<'_> {
    fn events(&self, query: &EventQuery) -> Result<Page<EventRecord>, ReadError> {
        xids::events(&self.0, query)
    }
}

impl FindingReader for Reader<'_> {
    fn screen(&self, gpus: &[GpuId], window: Window, hardware_only: bool) -> Result<Option<Screening>, ReadError> {
        screening::screen(&self.0, gpus, window, hardware_only).map(Some)
    }
}

impl Querier for Reader<'_> {
    fn caveats(&self) -> Vec<Caveat> {
        self.0.api.caveats()
    }

    fn is_simulated(&self) -> bool {
        self.0.inventory.is_simulated
    }

    fn allocations(&self, window: Window) -> Result<Allocations, ReadError> {
        let gpus =
            self.0.inventory.devices.iter().filter(|device| !device.gpu.is_mig()).map(|device| device.gpu.id).collect();
        self.allocations_of(&JobQuery { gpus, window, filter: ProcessFilter::default(), limit: usize::MAX })
    }

    fn allocations_of(&self, query: &JobQuery) -> Result<Allocations, ReadError> {
        allocations::read(&self.0, query)
    }
}
