//! Which GPUs a history knows, and how far back.

use crate::{Gpu, Metric, ReadError, Snapshot, Timestamp};

pub trait InventoryReader {
    /// At least every GPU and MIG instance that the hints cover. A store gives all that it knows.
    fn gpus(&self) -> Result<Vec<Gpu>, ReadError>;

    fn extent(&self) -> Result<Extent, ReadError>;

    /// The latest readings, from a history that [knows them](crate::Capabilities::knows_the_present).
    fn present(&self, _query: &PresentQuery) -> Result<Option<Snapshot>, ReadError> {
        Ok(None)
    }
}

/// The part of the present that a question needs. Every GPU is listed, but the others may come without values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PresentQuery {
    pub index: Option<u32>,
    pub uuid: Option<String>,
    pub metrics: &'static [Metric],
    pub with_processes: bool,
}

impl PresentQuery {
    pub const ALL: Self = Self { index: None, uuid: None, metrics: Metric::OF_GPUS, with_processes: true };
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub oldest_sample_at: Option<Timestamp>,
    pub newest_sample_at: Option<Timestamp>,
    /// Bytes allocated on disk, where the reader has a disk.
    pub bytes: Option<u64>,
    /// Whether this is many machines' history, in which case no host is "this machine".
    pub fleet: bool,
}
