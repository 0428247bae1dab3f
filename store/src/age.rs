//! The clock by which history expires.
//!
//! The wall clock can be wrong, so rows are not aged by their timestamps. The store has an age of its own, which grows
//! with the machine's monotonic clock, and each row notes the age at which it was written.
//!
//! Only the wall clock can tell how long the store was closed or the machine asleep. Such an absence is added to the
//! age at once, but expiry leaves it out until the store has run for a day without the clock taking it back.

use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS, SECOND_MS};
use gpulore_model::{Clock, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A longer absence is a wrong clock.
const LONGEST_ABSENCE_MS: i64 = 366 * DAY_MS;
const PROBATION_MS: i64 = DAY_MS;
/// The clocks are not read at the same instant.
const TOLERANCE_MS: i64 = 2 * SECOND_MS;

/// The store's age at some moment, and what the wall clock said then.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct AgeMark {
    pub age_ms: i64,
    pub wall_ms: i64,
}

/// How far the wall clock can be believed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ClockRecord {
    /// How long the store has been open in all. It never falls.
    ran_ms: i64,
    /// Those that are in the age but not trusted yet, oldest first.
    absences: Vec<Absence>,
    /// How far the wall clock has gone back. Making that up again is no absence.
    behind_ms: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Absence {
    length_ms: i64,
    /// By `ran_ms`.
    trusted_at_ms: i64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Age {
    pub mark: AgeMark,
    pub clock: ClockRecord,
}

impl Age {
    /// The age by which rows expire.
    pub fn trusted_ms(&self) -> i64 {
        self.mark.age_ms - self.clock.absences.iter().map(|absence| absence.length_ms).sum::<i64>()
    }

    pub fn later(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, |age| (age.clock.ran_ms, age.mark.age_ms))
    }

    /// Moves on by `ran_ms` of monotonic time, after which the wall clock says `wall_ms`. Of what that has gained,
    /// `absent_ms` at most is an absence, and the rest a leap.
    fn advance(&mut self, ran_ms: i64, wall_ms: i64, absent_ms: i64) {
        let gained_ms = wall_ms - self.mark.wall_ms - ran_ms;
        self.mark = AgeMark { age_ms: self.mark.age_ms + ran_ms, wall_ms };
        self.clock.ran_ms += ran_ms;
        self.clock.absences.retain(|absence| absence.trusted_at_ms > self.clock.ran_ms);
        if gained_ms < -TOLERANCE_MS {
            self.take_back(-gained_ms);
        } else if gained_ms > TOLERANCE_MS {
            let made_up_ms = gained_ms.min(self.clock.behind_ms);
            self.clock.behind_ms -= made_up_ms;
            self.add_absence((gained_ms - made_up_ms).min(absent_ms));
        }
    }

    fn add_absence(&mut self, length_ms: i64) {
        if !(1..=LONGEST_ABSENCE_MS).contains(&length_ms) {
            return;
        }
        self.mark.age_ms += length_ms;
        // Rounded, so that there are 25 at most however often the store is opened.
        let trusted_at_ms = Timestamp(self.clock.ran_ms + PROBATION_MS).ceil(HOUR_MS).0;
        match self.clock.absences.last_mut() {
            Some(latest) if latest.trusted_at_ms == trusted_at_ms => latest.length_ms += length_ms,
            _ => self.clock.absences.push(Absence { length_ms, trusted_at_ms }),
        }
    }

    /// There is no telling whether the clock was wrong before or is wrong now, so this allows for both.
    fn take_back(&mut self, mut step_ms: i64) {
        self.clock.behind_ms += step_ms;
        for absence in self.clock.absences.iter_mut().rev() {
            let undone_ms = absence.length_ms.min(step_ms);
            absence.length_ms -= undone_ms;
            self.mark.age_ms -= undone_ms;
            step_ms -= undone_ms;
        }
    }
}

/// The age of a store that is open.
pub(crate) struct AgeClock {
    clock: Arc<dyn Clock>,
    latest: Mutex<LatestAge>,
}

struct LatestAge {
    age: Age,
    awake_ms: i64,
    since_boot_ms: i64,
}

impl AgeClock {
    pub fn resume(clock: Arc<dyn Clock>, mut age: Age) -> Self {
        age.advance(0, clock.now().0, i64::MAX);
        let awake_ms = clock.awake().as_millis() as i64;
        let since_boot_ms = clock.since_boot().as_millis() as i64;
        Self { clock, latest: Mutex::new(LatestAge { age, awake_ms, since_boot_ms }) }
    }

    pub fn now(&self) -> Age {
        let mut latest = self.latest.lock();
        let ran_ms = self.clock.awake().as_millis() as i64 - latest.awake_ms;
        let passed_ms = self.clock.since_boot().as_millis() as i64 - latest.since_boot_ms;
        latest.awake_ms += ran_ms;
        latest.since_boot_ms += passed_ms;
        latest.age.advance(ran_ms, self.clock.now().0, passed_ms - ran_ms);
        latest.age.clone()
    }
}
