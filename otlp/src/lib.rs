//! gpulore's OTLP export and Prometheus exposition.
//!
//! `series` turns history into points, `exporter` delivers them from a cursor, and `exposition` shows the latest ones.
//! `dcgm` shows those as dcgm-exporter would.

mod config;
mod dcgm;
mod exporter;
mod exposition;
mod series;
mod sources;
mod text_format;
mod traces;
mod transport;
mod wire;

pub use config::ConfigError;
pub use exporter::Exporter;
pub use exposition::Exposition;
pub use sources::{Diagnose, Sources};
pub use traces::{TraceGuard, traces_from_env, traces_from_vars};
