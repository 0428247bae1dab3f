//! When a series first reached its maximum. PromQL has no function for that, so each round narrows it down.

use gpulore_model::{ReadError, Timestamp, Window};

use crate::transport::{Api, Selector};

/// The most peaks that are timed in one read, each being a term of its own.
const MAX_PEAKS: usize = 512;
/// Into how many parts a round cuts the time that is left. Two rounds bring a day down to 15 s.
const PARTS: i64 = 80;

pub struct Peak<'a> {
    /// The term for the highest value in a length of time that ends an offset before the time of evaluation.
    pub highest: Box<dyn Fn(i64, i64) -> String + 'a>,
    /// In the term's unit.
    pub height: f64,
    pub not_before: Timestamp,
}

impl Peak<'_> {
    /// Of one subject's or one process's series.
    pub fn of(selector: Selector, height: f64, not_before: Timestamp) -> Self {
        let highest =
            move |length_ms, offset_ms| format!("max(max_over_time({}))", selector.range(length_ms, offset_ms));
        Self { highest: Box::new(highest), height, not_before }
    }
}

/// The start of the first step in which each peak was reached, with the tag that came with it.
pub fn first_times(
    api: &Api,
    mut peaks: Vec<(usize, Peak)>,
    stamps: Window,
    step_ms: i64,
) -> Result<Vec<(usize, Timestamp)>, ReadError> {
    if peaks.len() > MAX_PEAKS {
        api.note(format!("Only the first {MAX_PEAKS} peaks have a time; ask about fewer to see the others'."));
        peaks.truncate(MAX_PEAKS);
    }
    let start = stamps.start.floor(step_ms);
    let mut open: Vec<_> = peaks.into_iter().map(|(tag, peak)| (tag, peak, start)).collect();
    let mut length_ms = stamps.end.ceil(step_ms) - start;
    while length_ms > step_ms
        && let Some(latest) = open.iter().map(|&(_, _, start)| start).max()
    {
        let part_ms = Timestamp((length_ms + PARTS - 1) / PARTS).ceil(step_ms).0;
        let count = (length_ms + part_ms - 1) / part_ms;
        // Offsets line the series up, so that one range serves them all. A query frontend moves a range whose times
        // are not multiples of its step, and backends cut or alter one that reaches into the future.
        let origin = latest.min(api.now - count * part_ms).floor(part_ms);
        let terms: Vec<String> = open.iter().map(|(_, peak, start)| (peak.highest)(part_ms, origin - *start)).collect();
        let answers = api.range(&terms, origin + part_ms, part_ms, count)?;
        let narrowed = open.into_iter().zip(answers).filter_map(|((tag, peak, start), rows)| {
            let reached = rows.iter().flat_map(|row| row.points()).filter(|&(_, value)| value >= peak.height);
            let end = reached.map(|(at, _)| at).min()?;
            Some((tag, peak, start + (end - origin - part_ms)))
        });
        (open, length_ms) = (narrowed.collect(), part_ms);
    }
    Ok(open.into_iter().map(|(tag, peak, start)| (tag, start.max(peak.not_before))).collect())
}
