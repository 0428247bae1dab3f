//! The command, and this process as its stand-in.
//!
//! The command stays in this process's group, so it has the terminal and gets the signals of its keys as it would
//! alone. A signal to this process alone is passed on. When the command stops or dies of a signal, so does this.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::time::Duration;

use gpulore_collector::RunEnd;
use gpulore_model::{Clock, JobEnd, SystemClock};
use rustix::process::{self, DumpableBehavior, Pid, WaitOptions};

use super::witness::Witness;
use crate::system::process::{Received, block_signals_but_not_in, send_signal, suffer, take_signal, usage_of_children};

pub(super) struct Child {
    pub(super) pid: Pid,
    pub(super) witness: Option<Witness>,
    /// A shell that has replaced itself with gpulore leaves it the totals of its own children.
    usage_before: (Duration, u64),
}

impl Child {
    pub(super) fn start(words: &[OsString]) -> io::Result<Self> {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(program);
        command.args(arguments);
        // So that what the command puts into the background stays a part of the job.
        _ = process::set_child_subreaper(Some(process::getpid()));
        let usage_before = usage_of_children();
        let witness = Witness::start().ok();
        block_signals_but_not_in(&mut command);
        Ok(Self { pid: Pid::from_child(&command.spawn()?), witness, usage_before })
    }

    pub(super) fn wait(mut self) -> RunEnd {
        let end = loop {
            match process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(Some((pid, status))) if pid == self.pid => {
                    if let Some(code) = status.exit_status() {
                        break JobEnd::Exited { code };
                    } else if let Some(signal) = status.terminating_signal() {
                        break JobEnd::Killed { signal };
                    } else if let Some(signal) = status.stopping_signal() {
                        self.stop_alike(signal);
                    }
                }
                Ok(Some(_)) => {}
                Ok(None) => {
                    if let Some(received) = take_signal(None, Duration::from_secs(3600)) {
                        self.pass_on(received);
                    }
                }
                Err(_) => break JobEnd::Gone,
            }
        };
        let (cpu, peak_kib) = usage_of_children();
        let (cpu_before, peak_before_kib) = self.usage_before;
        RunEnd {
            at: SystemClock.now(),
            end,
            cpu_ms: u64::try_from(cpu.saturating_sub(cpu_before).as_millis()).ok(),
            peak_rss_mib: (peak_kib > peak_before_kib).then_some(peak_kib >> 10),
            host_oom_kill: false,
        }
    }

    /// A shell learns of a stop only from its own child.
    fn stop_alike(&mut self, signal: i32) {
        if let Some(witness) = &mut self.witness {
            witness.wake_when_running(self.pid);
        }
        suffer(signal);
    }

    fn pass_on(&mut self, Received { signal, sender }: Received) {
        if signal == libc::SIGCHLD {
            return;
        }
        let went_to_the_group =
            self.witness.as_mut().and_then(|witness| witness.has_had(signal)).unwrap_or(sender.is_none());
        let has_it = went_to_the_group && process::getpgid(Some(self.pid)) == Ok(process::getpgrp());
        let is_a_wake_up = self.witness.as_ref().is_some_and(|witness| sender == Some(witness.pid));
        // A stop that was passed on may have arrived after the group's SIGCONT.
        let is_left_stopped = signal == libc::SIGCONT && super::witness::is_stopped(self.pid);
        if !is_a_wake_up && (!has_it || is_left_stopped) {
            send_signal(self.pid, signal);
        }
    }
}

/// Dies of the command's signal, or else gives the status to exit with.
pub(super) fn end_alike(end: JobEnd) -> i32 {
    match end {
        JobEnd::Exited { code } => code,
        JobEnd::Killed { signal } => {
            // A core of this process would overwrite the command's.
            _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
            suffer(signal);
            // A container's first process cannot kill itself.
            128 + signal
        }
        _ => crate::FAILED,
    }
}
