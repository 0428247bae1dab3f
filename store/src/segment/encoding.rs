//! Turns an hour's series into the bytes of its chunks and summaries.
//!
//! That is most of a seal's work, and needs nothing from the file. So an import has other threads do it for a few hours
//! at a time, while its own goes on reading and writing them in order.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::thread::{self, Scope, ScopedJoinHandle};

use gpulore_model::Metric;
use gpulore_model::time::HOUR_MS;

use crate::codec::chunk::{Chunk, Timeline};
use crate::codec::histogram::Histogram;
use crate::codec::summary::Summary;
use crate::codec::time::HOURS_PER_DAY;
use crate::codec::{five_minutes, minutes};
use crate::error::Result;
use crate::segment::raw::RawParts;

const HOURS_AT_ONCE: usize = 4;
/// An hour with fewer values is not worth a thread. One with more would take too much memory while it waits.
const LEAST_WAITING_VALUES: usize = if cfg!(test) { 16 } else { 2048 };
const MOST_WAITING_VALUES: usize = 256 << 10;

/// By metric and hour of the day.
pub(crate) type DayParts = BTreeMap<u8, BTreeMap<u8, HourParts>>;

/// An hour's summary, histogram, five-minute rollups and format 1's minutes. All but the first may be empty.
pub(crate) type HourParts = [Vec<u8>; 4];

pub(crate) fn summarize(parts: &mut DayParts, metric: Metric, hour: i64, chunk: &Chunk) {
    let Some(summary) = Summary::of(chunk, 0..chunk.len(), metric) else { return };
    let mut bytes = [summary.encode(hour * HOUR_MS, metric.is_counter()), Vec::new(), Vec::new(), Vec::new()];
    if !metric.is_counter() && summary.min < summary.max {
        let mut histogram = Histogram::default();
        histogram.add_chunk(chunk, &summary);
        bytes[1] = histogram.encode();
    }
    if chunk.len() >= minutes::WORTHWHILE_SAMPLES {
        bytes[2] = five_minutes::encode(hour * HOUR_MS, chunk).unwrap_or_default();
    }
    parts.entry(metric.id()).or_default().insert((hour % HOURS_PER_DAY) as u8, bytes);
}

/// What a seal adds to one hour of one GPU.
pub(crate) struct NewHour {
    pub hour: i64,
    /// How many values are new.
    pub added: u64,
    pub raw: RawParts,
    pub summaries: DayParts,
    /// Series that are in neither yet.
    waiting: Vec<(Metric, Timeline, Vec<i64>)>,
}

impl NewHour {
    pub fn new(hour: i64) -> Self {
        Self { hour, added: 0, raw: RawParts::default(), summaries: DayParts::new(), waiting: Vec::new() }
    }

    pub fn add(&mut self, metric: Metric, chunk: Chunk, added: u64) {
        self.added += added;
        self.waiting.push((metric, Rc::unwrap_or_clone(chunk.times), chunk.values));
    }

    fn waiting_values(&self) -> usize {
        self.waiting.iter().map(|(.., values)| values.len()).sum()
    }

    pub fn is_heavy(&self) -> bool {
        self.waiting_values() > MOST_WAITING_VALUES
    }

    pub fn encode(&mut self) {
        for (metric, times, values) in self.waiting.drain(..) {
            let chunk = Chunk { times: Rc::new(times), values };
            self.raw.add(metric, &chunk);
            summarize(&mut self.summaries, metric, self.hour, &chunk);
        }
    }

    fn encoded(mut self) -> Self {
        self.encode();
        self
    }
}

enum Stage<'scope> {
    Running(ScopedJoinHandle<'scope, NewHour>),
    Done(NewHour),
}

/// Hours that are being encoded, oldest first.
pub(crate) struct Encoding<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    hours: VecDeque<Stage<'scope>>,
}

impl<'scope, 'env> Encoding<'scope, 'env> {
    pub fn new(scope: &'scope Scope<'scope, 'env>) -> Self {
        Self { scope, hours: VecDeque::new() }
    }

    pub fn begin(&mut self, hour: NewHour) -> Result<()> {
        self.hours.push_back(match hour.waiting_values() {
            ..LEAST_WAITING_VALUES => Stage::Done(hour.encoded()),
            _ => Stage::Running(thread::Builder::new().spawn_scoped(self.scope, || hour.encoded())?),
        });
        Ok(())
    }

    /// The oldest hour. It is waited for only if enough others are under way, or if `is_last` says that none will be.
    pub fn take(&mut self, is_last: bool) -> Option<NewHour> {
        let must_wait = is_last || self.hours.len() >= HOURS_AT_ONCE;
        Some(match self.hours.pop_front_if(|stage| must_wait || matches!(stage, Stage::Done(_)))? {
            Stage::Running(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Stage::Done(hour) => hour,
        })
    }
}
