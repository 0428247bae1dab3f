//! How long a gauge spent at each value: exact from -128 to 127, and in 64 buckets per doubling above that.

use std::ops::{Range, RangeInclusive};

use crate::codec::chunk::Chunk;
use crate::codec::common_divisor;
use crate::codec::summary::Summary;
use crate::codec::varint::{put_varint, take_varint};
use crate::error::{Fault, Result};

const EXACT: i64 = 128;
const PER_DOUBLING: usize = 64;
const BUCKETS: usize = 2 * EXACT as usize + 56 * PER_DOUBLING;

#[derive(Clone, Debug, Default)]
pub(crate) struct Histogram {
    /// The lowest bucket that is used.
    first: usize,
    /// Milliseconds in each bucket from there on.
    weights: Vec<i64>,
}

/// Where a percentile lies.
pub(crate) struct Rank {
    pub values: RangeInclusive<i64>,
    /// The weight, within the bucket, that the percentile's value is the first to reach.
    pub weight: i64,
}

#[inline]
fn bucket_of(value: i64) -> usize {
    if value < EXACT {
        return (value + EXACT).max(0) as usize;
    }
    let shift = value.ilog2() as usize - 6;
    EXACT as usize + shift * PER_DOUBLING + (value >> shift) as usize
}

fn values_of(bucket: usize) -> RangeInclusive<i64> {
    let above_zero = bucket as i64 - EXACT;
    if above_zero < EXACT {
        return above_zero..=above_zero;
    }
    let shift = above_zero / PER_DOUBLING as i64 - 1;
    let least = (above_zero - shift * PER_DOUBLING as i64) << shift;
    least..=least + ((1 << shift) - 1)
}

impl Histogram {
    /// The weights of `buckets`, which are not none.
    #[inline]
    fn weights_of(&mut self, buckets: Range<usize>) -> &mut [i64] {
        if buckets.start < self.first || buckets.end > self.first + self.weights.len() {
            self.widen_to(&buckets);
        }
        &mut self.weights[buckets.start - self.first..buckets.end - self.first]
    }

    #[cold]
    fn widen_to(&mut self, buckets: &Range<usize>) {
        let first = if self.weights.is_empty() { buckets.start } else { self.first.min(buckets.start) };
        if !self.weights.is_empty() {
            self.weights.splice(..0, std::iter::repeat_n(0, self.first - first));
        }
        self.first = first;
        self.weights.resize(self.weights.len().max(buckets.end - first), 0);
    }

    #[inline]
    pub fn add(&mut self, value: i64, weight: i64) {
        let bucket = bucket_of(value);
        self.weights_of(bucket..bucket + 1)[0] += weight;
    }

    /// Adds the samples that `summary` is of but the last, as that does.
    pub fn add_chunk(&mut self, chunk: &Chunk, summary: &Summary) {
        let first = bucket_of(summary.min);
        let weights = self.weights_of(first..bucket_of(summary.max) + 1);
        for (sample, stands) in chunk.weighted(0..chunk.len() - 1, None) {
            weights[bucket_of(sample.value) - first] += stands;
        }
    }

    /// The same for samples that all stand for one interval.
    pub fn add_regular(&mut self, values: &[i64], summary: &Summary) {
        let first = bucket_of(summary.min);
        let weights = self.weights_of(first..bucket_of(summary.max) + 1);
        for &value in &values[..values.len() - 1] {
            weights[bucket_of(value) - first] += summary.last.interval;
        }
    }

    pub fn add_histogram(&mut self, other: &Self) {
        if !other.weights.is_empty() {
            let weights = self.weights_of(other.first..other.first + other.weights.len());
            weights.iter_mut().zip(&other.weights).for_each(|(own, other)| *own += other);
        }
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        self.weights.capacity() * size_of::<i64>()
    }

    pub fn encode(&self) -> Vec<u8> {
        let unit = common_divisor(self.weights.iter().copied());
        let (mut bytes, mut next) = (Vec::new(), 0);
        put_varint(&mut bytes, unit as u64);
        for (bucket, weight) in (self.first..).zip(&self.weights).filter(|(_, weight)| **weight > 0) {
            put_varint(&mut bytes, ((weight / unit) as u64) << 1 | u64::from(bucket > next));
            if bucket > next {
                put_varint(&mut bytes, (bucket - next) as u64);
            }
            next = bucket + 1;
        }
        bytes
    }

    pub fn add_encoded(&mut self, mut bytes: &[u8]) -> Result<()> {
        let (unit, mut bucket) = (take_varint(&mut bytes)? as i64, 0);
        while !bytes.is_empty() {
            let token = take_varint(&mut bytes)?;
            if token & 1 == 1 {
                bucket += take_varint(&mut bytes)?.min(BUCKETS as u64) as usize;
            }
            if bucket >= BUCKETS {
                return Err(Fault::Damaged);
            }
            let weight = (token >> 1) as i64 * unit;
            match self.weights.get_mut(bucket.wrapping_sub(self.first)) {
                Some(own) => *own += weight,
                None => self.weights_of(bucket..bucket + 1)[0] += weight,
            }
            bucket += 1;
        }
        Ok(())
    }

    /// The bucket of the least value at or under which `percent` of the time was spent.
    pub fn rank(&self, percent: u64) -> Option<Rank> {
        let mut weight = (self.weights.iter().sum::<i64>() as u64 * percent).div_ceil(100).max(1) as i64;
        for (bucket, &own) in (self.first..).zip(&self.weights) {
            if own >= weight {
                return Some(Rank { values: values_of(bucket), weight });
            }
            weight -= own;
        }
        None
    }
}
