//! Items that release 0.1 had here. New code takes them from `gpulore_demo` and `gpulore_import`.

pub use gpulore_demo::Demo;
pub use gpulore_import::{LogError, LogImport, LogOptions, LogReport, SkippedRow};
