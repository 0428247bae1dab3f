//! Which processes pass a filter, and which folded periods cannot have any that do.

use std::collections::HashSet;

use gpulore_model::ProcessFilter;

use crate::codec::owner::{Member, Owner};
use crate::error::Result;
use crate::query::cover::FoldedPeriod;
use crate::segment::label_index::LabelIndex;
use crate::segment::period::DigestPart;
use crate::segment::reader::{QuickMap, Segments};

/// A filter that judges each distinct owner once.
pub(crate) struct Sieve<'a> {
    filter: &'a ProcessFilter,
    passes_all: bool,
    /// The PIDs that the filter names. Any other process is judged by its owner alone.
    pids: HashSet<u32>,
    verdicts: QuickMap<Owner, bool>,
}

impl<'a> Sieve<'a> {
    /// So that a million distinct owners take no more memory than this many.
    const MOST_VERDICTS: usize = 10_000;

    pub fn new(filter: &'a ProcessFilter) -> Self {
        let pids = filter.any_of.iter().chain([filter]).filter_map(|filter| filter.pid).collect();
        Self { filter, passes_all: *filter == ProcessFilter::default(), pids, verdicts: QuickMap::default() }
    }

    pub fn passes_all(&self) -> bool {
        self.passes_all
    }

    pub fn passes(&mut self, Member { key, owner }: &Member) -> bool {
        if self.passes_all || self.filter.pid.is_some_and(|pid| pid != key.0) {
            return self.passes_all;
        }
        if self.verdicts.len() > Self::MOST_VERDICTS {
            self.verdicts.clear();
        }
        let judge = || self.filter.matches(&owner.process(*key));
        if self.pids.contains(&key.0) { judge() } else { *self.verdicts.entry(owner.clone()).or_insert_with(judge) }
    }
}

/// Whether none of a period's folded processes can pass `filter`.
pub(crate) fn rules_out(segments: &Segments, period: &FoldedPeriod, filter: &ProcessFilter) -> Result<bool> {
    let needs_labels = filter.any_of.iter().chain([filter]).any(LabelIndex::can_judge);
    let labels = if needs_labels { period.sums::<LabelIndex>(segments, DigestPart::Labels)? } else { None };
    let pids = period.bounds.least_key.0..=period.bounds.highest_pid;
    let fails = |filter: &ProcessFilter| {
        filter.pid.is_some_and(|pid| !pids.contains(&pid)) || labels.as_ref().is_some_and(|own| own.rules_out(filter))
    };
    Ok(fails(filter) || (!filter.any_of.is_empty() && filter.any_of.iter().all(fails)))
}
