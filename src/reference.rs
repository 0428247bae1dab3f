//! Keeps the generated pages of `docs/reference/` equal to what the registry, the catalogues and the flags say.

use std::fmt::Write;

use gpulore_model::exported::{INSTRUMENTS, Instrument, label};
use gpulore_model::{Label, Metric, xid};
use gpulore_query::{Entry, registry};
use serde_json::Value;

use crate::cli;

const REWRITE: &str = "`UPDATE_DOCS=1 cargo test --bin gpulore reference`";

fn plain(text: impl ToString) -> String {
    text.to_string().replace("\n\n", " ").replace('\n', " ").replace('|', "\\|").replace('<', "\\<")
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

fn tools(page: &mut String) -> std::fmt::Result {
    writeln!(page, "Every tool is read-only. [Arguments and answers](questions.md) has the rules that they share.")?;
    for question in registry() {
        let tool = question.tool;
        let short = question.short;
        writeln!(page, "\n## `{tool}`\n\n`gpulore {short}`, `/api/v1/{short}`. {}\n", question.description)?;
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

fn routes(page: &mut String) -> std::fmt::Result {
    const OTHERS: [(&str, &str); 9] = [
        ("/api/v1/health", "Is this node fit for jobs? 200 or 503. It takes `expect_gpus`, `strict` and `timeout`"),
        ("/api/v1", "The list of routes"),
        ("/api/v1/openapi.json", "The schemas of these routes"),
        ("/", "The page"),
        ("/mcp", "The questions as MCP tools"),
        ("/metrics", "The latest readings, for Prometheus"),
        ("/metrics/dcgm", "The same under dcgm-exporter's names"),
        ("/healthz", "Is the process serving?"),
        ("/readyz", "Are samples being stored?"),
    ];
    writeln!(page, "A question takes its arguments in the query of a GET, or as the JSON body of a POST.\n")?;
    writeln!(page, "| Route | Answers |\n|---|---|")?;
    for Entry { short, tool, title, .. } in registry() {
        writeln!(page, "| [`/api/v1/{short}`](tools.md#{tool}) | {title} |")?;
    }
    OTHERS.iter().try_for_each(|(route, answers)| writeln!(page, "| `{route}` | {answers} |"))
}

fn metrics(page: &mut String) -> std::fmt::Result {
    writeln!(page, "| Name | Kind | Meaning | `nvidia-smi` column |\n|---|---|---|---|")?;
    for metric in Metric::ALL {
        let info = metric.info();
        let kind = format!("{:?}", metric.kind()).to_lowercase();
        let column = info.smi_columns.first().map(|column| format!("`{column}`")).unwrap_or_default();
        writeln!(page, "| `{}` | {kind}, {} | {} | {column} |", info.name, info.unit, info.description)?;
    }
    exported_names(page)?;
    writeln!(page, "\n## Process labels\n\n| OTLP | Prometheus |\n|---|---|")?;
    Label::ALL.iter().try_for_each(|own| writeln!(page, "| `{}` | `{}` |", own.attribute(), label(own.attribute())))
}

fn exported_names(page: &mut String) -> std::fmt::Result {
    writeln!(page, "\n## Exported names\n")?;
    writeln!(
        page,
        "Percentages become ratios from 0 to 1, and sizes bytes. [Export](export.md#series) has the labels.\n"
    )?;
    writeln!(page, "| Value | OTLP | Prometheus |\n|---|---|---|")?;
    let mut row = |value: &str, instrument: Instrument, selector: &str| {
        writeln!(page, "| {value} | `{}` | `{}{selector}` |", instrument.name, instrument.prometheus_name())
    };
    for &metric in Metric::ALL.iter() {
        let attributes = metric.info().otel.attributes.iter();
        let labels: Vec<_> = attributes.map(|(key, value)| format!("{}={value:?}", label(key))).collect();
        let selector = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(", ")) };
        row(&format!("`{}`", metric.name()), Instrument::of(metric), &selector)?;
        if let Some(highest) = Instrument::max_of(metric) {
            row(&format!("The step's highest `{}`", metric.name()), highest, "")?;
        }
    }
    INSTRUMENTS.iter().try_for_each(|&instrument| row(instrument.description, instrument, ""))
}

fn xids(page: &mut String) -> std::fmt::Result {
    writeln!(
        page,
        "An XID is the driver's number for an error. Its [action](findings.md) follows NVIDIA's XID catalogue."
    )?;
    writeln!(page, "For 74, 94, 95, 144 to 150 and 154, its line in the kernel log can ask for another.\n")?;
    writeln!(page, "| XID | Severity | Action | Meaning |\n|---|---|---|---|")?;
    let unknown = xid::explain(0, None);
    let known = (1..1000).map(|code| (code.to_string(), xid::explain(code, None))).filter(|row| row.1 != unknown);
    for (code, explained) in known.chain([("Any other".into(), unknown)]) {
        let severity = gpulore_model::exported::word(explained.severity);
        writeln!(page, "| {code} | {severity} | `{}` | {} |", explained.action.word(), explained.meaning)?;
    }
    Ok(())
}

fn help(argument: &clap::Arg) -> String {
    let default = argument.get_default_values().first().map(|value| format!(" [default: {}]", value.display()));
    plain(argument.get_help().map(ToString::to_string).unwrap_or_default()) + &default.unwrap_or_default()
}

fn commands(page: &mut String) -> std::fmt::Result {
    writeln!(page, "## Questions\n\nEach takes its tool's arguments as flags, with `-` for `_`.\n")?;
    writeln!(page, "| Command | Answers |\n|---|---|")?;
    for Entry { short, tool, title, .. } in registry() {
        writeln!(page, "| [`gpulore {short}`](tools.md#{tool}) | {title} |")?;
    }
    writeln!(page, "\n## Other commands\n")?;
    for other in cli::command().get_subcommands().filter(|other| Entry::find(other.get_name()).is_none()) {
        writeln!(page, "- `gpulore {}`: {}", other.get_name(), other.get_about().unwrap())?;
        for argument in other.get_arguments().filter(|argument| argument.get_help_heading().is_none()) {
            let name = argument
                .get_long()
                .map_or_else(|| argument.get_value_names().unwrap()[0].to_string(), |long| format!("--{long}"));
            writeln!(page, "  - `{name}`: {}", help(argument))?;
        }
    }
    settings(page)
}

fn settings(page: &mut String) -> std::fmt::Result {
    let command = cli::command();
    writeln!(
        page,
        "\n## Settings\n\nEvery command takes these after its name, but the last two groups are for `serve`."
    )?;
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
    type Section = fn(&mut String) -> std::fmt::Result;
    let pages: [(&str, &str, Section); 5] = [
        ("commands", "Commands and settings", commands),
        ("tools", "Tools", tools),
        ("routes", "Routes", routes),
        ("metrics", "Metrics", metrics),
        ("xids", "XIDs", xids),
    ];
    for (name, title, write) in pages {
        let mut page = format!("# {title}\n\nGenerated from the code by {REWRITE}.\n\n");
        write(&mut page).unwrap();
        let path = format!("{}/docs/reference/{name}.md", env!("CARGO_MANIFEST_DIR"));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert!(std::fs::read_to_string(&path).unwrap() == page, "{path} is stale; run {REWRITE}");
    }
}
