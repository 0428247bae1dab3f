//! `stats`: single figures of any metric over a window: its spread and trend, or for a counter its increase.

use std::collections::BTreeMap;

use gpulore_model::exported::word;
use gpulore_model::{Aggregate, Detail, Metric, SeriesId, Steps, Timestamp, Window};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::energy;
use crate::envelope::Envelope;
use crate::foremost::{Totals, keep_foremost};
use crate::number::Number;
use crate::period::{Period, Scope, Span, series_of};
use crate::question::Question;
use crate::render::{Cell, Csv, NO_GPUS, Share, Text};
use crate::rows::{GpuName, Rows, Wording};
use crate::series::mean_points;
use crate::trend::{self, Direction};

const DEFAULT_METRICS: [Metric; 4] =
    [Metric::GpuUtilization, Metric::MemoryUsed, Metric::PowerDraw, Metric::Temperature];
const TREND_POINTS: usize = 170;

pub(crate) struct Stats;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// Default: utilization, memory used, power and temperature.
    metrics: Option<Vec<Metric>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    #[serde(flatten)]
    pub totals: Totals,
    pub gpus: Rows<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    #[serde(flatten)]
    pub gpu: GpuName,
    #[schemars(with = "BTreeMap<String, Figures>")]
    pub metrics: IndexMap<String, Figures>,
}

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

impl Question for Stats {
    const TOOL: &str = "get_gpu_stats";
    const SHORT: &str = "stats";
    const TITLE: &str = "Aggregates and the trend of any metric";
    const DESCRIPTION: &str = "Minimum, maximum, mean, percentiles and trend of any metric over a window, beside the \
        mean of the window before; for a counter, its increase. Pick this for how high, how typical, or whether it \
        is rising. For the shape over time use get_gpu_history.";
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(lines(answer)));

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, metrics }: Arguments) -> Result<Answer, Error> {
        let metrics = metrics.unwrap_or(DEFAULT_METRICS.into());
        let mut period = Period::observe(context, &scope, metrics.first().copied().unwrap_or(Metric::GpuUtilization))?;
        let totals = keep_foremost(context, &mut period, &metrics)?;
        let (reader, window, series) = (context.reader()?, period.window, series_of(&period.gpus, &metrics));
        let found = energy::aggregates(context, &period, &metrics, Detail::Percentiles)?;
        period.note_absent_metrics(context, &metrics, &found.iter().map(|found| found.samples > 0).collect::<Vec<_>>());

        let gauges: Vec<SeriesId> = series.iter().copied().filter(|series| !series.metric.is_counter()).collect();
        let before = Window::new((window.start - window.length_ms()).max(Timestamp::EPOCH), window.start);
        let mut previous = reader.aggregates(&gauges, before, Detail::Mean)?.into_iter();
        let steps = Steps::round(window, TREND_POINTS, period.shortest_step_ms());
        let mut trends =
            reader.steps(&gauges, steps)?.into_iter().map(|series| trend::estimate(&mean_points(&series, steps)));

        let mut figures = series.iter().zip(&found).map(|(&SeriesId { metric, .. }, found)| {
            let gauge =
                (!metric.is_counter()).then(|| Some(gauge_figures(found, previous.next()?.mean, trends.next()?)));
            let counter = CounterFigures { increase: found.increase.map(Number::sampled), resets: found.resets };
            let coverage = Number::share(period.coverage(found.covered_ms));
            let counter = metric.is_counter().then_some(counter);
            (metric.name().to_owned(), Figures { samples: found.samples, coverage, gauge: gauge.flatten(), counter })
        });
        let rows = period
            .gpus
            .iter()
            .map(|gpu| Row { gpu: gpu.into(), metrics: figures.by_ref().take(metrics.len()).collect() });
        let gpus = Rows::first_of(context, totals.count, rows.collect(), Wording::gpus("highest in the first metric"));
        Ok(Answer { span: period.span(), totals, gpus })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let lines = lines(answer);
        let mut table = GpuName::table(&lines, |line| line.gpu).left("METRIC", |line| line.metric);
        for (heading, figure) in GAUGE_COLUMNS {
            table = table.right(heading, |line| line.figures.gauge.as_ref().and_then(figure)).if_known();
        }
        let table = table
            .right("INCREASE", |line| line.figures.counter.as_ref().and_then(|counter| counter.increase))
            .if_known()
            .right("RESETS", |line| line.figures.counter.as_ref().and_then(|counter| counter.resets))
            .if_known()
            .right("OBSERVED", |line| Share(line.figures.coverage))
            .left("TREND", |line| line.figures.gauge.as_ref().map(|gauge| &gauge.trend))
            .if_known();
        answer.span.text().paragraph(answer.totals.table()).paragraph(table.or(NO_GPUS))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.gpus.shrink(context, share, |row| {
            let highest = row.metrics.first().and_then(|(_, figures)| match (&figures.gauge, &figures.counter) {
                (Some(gauge), _) => gauge.max,
                (_, counter) => counter.as_ref()?.increase,
            });
            highest.map_or(f64::NEG_INFINITY, |number| number.0)
        })
    }
}

fn gauge_figures(found: &Aggregate, previous_mean: Option<f64>, trend: trend::Trend) -> GaugeFigures {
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

type Figure = fn(&GaugeFigures) -> Option<Number>;

const GAUGE_COLUMNS: [(&str, Figure); 7] = [
    ("MIN", |gauge| gauge.min),
    ("MEAN", |gauge| gauge.mean),
    ("P50", |gauge| gauge.p50),
    ("P95", |gauge| gauge.p95),
    ("P99", |gauge| gauge.p99),
    ("MAX", |gauge| gauge.max),
    ("MEAN BEFORE", |gauge| gauge.previous_mean),
];

/// One metric of one GPU, in a table or CSV.
#[derive(Serialize, JsonSchema)]
struct Line<'a> {
    #[serde(flatten)]
    gpu: &'a GpuName,
    metric: &'a str,
    #[serde(flatten)]
    figures: &'a Figures,
}

fn lines(answer: &Answer) -> Vec<Line<'_>> {
    let rows = answer.gpus.items.iter();
    rows.flat_map(|row| row.metrics.iter().map(|(metric, figures)| Line { gpu: &row.gpu, metric, figures })).collect()
}

impl Cell for Trend {
    fn cell(&self) -> String {
        match self.direction {
            Direction::Rising | Direction::Falling => format!("{} {}/h", word(self.direction), self.per_hour.cell()),
            Direction::Flat | Direction::Unknown => word(self.direction),
        }
    }
}
