//! Up to which time it is safe to export. A backend that takes one point from the future may refuse the present.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, format_duration_ms};
use gpulore_model::{Clock, Timestamp};

/// A smaller step of the clock is a correction, which backends tolerate.
const LEAP_MS: i64 = 2 * MINUTE_MS;
/// A clock that stays ahead for this long was wrong before, and is right now.
const HOLD_MS: i64 = HOUR_MS;
/// A recorder that seems to have been off for longer has more likely started under a wrong clock.
const LONGEST_REST_MS: i64 = 300 * DAY_MS;
const MAX_LEFT_CURSORS: usize = 8;

pub struct Horizon {
    clock: Arc<dyn Clock>,
    trusted: Trusted,
    /// Where the cursor stood each time that the clock fell behind it, as one does that starts in 1970. Latest first.
    pub left_at: Vec<Timestamp>,
}

/// The last reading of the wall clock that was believed.
struct Trusted {
    at: Timestamp,
    since_boot: Duration,
}

struct Reading {
    now: Timestamp,
    since_boot: Duration,
    /// Since the trusted reading.
    passed_ms: i64,
    /// Of where the clock would be by now, had it not stepped.
    ahead_ms: i64,
}

#[derive(Default)]
pub struct ClockVerdict {
    pub until: Timestamp,
    pub held_because: Option<String>,
    /// The earliest that the clock can have stepped, by its new time, when that step is first believed.
    pub stepped_at: Option<Timestamp>,
    /// Where export must go on, if not from the cursor.
    pub new_cursor: Option<Timestamp>,
    /// How much that leaves behind, of the time before the clock stepped.
    pub abandoned_ms: i64,
}

impl Horizon {
    pub fn new(clock: Arc<dyn Clock>, cursor: Timestamp, left_at: Vec<Timestamp>) -> Self {
        let believed = Some(clock.now()).filter(|&now| now - cursor <= LONGEST_REST_MS).unwrap_or(cursor);
        Self { trusted: Trusted { at: believed, since_boot: clock.since_boot() }, clock, left_at }
    }

    /// The time to stamp a probe with. It also keeps watch on the clock while a batch waits out an outage.
    pub fn present(&mut self) -> Timestamp {
        let reading = self.read();
        if reading.ahead_ms.abs() <= LEAP_MS {
            self.trusted = Trusted { at: reading.now, since_boot: reading.since_boot };
        }
        if self.distrusts(&reading) { reading.now - reading.ahead_ms } else { reading.now }
    }

    fn read(&self) -> Reading {
        let now = self.clock.now();
        let since_boot = self.clock.since_boot();
        let passed_ms = since_boot.saturating_sub(self.trusted.since_boot).as_millis() as i64;
        Reading { now, since_boot, passed_ms, ahead_ms: now - (self.trusted.at + passed_ms) }
    }

    /// The cursor to go on from, if the clock has leapt back to where it was before it fell behind.
    fn returned_to(&self, reading: &Reading) -> Option<Timestamp> {
        let is_near = |left_at: &Timestamp| (-LEAP_MS..LONGEST_REST_MS).contains(&(reading.now - *left_at));
        self.left_at.iter().copied().find(is_near).filter(|_| reading.ahead_ms > LEAP_MS)
    }

    fn distrusts(&self, reading: &Reading) -> bool {
        reading.ahead_ms > LEAP_MS && reading.passed_ms < HOLD_MS && self.returned_to(reading).is_none()
    }

    pub fn look(&mut self, cursor: Timestamp) -> ClockVerdict {
        let reading = self.read();
        let Reading { now, since_boot, passed_ms, ahead_ms } = reading;
        self.left_at.retain(|&left_at| left_at > cursor);
        if self.distrusts(&reading) {
            let ahead = format_duration_ms(ahead_ms / 1000 * 1000);
            let hold = format_duration_ms(HOLD_MS);
            let why = format!("the clock leapt {ahead} ahead; export waits for it to return, for {hold} at most");
            return ClockVerdict { until: self.trusted.at, held_because: Some(why), ..ClockVerdict::default() };
        }
        let mut new_cursor = self.returned_to(&reading);
        self.left_at.retain(|&left_at| new_cursor.is_none_or(|resumed| left_at > resumed));
        self.trusted = Trusted { at: now, since_boot };
        let stepped_at = (ahead_ms.abs() > LEAP_MS).then(|| now - passed_ms);
        if cursor > now + LEAP_MS {
            self.left_at.truncate(MAX_LEFT_CURSORS - 1);
            self.left_at.push(cursor);
            new_cursor = Some(stepped_at.unwrap_or(now));
        }
        let abandoned_ms = new_cursor.map_or(0, |_| (now - ahead_ms - cursor).max(0));
        ClockVerdict { until: now, held_because: None, stepped_at, new_cursor, abandoned_ms }
    }
}
