//! The commands and their arguments.
//!
//! Each command is a variant of [`Task`], which `commands` matches on. A question needs no variant of its own: its
//! command is made from its entry in the registry, and its flags from its schema.

use std::io::IsTerminal;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, Subcommand};
use gpulore_import::DateOrder;
use gpulore_model::Timestamp;
use gpulore_model::time::{DAY_MS, HOUR_MS, SECOND_MS, parse_stamp};
use gpulore_query::{Arguments, Entry, export_schema, registry};
use serde_json::{Map, Value};

use crate::commands::RunArguments;
use crate::implied_command::with_implied_command;
use crate::notifications::NotifySettings;
use crate::settings::{FLEET, NetworkSettings, RECORDING, Settings, duration};

const EXAMPLES: &str = "\
Examples:
  gpulore serve --demo                 Try it without a GPU, at http://127.0.0.1:4780
  gpulore peak --window 24h            The last day's peaks, and who was running
  gpulore processes --at 03:12         Who held the memory then

Every setting is also a variable: --data-dir is GPULORE_DATA_DIR.";

/// What the command line asks for.
pub enum Invocation {
    Task(Box<Settings>, Task),
    Run(Box<Settings>, RunArguments),
    Completions(clap_complete::Shell),
}

// The commands that take the shared settings. A variant's doc comment is its line in the help.
#[derive(Subcommand)]
pub enum Task {
    #[command(flatten)]
    Record(Recorder),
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
    /// How to read a date such as 01/02/2026: dmy or mdy
    #[arg(long, value_name = "ORDER")]
    pub date_order: Option<DateOrder>,
}

/// A question, as it was put on the command line.
pub struct Asked {
    pub question: &'static Entry,
    pub arguments: Arguments,
    pub format: Format,
    /// Whether the exit status is to tell of the answer.
    pub exit_code: bool,
    /// How long to keep asking until there are enough GPUs.
    pub wait_ms: Option<i64>,
}

pub enum Format {
    Text,
    Json,
    Csv,
    Ids,
}

const JSON: &str = "json";
const CSV: &str = "csv";
const EXIT_CODE: &str = "exit-code";
const IDS: &str = "ids";
const WAIT: &str = "wait";
const FIRST_WORD: &str = "first-word";

impl Subcommand for Asked {
    fn augment_subcommands(command: Command) -> Command {
        let flag = |name, help| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
        command.subcommands(registry().iter().map(|entry| {
            Command::new(entry.short)
                .alias(entry.tool)
                .about(entry.title)
                .args(arguments(entry.input_schema()))
                .arg(flag(JSON, "Print JSON instead of a table"))
                .args(entry.has_csv().then(|| flag(CSV, "Print the list as CSV").conflicts_with(JSON)))
                .args(entry.first_word.map(first_word))
                .args(entry.has_ids().then(ids_and_wait).into_iter().flatten())
                .args(entry.exit_code_help().map(|help| flag(EXIT_CODE, help)))
        }))
    }

    fn augment_subcommands_for_update(command: Command) -> Command {
        Self::augment_subcommands(command)
    }

    fn has_subcommand(name: &str) -> bool {
        Entry::find(name).is_some()
    }
}

fn first_word(argument: &'static str) -> Arg {
    Arg::new(FIRST_WORD)
        .value_name(argument.to_uppercase())
        .conflicts_with(argument)
        .help(format!("The same as --{argument}"))
}

fn ids_and_wait() -> [Arg; 2] {
    let ids = Arg::new(IDS).long(IDS).action(ArgAction::SetTrue).conflicts_with_all([JSON, CSV]);
    let wait = Arg::new(WAIT).long(WAIT).value_name("DURATION").num_args(0..=1).default_missing_value("365d");
    [
        ids.help("Print only the UUIDs, with commas, for CUDA_VISIBLE_DEVICES. Exits 1 without enough"),
        wait.value_parser(duration(0, 365 * DAY_MS)).help("Wait until there are enough, or exit 1 after this long"),
    ]
}

impl FromArgMatches for Asked {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let (question, matches) = (matches.subcommand())
            .and_then(|(name, matches)| Some((Entry::find(name)?, matches)))
            .ok_or_else(|| clap::Error::new(ErrorKind::InvalidSubcommand))?;
        let format = if matches.get_flag(JSON) {
            Format::Json
        } else if question.has_csv() && matches.get_flag(CSV) {
            Format::Csv
        } else if question.has_ids() && matches.get_flag(IDS) {
            Format::Ids
        } else {
            Format::Text
        };
        let exit_code = question.exit_code_help().is_some() && matches.get_flag(EXIT_CODE);
        let wait_ms = question.has_ids().then(|| matches.get_one(WAIT).copied()).flatten();
        let mut arguments = given(question.input_schema(), matches);
        if let Some(name) = question.first_word {
            arguments.extend(matches.get_one::<String>(FIRST_WORD).map(|word| (name.into(), word.as_str().into())));
        }
        Ok(Self { question, arguments, format, exit_code, wait_ms })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

pub struct ExportArguments(pub Arguments);

impl Args for ExportArguments {
    fn augment_args(command: Command) -> Command {
        command.args(arguments(&export_schema()))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ExportArguments {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(given(&export_schema(), matches)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

pub fn command() -> Command {
    let tasks =
        Wrapper::augment_subcommands(Task::augment_subcommands(Command::new("gpulore"))).mut_subcommands(with_settings);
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

pub fn properties(schema: &Map<String, Value>) -> impl Iterator<Item = (&String, &Value)> {
    schema.get("properties").and_then(Value::as_object).into_iter().flatten()
}

/// The values that an argument or its items may have, where they are listed.
pub fn choices(property: &Value) -> Vec<&str> {
    let listed = property.get("enum").or(property["items"].get("enum")).and_then(Value::as_array);
    listed.into_iter().flatten().filter_map(Value::as_str).collect()
}

/// Values stay text here: the question checks them, in the same words as on every other surface.
fn arguments(schema: &Map<String, Value>) -> Vec<Arg> {
    let argument = |(name, property): (&String, &Value)| {
        let description = property["description"].as_str().unwrap_or_default().replace('\n', " ");
        let (choices, is_list) = (choices(property).join(", "), property["type"] == "array");
        let argument = Arg::new(name)
            .long(name.replace('_', "-"))
            .aliases(name.contains('_').then(|| name.clone()))
            .value_name(if is_list { "LIST".into() } else { name.to_uppercase() })
            .action(if is_list { ArgAction::Append } else { ArgAction::Set })
            .allow_negative_numbers(true);
        let is_a_switch = property["type"] == "boolean";
        let argument = if is_a_switch { argument.num_args(0..=1).default_missing_value("true") } else { argument };
        let long_help = (!choices.is_empty()).then(|| format!("{description} Values: {choices}"));
        argument.help(description).long_help(
            long_help.map_or(clap::builder::Resettable::Reset, |help| clap::builder::StyledStr::from(help).into()),
        )
    };
    properties(schema).map(argument).collect()
}

/// What was given for the arguments of `schema`.
fn given(schema: &Map<String, Value>, matches: &ArgMatches) -> Arguments {
    let value = |name: &String| Some(matches.get_many::<String>(name)?.cloned().collect::<Vec<_>>().join(","));
    properties(schema).filter_map(|(name, _)| Some((name.clone(), value(name)?.into()))).collect()
}

/// A command that does not record keeps the settings for that to its long help.
fn with_settings(command: Command) -> Command {
    let records = Recorder::has_subcommand(command.get_name());
    let shared = Settings::augment_args(Command::new("settings"));
    let settings = shared.get_arguments().map(|setting| {
        let is_rare = setting.get_help_heading().is_some_and(|heading| [RECORDING, FLEET].contains(&heading));
        setting.clone().hide_short_help(is_rare && !records)
    });
    command.args(settings).mut_args(with_variable)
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
    invocation(&command.get_matches_from(words)).unwrap_or_else(|error| error.exit())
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
        return Ok(Invocation::Run(Box::new(Settings::from_arg_matches(own)?), arguments));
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
