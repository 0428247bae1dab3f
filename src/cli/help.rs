//! A command's help: examples first, then its own arguments, and of the shared settings only those that it needs.

use clap::builder::Styles;
use clap::{Arg, Command};

use crate::settings::{FLEET, RECORDING};

/// The settings that say whom to ask.
const ALWAYS_SHOWN: [&str; 4] = ["data_dir", "demo", "url", "fleet_url"];
const TEMPLATE: &str = "{about-with-newline}\n{usage-heading} {usage}\n\n{before-help}{all-args}{after-help}";
const OTHER_SETTINGS: &str =
    "It also takes --socket, --token-file, --gpus and the other settings that `gpulore serve --help` lists.";

/// Each example is its arguments, and what they ask.
pub fn with_examples(command: Command, examples: &[(&str, &str)]) -> Command {
    let lines = examples.iter().map(|(arguments, asks)| (format!("gpulore {} {arguments}", command.get_name()), asks));
    let width = lines.clone().map(|(line, _)| line.len()).max().unwrap_or(0);
    let lines: String = lines.map(|(line, asks)| format!("\n  {line:width$}  {asks}")).collect();
    command.before_help(heading("Examples:") + &lines).help_template(TEMPLATE)
}

pub fn heading(text: &str) -> String {
    let style = *Styles::default().get_header();
    format!("{style}{text}{style:#}")
}

/// A command with examples is an everyday one, and leaves most settings to the help of `serve`. Any other that does not
/// record keeps the settings for that to its long help.
pub fn with_settings(command: Command, settings: &Command, records: bool) -> Command {
    let settings = settings.get_arguments().cloned();
    if command.get_before_help().is_none() {
        let is_rare =
            |setting: &Arg| setting.get_help_heading().is_some_and(|heading| [RECORDING, FLEET].contains(&heading));
        return command.args(settings.map(|setting| setting.clone().hide_short_help(is_rare(&setting) && !records)));
    }
    let own = command.get_after_help().map(|help| format!("{}\n\n", help.ansi())).unwrap_or_default();
    let settings = settings.map(|setting| {
        let is_shown = ALWAYS_SHOWN.contains(&setting.get_id().as_str());
        setting.hide(!is_shown).help_heading("Where to ask")
    });
    command.args(settings).after_help(own + OTHER_SETTINGS)
}
