//! `diagnose`: the findings of a window, and the verdict that follows from them and from what was not observed.

use std::collections::BTreeMap;

use gpulore_model::exported::word;
use gpulore_model::time::{DAY_MS, SECOND_MS};
use gpulore_model::{Action, Episode, FindingKind, Gpu, Metric, ProcessKind, Severity, Timestamp, Trouble};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::diagnosis::{self, Inquiry, NAMELESS_INDEX, Present, Report};
use crate::envelope::Envelope;
use crate::jobs::JobIds;
use crate::number::Number;
use crate::period::{Period, Scope, Span, reaches};
use crate::question::{ExitCode, Question};
use crate::render::{Cell, Csv, Paragraph, Text, Tone};
use crate::rows::{GpuName, Owner, Rows, Wording};
use crate::select::named;

/// The share of the window that every GPU must be observed for, for a verdict of `OK`.
const ENOUGH_COVERAGE: f64 = 0.95;
/// The most episodes that a finding lists, and that it lists for an agent.
const MOST_EPISODES: usize = 1000;
const MOST_EPISODES_FOR_AN_AGENT: usize = 10;

pub(crate) struct Diagnose;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// Only findings that go on (true) or have ended (false).
    ///
    /// The verdict still counts all.
    active: Option<bool>,
    /// Only findings at least this severe.
    min_severity: Option<Severity>,
}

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
    fn of<'a>(findings: impl Iterator<Item = &'a Episode>, all_was_observed: bool) -> Self {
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
    /// Whether the machine is fit for work now: only active hardware findings that need an operator count.
    /// `INCOMPLETE` if a GPU is unobserved now, or its hardware could not be checked.
    pub node_health: Verdict,
    pub count: usize,
    /// Worst first.
    pub findings: Rows<Row>,
    pub skipped: Rows<Skipped>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    /// The same for as long as the latest episode lasts.
    #[serde(default)]
    pub id: String,
    pub kind: FindingKind,
    pub severity: Severity,
    #[serde(flatten)]
    pub gpu: GpuName,
    pub pid: Option<u32>,
    #[serde(flatten)]
    pub owner: Option<Owner>,
    /// When the latest episode began, also before the window.
    pub since: Timestamp,
    pub ended_at: Option<Timestamp>,
    /// False once there is evidence that its cause has gone.
    pub active: bool,
    /// Whether the machine is at fault, rather than a job.
    pub hardware: bool,
    pub action: Option<Action>,
    pub summary: String,
    /// From the latest episode alone.
    pub evidence: BTreeMap<String, Number>,
    pub advice: String,
    /// Each time that it came in the window, oldest first.
    #[serde(default)]
    pub episodes: Vec<EpisodeTimes>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct EpisodeTimes {
    pub since: Timestamp,
    pub ended_at: Option<Timestamp>,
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
    const DESCRIPTION: &str = "Checks for hardware faults, throttling, leaks, out-of-memory deaths, idle holders, \
        hangs and stragglers. Gives a verdict, and each finding's evidence, owner and action. Pick this first for \
        whether anything is wrong. For one job use get_job_report; for a timeline, get_gpu_events.";
    const EXAMPLES: &[(&str, &str)] =
        &[("", "The last day"), ("--active", "Only what goes on"), ("--job last", "What touched the last job")];
    const DEFAULT_WINDOW: &str = "24h, or since recording began";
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

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, active, min_severity }: Arguments) -> Result<Answer, Error> {
        let mut period = Period::select(context, &scope, DAY_MS)?;
        let present = context.present_if_recording(&scope.which.present(&[]));
        period.begin_with_the_recording(&scope);
        period.measure(context, Metric::GpuUtilization)?;
        let gpus = period.physical();
        let is_all = scope.when.window.as_ref().is_some_and(|window| window.eq_ignore_ascii_case("all"));
        let is_present = is_all || reaches(period.window, context.now, 2 * SECOND_MS);
        let (report, reporting_hosts) =
            match context.querier()?.reported_episodes(&period.physical_ids(), period.window)? {
                Some(episodes) => reported(episodes),
                None => (
                    examine(context, &scope, &period, &gpus, present.as_ref().filter(|_| is_present))?,
                    BTreeMap::new(),
                ),
            };
        report.notes.into_iter().for_each(|note| context.note(note));
        if let Some(why) = diagnosis::why_incomplete(&report.unexamined) {
            context.incomplete(why);
        }

        let unobserved = unobserved_now(&gpus, present.as_ref());
        if reaches(period.window, context.now, 2 * SECOND_MS) && !unobserved.is_empty() {
            context.incomplete(format!("Not observed now: {}.", named(&unobserved, &gpus)));
        }
        let all_was_observed = !gpus.is_empty()
            && period.observed_less_than(context, ENOUGH_COVERAGE).is_empty()
            && report.skipped.is_empty()
            && !context.reads_were_partial();
        let verdict = Verdict::of(report.episodes.iter(), all_was_observed);
        let faults = report.episodes.iter().filter(|episode| episode.counts_against_the_node());
        let has_a_nameless_gpu = is_about_this_machine(context, &scope, &period)
            && present.iter().flat_map(|present| &present.snapshot.gpus).any(|gpu| gpu.info.uuid.is_none());
        let all_answer = !gpus.is_empty() && unobserved.is_empty() && !has_a_nameless_gpu;
        let hardware_was_checked = all_answer && !report.hardware_is_unchecked;
        let node_health = Verdict::of(faults, hardware_was_checked);

        let mut troubles = Trouble::all_of(report.episodes);
        let found = troubles.len();
        troubles.retain(|Trouble { latest, .. }| {
            active.is_none_or(|active| active == latest.is_active()) && Some(latest.severity) >= min_severity
        });
        if troubles.len() < found {
            context
                .note(format!("Left out by active or min_severity: {} of {found} findings.", found - troubles.len()));
        }
        let by_id = period.by_id();
        let name = |episode: &Episode| match episode.gpu {
            Some(id) => by_id.get(&id).map(|&gpu| gpu.into()).unwrap_or_default(),
            None => {
                let host = reporting_hosts.get(&episode.variant).map(String::as_str).or(this_host(context, &period));
                let index = episode.number(NAMELESS_INDEX).map(|index| index as u32);
                GpuName { index, ..GpuName::of_host(host.map(Into::into)) }
            }
        };
        let of_jobs = troubles.iter().filter(|trouble| trouble.latest.process.is_some());
        let earliest = of_jobs.map(|trouble| trouble.latest.ended_at.unwrap_or(context.now)).min();
        let ids = JobIds::since(context, &period.inventory, earliest.unwrap_or(context.now));
        let mut rows = Vec::new();
        for trouble in troubles {
            let named = trouble.latest.gpu.and_then(|id| by_id.get(&id)).zip(trouble.latest.process.as_ref());
            let job_id = named.map(|(gpu, process)| ids.of_process(gpu, process)).transpose()?;
            let mut row = row(context, name(&trouble.latest), trouble);
            Owner::set_job_id(&mut row.owner, job_id);
            rows.push(row);
        }
        let skipped = report.skipped.into_iter().map(|skip| Skipped { check: skip.check, reason: skip.reason });
        let remedy = "give host or index to see others";
        Ok(Answer {
            span: period.span(),
            verdict,
            node_health,
            count: rows.len(),
            findings: Rows::all(rows, Wording { field: "findings", kept: "worst", remedy }),
            skipped: Rows::all(skipped.collect(), Wording { field: "skipped checks", kept: "first", remedy }),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let verdict = format!("Verdict: {} (hardware now: {})", word(answer.verdict), word(answer.node_health));
        let tone = match answer.verdict {
            Verdict::Ok => Tone::Good,
            Verdict::Incomplete | Verdict::Warning => Tone::Warning,
            Verdict::Critical => Tone::Bad,
        };
        let verdict = Paragraph::Prose(tone, verdict);
        let skip = |skip: &Skipped| format!("skipped {}: {}\n", skip.check.cell(), skip.reason.cell());
        let findings = answer.findings.items.iter().map(|row| Paragraph::Prose(row.severity.tone(), describe(row)));
        (findings.fold(answer.span.text().paragraph(verdict), Text::paragraph))
            .paragraph(answer.skipped.items.iter().map(skip).collect::<String>())
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        if answer.skipped.items.len() > answer.findings.items.len() {
            answer.skipped.shrink(context, share, |_| 0.0)
        } else {
            answer.findings.shrink(context, share, |_| 0.0)
        }
    }
}

fn this_host<'a>(context: &'a Context, period: &'a Period) -> Option<&'a str> {
    let of_its_gpus = || period.inventory.iter().find(|gpu| !gpu.imported).map(|gpu| gpu.host.as_str());
    context.recorder.host_name.or_else(of_its_gpus)
}

fn is_about_this_machine(context: &Context, scope: &Scope, period: &Period) -> bool {
    !scope.which.names_one() && scope.which.host.as_deref().is_none_or(|host| Some(host) == this_host(context, period))
}

/// What the nodes have diagnosed themselves, and the host of each variant of trouble that is a whole machine's.
fn reported(episodes: Vec<(gpulore_model::Subject, Episode)>) -> (Report, BTreeMap<String, String>) {
    let mut report = Report::default();
    let mut hosts = BTreeMap::new();
    for (subject, episode) in episodes {
        if let gpulore_model::Subject::Host(host) = subject {
            hosts.insert(episode.variant.clone(), host.to_string());
        }
        report.episodes.push(episode);
    }
    (report, hosts)
}

fn examine(
    context: &Context,
    scope: &Scope,
    period: &Period,
    gpus: &[Gpu],
    present: Option<&Present>,
) -> Result<Report, Error> {
    let sources = context.recorder.sources();
    // Without a driver, no GPU of this machine works, whichever is asked about.
    let lacks_a_driver = present.is_some_and(|present| present.snapshot.gpus.is_empty());
    let with_machine =
        is_about_this_machine(context, scope, period) || (lacks_a_driver && gpus.iter().any(|gpu| !gpu.imported));
    let inquiry = Inquiry {
        reader: context.querier()?,
        gpus,
        inventory: &period.inventory,
        with_machine,
        window: period.window,
        now: present.map_or(context.now, |present| present.at),
        present,
        sources: &sources,
        processes_hidden: context.hides_processes,
    };
    let report = diagnosis::examine(&inquiry)?;
    // An id that is handed out must be the one that is stored.
    let sees_as_the_owner = context.hides_processes == context.recorder.hides_processes;
    match context.recorder.evaluator.filter(|_| report.has_news && present.is_some() && sees_as_the_owner) {
        Some(evaluator) => {
            evaluator.catch_up();
            let querier = context.fresh_querier()?;
            Ok(diagnosis::examine(&Inquiry { reader: querier.as_ref(), ..inquiry })?)
        }
        None => Ok(report),
    }
}

/// A GPU from a log, or one that was forgotten, is not expected to be there.
fn unobserved_now<'a>(gpus: &'a [Gpu], present: Option<&Present>) -> Vec<&'a Gpu> {
    let all = present.iter().flat_map(|present| &present.snapshot.gpus);
    let answering: std::collections::HashSet<_> =
        all.filter(|live| live.status.is_well()).map(|live| (&live.host, &live.info.uuid)).collect();
    let is_expected = |gpu: &&Gpu| !gpu.imported && !gpu.retired;
    gpus.iter().filter(is_expected).filter(|gpu| !answering.contains(&(&gpu.host, &gpu.info.uuid))).collect()
}

fn row(context: &Context, gpu: GpuName, Trouble { latest, earlier }: Trouble) -> Row {
    let times = |episode: &Episode| EpisodeTimes { since: episode.since, ended_at: episode.ended_at };
    let mut episodes: Vec<EpisodeTimes> = earlier.iter().chain([&latest]).map(times).collect();
    let most = if context.is_for_an_agent { MOST_EPISODES_FOR_AN_AGENT } else { MOST_EPISODES };
    if episodes.len() > most {
        episodes.drain(..episodes.len() - most);
        context.truncated(
            "episodes",
            format!("A finding lists its latest {most} episodes; narrow the window for others."),
        );
    }
    let process = latest.process.as_deref();
    let bystander = process.filter(|_| !latest.tells_of_processes);
    let whose = bystander.map(|process| format!(" Its job: {}.", diagnosis::owner(process))).unwrap_or_default();
    Row {
        kind: latest.kind,
        severity: latest.severity,
        gpu,
        pid: process.filter(|process| process.kind != ProcessKind::Allocation).map(|process| process.pid),
        owner: process.map(Owner::from),
        since: latest.since,
        ended_at: latest.ended_at,
        active: latest.is_active(),
        hardware: latest.hardware,
        action: Some(latest.action),
        summary: format!("{}{whose}", latest.summary),
        evidence: latest.evidence.into_iter().map(|(name, value)| (name, Number::sampled(value))).collect(),
        advice: latest.advice,
        episodes,
        id: latest.id,
    }
}

fn describe(finding: &Row) -> String {
    let gpu = finding.gpu.short().map(|gpu| format!("GPU {} of ", gpu.cell())).unwrap_or_default();
    let when = match finding.ended_at {
        _ if finding.active => format!("since {}, active", finding.since.cell()),
        Some(end) if end > finding.since => format!("from {} to {}", finding.since.cell(), end.cell()),
        Some(_) => format!("at {}", finding.since.cell()),
        None => format!("since {}, over", finding.since.cell()),
    };
    let count = finding.episodes.len();
    let repeats = if count > 1 { format!(" (the latest of {count} episodes)") } else { String::new() };
    format!(
        "{} {} on {gpu}{}, {when}{repeats}\n  {}\n  Advice{}: {}",
        finding.severity.cell().to_uppercase(),
        finding.kind.cell(),
        finding.gpu.host.cell(),
        finding.summary.cell(),
        finding.action.map(|action| format!(" ({})", action.word())).unwrap_or_default(),
        finding.advice.cell(),
    )
}
