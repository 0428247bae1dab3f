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
        let mut columns: Vec<_> = (0..width).map(|position| Column::new(position, &rows)).collect();
        let is_nvidia_smis =
            columns.iter().any(|column| has_nvidia_smis_unit(column.first)) || supply_units(&mut columns);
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
            guess.leave_open(&with_unit(OPEN));
        }
        Some(guess)
    }
}

/// For a log under `nounits`. `false`, and no change, unless a column holds the size of a card's memory.
fn supply_units(columns: &mut [Column]) -> bool {
    let is_total = |column: &&Column| column.unit == Some("") && column.distinct() == 1 && column.is_a_cards_size();
    let Some(total) = columns.iter().find(is_total) else { return false };
    let (place, total_mib) = (total.position, total.highest());
    // Used and free memory are queried next to the total, and add up to about that.
    let beside = |a: usize, b: usize| {
        let sum = columns.get(a)?.mean() + columns.get(b)?.mean();
        (0.9 * total_mib..=total_mib).contains(&sum).then_some(vec![a, b])
    };
    let (before, two_before) = (place.wrapping_sub(1), place.wrapping_sub(2));
    let parts =
        beside(place + 1, place + 2).or_else(|| beside(two_before, before)).or_else(|| beside(before, place + 1));
    let is_large = |at: &usize| {
        columns.get(*at).is_some_and(|it| it.unit == Some("") && it.highest() > 110.0 && !it.first.contains('.'))
    };
    let parts = parts.unwrap_or_else(|| [before, place + 1].into_iter().filter(is_large).collect());
    let name = columns.iter().position(|column| column.name_by_form() == Some("gpu_name"));
    for column in columns.iter_mut().filter(|column| column.unit == Some("")) {
        let has_two_decimals = column.first.split_once('.').is_some_and(|(_, decimals)| decimals.len() == 2);
        let is_surely_an_index = column.is_index()
            && (column.distinct() > 1 && column.lowest() == 0.0 && column.highest() + 1.0 == column.distinct() as f64
                || Some(column.position) < name);
        column.unit = Some(match (column.lowest(), column.highest()) {
            _ if column.position == place || parts.contains(&column.position) => "MiB",
            _ if has_two_decimals => "W",
            _ if is_surely_an_index => "",
            // No GPU is that cold, and no index that high.
            (..15.0, 17.0..=100.0) => "%",
            _ => OPEN,
        });
    }
    true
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

    /// Cards have whole GiB, or for the driver's sake one of a few sizes just under that.
    fn is_a_cards_size(&self) -> bool {
        const ODD_MIB: [u32; 14] = [
            8188, 11_019, 11_178, 12_282, 15_109, 16_160, 16_376, 23_028, 24_564, 32_510, 46_068, 49_140, 81_559,
            143_771,
        ];
        let mib = self.highest() as u32;
        (2048..400_000).contains(&mib) && mib.is_multiple_of(1024) || ODD_MIB.contains(&mib)
    }

    /// Whether it ever falls by just what `other` rises by, as free memory does against used memory.
    fn mirrors(&self, other: &Self) -> bool {
        let mut steps = self.values.windows(2).zip(other.values.windows(2));
        steps.any(|(own, theirs)| own[0] != own[1] && (own[1] - own[0] + theirs[1] - theirs[0]).abs() <= 1.0)
    }

    /// The largest change between two rows in which it is not 0.
    fn largest_step(&self) -> f64 {
        let steps = self.values.windows(2).filter(|pair| pair[0] > 0.0 && pair[1] > 0.0);
        steps.map(|pair| (pair[0] - pair[1]).abs()).fold(0.0, f64::max)
    }

    /// Whether it is a fan that may also stand still, to judge by how `next` jumps while it creeps.
    fn is_a_fan_before(&self, next: &Self) -> bool {
        self.largest_step() < 5.0 && next.largest_step() >= 10.0 && (20.0..95.0).contains(&self.highest())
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
                if memory.position == gpu.position + 1
                    && !gpu.may_be_a_fan()
                    && !gpu.is_a_fan_before(memory)
                    && gpu.mean() + 5.0 >= memory.mean() =>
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
            // Of two, the larger may be the free memory. That would move whenever the other does.
            let is_no_part = |other: &Column| {
                !total.mirrors(other) && (other.distinct() > total.distinct() || total.is_a_cards_size())
            };
            columns.len() > 1
                && others.all(|other| total.is_limit_of(other, 1.0) && (columns.len() > 2 || is_no_part(other)))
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
            [] => {}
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
