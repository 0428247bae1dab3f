//! The shapes that a GPU log comes in, a file each, and how a log's shape is told.
//!
//! Each shape counts the rows that it finds in the head of the file, and the one with the most reads it. So a job's
//! output with one table at its top and a CSV below is read as the CSV.

mod csv;
mod gpustat;
mod monitor;
mod shape;
mod table;
mod unread;

use crate::error::LogError;
use crate::intake::Intake;
use crate::options::LogOptions;
use crate::text::Text;
use shape::Shape;

const SHAPES: [&dyn Shape; 5] =
    [&table::Table, &monitor::Monitor::Devices, &monitor::Monitor::Processes, &gpustat::Gpustat, &csv::Csv];
const HEAD_BYTES: usize = if cfg!(any(test, feature = "small-buffers")) { 8 << 10 } else { 1 << 20 };
/// How far down the first row may be, below other programs' output.
const MAX_HEAD_BYTES: usize = 16 << 20;

pub fn check_options(options: &LogOptions) -> Result<(), LogError> {
    csv::named_layout(options).map(drop)
}

pub fn read(text: &mut Text, intake: &mut Intake) -> Result<(), LogError> {
    text.grow_head(HEAD_BYTES)?;
    if let Some(why) = unread::by_signature(text) {
        return Err(intake.refused(why));
    }
    let count = |text: &Text| SHAPES.map(|shape| shape.count_rows(text, intake.options));
    let mut counts = count(text);
    if counts.iter().all(|rows| *rows == 0) && !text.is_all_in_head() {
        text.grow_head(MAX_HEAD_BYTES)?;
        counts = count(text);
    }
    // A dmon log that was saved with tabs is a CSV too, and just as long. The first of equals wins.
    let Some((best, _)) = counts.iter().enumerate().rev().filter(|(_, rows)| **rows > 0).max_by_key(|(_, rows)| **rows)
    else {
        // It may be a header without rows, or rows without a header.
        return match unread::by_content(text) {
            Some(why) => Err(intake.refused(why)),
            None => SHAPES[SHAPES.len() - 1].read(text, intake),
        };
    };
    let is_the_same_rows =
        |position: usize| position == best || position == SHAPES.len() - 1 && counts[position] == counts[best];
    for (_, other) in
        SHAPES.iter().enumerate().filter(|(position, _)| !is_the_same_rows(*position) && counts[*position] > 0)
    {
        let note =
            format!("{} also holds {}, which is left out; put that in a file of its own.", intake.name, other.name());
        intake.note(note);
    }
    if intake.options.columns.is_some() && best != SHAPES.len() - 1 {
        intake.note(format!("{} is {}, so --columns was not used for it.", intake.name, SHAPES[best].name()));
    }
    SHAPES[best].read(text, intake)
}
