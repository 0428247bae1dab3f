//! What is known of a stretch of samples without them.
//!
//! How long a sample stands for depends on the next one, so a summary leaves the weight of its last sample out.
//! It is added when the next summary is joined on. So no summary depends on another, and they merge exactly.

use std::ops::Range;

use gpulore_model::Metric;
use serde::{Deserialize, Serialize};

use crate::codec::chunk::Chunk;
use crate::codec::counter::{Growth, growth};
use crate::codec::{Sample, to_bytes};
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Summary {
    pub count: u64,
    pub first_at: i64,
    pub first: i64,
    pub last: Sample,
    pub longest_interval: i64,
    pub min: i64,
    pub max: i64,
    pub max_at: i64,
    pub moments: Moments,
    pub increase: i64,
    pub resets: u64,
}

/// Sums over values that are weighted by milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Moments {
    pub weight: i64,
    pub sum: f64,
    /// Of the distances from the mean.
    pub squares: f64,
}

impl Moments {
    pub fn of(value: i64, weight: i64) -> Self {
        Self { weight, sum: value as f64 * weight as f64, squares: 0.0 }
    }

    pub fn mean(self) -> f64 {
        self.sum / self.weight as f64
    }

    pub fn add(&mut self, other: Self) {
        if self.weight > 0 && other.weight > 0 {
            let (own, others) = (self.weight as f64, other.weight as f64);
            self.squares += (other.mean() - self.mean()).powi(2) * own * others / (own + others);
        }
        self.weight += other.weight;
        self.sum += other.sum;
        self.squares += other.squares;
    }
}

impl Summary {
    pub fn of(chunk: &Chunk, range: Range<usize>, metric: Metric) -> Option<Self> {
        let is_counter = metric.is_counter();
        let (first, last) = (chunk.get(range.clone().next()?)?, chunk.get(range.end - 1)?);
        let (at, intervals, values) =
            (&chunk.times.at[range.clone()], &chunk.times.intervals[range.clone()], &chunk.values[range]);
        let mut summary = Self {
            count: values.len() as u64,
            first_at: first.at,
            first: first.value,
            last,
            longest_interval: last.interval,
            min: first.value,
            max: first.value,
            max_at: first.at,
            moments: Moments::default(),
            increase: 0,
            resets: 0,
        };
        // Distances from the first value stay small where the values are large, as a counter's are.
        let (mut weight, mut sum, mut squares) = (0, 0.0, 0.0);
        for (((&at, &next_at), &interval), (&value, &next)) in
            at.iter().zip(&at[1..]).zip(intervals).zip(values.iter().zip(&values[1..]))
        {
            let stands = Sample { at, interval, value }.stands(Some(next_at));
            weight += stands;
            summary.longest_interval = summary.longest_interval.max(interval);
            if value != first.value {
                let distance = (value - first.value) as f64;
                sum += distance * stands as f64;
                squares += distance * distance * stands as f64;
            }
            summary.min = summary.min.min(next);
            if next > summary.max {
                (summary.max, summary.max_at) = (next, next_at);
            }
            if is_counter {
                summary.grow(growth(metric, value, next, next_at - at));
            }
        }
        let squares = (squares - sum * sum / weight.max(1) as f64).max(0.0);
        Some(Self { moments: Moments { weight, sum: sum + first.value as f64 * weight as f64, squares }, ..summary })
    }

    /// Of a gauge's values, from `first` on with one every interval. It is the same as [`Self::of`], in half the time.
    pub fn of_regular(first: Sample, values: &[i64]) -> Option<Self> {
        let (&last, weighted) = values.split_last()?;
        let at = |index: usize| first.at + index as i64 * first.interval;
        let mut min = last;
        let mut max = last;
        let mut sum = 0.0;
        let mut squares = 0.0;
        for &value in weighted {
            min = min.min(value);
            max = max.max(value);
            let distance = (value - first.value) as f64;
            sum += distance;
            squares += distance * distance;
        }
        let weight = weighted.len() as i64 * first.interval;
        let squares = (squares - sum * sum / weighted.len().max(1) as f64).max(0.0) * first.interval as f64;
        Some(Self {
            count: values.len() as u64,
            first_at: first.at,
            first: first.value,
            last: Sample { at: at(weighted.len()), value: last, ..first },
            longest_interval: first.interval,
            min,
            max,
            max_at: at(values.iter().position(|&value| value == max)?),
            moments: Moments { weight, sum: sum * first.interval as f64 + first.value as f64 * weight as f64, squares },
            increase: 0,
            resets: 0,
        })
    }

    fn grow(&mut self, growth: Growth) {
        self.increase = self.increase.saturating_add(growth.increase);
        self.resets += u64::from(growth.is_reset);
    }

    /// Joins on the samples that come next.
    pub fn extend(&mut self, next: &Self, metric: Metric) {
        self.moments.add(Moments::of(self.last.value, self.last.stands(Some(next.first_at))));
        self.moments.add(next.moments);
        if metric.is_counter() {
            self.grow(growth(metric, self.last.value, next.first, next.first_at - self.last.at));
        }
        self.increase = self.increase.saturating_add(next.increase);
        self.resets += next.resets;
        if next.max > self.max {
            (self.max, self.max_at) = (next.max, next.max_at);
        }
        self.min = self.min.min(next.min);
        self.longest_interval = self.longest_interval.max(next.longest_interval);
        self.count += next.count;
        self.last = next.last;
    }

    /// Its bytes, with times counted from `start`.
    pub fn encode(&self, start: i64, is_counter: bool) -> Vec<u8> {
        let above_min = |value: i64| (value - self.min) as u64;
        let span = self.last.at - self.first_at;
        to_bytes(&Stored {
            count: self.count,
            first_at: (self.first_at - start) as u64,
            span: span as u64,
            unweighted: (span - self.moments.weight) as u64,
            last_interval: self.last.interval as u64,
            longer_interval: (self.longest_interval - self.last.interval) as u64,
            min: self.min,
            spread: (self.max > self.min).then(|| Spread {
                max: above_min(self.max),
                first: above_min(self.first),
                last: above_min(self.last.value),
                max_at: (self.max_at - self.first_at) as u64,
                sum: self.moments.sum,
                squares: self.moments.squares,
                counter: is_counter.then_some((self.increase as u64, self.resets)),
            }),
        })
    }

    pub fn decode(bytes: &[u8], start: i64) -> Result<Self> {
        let stored: Stored = postcard::from_bytes(bytes)?;
        let (min, first_at) = (stored.min, start + stored.first_at as i64);
        let weight = stored.span as i64 - stored.unweighted as i64;
        let spread = stored.spread.unwrap_or(Spread { sum: Moments::of(min, weight).sum, ..Spread::default() });
        let (increase, resets) = spread.counter.unwrap_or_default();
        let interval = stored.last_interval as i64;
        Ok(Self {
            count: stored.count,
            first_at,
            first: min + spread.first as i64,
            last: Sample { at: first_at + stored.span as i64, interval, value: min + spread.last as i64 },
            longest_interval: interval + stored.longer_interval as i64,
            min,
            max: min + spread.max as i64,
            max_at: first_at + spread.max_at as i64,
            moments: Moments { weight, sum: spread.sum, squares: spread.squares },
            increase: increase as i64,
            resets,
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    count: u64,
    first_at: u64,
    span: u64,
    unweighted: u64,
    last_interval: u64,
    longer_interval: u64,
    min: i64,
    spread: Option<Spread>,
}

/// What a constant series does without.
#[derive(Default, Serialize, Deserialize)]
struct Spread {
    max: u64,
    first: u64,
    last: u64,
    max_at: u64,
    sum: f64,
    squares: f64,
    counter: Option<(u64, u64)>,
}

/// From a GPU's first sample to its last, over all its series.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub first_at: i64,
    pub last_at: i64,
    /// The shortest among the newest samples, so that a slow series does not stretch the end.
    pub interval: i64,
}

impl Span {
    pub fn over(spans: impl Iterator<Item = Self> + Clone) -> Option<Self> {
        let last_at = spans.clone().map(|span| span.last_at).max()?;
        let current = spans.clone().filter(|span| span.last_at + 2 * span.interval >= last_at);
        let first_at = spans.map(|span| span.first_at).min()?;
        Some(Self { first_at, last_at, interval: current.map(|span| span.interval).min()? })
    }
}
