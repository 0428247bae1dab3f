//! The hour or day that a digest is of, and the keys of its rows.

use gpulore_model::Label;
use gpulore_model::time::DAY_MS;

use crate::codec::time::{Times, times_of};
use crate::error::Result;
use crate::file::rows::{Table, WriteTables};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Period {
    Hour(i64),
    Day(i64),
}

/// Each part of a digest is a row of its own, so that a question reads only the one that it needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DigestPart {
    Main,
    Jobs,
    Labels,
    JobUsages,
    JobHashes,
    Groups(Label),
}

impl DigestPart {
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Main, Self::Jobs, Self::Labels, Self::JobUsages, Self::JobHashes]
            .into_iter()
            .chain(Label::ALL.iter().copied().map(Self::Groups))
    }

    fn number(self) -> u8 {
        match self {
            Self::Main => 0,
            Self::Jobs => 1,
            Self::Labels => 2,
            Self::JobUsages => 3,
            Self::JobHashes => 4,
            Self::Groups(label) => 16 + label.tag(),
        }
    }
}

impl Period {
    pub fn times(self) -> Times {
        match self {
            Self::Hour(hour) => times_of(hour),
            Self::Day(day) => day * DAY_MS..(day + 1) * DAY_MS,
        }
    }

    /// It begins with a byte that no text has, so that a repair cannot take the row for a memo.
    pub fn key(self, gpu: u32, part: DigestPart) -> Vec<u8> {
        let (level, number) = match self {
            Self::Hour(hour) => (0xfd, hour),
            Self::Day(day) => (0xfe, day),
        };
        [&[level, part.number()][..], &gpu.to_be_bytes(), &(number.clamp(0, u32::MAX.into()) as u32).to_be_bytes()]
            .concat()
    }

    /// The number of the hour or day in a key.
    pub fn number_in(key: &[u8]) -> Option<i64> {
        key.last_chunk().map(|number| u32::from_be_bytes(*number).into())
    }

    pub fn remove_digest(self, tables: &mut WriteTables, gpu: u32) -> Result<()> {
        if tables.rows().with_value(Table::Digests, &self.key(gpu, DigestPart::Main), &mut |_| {})? {
            DigestPart::all().try_for_each(|part| tables.remove(Table::Digests, &self.key(gpu, part)))?;
        }
        Ok(())
    }
}
