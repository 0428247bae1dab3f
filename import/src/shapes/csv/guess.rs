//! The columns of a CSV without a header, from the units that nvidia-smi writes into its cells.
//!
//! A unit fits several of its fields, so the values must agree too. What they leave open is asked for.

use gpulore_model::text::bounded;

use super::cells;
use super::names::{self, Role};
use crate::stamp::{self, Stamp};

const MAX_ROWS: usize = 2048;
const MAX_COLUMNS: usize = 64;
/// In place of the name of a column that may hold one of several readings.
const OPEN: &str = "?";
const FAMILIES: [&str; 6] = ["NVIDIA", "GeForce", "Tesla", "Quadro", "TITAN", "GRID"];

/// The first rows that no header came before.
#[derive(Default)]
pub struct Unheaded {
    rows: Vec<Vec<String>>,
}

pub struct Guess {
    /// `None` for a column that is left out.
    names: Vec<Option<&'static str>>,
    is_nvidia_smis: bool,
}

struct Column<'a> {
    position: usize,
    /// The first cell that says something, and is not torn.
    first: &'a str,
    /// `None` unless it holds numbers.
    unit: Option<&'a str>,
    /// NaN where a row has none.
    values: Vec<f64>,
}

impl Unheaded {
    pub fn add(&mut self, cells: &[&str]) {
        if self.rows.len() < MAX_ROWS && cells.len() <= MAX_COLUMNS {
            self.rows.push(cells.iter().map(|cell| bounded(cell.trim())).collect());
        }
    }

    pub fn guess(&self) -> Option<Guess> {
        let mut widths: Vec<usize> = self.rows.iter().map(Vec::len).collect();
        widths.sort_unstable();
        let width = *widths.get(widths.len() / 2)?;
        let rows: Vec<_> = self.rows.iter().filter(|row| row.len() == width).collect();
        let columns: Vec<_> = (0..width).map(|position| Column::new(position, &rows)).collect();
        let is_nvidia_smis = columns.iter().any(|column| has_nvidia_smis_unit(column.first));
        let mut guess = Guess { names: columns.iter().map(Column::name_by_form).collect(), is_nvidia_smis };
        let with_unit = |unit| columns.iter().filter(|column| column.unit == Some(unit)).collect::<Vec<_>>();
        if !is_nvidia_smis {
            columns.iter().filter(|column| column.unit.is_some()).for_each(|column| guess.name(column, OPEN));
        } else if let ([.., pid], [memory], [], []) =
            (&with_unit("")[..], &with_unit("MiB")[..], &with_unit("%")[..], &with_unit("W")[..])
            && pid.lowest() > 200.0
        {
            guess.name(pid, "pid");
            guess.name(memory, "used_memory");
            let program = columns[pid.position..].iter().find(|column| column.unit.is_none());
            program.into_iter().for_each(|column| _ = guess.names[column.position].get_or_insert("process_name"));
        } else {
            let shares = with_unit("%");
            guess.name_shares(&shares);
            guess.name_sizes(&with_unit("MiB"), shares.first().copied());
            guess.name_powers(&with_unit("W"));
            guess.name_others(&with_unit(""), &with_unit("MHz"));
        }
        Some(guess)
    }
}

pub fn has_nvidia_smis_unit(cell: &str) -> bool {
    [" %", " MiB", " W"].iter().any(|unit| cell.ends_with(unit)) && cells::written(cell).is_some()
}

impl<'a> Column<'a> {
    fn new(position: usize, rows: &[&'a Vec<String>]) -> Self {
        let cells = || rows.iter().map(|row| row[position].as_str());
        let number = |cell| cells::written(cell).filter(|_| stamp::parse(cell).is_none());
        let unit = |cell| number(cell).map(|written| written.unit);
        let said = || cells().filter_map(cells::text);
        let like_the_next = said().zip(said().skip(1)).find(|(cell, next)| unit(*cell) == unit(*next));
        let first = like_the_next.map(|(cell, _)| cell).or(said().next()).unwrap_or_default();
        let values = cells().map(|cell| number(cell).map_or(f64::NAN, |written| written.number)).collect();
        Self { position, first, unit: unit(first), values }
    }

    fn name_by_form(&self) -> Option<&'static str> {
        let is_state = self.first.strip_prefix('P').is_some_and(|number| number.parse::<u8>().is_ok());
        match (names::role_of_id(self.first), stamp::parse(self.first)) {
            (Some(Role::Uuid), _) => Some("uuid"),
            (Some(_), _) => Some("pci.bus_id"),
            (_, Some(Stamp::TimeOfDay(_))) => Some("time"),
            (_, Some(_)) => Some("timestamp"),
            // The mask of the reasons that a GPU supports is full.
            _ if self.first.starts_with("0x00000000") && !self.first.ends_with("FF") => {
                Some("clocks_event_reasons.active")
            }
            _ if is_state => Some("pstate"),
            _ => FAMILIES.iter().any(|family| self.first.starts_with(family)).then_some("gpu_name"),
        }
    }

    fn lowest(&self) -> f64 {
        self.values.iter().copied().fold(f64::INFINITY, f64::min)
    }

    fn highest(&self) -> f64 {
        self.values.iter().copied().fold(0.0, f64::max)
    }

    fn distinct(&self) -> usize {
        let mut values: Vec<f64> = self.values.iter().copied().filter(|value| !value.is_nan()).collect();
        values.sort_by(f64::total_cmp);
        values.dedup();
        values.len()
    }

    /// NaN if there is no such row.
    fn mean_where(&self, is_counted: impl Fn(usize) -> bool) -> f64 {
        let counted = || (0..self.values.len()).filter(|row| is_counted(*row) && !self.values[*row].is_nan());
        counted().map(|row| self.values[row]).sum::<f64>() / counted().count() as f64
    }

    fn mean(&self) -> f64 {
        self.mean_where(|_| true)
    }

    /// Whether it holds a limit: few values, and none below `other`'s by more than `slack`.
    fn is_limit_of(&self, other: &Self, slack: f64) -> bool {
        let is_kept = |(limit, value): (&f64, &f64)| limit.is_nan() || value.is_nan() || limit * slack >= *value;
        self.distinct() <= other.distinct().min(4)
            && self.mean() > other.mean()
            && self.values.iter().zip(&other.values).all(is_kept)
    }

    /// A fan that turns creeps about between its lowest and its highest speed, and utilization does not.
    fn may_be_a_fan(&self) -> bool {
        self.lowest() >= 20.0
            && self.highest() < 95.0
            && self.values.windows(2).all(|pair| (pair[0] - pair[1]).abs() < 5.0)
    }

    /// Whether it is more when the GPU is busy, as used memory is and free memory is not. `None` if nothing shows it.
    fn rises_with(&self, utilization: Option<&Self>) -> Option<bool> {
        let busy = &utilization?.values;
        let rise = self.mean_where(|row| busy[row] >= 10.0) - self.mean_where(|row| busy[row] == 0.0);
        (rise.abs() > 0.05 * self.highest()).then_some(rise > 0.0)
    }

    fn is_index(&self) -> bool {
        let round = self.distinct();
        let repeated = self.values.iter().zip(self.values.iter().skip(round)).filter(|(a, b)| a == b).count();
        self.highest() < 16.0
            && 10 * (repeated + round) >= 9 * self.values.len()
            && (round > 1 || self.highest() == 0.0 || self.position <= 1)
    }
}

impl Guess {
    fn name(&mut self, column: &Column, name: &'static str) {
        self.names[column.position] = Some(name);
    }

    fn leave_open(&mut self, columns: &[&Column]) {
        columns.iter().for_each(|column| self.name(column, OPEN));
    }

    fn name_shares(&mut self, columns: &[&Column]) {
        match columns {
            [gpu] if !gpu.may_be_a_fan() => self.name(gpu, "utilization.gpu"),
            // The memory is never busy for longer than the GPU is, but for a display's share.
            [gpu, memory]
                if memory.position == gpu.position + 1 && !gpu.may_be_a_fan() && gpu.mean() + 5.0 >= memory.mean() =>
            {
                self.name(gpu, "utilization.gpu");
                self.name(memory, "utilization.memory");
            }
            _ => self.leave_open(columns),
        }
    }

    fn name_sizes(&mut self, columns: &[&Column], utilization: Option<&Column>) {
        let is_total = |total: &&Column| {
            let mut others = columns.iter().filter(|other| other.position != total.position);
            columns.len() > 1 && others.all(|other| total.is_limit_of(other, 1.0))
        };
        let total = columns.iter().copied().find(is_total);
        total.into_iter().for_each(|total| self.name(total, "memory.total"));
        let parts: Vec<_> = columns.iter().copied().filter(|column| self.names[column.position].is_none()).collect();
        // A log mostly begins before its job does, so an idle first row has less memory used than free.
        let begins_idle = utilization.is_some_and(|busy| busy.values[0] == 0.0);
        let by_first_row = |a: &Column, b: &Column| {
            let share = a.values[0] / (a.values[0] + b.values[0]);
            (begins_idle && !(0.25..=0.75).contains(&share) || !(0.02..=0.98).contains(&share)).then_some(share < 0.5)
        };
        match parts[..] {
            [used] if used.rises_with(utilization) != Some(false) => self.name(used, "memory.used"),
            [a, b] => match a.rises_with(utilization).or_else(|| by_first_row(a, b)) {
                Some(is_first) => self.name(if is_first { a } else { b }, "memory.used"),
                None => self.leave_open(&parts),
            },
            _ => self.leave_open(&parts),
        }
    }

    fn name_powers(&mut self, columns: &[&Column]) {
        // A GPU can draw more than its limit for a moment.
        const OVERSHOOT: f64 = 1.5;
        match columns {
            [draw] if draw.distinct() > 1 || draw.highest().fract() != 0.0 => self.name(draw, "power.draw"),
            [a, b] if b.is_limit_of(a, OVERSHOOT) || a.is_limit_of(b, OVERSHOOT) => {
                let (draw, limit) = if b.is_limit_of(a, OVERSHOOT) { (a, b) } else { (b, a) };
                self.name(draw, "power.draw");
                self.name(limit, "power.limit");
            }
            _ => self.leave_open(columns),
        }
    }

    fn name_others(&mut self, bare: &[&Column], clocks: &[&Column]) {
        if let Some(index) = bare.iter().find(|column| column.is_index()) {
            self.name(index, "index");
        }
        // 16 is also the width of a PCIe link.
        let is_temperature = |column: &&&Column| column.lowest() >= 15.0 && (17.0..=110.0).contains(&column.highest());
        if let [temperature] = bare.iter().filter(is_temperature).collect::<Vec<_>>()[..] {
            self.name(temperature, "temperature.gpu");
        }
        // Memory has three or four speeds, and the cores have many.
        if let Some(cores) = clocks.iter().find(|column| column.distinct() > 4 && column.highest() < 3500.0) {
            self.name(cores, "clocks.sm");
        }
    }

    /// `None` unless every reading is known.
    pub fn headings(&self) -> Option<Vec<String>> {
        let heading = |(number, name): (usize, &Option<&str>)| name.map_or(format!("column {number}"), String::from);
        (self.is_nvidia_smis && !self.names.contains(&Some(OPEN)))
            .then(|| (1..).zip(&self.names).map(heading).collect())
    }

    pub fn width(&self) -> usize {
        self.names.len()
    }

    pub fn has_times(&self) -> bool {
        self.names.iter().any(|name| matches!(name, Some("timestamp" | "time")))
    }

    pub fn flag(&self) -> String {
        format!("--columns {}", self.names.iter().map(|name| name.unwrap_or("-")).collect::<Vec<_>>().join(","))
    }
}
