//! One value as text. Whatever came from outside is made inert here.

use gpulore_model::exported::word;
use gpulore_model::text::inert;
use gpulore_model::{Action, EventKind, FindingKind, GpuStatus, Severity, Timestamp};

use super::layout::Tone;
use crate::number::Number;

pub(crate) const UNKNOWN: &str = "-";

pub(crate) trait Cell {
    fn cell(&self) -> String;

    /// For a terminal that is short of room.
    fn brief(&self) -> String {
        self.cell()
    }

    fn tone(&self) -> Tone {
        Tone::Plain
    }
}

impl<T: Cell + ?Sized> Cell for &T {
    fn cell(&self) -> String {
        (**self).cell()
    }

    fn brief(&self) -> String {
        (**self).brief()
    }

    fn tone(&self) -> Tone {
        (**self).tone()
    }
}

impl<T: Cell> Cell for Option<T> {
    fn cell(&self) -> String {
        self.as_ref().map_or(UNKNOWN.into(), Cell::cell)
    }

    fn brief(&self) -> String {
        self.as_ref().map_or(UNKNOWN.into(), Cell::brief)
    }

    fn tone(&self) -> Tone {
        self.as_ref().map_or(Tone::Plain, Cell::tone)
    }
}

impl Cell for str {
    fn cell(&self) -> String {
        inert(self)
    }
}

impl Cell for String {
    fn cell(&self) -> String {
        inert(self)
    }
}

impl Cell for bool {
    fn cell(&self) -> String {
        if *self { "yes" } else { "no" }.into()
    }
}

impl Cell for Timestamp {
    fn cell(&self) -> String {
        self.to_local()
    }

    /// Without the year, which the heading has.
    fn brief(&self) -> String {
        self.to_local().split_once('-').unwrap_or_default().1.into()
    }
}

impl Cell for Severity {
    fn cell(&self) -> String {
        word(self)
    }

    fn tone(&self) -> Tone {
        match self {
            Self::Info => Tone::Plain,
            Self::Warning => Tone::Warning,
            Self::Critical => Tone::Bad,
        }
    }
}

impl Cell for GpuStatus {
    fn cell(&self) -> String {
        word(self)
    }

    fn tone(&self) -> Tone {
        match self {
            Self::Ok => Tone::Good,
            Self::Stale | Self::Lost | Self::Missing => Tone::Bad,
            _ => Tone::Aside,
        }
    }
}

/// A GPU's name.
pub(crate) struct Model<'a>(pub &'a crate::rows::GpuName);

impl Cell for Model<'_> {
    fn cell(&self) -> String {
        self.0.name.cell()
    }

    fn brief(&self) -> String {
        self.0.model().cell()
    }
}

macro_rules! shown_as_in_json {
    ($($type:ty),*) => {
        $(impl Cell for $type {
            fn cell(&self) -> String {
                word(self)
            }
        })*
    };
}

shown_as_in_json!(u8, u32, u64, usize, i64, Action, EventKind, FindingKind);

/// With as many decimals as a glance needs.
impl Cell for Number {
    fn cell(&self) -> String {
        let Self(number) = *self;
        match number.abs() {
            size if size.is_nan() => UNKNOWN.into(),
            size if size >= 100.0 || size.fract() == 0.0 => format!("{:.0}", number + 0.0),
            size if size >= 1.0 => format!("{number:.1}"),
            size if size >= 0.001 => format!("{number:.3}"),
            _ => format!("{number:.6}"),
        }
    }
}

/// A number with all of its decimals.
pub(crate) struct Exact(pub Number);

impl Cell for Exact {
    fn cell(&self) -> String {
        let Self(Number(number)) = self;
        if number.is_nan() { UNKNOWN.into() } else { number.to_string() }
    }
}

/// A share from 0 to 1, shown as a percentage.
pub(crate) struct Share(pub Number);

impl Cell for Share {
    fn cell(&self) -> String {
        match *self {
            Self(Number(share)) if share.is_nan() => UNKNOWN.into(),
            Self(Number(share)) if share < 1.0 => format!("{}%", (share * 1e3).round().min(999.0) / 10.0),
            _ => "100%".into(),
        }
    }
}

/// The parts that are known, or `None` if none is.
pub(crate) fn joined<'a>(parts: impl IntoIterator<Item = Option<&'a str>>, between: &str) -> Option<String> {
    let known: Vec<&str> = parts.into_iter().flatten().collect();
    (!known.is_empty()).then(|| known.join(between))
}

/// `0-3,6`, or `None` for no number.
pub(crate) fn ranges(numbers: &[u32]) -> Option<String> {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect(),
    });
    Some(runs.collect::<Vec<_>>().join(",")).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coverage_just_short_of_all_is_not_shown_as_all() {
        assert_eq!([1.0, 0.9996, f64::NAN].map(|share| Share(Number(share)).cell()), ["100%", "99.9%", "-"]);
    }
}
