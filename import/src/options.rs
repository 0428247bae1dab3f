//! What a log does not say itself, and its owner can.

use std::str::FromStr;

use gpulore_model::Timestamp;

#[derive(Clone, Debug, Default)]
pub struct LogOptions {
    /// Without it, the host that a log names, else the first file's name.
    pub host: Option<String>,
    /// The columns of a CSV, in place of its header. `-` skips one, and a unit may follow in brackets.
    pub columns: Option<Vec<String>>,
    /// How many rows make a round, in a log whose rows do not name their GPU.
    pub gpu_count: Option<u32>,
    /// When a log without dates began.
    pub start: Option<Timestamp>,
    /// The time between two rounds of a log without times.
    pub every_ms: Option<i64>,
    pub date_order: Option<DateOrder>,
}

/// How to read a date such as `01/02/2026`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
    /// As in `26/03/14`.
    YearFirst,
}

impl DateOrder {
    pub(crate) const ALL: [Self; 3] = [Self::DayFirst, Self::MonthFirst, Self::YearFirst];
}

impl FromStr for DateOrder {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "dmy" => Ok(Self::DayFirst),
            "mdy" => Ok(Self::MonthFirst),
            "ymd" => Ok(Self::YearFirst),
            _ => Err("it must be dmy, mdy or ymd"),
        }
    }
}
