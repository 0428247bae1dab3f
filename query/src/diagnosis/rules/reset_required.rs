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
const UNKNOWN: Advice = Advice::critical(
    Action::Inspect,
    "Drain the node and inspect it: nvidia-smi -q names the recovery action, which is newer than this gpulore.",
);
/// `NVML_ERROR_RESET_REQUIRED`.
const ERROR_CODE: f64 = 16.0;
const BY_ERROR: &str = "nvml_error";

pub struct ResetRequired;

impl Rule for ResetRequired {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        for asked in case.while_raised(Metric::RecoveryAction, EventKind::Xid)? {
            let number = case.latest(Metric::RecoveryAction).filter(|&now| now > 0.0 && asked.ended_at.is_none());
            let number = number.unwrap_or(asked.highest);
            let (action, what) = xid::recovery_action(number as u32);
            let advice = [RESET, REBOOT].into_iter().find(|advice| advice.action == action).unwrap_or(UNKNOWN);
            episodes.push(Episode {
                summary: format!("For {}, {what}.", case.label()),
                evidence: evidence([(Metric::RecoveryAction.name(), Some(number))]),
                ..SPEC.episode(advice, asked.since, asked.ended_at)
            });
        }
        let is_refused = case.live.is_some_and(|live| absences(live).any(|why| why == Absence::ResetRequired));
        if is_refused && !episodes.iter().any(Episode::is_active) {
            episodes.push(Episode {
                summary: format!("For {}, the driver refused calls until it is reset.", case.label()),
                evidence: evidence([(BY_ERROR, Some(ERROR_CODE))]),
                ..SPEC.episode(RESET, case.subject.now, None)
            });
        }
        Ok(Outcome::Judged(episodes))
    }

    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let is_withdrawn = match open.number(BY_ERROR) {
            // Another error in its place is no sign that the call would work.
            Some(_) => case
                .live
                .is_some_and(|live| live.reading.is_some() && !absences(live).any(|why| why == Absence::Failed)),
            None => case.latest(Metric::RecoveryAction) == Some(0.0),
        };
        Ok(ended(open, restart::after(case, open.since)?.or(is_withdrawn.then_some(case.subject.now))))
    }
}

fn absences(gpu: &LiveGpu) -> impl Iterator<Item = Absence> {
    let of_readings = gpu.reading.iter().flat_map(|reading| reading.absences.values().copied());
    of_readings.chain(gpu.fault).chain(gpu.list_absence)
}
