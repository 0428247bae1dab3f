//! nvidia-smi's default table, from `nvidia-smi -l` or a loop.
//!
//! A block has its date, a banner, two lines for each GPU, perhaps the MIG devices, and the processes. The widths
//! differ between drivers, so a line is cut at its bars and known by what its cells hold. A table has no UUIDs: a GPU
//! is its index, and a MIG instance has no identity to store its own memory under.

use gpulore_model::Metric;
use gpulore_model::text::bounded;
use smallvec::SmallVec;

use super::shape::{Shape, amount, each_line, leaves_memory_unlisted, survey_dates};
use crate::error::LogError;
use crate::gpus::{GpuCells, MAX_GPUS};
use crate::intake::Intake;
use crate::options::LogOptions;
use crate::processes::MAX_ROWS_IN_ROUND;
use crate::spool::{Kind, ProcessRow, program_name};
use crate::stamp::{self, Stamp};
use crate::text::{Line, Text};

const COLUMNS: [(&str, Metric); 9] = [
    ("Fan", Metric::FanSpeed),
    ("Temp", Metric::Temperature),
    ("Perf", Metric::PerformanceState),
    ("Pwr:Usage", Metric::PowerDraw),
    ("Pwr:Cap", Metric::PowerLimit),
    ("Memory-Usage", Metric::MemoryUsed),
    ("Memory-Usage, after the slash", Metric::MemoryTotal),
    ("GPU-Util", Metric::GpuUtilization),
    ("Volatile Uncorr. ECC", Metric::EccUncorrected),
];

pub struct Table;

impl Shape for Table {
    fn name(&self) -> &'static str {
        "nvidia-smi's table"
    }

    fn count_rows(&self, text: &Text, _: &LogOptions) -> usize {
        text.head().filter(|line| Gpu::parse(*line, &cells(line.text)).is_some()).count()
    }

    fn read(&self, text: &mut Text, intake: &mut Intake) -> Result<(), LogError> {
        intake.set_format("table", self.name());
        for (name, metric) in COLUMNS {
            intake.column(name, metric.name(), Some(metric.info().unit));
        }
        let dates = text.head().filter_map(|line| date(line.text));
        let mut reader = Reader { has_dates: survey_dates(dates, intake) > 0, ..Reader::default() };
        each_line(text, intake, |line, intake| reader.take(line, intake))?;
        reader.end_block(intake)
    }
}

/// `srun --label` puts the task's number before each line.
fn date(line: &str) -> Option<Stamp> {
    let unlabelled = line.split_once(": ").filter(|(task, _)| task.trim().parse::<u32>().is_ok());
    stamp::of_line(unlabelled.map_or(line, |(_, rest)| rest))
}

fn begins_with(text: &str, start: &str) -> bool {
    text.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start))
}

/// What lies between a line's first and last bar.
fn cells(line: &str) -> SmallVec<[&str; 4]> {
    let inside = line.split_once('|').and_then(|(_, rest)| rest.rsplit_once('|'));
    inside.map_or_else(SmallVec::new, |(inside, _)| inside.split('|').map(str::trim).collect())
}

struct Gpu {
    line: u64,
    index: u32,
    name: Option<String>,
    bus_id: Option<String>,
    uncorrected_errors: Option<f64>,
    /// `None` until its second line has come.
    values: Option<Vec<(Metric, i64)>>,
    /// `None` where they cannot be listed.
    processes: Option<Vec<ProcessRow>>,
}

impl Gpu {
    /// `|   0  NVIDIA L40S     On  |   00000000:17:00.0 Off |     0 |`
    fn parse(line: Line, cells: &[&str]) -> Option<Self> {
        let [first, second, errors] = cells else { return None };
        let (index, rest) = first.split_once(' ')?;
        let bus_id = second.split(' ').next()?;
        let is_address = bus_id.matches(':').count() == 2 && bus_id.contains('.');
        if !is_address && (!matches!(bus_id, "N/A" | "ERR!") || second.contains(" / ")) {
            return None;
        }
        // The last word is the persistence mode, or on Windows the driver model.
        let name = rest.rsplit_once(' ').map(|(name, _)| name.trim()).filter(|name| !matches!(*name, "" | "ERR!"));
        Some(Self {
            line: line.number,
            index: index.parse().ok()?,
            name: name.map(bounded),
            bus_id: is_address.then(|| bounded(bus_id)),
            uncorrected_errors: amount(errors, ""),
            values: None,
            processes: Some(Vec::new()),
        })
    }
}

/// `| 38%   48C    P0    150W /  350W |    8000MiB /  46068MiB |     40%      Default |`
fn readings(cells: &[&str]) -> Option<[(Metric, Option<f64>); 8]> {
    let [first, memory, last] = cells else { return None };
    let (state, limit) = first.rsplit_once(" / ")?;
    let words: SmallVec<[&str; 5]> = state.split_ascii_whitespace().collect();
    let with = |unit| words.iter().find_map(|word| amount(word, unit));
    let (used, total) = memory.split_once(" / ").unwrap_or_default();
    let mib = |word| amount(word, "MiB").or(amount(word, "MB"));
    Some([
        (Metric::FanSpeed, with("%")),
        (Metric::Temperature, with("C")),
        (Metric::PerformanceState, words.iter().find_map(|word| amount(word.strip_prefix(['P', 'p'])?, ""))),
        (Metric::PowerDraw, with("W")),
        (Metric::PowerLimit, amount(limit, "W")),
        (Metric::MemoryUsed, mib(used)),
        (Metric::MemoryTotal, mib(total)),
        (Metric::GpuUtilization, last.split(' ').next().and_then(|word| amount(word, "%"))),
    ])
}

/// `0   N/A  N/A    4242    C   python    7996MiB`, where drivers before 450 have no instance ids.
fn process(text: &str) -> Option<(u32, ProcessRow)> {
    let words: Vec<&str> = text.split_ascii_whitespace().collect();
    let is_type =
        |word: &&str| word.split('+').all(|letter| matches!(letter, "C" | "G" | "M" | "O" | "c" | "g" | "m" | "o"));
    let kind = words.iter().take(5).position(is_type).filter(|position| matches!(position, 2 | 4))?;
    let (memory, name) = words[kind + 1..].split_last()?;
    let name = name.join(" ");
    let memory_mib = amount(memory, "MiB").map(|mib| mib as u32);
    let row = ProcessRow {
        pid: words[kind - 1].parse().ok()?,
        name: (!matches!(name.as_str(), "" | "N/A" | "Insufficient Permissions")).then(|| program_name(&name)),
        is_graphics: words[kind].eq_ignore_ascii_case("G"),
        memory_mib,
        ..ProcessRow::default()
    };
    Some((words[0].parse().ok()?, row)).filter(|_| memory_mib.is_some() || matches!(*memory, "N/A" | "Error"))
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Section {
    #[default]
    Gpus,
    MigDevices,
    Processes,
}

#[derive(Default)]
struct Reader {
    has_dates: bool,
    /// The last date line that no block has taken.
    next_date: Option<Stamp>,
    date: Option<Stamp>,
    driver: Option<String>,
    section: Section,
    gpus: Vec<Gpu>,
    /// Whether the list of processes has been read to its end.
    has_list: bool,
}

impl Reader {
    fn take(&mut self, line: Line, intake: &mut Intake) -> Result<(), LogError> {
        let cells = cells(line.text);
        match cells[..] {
            [] if line.text.trim_end().ends_with("--+") && self.section == Section::Processes => {
                self.has_list = true;
                self.end_block(intake)?;
            }
            // Only a row that was cut has a single bar. A list with one may lack a process.
            [] if line.text.starts_with('|') && self.section == Section::Processes => {
                self.section = Section::MigDevices
            }
            [] => self.next_date = date(line.text).or(self.next_date),
            [banner, ..] if begins_with(banner, "NVIDIA-SMI") => {
                self.end_block(intake)?;
                self.date = self.next_date.take();
                let version = banner.split_once("Driver Version:").or(banner.split_once("KMD Version:"));
                self.driver = version.and_then(|(_, rest)| rest.split_ascii_whitespace().next()).map(bounded);
            }
            [title] if begins_with(title, "MIG devices") => {
                self.section = Section::MigDevices;
                let note =
                    "A table names no MIG instance by its UUID, so memory and processes are stored for the whole GPU.";
                intake.note(note.into());
            }
            [text] if begins_with(text, "Processes:") || text.contains("Process name") => {
                self.section = Section::Processes
            }
            [text] if self.section == Section::Processes => self.take_process(text),
            _ => self.take_gpu(line, &cells, intake)?,
        }
        Ok(())
    }

    fn take_gpu(&mut self, line: Line, cells: &[&str], intake: &mut Intake) -> Result<(), LogError> {
        if let Some(gpu) = Gpu::parse(line, cells) {
            // The banner is missing where a log has been through grep.
            let goes_on = self.gpus.last().is_some_and(|last| last.index < gpu.index) && self.gpus.len() < MAX_GPUS;
            if !goes_on && (!self.gpus.is_empty() || self.date.is_none()) {
                self.end_block(intake)?;
                self.date = self.next_date.take();
            }
            self.gpus.push(gpu);
        } else if self.section == Section::Gpus
            && let Some(readings) = readings(cells)
        {
            let Some(gpu) = self.gpus.last_mut().filter(|gpu| gpu.values.is_none()) else {
                return intake.skip(line.number, "the line above it, which names its GPU, is missing".into());
            };
            let all = readings.into_iter().chain([(Metric::EccUncorrected, gpu.uncorrected_errors)]);
            gpu.values = Some(all.filter_map(|(metric, value)| intake.sample(metric, value?)).collect());
        }
        Ok(())
    }

    fn take_process(&mut self, text: &str) {
        let parsed = process(text);
        let index = text.split(' ').next().and_then(|index| index.parse::<u32>().ok());
        let Some(gpu) = self.gpus.iter_mut().find(|gpu| Some(gpu.index) == index) else { return };
        match (parsed, &mut gpu.processes) {
            (Some((_, row)), Some(processes)) if processes.len() < MAX_ROWS_IN_ROUND => {
                // Under MIG, one process can have a row for each instance.
                match processes.iter_mut().find(|known| known.pid == row.pid) {
                    Some(known) => {
                        known.memory_mib = known.memory_mib.zip(row.memory_mib).map(|(a, b)| a.saturating_add(b))
                    }
                    None => processes.extend(Some(row).filter(|row| row.pid != 0)),
                }
            }
            // As in `0   Not Supported`.
            _ => gpu.processes = None,
        }
    }

    fn end_block(&mut self, intake: &mut Intake) -> Result<(), LogError> {
        let has_list = std::mem::take(&mut self.has_list);
        let date = self.date.take();
        self.section = Section::Gpus;
        for gpu in self.gpus.drain(..) {
            let Some(mut values) = gpu.values else {
                intake.skip(gpu.line, "the line with its readings is missing or cut".into())?;
                continue;
            };
            if self.has_dates && date.is_none() {
                intake.skip(gpu.line, "its table has no date above it".into())?;
                continue;
            }
            let Some(moment) = intake.row(gpu.line, date)? else { continue };
            let cells = GpuCells {
                index: Some(gpu.index),
                name: gpu.name.as_deref(),
                bus_id: gpu.bus_id.as_deref(),
                driver: self.driver.as_deref(),
                ..GpuCells::default()
            };
            let processes = gpu.processes.filter(|_| has_list);
            let used = values.iter().find(|(metric, _)| *metric == Metric::MemoryUsed);
            if let Some(((_, used_mib), processes)) = used.zip(processes.as_ref()) {
                values.push((Metric::ProcessListPartial, leaves_memory_unlisted(*used_mib, processes).into()));
            }
            intake.readings(cells, moment, Kind::Readings, &values)?;
            if let Some(processes) = processes {
                intake.list(cells, moment, &processes)?;
            }
        }
        Ok(())
    }
}
