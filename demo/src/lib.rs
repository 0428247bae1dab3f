//! A simulated node with eight GPUs, for `--demo`.
//!
//! `story` says which job runs where and what goes wrong, and `node`, `host` and `scheduler` turn that into the records
//! that a collector would make. Every value is a function of time, so history can be made up afterwards and a restart
//! continues the story.

mod host;
mod node;
mod recurring;
mod scheduler;
mod story;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, format_duration_ms};
use gpulore_model::{
    Absence, Allocations, Cause, Clock, DriverState, Event, EventKind, GpuStatus, Health, Live, LiveGpu, Metric,
    Process, ReadError, Reading, Record, Severity, Sink, Snapshot, SourceHealth, Timestamp, Vitals, Window,
};
use parking_lot::Mutex;

use node::Node;
use story::{GPU_COUNT, OUTAGE};

const HISTORY_MS: i64 = 2 * DAY_MS + HOUR_MS;
/// The story's outage is left out when it comes this close to a start, which would then seem to have failed.
const CALM_MS: i64 = 10 * MINUTE_MS;
/// How often the accounts and allocations of running jobs are renewed. It divides the minute on which a job ends.
const ACCOUNT_INTERVAL_MS: i64 = 10 * SECOND_MS;

pub struct Demo {
    host_name: String,
    interval_ms: i64,
    clock: Arc<dyn Clock>,
    /// Dropping the sender ends the thread.
    recorder: Mutex<Option<(mpsc::Sender<()>, JoinHandle<()>)>>,
}

impl Demo {
    /// Makes up the history before `now` that a store lacks: two days, or what came after `recorded_until`.
    pub fn backfill(
        recorded_until: Option<Timestamp>,
        now: Timestamp,
        emit: &mut dyn FnMut(Record) -> io::Result<()>,
    ) -> io::Result<()> {
        let oldest = (now - HISTORY_MS).floor(HOUR_MS);
        let start = recorded_until.map_or(oldest, |until| (until + 1).ceil(SECOND_MS).max(oldest));
        let mut node = Node::new();
        let mut records = node.inventory();
        records.extend(recorded_until.filter(|&until| until < oldest).map(|until| gap(Window::new(until, oldest))));
        let missed = Window::new(recorded_until.unwrap_or(oldest).max(oldest), now);
        records.extend(node.events(missed));
        if missed.length_ms() > 1 {
            let continues = recorded_until.is_some_and(|until| until >= oldest);
            let known_since = if continues { Timestamp::EPOCH } else { oldest };
            records.extend(jobs(Window::new(missed.start + 1, now), known_since, missed.start));
        }
        records.into_iter().try_for_each(&mut *emit)?;

        let mut at = start;
        while at < now {
            if let Some(outage) = OUTAGE.during(at).filter(|outage| outage.start >= start && outage.end + CALM_MS < now)
            {
                emit(gap(outage))?;
                at = outage.end;
            }
            let interval_ms = backfill_interval_ms(at, now);
            node.tick(at, interval_ms).into_iter().try_for_each(&mut *emit)?;
            at = at.floor(interval_ms) + interval_ms;
        }
        Ok(())
    }

    /// Goes on with the story in real time, until [`Demo::stop`].
    pub fn start(host_name: String, interval_ms: i64, sink: Arc<dyn Sink>, clock: Arc<dyn Clock>) -> Arc<Self> {
        let interval_ms = interval_ms.max(1);
        let (keep_going, stopped) = mpsc::channel();
        let mut recorder = Recorder::new(clock.now(), interval_ms, sink);
        recorder.record(clock.now());
        let thread_clock = clock.clone();
        let thread = std::thread::spawn(move || {
            loop {
                let now = thread_clock.now();
                recorder.record(now);
                let until_next = Duration::from_millis((now.floor(interval_ms) + interval_ms - now).unsigned_abs());
                if stopped.recv_timeout(until_next) != Err(RecvTimeoutError::Timeout) {
                    break;
                }
            }
        });
        Arc::new(Self { host_name, interval_ms, clock, recorder: Mutex::new(Some((keep_going, thread))) })
    }

    /// Nothing is recorded once this returns.
    pub fn stop(&self) {
        if let Some((keep_going, thread)) = self.recorder.lock().take() {
            drop(keep_going);
            _ = thread.join();
        }
    }
}

/// Older history is coarser, so that the first start is quick. An hour has one interval throughout.
fn backfill_interval_ms(at: Timestamp, now: Timestamp) -> i64 {
    let hour = Window::new(at.floor(HOUR_MS), at.floor(HOUR_MS) + HOUR_MS);
    let age_ms = now.floor(HOUR_MS) - hour.end;
    if age_ms < HOUR_MS {
        5 * SECOND_MS
    } else if age_ms < DAY_MS || story::has_a_crash(hour) {
        // A job is blamed for a crash only if it was seen shortly before.
        30 * SECOND_MS
    } else {
        MINUTE_MS
    }
}

/// What is known at the end of `window` of the jobs that end in it or outlast it.
fn jobs(window: Window, known_since: Timestamp, watched_since: Timestamp) -> impl Iterator<Item = Record> {
    (host::accounts(window, known_since).map(Record::Job))
        .chain(scheduler::allocations(window, known_since).map(Record::Allocation))
        .chain([Record::AllocationWatch(scheduler::watch(watched_since, window.end - 1))])
}

fn gap(span: Window) -> Record {
    let message =
        format!("Nothing was recorded for {}: gpulore was not running.", format_duration_ms(span.length_ms()));
    let event = Event::new(span.start, EventKind::Gap, Severity::Info, message).caused_by(Cause::NotRunning);
    Record::Event(None, Event { ended_at: Some(span.end), ..event })
}

struct Recorder {
    node: Node,
    sink: Arc<dyn Sink>,
    interval_ms: i64,
    started: Timestamp,
    last_tick: Option<Timestamp>,
    outage: Option<Window>,
}

impl Recorder {
    fn new(started: Timestamp, interval_ms: i64, sink: Arc<dyn Sink>) -> Self {
        let node = Node::new();
        node.inventory().into_iter().for_each(|record| sink.record(record));
        Self { node, sink, interval_ms, started, last_tick: None, outage: None }
    }

    fn record(&mut self, now: Timestamp) {
        let at = now.floor(self.interval_ms);
        if self.last_tick == Some(at) {
            return;
        }
        if let Some(outage) = OUTAGE.during(at).filter(|outage| outage.start > self.started + CALM_MS) {
            self.outage = Some(outage);
            return;
        }
        // The first tick looks back over the time that the backfill took. An event that is sent twice is kept once.
        let since = self.last_tick.replace(at).map_or(at - MINUTE_MS, |last| last + 1).max(at - DAY_MS);
        let passed = Window::new(since, at + 1);
        let mut records = self.node.tick(at, self.interval_ms);
        records.extend(self.node.events(passed));
        if passed.contains(at.floor(ACCOUNT_INTERVAL_MS)) {
            records.extend(jobs(passed, Timestamp::EPOCH, self.started.floor(self.interval_ms) - MINUTE_MS));
        }
        records.extend(self.outage.take().map(gap));
        records.into_iter().for_each(|record| self.sink.record(record));
    }
}

impl Live for Demo {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        let at = self.clock.now().floor(self.interval_ms);
        let mut node = Node::new();
        let gpu = |gpu| {
            let mut reading = Reading { at, ..Reading::default() };
            reading.values.extend(node::values(gpu, at).map(|(metric, value)| (metric, metric.to_unit(value as f64))));
            let processes = node.processes(gpu, at);
            reading.values.insert(Metric::ProcessCount, processes.len() as f64);
            let absent = Metric::OF_GPUS.iter().filter(|metric| !reading.values.contains_key(metric));
            reading.absences = absent.map(|&metric| (metric, Absence::Unsupported)).collect();
            reading.unavailable = reading.absences.keys().map(|&metric| (metric, "not simulated".into())).collect();
            LiveGpu {
                host: self.host_name.clone(),
                info: node::info(gpu),
                status: GpuStatus::Ok,
                last_seen: Some(at),
                detail: None,
                reading: Some(reading),
                processes: Ok(processes),
                list_absence: None,
                fault: None,
                unanswered_ms: None,
            }
        };
        Ok(Snapshot { gpus: (0..GPU_COUNT).map(gpu).collect(), notes: Vec::new() })
    }

    fn driver(&self) -> DriverState {
        DriverState::Running
    }

    fn vitals(&self, process: &Process) -> Vitals {
        host::vitals(process, self.clock.now().floor(self.interval_ms))
    }

    fn allocations(&self) -> Allocations {
        let at = self.clock.now().floor(self.interval_ms);
        let all = scheduler::allocations(Window::new(at, at + 1), Timestamp::EPOCH);
        let items = all.filter(|allocation| !allocation.has_ended).collect();
        Allocations { items, watches: vec![scheduler::watch(at, at)] }
    }
}

impl Health for Demo {
    fn sources(&self) -> Vec<SourceHealth> {
        vec![
            SourceHealth::new("demo", true, format!("{GPU_COUNT} simulated GPUs")),
            SourceHealth::new(SourceHealth::NVML_EVENTS, true, "simulated"),
        ]
    }
}
