//! One trait for every kind of read, which [`crate::Querier`] has replaced.

use super::finding::Finding;
use crate::{
    Aggregate, Caveat, Detail, Episode, Event, EventQuery, Extent, Gpu, GpuId, Grouping, Metric, Omitted, Page,
    ProcessId, ProcessQuery, ProcessRecord, ProcessSample, ReadError, Reading, Snapshot, Step, Steps, Timestamp, TopK,
    UsageGroup, Window,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeriesId {
    pub gpu: GpuId,
    pub metric: Metric,
}

#[deprecated(note = "use `Querier`, or the trait of one of its roles")]
pub trait Reader {
    fn extent(&self) -> Result<Extent, ReadError>;

    /// At least every GPU and MIG instance that was recorded in `window`. A store gives all that it knows.
    fn inventory(&self, window: Window) -> Result<Vec<Gpu>, ReadError>;

    /// The samples that stand for `at`, or `None` for a GPU that has none.
    fn readings_at(&self, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError>;

    /// The process list that stands for each moment, or `None` where none was read.
    fn processes_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError>;

    /// The same lists, from which a reader may leave out the SM shares to save time.
    fn memory_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.processes_at(moments)
    }

    fn aggregates(&self, series: &[SeriesId], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError>;

    /// For each series, `steps.count()` steps; `None` for one without a sample.
    fn steps(&self, series: &[SeriesId], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError>;

    /// Every sample of each series in `window`, oldest first. Ask for an hour or so at a time.
    fn samples(&self, series: &[SeriesId], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError>;

    /// The processes that have a sample in the window.
    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError>;

    /// The memory in MiB of processes that this reader has listed, each in steps of its own.
    fn process_steps(&self, wanted: &[(ProcessId, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError>;

    /// One group per key, in no order, adding up to all that `gpus` did. `gpus` are physical.
    fn usage(&self, gpus: &[GpuId], window: Window, grouping: Grouping) -> Result<Vec<UsageGroup>, ReadError>;

    /// As `usage` by process. There may be millions, so a reader may leave out any that are not among the top `limit`.
    fn usage_by_process(
        &self,
        gpus: &[GpuId],
        window: Window,
        _shown: TopK,
    ) -> Result<(Vec<UsageGroup>, Omitted), ReadError> {
        Ok((self.usage(gpus, window, Grouping::Process)?, Omitted::default()))
    }

    /// Newest first, each with its GPU unless it concerns the whole machine.
    fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError>;

    /// The stored episodes that [touch](Episode::touches) `window`, in no order: those of `gpus`, and of this machine.
    fn episodes(&self, _gpus: &[GpuId], _window: Window) -> Result<Vec<Episode>, ReadError> {
        Ok(Vec::new())
    }

    /// What the nodes themselves have diagnosed, if this reader has that in place of the samples to diagnose from.
    fn reported_findings(&self, _gpus: &[GpuId], _window: Window) -> Result<Option<Vec<Finding>>, ReadError> {
        Ok(None)
    }

    /// Says what the question needs, before the reads that it concerns. A backend may then leave out the rest.
    fn focus(&self, _focus: Focus) {}

    /// The present, if this reader is what knows it. Its caveats then hold for that too.
    fn present(&self) -> Result<Option<Snapshot>, ReadError> {
        Ok(None)
    }

    /// Among many machines, an event of a whole one comes with a handle that is no GPU's. This is its host.
    fn machine(&self, _handle: GpuId) -> Option<String> {
        None
    }

    /// Whether some of what was read came from a simulated node.
    fn is_simulated(&self) -> bool {
        false
    }

    /// What the asker should know about the reads so far, such as a damaged hour or a backend's warning.
    fn caveats(&self) -> Vec<Caveat>;
}

/// The part of a fleet that a question is about. The default is all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[deprecated(note = "use `Hints` and `PresentQuery`")]
pub struct Focus {
    pub host: Option<String>,
    /// With `uuid`, the GPUs whose present values are needed.
    pub index: Option<u32>,
    pub uuid: Option<String>,
    /// The metrics that readings must have, if not all.
    pub metrics: Option<&'static [Metric]>,
    /// Whether the present is needed without its process lists.
    pub without_processes: bool,
}
