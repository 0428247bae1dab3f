//! Who is at the other end of a connection, as the kernel says.

use std::fmt;
use std::net::IpAddr;

/// The unit of fairness: all that one peer asks for counts together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Peer {
    Address(IpAddr),
    /// On the socket.
    User {
        uid: u32,
    },
    /// A process of root or of the server's own user, on the socket.
    Operator {
        pid: i32,
        uid: u32,
    },
}

impl Peer {
    /// Known on the socket.
    pub fn uid(self) -> Option<u32> {
        match self {
            Self::Address(_) => None,
            Self::User { uid } | Self::Operator { uid, .. } => Some(uid),
        }
    }

    pub fn is_operator(self) -> bool {
        matches!(self, Self::Operator { .. })
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(formatter),
            Self::User { uid } => write!(formatter, "UID {uid}"),
            Self::Operator { pid, .. } => write!(formatter, "PID {pid}"),
        }
    }
}

/// What to tell the user if a signal has suspended the gpulore `pid`. It still has its store and socket then.
pub fn suspended(pid: u32) -> Option<String> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    after_name.starts_with(b" T").then(|| {
        format!(
            "the gpulore that has the store, PID {pid}, is suspended (stopped by Ctrl-Z or SIGSTOP), so it neither \
             records nor answers; resume it with `fg` or `kill -CONT {pid}`, or end it with `kill {pid}; kill -CONT {pid}`"
        )
    })
}
