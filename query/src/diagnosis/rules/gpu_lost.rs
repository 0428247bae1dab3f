//! A GPU that stopped answering, that the driver no longer has, or that the kernel says has fallen off the bus.

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{
    Absence, Action, Cause, DriverState, Episode, Event, EventKind, FindingKind, Gpu, GpuStatus, LiveGpu, Metric,
    ReadError, Timestamp, Window, text,
};

use crate::blame;
use crate::diagnosis::case::{Case, MachineCase};
use crate::diagnosis::restart;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec, ended};
use crate::diagnosis::words::{evidence, seconds};

/// The evidence that tells which GPU is meant, where the driver has never given its UUID.
pub const NAMELESS_INDEX: &str = "index";

const SPEC: Spec = Spec {
    afterwards: "Watch it: a GPU that is lost once is often lost again. Look in the kernel log and the BMC's log for \
        the cause, and check its power, cooling and seating.",
    ..Spec::of_hardware(FindingKind::GpuLost, &[])
};
const GONE: Advice = Advice::critical(
    Action::Reboot,
    "Drain the node, look for XID 79 or PCIe errors in the kernel log, and reboot it with a power cycle. If the GPU \
     stays away, check its seating and power. If it was removed on purpose, run gpulore forget with its UUID.",
);
const WANTS_A_RESET: Advice =
    Advice::critical(Action::ResetGpu, "Drain the node, then reset the GPU (gpulore pause, nvidia-smi -r).");

pub struct GpuLost;

struct Loss {
    since: Timestamp,
    ended_at: Option<Timestamp>,
    /// What the kernel logged, if anything.
    logged: Option<&'static str>,
}

impl Rule for GpuLost {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        if case.gpu.imported {
            return Ok(Outcome::Judged(Vec::new()));
        }
        let mut losses: Vec<Loss> = Vec::new();
        for event in case.events.iter().filter(|event| event.kind == EventKind::GpuLost) {
            add(&mut losses, Loss { since: event.at, ended_at: return_after(case, event)?, logged: logged(event) });
        }
        let state = present_state(case);
        if state.is_some() {
            let last_seen = case.live.and_then(|live| live.last_seen).or(case.gpu.recorded.map(|all| all.end));
            add(&mut losses, Loss { since: last_seen.unwrap_or(case.inquiry.now), ended_at: None, logged: None });
        }

        let wants_a_reset = case.live.is_some_and(|live| live.fault == Some(Absence::ResetRequired));
        let times_lost = losses.len() as f64;
        let describe = |loss: Loss| {
            let what = match (loss.logged, loss.ended_at) {
                (Some(logged), _) => logged,
                (None, Some(_)) => "was lost, and has come back",
                (None, None) => state.unwrap_or("was lost, and has not been seen since"),
            };
            let unseen_ms = (loss.ended_at.unwrap_or(case.inquiry.now) - loss.since).max(0);
            let advice = if wants_a_reset && loss.logged.is_none() { WANTS_A_RESET } else { GONE };
            Ok(Episode {
                process: blame::only_job(case.inquiry.reader, case.gpu.id, loss.since)?,
                summary: format!("{} {what}.", case.label()),
                evidence: evidence([("unseen_seconds", seconds(unseen_ms)), ("times_lost", Some(times_lost))]),
                ..SPEC.episode(advice, loss.since, loss.ended_at)
            })
        };
        losses.into_iter().map(describe).collect::<Result<_, _>>().map(Outcome::Judged)
    }

    fn judge_machine(&self, machine: &MachineCase) -> Vec<Episode> {
        let mut episodes: Vec<Episode> = Vec::new();
        for event in machine.events.iter().filter(|event| event.kind == EventKind::GpuLost) {
            let (Some(what), Some(address)) = (logged(event), &event.pci_bus_id) else { continue };
            let covers = |known: &Episode| known.variant == *address && known.ended_at.is_none_or(|end| event.at < end);
            if episodes.iter().any(covers) {
                continue;
            }
            let answers_there = |gpu: &Gpu| {
                let is_there = gpu.info.pci_bus_id.as_ref().is_some_and(|own| own.starts_with(address.as_str()));
                let recorded = gpu.recorded.filter(|_| is_there && !gpu.imported)?;
                (recorded.end - event.at > MINUTE_MS).then_some(recorded.start.max(event.at))
            };
            let back_at = machine.inquiry.inventory.iter().find_map(answers_there);
            episodes.push(Episode {
                variant: address.clone(),
                summary: text::inert(&format!("The GPU at {address} {what}.")),
                evidence: evidence([("times_lost", Some(1.0))]),
                ..SPEC.episode(GONE, event.at, machine.rebooted_since(event.at).or(back_at))
            });
        }
        let never_answered = |label: &str| {
            Some(Episode {
                summary: format!("{label} is counted by the driver, but has never answered."),
                evidence: evidence([("times_lost", Some(1.0))]),
                ..SPEC.episode(GONE, machine.inquiry.now, None)
            })
        };
        let lost = machine.nameless().filter(|gpu| gpu.status == GpuStatus::Lost);
        episodes.extend(lost.filter_map(|gpu| of_nameless(gpu, never_answered)));
        episodes
    }

    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let answers = case.live.is_some_and(|live| live.status == GpuStatus::Ok);
        let summary = format!("{} was lost, and has come back.", case.label());
        Ok(ended(&Episode { summary, ..open.clone() }, answers.then_some(case.inquiry.now)))
    }

    fn conclude_machine(&self, machine: &MachineCase, open: &Episode) -> Option<Timestamp> {
        if open.number(NAMELESS_INDEX).is_none() {
            return machine.rebooted_since(open.since);
        }
        let is_still_nameless =
            machine.nameless().any(|gpu| gpu.info.index.map(f64::from) == open.number(NAMELESS_INDEX));
        (machine.inquiry.present?.driver == DriverState::Running && !is_still_nameless).then_some(machine.inquiry.now)
    }
}

/// An episode of a GPU that is known by its index alone. `describe` is given what to call it.
pub fn of_nameless(gpu: &LiveGpu, describe: impl FnOnce(&str) -> Option<Episode>) -> Option<Episode> {
    let index = gpu.info.index?;
    let mut episode = describe(&format!("GPU {index}"))?;
    episode.variant = format!("index {index}");
    episode.evidence.push((NAMELESS_INDEX.into(), index.into()));
    Some(episode)
}

fn logged(event: &Event) -> Option<&'static str> {
    match event.cause()? {
        Cause::OffBus => Some("fell off the bus"),
        Cause::InitFailed => Some("could not be started by the driver"),
        _ => None,
    }
}

/// Adds a loss, as part of the last one if that still went on.
fn add(losses: &mut Vec<Loss>, loss: Loss) {
    match losses.last_mut().filter(|last| last.ended_at.is_none_or(|end| loss.since < end)) {
        Some(last) => {
            last.ended_at = last.ended_at.zip(loss.ended_at).map(|(own, other)| own.max(other));
            last.logged = last.logged.or(loss.logged);
        }
        None => losses.push(loss),
    }
}

/// When the GPU was itself again after `loss`.
fn return_after(case: &Case, loss: &Event) -> Result<Option<Timestamp>, ReadError> {
    let slack_ms = MINUTE_MS + 10 * case.gpu.interval_ms;
    let seen_again = || {
        let later = case.timeline.within(Window::new(loss.at + slack_ms, case.span.end));
        let is_observed =
            |&slot: &usize| case.at(Metric::MemoryUsed, slot).or(case.at(Metric::GpuUtilization, slot)).is_some();
        let first = later.into_iter().find(is_observed).map(|slot| case.timeline.slots[slot].start.max(loss.at));
        let last_seen = case.observed_until();
        first.or(Some(last_seen)).filter(|_| last_seen - loss.at > slack_ms)
    };
    let was_silent = || -> Result<bool, ReadError> {
        let just_before = Window::new(loss.at - slack_ms, loss.at);
        Ok(case
            .read_peak(Metric::MemoryTotal, just_before)?
            .or(case.read_peak(Metric::PowerDraw, just_before)?)
            .is_none())
    };
    Ok(match loss.cause() {
        // The driver may go on giving old values for such a GPU, so that readings prove nothing.
        Some(Cause::OffBus) => restart::after(case, loss.at)?,
        Some(Cause::InitFailed) => restart::after(case, loss.at)?.or(was_silent()?.then(seen_again).flatten()),
        _ => {
            let returned = case.events.iter().find(|event| event.kind == EventKind::GpuReturned && event.at > loss.at);
            let answers = case.live.filter(|live| live.status == GpuStatus::Ok).map(|_| case.inquiry.now);
            returned.map(|event| event.at).or_else(seen_again).or(answers)
        }
    })
}

/// How it is absent now, if it is.
fn present_state(case: &Case) -> Option<&'static str> {
    match case.live.map(|live| live.status) {
        _ if case.gpu.retired => None,
        Some(GpuStatus::Lost) => Some("has stopped answering the driver"),
        Some(GpuStatus::Missing) => Some("is missing: the driver no longer has it"),
        Some(GpuStatus::Ok | GpuStatus::Asleep) => None,
        _ if case.gpu.displaced && case.gpu.recorded.is_none_or(|all| all.end < case.span.end) => {
            Some("is missing: the driver no longer had it when last asked")
        }
        _ => None,
    }
}
