//! What has been read and decoded, kept within a bound. A cache that is full starts afresh.
//!
//! Samples are kept for one question. The rows and summaries that lead to them are much the same for all questions,
//! and reading them was most of the work of each, so those are kept until the next commit.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use gpulore_model::SeriesId;
use parking_lot::Mutex;

use crate::codec::buffer::GpuHour;
use crate::error::{Result, intact};
use crate::file::meta::{META_KEYS, Meta};
use crate::file::rows::{Rows, Table};

/// It holds the edges of one window, or a month's hourly summaries of four metrics on eight GPUs.
const MOST_BYTES: usize = 3 << 20;
const BYTES_PER_ITEM: usize = 100;

/// For the maps that a question looks into a hundred thousand times.
pub(crate) type QuickMap<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum CacheKey {
    /// Of a GPU's first and last sealed day.
    Spans(u32),
    Day(u32, i64),
    Days(u32, i64, i64),
    Hour(GpuHour),
    /// By its day and its kind.
    Part(SeriesId, i64, u8),
    Timeline(GpuHour, u8),
    Stamps(GpuHour, u8),
    Chunk(SeriesId, i64),
    LazyChunk(SeriesId, i64),
    Lists(GpuHour),
    /// Of all GPUs, by the hour.
    Allocations(i64),
    /// By its time, and whether it has SM shares.
    List(u32, i64, bool),
    /// By the window's ends, and its detail.
    Aggregate(SeriesId, i64, i64, u8),
}

pub(crate) struct Cache<T: ?Sized> {
    items: QuickMap<CacheKey, Box<T>>,
    bytes: usize,
}

pub(crate) type SummaryCache = Mutex<Cache<dyn Any + Send>>;

impl<T: ?Sized> Default for Cache<T> {
    fn default() -> Self {
        Self { items: QuickMap::default(), bytes: 0 }
    }
}

impl<T: ?Sized> Cache<T> {
    pub fn get(&self, key: &CacheKey) -> Option<&T> {
        self.items.get(key).map(|item| &**item)
    }

    pub fn insert(&mut self, key: CacheKey, item: Box<T>, bytes: usize) {
        if self.bytes + bytes > MOST_BYTES {
            *self = Self::default();
        }
        self.bytes += bytes + BYTES_PER_ITEM;
        self.items.insert(key, item);
    }
}

/// The cache of the commit that was last read.
#[derive(Default)]
pub(crate) struct LatestSummaries(Mutex<Option<(Version, Arc<SummaryCache>)>>);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Version {
    store_id: u64,
    commit: u32,
}

impl LatestSummaries {
    /// The cache that all readers of the same commit as `rows` share.
    pub fn of(&self, rows: &dyn Rows) -> Result<Arc<SummaryCache>> {
        let Some(meta) = intact(rows.get::<Meta>(Table::Meta, META_KEYS[0]))?.flatten() else {
            return Ok(Arc::default());
        };
        let version = Version { store_id: meta.id, commit: meta.commit };
        let mut latest = self.0.lock();
        latest.take_if(|(own, _)| *own != version);
        Ok(latest.get_or_insert_with(|| (version, Arc::default())).1.clone())
    }
}
