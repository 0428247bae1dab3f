//! A chunk of which only the samples that are asked for are decoded. The times of a regular one are never listed.

use std::ops::Range;
use std::rc::Rc;

use crate::codec::Sample;
use crate::codec::chunk::{Chunk, Timeline};
use crate::codec::integers::Integers;
use crate::codec::minutes::Rollup;
use crate::codec::time::Times;
use crate::error::{Fault, Result};

/// When a chunk's samples are stamped, and their intervals.
#[derive(Clone)]
pub(crate) enum Stamps {
    /// One every `interval`, with none missing.
    Regular {
        first_at: i64,
        interval: i64,
        count: usize,
    },
    Listed(Rc<Timeline>),
}

impl Stamps {
    /// From the bytes of a [`Timeline`].
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (origin, gaps, intervals): (i64, &[u8], &[u8]) = postcard::from_bytes(bytes)?;
        let regular = if gaps == intervals { Some(Integers::parse(gaps)?) } else { None };
        match regular.and_then(|gaps| Some((gaps.constant()?, gaps.len()))) {
            Some((interval @ 1.., count)) => Ok(Self::Regular { first_at: origin + interval, interval, count }),
            _ => Ok(Self::Listed(Rc::new(Timeline::decode(bytes)?))),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Regular { count, .. } => *count,
            Self::Listed(times) => times.at.len(),
        }
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        if matches!(self, Self::Listed(_)) { self.len() * 16 } else { 0 }
    }

    /// How many samples are stamped before `at`.
    #[inline]
    pub fn count_before(&self, at: i64) -> usize {
        match *self {
            Self::Regular { first_at, interval, count } => {
                (at.saturating_sub(first_at).max(0).unsigned_abs().div_ceil(interval as u64) as usize).min(count)
            }
            Self::Listed(ref times) => times.at.partition_point(|&own| own < at),
        }
    }

    pub fn within(&self, times: &Times) -> Range<usize> {
        self.count_before(times.start)..self.count_before(times.end.max(times.start))
    }

    #[inline]
    pub fn at(&self, index: usize) -> i64 {
        self.sample(index, 0).at
    }

    /// The sample at `index`, whose value is known.
    #[inline]
    pub fn sample(&self, index: usize, value: i64) -> Sample {
        match *self {
            Self::Regular { first_at, interval, .. } => {
                Sample { at: first_at + index as i64 * interval, interval, value }
            }
            Self::Listed(ref times) => Sample { at: times.at[index], interval: times.intervals[index], value },
        }
    }

    /// How long the samples in `range` stand for. The chunk's last counts as 0, since that depends on the next chunk.
    #[inline]
    pub fn weight(&self, range: Range<usize>) -> i64 {
        let followed = range.start..range.end.min(self.len().saturating_sub(1));
        match self {
            Self::Regular { interval, .. } => followed.len() as i64 * interval,
            Self::Listed(times) => followed.map(|index| self.sample(index, 0).stands(Some(times.at[index + 1]))).sum(),
        }
    }

    pub fn longest_interval(&self, range: Range<usize>) -> i64 {
        match self {
            Self::Regular { interval, .. } => *interval,
            Self::Listed(times) => times.intervals[range].iter().copied().max().unwrap_or(0),
        }
    }

    /// Of `values`, which are those from `first` on, weighted as by [`Self::weight`].
    #[inline]
    pub fn rollup(&self, first: usize, values: &[i64]) -> Rollup {
        let mut rollup = Rollup::EMPTY;
        let mut even = 0;
        if let Self::Regular { interval, count, .. } = *self {
            even = values.len().min(count.saturating_sub(first + 1));
            for &value in &values[..even] {
                rollup.extend(Rollup::of(value, interval));
            }
        }
        for (index, &value) in (first + even..).zip(&values[even..]) {
            rollup.extend(Rollup::of(value, self.weight(index..index + 1)));
        }
        rollup
    }

    pub fn timeline(&self, range: Range<usize>) -> Rc<Timeline> {
        match self {
            Self::Listed(times) if range.len() == times.at.len() => times.clone(),
            Self::Listed(times) => {
                Rc::new(Timeline { at: times.at[range.clone()].to_vec(), intervals: times.intervals[range].to_vec() })
            }
            &Self::Regular { first_at, interval, .. } => Rc::new(Timeline {
                intervals: vec![interval; range.len()],
                at: range.map(|index| first_at + index as i64 * interval).collect(),
            }),
        }
    }
}

/// Every index and range that it is given must lie within its stamps.
pub(crate) struct LazyChunk {
    pub stamps: Stamps,
    pub values: Integers,
}

impl LazyChunk {
    pub fn new(stamps: Stamps, values: Integers) -> Result<Self> {
        if stamps.len() == values.len() { Ok(Self { stamps, values }) } else { Err(Fault::Damaged) }
    }

    pub fn sample(&self, index: usize) -> Result<Sample> {
        let value = self.values.get(index..index + 1)?.pop().ok_or(Fault::Damaged)?;
        Ok(self.stamps.sample(index, value))
    }

    pub fn slice(&self, range: Range<usize>) -> Result<Chunk> {
        Ok(Chunk { values: self.values.get(range.clone())?, times: self.stamps.timeline(range) })
    }

    pub fn within(&self, times: &Times) -> Result<Chunk> {
        self.slice(self.stamps.within(times))
    }
}

impl From<Chunk> for LazyChunk {
    fn from(chunk: Chunk) -> Self {
        Self { stamps: Stamps::Listed(chunk.times), values: chunk.values.into() }
    }
}
