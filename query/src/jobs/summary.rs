//! A job's row: who ran it, when, how it ended, and what it used.

use std::collections::BTreeSet;

use gpulore_model::exported::word;
use gpulore_model::time::{HOUR_MS, format_duration_ms};
use gpulore_model::{Gpu, GpuId, ListDetail, ProcessFilter, ProcessUsage, Timestamp, Usage, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job::{Job, whole_hours};
use super::outcome::{Ends, Outcome};
use crate::breakdown::sum;
use crate::context::Context;
use crate::energy::JOULES_PER_KWH;
use crate::error::Error;
use crate::number::Number;
use crate::render::{Cell, Tone};

/// Of a job's processes on one GPU, this many of the largest are looked at for the peak of their sum.
const PEAKS_TRIED: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct JobSummary {
    pub job_id: String,
    /// Its program and script.
    pub name: Option<String>,
    pub user: Option<String>,
    /// Slurm's, where its allocation names one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    pub host: Option<String>,
    /// All of them, for a job on several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// The GPUs that it used or that were allocated to it, host by host.
    pub gpu_indices: Vec<u32>,
    pub started_at: Timestamp,
    /// Null while it runs. For the outcome `unknown`, when it was last seen.
    pub ended_at: Option<Timestamp>,
    pub duration_seconds: Number,
    pub outcome: Outcome,
    /// Known under `gpulore run`.
    pub exit_code: Option<i32>,
    /// The time that it held GPUs; of a shared one, its share. Where no process can be seen, the time allocated.
    pub gpu_hours: Option<Number>,
    /// Null for a job without an allocation.
    pub allocated_gpu_hours: Option<Number>,
    /// The whole minutes in which it did no work at all on a GPU that it held or was allocated.
    pub unused_gpu_hours: Option<Number>,
    pub energy_kwh: Option<Number>,
    /// That of its GPUs while it held them, a neighbour's work included.
    pub mean_utilization_percent: Option<Number>,
    /// Its own, on its fullest GPU.
    pub peak_memory_mib: Option<Number>,
}

/// What a job used of one GPU.
#[derive(Clone)]
pub(crate) struct Use {
    pub gpu: Gpu,
    pub usage: Usage,
    /// Of its own processes together.
    pub peak: Option<(f64, Timestamp)>,
}

impl Use {
    /// One for each of the job's GPUs.
    pub fn all_of(context: &Context, job: &Job) -> Result<Vec<Self>, Error> {
        Ok(Self::of_each(context, std::slice::from_ref(job))?.concat())
    }

    /// The same for each job. A store is read once for all of them.
    pub fn of_each(context: &Context, jobs: &[Job]) -> Result<Vec<Vec<Self>>, Error> {
        let at_once = if context.capabilities.of_other_machines { 1 } else { usize::MAX };
        let mut all = Vec::new();
        for jobs in jobs.chunks(at_once) {
            let found = usage_of(context, jobs)?;
            for job in jobs {
                let mut uses = Vec::new();
                for gpu in &job.gpus {
                    let own = found.iter().filter(|own| own.gpu == gpu.id && job.has(gpu.id, &own.process));
                    let peak = job.records_on(gpu.id).find_map(|record| record.peak_memory_mib.zip(record.peak_at));
                    uses.push(Self { gpu: gpu.clone(), usage: sum(own.map(|own| own.usage)), peak });
                }
                add_up_peaks(context, job, &mut uses)?;
                super::stand_in::add_peaks(context, job, &mut uses)?;
                all.push(uses);
            }
        }
        Ok(all)
    }

    /// Over the time that it held the GPU or, where no process is known, had it allocated.
    pub fn utilization(usage: Usage) -> Option<Number> {
        let busy_ms = usage.busy_ms?;
        let allocated_ms = usage.allocated_ms.filter(|_| usage.held_ms.is_none());
        let measured_ms = usage.idle_ms.map(|idle_ms| busy_ms + idle_ms).or(allocated_ms)?;
        (measured_ms > 0.0).then(|| Number::derived(100.0 * busy_ms / measured_ms))
    }
}

/// What the processes and allocations of `jobs` used, and perhaps others.
fn usage_of(context: &Context, jobs: &[Job]) -> Result<Vec<ProcessUsage>, Error> {
    let jobs = jobs.iter().filter(|job| !job.records.is_empty() || !job.allocations.is_empty());
    let Some(window) = jobs.clone().map(|job| job.window).reduce(Window::union) else { return Ok(Vec::new()) };
    let gpus: BTreeSet<GpuId> = jobs.clone().flat_map(|job| &job.gpus).map(|gpu| gpu.id).collect();
    let mut any_of: Vec<ProcessFilter> = jobs.map(Job::filter).collect();
    let (window, filter) = if context.capabilities.of_other_machines {
        (window, any_of.pop().unwrap_or_default())
    } else {
        (whole_hours(window), ProcessFilter { any_of, ..ProcessFilter::default() })
    };
    Ok(context.querier()?.usage_of(&Vec::from_iter(gpus), window, &filter)?)
}

/// Processes that share a GPU peak together at the peak of one of them, or nearly so.
fn add_up_peaks(context: &Context, job: &Job, uses: &mut [Use]) -> Result<(), Error> {
    let mut moments = Vec::new();
    for gpu in &job.gpus {
        let own = job.records_on(gpu.id);
        let has_several =
            |at: &Timestamp| own.clone().filter(|own| own.first_seen <= *at && *at <= own.last_seen).nth(1).is_some();
        let peaks = own.clone().filter_map(|record| record.peak_at).take(PEAKS_TRIED);
        moments.extend(peaks.filter(has_several).map(|at| (gpu.id, at)));
    }
    for (&(gpu, at), list) in moments.iter().zip(context.querier()?.lists_at(&moments, ListDetail::Memory)?) {
        let rows = list.iter().flatten().filter(|row| job.has(gpu, &row.process));
        let together: f64 = rows.filter_map(|row| row.memory_mib).map(f64::from).sum();
        if let Some(Use { peak: Some(peak), .. }) = uses.iter_mut().find(|own| own.gpu.id == gpu)
            && together > peak.0
        {
            *peak = (together, at);
        }
    }
    Ok(())
}

impl JobSummary {
    pub(crate) fn new(context: &Context, job: &Job, uses: &[Use], ends: &Ends) -> Result<Self, Error> {
        let (outcome, exit_code) = ends.outcome(context, job)?;
        let total = sum(uses.iter().map(|of_a_gpu| of_a_gpu.usage));
        let mut hosts: Vec<String> = job.gpus.iter().map(|gpu| gpu.host.clone()).collect();
        hosts.dedup();
        let scaled = |amount: Option<f64>, unit: f64| amount.map(|amount| Number::significant(amount / unit, 4));
        let is_its = |gpu: &&Gpu| job.presence_on(gpu).or_else(|| job.allocated_on(gpu)).is_some();
        // An allocation without a process has held nothing, which is not unknown.
        let held_ms = total.held_ms.or((job.records.is_empty() && job.would_be_seen).then_some(0.0));
        let held_ms = held_ms.or(total.allocated_ms);
        let peak_mib = uses.iter().filter_map(|of_a_gpu| Some(of_a_gpu.peak?.0)).reduce(f64::max);
        Ok(Self {
            job_id: job.id.clone(),
            name: job.program(),
            user: job.user(),
            account: job.account(),
            host: hosts.first().cloned().or(context.recorder.host_name.map(Into::into)),
            hosts: if hosts.len() > 1 { hosts } else { Vec::new() },
            gpu_indices: job.gpus.iter().filter(is_its).filter_map(|gpu| gpu.info.index).collect(),
            started_at: job.window.start,
            ended_at: (outcome != Outcome::Running).then_some(job.window.end),
            duration_seconds: Number::seconds(job.window.length_ms()),
            outcome,
            exit_code,
            gpu_hours: scaled(held_ms, HOUR_MS as f64),
            allocated_gpu_hours: scaled(total.allocated_ms.filter(|_| !job.allocations.is_empty()), HOUR_MS as f64),
            unused_gpu_hours: scaled(total.unused_ms, HOUR_MS as f64),
            energy_kwh: scaled(total.energy_joules, JOULES_PER_KWH),
            mean_utilization_percent: Use::utilization(total),
            peak_memory_mib: peak_mib.map(Number::sampled),
        })
    }

    /// `failed (3)`.
    pub(crate) fn outcome_text(&self) -> String {
        match self.exit_code.filter(|&code| code != 0) {
            Some(code) => format!("{} ({code})", word(self.outcome)),
            None => word(self.outcome),
        }
    }

    pub(crate) fn duration_text(&self) -> String {
        let seconds = self.duration_seconds.0;
        format_duration_ms(if seconds < 1.0 { seconds * 1000.0 } else { seconds.round() * 1000.0 } as i64)
    }
}

/// A job's outcome in a table.
pub(crate) struct Ending<'a>(pub &'a JobSummary);

impl Cell for Ending<'_> {
    fn cell(&self) -> String {
        self.0.outcome_text()
    }

    fn tone(&self) -> Tone {
        match self.0.outcome {
            Outcome::Running | Outcome::Succeeded => Tone::Good,
            Outcome::Exited | Outcome::Unknown => Tone::Plain,
            Outcome::Failed | Outcome::LikelyGpuOom | Outcome::HostOomKill | Outcome::Xid | Outcome::GpuLost => {
                Tone::Bad
            }
        }
    }
}
