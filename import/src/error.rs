//! Why an import fails. Each message names the cause and the remedy.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// An option is wrong, whatever the files hold.
    #[error("{0}")]
    Usage(String),
    #[error("{file}: {why}")]
    Refused { file: String, why: String },
    #[error("cannot read {file}: {cause}")]
    Read { file: String, cause: io::Error },
    #[error("cannot keep the rows in a temporary file: {0}; set TMPDIR to a directory with room")]
    Spool(io::Error),
    /// What `emit` returned.
    #[error(transparent)]
    Emit(io::Error),
}
