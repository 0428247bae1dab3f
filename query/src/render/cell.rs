//! One value as text. Whatever came from outside is made inert here.

use gpulore_model::exported::word;
use gpulore_model::text::inert;
use gpulore_model::{Action, EventKind, FindingKind, GpuStatus, Severity, Timestamp};

use crate::number::Number;

pub(crate) const UNKNOWN: &str = "-";

pub(crate) trait Cell {
    fn cell(&self) -> String;
}

impl<T: Cell + ?Sized> Cell for &T {
    fn cell(&self) -> String {
        (**self).cell()
    }
}

impl<T: Cell> Cell for Option<T> {
    fn cell(&self) -> String {
        self.as_ref().map_or(UNKNOWN.into(), Cell::cell)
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

shown_as_in_json!(u8, u32, u64, usize, i64, Action, EventKind, FindingKind, GpuStatus, Severity);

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

/// Bars from 0 to `top`, with a dot for a step that has no sample. Past 72 steps, a bar is the highest of several.
pub(crate) fn sparkline(values: &[Option<Number>], top: f64) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    const MAX_WIDTH: usize = 72;
    let bar = |steps: &[Option<Number>]| {
        let level = |value: f64| (value / top.max(f64::MIN_POSITIVE) * 7.0).round() as usize;
        steps.iter().flatten().map(|number| number.0).reduce(f64::max).map_or('·', |value| BARS[level(value).min(7)])
    };
    values.chunks(values.len().div_ceil(MAX_WIDTH).max(1)).map(bar).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sparkline_shows_gaps_and_keeps_a_spike() {
        assert_eq!(sparkline(&[Some(0.0), Some(50.0), None, Some(100.0)].map(|step| step.map(Number)), 100.0), "▁▅·█");
        let spike: Vec<_> = (0..2000).map(|step| Some(Number(if step == 777 { 100.0 } else { 0.0 }))).collect();
        assert_eq!(sparkline(&spike, 100.0).matches('█').count(), 1);
    }

    #[test]
    fn coverage_just_short_of_all_is_not_shown_as_all() {
        assert_eq!([1.0, 0.9996, f64::NAN].map(|share| Share(Number(share)).cell()), ["100%", "99.9%", "-"]);
    }
}
