//! Tells GPUs apart by their place in a round, where the rows do not name them.
//!
//! Order decides. nvidia-smi can stall in mid-round, so a pause alone does not end one. A round is short of a row only
//! if the pauses after it stay shifted too.

use std::collections::VecDeque;

use gpulore_model::Timestamp;

/// How many rounds ahead are looked at.
const LOOKAHEAD: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    OneGpu,
    /// Each round has a date or a header above it.
    Blocks {
        size: usize,
    },
    /// `least_pause_ms` is `None` where the times do not show the rounds.
    Rounds {
        size: usize,
        least_pause_ms: Option<i64>,
    },
}

pub enum Placed<T> {
    At(u32, T),
    /// Its round has too few or too many rows, and nothing says whose they are.
    Unsure(T),
}

pub struct Rounds<T> {
    placement: Placement,
    waiting: VecDeque<(Option<Timestamp>, T)>,
    /// Whether the present block has already had too many rows.
    is_overfull: bool,
}

impl<T> Rounds<T> {
    pub fn new(placement: Placement) -> Self {
        Self { placement, waiting: VecDeque::new(), is_overfull: false }
    }

    /// Returns the rows whose place is now certain.
    pub fn add(&mut self, at: Option<Timestamp>, row: T) -> Vec<Placed<T>> {
        self.waiting.push_back((at, row));
        match self.placement {
            Placement::OneGpu => self.place(1),
            Placement::Blocks { size } if self.is_overfull || self.waiting.len() > size => {
                self.is_overfull = true;
                self.give_up(self.waiting.len())
            }
            Placement::Rounds { size, least_pause_ms } if self.waiting.len() > LOOKAHEAD * size => {
                self.take_round(size, least_pause_ms)
            }
            _ => Vec::new(),
        }
    }

    /// At a header or a date, or with `is_last` at the file's end. A log that stops in mid-round has its first rows.
    pub fn end_block(&mut self, is_last: bool) -> Vec<Placed<T>> {
        self.is_overfull = false;
        let mut placed = Vec::new();
        while !self.waiting.is_empty() {
            placed.extend(match self.placement {
                Placement::Rounds { size, least_pause_ms } if is_last || self.waiting.len() >= size => {
                    self.take_round(size, least_pause_ms)
                }
                Placement::Blocks { size } if is_last || self.waiting.len() == size => self.place(size),
                _ => self.give_up(self.waiting.len()),
            });
        }
        placed
    }

    fn take_round(&mut self, size: usize, least_pause_ms: Option<i64>) -> Vec<Placed<T>> {
        let pause_before = |position: usize| {
            let apart_ms = || Some((self.waiting.get(position)?.0? - self.waiting.get(position - 1)?.0?).abs());
            least_pause_ms.is_some_and(|least_ms| position == self.waiting.len() || apart_ms() >= Some(least_ms))
        };
        let pauses_from =
            |first: usize| (first..=self.waiting.len()).step_by(size).filter(|at| pause_before(*at)).count();
        let is_short = |length: &usize| pause_before(*length) && pauses_from(*length) > pauses_from(size);
        match (1..size.min(self.waiting.len())).find(is_short).filter(|_| !pause_before(size)) {
            Some(length) => self.give_up(length),
            None => self.place(size),
        }
    }

    fn place(&mut self, count: usize) -> Vec<Placed<T>> {
        let round = self.waiting.drain(..count.min(self.waiting.len()));
        (0..).zip(round).map(|(place, (_, row))| Placed::At(place, row)).collect()
    }

    fn give_up(&mut self, count: usize) -> Vec<Placed<T>> {
        self.waiting.drain(..count).map(|(_, row)| Placed::Unsure(row)).collect()
    }
}
