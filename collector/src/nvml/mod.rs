//! The driver traits over NVML, the library behind `nvidia-smi`. Nothing else in gpulore knows NVML.
//!
//! `library` finds and loads it, and `session` is one loading. `sampler` reads one GPU: the gauges and counters of
//! `probes`, the rates of `traffic`, the MIG layout and the process lists, each when `schedule` says that it is due.

mod error;
mod library;
mod lists;
mod mig;
mod probes;
mod raw;
mod sampler;
mod schedule;
mod session;
mod traffic;
mod xids;

pub(crate) use session::NvmlDriver;
