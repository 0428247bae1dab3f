//! How questions and exports read the past.
//!
//! A [`Querier`] is opened for one question, with that question's [`Hints`] and deadline. It is made of one small
//! trait for each role, so code that needs only series or only processes takes only that trait.
//!
//! Every method takes all the GPUs or series that a question needs, so that a backend can answer with one request.
//! Results are in the order of what was asked for, values are in each metric's unit, and reads may come in any order.

mod events;
mod flags;
mod inventory;
mod jobs;
mod page;
mod processes;
mod series;

use crate::{Allocations, ReadError, Timestamp, Window};

pub use events::{EventQuery, EventReader, EventRecord, FindingReader, Screening};
pub use flags::FlagTimes;
pub use inventory::{Extent, InventoryReader, PresentQuery};
pub use jobs::{JobQuery, JobReader, JobSpan};
pub use page::Page;
pub use processes::{ListDetail, ProcessOrder, ProcessQuery, ProcessReader};
pub use series::{Aggregate, Detail, SeriesReader, Step};

pub trait Querier: InventoryReader + SeriesReader + ProcessReader + JobReader + EventReader + FindingReader {
    /// What the asker should know about the reads so far, such as a damaged hour or a backend's warning.
    fn caveats(&self) -> Vec<Caveat>;

    /// Whether some of what was read came from a simulated node.
    fn is_simulated(&self) -> bool {
        false
    }

    /// The allocations and watches whose `since` to `until` touches `window`, uncut and in no order.
    fn allocations(&self, _window: Window) -> Result<Allocations, ReadError> {
        Ok(Allocations::default())
    }

    /// The same, from a reader for which less is quicker. It may leave out other GPUs, what does not match as a
    /// [process](crate::Allocation::as_process), and with a filter the watches. It may cut them at the window's ends.
    fn allocations_of(&self, query: &JobQuery) -> Result<Allocations, ReadError> {
        self.allocations(query.window)
    }
}

/// The part of the history that a question is about. A querier may leave out the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hints {
    /// `None` for all.
    pub host: Option<String>,
    /// The earliest time that will be read. `None` for the present.
    pub since: Option<Timestamp>,
}

impl Hints {
    pub fn new(host: Option<String>, since: Option<Timestamp>) -> Self {
        Self { host, since }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caveat {
    pub note: String,
    /// Whether something may be missing from the answer.
    pub incomplete: bool,
}
