//! Rebuilds the main file into a new one, which then takes its place or answers for it. The original is only read.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpulore_model::Timestamp;
use redb::Database;
use redb::backends::FileBackend;
use serde::{Deserialize, Serialize};

use crate::error::{Fault, Result};
use crate::file::database::{Writer, builder, commit_to};
use crate::file::meta::Meta;
use crate::segment::events::EventRow;
use crate::segment::inventory::Inventory;
use crate::segment::losses::Loss;
use crate::segment::rebuild::rebuild;
use crate::segment::salvage::Salvage;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RepairReport {
    /// Where the damaged file is now. `None` if it was sound, and is as it was.
    pub kept_as: Option<PathBuf>,
    pub lost: Vec<Loss>,
}

impl RepairReport {
    /// For `status`, the log and an event.
    pub(crate) fn describe(&self) -> String {
        let what = match &self.kept_as {
            Some(path) => {
                format!("The store was damaged, and has been rebuilt; the damaged file is kept as {}.", path.display())
            }
            None => "The store is damaged on disk, so answers have what is readable; run `gpulore repair`.".into(),
        };
        match self.lost.as_slice() {
            [] => what,
            [only] => format!("{what} {}", only.message),
            [first, more @ ..] => format!("{what} {} There are {} more losses.", first.message, more.len()),
        }
    }
}

/// A sound store in a file that has no name, so that nothing is left of it if the process ends.
pub(crate) struct Rebuilt {
    pub file: File,
    pub database: Database,
    pub meta: Meta,
    pub inventory: Inventory,
    pub lost: Vec<Loss>,
}

impl Rebuilt {
    /// It is built in `directory`, or else among the temporary files: a full disk is one reason for making a backup.
    pub fn from(salvage: &Salvage, directory: &Path, meta: &Meta, inventory: &Inventory) -> Result<Self> {
        let build_in = |directory: &Path| {
            let file = tempfile::tempfile_in(directory)?;
            let database = builder().create_with_backend(FileBackend::new(file.try_clone()?))?;
            let mut meta = meta.clone();
            let mut inventory = inventory.clone();
            let lost = rebuild(salvage, &database, &mut meta, &mut inventory)?;
            Ok::<_, Fault>(Self { file, database, meta, inventory, lost })
        };
        build_in(directory).or_else(|first| build_in(&std::env::temp_dir()).map_err(|_| first))
    }

    /// Stores a lasting event for each loss that has its hours, and one that says `what` and names the others.
    pub fn add_events(&mut self, what: &str) -> Result<()> {
        let (placed, unplaced): (Vec<_>, Vec<_>) = self.lost.iter().partition(|loss| loss.gpu.is_some());
        let sentences: Vec<_> =
            [what].into_iter().chain(unplaced.iter().take(8).map(|loss| loss.message.as_str())).collect();
        let overall = Loss::unplaced(sentences.join(" "));
        commit_to(&self.database, &mut self.meta, |tables, meta| {
            let row = |loss: &Loss| EventRow::new(loss.gpu, loss.event(Timestamp(meta.age.wall_ms)), meta.age.age_ms);
            placed.into_iter().chain([&overall]).try_for_each(|loss| row(loss).put(tables))
        })
    }

    /// Sets the main file aside, and puts this in its place.
    pub fn install(mut self, writer: &mut Writer, directory: &Path) -> Result<RepairReport> {
        let aside = writer.name_aside()?;
        let mut report = RepairReport { kept_as: Some(directory.join(&aside)), lost: Vec::new() };
        self.add_events(&report.describe())?;
        self.database.close()?;
        writer.replace(&aside, Some(&self.file))?;
        report.lost = self.lost;
        Ok(report)
    }

    /// Has this answer for a main file that must not be changed.
    pub fn substitute(mut self, writer: &mut Writer) -> Result<RepairReport> {
        self.add_events(&RepairReport::default().describe())?;
        writer.substitute(self.database, self.meta);
        Ok(RepairReport { kept_as: None, lost: self.lost })
    }
}

/// Spaces out repairs, each of which leaves a file as large as the store, on a disk that keeps failing.
#[derive(Default)]
pub(crate) struct Backoff {
    attempts: u32,
    /// By the monotonic clock.
    next_at: Duration,
}

impl Backoff {
    const FIRST_WAIT: Duration = Duration::from_secs(10);
    const LONGEST_WAIT: Duration = Duration::from_hours(24);

    pub fn allows(&self, now: Duration) -> bool {
        now >= self.next_at
    }

    pub fn note_attempt(&mut self, now: Duration) {
        self.next_at =
            now + Self::FIRST_WAIT.saturating_mul(8_u32.saturating_pow(self.attempts)).min(Self::LONGEST_WAIT);
        self.attempts += 1;
    }
}
