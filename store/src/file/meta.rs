//! The row that describes the store as a whole.

use serde::{Deserialize, Serialize};

use crate::age::{Age, AgeMark};
use crate::codec::extras::Extras;
use crate::error::{Fault, Result};

pub(crate) const FORMAT_VERSION: u32 = 2;
/// Nothing can be read without this row, so there are two of it, and a spare on another page.
pub(crate) const META_KEYS: [&[u8]; 2] = [b"0", b"1"];
const CLOCK_TAG: u8 = 0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub version: u32,
    /// Ties a journal to its store.
    pub id: u64,
    /// Counts commits, which name their slabs by it.
    pub commit: u32,
    /// Above the number of every GPU that has rows.
    pub next_gpu: u32,
    pub limits: Limits,
    pub age: AgeMark,
    extras: Extras,
}

/// What the operator has said is to be kept.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub retention_ms: i64,
    pub summary_retention_ms: i64,
    pub max_bytes: u64,
}

impl Meta {
    pub fn new(id: u64, limits: Limits, age: Age) -> Self {
        let extras = Extras::default();
        let mut meta = Self { version: FORMAT_VERSION, id, commit: 0, next_gpu: 0, limits, age: age.mark, extras };
        meta.set_age(age);
        meta
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match postcard::from_bytes(bytes)? {
            version if version > FORMAT_VERSION => Err(Fault::Newer(version)),
            _ => Ok(postcard::from_bytes(bytes)?),
        }
    }

    pub fn saved_age(&self) -> Age {
        Age { mark: self.age, clock: self.extras.get(CLOCK_TAG).unwrap_or_default() }
    }

    pub fn set_age(&mut self, age: Age) {
        self.age = age.mark;
        self.extras.set(CLOCK_TAG, Some(age.clock));
    }
}
