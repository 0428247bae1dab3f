//! How the driver is doing as a source, for `status` and `/readyz`: one row for each thing that can fail by itself.

use std::collections::BTreeMap;
use std::time::Duration;

use gpulore_model::time::format_duration_ms;
use gpulore_model::{GpuStatus, Metric, SourceHealth};

use super::gpu::{GpuState, Latest};
use super::machine::{Machine, Phase};
use super::snapshot;
use super::status::{self, Index};
use crate::driver::{Fault, TIME_BUDGET};

pub(crate) const FIRST_READING: &str = "the first reading is being taken";
/// The thread that takes the driver's XIDs counts as stuck after this long.
const XID_SILENCE: Duration = Duration::from_secs(5);

pub(crate) fn sources(machine: &Machine, in_host_pid_namespace: bool) -> Vec<SourceHealth> {
    let mut sources = vec![driver(machine), xid_stream(machine), processes(machine, in_host_pid_namespace)];
    if idleness(machine).is_none() && !machine.sleep.is_resting() {
        sources.extend([readings(machine), gpm(machine), pacing(machine)]);
    }
    sources
}

pub(crate) fn not_ready(machine: &Machine) -> Option<String> {
    idleness(machine).or_else(|| {
        let why = if machine.is_settling() {
            FIRST_READING
        } else if working(machine).next().is_some() || machine.sleep.is_resting() {
            return None;
        } else if machine.indices.is_empty() {
            "the NVIDIA driver has no GPU"
        } else if machine.indices.iter().all(|index| *index == Index::Hidden) {
            "--gpus names none of this machine's GPUs"
        } else {
            "no GPU gives readings"
        };
        Some(why.into())
    })
}

pub(crate) fn figures(machine: &Machine) -> Vec<(&'static str, f64)> {
    let totals = &machine.totals;
    vec![
        ("rejected_samples", totals.rejected_samples as f64),
        ("discarded_samples", totals.discarded_samples as f64),
        ("ticks", totals.ticks as f64),
        ("missed_ticks", totals.missed_ticks as f64),
        ("driver_time_percent", driver_time_percent(machine)),
        ("driver_budget_percent", 100.0 * TIME_BUDGET),
    ]
}

/// Why the driver is not in use.
fn idleness(machine: &Machine) -> Option<String> {
    snapshot::pause(machine).or_else(|| machine.outage())
}

fn driver(machine: &Machine) -> SourceHealth {
    let info = match (idleness(machine), &machine.phase) {
        _ if machine.sleep.is_resting() => return SourceHealth::new("nvml", true, "unloaded while the GPUs sleep"),
        (None, Phase::Up(info)) => info,
        (cause, _) => {
            return SourceHealth::new("nvml", false, cause.unwrap_or("the NVIDIA driver is being loaded".into()));
        }
    };
    let known = machine.gpus.values().filter_map(|gpu| Some((gpu.label(), gpu.status?)));
    let nameless = machine.nameless.iter().map(|(index, fault)| (format!("GPU {index}"), status::of_silent(*fault)));
    let (well, unwell): (Vec<_>, Vec<_>) = known.chain(nameless).partition(|(_, status)| *status == GpuStatus::Ok);
    let version = info.version.as_deref().unwrap_or("of unknown version");
    let mut detail = format!("driver {version} through {}; GPUs being read: {}", info.library.display(), well.len());
    for (gpu, status) in &unwell {
        detail += &format!("; {gpu} is {}", format!("{status:?}").to_lowercase());
    }
    SourceHealth::new("nvml", unwell.is_empty() && !well.is_empty(), detail)
}

fn xid_stream(machine: &Machine) -> SourceHealth {
    let is_stuck = !machine.sleep.is_resting() && machine.uptime.running > machine.xids_polled + XID_SILENCE;
    let trouble = idleness(machine)
        .or_else(|| is_stuck.then(|| "the driver's event call has not returned".into()))
        .or_else(|| troubles(machine, |gpu| gpu.xid_stream.map(|fault| fault.to_string())));
    row(SourceHealth::NVML_EVENTS, trouble, "XIDs come from the driver's events".into())
}

fn processes(machine: &Machine, in_host_pid_namespace: bool) -> SourceHealth {
    if machine.settings.access.hide_processes {
        return SourceHealth::new("processes", true, Fault::Hidden.to_string());
    }
    let lacks = |gpu: &GpuState| match gpu.processes.as_ref()? {
        Ok(processes) => processes.lacks.clone(),
        Err(fault) => Some(fault.to_string()),
    };
    let root = machine.settings.proc_root.display();
    let detail = if in_host_pid_namespace {
        format!("owners come from {root}")
    } else {
        format!("gpulore is not in the host's PID namespace, so it names only those in {root} that have a GPU open")
    };
    row("processes", idleness(machine).or_else(|| troubles(machine, lacks)), detail)
}

fn readings(machine: &Machine) -> SourceHealth {
    let failing = |gpu: &GpuState| {
        // A list that fails is the `processes` row's to tell.
        let values = gpu.values.iter().filter(|(metric, _)| **metric != Metric::ProcessListPartial);
        joined(values.filter_map(|(metric, latest)| Some(format!("{} ({})", metric.name(), failure(latest)?))), ", ")
    };
    row("readings", troubles(machine, failing), "every reading that the GPUs support succeeds".into())
}

fn gpm(machine: &Machine) -> SourceHealth {
    fn activities(gpu: &GpuState) -> impl Iterator<Item = &Latest> {
        let all = gpu.instances.iter().map(|instance| &instance.values).chain([&gpu.values]);
        all.filter_map(|values| values.get(&Metric::SmActive))
    }
    let detail = match working(machine).filter(|gpu| activities(gpu).any(|latest| latest.value.is_ok())).count() {
        0 => {
            "no GPU here has GPM, so there is no SM, tensor or DRAM activity, and PCIe traffic is a spot sample".into()
        }
        count => format!("GPUs whose activity and traffic are measured: {count}"),
    };
    row("gpm", troubles(machine, |gpu| activities(gpu).find_map(failure).map(|fault| fault.to_string())), detail)
}

fn pacing(machine: &Machine) -> SourceHealth {
    let slow = |gpu: &GpuState| {
        let named = gpu.pacing.slowed.iter().map(|(name, ms)| format!("{name} (every {})", format_duration_ms(*ms)));
        Some(format!("slow calls are made less often: {}", joined(named, ", ")?))
    };
    let mut health = row("pacing", troubles(machine, slow), "every reading is taken at its usual rate".into());
    health.detail += &format!(
        "; driver calls take {}% of the time, and the budget for slow ones is {}%",
        driver_time_percent(machine),
        100.0 * TIME_BUDGET
    );
    health
}

/// To two decimals.
fn driver_time_percent(machine: &Machine) -> f64 {
    (working(machine).fold(0.0, |load, gpu| load + gpu.pacing.load) * 1e4).round() / 100.0
}

fn working(machine: &Machine) -> impl Iterator<Item = &GpuState> {
    machine.gpus.values().filter(|gpu| gpu.status == Some(GpuStatus::Ok))
}

/// What `find` finds on the working GPUs, each text once with the GPUs that it concerns.
fn troubles(machine: &Machine, find: impl Fn(&GpuState) -> Option<String>) -> Option<String> {
    let mut found = BTreeMap::<String, Vec<u32>>::new();
    for (gpu, text) in working(machine).filter_map(|gpu| Some((gpu, find(gpu)?))) {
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

fn row(name: &str, trouble: Option<String>, otherwise: String) -> SourceHealth {
    SourceHealth::new(name, trouble.is_none(), trouble.unwrap_or(otherwise))
}

fn failure(latest: &Latest) -> Option<Fault> {
    latest.value.err().filter(|fault| fault.absence().is_a_failure())
}
