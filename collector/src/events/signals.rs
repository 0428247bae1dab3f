//! The events that show in one GPU's readings. What they are judged against is kept in a memo, so that a change while
//! nobody watched is reported, and none is reported twice.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulore_model::Severity::Info;
use gpulore_model::{Event, EventKind, GpuInfo, GpuKey, Metric, Record, Timestamp};
use serde::{Deserialize, Serialize};

use super::counts;
use super::links::Links;
use super::log::EventLog;
use super::throttles::Throttles;
use crate::driver::{Batch, Readings};
use crate::outlet::Outlet;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Remembered {
    #[serde(rename = "tallies")]
    counts: BTreeMap<Metric, i64>,
    instances: Option<Vec<GpuKey>>,
}

pub(crate) struct Signals {
    outlet: Arc<Outlet>,
    gpu: GpuKey,
    memo_key: String,
    remembered: Remembered,
    latest: BTreeMap<Metric, i64>,
    throttles: Throttles,
    links: Links,
}

impl Signals {
    pub(crate) fn new(outlet: Arc<Outlet>, gpu: &GpuKey, info: &GpuInfo) -> Self {
        let memo_key = format!("collector.signals.{}", gpu.id);
        Self {
            gpu: gpu.clone(),
            remembered: outlet.recall(&memo_key).unwrap_or_default(),
            latest: BTreeMap::new(),
            throttles: Throttles::default(),
            links: Links::at(info.pci_bus_id.clone()),
            memo_key,
            outlet,
        }
    }

    pub(crate) fn observe(&mut self, log: &mut EventLog, now: Timestamp, readings: &Readings) {
        let before = self.remembered.clone();
        if let Some(changed) = readings.layout.as_ref().and_then(|layout| self.compare_layout(now, layout)) {
            log.raise(Some(&self.gpu), changed);
        }
        let gpu = self.gpu.clone();
        let own = || readings.batches.iter().filter(|batch| batch.gpu == gpu);
        for (metric, value) in own().flat_map(|batch| &batch.values) {
            match value {
                Ok(value) => self.latest.insert(*metric, *value),
                Err(_) => self.latest.remove(metric),
            };
        }
        for batch in own() {
            self.judge(log, batch);
        }
        if self.remembered != before {
            self.outlet.remember(&self.memo_key, &self.remembered);
        }
    }

    fn judge(&mut self, log: &mut EventLog, batch: &Batch) {
        self.throttles.observe(log, batch, &self.latest);
        self.links.observe(&self.outlet, log, batch, &self.latest);
        for (metric, count) in batch.samples() {
            if let Some(event) = counts::rise(&mut self.remembered.counts, metric, batch.at, count) {
                log.raise(Some(&self.gpu), event);
            }
        }
    }

    fn compare_layout(&mut self, at: Timestamp, layout: &[(GpuKey, GpuInfo, u32)]) -> Option<Event> {
        let now: Vec<GpuKey> = layout.iter().map(|(key, ..)| key.clone()).collect();
        let before = self.remembered.instances.replace(now.clone()).filter(|before| *before != now)?;
        for gone in before.into_iter().filter(|key| !now.contains(key)) {
            self.outlet.record(Record::Absent(gone));
        }
        let profile = |info: &GpuInfo| info.mig.as_ref().and_then(|mig| mig.profile.clone());
        let profiles: Vec<_> = layout.iter().map(|(_, info, _)| profile(info).unwrap_or("unknown".into())).collect();
        let message = match profiles[..] {
            [] => "The GPU has no MIG instances any more.".into(),
            _ => format!("The MIG instances are now: {}.", profiles.join(", ")),
        };
        Some(Event::new(at, EventKind::MigChanged, Info, message))
    }
}
