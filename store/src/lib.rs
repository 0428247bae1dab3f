//! gpulore's history, on redb.
//!
//! Records go into memory, where readers see them at once, and into a journal at each flush. A finished hour is
//! sealed into the main file as one compressed chunk per series, with summaries by the minute, hour and day, so that a
//! question decodes only the edges of its window. docs/format.md describes the files.

mod age;
mod background;
mod bounds;
mod check;
mod error;
mod events;
mod extras;
mod file;
mod findings;
mod health;
mod inventory;
mod options;
mod read;
mod schema;
mod series;
mod store;
mod unsealed;
mod write;

pub use check::CheckReport;
pub use error::StoreError;
pub use options::Options;
pub use store::Store;
pub use write::import::Import;

#[cfg(test)]
mod tests;
