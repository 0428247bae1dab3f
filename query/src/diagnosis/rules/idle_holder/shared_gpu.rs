//! The pause of one process on a GPU that others keep busy. Only its share of the SMs can show that.

use std::ops::Range;

use gpulore_model::time::{DAY_MS, HOUR_MS};
use gpulore_model::{Grouping, ListDetail, Metric, ProcessRecord, ReadError, Steps, Timestamp, UsageKey, Window};

use crate::diagnosis::case::{Case, is_same_process};
use crate::diagnosis::timeline::Run;

/// Less busy time than this is rounding.
const LEAST_WORK_MS: f64 = 100.0;
/// A GPU with a lower mean utilization has no busy neighbour to hide the pause.
const BUSY_PERCENT: f64 = 2.0;

pub struct OwnPause {
    pub pause: Run,
    /// The mean utilization that it caused before, if it ever did any work.
    pub worked_percent: Option<f64>,
    /// To the hour, rounded up.
    pub longest_before_ms: i64,
}

/// The pause with which a process's `life` ends, if that lasts `shortest_ms` and others worked during it.
pub fn last_pause(
    case: &Case,
    holder: &ProcessRecord,
    life: &Range<usize>,
    shortest_ms: i64,
) -> Result<Option<OwnPause>, ReadError> {
    let is_ever_shared = case.highest(Metric::ProcessCount) > Some(1.0);
    if !is_ever_shared || life.is_empty() || holder.last_seen - holder.first_seen < shortest_ms {
        return Ok(None);
    }
    let end = case.timeline.span(life).end.min(holder.last_seen + 1);
    // One list rules out most processes, and all of a log without shares.
    let lists = case.inquiry.reader.lists_at(&[(case.gpu.id, end - 1)], ListDetail::All)?;
    let own = lists.iter().flatten().flatten().find(|row| is_same_process(&row.process, &holder.process));
    if own.is_none_or(|row| row.sm_percent != Some(0)) || works(case, holder, Window::new(end - shortest_ms, end))? {
        return Ok(None);
    }

    let mut first_idle = life.clone();
    while !first_idle.is_empty() {
        let middle = first_idle.start + first_idle.len() / 2;
        if works(case, holder, Window::new(case.timeline.slots[middle].start, end))? {
            first_idle.start = middle + 1;
        } else {
            first_idle.end = middle;
        }
    }
    let slots = first_idle.start..life.end;
    if case.mean(Metric::GpuUtilization, slots.clone()).is_none_or(|mean| mean < BUSY_PERCENT) {
        return Ok(None);
    }
    let since = case.timeline.span(&slots).start.max(holder.first_seen);
    let observed_ms: i64 = case.steps(Metric::GpuUtilization, slots.clone()).map(|work| work.covered_ms).sum();
    let pause = Run { slots, observed_ms: observed_ms.min(end - since + case.gpu.interval_ms), open: true };
    let (worked_percent, longest_before_ms) = habits(case, holder, since)?;
    Ok(Some(OwnPause { pause, worked_percent, longest_before_ms }))
}

/// How hard it worked in the day before `since`, and its longest pause there.
fn habits(case: &Case, holder: &ProcessRecord, since: Timestamp) -> Result<(Option<f64>, i64), ReadError> {
    let window = Window::new(holder.first_seen.max((since - DAY_MS).floor(HOUR_MS)), since);
    let hours = Steps { window, step_ms: HOUR_MS };
    let busy: Vec<f64> =
        (0..hours.count()).map(|hour| busy_ms(case, holder, hours.span(hour))).collect::<Result<_, _>>()?;
    let total_ms: f64 = busy.iter().sum();
    let idle_hours = busy.split(|&ms| ms >= LEAST_WORK_MS).map(<[f64]>::len).max().unwrap_or_default() as i64;
    let worked_percent = (total_ms >= LEAST_WORK_MS).then(|| 100.0 * total_ms / window.length_ms() as f64);
    Ok((worked_percent, if idle_hours > 0 { (idle_hours + 1) * HOUR_MS } else { 0 }))
}

fn works(case: &Case, holder: &ProcessRecord, window: Window) -> Result<bool, ReadError> {
    Ok(busy_ms(case, holder, window)? >= LEAST_WORK_MS)
}

fn busy_ms(case: &Case, holder: &ProcessRecord, window: Window) -> Result<f64, ReadError> {
    let groups = case.inquiry.reader.usage(&[case.gpu.id], window, Grouping::Process, None)?.groups;
    let is_own =
        |key: &UsageKey| matches!(key, UsageKey::Process(_, process) if is_same_process(process, &holder.process));
    Ok(groups.iter().filter(|group| is_own(&group.key)).filter_map(|group| group.usage.busy_ms).sum())
}
