//! A page of the manual, as its text and the commands in it.

use std::fmt;

const SECOND_SUITE: &str = "<!-- second suite -->";
const VARIES: &str = "<!-- varies -->";

#[derive(Debug, PartialEq)]
pub enum Part {
    /// A line outside any block.
    Prose(String),
    /// A fence, or a line of a block that holds no commands.
    Verbatim(String),
    /// A line of an `sh` block.
    Recipe(String),
    /// A command in a comment.
    Setup(String),
    /// A command of a `console` block.
    Example { command: String, output: String, varies: bool },
    /// What follows needs a backend.
    SecondSuite,
}

impl fmt::Display for Part {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Prose(line) | Self::Verbatim(line) | Self::Recipe(line) => writeln!(to, "{line}"),
            Self::Setup(command) => writeln!(to, "<!-- setup: {command} -->"),
            Self::Example { command, output, .. } => write!(to, "$ {command}\n{output}"),
            Self::SecondSuite => writeln!(to, "{SECOND_SUITE}"),
        }
    }
}

/// Refuses whatever looks like a command or an instruction and would not be run.
pub fn parse(text: &str) -> Result<Vec<Part>, String> {
    let mut parts = Vec::new();
    let mut block = None;
    let mut varies = false;
    for (number, line) in (1..).zip(text.lines()) {
        if let Some(language) = line.trim_start().strip_prefix("```") {
            varies &= block.is_none();
            block = block.is_none().then_some(language);
            parts.push(Part::Verbatim(line.into()));
        } else if block == Some("console") {
            match (line.strip_prefix("$ "), parts.last_mut()) {
                (_, Some(Part::Example { command, output, .. })) if command.ends_with('\\') && output.is_empty() => {
                    *command += &format!("\n{line}");
                }
                (Some(command), _) => {
                    parts.push(Part::Example { command: command.into(), output: String::new(), varies });
                }
                (None, Some(Part::Example { output, .. })) => *output += &format!("{line}\n"),
                (None, _) => {
                    return Err(format!("line {number}: a console block begins with `$ ` in its first column"));
                }
            }
        } else if line.trim_start().starts_with("$ ") {
            return Err(format!("line {number}: a command with `$` is run only in a console block"));
        } else if block == Some("sh") {
            match parts.last_mut() {
                Some(Part::Recipe(begun)) if begun.ends_with('\\') => *begun += &format!("\n{line}"),
                _ => parts.push(Part::Recipe(line.into())),
            }
        } else if block.is_some() {
            parts.push(Part::Verbatim(line.into()));
        } else if let Some(command) = line.strip_prefix("<!-- setup: ").and_then(|rest| rest.strip_suffix(" -->")) {
            parts.push(Part::Setup(command.into()));
        } else if line == SECOND_SUITE {
            parts.push(Part::SecondSuite);
        } else if line.starts_with("<!--") && line != VARIES {
            return Err(format!(
                "line {number}: a comment is `setup: COMMAND`, `varies` or `second suite`, on one line"
            ));
        } else {
            varies |= line == VARIES;
            parts.push(Part::Prose(line.into()));
        }
    }
    block.map_or(Ok(parts), |_| Err("a block is not closed".into()))
}

/// Each call of gpulore in a line of shell, up to where its own arguments end.
pub fn calls_in(line: &str) -> Vec<String> {
    let line = line.replace("\\\n", " ");
    let code = line.split('#').next().unwrap();
    let call = |command: &str| {
        let words = command.split_whitespace().skip_while(|word| *word == "sudo" || word.contains('='));
        let own: Vec<_> = words.take_while(|word| *word != "--" && !word.contains(['<', '>'])).collect();
        (own.first() == Some(&"gpulore")).then(|| own.join(" "))
    };
    code.split(['|', ';', '&', '(', ')']).filter_map(call).collect()
}

#[test]
fn a_command_that_would_not_be_run_is_refused() {
    for page in [
        "$ gpulore gpus\n",
        "```sh\n$ gpulore gpus\n```\n",
        "```\n$ gpulore gpus\n```\n",
        "- Try:\n  ```console\n  $ gpulore gpus\n  ```\n",
        "```console\ngpulore gpus\n```\n",
        "<!-- set up: touch log -->\n",
        "```console\n$ gpulore gpus\n",
    ] {
        assert!(parse(page).is_err(), "{page}");
    }
}

#[test]
fn calls_are_found_wherever_a_recipe_has_them() {
    assert_eq!(calls_in("IDS=$(gpulore free --ids) python a.py  # gpulore waits"), ["gpulore free --ids"]);
    assert_eq!(calls_in("TZ=UTC sudo gpulore run \\\n  --label a -- sleep 9"), ["gpulore run --label a"]);
    assert_eq!(calls_in("gpulore export 2>err | gpulore import -"), ["gpulore export", "gpulore import -"]);
    assert_eq!(calls_in("docker build -t gpulore ."), [""; 0]);
}
