//! `history`: metrics as series of equal steps, each step with its minimum, mean and maximum.

use std::collections::HashMap;

use gpulore_model::time::{HOUR_MS, format_duration_ms, parse_duration_ms};
use gpulore_model::{Metric, Steps, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::envelope::Envelope;
use crate::error::in_argument;
use crate::foremost::{Totals, keep_foremost};
use crate::number::Number;
use crate::period::{Period, Scope, Span, series_of};
use crate::question::Question;
use crate::render::{Csv, NO_GPUS, Text, sparkline};
use crate::rows::{GpuName, Rows, Wording};
use crate::series::{Grid, MAX_POINTS, Series, column, merge_steps};

pub(crate) struct History;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// Default: utilization.
    metrics: Option<Vec<Metric>>,
    /// About how many steps. Default: 60.
    #[schemars(range(max = MAX_POINTS))]
    points: Option<u32>,
    /// The length of a step, such as 5m, in place of `points`.
    step: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    #[serde(flatten)]
    pub totals: Totals,
    #[serde(flatten)]
    pub grid: Grid,
    pub series: Rows<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row {
    #[serde(flatten)]
    pub gpu: GpuName,
    pub metric: String,
    #[serde(flatten)]
    pub columns: Columns,
    /// What the columns were made from, for making them coarser.
    #[serde(skip)]
    steps: Series,
    /// Its peak as a share of the highest peak of its metric.
    #[serde(skip)]
    height: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Columns {
    pub min: Vec<Option<Number>>,
    /// One value a step, null where the step has no sample.
    pub mean: Vec<Option<Number>>,
    pub max: Vec<Option<Number>>,
}

impl Columns {
    fn of(series: &Series) -> Self {
        Self {
            min: column(series, |step| Number::sampled(step.min)),
            mean: column(series, |step| {
                Number(Number::derived(step.mean).0.max(Number::sampled(step.min).0).min(Number::sampled(step.max).0))
            }),
            max: column(series, |step| Number::sampled(step.max)),
        }
    }
}

impl Question for History {
    const TOOL: &str = "get_gpu_history";
    const SHORT: &str = "history";
    const TITLE: &str = "Any metric as a series";
    const DESCRIPTION: &str = "Any metric as a series of equal steps, each with its minimum, mean and maximum, so that \
        no spike is lost. Pick this to see when something changed, or to draw a chart. If single figures will do, \
        get_gpu_stats is smaller.";
    const CSV: Option<fn(&Answer) -> Csv> = Some(step_by_step);

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, metrics, points, step }: Arguments) -> Result<Answer, Error> {
        let metrics = metrics.unwrap_or(vec![Metric::GpuUtilization]);
        let step_ms = step.as_deref().map(parse_duration_ms).transpose().map_err(in_argument("step"))?;
        let mut period = Period::observe(context, &scope, metrics.first().copied().unwrap_or(Metric::GpuUtilization))?;
        let totals = keep_foremost(context, &mut period, &metrics)?;
        let steps = match step_ms {
            Some(step_ms) => steps_of_length(context, &period, step_ms)?,
            None => Steps::round(period.window, points.unwrap_or(60) as usize, period.shortest_step_ms()),
        };
        let series = series_of(&period.gpus, &metrics);
        let grid = Grid::bounded(context, steps, series.len());
        let found = context.reader()?.steps(&series, grid.steps)?;
        let peaks: Vec<_> =
            found.iter().map(|steps| steps.iter().flatten().map(|step| step.max).reduce(f64::max)).collect();
        period.note_absent_metrics(context, &metrics, &peaks.iter().map(Option::is_some).collect::<Vec<_>>());

        let highest_of = |column| {
            peaks.iter().skip(column).step_by(metrics.len()).flatten().fold(f64::MIN_POSITIVE, |a, &b| a.max(b))
        };
        let highest: Vec<f64> = (0..metrics.len()).map(highest_of).collect();
        let rows = found.into_iter().enumerate().map(|(n, steps)| Row {
            gpu: (&period.gpus[n / metrics.len()]).into(),
            metric: metrics[n % metrics.len()].name().into(),
            columns: Columns::of(&steps),
            steps,
            height: peaks[n].map_or(f64::NEG_INFINITY, |peak| peak / highest[n % metrics.len()]),
        });
        let wording = Wording {
            field: "series",
            kept: "highest of each metric",
            remedy: "give host or index, or ask for fewer metrics",
        };
        let series = Rows::first_of(context, totals.count * metrics.len(), rows.collect(), wording);
        Ok(Answer { span: period.span(), totals, grid, series })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let rows = &answer.series.items;
        // One scale for each metric, so that GPUs can be compared.
        let mut tops: HashMap<&str, f64> = HashMap::new();
        for row in rows {
            let top = tops.entry(&row.metric).or_default();
            *top = top.max(extreme(&row.columns.max, f64::max).map_or(0.0, |highest| highest.0));
        }
        let table = GpuName::table(rows, |row| &row.gpu)
            .left("METRIC", |row| &row.metric)
            .right("MIN", |row| extreme(&row.columns.min, f64::min))
            .right("MAX", |row| extreme(&row.columns.max, f64::max))
            .left("", |row| sparkline(&row.columns.max, tops[row.metric.as_str()]));
        let text = answer.span.text().paragraph(answer.totals.table());
        text.paragraph(table.or(NO_GPUS)).paragraph(answer.grid.legend(rows))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        let Some(merger) = answer.grid.coarsen(context, share) else {
            return answer.series.shrink(context, share, |row| row.height);
        };
        for row in &mut answer.series.items {
            merger.merge(&mut row.steps, merge_steps);
            row.columns = Columns::of(&row.steps);
        }
        true
    }
}

/// Steps of the length that was asked for, unless the samples are further apart than that.
fn steps_of_length(context: &Context, period: &Period, asked_ms: i64) -> Result<Steps, Error> {
    let Period { window, resolution_ms, .. } = *period;
    if window.length_ms() > asked_ms * i64::from(MAX_POINTS) {
        let shortest = format_duration_ms(Steps::round(window, MAX_POINTS as usize, 1).step_ms);
        return Err(Error::bad_argument(format!(
            "step: that gives over {MAX_POINTS} points; use {shortest} or longer"
        )));
    }
    let step_ms = match resolution_ms {
        HOUR_MS.. => Timestamp(asked_ms).ceil(HOUR_MS).0,
        _ if asked_ms < resolution_ms => Steps::round(window, usize::MAX, resolution_ms).step_ms,
        _ => asked_ms,
    };
    if step_ms != asked_ms {
        let step = format_duration_ms(step_ms);
        context.truncated("resolution", format!("Steps were lengthened to {step}, since nothing finer is stored."));
    }
    Ok(Steps { window, step_ms })
}

fn extreme(values: &[Option<Number>], pick: fn(f64, f64) -> f64) -> Option<Number> {
    values.iter().flatten().map(|number| number.0).reduce(pick).map(Number)
}

/// A line for each step of each series, which is the form that a spreadsheet can pivot and chart.
fn step_by_step(answer: &Answer) -> Csv {
    #[derive(Serialize, JsonSchema)]
    struct Line<'a> {
        step_at: Timestamp,
        #[serde(flatten)]
        gpu: &'a GpuName,
        metric: &'a str,
        min: Option<Number>,
        mean: Option<Number>,
        max: Option<Number>,
    }
    Csv::of(answer.series.items.iter().flat_map(|row| {
        let Columns { min, mean, max } = &row.columns;
        min.iter().zip(mean).zip(max).enumerate().map(move |(index, ((&min, &mean), &max))| Line {
            step_at: answer.grid.step_at(index),
            gpu: &row.gpu,
            metric: &row.metric,
            min,
            mean,
            max,
        })
    }))
}
