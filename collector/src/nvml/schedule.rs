//! When each of a GPU's readings is due.
//!
//! Polling takes locks in the driver that jobs need too, so slow calls have a budget of time, which the GPUs share
//! equally. While a GPU is over its share, the reading that costs it the most is taken half as often.

use std::time::Duration;

use gpulore_model::Timestamp;
use gpulore_model::time::SECOND_MS;

use crate::driver::{Pacing, TIME_BUDGET};

/// A reading that is quicker than this is never slowed down, and is outside the budget.
const QUICK: Duration = Duration::from_millis(1);
/// Slowing down stops once a period is this long.
const SLOWEST_MS: i64 = 16 * SECOND_MS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    EveryTick,
    /// At most once a second.
    Costly,
    /// Every ten ticks.
    SlowMoving,
}

/// One reading's turns.
struct Pace {
    name: &'static str,
    usual_ms: i64,
    period_ms: i64,
    least_spacing_ms: i64,
    due: Option<Timestamp>,
    /// How long the last turns took, newest last.
    took: [Duration; 3],
}

impl Pace {
    /// The least of the last turns, so that a hang or a preemption or two changes nothing. `None` if that is quick.
    fn cost(&self) -> Option<Duration> {
        self.took.into_iter().min().filter(|cost| *cost >= QUICK)
    }
}

/// Readings are known by their position in the list that it was made from.
pub(super) struct Schedule {
    interval_ms: i64,
    /// The share of all time that this GPU's slow calls may take.
    budget: f64,
    paces: Vec<Pace>,
}

impl Schedule {
    pub(super) fn new(readings: impl Iterator<Item = (&'static str, Tier)>, interval_ms: i64, gpu_count: u32) -> Self {
        let pace = |(name, tier)| {
            let (usual_ms, least_spacing_ms) = match tier {
                Tier::EveryTick => (interval_ms, 0),
                Tier::Costly => (Timestamp(SECOND_MS).ceil(interval_ms).0, SECOND_MS),
                Tier::SlowMoving => (10 * interval_ms, 0),
            };
            Pace { name, usual_ms, period_ms: usual_ms, least_spacing_ms, due: None, took: Default::default() }
        };
        Self { interval_ms, budget: TIME_BUDGET / f64::from(gpu_count.max(1)), paces: readings.map(pace).collect() }
    }

    pub(super) fn period_ms(&self, reading: usize) -> i64 {
        self.paces[reading].period_ms
    }

    pub(super) fn is_slow(&self, reading: usize) -> bool {
        self.paces[reading].cost().is_some()
    }

    pub(super) fn is_due(&self, reading: usize, at: Timestamp) -> bool {
        self.paces[reading].due.is_none_or(|due| at >= due)
    }

    /// Whether the next turn may be taken now. That leaves the number of calls as it is.
    pub(super) fn may_advance(&self, reading: usize, at: Timestamp) -> bool {
        let pace = &self.paces[reading];
        pace.due.is_none_or(|due| at > due - pace.period_ms)
    }

    pub(super) fn make_all_due(&mut self) {
        self.paces.iter_mut().for_each(|pace| pace.due = None);
    }

    pub(super) fn done(&mut self, reading: usize, at: Timestamp, took: Duration) {
        let [_, older, old] = self.paces[reading].took;
        self.paces[reading].took = [older, old, took];
        let period_ms = self.affordable_period_ms(reading);
        let pace = &mut self.paces[reading];
        let turn = pace.due.unwrap_or(at).max(at);
        let on_grid = (turn + period_ms).floor(self.interval_ms);
        pace.due = Some(on_grid.max((turn + pace.least_spacing_ms).ceil(self.interval_ms)));
        pace.period_ms = period_ms;
    }

    fn affordable_period_ms(&self, reading: usize) -> i64 {
        if !self.is_slow(reading) {
            return self.paces[reading].usual_ms;
        }
        let mut plan: Vec<_> = self.paces.iter().map(|pace| (pace.cost().unwrap_or_default(), pace.usual_ms)).collect();
        let share = |&(cost, period_ms): &(Duration, i64)| load(cost, period_ms);
        // What is as slow as it gets is left out, or one hopeless call would slow all the others down with it.
        let can_slow = |planned: &(Duration, i64)| planned.1 < SLOWEST_MS;
        while plan.iter().filter(|planned| can_slow(planned)).map(share).sum::<f64>() > self.budget {
            let dearest =
                plan.iter_mut().filter(|planned| can_slow(planned)).max_by(|a, b| share(a).total_cmp(&share(b)));
            let Some((_, period_ms)) = dearest else { break };
            *period_ms *= 2;
        }
        plan[reading].1
    }

    /// For a reading that the GPU lacks: it is tried again with the slow-moving ones.
    pub(super) fn rest(&mut self, reading: usize, at: Timestamp) {
        let pace = &mut self.paces[reading];
        pace.due = pace.due.max(Some(at + 10 * self.interval_ms));
    }

    pub(super) fn pacing(&self) -> Pacing {
        let typical = |pace: &Pace| {
            let mut took = pace.took;
            took.sort_unstable();
            load(took[1], pace.period_ms)
        };
        let slowed = self.paces.iter().filter(|pace| pace.period_ms > pace.usual_ms);
        Pacing {
            load: self.paces.iter().map(typical).sum(),
            slowed: slowed.map(|pace| (pace.name, pace.period_ms)).collect(),
        }
    }
}

/// The share of all time that a call takes.
fn load(cost: Duration, period_ms: i64) -> f64 {
    cost.as_secs_f64() * 1000.0 / period_ms as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(tiers: &[Tier], gpu_count: u32) -> Schedule {
        Schedule::new(tiers.iter().map(|tier| ("reading", *tier)), 100, gpu_count)
    }

    /// Runs ten seconds with readings that take so many microseconds, and returns the first one's turns.
    fn turns(schedule: &mut Schedule, from: i64, took_us: &[u64], eager: bool) -> Vec<i64> {
        let mut taken = Vec::new();
        for at in (from..from + 10_000).step_by(100).map(Timestamp) {
            for (reading, took_us) in took_us.iter().enumerate() {
                if schedule.is_due(reading, at) || (eager && schedule.may_advance(reading, at)) {
                    schedule.done(reading, at, Duration::from_micros(*took_us));
                    taken.extend((reading == 0).then_some(at.0));
                }
            }
        }
        taken
    }

    #[test]
    fn each_tier_keeps_its_rate() {
        let count = |tier| turns(&mut schedule(&[tier], 1), 0, &[0], false).len();
        assert_eq!([Tier::EveryTick, Tier::Costly, Tier::SlowMoving].map(count), [100, 10, 10]);
    }

    #[test]
    fn taking_turns_early_adds_no_calls_and_leaves_no_gap() {
        let taken = turns(&mut schedule(&[Tier::Costly], 1), 0, &[0], true);
        assert_eq!(taken.len(), 11);
        assert!(taken.windows(2).all(|pair| pair[1] - pair[0] <= 1000));
    }

    #[test]
    fn a_slow_call_gets_a_twentieth_of_the_time_until_it_recovers() {
        let mut schedule = schedule(&[Tier::EveryTick], 1);
        turns(&mut schedule, 0, &[30_000], false);
        assert_eq!(schedule.pacing().slowed, [("reading", 800)]);
        turns(&mut schedule, 10_000, &[0], false);
        assert_eq!(schedule.pacing().slowed, []);
    }

    #[test]
    fn eight_gpus_share_the_budget_and_only_the_dearest_readings_give_way() {
        for (gpu_count, periods_ms) in [(1, [1000, 1000, 100]), (8, [4000, 1000, 100])] {
            let mut schedule = schedule(&[Tier::Costly, Tier::Costly, Tier::EveryTick], gpu_count);
            turns(&mut schedule, 0, &[13_500, 2000, 900], false);
            assert_eq!([0, 1, 2].map(|reading| schedule.period_ms(reading)), periods_ms);
        }
    }

    #[test]
    fn one_hang_slows_nothing_down() {
        let mut schedule = schedule(&[Tier::EveryTick], 1);
        schedule.done(0, Timestamp(0), Duration::from_secs(600));
        assert_eq!(schedule.period_ms(0), 100);
    }
}
