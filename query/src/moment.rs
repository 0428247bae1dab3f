//! What every live question starts from: its GPUs as they are now, or as they were at `at`.

use std::collections::{BTreeSet, HashMap};

use gpulore_model::{
    Allocation, Allocations, EventKind, EventQuery, Gpu, GpuId, GpuStatus, ListDetail, LiveGpu, Metric, PresentQuery,
    ProcessSample, Reading, Severity, Snapshot, Subject, Timestamp, Window,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::number::{Number, whole};
use crate::period::note_nothing_observed;
use crate::render::Text;
use crate::select::{Which, named, physical};
use crate::sleep::asleep_ms;

#[derive(Debug, Default, Deserialize, JsonSchema)]
pub(crate) struct At {
    #[serde(flatten)]
    pub which: Which,
    /// A past moment: RFC 3339, `2h ago`, or local like `03:12`. Default: now.
    ///
    /// Also Unix time, `now-2h`, `2026-03-01 14:05`, `3am` or `yesterday 22:00`.
    pub at: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Sampled {
    pub sampled_at: Option<Timestamp>,
    /// How long before the moment asked for the newest sample was taken.
    pub age_seconds: Option<Number>,
}

impl Sampled {
    /// The beginning of an answer for people.
    pub(crate) fn text(&self) -> Text {
        Text::about(self.sampled_at.map(Timestamp::to_local))
    }
}

pub(crate) struct Moment {
    /// Those selected.
    pub gpus: Vec<Gpu>,
    /// Every GPU, and every MIG instance that existed.
    pub known: Vec<Gpu>,
    states: HashMap<GpuId, State>,
    pub at: Timestamp,
}

/// One GPU at the moment.
pub(crate) struct State {
    pub status: GpuStatus,
    pub last_seen: Option<Timestamp>,
    pub detail: Option<String>,
    pub reading: Option<Reading>,
    /// `None` where it is yet to be read from the store.
    processes: Option<Result<Vec<ProcessSample>, String>>,
}

impl State {
    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.reading.as_ref()?.values.get(&metric).copied()
    }

    /// What a new process could take.
    pub fn memory_free_mib(&self) -> Option<f64> {
        let taken = self.value(Metric::MemoryUsed)? + self.value(Metric::MemoryReserved).unwrap_or(0.0);
        Some((self.value(Metric::MemoryTotal)? - taken).max(0.0))
    }

    pub fn whole(&self, metric: Metric) -> Option<i64> {
        self.value(metric).map(whole)
    }
}

static UNOBSERVED: State =
    State { status: GpuStatus::Unobserved, last_seen: None, detail: None, reading: None, processes: None };

impl Moment {
    /// Readings have at least `metrics`.
    pub fn observe(context: &Context, at: &At, metrics: &'static [Metric]) -> Result<Self, Error> {
        Self::read(context, at, &at.which.present(metrics))
    }

    /// For a question that will ask for the process lists.
    pub fn observe_processes(context: &Context, at: &At, metrics: &'static [Metric]) -> Result<Self, Error> {
        Self::read(context, at, &PresentQuery { with_processes: true, ..at.which.present(metrics) })
    }

    fn read(context: &Context, At { which, at }: &At, needed: &PresentQuery) -> Result<Self, Error> {
        let past = context.time("at", at.as_deref())?.filter(|&at| at != context.now);
        context.set_hints(which.hints(past));
        let moment = match past {
            Some(at) => Self::stored(context, which, needed.metrics, at)?,
            None if names_a_log(context, which)? => Self::stored(context, which, needed.metrics, context.now)?,
            None => Self::present(context, which, context.snapshot(needed)?)?,
        };
        moment.note_unobserved(context);
        Ok(moment)
    }

    fn present(context: &Context, which: &Which, snapshot: Snapshot) -> Result<Self, Error> {
        snapshot.notes.into_iter().for_each(|note| context.note(note));
        let (known, states): (Vec<Gpu>, _) = (snapshot.gpus.into_iter().zip((0..).map(GpuId)))
            .map(|(LiveGpu { host, info, status, last_seen, detail, reading, processes, .. }, id)| {
                let displaced = status == GpuStatus::Missing;
                let gpu =
                    Gpu { id, host, info, displaced, imported: false, retired: false, recorded: None, interval_ms: 0 };
                (gpu, (id, State { status, last_seen, detail, reading, processes: Some(processes) }))
            })
            .unzip();
        if known.is_empty() {
            context.note("There is no GPU to watch.");
            context.note_why_nothing_is_recorded(false);
        }
        // The snapshot may have waited for a first reading.
        Ok(Self { gpus: which.choose(&known, |_| true)?, known, states, at: context.recorder.clock.now() })
    }

    fn stored(context: &Context, which: &Which, metrics: &[Metric], at: Timestamp) -> Result<Self, Error> {
        let querier = context.querier()?;
        let mut known = querier.gpus()?;
        let has_samples = |gpu: &Gpu| gpu.recorded.is_some_and(|recorded| recorded.contains(at));
        let gpus = which.choose(&known, |gpu| !(gpu.imported || gpu.retired) || has_samples(gpu))?;
        let instances = known.iter().filter(|gpu| gpu.is_mig() && gpus.iter().any(|parent| gpu.is_instance_of(parent)));
        let parents = gpus.iter().filter(|gpu| gpu.is_mig()).map(|gpu| physical(gpu, &known));
        let ids: Vec<GpuId> = gpus.iter().chain(instances).chain(parents).map(|gpu| gpu.id).collect();
        let subjects: Vec<_> = ids.iter().copied().map(Subject::Gpu).collect();
        let readings = querier.readings_at(&subjects, metrics, at)?;
        let observed = |reading: Reading| State {
            status: GpuStatus::Ok,
            last_seen: Some(reading.at),
            detail: None,
            reading: Some(reading),
            processes: None,
        };
        let mut states: HashMap<_, _> =
            ids.into_iter().zip(readings).filter_map(|(id, reading)| Some((id, observed(reading?)))).collect();
        let unread: Vec<Gpu> = gpus.iter().filter(|gpu| !states.contains_key(&gpu.id)).cloned().collect();
        for (gpu, _) in
            unread.iter().zip(asleep_ms(context, &unread, Window::new(at, at + 1))?).filter(|(_, ms)| *ms > 0)
        {
            let processes = Some(Err("it was asleep".into()));
            states.insert(
                gpu.id,
                State { status: GpuStatus::Asleep, last_seen: None, detail: None, reading: None, processes },
            );
        }
        known.retain(|gpu| !gpu.is_mig() || states.contains_key(&gpu.id));
        if states.is_empty() {
            note_nothing_observed(context, &format!("at {at}, or only its hour's summary is left"))?;
        }
        Ok(Self { gpus, known, states, at })
    }

    fn note_unobserved(&self, context: &Context) {
        let reasons = [
            (GpuStatus::Stale, "No recent reading of"),
            (GpuStatus::Lost, "The driver gives errors for"),
            (GpuStatus::Missing, "The driver no longer has"),
            (GpuStatus::Unobserved, "No sample at that time of"),
        ];
        let asleep: Vec<&Gpu> = self.gpus.iter().filter(|gpu| self.state(gpu).status == GpuStatus::Asleep).collect();
        if !asleep.is_empty() {
            context.note(format!("Idle and asleep, so not read: {}.", named(&asleep, &self.gpus)));
        }
        for (status, reason) in reasons {
            let gpus: Vec<&Gpu> = self.gpus.iter().filter(|gpu| self.state(gpu).status == status).collect();
            if let Some(first) = gpus.first().filter(|_| !self.states.is_empty()) {
                let detail = self.state(first).detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
                context.incomplete(format!("{reason} {}{detail}.", named(&gpus, &self.gpus)));
            }
        }
    }

    /// Whether the driver has changed since the moment, so that the version which is known is not the one of then.
    pub fn driver_has_changed(&self, context: &Context, gpu: &Gpu) -> Result<bool, Error> {
        if self.state(gpu).processes.is_some() {
            return Ok(false);
        }
        let gpus = vec![gpu.id];
        let window = Window::new(self.at + 1, context.now + 1);
        let query =
            EventQuery { gpus, window, kinds: vec![EventKind::DriverChanged], min_severity: Severity::Info, limit: 1 };
        Ok(window.length_ms() > 0 && context.querier()?.events(&query)?.total > 0)
    }

    /// The selected GPUs, with the instances of one in MIG mode in its place.
    pub fn devices(&self) -> Vec<&Gpu> {
        let instances: Vec<&Gpu> = self.known.iter().filter(|gpu| gpu.is_mig()).collect();
        let mut devices = Vec::new();
        for gpu in &self.gpus {
            let listed = devices.len();
            devices.extend(instances.iter().copied().filter(|instance| instance.is_instance_of(gpu)));
            if devices.len() == listed {
                devices.push(gpu);
            }
        }
        devices
    }

    /// For each of `devices`, the ids of the jobs to which it was allocated. `None` where that is not known.
    pub fn allocated_to(&self, context: &Context, devices: &[&Gpu]) -> Result<Vec<Option<Vec<String>>>, Error> {
        let Allocations { items, watches } = if self.is_live() {
            context.allocations()?
        } else {
            context.querier()?.allocations(Window::new(self.at, self.at + 1))?
        };
        let watched = watches.iter().flat_map(|watch| &watch.gpus);
        let mut by_gpu: HashMap<String, Vec<&Allocation>> =
            watched.map(|uuid| (uuid.to_lowercase(), Vec::new())).collect();
        for allocation in &items {
            for uuid in &allocation.gpus {
                by_gpu.entry(uuid.to_lowercase()).and_modify(|own| own.push(allocation));
            }
        }
        let jobs = |device: &&Gpu| {
            let uuid = device.info.uuid.as_deref().filter(|_| !device.imported)?;
            let of_its_gpu = by_gpu.get(&physical(device, &self.known).info.uuid.as_ref()?.to_lowercase())?;
            let own =
                of_its_gpu.iter().filter(|allocation| allocation.mig_uuids.is_empty() || allocation.has_gpu(uuid));
            Some(Vec::from_iter(own.map(|allocation| allocation.job.to_string()).collect::<BTreeSet<_>>()))
        };
        Ok(devices.iter().map(jobs).collect())
    }

    /// Whether it is the present, rather than a stored moment.
    pub fn is_live(&self) -> bool {
        self.states.values().any(|state| state.processes.is_some())
    }

    pub fn state(&self, gpu: &Gpu) -> &State {
        self.states.get(&gpu.id).unwrap_or(&UNOBSERVED)
    }

    /// The process list of each of `gpus`, which are physical, or why there is none.
    pub fn processes(
        &self,
        context: &Context,
        gpus: &[&Gpu],
    ) -> Result<Vec<Result<Vec<ProcessSample>, String>>, Error> {
        if let Some(lists) = gpus.iter().map(|gpu| self.state(gpu).processes.clone()).collect() {
            return Ok(lists);
        }
        let moments: Vec<_> = gpus.iter().map(|gpu| (gpu.id, self.at)).collect();
        let lists = context.querier()?.lists_at(&moments, ListDetail::All)?;
        Ok(lists.into_iter().map(|list| list.ok_or_else(|| "none was recorded at that time".into())).collect())
    }

    /// How much of a sleeping GPU's memory was free when it was last read. `stored` is that GPU in the store.
    pub fn memory_free_before_sleep(&self, context: &Context, gpu: &Gpu, stored: &Gpu) -> Result<Option<f64>, Error> {
        let Some(at) = self.state(gpu).last_seen else { return Ok(None) };
        let metrics = [Metric::MemoryUsed, Metric::MemoryReserved, Metric::MemoryTotal];
        let reading = context.querier()?.readings_at(&[Subject::Gpu(stored.id)], &metrics, at)?.pop().flatten();
        Ok(State { status: GpuStatus::Asleep, last_seen: None, detail: None, reading, processes: None }
            .memory_free_mib())
    }

    pub fn sampled(&self) -> Sampled {
        let sampled_at = self.gpus.iter().filter_map(|gpu| Some(self.state(gpu).reading.as_ref()?.at)).max();
        Sampled { sampled_at, age_seconds: sampled_at.map(|at| Number::seconds((self.at - at).max(0))) }
    }
}

/// Whether `host` is an imported log's, which has no present and needs no driver.
fn names_a_log(context: &Context, which: &Which) -> Result<bool, Error> {
    let Some(host) = which.host.as_ref() else {
        return Ok(false);
    };
    let inventory = context.querier()?.gpus()?;
    let mut of_host = inventory.iter().filter(|gpu| gpu.host == *host).peekable();
    Ok(of_host.peek().is_some() && of_host.all(|gpu| gpu.imported))
}
