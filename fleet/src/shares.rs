//! Who had how much of each GPU, and the groups that this makes.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use gpulore_model::{GpuId, Grouping, Omitted, Process, ProcessUsage, Usage, UsageGroup, UsageKey, UsageReport};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Holder {
    Nobody,
    Unknown,
    /// It has at least the labels that the groupings need.
    Known(Arc<Process>),
}

pub struct Share {
    pub gpu: GpuId,
    pub holder: Holder,
    pub usage: Usage,
}

impl Share {
    fn key(&self, grouping: Grouping) -> UsageKey {
        match &self.holder {
            Holder::Known(process) => grouping.key(self.gpu, Some(process)),
            Holder::Unknown if grouping.needs_processes() => UsageKey::Unknown,
            _ => grouping.key(self.gpu, None),
        }
    }
}

fn summed<K: Eq + Hash>(shares: Vec<Share>, key: impl Fn(&Share) -> K) -> HashMap<K, Usage> {
    let mut groups: HashMap<K, Usage> = HashMap::new();
    for share in shares {
        *groups.entry(key(&share)).or_default() += share.usage;
    }
    groups
}

pub fn report(shares: Vec<Share>, grouping: Grouping) -> UsageReport {
    let groups = summed(shares, |share| share.key(grouping)).into_iter();
    UsageReport { groups: groups.map(|(key, usage)| UsageGroup { key, usage }).collect(), omitted: Omitted::default() }
}

pub fn by_both(shares: Vec<Share>, groupings: [Grouping; 2]) -> Vec<([UsageKey; 2], Usage)> {
    summed(shares, |share| groupings.map(|grouping| share.key(grouping))).into_iter().collect()
}

pub fn of_processes(shares: Vec<Share>) -> Vec<ProcessUsage> {
    let known = |Share { gpu, holder, usage }| match holder {
        Holder::Known(process) => Some(ProcessUsage { gpu, process, usage }),
        _ => None,
    };
    shares.into_iter().filter_map(known).collect()
}
