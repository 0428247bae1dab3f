//! A machine that should have a driver, and on which that does not start.

use gpulore_model::{Action, DriverState, Episode, FindingKind, Timestamp, text};

use crate::diagnosis::case::MachineCase;
use crate::diagnosis::rule::{Advice, Rule, Spec};
use crate::diagnosis::words::evidence;

const SPEC: Spec = Spec::of_hardware(FindingKind::DriverUnavailable, &[]);
const FAILING: Advice = Advice::critical(
    Action::Reboot,
    "Drain the node and reboot it, which loads the kernel module that matches the library after an upgrade. If the \
     driver still does not start, the cause and the kernel log say what to reinstall.",
);
const NOT_INSTALLED: Advice = Advice::critical(
    Action::Inspect,
    "Drain the node and inspect its driver: reinstall it, or give --nvml-lib the library. If the GPUs were removed on \
     purpose, run gpulore forget with each UUID.",
);

pub struct DriverUnavailable;

impl Rule for DriverUnavailable {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge_machine(&self, machine: &MachineCase) -> Vec<Episode> {
        let inquiry = machine.inquiry;
        let known = inquiry.inventory.iter().filter(|gpu| !gpu.imported && !gpu.retired && !gpu.is_mig()).count();
        let only_reads_logs = known == 0 && !inquiry.inventory.is_empty();
        let (advice, since, cause) = match inquiry.present.map(|present| &present.driver) {
            Some(DriverState::Failing { since, cause }) if !only_reads_logs => (FAILING, since, cause),
            Some(DriverState::NotInstalled { since, cause }) if known > 0 => (NOT_INSTALLED, since, cause),
            _ => return Vec::new(),
        };
        vec![Episode {
            summary: text::inert(&format!("The driver did not start: {}.", cause.trim_end_matches('.'))),
            evidence: evidence([("known_gpus", Some(known as f64))]),
            ..SPEC.episode(advice, *since, None)
        }]
    }

    fn conclude_machine(&self, machine: &MachineCase, _open: &Episode) -> Option<Timestamp> {
        // A driver that is still absent has ceased to matter, since the rule no longer gives it.
        let is_known = machine.inquiry.present?.driver != DriverState::Unknown;
        is_known.then_some(machine.inquiry.now)
    }
}
