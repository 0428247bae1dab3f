//! What `/proc`, the kubelet's log folders and the user database say about a process. Any of these reads may block.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use gpulore_model::text::bounded;
use gpulore_model::{JobKind, Process, ProcessState, Vitals};

use super::ancestry::Ancestry;
use super::{cgroup, command};
use crate::context::Context;
use crate::proc_files::{self, Identity};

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
    /// Itself, its parent, and so on.
    pub(super) lineage: Vec<Identity>,
    /// Where its job's process tree begins, unless a run claims it.
    pub(super) tree_root: Option<Identity>,
}

/// `None` for a PID that is not there. An error means that the proc root, or this user's view of it, is at fault.
pub(super) fn fingerprint(root: &Path, pid: u32) -> io::Result<Option<(Fingerprint, Vitals)>> {
    let folder = root.join(pid.to_string());
    let Some(stat) = proc_files::stat(root, pid) else {
        fs::read_dir(root)?;
        let denied =
            File::open(folder.join("stat")).err().filter(|error| error.kind() == io::ErrorKind::PermissionDenied);
        return denied.map_or(Ok(None), Err);
    };
    let state = match stat.state {
        'R' => Some(ProcessState::Running),
        'S' | 'I' => Some(ProcessState::Sleeping),
        'D' => Some(ProcessState::Blocked),
        'Z' | 'X' => Some(ProcessState::Zombie),
        'T' | 't' => Some(ProcessState::Stopped),
        _ => None,
    };
    let vitals = Vitals::new(state, Some(proc_files::rss_bytes(&stat) >> 20));
    Ok(Some((Fingerprint { start_ticks: stat.starttime, comm: stat.comm }, vitals)))
}

/// `None` where the PID may be a stranger's: outside the host's namespace, unless that process has a GPU open.
pub(super) fn details(context: &Context, pid: u32, found: &Fingerprint) -> Option<Details> {
    let root = &context.settings.proc_root;
    let folder = root.join(pid.to_string());
    if !context.in_host_pid_namespace && !has_gpu_open(&folder) {
        return None;
    }
    let cmdline = proc_files::read(root, pid, "cmdline").unwrap_or_default();
    let words: Vec<&str> = cmdline.split('\0').collect();
    let exe = fs::read_link(folder.join("exe")).ok().map(|path| path.to_string_lossy().into_owned());
    let name = command::name(words[0], &found.comm, exe.as_deref());
    let placement = cgroup::placement(&proc_files::read(root, pid, "cgroup").unwrap_or_default());
    let (namespace, pod) = placement.pod_uid.as_ref().and_then(|uid| pod(&context.settings.pod_log_dir, uid)).unzip();
    let ancestry = Ancestry::of(root, pid);
    let (job_of_step, top_of_step) = ancestry.slurm_step().unzip();
    let slurm_job = placement.slurm_job.clone().or(job_of_step).or(placement.sluid.clone());
    let launcher = ancestry.launcher(&cmdline);
    let process = Process {
        name: Some(bounded(name)),
        script: command::script(name, &words[1..]).map(bounded),
        slurm_array_task: slurm_job.as_ref().and_then(|job| array_task(&proc_files::environment(root, pid)?, job)),
        slurm_job,
        container_id: placement.container_id.clone(),
        pod_uid: placement.pod_uid.clone(),
        pod,
        namespace,
        launcher: launcher.map(|launcher| format!("{}@{}", launcher.pid, launcher.start_ticks)),
        ..Process::default()
    };
    let lineage = ancestry.identities();
    let tree_root = match process.job().kind {
        JobKind::Pid => lineage.first().copied(),
        JobKind::Launcher => launcher,
        _ => top_of_step.or_else(|| ancestry.outermost_in(&placement)),
    };
    Some(Details { process, uid: proc_files::uid(root, pid), lineage, tree_root })
}

/// `2_7`, from the numbers that Slurm gives to a task of `job`. Nothing else of an environment is looked at.
fn array_task(environment: &str, job: &str) -> Option<String> {
    let number = |name| environment.split('\0').find_map(|entry| entry.strip_prefix(name))?.parse::<u32>().ok();
    number("SLURM_JOB_ID=").filter(|own| own.to_string() == job)?;
    Some(format!("{}_{}", number("SLURM_ARRAY_JOB_ID=")?, number("SLURM_ARRAY_TASK_ID=")?))
}

/// The number, where this machine has no name for the user.
pub(super) fn user_name(uid: u32) -> String {
    uzers::get_user_by_uid(uid).map_or_else(|| uid.to_string(), |user| bounded(&user.name().to_string_lossy()))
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
