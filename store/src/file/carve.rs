//! Finds keys and values in a redb file without redb, by trying every page as a leaf of its tree.
//!
//! This also finds pages that have been freed and not used again, and now and then nonsense. Whoever takes a value has
//! to verify it, and to choose among its versions.

use redb::StorageBackend;

use crate::error::Result;
use crate::file::PAGE_BYTES;
use crate::file::disk::read_past_bad_sectors;
use crate::progress::Progress;

const LEAF: u8 = 1;
/// A leaf with one large value takes several pages. A journal's first entry is the largest.
const LARGEST_LEAF_BYTES: usize = 128 << 20;
/// The type, a byte of padding, and the number of entries.
const LEAF_HEADER_BYTES: usize = 4;

pub(crate) struct CarvedEntry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    /// Where the value lies in the file.
    pub offset: u64,
}

/// `key_bytes` is the width of the keys, if that is fixed.
pub(crate) fn carve(
    file: &dyn StorageBackend,
    key_bytes: Option<usize>,
    progress: &dyn Fn(Progress),
    mut visit: impl FnMut(CarvedEntry),
) -> Result<()> {
    let total = file.len().map_err(redb::StorageError::from)?;
    for start in (0..total).step_by(PAGE_BYTES) {
        progress(Progress { step: "searching", done: start, total });
        let mut leaf = read_padded(file, start, PAGE_BYTES)?;
        let Some(ends) = entry_ends(&leaf, key_bytes) else { continue };
        let count = ends.len() / 2;
        let len = ends[ends.len() - 1];
        if leaf[0] == LEAF && len > PAGE_BYTES && len <= LARGEST_LEAF_BYTES.min((total - start) as usize) {
            leaf = read_padded(file, start, len)?;
        }
        for entry in 0..count {
            let key = leaf.get(ends[entry]..ends[entry + 1]);
            let value = leaf.get(ends[count + entry]..ends[count + entry + 1]);
            if let Some((key, value)) = key.zip(value) {
                visit(CarvedEntry { key, value, offset: start + ends[count + entry] as u64 });
            }
        }
    }
    Ok(())
}

/// Where a leaf's header ends, then each of its keys, then each of its values.
fn entry_ends(page: &[u8], key_bytes: Option<usize>) -> Option<Vec<usize>> {
    let count = usize::from(u16::from_le_bytes([page[2], page[3]]));
    let listed = if key_bytes.is_some() { count } else { 2 * count };
    let header_end = LEAF_HEADER_BYTES + 4 * listed;
    let listed = page.get(LEAF_HEADER_BYTES..header_end).filter(|_| count > 0)?.as_chunks().0;
    let fixed = key_bytes.into_iter().flat_map(|width| (1..=count).map(move |key| header_end + key * width));
    Some(
        [header_end]
            .into_iter()
            .chain(fixed)
            .chain(listed.iter().map(|end| u32::from_le_bytes(*end) as usize))
            .collect(),
    )
}

/// With zeros for whatever lies past the file's end.
pub(crate) fn read_padded(file: &dyn StorageBackend, offset: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let present = file.len().map_err(redb::StorageError::from)?.saturating_sub(offset).min(len as u64);
    read_past_bad_sectors(file, offset, &mut bytes[..present as usize]).map_err(redb::StorageError::from)?;
    Ok(bytes)
}
