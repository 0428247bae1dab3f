//! Where a zone's days, weeks and months begin.
//!
//! A calendar is the zone's offsets from UTC, each with the time from which it holds. So a client can hand its own to a
//! server in another zone, which needs no database of zones for it.

use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Datelike, Days, Local, Months, NaiveDate, NaiveTime};

use super::{DAY_MS, SECOND_MS, Timestamp, Window, local_zone_name};

/// A calendar knows the changes of this many weeks before it was made, and of a year after.
const WEEKS_BACK: i64 = 20 * 53;
const MOST_CHANGES: usize = 200;

/// Stretches of time with their names, in order.
type Parts<'a> = Box<dyn Iterator<Item = (String, Window)> + 'a>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Calendar {
    zone: String,
    /// In order. The first also holds for all earlier times.
    offsets: Vec<(Timestamp, i64)>,
}

impl Calendar {
    /// Of this process's zone.
    pub fn local(now: Timestamp) -> Self {
        let offset_ms =
            |at: Timestamp| i64::from(at.utc().with_timezone(&Local).offset().local_minus_utc()) * SECOND_MS;
        let week = |number: i64| now.floor(DAY_MS) + number * 7 * DAY_MS;
        let mut offsets = vec![(week(-WEEKS_BACK), offset_ms(week(-WEEKS_BACK)))];
        for number in -WEEKS_BACK..53 {
            let mut before = week(number);
            let mut after = week(number + 1);
            let earlier_ms = offset_ms(before);
            if earlier_ms == offset_ms(after) {
                continue;
            }
            while after - before > 1 {
                let middle = before + (after - before) / 2;
                *(if offset_ms(middle) == earlier_ms { &mut before } else { &mut after }) = middle;
            }
            offsets.push((after, offset_ms(after)));
        }
        Self { zone: local_zone_name(), offsets }
    }

    pub fn zone(&self) -> &str {
        &self.zone
    }

    fn offset_ms(&self, at: Timestamp) -> i64 {
        let changes = self.offsets.partition_point(|(since, _)| *since <= at);
        self.offsets.get(changes.saturating_sub(1)).map_or(0, |(_, ms)| *ms)
    }

    fn date_of(&self, at: Timestamp) -> NaiveDate {
        DateTime::from_timestamp_millis((at + self.offset_ms(at)).0).unwrap_or_default().date_naive()
    }

    /// Its first instant, also where the clocks skip or repeat midnight.
    fn start_of(&self, date: NaiveDate) -> Timestamp {
        let in_utc = Timestamp(date.and_time(NaiveTime::MIN).and_utc().timestamp_millis());
        let [one, other] = [-DAY_MS, DAY_MS].map(|ms| in_utc - self.offset_ms(in_utc + ms));
        if self.date_of(one.min(other)) >= date { one.min(other) } else { one.max(other) }
    }

    /// The month that `2026-11`, `this` or `last` names.
    pub fn month(&self, text: &str, now: Timestamp) -> Option<Window> {
        let this = self.date_of(now).with_day(1)?;
        let first = match text.trim().to_lowercase().as_str() {
            "this" | "current" => this,
            "last" | "previous" => this.checked_sub_months(Months::new(1))?,
            text => NaiveDate::parse_from_str(&format!("{}-01", text.replace('/', "-")), "%Y-%m-%d").ok()?,
        };
        let next = first.checked_add_months(Months::new(1)).filter(|_| (1970..2169).contains(&first.year()))?;
        Window::new(self.start_of(first), self.start_of(next)).intersect(Window::ALL)
    }

    /// `window` cut at each midnight, with names such as `2026-03-02`.
    pub fn days(&self, window: Window) -> Parts<'_> {
        self.cut(window, self.date_of(window.start), 1, "%Y-%m-%d")
    }

    /// `window` cut where each Monday begins, with ISO names such as `2026-W10`.
    pub fn weeks(&self, window: Window) -> Parts<'_> {
        let date = self.date_of(window.start);
        self.cut(window, date - Days::new(date.weekday().num_days_from_monday().into()), 7, "%G-W%V")
    }

    fn cut(&self, window: Window, first: NaiveDate, days: u64, form: &'static str) -> Parts<'_> {
        let dates = std::iter::successors(Some(first), move |date| date.checked_add_days(Days::new(days)));
        Box::new(dates.take_while(move |&date| self.start_of(date) < window.end).filter_map(move |date| {
            let whole = Window::new(self.start_of(date), self.start_of(date + Days::new(days)));
            Some((date.format(form).to_string(), whole.intersect(window)?))
        }))
    }
}

/// `SINCE:OFFSET,... ZONE`, in milliseconds and in ASCII.
impl fmt::Display for Calendar {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let changes: Vec<String> = self.offsets.iter().map(|(since, ms)| format!("{}:{ms}", since.0)).collect();
        write!(formatter, "{} {}", changes.join(","), self.zone.escape_default())
    }
}

impl FromStr for Calendar {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let change = |text: &str| {
            let (since, ms) = text.split_once(':')?;
            Some((
                Timestamp(since.parse::<i64>().ok()?.clamp(-Timestamp::MAX.0, Timestamp::MAX.0)),
                ms.parse().ok().filter(|ms| (1 - DAY_MS..DAY_MS).contains(ms))?,
            ))
        };
        let (text, zone) = text.split_once(' ').unwrap_or((text, ""));
        let offsets: Option<Vec<(Timestamp, i64)>> = text.split(',').take(MOST_CHANGES + 1).map(change).collect();
        let is_sound = |offsets: &Vec<(Timestamp, i64)>| {
            offsets.len() <= MOST_CHANGES && offsets.windows(2).all(|pair| pair[1].0 - pair[0].0 > 2 * DAY_MS)
        };
        offsets
            .filter(is_sound)
            .map(|offsets| Self { zone: zone.into(), offsets })
            .ok_or("the caller's calendar cannot be read")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::{HOUR_MS, parse_stamp};

    #[test]
    fn the_days_of_a_month_fill_it_also_where_the_clocks_change() {
        let spring = parse_stamp("2026-03-29T01:00:00Z").unwrap();
        let berlin: Calendar = format!("0:{HOUR_MS},{}:{}", spring.0, 2 * HOUR_MS).parse().unwrap();
        let march = berlin.month(" 2026-3", spring).unwrap();
        assert_eq!([berlin.month("this", spring), berlin.month("Last", march.end)], [Some(march); 2]);
        assert_eq!([march.start, march.end].map(|at| at.to_string()), ["2026-02-28T23:00:00Z", "2026-03-31T22:00:00Z"]);
        let days: Vec<_> = berlin.days(march).collect();
        assert_eq!((days.len(), days[28].0.as_str(), days[28].1.length_ms()), (31, "2026-03-29", 23 * HOUR_MS));
        assert_eq!(days.iter().map(|(_, day)| day.length_ms()).sum::<i64>(), march.length_ms());
        let weeks: Vec<_> = berlin.weeks(march).collect();
        assert_eq!((weeks.len(), weeks[0].0.as_str(), weeks[0].1.length_ms()), (6, "2026-W09", DAY_MS));
        assert!(["2026-13", "2026", "March", "99999-01"].iter().all(|text| berlin.month(text, spring).is_none()));
    }

    #[test]
    fn the_local_calendar_travels_as_text() {
        let local = Calendar::local(parse_stamp("2026-03-01T00:00:00Z").unwrap());
        assert_eq!(local.to_string().parse(), Ok(local));
        assert!("0:999999999".parse::<Calendar>().is_err());
    }
}
