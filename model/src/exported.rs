//! The names under which a node exports and a fleet reads, so that the two cannot disagree.

mod figures;

use serde::Serialize;
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use crate::{GpuInfo, Metric};

pub use figures::{AMOUNTS, Amount, job_figures, set_job_figure};

/// How many of a GPU's processes have series of their own in a step. The rest are summed.
pub const MAX_PROCESSES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Gauge,
    /// A sum that may fall, which Prometheus shows as a gauge.
    UpDown,
    Counter,
}

/// What the series of one name have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instrument {
    pub name: &'static str,
    /// In UCUM.
    pub unit: &'static str,
    pub kind: Kind,
    pub description: &'static str,
}

macro_rules! instruments {
    ($($constant:ident $kind:ident $name:literal $unit:literal $description:literal;)*) => {
        $(#[doc = $description]
        pub const $constant: Instrument =
            Instrument { name: $name, unit: $unit, kind: Kind::$kind, description: $description };)*

        /// Every instrument that is not a row of the catalogue.
        pub const INSTRUMENTS: &[Instrument] = &[$($constant),*];
    };
}

instruments! {
    GPU_UP Gauge "gpulore.gpu.up" "" "1 while the GPU is observed or asleep, 0 while it should be and is not";
    GPU_DOWN Gauge "gpulore.gpu.down" "" "1, with the status, while the GPU is not observed";
    GPU_INFO Gauge "gpulore.gpu.info" "" "1, with the GPU's model, serial number and driver";
    GPU_SEEN Gauge "gpulore.gpu.seen" "ms" "Unix time at which the GPU's exported history begins and ends";
    XID_COUNT Counter "gpulore.xid.count" "{xid}" "XIDs since the recorder started";
    XID_SEEN Gauge "gpulore.xid.last_seen" "s" "Unix time of the GPU's last XID since the recorder started";
    EVENT Gauge "gpulore.event" "ms" "Unix time at which an event began, stamped with its start or its end";
    FINDING Gauge "gpulore.finding" "" "1 while a finding of the last day is active, 0 once it is not";
    FINDING_SEEN Gauge "gpulore.finding.seen" "ms" "Unix time at which a finding began, ended, and was last made";
    FINDING_EVIDENCE Gauge "gpulore.finding.evidence" "" "A number behind a finding";
    PROCESS_MEMORY Gauge "gpulore.process.memory.usage" "By" "GPU memory that a process holds";
    PROCESS_MEMORY_MAX Gauge "gpulore.process.memory.usage.max" "By" "Most GPU memory that a process held in the step";
    PROCESS_UTILIZATION Gauge "gpulore.process.gpu.utilization" "1" "A process's latest share of SM time";
    PROCESS_SEEN Gauge "gpulore.process.last_seen" "ms" "Unix time of a process's last sample in the step";
    STEP_GPU_TIME Gauge "gpulore.step.gpu.time" "s" "How long a GPU was observed, held, busy or idle in the step";
    STEP_GPU_ENERGY Gauge "gpulore.step.gpu.energy" "J" "Energy that a GPU used in the step";
    STEP_PROCESS_TIME Gauge "gpulore.step.process.time" "s" "A process's share of held, busy or idle time in the step";
    STEP_PROCESS_ENERGY Gauge "gpulore.step.process.energy" "J" "A process's share of the energy of the step";
    STEP_GPU_MEMORY_TIME Gauge "gpulore.step.gpu.memory_time" "{MiB.s}" "Memory that a GPU's processes held in the step, times time";
    STEP_PROCESS_MEMORY_TIME Gauge "gpulore.step.process.memory_time" "{MiB.s}" "Memory that a process held in the step, times time";
    ALLOCATION_SEEN Gauge "gpulore.allocation.seen" "ms" "Unix time at which a GPU's allocation was last seen, or ended";
    ALLOCATIONS_KNOWN Gauge "gpulore.allocation.known" "ms" "Unix time up to which a GPU's allocations are known";
    JOB_FIGURE Gauge "gpulore.job.figure" "" "A running total of a job's process tree, or how the job ended";
    EXPORT_LAG Gauge "gpulore.export.lag" "s" "Age of the newest step that the backend has answered for";
    EXPORT_REFUSED Counter "gpulore.export.refused_points" "{point}" "Points that the backend refused";
    REJECTED_SAMPLES Counter "gpulore.rejected_samples" "{sample}" "Implausible readings that were dropped";
    SOURCE_UP Gauge "gpulore.source.up" "" "1 while a part of the recorder works";
}

impl Instrument {
    /// The instrument of a metric's values.
    pub fn of(metric: Metric) -> Self {
        let info = metric.info();
        let kind = match metric {
            Metric::MemoryUsed | Metric::MemoryTotal => Kind::UpDown,
            _ if metric.is_counter() => Kind::Counter,
            _ => Kind::Gauge,
        };
        let description = match info.otel.name {
            "hw.gpu.utilization" => "Share of time in which an engine was busy",
            "hw.temperature" => "Temperature of the die or the memory",
            "hw.errors" => "Memory errors since the driver was loaded",
            "gpulore.gpu.clock" => "Clock of the streaming multiprocessors or the memory",
            "gpulore.gpu.pcie.throughput" => "PCIe traffic",
            "gpulore.gpu.nvlink.throughput" => "NVLink traffic, over all links",
            "gpulore.gpu.activity" => "Share of a unit's capacity that was in use (GPM)",
            "gpulore.gpu.throttle.time" => "Time slowed, by reason",
            "gpulore.gpu.ecc.lifetime.errors" => "Memory errors in the GPU's life",
            "gpulore.gpu.remapped.rows" => "Memory rows (pages, before Ampere) replaced after errors",
            _ => info.description,
        };
        Self { name: info.otel.name, unit: info.otel.unit, kind, description }
    }

    /// The instrument of a metric's maximum in each step, where it has one. Its series have no further attributes.
    pub fn max_of(metric: Metric) -> Option<Self> {
        let otel = &metric.info().otel;
        let description = "The highest sample of the step";
        Some(Self { name: otel.max_name?, unit: otel.unit, kind: Kind::Gauge, description })
    }

    /// The name that Prometheus's OTLP translation gives it.
    pub fn prometheus_name(self) -> String {
        let unit = match self.unit {
            "1" => "_ratio",
            "By" => "_bytes",
            "By/s" => "_bytes_per_second",
            "Cel" => "_celsius",
            "Hz" => "_hertz",
            "J" => "_joules",
            "W" => "_watts",
            "ms" => "_milliseconds",
            "s" => "_seconds",
            _ => "",
        };
        let name = label(self.name);
        let total = if self.kind == Kind::Counter { "_total" } else { "" };
        format!("{}{unit}{total}", name.strip_suffix(unit).unwrap_or(&name))
    }
}

/// The label that Prometheus makes of an attribute.
pub fn label(attribute: &str) -> String {
    attribute.replace('.', "_")
}

/// Attribute names.
pub mod key {
    pub const HOST: &str = "host.name";
    pub const GPU: &str = "hw.id";
    pub const INDEX: &str = "gpu.index";
    /// On every series of a MIG instance, so that totals can leave instances out.
    pub const PARENT: &str = "hw.parent";
    pub const SIMULATED: &str = "simulated";
    /// On every series of `/metrics`, which tells them from those that the same node pushes.
    pub const SCRAPED: &str = "scraped";
    pub const MIG_PROFILE: &str = "gpu.mig.profile";
    pub const PCI_BUS_ID: &str = "gpu.pci_bus_id";
    pub const STATUS: &str = "status";
    pub const STEP_MS: &str = "step_ms";
    /// [`super::FIRST`] or [`super::LAST`]; of a finding, also [`super::ENDED`].
    pub const EDGE: &str = "edge";
    /// [`super::OBSERVED`], [`super::HELD`], [`super::BUSY`], [`super::IDLE`] and the others beside them.
    pub const STATE: &str = "state";

    pub const PID: &str = "process.pid";
    pub const PROCESS_TYPE: &str = "process.type";
    /// Unix milliseconds. It tells apart the processes that have had one PID.
    pub const FIRST_SEEN: &str = "process.first_seen";
    /// The same for one process on all its GPUs.
    pub const INCARNATION: &str = "process.incarnation";
    #[allow(deprecated)]
    pub use crate::compat::label_keys::*;

    pub const JOB_KIND: &str = "gpulore.job.kind";
    pub const JOB_NAME: &str = "gpulore.job.name";
    pub const JOB_INSTANCE: &str = "gpulore.job.instance";
    /// The UUIDs of the GPUs that it was given, with commas.
    pub const JOB_GPUS: &str = "gpulore.job.gpus";
    pub const FIGURE: &str = "figure";

    pub const KIND: &str = "kind";
    pub const SEVERITY: &str = "severity";
    pub const REASON: &str = "reason";
    pub const MESSAGE: &str = "message";
    pub const COUNT: &str = "count";
    pub const XID: &str = "xid";
    pub const HARDWARE: &str = "hardware";
    /// From 2, on findings that no other attribute tells apart.
    pub const ORDINAL: &str = "ordinal";
    pub const ACTION: &str = "action";
    pub const FINDING_ID: &str = "finding.id";
    pub const ADVICE: &str = "advice";
    pub const EVIDENCE: &str = "evidence";
    pub const SOURCE: &str = "source";
}

pub const FIRST: &str = "first";
pub const LAST: &str = "last";
pub const ENDED: &str = "ended";
pub const OBSERVED: &str = "observed";
pub const HELD: &str = "held";
pub const BUSY: &str = "busy";
pub const IDLE: &str = "idle";
pub const ALLOCATED: &str = "allocated";
pub const UNUSED: &str = "unused";
pub const BILLED: &str = "billed";

#[allow(deprecated)]
pub use crate::compat::process_texts;

/// The attribute of each text that describes a GPU, to read or to fill.
pub fn gpu_texts(info: &mut GpuInfo) -> [(&'static str, &mut Option<String>); 5] {
    [
        ("hw.model", &mut info.name),
        ("hw.serial_number", &mut info.serial),
        ("hw.driver_version", &mut info.driver_version),
        ("gpu.cuda_version", &mut info.cuda_version),
        (key::PCI_BUS_ID, &mut info.pci_bus_id),
    ]
}

/// A kind, severity or status as an attribute's value: the word that it is in JSON.
pub fn word(variant: impl Serialize) -> String {
    std::fmt::from_fn(|formatter| variant.serialize(formatter)).to_string()
}

/// `None` for a word that a newer node sends.
pub fn from_word<T: DeserializeOwned>(word: &str) -> Option<T> {
    T::deserialize(IntoDeserializer::<value::Error>::into_deserializer(word)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FindingKind, ProcessKind};

    #[test]
    fn names_take_the_suffixes_that_prometheus_gives_them() {
        let name = |metric| Instrument::of(metric).prometheus_name();
        assert_eq!(name(Metric::Energy), "hw_energy_joules_total");
        assert_eq!(name(Metric::FanSpeed), "hw_fan_speed_ratio");
        assert_eq!(name(Metric::EccCorrected), "hw_errors_total");
        assert_eq!(name(Metric::MemoryUsed), "hw_gpu_memory_usage_bytes");
    }

    #[test]
    fn metrics_that_share_a_name_share_its_instrument() {
        for (&one, &other) in Metric::ALL.iter().flat_map(|one| Metric::ALL.iter().map(move |other| (one, other))) {
            let (one, other) = (Instrument::of(one), Instrument::of(other));
            assert_eq!(one.prometheus_name() == other.prometheus_name(), one == other, "{}", one.name);
        }
    }

    #[test]
    fn a_word_is_read_back_and_an_unknown_one_is_none() {
        assert_eq!([word(FindingKind::RowRemap), word(ProcessKind::MpsServer)], ["row_remap", "mps_server"]);
        assert_eq!([from_word("row_remap"), from_word("later")], [Some(FindingKind::RowRemap), None]);
    }
}
