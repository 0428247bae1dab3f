//! What the callers and the threads of an open store share, and how its head gets into its two files.
//!
//! Recording takes the head's lock alone, which nobody holds while waiting for a disk or a caller. Flushing takes the
//! journal's lock too, and everything else that writes takes the main file's. Readers take the head's lock just long
//! enough to clone a few pointers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpulore_model::time::{HOUR_MS, SECOND_MS};
use gpulore_model::{Cause, Event, EventKind, Severity, Timestamp, Window};
use parking_lot::Mutex;

use crate::age::AgeClock;
use crate::codec::buffer::GpuHour;
use crate::codec::time::{day_of, hour_of};
use crate::error::{Fault, Result, StoreError, intact};
use crate::file::database::{MAIN_FILE, MainFile, Writer};
use crate::file::disk::Disk;
use crate::file::meta::{Limits, Meta};
use crate::file::rows::{Rows, Table, WriteTables};
use crate::file::slabs::Bundle;
use crate::health::Condition;
use crate::options::{Mode, Options};
use crate::progress::Progress;
use crate::query::snapshot::Snapshot;
use crate::repair::{Backoff, Rebuilt, RepairReport};
use crate::segment::cache::LatestSummaries;
use crate::segment::events::EventRow;
use crate::segment::expiry::Schedule;
use crate::segment::head::Head;
use crate::segment::journal::{JOURNAL_FILE, Journal, JournalEntry};
use crate::segment::losses::MOST_NAMED;
use crate::segment::reader::Segments;
use crate::segment::salvage::Salvage;
use crate::segment::schema::{DayRow, HourRow, period_key};
use crate::segment::seal::count_repeats;

/// How long after an hour's end the background waits for its last readings.
pub(crate) const SEAL_GRACE_MS: i64 = 2 * SECOND_MS;
/// Above this much memory, the open hours are sealed early.
const SEAL_EARLY_BYTES: usize = 16 << 20;

pub(crate) struct Shared {
    pub directory: PathBuf,
    pub disk: Arc<dyn Disk>,
    pub options: Options,
    pub id: u64,
    pub limits: Limits,
    pub age: AgeClock,
    pub main: MainFile,
    pub summaries: LatestSummaries,
    pub journal: Mutex<Journal>,
    pub head: Mutex<Head>,
    pub condition: Mutex<Condition>,
    pub schedule: Mutex<Schedule>,
    /// Whether the main file has to be verified before it is written to: redb can abort on writing to a damaged one.
    pub is_suspect: AtomicBool,
    pub backoff: Mutex<Backoff>,
    /// The latest since it was opened.
    pub repair: Mutex<Option<RepairReport>>,
    pub is_closing: AtomicBool,
}

impl Shared {
    pub fn error(&self, fault: Fault) -> StoreError {
        fault.at(&self.directory.join(MAIN_FILE))
    }

    pub fn is_read_only(&self) -> bool {
        self.options.mode == Mode::Read
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::SeqCst)
    }

    pub fn age_ms(&self) -> i64 {
        self.age.now().mark.age_ms
    }

    pub fn allocated_bytes(&self) -> u64 {
        self.disk.allocated_bytes(MAIN_FILE) + self.disk.allocated_bytes(JOURNAL_FILE)
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        // Memory first: an hour that is sealed in between is then in both, which does no harm, and not in neither.
        let head = self.head.lock().state.clone();
        let tables = self.main.read()?;
        let summaries = self.summaries.of(tables.rows())?;
        let mut segments = Segments::sharing(tables, head.buffers.clone(), summaries);
        segments.inventory = Some(head.inventory.clone());
        segments.open_accounts = head.accounts.clone();
        Ok(Snapshot { segments, head })
    }

    /// Says in `status` and in a lasting event that some of `times` is missing.
    pub fn report_gap(&self, times: Window, cause: Cause, what: String, spoils_answers: bool) {
        let event = Event::new(times.start, EventKind::Gap, Severity::Warning, &what).caused_by(cause);
        let age_ms = self.age_ms();
        self.head.lock().add_event(EventRow::new(None, Event { ended_at: Some(times.end), ..event }, age_ms));
        self.condition.lock().add_notice(what, spoils_answers, age_ms);
    }

    pub fn write_journal(&self) -> Result<(), StoreError> {
        if self.is_read_only() {
            return Ok(());
        }
        let has_changes = self.head.lock().has_changes();
        if has_changes && self.main.is_outdated() {
            // An earlier version must refuse the store rather than misread its journal. Recording comes first, though.
            let _ = self.commit(&mut self.main.writer(), |_, _| Ok(()));
        }
        let mut journal = self.journal.lock();
        let is_displaced = self.main.is_displaced();
        if is_displaced {
            journal.close();
        }
        let is_open = journal.is_open();
        let mut head = self.head.lock();
        let is_all_sealed = !head.has_changes() && head.size() == 0;
        let entry = head.take_entry(!is_open);
        drop(head);
        let entry = JournalEntry { store_id: self.id, age: self.age.now(), ..entry };
        let written = match is_open {
            _ if is_displaced => Err(Fault::Displaced),
            true if entry.is_empty() => Ok(()),
            true => journal.append(&entry),
            false if is_all_sealed => journal.remove(),
            false => journal.restart(&entry),
        };
        let written = written.map_err(|fault| fault.at(&self.directory.join(JOURNAL_FILE)));
        self.condition.lock().journal.note(&written);
        written
    }

    /// Seals the hours that have been over for `grace_ms`, and those that a clock step has left in the future.
    pub fn seal_finished(&self, grace_ms: i64) -> Result<(), StoreError> {
        let now = self.options.clock.now().0;
        let head = self.head.lock();
        let is_large = head.size() > SEAL_EARLY_BYTES;
        let is_finished = |hour| is_large || !(hour_of(now - grace_ms)..=hour_of(now + SEAL_GRACE_MS)).contains(&hour);
        let is_due = is_large || head.state.buffers.keys().any(|&(_, hour)| is_finished(hour));
        drop(head);
        if self.is_read_only() || !is_due && !self.condition.lock().sealing.is_failing() {
            return Ok(());
        }
        self.seal(is_finished)?;
        // The journal starts afresh, without what is sealed now.
        self.journal.lock().close();
        self.write_journal()
    }

    /// Moves the chosen hours, and all else that is in memory, to the main file.
    pub fn seal(&self, is_chosen: impl Fn(i64) -> bool) -> Result<(), StoreError> {
        let mut writer = self.main.writer();
        let begun = self.head.lock().begin_seal(is_chosen);
        let sealed = begun.as_ref().map_or(Ok(()), |(state, _)| {
            self.prepare_to_rewrite(&mut writer, state.buffers.keys().copied());
            self.commit(&mut writer, |tables, meta| {
                let before = self.main.read()?;
                let repeats = count_repeats(before.rows(), &state.buffers)?;
                self.head.lock().count_repeats(repeats);
                state.store(tables, meta, before.rows())
            })
        });
        let unrecorded = self.head.lock().end_seal(begun.filter(|_| sealed.is_ok()));
        if let Some(times) = unrecorded {
            let what = "The store could not be written and memory was full, so new samples were dropped.";
            self.report_gap(times, Cause::StoreFull, what.into(), false);
        }
        let sealed = sealed.map_err(|fault| self.error(fault));
        self.condition.lock().sealing.note(&sealed);
        sealed
    }

    /// Counts the samples of the open hours that will not be stored, without waiting for those hours to be sealed.
    pub fn count_dropped(&self) -> Result<()> {
        // A seal in between would make every sample a repeat of itself.
        let _writer = self.main.writer();
        let buffers = self.head.lock().state.buffers.clone();
        let repeats = count_repeats(self.main.read()?.rows(), &buffers)?;
        let has_grown = self.head.lock().count_repeats(repeats);
        let mut condition = self.condition.lock();
        condition.counts_with_repeats = if has_grown { condition.counts_with_repeats + 1 } else { 0 };
        Ok(())
    }

    /// Makes all of `change` durable or none of it, in a main file that is repaired first if it has to be.
    pub fn commit<T>(&self, writer: &mut Writer, change: impl Fn(&mut WriteTables, &Meta) -> Result<T>) -> Result<T> {
        let attempt = |writer: &mut Writer| {
            if !self.repair_if_suspect(writer) && self.options.mode == Mode::Append {
                return Err(Fault::Damaged);
            }
            self.stamp(&mut writer.meta);
            writer.commit(&change).inspect_err(|fault| self.suspect(fault))
        };
        match attempt(writer) {
            Err(Fault::Damaged | Fault::Foreign) => attempt(writer),
            outcome => outcome,
        }
    }

    /// Adding to an hour rewrites it and its day without whatever is damaged. So such damage is repaired first, or at
    /// least reported.
    pub fn prepare_to_rewrite(&self, writer: &mut Writer, hours: impl Iterator<Item = GpuHour> + Clone) {
        // A failure to read will fail the commit too.
        let damaged =
            || self.main.read().and_then(|tables| damaged_hours(tables.rows(), hours.clone())).unwrap_or_default();
        if damaged().is_empty() {
            return;
        }
        self.suspect(&Fault::Damaged);
        if !self.repair_if_suspect(writer) && self.options.mode == Mode::Append {
            return;
        }
        for (gpu, hour) in damaged().into_iter().take(MOST_NAMED) {
            let start = Timestamp(hour * HOUR_MS);
            let label = self.head.lock().state.inventory.label(gpu);
            let what = format!(
                "Some of the history of {label} in the hour from {start} or its day was lost to damage on disk."
            );
            self.report_gap(Window::new(start, start + HOUR_MS), Cause::Damage, what, false);
        }
    }

    /// Brings `meta` up to date for a commit.
    pub fn stamp(&self, meta: &mut Meta) {
        meta.limits = self.limits;
        meta.set_age(self.age.now());
        meta.next_gpu = meta.next_gpu.max(self.head.lock().state.inventory.next_number);
    }

    /// Has the main file verified if `fault` may come from damage to it.
    pub fn suspect(&self, fault: &Fault) {
        self.is_suspect.fetch_or(fault.may_be_damage(), Ordering::SeqCst);
    }

    /// Returns false if the main file is known to be damaged still. If a repair fails, as for want of room, the store
    /// goes on with the file that it has.
    pub fn repair_if_suspect(&self, writer: &mut Writer) -> bool {
        let now = self.options.clock.awake();
        if self.is_read_only() || !self.backoff.lock().allows(now) || !self.is_suspect.swap(false, Ordering::SeqCst) {
            return true;
        }
        let tables_are_whole = || intact(self.main.read().and_then(|tables| tables.are_whole()));
        let is_sound = || Ok::<_, Fault>(writer.pages_are_intact()? && tables_are_whole()? == Some(true));
        if self.main.is_displaced() || is_sound().unwrap_or(true) {
            return true;
        }
        if self.options.mode != Mode::Append {
            self.backoff.lock().note_attempt(now);
            let Err(fault) = self.rebuild(writer, &|_| {}) else { return true };
            let what = format!("The store is damaged, and could not be rebuilt: {}.", self.error(fault));
            self.condition.lock().add_notice(what, false, self.age_ms());
        }
        self.is_suspect.store(true, Ordering::SeqCst);
        false
    }

    /// Replaces the main file with a sound one. A store that is only read gets a substitute instead.
    pub fn rebuild(&self, writer: &mut Writer, progress: &dyn Fn(Progress)) -> Result<RepairReport> {
        // The open handle may still have in its cache what is damaged on disk, and may have been stopped by that.
        let tables = self.main.read().ok().filter(|tables| tables.are_whole().is_ok());
        let salvage = Salvage::new(&*self.disk, tables, progress)?;
        self.stamp(&mut writer.meta);
        let known = self.head.lock().state.inventory.clone();
        let rebuilt = Rebuilt::from(&salvage, &self.directory, &writer.meta, &known)?;
        drop(salvage);
        let found = rebuilt.inventory.clone();
        let report =
            if self.is_read_only() { rebuilt.substitute(writer)? } else { rebuilt.install(writer, &self.directory)? };
        let mut head = self.head.lock();
        found.rows().for_each(|(number, row)| head.inventory_mut().restore(number, row.clone()));
        drop(head);
        self.note_repair(report.clone());
        Ok(report)
    }

    pub fn note_repair(&self, report: RepairReport) {
        self.condition.lock().add_notice(report.describe(), self.is_read_only(), self.age_ms());
        *self.repair.lock() = Some(report);
    }

    /// Seals everything and closes the files. `stop` ends the work in the background.
    pub fn close(&self, stop: impl FnOnce()) -> Result<(), StoreError> {
        if self.is_closing.swap(true, Ordering::SeqCst) {
            return Ok(());
        }
        // First, in case sealing fails or the process is not given the time for it.
        let journalled = self.write_journal();
        stop();
        let mut state = self.head.lock().state.clone();
        if state.events.values().any(EventRow::is_ongoing) {
            state.end_events(self.snapshot().ok().as_ref().map(|snapshot| &snapshot.segments));
            let mut head = self.head.lock();
            head.state.events = state.events;
            head.touch();
        }
        // Whatever is in the directory of a displaced store is another's.
        let may_write = || !self.is_read_only() && !self.main.is_displaced();
        let mut sealed = if may_write() { self.seal(|_| true) } else { Ok(()) };
        if sealed.is_ok() && may_write() {
            sealed = self.journal.lock().remove().map_err(|fault| self.error(fault));
        }
        self.journal.lock().finish();
        // Either of the two files keeps everything.
        if let Err(error) = sealed.and(self.main.close().map_err(|fault| self.error(fault))) {
            journalled?;
            tracing::warn!("the last hour stays in the journal: {error}");
        }
        Ok(())
    }
}

/// Those of `hours` of which a stored chunk, or a summary of their day, cannot be read.
fn damaged_hours(rows: &dyn Rows, hours: impl Iterator<Item = GpuHour>) -> Result<Vec<GpuHour>> {
    let read = |bundle: &Bundle| bundle.tags().try_for_each(|tag| bundle.read(rows, tag).map(drop));
    let mut days = BTreeSet::new();
    let mut damaged = Vec::new();
    for (gpu, hour) in hours {
        let mut check = || {
            rows.get::<HourRow>(Table::Hours, &period_key(gpu, hour))?.map_or(Ok(()), |row| read(&row.chunks))?;
            let is_new = days.insert((gpu, day_of(hour)));
            let day = is_new.then(|| rows.get::<DayRow>(Table::Days, &period_key(gpu, day_of(hour)))).transpose()?;
            day.flatten().map_or(Ok(()), |row| read(&row.summaries))
        };
        damaged.extend(intact(check())?.is_none().then_some((gpu, hour)));
    }
    Ok(damaged)
}
