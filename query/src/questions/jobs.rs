//! `jobs`: the jobs of a window, each with its outcome and what it used over its whole life.

use std::collections::{HashMap, HashSet};

use gpulore_model::time::DAY_MS;
use gpulore_model::{Grouping, JobKey, Metric, PresentQuery, ProcessFilter, Usage, UsageKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::envelope::Envelope;
use crate::jobs::{
    Catalogue, Ending, Ends, Job, JobIds, JobSummary, SPARE_LOADS, Sighting, Use, by_log, in_log, note_last_match,
};
use crate::period::{Period, Scope, Span};
use crate::question::Question;
use crate::render::{Csv, Table, Text, ranges};
use crate::rows::{Rows, Wording, row_limit};
use crate::{Error, as_printed};

/// Each row's outcome takes reads of its own.
const MOST_JOBS: usize = 500;

pub(crate) struct Jobs;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// Only this user's.
    user: Option<String>,
    /// Only those with this in their id, program or script, in any letter case.
    name: Option<String>,
    /// What comes first: the most `recent` start (the default), or the most `gpu_hours` or `unused` ones in the window.
    sort: Option<Sort>,
    /// How many jobs. Default: 15.
    limit: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sort {
    Recent,
    GpuHours,
    Unused,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sort: Option<Sort>,
    /// Before the limit.
    pub count: usize,
    pub jobs: Rows<JobSummary>,
}

impl Sort {
    fn heading(self) -> &'static str {
        match self {
            Self::Recent => "STARTED",
            Self::GpuHours => "GPU-h",
            Self::Unused => "UNUSED",
        }
    }
}

impl Question for Jobs {
    const TOOL: &str = "list_jobs";
    const SHORT: &str = "jobs";
    const TITLE: &str = "Which jobs ran, and how did they end?";
    const DESCRIPTION: &str = "The jobs of a window (runs, Slurm jobs, pods, containers or lone processes) with \
        outcome, GPU-hours, utilization and peak memory. Pick this to find a job. For a known one, or the last, call \
        get_job_report directly.";
    const EXAMPLES: &[(&str, &str)] = &[("", "The last day's"), ("--user ada --since 7d", "Ada's week")];
    const DEFAULT_WINDOW: &str = "24h";
    const ABOUT_PROCESSES: bool = true;
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.jobs.items));

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, user, name, sort, limit }: Arguments) -> Result<Answer, Error> {
        // Waits for a collector that has only just started, whose first list may hold a job.
        if context.recorder.recording.interval_ms().is_some() {
            context.snapshot_if_recording(&PresentQuery::ALL);
        }
        let mut period = Period::select(context, &scope, DAY_MS)?;
        // A run may be older than the first sample.
        let window = period.window;
        period.begin_with_the_recording(&scope);
        period.measure(context, Metric::GpuUtilization)?;
        period.note_unread_lists(context)?;
        let all = Catalogue::open(context, &period.inventory, scope.which.host.as_deref())?;
        let gpus = period.physical();
        let filter = ProcessFilter { user, ..ProcessFilter::default() };
        let limit = row_limit(limit, 15).min(MOST_JOBS);
        let sort = sort.unwrap_or(Sort::Recent);
        let needs_all = name.is_some() || period.job.is_some() || sort != Sort::Recent;
        let found = all.latest(&gpus, window, &filter, if needs_all { usize::MAX } else { limit + SPARE_LOADS })?;
        let mut sightings = found.items;
        let mut ids = JobIds::since(context, &period.inventory, window.start);
        if filter.user.is_none() && window.end >= context.now && gpus.len() == all.gpus.len() {
            ids = ids.knowing(&sightings);
        }
        sightings.retain(|sighting| period.job.as_ref().is_none_or(|job| job.key == sighting.key));
        let filter = ProcessFilter { name: name.as_deref().map(as_printed::program), ..filter };
        if let Some(part) = filter.name.as_ref().map(|name| name.to_lowercase()) {
            let by_program = all.sightings(&gpus, window, &filter)?;
            let by_program: HashSet<&JobKey> = by_program.iter().map(|sighting| &sighting.key).collect();
            sightings.retain(|Sighting { key, .. }| {
                by_program.contains(key) || key.to_string().to_lowercase().contains(&part)
            });
        }
        if sightings.is_empty() {
            note_last_match(&all, &filter)?;
        }
        let count = if needs_all { sightings.len() } else { found.total };
        let (kept, mut jobs) = match sort {
            Sort::Recent => ("latest", all.load_latest(&sightings, limit)?),
            Sort::GpuHours => (
                "largest",
                load_highest(context, &all, &period, &sightings, limit, |usage| usage.held_ms.or(usage.allocated_ms))?,
            ),
            Sort::Unused => {
                ("most unused", load_highest(context, &all, &period, &sightings, limit, |usage| usage.unused_ms)?)
            }
        };
        for job in &mut jobs {
            job.id = ids.of(&job.key)?;
        }
        let ends = Ends::read(context, &jobs.iter().collect::<Vec<_>>(), &period.inventory)?;
        let uses = Use::of_each(context, &jobs)?;
        let rows = jobs.iter().zip(uses).map(|(job, uses)| JobSummary::new(context, job, &uses, &ends));
        let rows = rows.collect::<Result<_, _>>()?;
        let wording = Wording { field: "jobs", kept, remedy: "raise limit, or narrow by user, name or window" };
        Ok(Answer { span: period.span(), sort: Some(sort), count, jobs: Rows::first_of(context, count, rows, wording) })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let table = Table::of(&answer.jobs.items)
            .ids("JOB", |job| &job.job_id)
            .hosts(|job| job.host.as_deref())
            .left("USER", |job| &job.user)
            .left("PROGRAM", |job| &job.name)
            .left("GPUS", |job| match job.hosts.len() {
                0 => ranges(&job.gpu_indices),
                hosts => Some(format!("{} on {hosts} hosts", job.gpu_indices.len())),
            })
            .left("STARTED", |job| job.started_at)
            .right("TOOK", JobSummary::duration_text)
            .left("OUTCOME", Ending)
            .right("GPU-h", |job| job.gpu_hours)
            .right("UNUSED", |job| job.unused_gpu_hours)
            .if_known()
            .right("UTIL %", |job| job.mean_utilization_percent)
            .right("PEAK MiB", |job| job.peak_memory_mib)
            .spare(&["UNUSED", "GPU-h", "PROGRAM", "PEAK MiB", "GPUS", "STARTED", "UTIL %", "TOOK"])
            .sorted_by(answer.sort.map(Sort::heading));
        answer.span.text().paragraph(table.or("No job was recorded."))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.jobs.shrink(context, share, |_| 0.0)
    }
}

/// The `limit` of `sightings` with the highest `amount` in the window.
fn load_highest(
    context: &Context,
    all: &Catalogue,
    period: &Period,
    sightings: &[Sighting],
    limit: usize,
    amount: fn(&Usage) -> Option<f64>,
) -> Result<Vec<Job>, Error> {
    let mut amounts: HashMap<JobKey, f64> = HashMap::new();
    for (log, gpus) in by_log(&period.physical()) {
        for group in context.querier()?.usage(&gpus, period.window, Grouping::Job, None)?.groups {
            if let (UsageKey::Job(key), Some(amount)) = (group.key, amount(&group.usage)) {
                *amounts.entry(in_log(key, log)).or_default() += amount;
            }
        }
    }
    let mut ranked: Vec<_> =
        sightings.iter().map(|sighting| (amounts.get(&sighting.key).copied().unwrap_or(-1.0), sighting)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    all.load(&Vec::from_iter(ranked.into_iter().take(limit).map(|(_, sighting)| sighting.clone())))
}
