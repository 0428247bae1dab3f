//! The process that claims the run with the store's owner, or is that owner, and fetches the report.
//!
//! It has a session of its own and its signals blocked, so Ctrl-Z and Ctrl-C leave the recording alone. Its parent
//! sends it one line of JSON when the command has ended. It answers with another, and hangs up once the store is closed.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gpulore_collector::{RunClaim, RunEnd};
use gpulore_model::{Clock, JobEnd, SystemClock};
use rustix::process::{Pid, WaitOptions, wait, waitpid};

use super::child::Child;
use super::connection::Connection;
use crate::settings::Settings;
use crate::system::process::{fork, let_go_of_descriptors, take_signal};

/// The longest that the command's exit status waits for the report, and then for the store to close.
const REPORT_WAIT: Duration = Duration::from_secs(5);
const CLOSE_WAIT: Duration = Duration::from_secs(2);
/// A process with a thread in the driver may never finish exiting.
const EXIT_WAIT: Duration = Duration::from_millis(20);
/// How soon the parent notices that somebody is tired of waiting.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
const IMPATIENT_SIGNALS: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGHUP];

/// How often the recorder looks at the store's owner, the count of OOM kills, and a command that has lost its parent.
const TICK: Duration = Duration::from_secs(1);
/// A large process takes some seconds to give its memory back, and only then does its parent hear of its death.
const OOM_TICKS: usize = 8;

/// The recorder as its parent sees it.
pub(super) struct RecorderProcess {
    pid: Pid,
    socket: BufReader<UnixStream>,
    has_answered: bool,
}

impl RecorderProcess {
    pub(super) fn start(settings: Settings, claim: RunClaim, child: &mut Child) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(SIGNAL_CHECK))?;
        theirs.set_read_timeout(Some(TICK))?;
        let Some(pid) = fork()? else {
            drop((socket, child.witness.take()));
            _ = rustix::process::setsid();
            let_go_of_descriptors(&[]);
            record(settings, claim, child.pid, theirs);
            std::process::exit(0);
        };
        Ok(Self { pid, socket: BufReader::new(socket), has_answered: false })
    }

    /// The report's JSON, or why there is none.
    pub(super) fn report(&mut self, end: &RunEnd) -> Result<String, String> {
        const DIED: &str = "its recorder has died";
        // These were meant for the command.
        is_impatient();
        let line = serde_json::to_string(end).map_err(|error| error.to_string())?;
        writeln!(self.socket.get_ref(), "{line}").map_err(|_| DIED)?;
        let answer =
            self.read_line(REPORT_WAIT).ok_or("the store gave none in time; `gpulore job` may have it later")?;
        serde_json::from_str(&answer).map_err(|_| DIED)?
    }

    /// A container or a Slurm job ends with this process, and would take the last seconds of the recording with it.
    pub(super) fn await_exit(mut self) {
        if self.has_answered && self.read_line(CLOSE_WAIT).is_some() {
            let deadline = Instant::now() + EXIT_WAIT;
            while matches!(waitpid(Some(self.pid), WaitOptions::NOHANG), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        while matches!(wait(WaitOptions::NOHANG), Ok(Some(_))) {}
    }

    /// Empty if the recorder has hung up, and `None` if the wait was given up.
    fn read_line(&mut self, within: Duration) -> Option<String> {
        let deadline = Instant::now() + within;
        let mut line = Vec::new();
        while self.socket.read_until(b'\n', &mut line).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            if Instant::now() >= deadline || is_impatient() {
                return None;
            }
        }
        self.has_answered = true;
        Some(String::from_utf8_lossy(&line).into_owned())
    }
}

/// Takes the signals that ask this process to end, and says whether there were any.
fn is_impatient() -> bool {
    IMPATIENT_SIGNALS.iter().filter_map(|&signal| take_signal(Some(signal), Duration::ZERO)).count() > 0
}

fn record(settings: Settings, mut claim: RunClaim, command: Pid, socket: UnixStream) {
    let mut oom_kills = vec![count_of_oom_kills(); OOM_TICKS];
    let mut connection = Connection::open(settings, &claim).map_err(|error| format!("{error:#}"));
    // A failure that lasts shows in the report.
    let mut keep_claim = || _ = connection.as_mut().map(|connection| connection.keep_claim(&claim));
    let mut line = String::new();
    let mut from_parent = BufReader::new(&socket);
    while from_parent.read_line(&mut line).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        keep_claim();
        oom_kills.remove(0);
        oom_kills.push(count_of_oom_kills());
    }
    let mut end = serde_json::from_str(&line).unwrap_or_else(|_| await_orphan(command));
    // A shell around the victim exits with 128 and the signal's number.
    let was_killed =
        [JobEnd::Killed { signal: libc::SIGKILL }, JobEnd::Exited { code: 128 + libc::SIGKILL }].contains(&end.end);
    end.host_oom_kill = was_killed && oom_kills[0].is_some_and(|before| count_of_oom_kills() > Some(before));
    claim.end = Some(end);
    let report = match &mut connection {
        Ok(connection) => connection.report(&claim).map_err(|error| format!("{error:#}")),
        Err(why) => Err(why.clone()),
    };
    _ = serde_json::to_string(&report).map(|line| writeln!(&socket, "{line}"));
}

/// The command goes on if its `gpulore run` is killed, and so does the recording. Only its exit status is lost.
fn await_orphan(command: Pid) -> RunEnd {
    // A zombie has no program either, and in a container nothing may ever collect it.
    let program = format!("/proc/{command}/exe");
    while !std::fs::read_link(&program).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        std::thread::sleep(TICK / 2);
    }
    RunEnd { at: SystemClock.now(), end: JobEnd::Gone, cpu_ms: None, peak_rss_mib: None, host_oom_kill: false }
}

/// On this machine since its boot. Anyone may read it, unlike the kernel log that names the victims.
fn count_of_oom_kills() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}
