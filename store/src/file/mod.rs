//! Bytes on disk: files, checksummed rows and slabs. Nothing here knows what a sample is.

pub(crate) mod carve;
pub(crate) mod database;
pub(crate) mod disk;
pub(crate) mod meta;
pub(crate) mod rows;
pub(crate) mod slabs;

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::error::{Fault, Result};

pub(crate) const PAGE_BYTES: usize = 4096;

/// Runs `work`, in which redb reads pages. It trusts them, so a damaged one can make it panic.
pub(crate) fn distrusting<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static EXPECTED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let in_redb = info.location().is_none_or(|place| !place.file().starts_with("store/"));
            if in_redb && EXPECTED.get() { tracing::debug!("damaged page: {info}") } else { print(info) }
        }));
    });
    let outer = EXPECTED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    EXPECTED.set(outer);
    outcome.unwrap_or(Err(Fault::Damaged))
}

/// `payload` and then a checksum over `place` and `payload`, so that bytes found in the wrong place fail it too.
pub(crate) fn checksummed(place: &[u8], payload: &[u8]) -> Vec<u8> {
    [payload, &checksum(place, payload)].concat()
}

pub(crate) fn verified<'a>(place: &[u8], stored: &'a [u8]) -> Option<&'a [u8]> {
    stored.split_last_chunk().filter(|(payload, sum)| checksum(place, payload) == **sum).map(|(payload, _)| payload)
}

pub(crate) const CHECKSUM_BYTES: usize = 4;

fn checksum(place: &[u8], payload: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(place);
    hasher.update(payload);
    hasher.finalize().to_le_bytes()
}
