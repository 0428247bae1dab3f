//! Reads who was on a GPU within one hour, and the samples by which they are [charged](charge).
//!
//! Sealing stores the result in the hour's ledger. A question works it out only for its edges and the open hours.

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Metric, Timestamp, Usage};

use crate::codec::Sample;
use crate::codec::counter::growth;
use crate::codec::owner::{Member, ProcessKey};
use crate::codec::presence::Presence;
use crate::codec::time::{Times, hour_of, overlap};
use crate::error::Result;
use crate::segment::charges::{Meters, Rates, Shares, StandingList, charge};
use crate::segment::reader::{QuickMap, Reuse, Segments, process_counts, series_of};
use crate::segment::schedule::Schedule;
use crate::segment::waste::Minutes;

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
    let schedule = Schedule::read(segments, gpu, times)?;
    let whole_minutes = Timestamp(times.start).floor(MINUTE_MS).0..Timestamp(times.end).ceil(MINUTE_MS).0;
    let mut shares = read_charges(segments, gpu, times)?;
    let mut places: QuickMap<ProcessKey, usize> =
        shares.holders.iter().enumerate().map(|(place, (member, _))| (member.key, place)).collect();
    let unknown = schedule.unknown_in(times);
    let is_known = unknown.first() != Some(times);
    for (member, usage) in &mut shares.holders {
        schedule.complete(member);
        usage.allocated_ms = is_known.then_some(0.0);
        usage.billed_ms = if is_known { Some(0.0) } else { usage.held_ms };
    }
    for hole in unknown.iter().filter(|_| is_known) {
        for (member, held) in read_charges(segments, gpu, hole)?.holders {
            if let Some(&place) = places.get(&member.key) {
                shares.holders[place].1 += Usage { billed_ms: held.held_ms, ..Usage::default() };
            }
        }
    }
    if !shares.holders.is_empty() || !schedule.members.is_empty() {
        let busy = busy_stretches(segments, gpu, &whole_minutes)?;
        with_lists(segments, gpu, &whole_minutes, |lists| {
            let minutes = Minutes { times: whole_minutes.clone(), busy: &busy, lists, schedule: &schedule };
            minutes.charge(times, |member, usage| {
                // A holder of another part of the minute has no share in this one.
                if !member.owner.is_holder() && !places.contains_key(&member.key) {
                    places.insert(member.key, shares.holders.len());
                    shares.holders.push((member.clone(), Usage::default()));
                }
                if let Some(&place) = places.get(&member.key) {
                    shares.holders[place].1 += usage;
                }
            });
        })?;
    }
    if shares.nobody != Usage::default() {
        let nothing = shares.nobody.held_ms.map(|_| 0.0);
        let allocated_ms = is_known.then_some(0.0);
        let billed_ms = nothing.or(allocated_ms);
        shares.nobody += Usage {
            allocated_ms,
            billed_ms,
            unused_ms: shares.nobody.idle_ms,
            memory_mib_ms: nothing,
            ..Usage::default()
        };
    }
    shares.total = shares.nobody;
    for (_, usage) in &shares.holders {
        shares.total += *usage;
    }
    // An allocation itself does no work and takes no energy, which is known wherever the GPU's are.
    let Usage { busy_ms, idle_ms, energy_joules, .. } = shares.total;
    let [busy_ms, idle_ms, energy_joules] = [busy_ms, idle_ms, energy_joules].map(|part| part.map(|_| 0.0));
    for (_, usage) in shares.holders.iter_mut().filter(|(member, _)| !member.owner.is_holder()) {
        *usage += Usage { busy_ms, idle_ms, energy_joules, ..Usage::default() };
    }
    Ok(shares)
}

fn read_charges(segments: &Segments, gpu: u32, times: &Times) -> Result<Shares> {
    let busy = Rates::new(busy_stretches(segments, gpu, times)?);
    let meters = Meters { busy, joules: energy_rates(segments, gpu, times)? };
    with_lists(segments, gpu, times, |lists| charge(times, meters, lists))
}

fn busy_stretches(segments: &Segments, gpu: u32, times: &Times) -> Result<Vec<(Times, f64)>> {
    let busy = standing_samples(segments, gpu, Metric::GpuUtilization, times)?;
    Ok(busy.into_iter().map(|own| (own.times, own.sample.value as f64 / 100.0)).collect())
}

/// Shows `read` the lists that stand for some of `times`.
fn with_lists<T>(segments: &Segments, gpu: u32, times: &Times, read: impl FnOnce(&[StandingList]) -> T) -> Result<T> {
    let utilization_before = segments.last_before(series_of(gpu, Metric::GpuUtilization), times.start)?;

    // The first list may belong to an earlier hour.
    let counts = standing_samples(segments, gpu, Metric::ProcessCount, times)?;
    let by_hour = counts.chunk_by(|a, b| hour_of(a.sample.at) == hour_of(b.sample.at));
    let lists_of = |counts: &[Standing]| segments.lists((gpu, hour_of(counts[0].sample.at)), Reuse::Again);
    let hours = by_hour.clone().map(lists_of).collect::<Result<Vec<_>>>()?;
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
    Ok(read(&standing))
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
