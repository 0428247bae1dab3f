//! Opening a store: the main file, a repair if that cannot be read, and then the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use gpulore_model::{Cause, Timestamp, Window};
use parking_lot::Mutex;

use crate::age::{Age, AgeClock, AgeMark};
use crate::error::{Fault, Result};
use crate::file::database::{MAIN_FILE, MainFile, Writer};
use crate::file::disk::Disk;
use crate::file::meta::{Limits, Meta};
use crate::options::{Mode, Options};
use crate::progress::Progress;
use crate::repair::{Rebuilt, RepairReport};
use crate::segment::cache::LatestSummaries;
use crate::segment::events::EventRow;
use crate::segment::head::{Head, HeadState};
use crate::segment::inventory::Inventory;
use crate::segment::journal::{Journal, Replayed, replay_journal};
use crate::segment::losses::Loss;
use crate::segment::reader::Segments;
use crate::segment::salvage::Salvage;
use crate::segment::seal::count_repeats;
use crate::shared::Shared;

/// A main file up to this size is verified before its first write, which takes a moment. A larger one is verified only
/// when there is cause: after a crash, before an upgrade, or when damage has been met.
const ALWAYS_VERIFIED_BYTES: u64 = 64 << 20;

/// `defaults` are for a store that has no limits of its own. With `progress`, a main file that cannot be opened is repaired in any mode.
pub(crate) fn open_store(
    disk: Arc<dyn Disk>,
    directory: &Path,
    options: Options,
    defaults: Limits,
    progress: Option<&dyn Fn(Progress)>,
) -> Result<Shared> {
    let age = Age { mark: AgeMark { age_ms: 0, wall_ms: options.clock.now().0 }, ..Age::default() };
    // A new store has no history that a lower limit could cost.
    let mode = if options.mode == Mode::Amend { Mode::Write } else { options.mode };
    let fresh = Meta::new(fastrand::u64(..), Options { mode, ..options.clone() }.limits(defaults), age);
    let main = MainFile::new(disk.clone(), fresh, options.mode == Mode::Read);
    let opening = Opening { disk: &*disk, directory, options: &options, main: &main, progress };
    let (mut state, is_whole, repair) = opening.open_main_file()?;
    let meta = main.writer().meta.clone();

    let mut age = meta.saved_age();
    let mut journal = Journal::new(disk.clone());
    let replayed = replay_journal(&*disk, |entry| {
        if entry.store_id != meta.id {
            return Err(Fault::Foreign);
        }
        age = std::mem::take(&mut age).later(entry.age.clone());
        state.replay(entry)
    });
    let replayed = match replayed {
        Err(Fault::Foreign) => None,
        other => Some(other?),
    };
    let is_rejected = !matches!(replayed, Some(Replayed::Nothing | Replayed::Whole));
    let kept_as = is_rejected.then(|| journal.reject()).transpose()?.unwrap_or_default();
    // The entry that named a GPU may be among those that are lost.
    for gpu in state.buffers.keys().map(|&(gpu, _)| gpu).collect::<BTreeSet<_>>() {
        Arc::make_mut(&mut state.inventory).adopt(gpu);
    }
    let tables = main.read()?;
    let repeats =
        if options.mode == Mode::Read { BTreeMap::new() } else { count_repeats(tables.rows(), &state.buffers)? };
    state.end_events(Some(&Segments::new(tables, state.buffers.clone())));

    let was_closed_cleanly = replayed == Some(Replayed::Nothing);
    let is_suspect =
        !was_closed_cleanly || main.is_outdated() || disk.allocated_bytes(MAIN_FILE) <= ALWAYS_VERIFIED_BYTES;
    let shared = Shared {
        summaries: LatestSummaries::default(),
        directory: directory.into(),
        disk,
        id: meta.id,
        limits: options.limits(meta.limits),
        age: AgeClock::resume(options.clock.clone(), age),
        options,
        main,
        journal: Mutex::new(journal),
        head: Mutex::new(Head::new(state, repeats)),
        condition: Mutex::default(),
        schedule: Mutex::default(),
        is_suspect: AtomicBool::new(is_suspect || !is_whole || progress.is_some()),
        backoff: Mutex::default(),
        repair: Mutex::default(),
        is_closing: AtomicBool::new(false),
    };
    if let Some(report) = repair {
        shared.note_repair(report);
    }
    if !is_whole {
        let what =
            "The list of GPUs or of cursors is damaged on disk, so history may be missing; run `gpulore repair`.";
        shared.condition.lock().add_notice(what.into(), true, shared.age_ms());
    }
    match replayed {
        None => {
            let now = shared.options.clock.now();
            let what =
                format!("The journal belongs to another store, so its samples are left out; it is kept as {kept_as}.");
            shared.report_gap(Window::new(now, now), Cause::StoreReplaced, what, false);
        }
        Some(Replayed::Nothing) => {}
        Some(Replayed::Whole) => shared.head.lock().touch(),
        Some(Replayed::Damaged { whole_until }) => {
            report_damaged_journal(&shared, Timestamp(whole_until.unwrap_or(meta.age.wall_ms)), &kept_as);
        }
    }
    // History can be read even if these fail, and both are tried again.
    if shared.limits != meta.limits {
        shared.head.lock().touch();
        let _ = shared.seal(|_| false);
    }
    if is_rejected {
        let _ = shared.write_journal();
    }
    Ok(shared)
}

fn report_damaged_journal(shared: &Shared, whole_until: Timestamp, kept_as: &str) {
    let now = shared.options.clock.now();
    let remedy = if shared.is_read_only() { "run `gpulore repair`".into() } else { format!("it is kept as {kept_as}") };
    let what = format!(
        "The journal was damaged, so samples from {whole_until} up to the last crash may be missing; {remedy}."
    );
    shared.report_gap(Window::new(whole_until.min(now), now), Cause::DamagedJournal, what, true);
}

struct Opening<'a> {
    disk: &'a dyn Disk,
    directory: &'a Path,
    options: &'a Options,
    main: &'a MainFile,
    progress: Option<&'a dyn Fn(Progress)>,
}

impl Opening<'_> {
    /// Also whether all the rows that are kept in memory were readable, and the repair if there was one.
    fn open_main_file(&self) -> Result<(HeadState, bool, Option<RepairReport>)> {
        let mut writer = self.main.writer();
        let may_repair = self.progress.is_some() || matches!(self.options.mode, Mode::Record | Mode::Read);
        let repair = match writer.open().and_then(|()| self.load(&writer)) {
            Ok((state, true)) => return Ok((state, true, None)),
            Ok((_, false)) if self.options.mode == Mode::Append => None,
            Ok((_, false)) => self.repair(&mut writer, Fault::Damaged).ok(),
            // Another program's sound database.
            Err(Fault::Foreign) if writer.pages_are_intact()? => return Err(Fault::Foreign),
            Err(fault @ (Fault::Damaged | Fault::Foreign)) if may_repair => match self.repair(&mut writer, fault) {
                Err(fault) if self.options.mode == Mode::Record && !matches!(fault, Fault::Newer(_)) => {
                    Some(self.begin_anew(&mut writer, fault)?)
                }
                repaired => Some(repaired?),
            },
            Err(fault) => return Err(fault),
        };
        let (state, is_whole) = self.load(&writer)?;
        Ok((state, is_whole, repair))
    }

    fn load(&self, writer: &Writer) -> Result<(HeadState, bool)> {
        HeadState::load(self.main.read()?.rows(), Inventory::new(&self.options.host_name, writer.meta.next_gpu))
    }

    /// Fails with `cause` if nothing of a store is found in the file.
    fn repair(&self, writer: &mut Writer, cause: Fault) -> Result<RepairReport> {
        let salvage = Salvage::new(self.disk, self.main.read().ok(), self.progress.unwrap_or(&|_| {}))?;
        let found = salvage.meta()?;
        let mut meta = found.clone().unwrap_or_else(|| self.made_up(&writer.meta));
        if found.is_none() && self.options.max_bytes.is_none() {
            // The default might remove at once what the lost cap had room for.
            meta.limits.max_bytes = meta.limits.max_bytes.max(2 * self.disk.allocated_bytes(MAIN_FILE));
        }
        // They also hold for a new store, should the repair fail.
        writer.meta.limits = meta.limits;
        meta.set_age(AgeClock::resume(self.options.clock.clone(), meta.saved_age()).now());
        let inventory = Inventory::new(&self.options.host_name, meta.next_gpu);
        let mut rebuilt = Rebuilt::from(&salvage, self.directory, &meta, &inventory)?;
        drop(salvage);
        if found.is_none() {
            if rebuilt.inventory.rows().next().is_none() {
                let path = self.directory.join(MAIN_FILE);
                let remedy = "it was left as it is; restore a backup, or move it away to begin a new history";
                let nothing =
                    Fault::Refused(format!("nothing of a store was found in {}, and {remedy}", path.display()));
                return Err(if self.progress.is_some() { nothing } else { cause });
            }
            let what = "The saved retention and size were lost to damage on disk; give their flags again.";
            rebuilt.lost.push(Loss::unplaced(what.into()));
        }
        if self.options.mode == Mode::Read {
            rebuilt.substitute(writer)
        } else {
            rebuilt.install(writer, self.directory)
        }
    }

    /// A description for a store that has lost its own. It takes the journal's id, so that this is replayed.
    fn made_up(&self, fresh: &Meta) -> Meta {
        let mut meta = fresh.clone();
        let _ = replay_journal(self.disk, |entry| {
            meta.id = entry.store_id;
            Err(Fault::Closed)
        });
        meta
    }

    /// Recording goes on even if nothing can be saved, or there is no room for a repair.
    fn begin_anew(&self, writer: &mut Writer, cause: Fault) -> Result<RepairReport> {
        let why = match cause {
            Fault::Io(error) => {
                format!("it could not be rebuilt ({error}); `gpulore repair` can do that in another directory")
            }
            _ => "nothing of a store was found in it".into(),
        };
        let aside = writer.name_aside()?;
        *writer.meta = self.made_up(&writer.meta);
        writer.replace(&aside, None)?;
        let loss = Loss::unplaced(format!("All earlier history is missing, since {why}."));
        let report = RepairReport { kept_as: Some(self.directory.join(aside)), lost: vec![loss] };
        let event = Loss::unplaced(report.describe()).event(self.options.clock.now());
        writer.commit(|tables, meta| EventRow::new(None, event, meta.age.age_ms).put(tables))?;
        Ok(report)
    }
}
