//! When a target may next be sent to: soon after a quiet time, seldom in a storm, and later after each failure.

use std::time::Duration;

/// Lets the faults that come together go as one message, and is within Slack's limit.
const GAP: Duration = Duration::from_secs(3);
/// After a burst of messages, there is one in each period.
const BURST: u32 = 4;
const PERIOD: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(15);
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(3600);

/// All times are the machine's time awake, which never steps.
#[derive(Default)]
pub struct Pace {
    /// Nothing is sent before this.
    not_before: Duration,
    /// When a whole burst is allowed again.
    rested_at: Duration,
    failures: u32,
}

impl Pace {
    pub fn allows_a_request(&self, awake: Duration) -> bool {
        awake >= self.not_before
    }

    pub fn allows_news(&self, awake: Duration) -> bool {
        self.rested_at <= awake + PERIOD * (BURST - 1)
    }

    pub fn sent(&mut self, had_news: bool, awake: Duration) {
        self.failures = 0;
        if had_news {
            self.not_before = awake + GAP;
            self.rested_at = (self.rested_at.max(awake) + PERIOD).min(awake + PERIOD * BURST);
        }
    }

    pub fn failed(&mut self, asked_wait: Option<Duration>, awake: Duration) {
        let own_wait = Duration::from_secs(2u64.saturating_pow(self.failures)).min(LONGEST_RETRY);
        self.not_before = awake + own_wait.max(asked_wait.unwrap_or_default().min(LONGEST_ASKED_WAIT));
        self.failures = self.failures.saturating_add(1);
    }
}
