//! Usage over any window, by GPU, by owner or by process.

use std::cmp::Reverse;
use std::sync::Arc;

use gpulore_model::{GpuId, Grouping, JobKey, Label, TopK, Usage, UsageGroup, UsageKey, UsageReport};

use crate::codec::owner::{Member, Owner, ProcessKey};
use crate::codec::time::Times;
use crate::error::{Fault, Result};
use crate::query::cover::{Cover, FoldedPeriod, cover_window};
use crate::query::top::{Top, unfold_all};
use crate::segment::digests::{GroupSums, JobUsages};
use crate::segment::lines::{Halves, Line};
use crate::segment::period::DigestPart;
use crate::segment::reader::{QuickMap, Segments};

/// In the order of their appearance, so that sums round alike each time.
#[derive(Default)]
struct Groups {
    places: QuickMap<UsageKey, usize>,
    report: UsageReport,
}

impl Groups {
    fn place(&mut self, key: UsageKey) -> usize {
        *self.places.entry(key).or_insert_with_key(|key| {
            self.report.groups.push(UsageGroup { key: key.clone(), usage: Usage::default() });
            self.report.groups.len() - 1
        })
    }

    fn add(&mut self, key: UsageKey, usage: Usage) {
        let place = self.place(key);
        self.report.groups[place].usage += usage;
    }
}

/// By process and with `top`, only that many of each GPU's processes are given a group. Its rank must not fall where
/// a part of the usage rises.
pub(crate) fn usage_report(
    segments: &Segments,
    gpus: &[GpuId],
    times: &Times,
    grouping: Grouping,
    top: Option<TopK>,
) -> Result<UsageReport> {
    let mut groups = Groups::default();
    for &gpu in gpus {
        if !grouping.needs_processes() {
            groups.add(grouping.key(gpu, None), cover_window(segments, gpu.0, times, Halves::Neither)?.total);
            continue;
        }
        let cover = cover_window(segments, gpu.0, times, Halves::Usage)?;
        if cover.nobody != Usage::default() {
            groups.add(grouping.key(gpu, None), cover.nobody);
        }
        match grouping.label() {
            Some(label) => add_by_owner(segments, &mut groups, gpu, cover, grouping, label)?,
            None if grouping == Grouping::Job => add_by_job(segments, &mut groups, cover)?,
            None => add_by_process(
                segments,
                &mut groups,
                gpu,
                cover,
                top.unwrap_or(TopK { rank: &|_| 0.0, limit: usize::MAX }),
            )?,
        }
    }
    // Digests and ledgers add up in another order, which must not show.
    for usage in groups.report.groups.iter_mut().map(|group| &mut group.usage).chain([&mut groups.report.omitted.usage])
    {
        usage.energy_joules = usage.energy_joules.map(|joules| (joules * 1000.0).round() / 1000.0);
    }
    Ok(groups.report)
}

/// No digest has sums by pairs, so every process is read.
pub(crate) fn usage_by_both(
    segments: &Segments,
    gpus: &[GpuId],
    times: &Times,
    groupings: [Grouping; 2],
) -> Result<Vec<([UsageKey; 2], Usage)>> {
    let mut sums = QuickMap::<[UsageKey; 2], Usage>::default();
    for &gpu in gpus {
        let cover = cover_window(segments, gpu.0, times, Halves::Usage)?;
        if cover.nobody != Usage::default() {
            *sums.entry([UsageKey::Nobody, UsageKey::Nobody]).or_default() += cover.nobody;
        }
        let mut add = |Line { member, usage, .. }: Line| {
            let process = Arc::new(member.owner.process(member.key));
            *sums.entry(groupings.map(|grouping| grouping.key(gpu, Some(&process)))).or_default() +=
                usage.unwrap_or_default();
            check_groups(sums.len())
        };
        cover.lines.into_iter().try_for_each(&mut add)?;
        unfold_all(segments, cover.folded, Halves::Usage, |_| Ok(false), add)?;
    }
    Ok(sums.into_iter().collect())
}

fn check_groups(count: usize) -> Result<()> {
    const MOST_GROUPS: usize = 200_000;
    let refusal = || format!("there are over {MOST_GROUPS} groups; ask about a shorter window, or group by user");
    if count <= MOST_GROUPS { Ok(()) } else { Err(Fault::Refused(refusal())) }
}

fn add_by_owner(
    segments: &Segments,
    groups: &mut Groups,
    gpu: GpuId,
    cover: Cover,
    grouping: Grouping,
    label: Label,
) -> Result<()> {
    let mut summed = Vec::new();
    let mut places = QuickMap::<Owner, usize>::default();
    let mut add = |Line { member: Member { key, owner }, usage, .. }: Line| {
        let place = |owner: &Owner| groups.place(grouping.key(gpu, Some(&Arc::new(owner.process(key)))));
        let place = *places.entry(owner).or_insert_with_key(place);
        groups.report.groups[place].usage += usage.unwrap_or_default();
        Ok(())
    };
    cover.lines.into_iter().try_for_each(&mut add)?;
    let take_sums = |period: &FoldedPeriod| {
        Ok(period
            .sums::<GroupSums>(segments, DigestPart::Groups(label))?
            .map(|sums| summed.extend(sums.into_usages()))
            .is_some())
    };
    unfold_all(segments, cover.folded, Halves::Usage, take_sums, add)?;
    for (name, usage) in summed {
        groups.add(name.map_or(UsageKey::Unknown, UsageKey::Named), usage);
    }
    Ok(())
}

fn add_by_job(segments: &Segments, groups: &mut Groups, cover: Cover) -> Result<()> {
    let mut summed = Vec::new();
    let mut add = |Line { member, usage, .. }: Line| {
        groups.add(UsageKey::Job(member.owner.job(member.key)), usage.unwrap_or_default());
        check_groups(groups.report.groups.len())
    };
    cover.lines.into_iter().try_for_each(&mut add)?;
    let take_sums = |period: &FoldedPeriod| {
        Ok(period
            .sums::<JobUsages>(segments, DigestPart::JobUsages)?
            .map(|sums| summed.extend(sums.into_usages()))
            .is_some())
    };
    unfold_all(segments, cover.folded, Halves::Usage, take_sums, add)?;
    for ((kind, name, instance), usage) in summed {
        groups.add(
            kind.parse().map_or(UsageKey::Unknown, |kind| UsageKey::Job(JobKey::new(kind, name, instance))),
            usage,
        );
    }
    Ok(())
}

type Ranking = Top<(Reverse<i64>, ProcessKey), Line>;

fn add_by_process(segments: &Segments, groups: &mut Groups, gpu: GpuId, cover: Cover, shown: TopK) -> Result<()> {
    // As an integer in the order of `f64::total_cmp`.
    let rank = |usage: &Usage| {
        let bits = (shown.rank)(usage).to_bits() as i64;
        Reverse(if bits < 0 { bits ^ i64::MAX } else { bits })
    };
    let omitted = &mut groups.report.omitted;
    let mut offer = |top: &mut Ranking, _, line: Line| {
        if let Some(left_out) = top.offer((rank(&line.usage.unwrap_or_default()), line.member.key), line) {
            omitted.groups += 1;
            omitted.usage += left_out.usage.unwrap_or_default();
        }
        Ok(())
    };
    let mut top = Ranking::new(shown.limit);
    cover.lines.into_iter().try_for_each(|line| offer(&mut top, gpu.0, line))?;
    let bound = |period: &FoldedPeriod| (rank(&period.bounds.most_usage()), period.bounds.least_key);
    for period in top.search(segments, cover.folded, Halves::Usage, bound, offer)? {
        groups.report.omitted.groups += period.bounds.holders;
        groups.report.omitted.usage += period.bounds.usage();
    }
    for Line { member, usage, .. } in top.items.into_values() {
        let key = UsageKey::Process(gpu, Arc::new(member.owner.process(member.key)));
        groups.report.groups.push(UsageGroup { key, usage: usage.unwrap_or_default() });
    }
    Ok(())
}
