//! The store as other crates see it. Each method hands on to the module that does the work.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use gpulore_model::{
    Cause, Deadline, Episode, FindingLog, Health, Hints, History, JobEnd, Memos, Querier, ReadError, Record, Severity,
    Sink, SourceHealth, Window,
};

use crate::background::Background;
use crate::backup::{BackupReport, write_backup};
use crate::bounds;
use crate::check::{CheckReport, check_store};
use crate::error::{Fault, Result, StoreError};
use crate::file::database::MAIN_FILE;
use crate::file::disk::{Directory, Disk};
use crate::import::Import;
use crate::open::open_store;
use crate::options::{DEFAULT_LIMITS, Options};
use crate::progress::Progress;
use crate::reader::StoreReader;
use crate::repair::RepairReport;
use crate::retention::expire;
use crate::segment::findings::FindingRow;
use crate::segment::losses::Loss;
use crate::shared::Shared;

/// GPU history in one directory. Only one process at a time may have it open.
pub struct Store {
    pub(crate) shared: Arc<Shared>,
    background: Background,
}

impl Store {
    /// Opens the store in `directory`, which must exist, or creates one there.
    pub fn open(directory: &Path, options: Options) -> Result<Arc<Self>, StoreError> {
        Self::open_on(Arc::new(Directory(directory.into())), directory, options, None)
    }

    /// As `open`, but a main file that cannot be opened is repaired whatever the mode.
    pub fn open_to_repair(
        directory: &Path,
        options: Options,
        progress: &dyn Fn(Progress),
    ) -> Result<Arc<Self>, StoreError> {
        Self::open_on(Arc::new(Directory(directory.into())), directory, options, Some(progress))
    }

    pub(crate) fn open_on(
        disk: Arc<dyn Disk>,
        directory: &Path,
        options: Options,
        progress: Option<&dyn Fn(Progress)>,
    ) -> Result<Arc<Self>, StoreError> {
        Self::start(open_store(disk, directory, options, DEFAULT_LIMITS, progress), directory)
    }

    /// Opens what is in a displaced store's directory now. A new store there gets the limits that this one has.
    pub fn open_successor(&self) -> Result<Arc<Self>, StoreError> {
        let Shared { disk, directory, options, limits, .. } = &*self.shared;
        Self::start(open_store(disk.clone(), directory, options.clone(), *limits, None), directory)
    }

    fn start(opened: Result<Shared>, directory: &Path) -> Result<Arc<Self>, StoreError> {
        let shared = opened.map_err(|fault| fault.at(&directory.join(MAIN_FILE)))?;
        Ok(Arc::new(Self { background: Background::new(shared.options.flush_interval_ms), shared: Arc::new(shared) }))
    }

    /// Starts flushing, sealing and expiring, until the store is closed. Calling it again does nothing.
    pub fn start_background(self: &Arc<Self>) {
        self.background.start(&self.shared);
    }

    /// Makes all that has been recorded durable, and seals the hours that are over.
    pub fn flush(&self) -> Result<(), StoreError> {
        let journalled = self.shared.write_journal();
        self.shared.seal_finished(0).and(journalled)
    }

    /// Seals everything, stops the background work and closes the files. Later records are dropped.
    pub fn close(&self) -> Result<(), StoreError> {
        self.shared.close(|| self.background.stop())
    }

    /// Removes what has outlived its retention or does not fit the cap. The background does so by itself.
    pub fn expire(&self) -> Result<(), StoreError> {
        expire(&self.shared)
    }

    /// Marks a GPU as retired until it is seen again. Returns whether the store knows it.
    pub fn forget(&self, uuid: &str) -> Result<bool, StoreError> {
        if self.shared.is_read_only() {
            return Err(self.shared.error(Fault::ReadOnly));
        }
        let is_known = self.shared.head.lock().inventory_mut().retire(uuid.trim());
        self.shared.write_journal().map(|()| is_known)
    }

    /// Begins an import. Several may be under way at once, and none delays recording.
    pub fn import(self: &Arc<Self>) -> Result<Import, StoreError> {
        Import::begin(self.shared.clone())
    }

    /// Writes a consistent copy of all that is readable, the open hour included, and returns its length. Recording goes
    /// on meanwhile. As the `gpulore.redb` of an empty directory, the copy is a sound store of its own.
    pub fn backup(&self, out: &mut dyn Write) -> Result<u64, StoreError> {
        self.backup_with_report(out).map(|report| report.bytes)
    }

    pub fn backup_with_report(&self, out: &mut dyn Write) -> Result<BackupReport, StoreError> {
        write_backup(&self.shared, out)
    }

    /// Verifies every checksum and decodes every chunk. Recording goes on meanwhile.
    pub fn check(&self) -> Result<CheckReport, StoreError> {
        self.check_within(&Deadline::NEVER)
    }

    pub fn check_within(&self, deadline: &Deadline) -> Result<CheckReport, StoreError> {
        let mut report = check_store(&self.shared, deadline, &|_| {})?;
        let repair = self.shared.repair.lock().clone().filter(|_| self.shared.is_read_only());
        report.damaged.extend(self.shared.condition.lock().caveats(self.shared.age_ms()));
        report.damaged.extend(repair.into_iter().flat_map(|repair| repair.lost).skip(1).map(|loss| loss.message));
        Ok(report)
    }

    /// Checks the main file and, if it is damaged, sets it aside and goes on with a new one that has all that was
    /// readable. A repair that the store has already made by itself is reported as this one.
    pub fn repair(&self, progress: &dyn Fn(Progress)) -> Result<RepairReport, StoreError> {
        let shared = &self.shared;
        if shared.is_read_only() {
            return Err(shared.error(Fault::ReadOnly));
        }
        if !check_store(shared, &Deadline::NEVER, progress).is_ok_and(|report| report.damaged.is_empty()) {
            shared.rebuild(&mut shared.main.writer(), progress).map_err(|fault| shared.error(fault))?;
        }
        let mut report = shared.repair.lock().take().unwrap_or_default();
        report.lost.extend(shared.condition.lock().caveats(shared.age_ms()).into_iter().map(Loss::unplaced));
        Ok(report)
    }

    /// Whether its file or its directory has been deleted, moved or replaced. Nothing is written from then on, and new
    /// records wait in memory for [`Self::take_over`].
    pub fn is_displaced(&self) -> bool {
        self.shared.main.is_displaced()
    }

    /// How many samples are in memory alone because it is displaced. They are lost unless another store takes over.
    pub fn stranded_samples(&self) -> u64 {
        let in_memory =
            || self.shared.head.lock().state.buffers.values().map(|buffer| u64::from(buffer.values())).sum();
        if self.is_displaced() && !self.shared.is_read_only() { in_memory() } else { 0 }
    }

    /// Takes what a closed store could not write for having been displaced, and says that this happened.
    pub fn take_over(&self, displaced: &Self) {
        let shared = &self.shared;
        if displaced.is_displaced() {
            let age_ms = shared.age_ms();
            let mut earlier = displaced.shared.head.lock();
            shared.head.lock().absorb(&earlier, age_ms);
            earlier.state.buffers.clear();
            drop(earlier);
            let now = shared.options.clock.now();
            let what = "The data directory or its store was deleted or replaced while recording. Recording goes on in \
                the store that is there now, with the hour that was open.";
            shared.report_gap(Window::new(now, now), Cause::StoreReplaced, what.into(), false);
            self.background.hurry();
        }
    }
}

impl Sink for Store {
    fn record(&self, record: Record) {
        if let Err(fault) = bounds::check(&record) {
            tracing::debug!("a record is dropped: {fault}");
            let values = if let Record::Samples(samples) = &record { samples.values.len() } else { 1 };
            self.shared.head.lock().drops.rejected_samples += values as u64;
            return;
        }
        // The seconds before a crash are the ones that people want.
        let is_urgent = match &record {
            Record::Event(_, event) => event.severity >= Severity::Warning,
            // Only a run has an exit status, and nobody could tell it again.
            Record::Job(account) => account.end.is_some_and(|end| end != JobEnd::Gone),
            _ => false,
        };
        let age_ms = if matches!(
            record,
            Record::Event(..) | Record::Job(_) | Record::Allocation(_) | Record::AllocationWatch(_)
        ) {
            self.shared.age_ms()
        } else {
            0
        };
        let mut head = self.shared.head.lock();
        if !self.shared.is_closing() {
            head.record(record, age_ms);
        }
        drop(head);
        if is_urgent {
            self.background.hurry();
        }
    }
}

impl FindingLog for Store {
    fn keep(&self, episode: Episode) {
        let is_serious = episode.severity >= Severity::Warning;
        let row = FindingRow::new(episode, self.shared.age_ms());
        if !self.shared.is_closing() && self.shared.head.lock().keep(row) && is_serious {
            self.background.hurry();
        }
    }
}

impl Memos for Store {
    fn memo(&self, key: &str) -> Option<String> {
        self.shared.head.lock().state.memos.get(key).cloned()
    }

    fn set_memo(&self, key: &str, value: String) {
        let mut head = self.shared.head.lock();
        // The records before it are being dropped, so it would mark as done what is not.
        if !self.shared.is_closing() {
            head.set_memo(key, value);
        }
    }
}

impl History for Store {
    fn querier(&self, _: &Hints, deadline: &Deadline) -> Result<Box<dyn Querier + '_>, ReadError> {
        Ok(Box::new(StoreReader::new(&self.shared, deadline)?))
    }
}

impl Health for Store {
    fn sources(&self) -> Vec<SourceHealth> {
        let age_ms = self.shared.age_ms();
        vec![self.shared.condition.lock().source(self.shared.limits, age_ms)]
    }

    fn not_ready(&self) -> Option<String> {
        self.shared.condition.lock().not_ready()
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        let drops = self.shared.head.lock().drops;
        let evicted_hours = self.shared.condition.lock().evicted_hours;
        vec![
            ("rejected_samples", drops.rejected_samples as f64),
            ("dropped_records", drops.records as f64),
            ("dropped_samples", drops.samples as f64),
            ("evicted_gpu_hours", evicted_hours as f64),
        ]
    }
}
