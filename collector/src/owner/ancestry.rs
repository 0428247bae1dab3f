//! What a process's ancestors say of it: who launched it, its Slurm job, and where its job's process tree begins.

use std::path::Path;

use procfs::process::Stat;

use super::{cgroup, command};
use crate::proc_files::{self, Identity};

const MAX_ANCESTORS: usize = 64;

/// The programs, scripts and modules that start a job's ranks, on the first node and on the others.
const LAUNCHERS: &[&str] = &[
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
    "deepspeed",
    "deepspeed.launcher.runner",
    "deepspeed.launcher.launch",
    "horovodrun",
    "mpirun",
    "mpiexec",
    "orterun",
    "orted",
    "prterun",
    "prted",
    "hydra_pmi_proxy",
];

/// A process, then its parent, and so on.
pub(super) struct Ancestry<'a> {
    proc_root: &'a Path,
    line: Vec<Stat>,
}

impl<'a> Ancestry<'a> {
    pub(super) fn of(proc_root: &'a Path, pid: u32) -> Self {
        let parent_of = |child: &Stat| proc_files::stat(proc_root, child.ppid.unsigned_abs());
        let line = std::iter::successors(proc_files::stat(proc_root, pid), parent_of).take(MAX_ANCESTORS).collect();
        Self { proc_root, line }
    }

    pub(super) fn identities(&self) -> Vec<Identity> {
        self.line.iter().map(Identity::of).collect()
    }

    fn read(&self, process: &Stat, file: &str) -> String {
        proc_files::read(self.proc_root, process.pid.unsigned_abs(), file).unwrap_or_default()
    }

    /// The outermost, since one launcher may start others. It may be on a GPU itself.
    pub(super) fn launcher(&self, own_cmdline: &str) -> Option<Identity> {
        let (own, ancestors) = self.line.split_first()?;
        let ancestor = ancestors.iter().rfind(|process| is_a_launcher(&self.read(process, "cmdline"), &process.comm));
        ancestor.or(is_a_launcher(own_cmdline, &own.comm).then_some(own)).map(Identity::of)
    }

    /// The job whose step daemon it runs under, and that daemon's child. The daemon's title is `slurmstepd: [3385.0]`.
    /// The outermost one of root's counts, since anyone's process can take such a title.
    pub(super) fn slurm_step(&self) -> Option<(String, Identity)> {
        self.line.array_windows().rev().find_map(|[child, daemon]| {
            let title = daemon.comm.starts_with("slurmstepd").then(|| self.read(daemon, "cmdline"))?;
            let job: u32 = title.strip_prefix("slurmstepd: [")?.split(['.', ']']).next()?.parse().ok()?;
            let is_roots = proc_files::uid(self.proc_root, daemon.pid.unsigned_abs()) == Some(0);
            is_roots.then(|| (job.to_string(), Identity::of(child)))
        })
    }

    /// The outermost of those that are in the same container or job by their cgroups.
    pub(super) fn outermost_in(&self, placement: &cgroup::Placement) -> Option<Identity> {
        let is_inside = |process: &&Stat| cgroup::placement(&self.read(process, "cgroup")) == *placement;
        self.line.iter().take_while(is_inside).last().map(Identity::of)
    }
}

fn is_a_launcher(cmdline: &str, comm: &str) -> bool {
    let words: Vec<&str> = cmdline.split('\0').collect();
    let name = command::name(words[0], comm, None);
    // Distributions add the flavour, as in `mpirun.openmpi` and `mpiexec.hydra`.
    let program = command::script(name, &words[1..]).or(name.split('.').next());
    program.is_some_and(|program| LAUNCHERS.contains(&program))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_is_known_by_its_program_script_or_module_and_never_by_an_argument() {
        let launches = |line: &str| is_a_launcher(&line.replace(' ', "\0"), "pt_elastic");
        for line in [
            "/venv/bin/python3.12 /venv/bin/torchrun --nproc-per-node 8 train.py",
            "python -u -m torch.distributed.launch train.py",
            "python /venv/bin/accelerate launch train.py",
            "python -u -m deepspeed.launcher.launch --world_info=e30= train.py",
            "/usr/bin/mpirun.openmpi -np 4 gmx_mpi",
            "/opt/mpich/bin/hydra_pmi_proxy --control-port n1:4000",
        ] {
            assert!(launches(line), "{line}");
        }
        for line in ["bash -c torchrun", "python sweep.py torchrun", "python deepspeed.py", "vim mpirun", ""] {
            assert!(!launches(line), "{line}");
        }
    }
}
