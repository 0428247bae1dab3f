//! How many cores a job may use: by its processes' affinities, which reflect their cpusets, and by its cgroups' quotas.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use crate::proc_files;

pub(super) const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// The kernel's own limit.
const MAX_CPUS: u32 = 8192;

/// The cores that a process's main thread may run on.
pub(super) fn affinity(proc_root: &Path, pid: u32) -> Option<BTreeSet<u32>> {
    parse_list(&proc_files::status_field(proc_root, pid, "Cpus_allowed_list")?)
}

/// `0-3,8`
fn parse_list(list: &str) -> Option<BTreeSet<u32>> {
    let mut cores = BTreeSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend(first.parse().ok()?..=last.parse::<u32>().ok()?.min(MAX_CPUS));
    }
    Some(cores)
}

/// The least quota, in cores, on the cgroups in a `/proc/PID/cgroup` and above them. Infinite without one, and `None`
/// for a cgroup outside this process's cgroup namespace, such as another pod's.
pub(super) fn quota(cgroup_root: &Path, cgroups: &str) -> Option<f64> {
    let mut least = f64::INFINITY;
    for line in cgroups.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let (controllers, path) = fields.next().zip(fields.next())?;
        let (mount, files) = match controllers {
            "" => (cgroup_root.to_path_buf(), &["cpu.max"][..]),
            _ if controllers.split(',').any(|name| name == "cpu") => {
                (cgroup_root.join("cpu"), &["cpu.cfs_quota_us", "cpu.cfs_period_us"][..])
            }
            _ => continue,
        };
        let path = Path::new(path.trim_start_matches('/'));
        if path.components().any(|part| part == Component::ParentDir) {
            return None;
        }
        for group in path.ancestors() {
            let read = |file| std::fs::read_to_string(mount.join(group).join(file)).unwrap_or_default();
            let text: String = files.iter().map(read).collect();
            // Without a quota, the first number is `max` or -1.
            if let Ok([quota, period]) =
                <[_; 2]>::try_from(Vec::from_iter(text.split_whitespace().flat_map(str::parse::<u64>)))
            {
                least = least.min(quota as f64 / period as f64);
            }
        }
    }
    Some(least)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cores_has_ranges_and_single_ones() {
        assert_eq!(parse_list("0-2,8"), Some(BTreeSet::from([0, 1, 2, 8])));
        assert_eq!(parse_list(""), None);
    }

    #[test]
    fn the_least_quota_of_any_ancestor_counts_under_both_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/cpu.max", "250000 100000\n"),
            ("pod/container/cpu.max", "max 100000\n"),
            ("cpu/docker/cpu.cfs_quota_us", "-1\n"),
            ("cpu/docker/cpu.cfs_period_us", "100000\n"),
            ("cpu/docker/c0/cpu.cfs_quota_us", "50000\n"),
            ("cpu/docker/c0/cpu.cfs_period_us", "100000\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(quota(root.path(), "0::/pod/container\n"), Some(2.5));
        assert_eq!(quota(root.path(), "5:cpuset:/pod\n4:cpu,cpuacct:/docker/c0\n0::/\n"), Some(0.5));
        assert_eq!(quota(root.path(), "4:cpu,cpuacct:/docker\n"), Some(f64::INFINITY));
        assert_eq!(quota(root.path(), "0::/../../pod/container\n"), None);
    }
}
