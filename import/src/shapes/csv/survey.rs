//! A first look at a CSV, which gathers what each column's values are like.

use gpulore_model::time::DAY_MS;

use super::cells::{self, Mark, Written};
use super::layout::{Column, Layout};
use super::names::Role;
use super::walk::{Item, Walker};
use crate::stamp::{self, Clock, Stamp, Zone};
use crate::text::Line;
use crate::timeline::OrderEvidence;

const SAMPLE_SIZE: usize = 256;

/// What one column's cells were like. Those that say that there is no value are left out.
#[derive(Clone, Default)]
pub struct Seen {
    pub cells: u64,
    pub first: String,
    /// How many were a date with a time, a date alone, and a time of day.
    pub stamps: u64,
    pub dates: u64,
    pub times_of_day: u64,
    /// Whether its times say their zone.
    pub has_zone: bool,
    /// Whether they differ by more than one round of GPUs takes to read.
    pub spans_seconds: bool,
    first_ms: Option<i64>,
    pub numbers: u64,
    /// The first numbers.
    pub sample: Vec<(f64, Mark)>,
    /// The highest number with an ambiguous mark, and the highest other one.
    pub highest_ambiguous: Option<(f64, Mark)>,
    pub highest: f64,
    pub ambiguous_example: String,
    /// The decimal mark that a cell has shown.
    pub decimal_mark: Option<u8>,
    pub has_plain_whole_number: bool,
    pub has_fraction: bool,
    /// The unit in the first number's cell.
    pub unit: String,
    last: f64,
    /// How often a number was below, equal to and above the one before it.
    pub falls: u64,
    pub repeats: u64,
    pub rises: u64,
}

impl Seen {
    fn see(&mut self, cell: &str, column: &Column, date_order: &mut OrderEvidence) {
        if cells::text(cell).is_none() {
            return;
        }
        self.cells += 1;
        if self.cells == 1 {
            self.first = gpulore_model::text::bounded(cell);
        }
        // A column under any name may turn out to be the time.
        let may_be_time =
            column.role == Role::AnyTime || column.role == Role::Ignored && self.cells <= self.stamps + self.dates + 3;
        if may_be_time && let Some(stamp) = stamp::parse(cell) {
            date_order.see(stamp);
            self.see_time(match stamp {
                Stamp::Unix { at, .. } => at.0,
                Stamp::Dated(date, clock) => i64::from(date.day) * DAY_MS + clock.ms_of_day,
                Stamp::TimeOfDay(clock) => clock.ms_of_day,
                Stamp::Elapsed { ms } => ms,
            });
            match stamp {
                Stamp::Dated(_, Clock { resolution_ms: DAY_MS, .. }) => self.dates += 1,
                Stamp::TimeOfDay(_) => self.times_of_day += 1,
                // Under a name that is not a time's, ten digits are more likely a count of bytes.
                Stamp::Unix { .. } if column.role == Role::Ignored => {}
                _ => self.stamps += 1,
            }
            self.has_zone |=
                matches!(stamp, Stamp::Unix { .. } | Stamp::Dated(_, Clock { zone: Zone::MinutesFromUtc(_), .. }));
        } else if column.role != Role::Ignored {
            match cells::written(cell) {
                Some(written) => self.see_number(cell, written),
                None => self.cells -= u64::from(column.role.metric().is_some() && cells::is_absent(cell)),
            }
        }
    }

    fn see_time(&mut self, ms: i64) {
        self.spans_seconds |= ms.abs_diff(*self.first_ms.get_or_insert(ms)) >= 2000;
    }

    fn see_number(&mut self, cell: &str, Written { number, mark, unit }: Written) {
        self.see_time((number * 1e3) as i64);
        if self.numbers == 0 {
            self.unit = gpulore_model::text::bounded(unit);
        } else {
            self.falls += u64::from(number < self.last);
            self.repeats += u64::from(number == self.last);
            self.rises += u64::from(number > self.last);
        }
        self.numbers += 1;
        self.last = number;
        if self.sample.len() < SAMPLE_SIZE {
            self.sample.push((number, mark));
        }
        match mark {
            Mark::Ambiguous(_) => {
                if self.highest_ambiguous.is_none_or(|(highest, _)| number > highest) {
                    self.highest_ambiguous = Some((number, mark));
                    self.ambiguous_example = gpulore_model::text::bounded(cell);
                }
                return;
            }
            Mark::Decimal(mark) => self.decimal_mark = Some(mark),
            Mark::None => self.has_plain_whole_number = true,
        }
        self.has_fraction |= number.fract() != 0.0;
        self.highest = self.highest.max(number);
    }

    pub fn mostly(&self, count: u64) -> bool {
        2 * count > self.cells
    }
}

/// What was seen under one header.
#[derive(Default)]
pub struct Rows {
    pub columns: Vec<Seen>,
    pub count: u64,
    pub continuations: u64,
}

pub struct Survey {
    pub walker: Walker,
    /// In the order of the walker's layouts.
    pub rows: Vec<Rows>,
    pub date_order: OrderEvidence,
    has_named_columns: bool,
    has_text: bool,
    bad_header: Option<String>,
    /// The first row that no header came before, with a guess at its columns.
    unheaded: Option<(u64, Vec<&'static str>)>,
}

impl Survey {
    pub fn new(named: Option<Layout>) -> Self {
        Self {
            has_named_columns: named.is_some(),
            walker: Walker::new(named),
            rows: Vec::new(),
            date_order: OrderEvidence::default(),
            has_text: false,
            bad_header: None,
            unheaded: None,
        }
    }

    pub fn see(&mut self, line: Line) {
        if line.text.trim().is_empty() {
            return;
        }
        self.has_text = true;
        self.walker.walk(line, |layout, item| match (layout, item) {
            (Some((position, layout)), Item::Row { cells, continues }) => {
                self.rows.resize_with(self.rows.len().max(position + 1), Rows::default);
                let rows = &mut self.rows[position];
                rows.columns.resize_with(cells.len(), Seen::default);
                rows.count += 1;
                rows.continuations += u64::from(continues);
                for ((seen, cell), column) in rows.columns.iter_mut().zip(cells).zip(&layout.columns) {
                    seen.see(cell, column, &mut self.date_order);
                }
            }
            (_, Item::Date(date)) => self.date_order.see(date),
            (_, Item::BadHeader(why)) => _ = self.bad_header.get_or_insert(why),
            (_, Item::Unheaded(cells)) => _ = self.unheaded.get_or_insert_with(|| (line.number, guess_columns(cells))),
            _ => {}
        });
    }

    /// Why there is nothing to read.
    pub fn objection(&self) -> Option<String> {
        if !self.rows.is_empty() || !self.walker.layouts.is_empty() && self.bad_header.is_none() {
            return None;
        }
        match (&self.bad_header, &self.unheaded) {
            // Under noheader, a log of no processes is empty.
            _ if !self.has_text => (!self.has_named_columns).then(|| "it is empty".into()),
            (Some(why), _) => Some(format!("it is a CSV, and {why}")),
            (_, Some((line, guess))) => Some(format!(
                "it is a CSV whose line {line} is a row, but no header names its {} columns. Name them as they were \
                 queried, with - for one to skip. To judge by that row, perhaps --columns {}",
                guess.len(),
                guess[..guess.len().min(32)].join(",")
            )),
            _ => Some(
                "it has neither a header nor a row that gpulore knows. It reads CSV, nvidia-smi's table, dmon, pmon and \
                 gpustat; the columns of a CSV can be named with --columns"
                    .into(),
            ),
        }
    }

    /// Whether rows further down could change how these are read.
    pub fn has_open_questions(&self) -> bool {
        let is_open = |(column, seen): (&Column, &Seen)| {
            column.role.metric().is_some()
                && (column.unit.is_none() && seen.unit.is_empty() || seen.highest_ambiguous.is_some())
        };
        let mut layouts = self.walker.layouts.iter().zip(&self.rows);
        self.date_order.is_needed()
            || layouts.any(|(known, rows)| known.layout.columns.iter().zip(&rows.columns).any(is_open))
    }
}

/// By their units, in the order in which people usually query them.
fn guess_columns(cells: &[&str]) -> Vec<&'static str> {
    let mut percentages = ["utilization.gpu", "utilization.memory"].into_iter();
    let mut sizes = ["memory.used", "memory.total"].into_iter();
    let mut watts = ["power.draw", "power.limit"].into_iter();
    let mut unitless = ["utilization.gpu", "memory.used"].into_iter();
    let has_units =
        cells.iter().any(|cell| cells::written(cell.trim()).is_some_and(|written| !written.unit.is_empty()));
    let guess = |cell: &&str| match cells::written(cell.trim()).map(|written| written.unit) {
        _ if stamp::parse(cell.trim()).is_some() => Some("timestamp"),
        Some("%") => percentages.next(),
        Some("MiB") => sizes.next(),
        Some("W") => watts.next(),
        Some("") if !has_units => unitless.next(),
        _ => cell.trim().starts_with("GPU-").then_some("uuid"),
    };
    cells.iter().map(guess).map(|name| name.unwrap_or("-")).collect()
}
