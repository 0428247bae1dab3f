//! The state machine's GPUs as a live answer. Every value that is absent has its reason, as a type and as a sentence.

use std::collections::BTreeMap;
use std::time::Duration;

use gpulore_model::{Absence, GpuInfo, GpuStatus, LiveGpu, Metric, ProcessSample, ReadError, Reading, Snapshot};

use super::gpu::{GpuState, Latest};
use super::machine::Machine;
use super::status;
use crate::driver::Fault;

const OF_THE_PARENT: Fault = Fault::Lacking("the driver measures it for the whole GPU, not for a MIG instance");

pub(crate) fn snapshot(machine: &Machine) -> Result<Snapshot, ReadError> {
    if let Some(cause) = machine.outage() {
        return Err(ReadError::Unavailable(cause));
    }
    let mut snapshot = Snapshot::default();
    snapshot.notes.extend(pause(machine).map(|pause| format!("Nothing is being read: {pause}.")));
    for gpu in machine.gpus.values() {
        add(&mut snapshot, machine, gpu);
    }
    for (&index, &fault) in &machine.nameless {
        let info = GpuInfo { index: Some(index), ..GpuInfo::default() };
        let gpu = GpuState { info, fault, status: Some(status::of_silent(fault)), ..GpuState::default() };
        add(&mut snapshot, machine, &gpu);
    }
    snapshot.gpus.sort_by_key(|gpu| (gpu.status == GpuStatus::Missing, gpu.info.index));
    Ok(snapshot)
}

pub(super) fn pause(machine: &Machine) -> Option<String> {
    let until = machine.paused_until?.floor(1000);
    Some(format!("gpulore is paused until {until}, or until `gpulore resume`"))
}

/// Adds a GPU and its MIG instances.
fn add(snapshot: &mut Snapshot, machine: &Machine, gpu: &GpuState) {
    let Some(status) = gpu.status else { return };
    let unanswered = machine.unanswered(gpu).filter(|_| status == GpuStatus::Stale);
    let fault = (status == GpuStatus::Lost).then(|| gpu.fault.unwrap_or(Fault::Lost));
    let trouble: Option<(Absence, String)> = match (status, fault) {
        (GpuStatus::Ok, _) => None,
        (_, Some(fault)) => Some((fault.absence(), fault.to_string())),
        (GpuStatus::Missing, _) => {
            Some((Absence::Failed, "the driver no longer lists it; `gpulore forget UUID` retires a removed GPU".into()))
        }
        (GpuStatus::Asleep, _) if !machine.sleep.have_all_suspended() => {
            Some((Absence::Pending, "it is left alone to sleep, but has yet to suspend".into()))
        }
        (GpuStatus::Asleep, _) => Some((Absence::Pending, "it is asleep, and reading it would wake it".into())),
        _ if unanswered.is_some() => Some((Absence::Failed, "a driver call for it has not returned".into())),
        _ => Some((Absence::Pending, pause(machine).unwrap_or("gpulore has only just gone on recording".into()))),
    };
    let listed = match &gpu.processes {
        _ if machine.settings.access.hide_processes => Err(Fault::Hidden),
        Some(listed) => listed.as_ref().map_err(|fault| *fault),
        None => Err(Fault::NotYetRead),
    };
    if let Some(lacks) = listed.ok().and_then(|listed| listed.lacks.as_ref()).filter(|_| trouble.is_none()) {
        snapshot.notes.push(format!("On {}, {lacks}.", gpu.label()));
    }
    let rows = listed.map(|listed| &listed.list.processes);
    // Any program at work on it would have kept it awake.
    let is_suspended = status == GpuStatus::Asleep && machine.sleep.have_all_suspended();
    let no_list =
        trouble.clone().filter(|_| !is_suspended).or(rows.err().map(|fault| (fault.absence(), fault.to_string())));
    let live = |info: &GpuInfo, reading: &dyn Fn() -> Reading, processes: Vec<ProcessSample>| LiveGpu {
        host: machine.settings.host_name.clone(),
        info: info.clone(),
        status,
        last_seen: gpu.last_seen,
        detail: trouble.clone().map(|(_, detail)| detail),
        reading: trouble.is_none().then(|| Reading { at: gpu.last_seen.unwrap_or_default(), ..reading() }),
        processes: no_list.clone().map_or(Ok(processes), |(_, why)| Err(why)),
        list_absence: no_list.as_ref().map(|(absence, _)| *absence),
        fault: fault.map(Fault::absence),
        unanswered_ms: unanswered.map(|time| time.as_millis() as i64),
    };
    let awake = machine.now.awake;
    let own = || reading(&gpu.values, Fault::NotYetRead, rows.map(Vec::len), awake);
    snapshot.gpus.push(live(&gpu.info, &own, rows.cloned().unwrap_or_default()));
    for instance in gpu.instances.iter().filter(|_| status != GpuStatus::Missing) {
        // Its processes are in the parent's list, and are only counted here.
        let count = rows.map(|rows| rows.iter().filter(|row| row.process.mig_uuid == instance.info.uuid).count());
        snapshot.gpus.push(live(
            &instance.info,
            &|| reading(&instance.values, OF_THE_PARENT, count, awake),
            Vec::new(),
        ));
    }
}

fn reading(
    values: &BTreeMap<Metric, Latest>,
    otherwise: Fault,
    process_count: Result<usize, Fault>,
    awake: Duration,
) -> Reading {
    let mut reading = Reading::default();
    for metric in Metric::OF_GPUS.iter().copied() {
        let value = match (metric, process_count, values.get(&metric)) {
            (Metric::ProcessCount, count, _) => count.map(|count| count as i64),
            (Metric::ProcessListPartial, Err(fault), _) => Err(fault),
            (.., Some(Latest { value: Ok(_), expires })) if awake > *expires => Err(Fault::Expired),
            (.., Some(latest)) => latest.value,
            (.., None) => Err(otherwise),
        };
        match value {
            Ok(native) => _ = reading.values.insert(metric, metric.to_unit(native as f64)),
            Err(fault) => {
                reading.unavailable.insert(metric, fault.to_string());
                reading.absences.insert(metric, fault.absence());
            }
        }
    }
    reading
}
