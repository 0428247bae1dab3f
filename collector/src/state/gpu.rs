//! One GPU's status and latest readings.

use std::collections::BTreeMap;
use std::time::Duration;

use gpulore_model::{Gpu, GpuInfo, GpuKey, GpuStatus, Metric, Record, Samples, Timestamp};

use super::messages::Processes;
use crate::driver::{Fault, Pacing, Readings};

/// How long a reading that is taken every `interval_ms` counts as current.
pub(super) fn shelf_life(interval_ms: i64) -> Duration {
    Duration::from_millis((3 * interval_ms).max(2000) as u64)
}

/// A moment on the two clocks that ages are measured by. Neither counts suspends.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Uptime {
    /// The machine's, by which a reading grows old.
    pub(super) awake: Duration,
    /// Leaves out the time in which gpulore itself was stopped, for which the driver is not to blame.
    pub(super) running: Duration,
}

pub(super) struct Latest {
    pub(super) value: Result<i64, Fault>,
    /// On the `awake` clock.
    pub(super) expires: Duration,
}

pub(super) struct MigInstance {
    pub(super) key: GpuKey,
    pub(super) info: GpuInfo,
    pub(super) gpu_instance: u32,
    pub(super) values: BTreeMap<Metric, Latest>,
}

#[derive(Default)]
pub(super) struct GpuState {
    pub(super) info: GpuInfo,
    /// `None` until there is something to judge by.
    pub(super) status: Option<GpuStatus>,
    /// Whether it was absent when the driver was last asked, so that its last index may be another's.
    pub(super) displaced: bool,
    pub(super) fault: Option<Fault>,
    /// When its thread last reported, since the driver was loaded.
    pub(super) heard: Option<Uptime>,
    pub(super) has_full_reading: bool,
    pub(super) last_seen: Option<Timestamp>,
    pub(super) values: BTreeMap<Metric, Latest>,
    pub(super) processes: Option<Result<Processes, Fault>>,
    pub(super) instances: Vec<MigInstance>,
    pub(super) pacing: Pacing,
    pub(super) xid_stream: Option<Fault>,
}

impl GpuState {
    /// A GPU of the store's inventory, if the driver should have it.
    pub(super) fn expected(gpu: Gpu) -> Option<(GpuKey, Self)> {
        if gpu.imported || gpu.retired || gpu.is_mig() {
            return None;
        }
        let last_seen = gpu.recorded.map(|recorded| (recorded.end - gpu.interval_ms).max(recorded.start));
        let key = GpuKey::local(gpu.info.uuid.as_deref()?);
        Some((key, Self { info: gpu.info, displaced: gpu.displaced, last_seen, ..Self::default() }))
    }

    /// Keeps the name and address that it had, where the driver did not give them this time.
    pub(super) fn identify(&mut self, info: &GpuInfo) {
        let before = std::mem::replace(&mut self.info, info.clone());
        self.info.name = self.info.name.take().or(before.name);
        self.info.pci_bus_id = self.info.pci_bus_id.take().or(before.pci_bus_id);
        // So that a layout's instances are recorded again, with the index that they have now.
        self.instances.clear();
    }

    /// Makes half a tick the live reading, and returns its records.
    pub(super) fn absorb(
        &mut self,
        key: &GpuKey,
        readings: &Readings,
        processes: Option<Result<Processes, Fault>>,
        now: Uptime,
    ) -> Vec<Record> {
        self.heard = Some(now);
        self.fault = None;
        let mut records = readings.layout.as_ref().map(|layout| self.set_layout(layout)).unwrap_or_default();
        for batch in &readings.batches {
            let expires = now.awake + shelf_life(batch.interval_ms);
            let latest = batch.values.iter().map(|&(metric, value)| (metric, Latest { value, expires }));
            if batch.gpu == *key {
                self.values.extend(latest);
                self.last_seen = Some(batch.at);
            } else if let Some(instance) = self.instances.iter_mut().find(|instance| instance.key == batch.gpu) {
                instance.values.extend(latest);
            }
            let values: Vec<_> = batch.samples().collect();
            if !values.is_empty() {
                let samples = Samples { gpu: batch.gpu.clone(), at: batch.at, interval_ms: batch.interval_ms, values };
                records.push(Record::Samples(samples));
            }
        }
        if let Some(Ok(processes)) = &processes {
            records.push(Record::Processes(processes.list.clone()));
        }
        self.processes = processes.or(self.processes.take());
        records
    }

    /// Returns a record for each instance that is new or has changed.
    fn set_layout(&mut self, layout: &[(GpuKey, GpuInfo, u32)]) -> Vec<Record> {
        let mut before: BTreeMap<_, _> = self.instances.drain(..).map(|old| (old.key.clone(), old)).collect();
        let mut records = Vec::new();
        for (key, info, gpu_instance) in layout.iter().cloned() {
            let old = before.remove(&key);
            if old.as_ref().is_none_or(|old| old.info != info) {
                records.push(Record::Gpu(key.clone(), info.clone()));
            }
            self.instances.push(MigInstance {
                key,
                info,
                gpu_instance,
                values: old.map(|old| old.values).unwrap_or_default(),
            });
        }
        records
    }

    pub(super) fn has_a_holder(&self) -> bool {
        self.processes.iter().flatten().flat_map(|listed| &listed.list.processes).any(|row| row.process.is_holder())
    }

    /// Whether it does no work, and no program holds it for any.
    pub(super) fn is_idle(&self) -> bool {
        const DISPLAY_SERVERS_MIB: i64 = 100;
        let value = |metric| self.values.get(&metric).and_then(|latest| latest.value.ok());
        let is_unheld = match &self.processes {
            Some(Ok(Processes { lacks: None, .. })) => !self.has_a_holder(),
            _ => value(Metric::MemoryUsed).is_some_and(|mib| mib < DISPLAY_SERVERS_MIB),
        };
        let is_coding =
            [Metric::EncoderUtilization, Metric::DecoderUtilization].into_iter().any(|it| value(it) > Some(0));
        self.status == Some(GpuStatus::Ok) && value(Metric::GpuUtilization) == Some(0) && is_unheld && !is_coding
    }

    /// For when its thread has ended, or has yet to start.
    pub(super) fn expect_first_reading(&mut self) {
        self.heard = None;
        self.has_full_reading = false;
    }

    /// `GPU 3`, or its UUID where it holds no index.
    pub(super) fn label(&self) -> String {
        match self.info.index {
            Some(index) if self.status != Some(GpuStatus::Missing) => format!("GPU {index}"),
            _ => self.info.uuid.clone().unwrap_or_default(),
        }
    }
}
