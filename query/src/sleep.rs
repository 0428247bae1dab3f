//! The time in which GPUs were left alone to sleep. It has no samples, but it is no gap: they were idle.

use gpulore_model::{EventKind, EventQuery, Gpu, Severity, Subject, Window};

use crate::Error;
use crate::context::Context;

/// Earlier sleeps than so many count as not observed.
const MOST_SLEEPS: usize = 10_000;

/// How much of `window` each of `gpus` slept.
pub(crate) fn asleep_ms(context: &Context, gpus: &[Gpu], window: Window) -> Result<Vec<i64>, Error> {
    // A node exports no events of this kind.
    if context.capabilities.of_other_machines || gpus.is_empty() {
        return Ok(vec![0; gpus.len()]);
    }
    let query = EventQuery {
        gpus: gpus.iter().map(|gpu| gpu.id).collect(),
        window,
        kinds: vec![EventKind::Sleep],
        min_severity: Severity::Info,
        limit: MOST_SLEEPS,
    };
    let sleeps = context.querier()?.events(&query)?.items;
    let of = |gpu: &Gpu| {
        let own = sleeps.iter().filter(|sleep| sleep.subject == Subject::Gpu(gpu.id)).map(|sleep| &sleep.event);
        let spans = own.map(|sleep| Window::new(sleep.at, sleep.ended_at.unwrap_or(context.now + 1).max(sleep.at)));
        spans.filter_map(|span| span.intersect(window)).map(|span| span.length_ms()).sum()
    };
    Ok(gpus.iter().map(of).collect())
}
