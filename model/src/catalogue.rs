//! The catalogue: one row per metric. Schemas, help, export, import and the reference all derive from it.
//!
//! A metric is a GPU's unless its row ends in `of Host`. A row of flags ends in the names of its `bits`.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{MetricInfo, MetricKind, Otel, SubjectKind, throttle};

const MIB: f64 = 1_048_576.0;

macro_rules! catalogue {
    ($($id:literal $metric:ident $name:literal $kind:ident $unit:literal x $native:literal in $least:literal..=$most:literal,
        $description:literal,
        otel $otel:literal $otel_unit:literal x $factor:tt {$($key:literal = $value:literal),*} $(max $max:literal)?,
        smi [$($column:literal),*] $(, bits $bits:path)? $(, of $subject:ident)?;)*) => {
        /// The numbers are stored, so a number is never changed or used again.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum Metric {
            $(#[doc = $description] $metric = $id,)*
        }

        impl Metric {
            pub const ALL: &[Metric] = &[$(Metric::$metric),*];

            pub const fn info(self) -> &'static MetricInfo {
                match self {
                    $(Metric::$metric => &MetricInfo {
                        name: $name,
                        unit: $unit,
                        kind: MetricKind::$kind,
                        subject: catalogue!(@first $(SubjectKind::$subject,)? SubjectKind::Gpu),
                        flags: catalogue!(@first $(&$bits,)? &[]),
                        native_per_unit: $native,
                        plausible: ($least, $most),
                        description: $description,
                        otel: Otel {
                            name: $otel,
                            unit: $otel_unit,
                            factor: $factor,
                            attributes: &[$(($key, $value)),*],
                            max_name: catalogue!(@first $(Some($max),)? None),
                        },
                        smi_columns: &[$($column),*],
                    },)*
                }
            }
        }
    };
    (@first $given:expr $(, $default:expr)?) => { $given };
}

catalogue! {
    1 GpuUtilization "gpu_utilization_percent" Gauge "percent" x 1 in 0..=100,
        "Share of time in which a kernel was running",
        otel "hw.gpu.utilization" "1" x 0.01 {"hw.gpu.task" = "general"} max "gpulore.gpu.utilization.max",
        smi ["utilization.gpu"];
    2 MemoryUtilization "memory_utilization_percent" Gauge "percent" x 1 in 0..=100,
        "Share of time in which the memory bus was busy, not how full memory is",
        otel "gpulore.gpu.memory.bus.utilization" "1" x 0.01 {},
        smi ["utilization.memory"];
    3 MemoryUsed "memory_used_mib" Gauge "MiB" x 1 in 0..=4_194_304,
        "Memory in use, without the part that the driver reserves",
        otel "hw.gpu.memory.usage" "By" x MIB {} max "gpulore.gpu.memory.usage.max",
        smi ["memory.used"];
    4 MemoryReserved "memory_reserved_mib" Gauge "MiB" x 1 in 0..=4_194_304,
        "Memory that the driver and firmware reserve",
        otel "gpulore.gpu.memory.reserved" "By" x MIB {},
        smi ["memory.reserved"];
    5 MemoryTotal "memory_total_mib" Gauge "MiB" x 1 in 1..=4_194_304,
        "Memory installed",
        otel "hw.gpu.memory.limit" "By" x MIB {},
        smi ["memory.total"];
    6 Temperature "temperature_celsius" Gauge "celsius" x 1 in -60..=150,
        "Temperature of the die",
        otel "hw.temperature" "Cel" x 1.0 {"hw.sensor_location" = "gpu"} max "gpulore.gpu.temperature.max",
        smi ["temperature.gpu"];
    7 MemoryTemperature "memory_temperature_celsius" Gauge "celsius" x 1 in -60..=150,
        "Temperature of the memory",
        otel "hw.temperature" "Cel" x 1.0 {"hw.sensor_location" = "memory"},
        smi ["temperature.memory"];
    8 PowerDraw "power_draw_watts" Gauge "watts" x 1000 in 0..=5000,
        "Power that the board draws; a mean over 1 s on GPUs after the A100",
        otel "hw.power" "W" x 1.0 {"hw.type" = "gpu"} max "gpulore.gpu.power.max",
        smi ["power.draw", "power.draw.average", "power.draw.instant"];
    9 PowerLimit "power_limit_watts" Gauge "watts" x 1000 in 1..=5000,
        "Power limit in force",
        otel "gpulore.gpu.power.limit" "W" x 1.0 {},
        smi ["enforced.power.limit", "power.limit"];
    10 Energy "energy_joules" Counter "joules" x 1000 in 0..=1_000_000_000_000,
        "Energy used since the driver was loaded",
        otel "hw.energy" "J" x 1.0 {"hw.type" = "gpu"},
        smi [];
    11 SmClock "sm_clock_mhz" Gauge "MHz" x 1 in 0..=50_000,
        "Clock of the streaming multiprocessors",
        otel "gpulore.gpu.clock" "Hz" x 1e6 {"gpu.clock.domain" = "sm"},
        smi ["clocks.current.sm", "clocks.sm", "clocks.current.graphics", "clocks.gr"];
    12 MemoryClock "memory_clock_mhz" Gauge "MHz" x 1 in 0..=50_000,
        "Clock of the memory",
        otel "gpulore.gpu.clock" "Hz" x 1e6 {"gpu.clock.domain" = "memory"},
        smi ["clocks.current.memory", "clocks.mem"];
    13 SmClockMax "sm_clock_max_mhz" Gauge "MHz" x 1 in 0..=50_000,
        "Highest clock that the streaming multiprocessors can run at",
        otel "gpulore.gpu.clock.limit" "Hz" x 1e6 {"gpu.clock.domain" = "sm"},
        smi ["clocks.max.sm", "clocks.max.graphics", "clocks.max.gr"];
    14 FanSpeed "fan_speed_percent" Gauge "percent" x 1 in 0..=200,
        "Speed that the fastest fan is set to, which can pass 100",
        otel "hw.fan.speed_ratio" "1" x 0.01 {},
        smi ["fan.speed"];
    15 EncoderUtilization "encoder_utilization_percent" Gauge "percent" x 1 in 0..=100,
        "Share of time in which the video encoder was busy",
        otel "hw.gpu.utilization" "1" x 0.01 {"hw.gpu.task" = "encoder"},
        smi ["utilization.encoder"];
    16 DecoderUtilization "decoder_utilization_percent" Gauge "percent" x 1 in 0..=100,
        "Share of time in which the video decoder was busy",
        otel "hw.gpu.utilization" "1" x 0.01 {"hw.gpu.task" = "decoder"},
        smi ["utilization.decoder"];
    17 PcieTx "pcie_tx_kbps" Gauge "KiB/s" x 1 in 0..=1_073_741_824,
        "PCIe traffic from the GPU; a 20 ms spot sample on GPUs without GPM",
        otel "gpulore.gpu.pcie.throughput" "By/s" x 1024.0 {"network.io.direction" = "transmit"},
        smi [];
    18 PcieRx "pcie_rx_kbps" Gauge "KiB/s" x 1 in 0..=1_073_741_824,
        "PCIe traffic to the GPU; a 20 ms spot sample on GPUs without GPM",
        otel "gpulore.gpu.pcie.throughput" "By/s" x 1024.0 {"network.io.direction" = "receive"},
        smi [];
    19 NvlinkTx "nvlink_tx_mbps" Gauge "MiB/s" x 1 in 0..=16_777_216,
        "NVLink traffic from the GPU, over all links",
        otel "gpulore.gpu.nvlink.throughput" "By/s" x MIB {"network.io.direction" = "transmit"},
        smi [];
    20 NvlinkRx "nvlink_rx_mbps" Gauge "MiB/s" x 1 in 0..=16_777_216,
        "NVLink traffic to the GPU, over all links",
        otel "gpulore.gpu.nvlink.throughput" "By/s" x MIB {"network.io.direction" = "receive"},
        smi [];
    21 SmActive "sm_active_percent" Gauge "percent" x 10 in 0..=100,
        "Share of streaming multiprocessors that had work (GPM)",
        otel "gpulore.gpu.activity" "1" x 0.01 {"gpu.unit" = "sm"},
        smi [];
    22 SmOccupancy "sm_occupancy_percent" Gauge "percent" x 10 in 0..=100,
        "Share of warp slots that were filled (GPM)",
        otel "gpulore.gpu.activity" "1" x 0.01 {"gpu.unit" = "warps"},
        smi [];
    23 TensorActive "tensor_active_percent" Gauge "percent" x 10 in 0..=100,
        "Share of time in which the tensor cores were busy (GPM)",
        otel "gpulore.gpu.activity" "1" x 0.01 {"gpu.unit" = "tensor"},
        smi [];
    24 DramActive "dram_active_percent" Gauge "percent" x 10 in 0..=100,
        "Share of memory bandwidth in use (GPM)",
        otel "gpulore.gpu.activity" "1" x 0.01 {"gpu.unit" = "dram"},
        smi [];
    25 PerformanceState "performance_state" Gauge "state" x 1 in 0..=15,
        "P-state, from 0 (fastest) to 15",
        otel "gpulore.gpu.performance_state" "{state}" x 1.0 {},
        smi ["pstate"];
    26 ThrottleReasons "throttle_reasons_mask" Flags "mask" x 1 in 0..=65_535,
        "Why clocks are held down, as NVML bits; not every reason is a fault",
        otel "gpulore.gpu.throttle.reasons" "{mask}" x 1.0 {},
        smi ["clocks_event_reasons.active", "clocks_throttle_reasons.active"], bits throttle::NAMES;
    27 ThrottlePowerCap "throttle_power_cap_seconds" Counter "seconds" x 1000 in 0..=4_000_000_000,
        "Time slowed by the power cap",
        otel "gpulore.gpu.throttle.time" "s" x 1.0 {"gpu.throttle.reason" = "sw_power_cap"},
        smi ["clocks_event_reasons_counters.sw_power_cap"];
    28 ThrottleSwThermal "throttle_sw_thermal_seconds" Counter "seconds" x 1000 in 0..=4_000_000_000,
        "Time slowed by the driver to stay under the temperature limit",
        otel "gpulore.gpu.throttle.time" "s" x 1.0 {"gpu.throttle.reason" = "sw_thermal_slowdown"},
        smi ["clocks_event_reasons_counters.sw_thermal_slowdown"];
    29 ThrottleHwThermal "throttle_hw_thermal_seconds" Counter "seconds" x 1000 in 0..=4_000_000_000,
        "Time slowed by the hardware because it was too hot",
        otel "gpulore.gpu.throttle.time" "s" x 1.0 {"gpu.throttle.reason" = "hw_thermal_slowdown"},
        smi ["clocks_event_reasons_counters.hw_thermal_slowdown"];
    30 ThrottlePowerBrake "throttle_power_brake_seconds" Counter "seconds" x 1000 in 0..=4_000_000_000,
        "Time slowed by the power supply's brake signal",
        otel "gpulore.gpu.throttle.time" "s" x 1.0 {"gpu.throttle.reason" = "hw_power_brake_slowdown"},
        smi ["clocks_event_reasons_counters.hw_power_brake_slowdown"];
    31 EccCorrected "ecc_corrected_errors" Counter "count" x 1 in 0..=4_000_000_000,
        "Memory errors corrected since the driver was loaded",
        otel "hw.errors" "{error}" x 1.0 {"hw.type" = "gpu", "error.type" = "corrected"},
        smi ["ecc.errors.corrected.volatile.total"];
    32 EccUncorrected "ecc_uncorrected_errors" Counter "count" x 1 in 0..=4_000_000_000,
        "Memory errors not corrected since the driver was loaded",
        otel "hw.errors" "{error}" x 1.0 {"hw.type" = "gpu", "error.type" = "uncorrected"},
        smi ["ecc.errors.uncorrected.volatile.total"];
    33 EccCorrectedLifetime "ecc_corrected_lifetime_errors" Counter "count" x 1 in 0..=4_000_000_000,
        "Memory errors corrected in the GPU's life",
        otel "gpulore.gpu.ecc.lifetime.errors" "{error}" x 1.0 {"error.type" = "corrected"},
        smi ["ecc.errors.corrected.aggregate.total"];
    34 EccUncorrectedLifetime "ecc_uncorrected_lifetime_errors" Counter "count" x 1 in 0..=4_000_000_000,
        "Memory errors not corrected in the GPU's life",
        otel "gpulore.gpu.ecc.lifetime.errors" "{error}" x 1.0 {"error.type" = "uncorrected"},
        smi ["ecc.errors.uncorrected.aggregate.total"];
    35 RemappedCorrectable "remapped_correctable_rows" Counter "count" x 1 in 0..=1_000_000,
        "Memory rows (pages, before Ampere) replaced after corrected errors",
        otel "gpulore.gpu.remapped.rows" "{row}" x 1.0 {"error.type" = "corrected"},
        smi ["remapped_rows.correctable", "retired_pages.single_bit_ecc.count", "retired_pages.sbe"];
    36 RemappedUncorrectable "remapped_uncorrectable_rows" Counter "count" x 1 in 0..=1_000_000,
        "Memory rows (pages, before Ampere) replaced after uncorrected errors",
        otel "gpulore.gpu.remapped.rows" "{row}" x 1.0 {"error.type" = "uncorrected"},
        smi ["remapped_rows.uncorrectable", "retired_pages.double_bit.count", "retired_pages.dbe"];
    37 RemapPending "row_remap_pending" Gauge "flag" x 1 in 0..=1,
        "1 while a replacement waits for a GPU reset",
        otel "gpulore.gpu.remap.pending" "{flag}" x 1.0 {},
        smi ["remapped_rows.pending", "retired_pages.pending"];
    38 RemapFailed "row_remap_failed" Gauge "flag" x 1 in 0..=1,
        "1 once a row could not be replaced",
        otel "gpulore.gpu.remap.failed" "{flag}" x 1.0 {},
        smi ["remapped_rows.failure"];
    39 PcieGeneration "pcie_generation" Gauge "generation" x 1 in 1..=10,
        "PCIe generation now; it drops at idle",
        otel "gpulore.gpu.pcie.generation" "{generation}" x 1.0 {},
        smi ["pcie.link.gen.gpucurrent", "pcie.link.gen.current"];
    40 PcieGenerationMax "pcie_max_generation" Gauge "generation" x 1 in 1..=10,
        "Highest PCIe generation of this GPU in this slot",
        otel "gpulore.gpu.pcie.generation.limit" "{generation}" x 1.0 {},
        smi ["pcie.link.gen.max"];
    41 PcieWidth "pcie_width_lanes" Gauge "lanes" x 1 in 1..=32,
        "PCIe lanes in use",
        otel "gpulore.gpu.pcie.width" "{lane}" x 1.0 {},
        smi ["pcie.link.width.current"];
    42 PcieWidthMax "pcie_max_width_lanes" Gauge "lanes" x 1 in 1..=32,
        "Most PCIe lanes that the GPU can use; its slot may have fewer",
        otel "gpulore.gpu.pcie.width.limit" "{lane}" x 1.0 {},
        smi ["pcie.link.width.max"];
    43 PcieReplays "pcie_replays" Counter "count" x 1 in 0..=4_000_000_000,
        "PCIe packets that had to be sent again",
        otel "gpulore.gpu.pcie.replays" "{replay}" x 1.0 {},
        smi [];
    44 NvlinkActive "nvlink_active_links" Gauge "links" x 1 in 0..=128,
        "NVLinks that are up",
        otel "gpulore.gpu.nvlink.active" "{link}" x 1.0 {},
        smi [];
    45 NvlinkTotal "nvlink_total_links" Gauge "links" x 1 in 0..=128,
        "NVLinks that the GPU has",
        otel "gpulore.gpu.nvlink.limit" "{link}" x 1.0 {},
        smi [];
    46 NvlinkErrors "nvlink_errors" Counter "count" x 1 in 0..=4_000_000_000,
        "NVLink CRC, replay and recovery errors, over all links",
        otel "gpulore.gpu.nvlink.errors" "{error}" x 1.0 {},
        smi [];
    47 ProcessCount "process_count" Gauge "count" x 1 in 0..=1_000_000,
        "Processes on the GPU; where it has no sample, the list was not read",
        otel "gpulore.gpu.processes" "{process}" x 1.0 {},
        smi [];
    48 RecoveryAction "recovery_action" Gauge "state" x 1 in 0..=255,
        "What the driver asks for: 0 nothing, 1 a GPU reset, 2 a reboot, 3 a stop to peer traffic, 4 a drain and reset",
        otel "gpulore.gpu.recovery_action" "{action}" x 1.0 {},
        smi ["gpu_recovery_action"];
    49 PowerInstant "power_instant_watts" Gauge "watts" x 1000 in 0..=5000,
        "Power that the board draws at the moment of the reading",
        otel "gpulore.gpu.power.instant" "W" x 1.0 {},
        smi [];
    50 ProcessListPartial "process_list_partial" Gauge "flag" x 1 in 0..=1,
        "1 while the process list may leave processes out, as in a container",
        otel "gpulore.gpu.processes.partial" "{flag}" x 1.0 {},
        smi [];
    128 HostCpu "host_cpu_percent" Gauge "percent" x 10 in 0..=100,
        "Share of all the machine's cores that was busy",
        otel "gpulore.host.cpu.utilization" "1" x 0.01 {},
        smi [], of Host;
    129 HostMemoryUsed "host_memory_used_mib" Gauge "MiB" x 1 in 0..=1_073_741_824,
        "The machine's memory in use, without caches that can be given back",
        otel "gpulore.host.memory.usage" "By" x MIB {} max "gpulore.host.memory.usage.max",
        smi [], of Host;
    130 HostCpuPressure "host_cpu_pressure_percent" Gauge "percent" x 10 in 0..=100,
        "Share of time in which some task waited for a core",
        otel "gpulore.host.cpu.pressure" "1" x 0.01 {},
        smi [], of Host;
    131 HostIoPressure "host_io_pressure_percent" Gauge "percent" x 10 in 0..=100,
        "Share of time in which some task waited for a disk",
        otel "gpulore.host.io.pressure" "1" x 0.01 {},
        smi [], of Host;
    132 HostMemoryPressure "host_memory_pressure_percent" Gauge "percent" x 10 in 0..=100,
        "Share of time in which some task waited for memory",
        otel "gpulore.host.memory.pressure" "1" x 0.01 {},
        smi [], of Host;
    133 HostMemoryTotal "host_memory_total_mib" Gauge "MiB" x 1 in 0..=1_073_741_824,
        "The machine's memory",
        otel "gpulore.host.memory.limit" "By" x MIB {},
        smi [], of Host;
}

/// Filters the catalogue while compiling.
macro_rules! rows_of {
    ($subject:pat) => {{
        const FOUND: ([Metric; Metric::ALL.len()], usize) = {
            let mut rows = [Metric::ALL[0]; Metric::ALL.len()];
            let mut count = 0;
            let mut place = 0;
            while place < rows.len() {
                if matches!(Metric::ALL[place].info().subject, $subject) {
                    rows[count] = Metric::ALL[place];
                    count += 1;
                }
                place += 1;
            }
            (rows, count)
        };
        FOUND.0.split_at(FOUND.1).0
    }};
}

impl Metric {
    /// The rows of [`Self::ALL`] that are a GPU's.
    pub const OF_GPUS: &[Self] = rows_of!(SubjectKind::Gpu);
    pub const OF_HOSTS: &[Self] = rows_of!(SubjectKind::Host);

    pub fn subject(self) -> SubjectKind {
        self.info().subject
    }

    pub fn kind(self) -> MetricKind {
        self.info().kind
    }

    pub fn name(self) -> &'static str {
        self.info().name
    }

    /// The number under which the metric is stored.
    pub fn id(self) -> u8 {
        self as u8
    }

    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|metric| metric.id() == id)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|metric| metric.name() == name)
    }

    pub fn is_counter(self) -> bool {
        self.info().kind == MetricKind::Counter
    }

    pub fn is_plausible(self, native: i64) -> bool {
        let MetricInfo { plausible: (least, most), native_per_unit, .. } = self.info();
        (least * native_per_unit..=most * native_per_unit).contains(&native)
    }

    /// As [`Metric::is_plausible`], on a GPU with this power limit. Both are in native units.
    pub fn is_plausible_at_limit(self, native: i64, power_limit: Option<i64>) -> bool {
        // A board passes its limit for moments, and one with a very low limit cannot get down to it.
        let most_power = power_limit.map_or(i64::MAX, |limit| limit.saturating_mul(2).saturating_add(100_000));
        self.is_plausible(native) && (native <= most_power || !matches!(self, Self::PowerDraw | Self::PowerInstant))
    }

    /// A native value, or a mean of them, in the metric's unit.
    pub fn to_unit(self, native: f64) -> f64 {
        native / self.info().native_per_unit as f64
    }

    /// A value in the metric's unit as a sample, or `None` if it is not plausible.
    pub fn to_native(self, value: f64) -> Option<i64> {
        let native = (value * self.info().native_per_unit as f64).round();
        (native.is_finite() && self.is_plausible(native as i64)).then_some(native as i64)
    }
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.serialize_str(self.name())
        } else {
            serializer.serialize_u8(self.id())
        }
    }
}

impl<'de> Deserialize<'de> for Metric {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let metric = if deserializer.is_human_readable() {
            Self::from_name(&String::deserialize(deserializer)?)
        } else {
            Self::from_id(u8::deserialize(deserializer)?)
        };
        metric.ok_or_else(|| serde::de::Error::custom("unknown metric"))
    }
}

impl schemars::JsonSchema for Metric {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Metric".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let names: Vec<_> = Self::ALL.iter().map(|metric| metric.name()).collect();
        schemars::json_schema!({"type": "string", "enum": names})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_columns_and_exported_series_are_each_unique() {
        let mut seen = std::collections::HashSet::new();
        for info in Metric::ALL.iter().map(|metric| metric.info()) {
            assert!(seen.insert(info.name.to_owned()), "{}", info.name);
            assert!(seen.insert(format!("{}{:?}", info.otel.name, info.otel.attributes)), "{}", info.name);
            assert!(info.smi_columns.iter().all(|column| seen.insert(format!("smi {column}"))), "{}", info.name);
        }
    }

    #[test]
    fn junk_is_refused_and_an_extreme_is_kept() {
        let utilization = Metric::GpuUtilization;
        assert_eq!(
            [100.0, 4_294_967_295.0, -1.0, f64::NAN].map(|value| utilization.to_native(value)),
            [Some(100), None, None, None]
        );
        assert_eq!(Metric::PowerDraw.to_native(137.12), Some(137_120));
    }

    #[test]
    fn an_unknown_throttle_bit_is_not_dropped() {
        assert_eq!(throttle::names(0x404), ["sw_power_cap", "unknown_0x400"]);
    }
}
