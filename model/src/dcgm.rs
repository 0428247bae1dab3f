//! dcgm-exporter's names for gpulore's metrics. A node shows its readings under them, and a fleet reads them.

use crate::Metric;

/// One of DCGM's fields.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Field {
    pub name: &'static str,
    pub metric: Metric,
    /// The exported value of one of the metric's unit: 1000 for joules that are exported as millijoules.
    pub per_unit: f64,
    pub help: &'static str,
}

macro_rules! fields {
    ($($name:literal $metric:ident $per_unit:literal $help:literal;)*) => {
        /// Of two names for one metric, the preferred one comes first.
        pub const FIELDS: &[Field] = &[$(Field {
            name: concat!("DCGM_FI_", $name),
            metric: Metric::$metric,
            per_unit: $per_unit,
            help: $help,
        }),*];
    };
}

// The units are DCGM's. Some of the exporter's help texts give the ratios as percentages, and nanoseconds as
// microseconds.
fields! {
    "DEV_GPU_UTIL" GpuUtilization 1.0 "Time in which a kernel ran, in percent";
    "DEV_MEM_COPY_UTIL" MemoryUtilization 1.0 "Time in which the memory bus was busy, in percent";
    "DEV_ENC_UTIL" EncoderUtilization 1.0 "Use of the video encoders, in percent";
    "DEV_DEC_UTIL" DecoderUtilization 1.0 "Use of the video decoders, in percent";
    "DEV_FB_USED" MemoryUsed 1.0 "Memory in use, in MiB";
    "DEV_FB_RESERVED" MemoryReserved 1.0 "Memory that the driver reserves, in MiB";
    "DEV_FB_TOTAL" MemoryTotal 1.0 "All memory, in MiB";
    "DEV_GPU_TEMP" Temperature 1.0 "Temperature of the die, in Celsius";
    "DEV_MEMORY_TEMP" MemoryTemperature 1.0 "Temperature of the memory, in Celsius";
    "DEV_POWER_USAGE" PowerDraw 1.0 "Power, in watts";
    "DEV_POWER_USAGE_INSTANT" PowerInstant 1.0 "Power without averaging, in watts";
    "DEV_ENFORCED_POWER_LIMIT" PowerLimit 1.0 "The power limit in force, in watts";
    "DEV_POWER_MGMT_LIMIT" PowerLimit 1.0 "The power limit in force, in watts";
    "DEV_TOTAL_ENERGY_CONSUMPTION" Energy 1e3 "Energy since the driver was loaded, in millijoules";
    "DEV_SM_CLOCK" SmClock 1.0 "Clock of the streaming multiprocessors, in MHz";
    "DEV_MEM_CLOCK" MemoryClock 1.0 "Clock of the memory, in MHz";
    "DEV_MAX_SM_CLOCK" SmClockMax 1.0 "Highest clock of the streaming multiprocessors, in MHz";
    "DEV_FAN_SPEED" FanSpeed 1.0 "Speed of the fan, in percent";
    "DEV_PSTATE" PerformanceState 1.0 "Performance state, from 0 (fastest) to 15";
    "DEV_CLOCKS_EVENT_REASONS" ThrottleReasons 1.0 "Why clocks are held down, as a mask";
    "DEV_CLOCK_THROTTLE_REASONS" ThrottleReasons 1.0 "Why clocks are held down, as a mask";
    "DEV_POWER_VIOLATION" ThrottlePowerCap 1e9 "Time slowed by the power limit, in nanoseconds";
    "DEV_THERMAL_VIOLATION" ThrottleSwThermal 1e9 "Time slowed by heat, in nanoseconds";
    "DEV_ECC_SBE_VOL_TOTAL" EccCorrected 1.0 "Corrected memory errors since the driver was loaded";
    "DEV_ECC_DBE_VOL_TOTAL" EccUncorrected 1.0 "Uncorrected memory errors since the driver was loaded";
    "DEV_ECC_SBE_AGG_TOTAL" EccCorrectedLifetime 1.0 "Corrected memory errors in the GPU's life";
    "DEV_ECC_DBE_AGG_TOTAL" EccUncorrectedLifetime 1.0 "Uncorrected memory errors in the GPU's life";
    "DEV_CORRECTABLE_REMAPPED_ROWS" RemappedCorrectable 1.0 "Memory rows replaced after corrected errors";
    "DEV_UNCORRECTABLE_REMAPPED_ROWS" RemappedUncorrectable 1.0 "Memory rows replaced after uncorrected errors";
    "DEV_ROW_REMAP_PENDING" RemapPending 1.0 "1 while a row waits for a reset to be replaced";
    "DEV_ROW_REMAP_FAILURE" RemapFailed 1.0 "1 if a row could not be replaced";
    "DEV_PCIE_REPLAY_COUNTER" PcieReplays 1.0 "PCIe packets that were sent again";
    "DEV_PCIE_LINK_GEN" PcieGeneration 1.0 "Generation of the PCIe link";
    "DEV_PCIE_MAX_LINK_GEN" PcieGenerationMax 1.0 "Highest generation of the PCIe link";
    "DEV_PCIE_LINK_WIDTH" PcieWidth 1.0 "Lanes of the PCIe link";
    "DEV_PCIE_MAX_LINK_WIDTH" PcieWidthMax 1.0 "Most lanes of the PCIe link";
    "PROF_SM_ACTIVE" SmActive 0.01 "Use of the streaming multiprocessors, from 0 to 1";
    "PROF_SM_OCCUPANCY" SmOccupancy 0.01 "Resident warps, from 0 to 1";
    "PROF_PIPE_TENSOR_ACTIVE" TensorActive 0.01 "Use of the tensor cores, from 0 to 1";
    "PROF_DRAM_ACTIVE" DramActive 0.01 "Use of the memory's bandwidth, from 0 to 1";
    "PROF_PCIE_TX_BYTES" PcieTx 1024.0 "PCIe traffic sent, in bytes a second";
    "PROF_PCIE_RX_BYTES" PcieRx 1024.0 "PCIe traffic received, in bytes a second";
    "DEV_PCIE_TX_THROUGHPUT" PcieTx 1.0 "PCIe traffic sent, in KiB a second";
    "DEV_PCIE_RX_THROUGHPUT" PcieRx 1.0 "PCIe traffic received, in KiB a second";
}

/// It stands for utilization on a MIG instance, which has no other.
pub const ENGINE_ACTIVE: Field = Field {
    name: "DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    metric: Metric::GpuUtilization,
    per_unit: 0.01,
    help: "Time in which a kernel ran, from 0 to 1",
};
/// In MiB. With what is used and reserved it makes the total, which is not exported by default.
pub const MEMORY_FREE: &str = "DCGM_FI_DEV_FB_FREE";
/// The number of the last XID, not a count.
pub const LAST_XID: &str = "DCGM_FI_DEV_XID_ERRORS";
/// Despite its name a rate, of both directions, in 1000 KiB a second.
pub const NVLINK_TRAFFIC: &str = "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL";

/// What the series of a MIG instance hold. A GPU in MIG mode has none of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnderMig {
    /// The whole card's value.
    Repeated,
    /// Its own part of the card's.
    Part,
    /// How busy it is itself.
    Activity,
}

pub fn under_mig(metric: Metric) -> UnderMig {
    use Metric::*;
    match metric {
        MemoryUsed | MemoryReserved | MemoryTotal => UnderMig::Part,
        GpuUtilization | MemoryUtilization | EncoderUtilization | DecoderUtilization => UnderMig::Activity,
        SmActive | SmOccupancy | TensorActive | DramActive => UnderMig::Activity,
        _ => UnderMig::Repeated,
    }
}

pub mod key {
    pub const UUID: &str = "UUID";
    pub const INDEX: &str = "gpu";
    pub const DEVICE: &str = "device";
    pub const MODEL: &str = "modelName";
    pub const PCI_BUS_ID: &str = "pci_bus_id";
    pub const DRIVER: &str = "DCGM_FI_DRIVER_VERSION";
    /// Up to the exporter's 4.8.2, and after it.
    pub const HOSTS: [&str; 2] = ["Hostname", "hostname"];
    /// A MIG instance has these, and its parent's UUID.
    pub const MIG_ID: &str = "GPU_I_ID";
    pub const MIG_PROFILE: &str = "GPU_I_PROFILE";
    pub const POD: &str = "pod";
    pub const NAMESPACE: &str = "namespace";
    pub const CONTAINER: &str = "container";
    pub const POD_UID: &str = "pod_uid";
    pub const SLURM_JOB: &str = "hpc_job";
}
