//! What one job's processes use of the host, from samples of them all.
//!
//! CPU time is exact, also for a loader that lives between two samples: the kernel adds it to its parent's. Waiting is
//! known only of the threads that a sample finds, so their share of waiting is taken for the whole tree's.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use gpulore_model::TreeUsage;
use procfs::process::Stat;

use super::claim::RunClaim;
use super::cores;
use crate::proc_files::{self, Identity};

/// With fewer, one wait for a disk would look like a habit.
const LEAST_SAMPLES: u32 = 4;
/// Affinities and quotas seldom change, so they are read in the samples 1, 2, 4 and so on, and then in every 16th.
const SAMPLES_PER_LIMITS: u32 = 16;
/// A tree that uses this many times its allowed cores has threads that are not bound as its main threads are.
const CLEARLY_MORE: f64 = 1.25;

#[derive(Default)]
struct Member {
    parent: u32,
    own_ticks: u64,
    /// Of the children that it has waited for.
    children_ticks: u64,
    threads: HashMap<u32, ThreadTimes>,
}

/// From `schedstat`.
#[derive(Clone, Copy, Default, PartialEq)]
struct ThreadTimes {
    running_ns: u64,
    waiting_ns: u64,
}

#[derive(Default)]
pub(super) struct Tree {
    members: HashMap<Identity, Member>,
    /// A process that is found and started before this has used some of its time before the tree was watched.
    known_since_ticks: u64,
    samples: u32,
    /// In how many of them some thread was waiting for a disk.
    blocked_samples: u32,
    measured_ms: i64,
    cpu_ticks: u64,
    /// `None` until some thread's have been read.
    threads: Option<ThreadTimes>,
    peak_rss_bytes: u64,
    affinity_cores: Option<usize>,
    quota_cores: Option<f64>,
    /// How many files the last sample read.
    pub(super) cost: u32,
}

impl Tree {
    /// All the time of a process that starts at `known_since_ticks` or later is counted.
    pub(super) fn new(known_since_ticks: u64) -> Self {
        Self { known_since_ticks, ..Self::default() }
    }

    pub(super) fn members(&self) -> impl Iterator<Item = Identity> {
        self.members.keys().copied()
    }

    /// `living` are its processes at `now_ticks`. If the totals begin at an earlier time, that was `passed_ms` ago.
    pub(super) fn sample(&mut self, proc_root: &Path, living: &HashSet<Identity>, now_ticks: u64, passed_ms: i64) {
        let stats = living.iter().filter_map(|process| process.stat(proc_root));
        let stats: Vec<Stat> = stats.filter(|stat| stat.comm != RunClaim::WITNESS).collect();
        let mut before = std::mem::take(&mut self.members);
        if stats.is_empty() {
            return;
        }
        self.cost = living.len() as u32;
        let counted_already = ticks_of_the_dead(&before, &stats);
        let mut is_blocked = false;
        let mut working = Vec::new();
        for stat in &stats {
            let identity = Identity::of(stat);
            let known = before.remove(&identity);
            let counts = known.is_some() || identity.start_ticks >= self.known_since_ticks;
            let known = known.unwrap_or_default();
            let mut member = Member {
                parent: stat.ppid.unsigned_abs(),
                own_ticks: stat.utime.saturating_add(stat.stime),
                children_ticks: stat.cutime.saturating_add(stat.cstime).unsigned_abs(),
                threads: known.threads,
            };
            let own_rise = member.own_ticks.saturating_sub(known.own_ticks);
            if counts {
                let inherited = counted_already.get(&identity.pid).copied().unwrap_or_default();
                let children_rise =
                    member.children_ticks.saturating_sub(known.children_ticks).saturating_sub(inherited);
                self.cpu_ticks = self.cpu_ticks.saturating_add(own_rise).saturating_add(children_rise);
            }
            is_blocked |= stat.state == 'D';
            // The threads of a process that has not run have nothing new to say.
            if own_rise > 0 || member.threads.is_empty() {
                is_blocked |= self.sample_threads(proc_root, stat, &mut member.threads, counts);
            }
            working.extend((own_rise > 0).then_some(identity.pid));
            self.members.insert(identity, member);
        }
        self.samples += 1;
        self.blocked_samples += u32::from(is_blocked);
        self.measured_ms += passed_ms;
        self.known_since_ticks = now_ticks;
        let rss_bytes = stats.iter().map(proc_files::rss_bytes).fold(0, u64::saturating_add);
        self.peak_rss_bytes = self.peak_rss_bytes.max(rss_bytes);
        // A shell that only waits is often free to run anywhere, so those that work count.
        if self.affinity_cores.is_none() && working.is_empty() {
            self.read_limits(proc_root, &Vec::from_iter(self.members().map(|member| member.pid)));
        } else if self.samples.is_power_of_two() || self.samples.is_multiple_of(SAMPLES_PER_LIMITS) {
            self.read_limits(proc_root, &working);
        }
    }

    /// Returns whether a thread other than the main one is waiting for a disk.
    fn sample_threads(
        &mut self,
        proc_root: &Path,
        stat: &Stat,
        known: &mut HashMap<u32, ThreadTimes>,
        counts: bool,
    ) -> bool {
        let pid = stat.pid.unsigned_abs();
        let ids: Vec<u32> = if stat.num_threads > 1 {
            let folders = std::fs::read_dir(proc_root.join(format!("{pid}/task"))).into_iter().flatten().flatten();
            folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).collect()
        } else {
            vec![pid]
        };
        let before = std::mem::take(known);
        let mut is_blocked = false;
        // `/proc` has a folder for each thread too, though it lists none.
        for (id, times) in ids.into_iter().filter_map(|id| Some((id, thread_times(proc_root, id)?))) {
            self.cost += 1;
            known.insert(id, times);
            let earlier = before.get(&id).copied().unwrap_or_default();
            let total = self.threads.get_or_insert_default();
            if counts {
                total.running_ns = total.running_ns.saturating_add(times.running_ns.saturating_sub(earlier.running_ns));
                total.waiting_ns = total.waiting_ns.saturating_add(times.waiting_ns.saturating_sub(earlier.waiting_ns));
            }
            if id != pid && times != earlier && !is_blocked {
                self.cost += 1;
                let stat = proc_files::read(proc_root, pid, &format!("task/{id}/stat")).unwrap_or_default();
                is_blocked = stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('D'));
            }
        }
        is_blocked
    }

    fn read_limits(&mut self, proc_root: &Path, pids: &[u32]) {
        let Some(&any) = pids.first() else { return };
        let cores: BTreeSet<u32> = pids.iter().filter_map(|&pid| cores::affinity(proc_root, pid)).flatten().collect();
        if let Some(cgroups) = proc_files::read(proc_root, any, "cgroup").filter(|_| !cores.is_empty()) {
            self.affinity_cores = Some(cores.len());
            self.quota_cores = cores::quota(cores::CGROUP_ROOT.as_ref(), &cgroups);
        }
    }

    /// `whole` is the CPU time of its whole life and how long that was, where a parent has told them.
    pub(super) fn usage(&self, whole: Option<(i64, i64)>) -> TreeUsage {
        let sampled_ms = proc_files::ticks_to_ms(self.cpu_ticks);
        // A parent learns nothing of the processes that outlive its child.
        let (cpu_ms, measured_ms) = whole.filter(|&(ms, _)| ms >= sampled_ms).unwrap_or((sampled_ms, self.measured_ms));
        let mut usage = TreeUsage::default();
        usage.measured_ms = measured_ms;
        usage.cpu_ms = (measured_ms > 0).then_some(cpu_ms);
        usage.cpu_wait_ms = usage.cpu_ms.zip(self.threads).map(|(cpu_ms, threads)| {
            (cpu_ms as f64 * threads.waiting_ns as f64 / threads.running_ns.max(1) as f64) as i64
        });
        usage.io_wait_ms = (self.samples >= LEAST_SAMPLES)
            .then(|| measured_ms * i64::from(self.blocked_samples) / i64::from(self.samples));
        usage.peak_rss_mib = (self.samples > 0).then_some(self.peak_rss_bytes >> 20);
        let allowed = self.affinity_cores.zip(self.quota_cores).map(|(cores, quota)| quota.min(cores as f64));
        usage.allowed_cores =
            allowed.filter(|cores| sampled_ms as f64 <= CLEARLY_MORE * cores * self.measured_ms.max(1000) as f64);
        let why = if self.samples < LEAST_SAMPLES {
            Some("its processes were watched too briefly")
        } else if usage.cpu_wait_ms.is_none() {
            Some("this kernel does not say how long threads wait for a core")
        } else if self.affinity_cores.is_none() {
            Some("the cores that it may use could not be read")
        } else if self.quota_cores.is_none() {
            Some("its CPU quota cannot be seen from gpulore's own container")
        } else {
            usage.allowed_cores.is_none().then_some("its threads are bound to other cores than its main threads")
        };
        usage.unreadable = why.map(Into::into);
        usage
    }
}

fn thread_times(proc_root: &Path, id: u32) -> Option<ThreadTimes> {
    let text = proc_files::read(proc_root, id, "schedstat")?;
    let mut numbers = text.split_whitespace().map(|number| number.parse().ok());
    // Some kernels have the file, and keep it at 0.
    Some(ThreadTimes { running_ns: numbers.next()??, waiting_ns: numbers.next()?? })
        .filter(|times| times.running_ns > 0)
}

/// By the PID of a living member, the ticks that were counted of its dead descendants. They will be in its own total
/// for its children, and must not count again.
fn ticks_of_the_dead(before: &HashMap<Identity, Member>, living: &[Stat]) -> HashMap<u32, u64> {
    let living: HashSet<Identity> = living.iter().map(Identity::of).collect();
    let dead = before.iter().filter(|(process, _)| !living.contains(process));
    let dead: HashMap<u32, &Member> = dead.map(|(process, member)| (process.pid, member)).collect();
    let mut ticks = HashMap::<u32, u64>::new();
    for member in dead.values() {
        let ancestors = std::iter::successors(Some(member.parent), |parent| Some(dead.get(parent)?.parent));
        if let Some(heir) = ancestors.take(dead.len() + 1).last() {
            let total = ticks.entry(heir).or_default();
            *total = total.saturating_add(member.own_ticks).saturating_add(member.children_ticks);
        }
    }
    ticks
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A process in a staged `/proc`. Its CPU times are in ticks, of which there are 100 to a second.
    #[derive(Clone, Copy, Default)]
    struct Staged {
        pid: u32,
        parent: u32,
        start_ticks: u64,
        own: u64,
        children: u64,
        is_blocked: bool,
    }

    /// One second after the last sample. Every process has waited three times as long as it ran.
    fn sample(tree: &mut Tree, processes: &[Staged]) -> TreeUsage {
        let root = tempfile::tempdir().unwrap();
        for &Staged { pid, parent, start_ticks, own, children, is_blocked } in processes {
            let folder = root.path().join(pid.to_string());
            std::fs::create_dir(&folder).unwrap();
            let state = if is_blocked { 'D' } else { 'S' };
            let stat =
                format!("{pid} (x) {state} {parent}{} {own} 0 {children} 0 0 0 1 0 {start_ticks}", " 0".repeat(9));
            std::fs::write(folder.join("stat"), stat + &" 0".repeat(30)).unwrap();
            std::fs::write(folder.join("schedstat"), format!("{own} {} 1\n", 3 * own)).unwrap();
        }
        let living = processes.iter().map(|it| Identity { pid: it.pid, start_ticks: it.start_ticks }).collect();
        tree.sample(root.path(), &living, 1000, 1000);
        tree.usage(None)
    }

    #[test]
    fn every_tick_counts_once_whether_its_process_is_seen_dies_or_is_never_seen() {
        let mut tree = Tree::new(1000);
        let trainer = Staged { pid: 10, parent: 1, own: 5000, children: 700, ..Staged::default() };
        let loader = Staged { pid: 11, parent: 10, start_ticks: 1000, own: 30, ..Staged::default() };
        let decoder = Staged { pid: 12, parent: 11, own: 5, ..loader };
        assert_eq!(sample(&mut tree, &[trainer]).cpu_ms, Some(0), "what it used before is not counted");
        let trainer = Staged { own: 5010, is_blocked: true, ..trainer };
        assert_eq!(sample(&mut tree, &[trainer, loader, decoder]).cpu_ms, Some(450));
        // The two went on for 15 ticks before they died, and another loader lived for 50 between the samples.
        let trainer = Staged { children: 700 + 35 + 15 + 50, is_blocked: false, ..trainer };
        let usage = sample(&mut tree, &[trainer]);
        assert_eq!((usage.cpu_ms, usage.cpu_wait_ms, usage.io_wait_ms), (Some(1100), Some(3300), None));
        assert!(usage.unreadable.unwrap().contains("too briefly"));

        let usage = sample(&mut tree, &[trainer]);
        assert_eq!((usage.measured_ms, usage.io_wait_ms, usage.allowed_cores), (4000, Some(1000), None));
        assert!(usage.unreadable.unwrap().contains("could not be read"));
        assert_eq!(tree.usage(Some((2000, 5000))).cpu_wait_ms, Some(6000));
        assert_eq!(tree.usage(Some((10, 5000))).cpu_ms, Some(1100));
    }
}
