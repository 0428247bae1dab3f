//! Which job a process belongs to. That follows from its labels alone, so history from before jobs has them too.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

/// In the order in which they claim a process. Stored by position, so new kinds go last.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, EnumString, IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum JobKind {
    Run,
    Slurm,
    Pod,
    Container,
    /// The ranks that one launcher started.
    Launcher,
    /// One process, on all its GPUs.
    Pid,
}

/// The same for all the processes of a job. It is shown as `kind:name`, such as `slurm:63680`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobKey {
    pub kind: JobKind,
    pub name: String,
    /// Tells apart the jobs that have had one name, where their labels do. Otherwise empty.
    pub instance: String,
}

impl JobKey {
    pub fn new(kind: JobKind, name: impl Into<String>, instance: impl Into<String>) -> Self {
        Self { kind, name: name.into(), instance: instance.into() }
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", <&str>::from(self.kind), self.name)
    }
}
