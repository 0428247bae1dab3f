//! What one cell says: a number as any spreadsheet writes it, with its unit.

use gpulore_model::Metric;

/// nvidia-smi's words for them, in the order of their numbers.
const RECOVERY_ACTIONS: [&str; 5] = ["None", "Reset", "Reboot", "Drain P2P", "Drain and Reset"];
const MIB: f64 = 1_048_576.0;

/// A cell that is neither a value nor a way of saying that there is none.
pub struct Unreadable;

/// From a log's unit to a metric's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    pub factor: f64,
    offset: f64,
}

impl Scale {
    pub const fn times(factor: f64) -> Self {
        Self { factor, offset: 0.0 }
    }

    /// `None` if the metric cannot have that unit.
    pub fn of(unit: &str, metric: Metric) -> Option<Self> {
        let own = metric.info().unit;
        // Without the degree sign too, which arrives in several encodings.
        let spelt: String =
            unit.to_lowercase().chars().filter(|c| c.is_ascii_graphic() || matches!(c, 'µ' | '℃')).collect();
        Some(Self::times(match (own, spelt.as_str()) {
            _ if unit.eq_ignore_ascii_case(own) => 1.0,
            ("percent", "%") | ("watts", "w") | ("joules", "j") | ("seconds", "s") | ("celsius", "c" | "'c" | "℃") => {
                1.0
            }
            ("celsius", "f") => return Some(Self { factor: 5.0 / 9.0, offset: -160.0 / 9.0 }),
            ("percent", "fraction") => 100.0,
            // Older drivers, and people, write MB for MiB.
            ("MiB", "mib" | "mb" | "m") => 1.0,
            ("MiB", "gib" | "gb" | "g") => 1024.0,
            ("MiB", "kib" | "kb") => 1.0 / 1024.0,
            ("MiB", "bytes" | "b") => 1.0 / MIB,
            ("MHz", "ghz") => 1e3,
            ("watts", "mw") | ("joules", "mj") | ("seconds", "ms") => 1e-3,
            ("seconds", "us" | "µs") => 1e-6,
            _ => return None,
        }))
    }

    pub fn apply(self, number: f64) -> f64 {
        number * self.factor + self.offset
    }
}

/// A number as it is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Written<'a> {
    /// With an ambiguous mark taken for the decimal one.
    pub number: f64,
    pub mark: Mark,
    pub unit: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    None,
    /// The cell shows that this character is the decimal mark.
    Decimal(u8),
    /// As in `12.000`, where this character may also separate thousands.
    Ambiguous(u8),
}

/// `None` if the cell does not begin with a number.
pub fn written(cell: &str) -> Option<Written<'_>> {
    let bytes = cell.as_bytes();
    let mut digits: u64 = 0;
    let mut point = None;
    let mut end = 0;
    while let Some(&byte) = bytes.get(end).filter(|_| end < 15) {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + u64::from(byte - b'0'),
            b'.' if point.is_none() => point = Some(end),
            _ => break,
        }
        end += 1;
    }
    let unit = cell[end..].trim_ascii_start();
    let decimals = point.map(|point| end - point - 1);
    // Nearly every cell is plain digits with a point or without, and perhaps a unit.
    if end == 0 || matches!(decimals, Some(0 | 3)) || unit.bytes().any(|byte| byte.is_ascii_digit()) {
        return written_in_any_way(cell);
    }
    const POWERS: [f64; 15] = [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14];
    let mark = if point.is_some() { Mark::Decimal(b'.') } else { Mark::None };
    Some(Written { number: digits as f64 / POWERS[decimals.unwrap_or(0)], mark, unit })
}

/// As [`written`], but the limit may follow as it does in nvidia-smi's table: `900MiB / 15360MiB`.
pub fn reading(cell: &str) -> Option<Written<'_>> {
    written(cell).or_else(|| {
        let (value, limit) = cell.split_once('/')?;
        let limit = written(limit.trim())?;
        let value = written(value.trim()).filter(|value| value.number <= 2.0 * limit.number)?;
        Some(Written { unit: if value.unit.is_empty() { limit.unit } else { value.unit }, ..value })
    })
}

fn written_in_any_way(cell: &str) -> Option<Written<'_>> {
    let text = cell.trim_end_matches(|c: char| !c.is_ascii_digit());
    let unit = cell[text.len()..].trim().trim_start_matches('.');
    let is_grouped = |whole: &str, mark: &[char]| {
        let mut groups = whole.trim_start_matches(['-', '+']).split(mark);
        let first = groups.next().unwrap_or_default();
        (1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|group| group.len() == 3)
    };
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    const SPACES: [char; 3] = [' ', '\'', '’'];
    let (whole, fraction, mark) =
        match text.rfind(['.', ',']).map(|at| (&text[..at], text.as_bytes()[at], &text[at + 1..])) {
            None => (text, "", Mark::None),
            // The same mark twice separates thousands, which makes the other the decimal one.
            Some((whole, mark, _)) if whole.contains(char::from(mark)) => (text, "", Mark::Decimal(b'.' + b',' - mark)),
            Some((whole, mark, fraction)) if fraction.len() == 3 && is_digits(fraction) && is_grouped(whole, &[]) => {
                (whole, fraction, Mark::Ambiguous(mark))
            }
            Some((whole, mark, fraction)) => (whole, fraction, Mark::Decimal(mark)),
        };
    let separators = [&SPACES[..], &['.', ',']].concat();
    if whole.contains(&separators[..]) && !is_grouped(whole, &separators) {
        return None;
    }
    let whole = whole.replace(&separators[..], "");
    let number = if fraction.is_empty() { whole.parse() } else { format!("{whole}.{fraction}").parse() };
    Some(Written { number: number.ok()?, mark, unit })
}

/// How one column's numbers are read.
#[derive(Clone, Debug, PartialEq)]
pub struct Notation {
    /// For a number that has no unit beside it.
    pub bare: Scale,
    /// The unit that the cells were seen to have, so that it need not be looked up for each.
    pub usual: Option<(String, Scale)>,
    /// `None` where nothing has shown it.
    pub decimal_mark: Option<u8>,
}

impl Notation {
    /// The value in the metric's unit.
    pub fn value(&self, cell: &str, metric: Metric) -> Result<Option<f64>, Unreadable> {
        let is_special = matches!(metric, Metric::RecoveryAction | Metric::ThrottleReasons | Metric::PerformanceState);
        if is_special && let Some(value) = special(cell, metric) {
            return Ok(Some(value));
        }
        let Some(Written { number, mark, unit }) = reading(cell) else {
            return match is_absent(cell) {
                true => Ok(flag(cell).filter(|_| metric.info().unit == "flag").map(f64::from)),
                false => Err(Unreadable),
            };
        };
        // A script's way of saying that it has no reading.
        if number == -1.0 {
            return Ok(None);
        }
        let scale = match &self.usual {
            _ if unit.is_empty() => self.bare,
            Some((usual, scale)) if usual == unit => *scale,
            _ => Scale::of(unit, metric).ok_or(Unreadable)?,
        };
        Ok(Some(scale.apply(self.number(number, mark)?)))
    }

    pub fn number(&self, number: f64, mark: Mark) -> Result<f64, Unreadable> {
        match mark {
            Mark::Ambiguous(mark) if self.decimal_mark.ok_or(Unreadable)? != mark => Ok((number * 1e3).round()),
            _ => Ok(number),
        }
    }
}

fn special(cell: &str, metric: Metric) -> Option<f64> {
    match metric {
        Metric::RecoveryAction => {
            RECOVERY_ACTIONS.iter().position(|word| cell.eq_ignore_ascii_case(word)).map(|n| n as f64)
        }
        Metric::PerformanceState => cell.strip_prefix(['P', 'p'])?.parse::<u8>().ok().map(f64::from),
        _ => u64::from_str_radix(cell.strip_prefix("0x").or(cell.strip_prefix("0X"))?, 16).ok().map(|mask| mask as f64),
    }
}

/// Whether it is a way of saying that there is no number, such as `[N/A]` or a spreadsheet's `#DIV/0!`.
pub fn is_absent(cell: &str) -> bool {
    !cell.chars().any(char::is_numeric) || text(cell).is_none() || cell.starts_with('#')
}

/// A text, unless the cell is empty or one of nvidia-smi's `[N/A]`, `[Not Found]` and the like.
pub fn text(cell: &str) -> Option<&str> {
    let absent = cell.is_empty() || cell.eq_ignore_ascii_case("n/a") || cell.starts_with('[') && cell.ends_with(']');
    (!absent).then_some(cell)
}

pub fn flag(cell: &str) -> Option<bool> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| cell.eq_ignore_ascii_case(word));
    if is_any(["active", "yes", "true"]) { Some(true) } else { is_any(["not active", "no", "false"]).then_some(false) }
}

/// An index or a PID, which may be written as `3.0`, `GPU 3` or `cuda:3`.
pub fn whole_number(cell: &str) -> Result<Option<u32>, Unreadable> {
    if let [digit @ b'0'..=b'9'] = cell.as_bytes() {
        return Ok(Some((digit - b'0').into()));
    }
    let Some(cell) = text(cell) else { return Ok(None) };
    let (label, digits) = cell.split_at(cell.find(|c: char| c.is_ascii_digit()).ok_or(Unreadable)?);
    let label = label.trim_end_matches([' ', ':', '_', '#']);
    let is_labelled_so = ["", "gpu", "cuda", "nvidia", "card"].iter().any(|known| label.eq_ignore_ascii_case(known));
    let whole =
        written(digits).filter(|written| written.unit.is_empty() && f64::from(written.number as u32) == written.number);
    match whole {
        Some(Written { number, mark: Mark::None | Mark::Decimal(_), .. }) if is_labelled_so => Ok(Some(number as u32)),
        _ => Err(Unreadable),
    }
}

/// How a number ends: its decimals and the length of its unit. A cut cell ends unlike those above it.
pub fn ending(cell: &str) -> Option<(usize, usize)> {
    let bytes = cell.as_bytes();
    let end = bytes.iter().rposition(u8::is_ascii_digit)? + 1;
    let fraction = bytes[..end].iter().position(|byte| matches!(byte, b'.' | b'x')).map_or(0, |at| end - at - 1);
    Some((fraction, bytes.len() - end))
}

/// An export's text without the `'` that keeps a spreadsheet from running it.
pub fn unguarded(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|rest| rest.starts_with(['=', '+', '-', '@', '\t', '\r', '\''])).unwrap_or(cell)
}
