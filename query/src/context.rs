//! What one question reads from, and what its answer must say besides its figures.

use std::cell::{Cell, OnceCell, RefCell};

use gpulore_model::text::{bounded, inert};
use gpulore_model::time::{local_zone_name, parse_time};
use gpulore_model::{Focus, History, Live, ReadError, Reader, Snapshot, Timestamp};

use crate::diagnosis::Present;
use crate::envelope::Envelope;
use crate::error::in_argument;
use crate::{Call, Engine, Error, Recording};

pub(crate) struct Context<'a> {
    pub engine: &'a Engine,
    pub history: &'a dyn History,
    pub now: Timestamp,
    pub is_for_an_agent: bool,
    pub hides_processes: bool,
    hides_gpus: bool,
    live: &'a dyn Live,
    /// Opened on first use, so that a live question never waits for the store.
    reader: OnceCell<Box<dyn Reader + 'a>>,
    notes: RefCell<Vec<String>>,
    complete: Cell<bool>,
    /// What was cut, by the name of its field. A later cut of one field replaces the note on the earlier.
    cuts: RefCell<Vec<(&'static str, String)>>,
}

impl<'a> Context<'a> {
    pub fn new(engine: &'a Engine, call: &Call, history: &'a dyn History, live: &'a dyn Live) -> Self {
        let context = Self {
            engine,
            history,
            now: engine.clock.now(),
            is_for_an_agent: call.transport.is_for_an_agent(),
            hides_processes: engine.policy.access.hide_processes || call.access.hide_processes,
            hides_gpus: engine.policy.access.gpus.is_some() || call.access.gpus.is_some(),
            live,
            reader: OnceCell::new(),
            notes: RefCell::default(),
            complete: Cell::new(true),
            cuts: RefCell::default(),
        };
        call.local_zone.iter().for_each(|zone| context.note_zone(zone));
        context
    }

    pub fn is_a_fleet(&self) -> bool {
        self.engine.recording == Recording::Fleet
    }

    /// Spares a fleet's backend what the question does not need.
    pub fn focus(&self, focus: Focus) -> Result<(), Error> {
        if self.is_a_fleet() {
            self.reader()?.focus(focus);
        }
        Ok(())
    }

    pub fn reader(&self) -> Result<&dyn Reader, Error> {
        Ok(self.open_reader()?)
    }

    fn open_reader(&self) -> Result<&dyn Reader, ReadError> {
        if let Some(reader) = self.reader.get() {
            return Ok(reader.as_ref());
        }
        let reader = self.history.reader()?;
        Ok(self.reader.get_or_init(|| reader).as_ref())
    }

    /// The present, for a live question.
    pub fn snapshot(&self) -> Result<Snapshot, ReadError> {
        if self.is_a_fleet()
            && let Some(present) = self.open_reader()?.present()?
        {
            return Ok(present);
        }
        self.live.snapshot()
    }

    /// The present, if it is known anyway: a historical question never loads the driver.
    pub fn snapshot_if_recording(&self) -> Option<Snapshot> {
        (self.engine.recording != Recording::Off || self.engine.simulated).then(|| self.snapshot().ok()).flatten()
    }

    /// The same with the driver's state, which is known also when there is no driver.
    pub fn present_if_recording(&self) -> Option<Present> {
        let is_known = self.engine.recording != Recording::Off || self.engine.simulated;
        is_known.then(|| Present::of(self.live, self.snapshot().unwrap_or_default(), self.engine.clock.as_ref()))
    }

    /// Reads the time that was given for the argument `name`.
    pub fn time(&self, name: &str, text: Option<&str>) -> Result<Option<Timestamp>, Error> {
        let time = text.map(|text| parse_time(text, self.now)).transpose().map_err(in_argument(name))?;
        if time.is_some_and(|time| time.local) {
            self.note_zone(&local_zone_name());
        }
        Ok(time.map(|time| time.at))
    }

    fn note_zone(&self, zone: &str) {
        self.note(format!("Local times were read in the zone {}.", inert(&bounded(zone))));
    }

    /// For an answer that came out empty.
    pub fn note_why_nothing_is_recorded(&self, is_store_empty: bool) {
        if self.hides_gpus {
            self.note("Only the GPUs that --gpus names are shown.");
        }
        if let Some(why) = self.engine.not_ready() {
            self.note(format!("Not recording: {}.", why.trim_end_matches('.')));
        } else if is_store_empty && self.engine.recording == Recording::Off {
            self.note("Run `gpulore serve` to record, or `gpulore import` to read a log.");
        }
    }

    pub fn note(&self, note: impl Into<String>) {
        let (note, mut notes) = (note.into(), self.notes.borrow_mut());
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

    /// Whether the reader has said that something may be missing from what it gave.
    pub fn reads_were_partial(&self) -> bool {
        self.reader.get().is_some_and(|reader| reader.caveats().iter().any(|caveat| caveat.incomplete))
    }

    pub fn envelope<T>(&self, answer: T) -> Envelope<T> {
        /// Enough to show the pattern, however many hours are damaged.
        const MAX_CAVEATS: usize = 8;
        let caveats = self.reader.get().map(|reader| reader.caveats()).unwrap_or_default();
        caveats.into_iter().take(MAX_CAVEATS).for_each(|caveat| self.note(caveat.note));
        let cuts = self.cuts.borrow();
        Envelope {
            complete: self.complete.get() && !self.reads_were_partial(),
            notes: self.notes.borrow().iter().chain(cuts.iter().map(|(_, note)| note)).cloned().collect(),
            truncated: !cuts.is_empty(),
            simulated: self.engine.simulated || self.reader.get().is_some_and(|reader| reader.is_simulated()),
            answer,
        }
    }
}
