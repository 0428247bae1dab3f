//! What a GPU's links were before the span that is examined.

use gpulore_model::time::DAY_MS;
use gpulore_model::{
    Cause, Detail, Event, EventKind, EventQuery, Metric, ReadError, SeriesRef, Severity, Timestamp, Window,
};

use crate::diagnosis::case::Case;

const LINKS: [Metric; 3] = [Metric::PcieWidth, Metric::PcieGeneration, Metric::NvlinkActive];
const LOOK_BACK_MS: i64 = 90 * DAY_MS;
const MOST_EVENTS: usize = 10_000;

pub struct Past {
    best: Vec<Option<f64>>,
    /// When its earlier links stopped counting.
    pub changed_at: Option<Timestamp>,
}

impl Past {
    pub fn read(case: &Case, changed_at: Option<Timestamp>) -> Result<Self, ReadError> {
        let oldest = (case.span.start - LOOK_BACK_MS).floor(DAY_MS);
        let before = Window::new(changed_at.map_or(oldest, |at| at.max(oldest)), case.span.start);
        let mut best = Vec::new();
        if case.gpu.recorded.and_then(|recorded| recorded.intersect(before)).is_some() {
            let series = LINKS.map(|metric| SeriesRef::of_gpu(case.gpu.id, metric));
            best.extend(case.inquiry.reader.aggregates(&series, before, Detail::Max)?.iter().map(|found| found.max));
        }
        Ok(Self { best, changed_at })
    }

    pub fn best(&self, metric: Metric) -> Option<f64> {
        *self.best.get(LINKS.iter().position(|&link| link == metric)?)?
    }
}

/// The last time that it was moved, or that its links were accepted. This reads all events, so ask only for cause.
pub fn last_change(case: &Case) -> Result<Option<Event>, ReadError> {
    let query = EventQuery {
        gpus: vec![case.gpu.id],
        window: Window::new(Timestamp::EPOCH, case.span.end),
        kinds: vec![EventKind::Link],
        min_severity: Severity::Info,
        limit: MOST_EVENTS,
    };
    let mut events = case.inquiry.events(&query)?.items.into_iter().map(|(_, event)| event);
    Ok(events.find(|event| matches!(event.cause(), Some(Cause::Moved | Cause::Accepted))))
}
