//! Who is charged what. This is arithmetic alone: the samples are handed in.
//!
//! Each process list stands for a stretch of time. The GPU's held time, busy time and energy in that stretch are split
//! among the list's holders by their SM share, or else equally. What is left is nobody's.

use std::collections::HashMap;

use gpulore_model::Usage;

use crate::codec::lists::Lists;
use crate::codec::owner::Member;
use crate::codec::presence::rounded;
use crate::codec::time::{Times, overlap};

#[derive(Debug, Default)]
pub(crate) struct Shares {
    pub total: Usage,
    pub nobody: Usage,
    pub holders: Vec<(Member, Usage)>,
}

impl Shares {
    /// As a ledger keeps them. The total is the sum of the rounded shares, so that every grouping adds up to the same.
    pub fn rounded(mut self) -> Self {
        self.nobody = rounded(self.nobody);
        self.total = self.nobody;
        for (_, usage) in &mut self.holders {
            *usage = rounded(*usage);
            self.total += *usage;
        }
        self
    }
}

/// A rate per millisecond that holds over stretches of time, in order.
pub(crate) struct Rates {
    stretches: Vec<(Times, f64)>,
    passed: usize,
}

impl Rates {
    pub fn new(stretches: Vec<(Times, f64)>) -> Self {
        Self { stretches, passed: 0 }
    }

    /// How much of `times` has a rate, and what that adds up to. Calls go forward in time.
    fn over(&mut self, times: &Times) -> Option<(f64, f64)> {
        while self.stretches.get(self.passed).is_some_and(|(own, _)| own.end <= times.start) {
            self.passed += 1;
        }
        let mut measured = 0.0;
        let mut sum = 0.0;
        for (own, rate) in self.stretches[self.passed..].iter().take_while(|(own, _)| own.start < times.end) {
            let Times { start, end } = overlap(own, times);
            measured += (end - start) as f64;
            sum += (end - start) as f64 * rate;
        }
        (measured > 0.0).then_some((measured, sum))
    }
}

/// A process list, and the part of the window that it stands for.
pub(crate) struct StandingList<'a> {
    pub times: Times,
    pub lists: &'a Lists,
    pub index: usize,
    /// Whether a utilization was read with it before the window began.
    pub had_utilization: bool,
}

pub(crate) struct Meters {
    pub busy: Rates,
    pub joules: Rates,
}

impl Meters {
    /// For a time without a list.
    fn unlisted(&mut self, times: &Times) -> Usage {
        let busy_ms = self.busy.over(times).map(|(_, busy)| busy);
        Usage { busy_ms, energy_joules: self.joules.over(times).map(|(_, joules)| joules), ..Usage::default() }
    }

    fn listed(&mut self, list: &StandingList, is_held: bool) -> Usage {
        let busy = self.busy.over(&list.times);
        // A list stands for longer than a quick reading does, but not for an outage that the readings show.
        let observed_ms = match busy {
            Some((measured, _)) => measured,
            None if list.had_utilization => 0.0,
            None => (list.times.end - list.times.start) as f64,
        };
        let if_held = |ms: f64| if is_held { ms } else { 0.0 };
        Usage {
            held_ms: Some(if_held(observed_ms)),
            busy_ms: busy.map(|(_, busy)| busy),
            idle_ms: busy.map(|(measured, busy)| if_held(measured - busy)),
            energy_joules: self.joules.over(&list.times).map(|(_, joules)| joules),
            ..Usage::default()
        }
    }
}

/// What was used while the same holders had the same weights. It is split among them once, when that ends.
struct Unsplit<'a> {
    lists: &'a Lists,
    weights: Vec<(u32, f64)>,
    usage: Usage,
}

/// How a GPU was shared in `times`, without the total. The lists are in order.
pub(crate) fn charge(times: &Times, mut meters: Meters, lists: &[StandingList]) -> Shares {
    let mut shares = Shares::default();
    let mut places = HashMap::new();
    let mut split = |Unsplit { lists, weights, usage }| {
        for (member, weight) in weights {
            let member: &Member = &lists.members[member as usize];
            let place = *places.entry(member.key).or_insert(shares.holders.len());
            if place == shares.holders.len() {
                shares.holders.push((member.clone(), Usage::default()));
            }
            shares.holders[place].0.owner.update(&member.owner);
            shares.holders[place].1 += scaled(usage, weight);
        }
    };
    let mut unsplit: Option<Unsplit> = None;
    let mut weights = Vec::new();
    let mut reached = times.start;
    for list in lists {
        weigh_holders(list.lists, list.index, &mut weights);
        shares.nobody += meters.unlisted(&(reached..list.times.start));
        let usage = meters.listed(list, !weights.is_empty());
        match &mut unsplit {
            _ if weights.is_empty() => shares.nobody += usage,
            Some(same) if std::ptr::eq(same.lists, list.lists) && same.weights == weights => same.usage += usage,
            _ => {
                if let Some(ended) = unsplit.replace(Unsplit { lists: list.lists, weights: weights.clone(), usage }) {
                    split(ended);
                }
            }
        }
        reached = list.times.end;
    }
    if let Some(last) = unsplit {
        split(last);
    }
    shares.nobody += meters.unlisted(&(reached..times.end));
    shares
}

/// Each holder's place among the members, and its share of the GPU.
fn weigh_holders(lists: &Lists, index: usize, weights: &mut Vec<(u32, f64)>) {
    let holders = lists.list(index).iter().filter(|row| lists.members[row.member as usize].owner.is_holder());
    weights.clear();
    weights.extend(holders.map(|row| (row.member, f64::from(row.sm_percent.unwrap_or(0)))));
    let sum: f64 = weights.iter().map(|(_, sm)| sm).sum();
    let equal = 1.0 / weights.len() as f64;
    weights.iter_mut().for_each(|(_, sm)| *sm = if sum > 0.0 { *sm / sum } else { equal });
}

fn scaled(usage: Usage, share: f64) -> Usage {
    let scale = |part: Option<f64>| part.map(|part| part * share);
    Usage {
        held_ms: scale(usage.held_ms),
        busy_ms: scale(usage.busy_ms),
        idle_ms: scale(usage.idle_ms),
        energy_joules: scale(usage.energy_joules),
        ..Usage::default()
    }
}
