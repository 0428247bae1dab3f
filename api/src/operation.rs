//! What is not a question. It travels over the Unix socket only, as streams of any length, and never as a path.

use std::io::{Read, Write};

use gpulore_query::{Call, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Export,
    Check,
    Import,
    Backup,
    Pause,
    Resume,
    Forget,
    Repair,
    /// Labels the caller's own processes as a `gpulore run`, or ends that.
    Run,
}

impl Operation {
    pub(crate) const ALL: [Self; 9] = [
        Self::Export,
        Self::Check,
        Self::Import,
        Self::Backup,
        Self::Pause,
        Self::Resume,
        Self::Forget,
        Self::Repair,
        Self::Run,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Export => "export",
            Self::Check => "check",
            Self::Import => "import",
            Self::Backup => "backup",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Forget => "forget",
            Self::Repair => "repair",
            Self::Run => "run",
        }
    }

    pub(crate) fn path(self) -> String {
        format!("/control/{}", self.name())
    }

    /// A backup counts too, since it holds all that `--gpus` and `--no-processes` hide.
    pub(crate) fn is_privileged(self) -> bool {
        !matches!(self, Self::Export | Self::Check | Self::Run)
    }
}

/// A store's owner, or a client of one. Calls block.
pub trait Controller: Send + Sync {
    fn perform(
        &self,
        operation: Operation,
        call: &Call,
        input: Box<dyn Read + Send>,
        output: &mut dyn Write,
    ) -> Result<(), Error>;
}
