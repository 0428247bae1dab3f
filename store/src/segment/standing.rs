//! Reads who was on a GPU within one hour, and the samples by which they are [charged](charge).
//!
//! Sealing stores the result in the hour's ledger. A question works it out only for its edges and the open hours.

use gpulore_model::Metric;

use crate::codec::Sample;
use crate::codec::counter::growth;
use crate::codec::owner::Member;
use crate::codec::presence::Presence;
use crate::codec::time::{Times, hour_of, overlap};
use crate::error::Result;
use crate::segment::charges::{Meters, Rates, Shares, StandingList, charge};
use crate::segment::reader::{Reuse, Segments, process_counts, series_of};

/// A sample, the part of a window that it stands for, and the next time and value if no gap comes first.
struct Standing {
    sample: Sample,
    times: Times,
    next: Option<(i64, i64)>,
}

/// The processes with a sample in `times`, which lies within one hour.
pub(crate) fn read_presences(segments: &Segments, gpu: u32, times: &Times) -> Result<Vec<(Member, Presence)>> {
    let lists = segments.lists((gpu, hour_of(times.start)), Reuse::Again)?;
    let range = lists.counts.between(times.start, times.end);
    let after = if range.end == lists.counts.len() { segments.next_at(process_counts(gpu), times.end)? } else { None };
    let mut presences: Vec<Option<Presence>> = vec![None; lists.members.len()];
    for (index, (list, stands)) in range.clone().zip(lists.counts.weighted(range, after)) {
        for row in lists.list(index) {
            let next = Presence::of(list.at, row.memory_mib, stands);
            match &mut presences[row.member as usize] {
                Some(presence) => presence.extend(next),
                none => *none = Some(next),
            }
        }
    }
    let present = lists.members.iter().zip(presences);
    Ok(present.filter_map(|(member, presence)| presence.map(|presence| (member.clone(), presence))).collect())
}

/// How the GPU was shared in `times`, which lies within one hour.
pub(crate) fn read_shares(segments: &Segments, gpu: u32, times: &Times) -> Result<Shares> {
    let busy = standing_samples(segments, gpu, Metric::GpuUtilization, times)?;
    let busy = Rates::new(busy.into_iter().map(|own| (own.times, own.sample.value as f64 / 100.0)).collect());
    let meters = Meters { busy, joules: energy_rates(segments, gpu, times)? };
    let utilization_before = segments.last_before(series_of(gpu, Metric::GpuUtilization), times.start)?;

    // The first list may belong to an earlier hour.
    let counts = standing_samples(segments, gpu, Metric::ProcessCount, times)?;
    let by_hour = counts.chunk_by(|a, b| hour_of(a.sample.at) == hour_of(b.sample.at));
    let read = |counts: &[Standing]| segments.lists((gpu, hour_of(counts[0].sample.at)), Reuse::Again);
    let hours = by_hour.clone().map(read).collect::<Result<Vec<_>>>()?;
    let mut standing = Vec::with_capacity(counts.len());
    for (counts, lists) in by_hour.zip(&hours) {
        let mut index = lists.counts.count_before(counts[0].sample.at);
        for Standing { sample, times: own, .. } in counts {
            // The lists may be damaged or expired where their times are known.
            if lists.counts.get(index) == Some(*sample) {
                let had_utilization =
                    utilization_before.is_some_and(|before| sample.at < times.start.min(before.at + before.interval));
                standing.push(StandingList { times: own.clone(), lists, index, had_utilization });
                index += 1;
            }
        }
    }
    Ok(charge(times, meters, &standing))
}

/// From the counter, and from power in the time that no sample of the counter stands for.
fn energy_rates(segments: &Segments, gpu: u32, times: &Times) -> Result<Rates> {
    let mut stretches = Vec::new();
    let mut holes = Vec::new();
    let mut reached = times.start;
    for Standing { sample, times: own, next } in standing_samples(segments, gpu, Metric::Energy, times)? {
        holes.extend(Some(reached..own.start).filter(|hole| !hole.is_empty()));
        reached = own.end;
        if let Some((at, value)) = next {
            let millijoules = growth(Metric::Energy, sample.value, value, at - sample.at).increase;
            stretches.push((own, Metric::Energy.to_unit(millijoules as f64) / (at - sample.at) as f64));
        }
    }
    holes.extend(Some(reached..times.end).filter(|hole| !hole.is_empty()));
    for hole in &holes {
        let per_ms = |watts: Sample| Metric::PowerDraw.to_unit(watts.value as f64) / 1000.0;
        let power = standing_samples(segments, gpu, Metric::PowerDraw, hole)?;
        stretches.extend(power.into_iter().map(|own| (own.times, per_ms(own.sample))));
    }
    stretches.sort_by_key(|(own, _)| own.start);
    Ok(Rates::new(stretches))
}

/// The samples that stand for some of `times`, which lies within one hour.
fn standing_samples(segments: &Segments, gpu: u32, metric: Metric, times: &Times) -> Result<Vec<Standing>> {
    let series = series_of(gpu, metric);
    let chunk = segments.chunk(series, hour_of(times.start), Reuse::Again)?;
    let inside = chunk.between(times.start, times.end).map(|index| chunk.sample(index));
    let mut samples = segments.last_before(series, times.start)?.into_iter().chain(inside).peekable();
    let after = segments.first_from(series, times.end)?;
    let mut found = Vec::with_capacity(samples.size_hint().0);
    while let Some(sample) = samples.next() {
        let next = samples.peek().map(|next| (next.at, next.value)).or(after).filter(|next| sample.reaches(next.0));
        let own = overlap(&(sample.at..sample.at + sample.stands(next.map(|next| next.0))), times);
        if !own.is_empty() {
            found.push(Standing { sample, times: own, next });
        }
    }
    Ok(found)
}
