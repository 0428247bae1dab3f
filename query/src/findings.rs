//! The findings of a window, for the questions that only mention them. `diagnose` also says what it could not check.

use gpulore_model::time::DAY_MS;
use gpulore_model::{Episode, Gpu, GpuId, ReadError, Window};

use crate::context::Context;
use crate::diagnosis::{self, Inquiry, Present, Report};
use crate::error::Error;

/// The episodes that touch `window` on `gpus`, which are physical, in no order.
///
/// A recorder has stored all but the newest, so only the last day is examined afresh. A log has none stored.
pub(crate) fn episodes(
    context: &Context,
    gpus: &[Gpu],
    inventory: &[Gpu],
    window: Window,
    present: Option<&Present>,
) -> Result<Vec<Episode>, Error> {
    let report = report(context, gpus, inventory, window, present, diagnosis::examine)?;
    if let Some(why) = diagnosis::why_incomplete(&report.unexamined) {
        context.incomplete(why);
    }
    Ok(report.episodes)
}

/// The same as `examine` gives them, with the GPUs that it has left out.
pub(crate) fn report(
    context: &Context,
    gpus: &[Gpu],
    inventory: &[Gpu],
    window: Window,
    present: Option<&Present>,
    examine: fn(&Inquiry) -> Result<Report, ReadError>,
) -> Result<Report, Error> {
    let reader = context.querier()?;
    let ids: Vec<GpuId> = gpus.iter().map(|gpu| gpu.id).collect();
    if ids.is_empty() {
        return Ok(Report::default());
    }
    if let Some(reported) = reader.reported_episodes(&ids, window)? {
        return Ok(Report {
            episodes: reported.into_iter().map(|(_, episode)| episode).collect(),
            ..Report::default()
        });
    }
    let has_a_log = gpus.iter().any(|gpu| gpu.imported);
    let examined = if has_a_log { window } else { Window::new(window.start.max(window.end - DAY_MS), window.end) };
    let mut report = examine(&Inquiry {
        reader,
        gpus,
        inventory,
        with_machine: false,
        window: examined,
        now: present.map_or(context.now, |present| present.at),
        present,
        sources: &context.recorder.sources(),
        processes_hidden: context.hides_processes,
    })?;
    if examined != window {
        let mut earlier = reader.episodes(&ids, window)?;
        earlier.retain(|stored| stored.gpu.is_some() && report.episodes.iter().all(|known| known.id != stored.id));
        report.episodes.append(&mut earlier);
    }
    Ok(report)
}
