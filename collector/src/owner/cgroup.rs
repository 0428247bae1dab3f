//! The container, pod and Slurm job that a process's cgroup paths name, under cgroup v1 and v2.

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Placement {
    pub(super) container_id: Option<String>,
    pub(super) pod_uid: Option<String>,
    pub(super) slurm_job: Option<String>,
    /// What Slurm names a job's cgroup by from 26.05 on, in place of its number.
    pub(super) sluid: Option<String>,
}

/// Reads `/proc/PID/cgroup`. Where containers nest, the innermost wins.
pub(super) fn placement(cgroup: &str) -> Placement {
    let mut found = Placement::default();
    for path in cgroup.lines().filter_map(|line| line.splitn(3, ':').nth(2)) {
        let mut under_slurm = false;
        for segment in path.split('/') {
            found.container_id = container_id(segment).or(found.container_id);
            found.pod_uid = pod_uid(segment).or(found.pod_uid);
            found.slurm_job = slurm_job(segment).filter(|_| under_slurm).or(found.slurm_job);
            found.sluid = (under_slurm && is_a_sluid(segment)).then(|| segment.into()).or(found.sluid);
            under_slurm |= segment.contains("slurm");
        }
    }
    found
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `<id>`, `docker-<id>.scope`, `crio-<id>.scope`, `libpod-<id>.scope` or `<slice>:cri-containerd:<id>`.
fn container_id(segment: &str) -> Option<String> {
    let id = segment.strip_suffix(".scope").unwrap_or(segment).rsplit(['-', ':']).next()?;
    is_hex(id, 64).then(|| id.into())
}

/// `pod<uid>`, or `kubepods-burstable-pod<uid with underscores>.slice`. A static pod's UID has no dashes.
fn pod_uid(segment: &str) -> Option<String> {
    let rest = segment.strip_prefix("pod").or_else(|| Some(segment.rsplit_once("-pod")?.1))?;
    let uid = rest.split(['.', ':']).next()?.replace('_', "-");
    (matches!(uid.len(), 32 | 36) && is_hex(&uid.replace('-', ""), 32)).then_some(uid)
}

fn slurm_job(segment: &str) -> Option<String> {
    let id = segment.strip_prefix("job_")?;
    id.parse::<u32>().is_ok().then(|| id.into())
}

/// `s` and 13 digits of base 32, such as `sEKNKTV3WPV500`.
pub(crate) fn is_a_sluid(word: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
    word.strip_prefix('s').is_some_and(|digits| digits.len() == 13 && digits.bytes().all(is_digit))
}

#[cfg(test)]
mod tests {
    use super::*;

    const POD: &str = "0a1b2c3d-1111-4222-8333-444455556666";

    #[test]
    fn every_runtime_and_cgroup_driver_gives_its_container_and_pod() {
        let id = "c0".repeat(32);
        let slice = format!("kubepods-besteffort-pod{}.slice", POD.replace('-', "_"));
        let cases = [
            (format!("0::/system.slice/docker-{id}.scope"), None),
            (format!("11:cpu,cpuacct:/docker/{id}\n0::/"), None),
            (format!("0::/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{id}.scope/container"), None),
            (format!("0::/machine.slice/machine-libpod_pod_{}.slice/libpod-{id}.scope", "ee".repeat(32)), None),
            (format!("4:memory:/kubepods/burstable/pod{POD}/{id}"), Some(POD)),
            (format!("0::/kubepods.slice/kubepods-besteffort.slice/{slice}/crio-{id}.scope"), Some(POD)),
            (format!("1:name=systemd:/system.slice/containerd.service/{slice}:cri-containerd:{id}"), Some(POD)),
            (format!("0::/../../{slice}/cri-containerd-{id}.scope"), Some(POD)),
            (format!("0::/docker/{}/kubelet/kubepods/pod{POD}/{id}", "ab".repeat(32)), Some(POD)),
        ];
        for (cgroup, pod) in cases {
            let expected =
                Placement { container_id: Some(id.clone()), pod_uid: pod.map(String::from), ..Placement::default() };
            assert_eq!(placement(&cgroup), expected, "{cgroup}");
        }
    }

    #[test]
    fn a_slurm_job_is_found_under_both_versions() {
        for cgroup in
            ["7:devices:/slurm_n01/uid_1000/job_77/step_batch", "0::/system.slice/slurmstepd.scope/job_77/step_0"]
        {
            assert_eq!(placement(cgroup).slurm_job.as_deref(), Some("77"));
        }
    }

    #[test]
    fn a_look_alike_is_no_owner() {
        for cgroup in [
            "0::/batch/job_77",
            "0::/batch/sEKNKTV3WPV500",
            "0::/system.slice/podman.service",
            "0::/docker/abc123",
            "",
            "0::/pod-é",
        ] {
            assert_eq!(placement(cgroup), Placement::default(), "{cgroup}");
        }
    }
}
