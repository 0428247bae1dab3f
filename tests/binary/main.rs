//! Tests of the real binary, over the stand-in driver in `tests/driver`.
#![allow(clippy::unwrap_used)]

mod machine;
mod rig;

mod access;
mod allocations;
mod callers;
mod cards;
mod clocks;
mod demo;
mod drivers;
mod durability;
mod events;
mod formats;
mod habits;
mod health_check;
mod import;
mod manual;
mod mcp_clients;
mod mig;
mod notifications;
mod owners;
mod ownership;
mod process_trees;
mod pty;
mod readings;
mod run;
mod sleep;
mod statuses;
mod surfaces;
mod top;
