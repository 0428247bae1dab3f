//! The value of `--gpus`.

use std::str::FromStr;

use crate::GpuInfo;
use crate::text::quoted;

/// The GPUs that `--gpus` names, by index or UUID. A MIG instance goes with its parent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuFilter {
    indices: Vec<u32>,
    uuids: Vec<String>,
}

impl GpuFilter {
    /// Whether a GPU that holds `index` now is among them.
    pub fn allows(&self, index: Option<u32>, info: &GpuInfo) -> bool {
        let mut own = info.uuid.iter().chain(info.mig.as_ref().map(|mig| &mig.parent_uuid));
        index.is_some_and(|index| self.indices.contains(&index))
            || own.any(|own| self.uuids.iter().any(|uuid| uuid.eq_ignore_ascii_case(own)))
    }
}

impl FromStr for GpuFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut filter = Self { indices: Vec::new(), uuids: Vec::new() };
        for item in text.split([',', ' ']).filter(|item| !item.is_empty()) {
            let is_uuid = item.get(..4).is_some_and(|prefix| prefix.eq_ignore_ascii_case("GPU-"))
                && item.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            match item.parse() {
                Ok(index) => filter.indices.push(index),
                Err(_) if is_uuid => filter.uuids.push(item.into()),
                Err(_) => return Err(format!("{} is neither an index nor a UUID that begins with GPU-", quoted(item))),
            }
        }
        if filter.indices.is_empty() && filter.uuids.is_empty() { Err("no GPU is named".into()) } else { Ok(filter) }
    }
}

impl std::fmt::Display for GpuFilter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let items: Vec<String> = self.indices.iter().map(u32::to_string).chain(self.uuids.iter().cloned()).collect();
        f.write_str(&items.join(","))
    }
}
