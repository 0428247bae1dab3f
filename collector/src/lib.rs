//! Records this machine's GPUs, their processes and the driver's errors.
//!
//! A [`Collector`] starts a few plain threads. Those of `poll` call the driver through the traits of `driver`, which
//! `nvml` implements, and report to the state machine in `state`. That records the samples and knows each GPU's
//! status. `owner` says whose a process is. Every other [source](source::Source), such as the kernel log, the process
//! trees of `jobs` or a scheduler's `allocations`, is polled on a thread of its own.
//! All events reach the store through `events`. No question ever causes a driver call.

mod allocations;
mod bus;
mod collector;
mod compat;
mod context;
mod driver;
mod events;
mod host;
mod jobs;
mod kernel_log;
mod nvml;
mod outlet;
mod owner;
mod poll;
mod power;
mod proc_files;
mod settings;
mod source;
mod state;
mod watchdog;

pub use allocations::AllocationSettings;
pub use collector::Collector;
pub use compat::*;
pub use jobs::{RunClaim, RunEnd};
pub use power::has_battery;
pub use settings::Settings;
