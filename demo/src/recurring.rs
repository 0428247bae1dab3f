//! Stretches of time that come again every day.

use gpulore_model::time::{HOUR_MS, MINUTE_MS};
use gpulore_model::{Timestamp, Window};

/// Something that lasts `length_ms`, `offset_ms` after each multiple of `period_ms`, which divides a day.
#[derive(Clone, Copy)]
pub struct Recurring {
    period_ms: i64,
    offset_ms: i64,
    length_ms: i64,
}

pub const fn every(period_hours: i64, offset_minutes: i64, length_minutes: i64) -> Recurring {
    Recurring {
        period_ms: period_hours * HOUR_MS,
        offset_ms: offset_minutes * MINUTE_MS,
        length_ms: length_minutes * MINUTE_MS,
    }
}

impl Recurring {
    /// The last one to have begun by `at`.
    pub fn latest(self, at: Timestamp) -> Window {
        let start = (at - self.offset_ms).floor(self.period_ms) + self.offset_ms;
        Window::new(start, start + self.length_ms)
    }

    /// How long all of them have lasted up to `at`.
    pub fn total_ms(self, at: Timestamp) -> i64 {
        let latest = self.latest(at);
        latest.start.0.max(0) / self.period_ms * self.length_ms + (at.min(latest.end) - latest.start)
    }

    pub fn during(self, at: Timestamp) -> Option<Window> {
        Some(self.latest(at)).filter(|window| window.contains(at))
    }

    /// Those that begin or end in `window`.
    pub fn touching(self, window: Window) -> impl Iterator<Item = Window> {
        let all = std::iter::successors(Some(self.latest(window.start)), move |one| {
            Some(self.latest(one.start + self.period_ms))
        });
        let begun = all.take_while(move |one| one.start < window.end);
        begun.filter(move |one| window.contains(one.start) || window.contains(one.end))
    }
}
