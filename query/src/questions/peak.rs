//! `peak`: each GPU's highest utilization and memory use in a window, and who was there at those moments.

use std::cmp::Reverse;
use std::collections::HashSet;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{Aggregate, Detail, Gpu, ListDetail, Metric, ProcessSample, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::number::Number;
use crate::period::{Period, Scope, Span, series_of};
use crate::question::Question;
use crate::render::{Cell, Csv, NO_GPUS, Share, Text};
use crate::rows::{GpuName, Rows, Wording};
use crate::totals::{Totals, keep_highest};

const PEAKS: [Metric; 2] = [Metric::GpuUtilization, Metric::MemoryUsed];
const PROCESSES_SHOWN: usize = 5;
/// Lists are read once a second at most, so a peak that falls between two is explained by both.
const NEXT_LIST_WITHIN_MS: i64 = SECOND_MS - 1;

pub(crate) struct Peak;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    #[serde(flatten)]
    pub totals: Totals,
    pub gpus: Rows<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    #[serde(flatten)]
    pub gpu: GpuName,
    /// The share of the window that was observed, from 0 to 1.
    pub coverage: Number,
    pub peak_percent: Option<Number>,
    /// The first time.
    pub peak_at: Option<Timestamp>,
    pub mean_percent: Option<Number>,
    pub peak_memory_used_mib: Option<Number>,
    pub peak_memory_at: Option<Timestamp>,
    pub memory_total_mib: Option<Number>,
    /// The five that held most memory.
    pub processes_at_peak: Vec<Holder>,
    pub processes_at_peak_memory: Vec<Holder>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Holder {
    pub pid: u32,
    pub name: Option<String>,
    pub user: Option<String>,
    pub memory_used_mib: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
}

impl Question for Peak {
    const TOOL: &str = "get_peak_utilization";
    const SHORT: &str = "peak";
    const TITLE: &str = "How high did it go, when, and who was running?";
    const DESCRIPTION: &str = "Each GPU's highest utilization and memory in a window, when, and who ran then. Pick \
        this after an out-of-memory error of unknown cause. For one job's own peak use get_job_report; for other \
        metrics, get_gpu_stats.";
    const EXAMPLES: &[(&str, &str)] = &[
        ("--since 24h", "The last day's peaks"),
        ("-i 0,1 --start 2am --window 2h", "Two GPUs last night"),
        ("--job last", "During the last job"),
    ];
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.gpus.items));

    type Arguments = Scope;
    type Answer = Answer;

    fn answer(context: &Context, scope: Scope) -> Result<Answer, Error> {
        let mut period = Period::observe(context, &scope, Metric::GpuUtilization)?;
        let totals = keep_highest(context, &mut period, &PEAKS)?;
        let read = |metrics, detail| {
            context.querier()?.aggregates(&series_of(&period.gpus, metrics), period.window, detail).map_err(Error::from)
        };
        let peaks = read(&PEAKS, Detail::Peak)?;
        let capacities = read(&[Metric::MemoryTotal], Detail::Max)?;
        period.note_absent_metrics(context, &PEAKS, &peaks.iter().map(|peak| peak.max.is_some()).collect::<Vec<_>>());
        let mut holders = holders_at(context, &period, &peaks)?.into_iter();
        let rows = (period.gpus.iter().zip(&period.observed_ms).zip(peaks.as_chunks().0).zip(capacities))
            .map(|(((gpu, &observed_ms), [utilization, memory]), total)| Row {
                gpu: gpu.into(),
                coverage: Number::share(period.coverage(observed_ms)),
                peak_percent: utilization.max.map(Number::sampled),
                peak_at: utilization.max_at,
                mean_percent: utilization.mean.map(Number::derived),
                peak_memory_used_mib: memory.max.map(Number::sampled),
                peak_memory_at: memory.max_at,
                memory_total_mib: total.max.map(Number::sampled),
                processes_at_peak: holders.next().unwrap_or_default(),
                processes_at_peak_memory: holders.next().unwrap_or_default(),
            })
            .collect();
        let gpus = Rows::first_of(context, totals.count, rows, Wording::gpus("highest"));
        Ok(Answer { span: period.span(), totals, gpus })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let table = || GpuName::table(&answer.gpus.items, |row| &row.gpu);
        let utilization = table()
            .right("PEAK %", |row| row.peak_percent)
            .left("AT", |row| row.peak_at)
            .right("MEAN %", |row| row.mean_percent)
            .right("OBSERVED", |row| Share(row.coverage))
            .prose("RUNNING THEN", |row| row.processes_at_peak.iter().map(Holder::who))
            .if_known()
            .spare(&["OBSERVED", "MEAN %"]);
        let memory = table()
            .right("PEAK MiB", |row| row.peak_memory_used_mib)
            .left("AT", |row| row.peak_memory_at)
            .right("TOTAL MiB", |row| row.memory_total_mib)
            .prose("HELD BY", |row| row.processes_at_peak_memory.iter().map(Holder::with_memory))
            .if_known()
            .spare(&["TOTAL MiB"]);
        answer.span.text().paragraph(answer.totals.table()).paragraph(utilization.or(NO_GPUS)).paragraph(memory.or(""))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        // Most busy GPUs touch 100%, so memory breaks the ties. One that went unobserved is never the one left out.
        answer.gpus.shrink(context, share, |row| match row.peak_percent {
            Some(peak) => peak.0 + row.peak_memory_used_mib.map_or(0.0, |mib| mib.0 * 1e-7),
            None => f64::INFINITY,
        })
    }
}

/// Who was there at each of `peaks`, which go GPU by GPU.
fn holders_at(context: &Context, period: &Period, peaks: &[Aggregate]) -> Result<Vec<Vec<Holder>>, Error> {
    if context.hides_processes {
        return Ok(Vec::new());
    }
    if let Some(why) = context.querier()?.why_no_processes() {
        context.note(format!("{why}; list_gpus at a peak's time says whose its GPU was."));
        return Ok(Vec::new());
    }
    let parents = period.physical_ids();
    let moments = peaks.iter().enumerate().filter_map(|(n, peak)| Some((parents[n / PEAKS.len()], peak.max_at?)));
    let moments: Vec<_> = moments.flat_map(|(gpu, at)| [(gpu, at), (gpu, at + NEXT_LIST_WITHIN_MS)]).collect();
    let lists = context.querier()?.lists_at(&moments, ListDetail::Memory)?;
    let mut around_peaks = lists.chunks(2);
    let mut holders = Vec::new();
    let mut unread = Vec::new();
    for (n, peak) in peaks.iter().enumerate() {
        let place = n / PEAKS.len();
        let lists = peak.max_at.and_then(|_| around_peaks.next()).unwrap_or_default();
        if peak.max_at.is_some() && lists.iter().all(Option::is_none) {
            unread.push(place);
        }
        holders.push(largest(&period.gpus[place], lists.iter().flatten().flatten()));
    }
    unread.dedup();
    if !unread.is_empty() {
        // A log of GPUs alone is whole without processes.
        let was_expected = unread.iter().any(|&place| !period.gpus[place].imported);
        let note = format!("No process list is stored for a peak of {}, so who ran is not known.", period.name(unread));
        if was_expected { context.incomplete(note) } else { context.note(note) }
    }
    Ok(holders)
}

fn largest<'a>(gpu: &Gpu, samples: impl Iterator<Item = &'a ProcessSample>) -> Vec<Holder> {
    let mut samples: Vec<_> = samples.filter(|row| !gpu.is_mig() || row.process.mig_uuid == gpu.info.uuid).collect();
    samples.sort_by_key(|sample| (Reverse(sample.memory_mib), sample.process.pid));
    let mut seen = HashSet::new();
    let distinct = samples.into_iter().filter(|sample| seen.insert((sample.process.pid, sample.process.incarnation)));
    let holder = |ProcessSample { process, memory_mib, .. }: &ProcessSample| Holder {
        pid: process.pid,
        name: process.name.clone(),
        user: process.user.clone(),
        memory_used_mib: *memory_mib,
        script: process.script.clone(),
    };
    distinct.take(PROCESSES_SHOWN).map(holder).collect()
}

impl Holder {
    /// `train.py (4001, ada)`.
    fn who(&self) -> String {
        let user = self.user.as_ref().map(|user| format!(", {user}")).unwrap_or_default();
        format!("{} ({}{user})", self.script.as_ref().or(self.name.as_ref()).cell(), self.pid)
    }

    fn with_memory(&self) -> String {
        self.who() + &self.memory_used_mib.map(|mib| format!(" {mib} MiB")).unwrap_or_default()
    }
}
