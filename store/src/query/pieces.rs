//! A window of a series, cut into the coarsest pieces that will do.

use std::ops::RangeInclusive;
use std::sync::Arc;

use gpulore_model::SeriesId;
use gpulore_model::time::DAY_MS;

use crate::codec::summary::Summary;
use crate::codec::time::{HOURS_PER_DAY, Times, hour_bit, hour_of, hours_in, hours_in_mask, hours_of_day, times_of};
use crate::error::{Fault, Result};
use crate::segment::reader::Segments;
use crate::segment::schema::{DayRow, Part};

pub(crate) enum Piece {
    /// A day that lies wholly in the window.
    Day { day: i64, row: Arc<DayRow> },
    /// A sealed hour whose samples all lie in the window, or one that has expired and so cannot be cut.
    Hour { hour: i64, row: Arc<DayRow>, summary: Summary, expired: bool },
    /// An hour that is open, or that the window cuts.
    Samples { hour: i64 },
}

impl Piece {
    pub fn hours(&self) -> RangeInclusive<i64> {
        match *self {
            Self::Day { day, .. } => hours_of_day(day),
            Self::Hour { hour, .. } | Self::Samples { hour } => hour..=hour,
        }
    }
}

/// In the order of time.
pub(crate) fn split_into_pieces(
    segments: &Segments,
    series: SeriesId,
    times: &Times,
    whole_days: bool,
) -> Result<Vec<Piece>> {
    let (hours, mut open, mut pieces) = (hours_in(times), Vec::new(), Vec::new());
    if times.is_empty() {
        return Ok(pieces);
    }
    for hour in segments.open_hours(series.gpu.0, hours.clone()) {
        open.extend(segments.buffer(series, hour)?.map(|_| hour));
    }
    let days = segments.days(series.gpu.0, hours.clone())?;
    let cut_days = if whole_days { days.len().min(2) } else { days.len() };
    pieces.reserve(days.len() + cut_days * HOURS_PER_DAY as usize);
    for (day, row) in days.iter() {
        for hour in hours_in_mask(*day, row.lost_hours()).filter(|hour| hours.contains(hour)) {
            segments.note_lost(series.gpu.0, hour);
        }
        let is_inside = times.start <= day * DAY_MS && (day + 1) * DAY_MS <= times.end;
        if !row.summaries.has(Part::DaySummary.of(series.metric)) {
            continue;
        }
        if whole_days && is_inside && !open.iter().any(|hour| hours_of_day(*day).contains(hour)) {
            pieces.push(Piece::Day { day: *day, row: row.clone() });
            continue;
        }
        let summaries = segments.summaries(series, *day, row)?;
        for &(hour, summary) in summaries.iter().filter(|(hour, _)| hours.contains(hour) && !open.contains(hour)) {
            let expired = row.expired & hour_bit(hour) != 0;
            if expired || times.contains(&summary.first_at) && times.contains(&summary.last.at) {
                pieces.push(Piece::Hour { hour, row: row.clone(), summary, expired });
            } else if summary.first_at < times.end && summary.last.at >= times.start {
                pieces.push(Piece::Samples { hour });
            }
        }
    }
    if !open.is_empty() {
        pieces.extend(open.into_iter().map(|hour| Piece::Samples { hour }));
        pieces.sort_by_key(|piece| *piece.hours().start());
    }
    Ok(pieces)
}

/// `times`, with each end that lies in an expired hour moved out to that hour's.
pub(crate) fn widen(segments: &Segments, gpu: u32, times: &Times) -> Result<Times> {
    let edge = |at: i64| Ok::<_, Fault>(segments.is_expired((gpu, hour_of(at)))?.then(|| times_of(hour_of(at))));
    let start = edge(times.start)?.map_or(times.start, |hour| hour.start);
    Ok(start..edge(times.end - 1)?.map_or(times.end, |hour| hour.end))
}
