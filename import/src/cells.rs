//! What one cell says.

use gpulore_model::Metric;

/// nvidia-smi's words for them, in the order of their numbers.
const RECOVERY_ACTIONS: [&str; 5] = ["None", "Reset", "Reboot", "Drain P2P", "Drain and Reset"];

/// A cell that is neither a value nor a way of saying that there is none.
pub struct Unreadable;

/// What a number in `unit` is multiplied by to be in the metric's unit, if the metric can have that unit.
pub fn scale(unit: &str, metric: Metric) -> Option<f64> {
    let own = metric.info().unit;
    Some(match (own, unit.to_lowercase().replace(' ', "").as_str()) {
        _ if unit.eq_ignore_ascii_case(own) => 1.0,
        ("percent", "%") | ("watts", "w") | ("joules", "j") | ("seconds", "s") | ("celsius", "c" | "°c" | "℃") => {
            1.0
        }
        // Older drivers, and people, write MB for MiB.
        ("MiB", "mib" | "mb") => 1.0,
        ("MiB", "gib") => 1024.0,
        ("watts", "mw") | ("joules", "mj") | ("seconds", "ms") => 1e-3,
        ("seconds", "us" | "µs") => 1e-6,
        _ => return None,
    })
}

/// A text, unless the cell is empty or one of nvidia-smi's `[N/A]`, `[Not Found]` and the like.
pub fn text(cell: &str) -> Option<&str> {
    let absent = cell.is_empty() || cell.eq_ignore_ascii_case("n/a") || cell.starts_with('[') && cell.ends_with(']');
    (!absent).then_some(cell)
}

/// A value in the metric's unit. `bare_scale` is for a number that has no unit beside it.
pub fn value(cell: &str, metric: Metric, bare_scale: f64) -> Result<Option<f64>, Unreadable> {
    if metric == Metric::RecoveryAction
        && let Some(number) = RECOVERY_ACTIONS.iter().position(|word| cell.eq_ignore_ascii_case(word))
    {
        return Ok(Some(number as f64));
    }
    if !has_digit(cell) {
        return Ok(flag(cell).filter(|_| metric.info().unit == "flag").map(f64::from));
    }
    let Some(cell) = text(cell).filter(|cell| !cell.starts_with('#')) else { return Ok(None) };
    let cell = match metric {
        Metric::PerformanceState => cell.trim_start_matches(['P', 'p']),
        Metric::ThrottleReasons if let Some(hex) = cell.strip_prefix("0x") => {
            return u64::from_str_radix(hex, 16).map(|mask| Some(mask as f64)).map_err(|_| Unreadable);
        }
        _ => cell,
    };
    let number = cell.trim_end_matches(|c: char| !c.is_ascii_digit());
    let scale = match cell[number.len()..].trim() {
        "" => bare_scale,
        unit => scale(unit, metric).ok_or(Unreadable)?,
    };
    // These are whole numbers, so 11.409 is more likely eleven thousand than eleven.
    if scale == 1.0 && ["MiB", "MHz"].contains(&metric.info().unit) && has_thousands_point(number) {
        return Err(Unreadable);
    }
    number.parse::<f64>().map(|number| Some(number * scale)).map_err(|_| Unreadable)
}

pub fn has_thousands_point(number: &str) -> bool {
    number.split_once('.').is_some_and(|(before, after)| before.len() <= 3 && after.len() == 3)
}

pub fn flag(cell: &str) -> Option<bool> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| cell.eq_ignore_ascii_case(word));
    if is_any(["active", "yes", "true"]) { Some(true) } else { is_any(["not active", "no", "false"]).then_some(false) }
}

/// An index or a PID, which a spreadsheet or a data frame may have written as `3.0`.
pub fn whole_number(cell: &str) -> Result<Option<u32>, Unreadable> {
    let is_whole = |number: &f64| f64::from(*number as u32) == *number;
    let parse = |cell: &str| cell.parse().ok().filter(is_whole).map(|number| number as u32).ok_or(Unreadable);
    text(cell).map(parse).transpose()
}

pub fn has_digit(text: &str) -> bool {
    text.chars().any(char::is_numeric)
}

/// Whether a time of day is in there, as when a second row begins in the middle of a torn one.
pub fn holds_time_of_day(text: &str) -> bool {
    let fits = |(byte, form): (&u8, &u8)| if *form == b'0' { byte.is_ascii_digit() } else { byte == form };
    text.as_bytes().windows(8).any(|part| part.iter().zip(b"00:00:00").all(fits))
}

/// How a number ends: its decimals and the length of its unit. A cut cell ends unlike those above it.
pub fn ending(cell: &str) -> Option<(usize, usize)> {
    let number = cell.trim_end_matches(|c: char| !c.is_ascii_digit());
    let fraction = number.split_once(['.', 'x']).map_or(0, |(_, digits)| digits.len());
    (!number.is_empty()).then_some((fraction, cell.len() - number.len()))
}

/// An export's text without the `'` that keeps a spreadsheet from running it.
pub fn unguarded(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| rest.starts_with(['=', '+', '-', '@', '\t', '\r', '\''])).unwrap_or(cell)
}

/// A program's name without its path, and without the arguments that some programs put in their name.
pub fn program_name(cell: &str) -> &str {
    let program = cell.split_once(" -").map_or(cell, |(program, _)| program);
    program.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(program)
}
