//! From the driver's PIDs to processes and their owners, through `/proc`. What cannot be known stays `None`.
//!
//! A read of `/proc` blocks while its process is stuck in the kernel, and a user lookup while a directory server is
//! down. So a GPU's thread makes neither: it asks the [`Resolver`]'s threads, waits a moment, and records the list
//! with what is known by then. The rest is filled in with a later list.

mod ancestry;
mod cgroup;
mod command;
mod holders;
mod lookups;
mod proc_root;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpulore_model::{GpuKey, Process, ProcessKind, ProcessSample, SourceHealth, Vitals};
use parking_lot::Mutex;

use crate::allocations::Grant;
use crate::context::Context;
use crate::driver::Listed;
use crate::proc_files::Identity;
pub(crate) use cgroup::is_a_sluid;
pub(crate) use command::program_and_script;
pub(crate) use holders::{Holder, Holders};
use lookups::{Lookups, Ticket};
use proc_root::{Details, Fingerprint};

/// How long a list waits for its lookups. One that is late is not waited for again.
const PATIENCE: Duration = Duration::from_millis(200);
/// The first list may be the only one, as for a single command.
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
const LONGEST_LIST_PERIOD: Duration = Duration::from_secs(32);
/// Sets apart the incarnations that come from when a process was first listed, not from when it started.
const UNNAMED: u64 = 1 << 63;

/// The three steps of a lookup. Each has threads of its own, since each can block for its own reasons.
pub(crate) struct Resolver {
    context: Arc<Context>,
    fingerprints: Lookups<u32, Option<(Fingerprint, Vitals)>>,
    details: Lookups<(u32, Fingerprint), Option<Details>>,
    users: Lookups<u32, String>,
    /// When the proc root last refused a read, and how.
    refusal: Arc<Mutex<Option<(Instant, String)>>>,
}

impl Resolver {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        let root = context.settings.proc_root.clone();
        let for_details = context.clone();
        let refusal = Arc::new(Mutex::new(None));
        let last_refusal = refusal.clone();
        let fingerprint = move |pid: &u32| {
            let found = proc_root::fingerprint(&root, *pid);
            found.inspect_err(|error| *last_refusal.lock() = Some((Instant::now(), error.to_string()))).ok().flatten()
        };
        Self {
            fingerprints: Lookups::new("owner-stat", fingerprint),
            details: Lookups::new("owner-proc", move |(pid, found)| proc_root::details(&for_details, *pid, found)),
            users: Lookups::new("owner-user", |uid| proc_root::user_name(*uid)),
            refusal,
            context,
        }
    }

    /// `None` if the user database does not answer soon.
    pub(crate) fn user_name(&self, uid: u32) -> Option<String> {
        self.users.collect(&mut Some(self.users.ask(uid, Instant::now() + FIRST_PATIENCE)))
    }

    pub(crate) fn health(&self) -> Option<SourceHealth> {
        let settings = &self.context.settings;
        let root = settings.proc_root.display();
        // A process that is still refused is looked up again with every list.
        let lasts = LONGEST_LIST_PERIOD + Duration::from_millis(settings.interval_ms as u64);
        let refusal = self.refusal.lock().clone().filter(|(at, _)| at.elapsed() < lasts);
        let trouble = if let Some((_, error)) = refusal {
            Some(format!("{root} cannot be read: {error}. It must be the host's, and mounted without hidepid"))
        } else if self.fingerprints.is_stuck() || self.details.is_stuck() {
            Some(format!("a read in {root} has not returned, so some owners are unknown. A process may be stuck"))
        } else {
            self.users.is_stuck().then(|| "a lookup of a user's name has not returned. Is the directory up?".into())
        };
        let health = SourceHealth::new(
            SourceHealth::OWNERS,
            trouble.is_none(),
            trouble.unwrap_or("every lookup returns".into()),
        );
        (!settings.access.hide_processes).then_some(health)
    }
}

/// One PID of a GPU's latest list, with the lookups that are outstanding for it.
#[derive(Default)]
struct Tracked {
    process: Arc<Process>,
    /// `None` until the process has been recorded, from when it keeps this.
    incarnation: Option<u64>,
    /// `None` until `/proc` has answered, and `Some(None)` where it does not have the PID.
    fingerprint: Option<Option<Fingerprint>>,
    vitals: Vitals,
    uid: Option<u32>,
    /// Empty until its details are known.
    lineage: Vec<Identity>,
    tree_root: Option<Identity>,
    fingerprint_ticket: Option<Ticket<Option<(Fingerprint, Vitals)>>>,
    details_ticket: Option<Ticket<Option<Details>>>,
    user_ticket: Option<Ticket<String>>,
}

impl Tracked {
    /// A run or an allocation may become known after its process has.
    fn take_late_labels(&mut self, context: &Context, gpu: &GpuKey) {
        if let Some(run) = context.runs.around(&self.lineage, self.uid)
            && self.process.run_id.as_ref() != Some(&run.instance)
        {
            let process = Arc::make_mut(&mut self.process);
            process.run = Some(run.name);
            process.run_id = Some(run.instance);
        }
        Grant::complete_labels(&context.grants.lock(), &mut self.process, &gpu.id, self.uid);
    }
}

/// The processes of one GPU.
pub(crate) struct Owners {
    resolver: Arc<Resolver>,
    gpu: GpuKey,
    living: HashMap<u32, Tracked>,
    /// The incarnations of those that `/proc` does not show. A memo keeps each one process across a restart.
    unnamed: BTreeMap<u32, u64>,
    memo_key: String,
    boot: u64,
    patience: Duration,
}

impl Owners {
    pub(crate) fn new(resolver: Arc<Resolver>, gpu: &GpuKey) -> Self {
        let boot_id = resolver.context.boot_id.as_deref();
        let boot = boot_id.and_then(|id| u64::from_str_radix(id.replace('-', "").get(..16)?, 16).ok());
        let boot = boot.unwrap_or_default();
        let memo_key = format!("collector.unnamed.{}", gpu.id);
        let remembered: Option<(u64, BTreeMap<u32, u64>)> = resolver.context.outlet.recall(&memo_key);
        let unnamed = remembered.filter(|(then, _)| *then == boot).map(|(_, unnamed)| unnamed).unwrap_or_default();
        Self { resolver, gpu: gpu.clone(), living: HashMap::new(), unnamed, memo_key, boot, patience: FIRST_PATIENCE }
    }

    pub(crate) fn resolve(&mut self, rows: Vec<Listed>) -> Vec<ProcessSample> {
        let mut before = std::mem::take(&mut self.living);
        self.living = rows.iter().map(|row| (row.pid, before.remove(&row.pid).unwrap_or_default())).collect();
        let deadline = Instant::now() + std::mem::replace(&mut self.patience, PATIENCE);
        self.look_up(deadline);
        let samples: Vec<_> = rows.into_iter().map(|row| self.sample(row)).collect();
        let unnamed = self.living.iter().filter_map(|(pid, tracked)| Some((*pid, tracked.incarnation?)));
        let unnamed = unnamed.filter(|(_, incarnation)| (incarnation ^ self.boot) & UNNAMED != 0).collect();
        if unnamed != self.unnamed {
            self.unnamed = unnamed;
            self.resolver.context.outlet.remember(&self.memo_key, &(self.boot, &self.unnamed));
        }
        let context = &self.resolver.context;
        let listed_at = context.clock.now();
        let holder = |tracked: &Tracked| {
            Some(Holder {
                process: tracked.process.clone(),
                gpu: self.gpu.clone(),
                listed_at,
                vitals: tracked.vitals,
                identity: *tracked.lineage.first()?,
                tree_root: tracked.tree_root?,
            })
        };
        context.holders.set(&self.gpu, self.living.values().filter_map(holder).collect());
        samples
    }

    fn look_up(&mut self, deadline: Instant) {
        let Resolver { fingerprints, details, users, .. } = &*self.resolver;
        for (pid, tracked) in &mut self.living {
            tracked.fingerprint_ticket.get_or_insert_with(|| fingerprints.ask(*pid, deadline));
        }
        for (pid, tracked) in &mut self.living {
            let answer = fingerprints.collect(&mut tracked.fingerprint_ticket);
            let vitals = answer.iter().flatten().next().map(|(_, vitals)| *vitals).unwrap_or_default();
            match answer {
                Some(Some((found, _))) if tracked.fingerprint.as_ref().and_then(Option::as_ref) != Some(&found) => {
                    // Unless this is the first answer, the PID has been used again or runs another program.
                    if tracked.fingerprint.is_some() {
                        *tracked = Tracked::default();
                    }
                    tracked.details_ticket = Some(details.ask((*pid, found.clone()), deadline));
                    tracked.fingerprint = Some(Some(found));
                }
                // The driver lists a process for a moment after it has left `/proc`, so what was known stays.
                Some(_) => _ = tracked.fingerprint.get_or_insert(None),
                None => {}
            }
            tracked.vitals = vitals;
        }
        for tracked in self.living.values_mut() {
            if let Some(Some(found)) = details.collect(&mut tracked.details_ticket) {
                tracked.user_ticket = found.uid.map(|uid| users.ask(uid, deadline));
                tracked.process = Arc::new(found.process);
                tracked.uid = found.uid;
                tracked.lineage = found.lineage;
                tracked.tree_root = found.tree_root;
            }
        }
        for tracked in self.living.values_mut() {
            if let Some(user) = users.collect(&mut tracked.user_ticket) {
                Arc::make_mut(&mut tracked.process).user = Some(user);
            }
        }
    }

    fn sample(&mut self, row: Listed) -> ProcessSample {
        let Listed { pid, kind, mig_uuid, memory_mib, sm_percent } = row;
        let context = &self.resolver.context;
        let tracked = self.living.entry(pid).or_default();
        // In another namespace, a PID in `/proc` is the driver's process only once it has been found to have a GPU open.
        let is_the_process = context.in_host_pid_namespace || tracked.process.name.is_some();
        let incarnation = *tracked.incarnation.get_or_insert_with(|| match &tracked.fingerprint {
            Some(Some(found)) if is_the_process => self.boot ^ found.start_ticks,
            _ => self.unnamed.get(&pid).copied().unwrap_or(self.boot ^ UNNAMED ^ context.clock.now().0 as u64),
        });
        let known = &tracked.process;
        let is_mps_server = matches!(known.name.as_deref(), Some("nvidia-cuda-mps-server" | "nvidia-cuda-mps"));
        let kind = if is_mps_server { ProcessKind::MpsServer } else { kind };
        if (known.pid, known.incarnation, known.kind, &known.mig_uuid) != (pid, incarnation, kind, &mig_uuid) {
            tracked.process = Arc::new(Process { pid, incarnation, kind, mig_uuid, ..Process::clone(known) });
        }
        tracked.take_late_labels(context, &self.gpu);
        ProcessSample { process: tracked.process.clone(), memory_mib, sm_percent }
    }
}

impl Drop for Owners {
    fn drop(&mut self) {
        self.resolver.context.holders.set(&self.gpu, Vec::new());
    }
}
