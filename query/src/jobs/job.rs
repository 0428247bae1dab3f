//! One job with all that is stored of it.

use std::collections::HashSet;

use gpulore_model::time::{HOUR_MS, SECOND_MS};
use gpulore_model::{
    Allocation, Gpu, GpuId, JobAccount, JobEnd, JobKey, JobKind, Label, Matching, Process, ProcessFilter, ProcessKind,
    ProcessRecord, Timestamp, Window,
};

#[derive(Clone)]
pub(crate) struct Job {
    pub key: JobKey,
    /// The key's text, with a suffix if a later job has had the same.
    pub id: String,
    /// One for each process and GPU, the largest first.
    pub records: Vec<ProcessRecord>,
    /// Oldest first.
    pub accounts: Vec<JobAccount>,
    pub allocations: Vec<Allocation>,
    /// Those that it used or was given, in the order of an answer's rows.
    pub gpus: Vec<Gpu>,
    pub window: Window,
    /// False where its GPUs' process lists were missing or partial, so that having no process there says nothing.
    pub would_be_seen: bool,
    members: HashSet<(GpuId, u32, u64)>,
}

/// All that is stored of one job.
#[derive(Default)]
pub(super) struct Traces {
    pub records: Vec<ProcessRecord>,
    pub accounts: Vec<JobAccount>,
    pub allocations: Vec<Allocation>,
}

impl Job {
    /// `known` are physical GPUs in the order of rows. `None` if nothing is stored of the job.
    pub(super) fn new(key: JobKey, traces: Traces, known: &[Gpu], now: Timestamp) -> Option<Self> {
        let Traces { records, mut accounts, mut allocations } = traces;
        accounts.sort_by_key(|account| account.since);
        allocations.sort_by_key(|allocation| allocation.since);
        let used: HashSet<GpuId> = records.iter().map(|record| record.gpu).collect();
        let of_accounts = accounts.iter().flat_map(|account| &account.given_gpus);
        let given: HashSet<&String> = of_accounts.chain(allocations.iter().flat_map(|own| &own.gpus)).collect();
        let is_called = |gpu: &Gpu, name: &str| {
            gpu.has_uuid(name) || name.parse().ok().is_some_and(|index| gpu.index() == Some(index))
        };
        let was_given = |gpu: &Gpu| !gpu.imported && given.iter().any(|name| is_called(gpu, name));
        let gpus: Vec<Gpu> = known.iter().filter(|gpu| used.contains(&gpu.id) || was_given(gpu)).cloned().collect();
        let on_a_gpu = |record: &ProcessRecord| {
            let gpu = gpus.iter().find(|gpu| gpu.id == record.gpu);
            let end = record.last_seen + gpu.map_or(SECOND_MS, list_interval_ms);
            let recorded_until = gpu.and_then(|gpu| gpu.recorded).map_or(now, |recorded| recorded.end.min(now));
            Window::new(record.first_seen, end.min(recorded_until).max(record.last_seen + 1))
        };
        let watched = accounts.iter().map(|account| stretch(account.since, account.until));
        let allocated = allocations.iter().map(|allocation| stretch(allocation.since, allocation.until));
        let mut window = records.iter().map(on_a_gpu).chain(watched).chain(allocated).reduce(Window::union)?;
        // A run's own end is exact, where its last sample only stands for an interval.
        if let Some(run) = accounts.last().filter(|last| key.kind == JobKind::Run && last.end.is_some()) {
            let last_samples = records.iter().map(|record| record.last_seen + 1);
            window.end = last_samples.fold(run.until.max(window.start + 1), Timestamp::max);
        }
        let members = records.iter().map(|own| (own.gpu, own.process.pid, own.process.incarnation)).collect();
        let id = key.to_string();
        Some(Self { id, key, records, accounts, allocations, gpus, window, would_be_seen: true, members })
    }

    /// Whether this process, or this allocation in the form of one, is its own.
    pub fn has(&self, gpu: GpuId, process: &Process) -> bool {
        if process.kind == ProcessKind::Allocation {
            return self.allocations.iter().any(|allocation| allocation.job == process.job());
        }
        self.members.contains(&(gpu, process.pid, process.incarnation))
    }

    /// Passes its own processes, and few others.
    pub fn filter(&self) -> ProcessFilter {
        let run_id = self.records.first().and_then(|record| record.process.run_id.clone());
        match run_id.filter(|_| self.key.kind == JobKind::Run) {
            Some(id) => by_label(Label::RunId, Matching::Whole, id),
            None => filters_for(self.key.kind, &self.key.name).into_iter().next().unwrap_or_default(),
        }
    }

    pub fn records_on(&self, gpu: GpuId) -> impl Iterator<Item = &ProcessRecord> + Clone {
        self.records.iter().filter(move |record| record.gpu == gpu)
    }

    /// Those on which it was seen or, where no process can be seen, that were allocated to it.
    pub fn used_gpus(&self) -> impl Iterator<Item = &Gpu> + Clone {
        self.gpus.iter().filter(|gpu| self.presence_on(gpu).is_some())
    }

    /// From its first process on `gpu` to the end of its last. Where none can be seen, its allocation stands in.
    pub fn presence_on(&self, gpu: &Gpu) -> Option<Window> {
        let life = |record: &ProcessRecord| Window::new(record.first_seen, record.last_seen + list_interval_ms(gpu));
        let seen = self.records_on(gpu.id).map(life).reduce(Window::union);
        seen.or_else(|| self.allocated_on(gpu).filter(|_| !self.would_be_seen))?.intersect(self.window)
    }

    pub fn allocated_on(&self, gpu: &Gpu) -> Option<Window> {
        let uuid = gpu.info.uuid.as_deref()?;
        let own = self.allocations.iter().filter(|allocation| allocation.has_gpu(uuid));
        own.map(|allocation| stretch(allocation.since, allocation.until)).reduce(Window::union)
    }

    /// The UUIDs of its MIG instances of `gpu`, that of its largest process first.
    pub fn instances_on<'a>(&'a self, gpu: &'a Gpu) -> impl Iterator<Item = &'a str> {
        let is_of_it = move |own: &&Allocation| gpu.info.uuid.as_deref().is_some_and(|uuid| own.has_gpu(uuid));
        let allocated = self.allocations.iter().filter(is_of_it).flat_map(|own| &own.mig_uuids);
        self.records_on(gpu.id)
            .filter_map(|record| record.process.mig_uuid.as_ref())
            .chain(allocated)
            .map(String::as_str)
    }

    /// What its memory on `gpu` is bounded by: its MIG instance, or else the GPU.
    pub fn device_on<'a>(&self, gpu: &'a Gpu, inventory: &'a [Gpu]) -> &'a Gpu {
        let instance = |uuid: &str| inventory.iter().find(|it| it.is_instance_of(gpu) && it.has_uuid(uuid));
        self.instances_on(gpu).find_map(instance).unwrap_or(gpu)
    }

    /// Whether its command was ended by a hang-up, Ctrl-C or a plain `kill`, as a shell reports those too.
    pub fn was_interrupted(&self) -> bool {
        const SIGNALS: [i32; 3] = [1, 2, 15];
        match self.accounts.last().and_then(|account| account.end) {
            Some(JobEnd::Killed { signal }) => SIGNALS.contains(&signal),
            Some(JobEnd::Exited { code }) => SIGNALS.contains(&code.saturating_sub(128)),
            _ => false,
        }
    }

    pub fn user(&self) -> Option<String> {
        let of_processes = self.records.iter().map(|record| &record.process.user);
        let of_accounts = self.accounts.iter().map(|account| &account.user);
        of_processes.chain(of_accounts).chain(self.allocations.iter().map(|own| &own.user)).find_map(Clone::clone)
    }

    /// Slurm's.
    pub fn account(&self) -> Option<String> {
        let of_processes = self.records.iter().map(|record| &record.process.account);
        self.allocations.iter().map(|own| &own.account).chain(of_processes).find_map(Clone::clone)
    }

    /// `python train.py`.
    pub fn program(&self) -> Option<String> {
        let of_its_run = self.accounts.iter().find_map(|account| account.program.clone());
        let process = self.records.first().map(|record| &record.process);
        let of_a_process = process.map(|process| [&process.name, &process.script].into_iter().flatten().cloned());
        of_its_run.or(of_a_process.map(|names| names.collect::<Vec<_>>().join(" "))).filter(|name| !name.is_empty())
    }
}

/// It is never empty, so that a job which has only just begun has a window.
pub(super) fn stretch(since: Timestamp, until: Timestamp) -> Window {
    Window::new(since, until.max(since + 1))
}

/// A store answers for whole hours from its ledgers, without reading samples.
pub(super) fn whole_hours(window: Window) -> Window {
    Window::new(window.start.floor(HOUR_MS), window.end.ceil(HOUR_MS))
}

/// Process lists are read once a second at most.
pub(super) fn list_interval_ms(gpu: &Gpu) -> i64 {
    gpu.interval_ms.max(SECOND_MS)
}

pub(super) fn by_label(label: Label, matching: Matching, text: String) -> ProcessFilter {
    ProcessFilter { label: Some((label, matching, text)), ..ProcessFilter::default() }
}

/// Together they pass the processes that have `name` as a job of this kind would, even if another kind has claimed them.
pub(super) fn filters_for(kind: JobKind, name: &str) -> Vec<ProcessFilter> {
    let whole = |label, text: &str| ProcessFilter {
        label: Some(crate::as_printed::label(label, text)),
        ..ProcessFilter::default()
    };
    let pid = name.parse::<u32>().ok();
    match kind {
        _ if name.is_empty() => Vec::new(),
        JobKind::Run => vec![whole(Label::Run, name)],
        JobKind::Slurm if name.contains('_') => vec![whole(Label::SlurmJob, name), whole(Label::SlurmArrayTask, name)],
        JobKind::Slurm => vec![whole(Label::SlurmJob, name)],
        JobKind::Pod => vec![whole(Label::Pod, name.split_once('/').map_or(name, |(_, pod)| pod))],
        JobKind::Container => vec![by_label(Label::ContainerId, Matching::Prefix, name.to_lowercase())],
        JobKind::Launcher => {
            Vec::from_iter(pid.map(|pid| by_label(Label::Launcher, Matching::Prefix, format!("{pid}@"))))
        }
        JobKind::Pid if pid.is_some() => vec![ProcessFilter { pid, ..ProcessFilter::default() }],
        _ => Vec::new(),
    }
}
