//! Signals, forks and descriptors, for a process that stands in for its child. It must have a single thread.

use std::io;
use std::mem::zeroed;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use libc::{SIG_DFL, SIG_IGN, SIGCHLD, SIGPIPE, c_int, sigset_t};
use rustix::process::Pid;

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so the loader is asked to look first.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn look() {
        // The call only writes to `action`, for which zeros are a valid value.
        let is_ignored = unsafe {
            let mut action: libc::sigaction = zeroed();
            libc::sigaction(SIGPIPE, null(), &mut action) == 0 && action.sa_sigaction == SIG_IGN
        };
        PIPE_WAS_IGNORED.store(is_ignored, Ordering::Relaxed);
    }
    look
};

/// Without `only`, all signals.
fn set_of(only: Option<c_int>) -> sigset_t {
    // The calls only write to `set`, and zeros are the empty set.
    unsafe {
        let mut set = zeroed();
        match only {
            Some(signal) => libc::sigaddset(&mut set, signal),
            None => libc::sigfillset(&mut set),
        };
        set
    }
}

/// Returns the mask as it was.
fn change_mask(how: c_int, set: &sigset_t) -> sigset_t {
    // The call only writes to `before`, and may be made between a fork and an exec.
    unsafe {
        let mut before = zeroed();
        libc::sigprocmask(how, set, &mut before);
        before
    }
}

/// `action` is `SIG_DFL` or `SIG_IGN`. Returns the one before.
fn set_action(signal: c_int, action: libc::sighandler_t) -> libc::sighandler_t {
    // No code is installed, and the call may be made between a fork and an exec.
    unsafe { libc::signal(signal, action) }
}

/// From now on, signals wait until they are [taken](take_signal). `child` starts with them as this process did.
pub fn block_signals_but_not_in(child: &mut Command) {
    let mask = change_mask(libc::SIG_BLOCK, &set_of(None));
    // While it is ignored, no child leaves its exit status.
    let on_children = set_action(SIGCHLD, SIG_DFL);
    let on_pipes = if PIPE_WAS_IGNORED.load(Ordering::Relaxed) { SIG_IGN } else { SIG_DFL };
    let restore = move || {
        set_action(SIGCHLD, on_children);
        set_action(SIGPIPE, on_pipes);
        change_mask(libc::SIG_SETMASK, &mask);
        Ok(())
    };
    // It neither allocates nor locks.
    unsafe { child.pre_exec(restore) };
}

pub fn block_signals_in(child: &mut Command) {
    let block = || {
        change_mask(libc::SIG_BLOCK, &set_of(None));
        Ok(())
    };
    // It neither allocates nor locks.
    unsafe { child.pre_exec(block) };
}

pub struct Received {
    pub signal: c_int,
    /// `None` for the kernel, as with a terminal's keys, and for a process of an outer PID namespace.
    pub sender: Option<Pid>,
}

/// Waits for a blocked signal: for that one, or without `only` for any.
pub fn take_signal(only: Option<c_int>, within: Duration) -> Option<Received> {
    let time = libc::timespec { tv_sec: within.as_secs() as _, tv_nsec: within.subsec_nanos().into() };
    // The call only writes to `info`, which has a sender wherever its code says that a process sent it.
    unsafe {
        let mut info: libc::siginfo_t = zeroed();
        let signal = libc::sigtimedwait(&set_of(only), &mut info, &time);
        let sender = Pid::from_raw(if info.si_code == libc::SI_USER { info.si_pid() } else { 0 });
        (signal > 0).then_some(Received { signal, sender })
    }
}

/// Also real-time signals, which rustix has no names for.
pub fn send_signal(to: Pid, signal: c_int) {
    // It touches no memory.
    unsafe { libc::kill(to.as_raw_pid(), signal) };
}

/// Lets `signal` do to this process what it does by default. It returns once a stop is over.
pub fn suffer(signal: c_int) {
    set_action(signal, SIG_DFL);
    send_signal(rustix::process::getpid(), signal);
    let mask = change_mask(libc::SIG_UNBLOCK, &set_of(Some(signal)));
    change_mask(libc::SIG_SETMASK, &mask);
}

/// The CPU time of the descendants that have been waited for, and the resident KiB of the largest.
pub fn usage_of_children() -> (Duration, u64) {
    // The call only writes to `usage`, for which zeros are a valid value.
    let usage = unsafe {
        let mut usage: libc::rusage = zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let length =
        |time: libc::timeval| Duration::from_secs(time.tv_sec as u64) + Duration::from_micros(time.tv_usec as u64);
    (length(usage.ru_utime) + length(usage.ru_stime), usage.ru_maxrss as u64)
}

/// Gives the child's PID to the parent, and `None` to the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // With a single thread, the child inherits no lock that is held.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Closes what this process was started with, so that whoever is at the other end of a pipe waits for it no longer.
/// Of the three standard descriptors, it keeps those in `kept`.
pub fn let_go_of_descriptors(kept: &[RawFd]) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let nothing = std::fs::File::options().read(true).write(true).open("/dev/null");
    for descriptor in open.into_iter().filter(|descriptor| !kept.contains(descriptor)) {
        // All that this program opens is closed on exec, so nothing here owns the others. The standard ones stay open.
        unsafe {
            if descriptor > libc::STDERR_FILENO {
                if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                    libc::close(descriptor);
                }
            } else if let Ok(nothing) = &nothing {
                libc::dup2(std::os::fd::AsRawFd::as_raw_fd(nothing), descriptor);
            }
        }
    }
}
