//! A time as it is written in a log, before a zone, a date order or a start has been applied to it.
//!
//! There are too many spellings to list, so the text is cut into numbers and words. The numbers joined by colons are
//! the time of day, and the rest is the date.

use gpulore_model::Timestamp;
use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
use smallvec::SmallVec;

use crate::calendar::Words;
use crate::options::DateOrder;

const MAX_TEXT_BYTES: usize = 120;
/// How many words a line may have beside its time, as in `Checked at: ...`.
const MAX_LABEL_WORDS: usize = 3;
/// A year of two digits is taken to be no earlier than this one, in which nvidia-smi learnt to write CSV.
const FIRST_SHORT_YEAR: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stamp {
    Unix {
        at: Timestamp,
        resolution_ms: i64,
    },
    Dated(Date, Clock),
    TimeOfDay(Clock),
    /// Since the log began.
    Elapsed {
        ms: i64,
        resolution_ms: i64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Date {
    /// As they are written.
    pub parts: [u16; 3],
    /// For each order, whether it gives a date.
    may_be: [bool; 3],
    /// Whether it is like `01.02.2026`, as people write who put the day first.
    pub has_dots: bool,
}

impl Date {
    /// The year, the month and the day.
    pub fn in_order(self, order: DateOrder) -> Option<[u16; 3]> {
        let [a, b, c] = self.parts;
        let [year, month, day] = match order {
            DateOrder::DayFirst => [c, b, a],
            DateOrder::MonthFirst => [c, a, b],
            DateOrder::YearFirst => [a, b, c],
        };
        let is_possible = self.may_be[order as usize] && (1..=12).contains(&month) && (1..=31).contains(&day);
        is_possible.then_some([if year < 100 { 2000 + year } else { year }, month, day])
    }

    /// Whether it begins with its year, whatever the other dates of its file do.
    pub fn is_plain(self) -> bool {
        self.may_be == [false, false, true] && self.parts[0] >= 100
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clock {
    pub ms_of_day: i64,
    /// The step of its last digit, such as 1000 where it has whole seconds.
    pub resolution_ms: i64,
    pub zone: Zone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Local,
    /// It has a name that does not say which zone it is.
    Unclear,
    MinutesFromUtc(i32),
}

/// A cell that holds a time and nothing else.
pub fn parse(text: &str) -> Option<Stamp> {
    usual_form(text.as_bytes()).or_else(|| unix(text)).or_else(|| any_form(text, 0))
}

/// A line with a date and a time, such as `date` writes, which may have a short label or a frame.
pub fn of_line(line: &str) -> Option<Stamp> {
    let text = line.trim_matches(|c: char| !c.is_alphanumeric());
    let stamp = unix(text).or_else(|| any_form(text, MAX_LABEL_WORDS))?;
    matches!(stamp, Stamp::Unix { .. } | Stamp::Dated(_, Clock { resolution_ms: ..DAY_MS, .. })).then_some(stamp)
}

/// Finds the lines that date the rows below them. Windows' `date /t` and `time /t` take a line each, and some scripts
/// print only the time.
#[derive(Default)]
pub struct DateLines {
    day: Option<Date>,
}

impl DateLines {
    /// A line with a date alone is kept for the next time.
    pub fn see(&mut self, line: &str) -> Option<Stamp> {
        if let Some(stamp) = of_line(line) {
            return Some(stamp);
        }
        let text = line.trim_matches(|c: char| !c.is_alphanumeric());
        // A label must say that it is the time, and not one that is left or has passed.
        let text = ["Time:", "time:", "Timestamp:"].iter().find_map(|label| text.strip_prefix(label)).unwrap_or(text);
        let may_be_a_row = text.contains([',', ';', '\t', '|']);
        match any_form(text, usize::from(!may_be_a_row && !text.contains(':')))? {
            Stamp::Dated(day, _) if !may_be_a_row || text.contains(char::is_alphabetic) => {
                self.day = Some(day);
                None
            }
            Stamp::TimeOfDay(clock) => {
                Some(self.day.take().map_or(Stamp::TimeOfDay(clock), |day| Stamp::Dated(day, clock)))
            }
            _ => None,
        }
    }
}

/// `2026/03/01 14:05:09.123`, or without the fraction. Most rows of most logs have this form.
fn usual_form(text: &[u8]) -> Option<Stamp> {
    let number = |from: usize, to: usize| {
        text[from..to]
            .iter()
            .try_fold(0, |number, byte| byte.is_ascii_digit().then(|| number * 10 + u32::from(byte - b'0')))
    };
    let (ms, resolution_ms) = match text.len() {
        19 => (0, SECOND_MS),
        23 if text[19] == b'.' => (number(20, 23)?, 1),
        _ => return None,
    };
    if !matches!((text[4], text[7], text[10], text[13], text[16]), (b'/' | b'-', b'/' | b'-', b' ' | b'T', b':', b':'))
    {
        return None;
    }
    let parts = [number(0, 4)? as u16, number(5, 7)? as u16, number(8, 10)? as u16];
    let date = Date { parts, may_be: [false, false, true], has_dots: false };
    let ms_of_day = ms_of_day(number(11, 13)?.into(), number(14, 16)?.into(), number(17, 19)?.into())? + i64::from(ms);
    Some(Stamp::Dated(date, Clock { ms_of_day, resolution_ms, zone: Zone::Local }))
}

fn ms_of_day(hour: u64, minute: u64, second: u64) -> Option<i64> {
    (hour < 24 && minute < 60 && second <= 60)
        .then(|| hour as i64 * HOUR_MS + minute as i64 * MINUTE_MS + second as i64 * SECOND_MS)
}

/// Seconds, milliseconds, microseconds or nanoseconds since 1970, which differ in their number of digits.
fn unix(text: &str) -> Option<Stamp> {
    // NumPy writes all its digits. A spreadsheet keeps six, which is no time any more.
    if let Some((mantissa, "09" | "9" | "12" | "15" | "18")) = text.split_once("e+").or(text.split_once("E+")) {
        let plain = format!("{:.4}", text.replace(',', ".").parse::<f64>().ok()?);
        return unix(&plain).filter(|_| mantissa.len() > 10);
    }
    let (whole, fraction) = text.split_once(['.', ',']).unwrap_or((text, ""));
    if !matches!(whole.len(), 10 | 13 | 16 | 19)
        || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
    {
        return None;
    }
    let digits = whole.bytes().chain(fraction.bytes()).chain([b'0'; 4]).take(14);
    let tenths_of_ms = digits.fold(0, |number, digit| number * 10 + i64::from(digit - b'0'));
    let resolution_ms = if whole.len() == 10 && fraction.is_empty() { SECOND_MS } else { 1 };
    Some(Stamp::Unix { at: Timestamp((tenths_of_ms + 5) / 10), resolution_ms })
}

#[derive(Clone, Copy)]
struct Number {
    value: u64,
    digits: usize,
    /// The character in front of it.
    after: char,
}

fn any_form(text: &str, most_other_words: usize) -> Option<Stamp> {
    if text.len() > MAX_TEXT_BYTES {
        return None;
    }
    let mut numbers = SmallVec::<[Number; 12]>::new();
    let mut start = 0;
    for run in text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            numbers.push(Number {
                value: text[start..start + run.len()].parse().ok()?,
                digits: run.len(),
                after: text[..start].chars().next_back().unwrap_or(' '),
            });
        }
        start += run.len();
    }
    if numbers.is_empty() {
        return None;
    }
    let words = Words::of(text);
    // Beside a month's name, another word is most likely the weekday in another language.
    if words.others > most_other_words.max(words.month.is_some().into()) {
        return None;
    }
    split_compact(&mut numbers);
    let clock = take_clock(&mut numbers, &words)?;
    if numbers.is_empty() && words.month.is_none() {
        return clock.map(Stamp::TimeOfDay);
    }
    let midnight = Clock { ms_of_day: 0, resolution_ms: DAY_MS, zone: words.zone };
    Some(Stamp::Dated(date(&numbers, words.month)?, clock.unwrap_or(midnight)))
}

/// Puts `20260301`, `20260301_140509` and `2026-03-01_14-05-09` into the usual parts.
fn split_compact(numbers: &mut SmallVec<[Number; 12]>) {
    let part = |value, digits, after| Number { value, digits, after };
    if let Some(&Number { value, digits: 14, .. }) = numbers.first() {
        numbers[0] = part(value / 1_000_000, 8, ' ');
        numbers.insert(1, part(value % 1_000_000, 6, ' '));
    }
    if let Some(&Number { value, digits: 8, .. }) = numbers.first() {
        numbers[0] = part(value / 10_000, 4, ' ');
        numbers.insert_from_slice(1, &[part(value / 100 % 100, 2, '-'), part(value % 100, 2, '-')]);
    }
    if numbers.iter().any(|number| number.after == ':') || numbers.first().is_none_or(|year| year.digits != 4) {
        return;
    }
    if let Some(&Number { value, digits: 6, .. }) = numbers.get(3) {
        numbers[3] = part(value / 10_000, 2, ' ');
        numbers.insert_from_slice(4, &[part(value / 100 % 100, 2, ':'), part(value % 100, 2, ':')]);
    } else if numbers.len() >= 6 && numbers[4..6].iter().all(|number| matches!(number.after, '-' | '_' | '.')) {
        numbers[4].after = ':';
        numbers[5].after = ':';
    }
}

/// Takes the time of day and its offset out of `numbers`. The outer `None` is a time that cannot be.
fn take_clock(numbers: &mut SmallVec<[Number; 12]>, words: &Words) -> Option<Option<Clock>> {
    let Some(start) = numbers.windows(2).position(|pair| pair[0].digits <= 2 && pair[1].after == ':') else {
        return Some(None);
    };
    let mut end = start + 2;
    let mut next = |marks: &[char]| {
        let number = numbers.get(end).filter(|number| marks.contains(&number.after)).copied();
        end += usize::from(number.is_some());
        number
    };
    let second = next(&[':']);
    let fraction = next(&['.', ',', ':']);
    let offset = next(&['+', '-']);
    let offset_minutes = offset.and_then(|_| next(&[':'])).map_or(0, |minutes| minutes.value);
    // A spreadsheet shows minutes, seconds and tenths like this, having dropped the rest.
    if second.is_none() && fraction.is_some() {
        return None;
    }
    let hour = match words.is_afternoon {
        Some(is_afternoon) if numbers[start].value <= 12 => {
            numbers[start].value % 12 + if is_afternoon { 12 } else { 0 }
        }
        _ => numbers[start].value,
    };
    let fraction_ms =
        fraction.map_or(0, |Number { value, digits, .. }| (value as f64 * 1e3 / 10_f64.powi(digits as i32)) as i64);
    let zone = match offset {
        Some(Number { value, digits, after }) => {
            let minutes =
                if digits > 2 { value / 100 * 60 + value % 100 } else { (value * 60).saturating_add(offset_minutes) };
            let minutes = i32::try_from(minutes).ok().filter(|minutes| *minutes <= 14 * 60)?;
            Zone::MinutesFromUtc(if after == '-' { -minutes } else { minutes })
        }
        None => words.zone,
    };
    let resolution_ms = match (second, fraction) {
        (_, Some(_)) => 1,
        (Some(_), _) => SECOND_MS,
        _ => MINUTE_MS,
    };
    let ms_of_day = ms_of_day(hour, numbers[start + 1].value, second.map_or(0, |second| second.value))? + fraction_ms;
    numbers.drain(start..end);
    Some(Some(Clock { ms_of_day, resolution_ms, zone }))
}

fn date(numbers: &[Number], named_month: Option<u32>) -> Option<Date> {
    let (parts, orders): ([u64; 3], &[DateOrder]) = match (numbers, named_month) {
        ([year @ Number { digits: 4, .. }, day], Some(month))
        | ([day, year @ Number { digits: 2 | 4, .. }], Some(month)) => (
            [if year.digits == 2 { 2000 + year.value } else { year.value }, month.into(), day.value],
            &[DateOrder::YearFirst],
        ),
        ([a, b, c], None) => {
            let is_year =
                |number: &Number| number.digits == 4 || number.digits == 2 && number.value >= FIRST_SHORT_YEAR;
            let orders: &[DateOrder] = match (is_year(a), is_year(c)) {
                _ if a.digits == 4 => &[DateOrder::YearFirst],
                (true, true) if c.digits == 2 => &DateOrder::ALL,
                (_, true) => &[DateOrder::DayFirst, DateOrder::MonthFirst],
                (true, false) => &[DateOrder::YearFirst],
                (false, false) => return None,
            };
            ([a.value, b.value, c.value], orders)
        }
        _ => return None,
    };
    let mut date = Date {
        parts: parts.map(|part| part.min(u16::MAX.into()) as u16),
        may_be: DateOrder::ALL.map(|order| orders.contains(&order)),
        has_dots: numbers[1].after == '.',
    };
    date.may_be = DateOrder::ALL.map(|order| date.in_order(order).is_some());
    date.may_be.contains(&true).then_some(date)
}

/// A time since the start, such as `0:00:05.25`, `26:00:05`, `00:05` or `1 day, 2:00:05`.
pub fn duration_ms(text: &str) -> Option<i64> {
    let (days, clock) = match text.split_once(" day") {
        Some((days, rest)) => (days.parse::<u16>().ok()?, rest.trim_start_matches(['s', ',', ' '])),
        None => (0, text),
    };
    let (larger, seconds) = clock.rsplit_once(':')?;
    let (hours, minutes) = larger.split_once(':').unwrap_or(("0", larger));
    let seconds: f64 = seconds.replace(',', ".").parse().ok().filter(|seconds| (0.0..=60.0).contains(seconds))?;
    let whole = |text: &str| text.parse::<u16>().ok().map(i64::from);
    Some(
        i64::from(days) * DAY_MS
            + whole(hours)? * HOUR_MS
            + whole(minutes)? * MINUTE_MS
            + (seconds * 1e3).round() as i64,
    )
}
