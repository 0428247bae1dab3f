//! A PCIe link that is narrower or slower than it has been, or than its peers' are.

use gpulore_model::{Action, Cause, Episode, EventKind, Metric, ReadError, Window};

use super::past::Past;
use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Spec};
use crate::diagnosis::timeline::runs;
use crate::diagnosis::words::{evidence, seconds};

/// PCIe saves power at idle by slowing, and on some boards by narrowing, so it is judged only above this utilization.
const LOADED_PERCENT: f64 = 50.0;
/// From this P-state on a GPU saves power, however busy it is with light work.
const DOZING_STATE: f64 = 5.0;
/// Links are read every ten ticks, and one reading may catch a link that is still waking.
const SHORTEST_TICKS: i64 = 15;
/// A workstation's two cards often sit in unlike slots, so one peer is no measure.
const LEAST_PEERS: usize = 2;

const ADVICE: Advice = Advice::warning(
    Action::Inspect,
    "When the GPU is free, inspect the seating of it and its riser, and the slot's settings in the BIOS; lspci -vv \
     shows the link as LnkSta. If the link is meant to be so, run gpulore forget --links with the GPU's UUID.",
);

pub fn judge(case: &Case, past: &Past, peers: &[&Case], spec: Spec) -> Result<Vec<Episode>, ReadError> {
    let mut episodes = judge_one(case, past, peers, spec, Metric::PcieWidth, "x")?;
    episodes.extend(judge_one(case, past, peers, spec, Metric::PcieGeneration, "Gen")?);
    Ok(episodes)
}

/// What more than half of the peers have reached.
fn usual(peers: &[&Case], metric: Metric) -> Option<f64> {
    let mut bests: Vec<f64> = peers.iter().filter_map(|peer| peer.highest(metric)).collect();
    bests.sort_by(f64::total_cmp);
    (bests.len() >= LEAST_PEERS).then(|| bests[(bests.len() - 1) / 2])
}

fn judge_one(
    case: &Case,
    past: &Past,
    peers: &[&Case],
    spec: Spec,
    metric: Metric,
    prefix: &str,
) -> Result<Vec<Episode>, ReadError> {
    let usual = usual(peers, metric);
    let least = case.screened(metric).and_then(|link| link.min);
    if least
        .is_none_or(|least| [case.highest(metric), past.best(metric), usual].iter().all(|&most| Some(least) >= most))
    {
        return Ok(Vec::new());
    }
    let timeline = case.timeline.with_fine_end();
    let link = case.read_track(&timeline, metric)?;
    let work = case.read_track(&timeline, Metric::GpuUtilization)?;
    let states = case.read_track(&timeline, Metric::PerformanceState)?;
    let changed_at = past.changed_at;
    let judged = timeline.within(Window::new(changed_at.unwrap_or(case.span.start), case.span.end));
    // The slot that holds the change has the old link in it too.
    let judged = judged.start + usize::from(changed_at > Some(case.span.start))..judged.end;

    let mut best = past.best(metric).unwrap_or_default();
    let mut own_best = vec![0.0; timeline.slots.len()];
    for slot in judged.clone() {
        best = link[slot].map_or(best, |step| best.max(step.max));
        own_best[slot] = best;
    }
    let expected = |slot: usize| own_best[slot].max(usual.unwrap_or_default());
    // A collector also knows from the P-state when an idle GPU is not saving power.
    let reported = |slot: usize| {
        let span = timeline.slots[slot];
        let overlaps =
            |event: &gpulore_model::Event| event.at < span.end && event.ended_at.is_none_or(|end| end > span.start);
        metric == Metric::PcieWidth && case.events_of(EventKind::Link, Cause::Pcie).any(overlaps)
    };
    let degraded = runs(judged, |slot| {
        let step = link[slot]?;
        let is_awake = states[slot].is_none_or(|state| state.min < DOZING_STATE);
        let is_loaded = is_awake && work[slot].is_some_and(|work| work.mean >= LOADED_PERCENT);
        let is_short = step.max < expected(slot);
        (!is_short || is_loaded || reported(slot)).then_some((is_short, step.covered_ms))
    });

    let mut episodes = Vec::new();
    for run in degraded {
        let last = run.slots.end - 1;
        if run.observed_ms < SHORTEST_TICKS * case.gpu.interval_ms && !reported(last) {
            continue;
        }
        let value = link[last].map_or(0.0, |step| step.max);
        let span = timeline.span(&run.slots);
        let (measure, full) = if value < own_best[last] {
            ("it has run at", own_best[last])
        } else {
            ("its peers run at", expected(last))
        };
        let whole_at = (last + 1..link.len()).find(|&slot| link[slot].is_some_and(|step| step.max >= expected(slot)));
        let maximum = if metric == Metric::PcieWidth { Metric::PcieWidthMax } else { Metric::PcieGenerationMax };
        episodes.push(Episode {
            variant: metric.name().into(),
            summary: format!(
                "{}'s PCIe link ran at {prefix}{value:.0}, where {measure} {prefix}{full:.0}.",
                case.label()
            ),
            evidence: evidence([
                (metric.name(), Some(value)),
                ("expected", Some(full)),
                (maximum.name(), case.latest(maximum)),
                ("degraded_seconds", seconds(run.observed_ms)),
            ]),
            ..spec.episode(ADVICE, span.start, whole_at.map(|slot| timeline.slots[slot].start))
        });
    }
    Ok(episodes)
}
