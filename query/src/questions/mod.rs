//! The registry of questions, from which tools, routes, commands and the reference are made.
//!
//! Each question is one module, with its arguments, its public answer type and its table. An [`Entry`] is a question
//! with those types erased, so that every surface can hold them all in one list.

pub mod diagnose;
pub mod events;
pub mod free;
pub mod gpus;
pub mod history;
pub mod job;
pub mod jobs;
pub mod metrics;
pub mod peak;
pub mod process_history;
pub mod processes;
pub mod stats;
pub mod status;
pub mod summary;
pub mod usage;

use std::sync::{LazyLock, OnceLock};

use serde_json::{Map, Value};

use crate::arguments::{self, Arguments};
use crate::context::Context;
use crate::envelope::Envelope;
use crate::error::Error;
use crate::question::Question;
use crate::render::{self, Layout};
use crate::schema;

/// In the order in which they are offered.
const QUESTIONS: &[fn() -> Entry] = &[
    Entry::of::<gpus::Gpus>,
    Entry::of::<metrics::Metrics>,
    Entry::of::<processes::Processes>,
    Entry::of::<summary::Summary>,
    Entry::of::<peak::Peak>,
    Entry::of::<process_history::ProcessHistory>,
    Entry::of::<stats::Stats>,
    Entry::of::<history::History>,
    Entry::of::<events::Events>,
    Entry::of::<usage::Usage>,
    Entry::of::<diagnose::Diagnose>,
    Entry::of::<jobs::Jobs>,
    Entry::of::<job::Report>,
    Entry::of::<free::Free>,
    Entry::of::<status::Status>,
];

pub(crate) const COUNT: usize = QUESTIONS.len();

pub fn registry() -> &'static [Entry] {
    static REGISTRY: LazyLock<Vec<Entry>> = LazyLock::new(|| QUESTIONS.iter().map(|entry| entry()).collect());
    &REGISTRY
}

type Schema = Map<String, Value>;

/// A question, with its types erased.
pub struct Entry {
    /// Its name as an MCP tool.
    pub tool: &'static str,
    /// Its name as a command and a route.
    pub short: &'static str,
    pub title: &'static str,
    pub description: &'static str,
    /// Its command's arguments, and what they ask.
    pub examples: &'static [(&'static str, &'static str)],
    pub(crate) about_processes: bool,
    /// The argument that its command also takes as its first word.
    pub first_word: Option<&'static str>,
    has_csv: bool,
    has_ids: bool,
    exit_code_help: Option<&'static str>,
    input_schema: OnceLock<Schema>,
    make_input_schema: fn() -> Schema,
    make_output_schema: fn() -> Schema,
    pub(crate) run: fn(&Entry, &Context, &Arguments) -> Result<String, Error>,
    text: fn(&str, Layout) -> Result<String, Error>,
    csv: fn(&str) -> Result<String, Error>,
    ids: fn(&str) -> Result<Option<Vec<String>>, Error>,
    exit_status: fn(&str) -> Result<i32, Error>,
}

impl Entry {
    fn of<Q: Question>() -> Self {
        Self {
            tool: Q::TOOL,
            short: Q::SHORT,
            title: Q::TITLE,
            description: Q::DESCRIPTION,
            examples: Q::EXAMPLES,
            about_processes: Q::ABOUT_PROCESSES,
            first_word: Q::FIRST_WORD,
            has_ids: Q::IDS.is_some(),
            has_csv: Q::CSV.is_some(),
            exit_code_help: Q::EXIT_CODE.map(|exit_code| exit_code.help),
            input_schema: OnceLock::new(),
            make_input_schema: || schema::with_default_window(schema::input::<Q::Arguments>(), Q::DEFAULT_WINDOW),
            make_output_schema: schema::output::<Envelope<Q::Answer>>,
            run: run::<Q>,
            text: |json, layout| {
                Envelope::<Q::Answer>::parse(json).map(|answer| render::framed(Q::text(&answer), &answer, layout))
            },
            csv: |json| {
                let list = Q::CSV.ok_or_else(|| Error::bad_argument(format!("{} has no list for CSV", Q::SHORT)))?;
                let answer = Envelope::<Q::Answer>::parse(json)?;
                list(&answer.answer).write(answer.simulated)
            },
            ids: |json| Q::IDS.map_or(Ok(None), |ids| Ok(ids(&Envelope::<Q::Answer>::parse(json)?.answer))),
            exit_status: |json| {
                Q::EXIT_CODE
                    .map_or(Ok(0), |exit_code| Ok((exit_code.status)(&Envelope::<Q::Answer>::parse(json)?.answer)))
            },
        }
    }

    /// The question that has `name` as its tool or its short name.
    pub fn find(name: &str) -> Option<&'static Entry> {
        registry().iter().find(|entry| entry.tool == name || entry.short == name)
    }

    pub fn input_schema(&self) -> &Map<String, Value> {
        self.input_schema.get_or_init(self.make_input_schema)
    }

    /// With only the first paragraph of each description, since an agent reads all tools before it starts.
    pub fn brief_input_schema(&self) -> Map<String, Value> {
        schema::brief(self.input_schema().clone())
    }

    pub fn output_schema(&self) -> Map<String, Value> {
        (self.make_output_schema)()
    }

    /// This question's answer for people, with times in this process's zone.
    pub fn text(&self, json: &str) -> Result<String, Error> {
        self.text_in(json, Layout::default())
    }

    /// The same, for a terminal.
    pub fn text_in(&self, json: &str, layout: Layout) -> Result<String, Error> {
        (self.text)(json, layout)
    }

    pub fn has_csv(&self) -> bool {
        self.has_csv
    }

    /// The list in this question's answer, without the notes.
    pub fn csv(&self, json: &str) -> Result<String, Error> {
        (self.csv)(json)
    }

    pub fn has_ids(&self) -> bool {
        self.has_ids
    }

    /// The UUIDs that this question's answer offers, or `None` if it found too few.
    pub fn ids(&self, json: &str) -> Result<Option<Vec<String>>, Error> {
        (self.ids)(json)
    }

    /// What `--exit-code` does, for a question whose answer can be an exit status.
    pub fn exit_code_help(&self) -> Option<&'static str> {
        self.exit_code_help
    }

    pub fn exit_status(&self, json: &str) -> Result<i32, Error> {
        (self.exit_status)(json)
    }
}

fn run<Q: Question>(entry: &Entry, context: &Context, given: &Arguments) -> Result<String, Error> {
    let mut answer = Q::answer(context, arguments::decode(entry.input_schema(), given)?)?;
    loop {
        let json = serde_json::to_string(&context.envelope(&answer)).map_err(Error::failed)?;
        if !context.is_for_an_agent || json.len() <= Q::AGENT_BYTES {
            return Ok(json);
        }
        if !Q::shrink(context, &mut answer, Q::AGENT_BYTES as f64 / json.len() as f64) {
            let most = Q::AGENT_BYTES / 1000;
            return Err(Error::bad_argument(format!(
                "the answer would be over {most} KB; ask for fewer GPUs or metrics"
            )));
        }
    }
}
