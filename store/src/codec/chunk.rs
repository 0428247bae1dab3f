//! A chunk is the samples of one series in one hour. This is its form in memory, and the rule by which new ones join them.

use std::ops::Range;
use std::rc::Rc;

use crate::codec::{Sample, integers, to_bytes};
use crate::error::{Fault, Result};

/// When samples are stamped, and their intervals. Series that are read together share one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Timeline {
    pub at: Vec<i64>,
    pub intervals: Vec<i64>,
}

impl Timeline {
    pub fn encode(&self) -> Vec<u8> {
        // The first gap is made up to match the second, so that a grid is one constant.
        let mut gaps: Vec<i64> = self.at.windows(2).map(|pair| pair[1] - pair[0]).collect();
        gaps.insert(0, gaps.first().copied().unwrap_or(0));
        let origin = self.at.first().map_or(0, |first| first - gaps[0]);
        to_bytes(&(origin, integers::encode(&gaps), integers::encode(&self.intervals)))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (origin, gaps, intervals): (i64, &[u8], &[u8]) = postcard::from_bytes(bytes)?;
        let at = integers::accumulate(integers::decode(gaps)?, origin);
        let intervals = integers::decode(intervals)?;
        if at.len() == intervals.len() { Ok(Self { at, intervals }) } else { Err(Fault::Damaged) }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Chunk {
    pub times: Rc<Timeline>,
    pub values: Vec<i64>,
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.values.len()
    }

    #[inline]
    pub fn sample(&self, index: usize) -> Sample {
        Sample { at: self.times.at[index], interval: self.times.intervals[index], value: self.values[index] }
    }

    pub fn get(&self, index: usize) -> Option<Sample> {
        (index < self.len()).then(|| self.sample(index))
    }

    /// How many samples are stamped before `at`.
    pub fn count_before(&self, at: i64) -> usize {
        self.times.at.partition_point(|&own| own < at)
    }

    pub fn between(&self, start: i64, end: i64) -> Range<usize> {
        self.count_before(start)..self.count_before(end.max(start))
    }

    /// The samples in `range` with how long each stands for. `after` is when the sample after the chunk is stamped.
    #[inline]
    pub fn weighted(&self, range: Range<usize>, after: Option<i64>) -> impl Iterator<Item = (Sample, i64)> {
        range.map(move |index| {
            let sample = self.sample(index);
            (sample, sample.stands(self.times.at.get(index + 1).copied().or(after)))
        })
    }

    pub fn append(&mut self, other: Self) {
        if self.values.is_empty() {
            *self = other;
            return;
        }
        let times = Rc::make_mut(&mut self.times);
        times.at.extend(&other.times.at);
        times.intervals.extend(&other.times.intervals);
        self.values.extend(other.values);
    }

    pub fn pick(&self, indices: &[usize]) -> Self {
        let pick = |from: &[i64]| indices.iter().map(|&index| from[index]).collect();
        let times = Timeline { at: pick(&self.times.at), intervals: pick(&self.times.intervals) };
        Self { times: Rc::new(times), values: pick(&self.values) }
    }

    /// The samples to keep, in time order, of the first `stored` (which all stay) and the new ones after them.
    /// `None` if that is all of them as they are.
    ///
    /// A new sample is turned away if an earlier arrival has its stamp, or stands for all the time up to another
    /// on its far side. So it can fill a gap, but never thicken a stretch.
    pub fn admit(&self, stored: usize, neighbours: Neighbours, arrival: Arrival) -> Option<Vec<usize>> {
        let at = &self.times.at;
        let ends_in_a_stretch = |last: Option<Sample>| last.zip(neighbours.after).is_some_and(|(a, b)| a.reaches(b));
        let last_stored = stored.checked_sub(1).map(|last| self.sample(last)).or(neighbours.before);
        if at.is_sorted_by(|a, b| a < b) && !ends_in_a_stretch(last_stored) {
            return None;
        }
        let mut new: Vec<usize> = (stored..self.len()).collect();
        if arrival == Arrival::AnyOrder {
            new.sort_by_key(|&index| at[index]);
        }
        new.dedup_by_key(|index| at[*index]);
        let mut kept: Vec<usize> = (0..stored).collect();
        for stretch in new.chunk_by(|&a, &b| at[a] < at[b]) {
            let (mut merged, mut passed) = (Vec::with_capacity(kept.len() + stretch.len()), 0);
            for &index in stretch {
                while kept.get(passed).is_some_and(|&old| at[old] <= at[index]) {
                    merged.push(kept[passed]);
                    passed += 1;
                }
                let before = passed.checked_sub(1).map(|old| self.sample(kept[old])).or(neighbours.before);
                let after = kept.get(passed).map(|&old| at[old]).or(neighbours.after);
                if !before.is_some_and(|old| old.at == at[index] || after.is_some_and(|next| old.reaches(next))) {
                    merged.push(index);
                }
            }
            merged.extend(&kept[passed..]);
            kept = merged;
        }
        Some(kept)
    }
}

/// The stored samples nearest to an hour, on each side of it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Neighbours {
    pub before: Option<Sample>,
    pub after: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// As observed, so a step back in time is the clock's, and what came before it stays.
    Live,
    /// From files, whose order means nothing.
    AnyOrder,
}
