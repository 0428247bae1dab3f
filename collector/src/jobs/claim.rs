//! What `gpulore run` tells a recorder. None of it is trusted further than the caller's own job.

use gpulore_model::text::{bounded, inert};
use gpulore_model::{JobEnd, Timestamp};
use serde::{Deserialize, Serialize};

use crate::owner::program_and_script;
use crate::state::KnownGpu;

const MAX_VISIBLE_GPUS: usize = 64;
/// A UUID may be cut short, but `GPU-` alone names nothing.
const SHORTEST_UUID: usize = "GPU-0".len();

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunClaim {
    pub label: String,
    /// Without arguments, such as `python train.py`.
    pub program: String,
    pub started_at: Timestamp,
    /// The entries of `CUDA_VISIBLE_DEVICES`.
    pub visible_gpus: Vec<String>,
    /// Whether CUDA has been told to number the GPUs as NVML does.
    pub in_bus_order: bool,
    pub end: Option<RunEnd>,
}

/// What only a command's parent learns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunEnd {
    pub at: Timestamp,
    pub end: JobEnd,
    /// Of all the processes that have been waited for, however short their lives.
    pub cpu_ms: Option<u64>,
    /// Of the largest of them.
    pub peak_rss_mib: Option<u64>,
    pub host_oom_kill: bool,
}

impl RunClaim {
    /// A child of a run that has this name is gpulore's own, and no part of the job.
    pub const WITNESS: &str = "signal-witness";

    /// Without a `label`, the command's script or program is that.
    pub fn new(label: Option<&str>, command: &[&str], started_at: Timestamp) -> Self {
        let names = program_and_script(command);
        let label = label.map(str::trim).filter(|label| !label.is_empty()).or(names.last().copied());
        let claim = Self {
            label: label.unwrap_or_default().into(),
            program: names.join(" "),
            started_at,
            visible_gpus: Vec::new(),
            in_bus_order: false,
            end: None,
        };
        claim.within_bounds()
    }

    pub(super) fn within_bounds(self) -> Self {
        let label = bounded(&inert(&bounded(self.label.trim())));
        Self {
            label: if label.is_empty() { "unnamed".into() } else { label },
            program: bounded(&self.program),
            visible_gpus: self.visible_gpus.iter().take(MAX_VISIBLE_GPUS).map(|gpu| bounded(gpu)).collect(),
            ..self
        }
    }

    /// The UUIDs of the GPUs that the command was given. Empty unless every entry is certain.
    pub(super) fn given_gpus(&self, known: &[KnownGpu]) -> Vec<String> {
        // CUDA puts the fastest first, and equal ones in NVML's order.
        let indices_agree = self.in_bus_order || known.iter().all(|gpu| gpu.name == known[0].name);
        let is_meant = |gpu: &KnownGpu, entry: &str| match entry.parse::<u32>() {
            Ok(index) => indices_agree && gpu.instances.is_empty() && gpu.index == Some(index),
            Err(_) => {
                let mut uuids = gpu.instances.iter().map(|(uuid, _)| uuid).chain([&gpu.uuid]);
                entry.len() >= SHORTEST_UUID && uuids.any(|uuid| uuid.starts_with(entry))
            }
        };
        let find = |entry: &String| Some(known.iter().find(|gpu| is_meant(gpu, entry))?.uuid.clone());
        self.visible_gpus.iter().map(find).collect::<Option<_>>().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_bounded_and_inert_and_by_default_the_script() {
        let label = |label: Option<&str>, command: &[&str]| RunClaim::new(label, command, Timestamp::EPOCH).label;
        assert_eq!(label(None, &["/venv/bin/python", "-u", "src/train.py", "--key=secret"]), "train.py");
        assert_eq!(label(Some(" "), &["./gmx", "mdrun"]), "gmx");
        assert_eq!(label(Some("a\x1b[2J"), &["sh"]), "a\\u{1b}[2J");
        assert_eq!(label(Some(&"\n".repeat(9)), &[""]), "unnamed");
        assert_eq!(label(Some(&"a\n".repeat(500)), &["sh"]).len(), 128);
    }

    #[test]
    fn cudas_indices_are_believed_only_where_they_must_be_nvmls() {
        let gpu = |index, name: &str| KnownGpu {
            uuid: format!("GPU-{index}abc"),
            index: Some(index),
            name: Some(name.into()),
            instances: Vec::new(),
        };
        let given = |entries: &str, in_bus_order, second: &str| {
            let visible_gpus = entries.split(',').map(Into::into).collect();
            let claim = RunClaim { visible_gpus, in_bus_order, ..RunClaim::new(None, &["sh"], Timestamp::EPOCH) };
            claim.given_gpus(&[gpu(0, "T4"), gpu(1, second)]).join(",")
        };
        assert_eq!(given("1,0", false, "T4"), "GPU-1abc,GPU-0abc");
        assert_eq!(given("1", false, "H100"), "");
        assert_eq!(given("1", true, "H100"), "GPU-1abc");
        assert_eq!(given("GPU-1a", false, "H100"), "GPU-1abc");
        assert_eq!([given("0,7", true, "T4"), given("-1", true, "T4"), given("", true, "T4")], ["", "", ""]);
    }
}
