//! Says what each line of a CSV is: a header, a row with its cells, a date, or something else.
//!
//! A line is split by itself, so that a stray quote in a name cannot swallow the rows after it.

use csv_core::ReadFieldResult;
use smallvec::SmallVec;

use super::guess;
use super::layout::{Column, Layout};
use super::names::{self, Role, Words};
use super::row::{self, Row};
use crate::stamp::{self, DateLines, Stamp};
use crate::text::Line;

/// What `nvidia-smi` writes, and what a spreadsheet or a script may write instead.
const SEPARATORS: [u8; 4] = *b",;\t|";
/// Different headers in one file.
const MAX_LAYOUTS: usize = 64;

pub type Cells<'a> = SmallVec<[&'a str; 32]>;

pub enum Item<'a> {
    Header,
    /// A line with a time alone, which may be that of the rows below it.
    Date(Stamp),
    /// As many trimmed cells as there are columns. `continues` says that it took its time from the line above.
    Row {
        cells: &'a [&'a str],
        continues: bool,
    },
    /// It was meant as a row.
    Torn(String),
    /// A row for which no columns are known.
    Unheaded(&'a [&'a str]),
    /// A line that was meant as a header, and why it is none.
    BadHeader(String),
    /// A title, a comment or another program's output.
    Other,
}

/// A layout under the header that it was made from.
#[derive(Clone)]
pub struct Known {
    pub header: String,
    pub layout: Layout,
    /// Whether rows often lack their first cell, the time, as when a script puts one time before several GPUs' lines.
    pub has_continuations: bool,
}

/// Parses the lines that are plainly rows under one header, without regard to the lines around them.
pub struct PlainRows {
    position: usize,
    layout: Layout,
    separator: u8,
}

impl PlainRows {
    /// True only where [`Walker::walk`] would find a row with the same cells. `row` must be a new one.
    pub fn parse<'a>(&self, text: &'a str, row: &mut Row<'a>) -> bool {
        let mut cells = Cells::new();
        let is_row = split_unquoted(text, self.separator, &mut cells)
            && cells.len() == self.layout.columns.len()
            && cells.iter().skip(1).any(looks_like_a_value)
            && !is_a_summary(&cells, &self.layout)
            && (self.layout.has_times() || !text.contains(':') && stamp::of_line(text).is_none());
        cells.iter_mut().for_each(|cell| *cell = cell.trim_ascii());
        is_row && row::parse_into(&self.layout, &cells, row).is_ok()
    }
}

pub struct Walker {
    named: Option<Layout>,
    pub layouts: Vec<Known>,
    /// Whether `layouts` have been settled, so that any further one is too late for that.
    is_settled: bool,
    current: Option<usize>,
    pub separator: u8,
    last_time: String,
    date_lines: DateLines,
    /// Whether the last line was a header, so that this one may hold its units.
    is_below_header: bool,
    /// The line of a header that has taken the current one's place, and names no reading.
    unknown_header: Option<u64>,
    csv: Vec<csv_core::Reader>,
}

impl Walker {
    pub fn new(named: Option<Layout>) -> Self {
        Self { is_settled: false, ..Self::with_layouts(named, Vec::new()) }
    }

    pub fn with_layouts(named: Option<Layout>, layouts: Vec<Known>) -> Self {
        Self {
            named,
            layouts,
            is_settled: true,
            current: None,
            separator: b',',
            last_time: String::new(),
            date_lines: DateLines::default(),
            is_below_header: false,
            unknown_header: None,
            csv: Vec::new(),
        }
    }

    /// Calls `visit` with the position and layout that hold for the line, and what the line is.
    pub fn walk<T>(&mut self, line: Line, visit: impl FnOnce(Option<(usize, &Layout)>, Item) -> T) -> T {
        if self.current.is_none() {
            self.choose_separator(line.text);
        }
        let mut unquoted = Vec::new();
        let mut joined = String::new();
        let mut time_above = String::new();
        let mut cells = self.split(line.text, self.separator, &mut unquoted);
        let has_values = cells.iter().skip(1).any(looks_like_a_value);
        let header = if has_values { None } else { self.header(line, &cells) };
        let is_below_header = std::mem::replace(&mut self.is_below_header, matches!(header, Some(Item::Header)));
        if self.is_below_header {
            self.unknown_header = None;
        } else if !is_below_header && self.layout().is_some_and(|(_, layout)| are_headings(&cells, layout)) {
            self.unknown_header = Some(line.number);
        }
        if let Some(item) = header {
            return visit(self.layout(), item);
        }
        let has_values = has_values || cells.first().is_some_and(looks_like_a_value);
        let expected = self.layout().map(|(_, layout)| layout).or(self.named.as_ref());
        let is_a_dated_row =
            expected.is_some_and(|layout| layout.has_times() && (self.current.is_some() || cells.len() > 1));
        if !is_a_dated_row && let Some(date) = self.date_lines.see(line.text) {
            return visit(self.layout(), Item::Date(date));
        }
        if self.current.is_none() && has_values && self.named.is_some() && is_row(&cells) {
            self.adopt(String::new(), self.named.clone());
        }
        let Some(current) = self.current else {
            let is_row = is_row(&cells) && (cells.len() > 1 || guess::has_nvidia_smis_unit(line.text.trim()));
            return visit(None, if is_row { Item::Unheaded(&cells) } else { Item::Other });
        };
        let Known { layout, has_continuations, .. } = &self.layouts[current];
        let found = Some((current, layout));
        if !has_values && !line.text.contains("N/A") {
            return visit(found, Item::Other);
        }
        let starts_with_time = matches!(layout.columns[0].role, Role::AnyTime | Role::Stamp | Role::TimeOfDay);
        let may_continue = starts_with_time && (*has_continuations || !self.is_settled);
        let continues = may_continue
            && cells.len() + 1 == layout.columns.len()
            && !self.last_time.is_empty()
            && stamp::parse(cells[0].trim()).is_none();
        if continues {
            time_above.clone_from(&self.last_time);
            cells.insert(0, &time_above);
        }
        if let Err(why) = fit(layout, &mut cells, self.separator, &mut joined) {
            return visit(found, if is_foreign(line, &cells, layout) { Item::Other } else { Item::Torn(why) });
        }
        if is_a_summary(&cells, layout) {
            return visit(found, Item::Torn("it sums up other rows".into()));
        }
        if let Some(header) = self.unknown_header {
            return visit(
                found,
                Item::Torn(format!("the header in line {header} names no reading that gpulore knows")),
            );
        }
        let result = visit(found, Item::Row { cells: &cells, continues });
        if may_continue && !continues {
            self.last_time = cells[0].to_owned();
        }
        result
    }

    /// For the header that holds now, unless its rows take their times from each other.
    pub fn plain_rows(&self) -> Option<PlainRows> {
        let position = self.current.filter(|current| self.is_settled && !self.layouts[*current].has_continuations)?;
        Some(PlainRows { position, layout: self.layouts[position].layout.clone(), separator: self.separator })
    }

    /// The position and layout of `plain`'s header, if that still holds.
    pub fn layout_of(&self, plain: &PlainRows) -> Option<(usize, &Layout)> {
        let is_settled = !self.is_below_header && self.unknown_header.is_none() && self.separator == plain.separator;
        self.layout().filter(|(position, _)| *position == plain.position && is_settled)
    }

    fn layout(&self) -> Option<(usize, &Layout)> {
        self.current.map(|current| (current, &self.layouts[current].layout))
    }

    /// The one that gives the named columns, or else the most cells.
    fn choose_separator(&mut self, text: &str) {
        let wanted = self.named.as_ref().map(|named| named.columns.len());
        let mut score = |separator| {
            let count = if text.contains(char::from(separator)) {
                self.split(text, separator, &mut Vec::new()).len()
            } else {
                1
            };
            // A comma may also be the decimal mark, so another separator wins a tie.
            (Some(count) == wanted, count, (separator == b',') == (count == 1))
        };
        self.separator = SEPARATORS.into_iter().max_by_key(|separator| score(*separator)).unwrap_or(b',');
    }

    fn split<'a>(&mut self, text: &'a str, separator: u8, unquoted: &'a mut Vec<u8>) -> Cells<'a> {
        let mut cells = Cells::new();
        if split_unquoted(text, separator, &mut cells) { cells } else { self.split_quoted(text, separator, unquoted) }
    }

    fn split_quoted<'a>(&mut self, text: &str, separator: u8, unquoted: &'a mut Vec<u8>) -> Cells<'a> {
        if self.csv.is_empty() {
            self.csv = SEPARATORS.map(|separator| csv_core::ReaderBuilder::new().delimiter(separator).build()).into();
        }
        let reader = &mut self.csv[SEPARATORS.iter().position(|own| *own == separator).unwrap_or(0)];
        reader.reset();
        unquoted.resize(text.len() + 1, 0);
        let mut input = text.as_bytes();
        let mut ends = vec![0];
        let mut written = 0;
        loop {
            let (result, read, wrote) = reader.read_field(input, &mut unquoted[written..]);
            input = &input[read..];
            written += wrote;
            match result {
                ReadFieldResult::Field { .. } => ends.push(written),
                ReadFieldResult::InputEmpty => {}
                ReadFieldResult::End | ReadFieldResult::OutputFull => break,
            }
        }
        ends.windows(2).map(|cell| str::from_utf8(&unquoted[cell[0]..cell[1]]).unwrap_or_default()).collect()
    }

    fn header(&mut self, line: Line, cells: &[&str]) -> Option<Item<'static>> {
        let mut headings: Vec<&str> = cells.iter().map(|cell| cell.trim()).collect();
        // A script that puts the time before each of nvidia-smi's lines puts it before the header too.
        let time = headings.first().copied().filter(|first| headings.len() > 1 && stamp::parse(first).is_some());
        if time.is_some() {
            headings[0] = "timestamp";
        }
        let header = headings.join("\n").trim_end().to_owned();
        if let Some(known) = self.layouts.iter().position(|known| known.header == header && !header.is_empty()) {
            self.current = Some(known);
        } else {
            let role = |heading: &&str| {
                names::listed_role(names::name_and_unit(heading).0).unwrap_or_else(|| Words::of(heading).role())
            };
            let width = header.lines().count();
            let known_names = headings.iter().take(2048).filter(|heading| role(heading) != Role::Ignored).count();
            let is_named = self.named.as_ref().is_some_and(|named| named.columns.len() == width && width > 1);
            // Among the rows, a few words that happen to be known are more likely a title.
            let is_title = width == 1 && self.current.is_some() && !header.contains('.');
            let is_in_a_frame = line.text.trim_start().starts_with('|');
            if known_names == usize::from(time.is_some()) && (!is_named || time.is_some())
                || is_title
                || is_in_a_frame
                || headings[0].starts_with(|c: char| c.is_ascii_digit())
            {
                return None;
            }
            let layout = match (Layout::new(&headings, false), &self.named) {
                (_, Some(named)) if named.columns.len() == width => named.clone(),
                (Ok(layout), _) => layout,
                (Err(why), _) if width > 1 && time.is_none() => {
                    return Some(Item::BadHeader(format!("the header in line {} {why}", line.number)));
                }
                _ => return None,
            };
            self.adopt(header, Some(layout));
        }
        self.last_time = time.unwrap_or_default().into();
        Some(Item::Header)
    }

    fn adopt(&mut self, header: String, layout: Option<Layout>) {
        self.current = self.layouts.iter().position(|known| known.header == header);
        if let Some(layout) = layout.filter(|_| self.current.is_none() && self.layouts.len() < MAX_LAYOUTS) {
            self.current = Some(self.layouts.len());
            self.layouts.push(Known { header, layout, has_continuations: false });
        }
    }
}

/// False if the line has a quote.
fn split_unquoted<'a>(text: &'a str, separator: u8, cells: &mut Cells<'a>) -> bool {
    let mut start = 0;
    for (at, byte) in text.bytes().enumerate() {
        if byte == separator {
            cells.push(&text[start..at]);
            start = at + 1;
        } else if byte == b'"' {
            return false;
        }
    }
    cells.push(&text[start..]);
    true
}

fn looks_like_a_value(cell: &&str) -> bool {
    cell.trim_ascii_start().bytes().next().is_some_and(|byte| byte.is_ascii_digit() || byte == b'-' || byte == b'[')
}

/// Whether cells of unknown columns look like a row: mostly numbers and times.
fn is_row(cells: &[&str]) -> bool {
    let is_value = |cell: &&&str| {
        let cell = cell.trim();
        super::cells::written(cell).is_some_and(|written| written.unit.len() <= 4) || stamp::parse(cell).is_some()
    };
    let values = cells.iter().filter(is_value).count();
    values >= cells.len().min(2) && 3 * values >= cells.len()
}

/// A spreadsheet's or a script's last row, whose figures are no readings.
fn is_a_summary(cells: &[&str], layout: &Layout) -> bool {
    const LABELS: [&str; 8] = ["total", "sum", "average", "avg", "mean", "max", "min", "peak"];
    let label = cells[0].trim_ascii().trim_end_matches(':');
    label.len() <= 7
        && LABELS.iter().any(|known| label.eq_ignore_ascii_case(known))
        && !matches!(layout.columns[0].role, Role::Host | Role::User)
}

/// Whether a line among the rows is a header of as many columns, and not a message or a row of missing values.
fn are_headings(cells: &[&str], layout: &Layout) -> bool {
    let is_heading = |(position, cell): (usize, &&str)| {
        let cell = cell.trim();
        let words = || cell.split(' ');
        cell.starts_with(|c: char| c.is_alphabetic() || c == '%')
            && !cell.contains([':', '=', '!'])
            && !cell.ends_with('.')
            && words().count() <= 4
            && super::cells::text(cell).is_some()
            && !cells[..position].iter().any(|other| other.trim() == cell)
    };
    let is_a_sentence = cells.len() == 2 && cells[1].starts_with(' ') && cells[1].trim().contains(' ');
    let is_a_name = |(column, cell): (&Column, &&str)| column.role == Role::Uuid && cell.trim().starts_with("GPU-");
    cells.len() > 1
        && cells.len() == layout.columns.len()
        && cells.iter().enumerate().all(is_heading)
        && !is_a_sentence
        && !layout.columns.iter().zip(cells).any(is_a_name)
        && stamp::parse(cells[0].trim()).is_none()
}

/// Whether a line that does not fit was never meant as a row: it is a comment, or begins with words as no row does.
fn is_foreign(line: Line, cells: &[&str], layout: &Layout) -> bool {
    let first = cells.first().map_or("", |cell| cell.trim());
    let is_word = |word: &str| word.chars().count() >= 3 && !["MiB", "MHz"].contains(&word);
    let has_word = first.split(|c: char| !c.is_alphabetic()).any(is_word) && stamp::parse(first).is_none();
    let is_log_line = line.text.contains(" INFO") || line.text.contains(" WARN") || line.text.contains(" DEBUG");
    let is_lone_time = line.ended
        && match layout.has_times() {
            true => cells.len() == 1 && stamp::of_line(first).is_some(),
            false => stamp::parse(line.text.trim()).is_some() && (cells.len() == 1 || has_word),
        };
    let begins_with_text = layout.columns[0].role.metric().is_none()
        && !matches!(
            layout.columns[0].role,
            Role::AnyTime | Role::Stamp | Role::Date | Role::TimeOfDay | Role::Elapsed
        );
    let may_be_a_row =
        cells.len() > 1 && (is_row(cells) || begins_with_text && cells[1..].iter().any(looks_like_a_value));
    line.text.starts_with('#') || is_log_line || is_lone_time || has_word && !may_be_a_row
}

/// Makes `cells` as many as the columns, and trims them. nvidia-smi quotes nothing, so a name with commas comes in
/// pieces, which are put together in `joined`.
fn fit<'a>(layout: &Layout, cells: &mut Cells<'a>, separator: u8, joined: &'a mut String) -> Result<(), String> {
    let width = layout.columns.len();
    while cells.len() > width && cells.last().is_some_and(|cell| cell.trim().is_empty()) {
        cells.pop();
    }
    let count = cells.len();
    let misfit = || format!("it has {count} {} for {width} columns", if count == 1 { "cell" } else { "cells" });
    if count < width {
        return Err(misfit());
    }
    if count == width + 1 && separator == b',' && is_cut_at_nanoseconds(cells) {
        let fraction = cells.remove(1);
        *joined = format!("{}.{fraction}", cells[0]);
        cells[0] = joined;
    } else if count == width + 1 && has_a_time_too_many(layout, cells) {
        cells.remove(0);
    } else if count > width {
        let name = layout.position(Role::ProcessName).or(layout.position(Role::GpuName)).filter(|_| !layout.is_export);
        let name = name.ok_or_else(misfit)?;
        let pieces = &cells[name..=name + count - width];
        *joined = pieces.join(&char::from(separator).to_string());
        // A value among the pieces means that the row has a column too many, or is two torn rows.
        let is_value = |piece: &&str| piece.trim_start().starts_with(|c: char| c.is_ascii_digit());
        if !layout.lists_processes && pieces.iter().any(is_value) || holds_time_of_day(joined) {
            return Err(misfit());
        }
        cells.drain(name + 1..=name + count - width);
        cells[name] = joined;
    }
    for cell in cells {
        *cell = cell.trim_ascii();
    }
    Ok(())
}

/// A script puts its own time before nvidia-smi's, and its header names only one.
fn has_a_time_too_many(layout: &Layout, cells: &[&str]) -> bool {
    let is_a_time = |column: &Column| matches!(column.role, Role::AnyTime | Role::Stamp);
    let is_dated = |cell: &&str| holds_time_of_day(cell) && matches!(stamp::parse(cell.trim()), Some(Stamp::Dated(..)));
    matches!(&layout.columns[..], [first, second, ..] if is_a_time(first) && !is_a_time(second))
        && cells[..2].iter().all(is_dated)
}

/// `date --iso-8601=ns` puts a comma before its fraction, as in `2026-03-01T14:05:09,123456789+01:00`.
fn is_cut_at_nanoseconds(cells: &[&str]) -> bool {
    let fraction = cells[1].split_once(['+', '-']).map_or("", |(fraction, _)| fraction);
    fraction.len() == 9 && fraction.bytes().all(|byte| byte.is_ascii_digit()) && holds_time_of_day(cells[0])
}

fn holds_time_of_day(text: &str) -> bool {
    let fits = |(byte, form): (&u8, &u8)| if *form == b'0' { byte.is_ascii_digit() } else { byte == form };
    text.as_bytes().windows(8).any(|part| part.iter().zip(b"00:00:00").all(fits))
}
