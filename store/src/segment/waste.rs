//! What was allocated, what went unused, and how much memory was held. Like the charges, this is arithmetic alone.
//!
//! Each minute of the clock is judged whole, and a window is charged its part of that minute. So any two windows add
//! up to the one that they make together. A holder's minute is unused if it was there throughout and did no work. An
//! allocation's is if the GPU did none and no holder stayed for all of it, or if all the holders were other jobs'.
//! Those then split what is left of the minute.

use std::collections::BTreeSet;

use gpulore_model::Usage;
use gpulore_model::time::MINUTE_MS;

use crate::codec::owner::{Member, ProcessKey};
use crate::codec::time::{Times, overlap};
use crate::segment::cache::QuickMap;
use crate::segment::charges::StandingList;
use crate::segment::schedule::Schedule;

/// Samples are not spaced to the millisecond, so a minute that they cover this far is whole.
const WHOLE_MS: i64 = 57_000;

/// What is known of one GPU in some whole minutes. Each list is in the order of time.
pub(crate) struct Minutes<'a> {
    pub times: Times,
    /// Each stretch with its utilization.
    pub busy: &'a [(Times, f64)],
    pub lists: &'a [StandingList<'a>],
    pub schedule: &'a Schedule,
}

/// A holder within one minute.
struct Stay<'a> {
    member: &'a Member,
    ms: i64,
    /// MiB times milliseconds, over the minute and over the part of it that was asked about.
    memory: Option<f64>,
    memory_asked: Option<f64>,
    has_worked: bool,
}

fn length(times: Times) -> i64 {
    (times.end - times.start).max(0)
}

/// Those of `stretches` that touch `times`.
fn touching<'a, T>(stretches: &'a [T], times: &Times, own: impl Fn(&T) -> &Times) -> &'a [T] {
    let first = stretches.partition_point(|stretch| own(stretch).end <= times.start);
    let rest = &stretches[first..];
    &rest[..rest.partition_point(|stretch| own(stretch).start < times.end)]
}

impl Minutes<'_> {
    /// Shows `charge` each holder's and allocation's share of `times`, in parts.
    pub fn charge(&self, times: &Times, mut charge: impl FnMut(&Member, Usage)) {
        for start in self.times.clone().step_by(MINUTE_MS as usize) {
            let minute = start..start + MINUTE_MS;
            self.charge_minute(&minute, &overlap(&minute, times), &mut charge);
        }
        let edges = self.schedule.members.iter().flat_map(|(_, own)| [own.start, own.end]);
        let edges = Vec::from_iter(BTreeSet::from_iter(edges.map(|edge| edge.clamp(times.start, times.end))));
        for pair in edges.windows(2) {
            let stretch = pair[0]..pair[1];
            let members = self.allocated_throughout(&stretch);
            let each_ms = Some(self.observed_ms(&stretch) as f64 / members.len() as f64).filter(|&ms| ms > 0.0);
            for member in members.into_iter().filter(|_| each_ms.is_some()) {
                let unused_ms = (!self.busy.is_empty()).then_some(0.0);
                let nothing = Usage { held_ms: Some(0.0), unused_ms, memory_mib_ms: Some(0.0), ..Usage::default() };
                charge(member, Usage { allocated_ms: each_ms, billed_ms: each_ms, ..nothing });
            }
        }
    }

    /// Each once, although after a restart two stretches of one may overlap.
    fn allocated_throughout(&self, times: &Times) -> Vec<&Member> {
        let covering = self.schedule.members.iter().filter(|(_, own)| own.start <= times.start && times.end <= own.end);
        let mut members: Vec<&Member> = covering.map(|(member, _)| member).collect();
        members.sort_by_key(|member| member.key);
        members.dedup_by_key(|member| member.key);
        members
    }

    fn measured_ms(&self, times: &Times) -> i64 {
        touching(self.busy, times, |(own, _)| own).iter().map(|(own, _)| length(overlap(own, times))).sum()
    }

    fn listed_ms(&self, times: &Times) -> i64 {
        touching(self.lists, times, |list| &list.times).iter().map(|list| length(overlap(&list.times, times))).sum()
    }

    /// By utilization or, as in MIG mode, where there is none, by the lists.
    fn observed_ms(&self, times: &Times) -> i64 {
        if self.busy.is_empty() { self.listed_ms(times) } else { self.measured_ms(times) }
    }

    fn charge_minute(&self, minute: &Times, asked: &Times, charge: &mut impl FnMut(&Member, Usage)) {
        let (stays, shows_work) = self.stays(minute, asked);
        let listed_ms = self.listed_ms(minute);
        let measured_ms = self.measured_ms(minute);
        let is_measured = measured_ms >= WHOLE_MS;
        let is_idle = is_measured && touching(self.busy, minute, |(own, _)| own).iter().all(|(_, busy)| *busy == 0.0);
        let asked_ms = self.observed_ms(asked) as f64;
        let all_memory: Option<f64> = stays.iter().map(|stay| stay.memory).sum();
        let all_ms: i64 = stays.iter().map(|stay| stay.ms).sum();
        let has_stayed = |stay: &Stay| listed_ms >= WHOLE_MS && stay.ms == listed_ms;
        let allocations = self.allocated_throughout(minute);
        let is_listed = listed_ms >= WHOLE_MS;
        let is_deserted = measured_ms == 0 && is_listed && stays.is_empty();
        let are_all_unused = (is_idle || is_deserted) && !stays.iter().any(has_stayed);
        // Work without any process to be seen may be the allocation's own.
        let is_absent = |allocation: &Member| {
            is_listed
                && !stays.is_empty()
                && !stays.iter().any(|stay| self.schedule.may_belong(stay.member, allocation))
        };
        let each = 1.0 / allocations.len().max(1) as f64;
        let mut left = 1.0_f64;
        for allocation in allocations.into_iter().filter(|own| asked_ms > 0.0 && (are_all_unused || is_absent(own))) {
            charge(allocation, Usage { unused_ms: Some(each * asked_ms), ..Usage::default() });
            left -= each;
        }
        for stay in &stays {
            let is_unused = has_stayed(stay) && (is_idle || (is_measured && shows_work && !stay.has_worked));
            let share = match stay.memory.zip(all_memory.filter(|&all| all > 0.0)) {
                Some((own, all)) => own / all,
                None => stay.ms as f64 / all_ms as f64,
            };
            let unused_ms = (measured_ms > 0).then_some(if is_unused { share * left.max(0.0) * asked_ms } else { 0.0 });
            charge(stay.member, Usage { unused_ms, memory_mib_ms: stay.memory_asked, ..Usage::default() });
        }
    }

    /// The holders of a minute, and whether the lists tell who worked in it.
    fn stays(&self, minute: &Times, asked: &Times) -> (Vec<Stay<'_>>, bool) {
        let mut stays: Vec<Stay> = Vec::new();
        let mut places = QuickMap::<ProcessKey, usize>::default();
        let mut shows_work = false;
        for list in touching(self.lists, minute, |list| &list.times) {
            let ms = length(overlap(&list.times, minute));
            let asked_ms = length(overlap(&list.times, asked));
            for row in list.lists.list(list.index) {
                let member = &list.lists.members[row.member as usize];
                let has_worked = row.sm_percent > Some(0);
                shows_work |= has_worked;
                let place = places.entry(member.key).or_insert_with(|| {
                    let stay = Stay { member, ms: 0, memory: None, memory_asked: None, has_worked: false };
                    stays.push(stay);
                    stays.len() - 1
                });
                let stay = &mut stays[*place];
                stay.ms += ms;
                stay.has_worked |= has_worked;
                if let Some(mib) = row.memory_mib.map(f64::from) {
                    *stay.memory.get_or_insert(0.0) += mib * ms as f64;
                    *stay.memory_asked.get_or_insert(0.0) += mib * asked_ms as f64;
                }
            }
        }
        stays.retain(|stay| stay.member.owner.is_holder());
        (stays, shows_work)
    }
}
