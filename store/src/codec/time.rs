//! Times, hours and days as plain numbers. All count from the Unix epoch, in UTC.

use std::ops::{Range, RangeInclusive};

use gpulore_model::Window;
use gpulore_model::time::HOUR_MS;

pub(crate) const HOURS_PER_DAY: i64 = 24;
pub(crate) const ALL_TIMES: Times = Window::ALL.start.0..Window::ALL.end.0;

/// Milliseconds since the epoch, from the start up to but not at the end.
pub(crate) type Times = Range<i64>;

pub(crate) fn hours_in(times: &Times) -> RangeInclusive<i64> {
    hour_of(times.start)..=hour_of(times.end - 1)
}

pub(crate) fn times_of(hour: i64) -> Times {
    hour * HOUR_MS..(hour + 1) * HOUR_MS
}

pub(crate) fn overlap(a: &Times, b: &Times) -> Times {
    a.start.max(b.start)..a.end.min(b.end)
}

pub(crate) fn times_in(window: Window) -> Times {
    overlap(&(window.start.0..window.end.0), &ALL_TIMES)
}

/// The number of the hour that holds a time, both counted from the Unix epoch.
pub(crate) fn hour_of(at: i64) -> i64 {
    at.div_euclid(HOUR_MS)
}

pub(crate) fn day_of(hour: i64) -> i64 {
    hour.div_euclid(HOURS_PER_DAY)
}

pub(crate) fn hours_of_day(day: i64) -> RangeInclusive<i64> {
    day * HOURS_PER_DAY..=(day + 1) * HOURS_PER_DAY - 1
}

/// The hours of a day whose bits are set in `mask`.
pub(crate) fn hours_in_mask(day: i64, mask: u32) -> impl Iterator<Item = i64> {
    hours_of_day(day).take_while(move |_| mask != 0).filter(move |&hour| mask & hour_bit(hour) != 0)
}

/// An hour's bit in the masks of its day.
pub(crate) fn hour_bit(hour: i64) -> u32 {
    1 << hour.rem_euclid(HOURS_PER_DAY)
}
