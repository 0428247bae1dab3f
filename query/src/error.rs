//! Why a call was not answered. Each surface maps the kind to its own status.

use gpulore_model::time::TimeError;
use gpulore_model::{Interrupted, ReadError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    BadArgument,
    UnknownGpu,
    UnknownTool,
    /// No driver, or no backend.
    Unavailable,
    /// The process that was asked did not answer.
    Unreachable,
    Forbidden,
    Failed,
    /// The caller has gone, so only the audit log sees this.
    Cancelled,
    UnknownJob,
}

/// The message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn bad_argument(message: impl ToString) -> Self {
        Self::new(ErrorKind::BadArgument, message)
    }

    pub fn failed(message: impl ToString) -> Self {
        Self::new(ErrorKind::Failed, message)
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        let kind = match error {
            ReadError::Unavailable(_) => ErrorKind::Unavailable,
            ReadError::Refused(_) => ErrorKind::BadArgument,
            ReadError::Failed(_) => ErrorKind::Failed,
            ReadError::Interrupted(why) => return why.into(),
        };
        Self::new(kind, error)
    }
}

impl From<Interrupted> for Error {
    fn from(why: Interrupted) -> Self {
        Self::new(if why == Interrupted::Cancelled { ErrorKind::Cancelled } else { ErrorKind::Unavailable }, why)
    }
}

/// Names the argument that a bad time was given for.
pub(crate) fn in_argument(name: &str) -> impl Fn(TimeError) -> Error {
    move |error| Error::bad_argument(format!("{name}: {error}"))
}
