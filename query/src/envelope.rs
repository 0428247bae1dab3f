//! What every answer begins with: whether it is whole, and the notes that qualify it.

use std::ops::Deref;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An answer as it travels. Parse a question's JSON into `Envelope<questions::peak::Answer>` or the like.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Envelope<T> {
    /// False when a GPU was not observed or a list could not be read; a note says why.
    pub complete: bool,
    pub notes: Vec<String>,
    /// A list was cut, or a series made coarser than asked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// The figures are the demo's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simulated: bool,
    #[serde(flatten)]
    pub answer: T,
}

impl<T> Deref for Envelope<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.answer
    }
}
