//! `process-history`: each process's memory over a window, and how fast it grew.

use std::collections::HashMap;

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{
    Metric, Page, PresentQuery, ProcessFilter, ProcessOrder, ProcessQuery, ProcessRecord, ProcessState, Steps,
    Timestamp, Vitals, Window,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::envelope::Envelope;
use crate::jobs::{Catalogue, Job, JobIds, note_last_match};
use crate::latest_lists::LatestLists;
use crate::number::Number;
use crate::period::{Period, Scope, Span};
use crate::question::Question;
use crate::render::{Bars, Cell, Csv, Text};
use crate::rows::{ProcessName, Rows, Wording, row_limit};
use crate::series::{AGENT_SERIES_BYTES, Grid, MAX_POINTS, column, mean_points};
use crate::{Error, as_printed, trend};

/// Every framework allocates as it starts, which is no growth.
const START_UP_MS: i64 = 5 * MINUTE_MS;
const SHORTEST_GROWTH_MS: i64 = 5 * MINUTE_MS;
const GROWTH_POINTS: usize = 120;
/// How many of the longest-lived processes are fitted to find those that grow fastest.
const GROWTH_CANDIDATES: usize = 1000;
/// Where they come ranked by slope, fewer will do.
const RANKED_CANDIDATES: usize = 100;

pub(crate) struct ProcessHistory;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    #[serde(flatten)]
    filter: ProcessFilter,
    /// Default: the highest `peak` first.
    sort: Option<Sort>,
    /// How many processes. Default: 10.
    limit: Option<u32>,
    /// Steps in a series. Default: 30.
    #[schemars(range(max = MAX_POINTS))]
    points: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Sort {
    Peak,
    Growth,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    /// Before the limit.
    pub count: usize,
    #[serde(flatten)]
    pub grid: Grid,
    pub processes: Rows<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    #[serde(flatten)]
    pub process: ProcessName,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// Null if it was still there when recording stopped.
    pub running: Option<bool>,
    /// On the host, while it runs; so is `rss_mib`.
    #[serde(default)]
    pub state: Option<ProcessState>,
    #[serde(default)]
    pub rss_mib: Option<u64>,
    pub peak_memory_mib: Option<Number>,
    pub peak_at: Option<Timestamp>,
    pub mean_memory_mib: Option<Number>,
    pub last_memory_mib: Option<Number>,
    /// Leaves out the process's first five minutes. Null for one that lived under ten.
    pub growth_mib_per_hour: Option<Number>,
    /// Each step's maximum.
    pub memory_mib: Vec<Option<Number>>,
}

impl Question for ProcessHistory {
    const TOOL: &str = "get_process_history";
    const SHORT: &str = "process-history";
    const TITLE: &str = "How much memory did each process hold, exited ones included?";
    const DESCRIPTION: &str = "Each process's GPU memory over a window, exited ones included: peak, growth per hour \
        and a short series. Sort by growth to find a leak. For whole jobs use list_jobs; for one moment, \
        get_gpu_processes.";
    const EXAMPLES: &[(&str, &str)] = &[
        ("--since 24h", "The day's largest"),
        ("--sort growth", "What may be leaking"),
        ("--user ada --name train", "Ada's training runs"),
    ];
    const AGENT_BYTES: usize = AGENT_SERIES_BYTES;
    const ABOUT_PROCESSES: bool = true;
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.processes.items));

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, arguments: Arguments) -> Result<Answer, Error> {
        let Arguments { scope, filter, sort, limit, points } = arguments;
        let period = Period::observe(context, &scope, Metric::GpuUtilization)?;
        match context.querier()?.why_no_processes() {
            Some(why) => context.incomplete(format!("{why}; list_jobs has its pods and Slurm jobs.")),
            None => period.note_unread_lists(context)?,
        }
        let mig_uuid = period.gpus.iter().find(|gpu| gpu.is_mig()).and_then(|gpu| gpu.info.uuid.clone());
        let of_the_job = period.job.as_ref().map(Job::filter).unwrap_or_default();
        let filter = as_printed::filter(ProcessFilter {
            mig_uuid,
            pid: filter.pid.or(of_the_job.pid),
            label: of_the_job.label,
            ..filter
        });
        let query = ProcessQuery {
            gpus: period.physical_ids(),
            window: period.window,
            filter: filter.clone(),
            order: ProcessOrder::PeakMemory,
            limit: row_limit(limit, 10),
        };
        let by_growth = sort == Some(Sort::Growth);
        let found =
            if by_growth { fastest_growing(context, &period, query)? } else { with_growth(context, &period, &query)? };

        if found.total == 0 && filter != ProcessFilter::default() {
            note_last_match(&Catalogue::open(context, &period.inventory, scope.which.host.as_deref())?, &filter)?;
        }

        let steps =
            Steps::round(period.window, points.unwrap_or(30) as usize, period.shortest_step_ms().max(SECOND_MS));
        let grid = Grid::bounded(context, steps, found.items.len());
        let wanted: Vec<_> = found.items.iter().map(|(record, _)| (record, grid.steps)).collect();
        let all_series = context.querier()?.process_steps(&wanted)?;
        let gpus = period.by_id();
        let needed = PresentQuery { with_processes: true, ..scope.which.present(&[]) };
        let latest = LatestLists::read(
            context,
            &needed,
            found.items.iter().filter_map(|(record, _)| gpus.get(&record.gpu).copied()),
        )?;
        let earliest = found.items.iter().map(|(record, _)| record.last_seen).min();
        let ids = JobIds::since(context, &period.inventory, earliest.unwrap_or(context.now));
        let mut rows = Vec::new();
        for ((record, growth), memory) in found.items.into_iter().zip(all_series) {
            let Some(gpu) = gpus.get(&record.gpu) else { continue };
            let running = latest.is_running(&record);
            let vitals = if running == Some(true) { context.vitals(&record.process) } else { Vitals::default() };
            rows.push(Row {
                process: ProcessName {
                    job_id: ids.of_process(gpu, &record.process)?,
                    ..ProcessName::new(gpu, &record.process)
                },
                state: vitals.state,
                rss_mib: vitals.rss_mib,
                first_seen: record.first_seen,
                last_seen: record.last_seen,
                running,
                peak_memory_mib: record.peak_memory_mib.map(Number::sampled),
                peak_at: record.peak_at,
                mean_memory_mib: record.mean_memory_mib.map(Number::derived),
                last_memory_mib: record.last_memory_mib.map(Number::sampled),
                growth_mib_per_hour: growth.map(Number::derived),
                memory_mib: column(&memory, |step| Number::sampled(step.max)),
            });
        }
        let kept = if by_growth { "fastest growing" } else { "largest" };
        let wording = Wording { field: "processes", kept, remedy: "raise limit, or narrow by name, user or GPU" };
        Ok(Answer {
            span: period.span(),
            count: found.total,
            grid,
            processes: Rows::first_of(context, found.total, rows, wording),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let rows = &answer.processes.items;
        let table = ProcessName::table(rows, |row| &row.process)
            .left("WORKLOAD", |row| row.process.workload())
            .if_known()
            .right("PEAK MiB", |row| row.peak_memory_mib)
            .right("MiB/h", |row| row.growth_mib_per_hour)
            .left("LAST SEEN", LastSeen)
            .bars("MEMORY", |row| Bars::of_maxima(&row.memory_mib, row.peak_memory_mib.map_or(0.0, |peak| peak.0)))
            .spare(&["LAST SEEN", "WORKLOAD", "MEMORY"]);
        answer.span.text().paragraph(table.or("No process was recorded.")).paragraph(answer.grid.legend(rows, "maxima"))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        let Some(merger) = answer.grid.coarsen(context, share) else {
            return answer.processes.shrink(context, share, |_| 0.0);
        };
        for row in &mut answer.processes.items {
            merger.merge(&mut row.memory_mib, |earlier, later| Number(earlier.0.max(later.0)));
        }
        true
    }
}

struct LastSeen<'a>(&'a Row);

impl Cell for LastSeen<'_> {
    fn cell(&self) -> String {
        if self.0.running == Some(true) { "running".into() } else { self.0.last_seen.cell() }
    }

    fn brief(&self) -> String {
        if self.0.running == Some(true) { self.cell() } else { self.0.last_seen.brief() }
    }
}

type Growing = Page<(ProcessRecord, Option<f64>)>;

fn with_growth(context: &Context, period: &Period, query: &ProcessQuery) -> Result<Growing, Error> {
    let querier = context.querier()?;
    let Page { total, items } = querier.processes(query)?;
    let steps_of = |record: &ProcessRecord| {
        let start = record.first_seen + START_UP_MS;
        let end = record.last_seen + 1;
        // Whole minutes are read from summaries, and in a long life the seconds do not matter.
        let grain_ms = if end - start >= GROWTH_POINTS as i64 * MINUTE_MS { MINUTE_MS } else { 1 };
        let settled = Window::new(start.ceil(grain_ms), end.ceil(grain_ms)).intersect(period.window)?;
        let steps = Steps::round(settled, GROWTH_POINTS, period.shortest_step_ms());
        (settled.length_ms() >= SHORTEST_GROWTH_MS).then_some(steps)
    };
    let wanted: Vec<_> = items.iter().filter_map(|record| Some((record, steps_of(record)?))).collect();
    let fitted: HashMap<_, _> = (wanted.iter().zip(querier.process_steps(&wanted)?))
        .filter_map(|(&(record, steps), series)| {
            Some((record.id, trend::growth_per_hour(&mean_points(&series, steps))?))
        })
        .collect();
    Ok(Page {
        total,
        items: items
            .into_iter()
            .map(|record| (fitted.get(&record.id).copied(), record))
            .map(|(growth, record)| (record, growth))
            .collect(),
    })
}

fn fastest_growing(context: &Context, period: &Period, query: ProcessQuery) -> Result<Growing, Error> {
    let limit = query.limit;
    let (candidates, which) = if context.capabilities.ranks_by_growth {
        (RANKED_CANDIDATES, "steepest")
    } else {
        (GROWTH_CANDIDATES, "longest-lived")
    };
    let query = ProcessQuery { order: ProcessOrder::Lifetime, limit: limit.max(candidates), ..query };
    let mut found = with_growth(context, period, &query)?;
    if found.total > found.items.len() && found.items.last().is_some_and(|(_, growth)| growth.is_some()) {
        context.incomplete(format!("Growth was compared among the {} {which} processes only.", query.limit));
    }
    let rank = |growth: &Option<f64>| growth.unwrap_or(f64::NEG_INFINITY);
    found.items.sort_by(|a, b| {
        rank(&b.1).total_cmp(&rank(&a.1)).then(rank(&b.0.peak_memory_mib).total_cmp(&rank(&a.0.peak_memory_mib)))
    });
    found.items.truncate(limit);
    Ok(found)
}
