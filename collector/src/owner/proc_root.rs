//! What `/proc`, the kubelet's log folders and the user database say about a process. Any of these reads may block.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use gpulore_model::Process;
use gpulore_model::text::bounded;
use procfs::FromRead;
use procfs::process::Stat;

use super::{cgroup, command};
use crate::context::Context;

const MAX_FILE_BYTES: u64 = 32 * 1024;
const MAX_ANCESTORS: usize = 64;

/// Changes when a PID is used again, or its process runs another program.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint {
    pub(super) start_ticks: u64,
    comm: String,
}

#[derive(Clone)]
pub(super) struct Details {
    /// Its labels, but for the user.
    pub(super) process: Process,
    /// The real user.
    pub(super) uid: Option<u32>,
}

/// `None` for a PID that is not there. An error means that the proc root, or this user's view of it, is at fault.
pub(super) fn fingerprint(root: &Path, pid: u32) -> io::Result<Option<Fingerprint>> {
    let folder = root.join(pid.to_string());
    let Some(stat) = stat(&folder) else {
        fs::read_dir(root)?;
        let denied =
            File::open(folder.join("stat")).err().filter(|error| error.kind() == io::ErrorKind::PermissionDenied);
        return denied.map_or(Ok(None), Err);
    };
    Ok(Some(Fingerprint { start_ticks: stat.starttime, comm: stat.comm }))
}

/// `None` where the PID may be a stranger's: outside the host's namespace, unless that process has a GPU open.
pub(super) fn details(context: &Context, pid: u32, found: &Fingerprint) -> Option<Details> {
    let root = &context.settings.proc_root;
    let folder = root.join(pid.to_string());
    if !context.in_host_pid_namespace && !has_gpu_open(&folder) {
        return None;
    }
    let cmdline = read(&folder.join("cmdline")).unwrap_or_default();
    let words: Vec<&str> = cmdline.split('\0').collect();
    let exe = fs::read_link(folder.join("exe")).ok().map(|path| path.to_string_lossy().into_owned());
    let name = command::name(words[0], &found.comm, exe.as_deref());
    let placement = cgroup::placement(&read(&folder.join("cgroup")).unwrap_or_default());
    let (namespace, pod) = placement.pod_uid.as_ref().and_then(|uid| pod(&context.settings.pod_log_dir, uid)).unzip();
    let by_sluid = || placement.sluid.map(|sluid| slurm_job_of_ancestor(root, &folder).unwrap_or(sluid));
    let process = Process {
        name: Some(bounded(name)),
        script: command::script(name, &words[1..]).map(bounded),
        slurm_job: placement.slurm_job.or_else(by_sluid),
        container_id: placement.container_id,
        pod_uid: placement.pod_uid,
        pod,
        namespace,
        ..Process::default()
    };
    Some(Details { process, uid: uid(&folder) })
}

/// The number, where this machine has no name for the user.
pub(super) fn user_name(uid: u32) -> String {
    uzers::get_user_by_uid(uid).map_or_else(|| uid.to_string(), |user| bounded(&user.name().to_string_lossy()))
}

/// procfs's own readers refuse a file that is not UTF-8, and a process chooses its name.
fn read(path: &Path) -> Option<String> {
    let mut bytes = Vec::with_capacity(1024);
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn stat(folder: &Path) -> Option<Stat> {
    Stat::from_read(read(&folder.join("stat"))?.as_bytes()).ok()
}

fn uid(folder: &Path) -> Option<u32> {
    let status = read(&folder.join("status"))?;
    status.lines().find_map(|line| line.strip_prefix("Uid:"))?.split_whitespace().next()?.parse().ok()
}

fn has_gpu_open(folder: &Path) -> bool {
    let mut targets =
        fs::read_dir(folder.join("fd")).into_iter().flatten().flatten().flat_map(|fd| fs::read_link(fd.path()));
    targets
        .any(|target| target.to_str().is_some_and(|target| target.starts_with("/dev/nvidia") || target == "/dev/dxg"))
}

/// The kubelet names a pod's log folder `<namespace>_<pod>_<uid>`.
fn pod(log_dir: &Path, uid: &str) -> Option<(String, String)> {
    fs::read_dir(log_dir).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name();
        let (namespace, pod) = name.to_str()?.strip_suffix(uid)?.strip_suffix('_')?.split_once('_')?;
        Some((bounded(namespace), bounded(pod)))
    })
}

/// A job's step daemon gives itself the title `slurmstepd: [3385.0]`. The outermost one counts, since the job's own
/// processes could take such a title too.
fn slurm_job_of_ancestor(root: &Path, folder: &Path) -> Option<String> {
    let parent_of = |(_, child): &(_, Stat)| {
        let folder = root.join(child.ppid.to_string());
        let stat = stat(&folder)?;
        Some((folder, stat))
    };
    let lineage = std::iter::successors(Some((folder.to_path_buf(), stat(folder)?)), parent_of);
    let daemons = lineage.skip(1).take(MAX_ANCESTORS).filter(|(_, stat)| stat.comm.starts_with("slurmstepd"));
    let jobs = daemons.filter_map(|(folder, _)| {
        let title = read(&folder.join("cmdline"))?;
        title.strip_prefix("slurmstepd: [")?.split(['.', ']']).next()?.parse::<u32>().ok()
    });
    jobs.last().map(|job| job.to_string())
}
