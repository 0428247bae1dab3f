//! A process that only sits in the command's process group with its signals blocked.
//!
//! A signal does not say whether it was sent to one process or to all: by a terminal, `kill %1`, `timeout` or Slurm.
//! If the witness has it too, so has the command, and passing it on would turn one Ctrl-C into two. The witness has a
//! name and a command line of its own, so that a signal to every `gpulore` does not reach it.

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpulore_collector::RunClaim;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;

use crate::system::process::{block_signals_in, let_go_of_descriptors, send_signal, take_signal};

/// Whoever signals the processes of a job one by one has reached the witness by then.
const STRAGGLE: Duration = Duration::from_millis(20);
const ANSWER_WAIT: Duration = Duration::from_secs(2);
/// How often a stopped command is looked at.
const WATCH_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// A request is a number: a signal's, which is answered with a byte, or the negative of a PID to watch.
pub(super) struct Witness {
    pub(super) pid: Pid,
    socket: UnixStream,
}

impl Witness {
    pub(super) fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(ANSWER_WAIT))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(RunClaim::WITNESS).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        block_signals_in(&mut command);
        Ok(Self { pid: Pid::from_child(&command.spawn()?), socket })
    }

    /// `None` if it does not answer. It is then never asked again, since its answer may yet come.
    pub(super) fn has_had(&mut self, signal: i32) -> Option<bool> {
        // A SIGSTOP to the group may be followed by a SIGCONT to its first process alone.
        if is_stopped(self.pid) {
            send_signal(self.pid, libc::SIGCONT);
        }
        let mut answer = [0];
        let asked = self.socket.write_all(&signal.to_ne_bytes()).and_then(|()| self.socket.read_exact(&mut answer));
        asked.inspect_err(|_| _ = self.socket.shutdown(std::net::Shutdown::Both)).ok().map(|()| answer == [1])
    }

    /// For a process that is about to stop with `command`, which someone may then continue by its own PID.
    pub(super) fn wake_when_running(&mut self, command: Pid) {
        _ = self.socket.write_all(&(-command.as_raw_pid()).to_ne_bytes());
    }
}

pub(super) fn is_stopped(process: Pid) -> bool {
    gpulore_api::suspended(process.as_raw_pid().unsigned_abs()).is_some()
}

/// If this process was started as a witness, it is one until its parent hangs up, and then exits.
pub fn serve_if_called() {
    if std::env::args_os().next().is_some_and(|name| name == RunClaim::WITNESS) {
        _ = serve();
        std::process::exit(0);
    }
}

fn serve() -> io::Result<()> {
    rustix::thread::set_name(&CString::new(RunClaim::WITNESS)?)?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let_go_of_descriptors(&[]);
    let parent = rustix::process::getppid().ok_or(io::ErrorKind::NotFound)?;
    loop {
        let mut request = [0; 4];
        socket.read_exact(&mut request)?;
        match i32::from_ne_bytes(request) {
            signal @ 0.. => socket.write_all(&[take_signal(Some(signal), STRAGGLE).is_some().into()])?,
            // The parent asks about its SIGCONT as soon as it runs again, which ends this.
            negated => {
                let command = Pid::from_raw(negated.saturating_neg());
                while poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&WATCH_EVERY))? == 0 {
                    if !command.is_some_and(is_stopped) {
                        send_signal(parent, libc::SIGCONT);
                    }
                }
            }
        }
    }
}
