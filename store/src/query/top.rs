//! The first few of very many, found by unfolding only the digests whose bounds say that they could be among them.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::query::cover::FoldedPeriod;
use crate::segment::lines::{Halves, Line};
use crate::segment::reader::Segments;

/// Keeps the `limit` items with the lowest keys.
pub(crate) struct Top<K, T> {
    limit: usize,
    pub items: BTreeMap<K, T>,
}

impl<K: Ord, T> Top<K, T> {
    pub fn new(limit: usize) -> Self {
        Self { limit, items: BTreeMap::new() }
    }

    fn has_room_for(&self, key: &K) -> bool {
        self.items.len() < self.limit || self.items.last_key_value().is_some_and(|(last, _)| key < last)
    }

    /// Returns the item that is left out, if one is.
    pub fn offer(&mut self, key: K, item: T) -> Option<T> {
        if !self.has_room_for(&key) {
            return Some(item);
        }
        self.items.insert(key, item);
        if self.items.len() > self.limit { self.items.pop_last().map(|(_, item)| item) } else { None }
    }

    /// Has `add` offer the lines of `folded`, the most promising first, until none that is left could get in.
    /// No line's key may be below its period's `bound`. Returns the periods that stay folded.
    pub fn search(
        &mut self,
        segments: &Segments,
        folded: Vec<FoldedPeriod>,
        halves: Halves,
        bound: impl Fn(&FoldedPeriod) -> K,
        mut add: impl FnMut(&mut Self, u32, Line) -> Result<()>,
    ) -> Result<Vec<FoldedPeriod>> {
        // Numbered, since bounds may be equal.
        let mut numbers = 0_usize..;
        let mut keyed = |period: FoldedPeriod| ((bound(&period), numbers.next()), period);
        let mut waiting: BTreeMap<_, _> = folded.into_iter().map(&mut keyed).collect();
        while let Some(first) = waiting.first_entry().filter(|first| self.has_room_for(&first.key().0)) {
            let period = first.remove();
            let gpu = period.gpu;
            let (lines, finer) = period.unfold(segments, halves)?;
            lines.into_iter().try_for_each(|line| add(self, gpu, line))?;
            waiting.extend(finer.into_iter().map(&mut keyed));
        }
        Ok(waiting.into_values().collect())
    }
}

/// Shows `add` every line of `folded`, but for the periods that `is_done_with` has dealt with as a whole.
pub(crate) fn unfold_all(
    segments: &Segments,
    mut folded: Vec<FoldedPeriod>,
    halves: Halves,
    mut is_done_with: impl FnMut(&FoldedPeriod) -> Result<bool>,
    mut add: impl FnMut(Line) -> Result<()>,
) -> Result<()> {
    while let Some(period) = folded.pop() {
        if !is_done_with(&period)? {
            let (lines, finer) = period.unfold(segments, halves)?;
            lines.into_iter().try_for_each(&mut add)?;
            folded.extend(finer);
        }
    }
    Ok(())
}
