//! A header's columns, as far as their headings tell. One heading can change what another means: beside a CPU's
//! readings, `memory` need not be the GPU's.

use gpulore_model::Metric;
use gpulore_model::text::{bounded, inert, quoted};

use super::cells::{Notation, Scale};
use super::names::{self, EVERYDAY_RANK, Role, Word, Words};

const MAX_COLUMNS: usize = 1024;
/// What `--columns` takes.
pub const NAMING: &str =
    "timestamp, index, utilization.gpu, memory.used and nvidia-smi's other names, or - to skip one";

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub heading: String,
    /// The heading without its unit. Empty for a column that is skipped on purpose.
    pub name: String,
    pub words: Words,
    pub role: Role,
    /// Whether it is spelt just as nvidia-smi or gpulore spells it, or was named by the user. Its unit is then known.
    pub is_exact: bool,
    /// Whether the user, and not the file, gave its heading.
    pub is_named: bool,
    /// The GPU that its heading names, where a row has several.
    pub gpu: Option<u32>,
    pub unit: Option<String>,
    pub notation: Notation,
    /// Why it is left out, though it looks like a reading.
    pub doubt: Option<&'static str>,
}

impl Column {
    fn new(heading: &str, is_named: bool) -> Result<Self, String> {
        let (name, unit) = names::name_and_unit(heading);
        let words = Words::of(heading);
        let listed = names::listed_role(name);
        let is_exact = match listed {
            Some(Role::Metric { rank: 1.., .. }) => {
                is_named
                    || name.contains('.')
                    || !name.contains([' ', '_']) && unit.is_empty() && words.has(Word::State)
            }
            other => other.is_some(),
        };
        let mut column = Self {
            heading: inert(&bounded(heading.trim())),
            name: if name == "-" { String::new() } else { inert(&bounded(name)) },
            role: listed.unwrap_or_else(|| words.role()),
            is_exact,
            is_named,
            gpu: words.gpu(),
            unit: if listed.is_some() && !unit.is_empty() {
                Some(inert(&bounded(unit)))
            } else {
                words.unit().map(String::from)
            },
            notation: Notation { bare: Scale::times(1.0), usual: None, decimal_mark: Some(b'.') },
            doubt: None,
            words,
        };
        let Some(metric) = column.role.metric() else { return Ok(column) };
        if is_exact && unit.is_empty() {
            // Under `nounits`, nothing says that nvidia-smi counts time in microseconds.
            let is_in_us = matches!(column.role, Role::Metric { rank: 1.., .. }) && metric.info().unit == "seconds";
            column.unit = Some(if is_in_us { "us" } else { metric.info().unit }.into());
        }
        let by_words = || Scale::of(column.words.unit()?, metric);
        match column.unit.as_deref().map(|unit| Scale::of(unit, metric).or_else(by_words)) {
            Some(Some(scale)) => column.notation.bare = scale,
            Some(None) if is_exact => {
                return Err(format!("gives {} in a unit that it cannot have", quoted(heading.trim())));
            }
            Some(None) => column.leave_out("its unit is not that of a reading that gpulore keeps"),
            None => {}
        }
        Ok(column)
    }

    /// Whether its heading is one that only a GPU's column has.
    fn says_gpu(&self) -> bool {
        self.words.says_gpu() || self.is_exact && self.name.contains('.')
    }

    /// Whether it is left out, and not because the user said so.
    pub fn is_unknown(&self) -> bool {
        self.role == Role::Ignored && self.heading != "-"
    }

    pub fn leave_out(&mut self, why: &'static str) {
        self.role = Role::Ignored;
        self.doubt = Some(why);
    }

    fn rank(&self) -> Option<usize> {
        if let Role::Metric { rank, .. } = self.role { Some(rank) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub columns: Vec<Column>,
    /// Whether gpulore wrote it, in which case each column has an interval of its own.
    pub is_export: bool,
    /// Whether its rows are processes, not readings of a GPU.
    pub lists_processes: bool,
    /// The positions of the readings, by GPU and metric, the preferred column first.
    pub readings: Vec<usize>,
    /// The step of its times since the start, if it has those.
    pub elapsed_resolution_ms: i64,
}

impl Layout {
    /// The error continues a sentence that begins with whatever named the columns.
    pub fn new(headings: &[&str], is_named: bool) -> Result<Self, String> {
        if headings.len() > MAX_COLUMNS {
            return Err(format!("has {} columns, and the limit is {MAX_COLUMNS}", headings.len()));
        }
        let width = headings.iter().rposition(|heading| !heading.trim().is_empty()).map_or(0, |last| last + 1);
        let columns =
            headings[..width].iter().map(|heading| Column::new(heading, is_named)).collect::<Result<_, _>>()?;
        let mut layout =
            Self { columns, is_export: false, lists_processes: false, readings: Vec::new(), elapsed_resolution_ms: 1 };
        let has_own_name = layout.columns.iter().any(|column| column.rank() == Some(0));
        layout.is_export = has_own_name && layout.has(Role::Host) && layout.has(Role::Uuid);
        if layout.has(Role::Pid)
            && layout.columns.iter().any(|column| names::spelling(&column.name) == "maxmemoryusage")
        {
            return Err(
                "is that of nvidia-smi --query-accounted-apps, whose rows are totals of processes that may have \
                        ended long before, not readings. Log with --query-compute-apps instead"
                    .into(),
            );
        }
        if !layout.is_export && !is_named {
            layout.leave_out_the_hosts();
        }
        layout.tell_processes_from_readings();
        layout.leave_out_repeats();
        let is_bare_gpu = |column: &Column| {
            column.role == Role::AnyGpu && layout.columns.iter().any(|other| other.words.has(Word::Host))
        };
        if !layout.columns.iter().any(|column| column.role.is_data() || is_bare_gpu(column)) {
            let is_wide = layout.columns.iter().any(|column| column.gpu.is_some());
            let names =
                if is_wide { "timestamp, gpu0_util, gpu1_power_w and the like, or - to skip one" } else { NAMING };
            return Err(format!(
                "has no column that gpulore knows as a GPU's. Name all {width} with --columns: {names}"
            ));
        }
        Ok(layout)
    }

    /// In a log of the whole machine, a heading that names neither side goes with the last one that did.
    fn leave_out_the_hosts(&mut self) {
        let is_wide = self.columns.iter().any(|column| column.gpu.is_some() && column.rank().is_some());
        for position in 0..self.columns.len() {
            let column = &self.columns[position];
            if column.role.metric().is_some() && is_wide && column.gpu.is_none() {
                self.columns[position].leave_out("it names no GPU, while other columns do");
            } else if column.role.metric().is_some() && !column.says_gpu() && self.may_be_the_hosts(position) {
                self.columns[position].leave_out("it may be the machine's, not the GPU's");
            }
        }
    }

    fn may_be_the_hosts(&self, position: usize) -> bool {
        let column = &self.columns[position];
        let is_the_hosts = |column: &&Column| column.words.has(Word::Host) && column.role == Role::Ignored;
        let has_a_side = |column: &&Column| is_the_hosts(column) || column.says_gpu();
        let (before, after) = (&self.columns[..position], &self.columns[position + 1..]);
        let has_twin = self.columns.iter().any(|other| other.says_gpu() && other.role.metric() == column.role.metric());
        if has_twin && column.words.says_memory() && !column.words.has(Word::Average) && !self.has(Role::Pid) {
            return true;
        }
        if !self.columns.iter().any(|other| is_the_hosts(&other)) {
            return false;
        }
        if before.iter().rfind(has_a_side).is_none_or(|last| is_the_hosts(&last)) {
            return true;
        }
        // `cpu, gpu, memory` is how people list a machine's three, unless more about the GPU follows.
        let is_only_a_gpus =
            |other: &Column| other.says_gpu() || other.role.metric().is_some() && !other.words.says_memory();
        column.words.says_memory()
            && before.iter().any(|other| is_the_hosts(&other))
            && !self.columns.iter().any(|other| is_the_hosts(&other) && other.words.says_memory())
            && !after.iter().any(is_only_a_gpus)
    }

    /// A PID beside a GPU's power or temperature only says whose log it is.
    fn tell_processes_from_readings(&mut self) {
        let is_of_a_whole_gpu =
            |column: &Column| column.role.metric().is_some_and(|metric| metric != Metric::MemoryUsed);
        let has_pid = self.has(Role::Pid);
        self.lists_processes = has_pid && !self.columns.iter().any(is_of_a_whole_gpu);
        for column in &mut self.columns {
            match column.role {
                Role::GpuName if self.lists_processes && !column.words.says_gpu() => column.role = Role::ProcessName,
                Role::Metric { .. } if self.lists_processes => column.role = Role::ProcessMemory,
                _ if self.lists_processes => {}
                Role::ProcessMemory if has_pid => column.leave_out("it may be one process's, not the whole GPU's"),
                Role::ProcessMemory => {
                    column.role = Role::Metric { metric: Metric::MemoryUsed, rank: EVERYDAY_RANK };
                    column.is_exact = false;
                    column.unit.take_if(|_| column.words.unit().is_none());
                }
                Role::Pid | Role::ProcessName | Role::User => column.role = Role::Ignored,
                _ => {}
            }
        }
    }

    /// nvidia-smi's columns for one metric stand in for each other. Of any others, only the best is read.
    fn leave_out_repeats(&mut self) {
        for position in 0..self.columns.len() {
            let column = &self.columns[position];
            let is_better = |(at, other): (usize, &Column)| match (other.rank(), column.rank()) {
                (Some(theirs), Some(own)) if (other.role.metric(), other.gpu) == (column.role.metric(), column.gpu) => {
                    (theirs, at) < (own, position) && (own >= EVERYDAY_RANK || own == theirs)
                }
                _ => at < position && other.role == column.role && column.rank().is_none(),
            };
            let may_repeat = matches!(column.role, Role::AnyTime | Role::AnyGpu | Role::Index | Role::Ignored);
            if !may_repeat && self.columns.iter().enumerate().any(is_better) {
                self.columns[position].leave_out("another column has the same reading");
            }
        }
    }

    /// Call it once the roles are settled.
    pub fn order_readings(&mut self) {
        let columns = &self.columns;
        self.readings = (0..columns.len()).filter(|at| columns[*at].rank().is_some()).collect();
        self.readings.sort_by_key(|at| (columns[*at].gpu, columns[*at].role.metric(), columns[*at].rank()));
    }

    pub fn position(&self, role: Role) -> Option<usize> {
        self.columns.iter().position(|column| column.role == role)
    }

    pub fn has(&self, role: Role) -> bool {
        self.position(role).is_some()
    }

    pub fn has_times(&self) -> bool {
        self.columns
            .iter()
            .any(|column| matches!(column.role, Role::AnyTime | Role::Stamp | Role::TimeOfDay | Role::Elapsed))
    }

    /// Whether a row says itself which GPU it is of.
    pub fn names_gpus(&self) -> bool {
        let names_one = |column: &Column| {
            matches!(column.role, Role::Uuid | Role::Index | Role::BusId)
                || column.gpu.is_some() && column.rank().is_some()
        };
        self.columns.iter().any(names_one)
    }

    /// The `--columns` that would read it as it is now, but with `heading` at `position`.
    pub fn flag_with(&self, position: usize, heading: &str) -> String {
        let own = |column: &Column| {
            if column.role == Role::Ignored { "-".into() } else { column.heading.replace([',', '\''], " ") }
        };
        let names: Vec<_> = self
            .columns
            .iter()
            .enumerate()
            .map(|(at, column)| if at == position { heading.into() } else { own(column) })
            .collect();
        format!("--columns '{}'", names.join(","))
    }
}
