//! The commands and their arguments.
//!
//! Each command is a variant of [`Task`], which `commands` matches on. A question needs no variant of its own: its
//! command is made from its entry in the registry, and its flags from its schema.

mod asked;
mod flags;
mod help;

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, Subcommand};
use gpulore_import::DateOrder;
use gpulore_model::Timestamp;
use gpulore_model::time::{DAY_MS, HOUR_MS, SECOND_MS, parse_stamp};

pub use self::asked::{Asked, ExportArguments, Format};
#[cfg(test)]
pub use self::flags::{choices, properties};
use crate::commands::RunArguments;
use crate::implied_command::with_implied_command;
use crate::notifications::NotifySettings;
use crate::settings::{NetworkSettings, Settings, duration};

const EXAMPLES: &str = "\
Examples:
  gpulore serve --demo                 Try it without a GPU, in a browser
  gpulore top                          A live view that goes back in time
  gpulore peak --window 24h            The last day's peaks, and who was running
  gpulore processes --at 03:12         Who held the memory then

Every setting is also a variable: --data-dir is GPULORE_DATA_DIR.";

const TOP_EXAMPLES: &[(&str, &str)] =
    &[("", "Now; ? lists the keys"), ("--at 03:12", "As it was then"), ("--demo", "Without a GPU")];

/// What the command line asks for.
pub enum Invocation {
    Task(Box<Settings>, Task),
    /// With why there are no settings, if a variable is at fault.
    Run(Result<Box<Settings>, String>, RunArguments),
    Completions(clap_complete::Shell),
}

// The commands that take the shared settings. A variant's doc comment is its line in the help.
#[derive(Subcommand)]
pub enum Task {
    #[command(flatten)]
    Record(Recorder),
    /// Watch the GPUs and their processes, now or at any recorded second
    Top(TopArguments),
    #[command(flatten)]
    Ask(Asked),
    /// Is this node fit for jobs? Prints one line, and exits with 0 if it is and 1 if not
    Health(HealthArguments),
    /// Send a labelled test to each target of --notify-file, and exit with 1 if one fails
    NotifyTest(NotifySettings),
    /// Read GPU logs into the store
    Import {
        #[command(flatten)]
        log: ImportArguments,
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Write raw samples as CSV
    Export(ExportArguments),
    /// Copy the store into one file, also while it records
    Backup {
        /// A file that does not exist yet, or `-` for standard output
        file: PathBuf,
    },
    /// Verify the store, and name what is damaged
    Check {
        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Rebuild a damaged store from all that is readable, and keep the original beside it
    Repair {
        /// Print JSON instead of text
        #[arg(long)]
        json: bool,
    },
    /// Let go of the driver, so that a GPU can be reset or repartitioned
    Pause {
        /// When to resume by itself, up to 7d
        #[arg(long = "for", value_name = "DURATION", default_value = "10m", value_parser = duration(SECOND_MS, 7 * DAY_MS))]
        for_ms: i64,
    },
    /// End a pause
    Resume,
    /// Stop reporting a removed GPU as missing, and keep its history
    Forget {
        /// As `gpulore gpus` shows it
        uuid: String,
        /// Keep the GPU, and forget only the best of its PCIe link and NVLinks, after they were changed on purpose
        #[arg(long)]
        links: bool,
    },
}

// The commands that stay and record.
#[derive(Subcommand)]
pub enum Recorder {
    /// Record, and serve the page, the HTTP API, MCP and /metrics
    Serve {
        #[command(flatten)]
        network: NetworkSettings,
        #[command(flatten)]
        notify: Box<NotifySettings>,
    },
    /// Speak MCP on stdin and stdout, and record unless something else does
    Mcp,
}

// It is no task, since it must begin before any thread or log does.
#[derive(Subcommand)]
enum Wrapper {
    /// Run a command, and report on its use of the GPUs when it ends
    Run(RunArguments),
}

#[derive(Subcommand)]
enum WithoutSettings {
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct HealthArguments {
    /// Unfit if fewer GPUs than this answer
    #[arg(long, value_name = "N")]
    pub expect_gpus: Option<u32>,
    /// Unfit with any active hardware warning too, such as heat or a narrow PCIe link
    #[arg(long)]
    pub strict: bool,
    /// Unfit without a verdict in this time
    #[arg(long = "timeout", value_name = "DURATION", default_value = "5s", value_parser = duration(100, HOUR_MS))]
    pub timeout_ms: i64,
    /// Print JSON instead of a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct TopArguments {
    /// Open at this moment, such as 03:12, '2h ago' or 'yesterday 22:00'
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub at: Option<String>,
    /// About how much time the charts span [default: 5s for each column]
    #[arg(long = "window", alias = "since", value_name = "DURATION", value_parser = duration(SECOND_MS, 400 * DAY_MS))]
    pub window_ms: Option<i64>,
    /// Only these GPUs, such as 0,1
    #[arg(short, long, alias = "index", value_name = "LIST")]
    pub indices: Option<String>,
    /// Only this machine of a fleet, or this imported log
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,
    /// Only the processes with these words in their user, job, program or PID
    #[arg(long, value_name = "WORDS")]
    pub filter: Option<String>,
    /// The time between two readings [default: 1s, and 15s for a fleet]
    #[arg(long = "refresh", value_name = "DURATION", value_parser = duration(100, HOUR_MS))]
    pub refresh_ms: Option<i64>,
    /// Print one screen as plain text, as it does into a pipe
    #[arg(short = '1', long)]
    pub once: bool,
    /// Draw with ASCII alone [default: where the locale is not UTF-8]
    #[arg(long)]
    pub ascii: bool,
}

#[derive(Args)]
pub struct ImportArguments {
    /// CSV, or the output of nvidia-smi, its dmon or pmon, or gpustat; also as .gz or .zst. `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The name that keeps this log apart from others [default: the log's own host, else the first file's name]
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,
    /// The columns of a CSV, such as timestamp,utilization.gpu,memory.used[GiB]. `-` skips one
    #[arg(long, value_name = "LIST", value_delimiter = ',', allow_hyphen_values = true)]
    pub columns: Option<Vec<String>>,
    /// How many rows make a round, in a log that has no uuid, index or pci.bus_id column
    #[arg(long, value_name = "N")]
    pub gpu_count: Option<u32>,
    /// When a log without dates began, such as '2026-03-01 14:00'
    #[arg(long, value_name = "TIME", value_parser = |text: &str| parse_stamp(text))]
    pub start: Option<Timestamp>,
    /// The time between two rounds of a log without times
    #[arg(long = "every", value_name = "DURATION", requires = "start", value_parser = duration(1, 7 * DAY_MS))]
    pub every_ms: Option<i64>,
    /// How to read a date such as 01/02/2026 or 26/03/14: dmy, mdy or ymd
    #[arg(long, value_name = "ORDER")]
    pub date_order: Option<DateOrder>,
}

pub fn command() -> Command {
    let tasks = Wrapper::augment_subcommands(Task::augment_subcommands(Command::new("gpulore")))
        .mut_subcommands(|task| if task.get_name() == "top" { help::with_examples(task, TOP_EXAMPLES) } else { task })
        .mut_subcommands(with_settings);
    let version = Arg::new("version").short('v').short_alias('V').long("version").action(ArgAction::Version);
    WithoutSettings::augment_subcommands(tasks)
        .about("A flight recorder for NVIDIA GPUs")
        .version(env!("CARGO_PKG_VERSION"))
        .disable_version_flag(true)
        .arg(version.help("Print the version"))
        .after_help(EXAMPLES)
        .subcommand_required(true)
        .arg_required_else_help(true)
}

fn with_settings(command: Command) -> Command {
    let records = Recorder::has_subcommand(command.get_name());
    help::with_settings(command, &Settings::augment_args(Command::new("settings")), records).mut_args(with_variable)
}

pub fn variable_of(setting: &Arg) -> String {
    format!("GPULORE_{}", setting.get_long().unwrap_or_default().to_uppercase().replace('-', "_"))
}

/// Every setting is also a variable. Settings are the arguments that stand under a heading.
fn with_variable(argument: Arg) -> Arg {
    let name = variable_of(&argument);
    // Compose and Kubernetes files leave a variable empty to mean that it is not set.
    let is_set = std::env::var_os(&name).is_some_and(|value| !value.is_empty());
    if is_set && argument.get_help_heading().is_some() { argument.env(name).hide_env(true) } else { argument }
}

/// Exits for help, the version and wrong usage.
pub fn parse() -> Invocation {
    let mut command = command();
    let words = std::env::args_os().collect();
    let words = with_implied_command(words, std::io::stdin().is_terminal(), &command)
        .unwrap_or_else(|why| command.error(ErrorKind::InvalidValue, why).exit());
    let parsed = command.try_get_matches_from(&words).and_then(|matches| invocation(&matches));
    parsed.unwrap_or_else(|error| run_despite_variables(&words, &error).unwrap_or_else(|| error.exit()))
}

/// A stale variable in a site's profile must not fail every job that is wrapped in `gpulore run`.
fn run_despite_variables(words: &[std::ffi::OsString], error: &clap::Error) -> Option<Invocation> {
    let typed_alone = command().mut_subcommands(|task| task.mut_args(|argument| argument.env(None)));
    let Invocation::Run(_, arguments) = invocation(&typed_alone.try_get_matches_from(words).ok()?).ok()? else {
        return None;
    };
    let cause = error.to_string();
    let cause = cause.lines().next()?.trim_start_matches("error: ");
    Some(Invocation::Run(Err(format!("a GPULORE_* variable is wrong: {cause}")), arguments))
}

fn invocation(matches: &ArgMatches) -> Result<Invocation, clap::Error> {
    if let Some((name, own)) = matches.subcommand()
        && Task::has_subcommand(name)
    {
        return Ok(Invocation::Task(Box::new(Settings::from_arg_matches(own)?), Task::from_arg_matches(matches)?));
    }
    if let Some((name, own)) = matches.subcommand()
        && Wrapper::has_subcommand(name)
    {
        let Wrapper::Run(arguments) = Wrapper::from_arg_matches(matches)?;
        return Ok(Invocation::Run(Ok(Box::new(Settings::from_arg_matches(own)?)), arguments));
    }
    let WithoutSettings::Completions { shell } = WithoutSettings::from_arg_matches(matches)?;
    Ok(Invocation::Completions(shell))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn implied(line: &str, is_interactive: bool) -> Result<String, String> {
        let words = std::iter::once("gpulore").chain(line.split_whitespace()).map(Into::into).collect();
        Ok(with_implied_command(words, is_interactive, &command())?[1..].join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn no_two_arguments_clash() {
        command().debug_assert();
    }

    #[test]
    fn a_questions_help_begins_with_examples_and_is_short() {
        for question in gpulore_query::registry() {
            let asked = command().term_width(80).try_get_matches_from(["gpulore", question.short, "--help"]);
            let help = asked.unwrap_err().to_string();
            assert!(help.lines().count() <= if question.short == "peak" { 45 } else { 75 }, "{help}");
            assert!(help.find("Examples:").unwrap() < help.find("--json").unwrap(), "{help}");
            assert!(help.lines().all(|line| line.chars().count() <= 80), "{help}");
        }
    }

    #[test]
    fn gpu_mcp_servers_command_lines_mean_mcp_or_serve() {
        for (line, meaning) in [
            ("", "mcp"),
            ("--demo", "mcp --demo"),
            ("--tools peak", "mcp --tools peak"),
            ("-transport stdio", "mcp"),
            ("--transport http", "serve --listen=127.0.0.1:8080"),
            ("-port=9000 -transport=http --demo", "serve --listen=127.0.0.1:9000 --demo"),
            ("-v", "-v"),
            ("--demo peak", "--demo peak"),
        ] {
            assert_eq!(implied(line, false).as_deref(), Ok(meaning), "{line}");
        }
        assert_eq!(implied("", true).as_deref(), Ok(""));
        assert!(implied("--transport sse", false).is_err() && implied("--transport http --port", false).is_err());
    }
}
