//! The thread that keeps time. It lets the state machine notice GPUs that have stopped answering, and compares the
//! clocks to find suspends and steps. A memo of when it last ran tells the next collector how long nothing recorded.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::Severity::{Info, Warning};
use gpulore_model::time::{SECOND_MS, format_duration_ms};
use gpulore_model::{Cause, Event, EventKind, Timestamp};
use serde::{Deserialize, Serialize};

use crate::context::{Context, Now};
use crate::source::Source;
use crate::state::{Machine, Tracker};

const POLLS_PER_FLUSH: u64 = 4;
/// The clocks must part by this much between two polls. NTP's slewing never does.
const LEAST_JUMP_MS: i64 = SECOND_MS / 2;
const MEMO: &str = "collector.alive";

/// The last moment at which a collector was running.
#[derive(Serialize, Deserialize)]
struct Alive {
    at: Timestamp,
    boot_id: Option<String>,
}

pub(crate) struct Watchdog {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    last: Now,
    polls: u64,
}

impl Source for Watchdog {
    const NAME: &str = "watchdog";
    const PERIOD: Duration = Duration::from_millis(250);

    fn poll(&mut self) -> Result<String, String> {
        self.tracker.update(Machine::reconcile);
        self.compare_clocks();
        self.polls += 1;
        if self.polls.is_multiple_of(POLLS_PER_FLUSH) {
            self.context.events.lock().flush();
            self.note_alive();
        }
        Ok(String::new())
    }

    fn finish(&mut self) {
        self.compare_clocks();
        self.note_alive();
    }
}

impl Watchdog {
    /// Records what happened since the last collector stopped, and goes on with a pause that it left.
    pub(crate) fn new(context: Arc<Context>, tracker: Arc<Tracker>) -> Self {
        let watchdog = Self { last: context.now(), polls: 0, context, tracker };
        if let Some(alive) = watchdog.context.outlet.recall::<Alive>(MEMO) {
            watchdog.context.events.lock().end_abandoned(alive.at);
            watchdog.account_for_absence(&alive);
        }
        watchdog.note_alive();
        watchdog.tracker.update(Machine::continue_pause);
        watchdog
    }

    fn note_alive(&self) {
        self.context.outlet.remember(MEMO, &Alive { at: self.last.wall, boot_id: self.context.boot_id.clone() });
    }

    fn account_for_absence(&self, alive: &Alive) {
        let now = self.last.wall;
        if alive.boot_id.as_ref().zip(self.context.boot_id.as_ref()).is_some_and(|(then, now)| then != now) {
            let at = (now - self.last.since_boot.as_millis() as i64).max(alive.at).min(now);
            self.raise(Event::new(at, EventKind::Reboot, Info, "The machine was restarted."));
        }
        if now - alive.at <= -LEAST_JUMP_MS {
            self.clock_stepped(now, now - alive.at);
        } else if now - alive.at > self.context.settings.interval_ms {
            self.gap(alive.at, now, Cause::NotRunning, "Nothing was recorded while gpulore was not running.");
        }
    }

    fn compare_clocks(&mut self) {
        let now = self.context.now();
        let then = std::mem::replace(&mut self.last, now);
        let passed_ms = now.since_boot.as_millis() as i64 - then.since_boot.as_millis() as i64;
        let awake_ms = now.awake.saturating_sub(then.awake).as_millis() as i64;
        if passed_ms - awake_ms >= LEAST_JUMP_MS {
            let message = "Nothing was recorded while the machine was suspended.";
            self.gap(then.wall, then.wall + passed_ms, Cause::Suspend, message);
        }
        let step_ms = now.wall - then.wall - passed_ms;
        if step_ms.abs() >= LEAST_JUMP_MS {
            self.clock_stepped(now.wall, step_ms);
        }
    }

    fn gap(&self, start: Timestamp, end: Timestamp, cause: Cause, message: &str) {
        self.raise(Event { ended_at: Some(end), ..Event::new(start, EventKind::Gap, Info, message).caused_by(cause) });
    }

    fn clock_stepped(&self, now: Timestamp, step_ms: i64) {
        let size = format_duration_ms((step_ms.abs() + SECOND_MS / 2) / SECOND_MS * SECOND_MS);
        self.raise(if step_ms > 0 {
            let message = format!("The clock stepped forward by {size}; that stretch has no samples.");
            Event::new(now, EventKind::ClockStep, Info, message).because("forward")
        } else {
            let message =
                format!("The clock stepped back by {size}; new samples are lost where it repeats recorded time.");
            Event::new(now, EventKind::ClockStep, Warning, message).because("back")
        });
    }

    fn raise(&self, event: Event) {
        self.context.events.lock().raise(None, event);
    }
}
