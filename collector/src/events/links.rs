//! PCIe and NVLink episodes. A link is judged against the best that this GPU has shown at this address.
//!
//! The driver's maximum will not do: it is the chip's, and sound machines have narrower slots, unused NVLinks or, with
//! the GPU on the CPU's own package, only a placeholder for a link.

use std::collections::BTreeMap;

use gpulore_model::Severity::{Info, Warning};
use gpulore_model::{Cause, Event, EventKind, GpuKey, Metric, Timestamp};
use serde::{Deserialize, Serialize};

use super::log::EventLog;
use crate::driver::Batch;
use crate::outlet::Outlet;

/// A PCIe link is expected at full speed from this utilization on.
const LOADED_PERCENT: i64 = 50;
/// From this P-state on a GPU saves power, and may narrow its link.
const POWER_SAVING_STATE: i64 = 5;

/// Kept in a memo, and read from it each time, so that [`accept`] holds at once.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Best {
    bus_id: Option<String>,
    lanes: i64,
    generation: i64,
    nvlinks: i64,
}

fn memo_key(gpu: &GpuKey) -> String {
    format!("collector.links.{}", gpu.id)
}

/// Takes a GPU's links, as they are next read, for its best: an operator has changed them on purpose.
pub(crate) fn accept(outlet: &Outlet, log: &mut EventLog, gpu: &GpuKey, at: Timestamp) {
    outlet.remember(&memo_key(gpu), &Best::default());
    for cause in [Cause::Pcie, Cause::Nvlink] {
        log.end(Some(gpu), EventKind::Link, cause, at);
    }
    let event = Event::new(at, EventKind::Link, Info, "An operator has accepted the GPU's links as they are now.");
    log.raise(Some(gpu), event.caused_by(Cause::Accepted));
}

enum Verdict {
    Sound,
    Degraded(String),
    /// As at idle, when a link is meant to slow down. An episode neither begins nor ends.
    Unclear,
}

pub(super) struct Links {
    bus_id: Option<String>,
    was_slow_under_load: bool,
}

impl Links {
    pub(super) fn at(bus_id: Option<String>) -> Self {
        Self { bus_id, was_slow_under_load: false }
    }

    pub(super) fn observe(
        &mut self,
        outlet: &Outlet,
        log: &mut EventLog,
        batch: &Batch,
        latest: &BTreeMap<Metric, i64>,
    ) {
        if !batch.values.iter().any(|(metric, _)| matches!(metric, Metric::PcieWidth | Metric::NvlinkActive)) {
            return;
        }
        let before: Best = outlet.recall(&memo_key(&batch.gpu)).unwrap_or_default();
        let mut best = Best { bus_id: self.bus_id.clone().or(before.bus_id.clone()), ..before };
        if let Some((old, new)) = before.bus_id.as_ref().zip(self.bus_id.as_ref()).filter(|(old, new)| old != new) {
            let message = format!("The GPU has moved from PCI {old} to {new}, so its links are judged afresh.");
            log.raise(Some(&batch.gpu), Event::new(batch.at, EventKind::Link, Info, message).caused_by(Cause::Moved));
            best = Best { bus_id: best.bus_id, ..Best::default() };
        }
        self.judge(log, batch, latest, &mut best);
        if best != before {
            outlet.remember(&memo_key(&batch.gpu), &best);
        }
    }

    fn judge(&mut self, log: &mut EventLog, batch: &Batch, latest: &BTreeMap<Metric, i64>, best: &mut Best) {
        for (metric, value) in &batch.values {
            let (cause, verdict) = match (metric, value) {
                (Metric::PcieWidth, Ok(lanes)) => (Cause::Pcie, self.pcie(*lanes, latest, best)),
                (Metric::NvlinkActive, Ok(active)) => (Cause::Nvlink, nvlink(*active, best)),
                // As under MIG, which takes the links down on purpose.
                (Metric::NvlinkActive, Err(fault)) if fault.is_unsupported() => (Cause::Nvlink, Verdict::Sound),
                _ => continue,
            };
            match verdict {
                Verdict::Sound => log.end(Some(&batch.gpu), EventKind::Link, cause, batch.at),
                Verdict::Degraded(message) => {
                    let event = Event::new(batch.at, EventKind::Link, Warning, message);
                    log.begin(Some(&batch.gpu), event.caused_by(cause));
                }
                Verdict::Unclear => {}
            }
        }
    }

    fn pcie(&mut self, lanes: i64, latest: &BTreeMap<Metric, i64>, best: &mut Best) -> Verdict {
        let value = |metric| latest.get(&metric).copied();
        let generation = value(Metric::PcieGeneration);
        best.lanes = best.lanes.max(lanes);
        best.generation = best.generation.max(generation.unwrap_or(0));
        let slow = generation.filter(|generation| *generation < best.generation);
        let saves_power = value(Metric::PerformanceState).is_some_and(|state| state >= POWER_SAVING_STATE);
        let loaded = !saves_power && value(Metric::GpuUtilization).is_some_and(|percent| percent >= LOADED_PERCENT);
        // A link takes a moment to speed up, so it must be slow under load twice running.
        let stays_slow = std::mem::replace(&mut self.was_slow_under_load, slow.is_some() && loaded) && loaded;
        match slow {
            _ if lanes < best.lanes && !saves_power => {
                Verdict::Degraded(format!("The PCIe link has {lanes} of the {} lanes that it had before.", best.lanes))
            }
            Some(generation) if stays_slow => Verdict::Degraded(format!(
                "The PCIe link stays at generation {generation} under load, and had {} before.",
                best.generation
            )),
            None if lanes == best.lanes => Verdict::Sound,
            _ => Verdict::Unclear,
        }
    }
}

fn nvlink(active: i64, best: &mut Best) -> Verdict {
    best.nvlinks = best.nvlinks.max(active);
    if active == best.nvlinks {
        return Verdict::Sound;
    }
    Verdict::Degraded(format!("{active} of the {} NVLinks that were up before are up now.", best.nvlinks))
}
