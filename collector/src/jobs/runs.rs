//! The runs that are under way. A memo keeps them for the next recorder, which so labels their processes at once.
//!
//! A caller cannot name the processes to label. They are the descendants of its own parent, which must be the same
//! user's, and of those only that user's. Root's claim covers every user's.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{JobKey, JobKind, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::claim::RunClaim;
use crate::context::Now;
use crate::outlet::Outlet;
use crate::proc_files::{self, Identity};

const MEMO: &str = "collector.runs";
const MAX_RUNS_OF_A_USER: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) job: JobKey,
    /// The process that made the claim.
    pub(super) caller: Identity,
    /// The `gpulore run` that the command is a child of. It adopts the command's orphans too.
    pub(super) root: Identity,
    uid: u32,
    pub(super) user: Option<String>,
    pub(super) claim: RunClaim,
    /// Whether no earlier recorder has kept an account of it.
    #[serde(skip)]
    pub(super) is_new: bool,
    /// As last seen. They stay the run's if its root is killed.
    #[serde(skip)]
    members: Arc<HashSet<Identity>>,
}

pub(crate) struct Runs {
    outlet: Arc<Outlet>,
    boot_id: Option<String>,
    runs: Mutex<Vec<Run>>,
}

impl Runs {
    pub(crate) fn recall(outlet: Arc<Outlet>, boot_id: Option<String>) -> Self {
        let remembered = outlet.recall::<(Option<String>, Vec<Run>)>(MEMO).filter(|(then, _)| *then == boot_id);
        Self { runs: Mutex::new(remembered.map(|(_, runs)| runs).unwrap_or_default()), outlet, boot_id }
    }

    fn remember(&self, runs: &[Run]) {
        let under_way: Vec<&Run> = runs.iter().filter(|run| run.claim.end.is_none()).collect();
        self.outlet.remember(MEMO, &(&self.boot_id, under_way));
    }

    pub(crate) fn claim(
        &self,
        proc_root: &Path,
        now: Now,
        pid: u32,
        uid: u32,
        user: Option<String>,
        claim: RunClaim,
    ) -> Result<JobKey, String> {
        let unseen = || format!("the recorder does not see this process in its {}", proc_root.display());
        let stat = proc_files::stat(proc_root, pid).ok_or_else(unseen)?;
        let caller = Identity::of(&stat);
        let parent = proc_files::stat(proc_root, stat.ppid.unsigned_abs()).map(|parent| Identity::of(&parent));
        let own_parent = parent.filter(|parent| proc_files::uid(proc_root, parent.pid) == Some(uid));
        let mut claim = claim.within_bounds();
        let mut runs = self.runs.lock();
        let known = runs.iter().position(|run| run.caller == caller);
        claim.started_at = match known {
            Some(known) => runs[known].claim.started_at,
            None => claim.started_at.min(now.wall).max(birth(caller, now) - SECOND_MS),
        };
        if let Some(end) = &mut claim.end {
            end.at = end.at.min(now.wall).max(claim.started_at);
        }
        let job = if let Some(known) = known {
            let run = &mut runs[known];
            run.claim.end = run.claim.end.take().or(claim.end);
            run.job.clone()
        } else {
            if runs.iter().filter(|run| run.uid == uid && run.claim.end.is_none()).count() >= MAX_RUNS_OF_A_USER {
                return Err(format!("one user may have {MAX_RUNS_OF_A_USER} runs at a time"));
            }
            // A run that is over has nothing to label, and its caller may have been adopted by another process.
            let root = if claim.end.is_some() { Some(caller) } else { own_parent };
            let root = root.ok_or("a user may label only their own processes, and the caller's parent is none")?;
            let boot = self.boot_id.as_deref().unwrap_or_default();
            let job = JobKey::new(JobKind::Run, &claim.label, format!("{boot:.8}-{pid}-{}", caller.start_ticks));
            runs.push(Run { job: job.clone(), caller, root, uid, user, claim, is_new: true, members: Arc::default() });
            job
        };
        self.remember(&runs);
        Ok(job)
    }

    /// The innermost run that a process of `uid`'s is under. `lineage` is that process, its parent, and so on.
    pub(crate) fn around(&self, lineage: &[Identity], uid: Option<u32>) -> Option<JobKey> {
        let runs = self.runs.lock();
        let allowed = || runs.iter().rev().filter(|run| run.uid == 0 || Some(run.uid) == uid);
        let by_root = lineage.iter().find_map(|ancestor| allowed().find(|run| run.root == *ancestor));
        let by_member = || allowed().find(|run| lineage.iter().any(|ancestor| run.members.contains(ancestor)));
        by_root.or_else(by_member).map(|run| run.job.clone())
    }

    pub(crate) fn is_any_under_way(&self) -> bool {
        self.runs.lock().iter().any(|run| run.claim.end.is_none())
    }

    pub(super) fn all(&self) -> Vec<Run> {
        self.runs.lock().clone()
    }

    pub(super) fn set_members(&self, job: &JobKey, members: HashSet<Identity>) {
        if let Some(run) = self.runs.lock().iter_mut().find(|run| run.job == *job) {
            run.members = Arc::new(members);
        }
    }

    pub(super) fn remove(&self, job: &JobKey) {
        let mut runs = self.runs.lock();
        runs.retain(|run| run.job != *job);
        self.remember(&runs);
    }
}

fn birth(process: Identity, now: Now) -> Timestamp {
    now.wall - proc_files::ticks_to_ms(proc_files::ticks_in(now.since_boot).saturating_sub(process.start_ticks))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::outlet::MemoryStore;

    const NOW: Now = Now { wall: Timestamp(1 << 40), awake: Duration::ZERO, since_boot: Duration::from_secs(60) };

    fn process(pid: u32) -> Identity {
        Identity { pid, start_ticks: 0 }
    }

    /// Each process is its PID, its parent and its user.
    fn staged(processes: &[(u32, u32, u32)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (pid, parent, uid) in processes {
            let folder = root.path().join(pid.to_string());
            std::fs::create_dir(&folder).unwrap();
            std::fs::write(folder.join("stat"), format!("{pid} (x) S {parent}{}", " 0".repeat(48))).unwrap();
            std::fs::write(folder.join("status"), format!("Uid:\t{uid}\t{uid}\n")).unwrap();
        }
        root
    }

    #[test]
    fn a_user_labels_only_their_own_processes_and_the_next_recorder_of_this_boot_knows_it() {
        let root = staged(&[(1, 0, 0), (10, 1, 1000), (11, 10, 1000), (20, 10, 1000), (21, 20, 1000), (30, 1, 1000)]);
        let store = Arc::new(MemoryStore::default());
        let of_boot = |boot: &str| Runs::recall(store.outlet(), Some(boot.into()));
        let runs = of_boot("a");
        let claim = |pid, label| {
            runs.claim(root.path(), NOW, pid, 1000, None, RunClaim::new(Some(label), &["sh"], Timestamp::EPOCH))
        };
        assert!(claim(30, "all").unwrap_err().contains("their own processes"));
        assert!(claim(99, "unseen").unwrap_err().contains("does not see"));
        let outer = claim(11, "outer").unwrap();
        let inner = claim(21, "inner").unwrap();
        assert_eq!(claim(11, "renamed").unwrap(), outer);
        assert_eq!(runs.all()[0].claim.started_at, NOW.wall - 61_000, "it cannot begin long before its caller");

        for runs in [&runs, &of_boot("a")] {
            assert_eq!(runs.around(&[12, 10, 1].map(process), Some(1000)).as_ref(), Some(&outer));
            assert_eq!(runs.around(&[22, 20, 10, 1].map(process), Some(1000)).as_ref(), Some(&inner));
            assert_eq!(runs.around(&[12, 10, 1].map(process), Some(1001)), None);
            assert_eq!(runs.around(&[30, 1].map(process), Some(1000)), None);
        }
        assert!(of_boot("b").all().is_empty());
    }
}
