//! One file's lines: which are headers, which are rows, and which are neither.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use gpulore_model::text::{bounded, quoted};
use gpulore_model::time::local_zone_name;

use super::cells::{self, has_digit, holds_time_of_day};
use super::columns::{Layout, Role, role_of};
use super::daylight::Daylight;
use super::error::LogError;
use super::gpus::{GpuCells, MAX_GPUS};
use super::lines::{Line, LineError, Lines, MAX_LINE_BYTES, SEPARATORS, Splitter};
use super::report::{MAX_LISTED_ROWS, MAX_LISTED_TEXTS, SkippedRow, add_once};
use super::rounds::{Placed, Rounds};
use super::row::{self, RowError, RowTime};
use super::spool::{Content, Row};
use super::staging::Staging;

/// How far down a header or the first row may be, and how many bad rows may come before the first good one.
const MAX_LINES_BEFORE_ROWS: u64 = 1000;
/// Up to this many skipped rows never refuse a log that has a good one.
const FEW_ROWS: u64 = 10;

/// A row whose GPU is known only by its place in a round.
struct Unplaced {
    line: u64,
    time: RowTime,
    host: Option<String>,
    name: Option<String>,
    content: Content,
}

pub struct LogFile<'a> {
    staging: &'a mut Staging,
    name: String,
    layout: Option<Layout>,
    /// Why a line that looked like a header is not one.
    bad_header: Option<String>,
    /// The number and width of each row that came while no columns were known.
    above_header: Vec<(u64, usize)>,
    rounds: Rounds<Unplaced>,
    daylight: Daylight,
    /// By column name: its role, and whether it has given a value.
    column_use: BTreeMap<String, (Role, bool)>,
    /// How the last column's numbers have ended so far; `Some(None)` once they differ.
    usual_ending: Option<Option<(usize, usize)>>,
    /// The UUID last seen at each index.
    uuids: HashMap<u32, String>,
    rows: u64,
    skipped: u64,
    in_short_rounds: u64,
    first_skip: Option<String>,
}

impl<'a> LogFile<'a> {
    /// For the import's newest file name.
    pub fn new(staging: &'a mut Staging) -> Self {
        Self {
            name: staging.file_names.last().cloned().unwrap_or_default(),
            layout: None,
            bad_header: None,
            above_header: Vec::new(),
            rounds: Rounds::new(staging.gpu_count.unwrap_or(1)),
            daylight: Daylight::default(),
            column_use: BTreeMap::new(),
            usual_ending: None,
            uuids: HashMap::new(),
            rows: 0,
            skipped: 0,
            in_short_rounds: 0,
            first_skip: None,
            staging,
        }
    }

    pub fn read(mut self, input: impl Read) -> Result<(), LogError> {
        let mut lines = Lines::new(input);
        let mut splitters = SEPARATORS.map(Splitter::new);
        let mut chosen = 0;
        let mut written_lines = 0;
        while let Some(line) = lines.read().map_err(|error| self.line_error(error))? {
            if line.text.trim().is_empty() {
                continue;
            }
            written_lines += 1;
            if self.layout.is_none() {
                match self.find_start(&line, &mut splitters) {
                    Some(splitter) => chosen = splitter,
                    None if written_lines < MAX_LINES_BEFORE_ROWS => continue,
                    None => break,
                }
            }
            let separator = splitters[chosen].separator;
            self.take_line(&line, splitters[chosen].split(&line.text), separator)?;
            if self.rows == 0 && self.skipped >= MAX_LINES_BEFORE_ROWS {
                break;
            }
        }
        self.finish(written_lines)
    }

    /// Which splitter makes a header or a row of this line, if it is more than a title.
    fn find_start(&mut self, line: &Line, splitters: &mut [Splitter]) -> Option<usize> {
        for (position, splitter) in splitters.iter_mut().enumerate() {
            let cells = splitter.split(&line.text);
            if self.take_header(line, &cells) {
                for (line, _) in std::mem::take(&mut self.above_header) {
                    self.skip(line, "it comes before the header".into());
                }
                return Some(position);
            }
            if !is_row(&cells) {
                continue;
            }
            let Some(layout) = self.staging.named_columns.clone() else {
                self.above_header.push((line.number, cells.len()));
                return None;
            };
            self.adopt(layout);
            return Some(position);
        }
        None
    }

    fn take_header(&mut self, line: &Line, cells: &[&str]) -> bool {
        if holds_time_of_day(&line.text) || cells.iter().all(|cell| role_of(cell) == Role::Ignored) {
            return false;
        }
        match (Layout::new(cells), &self.staging.named_columns) {
            (Ok(layout), Some(named)) if named.columns.len() == layout.columns.len() => self.adopt(named.clone()),
            (Ok(layout), _) => self.adopt(layout),
            (Err(why), _) => {
                if cells.len() > 1 || cells.iter().any(|cell| role_of(cell).is_data()) {
                    self.bad_header = Some(format!("the header in line {} {why}", line.number));
                }
                return false;
            }
        }
        true
    }

    fn adopt(&mut self, layout: Layout) {
        if self.layout.as_ref() == Some(&layout) {
            return;
        }
        for column in layout.columns.iter().filter(|column| !column.name.is_empty()) {
            if self.column_use.len() < MAX_LISTED_TEXTS {
                self.column_use.entry(column.name.clone()).or_insert((column.role, false));
            }
        }
        if layout.has(Role::Pid) && !layout.names_gpus() {
            let note = format!("{} has no gpu_uuid column, so its processes are all taken to be on GPU 0.", self.name);
            self.staging.report.note(note);
        }
        self.layout = Some(layout);
        self.usual_ending = None;
    }

    fn take_line(&mut self, line: &Line, cells: Vec<&str>, separator: u8) -> Result<(), LogError> {
        let Some(layout) = self.layout.take() else { return Ok(()) };
        let outcome = self.take_row(&layout, line, cells.clone(), separator);
        self.layout = Some(layout);
        if let Err(why) = outcome?
            && !self.take_header(line, &cells)
            && !is_title(&line.text, &cells)
        {
            self.skip(line.number, why);
        }
        Ok(())
    }

    /// The inner error says why the line is not a row.
    fn take_row(
        &mut self,
        layout: &Layout,
        line: &Line,
        cells: Vec<&str>,
        separator: u8,
    ) -> Result<Result<(), String>, LogError> {
        let mut joined = String::new();
        let mut cells = cells;
        let parsed = row::fit(layout, &mut cells, separator, &mut joined).map_err(RowError::Torn);
        let row = match parsed.and_then(|()| row::parse(layout, &cells)) {
            Ok(row) => row,
            Err(RowError::Torn(why)) => return Ok(Err(why)),
            Err(RowError::OtherZone(time)) => {
                return Err(self.refused(format!(
                    "{time} in line {} did not exist in the zone {}, so the log is from another; set TZ to that zone",
                    line.number,
                    local_zone_name()
                )));
            }
        };
        if self.is_cut_short(layout, line, &cells) {
            return Ok(Err("the file ends in the middle of it".into()));
        }
        let remembered;
        let mut gpu = row.gpu;
        if layout.names_gpus() && !layout.is_export() {
            match (gpu.uuid, gpu.index) {
                (Some(uuid), Some(index))
                    if (index as usize) < MAX_GPUS && self.uuids.get(&index).is_none_or(|known| known != uuid) =>
                {
                    self.uuids.insert(index, bounded(uuid));
                }
                // A GPU in trouble still has its index, while its UUID reads as an error.
                (None, Some(index)) => {
                    remembered = self.uuids.get(&index).cloned();
                    gpu.uuid = remembered.as_deref();
                }
                (None, None) if gpu.bus_id.is_none() => return Ok(Err("it names no GPU".into())),
                _ => {}
            }
        }

        self.rows += 1;
        self.staging.report.rejected_samples += row.rejected_samples;
        for &source in &row.sources {
            if let Some((_, used)) = self.column_use.get_mut(&layout.columns[source].name) {
                *used = true;
            }
        }
        if layout.names_gpus() || layout.has(Role::Pid) {
            return self.keep(gpu, row.time, row.content).map(Ok);
        }
        let host = gpu.host.map(bounded);
        let name = gpu.name.map(bounded);
        let unplaced = Unplaced { line: line.number, time: row.time, host, name, content: row.content };
        let placed = self.rounds.add(row.time.at, unplaced);
        self.keep_placed(placed).map(Ok)
    }

    /// A file that stops inside its last cell has all its cells, but that one ends unlike the ones above it.
    fn is_cut_short(&mut self, layout: &Layout, line: &Line, cells: &[&str]) -> bool {
        let (Some(column), Some(cell)) = (layout.columns.last(), cells.last()) else { return false };
        if layout.is_export() || !matches!(column.role, Role::Metric { .. } | Role::ProcessMemory | Role::Time) {
            return false;
        }
        let Some(ending) = cells::ending(cell) else {
            return !line.ended && cell.is_empty() && self.usual_ending.is_some();
        };
        let usual = self.usual_ending.get_or_insert(Some(ending));
        usual.take_if(|usual| *usual != ending).is_some() && !line.ended
    }

    fn keep_placed(&mut self, placed: Vec<Placed<Unplaced>>) -> Result<(), LogError> {
        for placed in placed {
            match placed {
                Placed::At(index, row) => {
                    let host = row.host.as_deref();
                    let name = row.name.as_deref();
                    self.keep(
                        GpuCells { host, name, index: Some(index), ..GpuCells::default() },
                        row.time,
                        row.content,
                    )?;
                }
                Placed::InShortRound(row) => {
                    self.rows -= 1;
                    self.in_short_rounds += 1;
                    self.skip(row.line, "its round has fewer rows than --gpu-count, so its GPU is not known".into());
                }
            }
        }
        Ok(())
    }

    fn keep(&mut self, gpu: GpuCells, time: RowTime, content: Content) -> Result<(), LogError> {
        let file = self.staging.file_names.len() - 1;
        let gpu = self.staging.gpus.find(gpu, time.at).map_err(|why| self.refused(why))?;
        let logged = self.staging.gpus.get_mut(gpu);
        match content {
            Content::Values { .. } => logged.has_values = true,
            Content::Process(_) => _ = logged.process_files.insert(file),
        }
        let row = Row { at: time.at, file, gpu, content };
        self.daylight.add(row, time.repeated_after_ms, &mut self.staging.spool).map_err(LogError::Spool)
    }

    fn skip(&mut self, line: u64, why: String) {
        self.skipped += 1;
        self.first_skip.get_or_insert_with(|| format!("line {line}, because {why}"));
        let listed = &mut self.staging.report.skipped;
        if listed.len() < MAX_LISTED_ROWS {
            listed.push(SkippedRow { file: self.name.clone(), line, why });
        }
    }

    fn finish(mut self, written_lines: u64) -> Result<(), LogError> {
        let rest = self.rounds.finish();
        self.keep_placed(rest)?;
        if let Some(why) = self.objection(written_lines) {
            return Err(self.refused(why));
        }
        if let Some(at) = self.daylight.finish(&mut self.staging.spool).map_err(LogError::Spool)? {
            return Err(self.refused(format!(
                "{} is ambiguous: the whole log lies in the hour that the clocks of {} repeated. \
                 Set TZ to the offset that held then, such as TZ=Etc/GMT-2 for UTC+2",
                quoted(&at.to_local()),
                local_zone_name()
            )));
        }

        let report = &mut self.staging.report;
        report.rows += self.rows;
        report.skipped_rows += self.skipped;
        let metric_of = |role| if let Role::Metric { metric, .. } = role { Some(metric) } else { None };
        let fed: Vec<_> =
            self.column_use.values().filter(|(_, used)| *used).filter_map(|&(role, _)| metric_of(role)).collect();
        for (name, (role, _)) in self.column_use.into_iter().filter(|(_, (_, used))| !used) {
            if role == Role::Ignored || metric_of(role).is_some_and(|metric| fed.contains(&metric)) {
                add_once(&mut report.ignored_columns, name);
            } else if matches!(role, Role::Metric { rank: 1.., .. }) && self.rows > 0 {
                report.note(format!("The column {name} of {} has no value.", self.name));
            }
        }
        Ok(())
    }

    /// Why the file as a whole cannot be trusted.
    fn objection(&self, written_lines: u64) -> Option<String> {
        let gpu_count = self.staging.gpu_count;
        if self.layout.is_none() {
            return match (written_lines, &self.bad_header, self.above_header.first()) {
                // Under noheader, a log of no processes is empty.
                (0, ..) => self.staging.named_columns.is_none().then(|| "it is empty".into()),
                (_, Some(why), _) => Some(why.clone()),
                (.., Some((line, width))) => Some(format!(
                    "line {line} is a row, but no header names its {width} columns. Name them as they were queried, \
                     such as --columns timestamp,index,utilization.gpu,memory.used, with - for one to skip"
                )),
                _ => Some(
                    "it has neither a header nor a row with a timestamp. gpulore reads uncompressed logs of \
                     nvidia-smi --query-gpu=timestamp,... --format=csv, and its own export"
                        .into(),
                ),
            };
        }
        if self.in_short_rounds > FEW_ROWS.max(self.rows / 10) {
            return Some(format!("its rounds do not have {} rows; check --gpu-count", gpu_count.unwrap_or(1)));
        }
        if let Some(first) =
            self.first_skip.as_ref().filter(|_| self.rows == 0 || self.skipped > FEW_ROWS.max(self.rows))
        {
            let advice = if self.staging.named_columns.is_some() { "; check --columns" } else { "" };
            let share = if self.rows == 0 { "none of its rows can" } else { "most of its rows cannot" };
            return Some(format!("{share} be read, starting with {first}{advice}"));
        }
        let burst = self.rounds.burst_size().filter(|_| gpu_count != Some(1))?;
        Some(format!(
            "its rows come in bursts of about {burst}, and no index, uuid or pci.bus_id column says which GPU each is of. \
             Say how many rows make a round, such as --gpu-count {burst}, or --gpu-count 1 if all are of one GPU"
        ))
    }

    fn refused(&self, why: String) -> LogError {
        LogError::Refused { file: self.name.clone(), why }
    }

    fn line_error(&self, error: LineError) -> LogError {
        match error {
            LineError::Read(cause) => LogError::Read { file: self.name.clone(), cause },
            LineError::TooLong { number } => {
                self.refused(format!("line {number} is longer than {MAX_LINE_BYTES} bytes, so this is not a CSV log"))
            }
        }
    }
}

/// Whether cells of unknown columns look like a row: a time, and more than a label for it.
fn is_row(cells: &[&str]) -> bool {
    let is_time = |cell: &&str| !matches!(row::parse_time(cell), Err(RowError::Torn(_)));
    let time = cells.iter().position(is_time).filter(|_| cells.len() > 1);
    time.is_some_and(|time| time == 0 || cells.iter().filter(|cell| has_digit(cell)).count() > 1)
}

/// Whether a line that is no row was never meant as one: a title, a comment or one of nvidia-smi's messages.
fn is_title(line: &str, cells: &[&str]) -> bool {
    let is_word = |word: &str| word.chars().count() >= 3 && !["MiB", "MHz"].contains(&word);
    let single = cells.iter().filter(|cell| !cell.trim().is_empty()).count() == 1;
    !has_digit(line) || line.starts_with('#') || single && line.split(|c: char| !c.is_alphabetic()).any(is_word)
}
