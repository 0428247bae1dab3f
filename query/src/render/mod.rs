//! Answers for people and for spreadsheets.
//!
//! A question makes a [`Text`] of its typed answer, mostly from [`Table`]s, and a [`Csv`] of its list. Both are made
//! from the answer as it was read back from JSON, so neither can say more than `--json` does.

mod cell;
mod csv;
mod table;

use gpulore_model::time::local_zone_name;

use crate::envelope::Envelope;

pub(crate) use self::cell::{Cell, Exact, Share, UNKNOWN, joined, ranges, sparkline};
pub(crate) use self::csv::{Csv, spreadsheet_text};
pub(crate) use self::table::{Table, pairs};

pub(crate) const NO_GPUS: &str = "No GPUs.";

/// The body of an answer for people.
#[derive(Default)]
pub(crate) struct Text {
    /// The moment or the window, in the local zone.
    when: Option<String>,
    paragraphs: Vec<String>,
}

impl Text {
    pub fn about(when: Option<String>) -> Self {
        Self { when, paragraphs: Vec::new() }
    }

    /// An empty one is left out. Other people's text must have gone through [`Cell`].
    pub fn paragraph(mut self, paragraph: String) -> Self {
        self.paragraphs.push(paragraph);
        self
    }
}

/// The text under a heading with the envelope's labels, and above its notes.
pub(crate) fn framed<T>(text: Text, envelope: &Envelope<T>) -> String {
    let heading = [
        text.when.map(|when| format!("{when} ({})", local_zone_name())),
        envelope.simulated.then(|| "SIMULATED DATA".into()),
        (!envelope.complete).then(|| "incomplete".into()),
    ];
    let heading = heading.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let notes = envelope.notes.iter().map(|note| format!("note: {}\n", note.cell())).collect();
    let parts = [heading].into_iter().chain(text.paragraphs).chain([notes]).filter(|part| !part.is_empty());
    parts.map(|part| format!("{}\n", part.trim_end())).collect::<Vec<_>>().join("\n")
}
