//! The catalogue: one row per metric. Schemas, help, export, import and the reference all derive from it.

use crate::{MetricInfo, MetricKind, Otel};

const MIB: f64 = 1_048_576.0;

macro_rules! catalogue {
    ($($id:literal $metric:ident $name:literal $kind:ident $unit:literal x $native:literal in $least:literal..=$most:literal,
        $description:literal,
        otel $otel:literal $otel_unit:literal x $factor:tt {$($key:literal = $value:literal),*} $(max $max:literal)?,
        smi [$($column:literal),*];)*) => {
        /// The numbers are stored, so a number is never changed or used again.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum Metric {
            $(#[doc = $description] $metric = $id,)*
        }

        impl Metric {
            pub const ALL: &[Metric] = &[$(Metric::$metric),*];

            pub fn info(self) -> &'static MetricInfo {
                match self {
                    $(Metric::$metric => &MetricInfo {
                        name: $name,
                        unit: $unit,
                        kind: MetricKind::$kind,
                        native_per_unit: $native,
                        plausible: ($least, $most),
                        description: $description,
                        otel: Otel {
                            name: $otel,
                            unit: $otel_unit,
                            factor: $factor,
                            attributes: &[$(($key, $value)),*],
                            max_name: catalogue!(@optional $($max)?),
                        },
                        smi_columns: &[$($column),*],
                    },)*
                }
            }
        }
    };
    (@optional) => { None };
    (@optional $value:literal) => { Some($value) };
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
    26 ThrottleReasons "throttle_reasons_mask" Gauge "mask" x 1 in 0..=65_535,
        "Why clocks are held down, as NVML bits; not every reason is a fault",
        otel "gpulore.gpu.throttle.reasons" "{mask}" x 1.0 {},
        smi ["clocks_event_reasons.active", "clocks_throttle_reasons.active"];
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
}

impl Metric {
    /// As [`Metric::is_plausible`], on a GPU with this power limit. Both are in native units.
    pub fn is_plausible_at_limit(self, native: i64, power_limit: Option<i64>) -> bool {
        // A board passes its limit for moments, and one with a very low limit cannot get down to it.
        let most_power = power_limit.map_or(i64::MAX, |limit| limit.saturating_mul(2).saturating_add(100_000));
        self.is_plausible(native) && (native <= most_power || !matches!(self, Self::PowerDraw | Self::PowerInstant))
    }
}
