//! One GPU as a [`Device`]: it takes the readings that are due, times each, and drops the values that cannot be.

use std::collections::BTreeMap;
use std::time::Duration;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{GpuInfo, GpuKey, Metric, Timestamp, text};
use nvml_wrapper::Device as Handle;

use super::lists::{Lists, Request};
use super::mig::{self, Instance};
use super::probes::{self, PROBES};
use super::raw;
use super::schedule::{Schedule, Tier};
use super::traffic::{self, Gpm, NvlinkCounters};
use super::xids::Subscriptions;
use crate::context::Context;
use crate::driver::{Batch, Device, Fault, Listing, Pacing, Readings, Values};

/// A change in a GPU's memory that brings the next process list forward, so that a peak has its owner.
const MEMORY_JUMP_MIB: i64 = 64;
const UNDER_MIG: Fault = Fault::Lacking("the driver does not measure it while MIG is on");

/// The readings that keep state between turns. In the schedule they follow [`PROBES`], at the positions below.
const STATEFUL: [(&str, Tier); 6] = [
    ("MIG layout", Tier::SlowMoving),
    ("MIG memory", Tier::EveryTick),
    ("GPM", Tier::Costly),
    ("NVLink traffic", Tier::Costly),
    ("PCIe traffic", Tier::Costly),
    ("processes", Tier::Costly),
];
const MIG_LAYOUT: usize = PROBES.len();
const MIG_MEMORY: usize = MIG_LAYOUT + 1;
const GPM: usize = MIG_LAYOUT + 2;
const NVLINK: usize = MIG_LAYOUT + 3;
const PCIE: usize = MIG_LAYOUT + 4;
const PROCESSES: usize = MIG_LAYOUT + 5;

pub(super) struct Sampler<'a> {
    context: &'a Context,
    subscriptions: &'a Subscriptions,
    handle: Handle<'a>,
    key: GpuKey,
    info: GpuInfo,
    schedule: Schedule,
    /// `None` while MIG is off.
    instances: Option<Vec<Instance<'a>>>,
    gpm: Gpm<'a>,
    /// The traffic metrics that GPM gave last time, for which the older calls are spared.
    from_gpm: Vec<Metric>,
    nvlink: NvlinkCounters,
    lists: Lists,
    latest: BTreeMap<Metric, i64>,
    /// Not the present one, since a lowered limit takes a moment to show in the draw.
    highest_power_limit: Option<i64>,
    memory_when_listed: Option<i64>,
    /// The tick, or a later time where a call has held it up.
    stamp: Timestamp,
    readings: Readings,
}

impl Device for Sampler<'_> {
    fn info(&self) -> &GpuInfo {
        &self.info
    }

    fn describe(&mut self) {
        self.info.name = raw::name(&self.handle).ok().map(|name| text::bounded(&name));
        self.info.pci_bus_id = self.handle.pci_info().ok().map(|pci| pci.bus_id);
        self.info.serial = self.handle.serial().ok().map(|serial| text::bounded(&serial));
    }

    fn subscribe(&self) -> Result<(), Fault> {
        self.subscriptions.subscribe(&self.handle, &self.key)
    }

    fn prime(&mut self) -> Duration {
        // The first tick reads it again, and reports a failure.
        _ = self.read_layout();
        let mut first = self.gpm.read(&self.handle, None);
        first.extend(self.nvlink.read(&self.handle, || self.context.clock.awake()));
        for instance in self.instances.iter_mut().flatten() {
            first.extend(instance.gpm.read(&self.handle, Some(instance.ids.0)));
        }
        let has_rates = first.iter().any(|(_, value)| *value == Err(Fault::NeedsTwo));
        if has_rates { traffic::SHORTEST_SPAN } else { Duration::ZERO }
    }

    fn read_cheap(&mut self, tick: Timestamp) -> Result<Readings, Fault> {
        // The clock has stepped back, so every turn lies too far ahead.
        if std::mem::replace(&mut self.stamp, tick) >= tick {
            self.schedule.make_all_due();
        }
        let probed = self.run_probes(Tier::EveryTick);
        let results = || self.readings.batches.iter().flat_map(|batch| &batch.values).map(|(_, value)| value);
        let faults = || results().filter_map(|value| value.err());
        let failed = faults().find(|fault| matches!(fault, Fault::Failed(_) | Fault::NoPermission));
        // A few paced readings that fail say too little about the rest.
        let all_failed = failed.filter(|_| probed > 3 && !results().any(Result::is_ok));
        let asks_for_reset = faults().find(|fault| *fault == Fault::ResetRequired);
        if let Some(fault) = asks_for_reset.or(faults().find(|fault| fault.is_fatal())).or(all_failed) {
            return Err(fault);
        }
        self.read_instances()?;
        Ok(std::mem::take(&mut self.readings))
    }

    fn read_costly(&mut self) -> Readings {
        self.read_processes();
        self.read_rates();
        self.run_probes(Tier::Costly);
        self.run_probes(Tier::SlowMoving);
        std::mem::take(&mut self.readings)
    }

    fn is_same_gpu(&self) -> Result<bool, Fault> {
        match self.handle.uuid().map_err(Fault::from) {
            Ok(uuid) => Ok(*uuid == *self.key.id),
            Err(fault) if fault.is_fatal() => Err(fault),
            Err(_) => Ok(true),
        }
    }

    fn pacing(&self) -> Pacing {
        self.schedule.pacing()
    }
}

impl<'a> Sampler<'a> {
    pub(super) fn new(
        context: &'a Context,
        subscriptions: &'a Subscriptions,
        gpu_count: u32,
        handle: Handle<'a>,
        key: GpuKey,
        info: GpuInfo,
    ) -> Self {
        let readings = PROBES.iter().map(|probe| (probe.name, probe.tier)).chain(STATEFUL);
        Self {
            schedule: Schedule::new(readings, context.settings.interval_ms, gpu_count),
            lists: Lists::new(context.in_host_pid_namespace, info.driver_version.as_deref()),
            context,
            subscriptions,
            handle,
            key,
            info,
            instances: None,
            gpm: Gpm::default(),
            from_gpm: Vec::new(),
            nvlink: NvlinkCounters::default(),
            latest: BTreeMap::new(),
            highest_power_limit: None,
            memory_when_listed: None,
            stamp: Timestamp::EPOCH,
            readings: Readings::default(),
        }
    }

    /// Returns how many were due.
    fn run_probes(&mut self, tier: Tier) -> usize {
        let mut ran = 0;
        for (reading, probe) in PROBES.iter().enumerate() {
            if probe.tier == tier && self.is_due(reading) {
                self.run(reading, |this| (probe.read)(&this.handle));
                ran += 1;
            }
        }
        ran
    }

    fn is_due(&self, reading: usize) -> bool {
        self.schedule.is_due(reading, self.stamp)
    }

    fn timed<T>(&mut self, reading: usize, read: impl FnOnce(&mut Self) -> T) -> T {
        let asleep = if reading == PCIE { traffic::PCIE_SLEEP } else { Duration::ZERO };
        let began = self.context.clock.awake();
        let result = read(self);
        self.schedule.done(reading, self.stamp, self.context.clock.awake().saturating_sub(began + asleep));
        // What comes back after a hang describes the present, not the tick in which it was asked for.
        let now = self.context.clock.now();
        if now - self.stamp > SECOND_MS {
            self.stamp = now;
        }
        result
    }

    fn run(&mut self, reading: usize, read: impl FnOnce(&mut Self) -> Values) {
        let mut values = self.timed(reading, read);
        if values.iter().all(|(_, value)| value.is_err_and(Fault::is_unsupported)) {
            self.schedule.rest(reading, self.stamp);
        }
        for (metric, value) in &mut values {
            if self.instances.is_some() && is_lost_to_mig(*metric, *value) {
                *value = Err(UNDER_MIG);
            }
        }
        self.keep(self.key.clone(), reading, values);
    }

    fn keep(&mut self, gpu: GpuKey, reading: usize, mut values: Values) {
        for (metric, value) in &mut values {
            if value.is_ok_and(|native| !metric.is_plausible_at_limit(native, self.highest_power_limit)) {
                *value = Err(Fault::Implausible);
            }
            self.readings.rejected += u64::from(*value == Err(Fault::Implausible));
            if gpu == self.key {
                match value {
                    Ok(native) => self.latest.insert(*metric, *native),
                    Err(_) => self.latest.remove(metric),
                };
            }
            if *metric == Metric::PowerLimit {
                self.highest_power_limit = self.highest_power_limit.max(value.ok());
            }
        }
        let at = self.stamp;
        let interval_ms = self.schedule.period_ms(reading);
        let batches = &mut self.readings.batches;
        match batches.iter_mut().find(|batch| (batch.at, batch.interval_ms) == (at, interval_ms) && batch.gpu == gpu) {
            Some(batch) => {
                batch.values.retain(|(kept, _)| values.iter().all(|(metric, _)| metric != kept));
                batch.values.extend(values);
            }
            None => batches.push(Batch { gpu, at, interval_ms, values }),
        }
    }

    /// A layout that cannot be read stays as it was.
    fn read_layout(&mut self) -> Result<(), Fault> {
        let found = mig::layout(&self.handle, &self.info)?;
        let shape = |layout: &Option<Vec<Instance>>| {
            layout.as_ref().map(|all| all.iter().map(|one| (one.info.clone(), one.ids)).collect::<Vec<_>>())
        };
        if self.an_instance_has_gone() || shape(&found) != shape(&self.instances) {
            self.instances = found;
            // What is supported changes with the layout.
            self.schedule.make_all_due();
        }
        let layout = self.instances.iter().flatten().map(|one| (one.key.clone(), one.info.clone(), one.ids.0));
        self.readings.layout = Some(layout.collect());
        Ok(())
    }

    fn an_instance_has_gone(&self) -> bool {
        self.instances.iter().flatten().any(|instance| !instance.is_still_there())
    }

    fn read_instances(&mut self) -> Result<(), Fault> {
        let layout_is_due = self.is_due(MIG_LAYOUT) || (self.is_due(MIG_MEMORY) && self.an_instance_has_gone());
        if layout_is_due && self.timed(MIG_LAYOUT, Self::read_layout) == Err(Fault::ResetRequired) {
            return Err(Fault::ResetRequired);
        }
        if self.instances.is_none() || !self.is_due(MIG_MEMORY) {
            return Ok(());
        }
        let memories: Vec<_> = self.timed(MIG_MEMORY, |this| {
            let instances = this.instances.iter().flatten();
            instances.map(|one| (one.key.clone(), one.ids.0, probes::memory(&one.device))).collect()
        });
        let denied = (Metric::MemoryUsed, Err(Fault::NoPermission));
        if !memories.is_empty() && self.readings.batches.iter().any(|batch| batch.values.contains(&denied)) {
            let by_gpu_instance: BTreeMap<u32, &Values> =
                memories.iter().map(|(_, id, values)| (*id, values)).collect();
            let total = |metric: Metric| {
                let parts = by_gpu_instance.values().flat_map(|values| values.iter()).filter(|part| part.0 == metric);
                (metric, parts.map(|part| part.1).sum())
            };
            self.keep(self.key.clone(), MIG_MEMORY, vec![total(Metric::MemoryUsed), total(Metric::MemoryTotal)]);
        }
        for (key, _, values) in memories {
            self.keep(key, MIG_MEMORY, values);
        }
        Ok(())
    }

    fn read_rates(&mut self) {
        if self.is_due(GPM) {
            let mut inside = Vec::new();
            self.run(GPM, |this| {
                for instance in this.instances.iter_mut().flatten() {
                    inside.push((instance.key.clone(), instance.gpm.read(&this.handle, Some(instance.ids.0))));
                }
                this.read_gpm()
            });
            for (key, values) in inside {
                self.keep(key, GPM, values);
            }
        }
        if !self.from_gpm.contains(&Metric::NvlinkTx) && self.is_due(NVLINK) {
            self.run(NVLINK, |this| this.nvlink.read(&this.handle, || this.context.clock.awake()));
        }
        if !self.from_gpm.contains(&Metric::PcieTx) && self.is_due(PCIE) {
            self.run(PCIE, |this| traffic::pcie_spot_sample(&this.handle));
        }
    }

    /// Leaves out the traffic that GPM cannot give in both directions.
    fn read_gpm(&mut self) -> Values {
        let mut values = self.gpm.read(&self.handle, None);
        self.from_gpm.clear();
        for pair in [[Metric::PcieTx, Metric::PcieRx], [Metric::NvlinkTx, Metric::NvlinkRx]] {
            let given =
                |value: &Result<i64, Fault>| matches!(value, Ok(_) | Err(Fault::Implausible | Fault::ResetRequired));
            if values.iter().all(|(metric, value)| !pair.contains(metric) || given(value)) {
                self.from_gpm.extend(pair);
            } else {
                values.retain(|(metric, _)| !pair.contains(metric));
            }
        }
        values
    }

    fn read_processes(&mut self) {
        let memory_mib = self.latest.get(&Metric::MemoryUsed).copied();
        let jumped =
            memory_mib.zip(self.memory_when_listed).is_some_and(|(now, then)| (now - then).abs() >= MEMORY_JUMP_MIB);
        let is_due = self.is_due(PROCESSES) || (jumped && self.schedule.may_advance(PROCESSES, self.stamp));
        if self.context.settings.access.hide_processes || !is_due {
            return;
        }
        self.memory_when_listed = memory_mib;
        let request = Request {
            since_us: (self.stamp - self.schedule.period_ms(PROCESSES)).0.max(0) as u64 * 1000,
            is_busy: self.latest.get(&Metric::GpuUtilization).is_some_and(|percent| *percent > 0),
            memory_mib,
            spare_calls: self.schedule.is_slow(PROCESSES) && !jumped,
        };
        let merged = self.timed(PROCESSES, |this| {
            this.lists.read(&this.handle, this.instances.as_deref().unwrap_or_default(), &request)
        });
        let is_partial = merged.as_ref().map(|merged| merged.lacks.is_some().into()).map_err(|fault| *fault);
        self.keep(self.key.clone(), PROCESSES, vec![(Metric::ProcessListPartial, is_partial)]);
        let interval_ms = self.schedule.period_ms(PROCESSES);
        self.readings.rejected += merged.as_ref().map_or(0, |merged| merged.rejected);
        self.readings.listing =
            Some(merged.map(|merged| Listing { at: self.stamp, interval_ms, rows: merged.rows, lacks: merged.lacks }));
    }
}

fn is_lost_to_mig(metric: Metric, value: Result<i64, Fault>) -> bool {
    use Metric::*;
    match metric {
        GpuUtilization
        | MemoryUtilization
        | EncoderUtilization
        | DecoderUtilization
        | RemappedCorrectable
        | RemappedUncorrectable
        | RemapPending
        | RemapFailed => value == Err(Fault::Unsupported),
        // MIG takes every link down, which is no fault.
        NvlinkActive => matches!(value, Ok(0) | Err(Fault::Unsupported)),
        _ => false,
    }
}
