//! Reads the sealed hours and the open ones as one history, lazily and with a cache of bounded size.
//!
//! What cannot be read is noted as damage and reads as a gap, so that the rest still answers.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Deadline, GpuId, Metric, SeriesId};

use crate::codec::buffer::{Buffer, Buffers, GpuHour};
use crate::codec::chunk::{Arrival, Chunk, Neighbours, Timeline};
use crate::codec::histogram::Histogram;
use crate::codec::hourly::Hourly;
use crate::codec::integers::Integers;
use crate::codec::lazy::{LazyChunk, Stamps};
use crate::codec::lists::Lists;
use crate::codec::summary::{Span, Summary};
use crate::codec::time::{ALL_TIMES, HOURS_PER_DAY, day_of, hour_bit, hour_of, hours_in, hours_of_day};
use crate::codec::{REACH_HOURS, Sample};
use crate::error::{Fault, Result, intact};
use crate::file::rows::{Rows, Table};
use crate::file::slabs::Bundle;
use crate::segment::accounts::AccountRows;
use crate::segment::cache::{Cache, SummaryCache};
pub(crate) use crate::segment::cache::{CacheKey, QuickMap};
use crate::segment::inventory::Inventory;
use crate::segment::schema::{DayHead, DayRow, HourRow, Part, parse_period_key, period_key};

pub(crate) type Days = Arc<Vec<(i64, Arc<DayRow>)>>;
pub(crate) type HourSummaries = Arc<Vec<(i64, Summary)>>;

/// Whether samples are likely to be read again. Those of a window's edges are; those that it passes through are not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reuse {
    Once,
    Again,
}

pub(crate) struct Segments<'a> {
    rows: Box<dyn Rows + 'a>,
    pub open: Buffers,
    cache: RefCell<Cache<dyn Any>>,
    summaries: Arc<SummaryCache>,
    /// How often damage has been passed over.
    faults: Cell<u64>,
    pub damage: RefCell<BTreeSet<Damage>>,
    /// What the head knows beside its samples. Without them, the rows have it all.
    pub inventory: Option<Arc<Inventory>>,
    pub open_accounts: Arc<AccountRows>,
    /// How many of an earlier release's ledgers have been worked out afresh, and whether others were taken as they are.
    pub worked_out_hours: Cell<u32>,
    pub lacks_waste: Cell<bool>,
    /// Checked before anything is loaded.
    pub deadline: Deadline,
}

/// A stretch of hours in which something could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Damage {
    /// `None` for events and findings.
    pub gpu: Option<u32>,
    pub first_hour: i64,
    pub last_hour: i64,
    /// Whether a repair has already found that it is gone for good.
    pub is_lost: bool,
}

impl<'a> Segments<'a> {
    pub fn new(rows: impl Rows + 'a, open: Buffers) -> Self {
        Self::sharing(rows, open, Arc::default())
    }

    /// `summaries` must be of the same commit as `rows`.
    pub fn sharing(rows: impl Rows + 'a, open: Buffers, summaries: Arc<SummaryCache>) -> Self {
        Self {
            rows: Box::new(rows),
            open,
            cache: RefCell::default(),
            summaries,
            faults: Cell::default(),
            damage: RefCell::default(),
            inventory: None,
            open_accounts: Arc::default(),
            worked_out_hours: Cell::default(),
            lacks_waste: Cell::default(),
            deadline: Deadline::NEVER,
        }
    }

    pub fn rows(&self) -> &dyn Rows {
        &*self.rows
    }

    /// Notes damage in `hours` and goes on without it.
    pub fn tolerate<T>(
        &self,
        gpu: impl Into<Option<u32>>,
        hours: RangeInclusive<i64>,
        result: Result<T>,
    ) -> Result<Option<T>> {
        let is_lost = matches!(result, Err(Fault::Lost));
        let found = intact(result)?;
        if found.is_none() {
            self.faults.update(|faults| faults + 1);
            self.damage.borrow_mut().insert(Damage {
                gpu: gpu.into(),
                first_hour: *hours.start(),
                last_hour: *hours.end(),
                is_lost,
            });
        }
        Ok(found)
    }

    pub fn note_lost(&self, gpu: u32, hour: i64) {
        self.damage.borrow_mut().insert(Damage { gpu: Some(gpu), first_hour: hour, last_hour: hour, is_lost: true });
    }

    /// Whether damage has been met in any of `hours`.
    pub fn has_damage(&self, gpu: u32, hours: RangeInclusive<i64>) -> bool {
        let touches =
            |own: &Damage| own.gpu == Some(gpu) && own.first_hour <= *hours.end() && *hours.start() <= own.last_hour;
        self.damage.borrow().iter().any(touches)
    }

    pub fn cached<T: Clone + 'static>(
        &self,
        key: CacheKey,
        reuse: Reuse,
        load: impl FnOnce() -> Result<(T, usize)>,
    ) -> Result<T> {
        if let Some(found) = self.cache.borrow().get(&key).and_then(|item| item.downcast_ref::<T>()) {
            return Ok(found.clone());
        }
        self.deadline.check()?;
        let (item, bytes) = load()?;
        if reuse == Reuse::Again {
            self.cache.borrow_mut().insert(key, Box::new(item.clone()), bytes);
        }
        Ok(item)
    }

    /// For what depends on sealed rows alone. What met damage is not kept, since every question has to note that.
    fn cached_for_all<T: Clone + Send + 'static>(
        &self,
        key: CacheKey,
        load: impl FnOnce() -> Result<(T, usize)>,
    ) -> Result<T> {
        if let Some(found) = self.summaries.lock().get(&key).and_then(|item| item.downcast_ref::<T>()) {
            return Ok(found.clone());
        }
        let faults = self.faults.get();
        let (item, bytes) = load()?;
        if self.faults.get() == faults {
            self.summaries.lock().insert(key, Box::new(item.clone()), bytes);
        }
        Ok(item)
    }

    pub fn day(&self, gpu: u32, day: i64) -> Result<Option<Arc<DayRow>>> {
        self.cached_for_all(CacheKey::Day(gpu, day), || {
            let row = if day < 0 { Ok(None) } else { self.rows().get(Table::Days, &period_key(gpu, day)) };
            Ok(sized_day(self.tolerate(gpu, hours_of_day(day), row)?.flatten()))
        })
    }

    /// The stored days that touch `hours`.
    pub fn days(&self, gpu: u32, hours: RangeInclusive<i64>) -> Result<Days> {
        let (first, last) = (day_of(*hours.start()), day_of(*hours.end()));
        self.cached_for_all(CacheKey::Days(gpu, first, last), || {
            let mut days = Vec::new();
            for row in self.rows().scan(Table::Days, &period_key(gpu, first), Some(&period_key(gpu, last + 1))) {
                let row = row?;
                let day = parse_period_key(&row.key).ok().filter(|_| row.value.is_some()).ok_or(Fault::Damaged);
                let day = day.and_then(|(_, day)| {
                    let load = || Ok(sized_day(Some(row.decode()?)));
                    Ok((day, self.cached_for_all(CacheKey::Day(gpu, day), load)?.ok_or(Fault::Damaged)?))
                });
                days.extend(self.tolerate(gpu, hours.clone(), day)?);
            }
            let bytes = days.len() * size_of::<(i64, Arc<DayRow>)>();
            Ok((Arc::new(days), bytes))
        })
    }

    pub fn is_expired(&self, (gpu, hour): GpuHour) -> Result<bool> {
        Ok(self.day(gpu, day_of(hour))?.is_some_and(|day| day.expired & hour_bit(hour) != 0))
    }

    /// The sealed hours of one day of a series, in order.
    pub fn summaries(&self, series: SeriesId, day: i64, row: &DayRow) -> Result<HourSummaries> {
        let tag = Part::HourSummaries.of(series.metric);
        self.cached_for_all(CacheKey::Part(series, day, Part::HourSummaries as u8), || {
            let mut hours = Vec::new();
            if row.summaries.has(tag) {
                let read = || {
                    let mut hours = Vec::with_capacity(row.hours.count_ones() as usize);
                    for (hour, bytes) in Hourly::decode(row.summaries.read(self.rows(), tag)?)?.hours() {
                        let hour = day * HOURS_PER_DAY + i64::from(hour);
                        hours.push((hour, Summary::decode(bytes, hour * HOUR_MS)?));
                    }
                    Ok(hours)
                };
                hours = self.tolerate(series.gpu.0, hours_of_day(day), read())?.unwrap_or_default();
            }
            let bytes = hours.capacity() * size_of::<(i64, Summary)>();
            Ok((Arc::new(hours), bytes))
        })
    }

    pub fn day_summary(&self, series: SeriesId, day: i64, row: &DayRow) -> Result<Summary> {
        self.cached_for_all(CacheKey::Part(series, day, Part::DaySummary as u8), || {
            let bytes = row.summaries.read(self.rows(), Part::DaySummary.of(series.metric))?;
            Ok((Summary::decode(&bytes, day * DAY_MS)?, size_of::<Summary>()))
        })
    }

    pub fn day_histogram(&self, series: SeriesId, day: i64, row: &DayRow) -> Result<Arc<Histogram>> {
        self.cached_for_all(CacheKey::Part(series, day, Part::DayHistogram as u8), || {
            let mut histogram = Histogram::default();
            histogram.add_encoded(&row.summaries.read(self.rows(), Part::DayHistogram.of(series.metric))?)?;
            let bytes = histogram.size();
            Ok((Arc::new(histogram), bytes))
        })
    }

    /// The histograms or rollups of each hour of a day, which `bundle` is of.
    pub fn hourly(&self, series: SeriesId, day: i64, bundle: &Bundle, kind: Part) -> Result<Arc<Hourly>> {
        self.cached_for_all(CacheKey::Part(series, day, kind as u8), || {
            let part = Hourly::decode(bundle.read(self.rows(), kind.of(series.metric))?)?;
            let bytes = part.size();
            Ok((Arc::new(part), bytes))
        })
    }

    pub fn sealed_summary(&self, series: SeriesId, hour: i64) -> Result<Option<Summary>> {
        let day = self.day(series.gpu.0, day_of(hour))?.filter(|day| day.hours & hour_bit(hour) != 0);
        let Some(day) = day else { return Ok(None) };
        let summaries = self.summaries(series, day_of(hour), &day)?;
        Ok(summaries.iter().find(|(own, _)| *own == hour).map(|(_, summary)| *summary))
    }

    pub fn sealed_neighbours(&self, series: SeriesId, hour: i64) -> Result<Neighbours> {
        let nearest = |side: i64| {
            (1..=REACH_HOURS).find_map(|away| self.sealed_summary(series, hour + side * away).transpose()).transpose()
        };
        Ok(Neighbours { before: nearest(-1)?.map(|found| found.last), after: nearest(1)?.map(|found| found.first_at) })
    }

    pub fn hour_row(&self, (gpu, hour): GpuHour) -> Result<Option<Arc<HourRow>>> {
        self.cached_for_all(CacheKey::Hour((gpu, hour)), || {
            Ok((self.rows().get(Table::Hours, &period_key(gpu, hour))?.map(Arc::new), 500))
        })
    }

    /// Empty where there are no samples, and an error where they are damaged.
    pub fn sealed_chunk(&self, series: SeriesId, hour: i64) -> Result<Chunk> {
        let chunk = self.sealed_lazy_chunk(series, hour, Reuse::Once)?;
        chunk.slice(0..chunk.stamps.len())
    }

    fn sealed_lazy_chunk(&self, series: SeriesId, hour: i64, reuse: Reuse) -> Result<LazyChunk> {
        let (gpu_hour, tag) = ((series.gpu.0, hour), Part::Values.of(series.metric));
        let row = match intact(self.hour_row(gpu_hour))?.flatten() {
            Some(row) if row.chunks.has(tag) => row,
            _ if self.sealed_summary(series, hour)?.is_none() || self.is_expired(gpu_hour)? => {
                return Ok(Chunk::default().into());
            }
            // An intact row that lacks a series was written without it.
            Some(_) => return Err(Fault::Lost),
            None => return Err(Fault::Damaged),
        };
        let bytes = row.chunks.read(self.rows(), tag)?;
        let (&number, values) = bytes.split_first().ok_or(Fault::Damaged)?;
        let stamps = self.cached(CacheKey::Stamps(gpu_hour, number), reuse, || {
            let stamps = Stamps::decode(&row.chunks.read(self.rows(), Part::Timeline.numbered(number))?)?;
            let bytes = stamps.size();
            Ok((stamps, bytes))
        })?;
        LazyChunk::new(stamps, Integers::parse(values)?)
    }

    pub fn sealed_lists(&self, gpu_hour: GpuHour) -> Result<Lists> {
        let counts = self.sealed_chunk(process_counts(gpu_hour.0), gpu_hour.1)?;
        if counts.len() == 0 {
            return Ok(Lists::default());
        }
        let row = self.hour_row(gpu_hour)?.ok_or(Fault::Damaged)?;
        Lists::decode(counts, &row.chunks.read(self.rows(), Part::Lists.tag())?)
    }

    /// What is in memory for an hour of a series, unless that hour has expired and takes no more.
    pub fn buffer(&self, series: SeriesId, hour: i64) -> Result<Option<&Buffer>> {
        let buffer = self.open.get(&(series.gpu.0, hour)).filter(|buffer| buffer.has(series.metric));
        Ok(if buffer.is_some() && self.is_expired((series.gpu.0, hour))? {
            None
        } else {
            buffer.map(|buffer| &**buffer)
        })
    }

    /// An hour of a series. Damage is noted and reads as a gap.
    pub fn chunk(&self, series: SeriesId, hour: i64, reuse: Reuse) -> Result<Rc<Chunk>> {
        self.cached(CacheKey::Chunk(series, hour), reuse, || {
            let sealed = self.sealed_chunk(series, hour);
            let mut chunk = self.tolerate(series.gpu.0, hour..=hour, sealed)?.unwrap_or_default();
            if let Some(buffer) = self.buffer(series, hour)? {
                let stored = chunk.len();
                chunk.append(buffer.chunk(series.metric)?);
                if let Some(kept) = chunk.admit(stored, self.sealed_neighbours(series, hour)?, Arrival::Live) {
                    chunk = chunk.pick(&kept);
                }
                chunk.times = self.shared(series.gpu.0, hour, chunk.times);
            }
            let bytes = chunk.len() * if Rc::strong_count(&chunk.times) > 1 { 8 } else { 24 };
            Ok((Rc::new(chunk), bytes))
        })
    }

    /// The same, for reading a part of it.
    pub fn lazy_chunk(&self, series: SeriesId, hour: i64, reuse: Reuse) -> Result<Rc<LazyChunk>> {
        self.cached(CacheKey::LazyChunk(series, hour), reuse, || {
            let chunk = match self.buffer(series, hour)? {
                Some(_) => Rc::unwrap_or_clone(self.chunk(series, hour, Reuse::Once)?).into(),
                None => {
                    let sealed = self.sealed_lazy_chunk(series, hour, reuse);
                    self.tolerate(series.gpu.0, hour..=hour, sealed)?.unwrap_or_else(|| Chunk::default().into())
                }
            };
            let bytes = size_of::<LazyChunk>() + chunk.values.size();
            Ok((Rc::new(chunk), bytes))
        })
    }

    /// The last sample of an hour's chunk, which is not empty. A summary saves decoding it.
    pub fn last_of(&self, series: SeriesId, hour: i64, chunk: &LazyChunk) -> Result<Sample> {
        match (self.buffer(series, hour)?, self.sealed_summary(series, hour)?) {
            (None, Some(summary)) => Ok(summary.last),
            _ => chunk.sample(chunk.stamps.len() - 1),
        }
    }

    /// An equal timeline that is already in memory, or else this one. Open hours have no numbered ones to share.
    fn shared(&self, gpu: u32, hour: i64, times: Rc<Timeline>) -> Rc<Timeline> {
        const MOST_SHARED: u8 = 8;
        let known = |number| {
            self.cached(CacheKey::Timeline((gpu, hour), number), Reuse::Again, || {
                Ok((times.clone(), times.at.len() * 16))
            })
        };
        (0..MOST_SHARED).filter_map(|number| known(number).ok()).find(|known| *known == times).unwrap_or(times)
    }

    /// An hour of a GPU's process lists. Damage is noted and reads as a gap.
    pub fn lists(&self, (gpu, hour): GpuHour, reuse: Reuse) -> Result<Rc<Lists>> {
        self.cached(CacheKey::Lists((gpu, hour)), reuse, || {
            let mut lists = self.tolerate(gpu, hour..=hour, self.sealed_lists((gpu, hour)))?.unwrap_or_default();
            if let Some(buffer) = self.buffer(process_counts(gpu), hour)? {
                let neighbours = self.sealed_neighbours(process_counts(gpu), hour)?;
                lists = lists.joined(buffer.lists()?, neighbours, Arrival::Live);
            }
            let bytes = lists.size();
            Ok((Rc::new(lists), bytes))
        })
    }

    /// The last sample before `at`, if it is near enough to matter there.
    pub fn last_before(&self, series: SeriesId, at: i64) -> Result<Option<Sample>> {
        for hour in (hour_of(at) - REACH_HOURS..=hour_of(at - 1)).rev() {
            let found = match (self.buffer(series, hour)?, self.sealed_summary(series, hour)?) {
                (None, None) => None,
                (None, Some(summary)) if summary.first_at >= at => None,
                (None, Some(summary)) if summary.last.at < at => Some(summary.last),
                _ => {
                    let chunk = self.lazy_chunk(series, hour, Reuse::Again)?;
                    chunk.stamps.count_before(at).checked_sub(1).map(|index| chunk.sample(index)).transpose()?
                }
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// The time and value of the first sample from `at` on, if it is near enough to matter there.
    pub fn first_from(&self, series: SeriesId, at: i64) -> Result<Option<(i64, i64)>> {
        for hour in hour_of(at)..=hour_of(at - 1) + REACH_HOURS {
            let found = match (self.buffer(series, hour)?, self.sealed_summary(series, hour)?) {
                (None, None) => None,
                (None, Some(summary)) if summary.last.at < at => None,
                (None, Some(summary)) if summary.first_at >= at => Some((summary.first_at, summary.first)),
                _ => {
                    let chunk = self.lazy_chunk(series, hour, Reuse::Again)?;
                    let index = Some(chunk.stamps.count_before(at)).filter(|&index| index < chunk.stamps.len());
                    index.map(|index| chunk.sample(index)).transpose()?.map(|sample| (sample.at, sample.value))
                }
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    pub fn next_at(&self, series: SeriesId, from: i64) -> Result<Option<i64>> {
        Ok(self.first_from(series, from)?.map(|(at, _)| at))
    }

    /// From a GPU's first sample to its last.
    pub fn span(&self, gpu: u32) -> Result<Option<Span>> {
        let sealed = self.cached_for_all(CacheKey::Spans(gpu), || {
            let [before, first] = self.rows().around(Table::Days, &period_key(gpu, 0))?;
            let [last, after] = self.rows().around(Table::Days, &period_key(gpu + 1, 0))?;
            let mut spans = Vec::new();
            let ends = [&first, &last].into_iter().flatten();
            if ends.clone().chain(&before).chain(&after).any(|row| row.value.is_none()) {
                spans.extend(self.days(gpu, hours_in(&ALL_TIMES))?.iter().map(|(_, day)| day.span));
            }
            let own = ends.filter(|row| parse_period_key(&row.key).is_ok_and(|(own, _)| own == gpu));
            spans.extend(own.filter_map(|row| row.decode::<DayHead>().ok()).map(|day| day.span));
            let bytes = size_of_val(&spans[..]);
            Ok((spans, bytes))
        })?;
        let open: Vec<Span> = self.open.range((gpu, 0)..(gpu + 1, 0)).filter_map(|(_, buffer)| buffer.span()).collect();
        Ok(Span::over(open.into_iter().chain(sealed)))
    }

    /// The open hours of a GPU among `hours`.
    pub fn open_hours(&self, gpu: u32, hours: RangeInclusive<i64>) -> impl Iterator<Item = i64> {
        let open = self.open.range((gpu, *hours.start())..).map(|(key, _)| *key);
        open.take_while(move |&key| key <= (gpu, *hours.end())).map(|(_, hour)| hour)
    }
}

/// With about how much memory it takes.
fn sized_day(row: Option<DayRow>) -> (Option<Arc<DayRow>>, usize) {
    let parts = row.as_ref().map_or(0, |row| row.summaries.tags().count() + row.minutes.tags().count());
    (row.map(Arc::new), size_of::<DayRow>() + 8 * parts)
}

pub(crate) fn process_counts(gpu: u32) -> SeriesId {
    series_of(gpu, Metric::ProcessCount)
}

pub(crate) fn series_of(gpu: u32, metric: Metric) -> SeriesId {
    SeriesId { gpu: GpuId(gpu), metric }
}
