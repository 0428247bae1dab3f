//! `job`: one job's report. How it ended, where its time went, what held it back, and how it compares with another.

use gpulore_model::exported::word;
use gpulore_model::time::{DAY_MS, SECOND_MS, format_duration_ms, local_zone_name};
use gpulore_model::{Action, Detail, Episode, FindingKind, Gpu, Metric, Severity, Timestamp, Trouble, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::jobs::{
    Bottleneck, Catalogue, Chart, Cpu, Ending, Ends, Evidence, Job, JobIds, JobSummary, Sharing, TimeSpent, Timeline,
    Use, find, findings_of, neighbours,
};
use crate::number::Number;
use crate::period::{Period, Scope, Span, series_of};
use crate::question::Question;
use crate::render::{Cell, Csv, Model, Paragraph, Table, Text, joined, pairs, sparkline};
use crate::rows::{GpuName, Rows, Wording};
use crate::select::Which;

/// Finding a GPU's neighbours is a read of its own.
const MOST_GPUS: usize = 64;
const MOST_FINDINGS: usize = 8;

pub(crate) struct Report;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    /// A job_id, a run's label, a Slurm id, a pod, the start of a container id, a PID, or `last` (the default).
    job: Option<String>,
    /// Another job to compare with, named in the same way.
    compare_to: Option<String>,
    /// Looks only on this machine of a fleet, or in this imported log.
    host: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub job: JobSummary,
    pub bottleneck: Bottleneck,
    pub time: TimeSpent,
    /// Of its whole process tree, loaders included.
    pub cpu: Cpu,
    /// Also those that it was given and never used.
    pub gpus: Rows<GpuRow>,
    pub findings: Rows<Finding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comparison: Option<Comparison>,
    pub chart: Chart,
    #[serde(flatten)]
    pub span: Span,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct GpuRow {
    #[serde(flatten)]
    pub gpu: GpuName,
    pub mean_utilization_percent: Option<Number>,
    /// Of the job's own processes.
    pub peak_memory_mib: Option<Number>,
    pub peak_at: Option<Timestamp>,
    /// Of its MIG instance, where it has one.
    pub memory_total_mib: Option<Number>,
    /// The other jobs that were on it meanwhile, the latest five.
    pub shared_with: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Finding {
    pub id: String,
    pub kind: FindingKind,
    pub severity: Severity,
    pub gpu_index: Option<u32>,
    pub since: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub action: Action,
    pub summary: String,
    pub advice: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Comparison {
    /// The other job's.
    pub job_id: String,
    pub duration_seconds: Change,
    pub mean_utilization_percent: Change,
    pub peak_memory_mib: Change,
    pub energy_kwh: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Change {
    pub this: Option<Number>,
    pub other: Option<Number>,
    /// From the other to this one.
    pub change_percent: Option<Number>,
}

impl Question for Report {
    const TOOL: &str = "get_job_report";
    const SHORT: &str = "job";
    const TITLE: &str = "How did a job go, and why was it slow?";
    const DESCRIPTION: &str = "One job's outcome, time, peak memory, CPU use, neighbours, findings, and bottleneck \
        with advice. Pick this first for how a job went, why it was slow or died, or to compare two. To find a job use list_jobs; \
        for the machine's health, diagnose_gpus.";
    const EXAMPLES: &[(&str, &str)] =
        &[("", "The last job"), ("63680", "A Slurm job"), ("bs64 --compare-to bs32", "Two runs side by side")];
    const ABOUT_PROCESSES: bool = true;
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.gpus.items));
    const FIRST_WORD: Option<&str> = Some("job");

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { job, compare_to, host }: Arguments) -> Result<Answer, Error> {
        let job = Some(job.unwrap_or("last".into()));
        let scope = Scope { which: Which { host, ..Which::default() }, job, ..Scope::default() };
        let mut period = Period::select(context, &scope, DAY_MS)?;
        let job = period.job.take().ok_or_else(|| Error::failed("the job was not looked up"))?;
        period.measure(context, Metric::GpuUtilization)?;
        period.note_unread_lists(context)?;
        let all = Catalogue::open(context, &period.inventory, scope.which.host.as_deref())?;

        let found = findings_of(context, &job, &period.inventory, job.window)?;
        let ends = Ends::read(context, &[&job], &period.inventory)?.knowing(&found);
        let uses = Use::all_of(context, &job)?;
        let summary = JobSummary::new(context, &job, &uses, &ends)?;
        let used: Vec<Gpu> = job.used_gpus().cloned().collect();
        let watched = if used.is_empty() { &period.gpus } else { &used };
        let timeline = Timeline::read(context, &job, watched, period.shortest_step_ms())?;
        let cpu = Cpu::of(&job.accounts);
        note_missing_cpu(context, &job);
        let gpus = gpu_rows(context, &all, &job, &uses, &period.inventory)?;
        let episodes: Vec<&Episode> = found.iter().filter(|episode| touches(episode, &job)).collect();
        let fullness = gpus.iter().filter_map(|row| Some(100.0 * row.peak_memory_mib?.0 / row.memory_total_mib?.0));
        let memory_percent = fullness.reduce(f64::max);
        let sharing = Sharing::read(context, &job, &uses, timeline.unobserved_ms)?;
        if sharing.is_some() {
            context.note(
                "It shared a GPU. Utilization is that GPU's while the job was on it; hours and energy are its share.",
            );
        }
        let evidence = Evidence {
            job: &job,
            uses: &uses,
            timeline: &timeline,
            cpu: &cpu,
            episodes: &episodes,
            sharing: sharing.as_ref(),
            is_running: summary.ended_at.is_none(),
            memory_percent,
        };
        let is_shared = gpus.iter().any(|row| !row.shared_with.is_empty())
            || job.records.iter().any(|record| record.process.mig_uuid.is_some());
        let chart = Chart::read(context, &job, &uses, is_shared, period.shortest_step_ms())?;
        let comparison = compare_to.map(|other| compare(context, &summary, &find(&all, &other)?, &period.inventory));
        Ok(Answer {
            bottleneck: evidence.bottleneck(),
            time: timeline.spent(),
            gpus: Rows::first_of(context, job.gpus.len(), gpus, Wording::gpus("first")),
            findings: finding_rows(context, &job, &episodes),
            comparison: comparison.transpose()?,
            chart,
            span: period.span(),
            job: summary,
            cpu,
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let Answer { job, bottleneck, .. } = &answer.answer;
        let whose = joined([job.name.as_deref(), job.user.as_deref(), job.host.as_deref()], ", ");
        let verdict = format!(
            "{}: {} after {} ({})\nBottleneck: {}. {}\nAdvice: {}",
            job.job_id.cell(),
            job.outcome_text(),
            job.duration_text(),
            whose.cell(),
            word(bottleneck.kind),
            bottleneck.evidence.cell(),
            bottleneck.advice.cell(),
        );
        let gpus = GpuName::table(&answer.gpus.items, |row| &row.gpu)
            .left("NAME", |row| Model(&row.gpu))
            .right("UTIL %", |row| row.mean_utilization_percent)
            .right("PEAK MiB", |row| row.peak_memory_mib)
            .right("OF", |row| row.memory_total_mib)
            .prose("SHARED WITH", |row| &row.shared_with)
            .if_known()
            .spare(&["NAME"]);
        let verdict = Paragraph::Prose(Ending(job).tone(), verdict);
        let text = Text::default().paragraph(verdict).paragraph(figures_text(answer)).paragraph(gpus.or(""));
        answer.comparison.iter().fold(text.paragraph(findings_text(&answer.findings.items)), with_comparison)
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.gpus.shrink(context, share, |row| row.peak_memory_mib.map_or(f64::INFINITY, |mib| mib.0))
    }
}

fn note_missing_cpu(context: &Context, job: &Job) {
    if job.accounts.is_empty() && job.used_gpus().next().is_none() {
        context.note("Its CPU figures are null, since none of its processes was seen on a GPU.");
    } else if job.accounts.is_empty() {
        context.note(
            "Its CPU figures are null: only the machine that ran a job keeps them, if it saw the job's processes.",
        );
    }
    for why in job.accounts.iter().filter_map(|account| account.tree.unreadable.as_ref()) {
        context.note(format!("Some of its CPU figures are null: {}.", why.trim_end_matches('.')));
    }
}

/// A trouble of one of its GPUs while it was there, unless that is another job's own.
fn touches(episode: &Episode, job: &Job) -> bool {
    /// What ends a job is found just after its last sample.
    const AFTERWARDS_MS: i64 = 30 * SECOND_MS;
    let Some(gpu) = job.gpus.iter().find(|gpu| Some(gpu.id) == episode.gpu) else { return false };
    if episode.kind == FindingKind::LikelyOom && job.was_interrupted() {
        return false;
    }
    if episode.kind == FindingKind::AllocatedUnused {
        return episode.process.as_ref().is_some_and(|allocation| job.has(gpu.id, allocation));
    }
    let Some(presence) = job.presence_on(gpu).or_else(|| job.allocated_on(gpu)) else { return false };
    let is_own =
        episode.process.as_ref().map(|process| job.records_on(gpu.id).any(|record| record.process.pid == process.pid));
    let end = presence.end + if is_own == Some(true) || episode.hardware { AFTERWARDS_MS } else { 0 };
    episode.touches(Window::new(presence.start, end)) && (episode.hardware || is_own != Some(false))
}

fn finding_rows(context: &Context, job: &Job, episodes: &[&Episode]) -> Rows<Finding> {
    let troubles = Trouble::all_of(episodes.iter().copied().cloned().collect());
    let count = troubles.len();
    let row = |Trouble { latest, .. }| Finding {
        gpu_index: job.gpus.iter().find(|gpu| Some(gpu.id) == latest.gpu).and_then(|gpu| gpu.info.index),
        id: latest.id,
        kind: latest.kind,
        severity: latest.severity,
        since: latest.since,
        ended_at: latest.ended_at,
        action: latest.action,
        summary: latest.summary,
        advice: latest.advice,
    };
    let wording = Wording { field: "findings", kept: "worst", remedy: "diagnose with this job has all" };
    Rows::first_of(context, count, troubles.into_iter().take(MOST_FINDINGS).map(row).collect(), wording)
}

fn gpu_rows(
    context: &Context,
    all: &Catalogue,
    job: &Job,
    uses: &[Use],
    inventory: &[Gpu],
) -> Result<Vec<GpuRow>, Error> {
    let uses = &uses[..uses.len().min(MOST_GPUS)];
    let series = series_of(uses.iter().map(|of_a_gpu| job.device_on(&of_a_gpu.gpu, inventory)), &[Metric::MemoryTotal]);
    let capacities = context.querier()?.aggregates(&series, job.window, Detail::Max)?;
    let ids = JobIds::since(context, &all.gpus, job.window.start);
    let mut rows = Vec::new();
    for (Use { gpu, usage, peak }, capacity) in uses.iter().zip(capacities) {
        rows.push(GpuRow {
            gpu: gpu.into(),
            mean_utilization_percent: Use::utilization(*usage),
            peak_memory_mib: peak.map(|(mib, _)| Number::sampled(mib)),
            peak_at: peak.map(|(_, at)| at),
            memory_total_mib: capacity.max.map(Number::sampled),
            shared_with: neighbours(all, job, gpu)?
                .iter()
                .map(|neighbour| ids.of(neighbour))
                .collect::<Result<_, _>>()?,
        });
    }
    Ok(rows)
}

fn compare(context: &Context, this: &JobSummary, other: &Job, inventory: &[Gpu]) -> Result<Comparison, Error> {
    let ends = Ends::read(context, &[other], inventory)?;
    let other = JobSummary::new(context, other, &Use::all_of(context, other)?, &ends)?;
    if other.job_id == this.job_id {
        context.note("The job is compared with itself.");
    } else if other.outcome != this.outcome {
        context.note(format!("The two did not end alike: the other's outcome is {}.", other.outcome_text()));
    }
    let change = |figure: fn(&JobSummary) -> Option<Number>| {
        let both = figure(this).zip(figure(&other)).filter(|(_, other)| other.0 != 0.0);
        let change_percent = both.map(|(this, other)| Number::derived(100.0 * (this.0 - other.0) / other.0));
        Change { this: figure(this), other: figure(&other), change_percent }
    };
    Ok(Comparison {
        job_id: other.job_id.clone(),
        duration_seconds: change(|job| Some(job.duration_seconds)),
        mean_utilization_percent: change(|job| job.mean_utilization_percent),
        peak_memory_mib: change(|job| job.peak_memory_mib),
        energy_kwh: change(|job| job.energy_kwh),
    })
}

fn figures_text(Answer { job, time, cpu, chart, .. }: &Answer) -> Paragraph {
    let parts = [
        (time.startup_seconds, "starting"),
        (time.working_seconds, "working"),
        (time.paused_seconds, "paused"),
        (time.idle_tail_seconds, "idle at the end"),
        (time.unobserved_seconds, "unobserved"),
    ];
    let spent = parts.map(|(seconds, how)| {
        let ms = seconds.0.round() as i64 * SECOND_MS;
        (ms > 0).then(|| format!("{} {how}", format_duration_ms(ms)))
    });
    let of_the_host = [
        cpu.mean_cores.map(|cores| match cpu.allowed_cores {
            Some(allowed) => format!("{} of {} cores", cores.cell(), allowed.cell()),
            None => format!("{} cores", cores.cell()),
        }),
        cpu.peak_rss_mib.map(|mib| format!("{mib} MiB resident")),
        cpu.waiting_for_cpu_percent.map(|percent| format!("waited {:.0}% for a core", percent.0)),
        cpu.waiting_for_io_percent.map(|percent| format!("{:.0}% for a disk", percent.0)),
    ];
    let used = [
        job.gpu_hours.map(|hours| format!("{} GPU-hours", hours.cell())),
        job.allocated_gpu_hours.map(|hours| format!("{} allocated", hours.cell())),
        job.unused_gpu_hours.filter(|hours| hours.0 > 0.0).map(|hours| format!("{} unused", hours.cell())),
        job.energy_kwh.map(|kwh| format!("{} kWh", kwh.cell())),
    ];
    let utilization = job
        .mean_utilization_percent
        .map(|mean| format!("{}  mean {}%", sparkline(&chart.utilization_percent, 100.0), mean.cell()));
    let memory =
        job.peak_memory_mib.map(|peak| format!("{}  peak {} MiB", sparkline(&chart.memory_mib, peak.0), peak.cell()));
    let lines = [
        ("utilization", utilization),
        ("memory", memory),
        ("started", Some(format!("{} ({})", job.started_at.cell(), local_zone_name()))),
        ("time", joined(spent.iter().map(Option::as_deref), ", ")),
        ("host", joined(of_the_host.iter().map(Option::as_deref), ", ")),
        ("used", joined(used.iter().map(Option::as_deref), ", ")),
    ];
    pairs(lines.into_iter().filter_map(|(name, line)| Some((name, line?))))
}

/// The worst few, with the advice of the first.
fn findings_text(findings: &[Finding]) -> String {
    const SHOWN: usize = 3;
    let line = |finding: &Finding| {
        format!("{} {}: {}\n", finding.severity.cell().to_uppercase(), finding.kind.cell(), finding.summary.cell())
    };
    let mut lines: Vec<String> = findings.iter().take(SHOWN).map(line).collect();
    if let Some(worst) = findings.first().filter(|worst| worst.severity > Severity::Info) {
        lines.insert(1, format!("  Advice: {}\n", worst.advice.cell()));
    }
    lines.extend((findings.len() > SHOWN).then(|| "`gpulore diagnose --job` has more.\n".into()));
    lines.concat()
}

fn with_comparison(text: Text, comparison: &Comparison) -> Text {
    let rows = [
        ("seconds", &comparison.duration_seconds),
        ("utilization %", &comparison.mean_utilization_percent),
        ("peak MiB", &comparison.peak_memory_mib),
        ("kWh", &comparison.energy_kwh),
    ];
    let table = Table::of(&rows)
        .left("", |(name, _)| *name)
        .right("THIS", |(_, change)| change.this)
        .right("OTHER", |(_, change)| change.other)
        .right("CHANGE", |(_, change)| change.change_percent.map(|percent| format!("{:+.1}%", percent.0)));
    text.paragraph(format!("Compared with {}:", comparison.job_id.cell())).paragraph(table.or(""))
}
