//! The other ways in which people write arguments and metrics, and what to suggest for one that is misspelt.

use std::ops::RangeInclusive;

use gpulore_model::time::parse_duration_ms;
use gpulore_model::{Metric, MetricKind};
use serde_json::{Map, Value};

use crate::Arguments;

const METRIC_WORDS: [(&[&str], Metric); 11] = [
    (&["util", "utilization", "utilisation", "gpu", "gpu_util"], Metric::GpuUtilization),
    (&["mem", "memory", "vram", "mem_used"], Metric::MemoryUsed),
    (&["power", "watts"], Metric::PowerDraw),
    (&["temp"], Metric::Temperature),
    (&["clock"], Metric::SmClock),
    (&["fan"], Metric::FanSpeed),
    (&["sm"], Metric::SmActive),
    (&["tensor"], Metric::TensorActive),
    (&["throttle"], Metric::ThrottleReasons),
    (&["cpu"], Metric::HostCpu),
    (&["ram"], Metric::HostMemoryUsed),
];
/// Whether a value is one that is meant for another argument.
type Applies = fn(&str) -> bool;
/// A name that is given, and the argument that it stands for.
const SPELLINGS: [(&str, &str, Applies); 5] = [
    ("since", "start", |_| true),
    ("until", "end", |_| true),
    ("index", "uuid", is_a_uuid),
    ("indices", "uuid", is_a_uuid),
    ("index", "indices", |text| text.contains([',', '-'])),
];
/// How alike two words must be for one to be suggested, from 0 to 1.
const ALIKE: f64 = 0.8;
const MOST_SUGGESTED: usize = 3;
/// The work of comparing words grows with their length.
const LONGEST_COMPARED: usize = 64;

/// Moves what was given under one name to the argument of `schema` that it stands for, unless that is given too.
pub fn respell(schema: &Map<String, Value>, arguments: &mut Arguments) {
    for (spelt, meant, applies) in SPELLINGS {
        let Some(value) = arguments.get(spelt) else { continue };
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        let is_free =
            schema.get("properties").is_some_and(|all| all.get(meant).is_some()) && !arguments.contains_key(meant);
        if is_free && applies(&text) {
            let value =
                if spelt == "since" && is_a_duration(&text) { format!("{text} ago").into() } else { value.clone() };
            arguments.shift_remove(spelt);
            arguments.insert(meant.into(), value);
        }
    }
}

/// The numbers of `0-3`, as gpulore prints a job's GPUs.
pub(crate) fn range(text: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-')?;
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
}

fn is_a_uuid(text: &str) -> bool {
    text.get(..4).is_some_and(|start| ["GPU-", "MIG-"].iter().any(|prefix| start.eq_ignore_ascii_case(prefix)))
}

pub(crate) fn is_a_duration(text: &str) -> bool {
    parse_duration_ms(text).is_ok()
}

/// Its short words, its name without the unit, and its columns in `nvidia-smi`.
fn words_for(metric: Metric) -> impl Iterator<Item = &'static str> {
    let short = METRIC_WORDS.iter().filter(move |(_, meant)| *meant == metric).flat_map(|(words, _)| *words);
    // A count's name ends in what is counted.
    let has_a_unit = metric.kind() == MetricKind::Flags || !["count", "flag", "state"].contains(&metric.info().unit);
    let bare = metric.name().rsplit_once('_').map(|(bare, _)| bare).filter(|_| has_a_unit);
    short.chain(metric.info().smi_columns).copied().chain(bare)
}

/// The metric that `text` means, or what to say of it.
pub(crate) fn metric(text: &str) -> Result<Metric, String> {
    let text = text.to_lowercase().replace(['-', ' '], "_");
    let all = || {
        Metric::ALL.iter().flat_map(|&metric| words_for(metric).chain([metric.name()]).map(move |word| (word, metric)))
    };
    if let Some((_, metric)) = all().find(|(word, _)| *word == text) {
        return Ok(metric);
    }
    let commonest = METRIC_WORDS[..4].iter().map(|(words, metric)| format!("{} ({})", metric.name(), words[0]));
    Err(format!(
        "is no metric;{} the commonest are {}, and `gpulore stats --help` lists all",
        suggestion(&text, all().map(|(word, metric)| (word, metric.name()))),
        commonest.collect::<Vec<_>>().join(", ")
    ))
}

/// ` did you mean a or b?`, or nothing. Each candidate is a word, and the name that it stands for.
pub(crate) fn suggestion<'a>(text: &str, candidates: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let text: String = text.to_lowercase().chars().take(LONGEST_COMPARED).collect();
    let likeness = |word: &str| {
        let of_a_part = if text.len() > 2 && word.contains(&text) { ALIKE } else { 0.0 };
        strsim::jaro_winkler(&text, word).max(of_a_part)
    };
    let mut alike: Vec<_> =
        candidates.map(|(word, name)| (likeness(word), name)).filter(|(score, _)| *score >= ALIKE).collect();
    alike.sort_by(|a, b| b.0.total_cmp(&a.0));
    let best = alike.first().map_or(0.0, |(score, _)| *score);
    let names: indexmap::IndexSet<_> =
        alike.into_iter().filter(|(score, _)| best - score < 0.05).map(|(_, name)| name).collect();
    let names: Vec<_> = names.into_iter().take(MOST_SUGGESTED).collect();
    if names.is_empty() { String::new() } else { format!(" did you mean {}?", names.join(" or ")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_word_means_two_metrics() {
        for &meant in Metric::ALL {
            assert!(words_for(meant).chain([meant.name()]).all(|word| metric(word) == Ok(meant)), "{meant:?}");
        }
    }

    #[test]
    fn a_misspelt_metric_gets_a_short_error_with_the_nearest() {
        for (text, meant) in
            [("utl", "gpu_utilization_percent"), ("Temprature", "temperature_celsius"), ("nvlink", "nvlink_")]
        {
            let error = metric(text).unwrap_err();
            assert!(error.contains(&format!("did you mean {meant}")) && error.len() < 300, "{error}");
        }
        assert!(!metric("zzz").unwrap_err().contains("did you mean"));
    }
}
