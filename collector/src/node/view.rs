//! The collector's answers: the latest readings, and how each source is doing.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gpulore_model::time::format_duration_ms;
use gpulore_model::{
    GpuInfo, GpuStatus, Health, Live, LiveGpu, Metric, ProcessSample, ReadError, Reading, Snapshot, SourceHealth,
};

use super::Collector;
use super::roster::{Driver, KnownGpu, Latest, Roster, Seat, SlowCall};
use crate::nvml::Fault;

/// The thread that takes NVML's events counts as stuck after this long.
const XID_SILENCE: Duration = Duration::from_secs(5);
const PROCESSES_ARE_OFF: &str = "process data is switched off by --no-processes";
const NOT_YET_READ: &str = "it has not been read yet";
const OF_THE_PARENT: &str = "the driver measures it for the whole GPU, not for a MIG instance";

impl Live for Collector {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        let roster = self.shared.settled_roster();
        let awake = self.shared.clock.awake();
        let pause = paused(&roster);
        if let (None, Some(cause)) = (&pause, roster.outage(awake)) {
            return Err(ReadError::Unavailable(cause));
        }
        let mut snapshot = Snapshot::default();
        snapshot.notes.extend(pause.iter().map(|pause| format!("Nothing is being read: {pause}.")));
        for gpu in roster.gpus.values() {
            let Some(status) = gpu.status else { continue };
            let detail = pause.clone().filter(|_| status == GpuStatus::Stale).or_else(|| detail(status, gpu.fault));
            self.list(&mut snapshot, gpu, status, detail, awake);
        }
        for (index, status) in &roster.nameless {
            let fault = roster
                .seats
                .get(*index as usize)
                .and_then(|seat| if let Seat::Failed(fault) = seat { Some(*fault) } else { None });
            let gpu = KnownGpu { info: GpuInfo { index: Some(*index), ..GpuInfo::default() }, ..KnownGpu::default() };
            self.list(&mut snapshot, &gpu, *status, detail(*status, fault), awake);
        }
        snapshot.gpus.sort_by_key(|gpu| (gpu.status == GpuStatus::Missing, gpu.info.index));
        Ok(snapshot)
    }
}

impl Collector {
    /// Adds a GPU and its MIG instances.
    fn list(
        &self,
        snapshot: &mut Snapshot,
        gpu: &KnownGpu,
        status: GpuStatus,
        detail: Option<String>,
        awake: Duration,
    ) {
        let processes = detail.clone().map_or_else(|| self.processes(gpu).map(<[_]>::to_vec), Err);
        if let (GpuStatus::Ok, Some(Ok((_, Some(lacks))))) = (status, &gpu.processes) {
            snapshot.notes.push(format!("On {}, {lacks}.", label(gpu)));
        }
        let entry = |info: &GpuInfo, values, otherwise, processes: Result<Vec<ProcessSample>, String>| LiveGpu {
            list_absence: None,
            fault: None,
            unanswered_ms: None,
            host: self.shared.settings.host_name.clone(),
            info: info.clone(),
            status,
            last_seen: gpu.last_seen,
            detail: detail.clone(),
            reading: (status == GpuStatus::Ok).then(|| reading(gpu, values, otherwise, &processes, awake)),
            processes,
        };
        snapshot.gpus.push(entry(&gpu.info, &gpu.values, NOT_YET_READ, processes.clone()));
        for instance in gpu.instances.iter().filter(|_| status != GpuStatus::Missing) {
            let mut inside = processes.clone();
            inside.iter_mut().for_each(|all| all.retain(|one| one.process.mig_uuid == instance.info.uuid));
            let mut live = entry(&instance.info, &instance.values, OF_THE_PARENT, inside);
            // They are in the parent's list, and are here only to be counted.
            live.processes.iter_mut().for_each(Vec::clear);
            snapshot.gpus.push(live);
        }
    }

    fn processes<'a>(&self, gpu: &'a KnownGpu) -> Result<&'a [ProcessSample], String> {
        match &gpu.processes {
            _ if self.shared.settings.access.hide_processes => Err(PROCESSES_ARE_OFF.into()),
            Some(Ok((list, _))) => Ok(&list.processes),
            Some(Err(fault)) => Err(fault.to_string()),
            None => Err(NOT_YET_READ.into()),
        }
    }

    fn nvml_health(&self, roster: &Roster) -> SourceHealth {
        let (ok, detail) = match (&roster.driver, self.idleness(roster)) {
            (_, Some(cause)) => (false, cause),
            (Driver::Up { detail, .. }, _) => {
                let known = roster.gpus.values().filter_map(|gpu| Some((label(gpu), gpu.status?)));
                let nameless = roster.nameless.iter().map(|(index, status)| (format!("GPU {index}"), *status));
                let (well, unwell): (Vec<_>, Vec<_>) = known.chain(nameless).partition(|gpu| gpu.1 == GpuStatus::Ok);
                let unwell: String = unwell
                    .iter()
                    .map(|(gpu, status)| format!("; {gpu} is {}", format!("{status:?}").to_lowercase()))
                    .collect();
                (unwell.is_empty() && !well.is_empty(), format!("{detail}; GPUs being read: {}{unwell}", well.len()))
            }
            _ => (false, "the NVIDIA driver is being loaded".into()),
        };
        SourceHealth::new("nvml", ok, detail)
    }

    /// Why the driver is not in use.
    fn idleness(&self, roster: &Roster) -> Option<String> {
        paused(roster).or_else(|| roster.outage(self.shared.clock.awake()))
    }

    fn xid_stream_health(&self, roster: &Roster) -> SourceHealth {
        let is_stuck = self.shared.clock.awake() > roster.xids_polled + XID_SILENCE;
        let trouble =
            self.idleness(roster).or_else(|| is_stuck.then(|| "the driver's event call has not returned".into()));
        let trouble = trouble.or_else(|| troubles(roster, |gpu| gpu.xid_stream.map(|fault| fault.to_string())));
        health(SourceHealth::NVML_EVENTS, trouble, "XIDs come from the driver's events".into())
    }

    fn kernel_log_health(&self, roster: &Roster) -> SourceHealth {
        let path = self.shared.settings.kernel_log.display();
        let remedy = "It takes CAP_SYSLOG or kernel.dmesg_restrict=0, and in a container the device itself";
        let trouble = roster.kernel_log.as_ref().map(|error| format!("{path} cannot be read: {error}. {remedy}"));
        health(SourceHealth::KERNEL_LOG, trouble, format!("XIDs come from {path}"))
    }

    fn processes_health(&self, roster: &Roster) -> SourceHealth {
        if self.shared.settings.access.hide_processes {
            return SourceHealth::new("processes", true, PROCESSES_ARE_OFF);
        }
        let lacking = |gpu: &KnownGpu| {
            gpu.processes.as_ref()?.as_ref().map_or_else(|fault| Some(fault.to_string()), |list| list.1.clone())
        };
        let root = self.shared.settings.proc_root.display();
        let detail = if self.shared.pids_are_trusted {
            format!("owners come from {root}")
        } else {
            format!("gpulore is not in the host's PID namespace, so it names only those in {root} that have a GPU open")
        };
        health("processes", self.idleness(roster).or_else(|| troubles(roster, lacking)), detail)
    }
}

impl Health for Collector {
    fn sources(&self) -> Vec<SourceHealth> {
        let mut roster = self.shared.roster.lock();
        self.shared.reconcile(&mut roster);
        let mut sources = vec![
            self.nvml_health(&roster),
            self.xid_stream_health(&roster),
            self.kernel_log_health(&roster),
            self.processes_health(&roster),
        ];
        if self.idleness(&roster).is_none() {
            sources.extend([readings_health(&roster), gpm_health(&roster), pacing_health(&roster)]);
        }
        sources
    }

    fn not_ready(&self) -> Option<String> {
        let mut roster = self.shared.roster.lock();
        self.shared.reconcile(&mut roster);
        self.idleness(&roster).or_else(|| match () {
            _ if roster.is_settling(self.shared.clock.awake()) => Some("the first reading is being taken".into()),
            _ if working(&roster).next().is_some() => None,
            _ if roster.seats.is_empty() => Some("the NVIDIA driver has no GPU".into()),
            _ if roster.seats.iter().all(|seat| *seat == Seat::Hidden) => {
                Some("--gpus names none of this machine's GPUs".into())
            }
            _ => Some("no GPU gives readings".into()),
        })
    }

    fn figures(&self) -> Vec<(&'static str, f64)> {
        let counts = [
            ("rejected_samples", &self.shared.rejected),
            ("ticks", &self.shared.ticks),
            ("missed_ticks", &self.shared.missed_ticks),
        ];
        counts.map(|(name, count)| (name, count.load(Relaxed) as f64)).into()
    }
}

fn paused(roster: &Roster) -> Option<String> {
    let until = roster.pause.as_ref()?.until.floor(1000);
    Some(format!("gpulore is paused until {until}, or until `gpulore resume`"))
}

fn detail(status: GpuStatus, fault: Option<Fault>) -> Option<String> {
    match status {
        GpuStatus::Ok => None,
        GpuStatus::Stale | GpuStatus::Unobserved => Some("a driver call for it has not returned".into()),
        GpuStatus::Lost => Some(fault.unwrap_or(Fault::Lost).to_string()),
        GpuStatus::Missing => Some("the driver no longer lists it; `gpulore forget UUID` retires a removed GPU".into()),
    }
}

fn reading(
    gpu: &KnownGpu,
    values: &BTreeMap<Metric, Latest>,
    otherwise: &str,
    processes: &Result<Vec<ProcessSample>, String>,
    awake: Duration,
) -> Reading {
    let mut reading = Reading { at: gpu.last_seen.unwrap_or_default(), ..Reading::default() };
    for metric in Metric::ALL.iter().copied() {
        let value = match values.get(&metric) {
            _ if metric == Metric::ProcessCount => {
                processes.as_ref().map(|all| all.len() as i64).map_err(String::clone)
            }
            Some(Latest { value: Ok(_), expires, .. }) if awake > *expires => Err("its last reading is too old".into()),
            Some(latest) => latest.value.map_err(|fault| fault.to_string()),
            None => Err(otherwise.into()),
        };
        match value {
            Ok(native) => drop(reading.values.insert(metric, metric.to_unit(native as f64))),
            Err(reason) => drop(reading.unavailable.insert(metric, reason)),
        }
    }
    reading
}

fn label(gpu: &KnownGpu) -> String {
    match (gpu.info.index, &gpu.info.uuid) {
        (Some(index), _) if gpu.status != Some(GpuStatus::Missing) => format!("GPU {index}"),
        (_, uuid) => uuid.clone().unwrap_or_default(),
    }
}

fn working(roster: &Roster) -> impl Iterator<Item = &KnownGpu> {
    roster.gpus.values().filter(|gpu| gpu.status == Some(GpuStatus::Ok))
}

/// What `of` finds on the working GPUs, each text once with the GPUs that it concerns.
fn troubles(roster: &Roster, of: impl Fn(&KnownGpu) -> Option<String>) -> Option<String> {
    let mut found = BTreeMap::<String, Vec<u32>>::new();
    for (gpu, text) in working(roster).filter_map(|gpu| Some((gpu, of(gpu)?))) {
        found.entry(text).or_default().extend(gpu.info.index);
    }
    let sentence = |(text, mut indices): (String, Vec<u32>)| {
        indices.sort_unstable();
        format!("GPU {}: {text}", indices.iter().map(u32::to_string).collect::<Vec<_>>().join(", "))
    };
    joined(found.into_iter().map(sentence), "; ")
}

fn joined(parts: impl Iterator<Item = String>, separator: &str) -> Option<String> {
    parts.reduce(|all, part| all + separator + &part)
}

fn health(name: &str, trouble: Option<String>, otherwise: String) -> SourceHealth {
    SourceHealth::new(name, trouble.is_none(), trouble.unwrap_or(otherwise))
}

/// A fault that is neither a lack of the hardware nor about to pass.
fn failure(latest: &Latest) -> Option<Fault> {
    latest.value.err().filter(|fault| !fault.is_unsupported() && !matches!(fault, Fault::NeedsTwo | Fault::NoData))
}

fn readings_health(roster: &Roster) -> SourceHealth {
    let failing = |gpu: &KnownGpu| {
        joined(
            gpu.values.iter().filter_map(|(metric, latest)| Some(format!("{} ({})", metric.name(), failure(latest)?))),
            ", ",
        )
    };
    health("readings", troubles(roster, failing), "every reading that the GPUs support succeeds".into())
}

fn gpm_health(roster: &Roster) -> SourceHealth {
    let activity = |gpu: &'_ KnownGpu| -> Vec<(bool, Option<Fault>)> {
        let all = gpu.instances.iter().map(|instance| &instance.values).chain([&gpu.values]);
        all.filter_map(|values| values.get(&Metric::SmActive))
            .map(|latest| (latest.value.is_ok(), failure(latest)))
            .collect()
    };
    let measured = working(roster).filter(|gpu| activity(gpu).iter().any(|(ok, _)| *ok)).count();
    let detail = match measured {
        0 => {
            "no GPU here has GPM, so there is no SM, tensor or DRAM activity, and PCIe traffic is a spot sample".into()
        }
        count => format!("GPUs whose activity and traffic are measured: {count}"),
    };
    health(
        "gpm",
        troubles(roster, |gpu| activity(gpu).iter().find_map(|(_, fault)| fault.map(|fault| fault.to_string()))),
        detail,
    )
}

fn pacing_health(roster: &Roster) -> SourceHealth {
    let slow = |gpu: &KnownGpu| {
        let named = |(name, period_ms): &SlowCall| format!("{name} (every {})", format_duration_ms(*period_ms));
        let calls = joined(gpu.slow_calls.iter().map(named), ", ")?;
        Some(format!("slow calls are made less often: {calls}"))
    };
    health("pacing", troubles(roster, slow), "every reading is taken at its usual rate".into())
}
