//! The rollups inside a sealed hour: of five minutes, or of one where format 1 stored it.

use std::sync::Arc;

use gpulore_model::SeriesId;
use gpulore_model::time::{HOUR_MS, MINUTE_MS};

use crate::codec::hourly::Hourly;
use crate::codec::minutes::Rollup;
use crate::codec::time::{Times, day_of, overlap, times_of};
use crate::codec::{five_minutes, minutes};
use crate::error::{Result, intact};
use crate::segment::reader::Segments;
use crate::segment::schema::{DayRow, Part};

const LEVELS: [(Part, i64); 2] = [(Part::FiveMinutes, five_minutes::SLOT_MS), (Part::Minutes, MINUTE_MS)];

pub(crate) struct HourRollups {
    part: Arc<Hourly>,
    hour: i64,
    slot_ms: i64,
    /// The whole slots among the times that were asked for. Not empty.
    pub times: Times,
}

impl HourRollups {
    /// Those that lie wholly in `times`, and of which a whole number make a step. Where there are none, also for
    /// damage, the samples give the same answer.
    pub fn find(
        segments: &Segments,
        series: SeriesId,
        row: &DayRow,
        hour: i64,
        times: &Times,
        step_ms: i64,
    ) -> Result<Option<Self>> {
        let Times { start, end } = overlap(times, &times_of(hour));
        for (kind, slot_ms) in LEVELS {
            let times = if end - start == HOUR_MS {
                start..end
            } else {
                (start + slot_ms - 1) / slot_ms * slot_ms..end / slot_ms * slot_ms
            };
            if step_ms % slot_ms == 0
                && !times.is_empty()
                && row.minutes.has(kind.of(series.metric))
                && let Some(part) = intact(segments.hourly(series, day_of(hour), &row.minutes, kind))?
                && part.get(hour).is_some()
            {
                return Ok(Some(Self { part, hour, slot_ms, times }));
            }
        }
        Ok(None)
    }

    /// The same for an hour that may be open.
    pub fn find_unless_open(
        segments: &Segments,
        series: SeriesId,
        hour: i64,
        times: &Times,
        step_ms: i64,
    ) -> Result<Option<Self>> {
        match (segments.buffer(series, hour)?, segments.day(series.gpu.0, day_of(hour))?) {
            (None, Some(row)) => Self::find(segments, series, &row, hour, times, step_ms),
            _ => Ok(None),
        }
    }

    /// Shows `visit` each that has samples, with its slot. The hour's last sample weighs 0.
    #[inline]
    pub fn each(&self, mut visit: impl FnMut(Times, Rollup)) -> Result<()> {
        let bytes = self.part.get(self.hour).unwrap_or_default();
        let start = times_of(self.hour).start;
        let mut visit = |at: i64, rollup| visit(at..at + self.slot_ms, rollup);
        if self.slot_ms == five_minutes::SLOT_MS {
            return five_minutes::decode(bytes, start, &self.times, visit);
        }
        let wanted = (self.times.start - start) / MINUTE_MS..(self.times.end - start) / MINUTE_MS;
        minutes::decode(bytes, wanted, |minute, rollup| visit(start + minute * MINUTE_MS, rollup))
    }
}
