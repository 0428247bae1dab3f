//! Which of a CSV's columns have its times, and in what form.

use gpulore_model::text::quoted;
use gpulore_model::time::{MINUTE_MS, SECOND_MS};

use super::cells::Scale;
use super::layout::{Column, Layout};
use super::names::{Role, Word};
use super::survey::Seen;
use crate::options::LogOptions;
use crate::stamp;

/// To follow another refusal of a log without times, so that one more try is enough.
pub fn advice_on_times(options: &LogOptions) -> &'static str {
    if options.every_ms.is_some() { "" } else { ". It has no times, so give --start and --every too" }
}

/// Takes the best of the columns that may hold the time, and ignores the others. The error continues "it is a CSV, and".
pub fn settle(layout: &mut Layout, seen: &[Seen], options: &LogOptions) -> Result<(), String> {
    let chosen = choose(&layout.columns, seen, options)?;
    for (position, column) in layout.columns.iter_mut().enumerate() {
        match chosen.iter().find(|(at, _)| *at == position) {
            Some((_, role)) => column.role = *role,
            None if column.role == Role::AnyTime => column.role = Role::Ignored,
            None => {}
        }
    }
    let Some(position) = layout.position(Role::Elapsed) else { return Ok(()) };
    let (unit, ms) = unit_of_elapsed(layout, position, &seen[position])?;
    let column = &mut layout.columns[position];
    column.unit = Some(unit.into());
    column.notation.bare = Scale::times(ms);
    let has_fraction = seen[position].has_fraction || seen[position].highest_ambiguous.is_some();
    layout.elapsed_resolution_ms = if has_fraction { 1 } else { (ms as i64).max(1) };
    Ok(())
}

fn choose(columns: &[Column], seen: &[Seen], options: &LogOptions) -> Result<Vec<(usize, Role)>, String> {
    let named = || (0..columns.len()).filter(|at| columns[*at].role == Role::AnyTime);
    let unnamed = || (0..columns.len()).filter(|at| columns[*at].is_unknown());
    let has_stamps = |at: &usize| seen[*at].mostly(seen[*at].stamps + seen[*at].dates) && seen[*at].stamps > 0;
    let stamp = named().filter(has_stamps).min_by_key(|at| !seen[*at].has_zone);
    let date = named().chain(unnamed()).find(|at| seen[*at].mostly(seen[*at].dates));
    // A clock that begins at midnight reads the same as a time since the start.
    let is_duration = |at: &usize| {
        let begins_at_zero = seen[*at].first.matches(':').count() == 2
            && stamp::duration_ms(&seen[*at].first).is_some_and(|ms| ms < MINUTE_MS);
        seen[*at].mostly(seen[*at].durations)
            && (columns[*at].words.has(Word::Elapsed) || begins_at_zero && date.is_none())
    };
    let has_times_of_day = |at: &usize| seen[*at].mostly(seen[*at].times_of_day) && !is_duration(at);
    let time_of_day = named().chain(unnamed().filter(|_| date.is_some())).find(has_times_of_day);
    let counts_up = |at: &usize| seen[*at].mostly(seen[*at].numbers) && seen[*at].falls == 0;
    // An epoch is also a round of training, and a number without a unit is a guess that --every does better than.
    let may_be_elapsed = |at: &usize| {
        let words = &columns[*at].words;
        !words.has(Word::Epoch) && (words.time_unit().is_some() || options.every_ms.is_none())
    };
    let elapsed = named().find(|at| is_duration(at) || counts_up(at) && may_be_elapsed(at));
    let stamp = stamp.or_else(|| unnamed().find(has_stamps).filter(|_| time_of_day.zip(date).is_none()));
    Ok(match (stamp, date, time_of_day, elapsed) {
        (Some(stamp), ..) => vec![(stamp, Role::Stamp)],
        (_, Some(date), Some(time), _) => vec![(date, Role::Date), (time, Role::TimeOfDay)],
        (_, _, Some(time), _) => vec![(time, Role::TimeOfDay)],
        (.., Some(elapsed)) => vec![(elapsed, Role::Elapsed)],
        (_, Some(date), ..) => vec![(date, Role::Stamp)],
        _ => match named().find(|at| !seen[*at].mostly(seen[*at].numbers)) {
            Some(at) if seen[at].cells == 0 => vec![(at, Role::Stamp)],
            Some(at) if options.every_ms.is_none() => {
                return Err(format!(
                    "{} in its column {} is not a time such as 2026/03/01 14:05:09.123. If that column is of no use, give \
                     --start and --every",
                    quoted(&seen[at].first),
                    columns[at].name
                ));
            }
            _ => Vec::new(),
        },
    })
}

/// With its milliseconds.
fn unit_of_elapsed(layout: &Layout, position: usize, seen: &Seen) -> Result<(&'static str, f64), String> {
    let column = &layout.columns[position];
    let (Some((first, _)), Some((last, _))) = (seen.sample.first(), seen.sample.last()) else {
        return Ok(("h:m:s", SECOND_MS as f64));
    };
    let steps = seen.sample.windows(2).filter(|pair| pair[1].0 > pair[0].0).count().max(1);
    let step = (last - first) / steps as f64;
    let spoilt = |how: &str, remedy: &str| {
        format!("{} in its column {} seems to be {how}. {remedy}", quoted(&seen.first), column.name)
    };
    match column.words.time_unit() {
        _ if *first >= 1e9 && seen.first.contains(['e', 'E']) => Err(spoilt(
            "a Unix time that a spreadsheet has rounded",
            "Import the original, or skip that column with --columns and give --start and --every",
        )),
        Some(unit) => Ok(unit),
        // Days since 1900, from the year 2000 on, which rise far more slowly than seconds would.
        None if (36_526.0..73_000.0).contains(first) && step < 0.05 => Err(spoilt(
            "a spreadsheet's number of a day",
            "Format that column as a date with a time, and save it again",
        )),
        None if step > 90.0 || column.words.has(Word::Unknown) => Err(format!(
            "nothing shows the unit of its column {}. Say which, such as {} or the same with [s] or [us]",
            column.name,
            layout.flag_with(position, "elapsed[ms]")
        )),
        None => Ok(("s", SECOND_MS as f64)),
    }
}
