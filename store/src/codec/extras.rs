//! Optional fields at the end of a row, each under a tag of its own.
//!
//! A row of format 1 ends where they would begin, and a reader passes over the tags that it does not know. So a row
//! can gain a field without a new format version.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use crate::codec::to_bytes;
use crate::error::Result;

/// It has to be the last field of a stored value.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Extras(Vec<(u8, Vec<u8>)>);

impl Extras {
    pub fn get<T: DeserializeOwned>(&self, tag: u8) -> Option<T> {
        postcard::from_bytes(&self.0.iter().find(|(own, _)| *own == tag)?.1).ok()
    }

    /// `None` removes the field.
    pub fn set(&mut self, tag: u8, value: Option<impl Serialize>) {
        self.0.retain(|(own, _)| *own != tag);
        self.0.extend(value.map(|value| (tag, to_bytes(&value))));
    }
}

impl<'de> Deserialize<'de> for Extras {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // The row's checksum has passed, so this fails only where the row ends here.
        Ok(Self(Vec::deserialize(deserializer).unwrap_or_default()))
    }
}
