//! When to stop working on a question: once its time is up, or once its caller has gone.
//!
//! Each call carries a [`Deadline`]. Whatever loops or waits on the call's behalf asks [`Deadline::check`] between
//! steps and passes the error up. The surface that took the call holds its [`Caller`], and drops that when the
//! connection closes or the call is cancelled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The default never passes. Clones share their caller.
#[derive(Clone, Debug, Default)]
pub struct Deadline {
    at: Option<Instant>,
    caller_has_gone: Option<Arc<AtomicBool>>,
}

/// Whoever waits for an answer. Dropping it cancels the work.
#[derive(Debug, Default)]
pub struct Caller {
    has_gone: Arc<AtomicBool>,
}

/// Why work was stopped before its end. It says nothing about the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Interrupted {
    #[error("the question was not answered in time; ask about fewer GPUs, fewer metrics or a shorter window")]
    TimedOut,
    #[error("the caller left before the answer was ready")]
    Cancelled,
}

impl Deadline {
    pub const NEVER: Self = Self { at: None, caller_has_gone: None };
    /// What a server gives a question. Its own client waits a little longer, and so hears why there is no answer.
    pub const LONGEST_QUESTION: Duration = Duration::from_secs(100);

    /// The same deadline, or `limit` from now if that is sooner.
    #[must_use]
    pub fn within(self, limit: Duration) -> Self {
        let at = [self.at, Instant::now().checked_add(limit)].into_iter().flatten().min();
        Self { at, ..self }
    }

    /// Costs one reading of the clock, so it can be called for every chunk, but not for every sample.
    pub fn check(&self) -> Result<(), Interrupted> {
        if self.caller_has_gone.as_ref().is_some_and(|has_gone| has_gone.load(Ordering::Relaxed)) {
            Err(Interrupted::Cancelled)
        } else if self.remaining() == Some(Duration::ZERO) {
            Err(Interrupted::TimedOut)
        } else {
            Ok(())
        }
    }

    /// `None` if there is no time limit.
    pub fn remaining(&self) -> Option<Duration> {
        self.at.map(|at| at.saturating_duration_since(Instant::now()))
    }
}

impl Caller {
    /// A deadline that passes when this caller is dropped.
    pub fn deadline(&self) -> Deadline {
        Deadline { at: None, caller_has_gone: Some(self.has_gone.clone()) }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.has_gone.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_cancelled_when_its_caller_has_gone() {
        let caller = Caller::default();
        let deadline = caller.deadline().within(Duration::MAX);
        assert_eq!(deadline.check(), Ok(()));
        drop(caller);
        assert_eq!(deadline.check(), Err(Interrupted::Cancelled));
    }

    #[test]
    fn a_later_limit_does_not_extend_an_earlier_one() {
        let deadline = Deadline::NEVER.within(Duration::ZERO).within(Duration::from_secs(60));
        assert_eq!(deadline.check(), Err(Interrupted::TimedOut));
    }
}
