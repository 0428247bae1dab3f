//! The names that schedulers have for GPUs and MIG instances.

use crate::state::KnownGpu;

/// A GPU, or some MIG instances of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Device {
    pub(super) gpu: String,
    pub(super) mig_uuids: Vec<String>,
}

/// The device that is called `name`, which may be:
///
/// | Form | From |
/// |---|---|
/// | `3`, `3.5` (with a GPU instance's id) | dcgm-exporter's folders |
/// | `GPU-<uuid>`, `MIG-<uuid>`, `MIG-GPU-<uuid>/5/0`, each also with `::2` for a replica | NVIDIA's device plugin |
/// | `nvidia3`, `nvidia3/gi5`, each also with `/vgpu2` | GKE's device plugin |
pub(super) fn find(name: &str, known: &[KnownGpu]) -> Option<Device> {
    let name = name.to_lowercase();
    let name = name.split("::").next()?.split("/vgpu").next()?;
    let name = name.strip_prefix("mig-").filter(|rest| rest.starts_with("gpu-")).unwrap_or(name);
    let mut parts = name.split(['.', '/']);
    let own = parts.next()?;
    let gpu_instance: Option<u32> = parts.next().map(|id| id.trim_start_matches("gi").parse()).transpose().ok()?;
    let index: Option<u32> = own.trim_start_matches("nvidia").parse().ok();
    known.iter().find_map(|gpu| {
        let is_named = gpu.uuid.eq_ignore_ascii_case(own) || (index.is_some() && gpu.index == index);
        let is_meant =
            |(uuid, id): &&(String, u32)| uuid.eq_ignore_ascii_case(own) || (is_named && gpu_instance == Some(*id));
        let mig_uuids: Vec<String> = gpu.instances.iter().filter(is_meant).map(|(uuid, _)| uuid.clone()).collect();
        (!mig_uuids.is_empty() || (is_named && gpu_instance.is_none()))
            .then(|| Device { gpu: gpu.uuid.clone(), mig_uuids })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_schedulers_form_finds_its_gpu_or_instances() {
        let instances = vec![("MIG-b1".into(), 5), ("MIG-b2".into(), 5), ("MIG-b3".into(), 6)];
        let known = [
            KnownGpu { uuid: "GPU-aa".into(), index: Some(0), ..KnownGpu::default() },
            KnownGpu { uuid: "GPU-bb".into(), index: Some(1), name: None, instances },
            KnownGpu { uuid: "GPU-cc".into(), ..KnownGpu::default() },
        ];
        let found = |name| find(name, &known).map(|device| [vec![device.gpu], device.mig_uuids].concat().join(" "));
        for (names, expected) in [
            ("0 GPU-aa gpu-AA GPU-aa::3 nvidia0 nvidia0/vgpu1", Some("GPU-aa")),
            ("MIG-b3 MIG-b3::0 1.6 MIG-GPU-bb/6/0 nvidia1/gi6 nvidia1/gi6/vgpu0", Some("GPU-bb MIG-b3")),
            ("1.5", Some("GPU-bb MIG-b1 MIG-b2")),
            ("GPU-cc", Some("GPU-cc")),
            ("2 1.7 0.bak GPU-a MIG-aa nvidia README ::", None),
        ] {
            for name in names.split(' ') {
                assert_eq!(found(name).as_deref(), expected, "{name}");
            }
        }
    }
}
