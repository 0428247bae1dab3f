//! What a ledger keeps of each process: when it was there, with how much memory, and what it used.

use gpulore_model::Usage;
use serde::{Deserialize, Serialize};

/// Held, busy and idle milliseconds, and millijoules.
pub(crate) type StoredUsage = [Option<u64>; 4];

/// Allocated and unused milliseconds, MiB times milliseconds, and billed milliseconds. The first release of format 2
/// did not have them, so they are stored apart.
pub(crate) type StoredWaste = [Option<u64>; 4];

/// A process's samples within a window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub first_at: i64,
    pub last_at: i64,
    pub memory: Option<Memory>,
}

/// In MiB, over the samples in which it is known.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memory {
    pub min: u32,
    pub max: u32,
    pub last: u32,
    pub max_at: i64,
    pub weight: u64,
    pub sum: u64,
}

impl Presence {
    pub fn of(at: i64, memory_mib: Option<u32>, weight: i64) -> Self {
        let weight = weight as u64;
        let memory = |mib| Memory { min: mib, max: mib, last: mib, max_at: at, weight, sum: u64::from(mib) * weight };
        Self { first_at: at, last_at: at, memory: memory_mib.map(memory) }
    }

    /// Joins on the samples that come next.
    #[inline]
    pub fn extend(&mut self, next: Self) {
        self.last_at = next.last_at;
        match (&mut self.memory, next.memory) {
            (Some(own), Some(next)) => {
                if next.max > own.max {
                    (own.max, own.max_at) = (next.max, next.max_at);
                }
                (own.min, own.last) = (own.min.min(next.min), next.last);
                (own.weight, own.sum) = (own.weight + next.weight, own.sum.saturating_add(next.sum));
            }
            (own, next) => *own = own.or(next),
        }
    }

    pub fn peak_mib(&self) -> Option<u32> {
        self.memory.map(|memory| memory.max)
    }

    /// With all its times moved. They are stored from the hour's start.
    pub fn shifted(self, ms: i64) -> Self {
        let memory = self.memory.map(|memory| Memory { max_at: memory.max_at + ms, ..memory });
        Self { first_at: self.first_at + ms, last_at: self.last_at + ms, memory }
    }
}

pub(crate) fn store_usage(usage: Usage) -> StoredUsage {
    let millijoules = usage.energy_joules.map(|joules| joules * 1000.0);
    [usage.held_ms, usage.busy_ms, usage.idle_ms, millijoules].map(|part| part.map(|part| part.round() as u64))
}

pub(crate) fn store_waste(usage: Usage) -> StoredWaste {
    [usage.allocated_ms, usage.unused_ms, usage.memory_mib_ms, usage.billed_ms]
        .map(|part| part.map(|part| part.round() as u64))
}

/// Without `waste` it is from before allocations were known, when what was held is what is billed.
pub(crate) fn load_usage(stored: StoredUsage, waste: Option<StoredWaste>) -> Usage {
    let [held_ms, busy_ms, idle_ms, millijoules] = stored.map(|part| part.map(|part| part as f64));
    let waste = waste.map(|waste| waste.map(|part| part.map(|part| part as f64)));
    let [allocated_ms, unused_ms, memory_mib_ms, billed_ms] = waste.unwrap_or([None, None, None, held_ms]);
    let energy_joules = millijoules.map(|millijoules| millijoules / 1000.0);
    Usage { held_ms, busy_ms, idle_ms, energy_joules, allocated_ms, unused_ms, memory_mib_ms, billed_ms }
}

/// As it is once it has been stored.
pub(crate) fn rounded(usage: Usage) -> Usage {
    load_usage(store_usage(usage), Some(store_waste(usage)))
}
