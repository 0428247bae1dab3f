//! Reads usage by one grouping or two, and puts the groups in order.
//!
//! A history groups by GPU and by owner. Days, weeks and hosts are made here, by cutting the window and the GPUs into
//! slices that are read one by one. The slices do not overlap, so the groups add up to the whole.

use std::collections::{BTreeMap, HashMap};

use gpulore_model::time::HOUR_MS;
use gpulore_model::{Gpu, GpuId, Grouping, Omitted, ProcessKind, TopK, Usage, UsageKey, Window};
use indexmap::IndexMap;

use crate::context::Context;
use crate::error::Error;
use crate::jobs::{JobIds, in_log};
use crate::period::Period;

/// Each is a read of its own.
const MOST_SLICES: usize = 1000;
/// They are all held in memory.
const MOST_GROUPS: usize = 200_000;

/// The order of its variants is that of groups which are otherwise equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Key {
    Gpu(GpuId),
    /// An allocation has no PID.
    Process {
        gpu: GpuId,
        pid: Option<u32>,
        incarnation: u64,
        label: String,
    },
    Named(String),
    Unknown,
    Nobody,
    /// The sum past the limit.
    Other,
}

/// The second key is `None` without a second grouping.
type Keys = (Key, Option<Key>);

pub(crate) struct Breakdown {
    groups: IndexMap<Keys, Usage>,
    /// What the history has summed by itself, by its first key where that is not the one which was cut.
    omitted: IndexMap<Option<Key>, Omitted>,
}

/// How the groups of one grouping are ordered and cut.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    /// `None` for the order of their keys, which for days and weeks is that of time.
    pub rank: Option<&'a dyn Fn(&Usage) -> f64>,
    pub limit: usize,
}

/// Some GPUs in some of the window.
#[derive(Clone)]
struct Slice<'a> {
    gpus: Vec<&'a Gpu>,
    window: Window,
    /// For each grouping, the key that all of the slice has.
    keys: [Option<Key>; 2],
}

pub(crate) fn is_of_time(grouping: Grouping) -> bool {
    matches!(grouping, Grouping::Day | Grouping::Week)
}

pub(crate) fn sum(usages: impl IntoIterator<Item = Usage>) -> Usage {
    usages.into_iter().fold(Usage::default(), |mut sum, usage| {
        sum += usage;
        sum
    })
}

impl Breakdown {
    /// `groupings` are one or two. `top` says which of the last one's groups will be shown.
    pub fn read(context: &Context, period: &Period, groupings: &[Grouping], top: TopK) -> Result<Self, Error> {
        let of_owners: Vec<Grouping> = groupings.iter().copied().filter(|own| own.needs_processes()).collect();
        let physical = period.physical();
        let by_id = period.by_id();
        let ids = JobIds::since(context, &period.inventory, period.window.start);
        let mut breakdown = Self { groups: IndexMap::new(), omitted: IndexMap::new() };
        for slice in slices(context, period, &physical, groupings)? {
            let gpus: Vec<GpuId> = slice.gpus.iter().map(|gpu| gpu.id).collect();
            let querier = context.querier()?;
            let found: Vec<(Vec<UsageKey>, Usage)> = if let [first, second] = of_owners[..] {
                let pairs = querier.usage_by_both(&gpus, slice.window, [first, second])?;
                pairs.into_iter().map(|(keys, usage)| (keys.into(), usage)).collect()
            } else {
                let grouping = of_owners.first().copied().unwrap_or(Grouping::Gpu);
                // A group that lies in several slices may be outside the top of each, and in that of the whole.
                let top = Some(top).filter(|_| of_owners.last() == groupings.last() && grouping != Grouping::Job);
                let report = querier.usage(&gpus, slice.window, grouping, top)?;
                if report.omitted.groups > 0 {
                    let omitted = breakdown.omitted.entry(slice.keys[0].clone()).or_default();
                    omitted.groups += report.omitted.groups;
                    omitted.usage += report.omitted.usage;
                }
                report.groups.into_iter().map(|group| (vec![group.key], group.usage)).collect()
            };
            let log = slice.gpus.first().filter(|gpu| gpu.imported).map(|gpu| gpu.host.as_str());
            for (found, usage) in found {
                if usage == Usage::default() && groupings.iter().copied().any(is_of_time) {
                    continue;
                }
                let key = |level: usize| match &slice.keys[level] {
                    Some(key) => Ok(key.clone()),
                    None => key_of(&found[level.min(found.len() - 1)], groupings[level], &by_id, &ids, log),
                };
                let keys = (key(0)?, (groupings.len() > 1).then(|| key(1)).transpose()?);
                *breakdown.groups.entry(keys).or_default() += usage;
            }
            if breakdown.groups.len() > MOST_GROUPS {
                let remedy = "ask about a shorter window, or group by user";
                return Err(Error::bad_argument(format!("there are over {MOST_GROUPS} groups; {remedy}")));
            }
        }
        Ok(breakdown)
    }

    /// Before any limit.
    pub fn count(&self) -> usize {
        self.groups.len() + self.omitted.values().map(|omitted| omitted.groups).sum::<usize>()
    }

    pub fn total(&self) -> Usage {
        sum(self.groups.values().copied().chain(self.omitted.values().map(|omitted| omitted.usage)))
    }

    /// Each first key's groups lie together. What is past a limit has the key [`Key::Other`].
    pub fn into_rows(self, first: Order, then: Option<Order>) -> Vec<(Keys, Usage)> {
        let Self { groups, mut omitted } = self;
        let mut by_first: IndexMap<Key, Vec<(Key, Usage)>> = IndexMap::new();
        for ((key, then_key), usage) in groups {
            by_first.entry(key).or_default().push((then_key.unwrap_or(Key::Nobody), usage));
        }
        let mut omitted_in = |key: Option<&Key>| omitted.swap_remove(&key.cloned()).map(|own| (Key::Other, own.usage));
        for (key, parts) in &mut by_first {
            parts.extend(omitted_in(Some(key)));
        }
        let totals = by_first.iter().map(|(key, parts)| (key.clone(), sum(parts.iter().map(|(_, usage)| *usage))));
        let firsts = first.apply(totals.chain(omitted_in(None)));
        let Some(then) = then else { return firsts.into_iter().map(|(key, usage)| ((key, None), usage)).collect() };
        let mut rows = Vec::new();
        for (key, _) in firsts {
            // `Other` comes last, and takes all that are left.
            let parts = match by_first.swap_remove(&key) {
                Some(parts) => parts,
                None => std::mem::take(&mut by_first).into_values().flatten().collect(),
            };
            rows.extend(then.apply(parts).into_iter().map(|(then_key, usage)| ((key.clone(), Some(then_key)), usage)));
        }
        rows
    }
}

impl Order<'_> {
    fn apply(self, groups: impl IntoIterator<Item = (Key, Usage)>) -> Vec<(Key, Usage)> {
        let mut by_key: BTreeMap<Key, Usage> = BTreeMap::new();
        for (key, usage) in groups {
            *by_key.entry(key).or_default() += usage;
        }
        let summed = by_key.remove(&Key::Other);
        let mut groups = Vec::from_iter(by_key);
        if let Some(rank) = self.rank {
            let allocated = |usage: &Usage| usage.allocated_ms.unwrap_or_default();
            groups.sort_by(|(_, a), (_, b)| rank(b).total_cmp(&rank(a)).then(allocated(b).total_cmp(&allocated(a))));
        }
        let rest = groups.split_off(self.limit.min(groups.len()));
        let rest: Vec<Usage> = rest.into_iter().map(|(_, usage)| usage).chain(summed).collect();
        groups.extend((!rest.is_empty()).then(|| (Key::Other, sum(rest))));
        groups
    }
}

fn key_of(
    found: &UsageKey,
    grouping: Grouping,
    gpus: &HashMap<GpuId, &Gpu>,
    ids: &JobIds,
    log: Option<&str>,
) -> Result<Key, Error> {
    Ok(match found {
        UsageKey::Nobody => Key::Nobody,
        UsageKey::Unknown => Key::Unknown,
        UsageKey::Named(name) => Key::Named(name.clone()),
        UsageKey::Job(job) => Key::Named(ids.of(&in_log(job.clone(), log))?),
        UsageKey::Gpu(id) if grouping == Grouping::Host => {
            gpus.get(id).map_or(Key::Unknown, |gpu| Key::Named(gpu.host.clone()))
        }
        UsageKey::Gpu(id) => Key::Gpu(*id),
        UsageKey::Process(gpu, process) => Key::Process {
            gpu: *gpu,
            pid: (process.kind != ProcessKind::Allocation).then_some(process.pid),
            incarnation: process.incarnation,
            label: process.label(),
        },
    })
}

fn slices<'a>(
    context: &Context,
    period: &Period,
    gpus: &'a [Gpu],
    groupings: &[Grouping],
) -> Result<Vec<Slice<'a>>, Error> {
    let has_owners = groupings.iter().any(|grouping| grouping.needs_processes());
    let mut slices = vec![Slice { gpus: gpus.iter().collect(), window: period.window, keys: [None, None] }];
    for (level, &grouping) in groupings.iter().enumerate() {
        let mut finer = Vec::new();
        for slice in slices {
            let with = |key: Option<Key>, gpus: Vec<&'a Gpu>, window: Window| {
                let mut keys = slice.keys.clone();
                keys[level] = key;
                Slice { gpus, window, keys }
            };
            let split = |key: fn(&Gpu) -> Option<Key>| {
                let mut parts: BTreeMap<Option<Key>, Vec<&'a Gpu>> = BTreeMap::new();
                slice.gpus.iter().for_each(|gpu| parts.entry(key(gpu)).or_default().push(gpu));
                parts
            };
            let of_gpus = |(key, gpus)| with(key, gpus, slice.window);
            match grouping {
                Grouping::Day | Grouping::Week => {
                    let parts = parts_of_time(context, period, slice.window, grouping)?.into_iter();
                    finer.extend(parts.map(|(name, window)| with(Some(Key::Named(name)), slice.gpus.clone(), window)));
                }
                Grouping::Gpu if has_owners => {
                    finer.extend(split(|gpu| Some(Key::Gpu(gpu.id))).into_iter().map(of_gpus))
                }
                Grouping::Host if has_owners => {
                    finer.extend(split(|gpu| Some(Key::Named(gpu.host.clone()))).into_iter().map(of_gpus));
                }
                // Two logs' jobs may have one key.
                Grouping::Job => {
                    let logs = split(|gpu| gpu.imported.then(|| Key::Named(gpu.host.clone())));
                    finer.extend(logs.into_values().map(|gpus| with(None, gpus, slice.window)));
                }
                _ => finer.push(slice),
            }
            if finer.len() > MOST_SLICES {
                let remedy = "ask about a shorter window or fewer GPUs, or group by week";
                return Err(Error::bad_argument(format!("that is over {MOST_SLICES} days, weeks or GPUs; {remedy}")));
            }
        }
        slices = finer;
    }
    Ok(slices)
}

/// The local days or weeks of `window` that may have samples, with their names.
fn parts_of_time(
    context: &Context,
    period: &Period,
    window: Window,
    grouping: Grouping,
) -> Result<Vec<(String, Window)>, Error> {
    let calendar = context.calendar();
    let recorded = period.gpus.iter().filter_map(|gpu| gpu.recorded).reduce(Window::union);
    // A list of processes stands for a while after the last sample.
    let has_samples = |(_, part): &(String, Window)| {
        context.capabilities.of_other_machines
            || recorded.is_some_and(|all| all.start < part.end && part.start < all.end + HOUR_MS)
    };
    let parts = if grouping == Grouping::Day { calendar.days(window) } else { calendar.weeks(window) };
    let mut parts: Vec<_> = parts.filter(has_samples).take(MOST_SLICES + 1).collect();
    // Where midnight lies within an hour of which only the summary is left, both days would be given all of that hour.
    for place in 1..parts.len() {
        let midnight = parts[place].1.start;
        if midnight != midnight.floor(HOUR_MS) && period.is_summarized(context.querier()?, midnight)? {
            let moved = midnight.floor(HOUR_MS).max(parts[place - 1].1.start);
            parts[place - 1].1.end = moved;
            parts[place].1.start = moved;
        }
    }
    Ok(parts)
}
