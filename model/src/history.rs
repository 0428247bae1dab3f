//! Where the past is kept: in a store, or in a fleet's backend.

use crate::{Deadline, Hints, Querier, ReadError, compat};

/// Implement `querier`. Each of it and `reader` is by default made of the other.
pub trait History: Send + Sync {
    /// Opens the history for one question. Keep it briefly: it may cache what it reads, and hold a snapshot open.
    /// Its reads stop with [`ReadError::Interrupted`] once `deadline` has passed.
    #[allow(deprecated)]
    fn querier(&self, hints: &Hints, deadline: &Deadline) -> Result<Box<dyn Querier + '_>, ReadError> {
        Ok(compat::querier_of(self.reader()?, hints, deadline))
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    #[deprecated(note = "use `querier`")]
    #[allow(deprecated)]
    fn reader(&self) -> Result<Box<dyn compat::Reader + '_>, ReadError> {
        Ok(compat::reader_of(self.querier(&compat::hints(), &Deadline::NEVER)?))
    }
}

/// What a history does differently from a local store, whose values are the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// It is other machines' history, so it says nothing of the one that this process runs on.
    pub of_other_machines: bool,
    /// Live questions are answered by [`crate::InventoryReader::present`], since no collector is at hand.
    pub knows_the_present: bool,
    /// Each GPU's details cost requests of their own, so an answer has totals, and rows for this many GPUs at most.
    pub most_detailed_gpus: Option<usize>,
    /// [`crate::ProcessOrder::Lifetime`] puts the steepest processes first, rather than the longest-lived.
    pub ranks_by_growth: bool,
}
