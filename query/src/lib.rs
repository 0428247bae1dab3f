//! The questions that gpulore answers, and the registry from which every surface offers them.

mod arguments;
mod blame;
mod call;
mod compat;
mod context;
mod diagnosis;
mod energy;
mod engine;
mod envelope;
mod error;
mod export;
mod foremost;
mod moment;
mod number;
mod period;
mod question;
pub mod questions;
mod render;
mod rows;
mod schema;
mod select;
mod series;
mod tools;
mod trend;

/// The parts that several of the answers in [`questions`] share.
pub mod answer {
    pub use crate::envelope::Envelope;
    pub use crate::foremost::{Overall, Totals};
    pub use crate::moment::Sampled;
    pub use crate::number::Number;
    pub use crate::period::Span;
    pub use crate::rows::{GpuName, MigName, Owner, ProcessName, Rows};
    pub use crate::series::Grid;
    pub use crate::trend::Direction;
}

pub use arguments::{Arguments, resolve_local_times};
pub use call::{Answerer, Call, Policy, Transport};
pub use diagnosis::{Evaluator, Fitness, Machine, Requirements};
pub use engine::{Engine, Recording};
pub use error::{Error, ErrorKind};
pub use export::export_schema;
pub use questions::{Entry, registry};
pub use tools::Tools;
