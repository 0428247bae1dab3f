//! The small chart in a job's report: its utilization and its own memory over its life.

use gpulore_model::time::SECOND_MS;
use gpulore_model::{Gpu, Metric, SeriesRef, Steps};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::Job;
use crate::context::Context;
use crate::error::Error;
use crate::number::Number;
use crate::series::Grid;

const CHART_POINTS: usize = 40;
/// The memory in the chart is that of this many of the largest processes.
const CHARTED_PROCESSES: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Chart {
    #[serde(flatten)]
    pub grid: Grid,
    /// Each step's mean over its GPUs.
    pub utilization_percent: Vec<Option<Number>>,
    /// Each step's maximum of its own memory, on its fullest GPU.
    pub memory_mib: Vec<Option<Number>>,
}

impl Chart {
    pub(crate) fn read(context: &Context, job: &Job, used: &[Gpu], shortest_step_ms: i64) -> Result<Self, Error> {
        let querier = context.querier()?;
        let steps = Steps::round(job.window, CHART_POINTS, shortest_step_ms.max(SECOND_MS));
        let series: Vec<_> = used.iter().map(|gpu| SeriesRef::of_gpu(gpu.id, Metric::GpuUtilization)).collect();
        let utilization = querier.steps(&series, steps)?;
        let wanted: Vec<_> = job.records.iter().take(CHARTED_PROCESSES).map(|record| (record, steps)).collect();
        let memory = querier.process_steps(&wanted)?;
        let mean = |index: usize| {
            let means: Vec<f64> =
                utilization.iter().filter_map(|series| Some(series.get(index)?.as_ref()?.mean)).collect();
            (!means.is_empty()).then(|| Number((means.iter().sum::<f64>() / means.len() as f64).round()))
        };
        // Processes that follow each other within a step must not be added up, so the largest stands for its GPU there.
        let held_on = |gpu: &Gpu, index: usize| {
            let span = steps.span(index);
            let own = wanted.iter().zip(&memory).filter(|((record, _), _)| record.gpu == gpu.id);
            let there = own.filter_map(|((record, _), series)| Some((record, series.get(index)?.as_ref()?.max)));
            let middle = span.start + span.length_ms() / 2;
            let together =
                there.clone().filter(|(record, _)| record.first_seen <= middle && middle <= record.last_seen);
            there.map(|(_, mib)| mib).reduce(f64::max).map(|largest| largest.max(together.map(|(_, mib)| mib).sum()))
        };
        let fullest = |index| used.iter().filter_map(|gpu| held_on(gpu, index)).reduce(f64::max).map(Number::sampled);
        Ok(Self {
            grid: Grid::bounded(context, steps, 2),
            utilization_percent: (0..steps.count()).map(mean).collect(),
            memory_mib: (0..steps.count()).map(fullest).collect(),
        })
    }
}
