//! A copy of the whole store as one file. It holds no lock, so recording and sealing go on meanwhile.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;

use crate::error::{Fault, Result, StoreError, intact};
use crate::file::database::{commit_to, read_tables};
use crate::file::meta::Meta;
use crate::repair::Rebuilt;
use crate::segment::losses::Loss;
use crate::segment::reader::Segments;
use crate::segment::salvage::Salvage;
use crate::shared::Shared;

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupReport {
    pub bytes: u64,
    /// What damage has kept out of the copy.
    pub lost: Vec<Loss>,
}

pub(crate) fn write_backup(shared: &Shared, out: &mut dyn Write) -> Result<BackupReport, StoreError> {
    // A seal that opens the main file afresh ends the snapshot, and so does a bad sector.
    let copy = build_copy(shared).or_else(|fault| {
        if matches!(fault, Fault::Io(_)) {
            shared.main.recover();
            build_copy(shared)
        } else {
            Err(fault)
        }
    });
    let (mut copy, lost) = copy.map_err(|fault| fault.at(&shared.directory))?;
    io::copy(&mut copy, out)
        .and_then(|bytes| out.flush().map(|()| BackupReport { bytes, lost }))
        .map_err(StoreError::Backup)
}

fn build_copy(shared: &Shared) -> Result<(File, Vec<Loss>)> {
    let mut head = shared.head.lock().state.clone();
    let salvage = Salvage::new(&*shared.disk, intact(shared.main.read())?, &|_| {})?;
    // With an id of its own, since the original's journal must never be taken for the copy's.
    let meta = Meta::new(fastrand::u64(..), shared.limits, shared.age.now());
    let mut copy = Rebuilt::from(&salvage, &shared.directory, &meta, &head.inventory)?;
    drop(salvage);
    if !copy.lost.is_empty() {
        copy.add_events("This store is a backup of one that was damaged.")?;
        shared.suspect(&Fault::Damaged);
    }
    head.inventory = Arc::new(copy.inventory);
    head.end_events(Some(&Segments::new(read_tables(&copy.database)?, head.buffers.clone())));
    commit_to(&copy.database, &mut copy.meta, |tables, meta| {
        head.store(tables, meta, read_tables(&copy.database)?.rows())
    })?;
    copy.database.close()?;
    copy.file.rewind()?;
    // A substitute lacks what the file that it answers for has lost.
    let earlier = shared.repair.lock().clone().filter(|_| shared.is_read_only()).unwrap_or_default();
    Ok((copy.file, [earlier.lost, copy.lost].concat()))
}
