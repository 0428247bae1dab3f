//! Where each GPU's row is costly, as in a fleet: totals over all the selected GPUs, and rows for the few that stand out.

use gpulore_model::{Aggregate, Detail, Metric, MetricKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::energy;
use crate::number::Number;
use crate::period::Period;
use crate::render::{Paragraph, Table};

/// The rows that GPUs without a sample may take. The note on coverage counts the others.
const MOST_UNOBSERVED: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Totals {
    /// The GPUs that were selected, listed or not.
    pub count: usize,
    /// Over all of them. Only for a fleet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overall: Vec<Overall>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Overall {
    pub metric: String,
    /// How many GPUs have samples of it.
    pub gpus: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<Number>,
    /// A counter's, summed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub increase: Option<Number>,
    #[serde(default)]
    pub unit: String,
}

impl Totals {
    /// Empty unless there are totals, which cover the GPUs that are not listed too.
    pub(crate) fn table(&self) -> Paragraph {
        Table::of(&self.overall)
            .ids("OVERALL", |row| &row.metric)
            .right("GPUS", |row| row.gpus)
            .right("MEAN", |row| row.mean)
            .if_known()
            .right("MAX", |row| row.max)
            .if_known()
            .right("INCREASE", |row| row.increase)
            .if_known()
            .or("")
    }
}

impl Overall {
    fn of<'a>(metric: Metric, found: impl Iterator<Item = &'a Aggregate> + Clone) -> Self {
        let sampled = found.filter(|found| found.samples > 0);
        let weights = sampled.clone().filter_map(|found| Some((found.mean?, found.covered_ms.max(1) as f64)));
        let sums = weights.map(|(mean, ms)| (mean * ms, ms)).reduce(|a, b| (a.0 + b.0, a.1 + b.1));
        let of_a_gauge = |value: Option<f64>| value.filter(|_| metric.kind() == MetricKind::Gauge);
        Self {
            metric: metric.name().into(),
            gpus: sampled.clone().count(),
            mean: of_a_gauge(sums.map(|(sum, ms)| sum / ms)).map(Number::derived),
            max: of_a_gauge(sampled.clone().filter_map(|found| found.max).reduce(f64::max)).map(Number::sampled),
            increase: sampled.filter_map(|found| found.increase).reduce(|a, b| a + b).map(Number::sampled),
            unit: metric.info().unit.into(),
        }
    }
}

/// Where rows are costly, leaves in `period` the GPUs that went highest in `metrics`, the first one deciding.
pub(crate) fn keep_highest(context: &Context, period: &mut Period, metrics: &[Metric]) -> Result<Totals, Error> {
    let count = period.gpus.len();
    let Some(most_gpus) = context.capabilities.most_detailed_gpus.filter(|_| !metrics.is_empty()) else {
        return Ok(Totals { count, overall: Vec::new() });
    };
    let found = energy::aggregates(context, period, metrics, Detail::Max)?;
    let column = |(place, &metric)| Overall::of(metric, found.iter().skip(place).step_by(metrics.len()));
    let overall = metrics.iter().enumerate().map(column).collect();

    // Most busy GPUs touch 100%, so the other metrics and then the mean break the ties.
    let heights = |own: &[Aggregate]| -> Vec<Option<f64>> {
        own.iter().map(|found| found.increase.or(found.max)).chain([own[0].mean]).collect()
    };
    let mut ranked: Vec<_> = found.chunks(metrics.len()).map(heights).zip(0..count).collect();
    ranked.sort_by(|a, b| b.0.partial_cmp(&a.0).unwrap_or(std::cmp::Ordering::Equal));
    let unobserved = (0..count).filter(|&place| period.observed_ms[place] == 0).take(MOST_UNOBSERVED);
    let mut kept = std::collections::BTreeSet::new();
    for place in unobserved.chain(ranked.into_iter().map(|(_, place)| place)) {
        if kept.len() < most_gpus {
            kept.insert(place);
        }
    }
    period.gpus = kept.iter().map(|&place| period.gpus[place].clone()).collect();
    period.observed_ms = kept.iter().map(|&place| period.observed_ms[place]).collect();
    Ok(Totals { count, overall })
}
