//! One figure for a window: summaries for what lies inside it, samples only for its edges.

use std::collections::BTreeMap;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Aggregate, Detail, SeriesId, Timestamp};

use crate::codec::histogram::{Histogram, Rank};
use crate::codec::summary::{Moments, Summary};
use crate::codec::time::{Times, hours_in};
use crate::error::{Fault, Result};
use crate::query::pieces::{HourlyPart, Piece, split_into_pieces, widen};
use crate::segment::reader::{CacheKey, Reuse, Segments};
use crate::segment::schema::Part;

const PERCENTS: [u64; 3] = [50, 95, 99];

#[derive(Default)]
struct Tally {
    summary: Option<Summary>,
    histogram: Option<Histogram>,
    has_expired: bool,
    hour_histograms: HourlyPart,
}

pub(crate) fn aggregate(segments: &Segments, series: SeriesId, asked: &Times, detail: Detail) -> Result<Aggregate> {
    if asked.is_empty() {
        return Ok(Aggregate::default());
    }
    let wants_percentiles = detail == Detail::Percentiles && !series.metric.is_counter();
    // A question asks for a series' coverage first, and for its figures next.
    segments.cached(CacheKey::Aggregate(series, asked.start, asked.end, wants_percentiles), Reuse::Again, || {
        Ok((sum_up(segments, series, asked, wants_percentiles)?, size_of::<Aggregate>()))
    })
}

fn sum_up(segments: &Segments, series: SeriesId, asked: &Times, wants_percentiles: bool) -> Result<Aggregate> {
    let (metric, times) = (series.metric, widen(segments, series.gpu.0, asked)?);
    let mut tally = Tally { histogram: wants_percentiles.then(Histogram::default), ..Tally::default() };
    for piece in split_into_pieces(segments, series, &times, true)? {
        segments.tolerate(series.gpu.0, piece.hours(), count_in(segments, &mut tally, series, &piece, &times))?;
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
        stddev: Some(if summary.min == summary.max {
            0.0
        } else {
            metric.to_unit((moments.squares / moments.weight as f64).sqrt())
        }),
        percentiles,
        approximate,
        increase: metric.is_counter().then(|| metric.to_unit(summary.increase as f64)),
        resets: metric.is_counter().then_some(summary.resets),
    })
}

fn count_in(segments: &Segments, tally: &mut Tally, series: SeriesId, piece: &Piece, times: &Times) -> Result<()> {
    let (metric, histogram) = (series.metric, tally.histogram.as_mut());
    let summary = match piece {
        Piece::Day { day, row } => {
            let summary = segments.day_summary(metric, *day, row)?;
            if let Some(histogram) = histogram {
                histogram.add_encoded(&row.summaries.read(segments.rows(), Part::DayHistogram.of(metric))?)?;
            }
            tally.has_expired |= row.expired != 0;
            summary
        }
        Piece::Hour { hour, row, summary, expired } => {
            match histogram {
                Some(histogram) if summary.min == summary.max => histogram.add(summary.min, summary.moments.weight),
                Some(histogram) => {
                    let read = || row.summaries.read(segments.rows(), Part::HourHistograms.of(metric));
                    histogram.add_encoded(tally.hour_histograms.get(*hour, read)?.ok_or(Fault::Damaged)?)?;
                }
                None => {}
            }
            tally.has_expired |= expired;
            *summary
        }
        Piece::Samples { hour } => {
            let chunk = segments.chunk(series, *hour, Reuse::Again)?;
            let range = chunk.between(times.start, times.end);
            let Some(summary) = Summary::of(&chunk, range.clone(), metric) else { return Ok(()) };
            histogram.into_iter().for_each(|histogram| histogram.add_chunk(&chunk, range.clone()));
            summary
        }
    };
    match &mut tally.summary {
        Some(so_far) => {
            if let Some(histogram) = &mut tally.histogram {
                histogram.add(so_far.last.value, so_far.last.stands(Some(summary.first_at)));
            }
            so_far.extend(&summary, metric);
        }
        None => tally.summary = Some(summary),
    }
    Ok(())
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
    for piece in split_into_pieces(segments, series, times, false)? {
        let meets =
            |summary: &Summary, rank: &Rank| summary.min <= *rank.values.end() && *rank.values.start() <= summary.max;
        if matches!(&piece, Piece::Hour { summary, .. } if !ranks.iter().any(|rank| meets(summary, rank))) {
            continue;
        }
        let hour = *piece.hours().start();
        let chunk = segments.chunk(series, hour, Reuse::Once)?;
        let after = segments.next_at(series, (hour + 1) * HOUR_MS)?;
        for (sample, stands) in chunk.weighted(chunk.between(times.start, times.end), after) {
            if ranks.iter().any(|rank| rank.values.contains(&sample.value)) {
                *weights.entry(sample.value).or_default() += stands.min(times.end - sample.at);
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
