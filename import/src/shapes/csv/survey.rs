//! A first look at a CSV, which gathers what each column's values are like.

use gpulore_model::time::DAY_MS;

use super::cells::{self, Mark, Written};
use super::guess::Unheaded;
use super::layout::{Column, Layout, NAMING};
use super::names::Role;
use super::times::advice_on_times;
use super::walk::{Item, Walker};
use crate::options::LogOptions;
use crate::stamp::{self, Clock, Stamp, Zone};
use crate::text::{Line, Text};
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
    /// How many were like `0:00:05`, which may be a time of day too.
    pub durations: u64,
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
        let may_be_time = column.role == Role::AnyTime
            || column.role == Role::Ignored && self.cells <= self.stamps + self.dates + self.times_of_day + 3;
        self.durations += u64::from(column.role == Role::AnyTime && stamp::duration_ms(cell).is_some());
        if may_be_time && let Some(stamp) = stamp::parse(cell).filter(|stamp| !is_only_a_count(*stamp, cell, column)) {
            date_order.see(stamp);
            self.see_time(match stamp {
                Stamp::Unix { at, .. } => at.0,
                Stamp::Dated(date, clock) => {
                    date.parts.iter().map(|part| i64::from(*part) * DAY_MS).sum::<i64>() + clock.ms_of_day
                }
                Stamp::TimeOfDay(clock) => clock.ms_of_day,
                Stamp::Elapsed { ms, .. } => ms,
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
            match cells::reading(cell) {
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

/// Ten digits are a Unix time in seconds, but under `time_us` they are half an hour.
fn is_only_a_count(stamp: Stamp, cell: &str, column: &Column) -> bool {
    let digits_of_unix_time = match column.words.unit() {
        Some("ms") => 13,
        Some("us") => 16,
        Some("ns") => 19,
        _ => 0,
    };
    matches!(stamp, Stamp::Unix { .. }) && cell.len() < digits_of_unix_time
}

/// What was seen under one header.
#[derive(Default)]
pub struct Rows {
    pub columns: Vec<Seen>,
    pub count: u64,
    pub continuations: u64,
    /// The last two bus ids of the rows with the first row's index, and whether they have come back to the older one.
    first_index: Option<String>,
    addresses: [String; 2],
    pub has_an_index_of_two_gpus: bool,
}

impl Rows {
    fn see_addresses(&mut self, layout: &Layout, cells: &[&str]) {
        let index = layout.position(Role::Index).or(layout.position(Role::AnyGpu));
        let Some((index, address)) = index.zip(layout.position(Role::BusId).and_then(|at| cells::text(cells[at])))
        else {
            return;
        };
        if self.first_index.get_or_insert_with(|| cells[index].into()) == cells[index] && self.addresses[0] != address {
            self.has_an_index_of_two_gpus |= self.addresses[1] == address;
            self.addresses = [address.into(), std::mem::take(&mut self.addresses[0])];
        }
    }
}

pub struct Survey {
    pub walker: Walker,
    /// In the order of the walker's layouts.
    pub rows: Vec<Rows>,
    pub date_order: OrderEvidence,
    named: Option<Layout>,
    has_text: bool,
    has_dates: bool,
    bad_header: Option<String>,
    unheaded: Unheaded,
    has_unheaded: bool,
    /// How many cells the last line above the first row without a header has.
    width_above: usize,
}

impl Survey {
    pub fn new(named: Option<Layout>) -> Self {
        Self {
            walker: Walker::new(named.clone()),
            named,
            rows: Vec::new(),
            date_order: OrderEvidence::default(),
            has_text: false,
            has_dates: false,
            bad_header: None,
            unheaded: Unheaded::default(),
            has_unheaded: false,
            width_above: 0,
        }
    }

    pub fn of_head(text: &Text, named: Option<Layout>) -> Self {
        let mut survey = Self::new(named);
        text.head().for_each(|line| survey.see(line));
        survey
    }

    pub fn see(&mut self, line: Line) {
        if line.text.trim().is_empty() {
            return;
        }
        self.has_text = true;
        let mut is_text = false;
        self.walker.walk(line, |layout, item| match (layout, item) {
            (Some((position, layout)), Item::Row { cells, continues }) => {
                self.rows.resize_with(self.rows.len().max(position + 1), Rows::default);
                let rows = &mut self.rows[position];
                rows.columns.resize_with(cells.len(), Seen::default);
                // The reader will skip it, so it must not decide a unit.
                let lacks_its_time = |(seen, cell): (&Seen, &&str)| {
                    seen.stamps > 1
                        && seen.stamps == seen.cells
                        && cell.starts_with(char::is_alphabetic)
                        && !cell.contains(char::is_numeric)
                };
                if rows.columns.first().zip(cells.first()).is_some_and(lacks_its_time) {
                    return;
                }
                rows.count += 1;
                rows.continuations += u64::from(continues);
                for ((seen, cell), column) in rows.columns.iter_mut().zip(cells).zip(&layout.columns) {
                    seen.see(cell, column, &mut self.date_order);
                }
                rows.see_addresses(layout, cells);
            }
            (_, Item::Date(date)) => {
                self.has_dates = true;
                self.date_order.see(date);
            }
            (_, Item::BadHeader(why)) => {
                is_text = true;
                self.bad_header.get_or_insert(why);
            }
            (_, Item::Unheaded(cells)) => {
                self.has_unheaded = true;
                self.unheaded.add(cells);
            }
            _ => is_text = true,
        });
        if is_text && !self.has_unheaded {
            let separator = char::from(self.walker.separator);
            self.width_above = line.text.trim_end_matches([' ', separator]).split(separator).count();
        }
    }

    /// For rows without a header whose cells tell their columns: the layout, and the flag that would give it.
    pub fn guessed_layout(&self) -> Option<(Layout, String)> {
        let guess = self.unheaded.guess().filter(|_| self.walker.layouts.is_empty() && self.named.is_none())?;
        // Under a header that is not understood, the units need not be a GPU's.
        let headings = guess.headings().filter(|_| guess.width() == 1 || self.width_above != guess.width())?;
        let layout = Layout::new(&headings.iter().map(String::as_str).collect::<Vec<_>>(), true).ok()?;
        Some((layout, guess.flag()))
    }

    /// Why there is nothing to read, or not as the user says.
    pub fn objection(&self, options: &LogOptions) -> Option<String> {
        let layouts = || self.walker.layouts.iter().map(|known| &known.layout);
        // One import may have a list of processes with a header, beside readings without one.
        if let Some(named) = self.named.as_ref().filter(|named| !layouts().any(|layout| layout == *named))
            && let Some(own) = layouts().find(|layout| layout.lists_processes == named.lists_processes)
        {
            return Some(format!(
                "it is a CSV whose header has {} columns, but --columns names {}. Name each of them, with - for one to \
                 skip, or leave --columns out",
                own.columns.len(),
                named.columns.len()
            ));
        }
        if !self.rows.is_empty() || !self.walker.layouts.is_empty() && self.bad_header.is_none() {
            return None;
        }
        match (&self.bad_header, self.unheaded.guess()) {
            // Under noheader, a log of no processes is empty.
            _ if !self.has_text => self.named.is_none().then(|| "it is empty".into()),
            (Some(why), _) => Some(format!("it is a CSV, and {why}")),
            (_, Some(guess)) => Some(format!(
                "it is a CSV, but no header that gpulore knows names its {} columns. Give {}, with each ? replaced by \
                 what was queried: {NAMING}{}",
                guess.width(),
                guess.flag(),
                if guess.has_times() || self.has_dates { "" } else { advice_on_times(options) }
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
            let has_open_unit = column.unit.is_none() || !column.is_exact && seen.highest <= 1.0;
            column.role.metric().is_some()
                && (has_open_unit && seen.unit.is_empty() || seen.highest_ambiguous.is_some())
        };
        let mut layouts = self.walker.layouts.iter().zip(&self.rows);
        self.date_order.is_needed()
            || layouts.any(|(known, rows)| known.layout.columns.iter().zip(&rows.columns).any(is_open))
    }
}
