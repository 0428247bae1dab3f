//! A question's flags, made from its schema.
//!
//! Values stay text here: the question checks them, in the same words as on every other surface.

use clap::{Arg, ArgAction, ArgMatches, Command};
use gpulore_query::{Arguments, respell};
use serde_json::{Map, Value};

use super::help::heading;

/// Its values are too many for its line of the help.
const METRICS: &str = "metrics";
const SINCE: &str = "since";

pub fn properties(schema: &Map<String, Value>) -> impl Iterator<Item = (&String, &Value)> {
    schema.get("properties").and_then(Value::as_object).into_iter().flatten()
}

/// The values that an argument or its items may have, where they are listed.
pub fn choices(property: &Value) -> Vec<&str> {
    let listed = property.get("enum").or(property["items"].get("enum")).and_then(Value::as_array);
    listed.into_iter().flatten().filter_map(Value::as_str).collect()
}

pub fn with_flags(mut command: Command, schema: &Map<String, Value>) -> Command {
    for (name, property) in properties(schema) {
        command = command.arg(flag(name, property));
        if name == "start" {
            let since = Arg::new(SINCE).long(SINCE).value_name("WHEN").conflicts_with("start");
            command = command.arg(since.help("A start, or how long ago that was, such as 2h."));
        } else if name == METRICS {
            command = command.after_help(format!("{}\n{}", heading("Metrics:"), choices(property).join(", ")));
        }
    }
    command
}

fn flag(name: &str, property: &Value) -> Arg {
    let words: Vec<&str> = property["description"].as_str().unwrap_or_default().split_whitespace().collect();
    let values = match choices(property) {
        _ if name == METRICS => " Those below, or util, mem, power and temp.".into(),
        values if values.is_empty() => String::new(),
        values => format!(" Values: {}.", values.join(", ")),
    };
    let is_list = property["type"] == "array";
    let value_name = match (name, property["type"].as_str()) {
        ("at" | "start" | "end", _) => "TIME",
        ("window" | "step" | "idle_for", _) => "DURATION",
        (_, Some("array")) => "LIST",
        (_, Some("integer" | "number")) => "N",
        (_, Some("boolean")) => "BOOL",
        _ if property.get("enum").is_some() => "WORD",
        _ => "TEXT",
    };
    let flag = Arg::new(name.to_owned())
        .long(name.replace('_', "-"))
        .short((name == "indices").then_some('i'))
        .aliases(name.contains('_').then(|| name.to_owned()))
        .aliases(
            [("end", "until"), (METRICS, "metric")].into_iter().filter(|alias| alias.0 == name).map(|alias| alias.1),
        )
        .value_name(value_name)
        .action(if is_list { ArgAction::Append } else { ArgAction::Set })
        .allow_negative_numbers(true)
        .help(words.join(" ") + &values);
    if property["type"] == "boolean" { flag.num_args(0..=1).default_missing_value("true") } else { flag }
}

/// What was given for the arguments of `schema`.
pub fn given(schema: &Map<String, Value>, matches: &ArgMatches) -> Arguments {
    let names =
        properties(schema).flat_map(|(name, _)| [name.as_str()].into_iter().chain((name == "start").then_some(SINCE)));
    let value = |name: &str| Some(matches.get_many::<String>(name)?.cloned().collect::<Vec<_>>().join(","));
    let mut arguments = names.filter_map(|name| Some((name.into(), value(name)?.into()))).collect();
    // Here too, so that an older server understands them.
    respell(schema, &mut arguments);
    arguments
}
