//! Byte strings of any length, packed end to end into values that fill one page each.
//!
//! redb rounds a large value up to a power of two, and leaves pages half empty between values of mixed sizes. A commit's
//! last slab is seldom full, so the next commit's samples begin with one that is just short enough to share its page.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::codec::to_bytes;
use crate::error::{Fault, Result, intact};
use crate::file::rows::{Rows, Table, WriteTables};
use crate::file::{CHECKSUM_BYTES, checksummed, verified};

/// A 4 KiB page, less redb's 12 bytes, the 9 of the key and the 2 of the count of live bytes.
const SLAB_BYTES: u64 = 4073;
const LIVE_COUNT_BYTES: usize = 2;
/// Set in the count of a slab that lacks its first bytes, and not its last.
const STARTS_LATE: u16 = 1 << 15;
/// What a second slab in a page takes besides its bytes: its key, its count, and where redb finds it.
const SECOND_SLAB_BYTES: u64 = 19;
pub(crate) const HEADER_TAG: u16 = 13 << 8;
/// How a header begins. The length of its part follows, in 16 bits.
const HEADER_MARK: [u8; 4] = *b"\xb7glh";

/// The stream, the commit and the slab's number.
pub(crate) type SlabKey = [u8; 9];
/// Each with its tag.
pub(crate) type Parts = Vec<(u16, Vec<u8>)>;

/// The key of what may be a slab. Only the checksums of its parts can tell.
pub(crate) fn as_slab(key: &[u8], value: &[u8]) -> Option<SlabKey> {
    let fits = (1..=SLAB_BYTES as usize).contains(&value.len().checked_sub(LIVE_COUNT_BYTES)?);
    key.try_into().ok().filter(|key: &SlabKey| fits && key[0] <= Stream::Others as u8)
}

/// What a header says of its bundle, and the tags and lengths of the parts after it.
type HeaderContents<'a> = (&'a [u8], Vec<(u16, u32)>);

pub(crate) fn header_contents(part: &[u8]) -> Option<HeaderContents<'_>> {
    postcard::from_bytes(part.strip_prefix(&HEADER_MARK)?.get(size_of::<u16>()..)?).ok()
}

/// Bytes that are freed at about the same time share slabs.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Stream {
    #[default]
    Raw,
    Summaries,
    Minutes,
    Ledgers,
    Curves,
    Others,
}

/// Tagged parts that lie one after another in a stream, each with its own checksum.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Bundle {
    commit: u32,
    stream: Stream,
    offset: u64,
    /// Each part's tag and length, checksum included.
    parts: Vec<(u16, u32)>,
}

impl Bundle {
    /// The bundles that begin with a header in these slabs of `stream`, each with what its header says.
    pub fn find_by_headers<'k>(
        rows: &dyn Rows,
        stream: Stream,
        slabs: impl Iterator<Item = &'k SlabKey>,
    ) -> Result<Vec<(Vec<u8>, Self)>> {
        let mut found = Vec::new();
        for &[_, a, b, c, d, number @ ..] in slabs.filter(|key| key[0] == stream as u8) {
            let commit = u32::from_be_bytes([a, b, c, d]);
            let slab = u64::from(u32::from_be_bytes(number));
            let bundle_at = |offset, parts| Self { commit, stream, offset, parts };
            // A mark and its length may straddle two slabs.
            let mut bytes = Vec::new();
            for slab in [slab, slab + 1] {
                let key = bundle_at(0, Vec::new()).key(slab);
                rows.with_value(Table::Slabs, &key, &mut |value| {
                    let (skipped, data) = contents_of(value);
                    bytes.extend(std::iter::repeat_n(&0, skipped).chain(data));
                })?;
            }
            for (at, start) in bytes.windows(HEADER_MARK.len() + size_of::<u16>()).enumerate().take(SLAB_BYTES as usize)
            {
                let Some(&[low, high]) = start.strip_prefix(&HEADER_MARK) else { continue };
                let mut bundle = bundle_at(
                    slab * SLAB_BYTES + at as u64,
                    vec![(HEADER_TAG, u16::from_le_bytes([low, high]).into())],
                );
                if let Some((about, parts)) =
                    intact(bundle.read(rows, HEADER_TAG))?.as_deref().and_then(header_contents)
                {
                    bundle.parts.extend(parts);
                    found.push((about.to_vec(), bundle));
                }
            }
        }
        Ok(found)
    }

    /// 0 if it is empty.
    pub fn commit(&self) -> u32 {
        self.commit
    }

    pub fn is_in(&self, stream: Stream) -> bool {
        self.stream as u8 == stream as u8
    }

    pub fn tags(&self) -> impl Iterator<Item = u16> {
        self.parts.iter().map(|part| part.0)
    }

    pub fn has(&self, tag: u16) -> bool {
        self.tags().any(|own| own == tag)
    }

    pub fn len(&self) -> u64 {
        self.parts.iter().map(|part| u64::from(part.1)).sum()
    }

    /// Where in the stream a part lies, its checksum included.
    pub fn find(&self, tag: u16) -> Result<Range<u64>> {
        let index = self.tags().position(|own| own == tag).ok_or(Fault::Damaged)?;
        let start = self.offset + self.parts[..index].iter().map(|part| u64::from(part.1)).sum::<u64>();
        Ok(start..start + u64::from(self.parts[index].1))
    }

    /// A part that should be there.
    pub fn read(&self, rows: &dyn Rows, tag: u16) -> Result<Vec<u8>> {
        let part = self.find(tag)?;
        let mut bytes = self.fetch(rows, &part)?;
        let len = verified(&self.place(part.start), &bytes).ok_or(Fault::Damaged)?.len();
        bytes.truncate(len);
        Ok(bytes)
    }

    /// Shows `visit` two neighbouring parts, for the price of one search.
    pub fn read_pair<T>(
        &self,
        rows: &dyn Rows,
        tags: [u16; 2],
        visit: impl FnOnce(&[u8], &[u8]) -> Result<T>,
    ) -> Result<T> {
        let (a, b) = (self.find(tags[0])?, self.find(tags[1])?);
        let both = a.start.min(b.start)..a.end.max(b.end);
        let bytes = self.fetch(rows, &both)?;
        let check = |part: Range<u64>| {
            let stored = &bytes[(part.start - both.start) as usize..(part.end - both.start) as usize];
            verified(&self.place(part.start), stored).ok_or(Fault::Damaged)
        };
        visit(check(a)?, check(b)?)
    }

    fn fetch(&self, rows: &dyn Rows, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        for (slab, within) in slabs_of(range.start, range.end - range.start) {
            let mut whole = false;
            rows.with_value(Table::Slabs, &self.key(slab), &mut |value| {
                let (skipped, data) = contents_of(value);
                let piece = within.start.checked_sub(skipped).and_then(|start| data.get(start..start + within.len()));
                whole = piece.map(|piece| bytes.extend_from_slice(piece)).is_some();
            })?;
            if !whole {
                return Err(Fault::Damaged);
            }
        }
        Ok(bytes)
    }

    /// Gives its bytes back, and removes each slab that nothing else lives in.
    pub fn free(&self, tables: &mut WriteTables) -> Result<()> {
        for (slab, within) in slabs_of(self.offset, self.len()) {
            let (key, mut value) = (self.key(slab), Vec::new());
            tables.with_value(Table::Slabs, &key, &mut |stored| value = stored.to_vec())?;
            let Some(live) = value.first_chunk_mut() else { continue };
            let flag = u16::from_le_bytes(*live) & STARTS_LATE;
            let left = (u16::from_le_bytes(*live) - flag).saturating_sub(within.len() as u16);
            *live = (left | flag).to_le_bytes();
            if left == 0 {
                tables.remove(Table::Slabs, &key)?;
            } else {
                tables.put_bare(Table::Slabs, &key, &value)?;
            }
        }
        Ok(())
    }

    fn key(&self, slab: u64) -> SlabKey {
        let mut key = [self.stream as u8; 9];
        key[1..5].copy_from_slice(&self.commit.to_be_bytes());
        key[5..].copy_from_slice(&(slab as u32).to_be_bytes());
        key
    }

    fn place(&self, offset: u64) -> [u8; 13] {
        let mut place = [0; 13];
        place[..5].copy_from_slice(&self.key(0)[..5]);
        place[5..].copy_from_slice(&offset.to_be_bytes());
        place
    }
}

/// How many of its first bytes a slab lacks, and those that it has.
fn contents_of(value: &[u8]) -> (usize, &[u8]) {
    let Some((&live, data)) = value.split_first_chunk() else { return (0, &[]) };
    let starts_late = u16::from_le_bytes(live) & STARTS_LATE != 0;
    (if starts_late { (SLAB_BYTES as usize).saturating_sub(data.len()) } else { 0 }, data)
}

/// Each slab that holds some of the `len` bytes at `start`, and where in it.
fn slabs_of(start: u64, len: u64) -> impl Iterator<Item = (u64, Range<usize>)> {
    let end = start + len;
    let slabs = if len == 0 { 0..0 } else { start / SLAB_BYTES..end.div_ceil(SLAB_BYTES) };
    slabs.map(move |slab| {
        let base = slab * SLAB_BYTES;
        (slab, start.saturating_sub(base) as usize..(end - base).min(SLAB_BYTES) as usize)
    })
}

/// Appends to the streams of one commit. Nothing that it appends may be freed in the same commit.
pub(crate) struct Packer {
    commit: u32,
    /// For each stream, its length and the bytes of its last, unfilled slab.
    tails: [(u64, Vec<u8>); 6],
}

impl Packer {
    pub fn new(commit: u32) -> Self {
        Self { commit, tails: Default::default() }
    }

    pub fn pack(&mut self, tables: &mut WriteTables, stream: Stream, parts: &[(u16, Vec<u8>)]) -> Result<Bundle> {
        if parts.is_empty() {
            return Ok(Bundle::default());
        }
        let (len, tail) = &mut self.tails[stream as usize];
        let mut bundle = Bundle { commit: self.commit, stream, offset: *len, parts: Vec::new() };
        let mut skipped = 0;
        if matches!(stream, Stream::Raw) && *len == 0 {
            let taken = length_before(tables.rows(), &bundle.key(0))?.map_or(0, |before| before + SECOND_SLAB_BYTES);
            let own: u64 = parts.iter().map(|(_, payload)| payload.len() as u64).sum();
            // Only a slab that is filled to its end can start late.
            if taken < SLAB_BYTES && taken + own >= SLAB_BYTES {
                *len = taken;
                bundle.offset = taken;
                skipped = taken as usize;
                tail.resize(skipped, 0);
            }
        }
        for (tag, payload) in parts {
            tail.extend(checksummed(&bundle.place(*len), payload));
            bundle.parts.push((*tag, (payload.len() + CHECKSUM_BYTES) as u32));
            *len += (payload.len() + CHECKSUM_BYTES) as u64;
        }
        let full = tail.chunks_exact(SLAB_BYTES as usize);
        let rest = full.remainder().to_vec();
        for (slab, data) in (bundle.offset / SLAB_BYTES..).zip(full) {
            let skipped = std::mem::take(&mut skipped);
            put_slab(tables, &bundle.key(slab), &data[skipped..], skipped > 0)?;
        }
        *tail = rest;
        Ok(bundle)
    }

    /// Packs a header before the parts, so that [`Bundle::find_by_headers`] finds them and `about`.
    pub fn pack_with_header(
        &mut self,
        tables: &mut WriteTables,
        stream: Stream,
        about: &[u8],
        mut parts: Parts,
    ) -> Result<Bundle> {
        if !parts.is_empty() {
            let lengths: Vec<_> =
                parts.iter().map(|(tag, bytes)| (*tag, (bytes.len() + CHECKSUM_BYTES) as u32)).collect();
            let contents = to_bytes(&(about, lengths));
            let len = (HEADER_MARK.len() + size_of::<u16>() + contents.len() + CHECKSUM_BYTES) as u16;
            parts.insert(0, (HEADER_TAG, [&HEADER_MARK[..], &len.to_le_bytes(), &contents].concat()));
        }
        self.pack(tables, stream, &parts)
    }

    /// Writes the unfilled slabs, after which all that was packed can be read.
    pub fn settle(&self, tables: &mut WriteTables) -> Result<()> {
        for stream in [Stream::Raw, Stream::Summaries, Stream::Minutes, Stream::Ledgers, Stream::Curves, Stream::Others]
        {
            let (len, tail) = &self.tails[stream as usize];
            if !tail.is_empty() {
                put_slab(
                    tables,
                    &Bundle { commit: self.commit, stream, ..Bundle::default() }.key(len / SLAB_BYTES),
                    tail,
                    false,
                )?;
            }
        }
        Ok(())
    }
}

/// How many bytes the slab before `key` holds.
fn length_before(rows: &dyn Rows, key: &SlabKey) -> Result<Option<u64>> {
    let mut length = None;
    if let [Some(before), _] = rows.around(Table::Slabs, key)? {
        rows.with_value(Table::Slabs, &before.key, &mut |value| length = Some(contents_of(value).1.len() as u64))?;
    }
    Ok(length)
}

fn put_slab(tables: &mut WriteTables, key: &[u8], data: &[u8], starts_late: bool) -> Result<()> {
    let live = data.len() as u16 | if starts_late { STARTS_LATE } else { 0 };
    tables.put_bare(Table::Slabs, key, &[&live.to_le_bytes(), data].concat())
}
