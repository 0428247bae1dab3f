//! What the threads of one loading of the driver share. The driver is let go of when the last of them has ended.

use std::sync::Arc;
use std::time::Duration;

use crate::context::Context;
use crate::driver::Session;
use crate::state::{Epoch, Hold, Report, Tracker};

pub(super) struct Loaded {
    pub(super) session: Box<dyn Session>,
    // After `session`, so that it is dropped only once the driver has shut down.
    pub(super) _hold: Hold,
    pub(super) epoch: Epoch,
    pub(super) context: Arc<Context>,
    pub(super) tracker: Arc<Tracker>,
}

impl Loaded {
    /// Whether this loading is still the one in use.
    pub(super) fn report(&self, report: Report) -> bool {
        self.tracker.report(self.epoch, report)
    }

    /// Returns early, with `false`, when this loading is no longer wanted.
    pub(super) fn sleep(&self, duration: Duration) -> bool {
        self.tracker.sleep(self.epoch, duration)
    }
}
