//! Covers a window of one GPU with the coarsest records of its processes: the digests of whole days and of crowded
//! hours, the ledgers of other whole hours, and the lists themselves at the window's edges and near the open hours.
//!
//! What a digest has folded away stays folded until a question finds, by its bounds, that it could change the answer.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use gpulore_model::Usage;
use gpulore_model::time::DAY_MS;
use serde::de::DeserializeOwned;

use crate::codec::time::{Times, hour_of, hours_in, overlap, times_of};
use crate::error::Result;
use crate::file::rows::Table;
use crate::segment::charges::Shares;
use crate::segment::digests::{Digest, DigestSums, Folded};
use crate::segment::lines::{Halves, JoinedLines, Line, StoredLines, ledger_lines};
use crate::segment::period::{DigestPart, Period};
use crate::segment::reader::{Reuse, Segments};
use crate::segment::schema::{LedgerRow, ProcessRow, parse_period_key, period_key, process_key};
use crate::segment::standing::{read_presences, read_shares};

/// Of the hours that an earlier release sealed, one question reads the samples of this many at most.
const MOST_WORKED_OUT: u32 = 200;

/// Some of an hour, and its stored ledger if that answers for it.
pub(crate) struct LedgerHour {
    pub hour: i64,
    pub times: Times,
    pub stored: Option<LedgerRow>,
}

pub(crate) fn ledger_hours(segments: &Segments, gpu: u32, times: &Times) -> Result<Vec<LedgerHour>> {
    if times.is_empty() {
        return Ok(Vec::new());
    }
    let hours = hours_in(times);
    let mut stored = BTreeMap::new();
    let end = period_key(gpu, hours.end() + 1);
    for row in segments.rows().scan(Table::Ledgers, &period_key(gpu, *hours.start()), Some(&end)) {
        let row = row?;
        let ledger = row.decode().and_then(|ledger| Ok((parse_period_key(&row.key)?.1, Some(ledger))));
        stored.extend(segments.tolerate(gpu, hours.clone(), ledger)?);
    }
    let cut =
        [*hours.start(), *hours.end()].into_iter().filter(|&hour| overlap(&times_of(hour), times) != times_of(hour));
    for hour in near_open_hours(segments, gpu, times).chain(cut) {
        if !segments.is_expired((gpu, hour))? {
            stored.insert(hour, None);
        }
    }
    for (&hour, _) in stored.iter().filter(|(_, ledger)| ledger.as_ref().is_some_and(LedgerRow::is_lost)) {
        segments.note_lost(gpu, hour);
    }
    let ledger_hour = |(hour, stored)| LedgerHour { hour, times: overlap(&times_of(hour), times), stored };
    Ok(stored.into_iter().map(ledger_hour).collect())
}

/// A sample's time reaches into the next hour, and ends at that hour's first. So an open hour outdates its neighbours.
fn near_open_hours(segments: &Segments, gpu: u32, times: &Times) -> impl Iterator<Item = i64> {
    let hours = hours_in(times);
    let open = segments.open_hours(gpu, hours.start() - 1..=hours.end() + 1);
    open.flat_map(|hour| hour - 1..=hour + 1).filter(move |hour| hours.contains(hour))
}

/// The contained processes of one digest.
pub(crate) struct FoldedPeriod {
    pub gpu: u32,
    pub period: Period,
    pub bounds: Folded,
    listed: StoredLines,
}

impl FoldedPeriod {
    /// Its processes: those that the next finer records list, and those that they fold in turn. Each line is a whole life.
    pub fn unfold(self, segments: &Segments, halves: Halves) -> Result<(Vec<Line>, Vec<Self>)> {
        let mut finer = Covering::new(segments, self.gpu, halves);
        finer.add_hours(&self.period.times(), matches!(self.period, Period::Day(_)))?;
        let listed: HashSet<_> = self.listed.lines(0, Halves::Both)?.iter().map(|line| line.member.key).collect();
        let mut cover = finer.finish();
        cover.lines.retain(|line| !listed.contains(&line.member.key));
        Ok((cover.lines, cover.folded))
    }

    /// One of the digest's sums, if it has that one.
    pub fn sums<T: DeserializeOwned>(&self, segments: &Segments, part: DigestPart) -> Result<Option<T>> {
        segments.rows().get_intact(Table::Digests, &self.period.key(self.gpu, part))
    }
}

#[derive(Default)]
pub(crate) struct Cover {
    /// One for each process that is not folded.
    pub lines: Vec<Line>,
    pub folded: Vec<FoldedPeriod>,
    /// Unless only presence is wanted.
    pub total: Usage,
    pub nobody: Usage,
}

pub(crate) fn cover_window(segments: &Segments, gpu: u32, times: &Times, halves: Halves) -> Result<Cover> {
    let mut covering = Covering::new(segments, gpu, halves);
    let mut reached = times.start;
    let whole_days = (times.start + DAY_MS - 1).div_euclid(DAY_MS)..times.end.div_euclid(DAY_MS);
    for (day, (digest, sums)) in covering.digests(Period::Day, whole_days)? {
        let period = Period::Day(day);
        if near_open_hours(segments, gpu, &period.times()).next().is_none()
            && covering.can_use(period, &digest, &sums)?
        {
            covering.add_hours(&(reached..period.times().start), true)?;
            covering.add_digest(period, digest, sums)?;
            reached = period.times().end;
        }
    }
    covering.add_hours(&(reached..times.end), true)?;
    Ok(covering.finish())
}

struct Covering<'a> {
    segments: &'a Segments<'a>,
    gpu: u32,
    halves: Halves,
    joined: JoinedLines,
    cover: Cover,
    /// The stored lives of the processes that are in an open hour, once those have been needed.
    continued: Option<Vec<Times>>,
}

impl<'a> Covering<'a> {
    fn new(segments: &'a Segments<'a>, gpu: u32, halves: Halves) -> Self {
        Self { segments, gpu, halves, joined: JoinedLines::default(), cover: Cover::default(), continued: None }
    }

    fn finish(self) -> Cover {
        Cover { lines: self.joined.lines, ..self.cover }
    }

    /// A damaged one is passed over, since the ledgers say the same.
    fn digests(&self, period: fn(i64) -> Period, numbers: Range<i64>) -> Result<BTreeMap<i64, (Digest, DigestSums)>> {
        let mut digests = BTreeMap::new();
        if !numbers.is_empty() {
            let key = |number| period(number).key(self.gpu, DigestPart::Main);
            for row in self.segments.rows().scan(Table::Digests, &key(numbers.start), Some(&key(numbers.end))) {
                let row = row?;
                let unpacked = row.decode().ok().map(|mut digest: Digest| {
                    let sums = digest.unpack();
                    (digest, sums)
                });
                digests.extend(Period::number_in(&row.key).zip(unpacked));
            }
        }
        Ok(digests)
    }

    /// Not if a process that it has folded has come back in an open hour.
    fn can_use(&mut self, period: Period, digest: &Digest, sums: &DigestSums) -> Result<bool> {
        if sums.outdated_hours.is_none() && self.may_work_out() {
            return Ok(false);
        }
        if digest.folded.is_none() || self.halves == Halves::Neither {
            return Ok(true);
        }
        if self.continued.is_none() {
            let mut lives = Vec::new();
            for hour in self.segments.open_hours(self.gpu, 0..=i64::MAX) {
                for member in &self.segments.lists((self.gpu, hour), Reuse::Again)?.members {
                    let life = self
                        .segments
                        .rows()
                        .get_intact::<ProcessRow>(Table::Processes, &process_key(self.gpu, member.key))?;
                    lives.extend(life.map(|life| life.first_seen..life.last_seen));
                }
            }
            self.continued = Some(lives);
        }
        let times = period.times();
        Ok(!self.continued.iter().flatten().any(|life| times.contains(&life.start) && times.contains(&life.end)))
    }

    /// Whether what an earlier release left out of a ledger is wanted, and may still be worked out from the samples.
    fn may_work_out(&self) -> bool {
        self.halves != Halves::Presence && self.segments.worked_out_hours.get() < MOST_WORKED_OUT
    }

    fn note_outdated(&self, is_outdated: bool) {
        self.segments.lacks_waste.update(|lacks| lacks || (is_outdated && self.halves != Halves::Presence));
    }

    fn add_digest(&mut self, period: Period, digest: Digest, sums: DigestSums) -> Result<()> {
        self.cover.total += sums.total;
        self.cover.nobody += sums.nobody;
        self.note_outdated(sums.outdated_hours != Some(0));
        digest.listed.lines(period.times().start, self.halves)?.into_iter().for_each(|line| self.joined.add(line));
        let folded = digest.folded.map(|bounds| FoldedPeriod { gpu: self.gpu, period, bounds, listed: digest.listed });
        self.cover.folded.extend(folded);
        Ok(())
    }

    fn add_hours(&mut self, times: &Times, may_use_digests: bool) -> Result<()> {
        let hours = ledger_hours(self.segments, self.gpu, times)?;
        let is_crowded = |own: &LedgerHour| {
            own.times == times_of(own.hour) && own.stored.as_ref().is_some_and(|ledger| ledger.others.len() > 0)
        };
        let mut digests = BTreeMap::new();
        if may_use_digests && self.halves != Halves::Neither && hours.iter().any(is_crowded) {
            digests = self.digests(Period::Hour, hour_of(times.start)..hour_of(times.end))?;
        }
        for own in &hours {
            self.segments.deadline.check()?;
            let period = Period::Hour(own.hour);
            match (digests.remove(&own.hour).filter(|_| is_crowded(own)), &own.stored) {
                (Some((digest, sums)), _) if self.can_use(period, &digest, &sums)? => {
                    self.add_digest(period, digest, sums)?
                }
                (_, Some(ledger))
                    if self.may_work_out()
                        && ledger.is_outdated()
                        && !self.segments.is_expired((self.gpu, own.hour))? =>
                {
                    self.segments.worked_out_hours.update(|hours| hours + 1);
                    self.add_lists(&own.times, Shares::rounded)?;
                }
                (_, Some(ledger)) => self.add_ledger(own, ledger)?,
                (_, None) => self.add_lists(&own.times, |shares| shares)?,
            }
        }
        Ok(())
    }

    fn add_ledger(&mut self, LedgerHour { hour, times, .. }: &LedgerHour, ledger: &LedgerRow) -> Result<()> {
        let [total, nobody] = ledger.sums();
        self.cover.total += total;
        self.cover.nobody += nobody;
        self.note_outdated(ledger.is_outdated());
        let lines = ledger_lines(self.segments.rows(), ledger, *hour, self.halves);
        // The window may cut an hour that has expired.
        let is_inside =
            |line: &Line| line.presence.is_none_or(|own| own.first_at < times.end && own.last_at >= times.start);
        for line in self.segments.tolerate(self.gpu, *hour..=*hour, lines)?.into_iter().flatten().filter(is_inside) {
            self.joined.add(line);
        }
        Ok(())
    }

    fn add_lists(&mut self, times: &Times, finish: fn(Shares) -> Shares) -> Result<()> {
        if self.halves.has_presence() {
            for (member, presence) in read_presences(self.segments, self.gpu, times)? {
                self.joined.add(Line { member, presence: Some(presence), usage: None });
            }
        }
        if self.halves != Halves::Presence {
            let shares = finish(read_shares(self.segments, self.gpu, times)?);
            self.cover.total += shares.total;
            self.cover.nobody += shares.nobody;
            for (member, usage) in shares.holders.into_iter().filter(|_| self.halves.has_usage()) {
                self.joined.add(Line { member, presence: None, usage: Some(usage) });
            }
        }
        Ok(())
    }
}
