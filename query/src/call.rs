//! One question being asked: its arguments, who asks, and until when.

use gpulore_model::time::Calendar;
use gpulore_model::{Access, Deadline};

use crate::Arguments;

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
    /// Who asks, where the kernel says so. It decides whose job `last` means, and what a run may label.
    pub uid: Option<u32>,
    pub pid: Option<u32>,
    /// Where the caller's days begin, if that may not be where this process's do.
    pub calendar: Option<Calendar>,
}

impl Call {
    pub fn new(arguments: Arguments, transport: Transport) -> Self {
        let is_local = matches!(transport, Transport::Cli | Transport::McpStdio);
        let uid = is_local.then(uzers::get_current_uid);
        Self {
            arguments,
            transport,
            access: Access::default(),
            local_zone: None,
            deadline: Deadline::NEVER,
            uid,
            pid: is_local.then(std::process::id),
            calendar: None,
        }
    }
}
