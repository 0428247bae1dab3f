//! Instants, windows and the ways that people write them. The only module that knows chrono.

mod calendar;
mod spoken;

use std::fmt;
use std::ops::{Add, Sub};

use chrono::{DateTime, Local, MappedLocalTime, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat, TimeZone};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::text::quoted;

pub use calendar::Calendar;

pub const SECOND_MS: i64 = 1000;
pub const MINUTE_MS: i64 = 60 * SECOND_MS;
pub const HOUR_MS: i64 = 60 * MINUTE_MS;
pub const DAY_MS: i64 = 24 * HOUR_MS;
/// The longest duration that is accepted anywhere: 200 years.
const MAX_DURATION_MS: i64 = 200 * 366 * DAY_MS;

/// Milliseconds since the Unix epoch. RFC 3339 in JSON, a number in binary formats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub const EPOCH: Self = Self(0);
    /// The start of 2170. Later times are typing errors, and refusing them keeps all arithmetic in range.
    pub const MAX: Self = Self(6_311_433_600_000);

    /// The latest multiple of `step_ms` that is not after this instant.
    pub fn floor(self, step_ms: i64) -> Self {
        Self(self.0 - self.0.rem_euclid(step_ms.max(1)))
    }

    /// The earliest multiple of `step_ms` that is not before this instant.
    pub fn ceil(self, step_ms: i64) -> Self {
        (self + (step_ms.max(1) - 1)).floor(step_ms)
    }

    /// `2026-03-01 14:05:09` in this process's zone, for people.
    pub fn to_local(self) -> String {
        self.utc().with_timezone(&Local).format("%Y-%m-%d %H:%M:%S").to_string()
    }

    fn utc(self) -> DateTime<chrono::Utc> {
        DateTime::from_timestamp_millis(self.0).unwrap_or_default()
    }
}

impl Add<i64> for Timestamp {
    type Output = Self;
    fn add(self, ms: i64) -> Self {
        Self(self.0.saturating_add(ms))
    }
}

impl Sub<i64> for Timestamp {
    type Output = Self;
    fn sub(self, ms: i64) -> Self {
        Self(self.0.saturating_sub(ms))
    }
}

impl Sub for Timestamp {
    /// Milliseconds.
    type Output = i64;
    fn sub(self, earlier: Self) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.utc().to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_i64(self.0) }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            parse_stamp(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
        } else {
            i64::deserialize(deserializer).map(Self)
        }
    }
}

impl schemars::JsonSchema for Timestamp {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Timestamp".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "string"})
    }
}

/// From `start` up to, but not at, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Window {
    pub const ALL: Self = Self { start: Timestamp::EPOCH, end: Timestamp::MAX };

    pub fn new(start: Timestamp, end: Timestamp) -> Self {
        Self { start, end }
    }

    pub fn length_ms(self) -> i64 {
        (self.end - self.start).max(0)
    }

    pub fn contains(self, at: Timestamp) -> bool {
        self.start <= at && at < self.end
    }

    /// The part that both hold, if there is one.
    pub fn intersect(self, other: Self) -> Option<Self> {
        let both = Self::new(self.start.max(other.start), self.end.min(other.end));
        (both.start < both.end).then_some(both)
    }

    /// The smallest window that holds both.
    pub fn union(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }
}

/// A window cut at the multiples of `step_ms`. The window's ends may cut the first and last step short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Steps {
    pub window: Window,
    pub step_ms: i64,
}

impl Steps {
    /// About `points` steps of a round length, no shorter than `shortest_ms`.
    pub fn round(window: Window, points: usize, shortest_ms: i64) -> Self {
        const ROUND_MS: [i64; 9] = [1, 2, 5, 10, 20, 50, 100, 200, 500];
        const ROUND_SECONDS: [i64; 17] =
            [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200];
        let wanted_ms = (window.length_ms() as u64).div_ceil(points.max(1) as u64) as i64;
        let wanted_ms = wanted_ms.max(shortest_ms);
        let mut round = ROUND_MS.into_iter().chain(ROUND_SECONDS.map(|seconds| seconds * SECOND_MS));
        Self { window, step_ms: round.find(|&ms| ms >= wanted_ms).unwrap_or(Timestamp(wanted_ms).ceil(DAY_MS).0) }
    }

    pub fn first(self) -> Timestamp {
        self.window.start.floor(self.step_ms)
    }

    pub fn count(self) -> usize {
        if self.window.length_ms() == 0 { 0 } else { self.index_of(self.window.end - 1) + 1 }
    }

    /// The step that holds `at`, which must be in the window.
    pub fn index_of(self, at: Timestamp) -> usize {
        ((at - self.first()).max(0) / self.step_ms.max(1)) as usize
    }

    /// The part of step `index` that is inside the window.
    pub fn span(self, index: usize) -> Window {
        let start = self.first() + index as i64 * self.step_ms;
        Window::new(start.max(self.window.start), (start + self.step_ms).min(self.window.end))
    }
}

/// How long a sample stands for: up to the next one, unless that is more than two intervals away or absent.
pub fn stands_for_ms(at: Timestamp, next: Option<Timestamp>, interval_ms: i64) -> i64 {
    next.map(|next| next - at).filter(|&apart_ms| apart_ms <= 2 * interval_ms).unwrap_or(interval_ms)
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TimeError {
    #[error("{0} is not a duration; write it like 90s, 2h30m or 7d, up to 200 years")]
    Duration(String),
    #[error(
        "{0} is not a time; write RFC 3339, Unix seconds or milliseconds, now, now-2h, 2h ago, \
         2026-03-01 14:05, 2026-03-01, 03:12, 3am or yesterday 22:00"
    )]
    Time(String),
    #[error("{0} is not between the years 1970 and 2169")]
    OutOfRange(String),
    #[error("{text} is ambiguous: the clocks were set back, so it is both {earlier} and {later}; give one of those")]
    Ambiguous { text: String, earlier: Timestamp, later: Timestamp },
    #[error("{0} did not exist in the local zone, since the clocks were set forward; give an offset or a UTC time")]
    Skipped(String),
}

/// Milliseconds of `90s`, `2h30m`, `1.5h`, `7 days` and the like.
pub fn parse_duration_ms(text: &str) -> Result<i64, TimeError> {
    // humantime reads a capital M as months, which nobody means by `5M`.
    let duration = humantime::parse_duration(&text.trim().to_lowercase()).ok();
    let ms = duration.and_then(|duration| i64::try_from(duration.as_millis()).ok());
    ms.filter(|&ms| ms <= MAX_DURATION_MS).ok_or_else(|| TimeError::Duration(quoted(text)))
}

/// The two largest units of a duration: `2h 5m`, `30d`, `250ms`.
pub fn format_duration_ms(ms: i64) -> String {
    let units = [(DAY_MS, "d"), (HOUR_MS, "h"), (MINUTE_MS, "m"), (SECOND_MS, "s"), (1, "ms"), (i64::MAX, "")];
    let largest = units.iter().position(|&(size, _)| ms >= size).unwrap_or(4);
    let ((major_ms, major), (minor_ms, minor)) = (units[largest], units[largest + 1]);
    match ms % major_ms / minor_ms {
        0 => format!("{}{major}", ms / major_ms),
        rest => format!("{}{major} {rest}{minor}", ms / major_ms),
    }
}

/// A time as a user gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParsedTime {
    pub at: Timestamp,
    /// Whether it was read in this process's zone.
    pub local: bool,
}

/// Reads any form of time that a question takes.
pub fn parse_time(text: &str, now: Timestamp) -> Result<ParsedTime, TimeError> {
    let lower = text.trim().to_lowercase();
    let before_now = lower.strip_suffix("ago").or(lower.strip_prefix("now").unwrap_or(&lower).trim().strip_prefix('-'));
    let parsed = if lower == "now" {
        ParsedTime { at: now, local: false }
    } else if let Some(duration) = before_now {
        let ms = parse_duration_ms(duration).map_err(|_| TimeError::Time(quoted(text)))?;
        ParsedTime { at: now - ms, local: false }
    } else if let Some(local) = spoken::parse(&lower, now.utc().with_timezone(&Local).naive_local()) {
        ParsedTime { at: resolve_local(local, text)?, local: true }
    } else {
        parse_absolute(text)?
    };
    in_range(parsed.at, text).map(|_| parsed)
}

/// Reads a log's timestamp: `nvidia-smi`'s `2026/03/01 14:05:09.123`, or any other absolute form.
pub fn parse_stamp(text: &str) -> Result<Timestamp, TimeError> {
    in_range(parse_absolute(text)?.at, text)
}

fn parse_absolute(original: &str) -> Result<ParsedTime, TimeError> {
    const LOCAL_FORMS: [&str; 6] = [
        "%Y/%m/%d %H:%M:%S%.f",
        "%Y-%m-%d %H:%M:%S%.f",
        "%Y-%m-%dT%H:%M:%S%.f",
        "%Y-%m-%d %H:%M",
        "%Y-%m-%dT%H:%M",
        "%Y/%m/%d %H:%M",
    ];
    let text = original.trim();
    let midnight = || NaiveDate::parse_from_str(text, "%Y-%m-%d").ok().map(|date| date.and_time(NaiveTime::MIN));
    if let Some(naive) =
        LOCAL_FORMS.iter().find_map(|form| NaiveDateTime::parse_from_str(text, form).ok()).or_else(midnight)
    {
        return Ok(ParsedTime { at: resolve_local(naive, original)?, local: true });
    }
    let at = parse_with_offset(text).or_else(|| parse_unix(text)).ok_or_else(|| TimeError::Time(quoted(original)))?;
    Ok(ParsedTime { at, local: false })
}

fn parse_with_offset(text: &str) -> Option<Timestamp> {
    let parse = |text: &str| {
        let without_seconds =
            || ["%Y-%m-%dT%H:%M%#z", "%Y-%m-%d %H:%M%#z"].map(|form| DateTime::parse_from_str(text, form));
        text.parse::<DateTime<chrono::FixedOffset>>().ok().or_else(|| without_seconds().into_iter().flatten().next())
    };
    // An address turns an offset's unescaped `+` into a space.
    let plus_restored = || text.rsplit_once(' ').and_then(|(time, offset)| parse(&format!("{time}+{offset}")));
    parse(text).or_else(plus_restored).map(|at| Timestamp(at.timestamp_millis()))
}

fn parse_unix(text: &str) -> Option<Timestamp> {
    // As seconds this would be the year 5138, and as milliseconds it is 1973.
    const MILLISECONDS_FROM: f64 = 1e11;
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
    Some(Timestamp(if number < MILLISECONDS_FROM { number * 1000.0 } else { number }.round() as i64))
}

fn resolve_local(naive: NaiveDateTime, text: &str) -> Result<Timestamp, TimeError> {
    match Local.from_local_datetime(&naive).map(|at| Timestamp(at.timestamp_millis())) {
        MappedLocalTime::Single(at) => Ok(at),
        MappedLocalTime::Ambiguous(a, b) => {
            Err(TimeError::Ambiguous { text: quoted(text), earlier: a.min(b), later: a.max(b) })
        }
        MappedLocalTime::None => Err(TimeError::Skipped(quoted(text))),
    }
}

fn in_range(at: Timestamp, text: &str) -> Result<Timestamp, TimeError> {
    if Window::ALL.contains(at) { Ok(at) } else { Err(TimeError::OutOfRange(quoted(text))) }
}

/// The name of this process's zone, such as `Europe/Berlin`.
pub fn local_zone_name() -> String {
    let from_environment = std::env::var("TZ").ok().map(|name| name.trim_start_matches(':').to_owned());
    let named = from_environment.filter(|name| !name.is_empty()).or_else(|| iana_time_zone::get_timezone().ok());
    named.unwrap_or_else(|| format!("UTC{}", Local::now().offset()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARCH_FIRST: Timestamp = Timestamp(1_772_323_200_000);

    #[test]
    fn every_zoneless_form_names_the_same_instant() {
        let now = MARCH_FIRST + 2 * HOUR_MS;
        for text in [
            "2026-03-01T00:00:00Z",
            "2026-03-01t00:00:00z",
            "2026-03-01T01:00:00+01:00",
            "2026-03-01T01:00:00 01:00",
            "2026-03-01T00:00Z",
            "1772323200",
            "1772323200.0",
            "1772323200000",
            "now-2h",
            "now - 120m",
            "-2h",
            " 2 hours ago ",
        ] {
            assert_eq!(parse_time(text, now), Ok(ParsedTime { at: MARCH_FIRST, local: false }), "{text}");
        }
    }

    #[test]
    fn a_time_of_day_is_the_latest_such() {
        let at = parse_time("03:12", MARCH_FIRST).unwrap();
        assert!(at.local && at.at <= MARCH_FIRST && MARCH_FIRST - at.at < DAY_MS);
        assert!(at.at.to_local().ends_with("03:12:00"));
    }

    #[test]
    fn nonsense_and_absurd_times_are_errors() {
        for text in ["", "soon", "1e300", "NaN", "-5", "9999-01-01", "now-9999y", "25:00", "2026-02-30"] {
            assert!(parse_time(text, MARCH_FIRST).is_err(), "{text}");
        }
        assert!(parse_duration_ms("99999999999999999999d").is_err());
    }

    #[test]
    fn steps_are_round_and_begin_at_their_multiples() {
        let steps = Steps::round(Window::new(MARCH_FIRST + 10, MARCH_FIRST + 10 + HOUR_MS), 60, SECOND_MS);
        assert_eq!((steps.step_ms, steps.first(), steps.count()), (MINUTE_MS, MARCH_FIRST, 61));
        assert_eq!((steps.span(0).length_ms(), steps.span(60).length_ms()), (MINUTE_MS - 10, 10));
        assert_eq!(Steps::round(Window::new(MARCH_FIRST, MARCH_FIRST + 400 * DAY_MS), 60, 1).step_ms, 7 * DAY_MS);
    }

    #[test]
    fn durations_print_their_two_largest_units() {
        let printed = [0, 250, 90_000, 30 * DAY_MS, 2 * HOUR_MS + 5 * MINUTE_MS + 7].map(format_duration_ms);
        assert_eq!(printed, ["0ms", "250ms", "1m 30s", "30d", "2h 5m"]);
    }
}
