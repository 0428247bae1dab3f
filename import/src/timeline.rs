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

/// What a file's dates show of the order of their day and month.
#[derive(Clone, Copy, Default)]
pub struct OrderEvidence {
    /// How many dates can only be read with the day first, and how many only with the month first.
    only_possible: [u64; 2],
    /// How often a date follows its predecessor by one day, if read in each way.
    next_day: [u64; 2],
    last: Option<Date>,
}

impl OrderEvidence {
    pub fn see(&mut self, stamp: Stamp) {
        let Stamp::Dated(date @ Date { may_be_swapped: true, month: first, day: second, .. }, _) = stamp else {
            return;
        };
        self.only_possible[0] += u64::from(first > 12);
        self.only_possible[1] += u64::from(second > 12);
        if let Some(last) = self.last.replace(date) {
            self.next_day[0] += u64::from((first, second) == (last.month + 1, last.day));
            self.next_day[1] += u64::from((first, second) == (last.month, last.day + 1));
        }
    }

    /// Whether there were any dates for which it matters.
    pub fn is_needed(&self) -> bool {
        self.last.is_some()
    }

    pub fn order(&self) -> Option<DateOrder> {
        match (self.only_possible, self.next_day) {
            ([(1..), 0], _) | ([0, 0], [(1..), 0]) => Some(DateOrder::DayFirst),
            ([0, (1..)], _) | ([0, 0], [0, (1..)]) => Some(DateOrder::MonthFirst),
            ([0, 0], _) if self.last.is_some_and(|date| date.has_dots) => Some(DateOrder::DayFirst),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct Timeline {
    start: Option<Timestamp>,
    pub date_order: Option<DateOrder>,
    /// The last minute that was looked up in the zone's rules, which are slow to ask.
    last_minute: Option<((Date, i64, Zone), RowTime)>,
    /// For a log that has only times of day: noon of the day that it has reached, and its last time.
    day: Option<(Timestamp, i64)>,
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
            Stamp::Elapsed { ms } => RowTime::exact(self.start("its times count from its own start")? + ms),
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
                let start = self.look_up(date, minute.1, clock.zone)?;
                self.last_minute = Some((minute, start));
                start
            }
        };
        Ok(RowTime { at: start.at + clock.ms_of_day % MINUTE_MS, resolution_ms: clock.resolution_ms, ..start })
    }

    fn look_up(&mut self, date: Date, minute_of_day: i64, zone: Zone) -> Result<RowTime, TimeProblem> {
        let Date { year, month: first, day: second, may_be_swapped, .. } = date;
        let (month, day) = match self.date_order {
            _ if !may_be_swapped || first == second => (first, second),
            Some(DateOrder::MonthFirst) => (first, second),
            Some(DateOrder::DayFirst) => (second, first),
            None => {
                return Err(TimeProblem::File(format!(
                    "its dates, such as {first:02}/{second:02}/{year}, do not show whether the day or the month comes \
                     first. Give --date-order dmy or --date-order mdy"
                )));
            }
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
