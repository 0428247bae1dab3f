//! What is offered to callers, and whatever can answer them.

use gpulore_model::Access;

use crate::{Call, Entry, Error, ErrorKind, Tools};

/// `--tools`, `--gpus` and `--no-processes`.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub tools: Tools,
    pub access: Access,
}

impl Policy {
    pub fn offered(&self) -> Tools {
        self.tools.filtered(|entry| !(entry.about_processes && self.access.hide_processes))
    }

    /// Raw samples are what `get_gpu_history` shows, so they are offered only with it.
    pub fn require_export(&self) -> Result<(), Error> {
        Entry::find("history").map_or(Ok(()), |history| self.require(history))
    }

    pub fn require(&self, question: &Entry) -> Result<(), Error> {
        let offered = self.offered();
        if offered.contains(question) {
            return Ok(());
        }
        let message = format!("{} is switched off by --tools or --no-processes; there are: {offered}", question.tool);
        Err(Error::new(ErrorKind::UnknownTool, message))
    }
}

/// An engine, or a client of another process's. Calls block.
pub trait Answerer: Send + Sync {
    fn tools(&self) -> Tools;

    /// The answer, as compact JSON.
    fn ask(&self, question: &'static Entry, call: &Call) -> Result<String, Error>;
}
