//! The commands that are made from the registry: one for each question, and `export`.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, Subcommand};
use gpulore_model::time::DAY_MS;
use gpulore_query::{Arguments, Entry, export_schema, registry};

use super::flags::{given, with_flags};
use super::help::with_examples;
use crate::settings::duration;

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
            let command = Command::new(entry.short).alias(entry.tool).about(entry.title);
            with_flags(with_examples(command, entry.examples), entry.input_schema())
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
        with_flags(
            with_examples(command, &[("--since 24h > day.csv", "Every sample of the last day")]),
            &export_schema(),
        )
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
