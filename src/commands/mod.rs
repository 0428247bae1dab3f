//! What each command does.

mod ask;
mod common;
mod health;
mod import;
mod maintain;
mod mcp;
mod notify_test;
mod repair;
mod run;
mod serve;
mod top;

use gpulore_query::Error;
use tracing::Level;

use self::common::print;
pub use self::run::{RunArguments, witness};
use crate::cli::{self, Invocation, Recorder, Task};
use crate::logging;
use crate::settings::Settings;

/// Gives the exit status.
pub fn run(invocation: Invocation) -> anyhow::Result<i32> {
    match invocation {
        Invocation::Run(settings, arguments) => Ok(run::run(settings, arguments)),
        Invocation::Task(settings, task) => run_task(*settings, task),
        Invocation::Completions(shell) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli::command(), "gpulore", &mut script);
            print(&String::from_utf8_lossy(&script)).map(|()| 0)
        }
    }
}

fn run_task(settings: Settings, task: Task) -> anyhow::Result<i32> {
    let _logging = logging::start(if matches!(task, Task::Record(_)) { Level::INFO } else { Level::ERROR })?;
    let takes_a_url = matches!(task, Task::Ask(_) | Task::Top(_) | Task::Health(_) | Task::Record(Recorder::Mcp));
    if settings.source.url.is_some() && !takes_a_url {
        let why = "this command works only on the GPUs' own machine, so it takes no --url";
        return Err(Error::bad_argument(why).into());
    }
    match task {
        Task::Ask(asked) => return ask::run(&settings, asked),
        Task::Health(arguments) => return health::run(settings, arguments),
        Task::Top(arguments) => top::run(settings, arguments)?,
        Task::NotifyTest(notify) => return notify_test::run(&notify, settings.recording.host_name()),
        Task::Record(Recorder::Serve { network, notify }) => {
            serve::run(&Settings { notify: *notify, ..settings }, network)?
        }
        Task::Record(Recorder::Mcp) => mcp::run(settings)?,
        Task::Import { log, json } => import::run(&settings, log, json)?,
        Task::Export(arguments) => maintain::export(&settings, arguments.0)?,
        Task::Backup { file } => maintain::backup(&settings, &file)?,
        Task::Check { json } => maintain::check(&settings, json)?,
        Task::Repair { json } => repair::run(&settings, json)?,
        Task::Pause { for_ms } => maintain::pause(&settings, for_ms)?,
        Task::Resume => maintain::resume(&settings)?,
        Task::Forget { uuid, links } => maintain::forget(&settings, &uuid, links)?,
    }
    Ok(0)
}
