//! Where a shape puts what it finds in one file. Whatever the shape, a row gets its time and its GPU here, and what
//! is skipped or assumed is written into the report.

use std::collections::HashSet;
use std::ops::Range;

use gpulore_model::text::{bounded, inert, quoted};
use gpulore_model::time::local_zone_name;
use gpulore_model::{Metric, Timestamp};

use crate::daylight::Daylight;
use crate::error::LogError;
use crate::gpus::GpuCells;
use crate::options::LogOptions;
use crate::report::{MAX_LISTED_ROWS, ReadColumn, SkippedRow, add_once};
use crate::spool::{Kind, ProcessRow, Row, encode_values};
use crate::staging::Staging;
use crate::stamp::Stamp;
use crate::timeline::{RowTime, TimeProblem, Timeline};

/// Up to this many skipped rows never refuse a log that has a good one.
const FEW_ROWS: u64 = 10;
/// So many may be skipped before the first good one.
const MAX_SKIPPED_AT_START: u64 = 1000;
/// Rows of one coarse time that wait to be spread out, and rows in one round of a log without times.
const MAX_HELD: usize = 65_536;

#[derive(Clone, Copy)]
pub enum Moment {
    At(RowTime),
    /// The log has no times. A new round begins when a GPU comes again.
    InRound,
}

/// A row that waits for the others of its second.
struct Held {
    gpu: usize,
    kind: Kind,
    /// How many rounds its GPU has had at this time before.
    round: u32,
    body: Range<usize>,
}

pub struct Intake<'a> {
    staging: &'a mut Staging,
    pub options: &'a LogOptions,
    pub name: String,
    /// What the file is, to follow "it is" in a sentence.
    pub shape: &'static str,
    pub timeline: Timeline,
    daylight: Daylight,
    /// The round of a log without times, and what it has had so far.
    round: i64,
    in_round: HashSet<(usize, Kind, u32)>,
    held_time: Option<RowTime>,
    held: Vec<Held>,
    /// For each GPU, the held rows of readings and of process lists.
    held_counts: Vec<[u32; 2]>,
    bodies: Vec<u8>,
    spread_rows: u64,
    pub rows: u64,
    pub skipped: u64,
    first_skip: Option<String>,
}

impl<'a> Intake<'a> {
    pub fn new(staging: &'a mut Staging, options: &'a LogOptions, name: String) -> Self {
        staging.file_names.push(name.clone());
        Self {
            timeline: Timeline::new(options),
            staging,
            options,
            name,
            shape: "a log",
            daylight: Daylight::default(),
            round: 0,
            in_round: HashSet::new(),
            held_time: None,
            held: Vec::new(),
            held_counts: Vec::new(),
            bodies: Vec::new(),
            spread_rows: 0,
            rows: 0,
            skipped: 0,
            first_skip: None,
        }
    }

    pub fn set_format(&mut self, format: &'static str, shape: &'static str) {
        self.shape = shape;
        self.staging.report.add_format(format);
    }

    pub fn note(&mut self, note: String) {
        self.staging.report.note(note);
    }

    /// Says how a column was read.
    pub fn column(&mut self, name: &str, read_as: &str, unit: Option<&str>) {
        let column = ReadColumn { name: inert(&bounded(name)), read_as: read_as.into(), unit: unit.map(String::from) };
        add_once(&mut self.staging.report.columns, column);
    }

    pub fn ignore(&mut self, column: &str) {
        add_once(&mut self.staging.report.ignored_columns, inert(&bounded(column)));
    }

    pub fn refused(&self, why: String) -> LogError {
        LogError::Refused { file: self.name.clone(), why }
    }

    pub fn skip(&mut self, line: u64, why: String) -> Result<(), LogError> {
        self.skipped += 1;
        self.first_skip.get_or_insert_with(|| format!("line {line}, because {why}"));
        let listed = &mut self.staging.report.skipped;
        if listed.len() < MAX_LISTED_ROWS {
            listed.push(SkippedRow { file: self.name.clone(), line, why });
        }
        if self.rows == 0 && self.skipped >= MAX_SKIPPED_AT_START { self.check_skipped() } else { Ok(()) }
    }

    /// Counts a row and settles its time. `None` if that cannot be, and the row is skipped.
    pub fn row(&mut self, line: u64, stamp: Option<Stamp>) -> Result<Option<Moment>, LogError> {
        let moment = match stamp.map(|stamp| self.timeline.resolve(stamp)) {
            None => Moment::InRound,
            Some(Ok(time)) => Moment::At(time),
            Some(Err(TimeProblem::Row(why))) => return self.skip(line, why).map(|()| None),
            Some(Err(TimeProblem::File(why))) => return Err(self.refused(format!("it is {}, and {why}", self.shape))),
        };
        self.rows += 1;
        Ok(Some(moment))
    }

    /// A value in its metric's unit as a sample. An implausible one is counted.
    pub fn sample(&mut self, metric: Metric, value: f64) -> Option<(Metric, i64)> {
        let native = metric.to_native(value);
        self.staging.report.rejected_samples += u64::from(native.is_none());
        Some((metric, native?))
    }

    /// `kind` is `Readings`, or `Exported` for those that each have an interval of their own.
    pub fn readings(
        &mut self,
        gpu: GpuCells,
        moment: Moment,
        kind: Kind,
        values: &[(Metric, i64)],
    ) -> Result<(), LogError> {
        let power_limit = values.iter().find(|(metric, _)| *metric == Metric::PowerLimit).map(|(_, limit)| *limit);
        let is_kept = |(metric, value): &&(Metric, i64)| {
            power_limit.is_none() || metric.is_plausible_at_limit(*value, power_limit)
        };
        self.staging.report.rejected_samples += values.iter().filter(|value| !is_kept(value)).count() as u64;
        let start = self.bodies.len();
        encode_values(values.iter().filter(is_kept), &mut self.bodies);
        self.add(gpu, moment, kind, 0, start)
    }

    /// All that was on a GPU, which may be nothing.
    pub fn list(&mut self, gpu: GpuCells, moment: Moment, processes: &[ProcessRow]) -> Result<(), LogError> {
        self.add(gpu, moment, Kind::List, 0, self.bodies.len())?;
        processes.iter().try_for_each(|process| self.process(gpu, moment, process))
    }

    pub fn process(&mut self, gpu: GpuCells, moment: Moment, process: &ProcessRow) -> Result<(), LogError> {
        let start = self.bodies.len();
        process.encode(&mut self.bodies).map_err(LogError::Spool)?;
        self.add(gpu, moment, Kind::Process, process.key(), start)
    }

    /// The row's body is the end of `bodies`, from `start`.
    fn add(&mut self, cells: GpuCells, moment: Moment, kind: Kind, key: u32, mut start: usize) -> Result<(), LogError> {
        let at = if let Moment::At(time) = moment { time.at } else { Timestamp::EPOCH };
        let gpu = self.staging.gpus.find(cells, at).map_err(|why| self.refused(why))?;
        let logged = self.staging.gpus.get_mut(gpu);
        match kind {
            Kind::Readings | Kind::Exported => logged.has_values = true,
            Kind::List | Kind::Process => _ = logged.process_files.insert(self.staging.file_names.len() - 1),
        }
        let time = match moment {
            Moment::At(time) => time,
            Moment::InRound => self.time_of_round((gpu, kind, key))?,
        };
        if !self.held.is_empty() && (self.held_time != Some(time) || self.held.len() == MAX_HELD) {
            self.release()?;
            self.bodies.drain(..start);
            start = 0;
        }
        if time.resolution_ms == 1 {
            self.put(time, gpu, kind, start..self.bodies.len())?;
            self.bodies.clear();
            return Ok(());
        }
        self.held_counts.resize(self.held_counts.len().max(gpu + 1), [0; 2]);
        let count = &mut self.held_counts[gpu][usize::from(kind.is_of_processes())];
        *count += u32::from(kind != Kind::Process);
        self.held.push(Held { gpu, kind, round: count.saturating_sub(1), body: start..self.bodies.len() });
        self.held_time = Some(time);
        Ok(())
    }

    fn time_of_round(&mut self, row: (usize, Kind, u32)) -> Result<RowTime, LogError> {
        let Some((start, every_ms)) = self.options.start.zip(self.options.every_ms) else {
            return Err(self.refused(format!(
                "it is {} without times. Say when it began and how far apart its rounds are, such as \
                 --start '2026-03-01 14:00' --every 1s",
                self.shape
            )));
        };
        self.timeline.has_used_start = true;
        if self.in_round.contains(&row) || self.in_round.len() == MAX_HELD {
            self.round += 1;
            self.in_round.clear();
        }
        self.in_round.insert(row);
        let at = start + self.round.saturating_mul(every_ms);
        if at >= Timestamp::MAX {
            return Err(self.refused("at this --every it would end after the year 2169".into()));
        }
        Ok(RowTime::exact(at))
    }

    /// A log that is quicker than its times are fine has several rounds with one time. They are spread over it
    /// evenly, where otherwise all but the first would be lost.
    fn release(&mut self) -> Result<(), LogError> {
        let Some(time) = self.held_time.take() else { return Ok(()) };
        let mut held = std::mem::take(&mut self.held);
        for Held { gpu, kind, round, body } in &held {
            let rounds = self.held_counts[*gpu][usize::from(kind.is_of_processes())].max(1);
            let at = time.at + time.resolution_ms * i64::from(*round) / i64::from(rounds);
            self.spread_rows += u64::from(*round > 0 && !kind.is_of_processes());
            self.put(RowTime { at, ..time }, *gpu, *kind, body.clone())?;
        }
        for row in held.drain(..) {
            self.held_counts[row.gpu] = [0; 2];
        }
        self.held = held;
        Ok(())
    }

    fn put(&mut self, time: RowTime, gpu: usize, kind: Kind, body: Range<usize>) -> Result<(), LogError> {
        let row = Row { at: time.at, file: self.staging.file_names.len() - 1, gpu, kind, body: &self.bodies[body] };
        self.daylight.add(row, time.repeated_after_ms, &mut self.staging.spool).map_err(LogError::Spool)
    }

    fn check_skipped(&self) -> Result<(), LogError> {
        let Some(first) = self.first_skip.as_ref().filter(|_| self.rows == 0 || self.skipped > FEW_ROWS.max(self.rows))
        else {
            return Ok(());
        };
        let advice = if self.options.columns.is_some() { "; check --columns" } else { "" };
        let share = if self.rows == 0 { "none of its rows can" } else { "most of its rows cannot" };
        Err(self.refused(format!("it is {}, but {share} be read, starting with {first}{advice}", self.shape)))
    }

    pub fn finish(mut self) -> Result<(), LogError> {
        self.release()?;
        self.check_skipped()?;
        if let Some(at) = self.daylight.finish(&mut self.staging.spool).map_err(LogError::Spool)? {
            return Err(self.refused(format!(
                "{} is ambiguous: the whole log lies in the hour that the clocks of {} repeated. \
                 Set TZ to the offset that held then, such as TZ=Etc/GMT-2 for UTC+2",
                quoted(&at.to_local()),
                local_zone_name()
            )));
        }
        let Self { name, spread_rows, staging: Staging { report, .. }, .. } = self;
        if spread_rows > 0 {
            report.note(format!(
                "In {name}, {spread_rows} rows have the same time as an earlier row of their GPU. Such rows are spread \
                 evenly over that second, minute or day."
            ));
        }
        if self.timeline.has_unclear_zone {
            let zone = local_zone_name();
            report.note(format!(
                "The zone's name in {name} does not say which zone it is, so its times are read in {zone}."
            ));
        }
        if self.options.start.is_some() && !self.timeline.has_used_start && self.rows > 0 {
            report.note(format!("{name} has times of its own, so --start was not used for it."));
        }
        report.rows += self.rows;
        report.skipped_rows += self.skipped;
        Ok(())
    }
}
