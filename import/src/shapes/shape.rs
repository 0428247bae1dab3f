//! What a shape of log must be able to do, and what the shapes share.

use crate::error::LogError;
use crate::intake::Intake;
use crate::options::LogOptions;
use crate::stamp::Stamp;
use crate::text::{Line, Text};
use crate::timeline::OrderEvidence;

/// A log may have this much of other programs' output between two of its rows.
const MAX_BYTES_WITHOUT_A_ROW: usize = 256 << 20;

pub trait Shape: Sync {
    /// For a sentence, such as `an nvidia-smi dmon log`.
    fn name(&self) -> &'static str;

    /// How many lines of the head are rows of this shape.
    fn count_rows(&self, text: &Text, options: &LogOptions) -> usize;

    fn read(&self, text: &mut Text, intake: &mut Intake) -> Result<(), LogError>;
}

/// Hands `take` every line that is not blank.
pub fn each_line(
    text: &mut Text,
    intake: &mut Intake,
    mut take: impl FnMut(Line, &mut Intake) -> Result<(), LogError>,
) -> Result<(), LogError> {
    let mut progress = Progress::default();
    text.read(&mut |line| progress.take(line, intake, |intake| take(line, intake)))
}

/// Refuses a file in which the rows have stopped for good.
#[derive(Default)]
pub struct Progress {
    bytes_without_a_row: usize,
}

impl Progress {
    /// Calls `take` unless the line is blank.
    pub fn take(
        &mut self,
        line: Line,
        intake: &mut Intake,
        take: impl FnOnce(&mut Intake) -> Result<(), LogError>,
    ) -> Result<(), LogError> {
        let rows = intake.rows;
        if !line.text.trim_ascii().is_empty() {
            take(intake)?;
        }
        self.bytes_without_a_row = if intake.rows == rows { self.bytes_without_a_row + line.text.len() + 1 } else { 0 };
        if self.bytes_without_a_row > MAX_BYTES_WITHOUT_A_ROW {
            let why = format!("it has no row in the {} MiB before line {}", MAX_BYTES_WITHOUT_A_ROW >> 20, line.number);
            return Err(intake.refused(why));
        }
        Ok(())
    }
}

/// Counts the head's dates, and lets them settle the order of day and month.
pub fn survey_dates(dates: impl Iterator<Item = Stamp>, intake: &mut Intake) -> usize {
    let mut evidence = OrderEvidence::default();
    let count = dates.map(|date| evidence.see(date)).count();
    intake.timeline.date_order = intake.timeline.date_order.or(evidence.order());
    count
}

/// The number in a word such as `350W`. `None` for `N/A`, `ERR!` and the like.
pub fn amount(word: &str, unit: &str) -> Option<f64> {
    let word = word.trim();
    let (number, own_unit) = word.split_at_checked(word.len().checked_sub(unit.len())?)?;
    let number = Some(number.trim_end()).filter(|_| own_unit.eq_ignore_ascii_case(unit))?;
    number.parse().ok().filter(|_| number.ends_with(|c: char| c.is_ascii_digit()))
}

/// Whether a GPU has memory in use that its listed processes do not account for. In a container, nvidia-smi lists no
/// process of other namespaces, and often none at all.
pub fn leaves_memory_unlisted(used_mib: i64, processes: &[crate::spool::ProcessRow]) -> bool {
    const DRIVERS_OWN_MIB: i64 = 100;
    used_mib - processes.iter().filter_map(|process| process.memory_mib).map(i64::from).sum::<i64>() > DRIVERS_OWN_MIB
}
