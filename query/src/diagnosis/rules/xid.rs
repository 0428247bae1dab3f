//! The driver's error reports, one trouble for each number.
//!
//! One that asks for an operator lasts until the GPU starts afresh. Any other is over with its last report.

use std::collections::BTreeMap;

use gpulore_model::exported::key;
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{
    Action, Cause, Episode, Event, EventKind, FindingKind, ReadError, Severity, SourceHealth, Timestamp, text, xid,
};

use crate::blame;
use crate::diagnosis::case::{Case, MachineCase, RECOVERY_CHANGED};
use crate::diagnosis::inquiry::Inquiry;
use crate::diagnosis::restart;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec, ended};
use crate::diagnosis::words::{counted, evidence};

const SPEC: Spec = Spec {
    afterwards: "Nothing now: the GPU has recovered or been restarted since. Watch it, and contact the vendor if the \
        XID comes back.",
    ..Spec::of_hardware(FindingKind::Xid, &[])
};
/// Its reset could not be seen from here, and a container's GPUs are none the worse for another's fault.
const UNLISTED: Advice = Advice::warning(
    Action::Inspect,
    "Inspect that GPU from the host, where it is listed: it asks for a reset. Here the finding ends with the next reboot.",
);
/// Passing reports that are closer than this, and name no other process, are one episode.
const APART_MS: i64 = 10 * MINUTE_MS;
/// Only this many of a trouble's latest episodes are given their process.
const MOST_BLAMED: usize = 20;

pub struct Xid;

/// The reports of one episode, oldest first.
struct Reports<'a> {
    events: Vec<&'a Event>,
    ended_at: Option<Timestamp>,
}

impl Rule for Xid {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        for trouble in troubles(&case.events, |at| restart::after(case, at))? {
            for (age, reports) in trouble.iter().rev().enumerate() {
                let mut episode = describe(reports, &case.label());
                let named = reports.events.iter().rfind(|event| event.pid.is_some()).or(reports.events.first());
                if let Some(event) = named.filter(|_| age < MOST_BLAMED) {
                    episode.process = blame::process_of(case.inquiry.reader, case.gpu.id, event)?;
                }
                episodes.push(episode);
            }
        }
        Ok(Outcome::Judged(episodes))
    }

    fn judge_machine(&self, machine: &MachineCase) -> Vec<Episode> {
        let mut by_address: BTreeMap<Option<&str>, Vec<Event>> = BTreeMap::new();
        for event in machine.events.iter().filter(|event| event.kind == EventKind::Xid) {
            by_address.entry(event.pci_bus_id.as_deref()).or_default().push(event.clone());
        }
        let mut episodes = Vec::new();
        for (address, events) in &by_address {
            let name = address.map_or("A GPU".into(), |address| format!("The GPU at {address}"));
            for reports in troubles(events, |at| Ok(machine.rebooted_since(at))).unwrap_or_default().iter().flatten() {
                let mut episode = describe(reports, &format!("{name}, which the driver does not list,"));
                episode.variant = format!("{} at {}", episode.variant, address.unwrap_or_default());
                if episode.action == Action::ResetGpu {
                    episode = Episode {
                        severity: UNLISTED.severity,
                        action: UNLISTED.action,
                        advice: UNLISTED.text.into(),
                        ..episode
                    };
                }
                episodes.push(episode);
            }
        }
        episodes
    }

    fn obstacle(&self, case: &Case) -> Option<String> {
        case.gpu.imported.then(|| "an imported log holds no XIDs".into())
    }

    fn obstacle_of_machine(&self, inquiry: &Inquiry) -> Option<String> {
        let why = inquiry.failure_of(SourceHealth::KERNEL_LOG).filter(|_| !inquiry.works(SourceHealth::NVML_EVENTS))?;
        Some(format!("neither NVML's events nor the kernel log can be read: {why}"))
    }

    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        Ok(ended(open, restart::after(case, open.since)?))
    }
}

/// Format 1 stored no action, so there it follows from the number alone.
fn advice_of(event: &Event) -> Advice {
    let explained = xid::explain(event.xid.unwrap_or_default(), None);
    let (action, severity) = event.action.map_or((explained.action, explained.severity), |own| (own, event.severity));
    let text = match action {
        Action::None => "Nothing: the GPU is unharmed.",
        Action::RestartJob if event.cause() == Some(Cause::Hardware) => {
            "Restart the job from its last checkpoint. The fault was contained, and the GPU can go on working."
        }
        Action::RestartJob => {
            "Tell the job's owner to restart it; compute-sanitizer finds a faulty kernel. Suspect the GPU only if \
             different jobs fail on it alone."
        }
        Action::Inspect => {
            "Inspect the machine as the XID's text says, and read the kernel log around it. The finding ends with the \
             next reset or reboot."
        }
        Action::ResetGpu => {
            "Drain the node, then reset the GPU (gpulore pause, nvidia-smi -r). If it comes back, run \
             nvidia-bug-report.sh and contact the vendor."
        }
        Action::Reboot => {
            "Drain the node and reboot it. If it comes back, run nvidia-bug-report.sh and contact the vendor."
        }
        Action::Replace => "Drain the node, run nvidia-bug-report.sh, and have the vendor replace the GPU.",
        _ => "Watch for more, and read the kernel log around it. NVIDIA's XID catalogue explains the number.",
    };
    let is_the_jobs = !action.concerns_the_node() && event.cause() != Some(Cause::Hardware);
    Advice { severity: if is_the_jobs { severity.min(Severity::Warning) } else { severity }, action, text }
}

fn last_at(event: &Event) -> Timestamp {
    event.ended_at.unwrap_or(event.at)
}

/// The episodes of each trouble, oldest first. The lasting and the passing reports of one number are two troubles.
fn troubles<'a>(
    events: &'a [Event],
    restart_after: impl Fn(Timestamp) -> Result<Option<Timestamp>, ReadError>,
) -> Result<Vec<Vec<Reports<'a>>>, ReadError> {
    let mut troubles: BTreeMap<(Option<u32>, bool), Vec<Reports>> = BTreeMap::new();
    for event in events.iter().filter(|event| event.kind == EventKind::Xid) {
        let action = advice_of(event).action;
        // Only the kernel's line says that no recovery is asked for any more.
        if event.xid == Some(RECOVERY_CHANGED) && action == Action::None {
            let asked = troubles.get_mut(&(event.xid, true)).and_then(|episodes| episodes.last_mut());
            if let Some(asked) = asked.filter(|asked| asked.ended_at.is_none_or(|end| end > event.at)) {
                asked.ended_at = Some(event.at);
            }
        }
        let lasts = action.concerns_the_node();
        let episodes = troubles.entry((event.xid, lasts)).or_default();
        let belongs = |known: &&mut Reports| match known.ended_at {
            None => true,
            Some(end) if lasts => event.at < end,
            Some(end) => event.at - end < APART_MS && is_of_one_job(known.events[0], event),
        };
        match episodes.last_mut().filter(belongs) {
            Some(known) => {
                known.events.push(event);
                known.ended_at = known.ended_at.map(|end| if lasts { end } else { end.max(last_at(event)) });
            }
            None => {
                let ended_at = if lasts { restart_after(last_at(event))? } else { Some(last_at(event)) };
                episodes.push(Reports { events: vec![event], ended_at });
            }
        }
    }
    Ok(troubles.into_values().collect())
}

fn is_of_one_job(a: &Event, b: &Event) -> bool {
    a.pid.zip(b.pid).is_none_or(|(a, b)| a == b)
}

fn describe(reports: &Reports, gpu: &str) -> Episode {
    let first = reports.events[0];
    let worst = reports.events.iter().copied().max_by_key(|event| advice_of(event).action).unwrap_or(first);
    let advice = advice_of(worst);
    let lasts = advice.action.concerns_the_node();
    let origin = match worst.cause() {
        Some(Cause::Hardware) => "the hardware",
        Some(Cause::Application) => "an application",
        _ => "an unknown cause",
    };
    let count: f64 = reports.events.iter().map(|event| f64::from(event.count)).sum();
    let message = worst.message.trim_end_matches('.');
    Episode {
        variant: format!("{}{}", worst.xid.unwrap_or_default(), if lasts { "" } else { " passing" }),
        hardware: lasts || worst.cause() == Some(Cause::Hardware),
        summary: text::inert(&format!("{gpu} reported {} from {origin}. {message}.", counted(count, "error"))),
        evidence: evidence([(key::XID, worst.xid.map(f64::from)), ("count", Some(count))]),
        ..SPEC.episode(advice, first.at, reports.ended_at)
    }
}
