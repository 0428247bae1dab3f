//! The figures of one series over a window, which depend on its metric's kind: a gauge has a spread and a trend, a
//! counter an increase, and a mask the seconds under each flag.

use std::collections::BTreeMap;

use gpulore_model::{Aggregate, Detail, FlagTimes, Metric, MetricKind, SeriesRef, Steps, Timestamp, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::error::Error;
use crate::flags;
use crate::number::Number;
use crate::period::Period;
use crate::series::mean_points;
use crate::trend::{self, Direction};

const TREND_POINTS: usize = 170;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Figures {
    pub samples: u64,
    /// The share of the window that the samples stand for, from 0 to 1.
    pub coverage: Number,
    #[serde(flatten)]
    pub gauge: Option<GaugeFigures>,
    #[serde(flatten)]
    pub counter: Option<CounterFigures>,
    /// For a mask, which has no mean or percentiles: how long each flag was set. One that never was is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_by_flag: Option<BTreeMap<String, Number>>,
    #[serde(default)]
    pub unit: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct GaugeFigures {
    pub min: Option<Number>,
    pub max: Option<Number>,
    pub max_at: Option<Timestamp>,
    pub mean: Option<Number>,
    pub stddev: Option<Number>,
    pub p50: Option<Number>,
    pub p95: Option<Number>,
    pub p99: Option<Number>,
    pub approximate: bool,
    /// The mean of the equally long window before.
    pub previous_mean: Option<Number>,
    pub trend: Trend,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Trend {
    pub direction: Direction,
    pub per_hour: Option<Number>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CounterFigures {
    /// After a reset, the counter's new value counts.
    #[serde(deserialize_with = "Option::deserialize")]
    pub increase: Option<Number>,
    pub resets: Option<u64>,
}

/// Completes the aggregates that were `found` of `series`.
pub(crate) fn of(
    context: &Context,
    period: &Period,
    series: &[SeriesRef],
    found: &[Aggregate],
) -> Result<Vec<Figures>, Error> {
    let querier = context.querier()?;
    let window = period.window;
    let gauges: Vec<_> = series.iter().filter(|series| series.metric.kind() == MetricKind::Gauge).cloned().collect();
    let before = Window::new((window.start - window.length_ms()).max(Timestamp::EPOCH), window.start);
    let previous = querier.aggregates(&gauges, before, Detail::Mean)?;
    let steps = Steps::round(window, TREND_POINTS, period.shortest_step_ms());
    let trends = querier.steps(&gauges, steps)?.into_iter().map(|series| trend::estimate(&mean_points(&series, steps)));
    let mut of_gauges = previous.into_iter().zip(trends);
    let covered_ms: Vec<_> = found.iter().map(|found| found.covered_ms).collect();
    let one_step = Steps { window, step_ms: Timestamp::MAX.0 };
    let flag_times = flags::read(context, series, &covered_ms, one_step)?;

    let figures = series.iter().zip(found).zip(flag_times).map(|((series, found), times)| Figures {
        samples: found.samples,
        coverage: Number::share(period.coverage(found.covered_ms)),
        gauge: match series.metric.kind() {
            MetricKind::Gauge => of_gauges.next().map(|(previous, trend)| gauge_figures(found, previous.mean, trend)),
            MetricKind::Flags => Some(extremes_alone(found)),
            MetricKind::Counter => None,
        },
        counter: (series.metric.is_counter())
            .then(|| CounterFigures { increase: found.increase.map(Number::sampled), resets: found.resets }),
        seconds_by_flag: times.iter().flatten().next().map(|times| seconds_by_flag(series.metric, times)),
        unit: series.metric.info().unit.into(),
    });
    Ok(figures.collect())
}

fn gauge_figures(found: &Aggregate, previous_mean: Option<f64>, trend: trend::Estimate) -> GaugeFigures {
    let [p50, p95, p99] = found.percentiles.map_or([None; 3], |all| all.map(|value| Some(Number::sampled(value))));
    GaugeFigures {
        min: found.min.map(Number::sampled),
        max: found.max.map(Number::sampled),
        max_at: found.max_at,
        mean: found.mean.map(Number::derived),
        stddev: found.stddev.map(Number::derived),
        p50,
        p95,
        p99,
        approximate: found.approximate,
        previous_mean: previous_mean.map(Number::derived),
        trend: Trend { direction: trend.direction, per_hour: trend.per_hour.map(|rate| Number::significant(rate, 5)) },
    }
}

/// A mask's lowest and highest value were observed. Any value between them need not have been.
fn extremes_alone(found: &Aggregate) -> GaugeFigures {
    let extremes = Aggregate { min: found.min, max: found.max, max_at: found.max_at, ..Aggregate::default() };
    gauge_figures(&extremes, None, trend::estimate(&[]))
}

fn seconds_by_flag(metric: Metric, times: &FlagTimes) -> BTreeMap<String, Number> {
    times.set_ms.iter().map(|(&bit, &ms)| (metric.info().flag_name(bit), Number::seconds(ms))).collect()
}
