//! `gpustat` in a loop: a line with the host, the date and the driver, and then one for each GPU.
//!
//! It names a process's user, and its program and PID only when asked to. Without a PID, all that one user runs on a
//! GPU is one process.

use gpulore_model::Metric;
use gpulore_model::text::bounded;

use super::shape::{Shape, amount, each_line, leaves_memory_unlisted, survey_dates};
use crate::error::LogError;
use crate::gpus::GpuCells;
use crate::intake::Intake;
use crate::options::LogOptions;
use crate::processes::MAX_ROWS_IN_ROUND;
use crate::spool::{Kind, ProcessRow, program_name};
use crate::stamp::{self, Stamp};
use crate::text::{Line, Text};

pub struct Gpustat;

impl Shape for Gpustat {
    fn name(&self) -> &'static str {
        "a gpustat log"
    }

    fn count_rows(&self, text: &Text, _: &LogOptions) -> usize {
        text.head().filter(|line| Row::parse(line.text).is_some()).count()
    }

    fn read(&self, text: &mut Text, intake: &mut Intake) -> Result<(), LogError> {
        intake.set_format("gpustat", self.name());
        let dates = text.head().filter_map(|line| Some(Header::parse(line.text)?.date));
        let mut reader = Reader { has_dates: survey_dates(dates, intake) > 0, ..Reader::default() };
        each_line(text, intake, |line, intake| reader.take(line, intake))?;
        for metric in reader.metrics {
            intake.column(metric.name(), metric.name(), Some(metric.info().unit));
        }
        Ok(())
    }
}

struct Header {
    host: Option<String>,
    date: Stamp,
    driver: Option<String>,
}

impl Header {
    /// `node1  Sun Mar  1 10:00:00 2026  550.54.15`, or under `--no-header` the line of a `date`.
    fn parse(line: &str) -> Option<Self> {
        let line = line.trim();
        if let Some(date @ Stamp::Dated(..)) = stamp::parse(line) {
            return Some(Self { host: None, date, driver: None });
        }
        let (host, rest) = line.split_once(char::is_whitespace)?;
        let is_version =
            |word: &str| word.contains('.') && word.starts_with(|c: char| c.is_ascii_digit()) && !word.contains(':');
        let (date, driver) = rest.rsplit_once(' ').filter(|(_, last)| is_version(last)).unwrap_or((rest, ""));
        match stamp::parse(date.trim()) {
            Some(date @ Stamp::Dated(..)) if host.ends_with(char::is_alphanumeric) => {
                Some(Self { host: Some(bounded(host)), date, driver: (!driver.is_empty()).then(|| bounded(driver)) })
            }
            _ => stamp::of_line(line).map(|date| Self { host: None, date, driver: None }),
        }
    }
}

struct Row<'a> {
    index: u32,
    name: &'a str,
    values: Vec<(Metric, Option<f64>)>,
    /// The text of the list, where there is one.
    processes: Option<&'a str>,
}

impl<'a> Row<'a> {
    /// `[0] GeForce RTX 3090 | 55'C,  30 %,  95 % (E:  0 %  D:  0 %),  250 / 350 W | 7000 / 24576 MB | alice(6990M)`
    fn parse(line: &'a str) -> Option<Self> {
        let (index, rest) = line.trim_start().strip_prefix('[')?.split_once(']')?;
        let mut cells = rest.splitn(4, '|').map(str::trim);
        let name = cells.next()?;
        let state = cells.next()?;
        let (used, total) = cells.next()?.strip_suffix("MB")?.split_once('/')?;
        let mut values = vec![(Metric::MemoryUsed, amount(used, "")), (Metric::MemoryTotal, amount(total, ""))];
        let mut percentages = Vec::new();
        for part in state.split([',', '(', ')']).map(str::trim) {
            if let Some((encoder, decoder)) =
                part.strip_prefix("E:").map(|both| both.split_once("D:").unwrap_or((both, "")))
            {
                values.extend([
                    (Metric::EncoderUtilization, amount(encoder, "%")),
                    (Metric::DecoderUtilization, amount(decoder, "%")),
                ]);
            } else if let Some(decoder) = part.strip_prefix("D:") {
                values.push((Metric::DecoderUtilization, amount(decoder, "%")));
            } else if let Some(celsius) = part.strip_suffix('C') {
                values.push((Metric::Temperature, amount(celsius.trim_end_matches(|c: char| !c.is_ascii_digit()), "")));
            } else if let Some(watts) = part.strip_suffix('W') {
                let (draw, limit) = watts.split_once('/').unwrap_or((watts, ""));
                values.extend([(Metric::PowerDraw, amount(draw, "")), (Metric::PowerLimit, amount(limit, ""))]);
            } else if part.ends_with('%') {
                percentages.push(amount(part, "%"));
            }
        }
        // The fan comes before the utilization, if it was asked for.
        values.extend([Metric::GpuUtilization, Metric::FanSpeed].into_iter().zip(percentages.into_iter().rev()));
        Some(Self { index: index.trim().parse().ok()?, name, values, processes: cells.next() })
    }
}

/// `alice(2990M) bob:python/4242(500M)`. `None` where any of it cannot be read, as in `(Not Supported)`.
fn processes(list: &str) -> Option<Vec<ProcessRow>> {
    let mut processes: Vec<ProcessRow> = Vec::new();
    for entry in list.split_inclusive("M)").map(str::trim).take(MAX_ROWS_IN_ROUND) {
        let (who, memory) = entry.strip_suffix("M)")?.rsplit_once('(')?;
        let with_pid = who.rsplit_once('/').and_then(|(who, pid)| Some((who, pid.parse().ok()?)));
        let (who, pid) = with_pid.unwrap_or((who, 0));
        let (user, name) = who.split_once(':').map_or((who, None), |(user, name)| (user, Some(name)));
        let is_known = |text: &&str| !matches!(*text, "" | "?" | "--");
        let row = ProcessRow {
            pid,
            user: Some(user).filter(is_known).map(bounded),
            name: name.filter(is_known).map(program_name),
            memory_mib: memory.parse().ok(),
            ..ProcessRow::default()
        };
        match processes
            .iter_mut()
            .find(|known| (known.pid, &known.user, &known.name) == (row.pid, &row.user, &row.name))
        {
            Some(known) => known.memory_mib = known.memory_mib.zip(row.memory_mib).map(|(a, b)| a.saturating_add(b)),
            None => processes.push(row),
        }
    }
    Some(processes)
}

#[derive(Default)]
struct Reader {
    has_dates: bool,
    header: Option<Header>,
    last_index: Option<u32>,
    /// Those that have had a value.
    metrics: std::collections::BTreeSet<Metric>,
    has_noted_pids: bool,
}

impl Reader {
    fn take(&mut self, line: Line, intake: &mut Intake) -> Result<(), LogError> {
        let Some(row) = Row::parse(line.text) else {
            if let Some(header) = Header::parse(line.text) {
                self.header = Some(header);
                self.last_index = None;
            } else if line.text.starts_with('[') && line.text.contains("C, ") {
                intake.skip(line.number, "it is cut short".into())?;
            }
            return Ok(());
        };
        if self.last_index.replace(row.index).is_some_and(|last| last >= row.index) {
            self.header = None;
        }
        if self.has_dates && self.header.is_none() {
            return intake.skip(line.number, "its block has no date above it".into());
        }
        let header = self.header.as_ref();
        let Some(moment) = intake.row(line.number, header.map(|header| header.date))? else { return Ok(()) };
        let gpu = GpuCells {
            host: header.and_then(|header| header.host.as_deref()),
            driver: header.and_then(|header| header.driver.as_deref()),
            index: Some(row.index),
            name: Some(row.name).filter(|name| !name.is_empty()),
            ..GpuCells::default()
        };
        let mut values: Vec<_> =
            row.values.iter().filter_map(|(metric, value)| intake.sample(*metric, (*value)?)).collect();
        values.sort_unstable();
        values.dedup_by_key(|(metric, _)| *metric);
        self.metrics.extend(values.iter().map(|(metric, _)| *metric));
        let processes = row.processes.and_then(processes);
        let used = values.iter().find(|(metric, _)| *metric == Metric::MemoryUsed);
        if let Some(((_, used_mib), processes)) = used.zip(processes.as_ref()) {
            values.push((Metric::ProcessListPartial, leaves_memory_unlisted(*used_mib, processes).into()));
        }
        intake.readings(gpu, moment, Kind::Readings, &values)?;
        let Some(processes) = processes else { return Ok(()) };
        if !self.has_noted_pids && processes.iter().any(|process| process.pid == 0) {
            self.has_noted_pids = true;
            let name = &intake.name;
            intake.note(format!(
                "{name} has no PIDs (gpustat -p adds them), so a user's processes on a GPU are one, with PID 0."
            ));
        }
        intake.list(gpu, moment, &processes)
    }
}
