//! What is known of the driver and of each GPU now.
//!
//! [`Machine`] is a pure state machine: it is told the time and what the polling threads saw, and returns what should
//! be recorded. [`Tracker`] shares it between threads and carries that out. `snapshot` and `health` turn its state
//! into answers.

mod gpu;
mod health;
mod inventory;
mod machine;
mod messages;
mod sleep;
mod snapshot;
mod status;
#[cfg(test)]
mod tests;
mod tracker;

pub(crate) use health::{FIRST_READING, figures, not_ready, sources};
pub(crate) use inventory::{KnownGpu, inventory};
pub(crate) use machine::Machine;
pub(crate) use messages::{Epoch, Processes, Report};
pub(crate) use sleep::Power;
pub(crate) use snapshot::snapshot;
pub(crate) use tracker::{Hold, Tracker};
