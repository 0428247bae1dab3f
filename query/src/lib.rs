//! The questions that gpulore answers, and the registry from which every surface offers them.
//!
//! A surface hands a [`Call`] to the [`Engine`], which checks it against the [`Policy`] and runs the question. The
//! question starts from a moment or a period, which choose its GPUs and note what was not observed, reads the rest from
//! the history, and gives a typed answer. That travels as JSON, and is read back wherever it is shown as a table.

mod arguments;
mod as_printed;
mod blame;
mod breakdown;
mod call;
mod compat;
mod context;
mod diagnosis;
mod energy;
mod engine;
mod envelope;
mod error;
mod export;
mod figures;
mod findings;
mod flags;
mod jobs;
mod latest_lists;
mod moment;
mod number;
mod period;
mod policy;
mod question;
pub mod questions;
mod recorder;
mod render;
mod rows;
mod schema;
mod select;
mod series;
mod sleep;
mod spelling;
mod subjects;
mod tools;
mod totals;
mod trend;

/// The parts that several of the answers in [`questions`] share.
pub mod answer {
    pub use crate::envelope::Envelope;
    pub use crate::figures::{CounterFigures, Figures, GaugeFigures, Trend};
    pub use crate::jobs::{Bottleneck, BottleneckKind, Chart, Cpu, JobSummary, Outcome, TimeSpent};
    pub use crate::moment::Sampled;
    pub use crate::number::Number;
    pub use crate::period::Span;
    pub use crate::rows::{GpuName, HostName, MigName, Owner, ProcessName, Rows};
    pub use crate::series::Grid;
    pub use crate::totals::{Overall, Totals};
    pub use crate::trend::Direction;
}

pub use arguments::{Arguments, calendar_for, resolve_local_times};
pub use call::{Call, Transport};
pub use diagnosis::{Evaluator, Fitness, Machine, Requirements};
pub use engine::Engine;
pub use error::{Error, ErrorKind};
pub use export::export_schema;
pub use policy::{Answerer, Policy};
pub use questions::{Entry, registry};
pub use recorder::Recording;
pub use render::Layout;
pub use spelling::respell;
pub use tools::Tools;
