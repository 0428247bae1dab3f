//! The lowest layer: samples in memory, what is summed up from them, and the byte forms of both. Nothing here knows
//! of files.

pub(crate) mod blocks;
pub(crate) mod buffer;
pub(crate) mod chunk;
pub(crate) mod counter;
pub(crate) mod entropy;
pub(crate) mod extras;
pub(crate) mod five_minutes;
pub(crate) mod histogram;
pub(crate) mod hourly;
pub(crate) mod integers;
pub(crate) mod lazy;
pub(crate) mod lists;
pub(crate) mod minutes;
pub(crate) mod owner;
pub(crate) mod presence;
pub(crate) mod summary;
pub(crate) mod time;
pub(crate) mod varint;

use std::cell::RefCell;

use gpulore_model::Timestamp;
use gpulore_model::time::{HOUR_MS, stands_for_ms};
use serde::Serialize;

use crate::error::{Fault, Result};

/// The longest interval that a series may have.
pub(crate) const MAX_INTERVAL_MS: i64 = HOUR_MS;
/// How many hours apart two samples can be stamped while one still stands for the time up to the other.
pub(crate) const REACH_HOURS: i64 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sample {
    pub at: i64,
    pub interval: i64,
    /// In native units.
    pub value: i64,
}

impl Sample {
    /// How long it stands for, given when the next sample is stamped.
    #[inline]
    pub fn stands(self, next: Option<i64>) -> i64 {
        // Most samples are on a grid, and this is the inner loop at a window's edges.
        if next == Some(self.at + self.interval) {
            return self.interval;
        }
        stands_for_ms(Timestamp(self.at), next.map(Timestamp), self.interval)
    }

    /// Whether it stands for all the time up to a sample at `next`.
    pub fn reaches(self, next: i64) -> bool {
        self.stands(Some(next)) == next - self.at
    }
}

/// The postcard form of one of this crate's own types.
pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    // Only a sequence of unknown length can fail, and no stored type has one.
    postcard::to_stdvec(value).unwrap_or_default()
}

/// What a zstd frame holds, which is at most `most_bytes`.
fn unpack_frame(frame: &[u8], most_bytes: usize) -> Result<Vec<u8>> {
    thread_local! {
        // Making one takes longer than reading a chunk.
        static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
    }
    let len = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten().ok_or(Fault::Damaged)?;
    DECOMPRESSOR
        .with_borrow_mut(|zstd| zstd.decompress(frame, most_bytes.min(len as usize)))
        .map_err(|_| Fault::Damaged)
}

fn gcd(mut a: u64, mut b: u64) -> u64 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}

/// The largest number that divides them all, or 1 if all are 0.
pub(crate) fn common_divisor(numbers: impl Iterator<Item = i64>) -> i64 {
    let mut divisor = 0;
    for number in numbers.filter(|&number| number != 0) {
        divisor = gcd(number.unsigned_abs(), divisor);
        if divisor == 1 {
            break;
        }
    }
    divisor.max(1) as i64
}
