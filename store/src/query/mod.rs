//! The top layer: one function for each kind of read, over the [segments](crate::segment) of a snapshot.
//!
//! Each takes the coarsest summaries that will do, and decodes samples only at the edges of its window.

pub(crate) mod aggregate;
pub(crate) mod cover;
pub(crate) mod events;
pub(crate) mod jobs;
pub(crate) mod moment;
pub(crate) mod pieces;
pub(crate) mod processes;
pub(crate) mod ranking;
mod rollups;
mod sieve;
pub(crate) mod snapshot;
pub(crate) mod steps;
pub(crate) mod top;
pub(crate) mod usage;
