//! Who was on a GPU within one hour, and each one's share of its time and energy.
//!
//! Sealing stores this for every whole hour. A question works it out only for its edges and the open hours.

use std::collections::HashMap;
use std::rc::Rc;

use gpulore_model::{GpuId, Metric, SeriesId, Usage};
use serde::Serialize;

use super::pieces::{Times, overlap};
use super::view::{Use, View, process_counts};
use crate::error::{Fault, Result};
use crate::schema::StoredUsage;
use crate::series::counter::growth;
use crate::series::integers::{take_is_some, take_varint, unzigzag};
use crate::series::lists::{ListRow, Lists, Member};
use crate::series::{Sample, hour_of};

/// A process's samples within a window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Stay {
    pub first_at: i64,
    pub last_at: i64,
    pub memory: Option<Memory>,
}

/// In MiB, over the samples in which it is known.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Memory {
    pub min: u32,
    pub max: u32,
    pub last: u32,
    pub max_at: i64,
    pub weight: u64,
    pub sum: u64,
}

impl Stay {
    fn of(at: i64, memory_mib: Option<u32>, weight: i64) -> Self {
        let weight = weight as u64;
        let memory = |mib| Memory { min: mib, max: mib, last: mib, max_at: at, weight, sum: u64::from(mib) * weight };
        Self { first_at: at, last_at: at, memory: memory_mib.map(memory) }
    }

    /// Reads what postcard wrote, without serde's calls: a question may read a million.
    #[inline(always)]
    pub fn take(bytes: &mut &[u8]) -> Result<Self> {
        let (first_at, last_at) = (unzigzag(take_varint(bytes)?), unzigzag(take_varint(bytes)?));
        if !take_is_some(bytes)? {
            return Ok(Self { first_at, last_at, memory: None });
        }
        let mut mib = || u32::try_from(take_varint(bytes)?).map_err(|_| Fault::Damaged);
        let (min, max, last) = (mib()?, mib()?, mib()?);
        let (max_at, weight, sum) = (unzigzag(take_varint(bytes)?), take_varint(bytes)?, take_varint(bytes)?);
        Ok(Self { first_at, last_at, memory: Some(Memory { min, max, last, max_at, weight, sum }) })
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

#[derive(Debug, Default)]
pub(crate) struct Shares {
    pub total: Usage,
    pub nobody: Usage,
    pub holders: Vec<(Member, Usage)>,
}

pub(crate) fn store_usage(usage: Usage) -> StoredUsage {
    let millijoules = usage.energy_joules.map(|joules| joules * 1000.0);
    [usage.held_ms, usage.busy_ms, usage.idle_ms, millijoules].map(|part| part.map(|part| part.round() as u64))
}

pub(crate) fn load_usage(stored: StoredUsage) -> Usage {
    let [held_ms, busy_ms, idle_ms, millijoules] = stored.map(|part| part.map(|part| part as f64));
    Usage { held_ms, busy_ms, idle_ms, energy_joules: millijoules.map(|millijoules| millijoules / 1000.0) }
}

/// Reads a [`StoredUsage`] as [`Stay::take`] does a stay.
#[inline(always)]
pub(crate) fn take_usage(bytes: &mut &[u8]) -> Result<Usage> {
    let mut stored = StoredUsage::default();
    for part in &mut stored {
        *part = if take_is_some(bytes)? { Some(take_varint(bytes)?) } else { None };
    }
    Ok(load_usage(stored))
}

/// A rate per millisecond that holds over stretches of time, in order.
#[derive(Default)]
struct Rates {
    stretches: Vec<(Times, f64)>,
    passed: usize,
}

impl Rates {
    /// How much of `times` has a rate, and what that adds up to. Calls go forward in time.
    fn over(&mut self, times: &Times) -> Option<(f64, f64)> {
        while self.stretches.get(self.passed).is_some_and(|(own, _)| own.end <= times.start) {
            self.passed += 1;
        }
        let (mut measured, mut sum) = (0.0, 0.0);
        for (own, rate) in self.stretches[self.passed..].iter().take_while(|(own, _)| own.start < times.end) {
            let Times { start, end } = overlap(own, times);
            measured += (end - start) as f64;
            sum += (end - start) as f64 * rate;
        }
        (measured > 0.0).then_some((measured, sum))
    }
}

struct Meters {
    busy: Rates,
    joules: Rates,
    /// Whether the utilization was read together with the list that stands for the window's start.
    leads_in: bool,
    start: i64,
}

impl Meters {
    fn usage(&mut self, times: &Times, list_was_read: bool, is_held: bool) -> Usage {
        let busy = self.busy.over(times);
        let if_held = |ms: f64| if is_held { ms } else { 0.0 };
        // A list stands for longer than a quick reading does, but not for an outage that the readings show.
        let observed_ms = match busy {
            Some((measured, _)) => measured,
            None if self.leads_in && times.start == self.start => 0.0,
            None => (times.end - times.start) as f64,
        };
        Usage {
            held_ms: list_was_read.then(|| if_held(observed_ms)),
            busy_ms: busy.map(|(_, busy)| busy),
            idle_ms: busy.filter(|_| list_was_read).map(|(measured, busy)| if_held(measured - busy)),
            energy_joules: self.joules.over(times).map(|(_, joules)| joules),
        }
    }
}

fn scaled(usage: Usage, share: f64) -> Usage {
    let scale = |part: Option<f64>| part.map(|part| part * share);
    let (held_ms, busy_ms, idle_ms) = (scale(usage.held_ms), scale(usage.busy_ms), scale(usage.idle_ms));
    Usage { held_ms, busy_ms, idle_ms, energy_joules: scale(usage.energy_joules) }
}

/// A sample, the part of a window that it stands for, and the next value if no gap comes first.
struct Standing {
    sample: Sample,
    times: Times,
    next: Option<(i64, i64)>,
}

impl View<'_> {
    /// The processes with a sample in `times`, which lies within one hour.
    pub fn stays(&self, gpu: u32, times: &Times) -> Result<Vec<(Member, Stay)>> {
        let lists = self.lists((gpu, hour_of(times.start)), Use::Again)?;
        let range = lists.counts.between(times.start, times.end);
        let after = if range.end == lists.counts.len() { self.next_at(process_counts(gpu), times.end)? } else { None };
        let mut stays: Vec<Option<Stay>> = vec![None; lists.members.len()];
        for (index, (list, stands)) in range.clone().zip(lists.counts.weighted(range, after)) {
            for row in lists.list(index) {
                let next = Stay::of(list.at, row.memory_mib, stands);
                match &mut stays[row.member as usize] {
                    Some(stay) => stay.extend(next),
                    none => *none = Some(next),
                }
            }
        }
        Ok(lists
            .members
            .iter()
            .zip(stays)
            .filter_map(|(member, stay)| stay.map(|stay| (member.clone(), stay)))
            .collect())
    }

    /// How the GPU was shared in `times`, which lies within one hour.
    pub fn shares(&self, gpu: u32, times: &Times) -> Result<Shares> {
        let busy = self.standing(gpu, Metric::GpuUtilization, times)?;
        let stretches = busy.into_iter().map(|own| (own.times, own.sample.value as f64 / 100.0)).collect();
        let mut meters = Meters {
            busy: Rates { stretches, passed: 0 },
            joules: self.energy_rates(gpu, times)?,
            leads_in: self.leads_in(gpu, times.start)?,
            start: times.start,
        };
        let (mut shares, mut numbers, mut reached) = (Shares::default(), HashMap::new(), times.start);
        let mut hour: Option<(i64, Rc<Lists>)> = None;
        let mut unsplit: Option<(Vec<(u32, f64)>, Usage)> = None;
        let mut split = |lists: &Lists, unsplit: Option<(Vec<(u32, f64)>, Usage)>| {
            let (weights, usage) = unsplit.unwrap_or_default();
            for (member, weight) in weights {
                let member = &lists.members[member as usize];
                let number = *numbers.entry(member.key).or_insert(shares.holders.len());
                if number == shares.holders.len() {
                    shares.holders.push((member.clone(), Usage::default()));
                }
                shares.holders[number].0.owner.update(&member.owner);
                shares.holders[number].1 += scaled(usage, weight);
            }
        };
        let (mut weights, mut index) = (Vec::new(), 0);
        for Standing { sample, times: own, .. } in self.standing(gpu, Metric::ProcessCount, times)? {
            let lists = match &hour {
                Some((number, lists)) if *number == hour_of(sample.at) => lists,
                _ => {
                    hour.iter().for_each(|(_, lists)| split(lists, unsplit.take()));
                    let lists = self.lists((gpu, hour_of(sample.at)), Use::Again)?;
                    index = lists.counts.count_before(sample.at);
                    &hour.insert((hour_of(sample.at), lists)).1
                }
            };
            // The lists may be damaged or expired where their times are known.
            if lists.counts.get(index) != Some(sample) {
                continue;
            }
            weigh_holders(lists, lists.list(index), &mut weights);
            shares.nobody += meters.usage(&(reached..own.start), false, false);
            let usage = meters.usage(&own, true, !weights.is_empty());
            match &mut unsplit {
                _ if weights.is_empty() => shares.nobody += usage,
                Some((same, so_far)) if *same == weights => *so_far += usage,
                _ => split(lists, unsplit.replace((weights.clone(), usage))),
            }
            (reached, index) = (own.end, index + 1);
        }
        hour.iter().for_each(|(_, lists)| split(lists, unsplit.take()));
        shares.nobody += meters.usage(&(reached..times.end), false, false);
        shares.total = shares.nobody;
        shares.holders.iter().for_each(|(_, usage)| shares.total += *usage);
        Ok(shares)
    }

    /// Whether the list that stands for `at` was read before it, at a time that a utilization stands for.
    fn leads_in(&self, gpu: u32, at: i64) -> Result<bool> {
        let Some(list) = self.last_before(process_counts(gpu), at + 1)?.filter(|list| list.at < at) else {
            return Ok(false);
        };
        let utilization = self.last_before(SeriesId { gpu: GpuId(gpu), metric: Metric::GpuUtilization }, at)?;
        let reaches_at = at < list.at + list.stands(self.next_at(process_counts(gpu), at + 1)?);
        Ok(reaches_at && utilization.is_some_and(|own| own.at + own.interval > list.at))
    }

    /// From the counter, and from power in the time that no sample of the counter stands for.
    fn energy_rates(&self, gpu: u32, times: &Times) -> Result<Rates> {
        let (mut stretches, mut holes, mut reached) = (Vec::new(), Vec::new(), times.start);
        for Standing { sample, times: own, next } in self.standing(gpu, Metric::Energy, times)? {
            holes.extend(Some(reached..own.start).filter(|hole| !hole.is_empty()));
            reached = own.end;
            let rate = |(at, value): (i64, i64)| {
                let millijoules = growth(Metric::Energy, sample.value, value, at - sample.at).increase;
                Metric::Energy.to_unit(millijoules as f64) / (at - sample.at) as f64
            };
            stretches.extend(next.map(|next| (own, rate(next))));
        }
        holes.extend(Some(reached..times.end).filter(|hole| !hole.is_empty()));
        for hole in &holes {
            let per_ms = |watts: Sample| Metric::PowerDraw.to_unit(watts.value as f64) / 1000.0;
            let power = self.standing(gpu, Metric::PowerDraw, hole)?;
            stretches.extend(power.into_iter().map(|own| (own.times, per_ms(own.sample))));
        }
        stretches.sort_by_key(|(own, _)| own.start);
        Ok(Rates { stretches, passed: 0 })
    }

    /// The samples that stand for some of `times`, which lies within one hour.
    fn standing(&self, gpu: u32, metric: Metric, times: &Times) -> Result<Vec<Standing>> {
        let series = SeriesId { gpu: GpuId(gpu), metric };
        let run = self.run(series, hour_of(times.start), Use::Again)?;
        let inside = run.between(times.start, times.end).map(|index| run.sample(index));
        let mut samples = self.last_before(series, times.start)?.into_iter().chain(inside).peekable();
        let (after, mut found) = (self.first_from(series, times.end)?, Vec::with_capacity(samples.size_hint().0));
        while let Some(sample) = samples.next() {
            let next = samples.peek().map(|next| (next.at, next.value)).or(after).filter(|next| sample.reaches(next.0));
            let own = overlap(&(sample.at..sample.at + sample.stands(next.map(|next| next.0))), times);
            if !own.is_empty() {
                found.push(Standing { sample, times: own, next });
            }
        }
        Ok(found)
    }
}

/// Each holder's share of the GPU: by its SM share, or an equal one where nobody has any.
fn weigh_holders(lists: &Lists, list: &[ListRow], weights: &mut Vec<(u32, f64)>) {
    let holders = list.iter().filter(|row| lists.members[row.member as usize].owner.is_holder());
    weights.clear();
    weights.extend(holders.map(|row| (row.member, f64::from(row.sm_percent.unwrap_or(0)))));
    let (sum, count) = (weights.iter().map(|(_, sm)| sm).sum::<f64>(), weights.len() as f64);
    weights.iter_mut().for_each(|(_, sm)| *sm = if sum > 0.0 { *sm / sum } else { 1.0 / count });
}
