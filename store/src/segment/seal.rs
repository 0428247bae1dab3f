//! Sealing turns buffers into chunks, summaries and ledgers, joined with what their hours already hold.
//!
//! Stored samples always stay. A new one is added only where its series has a gap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{GpuId, Metric, SeriesId};

use crate::codec::buffer::{Buffer, Buffers, GpuHour};
use crate::codec::chunk::{Arrival, Chunk};
use crate::codec::extras::Extras;
use crate::codec::histogram::Histogram;
use crate::codec::hourly::Hourly;
use crate::codec::lists::Lists;
use crate::codec::summary::{Span, Summary};
use crate::codec::time::{HOURS_PER_DAY, day_of, hour_bit, hours_of_day};
use crate::codec::to_bytes;
use crate::error::{Fault, Result, intact};
use crate::file::meta::Meta;
use crate::file::rows::{Rows, Table, WriteTables};
use crate::file::slabs::{Packer, Stream};
use crate::segment::encoding::{DayParts, Encoding, HourParts, NewHour, summarize};
use crate::segment::ledgers;
use crate::segment::raw::{HourHeader, RawParts};
use crate::segment::reader::{Reuse, Segments, process_counts, series_of};
use crate::segment::schema::{DayRow, HourRow, Part, ProcessRow, period_key};

/// Where samples come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Recording,
    /// This machine's own history, handed in at once and in any order.
    Backfill,
    /// A log. Under the cap its samples go before any that were recorded.
    Import,
}

/// How many samples of each buffer will be turned away, since their time is already stored or has expired.
pub(crate) fn count_repeats(rows: &dyn Rows, buffers: &Buffers) -> Result<BTreeMap<GpuHour, u64>> {
    let mut repeats = BTreeMap::new();
    for (&(gpu, hour), buffer) in buffers {
        let sealed = Segments::new(rows, Buffers::new());
        let has_expired = sealed.is_expired((gpu, hour))?;
        let sealed_until = sealed.span(gpu)?.map_or(i64::MIN, |span| span.last_at);
        let joined = Segments::new(rows, Buffers::from([((gpu, hour), buffer.clone())]));
        for (metric, first_at, has_stepped_back) in buffer.beginnings() {
            let series = series_of(gpu, metric);
            if has_stepped_back
                || has_expired
                || first_at <= sealed_until && sealed.next_at(series, first_at)?.is_some()
            {
                let offered = sealed.chunk(series, hour, Reuse::Once)?.len() + buffer.chunk(metric)?.len();
                let kept = joined.chunk(series, hour, Reuse::Once)?.len();
                *repeats.entry((gpu, hour)).or_default() += offered.saturating_sub(kept) as u64;
            }
        }
    }
    Ok(repeats)
}

/// Writes a day's summaries from its samples, and keeps the stored ones of the hours that have none.
pub(crate) fn summarize_day_afresh(
    tables: &mut WriteTables,
    packer: &mut Packer,
    before: &dyn Rows,
    gpu: u32,
    day: i64,
    stored_at: i64,
) -> Result<()> {
    let before = Segments::new(before, Buffers::new());
    let mut sealer = Sealer { tables, packer, before: &before, gpu, stored_at, origin: Origin::Backfill };
    let mut parts = DayParts::new();
    let hours = sealer.summarize_afresh(day, &mut parts)?;
    sealer.store_day(day, hours, parts)
}

/// Stores the buffers of `hours`, which are in order, and returns how many samples were new.
/// `before` is the store as it was when the transaction began, which decides what is new.
pub(crate) fn store_hours(
    tables: &mut WriteTables,
    meta: &Meta,
    before: &dyn Rows,
    hours: &[GpuHour],
    origin: Origin,
    mut load: impl FnMut(GpuHour) -> Result<Vec<Arc<Buffer>>>,
) -> Result<u64> {
    let (mut packer, mut added, mut changed) = (Packer::new(meta.commit), 0, BTreeSet::new());
    for of_one_day in hours.chunk_by(|a, b| (a.0, day_of(a.1)) == (b.0, day_of(b.1))) {
        let (gpu, day, before) = (of_one_day[0].0, day_of(of_one_day[0].1), Segments::new(before, BTreeMap::new()));
        let mut sealer =
            Sealer { tables, packer: &mut packer, before: &before, gpu, stored_at: meta.age.age_ms, origin };
        let mut summaries = DayParts::new();
        let mut touched = 0;
        thread::scope(|scope| {
            let mut encoding = Encoding::new(scope);
            let mut hours = of_one_day.iter();
            loop {
                let next = hours.next();
                // Without its samples, there is no telling which are new.
                if let Some(&(_, hour)) = next
                    && !before.is_expired((gpu, hour))?
                {
                    encoding.begin(sealer.join_hour(hour, &load((gpu, hour))?)?)?;
                }
                while let Some(new) = encoding.take(next.is_none()) {
                    if !new.raw.is_empty() {
                        added += new.added;
                        touched |= hour_bit(new.hour);
                        changed.extend((new.hour - 1..=new.hour + 1).filter(|&hour| hour >= 0).map(|hour| (gpu, hour)));
                        sealer.store_hour(new, &mut summaries)?;
                    }
                }
                if next.is_none() {
                    return Ok::<_, Fault>(());
                }
            }
        })?;
        if touched != 0 {
            sealer.store_day(day, touched, summaries)?;
        }
    }
    packer.settle(tables)?;
    ledgers::store(tables, &mut packer, &changed.into_iter().collect::<Vec<_>>())?;
    packer.settle(tables)?;
    Ok(added)
}

struct Sealer<'a, 't> {
    tables: &'a mut WriteTables<'t>,
    packer: &'a mut Packer,
    before: &'a Segments<'a>,
    gpu: u32,
    stored_at: i64,
    origin: Origin,
}

/// What is damaged counts as absent throughout, so that it cannot keep new samples out.
impl Sealer<'_, '_> {
    /// The hour's series that have new values. A list's values are its rows.
    fn join_hour(&mut self, hour: i64, buffers: &[Arc<Buffer>]) -> Result<NewHour> {
        let is_recording = self.origin == Origin::Recording;
        let arrival = if is_recording { Arrival::Live } else { Arrival::AnyOrder };
        let mut new = NewHour::new(hour);
        for metric in buffers.iter().flat_map(|buffer| buffer.metrics()).collect::<BTreeSet<_>>() {
            let joined = match metric {
                Metric::ProcessCount => self.join_lists(hour, buffers, arrival, &mut new.raw)?,
                _ => self.join_chunk(metric, hour, buffers, arrival)?,
            };
            if let Some((chunk, added)) = joined {
                new.add(metric, chunk, added);
            }
            // A recorder has time, and keeps to one core and one series in memory.
            if is_recording || new.is_heavy() {
                new.encode();
            }
        }
        Ok(new)
    }

    fn store_hour(&mut self, new: NewHour, day: &mut DayParts) -> Result<()> {
        let NewHour { hour, raw: mut chunks, summaries, .. } = new;
        summaries.into_iter().for_each(|(metric, parts)| day.entry(metric).or_default().extend(parts));
        let mut stored_at = self.stored_at;
        let mut is_imported = self.origin == Origin::Import;
        if let Some(old) = intact(self.before.hour_row((self.gpu, hour)))?.flatten() {
            for metric in Part::Values.numbers_in(&old.chunks) {
                if !chunks.has(metric) {
                    intact(chunks.keep(metric, |tag| old.chunks.read(self.before.rows(), tag)))?;
                }
            }
            old.chunks.free(self.tables)?;
            // Else a log that touches an old recorded hour would have the cap take newer ones first.
            if is_imported && !old.is_imported() {
                stored_at = old.stored_at;
            }
            is_imported &= old.is_imported();
        }
        let mut extras = Extras::default();
        extras.set(HourRow::IMPORTED_TAG, is_imported.then_some(()));
        chunks.store(self.tables, self.packer, HourHeader { gpu: self.gpu, hour, stored_at, extras })
    }

    fn join_chunk(
        &self,
        metric: Metric,
        hour: i64,
        buffers: &[Arc<Buffer>],
        arrival: Arrival,
    ) -> Result<Option<(Chunk, u64)>> {
        let series = SeriesId { gpu: GpuId(self.gpu), metric };
        let mut chunk = intact(self.before.sealed_chunk(series, hour))?.unwrap_or_default();
        let stored = chunk.len();
        buffers.iter().try_for_each(|buffer| buffer.chunk(metric).map(|new| chunk.append(new)))?;
        if let Some(kept) = chunk.admit(stored, self.before.sealed_neighbours(series, hour)?, arrival) {
            chunk = chunk.pick(&kept);
        }
        let new = (chunk.len() - stored) as u64;
        Ok((new > 0).then_some((chunk, new)))
    }

    fn join_lists(
        &mut self,
        hour: i64,
        buffers: &[Arc<Buffer>],
        arrival: Arrival,
        chunks: &mut RawParts,
    ) -> Result<Option<(Chunk, u64)>> {
        let stored = intact(self.before.sealed_lists((self.gpu, hour)))?.unwrap_or_default();
        let rows_in = |lists: &Lists| lists.counts.values.iter().sum::<i64>() as u64;
        let (stored_lists, stored_rows, mut new) = (stored.counts.len(), rows_in(&stored), Lists::default());
        buffers.iter().try_for_each(|buffer| buffer.lists().map(|lists| new.append(lists)))?;
        let lists = stored.joined(new, self.before.sealed_neighbours(process_counts(self.gpu), hour)?, arrival);
        if lists.counts.len() == stored_lists {
            return Ok(None);
        }
        for (member, &(first_seen, last_seen)) in lists.members.iter().zip(&lists.lifetimes) {
            ProcessRow { first_seen, last_seen, owner: member.owner.clone() }.merge_into(
                self.tables,
                self.gpu,
                member.key,
            )?;
        }
        chunks.add_lists(&lists);
        let new = rows_in(&lists) - stored_rows;
        Ok(Some((lists.counts, new)))
    }

    /// Writes a day's summaries afresh: `parts`, and the stored ones of its other hours and series.
    fn store_day(&mut self, day: i64, touched: u32, mut parts: DayParts) -> Result<()> {
        let key = period_key(self.gpu, day);
        let found = intact(self.before.rows().get::<DayRow>(Table::Days, &key))?;
        let (mut is_whole, mut row) = (found.is_some(), found.flatten().unwrap_or_default());
        for metric in Part::HourSummaries.numbers_in(&row.summaries) {
            is_whole &= intact(self.load_stored(&row, metric, parts.entry(metric).or_default()))?.is_some();
        }
        if !is_whole {
            row.hours |= self.summarize_afresh(day, &mut parts)?;
        }
        let (mut summaries, mut minutes, mut spans) = (Vec::new(), Vec::new(), Vec::new());
        for (&metric, hours) in &parts {
            // A metric that only a later version knows is summed up as a gauge.
            let known = Metric::from_id(metric).unwrap_or(Metric::GpuUtilization);
            let Some((summary, histogram)) = whole_day(known, day, hours)? else { continue };
            let is_counter = known.is_counter();
            let hourly = |part: usize| Hourly::encode(hours.iter().map(|(&hour, parts)| (hour, &parts[part][..])));
            summaries.push((Part::DaySummary.numbered(metric), summary.encode(day * DAY_MS, is_counter)));
            summaries.extend((!is_counter).then(|| (Part::DayHistogram.numbered(metric), histogram.encode())));
            summaries.extend(hourly(0).map(|bytes| (Part::HourSummaries.numbered(metric), bytes)));
            summaries.extend(hourly(1).map(|bytes| (Part::HourHistograms.numbered(metric), Hourly::compress(bytes))));
            minutes.extend(hourly(2).map(|bytes| (Part::FiveMinutes.numbered(metric), bytes)));
            minutes.extend(hourly(3).map(|bytes| (Part::Minutes.numbered(metric), bytes)));
            spans.push(Span { first_at: summary.first_at, last_at: summary.last.at, interval: summary.last.interval });
        }
        // So that a question about all that was recorded still reaches the lost hours, and says that they are lost.
        spans.extend((row.lost_hours() != 0).then_some(row.span));
        row.summaries.free(self.tables)?;
        row.minutes.free(self.tables)?;
        let row = DayRow {
            stored_at: self.stored_at,
            span: Span::over(spans.into_iter()).unwrap_or(row.span),
            hours: row.hours | touched,
            expired: row.expired,
            extras: row.extras,
            summaries: self.packer.pack(self.tables, Stream::Summaries, &summaries)?,
            minutes: self.packer.pack(self.tables, Stream::Minutes, &minutes)?,
        };
        self.tables.put(Table::Days, &key, &to_bytes(&row))
    }

    /// Adds a series' stored hours to `hours`, where it lacks them.
    fn load_stored(&self, row: &DayRow, metric: u8, hours: &mut BTreeMap<u8, HourParts>) -> Result<()> {
        let mut stored = BTreeMap::<u8, HourParts>::new();
        let sources = [
            (&row.summaries, Part::HourSummaries),
            (&row.summaries, Part::HourHistograms),
            (&row.minutes, Part::FiveMinutes),
            (&row.minutes, Part::Minutes),
        ];
        for (index, (bundle, part)) in sources.into_iter().enumerate() {
            if bundle.has(part.numbered(metric)) {
                for (hour, bytes) in Hourly::decode(bundle.read(self.before.rows(), part.numbered(metric))?)?.hours() {
                    stored.entry(hour).or_default()[index] = bytes.to_vec();
                }
            }
        }
        stored.append(hours);
        *hours = stored;
        Ok(())
    }

    /// Makes up for damaged summaries from the samples. Returns a bit for each hour that has some.
    fn summarize_afresh(&self, day: i64, parts: &mut DayParts) -> Result<u32> {
        let mut found = 0;
        for hour in hours_of_day(day) {
            let Some(row) = intact(self.before.hour_row((self.gpu, hour)))?.flatten() else { continue };
            found |= hour_bit(hour);
            for metric in Part::Values.numbers_in(&row.chunks).filter_map(Metric::from_id) {
                if !parts.get(&metric.id()).is_some_and(|hours| hours.contains_key(&((hour % HOURS_PER_DAY) as u8))) {
                    let chunk = self.before.sealed_chunk(SeriesId { gpu: GpuId(self.gpu), metric }, hour);
                    summarize(parts, metric, hour, &intact(chunk)?.unwrap_or_default());
                }
            }
        }
        Ok(found)
    }
}

fn whole_day(metric: Metric, day: i64, hours: &BTreeMap<u8, HourParts>) -> Result<Option<(Summary, Histogram)>> {
    let (mut whole, mut histogram) = (None::<Summary>, Histogram::default());
    for (&hour, [summary, own_histogram, ..]) in hours {
        let summary = Summary::decode(summary, day * DAY_MS + i64::from(hour) * HOUR_MS)?;
        if own_histogram.is_empty() {
            histogram.add(summary.min, summary.moments.weight);
        } else {
            histogram.add_encoded(own_histogram)?;
        }
        match &mut whole {
            Some(whole) => {
                histogram.add(whole.last.value, whole.last.stands(Some(summary.first_at)));
                whole.extend(&summary, metric);
            }
            None => whole = Some(summary),
        }
    }
    Ok(whole.map(|whole| (whole, histogram)))
}
