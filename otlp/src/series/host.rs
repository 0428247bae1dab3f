//! The machine's own metrics. Their points have the host's attributes, and no GPU's.

use gpulore_model::{Detail, Metric, ReadError, SeriesReader, SeriesRef, Steps, Subject, Timestamp, Window};

use super::gpus::{add_steps, add_value};
use super::point::{Attributes, Points};
use crate::Sources;

fn series(sources: &Sources) -> Vec<SeriesRef> {
    SeriesRef::all([Subject::Host((*sources.host_name).into())], Metric::OF_HOSTS)
}

pub fn add_stored_host(
    points: &mut Points,
    reader: &dyn SeriesReader,
    sources: &Sources,
    steps: Steps,
) -> Result<(), ReadError> {
    let host = Attributes::of_host(sources);
    for (&metric, found) in Metric::OF_HOSTS.iter().zip(reader.steps(&series(sources), steps)?) {
        add_steps(points, &host, metric, steps, &found);
    }
    Ok(())
}

/// For a scrape: the newest sample of each metric, with the highest of `last_step`.
pub fn add_latest_host(
    points: &mut Points,
    reader: &dyn SeriesReader,
    sources: &Sources,
    last_step: Window,
    now: Timestamp,
) -> Result<(), ReadError> {
    /// A host's metrics are read at least this often.
    const CURRENT_FOR_MS: i64 = 30_000;
    let host = Attributes::of_host(sources);
    let series = series(sources);
    let recent = reader.samples(&series, Window::new(last_step.start.min(now - CURRENT_FOR_MS), last_step.end))?;
    let peaks = reader.aggregates(&series, last_step, Detail::Max)?;
    for ((&metric, samples), peak) in Metric::OF_HOSTS.iter().zip(recent).zip(peaks) {
        let latest = samples.last().map(|&(_, value)| (now, value, peak.max.map_or(value, |max| max.max(value))));
        add_value(points, &host, metric, latest);
    }
    Ok(())
}
