//! Whether this machine is fit for jobs: the yes or no that a scheduler or a probe asks for.

use gpulore_model::exported::{key, word};
use gpulore_model::time::{SECOND_MS, format_duration_ms, parse_duration_ms};
use gpulore_model::{
    Absence, DriverState, Episode, FindingKind, Gpu, GpuStatus, LiveGpu, Metric, Severity, SourceHealth, Trouble, text,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::inquiry::Present;
use super::machine::Machine;
use super::rules::RULES;
use crate::arguments::{self, Arguments};
use crate::error::{Error, in_argument};
use crate::schema;

const DEFAULT_TIMEOUT_MS: i64 = 5 * SECOND_MS;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Requirements {
    /// The least number of GPUs that must answer.
    pub expect_gpus: Option<u32>,
    /// Whether every active hardware warning makes the node unfit too.
    pub strict: Option<bool>,
    /// How long the verdict may take. Whoever waits for it keeps the time.
    timeout: Option<String>,
}

impl Requirements {
    pub fn of(arguments: &Arguments) -> Result<Self, Error> {
        let requirements: Self = arguments::decode(&schema::input::<Self>(), arguments)?;
        requirements.timeout_ms()?;
        Ok(requirements)
    }

    pub fn timeout_ms(&self) -> Result<i64, Error> {
        let given = self.timeout.as_deref().map(parse_duration_ms).transpose().map_err(in_argument("timeout"))?;
        Ok(given.unwrap_or(DEFAULT_TIMEOUT_MS))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Fitness {
    pub healthy: bool,
    /// Why not, the worst first. None names a process.
    pub reasons: Vec<String>,
    /// How many GPUs answer, if that is known.
    pub gpu_count: Option<usize>,
    /// No recorder was running, so the verdict may lack what one would have seen and remembered.
    #[serde(default, rename = "without_recorder", skip_serializing_if = "std::ops::Not::not")]
    pub is_a_first_look: bool,
    /// The GPUs are the demo's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simulated: bool,
}

impl Fitness {
    /// For a check that could not be made.
    pub fn unfit(reason: &str) -> Self {
        Self { reasons: vec![text::inert(reason)], ..Self::default() }
    }

    pub fn overdue(timeout_ms: i64) -> Self {
        Self::unfit(&format!("no answer within {}", format_duration_ms(timeout_ms)))
    }

    /// At a first look nothing was watching until now, so earlier XIDs are known from the kernel log alone.
    pub(crate) fn of(machine: &Machine, requirements: &Requirements, is_a_first_look: bool) -> Self {
        let present = machine.present();
        let mut reasons = Vec::new();
        let mut explained = Vec::new();
        let mut has_no_driver = false;
        match machine.examine(Some(&present), machine.last(SECOND_MS)) {
            Err(error) => reasons.push(format!("the GPUs' history cannot be read: {error}")),
            Ok((report, gpus)) => {
                let counts = |episode: &Episode| makes_unfit(episode, requirements.strict == Some(true));
                for Trouble { latest, .. } in Trouble::all_of(report.episodes.into_iter().filter(counts).collect()) {
                    let gpu = gpus.iter().find(|gpu| Some(gpu.id) == latest.gpu);
                    has_no_driver |= latest.kind == FindingKind::DriverUnavailable;
                    if matches!(latest.kind, FindingKind::GpuLost | FindingKind::GpuUnresponsive) {
                        explained.extend(gpu.and_then(|gpu| gpu.info.uuid.clone()));
                    }
                    reasons.push(reason(&latest, gpu));
                }
            }
        }

        let physical = || present.snapshot.gpus.iter().filter(|gpu| gpu.info.mig.is_none());
        let is_explained = |gpu: &LiveGpu| gpu.info.uuid.as_ref().is_some_and(|uuid| explained.contains(uuid));
        reasons.extend(physical().filter(|gpu| !gpu.status.is_well() && !is_explained(gpu)).map(unobserved));
        reasons.extend(physical().filter_map(why_unchecked));
        let gpu_count = physical().filter(|gpu| gpu.status.is_well()).count();
        if physical().next().is_none() {
            reasons.extend((!has_no_driver).then(|| why_no_gpus(machine, &present)));
        } else {
            let expected = requirements.expect_gpus.filter(|&expected| gpu_count < expected as usize);
            reasons.extend(expected.map(|expected| format!("{gpu_count} of the {expected} expected GPUs answer")));
            reasons.extend(why_xids_are_unseen(machine, is_a_first_look).filter(|_| gpu_count > 0));
        }
        let reasons: Vec<String> = reasons.iter().map(|reason| text::inert(reason)).collect();
        Self { healthy: reasons.is_empty(), reasons, gpu_count: Some(gpu_count), is_a_first_look, simulated: false }
    }
}

fn makes_unfit(episode: &Episode, is_strict: bool) -> bool {
    let least = if is_strict { Severity::Warning } else { Severity::Critical };
    episode.counts_against_the_node() && (episode.severity >= least || episode.action.needs_a_drain())
}

/// `GPU 3: XID 79 (reboot)`: short, since a scheduler shows only the start of it.
fn reason(episode: &Episode, gpu: Option<&Gpu>) -> String {
    let what = match (gpu, episode.number(key::XID)) {
        (Some(gpu), Some(xid)) => format!("{}: XID {xid}", gpu.label()),
        (Some(gpu), None) => format!("{}: {}", gpu.label(), episode.kind.word()),
        (None, _) => episode.summary.trim_end_matches('.').into(),
    };
    format!("{what} ({})", episode.action.word())
}

fn name(gpu: &LiveGpu) -> String {
    let index = gpu.info.index.filter(|_| gpu.status != GpuStatus::Missing).map(|index| format!("GPU {index}"));
    index.or(gpu.info.uuid.clone()).unwrap_or("a GPU".into())
}

/// One call that always fails is some drivers' way of not supporting it. If no check has a value, the driver is sick.
fn why_unchecked(gpu: &LiveGpu) -> Option<String> {
    let reading = gpu.reading.as_ref()?;
    let specs = RULES.iter().map(|rule| rule.spec()).filter(|spec| spec.hardware);
    let needed: Vec<&Metric> = specs.flat_map(|spec| spec.needs).flat_map(|any_of| *any_of).collect();
    let failed = needed.iter().find(|metric| reading.absences.get(metric) == Some(&Absence::Failed))?;
    let is_blind = !needed.iter().any(|metric| reading.values.contains_key(metric));
    Some(format!("{} cannot be checked: {}", name(gpu), reading.unavailable.get(failed)?)).filter(|_| is_blind)
}

fn unobserved(gpu: &LiveGpu) -> String {
    let name = name(gpu);
    let detail = gpu.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    format!("{name} is {}{detail}", word(gpu.status))
}

fn why_no_gpus(machine: &Machine, present: &Present) -> String {
    match &present.driver {
        DriverState::NotInstalled { cause, .. } | DriverState::Failing { cause, .. } => format!("no driver: {cause}"),
        _ => machine.health.iter().find_map(|part| part.not_ready()).unwrap_or("no GPU answers".into()),
    }
}

/// A fatal XID may be all that shows of a fault, so a node whose XIDs nobody can see is not known to be fit.
fn why_xids_are_unseen(machine: &Machine, is_a_first_look: bool) -> Option<String> {
    let sources: Vec<SourceHealth> = machine.health.iter().flat_map(|part| part.sources()).collect();
    let source = |name| sources.iter().find(|source| source.name == name);
    let log = source(SourceHealth::KERNEL_LOG).filter(|log| !log.ok)?;
    let has_events = !is_a_first_look && source(SourceHealth::NVML_EVENTS).is_some_and(|events| events.ok);
    (!has_events).then(|| format!("XIDs cannot be checked: {}", log.detail))
}
