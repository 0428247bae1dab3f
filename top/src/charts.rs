//! The series behind the charts, looked up by time: a store or a backend may answer in longer steps than were asked for.

use std::collections::{HashMap, HashSet};

use gpulore_model::{Metric, Timestamp, Window};
use gpulore_query::answer::GpuName;
use gpulore_query::questions::gpus::Device;
use gpulore_query::questions::history;

use crate::view::GpuKey;

/// How often a machine's own metrics are sampled.
pub(crate) const HOST_INTERVAL_MS: i64 = 5000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Charted {
    Utilization,
    Memory,
    Power,
    Temperature,
    HostCpu,
}

impl Charted {
    pub fn next(self) -> Self {
        match self {
            Self::Utilization => Self::Memory,
            Self::Memory => Self::Power,
            Self::Power => Self::Temperature,
            Self::Temperature => Self::HostCpu,
            Self::HostCpu => Self::Utilization,
        }
    }

    /// What is drawn below it where there is room.
    pub fn companion(self) -> Self {
        if self == Self::Utilization { Self::Memory } else { Self::Utilization }
    }

    pub fn metric(self) -> Metric {
        match self {
            Self::Utilization => Metric::GpuUtilization,
            Self::Memory => Metric::MemoryUsed,
            Self::Power => Metric::PowerDraw,
            Self::Temperature => Metric::Temperature,
            Self::HostCpu => Metric::HostCpu,
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Utilization => "Utilization",
            Self::Memory => "Memory",
            Self::Power => "Power",
            Self::Temperature => "Temperature",
            Self::HostCpu => "CPU",
        }
    }

    /// Whether its highest value matters, rather than its mean.
    pub fn shows_peaks(self) -> bool {
        matches!(self, Self::Memory | Self::Temperature)
    }

    /// The value that fills a chart of `device`, where that is known.
    pub fn limit(self, device: &Device) -> Option<f64> {
        match self {
            Self::Memory => device.memory_total_mib.map(|mib| mib as f64),
            Self::Power => device.power_limit_watts.map(|watts| watts as f64),
            Self::Utilization | Self::Temperature | Self::HostCpu => Some(100.0),
        }
    }

    /// Whose series it is: a MIG instance has no power or temperature of its own.
    fn series_of(self, gpu: &GpuName) -> (GpuKey, Metric) {
        match self {
            Self::Utilization if gpu.mig.is_some() => (GpuKey::of(gpu), Metric::SmActive),
            Self::Utilization | Self::Memory => (GpuKey::of(gpu), self.metric()),
            Self::Power | Self::Temperature => (GpuKey::physical(gpu), self.metric()),
            Self::HostCpu => (host_key(gpu.host.clone()), self.metric()),
        }
    }

    fn combine(self, values: impl Iterator<Item = f64>) -> Option<f64> {
        let (count, sum, highest) = values
            .fold((0, 0.0, f64::MIN), |(count, sum, highest), value| (count + 1, sum + value, highest.max(value)));
        (count > 0).then(|| if self.shows_peaks() { highest } else { sum / f64::from(count) })
    }
}

fn host_key(host: Option<String>) -> GpuKey {
    GpuKey { host, uuid: None, index: None }
}

pub(crate) struct Charts {
    first_step_at: Timestamp,
    step_ms: i64,
    series: HashMap<(GpuKey, Metric), history::Columns>,
}

/// A value for each column, and the number of series that they come from.
pub(crate) struct Curve {
    pub values: Vec<Option<f64>>,
    pub series: usize,
}

impl Charts {
    pub fn new(answer: history::Answer) -> Self {
        let of_gpus = answer.series.items.into_iter().chain(answer.instances.items);
        let of_gpus = of_gpus.map(|row| (GpuKey::of(&row.subject), row.metric, row.columns));
        let of_hosts = answer.hosts.items.into_iter();
        let of_hosts = of_hosts.map(|row| (host_key(Some(row.subject.host)), row.metric, row.columns));
        let keyed = |(key, metric, columns): (_, String, _)| Some(((key, Metric::from_name(&metric)?), columns));
        Self {
            first_step_at: answer.grid.first_step_at,
            step_ms: ((answer.grid.step_seconds.0 * 1000.0).round() as i64).max(1),
            series: of_gpus.chain(of_hosts).filter_map(keyed).collect(),
        }
    }

    /// `window` in `columns` equal parts, over all of `devices`.
    pub fn curve(&self, charted: Charted, devices: &[&Device], window: Window, columns: u16) -> Curve {
        let mut seen = HashSet::new();
        let keys = devices.iter().map(|device| charted.series_of(&device.gpu)).filter(|key| seen.insert(key.clone()));
        let series: Vec<_> = keys
            .filter_map(|key| self.series.get(&key))
            .filter(|columns| columns.max.iter().any(Option::is_some))
            .collect();
        let edge = |column: u16| window.start + window.length_ms() * i64::from(column) / i64::from(columns);
        let step_of = |at: Timestamp| (at - self.first_step_at).div_euclid(self.step_ms);
        // A host's sample stands for several of the shortest steps.
        let reach_ms = if charted == Charted::HostCpu { (HOST_INTERVAL_MS - self.step_ms).max(0) } else { 0 };
        let value = |column: u16| {
            let first = usize::try_from(step_of(edge(column) - reach_ms)).unwrap_or(0);
            let last = usize::try_from(step_of(edge(column + 1) - 1)).ok()?;
            let of_one = |columns: &&history::Columns| {
                let values = if charted.shows_peaks() { &columns.max } else { &columns.mean };
                charted.combine(values.iter().take(last + 1).skip(first).flatten().map(|number| number.0))
            };
            charted.combine(series.iter().filter_map(of_one))
        };
        Curve { values: (0..columns).map(value).collect(), series: series.len() }
    }
}
