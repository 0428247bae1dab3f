//! The host's side of jobs: which processes a `gpulore run` has claimed, and what each job's process tree uses.
//!
//! `runs` holds the claims. `accounts` is the source: it follows each run, and each other job while that is on a GPU,
//! and records its [`JobAccount`](gpulore_model::JobAccount). For that, `family` finds a job's processes, `tree` adds
//! up what they use, and `cores` says how many cores they may use. Only files that anyone may read are read.

mod accounts;
mod claim;
mod cores;
mod family;
mod runs;
mod tree;

pub(crate) use accounts::Accounts;
pub use claim::{RunClaim, RunEnd};
pub(crate) use runs::Runs;
