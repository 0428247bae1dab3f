//! A time as it is written in a log, before a zone, a date order or a start has been applied to it.
//!
//! There are too many spellings to list, so the text is cut into numbers and words. The numbers joined by colons are
//! the time of day, and the rest is the date.

use gpulore_model::Timestamp;
use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
use smallvec::SmallVec;

const MAX_TEXT_BYTES: usize = 120;
/// How many words a line may have beside its time, as in `Checked at: ...`.
const MAX_LABEL_WORDS: usize = 3;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
/// Hours from UTC. Names that mean several zones, such as CST and IST, are left out.
const ZONES: [(i32, &[&str]); 13] = [
    (0, &["z", "utc", "gmt", "wet"]),
    (1, &["cet", "west", "bst"]),
    (2, &["cest", "eet"]),
    (3, &["eest", "msk"]),
    (8, &["hkt", "sgt"]),
    (9, &["jst", "kst"]),
    (10, &["aest"]),
    (11, &["aedt"]),
    (-4, &["edt"]),
    (-5, &["est", "cdt"]),
    (-6, &["mdt"]),
    (-7, &["mst", "pdt"]),
    (-8, &["pst"]),
];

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
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Date {
    pub year: u32,
    pub month: u32,
    pub day: u32,
    /// Whether it is like `01/02/2026`, and has only been taken to begin with the month.
    pub may_be_swapped: bool,
    /// Whether it is like `01.02.2026`, as people write who put the day first.
    pub has_dots: bool,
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
    let date =
        Date { year: number(0, 4)?, month: number(5, 7)?, day: number(8, 10)?, may_be_swapped: false, has_dots: false };
    let ms_of_day = ms_of_day(number(11, 13)?.into(), number(14, 16)?.into(), number(17, 19)?.into())? + i64::from(ms);
    Some(Stamp::Dated(date, Clock { ms_of_day, resolution_ms, zone: Zone::Local }))
}

fn ms_of_day(hour: u64, minute: u64, second: u64) -> Option<i64> {
    (hour < 24 && minute < 60 && second <= 60)
        .then(|| hour as i64 * HOUR_MS + minute as i64 * MINUTE_MS + second as i64 * SECOND_MS)
}

/// Seconds, milliseconds, microseconds or nanoseconds since 1970, which differ in their number of digits.
fn unix(text: &str) -> Option<Stamp> {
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

/// What the words of a time say.
struct Words {
    month: Option<u32>,
    is_afternoon: Option<bool>,
    zone: Zone,
    others: usize,
}

impl Words {
    fn add(&mut self, word: &str) {
        let lower = word.to_ascii_lowercase();
        let abbreviates = |name: &&str| lower.len() >= 3 && name.starts_with(&lower);
        if let Some(month) = MONTHS.iter().position(abbreviates) {
            self.month = Some(month as u32 + 1);
        } else if let Some((hours, _)) = ZONES.iter().find(|(_, names)| names.contains(&lower.as_str())) {
            self.zone = Zone::MinutesFromUtc(hours * 60);
        } else if lower == "am" || lower == "pm" {
            self.is_afternoon = Some(lower == "pm");
        } else if (3..=4).contains(&word.len())
            && word.ends_with('T')
            && word.bytes().all(|b| b.is_ascii_uppercase())
            && word != "SAT"
        {
            self.zone = Zone::Unclear;
        } else if !WEEKDAYS.iter().any(abbreviates) && !["t", "st", "nd", "rd", "th", "at"].contains(&lower.as_str()) {
            self.others += 1;
        }
    }
}

fn any_form(text: &str, most_other_words: usize) -> Option<Stamp> {
    if text.len() > MAX_TEXT_BYTES {
        return None;
    }
    let mut numbers = SmallVec::<[Number; 12]>::new();
    let mut words = Words { month: None, is_afternoon: None, zone: Zone::Local, others: 0 };
    let mut start = 0;
    let kind = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_alphabetic());
    for run in text.as_bytes().chunk_by(|a, b| kind(a) == kind(b)) {
        let part = text.get(start..start + run.len())?;
        if run[0].is_ascii_digit() {
            numbers.push(Number {
                value: part.parse().ok()?,
                digits: run.len(),
                after: text[..start].chars().next_back().unwrap_or(' '),
            });
        } else if run[0].is_ascii_alphabetic() {
            words.add(part);
        }
        start += run.len();
    }
    if words.others > most_other_words {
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
    let (year, month, day, may_be_swapped) = match (numbers, named_month) {
        ([year @ Number { digits: 4, .. }, day], Some(month)) | ([day, year], Some(month)) => {
            (year, month.into(), day.value, false)
        }
        ([year @ Number { digits: 4, .. }, month, day], None) => (year, month.value, day.value, false),
        ([first, second, year], None) if first.value.max(second.value) <= 31 => (year, first.value, second.value, true),
        _ => return None,
    };
    let year = match year.digits {
        2 => 2000 + year.value,
        4 => year.value,
        _ => return None,
    };
    let is_possible = (1..=31).contains(&month.max(day)) && month.min(day) <= 12 && (may_be_swapped || month <= 12);
    let has_dots = may_be_swapped && numbers[1].after == '.';
    is_possible.then_some(Date { year: year as u32, month: month as u32, day: day as u32, may_be_swapped, has_dots })
}
