//! The last pass over a CSV, which hands its rows to the intake and says what became of each column.

use foldhash::HashMap;
use gpulore_model::Metric;
use gpulore_model::text::bounded;

use super::layout::{Column, Layout};
use super::names::Role;
use super::rhythm::Plan;
use super::rounds::{Placed, Placement, Rounds};
use super::row::{self, Reading, Row};
use super::survey::Rows;
use super::walk::{Item, PlainRows, Walker};
use super::{cells, settle};
use crate::error::LogError;
use crate::gpus::{GpuCells, MAX_GPUS};
use crate::intake::{Intake, Moment};
use crate::spool::{Kind, ProcessRow};
use crate::stamp::Stamp;
use crate::text::Line;

/// So many rows may be in rounds of the wrong size, or a tenth of all.
const FEW_UNSURE: u64 = 10;

type Values = Vec<(Metric, i64)>;

/// A row whose GPU is known only by its place in a round.
struct Unplaced {
    line: u64,
    moment: Moment,
    host: Option<String>,
    name: Option<String>,
    values: Values,
}

/// What has come under one header.
struct Tally {
    names_gpus: bool,
    /// Whether each column has given a value.
    is_used: Vec<bool>,
    /// How the last column's numbers have ended so far; `Some(None)` once they differ.
    usual_ending: Option<Option<(usize, usize)>>,
    /// The last column's latest cell, and the length of its shortest.
    last_cell: String,
    shortest: usize,
}

pub struct Reader {
    walker: Walker,
    rows: RowTaker,
}

/// All of the reader but the walker, which lends it each line's cells.
struct RowTaker {
    plan: Plan,
    has_continuations: bool,
    tallies: Vec<Tally>,
    date: Option<Stamp>,
    rounds: Rounds<Unplaced>,
    unsure: u64,
    /// How many lines with numbers below a header were taken for other programs' output, and the first of them.
    foreign: Option<(u64, u64)>,
    /// A row that was torn where only the order of the rows tells their GPUs.
    lost_place: Option<u64>,
    /// The UUID last seen at each index.
    uuids: HashMap<u32, String>,
    /// Those of the present row.
    values: Values,
}

impl Reader {
    pub fn new(walker: Walker, plan: Plan) -> Self {
        let rows = RowTaker {
            has_continuations: walker.layouts.iter().any(|known| known.has_continuations),
            tallies: walker.layouts.iter().map(|known| Tally::new(&known.layout)).collect(),
            rounds: Rounds::new(plan.placement),
            plan,
            date: None,
            unsure: 0,
            foreign: None,
            lost_place: None,
            uuids: HashMap::default(),
            values: Values::new(),
        };
        Self { walker, rows }
    }

    pub fn take(&mut self, line: Line, intake: &mut Intake) -> Result<(), LogError> {
        self.walker.walk(line, |layout, item| self.rows.take(line, layout, item, intake))?;
        // A header that comes only after the surveyed lines has nothing but its headings to go by.
        while let Some(known) = self.walker.layouts.get_mut(self.rows.tallies.len()) {
            let settled = settle::layout(&mut known.layout, Rows::default(), self.walker.separator, intake.options);
            let columns = &known.layout.columns;
            let is_clear = columns
                .iter()
                .all(|column| column.is_exact || column.role.metric().is_none() || column.words.unit().is_some());
            if settled.is_err() || !is_clear || !known.layout.has_times() || !known.layout.names_gpus() {
                let why =
                    format!("it is a CSV whose columns change in line {}; import its parts one by one", line.number);
                return Err(intake.refused(why));
            }
            self.rows.tallies.push(Tally::new(&known.layout));
        }
        Ok(())
    }

    pub fn plain_rows(&self) -> Option<PlainRows> {
        self.walker.plain_rows()
    }

    /// As [`Self::take`], for a line that `plain` has parsed.
    pub fn take_parsed(
        &mut self,
        line: Line,
        plain: &PlainRows,
        row: &Row,
        intake: &mut Intake,
    ) -> Result<(), LogError> {
        match self.walker.layout_of(plain) {
            Some((position, layout)) if line.ended && !self.rows.has_continuations => {
                self.rows.tallies[position].is_cut_short(layout, line, row.last_cell);
                self.rows.take_row(line.number, position, layout, row, intake)
            }
            _ => self.take(line, intake),
        }
    }

    pub fn finish(mut self, intake: &mut Intake) -> Result<(), LogError> {
        self.rows.end_block(true, intake)?;
        if self.rows.unsure > FEW_UNSURE.max(intake.rows / 10) {
            return Err(
                intake.refused("it is a CSV whose rounds do not all have as many rows; check --gpu-count".into())
            );
        }
        if let Some((count, first)) = self.rows.foreign {
            let name = &intake.name;
            intake.note(format!("{name} has other text among its rows, which is passed over. Lines: {count}, the first being line {first}."));
        }
        for (known, tally) in self.walker.layouts.iter().zip(&self.rows.tallies) {
            if tally.usual_ending.is_some() || self.walker.layouts.len() == 1 {
                describe(&known.layout, tally, intake);
            }
        }
        Ok(())
    }
}

impl Tally {
    fn new(layout: &Layout) -> Self {
        Self {
            names_gpus: layout.names_gpus(),
            is_used: vec![false; layout.columns.len()],
            usual_ending: None,
            last_cell: String::new(),
            shortest: usize::MAX,
        }
    }

    /// A file that stops inside its last cell has all its cells, but that one ends unlike the ones above it.
    fn is_cut_short(&mut self, layout: &Layout, line: Line, cell: &str) -> bool {
        let Some(column) = layout.columns.last() else { return false };
        if layout.is_export || column.role.metric().is_none() && column.role != Role::Stamp {
            self.usual_ending = Some(None);
            return false;
        }
        let Some(ending) = cells::ending(cell) else {
            let is_cut = !line.ended && cell.is_empty() && self.usual_ending.is_some();
            self.usual_ending.get_or_insert(None);
            return is_cut;
        };
        let is_a_stub = !line.ended && cell.len() < self.shortest && self.last_cell.starts_with(cell);
        self.shortest = self.shortest.min(cell.len());
        cell.clone_into(&mut self.last_cell);
        let usual = self.usual_ending.get_or_insert(Some(ending));
        (usual.take_if(|usual| *usual != ending).is_some() || is_a_stub) && !line.ended && column.is_exact
    }
}

impl RowTaker {
    fn take(
        &mut self,
        line: Line,
        layout: Option<(usize, &Layout)>,
        item: Item,
        intake: &mut Intake,
    ) -> Result<(), LogError> {
        let why = match (layout, item) {
            (Some((position, layout)), Item::Row { cells, continues }) => {
                if self.has_continuations && !continues {
                    self.end_block(false, intake)?;
                }
                match row::parse(layout, cells) {
                    Ok(row) if self.tallies[position].is_cut_short(layout, line, row.last_cell) => {
                        "the file ends in the middle of it".into()
                    }
                    Ok(row) => return self.take_row(line.number, position, layout, &row, intake),
                    Err(why) => why,
                }
            }
            (Some((_, layout)), Item::Header) if !layout.lists_processes => return self.end_block(false, intake),
            (_, Item::Date(date)) if self.plan.has_date_lines => {
                self.date = Some(date);
                return self.end_block(false, intake);
            }
            (_, Item::Torn(why)) => why,
            (_, Item::Unheaded(_)) => return intake.skip(line.number, "it comes before the header".into()),
            (Some(_), Item::Other) if line.text.contains(|c: char| c.is_ascii_digit()) => {
                self.foreign.get_or_insert((0, line.number)).0 += 1;
                return Ok(());
            }
            _ => return Ok(()),
        };
        if matches!(self.plan.placement, Placement::Rounds { least_pause_ms: None, .. }) {
            self.lost_place = Some(line.number);
        }
        intake.skip(line.number, why)
    }

    fn take_row(
        &mut self,
        line: u64,
        position: usize,
        layout: &Layout,
        row: &Row,
        intake: &mut Intake,
    ) -> Result<(), LogError> {
        let &Row { stamp, mut gpu, ref readings, throttle_mask, ref process, .. } = row;
        let gpu_of = |reading: &Reading| layout.columns[reading.column()].gpu;
        let stamp = stamp.or(self.date);
        if stamp.is_none() && self.plan.has_date_lines {
            return intake.skip(line, "it has no date above it".into());
        }
        let tally = &mut self.tallies[position];
        let is_wide = readings.first().is_some_and(|first| process.is_none() && gpu_of(first).is_some());
        if tally.names_gpus && !layout.is_export && !is_wide {
            match (gpu.uuid, gpu.index) {
                (Some(uuid), Some(index))
                    if (index as usize) < MAX_GPUS && self.uuids.get(&index).is_none_or(|known| known != uuid) =>
                {
                    self.uuids.insert(index, bounded(uuid));
                }
                // A GPU in trouble still has its index, while its UUID reads as an error.
                (None, Some(index)) if !self.uuids.is_empty() => gpu.uuid = self.uuids.get(&index).map(String::as_str),
                (None, None) if gpu.bus_id.is_none() => return intake.skip(line, "it names no GPU".into()),
                _ => {}
            }
        }
        let Some(moment) = intake.row(line, stamp)? else { return Ok(()) };
        if let Some(process) = process {
            let memory = readings.first().and_then(|memory| intake.sample(memory.metric, memory.value));
            let process = ProcessRow { memory_mib: memory.map(|(_, mib)| mib as u32), ..ProcessRow::clone(process) };
            return if process.pid == 0 { Ok(()) } else { intake.process(gpu, moment, &process) };
        }
        let values = &mut self.values;
        let mut sample = |readings: &[Reading], values: &mut Values, intake: &mut Intake| {
            values.clear();
            for reading in readings {
                tally.is_used[reading.column()] = true;
                values.extend(intake.sample(reading.metric, reading.value));
            }
        };
        if is_wide {
            for of_one_gpu in readings.chunk_by(|a, b| gpu_of(a) == gpu_of(b)) {
                let gpu = GpuCells { host: gpu.host, index: gpu_of(&of_one_gpu[0]), ..GpuCells::default() };
                sample(of_one_gpu, values, intake);
                intake.readings(gpu, moment, Kind::Readings, values)?;
            }
            return Ok(());
        }
        sample(readings, values, intake);
        if let Some(mask) =
            throttle_mask.filter(|_| !values.iter().any(|(metric, _)| *metric == Metric::ThrottleReasons))
        {
            values.push((Metric::ThrottleReasons, mask as i64));
        }
        if tally.names_gpus || self.plan.placement == Placement::OneGpu {
            let gpu = GpuCells { index: gpu.index.or((!tally.names_gpus).then_some(0)), ..gpu };
            return intake.readings(
                gpu,
                moment,
                if layout.is_export { Kind::Exported } else { Kind::Readings },
                values,
            );
        }
        if let Some(torn) = self.lost_place {
            return Err(intake.refused(format!(
                "it is a CSV in which only the order of the rows tells their GPUs, and line {torn} is torn. Remove that \
                 line's round"
            )));
        }
        let at = if let Moment::At(time) = moment { Some(time.at) } else { None };
        let placed = self.rounds.add(
            at,
            Unplaced { line, moment, host: gpu.host.map(bounded), name: gpu.name.map(bounded), values: values.clone() },
        );
        self.keep(placed, intake)
    }

    fn end_block(&mut self, is_last: bool, intake: &mut Intake) -> Result<(), LogError> {
        self.lost_place = None;
        let placed = self.rounds.end_block(is_last);
        self.keep(placed, intake)
    }

    fn keep(&mut self, placed: Vec<Placed<Unplaced>>, intake: &mut Intake) -> Result<(), LogError> {
        for placed in placed {
            match placed {
                Placed::At(index, row) => {
                    let gpu = GpuCells {
                        host: row.host.as_deref(),
                        name: row.name.as_deref(),
                        index: Some(index),
                        ..GpuCells::default()
                    };
                    intake.readings(gpu, row.moment, Kind::Readings, &row.values)?;
                }
                Placed::Unsure(row) => {
                    intake.rows -= 1;
                    self.unsure += 1;
                    intake.skip(
                        row.line,
                        "its round has more or fewer rows than there are GPUs, so its GPU is not known".into(),
                    )?;
                }
            }
        }
        Ok(())
    }
}

fn describe(layout: &Layout, tally: &Tally, intake: &mut Intake) {
    let file = intake.name.clone();
    if layout.lists_processes && !tally.names_gpus {
        intake.note(format!("{file} has no gpu_uuid column, so its processes are all taken to be on GPU 0."));
    }
    let columns = || layout.columns.iter().zip(&tally.is_used).filter(|(column, _)| !column.name.is_empty());
    for (column, is_used) in columns() {
        let name = &column.name;
        let is_spare = || {
            columns().any(|(other, is_used)| {
                *is_used && (other.role.metric(), other.gpu) == (column.role.metric(), column.gpu)
            })
        };
        match column.role {
            Role::Ignored => {
                intake.ignore(name);
                // nvidia-smi's own names are all known, so one that is ignored is a reading that gpulore does not keep.
                let is_unknown = column.words.looks_like_a_reading() && !name.contains('.');
                if let Some(why) =
                    column.doubt.or(is_unknown.then_some("gpulore does not know it as one that it keeps"))
                {
                    intake.note(format!("The column {name} of {file} looks like a GPU reading, but is left out: {why}. --columns can say what it is."));
                }
            }
            Role::Metric { .. } if !is_used && is_spare() => intake.ignore(name),
            role => {
                intake.column(
                    name,
                    &read_as(column),
                    column.unit.as_deref().filter(|_| role.metric().is_some() || role == Role::Elapsed),
                );
                if !is_used && intake.rows > 0 && matches!(role, Role::Metric { rank: 1.., .. }) {
                    intake.note(format!("The column {name} of {file} has no value."));
                }
            }
        }
    }
}

fn read_as(column: &Column) -> String {
    let name = match column.role {
        Role::Metric { metric, .. } => metric.name(),
        Role::ThrottleReason(_) => Metric::ThrottleReasons.name(),
        Role::AnyTime | Role::Stamp => "timestamp",
        Role::Date => "date",
        Role::TimeOfDay => "time_of_day",
        Role::Elapsed => "time_since_start",
        Role::Host => "host",
        Role::AnyGpu | Role::Index => "index",
        Role::Uuid => "uuid",
        Role::BusId => "pci_bus_id",
        Role::GpuName => "name",
        Role::Serial => "serial",
        Role::Driver => "driver_version",
        Role::Pid => "pid",
        Role::ProcessName => "process_name",
        Role::ProcessMemory => "process_memory_mib",
        Role::User => "user",
        Role::Ignored => "nothing",
    };
    column.gpu.filter(|_| column.role.metric().is_some()).map_or(name.into(), |gpu| format!("{name} of GPU {gpu}"))
}
