//! Copies the hours, days and ledgers of a [`Salvage`], and keeps track of what they lack.
//!
//! A row that was found by searching may be an older version. It is known to be if the samples that it sums up were
//! written by a later commit, and it is then worked out afresh, as a damaged one is.

use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::Metric;
use gpulore_model::time::HOUR_MS;

use crate::codec::buffer::GpuHour;
use crate::codec::extras::Extras;
use crate::codec::summary::Span;
use crate::codec::time::{HOURS_PER_DAY, day_of, hour_bit, hours_in_mask};
use crate::codec::to_bytes;
use crate::error::{Fault, Result, intact};
use crate::file::rows::{Rows, Table, WriteTables};
use crate::file::slabs::{Bundle, Packer, Parts, Stream};
use crate::progress::Progress;
use crate::segment::ledgers;
use crate::segment::losses::LostInHour;
use crate::segment::raw::{HourHeader, RawParts};
use crate::segment::salvage::Salvage;
use crate::segment::schema::{DayRow, HourRow, LedgerRow, Part, parse_period_key, period_key};
use crate::segment::seal::summarize_day_afresh;

pub(crate) struct SegmentCopy<'a> {
    salvage: &'a Salvage<'a>,
    /// By GPU and day.
    days: BTreeMap<(u32, i64), DayRow>,
    ledgers: BTreeSet<GpuHour>,
    /// The commit that wrote each hour whose samples were found.
    hours: BTreeMap<GpuHour, u32>,
    stale_days: BTreeSet<(u32, i64)>,
    stale_ledgers: BTreeSet<GpuHour>,
    pub lost: BTreeMap<GpuHour, LostInHour>,
}

impl<'a> SegmentCopy<'a> {
    pub fn new(salvage: &'a Salvage<'a>) -> Result<Self> {
        let mut days = BTreeMap::new();
        salvage.each_row(Table::Days, |key, value| {
            days.insert(parse_period_key(key)?, postcard::from_bytes(value)?);
            Ok(())
        })?;
        Ok(Self {
            salvage,
            days,
            ledgers: BTreeSet::new(),
            hours: BTreeMap::new(),
            stale_days: BTreeSet::new(),
            stale_ledgers: BTreeSet::new(),
            lost: BTreeMap::new(),
        })
    }

    pub fn gpus(&self) -> BTreeSet<u32> {
        self.days.keys().map(|&(gpu, _)| gpu).collect()
    }

    pub fn ledger_hours(&self) -> impl Iterator<Item = GpuHour> {
        self.ledgers.union(&self.stale_ledgers).copied()
    }

    pub fn copy(&mut self, tables: &mut WriteTables, packer: &mut Packer) -> Result<()> {
        let salvage = self.salvage;
        let total = self.days.values().map(|day| u64::from((day.hours & !day.expired).count_ones())).sum();
        salvage.each_row(Table::Hours, |key, value| {
            let done = self.hours.len() as u64;
            (salvage.progress)(Progress { step: "copying", done, total: done.max(total) });
            self.copy_hour(tables, packer, parse_period_key(key)?, postcard::from_bytes(value)?)
        })?;
        self.account_for_missing_hours(tables)?;
        salvage.each_row(Table::Ledgers, |key, value| {
            self.copy_ledger(tables, packer, parse_period_key(key)?, postcard::from_bytes(value)?)
        })?;
        if !salvage.is_whole(Table::Ledgers) {
            self.account_for_missing_ledgers(tables)?;
        }
        for (day, row) in self.days.clone() {
            self.copy_day(tables, packer, day, row)?;
        }
        packer.settle(tables)
    }

    /// `copied` is what [`Self::copy`] has written.
    pub fn work_out_afresh(&self, tables: &mut WriteTables, packer: &mut Packer, copied: &dyn Rows) -> Result<()> {
        let total = (self.stale_days.len() + self.stale_ledgers.len().div_ceil(HOURS_PER_DAY as usize)) as u64;
        let mut done = 0..;
        let mut advance =
            || (self.salvage.progress)(Progress { step: "summing", done: done.next().unwrap_or(0), total });
        for &(gpu, day) in &self.stale_days {
            advance();
            summarize_day_afresh(tables, packer, copied, gpu, day, self.days[&(gpu, day)].stored_at)?;
        }
        packer.settle(tables)?;
        for hours in Vec::from_iter(self.stale_ledgers.iter().copied()).chunks(HOURS_PER_DAY as usize) {
            advance();
            ledgers::store(tables, packer, hours)?;
        }
        packer.settle(tables)
    }

    fn has_all_samples(&self, hour: GpuHour) -> bool {
        self.hours.contains_key(&hour) && !self.lost.get(&hour).is_some_and(LostInHour::has_samples)
    }

    fn readable_parts(&self, bundle: &Bundle) -> Result<BTreeMap<u16, Vec<u8>>> {
        let read = |tag| Ok(self.salvage.part(bundle, tag)?.map(|bytes| (tag, bytes)));
        bundle.tags().filter_map(|tag| read(tag).transpose()).collect()
    }

    /// The parts in their order, if all are readable.
    fn all_parts(&self, bundle: &Bundle) -> Result<Option<Parts>> {
        let mut readable = self.readable_parts(bundle)?;
        Ok(bundle.tags().map(|tag| readable.remove_entry(&tag)).collect())
    }

    fn copy_hour(
        &mut self,
        tables: &mut WriteTables,
        packer: &mut Packer,
        (gpu, hour): GpuHour,
        row: HourRow,
    ) -> Result<()> {
        let day = self.days.get(&(gpu, day_of(hour)));
        let is_unlisted = self.salvage.is_whole(Table::Days) && day.is_none_or(|day| day.hours & hour_bit(hour) == 0);
        let has_expired = day.is_some_and(|day| day.expired & hour_bit(hour) != 0);
        if !self.salvage.is_whole(Table::Hours) && (is_unlisted || has_expired) {
            return Ok(());
        }
        let mut parts = self.readable_parts(&row.chunks)?;
        // A commit that never finished has the same number as the next one, so its rows point into that one's slabs.
        let header = parts.remove(&Part::Header.tag());
        if header.is_some_and(|bytes| !HourHeader::is_of(&bytes, (gpu, hour))) {
            parts.clear();
        }
        let mut raw = RawParts::default();
        let mut lost = BTreeSet::new();
        for metric in Part::Values.numbers_in(&row.chunks) {
            if intact(raw.keep(metric, |tag| parts.get(&tag).cloned().ok_or(Fault::Damaged)))?.is_none() {
                lost.extend(Metric::from_id(metric));
            }
        }
        if !lost.is_empty() {
            self.lost.insert(
                (gpu, hour),
                LostInHour { all_samples: raw.is_empty(), metrics: lost, ..LostInHour::default() },
            );
        }
        self.hours.insert((gpu, hour), row.chunks.commit());
        let day = self.list_hour((gpu, hour));
        day.stored_at = day.stored_at.max(row.stored_at);
        if day.summaries.commit() < row.chunks.commit() {
            self.stale_days.insert((gpu, day_of(hour)));
        }
        raw.store(tables, packer, HourHeader { gpu, hour, stored_at: row.stored_at, extras: row.extras })
    }

    /// Enters an hour in its day's row, which is made up if it is lost.
    fn list_hour(&mut self, (gpu, hour): GpuHour) -> &mut DayRow {
        let span = Span { first_at: hour * HOUR_MS, last_at: hour * HOUR_MS, interval: HOUR_MS };
        let day = self.days.entry((gpu, day_of(hour))).or_insert_with(|| DayRow { span, ..DayRow::default() });
        day.hours |= hour_bit(hour);
        if day.summaries.len() == 0 {
            day.span = Span::over([day.span, span].into_iter()).unwrap_or(span);
        }
        day
    }

    /// Deals with the hours that a day's row lists with samples, but that were not found.
    fn account_for_missing_hours(&mut self, tables: &mut WriteTables) -> Result<()> {
        let days_may_be_older = self.salvage.is_whole(Table::Hours) && !self.salvage.is_whole(Table::Days);
        for (&(gpu, day), row) in &mut self.days {
            for hour in
                hours_in_mask(day, row.hours & !row.expired).filter(|&hour| !self.hours.contains_key(&(gpu, hour)))
            {
                if days_may_be_older {
                    row.expired |= hour_bit(hour);
                } else {
                    self.lost.entry((gpu, hour)).or_default().all_samples = true;
                    // A row without chunks tells readers that they are lost, and expires as they would have.
                    let header = HourHeader { gpu, hour, stored_at: row.stored_at, extras: Extras::default() };
                    RawParts::default().store(tables, &mut Packer::new(0), header)?;
                }
            }
        }
        Ok(())
    }

    fn copy_ledger(
        &mut self,
        tables: &mut WriteTables,
        packer: &mut Packer,
        (gpu, hour): GpuHour,
        mut row: LedgerRow,
    ) -> Result<()> {
        let is_listed = |hour| self.days.get(&(gpu, day_of(hour))).is_some_and(|day| day.hours & hour_bit(hour) != 0);
        let has_summaries = |hour| self.days.get(&(gpu, day_of(hour))).is_some_and(|day| day.summaries.len() > 0);
        // An hour's last sample may stand for some of the next, which then has a ledger and nothing else.
        let follows_an_hour =
            self.hours.contains_key(&(gpu, hour - 1)) || is_listed(hour - 1) && has_summaries(hour - 1);
        if !is_listed(hour) && !follows_an_hour {
            if !self.salvage.is_whole(Table::Ledgers) {
                return Ok(());
            }
            if !self.salvage.is_whole(Table::Days) && !has_summaries(hour) {
                // Its samples had expired, and its day's row is lost.
                let newest = self.days.values().map(|day| day.stored_at).max().unwrap_or(0);
                let day = self.list_hour((gpu, hour));
                day.expired |= hour_bit(hour);
                day.stored_at = newest;
            }
        }
        let parts = self.all_parts(&row.processes)?.zip(self.all_parts(&row.others)?);
        let is_older = |near| self.hours.get(&(gpu, near)).is_some_and(|&commit| row.processes.commit() < commit);
        let may_be_older = !self.salvage.is_whole(Table::Ledgers) && (hour - 1..=hour + 1).any(is_older);
        if (parts.is_none() || may_be_older) && self.has_all_samples((gpu, hour)) {
            self.stale_ledgers.insert((gpu, hour));
            return Ok(());
        }
        if parts.is_none() {
            self.lost.entry((gpu, hour)).or_default().processes = true;
            row.mark_lost();
        }
        let (processes, others) = parts.unwrap_or_default();
        // Without curves, readers go by the samples.
        let curves = self.all_parts(&row.curves)?.unwrap_or_default();
        row.processes = packer.pack(tables, Stream::Ledgers, &processes)?;
        row.others = packer.pack(tables, Stream::Others, &others)?;
        row.curves = packer.pack(tables, Stream::Curves, &curves)?;
        self.ledgers.insert((gpu, hour));
        tables.put(Table::Ledgers, &period_key(gpu, hour), &to_bytes(&row))
    }

    fn account_for_missing_ledgers(&mut self, tables: &mut WriteTables) -> Result<()> {
        let listed =
            self.days.iter().flat_map(|(&(gpu, day), row)| hours_in_mask(day, row.hours).map(move |hour| (gpu, hour)));
        let listed: BTreeSet<GpuHour> = listed.collect();
        for &(gpu, hour) in listed.difference(&self.ledgers) {
            if self.has_all_samples((gpu, hour)) {
                self.stale_ledgers.insert((gpu, hour));
                self.stale_ledgers.extend(Some((gpu, hour + 1)).filter(|next| !listed.contains(next)));
            } else {
                self.lost.entry((gpu, hour)).or_default().processes = true;
                let mut row = LedgerRow::default();
                row.mark_lost();
                tables.put(Table::Ledgers, &period_key(gpu, hour), &to_bytes(&row))?;
            }
        }
        Ok(())
    }

    fn copy_day(
        &mut self,
        tables: &mut WriteTables,
        packer: &mut Packer,
        (gpu, day): (u32, i64),
        mut row: DayRow,
    ) -> Result<()> {
        let mut summaries = self.readable_parts(&row.summaries)?;
        let mut minutes = if row.expired == row.hours { BTreeMap::new() } else { self.readable_parts(&row.minutes)? };
        let lacks_minutes = row.expired != row.hours && minutes.len() < row.minutes.tags().count();
        if lacks_minutes || summaries.len() < row.summaries.tags().count() {
            self.stale_days.insert((gpu, day));
        }
        // A series' hourly summaries and histograms are of use only together.
        let is_lost = |tag: u16| row.summaries.has(tag) && !summaries.contains_key(&tag);
        let lacks_hours = |&metric: &u8| {
            [Part::HourSummaries, Part::HourHistograms].iter().any(|part| is_lost(part.numbered(metric)))
        };
        let broken: BTreeSet<u8> = Part::HourSummaries.numbers_in(&row.summaries).filter(lacks_hours).collect();
        summaries.retain(|tag, _| !broken.contains(&(*tag as u8)));
        minutes.retain(|tag, _| !broken.contains(&(*tag as u8)));
        if !broken.is_empty() || row.summaries.len() == 0 {
            for hour in hours_in_mask(day, row.hours & !row.lost_hours()) {
                if !self.has_all_samples((gpu, hour)) {
                    self.lost.entry((gpu, hour)).or_default().summaries = true;
                    row.mark_lost(hour);
                }
            }
        }
        let in_order = |bundle: &Bundle, mut parts: BTreeMap<u16, Vec<u8>>| -> Parts {
            bundle.tags().filter_map(|tag| parts.remove_entry(&tag)).collect()
        };
        row.summaries = packer.pack(tables, Stream::Summaries, &in_order(&row.summaries, summaries))?;
        row.minutes = packer.pack(tables, Stream::Minutes, &in_order(&row.minutes, minutes))?;
        tables.put(Table::Days, &period_key(gpu, day), &to_bytes(&row))
    }
}
