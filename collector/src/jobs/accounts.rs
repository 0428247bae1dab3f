//! The source that keeps the jobs' accounts: of each run, and of each other job while it has a process on a GPU.
//!
//! A young job is sampled each second. An older or larger one is sampled less often, so that the cost stays small
//! whatever runs on the machine.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::{JobAccount, JobEnd, JobKey, JobKind, Record, Timestamp};

use super::family::Family;
use super::runs::Run;
use super::tree::Tree;
use crate::context::{Context, Now};
use crate::owner::Holder;
use crate::proc_files::{self, Identity};
use crate::source::Source;
use crate::state::{self, Tracker};

const SHORTEST_REST: Duration = Duration::from_millis(900);
const USUAL_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A tree rests this long for each file that a sample of it reads, and all rest for each process that there is.
const REST_PER_FILE: Duration = Duration::from_millis(200);
const REST_PER_PROCESS: Duration = Duration::from_millis(1);
/// Processes that come by the thousand are gone by then, and cost nothing.
const FIRST_SAMPLE_AFTER: Duration = Duration::from_millis(1500);
/// An account that has not changed is recorded this often all the same, to show that its job still runs.
const RECORD_EVERY: Duration = Duration::from_secs(10);
/// How long a job is kept after its end, for a line of the kernel log or a process that is still listed.
const LINGER: Duration = Duration::from_secs(10);

struct Watched {
    account: JobAccount,
    run: Option<Run>,
    roots: HashSet<Identity>,
    tree: Tree,
    /// The PIDs that have lately been its, and when.
    pids: HashMap<u32, Duration>,
    /// The UUIDs of the GPUs on which it has been seen.
    used_gpus: HashSet<Arc<str>>,
    // These are on the `awake` clock.
    began: Duration,
    /// When it last was on a GPU or, for a run, under way.
    last_active: Duration,
    /// When its totals last moved on, once they have begun.
    sampled: Option<Duration>,
    /// As it was last recorded, and when.
    recorded: Option<(JobAccount, Duration)>,
}

pub(crate) struct Accounts {
    context: Arc<Context>,
    tracker: Arc<Tracker>,
    jobs: HashMap<JobKey, Watched>,
    family: Family,
    family_due: Duration,
    trouble: Option<String>,
}

impl Source for Accounts {
    const NAME: &str = "jobs";
    const PERIOD: Duration = Duration::from_secs(1);

    fn poll(&mut self) -> Result<String, String> {
        let context = self.context.clone();
        let now = context.now();
        for run in context.runs.all() {
            self.jobs.entry(run.job.clone()).or_insert_with(|| Watched::of_run(&run, now)).follow_run(run, now);
        }
        for holder in context.holders.computing() {
            self.follow_holder(&holder, now);
        }
        self.sample(now);
        let kills = std::mem::take(&mut *context.oom_kills.lock());
        for job in self.jobs.values_mut() {
            job.account.host_oom_kill |=
                kills.iter().any(|(pid, at)| job.pids.contains_key(pid) && *at >= job.account.since);
            job.look_for_its_end(&context.settings.proc_root, now);
            job.record_if_due(&context, &self.tracker, now);
        }
        for (key, _) in self.jobs.extract_if(|_, job| now.awake > job.last_active + LINGER) {
            if key.kind == JobKind::Run {
                context.runs.remove(&key);
            }
        }
        self.trouble.clone().map_or_else(|| Ok(format!("jobs whose process trees are read: {}", self.jobs.len())), Err)
    }

    fn finish(&mut self) {
        for job in self.jobs.values().filter(|job| job.recorded.is_some()) {
            self.context.outlet.record(Record::Job(job.account.clone()));
        }
    }
}

impl Accounts {
    pub(crate) fn new(context: Arc<Context>, tracker: Arc<Tracker>) -> Self {
        let family = Family::default();
        Self { context, tracker, jobs: HashMap::new(), family, family_due: Duration::ZERO, trouble: None }
    }

    fn follow_holder(&mut self, holder: &Holder, now: Now) {
        let key = holder.process.job();
        let job = if key.kind == JobKind::Run {
            let Some(job) = self.jobs.get_mut(&key) else { return };
            job.roots.insert(holder.identity);
            job
        } else {
            let job = self.jobs.entry(key.clone()).or_insert_with(|| Watched::new(key, holder.listed_at, now));
            job.roots.insert(holder.tree_root);
            job.last_active = now.awake;
            job.account.until = job.account.until.max(holder.listed_at);
            job.account.user.clone_from(&holder.process.user);
            job.account.end = None;
            job
        };
        job.pids.insert(holder.identity.pid, now.awake);
        job.used_gpus.insert(holder.gpu.id.clone());
    }

    fn sample(&mut self, now: Now) {
        if now.awake < self.family_due || !self.jobs.values().any(|job| job.is_due(now, 1.0)) {
            return;
        }
        let proc_root = &self.context.settings.proc_root;
        let listed = self.family.refresh(proc_root);
        self.trouble = listed.err().map(|error| format!("{} cannot be listed: {error}", proc_root.display()));
        self.family_due = now.awake + USUAL_REST.min(REST_PER_PROCESS * self.family.len() as u32);
        // Those that are nearly due share this listing.
        for (key, job) in self.jobs.iter_mut().filter(|(_, job)| job.is_due(now, 0.75)) {
            job.sample(proc_root, &self.family, now);
            if job.run.is_some() {
                self.context.runs.set_members(key, job.tree.members().collect());
            }
        }
    }
}

impl Watched {
    fn new(job: JobKey, since: Timestamp, now: Now) -> Self {
        Self {
            account: JobAccount::new(job, since),
            run: None,
            roots: HashSet::new(),
            tree: Tree::new(u64::MAX),
            pids: HashMap::new(),
            used_gpus: HashSet::new(),
            began: now.awake,
            last_active: now.awake,
            sampled: None,
            recorded: None,
        }
    }

    /// One that an earlier recorder has an account of gets a second, from now on.
    fn of_run(run: &Run, now: Now) -> Self {
        let resumed_at = run.claim.end.as_ref().map_or(now.wall, |end| end.at);
        let mut job = Self::new(run.job.clone(), if run.is_new { run.claim.started_at } else { resumed_at }, now);
        job.account.user = run.user.clone();
        job.account.program = Some(run.claim.program.clone());
        job.roots.insert(run.root);
        if run.is_new {
            job.tree = Tree::new(run.root.start_ticks);
            job.began =
                now.awake.saturating_sub(Duration::from_millis((now.wall - run.claim.started_at).max(0) as u64));
            job.sampled = Some(job.began);
        }
        job
    }

    fn follow_run(&mut self, run: Run, now: Now) {
        if let Some(end) = &run.claim.end {
            self.account.until = end.at.max(self.account.since);
            self.account.end = Some(end.end);
            self.account.host_oom_kill |= end.host_oom_kill;
        } else if self.account.end.is_none() {
            self.last_active = now.awake;
        }
        self.run = Some(run);
    }

    fn is_due(&self, now: Now, share_of_rest: f32) -> bool {
        let age = now.awake.saturating_sub(self.began);
        let for_its_size = (REST_PER_FILE * self.tree.cost).min(age / 2).min(LONGEST_REST);
        let rest = (age / 5).clamp(SHORTEST_REST, USUAL_REST).max(for_its_size);
        let has_rested = match self.sampled {
            _ if self.run.is_some() && self.pids.is_empty() && age < SHORTEST_REST => true,
            Some(sampled) => now.awake >= sampled + rest.mul_f32(share_of_rest),
            None => self.run.is_some() || age >= FIRST_SAMPLE_AFTER,
        };
        has_rested && self.last_active == now.awake && self.account.end.is_none()
    }

    fn sample(&mut self, proc_root: &Path, family: &Family, now: Now) {
        let mut living = family.below(self.roots.iter().copied().chain(self.tree.members()));
        self.roots.retain(|root| living.contains(root));
        if let Some(run) = &self.run {
            living.retain(|process| ![run.root, run.caller].contains(process));
        }
        let passed = self.sampled.replace(now.awake).map(|sampled| now.awake.saturating_sub(sampled));
        let passed_ms = passed.unwrap_or_default().as_millis() as i64;
        self.tree.sample(proc_root, &living, proc_files::ticks_in(now.since_boot), passed_ms);
        self.pids.retain(|_, seen| now.awake < *seen + LONGEST_REST + LINGER);
        self.pids.extend(living.iter().map(|process| (process.pid, now.awake)));
    }

    /// A run's end is told, unless its `gpulore run` has been killed. Of other jobs, only their going can be seen.
    fn look_for_its_end(&mut self, proc_root: &Path, now: Now) {
        let lives = |process: Identity| process.stat(proc_root).is_some_and(|stat| stat.state != 'Z');
        let may_have_ended = match &self.run {
            Some(run) => !lives(run.caller),
            None => self.last_active < now.awake && self.recorded.is_some(),
        };
        if self.account.end.is_some() {
            return;
        }
        if may_have_ended && !self.roots.iter().copied().chain(self.tree.members()).any(lives) {
            self.account.end = Some(JobEnd::Gone);
        } else if self.run.is_some() {
            self.account.until = self.account.until.max(now.wall);
        }
    }

    fn record_if_due(&mut self, context: &Context, tracker: &Tracker, now: Now) {
        let told = self.run.as_ref().and_then(|run| run.claim.end.as_ref());
        let is_whole = self.run.as_ref().is_some_and(|run| run.is_new);
        let cpu_ms = told.filter(|_| is_whole).and_then(|end| i64::try_from(end.cpu_ms?).ok());
        let account = &mut self.account;
        account.tree = self.tree.usage(cpu_ms.map(|ms| (ms, account.until - account.since)));
        account.tree.peak_rss_mib = account.tree.peak_rss_mib.max(told.and_then(|end| end.peak_rss_mib));
        let is_due = match (&self.recorded, &self.run) {
            (Some((last, at)), _) => {
                (&last.tree, last.end, last.host_oom_kill) != (&account.tree, account.end, account.host_oom_kill)
                    || (last.until != account.until && now.awake >= *at + RECORD_EVERY)
            }
            // One that went while nothing recorded has no end that is known.
            (None, Some(_)) => account.end != Some(JobEnd::Gone) || told.is_some(),
            (None, None) => account.tree.measured_ms > 0 || account.host_oom_kill,
        };
        if !is_due {
            return;
        }
        if let Some(run) = self.run.as_ref().filter(|run| !run.claim.visible_gpus.is_empty()) {
            let given = run.claim.given_gpus(&tracker.read(state::inventory));
            // If it is on another GPU, it has chosen for itself, or its indices are not this machine's.
            let fits = self.used_gpus.iter().all(|used| given.iter().any(|uuid| **uuid == **used));
            account.given_gpus = if fits { given } else { Vec::new() };
        }
        context.outlet.record(Record::Job(account.clone()));
        self.recorded = Some((account.clone(), now.awake));
    }
}
