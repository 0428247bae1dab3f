//! `diagnose`: the findings of a window, and the verdict that follows from them and from what was not observed.

use std::collections::BTreeMap;

use gpulore_model::exported::word;
use gpulore_model::time::{DAY_MS, SECOND_MS};
use gpulore_model::{Finding, FindingKind, Gpu, GpuId, GpuStatus, LiveGpu, Metric, Severity, Snapshot, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::diagnosis::{self, Report, Subject};
use crate::envelope::Envelope;
use crate::number::Number;
use crate::period::{Period, Scope, Span, reaches};
use crate::question::{ExitCode, Question};
use crate::render::{Cell, Csv, Text};
use crate::rows::{GpuName, Rows, Wording};
use crate::select::named;

/// The share of the window that every GPU must be observed for, for a verdict of `OK`.
const ENOUGH_COVERAGE: f64 = 0.95;

pub(crate) struct Diagnose;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Verdict {
    Ok,
    Incomplete,
    Warning,
    Critical,
}

impl Verdict {
    fn of<'a>(findings: impl Iterator<Item = &'a Finding>, all_was_observed: bool) -> Self {
        match findings.map(|finding| finding.severity).max() {
            Some(Severity::Critical) => Self::Critical,
            Some(Severity::Warning) => Self::Warning,
            _ if all_was_observed => Self::Ok,
            _ => Self::Incomplete,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    /// Never `OK` for what was not observed.
    pub verdict: Verdict,
    /// Whether the machine is fit for work now: only active hardware findings and GPUs unobserved now count.
    pub node_health: Verdict,
    pub count: usize,
    /// Worst first.
    pub findings: Rows<Row>,
    pub skipped: Rows<Skipped>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    pub kind: FindingKind,
    pub severity: Severity,
    #[serde(flatten)]
    pub gpu: GpuName,
    pub pid: Option<u32>,
    pub since: Timestamp,
    /// False once its cause has ended, or a reset or reboot has cured it.
    pub active: bool,
    /// Whether the machine is at fault, rather than a job.
    pub hardware: bool,
    pub summary: String,
    pub evidence: BTreeMap<String, Number>,
    pub advice: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Skipped {
    pub check: FindingKind,
    pub reason: String,
}

impl Question for Diagnose {
    const TOOL: &str = "diagnose_gpus";
    const SHORT: &str = "diagnose";
    const TITLE: &str = "Is anything wrong, and what should I do?";
    const DESCRIPTION: &str = "Checks for lost GPUs, XID and ECC errors, throttling, degraded links, memory leaks, \
        idle holders, hangs and stragglers, and gives a verdict, with evidence and advice for each finding. Pick this \
        first when a job is slow or has crashed. The default window is the last 24 hours, or all since recording began.";
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.findings.items));
    const EXIT_CODE: Option<ExitCode<Answer>> = Some(ExitCode {
        help: "Exit as a node health check: 3 or 4 for an active hardware warning or critical fault, \
            5 for an unobserved GPU",
        status: |answer| match answer.node_health {
            Verdict::Ok => 0,
            Verdict::Warning => 3,
            Verdict::Critical => 4,
            Verdict::Incomplete => 5,
        },
    });

    type Arguments = Scope;
    type Answer = Answer;

    fn answer(context: &Context, scope: Scope) -> Result<Answer, Error> {
        let mut period = Period::select(context, &scope, DAY_MS)?;
        let began = period.gpus.iter().filter_map(|gpu| Some(gpu.recorded?.start)).min();
        if scope.when.window.is_none() && scope.when.start.is_none() {
            period.window.start = began.filter(|&began| period.window.contains(began)).unwrap_or(period.window.start);
        }
        period.measure(context, Metric::GpuUtilization)?;
        let (gpus, live) = (period.physical(), context.snapshot_if_recording());
        let is_present = reaches(period.window, context.now, 2 * SECOND_MS);
        let present = live.as_ref().filter(|_| is_present);
        let mut report = examine(context, &period, &gpus, present)?;
        let unidentified = present.map(|live| unidentified(live, &scope)).unwrap_or_default();
        report.findings.splice(..0, unidentified.iter().map(|gpu| diagnosis::unidentified(gpu, context.now)));
        report.notes.into_iter().for_each(|note| context.note(note));

        let unobserved = unobserved_now(&gpus, live.as_ref());
        if is_present && !unobserved.is_empty() {
            context.incomplete(format!("Not observed now: {}.", named(&unobserved, &gpus)));
        }
        let all_was_observed = !gpus.is_empty()
            && period.observed_less_than(context, ENOUGH_COVERAGE).is_empty()
            && report.skipped.is_empty()
            && !context.reads_were_partial();
        let verdict = Verdict::of(report.findings.iter(), all_was_observed);
        let faults = report.findings.iter().filter(|finding| finding.hardware && finding.active);
        let node_health = Verdict::of(faults, !gpus.is_empty() && unobserved.is_empty());

        let mut by_id = period.by_id();
        by_id.extend(unidentified.iter().map(|gpu| (gpu.id, gpu)));
        let row = |Finding { kind, severity, gpu, pid, since, active, hardware, summary, evidence, advice }| Row {
            kind,
            severity,
            gpu: by_id.get(&gpu).map(|&gpu| gpu.into()).unwrap_or_default(),
            pid,
            since,
            active,
            hardware,
            summary,
            evidence: evidence.into_iter().map(|(name, value)| (name, Number::sampled(value))).collect(),
            advice,
        };
        let skipped = report.skipped.into_iter().map(|skip| Skipped { check: skip.check, reason: skip.reason });
        let remedy = "give host or index to see others";
        Ok(Answer {
            span: period.span(),
            verdict,
            node_health,
            count: report.findings.len(),
            findings: Rows::all(
                report.findings.into_iter().map(row).collect(),
                Wording { field: "findings", kept: "worst", remedy },
            ),
            skipped: Rows::all(skipped.collect(), Wording { field: "skipped checks", kept: "first", remedy }),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let verdict = format!("Verdict: {} (hardware now: {})", word(answer.verdict), word(answer.node_health));
        let skip = |skip: &Skipped| format!("skipped {}: {}\n", skip.check.cell(), skip.reason.cell());
        let findings = answer.findings.items.iter().map(describe);
        (findings.fold(answer.span.text().paragraph(verdict), Text::paragraph))
            .paragraph(answer.skipped.items.iter().map(skip).collect())
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        if answer.skipped.items.len() > answer.findings.items.len() {
            answer.skipped.shrink(context, share, |_| 0.0)
        } else {
            answer.findings.shrink(context, share, |_| 0.0)
        }
    }
}

fn examine(context: &Context, period: &Period, gpus: &[Gpu], live: Option<&Snapshot>) -> Result<Report, Error> {
    let reader = context.reader()?;
    if let Some(mut findings) = reader.reported_findings(&period.physical_ids(), period.window)? {
        findings.sort_by_key(|finding| std::cmp::Reverse((finding.severity, finding.active, finding.since)));
        return Ok(Report { findings, skipped: Vec::new(), notes: Vec::new() });
    }
    Ok(diagnosis::examine(&Subject {
        reader,
        gpus,
        inventory: &period.inventory,
        window: period.window,
        now: context.now,
        live,
        sources: &context.engine.sources(),
        processes_hidden: context.hides_processes,
    })?)
}

/// The GPUs that the driver counts but has never named, of which a store therefore knows nothing.
fn unidentified(live: &Snapshot, scope: &Scope) -> Vec<Gpu> {
    let nameless = live.gpus.iter().filter(|gpu| gpu.info.uuid.is_none() && gpu.status != GpuStatus::Ok);
    let asked = nameless
        .filter(|gpu| !scope.which.names_one() && scope.which.host.as_ref().is_none_or(|host| *host == gpu.host));
    // A reader's own handles count up from 0.
    let gpu = |(live, id): (&LiveGpu, u32)| Gpu {
        id: GpuId(id),
        host: live.host.clone(),
        info: live.info.clone(),
        displaced: false,
        imported: false,
        retired: false,
        recorded: None,
        interval_ms: 0,
    };
    asked.zip((0..=u32::MAX).rev()).map(gpu).collect()
}

/// A GPU from a log, or one that was forgotten, is not expected to be there.
fn unobserved_now<'a>(gpus: &'a [Gpu], live: Option<&Snapshot>) -> Vec<&'a Gpu> {
    let present = live.iter().flat_map(|live| &live.gpus).filter(|live| live.status == GpuStatus::Ok);
    let present: std::collections::HashSet<_> = present.map(|live| (&live.host, &live.info.uuid)).collect();
    gpus.iter().filter(|gpu| !gpu.imported && !gpu.retired && !present.contains(&(&gpu.host, &gpu.info.uuid))).collect()
}

fn describe(finding: &Row) -> String {
    format!(
        "{} {} on GPU {} of {}, since {}, {}\n  {}\n  Advice: {}",
        finding.severity.cell().to_uppercase(),
        finding.kind.cell(),
        finding.gpu.short().cell(),
        finding.gpu.host.cell(),
        finding.since.cell(),
        if finding.active { "active" } else { "over" },
        finding.summary.cell(),
        finding.advice.cell(),
    )
}
