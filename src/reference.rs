//! Keeps `docs/reference/tools.md` equal to what the registry, the catalogue and the flags say.

use std::fmt::Write;

use gpulore_model::Metric;
use gpulore_query::registry;
use serde_json::Value;

use crate::cli;

const INTRODUCTION: &str = "# Reference

Generated from the code by `UPDATE_DOCS=1 cargo test reference`. [questions.md](questions.md) has the rules that all
questions share.
";

fn plain(text: impl ToString) -> String {
    text.to_string().replace('\n', " ").replace('|', "\\|").replace('<', "\\<")
}

/// `a`, `b[]` (`c`, `d`).
fn fields(schema: &Value) -> String {
    const IN_EVERY_ANSWER: [&str; 4] = ["complete", "notes", "truncated", "simulated"];
    let is_own = |name: &str| {
        let is_metric = schema["properties"]["unavailable"].is_object() && Metric::from_name(name).is_some();
        !(IN_EVERY_ANSWER.contains(&name) || is_metric)
    };
    let field = |(name, field): (&String, &Value)| {
        let list = if field.get("items").is_some() { "[]" } else { "" };
        let inner = fields(field.get("items").or(field.get("additionalProperties")).unwrap_or(field));
        if inner.is_empty() { format!("`{name}{list}`") } else { format!("`{name}{list}` ({inner})") }
    };
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties.filter(|(name, _)| is_own(name)).map(field).collect::<Vec<_>>().join(", ")
}

fn questions(page: &mut String) -> std::fmt::Result {
    writeln!(page, "\n## Questions")?;
    for question in registry() {
        let tool = question.tool;
        let short = question.short;
        writeln!(page, "\n### `{tool}`\n\n`gpulore {short}`, `/api/v1/{short}`. {}\n", question.description)?;
        for (name, property) in cli::properties(question.input_schema()) {
            let choices = if name == "metrics" { Vec::new() } else { cli::choices(property) };
            let values =
                if choices.is_empty() { String::new() } else { format!(" Values: `{}`.", choices.join("`, `")) };
            writeln!(page, "- `{name}`: {}{values}", plain(property["description"].as_str().unwrap()))?;
        }
        let every_metric = if short == "metrics" { ", and every metric" } else { "" };
        writeln!(page, "\nAnswers with {}{every_metric}.", fields(&question.output_schema().into()))?;
    }
    Ok(())
}

fn metrics(page: &mut String) -> std::fmt::Result {
    writeln!(page, "\n## Metrics\n\n| Name | Kind | Meaning | `nvidia-smi` column |\n|---|---|---|---|")?;
    Metric::ALL.iter().try_for_each(|metric| {
        let info = metric.info();
        let kind = format!("{:?}", metric.kind()).to_lowercase();
        let column = info.smi_columns.first().map(|column| format!("`{column}`")).unwrap_or_default();
        writeln!(page, "| `{}` | {kind}, {} | {} | {column} |", info.name, info.unit, info.description)
    })
}

fn commands(page: &mut String) -> std::fmt::Result {
    let command = cli::command();
    let help = |argument: &clap::Arg| {
        let default = argument.get_default_values().first().map(|value| format!(" [default: {}]", value.display()));
        plain(argument.get_help().map(ToString::to_string).unwrap_or_default()) + &default.unwrap_or_default()
    };
    writeln!(page, "\n## Other commands\n")?;
    for other in command.get_subcommands().filter(|other| gpulore_query::Entry::find(other.get_name()).is_none()) {
        writeln!(page, "- `gpulore {}`: {}", other.get_name(), other.get_about().unwrap())?;
        for argument in other.get_arguments().filter(|argument| argument.get_help_heading().is_none()) {
            let name = argument
                .get_long()
                .map_or_else(|| argument.get_value_names().unwrap()[0].to_string(), |long| format!("--{long}"));
            writeln!(page, "  - `{name}`: {}", help(argument))?;
        }
    }
    writeln!(page, "\n## Settings\n\nEvery command takes these after its name, but Network is for `serve` alone.")?;
    let mut last_heading = None;
    for setting in command.find_subcommand("serve").unwrap().get_arguments() {
        if std::mem::replace(&mut last_heading, setting.get_help_heading()) != setting.get_help_heading() {
            writeln!(page, "\n### {}\n\n| Flag | Variable | Meaning |\n|---|---|---|", last_heading.unwrap())?;
        }
        writeln!(
            page,
            "| `--{}` | `{}` | {} |",
            setting.get_long().unwrap(),
            cli::variable_of(setting),
            help(setting)
        )?;
    }
    Ok(())
}

#[test]
fn the_reference_is_current() {
    let mut page = INTRODUCTION.to_owned();
    [questions, metrics, commands].iter().try_for_each(|section| section(&mut page)).unwrap();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/tools.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run `UPDATE_DOCS=1 cargo test reference`");
}
