//! Turns drafts into chunks and summaries, joined with what their hours already hold.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{GpuId, Metric, SeriesId};

use super::ledgers;
use crate::error::{Fault, Result, intact};
use crate::file::rows::{Rows, Table, WriteTables};
use crate::file::slabs::{Bundle, Packer, Stream};
use crate::file::to_bytes;
use crate::read::view::{Use, View, hours_of_day, process_counts};
use crate::schema::{
    DayRow, HOURS_PER_DAY, HourRow, Meta, Part, ProcessRow, by_hour, day_of, hour_bit, period_key, process_key,
};
use crate::series::draft::{Draft, GpuHour};
use crate::series::histogram::Histogram;
use crate::series::lists::Lists;
use crate::series::run::{Arrival, Run, Timeline};
use crate::series::summary::{Span, Summary};
use crate::series::{integers, minutes};

/// Stores the drafts of `hours`, which are in order, and returns how many samples were new.
/// `before` is the store as it was when the transaction began, which decides what is new.
pub(crate) fn store_hours(
    tables: &mut WriteTables,
    meta: &Meta,
    before: &dyn Rows,
    hours: &[GpuHour],
    arrival: Arrival,
    mut load: impl FnMut(GpuHour) -> Result<Vec<Arc<Draft>>>,
) -> Result<u64> {
    let (mut packer, mut added, mut changed) = (Packer::new(meta.commit), 0, BTreeSet::new());
    for of_one_day in hours.chunk_by(|a, b| (a.0, day_of(a.1)) == (b.0, day_of(b.1))) {
        let (gpu, day, before) = (of_one_day[0].0, day_of(of_one_day[0].1), View::new(before, BTreeMap::new()));
        let mut sealer = Sealer { tables, packer: &mut packer, before: &before, gpu, stored_at: meta.age.age_ms };
        let (mut summaries, mut touched) = (DayParts::new(), 0);
        for &(_, hour) in of_one_day {
            // Without its samples, there is no telling which are new.
            if !before.is_expired((gpu, hour))?
                && let Some(new) = sealer.store_hour(hour, &load((gpu, hour))?, arrival, &mut summaries)?
            {
                (added, touched) = (added + new, touched | hour_bit(hour));
                changed.extend((hour - 1..=hour + 1).filter(|&hour| hour >= 0).map(|hour| (gpu, hour)));
            }
        }
        if touched != 0 {
            sealer.store_day(day, touched, summaries)?;
        }
    }
    packer.settle(tables)?;
    ledgers::store(tables, &mut packer, &changed.into_iter().collect::<Vec<_>>())?;
    packer.settle(tables)?;
    Ok(added)
}

/// By metric and hour of the day.
type DayParts = BTreeMap<u8, BTreeMap<u8, HourParts>>;

/// An hour's summary, histogram and minutes. Either of the last two may be empty.
type HourParts = [Vec<u8>; 3];

fn summarize(parts: &mut DayParts, metric: Metric, hour: i64, run: &Run) {
    let Some(summary) = Summary::of(run, 0..run.len(), metric) else { return };
    let mut bytes = [summary.encode(hour * HOUR_MS, metric.is_counter()), Vec::new(), Vec::new()];
    if !metric.is_counter() && summary.min < summary.max {
        let mut histogram = Histogram::default();
        histogram.add_run(run, 0..run.len());
        bytes[1] = histogram.encode();
    }
    if run.len() >= minutes::WORTHWHILE_SAMPLES {
        let samples = run.weighted(0..run.len() - 1, None).chain([(summary.last, 0)]);
        bytes[2] = minutes::encode(hour * HOUR_MS, samples).unwrap_or_default();
    }
    parts.entry(metric.id()).or_default().insert((hour % HOURS_PER_DAY) as u8, bytes);
}

/// An hour's raw parts, with each distinct timeline once.
#[derive(Default)]
struct Chunks {
    timelines: Vec<Vec<u8>>,
    encoded: Vec<(Rc<Timeline>, u8)>,
    parts: BTreeMap<u16, Vec<u8>>,
}

impl Chunks {
    fn number(&mut self, timeline: Vec<u8>) -> u8 {
        let known = self.timelines.iter().position(|own| *own == timeline);
        self.timelines.extend(known.is_none().then_some(timeline));
        known.unwrap_or(self.timelines.len() - 1) as u8
    }

    fn add(&mut self, metric: Metric, run: &Run) {
        // Few series have a timeline of their own, and each one that is kept here may be large.
        const REMEMBERED: usize = 4;
        let known = self.encoded.iter().find(|(times, _)| *times == run.times).map(|(_, number)| *number);
        let number = known.unwrap_or_else(|| self.number(run.times.encode()));
        if known.is_none() && self.encoded.len() < REMEMBERED {
            self.encoded.push((run.times.clone(), number));
        }
        self.parts.insert(Part::Values.of(metric), [&[number][..], &integers::encode(&run.values)].concat());
    }

    /// Copies a series that has not changed.
    fn keep(&mut self, rows: &dyn Rows, stored: &Bundle, metric: u8) -> Result<()> {
        let mut values = stored.read(rows, Part::Values.numbered(metric))?;
        let number = values.first_mut().ok_or(Fault::Damaged)?;
        let timeline = stored.read(rows, Part::Timeline.numbered(*number))?;
        if metric == Metric::ProcessCount.id() {
            self.parts.insert(Part::Lists.tag(), stored.read(rows, Part::Lists.tag())?);
        }
        *number = self.number(timeline);
        self.parts.insert(Part::Values.numbered(metric), values);
        Ok(())
    }

    fn into_parts(self) -> Vec<(u16, Vec<u8>)> {
        (0..).map(|number| Part::Timeline.numbered(number)).zip(self.timelines).chain(self.parts).collect()
    }
}

struct Sealer<'a, 't> {
    tables: &'a mut WriteTables<'t>,
    packer: &'a mut Packer,
    before: &'a View<'a>,
    gpu: u32,
    stored_at: i64,
}

/// What is damaged counts as absent throughout, so that it cannot keep new samples out.
impl Sealer<'_, '_> {
    /// Returns how many values were new, or `None` if nothing was. A list's values are its rows.
    fn store_hour(
        &mut self,
        hour: i64,
        drafts: &[Arc<Draft>],
        arrival: Arrival,
        summaries: &mut DayParts,
    ) -> Result<Option<u64>> {
        let (mut chunks, mut added) = (Chunks::default(), 0);
        for metric in drafts.iter().flat_map(|draft| draft.metrics()).collect::<BTreeSet<_>>() {
            let joined = match metric {
                Metric::ProcessCount => self.join_lists(hour, drafts, arrival, &mut chunks)?,
                _ => self.join_run(metric, hour, drafts, arrival)?,
            };
            if let Some((run, new)) = joined {
                added += new;
                chunks.add(metric, &run);
                summarize(summaries, metric, hour, &run);
            }
        }
        if chunks.parts.is_empty() {
            return Ok(None);
        }
        if let Some(old) = intact(self.before.hour_row((self.gpu, hour)))?.flatten() {
            for metric in Part::Values.numbers_in(&old.chunks) {
                if !chunks.parts.contains_key(&Part::Values.numbered(metric)) {
                    intact(chunks.keep(self.before.rows(), &old.chunks, metric))?;
                }
            }
            old.chunks.free(self.tables)?;
        }
        let chunks = self.packer.pack(self.tables, Stream::Raw, &chunks.into_parts())?;
        self.tables.put(
            Table::Hours,
            &period_key(self.gpu, hour),
            &to_bytes(&HourRow { stored_at: self.stored_at, chunks }),
        )?;
        Ok(Some(added))
    }

    fn join_run(
        &self,
        metric: Metric,
        hour: i64,
        drafts: &[Arc<Draft>],
        arrival: Arrival,
    ) -> Result<Option<(Run, u64)>> {
        let series = SeriesId { gpu: GpuId(self.gpu), metric };
        let mut run = intact(self.before.sealed_run(series, hour, Use::Once))?.unwrap_or_default();
        let stored = run.len();
        drafts.iter().try_for_each(|draft| draft.run(metric).map(|new| run.append(new)))?;
        if let Some(kept) = run.admit(stored, self.before.sealed_neighbours(series, hour)?, arrival) {
            run = run.pick(&kept);
        }
        let new = (run.len() - stored) as u64;
        Ok((new > 0).then_some((run, new)))
    }

    fn join_lists(
        &mut self,
        hour: i64,
        drafts: &[Arc<Draft>],
        arrival: Arrival,
        chunks: &mut Chunks,
    ) -> Result<Option<(Run, u64)>> {
        let stored = intact(self.before.sealed_lists((self.gpu, hour)))?.unwrap_or_default();
        let rows_in = |lists: &Lists| lists.counts.values.iter().sum::<i64>() as u64;
        let (stored_lists, stored_rows, mut new) = (stored.counts.len(), rows_in(&stored), Lists::default());
        drafts.iter().try_for_each(|draft| draft.lists().map(|lists| new.append(lists)))?;
        let lists = stored.joined(new, self.before.sealed_neighbours(process_counts(self.gpu), hour)?, arrival);
        if lists.counts.len() == stored_lists {
            return Ok(None);
        }
        for (member, &(first_seen, last_seen)) in lists.members.iter().zip(&lists.lifetimes) {
            let key = process_key(self.gpu, member.key);
            let known = intact(self.tables.rows().get::<ProcessRow>(Table::Processes, &key))?.flatten();
            let seen = ProcessRow { first_seen, last_seen, owner: member.owner.clone() };
            let life = known.iter().cloned().fold(seen, |seen, known| known.join(seen));
            if known.as_ref() != Some(&life) {
                self.tables.put(Table::Processes, &key, &to_bytes(&life))?;
            }
        }
        chunks.parts.insert(Part::Lists.tag(), lists.encode());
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
            let hourly = |part: usize| {
                let present =
                    hours.iter().map(|(hour, parts)| (hour, &parts[part])).filter(|(_, bytes)| !bytes.is_empty());
                Some(present.collect::<Vec<_>>())
                    .filter(|present| !present.is_empty())
                    .map(|present| to_bytes(&present))
            };
            summaries.push((Part::DaySummary.numbered(metric), summary.encode(day * DAY_MS, is_counter)));
            summaries.extend((!is_counter).then(|| (Part::DayHistogram.numbered(metric), histogram.encode())));
            summaries.extend(hourly(0).map(|bytes| (Part::HourSummaries.numbered(metric), bytes)));
            summaries.extend(hourly(1).map(|bytes| (Part::HourHistograms.numbered(metric), bytes)));
            minutes.extend(hourly(2).map(|bytes| (Part::Minutes.numbered(metric), bytes)));
            spans.push(Span { first_at: summary.first_at, last_at: summary.last.at, interval: summary.last.interval });
        }
        row.summaries.free(self.tables)?;
        row.minutes.free(self.tables)?;
        let row = DayRow {
            stored_at: self.stored_at,
            span: Span::over(spans.into_iter()).unwrap_or_default(),
            hours: row.hours | touched,
            expired: row.expired,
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
            (&row.minutes, Part::Minutes),
        ];
        for (index, (bundle, part)) in sources.into_iter().enumerate() {
            if bundle.has(part.numbered(metric)) {
                for (hour, bytes) in by_hour(&bundle.read(self.before.rows(), part.numbered(metric))?)? {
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
                    let run = self.before.sealed_run(SeriesId { gpu: GpuId(self.gpu), metric }, hour, Use::Once);
                    summarize(parts, metric, hour, &intact(run)?.unwrap_or_default());
                }
            }
        }
        Ok(found)
    }
}

fn whole_day(metric: Metric, day: i64, hours: &BTreeMap<u8, HourParts>) -> Result<Option<(Summary, Histogram)>> {
    let (mut whole, mut histogram) = (None::<Summary>, Histogram::default());
    for (&hour, [summary, own_histogram, _]) in hours {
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
