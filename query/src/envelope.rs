//! What every answer begins with: whether it is whole, and the notes that qualify it.

use std::ops::Deref;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Error;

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
    /// It comes from a fleet's backend. This only changes how tables are printed, so the schemas leave it out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schemars(skip)]
    pub from_fleet: bool,
    #[serde(flatten)]
    pub answer: T,
}

impl<T: DeserializeOwned> Envelope<T> {
    pub fn parse(json: &str) -> Result<Self, Error> {
        serde_json::from_str(json).map_err(|error| {
            Error::failed(format!("the answer is not of this version of gpulore ({error}); --json shows it as it is"))
        })
    }
}

impl<T> Deref for Envelope<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.answer
    }
}
