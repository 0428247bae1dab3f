//! The small chart in a job's report: its utilization and its own memory over its life.

use gpulore_model::time::{DAY_MS, SECOND_MS};
use gpulore_model::{GpuId, Metric, Step, Steps};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::stand_in;
use super::summary::Use;
use crate::context::Context;
use crate::error::Error;
use crate::number::Number;
use crate::series::Grid;

const CHART_POINTS: usize = 36;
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
    pub(crate) fn read(
        context: &Context,
        job: &Job,
        uses: &[Use],
        is_shared: bool,
        shortest_step_ms: i64,
    ) -> Result<Self, Error> {
        let steps = Steps::round(job.window, CHART_POINTS, shortest_step_ms.max(SECOND_MS));
        let used: Vec<&Use> = uses.iter().filter(|own| job.presence_on(&own.gpu).is_some()).collect();
        let read = |metric| -> Result<_, Error> {
            let series = stand_in::series(context, job, used.iter().map(|own| &own.gpu), metric)?;
            Ok(context.querier()?.steps(&series, steps)?)
        };
        let utilization = read(Metric::GpuUtilization)?;
        let mean = |index: usize| {
            let means: Vec<f64> =
                utilization.iter().filter_map(|series| Some(series.get(index)?.as_ref()?.mean)).collect();
            (!means.is_empty()).then(|| Number((means.iter().sum::<f64>() / means.len() as f64).round()))
        };
        // A GPU's own series has rollups, and says the same as its only job's processes do.
        let is_by_gpu = !is_shared && (job.window.length_ms() > DAY_MS || job.records.is_empty());
        let of_gpus = if is_by_gpu { read(Metric::MemoryUsed)? } else { Vec::new() };
        let memory = if of_gpus.iter().flatten().any(Option::is_some) {
            used.iter().zip(of_gpus).map(|(own, found)| as_its_own(job, own, steps, &found)).collect()
        } else {
            of_processes(context, job, &used, steps)?
        };
        let fullest = |index: usize| memory.iter().filter_map(|series| *series.get(index)?).reduce(f64::max);
        let points = if used.is_empty() { 0 } else { steps.count() };
        Ok(Self {
            grid: Grid::bounded(context, steps, 2),
            utilization_percent: (0..points).map(mean).collect(),
            memory_mib: (0..points).map(|index| fullest(index).map(|mib| Number(mib.round()))).collect(),
        })
    }
}

/// A GPU's memory while the job was on it, and never more than the job's peak.
fn as_its_own(job: &Job, own: &Use, steps: Steps, found: &[Option<Step>]) -> Vec<Option<f64>> {
    let presence = job.presence_on(&own.gpu);
    let most_mib = own.peak.map_or(f64::INFINITY, |(mib, _)| mib);
    let mib = |(index, step): (usize, &Option<Step>)| {
        presence?.intersect(steps.span(index))?;
        Some(step.as_ref()?.max.min(most_mib))
    };
    found.iter().enumerate().map(mib).collect()
}

/// For each GPU, the memory of the job's processes on it.
fn of_processes(context: &Context, job: &Job, used: &[&Use], steps: Steps) -> Result<Vec<Vec<Option<f64>>>, Error> {
    let wanted: Vec<_> = job.records.iter().take(CHARTED_PROCESSES).map(|record| (record, steps)).collect();
    let memory = context.querier()?.process_steps(&wanted)?;
    // Processes that follow each other within a step must not be added up, so the largest stands for its GPU there.
    let held_on = |gpu: GpuId, index: usize| {
        let span = steps.span(index);
        let own = wanted.iter().zip(&memory).filter(|((record, _), _)| record.gpu == gpu);
        let there = own.filter_map(|((record, _), series)| Some((record, series.get(index)?.as_ref()?.max)));
        let middle = span.start + span.length_ms() / 2;
        let together = there.clone().filter(|(record, _)| record.first_seen <= middle && middle <= record.last_seen);
        there.map(|(_, mib)| mib).reduce(f64::max).map(|largest| largest.max(together.map(|(_, mib)| mib).sum()))
    };
    Ok(used.iter().map(|own| (0..steps.count()).map(|index| held_on(own.gpu.id, index)).collect()).collect())
}
