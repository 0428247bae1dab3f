//! Reading who was on the GPUs: the list at a moment, the processes of a window, and what they used.

use super::page::Page;
use super::series::Step;
use crate::{
    GpuId, Grouping, ProcessFilter, ProcessRecord, ProcessSample, ReadError, Steps, Timestamp, TopK, Usage, UsageKey,
    UsageReport, Window,
};

/// Processes belong to physical GPUs, so those are the ones to ask about.
pub trait ProcessReader {
    /// The process list that stands for each moment, or `None` where none was read.
    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        detail: ListDetail,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError>;

    /// The processes that have a sample in the window.
    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError>;

    /// The memory in MiB of each process, in steps of its own.
    fn process_steps(&self, wanted: &[(&ProcessRecord, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError>;

    /// All that `gpus` did, by group. There may be millions of groups, so any outside the `top` may come summed.
    fn usage(
        &self,
        gpus: &[GpuId],
        window: Window,
        grouping: Grouping,
        top: Option<TopK>,
    ) -> Result<UsageReport, ReadError>;

    /// The same by two groupings at once, each of which [needs processes](Grouping::needs_processes). In no order.
    fn usage_by_both(
        &self,
        _gpus: &[GpuId],
        _window: Window,
        _groupings: [Grouping; 2],
    ) -> Result<Vec<([UsageKey; 2], Usage)>, ReadError> {
        Err(ReadError::Refused(
            "this history cannot group by two kinds of owner; give a day, host or gpu as one".into(),
        ))
    }

    /// Why this reader never knows any process, if so. Allocations then stand for the jobs.
    fn why_no_processes(&self) -> Option<&'static str> {
        None
    }
}

/// How much of a process list is needed. A reader may leave out the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListDetail {
    Memory,
    /// Also each process's share of SM time.
    All,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProcessQuery {
    /// Physical GPUs.
    pub gpus: Vec<GpuId>,
    pub window: Window,
    pub filter: ProcessFilter,
    pub order: ProcessOrder,
    pub limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessOrder {
    /// The highest memory in the window first.
    PeakMemory,
    /// Those whose growth is worth measuring first: from a store the longest-lived, from a backend the steepest.
    Lifetime,
}
