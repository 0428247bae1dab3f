//! Why a read of the past or the present gave nothing.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// There is no driver, or the backend cannot be reached. The text names the cause and the remedy.
    #[error("{0}")]
    Unavailable(String),
    /// More was asked for than this reader can give. The text says how to ask for less.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
    /// The question's deadline has passed. Nothing is wrong with what was being read.
    #[error(transparent)]
    Interrupted(#[from] crate::Interrupted),
}
