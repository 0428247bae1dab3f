//! One question being asked, and whatever can answer it.

use gpulore_model::{Access, Deadline};

use crate::{Arguments, Entry, Error, ErrorKind, Tools};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    Cli,
    Http,
    McpStdio,
    McpHttp,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cli => "cli",
            Self::Http => "http",
            Self::McpStdio => "mcp-stdio",
            Self::McpHttp => "mcp-http",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Cli, Self::Http, Self::McpStdio, Self::McpHttp].into_iter().find(|transport| transport.name() == name)
    }

    /// Whether the answer goes into a model's context, and so must be small.
    pub(crate) fn is_for_an_agent(self) -> bool {
        matches!(self, Self::McpStdio | Self::McpHttp)
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// As the caller gave them.
    pub arguments: Arguments,
    pub transport: Transport,
    /// The caller's own `--gpus` and `--no-processes`, which narrow the answerer's.
    pub access: Access,
    /// The zone in which the caller has already read its local times.
    pub local_zone: Option<String>,
    pub deadline: Deadline,
}

impl Call {
    pub fn new(arguments: Arguments, transport: Transport) -> Self {
        Self { arguments, transport, access: Access::default(), local_zone: None, deadline: Deadline::NEVER }
    }
}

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
