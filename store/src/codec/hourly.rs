//! A part that holds bytes for each hour of a day.

use std::ops::Range;

use crate::codec::time::HOURS_PER_DAY;
use crate::codec::varint::take_varint;
use crate::codec::{to_bytes, unpack_frame};
use crate::error::{Fault, Result};

/// In place of the count of hours, which is never 0, where the rest is a zstd frame.
const COMPRESSED: u8 = 0;
/// Far above a day's histograms of any values.
const MOST_BYTES: usize = 1 << 20;

pub(crate) struct Hourly {
    bytes: Vec<u8>,
    places: [Range<u32>; HOURS_PER_DAY as usize],
}

impl Hourly {
    /// From the bytes of each hour, by its number in the day. `None` if all are empty.
    pub fn encode<'a>(hours: impl Iterator<Item = (u8, &'a [u8])>) -> Option<Vec<u8>> {
        let present: Vec<_> = hours.filter(|(_, bytes)| !bytes.is_empty()).collect();
        (!present.is_empty()).then(|| to_bytes(&present))
    }

    /// The same part in fewer bytes if it can be, for one that few questions read.
    pub fn compress(plain: Vec<u8>) -> Vec<u8> {
        match zstd::bulk::compress(&plain, 1) {
            Ok(frame) if frame.len() + 1 < plain.len() => [&[COMPRESSED][..], &frame].concat(),
            _ => plain,
        }
    }

    pub fn decode(mut bytes: Vec<u8>) -> Result<Self> {
        if let [COMPRESSED, frame @ ..] = &bytes[..] {
            bytes = unpack_frame(frame, MOST_BYTES)?;
        }
        let mut places: [Range<u32>; HOURS_PER_DAY as usize] = Default::default();
        let mut rest = &bytes[..];
        for _ in 0..take_varint(&mut rest)? {
            let place = rest.split_off_first().and_then(|&hour| places.get_mut(usize::from(hour)));
            let len = take_varint(&mut rest)? as usize;
            let start = bytes.len() - rest.len();
            rest.split_off(..len).ok_or(Fault::Damaged)?;
            *place.ok_or(Fault::Damaged)? = start as u32..(start + len) as u32;
        }
        Ok(Self { bytes, places })
    }

    /// `hour` counts from the epoch, or from the start of the day.
    #[inline]
    pub fn get(&self, hour: i64) -> Option<&[u8]> {
        let Range { start, end } = self.places[hour.rem_euclid(HOURS_PER_DAY) as usize];
        (start < end).then(|| &self.bytes[start as usize..end as usize])
    }

    /// Each hour that it has, by its number in the day.
    pub fn hours(&self) -> impl Iterator<Item = (u8, &[u8])> {
        (0..HOURS_PER_DAY).filter_map(|hour| Some((hour as u8, self.get(hour)?)))
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity()
    }
}
