//! Settles what the headings left open by what the values showed: which column is the time and which the GPU, the
//! decimal mark, and each unit. Where the values do not show it, the user is asked.

use gpulore_model::Metric;
use gpulore_model::text::quoted;

use super::cells::{self, Mark, Scale};
use super::layout::{Column, Layout};
use super::names::{EVERYDAY_RANK, Role, Word};
use super::survey::{Rows, Seen, Survey};
use super::walk::Known;
use super::{identity, times};
use crate::options::LogOptions;

/// No GPU has more GiB than this, and every GPU has more MiB.
const MOST_GIB: f64 = 300.0;
const MOST_MIB: f64 = 400_000.0;
const MOST_KIB: f64 = 400_000_000.0;
/// Of the GPUs in one log.
const MOST_SIZES: usize = 4;

/// The error continues "it is a CSV, and".
pub fn all(survey: Survey, options: &LogOptions) -> Result<Vec<Known>, String> {
    let separator = survey.walker.separator;
    let mut layouts = survey.walker.layouts;
    let mut surveyed = survey.rows.into_iter();
    for known in &mut layouts {
        let rows = surveyed.next().unwrap_or_default();
        known.has_continuations = 4 * rows.continuations >= rows.count.max(1);
        layout(&mut known.layout, rows, separator, options)?;
    }
    Ok(layouts)
}

/// `rows` is empty for a header that the survey did not reach.
pub fn layout(layout: &mut Layout, mut rows: Rows, separator: u8, options: &LogOptions) -> Result<(), String> {
    rows.columns.resize_with(layout.columns.len(), Seen::default);
    let shown_mark = rows.columns.iter().find_map(|seen| seen.decimal_mark);
    for (column, seen) in layout.columns.iter_mut().zip(&rows.columns) {
        column.notation.decimal_mark = decimal_mark(column, seen, shown_mark, separator);
        if column.role.metric().is_some() && column.notation.decimal_mark.is_none() && seen.highest_ambiguous.is_some()
        {
            return Err(format!(
                "nothing in it shows whether {} in its column {} has a decimal mark or separators of thousands. Save it \
                 with numbers like 1234.5",
                quoted(&seen.ambiguous_example),
                column.name
            ));
        }
    }
    times::settle(layout, &rows.columns, options)?;
    identity::settle(layout, &rows);
    // The totals first, since they show the unit of what is used.
    let mut order: Vec<usize> = (0..layout.columns.len()).collect();
    order.sort_by_key(|position| layout.columns[*position].role.metric() != Some(Metric::MemoryTotal));
    for position in order {
        reading(layout, position, &rows.columns[position])?;
    }
    if let Some(column) = layout.columns.iter().find(|_| !layout.columns.iter().any(|column| column.role.is_data())) {
        let (name, why) =
            layout.columns.iter().find_map(|own| Some((&own.name, own.doubt?))).unwrap_or((&column.name, "it is none"));
        return Err(format!(
            "none of its columns can be read as a GPU's: {name} is left out, since {why}. Name them with --columns"
        ));
    }
    layout.order_readings();
    Ok(())
}

fn decimal_mark(column: &Column, seen: &Seen, shown_in_others: Option<u8>, separator: u8) -> Option<u8> {
    // nvidia-smi gives these as whole numbers, so that 11.409 is more likely eleven thousand than eleven.
    let is_whole = column.role.metric().is_some_and(|metric| ["MiB", "MHz"].contains(&metric.info().unit))
        && column.notation.bare.factor == 1.0
        && cells::Scale::of(&seen.unit, Metric::MemoryUsed).is_none_or(|scale| scale.factor == 1.0);
    match seen.highest_ambiguous {
        _ if seen.decimal_mark.is_some() => seen.decimal_mark,
        Some((_, Mark::Ambiguous(mark))) if is_whole && column.is_exact && seen.has_plain_whole_number => {
            Some(b'.' + b',' - mark)
        }
        Some((_, Mark::Ambiguous(mark))) if is_whole && column.is_exact && shown_in_others == Some(mark) => None,
        _ if shown_in_others.is_some() => shown_in_others,
        // Where commas separate the cells, a comma within one has been quoted by a spreadsheet that groups with it.
        Some((_, Mark::Ambiguous(b','))) if separator == b',' && is_whole => Some(b'.'),
        Some((_, Mark::Ambiguous(b','))) => None,
        _ => Some(b'.').filter(|_| !is_whole || separator == b',' && !column.is_exact),
    }
}

fn reading(layout: &mut Layout, position: usize, seen: &Seen) -> Result<(), String> {
    let column = &layout.columns[position];
    let Some(metric) = column.role.metric() else { return Ok(()) };
    let number = |&(number, mark): &(f64, Mark)| column.notation.number(number, mark).unwrap_or(number);
    let highest = seen.highest_ambiguous.iter().map(number).fold(seen.highest, f64::max);
    let has_fraction =
        seen.has_fraction || seen.highest_ambiguous.iter().chain(&seen.sample).any(|one| number(one).fract() != 0.0);
    let mut sample: Vec<f64> = seen.sample.iter().map(number).collect();
    sample.sort_by(f64::total_cmp);
    let usual = Scale::of(&seen.unit, metric).filter(|_| !seen.unit.is_empty());
    let ask = |choices: &[&str]| {
        let flag = |unit| layout.flag_with(position, &format!("{}[{unit}]", exact_name(column, metric)));
        format!(
            "neither the name nor the values of its column {} show whether that is in {}. Give {}, or the same with [{}], \
             or with - in that place to skip it",
            column.name,
            choices.join(" or "),
            flag(choices[0]),
            choices[1]
        )
    };
    // The driver counts whole percent, so hundredths up to 1 are those as fractions, whatever the heading says.
    let are_hundredths = sample.iter().all(|value| (value * 100.0 - (value * 100.0).round()).abs() < 1e-3);
    let has_fractions_as_percent = metric.info().unit == "percent"
        && !column.is_named
        && column.notation.bare.factor == 1.0
        && column.unit.is_some()
        && highest <= 1.0
        && has_fraction
        && are_hundredths;
    let unit = match (&column.unit, usual) {
        (_, Some(_)) => Some(seen.unit.as_str()),
        _ if has_fractions_as_percent && column.words.has(Word::Average) => return Err(ask(&["fraction", "%"])),
        _ if has_fractions_as_percent => Some("fraction"),
        (Some(unit), _) => Some(unit.as_str()),
        _ if !seen.unit.is_empty() || seen.numbers == 0 && seen.cells > 0 => None,
        _ => Some(unit_shown(layout, column, metric, highest, has_fraction, seen).map_err(ask)?),
    };
    let unit = unit.unwrap_or(metric.info().unit).to_owned();
    let scale = Scale::of(&unit, metric).unwrap_or(column.notation.bare);
    let is_everyday = matches!(column.role, Role::Metric { rank: EVERYDAY_RANK.., .. });
    let is_plausible = sample
        .get(sample.len() / 2)
        .is_none_or(|median| *median == 0.0 || metric.to_native(scale.apply(*median)).is_some());
    let column = &mut layout.columns[position];
    if column.unit.is_none() || has_fractions_as_percent && usual.is_none() {
        column.notation.bare = scale;
    }
    column.notation.usual = usual.map(|scale| (seen.unit.clone(), scale));
    column.unit = Some(unit);
    if !is_everyday || metric == Metric::PerformanceState || seen.cells == 0 {
    } else if !seen.mostly(seen.numbers) || !seen.unit.is_empty() && usual.is_none() || !is_plausible {
        column.leave_out("its values are not those of such a reading");
    } else if metric == Metric::MemoryUtilization && has_fraction {
        column.leave_out("it seems to say how full the memory is, not how busy its bus is");
    } else if metric == Metric::MemoryTotal && sample.chunk_by(|a, b| a == b).count() > MOST_SIZES {
        column.leave_out("it changes, so it is a sum and not the memory's size");
    } else if column.words.has(Word::Max) && seen.falls + seen.rises > 0 {
        column.leave_out("it changes, so it is a peak and not a limit");
    }
    Ok(())
}

fn exact_name(column: &Column, metric: Metric) -> String {
    match (column.role, column.gpu) {
        (Role::ProcessMemory, _) => "used_memory".into(),
        (_, Some(_)) => column.name.clone(),
        _ => metric.info().smi_columns.first().copied().unwrap_or(metric.name()).into(),
    }
}

/// The unit that a column's values show, or else those that it could have.
fn unit_shown<'a>(
    layout: &'a Layout,
    column: &Column,
    metric: Metric,
    highest: f64,
    has_fraction: bool,
    seen: &Seen,
) -> Result<&'a str, &'static [&'static str]> {
    let total =
        layout.columns.iter().find(|other| other.role.metric() == Some(Metric::MemoryTotal) && other.gpu == column.gpu);
    let unit_of_total = total.and_then(|total| total.unit.as_deref());
    let is_nvidia_smis_name = matches!(column.role, Role::Metric { rank: ..EVERYDAY_RANK, .. });
    Ok(match metric.info().unit {
        own if highest == 0.0 => own,
        "percent" if highest <= 1.0 && has_fraction => "fraction",
        "percent" if highest <= 1.0 && seen.decimal_mark.is_some() => return Err(&["fraction", "%"]),
        "percent" => "%",
        "watts" if highest > 5000.0 && seen.sample.iter().all(|(number, _)| *number > 1000.0 || *number == 0.0) => "mW",
        "MHz" if highest < 10.0 => "GHz",
        "MiB" if highest > MOST_KIB => "bytes",
        "MiB" if highest > MOST_MIB && unit_of_total.is_some() => unit_of_total.unwrap_or_default(),
        "MiB" if highest > MOST_MIB && highest % 65_536.0 == 0.0 => "bytes",
        "MiB" if highest > MOST_MIB => return Err(&["bytes", "KiB"]),
        "MiB" if highest > MOST_GIB => "MiB",
        "MiB" if metric == Metric::MemoryTotal => "GiB",
        "MiB" if unit_of_total == Some("GiB") && column.words.has(Word::Used) => "GiB",
        "MiB"
            if !has_fraction
                && (is_nvidia_smis_name || unit_of_total == Some("MiB") && column.words.has(Word::Used)) =>
        {
            "MiB"
        }
        "MiB" => return Err(&["GiB", "MiB"]),
        own => own,
    })
}
