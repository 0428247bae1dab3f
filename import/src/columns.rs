//! What a log's columns mean.

use std::collections::HashMap;
use std::sync::LazyLock;

use gpulore_model::Metric;
use gpulore_model::text::{bounded, inert, quoted};
use gpulore_model::throttle;

use super::cells;

const MAX_COLUMNS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Time,
    Host,
    Index,
    Uuid,
    BusId,
    GpuName,
    Serial,
    Driver,
    Pid,
    ProcessName,
    ProcessMemory,
    /// `rank` is 0 for the column that is preferred, where several hold one metric.
    Metric {
        metric: Metric,
        rank: usize,
    },
    /// `Active` or `Not Active`, for one bit of the throttle mask.
    ThrottleReason(u64),
    Ignored,
}

const FIELDS: [(Role, &[&str]); 11] = [
    (Role::Time, &["timestamp", "time"]),
    (Role::Host, &["host", "hostname"]),
    (Role::Index, &["index", "gpu_index"]),
    (Role::Uuid, &["uuid", "gpu_uuid"]),
    (Role::BusId, &["pci.bus_id", "gpu_bus_id"]),
    (Role::GpuName, &["name", "gpu_name"]),
    (Role::Serial, &["serial", "gpu_serial"]),
    (Role::Driver, &["driver_version"]),
    (Role::Pid, &["pid"]),
    (Role::ProcessName, &["process_name"]),
    (Role::ProcessMemory, &["used_memory", "used_gpu_memory"]),
];

static ROLES: LazyLock<HashMap<String, Role>> = LazyLock::new(|| {
    let mut roles = HashMap::new();
    for (role, names) in FIELDS {
        roles.extend(names.iter().map(|name| (spelling(name), role)));
    }
    // A store counts the processes in the lists that it is given.
    for &metric in Metric::OF_GPUS.iter().filter(|&&metric| metric != Metric::ProcessCount) {
        let names = [metric.name()].into_iter().chain(metric.info().smi_columns.iter().copied());
        roles.extend(names.enumerate().map(|(rank, name)| (spelling(name), Role::Metric { metric, rank })));
    }
    for bit in (0..=throttle::DISPLAY_CLOCKS.ilog2()).map(|shift| 1 << shift) {
        for group in ["clocks_event_reasons", "clocks_throttle_reasons"] {
            roles.insert(spelling(&format!("{group}.{}", throttle::names(bit).concat())), Role::ThrottleReason(bit));
        }
    }
    roles
});

/// A name without its letter case and punctuation, which people and spreadsheets change.
fn spelling(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// `power.draw [W]` as its name and unit.
fn name_and_unit(heading: &str) -> (&str, &str) {
    let (name, unit) = heading.split_once(['[', '(']).unwrap_or((heading, ""));
    (name.trim(), unit.trim().trim_end_matches([']', ')']).trim())
}

pub fn role_of(heading: &str) -> Role {
    ROLES.get(&spelling(name_and_unit(heading).0)).copied().unwrap_or(Role::Ignored)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    /// As the log spells it, without its unit. Empty for a column that is skipped on purpose.
    pub name: String,
    pub role: Role,
    /// What a number without a unit is multiplied by.
    pub scale: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub columns: Vec<Column>,
}

impl Layout {
    /// The error continues a sentence that begins with whatever named the columns.
    pub fn new(headings: &[&str]) -> Result<Self, String> {
        if headings.len() > MAX_COLUMNS {
            return Err(format!("has {} columns, and the limit is {MAX_COLUMNS}", headings.len()));
        }
        let width = headings.iter().rposition(|heading| !heading.trim().is_empty()).map_or(0, |last| last + 1);
        let lists_processes = headings.iter().any(|heading| role_of(heading) == Role::Pid);
        let mut layout = Self { columns: Vec::new() };
        for heading in &headings[..width] {
            let (name, unit) = name_and_unit(heading);
            let role = match role_of(heading) {
                Role::GpuName if lists_processes && spelling(name) == "name" => Role::ProcessName,
                Role::Metric { .. } | Role::ThrottleReason(_) if lists_processes => Role::Ignored,
                Role::ProcessName | Role::ProcessMemory if !lists_processes => Role::Ignored,
                role => role,
            };
            let role = if layout.has(role) { Role::Ignored } else { role };
            let scale = match role {
                // Under `nounits` and `noheader`, nothing says that nvidia-smi counts these in microseconds.
                Role::Metric { metric, rank: 1.. } if unit.is_empty() && metric.info().unit == "seconds" => Some(1e-6),
                Role::Metric { metric, .. } if !unit.is_empty() => cells::scale(unit, metric),
                Role::ProcessMemory if !unit.is_empty() => cells::scale(unit, Metric::MemoryUsed),
                _ => Some(1.0),
            };
            let scale =
                scale.ok_or_else(|| format!("gives {} in a unit that it cannot have", quoted(heading.trim())))?;
            let name = if name == "-" { String::new() } else { inert(&bounded(name)) };
            layout.columns.push(Column { name, role, scale });
        }
        if !layout.has(Role::Time) {
            return Err("has no timestamp column; log with --query-gpu=timestamp,...".into());
        }
        if !layout.columns.iter().any(|column| column.role.is_data()) {
            return Err("has no column that gpulore records, such as utilization.gpu, memory.used or pid".into());
        }
        Ok(layout)
    }

    pub fn position(&self, role: Role) -> Option<usize> {
        self.columns.iter().position(|column| column.role == role)
    }

    pub fn has(&self, role: Role) -> bool {
        self.position(role).is_some()
    }

    pub fn names_gpus(&self) -> bool {
        [Role::Uuid, Role::Index, Role::BusId].into_iter().any(|role| self.has(role))
    }

    /// Whether gpulore wrote it, in which case each column has an interval of its own.
    pub fn is_export(&self) -> bool {
        self.columns.iter().any(|column| matches!(column.role, Role::Metric { rank: 0, .. }))
    }
}

impl Role {
    pub fn is_data(self) -> bool {
        matches!(self, Self::Metric { .. } | Self::ThrottleReason(_) | Self::Pid)
    }
}
