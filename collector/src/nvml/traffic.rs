//! Rates, which come from two readings: GPM's activity and traffic, and NVLink's byte counters.

use std::time::Duration;

use gpulore_model::Metric;
use nvml_wrapper::enum_wrappers::device::PcieUtilCounter;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::gpm_metrics_get;
use nvml_wrapper::sys_exports::field_id::{
    NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
};
use nvml_wrapper::{Device, GpmSample};

use super::probes::number;
use super::raw;
use crate::driver::{Fault, Values};

/// GPM refuses two samples that are 100 ms apart or closer.
pub(super) const SHORTEST_SPAN: Duration = Duration::from_millis(120);
/// The driver sleeps 40 ms in the two spot samples, and waking takes a moment. Neither makes them slow calls.
pub(super) const PCIE_SLEEP: Duration = Duration::from_millis(50);

/// A metric, its GPM id, and its units per GPM unit. A MIG instance has the first four.
const GPM: [(Metric, GpmMetricId, f64); 8] = [
    (Metric::SmActive, GpmMetricId::SmUtil, 1.0),
    (Metric::SmOccupancy, GpmMetricId::SmOccupancy, 1.0),
    (Metric::TensorActive, GpmMetricId::AnyTensorUtil, 1.0),
    (Metric::DramActive, GpmMetricId::DramBwUtil, 1.0),
    (Metric::PcieTx, GpmMetricId::PcieTxPerSec, 1024.0),
    (Metric::PcieRx, GpmMetricId::PcieRxPerSec, 1024.0),
    (Metric::NvlinkTx, GpmMetricId::NvlinkTotalTxPerSec, 1.0),
    (Metric::NvlinkRx, GpmMetricId::NvlinkTotalRxPerSec, 1.0),
];
const ACTIVITIES: usize = 4;
const NO_GPM: Fault = Fault::Lacking("it needs GPM, which Hopper and newer GPUs have");

/// The previous GPM sample of a GPU or a GPU instance.
#[derive(Default)]
pub(super) struct Gpm<'nvml>(Option<GpmSample<'nvml>>);

impl<'nvml> Gpm<'nvml> {
    pub(super) fn read(&mut self, gpu: &Device<'nvml>, instance: Option<u32>) -> Values {
        let wanted = &GPM[..if instance.is_some() { ACTIVITIES } else { GPM.len() }];
        let found = self.compare(gpu, instance, &wanted.iter().map(|row| row.1).collect::<Vec<_>>());
        let value = |position: usize, metric: Metric, factor: f64| {
            let value = found.as_ref().map_err(|fault| *fault)?.get(position).copied().ok_or(Fault::NoData)??;
            metric.to_native(value * factor).ok_or(Fault::Implausible)
        };
        wanted.iter().enumerate().map(|(position, row)| (row.0, value(position, row.0, row.2))).collect()
    }

    fn compare(
        &mut self,
        gpu: &Device<'nvml>,
        instance: Option<u32>,
        ids: &[GpmMetricId],
    ) -> Result<Vec<Result<f64, Fault>>, Fault> {
        let before = self.0.take();
        if before.is_none() {
            match gpu.gpm_support().map_err(Fault::from) {
                Ok(true) => {}
                Ok(false) | Err(Fault::Unsupported) => return Err(NO_GPM),
                Err(fault) => return Err(fault),
            }
        }
        let after = self.0.insert(instance.map_or_else(|| gpu.gpm_sample(), |id| gpu.gpm_mig_sample(id))?);
        let results = gpm_metrics_get(gpu.nvml(), &before.ok_or(Fault::NeedsTwo)?, after, ids)?;
        Ok(results.into_iter().map(|result| Ok(result?.value)).collect())
    }
}

/// The byte counters wrap in less than a second under load, so only this blocking call is right without GPM.
pub(super) fn pcie_spot_sample(gpu: &Device) -> Values {
    vec![
        (Metric::PcieTx, number(gpu.pcie_throughput(PcieUtilCounter::Send))),
        (Metric::PcieRx, number(gpu.pcie_throughput(PcieUtilCounter::Receive))),
    ]
}

/// The previous readings of the NVLink counters, in KiB.
#[derive(Default)]
pub(super) struct NvlinkCounters([Option<(Duration, i64)>; 2]);

impl NvlinkCounters {
    pub(super) fn read(&mut self, gpu: &Device, awake: impl Fn() -> Duration) -> Values {
        let ids = [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX];
        let counts = raw::fields(gpu, &ids.map(|id| (id, raw::ALL_LINKS)));
        let now = awake();
        let rate = |(count, previous): (Result<i64, Fault>, &mut Option<(Duration, i64)>)| {
            let (then, before) = std::mem::replace(previous, count.ok().map(|count| (now, count))).unzip();
            // A counter that has fallen was restarted.
            let grown = count?.checked_sub(before.ok_or(Fault::NeedsTwo)?).filter(|grown| *grown >= 0);
            let seconds = now.saturating_sub(then.unwrap_or(now)).as_secs_f64();
            Metric::NvlinkTx
                .to_native(grown.ok_or(Fault::NeedsTwo)? as f64 / 1024.0 / seconds)
                .ok_or(Fault::Implausible)
        };
        [Metric::NvlinkTx, Metric::NvlinkRx].into_iter().zip(counts.into_iter().zip(&mut self.0).map(rate)).collect()
    }
}
