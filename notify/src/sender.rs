//! One target's turn: what is due, whether it may go now, and what came of it. Reading and posting are the caller's.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::{Clock, Memos, Severity, SourceHealth, Timestamp};
use serde_json::Value;

use crate::alert::Origin;
use crate::body::body;
use crate::finding::Finding;
use crate::ledger::{Ledger, MOST_EPISODES};
use crate::pace::Pace;
use crate::target::{Kind, Target};
use crate::transport::Failure;

/// Alertmanager forgets its alerts when it restarts, so it is given them again this often.
const REPEAT_EVERY: Duration = Duration::from_secs(30);

/// What the senders of one machine share.
#[derive(Clone)]
pub struct Context {
    pub origin: Origin,
    pub least_severity: Severity,
    pub hides_processes: bool,
    pub memos: Arc<dyn Memos>,
    pub clock: Arc<dyn Clock>,
}

pub struct Sender {
    context: Context,
    memo_key: String,
    ledger: Ledger,
    /// The ledger as it was last stored.
    stored: Option<Ledger>,
    pace: Pace,
    repeat_at: Duration,
    pub state: State,
}

/// How a target is doing.
#[derive(Clone, Default)]
pub struct State {
    waiting: usize,
    dropped: u64,
    delivered_at: Option<Timestamp>,
    /// When the present run of failures began, and the latest reason.
    failure: Option<(Timestamp, String)>,
}

impl Sender {
    pub fn new(target: &Target, context: Context) -> Self {
        let memo_key = format!("notify.{}", target.id());
        let stored: Option<Ledger> = context.memos.memo(&memo_key).and_then(|text| serde_json::from_str(&text).ok());
        let mut ledger = stored.clone().unwrap_or_else(|| Ledger::new(context.clock.now()));
        if context.hides_processes {
            ledger.forget_owners();
        }
        Self {
            context,
            memo_key,
            ledger,
            stored,
            pace: Pace::default(),
            repeat_at: Duration::ZERO,
            state: State::default(),
        }
    }

    /// From when the findings of the next turn must be read.
    pub fn horizon(&self) -> Timestamp {
        self.ledger.horizon
    }

    pub fn take_turn(
        &mut self,
        target: &Target,
        findings: Vec<Finding>,
        post: impl FnOnce(&Value) -> Result<(), Failure>,
    ) {
        let Context { origin, least_severity, clock, .. } = &self.context.clone();
        let now = clock.now();
        let awake = clock.awake();
        let troubles = self.ledger.review(findings, *least_severity, now);
        let mut news = self.ledger.news(&troubles, now);
        self.state.waiting = news.len();
        self.state.dropped = self.ledger.dropped;
        if !self.pace.allows_news(awake) && !news.iter().any(|alert| self.ledger.is_urgent(alert)) {
            news.clear();
        }
        let mut alerts = news.clone();
        let repeats = target.kind == Kind::Alertmanager && awake >= self.repeat_at;
        if repeats {
            let standing = self.ledger.standing(&troubles, now).into_iter();
            alerts.extend(standing.filter(|again| news.iter().all(|new| new.trouble != again.trouble)));
        }

        if !alerts.is_empty() && self.pace.allows_a_request(awake) {
            let body = body(target, &alerts, origin, now);
            match body.as_ref().map_or(Ok(()), post) {
                Ok(()) => {
                    self.ledger.record(&news, &troubles, clock.now());
                    self.state.waiting -= news.len();
                    self.repeat_at = if repeats { awake + REPEAT_EVERY } else { self.repeat_at };
                    if body.is_some() {
                        self.pace.sent(!news.is_empty(), clock.awake());
                        self.delivered(target, now);
                    }
                }
                Err(failure) => {
                    self.pace.failed(failure.retry_after, clock.awake());
                    self.fail(target, failure.why);
                }
            }
        }
        self.store_ledger();
    }

    fn delivered(&mut self, target: &Target, now: Timestamp) {
        self.state.delivered_at = Some(now);
        if self.state.failure.take().is_some() {
            tracing::info!("notifications to {target} work again");
        }
    }

    /// Logs the first of a run of failures.
    fn fail(&mut self, target: &Target, why: String) {
        let since = self.state.failure.take().map(|(since, _)| since);
        if since.is_none() {
            tracing::warn!("notifications to {target} wait: {why}");
        }
        self.state.failure = Some((since.unwrap_or(self.context.clock.now()), why));
    }

    fn store_ledger(&mut self) {
        if self.stored.as_ref() != Some(&self.ledger)
            && let Ok(text) = serde_json::to_string(&self.ledger)
        {
            self.context.memos.set_memo(&self.memo_key, text);
            self.stored = Some(self.ledger.clone());
        }
    }
}

impl State {
    pub fn health(&self, target: &Target) -> SourceHealth {
        let latest = match (&self.failure, self.delivered_at) {
            (Some((since, why)), _) => format!("failing since {since}: {why}"),
            (None, Some(at)) => format!("last delivered at {at}"),
            (None, None) => "nothing has been sent since this start".into(),
        };
        let mut detail = format!("{target}: {latest}; {} waiting", self.waiting);
        if self.dropped > 0 {
            detail += &format!("; {} were never sent, since over {MOST_EPISODES} were queued", self.dropped);
        }
        SourceHealth::new(format!("notify_{}_{}", target.kind, target.line), self.failure.is_none(), detail)
    }
}
