//! What a row of the catalogue says about a metric.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    Gauge,
    /// Only grows, until a driver reload or a reset restarts it.
    Counter,
    /// A mask of independent bits. It has no mean, only a time for which each bit was set.
    Flags,
}

/// What a metric is measured on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SubjectKind {
    /// A GPU or a MIG instance.
    Gpu,
    Host,
}

#[derive(Debug)]
pub struct MetricInfo {
    /// The one name of the metric everywhere, ending in its unit.
    pub name: &'static str,
    pub unit: &'static str,
    pub kind: MetricKind,
    pub subject: SubjectKind,
    /// The value and the name of each bit, for [`MetricKind::Flags`].
    pub flags: &'static [(u64, &'static str)],
    /// Samples are integers, this many to one `unit`: 1000 for watts that are stored as milliwatts.
    pub native_per_unit: i64,
    /// The least and the most that is plausible, in `unit`. Anything else is junk, and never stored.
    pub plausible: (i64, i64),
    pub description: &'static str,
    pub otel: Otel,
    /// The `nvidia-smi --query-gpu` columns that hold it, the preferred one first.
    pub smi_columns: &'static [&'static str],
}

impl MetricInfo {
    /// A bit that a newer driver has added is named by its value.
    pub fn flag_name(&self, bit: u64) -> String {
        flag_name(self.flags, bit)
    }
}

fn flag_name(flags: &[(u64, &str)], bit: u64) -> String {
    let known = flags.iter().find(|(value, _)| *value == bit);
    known.map_or_else(|| format!("unknown_{bit:#x}"), |(_, name)| (*name).into())
}

/// How a metric is exported.
#[derive(Debug)]
pub struct Otel {
    pub name: &'static str,
    /// In UCUM.
    pub unit: &'static str,
    /// Exported value per catalogue unit: 0.01 for a percentage that is exported as a ratio.
    pub factor: f64,
    /// What tells apart the metrics that share a name.
    pub attributes: &'static [(&'static str, &'static str)],
    /// The series that carries each step's maximum, where there is one.
    pub max_name: Option<&'static str>,
}

/// The bits of [`crate::Metric::ThrottleReasons`], as NVML numbers them.
pub mod throttle {
    pub const IDLE: u64 = 0x1;
    pub const APPLICATION_CLOCKS: u64 = 0x2;
    pub const POWER_CAP: u64 = 0x4;
    pub const HW_SLOWDOWN: u64 = 0x8;
    pub const SYNC_BOOST: u64 = 0x10;
    pub const SW_THERMAL: u64 = 0x20;
    pub const HW_THERMAL: u64 = 0x40;
    pub const POWER_BRAKE: u64 = 0x80;
    pub const DISPLAY_CLOCKS: u64 = 0x100;

    pub(crate) const NAMES: [(u64, &str); 9] = [
        (IDLE, "gpu_idle"),
        (APPLICATION_CLOCKS, "applications_clocks_setting"),
        (POWER_CAP, "sw_power_cap"),
        (HW_SLOWDOWN, "hw_slowdown"),
        (SYNC_BOOST, "sync_boost"),
        (SW_THERMAL, "sw_thermal_slowdown"),
        (HW_THERMAL, "hw_thermal_slowdown"),
        (POWER_BRAKE, "hw_power_brake_slowdown"),
        (DISPLAY_CLOCKS, "display_clock_setting"),
    ];

    /// The name of each bit that is set, as `nvidia-smi` calls it. A newer driver's bits keep their number.
    pub fn names(mask: u64) -> Vec<String> {
        let name = |bit| super::flag_name(&NAMES, bit);
        (0..u64::BITS).map(|shift| 1 << shift).filter(|bit| mask & bit != 0).map(name).collect()
    }
}
