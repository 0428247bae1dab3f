//! The argument `format`, which every question takes over HTTP: its answer as JSON, as CSV, or as text for people.

use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderValue};
use axum::response::{IntoResponse, Response};
use gpulore_model::text::quoted;
use gpulore_query::answer::Envelope;
use gpulore_query::{Arguments, Entry, Error};

pub(crate) const ARGUMENT: &str = "format";
const COMPLETE: &str = "gpulore-complete";
const NOTE: &str = "gpulore-note";
/// Proxies refuse a reply whose headers pass 4 KiB.
const MOST_NOTES: usize = 6;
const MAX_NOTE_BYTES: usize = 400;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Json,
    Csv,
    Text,
}

impl Format {
    /// Those that `question` can be answered in.
    pub fn all_of(question: &Entry) -> impl Iterator<Item = Self> {
        [Self::Json, Self::Csv, Self::Text].into_iter().filter(|format| *format != Self::Csv || question.has_csv())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Csv => "csv",
            Self::Text => "text",
        }
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Csv => "text/csv; charset=utf-8",
            Self::Text => "text/plain; charset=utf-8",
        }
    }

    /// Takes the argument out of `arguments`, since the question itself does not know it.
    pub fn take(question: &Entry, arguments: &mut Arguments) -> Result<Self, Error> {
        let given = arguments.shift_remove(ARGUMENT).filter(|given| !given.is_null());
        let given = given.map(|given| given.as_str().map_or_else(|| given.to_string(), |text| text.trim().into()));
        let Some(given) = given.filter(|given| !given.is_empty()) else { return Ok(Self::Json) };
        Self::all_of(question).find(|format| format.name().eq_ignore_ascii_case(&given)).ok_or_else(|| {
            let valid = Self::all_of(question).map(Self::name).collect::<Vec<_>>().join(", ");
            Error::bad_argument(format!("{ARGUMENT}: {} is not one of: {valid}", quoted(&given)))
        })
    }

    pub fn reply(self, question: &Entry, json: String) -> Result<Response, Error> {
        let media_type = [(CONTENT_TYPE, self.media_type())];
        Ok(match self {
            Self::Json => (media_type, json).into_response(),
            Self::Text => (media_type, question.text(&json)?).into_response(),
            Self::Csv => (media_type, csv_headers(question, &json)?, question.csv(&json)?).into_response(),
        })
    }
}

/// CSV has no room for what qualifies an answer, so that goes beside it.
fn csv_headers(question: &Entry, json: &str) -> Result<HeaderMap, Error> {
    let envelope: Envelope<()> = serde_json::from_str(json).map_err(Error::failed)?;
    let value = |text: String| HeaderValue::try_from(text).map_err(Error::failed);
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_DISPOSITION, value(format!("attachment; filename=\"gpulore-{}.csv\"", question.short))?);
    headers.insert(COMPLETE, value(envelope.complete.to_string())?);
    for note in envelope.notes.iter().take(MOST_NOTES) {
        headers.append(NOTE, value(note.escape_default().take(MAX_NOTE_BYTES).collect())?);
    }
    Ok(headers)
}
