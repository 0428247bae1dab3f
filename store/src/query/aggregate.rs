//! One figure for a window: summaries for what lies inside it, and rollups and samples only for its edges.

use std::collections::BTreeMap;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Aggregate, Detail, Metric, SeriesId, Timestamp};

use crate::codec::histogram::{Histogram, Rank};
use crate::codec::lazy::{LazyChunk, Stamps};
use crate::codec::minutes::Rollup;
use crate::codec::summary::{Moments, Summary};
use crate::codec::time::{Times, day_of, hour_of, hours_in, times_of};
use crate::error::{Fault, Result};
use crate::query::pieces::{Piece, split_into_pieces, widen};
use crate::query::rollups::HourRollups;
use crate::segment::reader::{CacheKey, Reuse, Segments};
use crate::segment::schema::Part;

const PERCENTS: [u64; 3] = [50, 95, 99];

/// What has been counted so far, in the order of time.
struct Tally {
    metric: Metric,
    detail: Detail,
    summary: Option<Summary>,
    histogram: Option<Histogram>,
    has_expired: bool,
    /// The slot to look in for the time of the maximum, where that came from a rollup.
    max_within: Option<Times>,
}

impl Tally {
    /// Returns whether `next` has a new maximum.
    fn join(&mut self, next: Summary) -> bool {
        let is_highest = self.summary.is_none_or(|so_far| next.max > so_far.max);
        if is_highest {
            self.max_within = None;
        }
        match &mut self.summary {
            Some(so_far) => {
                if let Some(histogram) = &mut self.histogram {
                    histogram.add(so_far.last.value, so_far.last.stands(Some(next.first_at)));
                }
                so_far.extend(&next, self.metric);
            }
            None => self.summary = Some(next),
        }
        is_highest
    }

    fn join_samples(&mut self, chunk: &LazyChunk, times: &Times) -> Result<()> {
        let range = chunk.stamps.within(times);
        let summary = if matches!(chunk.stamps, Stamps::Regular { .. }) && !self.metric.is_counter() {
            let values = chunk.values.get(range.clone())?;
            let first = values.first().map(|&value| chunk.stamps.sample(range.start, value));
            let summary = first.and_then(|first| Summary::of_regular(first, &values));
            if let (Some(histogram), Some(summary)) = (&mut self.histogram, &summary) {
                histogram.add_regular(&values, summary);
            }
            summary
        } else {
            let samples = chunk.slice(range)?;
            let summary = Summary::of(&samples, 0..samples.len(), self.metric);
            if let (Some(histogram), Some(summary)) = (&mut self.histogram, &summary) {
                histogram.add_chunk(&samples, summary);
            }
            summary
        };
        if let Some(summary) = summary {
            self.join(summary);
        }
        Ok(())
    }

    fn join_constant(&mut self, stamps: &Stamps, times: &Times, value: i64) {
        if let Some(summary) = summary_of(stamps, times, Rollup::of(value, stamps.weight(stamps.within(times)))) {
            if let Some(histogram) = &mut self.histogram {
                histogram.add(value, summary.moments.weight);
            }
            self.join(summary);
        }
    }

    fn join_rollups(&mut self, stamps: &Stamps, rollups: &HourRollups) -> Result<()> {
        let mut whole = Rollup::EMPTY;
        let mut highest = None;
        rollups.each(|slot, rollup| {
            if rollup.max > whole.max {
                highest = Some(slot);
            }
            whole.extend(rollup);
        })?;
        if summary_of(stamps, &rollups.times, whole).is_some_and(|summary| self.join(summary)) {
            self.max_within = highest;
        }
        Ok(())
    }
}

/// Of the samples in `times`, from their rollup. That has no spread, growth or first value, and no time of the
/// maximum, so these are right only for a constant.
fn summary_of(stamps: &Stamps, times: &Times, rollup: Rollup) -> Option<Summary> {
    let range = stamps.within(times);
    let last = range.clone().next_back()?;
    let of_last = Moments::of(rollup.last, stamps.weight(last..last + 1));
    Some(Summary {
        count: range.len() as u64,
        first_at: stamps.at(range.start),
        first: rollup.min,
        last: stamps.sample(last, rollup.last),
        longest_interval: stamps.longest_interval(range.clone()),
        min: rollup.min,
        max: rollup.max,
        max_at: stamps.at(range.start),
        moments: Moments { weight: rollup.weight - of_last.weight, sum: rollup.sum - of_last.sum, squares: 0.0 },
        increase: 0,
        resets: 0,
    })
}

pub(crate) fn aggregate(segments: &Segments, series: SeriesId, asked: &Times, detail: Detail) -> Result<Aggregate> {
    if asked.is_empty() {
        return Ok(Aggregate::default());
    }
    // A question asks for a series' coverage first, and for its peak next. A counter's growth takes samples anyway.
    let detail = if series.metric.is_counter() { Detail::Spread } else { detail.max(Detail::Peak) };
    segments.cached(CacheKey::Aggregate(series, asked.start, asked.end, detail as u8), Reuse::Again, || {
        Ok((sum_up(segments, series, asked, detail)?, size_of::<Aggregate>()))
    })
}

fn sum_up(segments: &Segments, series: SeriesId, asked: &Times, detail: Detail) -> Result<Aggregate> {
    let metric = series.metric;
    let times = widen(segments, series.gpu.0, asked)?;
    let wants_percentiles = detail == Detail::Percentiles;
    let histogram = wants_percentiles.then(Histogram::default);
    let mut tally = Tally { metric, detail, summary: None, histogram, has_expired: false, max_within: None };
    for piece in split_into_pieces(segments, series, &times, true)? {
        segments.tolerate(series.gpu.0, piece.hours(), count_in(segments, &mut tally, series, &piece, &times))?;
    }
    if let (Some(slot), Some(summary)) = (&tally.max_within, &mut tally.summary) {
        let samples = segments.lazy_chunk(series, hour_of(slot.start), Reuse::Again)?.within(slot)?;
        let place = samples.values.iter().position(|&value| value == summary.max);
        summary.max_at = samples.times.at[place.ok_or(Fault::Damaged)?];
    }

    let next_at = segments.next_at(series, times.end)?;
    let lead_in = segments.last_before(series, times.start)?.map_or(0, |before| {
        let until = before.at + before.stands(tally.summary.map(|summary| summary.first_at).or(next_at));
        (until.min(times.end) - times.start).max(0)
    });
    let widened = times != *asked;
    let Some(summary) = tally.summary else {
        return Ok(Aggregate { covered_ms: lead_in, widened, ..Aggregate::default() });
    };
    let last_weight = summary.last.stands(next_at).min(times.end - summary.last.at);
    let mut moments = summary.moments;
    moments.add(Moments::of(summary.last.value, last_weight));

    // Sums are rounded, so a constant's mean could come out beside it.
    let bounded = |native: f64| metric.to_unit(native.clamp(summary.min as f64, summary.max as f64));
    let approximate = wants_percentiles && (tally.has_expired || times.end - times.start > DAY_MS);
    let mut percentiles = None;
    if let Some(histogram) = &mut tally.histogram {
        histogram.add(summary.last.value, last_weight);
        if let [Some(p50), Some(p95), Some(p99)] = PERCENTS.map(|percent| histogram.rank(percent)) {
            let ranks = [p50, p95, p99];
            let is_known =
                summary.min == summary.max || ranks.iter().all(|rank| rank.values.start() == rank.values.end());
            percentiles = if approximate || is_known {
                Some(ranks.map(|rank| bounded((rank.values.start() + rank.values.end()) as f64 / 2.0)))
            } else {
                exact_percentiles(segments, series, &times, &ranks)?
                    .map(|found| found.map(|value| bounded(value as f64)))
            };
        }
    }
    Ok(Aggregate {
        samples: summary.count,
        covered_ms: lead_in + moments.weight,
        resolution_ms: if tally.has_expired { HOUR_MS } else { summary.longest_interval },
        widened,
        min: Some(bounded(f64::MIN)),
        max: Some(bounded(f64::MAX)),
        max_at: Some(Timestamp(summary.max_at)),
        mean: Some(bounded(moments.mean())),
        stddev: (detail >= Detail::Spread).then(|| {
            if summary.min == summary.max {
                0.0
            } else {
                metric.to_unit((moments.squares / moments.weight as f64).sqrt())
            }
        }),
        percentiles,
        approximate,
        increase: metric.is_counter().then(|| metric.to_unit(summary.increase as f64)),
        resets: metric.is_counter().then_some(summary.resets),
    })
}

fn count_in(segments: &Segments, tally: &mut Tally, series: SeriesId, piece: &Piece, times: &Times) -> Result<()> {
    let histogram = tally.histogram.as_mut();
    let summary = match piece {
        Piece::Day { day, row } => {
            let summary = segments.day_summary(series, *day, row)?;
            if let Some(histogram) = histogram {
                histogram.add_histogram(&*segments.day_histogram(series, *day, row)?);
            }
            tally.has_expired |= row.expired != 0;
            summary
        }
        Piece::Hour { hour, row, summary, expired } => {
            match histogram {
                Some(histogram) if summary.min == summary.max => histogram.add(summary.min, summary.moments.weight),
                Some(histogram) => {
                    let part = segments.hourly(series, day_of(*hour), &row.summaries, Part::HourHistograms)?;
                    histogram.add_encoded(part.get(*hour).ok_or(Fault::Damaged)?)?;
                }
                None => {}
            }
            tally.has_expired |= expired;
            *summary
        }
        Piece::Samples { hour } => return count_in_edge(segments, tally, series, *hour, times),
    };
    tally.join(summary);
    Ok(())
}

/// Counts what `times` holds of an hour that it cuts, or that is open.
fn count_in_edge(segments: &Segments, tally: &mut Tally, series: SeriesId, hour: i64, times: &Times) -> Result<()> {
    let chunk = segments.lazy_chunk(series, hour, Reuse::Again)?;
    if let Some(value) = chunk.values.constant() {
        tally.join_constant(&chunk.stamps, times, value);
        return Ok(());
    }
    if tally.detail < Detail::Spread
        && let Some(rollups) = HourRollups::find_unless_open(segments, series, hour, times, HOUR_MS)?
    {
        tally.join_samples(&chunk, &(times.start..rollups.times.start))?;
        tally.join_rollups(&chunk.stamps, &rollups)?;
        return tally.join_samples(&chunk, &(rollups.times.end..times.end));
    }
    tally.join_samples(&chunk, times)
}

/// The histogram has found each percentile's bucket, so only the samples in those three need ordering.
/// `None` if some could not be read.
fn exact_percentiles(
    segments: &Segments,
    series: SeriesId,
    times: &Times,
    ranks: &[Rank; 3],
) -> Result<Option<[i64; 3]>> {
    let mut weights = BTreeMap::<i64, i64>::new();
    let meets = |min: i64, max: i64| ranks.iter().any(|rank| min <= *rank.values.end() && *rank.values.start() <= max);
    for piece in split_into_pieces(segments, series, times, false)? {
        let hour = *piece.hours().start();
        let mut stretches = vec![times.clone()];
        if let Piece::Hour { row, summary, .. } = &piece {
            if !meets(summary.min, summary.max) {
                continue;
            }
            if let Some(rollups) = HourRollups::find(segments, series, row, hour, &times_of(hour), HOUR_MS)? {
                stretches.clear();
                rollups.each(|slot, rollup| stretches.extend(meets(rollup.min, rollup.max).then_some(slot)))?;
            }
        }
        let chunk = segments.lazy_chunk(series, hour, Reuse::Once)?;
        let after = segments.next_at(series, times_of(hour).end)?;
        for range in stretches.iter().map(|stretch| chunk.stamps.within(stretch)) {
            let values = chunk.values.get(range.clone())?;
            let mut end = range.start;
            for plateau in values.chunk_by(|a, b| a == b) {
                end += plateau.len();
                if meets(plateau[0], plateau[0]) {
                    let last = chunk.stamps.sample(end - 1, plateau[0]);
                    let next_at = if end < chunk.stamps.len() { Some(chunk.stamps.at(end)) } else { after };
                    *weights.entry(last.value).or_default() += chunk.stamps.weight(end - plateau.len()..end - 1)
                        + last.stands(next_at).min(times.end - last.at);
                }
            }
        }
    }
    let [p50, p95, p99] = ranks.each_ref().map(|rank| {
        let mut left = rank.weight;
        weights.range(rank.values.clone()).find_map(|(&value, weight)| {
            left -= weight;
            (left <= 0).then_some(value)
        })
    });
    let is_whole = !segments.has_damage(series.gpu.0, hours_in(times));
    Ok(p50.zip(p95).zip(p99).map(|((p50, p95), p99)| [p50, p95, p99]).filter(|_| is_whole))
}
