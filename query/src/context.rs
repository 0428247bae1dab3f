//! What one question reads from, and what its answer must say besides its figures.

use std::cell::{Cell, OnceCell, RefCell};

use gpulore_model::text::{bounded, inert};
use gpulore_model::time::{Calendar, MINUTE_MS, local_zone_name, parse_time};
use gpulore_model::{
    Allocations, Capabilities, Deadline, Hints, History, Live, PresentQuery, Process, Querier, ReadError, Snapshot,
    Timestamp, Vitals, Window,
};

use crate::call::Call;
use crate::diagnosis::Present;
use crate::envelope::Envelope;
use crate::error::{Error, in_argument};
use crate::recorder::{Recorder, Recording};

pub(crate) struct Context<'a> {
    pub recorder: Recorder<'a>,
    pub history: &'a dyn History,
    pub capabilities: Capabilities,
    pub deadline: Deadline,
    pub now: Timestamp,
    pub is_for_an_agent: bool,
    pub hides_processes: bool,
    pub hides_gpus: bool,
    /// Who asks, where that is known.
    uid: Option<u32>,
    calendar: OnceCell<Calendar>,
    /// Set where the store had no GPU of this machine until a moment ago, so that more may be on their way.
    pub may_lack_gpus: Cell<bool>,
    live: &'a dyn Live,
    hints: RefCell<Hints>,
    /// Opened on first use, so that a live question never waits for the store.
    querier: OnceCell<Box<dyn Querier + 'a>>,
    notes: RefCell<Vec<String>>,
    complete: Cell<bool>,
    /// What was cut, by the name of its field. A later cut of one field replaces the note on the earlier.
    cuts: RefCell<Vec<(&'static str, String)>>,
}

impl<'a> Context<'a> {
    pub fn new(recorder: Recorder<'a>, call: &Call, history: &'a dyn History, live: &'a dyn Live) -> Self {
        let context = Self {
            history,
            capabilities: history.capabilities(),
            deadline: call.deadline.clone(),
            now: recorder.clock.now(),
            is_for_an_agent: call.transport.is_for_an_agent(),
            hides_processes: recorder.hides_processes || call.access.hide_processes,
            hides_gpus: recorder.hides_gpus || call.access.gpus.is_some(),
            uid: call.uid,
            calendar: call.calendar.clone().map_or_else(OnceCell::new, OnceCell::from),
            recorder,
            may_lack_gpus: Cell::new(false),
            live,
            hints: RefCell::default(),
            querier: OnceCell::new(),
            notes: RefCell::default(),
            complete: Cell::new(true),
            cuts: RefCell::default(),
        };
        if let Some(zone) = &call.local_zone {
            context.note_zone(zone);
        }
        context
    }

    /// Says what the history is to be opened for. A question's `Period` or `Moment` does this as it begins.
    pub fn set_hints(&self, hints: Hints) {
        self.hints.replace(hints);
    }

    pub fn querier(&self) -> Result<&dyn Querier, ReadError> {
        self.deadline.check()?;
        if let Some(querier) = self.querier.get() {
            return Ok(querier.as_ref());
        }
        let querier = self.fresh_querier()?;
        Ok(self.querier.get_or_init(|| querier).as_ref())
    }

    /// One that sees what has been stored since the question began.
    pub fn fresh_querier(&self) -> Result<Box<dyn Querier + 'a>, ReadError> {
        self.history.querier(&self.hints.borrow(), &self.deadline)
    }

    /// The present, for a live question.
    pub fn snapshot(&self, needed: &PresentQuery) -> Result<Snapshot, ReadError> {
        if self.capabilities.knows_the_present
            && let Some(present) = self.querier()?.present(needed)?
        {
            return Ok(present);
        }
        self.live.snapshot()
    }

    pub fn vitals(&self, process: &Process) -> Vitals {
        self.live.vitals(process)
    }

    /// The allocations that hold now.
    pub fn allocations(&self) -> Result<Allocations, ReadError> {
        if !self.capabilities.knows_the_present {
            return Ok(self.live.allocations());
        }
        let mut recent = self.querier()?.allocations(Window::new(self.now - self.lag_ms(), self.now + 1))?;
        recent.items.retain(|allocation| !allocation.has_ended);
        Ok(recent)
    }

    /// How old the last word of a job or an allocation may be for it to be going on still. 0 if nothing records.
    pub fn lag_ms(&self) -> i64 {
        match self.recorder.recording {
            Recording::Fleet => 3 * MINUTE_MS,
            Recording::Off if !self.recorder.simulated => 0,
            _ => MINUTE_MS,
        }
    }

    /// Who asks, as a process's `user` would name them. The demo's users are made up, so it has none.
    pub fn user_name(&self) -> Option<String> {
        let uid = self.uid.filter(|_| !self.recorder.simulated)?;
        Some(
            uzers::get_user_by_uid(uid).map_or_else(|| uid.to_string(), |user| bounded(&user.name().to_string_lossy())),
        )
    }

    /// The present, if it is known anyway: a historical question never loads the driver.
    pub fn snapshot_if_recording(&self, needed: &PresentQuery) -> Option<Snapshot> {
        self.recorder.knows_the_present().then(|| self.snapshot(needed).ok()).flatten()
    }

    /// The same with the driver's state, which is known also when there is no driver.
    pub fn present_if_recording(&self, needed: &PresentQuery) -> Option<Present> {
        self.recorder.knows_the_present().then(|| self.present(needed))
    }

    /// For a live question.
    pub fn present(&self, needed: &PresentQuery) -> Present {
        Present::of(self.live, self.snapshot(needed).unwrap_or_default(), self.recorder.clock)
    }

    /// Reads the time that was given for the argument `name`.
    pub fn time(&self, name: &str, text: Option<&str>) -> Result<Option<Timestamp>, Error> {
        let time = text.map(|text| parse_time(text, self.now)).transpose().map_err(in_argument(name))?;
        if time.is_some_and(|time| time.local) {
            self.note_zone(&local_zone_name());
        }
        Ok(time.map(|time| time.at))
    }

    /// The asker's, or else this process's.
    pub fn calendar(&self) -> &Calendar {
        let calendar = self.calendar.get_or_init(|| Calendar::local(self.now));
        self.note(format!("Days and months are those of the zone {}.", inert(&bounded(calendar.zone()))));
        calendar
    }

    fn note_zone(&self, zone: &str) {
        self.note(format!("Local times were read in the zone {}.", inert(&bounded(zone))));
    }

    /// For an answer that came out empty.
    pub fn note_why_nothing_is_recorded(&self, is_store_empty: bool) {
        if self.hides_gpus {
            self.note("Only the GPUs that --gpus names are shown.");
        }
        if let Some(why) = self.recorder.not_ready() {
            self.note(format!("Not recording: {}.", why.trim_end_matches('.')));
        } else if is_store_empty && self.recorder.recording == Recording::Off {
            self.note("Run `gpulore serve` to record, or `gpulore import` to read a log.");
        }
    }

    pub fn note(&self, note: impl Into<String>) {
        let note = note.into();
        let mut notes = self.notes.borrow_mut();
        if !notes.contains(&note) {
            notes.push(note);
        }
    }

    pub fn incomplete(&self, why: impl Into<String>) {
        self.complete.set(false);
        self.note(why);
    }

    pub fn truncated(&self, field: &'static str, note: String) {
        let mut cuts = self.cuts.borrow_mut();
        cuts.retain(|(earlier, _)| *earlier != field);
        cuts.push((field, note));
    }

    /// Whether the querier has said that something may be missing from what it gave.
    pub fn reads_were_partial(&self) -> bool {
        self.querier.get().is_some_and(|querier| querier.caveats().iter().any(|caveat| caveat.incomplete))
    }

    pub fn envelope<T>(&self, answer: T) -> Envelope<T> {
        /// Enough to show the pattern, however many hours are damaged.
        const MAX_CAVEATS: usize = 8;
        let caveats = self.querier.get().map(|querier| querier.caveats()).unwrap_or_default();
        caveats.into_iter().take(MAX_CAVEATS).for_each(|caveat| self.note(caveat.note));
        let cuts = self.cuts.borrow();
        Envelope {
            complete: self.complete.get() && !self.reads_were_partial(),
            notes: self.notes.borrow().iter().chain(cuts.iter().map(|(_, note)| note)).cloned().collect(),
            truncated: !cuts.is_empty(),
            simulated: self.recorder.simulated || self.querier.get().is_some_and(|querier| querier.is_simulated()),
            from_fleet: matches!(self.recorder.recording, Recording::Fleet),
            answer,
        }
    }
}
