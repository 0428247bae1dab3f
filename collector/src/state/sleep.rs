//! When to let go of idle GPUs so that they can suspend, and when to take them up again.
//!
//! Reading a GPU keeps it awake, and so does merely having the driver loaded. The driver is loaded for all GPUs or for
//! none, so they sleep together.

use std::time::Duration;

/// The GPUs must have been idle for ten readings, or for this long.
const IDLE: Duration = Duration::from_secs(10);
const IDLE_READINGS: u32 = 10;
/// The driver suspends a GPU after 5 s of quiet. One that is awake after this long is kept so by another program.
const TIME_TO_SUSPEND: Duration = Duration::from_secs(30);
/// Nothing is recorded during such a vain try, so each makes the wait for the next this many times longer.
const BACKOFF: u32 = 6;
const LONGEST_IDLE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Power {
    /// It may not suspend, or sysfs does not have it.
    AlwaysOn,
    Awake,
    Suspended,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    LetGo,
    TakeUp,
    /// They have stayed awake for this long without being read.
    GiveUp(Duration),
}

/// Its times are in running time.
#[derive(Default)]
pub(super) struct Sleep {
    idle_since: Option<Duration>,
    vain_tries: u32,
    /// While they are let go of: since when, and which of them have suspended.
    rest: Option<(Duration, Vec<bool>)>,
}

impl Sleep {
    pub(super) fn is_resting(&self) -> bool {
        self.rest.is_some()
    }

    /// Until then, a job may have started unseen.
    pub(super) fn have_all_suspended(&self) -> bool {
        self.rest.as_ref().is_some_and(|(_, have_suspended)| !have_suspended.contains(&false))
    }

    /// A job is reason enough for a GPU to have stayed awake, so the tries so far say nothing of the next.
    pub(super) fn see_a_job(&mut self) {
        self.vain_tries = 0;
    }

    /// For when something else ends the rest, such as a pause.
    pub(super) fn interrupt(&mut self) {
        self.rest = None;
        self.idle_since = None;
    }

    pub(super) fn see(&mut self, powers: &[Power], are_idle: bool, now: Duration, interval: Duration) -> Option<Step> {
        let may_suspend = !powers.is_empty() && !powers.contains(&Power::AlwaysOn);
        let Some((since, have_suspended)) = &mut self.rest else {
            self.idle_since = (are_idle && may_suspend).then(|| self.idle_since.unwrap_or(now));
            let needed = IDLE.min(interval * IDLE_READINGS).saturating_mul(BACKOFF.saturating_pow(self.vain_tries));
            self.idle_since.filter(|since| now - *since >= needed.min(LONGEST_IDLE))?;
            self.rest = Some((now, vec![false; powers.len()]));
            return Some(Step::LetGo);
        };
        let mut has_woken = false;
        for (power, has_suspended) in powers.iter().zip(have_suspended.iter_mut()) {
            has_woken |= *has_suspended && *power == Power::Awake;
            *has_suspended |= *power == Power::Suspended;
        }
        let step = match now - *since {
            _ if has_woken || !may_suspend => Step::TakeUp,
            waited if waited >= TIME_TO_SUSPEND && have_suspended.contains(&false) => Step::GiveUp(waited),
            _ => return None,
        };
        self.vain_tries = if step == Step::TakeUp { 0 } else { self.vain_tries.saturating_add(1) };
        self.interrupt();
        Some(step)
    }
}

#[cfg(test)]
mod tests {
    use super::Power::{AlwaysOn, Awake, Suspended};
    use super::*;

    /// The steps, each with its second.
    fn run(seconds: u64, state: impl Fn(u64) -> (Vec<Power>, bool)) -> Vec<(u64, Step)> {
        let mut sleep = Sleep::default();
        let step = |second| {
            let (powers, are_idle) = state(second);
            Some((second, sleep.see(&powers, are_idle, Duration::from_secs(second), Duration::from_secs(1))?))
        };
        (0..seconds).filter_map(step).collect()
    }

    #[test]
    fn an_idle_gpu_is_let_go_of_until_it_wakes() {
        let steps = run(505, |second| (vec![if (25..500).contains(&second) { Suspended } else { Awake }], second != 7));
        assert_eq!(steps, [(18, Step::LetGo), (500, Step::TakeUp)]);
    }

    #[test]
    fn a_gpu_that_stays_awake_is_tried_ever_less_often() {
        let vain = || Step::GiveUp(TIME_TO_SUSPEND);
        let steps = run(500, |_| (vec![Suspended, Awake], true));
        assert_eq!(steps, [(10, Step::LetGo), (40, vain()), (101, Step::LetGo), (131, vain()), (492, Step::LetGo)]);
    }

    #[test]
    fn a_try_that_a_job_has_spoilt_does_not_put_off_the_next() {
        let mut sleep = Sleep { vain_tries: 3, ..Sleep::default() };
        sleep.see_a_job();
        let steps =
            [0, 10].map(|second| sleep.see(&[Awake], true, Duration::from_secs(second), Duration::from_secs(1)));
        assert_eq!(steps, [None, Some(Step::LetGo)]);
    }

    #[test]
    fn one_gpu_that_cannot_suspend_keeps_all_recorded() {
        assert_eq!(run(100, |_| (vec![Awake, AlwaysOn], true)), []);
        assert_eq!(run(100, |_| (Vec::new(), true)), []);
    }
}
