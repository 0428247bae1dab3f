//! `nvidia-smi dmon` and `pmon`: columns of words under a header that begins with `#`.
//!
//! They have times only under `-o DT`. People also put a time in front of each line, or a `date` above each round.

use gpulore_model::Metric;
use smallvec::SmallVec;

use super::shape::{Shape, amount, each_line, survey_dates};
use crate::error::LogError;
use crate::gpus::GpuCells;
use crate::intake::{Intake, Moment};
use crate::options::LogOptions;
use crate::processes::MAX_ROWS_IN_ROUND;
use crate::spool::{Kind, ProcessRow, program_name};
use crate::stamp::{self, DateLines, Stamp};
use crate::text::{Line, Text};

const MAX_COLUMNS: usize = 1024;
/// The most words that a time in front of a line may have.
const MAX_PREFIX_WORDS: usize = 7;
/// dmon's columns, each with its unit and what that is in the metric's.
const READINGS: [(&str, Metric, &str, f64); 20] = [
    ("pwr", Metric::PowerDraw, "W", 1.0),
    ("temp", Metric::Temperature, "C", 1.0),
    ("gtemp", Metric::Temperature, "C", 1.0),
    ("mtemp", Metric::MemoryTemperature, "C", 1.0),
    ("sm", Metric::GpuUtilization, "%", 1.0),
    ("mem", Metric::MemoryUtilization, "%", 1.0),
    ("enc", Metric::EncoderUtilization, "%", 1.0),
    ("dec", Metric::DecoderUtilization, "%", 1.0),
    ("mclk", Metric::MemoryClock, "MHz", 1.0),
    ("pclk", Metric::SmClock, "MHz", 1.0),
    ("fb", Metric::MemoryUsed, "MiB", 1.0),
    ("sbecc", Metric::EccCorrected, "count", 1.0),
    ("dbecc", Metric::EccUncorrected, "count", 1.0),
    ("pci", Metric::PcieReplays, "count", 1.0),
    ("rxpci", Metric::PcieRx, "MiB/s", 1024.0),
    ("txpci", Metric::PcieTx, "MiB/s", 1024.0),
    ("smutil", Metric::SmActive, "%", 1.0),
    ("smocc", Metric::SmOccupancy, "%", 1.0),
    ("mmaact", Metric::TensorActive, "%", 1.0),
    ("dram", Metric::DramActive, "%", 1.0),
];
/// pmon's columns that are read, and as what.
const PROCESS_COLUMNS: [(&str, &str); 5] = [
    ("pid", "pid"),
    ("type", "type"),
    ("sm", "sm_utilization_percent"),
    ("fb", "memory_used_mib"),
    ("command", "name"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Monitor {
    Devices,
    Processes,
}

impl Shape for Monitor {
    fn name(&self) -> &'static str {
        if *self == Self::Devices { "an nvidia-smi dmon log" } else { "an nvidia-smi pmon log" }
    }

    fn count_rows(&self, text: &Text, _: &LogOptions) -> usize {
        self.head_rows(text).count()
    }

    fn read(&self, text: &mut Text, intake: &mut Intake) -> Result<(), LogError> {
        intake.set_format(if *self == Self::Devices { "dmon" } else { "pmon" }, self.name());
        let stamps = self.head_rows(text).filter_map(|(_, stamp)| stamp);
        let has_own_times = survey_dates(stamps, intake) > 0;
        let first_gpu = self.head_rows(text).next().map(|(gpu, _)| gpu);
        let most_rounds = self.head_rows(text).filter(|(gpu, _)| Some(*gpu) == first_gpu).count();
        let mut date_lines = DateLines::default();
        let dates = text.head().filter_map(|line| date_lines.see(line.text)).filter(|_| !has_own_times);
        let dates = survey_dates(dates, intake);
        // A date now and then, as at each restart, is not the time of the rows below it.
        let headers = text.head().filter(|line| Header::parse(line.text).is_some()).count();
        let has_date_lines =
            dates > 1 && (2 * dates > most_rounds || (*self == Self::Processes && dates >= headers && dates > 3));
        let mut reader = Reader {
            monitor: *self,
            header: None,
            has_own_times,
            has_date_lines,
            date_lines: DateLines::default(),
            date: None,
            round: Vec::new(),
            moment: None,
        };
        each_line(text, intake, |line, intake| reader.take(line, intake))?;
        reader.end_round(intake)
    }
}

impl Monitor {
    /// Each row's GPU and time.
    fn head_rows<'a>(self, text: &'a Text) -> impl Iterator<Item = (u32, Option<Stamp>)> + 'a {
        let mut header = None;
        text.head().filter_map(move |line| {
            header = Header::parse(line.text).or(header.take());
            let row = header.as_ref().filter(|header| header.monitor == self)?.row(line.text)?;
            Some((row.gpu, row.stamp))
        })
    }
}

#[derive(PartialEq)]
struct Header {
    monitor: Monitor,
    /// From `gpu` on, in lower case.
    names: Vec<String>,
}

struct Row<'a> {
    stamp: Option<Stamp>,
    gpu: u32,
    /// From the GPU on. A command with spaces has several.
    words: SmallVec<[&'a str; 24]>,
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', '\t', ',', ';']).filter(|word| !word.is_empty())
}

impl Header {
    /// `#Date  Time  gpu  pwr  gtemp`
    fn parse(line: &str) -> Option<Self> {
        let names = words(line.split_once('#')?.1).map(str::to_ascii_lowercase);
        let names: Vec<_> = names.skip_while(|name| name == "date" || name == "time").take(MAX_COLUMNS).collect();
        let monitor = match names.get(..2)? {
            [gpu, ..] if gpu != "gpu" => return None,
            [_, pid] if pid == "pid" => Monitor::Processes,
            [_, first] if first == "pviol" || READINGS.iter().any(|(name, ..)| name == first) => Monitor::Devices,
            _ => return None,
        };
        Some(Self { monitor, names })
    }

    fn row<'a>(&self, line: &'a str) -> Option<Row<'a>> {
        let all: SmallVec<[&str; 24]> = words(line).collect();
        let width = self.names.len();
        let is_value = |word: &&str| *word == "-" || amount(word, "").is_some();
        let fits = |words: &[&str]| match self.monitor {
            Monitor::Devices => words.len() == width && words.iter().all(is_value),
            Monitor::Processes => {
                let is_sound = |(name, word): (&String, &&str)| match name.as_str() {
                    "type" => word.split('+').all(|letter| matches!(letter, "C" | "G" | "M" | "O" | "-")),
                    "command" => true,
                    _ => is_value(word),
                };
                words.len() >= width && self.names.iter().zip(words).all(is_sound)
            }
        };
        (0..=MAX_PREFIX_WORDS.min(all.len())).filter(|skipped| fits(&all[*skipped..])).find_map(|skipped| {
            let (prefix, words) = all.split_at(skipped);
            // The date and the time come in the order in which they were asked for.
            let reversed = || stamp::parse(&prefix.iter().rev().copied().collect::<Vec<_>>().join(" "));
            let stamp = if prefix.is_empty() { None } else { Some(stamp::parse(&prefix.join(" ")).or_else(reversed)?) };
            Some(Row { stamp, gpu: words[0].parse().ok().filter(|gpu| *gpu < 4096)?, words: words.into() })
        })
    }

    fn word<'a>(&self, row: &Row<'a>, name: &str) -> Option<&'a str> {
        row.words.get(self.names.iter().position(|own| own == name)?).copied().filter(|word| *word != "-")
    }

    fn describe(&self, intake: &mut Intake) {
        intake.column("gpu", "index", None);
        for name in &self.names[1..] {
            let reading = READINGS.iter().find(|(known, ..)| known == name);
            let of_process = PROCESS_COLUMNS.iter().find(|(known, _)| known == name);
            match (self.monitor, reading, of_process) {
                (Monitor::Devices, Some((_, metric, unit, _)), _) => intake.column(name, metric.name(), Some(unit)),
                (Monitor::Processes, _, Some((_, field))) => intake.column(name, field, None),
                _ => intake.ignore(name),
            }
        }
    }
}

struct Reader {
    monitor: Monitor,
    header: Option<Header>,
    has_own_times: bool,
    has_date_lines: bool,
    date_lines: DateLines,
    date: Option<Stamp>,
    /// pmon's rows of the present round. A GPU without processes has one row without a PID.
    round: Vec<(u32, Option<ProcessRow>)>,
    moment: Option<(Option<Stamp>, Moment)>,
}

impl Reader {
    fn take(&mut self, line: Line, intake: &mut Intake) -> Result<(), LogError> {
        if let Some(header) = Header::parse(line.text) {
            if header.monitor == self.monitor && self.header.as_ref() != Some(&header) {
                header.describe(intake);
            }
            self.header = Some(header);
            return Ok(());
        }
        let header = self.header.as_ref().filter(|header| header.monitor == self.monitor);
        let Some((header, row)) = header.and_then(|header| Some((header, header.row(line.text)?))) else {
            if let Some(date) = self.date_lines.see(line.text).filter(|_| self.has_date_lines) {
                self.date = Some(date);
            } else if header.is_some()
                && !line.text.contains(char::is_alphabetic)
                && line.text.contains(char::is_numeric)
            {
                intake.skip(line.number, "it does not have the header's columns".into())?;
            }
            return Ok(());
        };
        let stamp = row.stamp.or(self.date);
        if stamp.is_none() && (self.has_own_times || self.has_date_lines) {
            return intake.skip(line.number, "it has no time".into());
        }
        // nvidia-smi ends every line, so the last number of one without an end may be cut.
        if !line.ended && self.monitor == Monitor::Devices && is_narrower_than_a_column(line.text) {
            return intake.skip(line.number, "the file ends in the middle of it".into());
        }
        let Some(moment) = intake.row(line.number, stamp)? else { return Ok(()) };
        if self.monitor == Monitor::Devices {
            let value = |(name, metric, _, factor): &(&str, Metric, &str, f64)| {
                intake.sample(*metric, amount(header.word(&row, name)?, "")? * factor)
            };
            let values: SmallVec<[_; 24]> = READINGS.iter().filter_map(value).collect();
            return intake.readings(of_index(row.gpu), moment, Kind::Readings, &values);
        }
        let number = |name| header.word(&row, name).and_then(|word| word.parse::<u32>().ok());
        let command = header.names.iter().position(|name| name == "command").map(|at| row.words[at..].join(" "));
        let process = number("pid").filter(|pid| *pid != 0).map(|pid| ProcessRow {
            pid,
            name: command.filter(|command| command != "-").map(|command| program_name(&command)),
            is_graphics: header.word(&row, "type") == Some("G"),
            memory_mib: number("fb"),
            sm_percent: number("sm").filter(|percent| *percent <= 100).map(|percent| percent as u8),
            user: None,
        });
        self.take_process(row.gpu, process, (stamp, moment), intake)
    }

    fn take_process(
        &mut self,
        gpu: u32,
        process: Option<ProcessRow>,
        time: (Option<Stamp>, Moment),
        intake: &mut Intake,
    ) -> Result<(), LogError> {
        let comes_again = |(other_gpu, other): &(u32, Option<ProcessRow>)| {
            *other_gpu == gpu && other.as_ref().zip(process.as_ref()).is_none_or(|(a, b)| a.pid == b.pid)
        };
        let last_gpu = self.round.last().map(|(gpu, _)| *gpu);
        let is_later = self.moment.is_some_and(|(stamp, _)| stamp != time.0) && last_gpu >= Some(gpu);
        if is_later
            || last_gpu > Some(gpu)
            || self.round.len() == MAX_ROWS_IN_ROUND
            || self.round.iter().any(comes_again)
        {
            self.end_round(intake)?;
        }
        self.moment.get_or_insert(time);
        self.round.push((gpu, process));
        Ok(())
    }

    fn end_round(&mut self, intake: &mut Intake) -> Result<(), LogError> {
        let Some((_, moment)) = self.moment.take() else { return Ok(()) };
        for rows in std::mem::take(&mut self.round).chunk_by(|a, b| a.0 == b.0) {
            let processes: Vec<_> = rows.iter().filter_map(|(_, process)| process.clone()).collect();
            intake.list(of_index(rows[0].0), moment, &processes)?;
        }
        Ok(())
    }
}

fn of_index(index: u32) -> GpuCells<'static> {
    GpuCells { index: Some(index), ..GpuCells::default() }
}

/// dmon's values are set to the right in columns of one width, so a last one that was cut ends too early.
fn is_narrower_than_a_column(line: &str) -> bool {
    let without_last = |text: &'_ str| text.trim_end_matches(|c: char| c != ' ').trim_end().len();
    let second_last_end = without_last(line);
    !line.ends_with(' ') && line.len() - second_last_end < second_last_end - without_last(&line[..second_last_end])
}
