//! The readers of the catalogue's gauges and counters. A metric is one row there and one reader here.

use gpulore_model::Metric;
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::sys_exports::field_id::*;

use super::error::or_else_supported;
use super::raw;
use super::schedule::Tier::{self, Costly, EveryTick, SlowMoving};
use crate::driver::{Fault, Values};

pub(super) const MIB: u64 = 1 << 20;
const MAX_FANS: u32 = 16;
const UNKNOWN_PSTATE: u32 = 32;

/// Metrics that are read, timed and paced together.
pub(super) struct Probe {
    /// For `status`.
    pub(super) name: &'static str,
    pub(super) tier: Tier,
    pub(super) read: fn(&Device) -> Values,
}

const fn probe(name: &'static str, tier: Tier, read: fn(&Device) -> Values) -> Probe {
    Probe { name, tier, read }
}

pub(super) const PROBES: &[Probe] = &[
    probe("utilization", EveryTick, utilization),
    probe("memory", EveryTick, memory),
    probe("temperature", EveryTick, temperature),
    probe("memory temperature", EveryTick, memory_temperature),
    // Before the power, which is implausible far above it.
    probe("power limit", EveryTick, power_limit),
    probe("power", EveryTick, |gpu| vec![(Metric::PowerDraw, number(gpu.power_usage()))]),
    probe("instant power", EveryTick, |gpu| fields(gpu, &[(Metric::PowerInstant, NVML_FI_DEV_POWER_INSTANT)])),
    probe("energy", EveryTick, energy),
    probe("clocks", EveryTick, clocks),
    probe("P-state", EveryTick, performance_state),
    probe("throttle reasons", EveryTick, |gpu| {
        vec![(Metric::ThrottleReasons, raw::throttle_mask(gpu).and_then(native))]
    }),
    probe("fans", EveryTick, fans),
    probe("video engines", EveryTick, video_engines),
    probe("recovery action", Costly, |gpu| {
        fields(gpu, &[(Metric::RecoveryAction, NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)])
    }),
    probe("highest clock", SlowMoving, |gpu| vec![(Metric::SmClockMax, number(gpu.max_clock_info(Clock::SM)))]),
    probe("throttle times", SlowMoving, throttle_times),
    probe("ECC", SlowMoving, ecc),
    probe("row remaps", SlowMoving, row_remaps),
    probe("PCIe link", SlowMoving, pcie_link),
    probe("NVLink state", SlowMoving, nvlink_state),
];

fn native(value: impl TryInto<i64>) -> Result<i64, Fault> {
    value.try_into().map_err(|_| Fault::Implausible)
}

pub(super) fn number(result: Result<impl TryInto<i64>, NvmlError>) -> Result<i64, Fault> {
    native(result?)
}

fn field(gpu: &Device, id: u32) -> Result<i64, Fault> {
    raw::fields(gpu, &[(id, 0)]).pop().unwrap_or(Err(Fault::NoData))
}

fn fields(gpu: &Device, wanted: &[(Metric, u32)]) -> Values {
    let ids: Vec<_> = wanted.iter().map(|(_, id)| (*id, 0)).collect();
    wanted.iter().map(|(metric, _)| *metric).zip(raw::fields(gpu, &ids)).collect()
}

fn utilization(gpu: &Device) -> Values {
    let rates = gpu.utilization_rates().map(|rates| (rates.gpu, rates.memory)).map_err(Fault::from);
    vec![
        (Metric::GpuUtilization, rates.map(|rates| rates.0.into())),
        (Metric::MemoryUtilization, rates.map(|rates| rates.1.into())),
    ]
}

/// Also reads a MIG instance.
pub(super) fn memory(gpu: &Device) -> Values {
    let v2 = gpu.memory_info().map(|info| (info.used, Ok(info.reserved), info.total)).map_err(Fault::from);
    let not_apart = Err(Fault::Lacking("this driver counts reserved memory as used"));
    let bytes = or_else_supported(v2, || raw::memory_v1(gpu).map(|(used, total)| (used, not_apart, total)));
    let part_of = |part: u64, total: u64| if part > total { Err(Fault::Implausible) } else { native(part / MIB) };
    vec![
        (Metric::MemoryUsed, bytes.and_then(|(used, _, total)| part_of(used, total))),
        (Metric::MemoryReserved, bytes.and_then(|(_, reserved, total)| part_of(reserved?, total))),
        (Metric::MemoryTotal, bytes.and_then(|(.., total)| native(total / MIB))),
    ]
}

fn temperature(gpu: &Device) -> Values {
    let celsius = number(gpu.temperature(TemperatureSensor::Gpu));
    vec![(Metric::Temperature, or_else_supported(celsius, || raw::temperature_v(gpu)))]
}

fn memory_temperature(gpu: &Device) -> Values {
    let celsius = match field(gpu, NVML_FI_DEV_MEMORY_TEMP) {
        Ok(0) => Err(Fault::Lacking("this GPU has no memory temperature sensor")),
        other => other,
    };
    vec![(Metric::MemoryTemperature, celsius)]
}

fn power_limit(gpu: &Device) -> Values {
    let enforced = number(gpu.enforced_power_limit());
    vec![(Metric::PowerLimit, or_else_supported(enforced, || number(gpu.power_management_limit())))]
}

fn energy(gpu: &Device) -> Values {
    let millijoules = match gpu.total_energy_consumption() {
        // All ones in 32 bits is within the counter's range, but is a sentinel.
        Ok(0xffff_ffff) => Err(Fault::Implausible),
        other => number(other),
    };
    vec![(Metric::Energy, millijoules)]
}

fn clocks(gpu: &Device) -> Values {
    vec![
        (Metric::SmClock, number(gpu.clock_info(Clock::SM))),
        (Metric::MemoryClock, number(gpu.clock_info(Clock::Memory))),
    ]
}

fn performance_state(gpu: &Device) -> Values {
    let state = match raw::performance_state(gpu) {
        Ok(UNKNOWN_PSTATE) => Err(Fault::NoData),
        other => other.and_then(native),
    };
    vec![(Metric::PerformanceState, state)]
}

fn fans(gpu: &Device) -> Values {
    // Drivers before 510 cannot count fans.
    let count = or_else_supported(gpu.num_fans().map_err(Fault::from), || Ok(1));
    let fastest = count.and_then(|count| {
        let speeds: Result<Vec<_>, _> = (0..count.min(MAX_FANS)).map(|fan| number(gpu.fan_speed(fan))).collect();
        speeds?.into_iter().max().ok_or(Fault::Lacking("this board has no fan"))
    });
    vec![(Metric::FanSpeed, fastest)]
}

fn video_engines(gpu: &Device) -> Values {
    vec![
        (Metric::EncoderUtilization, number(gpu.encoder_utilization().map(|info| info.utilization))),
        (Metric::DecoderUtilization, number(gpu.decoder_utilization().map(|info| info.utilization))),
    ]
}

fn throttle_times(gpu: &Device) -> Values {
    let wanted = [
        (Metric::ThrottlePowerCap, NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_POWER_CAP),
        (Metric::ThrottleSwThermal, NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN),
        (Metric::ThrottleHwThermal, NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN),
        (Metric::ThrottlePowerBrake, NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN),
    ];
    let mut values = fields(gpu, &wanted);
    values[1].1 = or_else_supported(values[1].1, || field(gpu, NVML_FI_DEV_PERF_POLICY_THERMAL));
    values.into_iter().map(|(metric, nanoseconds)| (metric, nanoseconds.map(|ns| ns / 1_000_000))).collect()
}

fn ecc(gpu: &Device) -> Values {
    let wanted = [
        (Metric::EccCorrected, NVML_FI_DEV_ECC_SBE_VOL_TOTAL),
        (Metric::EccUncorrected, NVML_FI_DEV_ECC_DBE_VOL_TOTAL),
        (Metric::EccCorrectedLifetime, NVML_FI_DEV_ECC_SBE_AGG_TOTAL),
        (Metric::EccUncorrectedLifetime, NVML_FI_DEV_ECC_DBE_AGG_TOTAL),
    ];
    let off = || Err(Fault::Lacking("this GPU has no ECC, or it is switched off"));
    fields(gpu, &wanted).into_iter().map(|(metric, count)| (metric, or_else_supported(count, off))).collect()
}

fn row_remaps(gpu: &Device) -> Values {
    let rows = [
        (Metric::RemappedCorrectable, NVML_FI_DEV_REMAPPED_COR),
        (Metric::RemappedUncorrectable, NVML_FI_DEV_REMAPPED_UNC),
        (Metric::RemapPending, NVML_FI_DEV_REMAPPED_PENDING),
        (Metric::RemapFailed, NVML_FI_DEV_REMAPPED_FAILURE),
    ];
    // Before Ampere, pages are retired instead.
    let pages = [NVML_FI_DEV_RETIRED_SBE, NVML_FI_DEV_RETIRED_DBE, NVML_FI_DEV_RETIRED_PENDING];
    let mut values = fields(gpu, &rows);
    for ((_, value), id) in values.iter_mut().zip(pages) {
        *value = or_else_supported(*value, || field(gpu, id));
    }
    values
}

fn pcie_link(gpu: &Device) -> Values {
    vec![
        (Metric::PcieGeneration, number(gpu.current_pcie_link_gen())),
        (Metric::PcieGenerationMax, number(gpu.max_pcie_link_gen())),
        (Metric::PcieWidth, number(gpu.current_pcie_link_width())),
        (Metric::PcieWidthMax, number(gpu.max_pcie_link_width())),
        (Metric::PcieReplays, number(gpu.pcie_replay_counter())),
    ]
}

fn nvlink_state(gpu: &Device) -> Values {
    let links = match field(gpu, NVML_FI_DEV_NVLINK_LINK_COUNT) {
        Ok(0) | Err(Fault::Unsupported) => Err(Fault::Lacking("this GPU has no NVLink")),
        Ok(count) if !Metric::NvlinkTotal.is_plausible(count) => Err(Fault::Implausible),
        other => other.map(|count| count as u32),
    };
    let is_up = |link| gpu.link_wrapper_for(link).is_active().map(i64::from).map_err(Fault::from);
    vec![
        (Metric::NvlinkTotal, links.map(i64::from)),
        (Metric::NvlinkActive, links.and_then(|links| sum((0..links).map(is_up)))),
        (Metric::NvlinkErrors, links.and_then(|links| nvlink_errors(gpu, links))),
    ]
}

/// Each generation of NVLink counts its errors in other fields.
fn nvlink_errors(gpu: &Device, links: u32) -> Result<i64, Fault> {
    let over = |ids: &[u32], links: u32| {
        let wanted: Vec<_> = ids.iter().flat_map(|id| (0..links).map(move |link| (*id, link))).collect();
        sum(raw::fields(gpu, &wanted).into_iter())
    };
    let totals = [
        NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
        NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
        NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
        NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
    ];
    let hopper =
        [NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY, NVML_FI_DEV_NVLINK_ERROR_DL_CRC];
    let blackwell = [NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS, NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS];
    or_else_supported(or_else_supported(over(&totals, 1), || over(&hopper, links)), || over(&blackwell, links))
}

/// The sum of the supported parts. One that fails spoils it, since a partial sum would look like a fall.
fn sum(parts: impl Iterator<Item = Result<i64, Fault>>) -> Result<i64, Fault> {
    let supported = parts.filter(|part| !part.is_err_and(Fault::is_unsupported));
    let add = |total: Result<i64, Fault>, part| match part {
        Err(Fault::ResetRequired) => part,
        _ => Ok(total?.saturating_add(part?)),
    };
    supported.reduce(add).unwrap_or(Err(Fault::Unsupported))
}
