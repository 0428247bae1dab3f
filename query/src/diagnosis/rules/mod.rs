//! The rules, one file each. A new one is a `FindingKind`, a file here, and a line in [`RULES`].

mod allocated_unused;
mod driver_unavailable;
mod ecc;
mod gpu_lost;
mod gpu_unresponsive;
mod idle_holder;
mod likely_oom;
mod link_degraded;
mod memory_leak;
mod memory_near_full;
mod orphaned_memory;
mod power_brake;
mod power_capped;
mod reset_required;
mod row_remap;
mod straggler;
mod suspected_hang;
mod thermal_throttle;
mod utilization_drop;
mod xid;

pub use gpu_lost::NAMELESS_INDEX;
pub use gpu_unresponsive::UNRESPONSIVE_MS;

use super::rule::Rule;

pub const RULES: &[&dyn Rule] = &[
    &driver_unavailable::DriverUnavailable,
    &gpu_lost::GpuLost,
    &gpu_unresponsive::GpuUnresponsive,
    &reset_required::ResetRequired,
    &xid::Xid,
    &ecc::Ecc,
    &row_remap::RowRemap,
    &thermal_throttle::ThermalThrottle,
    &power_brake::PowerBrake,
    &power_capped::PowerCapped,
    &link_degraded::LinkDegraded,
    &memory_leak::MemoryLeak,
    &memory_near_full::MemoryNearFull,
    &idle_holder::IdleHolder,
    &suspected_hang::SuspectedHang,
    &straggler::Straggler,
    &orphaned_memory::OrphanedMemory,
    &likely_oom::LikelyOom,
    &utilization_drop::UtilizationDrop,
    &allocated_unused::AllocatedUnused,
];
