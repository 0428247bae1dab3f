//! Answers for people and for spreadsheets.
//!
//! A question makes a [`Text`] of its typed answer, mostly from [`Table`]s, and a [`Csv`] of its list. Both are made
//! from the answer as it was read back from JSON, so neither can say more than `--json` does.

mod bars;
mod cell;
mod columns;
mod csv;
mod layout;
mod table;

use gpulore_model::time::local_zone_name;

use self::columns::Columns;
use crate::envelope::Envelope;

pub(crate) use self::bars::{Bars, sparkline};
pub(crate) use self::cell::{Cell, Exact, Model, Share, UNKNOWN, joined, ranges};
pub(crate) use self::csv::{Csv, spreadsheet_text};
pub use self::layout::Layout;
pub(crate) use self::layout::Tone;
pub(crate) use self::table::{Table, pairs};

pub(crate) const NO_GPUS: &str = "No GPU has been recorded.";

/// The body of an answer for people.
#[derive(Default)]
pub(crate) struct Text {
    /// The moment or the window, in the local zone.
    when: Option<String>,
    paragraphs: Vec<Paragraph>,
}

pub(crate) enum Paragraph {
    /// The tone is that of the first line. Other people's text must have gone through [`Cell`].
    Prose(Tone, String),
    Table(Columns),
}

impl From<String> for Paragraph {
    fn from(text: String) -> Self {
        Self::Prose(Tone::Plain, text)
    }
}

impl Text {
    pub fn about(when: Option<String>) -> Self {
        Self { when, paragraphs: Vec::new() }
    }

    /// An empty one is left out.
    pub fn paragraph(mut self, paragraph: impl Into<Paragraph>) -> Self {
        self.paragraphs.push(paragraph.into());
        self
    }
}

/// The text under a heading with the envelope's labels, and above its notes.
pub(crate) fn framed<T>(text: Text, envelope: &Envelope<T>, layout: Layout) -> String {
    let heading = [
        text.when.map(|when| format!("{when} ({})", local_zone_name())),
        envelope.simulated.then(|| "SIMULATED DATA".into()),
        (!envelope.complete).then(|| "incomplete".into()),
    ];
    let heading = heading.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let doubt = |otherwise| if envelope.complete { otherwise } else { Tone::Warning };
    let mut parts = vec![layout.prose(doubt(Tone::Plain), &heading)];
    let mut left_out = indexmap::IndexSet::new();
    for paragraph in text.paragraphs {
        parts.push(match paragraph {
            Paragraph::Prose(first, text) => {
                let tones = [first].into_iter().chain(std::iter::repeat(Tone::Plain));
                text.lines().zip(tones).map(|(line, tone)| layout.prose(tone, line)).collect()
            }
            Paragraph::Table(mut columns) => {
                if let Some((place, hosts)) = columns.lone_host.take().filter(|_| envelope.from_fleet) {
                    columns.columns.insert(place, hosts);
                }
                let (lines, headings) = columns.render(layout);
                left_out
                    .extend(headings.into_iter().map(|heading| if heading.is_empty() { "a column" } else { heading }));
                lines
            }
        });
    }
    let notes = envelope.notes.iter().map(|note| layout.prose(doubt(Tone::Aside), &format!("note: {}", note.cell())));
    let left_out = (!left_out.is_empty()).then(|| left_out.into_iter().collect::<Vec<_>>().join(", "));
    let left_out =
        left_out.map(|headings| layout.prose(Tone::Aside, &format!("No room for {headings}; `| cat` shows all.")));
    parts.push(notes.chain(left_out).collect());
    parts.retain(|part| !part.trim().is_empty());
    parts.join("\n")
}
