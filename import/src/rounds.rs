//! Tells GPUs apart by their place in a round, where the rows do not name them.

use std::collections::VecDeque;

use gpulore_model::Timestamp;

use super::spacing::Spacings;

/// nvidia-smi takes up to this long for one GPU, even without persistence mode.
const SLOWEST_ROW_MS: i64 = 500;
/// Rows that are mostly this close together are one round, since no log is that quick.
const INSTANT_MS: i64 = 2;

pub enum Placed<T> {
    At(u32, T),
    /// Its round lacks a row, and nothing says which.
    InShortRound(T),
}

pub struct Rounds<T> {
    size: usize,
    waiting: VecDeque<(Timestamp, T)>,
    last_start: Option<Timestamp>,
    between_rounds: Spacings,
}

impl<T> Rounds<T> {
    pub fn new(size: usize) -> Self {
        Self { size, waiting: VecDeque::new(), last_start: None, between_rounds: Spacings::default() }
    }

    /// Returns the rows whose place is now certain. A round is, once the first row of the next one is there.
    pub fn add(&mut self, at: Timestamp, row: T) -> Vec<Placed<T>> {
        self.waiting.push_back((at, row));
        if self.waiting.len() > self.size { self.take_round() } else { Vec::new() }
    }

    /// The rest. A log that ends in mid-round has that round's first rows.
    pub fn finish(&mut self) -> Vec<Placed<T>> {
        let mut placed = Vec::new();
        while !self.waiting.is_empty() {
            placed.extend(self.take_round());
        }
        placed
    }

    fn take_round(&mut self) -> Vec<Placed<T>> {
        let times = || self.waiting.iter().map(|&(at, _)| at);
        let pauses: Vec<i64> = times().zip(times().skip(1)).map(|(a, b)| (b - a).abs()).collect();
        let usual_ms = || self.between_rounds.quantile(0.5);
        let after_ms = pauses.get(self.size - 1).copied().or_else(usual_ms).unwrap_or(i64::MAX);
        let shortest_ms = pauses.iter().copied().min().filter(|_| pauses.len() > 1).unwrap_or(0);
        let ends_round = |&pause_ms: &i64| pause_ms > after_ms / 2 && pause_ms > 4 * (shortest_ms + 1);
        if let Some(last) = pauses.iter().take(self.size - 1).position(ends_round) {
            return self.waiting.drain(..=last).map(|(_, row)| Placed::InShortRound(row)).collect();
        }
        let start = times().next();
        if let (Some(start), Some(last_start)) = (start, self.last_start) {
            self.between_rounds.add((start - last_start).abs());
        }
        self.last_start = start;
        let round = self.waiting.drain(..self.size.min(self.waiting.len()));
        (0..).zip(round).map(|(place, (_, row))| Placed::At(place, row)).collect()
    }

    /// If the rounds themselves come in bursts, about how many rows one burst has.
    pub fn burst_size(&self) -> Option<u64> {
        let (short_ms, long_ms) = (self.between_rounds.quantile(0.4)?, self.between_rounds.quantile(0.97)?);
        let within_burst_ms = 3 * short_ms.max(INSTANT_MS);
        let bursts = short_ms <= INSTANT_MS || short_ms <= SLOWEST_ROW_MS && long_ms > within_burst_ms;
        let (spacings, pauses) = self.between_rounds.count_over(within_burst_ms.max(long_ms / 2));
        bursts.then(|| ((spacings + 1) as f64 / (pauses + 1) as f64).round() as u64 * self.size as u64)
    }
}
