//! Which GPUs of a fleet are examined, where the backend has screened them, and in which batches.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpulore_model::{FindingKind, Gpu, GpuId, Screening};

use super::inquiry::Inquiry;

/// Read together, peers included. A day of them takes about 15 MiB.
const BATCH_GPUS: usize = 64;
const MOST_BATCHES: usize = 4;

pub struct Plan<'a> {
    /// Each holds all the chosen GPUs of its hosts.
    pub batches: Vec<Vec<&'a Gpu>>,
    /// The suspects for which there was no room, each with its most urgent sign.
    pub unexamined: BTreeMap<GpuId, FindingKind>,
}

/// A host is examined as soon as one of its GPUs is, since they are read as its peers anyway.
pub fn plan<'a>(inquiry: &'a Inquiry<'a>, screening: &Screening) -> Plan<'a> {
    let mut chosen: HashMap<&str, Vec<&Gpu>> = HashMap::new();
    inquiry.gpus.iter().for_each(|gpu| chosen.entry(&gpu.host).or_default().push(gpu));
    let mut sizes: HashMap<&str, usize> = HashMap::new();
    inquiry.inventory.iter().filter(|gpu| !gpu.is_mig()).for_each(|gpu| *sizes.entry(&gpu.host).or_default() += 1);
    let hosts: HashMap<GpuId, &str> = inquiry.gpus.iter().map(|gpu| (gpu.id, gpu.host.as_str())).collect();
    let in_order: Vec<GpuId> = match &screening.suspects {
        Some(suspects) => suspects.iter().map(|&(gpu, _)| gpu).collect(),
        None => inquiry.gpus.iter().map(|gpu| gpu.id).collect(),
    };
    let mut batches: Vec<Vec<&Gpu>> = Vec::new();
    let mut room = 0;
    for host in in_order.iter().filter_map(|gpu| hosts.get(gpu)) {
        let size = sizes.get(host).copied().unwrap_or_default();
        let Some(gpus) = chosen.remove(host) else { continue };
        let is_full = batches.len() == MOST_BATCHES && screening.suspects.is_some();
        match batches.last_mut().filter(|_| size <= room) {
            Some(batch) => batch.extend(gpus),
            None if is_full => break,
            None => {
                batches.push(gpus);
                room = BATCH_GPUS;
            }
        }
        room = room.saturating_sub(size);
    }
    let examined: HashSet<GpuId> = batches.iter().flatten().map(|gpu| gpu.id).collect();
    let left = screening.suspects.iter().flatten().rev().filter(|(gpu, _)| !examined.contains(gpu));
    Plan { batches, unexamined: left.copied().collect() }
}

/// Why the findings may not be all, if suspects were left `unexamined`.
pub fn why_incomplete(unexamined: &BTreeMap<GpuId, FindingKind>) -> Option<String> {
    let mut counts: BTreeMap<FindingKind, usize> = BTreeMap::new();
    unexamined.values().for_each(|&kind| *counts.entry(kind).or_default() += 1);
    let signs: Vec<String> = counts.iter().map(|(kind, count)| format!("{count} of {}", kind.word())).collect();
    (!signs.is_empty()).then(|| {
        format!(
            "The hosts with the most urgent signs were examined. {} more GPUs show signs that may be harmless ({}); \
             give host to examine one.",
            unexamined.len(),
            signs.join(", ")
        )
    })
}
