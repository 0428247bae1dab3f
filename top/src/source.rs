//! The questions behind each part of the screen. A call blocks, so each part has a thread of its own.

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
use gpulore_model::{Deadline, Metric, Steps, Timestamp, Window};
use gpulore_query::answer::Envelope;
use gpulore_query::questions::{diagnose, events, gpus, history, metrics, processes};
use gpulore_query::{Answerer, Call, Entry, Error, ErrorKind, Layout, Transport};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::charts::{Charted, Charts};
use crate::view::{GpuKey, Jump, Page, Place};

/// How long before a moment the sample that stands for it may have been taken.
const SAMPLE_LOOK_BACK_MS: i64 = 90 * SECOND_MS;
/// A past trouble may not be stored, as in a log, and is then found only from this much of what led up to it.
const FINDINGS_LOOK_BACK_MS: i64 = 6 * HOUR_MS;
const MOST_EVENTS: usize = 500;
/// An event is looked for this far away, then further, since a long window is costly.
const JUMP_REACHES_MS: [i64; 4] = [HOUR_MS, DAY_MS, 30 * DAY_MS, 400 * DAY_MS];

/// Which GPUs are asked about.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Scope {
    pub host: Option<String>,
    pub indices: Option<String>,
}

/// A moment of `None` is the present.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Request {
    Moment(Option<Timestamp>),
    Host(Option<Timestamp>),
    Driver(Option<Timestamp>, GpuKey),
    Charts(Steps, Charted),
    Events(Window),
    /// Up to this time.
    Findings(Option<Timestamp>),
    Jump(Jump, Timestamp),
    /// From the first sample to the end of the last.
    Recorded,
    Page {
        page: Page,
        at: Option<Timestamp>,
        columns: u16,
    },
}

pub(crate) enum Reply {
    Moment(Box<Moment>),
    Host(Option<Timestamp>, HostLoad),
    Driver(Option<String>),
    Charts(Result<Charts, Error>),
    Events(Vec<events::Row>),
    Findings(Option<Timestamp>, Result<diagnose::Answer, Error>),
    Jump(Jump, Result<Option<Box<events::Row>>, Error>),
    Recorded(Result<Option<Window>, Error>),
    Page(Page, Result<String, Error>),
}

pub(crate) struct Moment {
    pub at: Option<Timestamp>,
    pub gpus: Result<Envelope<gpus::Answer>, Error>,
    pub processes: Result<Envelope<processes::Answer>, Error>,
}

#[derive(Default)]
pub(crate) struct HostLoad {
    pub cpu_percent: Option<f64>,
    pub memory_used_mib: Option<f64>,
    pub memory_total_mib: Option<f64>,
}

pub(crate) struct Source<'a> {
    pub answerer: &'a dyn Answerer,
    pub scope: &'a Scope,
}

impl Source<'_> {
    pub fn reply(&self, request: &Request) -> Reply {
        match *request {
            Request::Moment(at) => {
                let (gpus, processes) = (self.ask("gpus", json!({"at": at})), self.ask("processes", json!({"at": at})));
                Reply::Moment(Box::new(Moment { at, gpus, processes }))
            }
            Request::Host(at) => Reply::Host(at, self.host_load(at).unwrap_or_default()),
            Request::Driver(at, ref gpu) => Reply::Driver(self.driver(at, gpu)),
            Request::Charts(Steps { window, step_ms }, charted) => {
                let mut arguments = within(Window::new(window.start - SAMPLE_LOOK_BACK_MS, window.end));
                arguments["step"] = duration(step_ms);
                arguments["metrics"] = json!([charted.companion().metric(), charted.metric()]);
                Reply::Charts(self.ask("history", arguments).map(|history| Charts::new(history.answer)))
            }
            Request::Events(window) => {
                Reply::Events(self.events(window, false).map(|found| found.events.items).unwrap_or_default())
            }
            Request::Findings(until) => {
                Reply::Findings(until, self.ask("diagnose", findings_until(until)).map(|found| found.answer))
            }
            Request::Jump(jump, now) => Reply::Jump(jump, self.nearest_event(jump, now).map(|row| row.map(Box::new))),
            Request::Recorded => {
                let all = self.ask::<events::Answer>("events", json!({"window": "all", "limit": 1}));
                Reply::Recorded(
                    all.map(|all| all.span.resolution_seconds.map(|_| Window::new(all.span.start, all.span.end))),
                )
            }
            Request::Page { ref page, at, columns } => Reply::Page(page.clone(), self.page(page, at, columns)),
        }
    }

    /// `arguments` overrule the scope's.
    fn json(&self, question: &str, arguments: Value) -> Result<(&'static Entry, String), Error> {
        let question = Entry::find(question).ok_or_else(|| Error::failed(format!("{question} is no question")))?;
        let scope = json!({"host": self.scope.host, "indices": self.scope.indices});
        let mut arguments: gpulore_query::Arguments =
            [scope, arguments].iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
        // An older server would refuse an argument that it lacks, even a null.
        arguments.retain(|_, value| !value.is_null());
        let mut call = Call::new(arguments, Transport::Cli);
        call.deadline = Deadline::NEVER.within(Deadline::LONGEST_QUESTION);
        match self.answerer.ask(question, &call) {
            // Its own message is for an agent.
            Err(Error { kind: kind @ ErrorKind::UnknownTool, .. }) => Err(Error::new(
                kind,
                format!("`gpulore {}` is switched off by --tools or --no-processes.", question.short),
            )),
            answer => Ok((question, answer?)),
        }
    }

    fn ask<A: DeserializeOwned>(&self, question: &str, arguments: Value) -> Result<Envelope<A>, Error> {
        Envelope::parse(&self.json(question, arguments)?.1)
    }

    fn host_load(&self, at: Option<Timestamp>) -> Result<HostLoad, Error> {
        let metrics = [Metric::HostCpu, Metric::HostMemoryUsed, Metric::HostMemoryTotal];
        let window = duration(SAMPLE_LOOK_BACK_MS);
        let arguments = json!({"end": at.map(|at| at + 1), "window": window, "step": "5s", "metrics": metrics});
        let found: Envelope<history::Answer> = self.ask("history", arguments)?;
        let [cpu_percent, memory_used_mib, memory_total_mib] = metrics.map(|metric| {
            let row = found.hosts.items.iter().find(|row| row.metric == metric.name())?;
            row.columns.mean.iter().flatten().next_back().map(|number| number.0)
        });
        Ok(HostLoad { cpu_percent, memory_used_mib, memory_total_mib })
    }

    fn driver(&self, at: Option<Timestamp>, gpu: &GpuKey) -> Option<String> {
        let readings: metrics::Answer = self.ask("metrics", of_gpu(at, gpu)).ok()?.answer;
        let cuda = readings.cuda_version.map(|version| format!(", CUDA {version}")).unwrap_or_default();
        Some(format!("driver {}{cuda}", readings.driver_version?))
    }

    fn events(&self, window: Window, of_processes: bool) -> Result<events::Answer, Error> {
        let mut arguments = within(window);
        arguments["limit"] = MOST_EVENTS.into();
        arguments["kinds"] = of_processes.then_some("process_started,process_exited").into();
        Ok(self.ask("events", arguments)?.answer)
    }

    fn nearest_event(&self, jump: Jump, now: Timestamp) -> Result<Option<events::Row>, Error> {
        let Jump { from, is_backwards, of_processes } = jump;
        let mut nearest: Option<events::Row> = None;
        for reach_ms in JUMP_REACHES_MS {
            let (start, end) =
                if is_backwards { (from.at - reach_ms, from.at + 1) } else { (from.at, from.at + reach_ms) };
            let mut rest = Window::new(start, end).intersect(Window::new(Timestamp::EPOCH, now));
            // A list that was cut lacks its oldest events.
            while let Some(window) = rest {
                let found = self.events(window, of_processes)?;
                let listed = found.events.items;
                let oldest = listed.last().map(|event| event.at).filter(|_| found.count > listed.len());
                let begun = listed.into_iter().filter(|event| window.contains(event.at)).chain(nearest.take());
                nearest = if is_backwards {
                    begun.filter(|event| Place::of(event) < from).max_by_key(Place::of)
                } else {
                    begun.filter(|event| Place::of(event) > from).min_by_key(Place::of)
                };
                let oldest = oldest.filter(|_| nearest.is_none() || !is_backwards);
                rest = oldest.and_then(|oldest| window.intersect(Window::new(window.start, oldest)));
            }
            if nearest.is_some() {
                break;
            }
        }
        Ok(nearest)
    }

    fn page(&self, page: &Page, at: Option<Timestamp>, columns: u16) -> Result<String, Error> {
        let day = json!({"end": at.map(|at| at + SECOND_MS + 1), "window": "24h", "limit": 200});
        let (question, json) = match page {
            Page::Keys => return Ok(crate::keys::HELP.into()),
            Page::Job { id, host } => self.json("job", json!({"job": id, "host": host, "indices": null}))?,
            Page::Jobs => self.json("jobs", day)?,
            Page::Events => self.json("events", day)?,
            Page::Findings => self.json("diagnose", json!({"end": at.map(|at| at + SECOND_MS + 1)}))?,
            Page::Readings(gpu) => self.json("metrics", of_gpu(at, gpu))?,
        };
        question.text_in(&json, Layout::terminal(columns.into(), false))
    }
}

/// The time up to which findings are asked for. Moments that are close together share one answer.
pub(crate) fn findings_end(at: Option<Timestamp>, now: Timestamp) -> Option<Timestamp> {
    at.map(|at| (at + MINUTE_MS).ceil(10 * MINUTE_MS)).filter(|&end| end < now)
}

fn findings_until(end: Option<Timestamp>) -> Value {
    // What is wrong now is found in any window that reaches now.
    json!({"end": end, "window": duration(if end.is_some() { FINDINGS_LOOK_BACK_MS } else { 15 * MINUTE_MS })})
}

fn within(window: Window) -> Value {
    json!({"start": window.start.max(Timestamp::EPOCH), "end": window.end})
}

fn duration(ms: i64) -> Value {
    format!("{ms}ms").into()
}

fn of_gpu(at: Option<Timestamp>, GpuKey { host, uuid, index }: &GpuKey) -> Value {
    json!({"at": at, "host": host, "uuid": uuid, "index": index, "indices": null})
}
