//! A GPU for which calls into the driver do not return.

use gpulore_model::time::{SECOND_MS, format_duration_ms};
use gpulore_model::{Action, DriverState, Episode, FindingKind, GpuStatus, LiveGpu, ReadError, Timestamp};

use super::gpu_lost::of_nameless;
use crate::diagnosis::case::{Case, MachineCase};
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec, ended};
use crate::diagnosis::words::{evidence, seconds};

/// Calls can take seconds while a job starts or another GPU is being reset.
pub const UNRESPONSIVE_MS: i64 = 30 * SECOND_MS;

const SPEC: Spec = Spec::of_hardware(FindingKind::GpuUnresponsive, &[]);
const ADVICE: Advice = Advice::critical(
    Action::Reboot,
    "Drain the node and reboot it: a reset would wait for the same driver. Save the kernel log first; XID 119 or 120 \
     there points to the GPU's firmware.",
);

pub struct GpuUnresponsive;

impl Rule for GpuUnresponsive {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let found = case.live.and_then(|live| describe(live, &case.label(), case.inquiry.now));
        case.with_their_jobs(Vec::from_iter(found)).map(Outcome::Judged)
    }

    fn judge_machine(&self, machine: &MachineCase) -> Vec<Episode> {
        let found = |gpu| of_nameless(gpu, |label| describe(gpu, label, machine.inquiry.now));
        machine.nameless().filter_map(found).collect()
    }

    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        // Any answer ends it, an error too: that is another finding's matter.
        let has_answered =
            case.live.is_some_and(|live| !matches!(live.status, GpuStatus::Stale | GpuStatus::Unobserved));
        Ok(ended(open, has_answered.then_some(case.inquiry.now)))
    }

    fn conclude_machine(&self, machine: &MachineCase, _open: &Episode) -> Option<Timestamp> {
        let all_answer = machine.nameless().all(|gpu| gpu.status != GpuStatus::Stale);
        (machine.inquiry.present?.driver == DriverState::Running && all_answer).then_some(machine.inquiry.now)
    }
}

fn describe(gpu: &LiveGpu, label: &str, now: Timestamp) -> Option<Episode> {
    let unanswered_ms = gpu.unanswered_ms.filter(|&ms| ms >= UNRESPONSIVE_MS)?;
    let length = format_duration_ms(unanswered_ms - unanswered_ms % SECOND_MS);
    Some(Episode {
        summary: format!("A driver call for {label} did not return for {length}."),
        evidence: evidence([("unanswered_seconds", seconds(unanswered_ms))]),
        ..SPEC.episode(ADVICE, now - unanswered_ms, None)
    })
}
