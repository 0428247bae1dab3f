//! PCIe that is narrow or slow under load, NVLinks that are down, and links that keep resending.
//!
//! The driver's maxima are the chip's, and say nothing of the slot or the bridges that it has. So a link is held
//! against the GPU's own best, and against the GPUs of its model on the same host.

mod nvlink;
mod past;
mod pcie;

use gpulore_model::{Action, Cause, Episode, EventKind, FindingKind, Metric, ReadError, Window};

use crate::diagnosis::burst::bursts;
use crate::diagnosis::case::{Case, MachineCase};
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec, ended};
use crate::diagnosis::words::{counted, evidence};
use nvlink::TRAINING_MS;
use past::Past;

const ERRORS_PER_HOUR: f64 = 1000.0;

const SPEC: Spec =
    Spec::of_hardware(FindingKind::LinkDegraded, &[&[Metric::PcieWidth, Metric::PcieGeneration, Metric::NvlinkActive]]);
const POOR_SIGNAL: Advice = Advice::warning(
    Action::Inspect,
    "No data was lost. When the GPU is free, inspect the seating of it, its riser and its bridges.",
);
const SWITCH_FAILED: Advice = Advice::critical(
    Action::Reboot,
    "Drain the node and reboot it, which resets the switches and the GPUs together. If it comes back, run \
     nvidia-bug-report.sh and contact the vendor.",
);

pub struct LinkDegraded;

impl Rule for LinkDegraded {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, host: &[Case]) -> Result<Outcome, ReadError> {
        let has_just_started = case.inquiry.present.is_some_and(|present| present.uptime_ms < TRAINING_MS);
        let linked = host.iter().filter(|gpu| gpu.live_value(Metric::NvlinkActive) > Some(0.0)).count();
        if has_just_started && case.live.is_some() && 2 * linked <= host.len() {
            return Ok(Outcome::TooEarly("the machine has just started, and links take a while to come up"));
        }
        let against = |past: Past, peers: &[&Case]| -> Result<Vec<Episode>, ReadError> {
            Ok([pcie::judge(case, &past, peers, SPEC)?, nvlink::judge(case, &past, peers, SPEC)?].concat())
        };
        let peers = case.siblings(host);
        let mut episodes = against(Past::read(case, None)?, &peers)?;
        if !episodes.is_empty()
            && let Some(change) = past::last_change(case)?
        {
            let peers = if change.cause() == Some(Cause::Accepted) { &[] } else { &peers[..] };
            episodes = against(Past::read(case, Some(change.at))?, peers)?;
        }
        for (counter, noun) in [(Metric::PcieReplays, "PCIe replay"), (Metric::NvlinkErrors, "NVLink error")] {
            episodes.extend(bursts(case, counter, ERRORS_PER_HOUR)?.into_iter().map(|burst| Episode {
                variant: counter.name().into(),
                summary: format!("{} had {}, so the link's signal is poor.", case.label(), counted(burst.count, noun)),
                evidence: evidence([
                    (counter.name(), Some(burst.count)),
                    ("errors_in_worst_hour", Some(burst.worst_hour)),
                ]),
                ..SPEC.episode(POOR_SIGNAL, burst.since, burst.ended_at)
            }));
        }
        Ok(Outcome::Judged(episodes))
    }

    fn judge_machine(&self, machine: &MachineCase) -> Vec<Episode> {
        let mut episodes: Vec<Episode> = Vec::new();
        for event in machine.events.iter().filter(|event| event.kind == EventKind::Link) {
            let is_fatal =
                event.cause() == Some(Cause::NvSwitch) && event.action.is_some_and(Action::concerns_the_node);
            if is_fatal && episodes.last().is_none_or(|last| last.ended_at.is_some_and(|end| end <= event.at)) {
                episodes.push(Episode {
                    variant: Cause::NvSwitch.word().into(),
                    summary: event.message.clone(),
                    evidence: evidence([("count", Some(event.count.into()))]),
                    ..SPEC.episode(SWITCH_FAILED, event.at, machine.rebooted_since(event.at))
                });
            }
        }
        episodes
    }

    /// An episode's variant is the metric that showed it, and that must be read to show its end.
    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let changed_at = past::last_change(case)?.map(|event| event.at).filter(|&at| at > open.since);
        let has_gone = Metric::from_name(&open.variant).is_some_and(|metric| {
            case.latest(metric).is_some_and(|now| metric.is_counter() || Some(now) > open.number(metric.name()))
        });
        let until = case.observed_until();
        let has_gone = has_gone
            || (open.variant == Metric::NvlinkActive.name()
                && case.is_partitioned(Window::new(until - TRAINING_MS, until)));
        Ok(ended(open, changed_at.or(has_gone.then(|| case.observed_until()))))
    }
}
