//! `gpulore run`: `time` for GPUs. The command comes first, so the work is split between three processes.
//!
//! | Process | Module | Does |
//! |---|---|---|
//! | The one that was started | `child` | Starts the command and stands in for it: signals, stops, exit status |
//! | The recorder | `recorder` | All that touches the store or the driver, in a session of its own |
//! | The witness | `witness` | Tells a signal to the whole process group from one to the first process alone |
//!
//! The first has one thread and opens nothing that can hang. It waits for the recorder only once the command has
//! ended, and then for a short while.

mod child;
mod connection;
mod recorder;
mod report;
pub mod witness;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use gpulore_collector::RunClaim;
use gpulore_model::text::quoted;
use gpulore_model::{Clock, SystemClock};

use self::child::Child;
use self::recorder::RecorderProcess;
use self::report::Destination;
use crate::settings::{Settings, own_slurm_job};
use crate::system::process::let_go_of_descriptors;

/// As a shell gives them.
const NOT_FOUND: i32 = 127;
const NOT_RUNNABLE: i32 = 126;

#[derive(Args)]
pub struct RunArguments {
    /// What to call this job, as in `gpulore job NAME` [default: its script or program]
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
    /// Also write the report as JSON to this file, or with `-` to standard output
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Gives the exit status, unless it ends by the signal that ended the command. No thread may have been started.
pub fn run(settings: Result<Box<Settings>, String>, arguments: RunArguments) -> i32 {
    let words: Vec<_> = arguments.command.iter().map(|word| word.to_string_lossy()).collect();
    let claim = claim(arguments.label.as_deref(), &Vec::from_iter(words.iter().map(AsRef::as_ref)));
    let destination = Destination::new(arguments.report);
    let mut child = match Child::start(&arguments.command) {
        Ok(child) => child,
        Err(error) => {
            let why = format!("cannot run {}: {error}", quoted(words.first().map_or("", AsRef::as_ref)));
            let code = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE };
            destination.tell_of_no_start(&why, &claim, code);
            return code;
        }
    };
    let recorder = settings.and_then(|settings| {
        let started = RecorderProcess::start(*settings, claim.clone(), &mut child);
        started.map_err(|error| format!("its recorder could not be started: {error}"))
    });
    if !destination.is_a_descriptor() {
        let_go_of_descriptors(&[libc::STDERR_FILENO]);
    }
    let end = child.wait();
    match recorder {
        Ok(mut recorder) => {
            destination.deliver(recorder.report(&end), &claim, &end);
            recorder.await_exit();
        }
        Err(why) => destination.deliver(Err(why), &claim, &end),
    }
    child::end_alike(end.end)
}

fn claim(label: Option<&str>, command: &[&str]) -> RunClaim {
    let mut claim = RunClaim::new(label, command, SystemClock.now());
    // These give a job GPUs that it counts from 0, wherever they are in the machine.
    let is_renumbered = own_slurm_job().is_some() || std::env::var_os("NVIDIA_VISIBLE_DEVICES").is_some();
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let entries = visible.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    claim.visible_gpus =
        entries.filter(|entry| !is_renumbered || entry.parse::<u32>().is_err()).map(Into::into).collect();
    claim.in_bus_order = std::env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID");
    claim
}
