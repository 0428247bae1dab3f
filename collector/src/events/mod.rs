//! Things that happen to GPUs, and how each becomes exactly one event.
//!
//! [`EventLog`] is the way of every event to the store. [`Signals`] finds the events that show in one GPU's readings,
//! with a file each for throttling, error counts and links.

mod counts;
mod links;
mod log;
mod pairing;
mod signals;
#[cfg(test)]
mod tests;
mod throttles;

pub(crate) use links::accept as accept_links;
pub(crate) use log::EventLog;
pub(crate) use pairing::Reporter;
pub(crate) use signals::Signals;
