//! `events`: what happened in a window, newest first, each with the process that it concerned.

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{
    Action, Event, EventKind, EventQuery, EventRecord, Metric, Process, ProcessKind, Severity, Subject, Timestamp,
    Window,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::envelope::Envelope;
use crate::jobs::JobIds;
use crate::period::{Period, Scope, Span};
use crate::question::Question;
use crate::render::{Csv, Table, Text, joined};
use crate::rows::{GpuName, Owner, Rows, Wording, row_limit};
use crate::{Error, blame};

/// Looking for an event's process is a read of its own, so only this many of the newest get one.
const MOST_LOOK_UPS: usize = 250;

/// A job's exit, and what killed it, are reported just after its last sample.
const AFTER_A_JOB_MS: i64 = 5 * SECOND_MS;

pub(crate) struct Events;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// Default: all but `process_started`, `process_exited` and `sleep`.
    kinds: Option<Vec<EventKind>>,
    /// Leaves out what is less severe. Default: `info`.
    min_severity: Option<Severity>,
    /// How many events. Default: 25.
    limit: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    /// Before the limit.
    pub count: usize,
    /// Newest first.
    pub events: Rows<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    pub at: Timestamp,
    pub ended_at: Option<Timestamp>,
    #[serde(flatten)]
    pub gpu: GpuName,
    pub kind: EventKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub severity: Severity,
    pub message: String,
    /// What the driver's report asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<Action>,
    /// How many times it happened, where a storm was folded into one event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub occurrences: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xid: Option<u32>,
    /// The device that a line of the kernel log named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pci_bus_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_name: Option<String>,
    #[serde(flatten)]
    pub owner: Option<Owner>,
}

impl Question for Events {
    const TOOL: &str = "get_gpu_events";
    const SHORT: &str = "events";
    const TITLE: &str = "What happened?";
    const DESCRIPTION: &str = "A timeline, newest first: XIDs, throttling, ECC errors, lost GPUs, reboots, gaps and, \
        if asked for, process starts and exits. Pick this for the order of things around a crash. For a judgement \
        use diagnose_gpus.";
    const EXAMPLES: &[(&str, &str)] = &[("--since 24h", "The last day"), ("--kinds xid --since 30d", "A month's XIDs")];
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.events.items));

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, kinds, min_severity, limit }: Arguments) -> Result<Answer, Error> {
        let period = Period::observe(context, &scope, Metric::GpuUtilization)?;
        let is_its_life = period.job.as_ref().is_some_and(|job| job.window == period.window);
        let query = EventQuery {
            gpus: period.physical_ids(),
            window: Window::new(period.window.start, period.window.end + if is_its_life { AFTER_A_JOB_MS } else { 0 }),
            kinds: kinds.unwrap_or_default(),
            min_severity: min_severity.unwrap_or(Severity::Info),
            limit: row_limit(limit, 25),
        };
        if context.hides_processes && query.kinds.iter().any(|kind| kind.is_about_a_process()) {
            context.note("Process events are switched off by --no-processes.");
        }
        let querier = context.querier()?;
        if querier.why_no_processes().is_some() && query.kinds.iter().any(|&kind| kind != EventKind::Xid) {
            context.incomplete("Events of the kinds asked for may have happened unseen.");
        }
        let found = querier.events(&query)?;
        if found.total == 0 && (!query.kinds.is_empty() || query.min_severity > Severity::Info) {
            note_last_match(context, &period, &query)?;
        }
        let gpus = period.by_id();
        let earliest = found.items.iter().map(|record| record.event.at).min();
        let ids = JobIds::since(context, &period.inventory, earliest.unwrap_or(context.now) - MINUTE_MS);
        let mut rows = Vec::new();
        let mut look_ups = 0;
        for EventRecord { subject, event, mut process } in found.items {
            let needs_a_look_up = process.is_none() && !context.hides_processes && blame::concerns_a_process(&event);
            if let Some(gpu) = subject.gpu().filter(|_| needs_a_look_up) {
                look_ups += 1;
                if look_ups <= MOST_LOOK_UPS {
                    process = blame::process_of(querier, gpu, &event)?;
                }
            }
            let named = subject.gpu().and_then(|id| gpus.get(&id)).zip(process.as_ref());
            let job_id = named.map(|(gpu, process)| ids.of_process(gpu, process)).transpose()?;
            let name = match subject {
                Subject::Gpu(id) => gpus.get(&id).map(|&gpu| gpu.into()).unwrap_or_default(),
                Subject::Host(host) => GpuName::of_host((!host.is_empty()).then(|| host.to_string())),
            };
            let mut row = Row::new(name, event, process.as_deref());
            Owner::set_job_id(&mut row.owner, job_id);
            rows.push(row);
        }
        if look_ups > MOST_LOOK_UPS {
            let remedy = "ask for an earlier window to see the others'";
            context.note(format!("Owners were looked up for the newest {MOST_LOOK_UPS} events only; {remedy}."));
        }
        let remedy = "raise limit, or narrow by kinds, min_severity or window";
        let events = Rows::first_of(context, found.total, rows, Wording { field: "events", kept: "newest", remedy });
        Ok(Answer { span: period.span(), count: found.total, events })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let table = Table::of(&answer.events.items)
            .hosts(|row| row.gpu.host.as_deref())
            .left("AT", |row| row.at)
            .left("ENDED", |row| row.ended_at)
            .if_known()
            .left("GPU", |row| row.gpu.short())
            .left("KIND", |row| row.kind)
            .left("SEVERITY", |row| row.severity)
            .left("ACTION", |row| row.action)
            .if_known()
            .prose("MESSAGE", |row| [row.description()])
            .spare(&["ENDED", "ACTION", "KIND"]);
        answer.span.text().paragraph(table.or("No event was recorded."))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.events.shrink(context, share, |_| 0.0)
    }
}

fn note_last_match(context: &Context, period: &Period, query: &EventQuery) -> Result<(), Error> {
    let Some(began) = period.gpus.iter().filter_map(|gpu| Some(gpu.recorded?.start)).min() else { return Ok(()) };
    let earlier = EventQuery { window: Window::new(began, query.window.start), limit: 1, ..query.clone() };
    if earlier.window.length_ms() > 0
        && let Some(last) = context.querier()?.events(&earlier)?.items.first()
    {
        context.note(format!("Nothing matches in this window. The last match before it was at {}.", last.event.at));
    }
    Ok(())
}

impl Row {
    fn new(gpu: GpuName, event: Event, process: Option<&Process>) -> Self {
        Self {
            at: event.at,
            ended_at: event.ended_at,
            gpu,
            kind: event.kind,
            reason: event.reason,
            severity: event.severity,
            message: event.message,
            action: event.action,
            occurrences: (event.count > 1).then_some(event.count),
            xid: event.xid,
            pci_bus_id: event.pci_bus_id,
            pid: process
                .filter(|process| process.kind != ProcessKind::Allocation)
                .map(|process| process.pid)
                .or(event.pid),
            process_name: match process {
                Some(process) if event.pid != Some(process.pid) => process.name.clone(),
                _ => event.process_name.or_else(|| process?.name.clone()),
            },
            owner: process.map(Owner::from),
        }
    }

    /// `It happened. (python train.py, pid 4001, ada, slurm:63680)`.
    pub fn description(&self) -> String {
        let Some(pid) = self.pid else {
            let job = self.owner.as_ref().map(|owner| format!(" ({})", owner.job_id));
            return self.message.clone() + &job.unwrap_or_default();
        };
        let owner = self.owner.as_ref();
        let program = joined([self.process_name.as_deref(), owner.and_then(|owner| owner.script.as_deref())], " ");
        let pid = format!("pid {pid}");
        let user = owner.and_then(|owner| owner.user.as_deref());
        let job = owner.filter(|owner| owner.slurm_job.is_some() || owner.pod.is_some()).map(|owner| &*owner.job_id);
        let process = joined([program.as_deref(), Some(&pid), user, job], ", ");
        format!("{} ({})", self.message, process.unwrap_or_default())
    }
}
