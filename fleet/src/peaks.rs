//! When a series first reached its maximum. PromQL has no function for that, so each round narrows it down.

use gpulore_model::{ReadError, Timestamp, Window};

use crate::transport::{Api, Selector};

/// The most peaks that are timed in one read, each being a term of its own.
const MAX_PEAKS: usize = 512;
/// Into how many parts a round cuts the time that is left. Two rounds bring a day down to 15 s.
const PARTS: i64 = 80;

pub struct Peak {
    /// One subject's or one process's series.
    pub selector: Selector,
    /// As exported.
    pub height: f64,
    pub not_before: Timestamp,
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
        // Offsets line the series up, so that one range serves them all.
        let term = |(_, peak, start): &(_, Peak, Timestamp)| {
            format!("max(max_over_time({}))", peak.selector.range(part_ms, latest - *start))
        };
        let terms: Vec<String> = open.iter().map(term).collect();
        let answers = api.range(&terms, latest + part_ms, part_ms, (length_ms + part_ms - 1) / part_ms)?;
        let narrowed = open.into_iter().zip(answers).filter_map(|((tag, peak, start), rows)| {
            let reached = rows.iter().flat_map(|row| row.points()).filter(|&(_, value)| value >= peak.height);
            let end = reached.map(|(at, _)| at).min()?;
            Some((tag, peak, start + (end - latest - part_ms)))
        });
        (open, length_ms) = (narrowed.collect(), part_ms);
    }
    Ok(open.into_iter().map(|(tag, peak, start)| (tag, start.max(peak.not_before))).collect())
}
