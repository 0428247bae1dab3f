//! gpulore's history, on redb.
//!
//! Records go into the head, in memory, where readers see them at once, and into a journal at each flush. A finished
//! hour is sealed into the main file as one compressed chunk per series, with summaries by the minute, hour and day,
//! so that a question decodes only the edges of its window. docs/internals/format.md describes the files.
//!
//! Each layer uses only those before it: `codec` (samples and their bytes), `file` (redb), `segment` (a GPU's hours),
//! `query` (reads over windows), and the modules beside this one, which run an open store.

mod age;
mod background;
mod backup;
mod bounds;
mod check;
mod codec;
mod error;
mod file;
mod health;
mod import;
mod migration;
mod open;
mod options;
mod progress;
mod query;
mod reader;
mod repair;
mod retention;
mod segment;
mod shared;
mod store;

pub use backup::BackupReport;
pub use check::CheckReport;
pub use error::StoreError;
pub use import::{Import, ImportReport};
pub use options::{Mode, Options};
pub use progress::Progress;
pub use repair::RepairReport;
pub use segment::losses::Loss;
pub use store::Store;

#[cfg(test)]
mod tests;
