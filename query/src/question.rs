//! What a question is: typed arguments, a typed answer, and the function between them.
//!
//! Everything else follows from the two types. Their doc comments become the descriptions in the schemas, and the
//! answer is written as JSON and read back by the command line, which shows it as a table or as CSV.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::context::Context;
use crate::envelope::Envelope;
use crate::error::Error;
use crate::render::{Csv, Text};

pub(crate) trait Question {
    const TOOL: &str;
    const SHORT: &str;
    /// The question as a person would put it.
    const TITLE: &str;
    /// Tells an agent when to pick it over its neighbours.
    const DESCRIPTION: &str;
    /// For its command's help: arguments, and what they ask.
    const EXAMPLES: &[(&str, &str)];
    /// For the description of its `window`, if it has one.
    const DEFAULT_WINDOW: &str = "1h";
    /// The most JSON that an agent is given in one answer.
    const AGENT_BYTES: usize = 40_000;
    const ABOUT_PROCESSES: bool = false;
    /// The answer's list, if it has one.
    const CSV: Option<fn(&Self::Answer) -> Csv> = None;
    /// What the flag `--exit-code` does, if the command has it.
    const EXIT_CODE: Option<ExitCode<Self::Answer>> = None;
    /// The argument that the command also takes as its first word.
    const FIRST_WORD: Option<&str> = None;
    /// What the flag `--ids` prints, if the command has it.
    const IDS: Option<Ids<Self::Answer>> = None;

    type Arguments: DeserializeOwned + JsonSchema;
    /// Give a field that is added later `#[serde(default)]`, so that an older server's answer can still be shown.
    type Answer: Serialize + DeserializeOwned + JsonSchema;

    fn answer(context: &Context, arguments: Self::Arguments) -> Result<Self::Answer, Error>;

    /// The answer for people. The labels and notes of the envelope are added around it.
    fn text(answer: &Envelope<Self::Answer>) -> Text;

    /// Cuts an answer towards `share` of its size, keeping what matters most. False if nothing more can go.
    fn shrink(_context: &Context, _answer: &mut Self::Answer, _share: f64) -> bool {
        false
    }
}

/// The UUIDs that an answer offers, or `None` if they are too few.
pub(crate) type Ids<A> = fn(&A) -> Option<Vec<String>>;

pub(crate) struct ExitCode<A> {
    pub help: &'static str,
    pub status: fn(&A) -> i32,
}
