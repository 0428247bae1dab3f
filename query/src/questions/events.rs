use gpulore_model::{Event, EventKind, EventQuery, Metric, Severity, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::period::{Period, Scope, Span};
use crate::registry::Question;
use crate::rows::{GpuName, Rows, Wording, row_limit};

pub(crate) struct Events;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// Default: all but `process_started` and `process_exited`.
    kinds: Option<Vec<EventKind>>,
    /// Leaves out what is less severe. Default: `info`.
    min_severity: Option<Severity>,
    /// How many events. Default: 25.
    limit: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Answer {
    #[serde(flatten)]
    span: Span,
    /// Before the limit.
    count: usize,
    /// Newest first.
    events: Rows<Row>,
}

#[derive(Serialize, JsonSchema)]
struct Row {
    at: Timestamp,
    ended_at: Option<Timestamp>,
    #[serde(flatten)]
    gpu: GpuName,
    kind: EventKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    severity: Severity,
    message: String,
    /// How many times it happened, where a storm was folded into one event.
    #[serde(skip_serializing_if = "Option::is_none")]
    occurrences: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    xid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process_name: Option<String>,
}

impl Question for Events {
    const TOOL: &str = "get_gpu_events";
    const SHORT: &str = "events";
    const TITLE: &str = "What happened?";
    const DESCRIPTION: &str = "What happened in a window, newest first: XID errors, throttling, ECC errors, lost GPUs, \
        reboots and gaps in the recording and, if asked for, processes starting and exiting. Pick this for a timeline \
        around a crash. For a judgement and advice use diagnose_gpus.";

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, kinds, min_severity, limit }: Arguments) -> Result<Answer, Error> {
        let period = Period::observe(context, &scope, Metric::GpuUtilization)?;
        let query = EventQuery {
            gpus: period.physical_ids(),
            window: period.window,
            kinds: kinds.unwrap_or_default(),
            min_severity: min_severity.unwrap_or(Severity::Info),
            limit: row_limit(limit, 25),
        };
        if context.hides_processes && query.kinds.iter().any(|kind| kind.is_about_a_process()) {
            context.note("Process events are switched off by --no-processes.");
        }
        let reader = context.reader()?;
        let found = reader.events(&query)?;
        let gpus = period.by_id();
        let this_host = period.gpus.iter().find(|gpu| !gpu.imported).map(|gpu| gpu.host.clone());
        let rows = found.items.into_iter().map(|(gpu, event)| {
            let Event { at, ended_at, kind, reason, severity, message, count, xid, pid, process_name, .. } = event;
            let machine = || GpuName::of_host(gpu.and_then(|handle| reader.machine(handle)).or(this_host.clone()));
            let gpu = gpu.and_then(|id| gpus.get(&id)).map_or_else(machine, |&gpu| gpu.into());
            let occurrences = (count > 1).then_some(count);
            Row { at, ended_at, gpu, kind, reason, severity, message, occurrences, xid, pid, process_name }
        });
        let remedy = "raise limit, or narrow by kinds, min_severity or window";
        let events =
            Rows::first_of(context, found.total, rows.collect(), Wording { field: "events", kept: "newest", remedy });
        Ok(Answer { span: period.span(), count: found.total, events })
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.events.shrink(context, share, |_| 0.0)
    }
}
