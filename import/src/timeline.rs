//! From the times that a file has to instants: the zone, the order of day and month, and what `--start` supplies.

use gpulore_model::text::quoted;
use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, TimeError, local_zone_name, parse_stamp};
use gpulore_model::{Timestamp, Window};

use crate::options::{DateOrder, LogOptions};
use crate::stamp::{self, Clock, Date, Stamp, Zone};

/// From September 2001. Anything earlier is the tail of a torn timestamp.
const PLAUSIBLE: Window = Window { start: Timestamp(1_000_000_000_000), end: Timestamp::MAX };

/// When a row was written. In the hour that the clocks repeat, it is `at` or `repeated_after_ms` later.
#[derive(Clone, Copy, PartialEq)]
pub struct RowTime {
    pub at: Timestamp,
    pub repeated_after_ms: Option<i64>,
    /// Rows that have the same time may lie up to this far apart.
    pub resolution_ms: i64,
}

impl RowTime {
    pub fn exact(at: Timestamp) -> Self {
        Self { at, repeated_after_ms: None, resolution_ms: 1 }
    }
}

#[derive(Clone)]
pub enum TimeProblem {
    /// The row is skipped, for this reason.
    Row(String),
    /// The file is refused, for this reason.
    File(String),
}

/// What a file's dates show of the order of their day, month and year.
#[derive(Clone, Copy, Default)]
pub struct OrderEvidence {
    /// For each order, how many dates it cannot read, and how often it puts one a day after the one before.
    impossible: [u64; 3],
    next_day: [u64; 3],
    last: Option<Date>,
}

impl OrderEvidence {
    pub fn see(&mut self, stamp: Stamp) {
        let Stamp::Dated(date, _) = stamp else { return };
        if date.is_plain() {
            return;
        }
        let last = self.last.replace(date);
        for order in DateOrder::ALL {
            let before = last.and_then(|last| last.in_order(order));
            let day_after = before.map(|[year, month, day]| [year, month, day + 1]);
            self.impossible[order as usize] += u64::from(date.in_order(order).is_none());
            self.next_day[order as usize] += u64::from(day_after.is_some() && date.in_order(order) == day_after);
        }
    }

    /// Whether there were any dates for which it matters.
    pub fn is_needed(&self) -> bool {
        self.last.is_some()
    }

    pub fn order(&self) -> Option<DateOrder> {
        let possible = || DateOrder::ALL.into_iter().filter(|order| self.impossible[*order as usize] == 0);
        let by_dots =
            possible().find(|order| *order == DateOrder::DayFirst && self.last.is_some_and(|date| date.has_dots));
        only(possible()).or_else(|| only(possible().filter(|order| self.next_day[*order as usize] > 0))).or(by_dots)
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

#[derive(Clone)]
pub struct Timeline {
    start: Option<Timestamp>,
    pub date_order: Option<DateOrder>,
    /// The last minute that was looked up in the zone's rules, which are slow to ask.
    last_minute: Option<((Date, i64, Zone), RowTime)>,
    /// For a log that has only times of day: noon of the day that it has reached, and its last time.
    day: Option<(Timestamp, i64)>,
    /// What a log that counts from its own start had counted then.
    elapsed_at_start_ms: Option<i64>,
    /// The last minute of the day, while all have been within those that a 12-hour clock shows.
    minute_on_12_hours: Option<i64>,
    pub has_unclear_zone: bool,
    pub has_used_start: bool,
}

impl Timeline {
    pub fn new(options: &LogOptions) -> Self {
        Self {
            start: options.start,
            date_order: options.date_order,
            last_minute: None,
            day: None,
            elapsed_at_start_ms: None,
            minute_on_12_hours: Some(0),
            has_unclear_zone: false,
            has_used_start: false,
        }
    }

    pub fn resolve(&mut self, stamp: Stamp) -> Result<RowTime, TimeProblem> {
        let time = match stamp {
            Stamp::Unix { at, resolution_ms } => RowTime { resolution_ms, ..RowTime::exact(at) },
            Stamp::Dated(date, clock) => self.on(date, clock)?,
            Stamp::TimeOfDay(clock) => {
                let date = self.date_of(clock)?;
                self.on(date, clock)?
            }
            Stamp::Elapsed { ms, resolution_ms } => {
                // A monotonic clock counts from the machine's boot.
                let origin_ms = *self.elapsed_at_start_ms.get_or_insert(if ms > HOUR_MS { ms } else { 0 });
                let at = self.start("its times count from its own start")? + ms.saturating_sub(origin_ms);
                RowTime { resolution_ms, ..RowTime::exact(at) }
            }
        };
        match PLAUSIBLE.contains(time.at) {
            true => Ok(time),
            false => Err(TimeProblem::Row("its time is not between the years 2001 and 2169".into())),
        }
    }

    fn start(&mut self, lack: &str) -> Result<Timestamp, TimeProblem> {
        self.has_used_start = true;
        self.start
            .ok_or_else(|| TimeProblem::File(format!("{lack}. Say when it began, such as --start '2026-03-01 14:00'")))
    }

    /// The day of `--start` at first, and the next one whenever the clock has gone back by hours.
    fn date_of(&mut self, clock: Clock) -> Result<Date, TimeProblem> {
        let local = |at: Timestamp| match stamp::parse(&at.to_local()) {
            Some(Stamp::Dated(date, clock)) => Ok((date, clock.ms_of_day)),
            _ => Err(TimeProblem::File("--start is out of range".into())),
        };
        let noon = match self.day {
            Some((noon, last_ms)) if clock.ms_of_day < last_ms - 2 * HOUR_MS => noon + DAY_MS,
            Some((noon, _)) => noon,
            None => {
                let start = self.start("it has times of day, but no dates")?;
                start - local(start)?.1 + 12 * HOUR_MS
            }
        };
        self.day = Some((noon, clock.ms_of_day));
        Ok(local(noon)?.0)
    }

    fn on(&mut self, date: Date, clock: Clock) -> Result<RowTime, TimeProblem> {
        let minute = (date, clock.ms_of_day / MINUTE_MS, clock.zone);
        let start = match self.last_minute {
            Some((known, start)) if known == minute => start,
            _ => {
                self.expect_24_hours(minute.1)?;
                let start = self.look_up(date, minute.1, clock.zone)?;
                self.last_minute = Some((minute, start));
                start
            }
        };
        Ok(RowTime { at: start.at + clock.ms_of_day % MINUTE_MS, resolution_ms: clock.resolution_ms, ..start })
    }

    fn expect_24_hours(&mut self, minute_of_day: i64) -> Result<(), TimeProblem> {
        if self.minute_on_12_hours.is_some_and(|last| last / 60 == 12) && minute_of_day / 60 == 1 {
            let why = "its clock goes from 12 to 1 without AM or PM, so its times could be either. Log with a 24-hour \
                       clock (%H), or skip that column with --columns and give --start and --every";
            return Err(TimeProblem::File(why.into()));
        }
        self.minute_on_12_hours =
            self.minute_on_12_hours.and(Some(minute_of_day).filter(|minute| (1..=12).contains(&(minute / 60))));
        Ok(())
    }

    fn look_up(&mut self, date: Date, minute_of_day: i64, zone: Zone) -> Result<RowTime, TimeProblem> {
        let [a, b, c] = date.parts;
        let mut readings = DateOrder::ALL.into_iter().filter_map(|order| date.in_order(order));
        let [year, month, day] = match self.date_order {
            _ if date.is_plain() => date.parts,
            Some(order) => date.in_order(order).ok_or_else(|| {
                TimeProblem::Row(format!("its date {a:02}/{b:02}/{c:02} is not in the order of the others, or of --date-order"))
            })?,
            None => readings.next().filter(|first| readings.all(|other| other == *first)).ok_or_else(|| {
                let names = DateOrder::ALL.into_iter().zip(["dmy", "mdy", "ymd"]);
                let flags: Vec<_> = names.filter(|(order, _)| date.in_order(*order).is_some()).map(|(_, name)| name).collect();
                TimeProblem::File(format!(
                    "its dates, such as {a:02}/{b:02}/{c:02}, do not show which number is the day. Give --date-order {}",
                    flags.join(" or --date-order ")
                ))
            })?,
        };
        // A leap second at the day's end belongs to its last minute.
        let minute_of_day = minute_of_day.min(24 * 60 - 1);
        let text = format!("{year:04}-{month:02}-{day:02} {:02}:{:02}", minute_of_day / 60, minute_of_day % 60);
        self.has_unclear_zone |= zone == Zone::Unclear;
        let parsed = match zone {
            Zone::MinutesFromUtc(minutes) => {
                parse_stamp(&format!("{text}:00Z")).map(|at| at - i64::from(minutes) * MINUTE_MS)
            }
            _ => parse_stamp(&text),
        };
        match parsed {
            Ok(at) => Ok(RowTime::exact(at)),
            Err(TimeError::Ambiguous { earlier, later, .. }) => {
                Ok(RowTime { repeated_after_ms: Some(later - earlier), ..RowTime::exact(earlier) })
            }
            Err(TimeError::Skipped(_)) => Err(TimeProblem::File(format!(
                "{text} did not exist in the zone {}, so the log is from another; set TZ to that zone",
                local_zone_name()
            ))),
            Err(_) => Err(TimeProblem::Row(format!("its date would be {}, which is not a date", quoted(&text)))),
        }
    }
}
