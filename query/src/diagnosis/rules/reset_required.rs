//! A GPU for which the driver itself asks for a reset or a reboot: by its recovery action, or by an error code.

use gpulore_model::{Absence, Action, Episode, EventKind, FindingKind, LiveGpu, Metric, ReadError, xid};

use crate::diagnosis::case::Case;
use crate::diagnosis::restart;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec, ended};
use crate::diagnosis::words::evidence;

const SPEC: Spec = Spec::of_hardware(FindingKind::ResetRequired, &[]);
const RESET: Advice = Advice::critical(
    Action::ResetGpu,
    "Drain the node, then reset the GPU (gpulore pause, nvidia-smi -r). The kernel log's last XID says why.",
);
const REBOOT: Advice = Advice::critical(
    Action::Reboot,
    "Drain the node and reboot it: a reset of the GPU is not enough. The kernel log's last XID says why.",
);
const OTHER: Advice = Advice::warning(
    Action::Inspect,
    "Inspect the node: nvidia-smi -q names the recovery action, which asks for neither a reset nor a reboot.",
);
/// `NVML_ERROR_RESET_REQUIRED`.
const ERROR_CODE: f64 = 16.0;
/// The evidence of a refusal is named after the reading that was refused, and this.
const ERROR_SUFFIX: &str = "_error";

pub struct ResetRequired;

impl Rule for ResetRequired {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        for asked in case.while_raised(Metric::RecoveryAction, EventKind::Xid)? {
            let is_unread = asked.ended_at.is_none() && case.latest(Metric::RecoveryAction).is_none();
            let ended_at = if is_unread { restart::after(case, asked.since)? } else { asked.ended_at };
            let number = case.latest(Metric::RecoveryAction).filter(|&now| now > 0.0 && asked.ended_at.is_none());
            let number = number.unwrap_or(asked.highest);
            let (action, what) = xid::recovery_action(number as u32);
            let advice = [RESET, REBOOT].into_iter().find(|advice| advice.action == action).unwrap_or(OTHER);
            episodes.push(Episode {
                summary: format!("For {}, {what}.", case.label()),
                evidence: evidence([(Metric::RecoveryAction.name(), Some(number))]),
                ..SPEC.episode(advice, asked.since, ended_at)
            });
        }
        let is_refused = case.live.is_some_and(|live| absences(live).any(|why| why == Absence::ResetRequired));
        if is_refused && !episodes.iter().any(Episode::is_active) {
            let reading = case.live.and_then(|live| live.reading.as_ref());
            let refused = reading.iter().flat_map(|it| &it.absences).find(|(_, why)| **why == Absence::ResetRequired);
            let name = format!("{}{ERROR_SUFFIX}", refused.map_or("nvml", |(metric, _)| metric.name()));
            episodes.push(Episode {
                summary: format!("For {}, the driver refused calls until it is reset.", case.label()),
                evidence: evidence([(&name, Some(ERROR_CODE))]),
                ..SPEC.episode(RESET, case.inquiry.now, None)
            });
        }
        case.with_their_jobs(episodes).map(Outcome::Judged)
    }

    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let refused = open.evidence.iter().find_map(|(name, _)| name.strip_suffix(ERROR_SUFFIX));
        // Another error in its place is no sign that the call would work.
        let is_withdrawn = match refused.map(Metric::from_name) {
            Some(Some(metric)) => case.live_value(metric).is_some(),
            Some(None) => case
                .live
                .is_some_and(|live| live.reading.is_some() && !live.list_absence.is_some_and(Absence::is_a_failure)),
            None => case.latest(Metric::RecoveryAction) == Some(0.0),
        };
        Ok(ended(open, restart::after(case, open.since)?.or(is_withdrawn.then_some(case.inquiry.now))))
    }
}

fn absences(gpu: &LiveGpu) -> impl Iterator<Item = Absence> {
    let of_readings = gpu.reading.iter().flat_map(|reading| reading.absences.values().copied());
    of_readings.chain(gpu.fault).chain(gpu.list_absence)
}
