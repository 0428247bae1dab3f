//! The way of every event to the store. It gives episodes their ends, makes one event of an XID's two reports, and
//! folds a storm into a few counted events.
//!
//! A store replaces an event that is recorded again with the same GPU, time, kind, reason and XID. That is how an end,
//! a count or a correction reaches it.

use std::collections::HashMap;
use std::sync::Arc;

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Cause, Event, EventKind, GpuKey, Record, Timestamp};

use super::pairing::{Reporter, Sighting, Unpaired};
use crate::outlet::Outlet;

/// So many events of one topic are recorded apart within one window. Further ones are counted in the last like them.
pub(super) const BURST: usize = 10;
/// Past this many in a window, events are folded even where they name different devices.
const MAX_EVENTS: usize = 256;
const WINDOW_MS: i64 = 10 * MINUTE_MS;
const OPEN_MEMO: &str = "collector.open_episodes";

/// All of an event's identity but its time.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Topic {
    gpu: Option<GpuKey>,
    kind: EventKind,
    reason: Option<String>,
    xid: Option<u32>,
}

impl Topic {
    fn of(gpu: Option<&GpuKey>, event: &Event) -> Self {
        Self { gpu: gpu.cloned(), kind: event.kind, reason: event.reason.clone(), xid: event.xid }
    }
}

struct Logged {
    event: Event,
    /// Whether it has changed since it was recorded.
    unsent: bool,
}

/// The events of one topic in the present window.
struct Recent {
    began: Timestamp,
    /// How many may be recorded apart: one, where the window before had a storm.
    allowed: usize,
    entries: Vec<Logged>,
    /// Whether the last event is an episode that goes on.
    open: bool,
}

impl Recent {
    fn new(began: Timestamp, allowed: usize) -> Self {
        Self { began, allowed, entries: Vec::new(), open: false }
    }

    /// Returns the time of the event that stands for `event`.
    fn add(&mut self, mut event: Event) -> Timestamp {
        let size = self.entries.len();
        // A fatal error is never counted among harmless ones of the same number.
        let is_alike =
            |old: &Event| old.action == event.action && (old.pci_bus_id == event.pci_bus_id || size >= MAX_EVENTS);
        if size >= self.allowed
            && let Some(Logged { event: old, unsent }) = self.entries.iter_mut().rfind(|entry| is_alike(&entry.event))
        {
            old.count = old.count.saturating_add(1);
            old.ended_at = old.ended_at.max(Some(event.ended_at.unwrap_or(event.at).max(old.at)));
            *unsent = true;
            return old.at;
        }
        // A store would take a second event of the same millisecond for the first.
        while self.entries.iter().any(|earlier| earlier.event.at == event.at) {
            event.at = event.at + 1;
        }
        let at = event.at;
        self.entries.push(Logged { event, unsent: true });
        at
    }

    /// A storm's count changes too often to be recorded each time, and waits for `with_storms`.
    fn send(&mut self, outlet: &Outlet, gpu: &Option<GpuKey>, with_storms: bool) {
        for entry in self.entries.iter_mut().filter(|entry| entry.unsent && (with_storms || entry.event.count == 1)) {
            entry.unsent = false;
            outlet.record(Record::Event(gpu.clone(), entry.event.clone()));
        }
    }
}

pub(crate) struct EventLog {
    outlet: Arc<Outlet>,
    topics: HashMap<Topic, Recent>,
    unpaired: Unpaired,
}

impl EventLog {
    pub(crate) fn new(outlet: Arc<Outlet>) -> Self {
        Self { unpaired: Unpaired::recall(&outlet), topics: HashMap::new(), outlet }
    }

    /// Records an occurrence, and returns the time of the event that stands for it.
    pub(crate) fn raise(&mut self, gpu: Option<&GpuKey>, event: Event) -> Timestamp {
        let recent = self.topics.entry(Topic::of(gpu, &event)).or_insert_with(|| Recent::new(event.at, BURST));
        let gpu = gpu.cloned();
        let age_ms = (event.at - recent.began).abs();
        if age_ms >= WINDOW_MS {
            recent.send(&self.outlet, &gpu, true);
            let storm_goes_on = age_ms < 2 * WINDOW_MS && recent.entries.iter().any(|entry| entry.event.count > 1);
            *recent = Recent::new(event.at, if storm_goes_on { 1 } else { BURST });
        }
        let at = recent.add(event);
        recent.send(&self.outlet, &gpu, false);
        at
    }

    /// Records one report of an XID, unless the other reporter has been first.
    pub(crate) fn xid(&mut self, gpu: Option<&GpuKey>, source: Reporter, event: Event) {
        let Event { at, xid: code, action, .. } = event;
        let report = Sighting { source, gpu: gpu.cloned(), code, action, seen_at: at, recorded_at: at };
        match self.unpaired.take_twin(&report) {
            Some(twin) if source == Reporter::KernelLog => self.correct(&twin, event),
            Some(_) => {}
            None => {
                let recorded_at = self.raise(gpu, event);
                self.unpaired.add(Sighting { recorded_at, ..report });
            }
        }
    }

    /// NVML's report has the number alone. The kernel's line adds the process, and may ask for another action.
    fn correct(&mut self, twin: &Sighting, fuller: Event) {
        let changes_action = twin.action != fuller.action;
        let recent = self.topics.get_mut(&Topic::of(twin.gpu.as_ref(), &fuller));
        // A corrected event takes no more of NVML's reports, so correcting each one would defeat the folding.
        let is_storm = recent.as_ref().is_some_and(|recent| recent.entries.len() > 2 * BURST);
        let entry = recent.and_then(|recent| recent.entries.iter_mut().find(|old| old.event.at == twin.recorded_at));
        let corrected = Event { at: twin.recorded_at, ..fuller.clone() };
        let needs_own_event = match entry {
            Some(Logged { event, .. }) if event.count == 1 && !(is_storm && changes_action) => {
                *event = corrected.clone();
                self.outlet.record(Record::Event(twin.gpu.clone(), corrected));
                false
            }
            Some(Logged { event, unsent }) => {
                if changes_action {
                    event.count = (event.count - 1).max(1);
                } else if event.pid.is_none() {
                    event.pid = fuller.pid;
                    event.process_name = fuller.process_name.clone();
                }
                *unsent = true;
                changes_action
            }
            // It was recorded before a restart, and by itself.
            None if twin.seen_at == twin.recorded_at => {
                self.outlet.record(Record::Event(twin.gpu.clone(), corrected));
                false
            }
            None => changes_action,
        };
        if needs_own_event {
            self.raise(twin.gpu.as_ref(), fuller);
        }
    }

    /// Starts an episode, unless one of its topic goes on.
    pub(crate) fn begin(&mut self, gpu: Option<&GpuKey>, event: Event) {
        let topic = Topic::of(gpu, &event);
        if self.topics.get(&topic).is_some_and(|recent| recent.open) {
            return;
        }
        self.raise(gpu, event);
        if let Some(recent) = self.topics.get_mut(&topic)
            && let Some(last) = recent.entries.last_mut()
        {
            recent.open = true;
            last.event.ended_at = None;
        }
        self.remember_open();
    }

    pub(crate) fn end(&mut self, gpu: Option<&GpuKey>, kind: EventKind, cause: Cause, at: Timestamp) {
        self.end_where(at, |topic| {
            topic.gpu.as_ref() == gpu && topic.kind == kind && topic.reason.as_deref() == Some(cause.word())
        });
    }

    /// Ends the episodes of a GPU that is no longer observed, or with `None` those of every GPU.
    pub(crate) fn end_unobserved(&mut self, gpu: Option<&GpuKey>, at: Timestamp) {
        self.end_where(at, |topic| topic.gpu.is_some() && (gpu.is_none() || topic.gpu.as_ref() == gpu));
    }

    fn end_where(&mut self, at: Timestamp, applies: impl Fn(&Topic) -> bool) {
        let mut any = false;
        for (topic, recent) in self.topics.iter_mut().filter(|(topic, recent)| recent.open && applies(topic)) {
            if let Some(last) = recent.entries.last_mut() {
                last.event.ended_at = Some(at.max(last.event.at));
                last.unsent = true;
            }
            recent.open = false;
            recent.send(&self.outlet, &topic.gpu, false);
            any = true;
        }
        if any {
            self.remember_open();
        }
    }

    /// Ends the episodes that a crash left open, at the last time that they were observed.
    pub(crate) fn end_abandoned(&mut self, at: Timestamp) {
        let open: Vec<(Option<GpuKey>, Event)> = self.outlet.recall(OPEN_MEMO).unwrap_or_default();
        for (gpu, event) in open {
            self.outlet.record(Record::Event(gpu, Event { ended_at: Some(at.max(event.at)), ..event }));
        }
        self.remember_open();
    }

    fn remember_open(&self) {
        let open = self.topics.iter().filter(|(_, recent)| recent.open);
        let events = open.filter_map(|(topic, recent)| Some((&topic.gpu, &recent.entries.last()?.event)));
        self.outlet.remember(OPEN_MEMO, &events.collect::<Vec<_>>());
    }

    /// Records the counts of the storms that have grown.
    pub(crate) fn flush(&mut self) {
        self.unpaired.save(&self.outlet);
        for (topic, recent) in &mut self.topics {
            recent.send(&self.outlet, &topic.gpu, true);
        }
    }

    /// Ends every episode, for when the collector stops.
    pub(crate) fn close(&mut self, at: Timestamp) {
        self.end_where(at, |_| true);
        self.flush();
    }
}
