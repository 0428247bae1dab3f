//! Local times as people say them: `03:12`, `3am`, `yesterday 22:00`, `monday at noon`.

use chrono::{Datelike, Days, NaiveDate, NaiveDateTime, NaiveTime, Weekday};

/// `text` is in lower case. Without a date it is the latest such time, and without a time the start of the day.
pub(super) fn parse(text: &str, now: NaiveDateTime) -> Option<NaiveDateTime> {
    let mut words: Vec<&str> = text.split([' ', ',']).filter(|word| !["", "at", "last"].contains(word)).collect();
    let day = words.iter().enumerate().find_map(|(place, word)| Some((place, day(word, now.date())?)));
    let Some((place, (date, days_apart))) = day else {
        return Some(latest(now.date().and_time(time_of_day(&words.concat())?), 1, now));
    };
    words.remove(place);
    let time = if words.is_empty() { NaiveTime::MIN } else { time_of_day(&words.concat())? };
    Some(latest(date.and_time(time), days_apart, now))
}

/// `at`, or the one before it if it is yet to come and repeats.
fn latest(at: NaiveDateTime, days_apart: u64, now: NaiveDateTime) -> NaiveDateTime {
    if at > now { at.checked_sub_days(Days::new(days_apart)).unwrap_or(at) } else { at }
}

/// The date, and after how many days the word means it again: 0 for never.
fn day(word: &str, today: NaiveDate) -> Option<(NaiveDate, u64)> {
    let days_ago = |days: u32| today.checked_sub_days(Days::new(days.into()));
    match (word, word.parse::<Weekday>()) {
        ("today", _) => Some((today, 0)),
        ("yesterday", _) => Some((days_ago(1)?, 0)),
        (_, Ok(weekday)) => Some((days_ago(today.weekday().days_since(weekday))?, 7)),
        _ => Some((NaiveDate::parse_from_str(word, "%Y-%m-%d").ok()?, 0)),
    }
}

fn time_of_day(text: &str) -> Option<NaiveTime> {
    let text = match text {
        "noon" => "12:00".into(),
        "midnight" => "00:00".into(),
        _ if text.contains(':') => text.into(),
        // chrono wants the minutes.
        _ => text.replace("am", ":00am").replace("pm", ":00pm"),
    };
    let forms = ["%H:%M:%S%.f", "%H:%M", "%I:%M%P", "%I:%M:%S%P"];
    forms.iter().find_map(|form| NaiveTime::parse_from_str(&text, form).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On Wednesday, 4 March 2026, at 10:30.
    fn read(text: &str) -> Option<String> {
        parse(text, "2026-03-04T10:30:00".parse().unwrap()).map(|at| at.to_string())
    }

    #[test]
    fn a_spoken_time_is_the_latest_such_unless_its_day_is_given() {
        for (text, meaning) in [
            ("3am", "2026-03-04 03:00:00"),
            ("3 pm", "2026-03-03 15:00:00"),
            ("12am", "2026-03-04 00:00:00"),
            ("10:45pm", "2026-03-03 22:45:00"),
            ("noon", "2026-03-03 12:00:00"),
            ("today", "2026-03-04 00:00:00"),
            ("today 11:00", "2026-03-04 11:00:00"),
            ("yesterday", "2026-03-03 00:00:00"),
            ("yesterday 22:00", "2026-03-03 22:00:00"),
            ("3am yesterday", "2026-03-03 03:00:00"),
            ("monday at 9am", "2026-03-02 09:00:00"),
            ("wed 11:00", "2026-02-25 11:00:00"),
            ("2026-03-01 3pm", "2026-03-01 15:00:00"),
        ] {
            assert_eq!(read(text).as_deref(), Some(meaning), "{text}");
        }
    }

    #[test]
    fn what_could_mean_several_times_is_none() {
        for text in ["", "at", "3", "13pm", "yesterday 3", "today yesterday", "last night", "2026-03-01 14:05 +01:00"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
