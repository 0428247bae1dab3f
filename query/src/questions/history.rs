//! `history`: metrics as series of equal steps, each step with its minimum, mean and maximum.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpulore_model::time::{HOUR_MS, format_duration_ms, parse_duration_ms};
use gpulore_model::{Detail, FlagTimes, Metric, MetricKind, Step, Steps, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::envelope::Envelope;
use crate::error::in_argument;
use crate::number::Number;
use crate::period::{Period, Scope, Span};
use crate::question::Question;
use crate::render::{Bars, Csv, NO_GPUS, Text};
use crate::rows::{GpuName, HostName, Rows, Wording};
use crate::series::{AGENT_SERIES_BYTES, Grid, MAX_POINTS, Merger, Series, column, merge_steps};
use crate::subjects::{Selection, Subjects};
use crate::totals::Totals;
use crate::{Error, flags};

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
    /// Of the GPUs in MIG mode, with `sm_active_percent` in place of utilization.
    #[serde(default, skip_serializing_if = "Rows::is_empty")]
    pub instances: Rows<Row>,
    /// Only where a host's metric was asked for.
    #[serde(default, skip_serializing_if = "Rows::is_empty")]
    pub hosts: Rows<Row<HostName>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Row<S = GpuName> {
    #[serde(flatten)]
    pub subject: S,
    pub metric: String,
    #[serde(default)]
    pub unit: String,
    #[serde(flatten)]
    pub columns: Columns,
    #[serde(skip)]
    source: Source,
    /// Its peak as a share of the highest peak of its metric.
    #[serde(skip)]
    height: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Columns {
    pub min: Vec<Option<Number>>,
    /// One value a step, null where the step has no sample. A mask has one only where it did not change.
    pub mean: Vec<Option<Number>>,
    pub max: Vec<Option<Number>>,
    /// For a mask: how long each flag was set in each step. One that never was is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_by_flag: Option<BTreeMap<String, Vec<Option<Number>>>>,
}

/// What a row's columns are made from, which is kept for making them coarser.
#[derive(Clone, Debug, Default)]
struct Source {
    steps: Series,
    mask: Option<(Metric, Vec<Option<FlagTimes>>)>,
}

impl Source {
    fn columns(&self) -> Columns {
        let mean = |step: &Step| {
            let rounded =
                Number::derived(step.mean).0.max(Number::sampled(step.min).0).min(Number::sampled(step.max).0);
            (self.mask.is_none() || step.min == step.max).then_some(Number(rounded))
        };
        Columns {
            min: column(&self.steps, |step| Number::sampled(step.min)),
            mean: self.steps.iter().map(|step| mean(step.as_ref()?)).collect(),
            max: column(&self.steps, |step| Number::sampled(step.max)),
            seconds_by_flag: self.mask.as_ref().map(|(metric, times)| {
                let bits: BTreeSet<u64> = times.iter().flatten().flat_map(|step| step.set_ms.keys().copied()).collect();
                let seconds = |bit, step: &FlagTimes| Number::seconds(step.set_ms.get(&bit).copied().unwrap_or(0));
                let column = |bit| times.iter().map(|step| Some(seconds(bit, step.as_ref()?))).collect();
                bits.into_iter().map(|bit| (metric.info().flag_name(bit), column(bit))).collect()
            }),
        }
    }
}

impl<S> Row<S> {
    fn coarsen(&mut self, merger: &Merger) {
        merger.merge(&mut self.source.steps, merge_steps);
        if let Some((_, times)) = &mut self.source.mask {
            merger.merge(times, |mut earlier, later| {
                earlier += &later;
                earlier
            });
        }
        self.columns = self.source.columns();
    }
}

impl Question for History {
    const TOOL: &str = "get_gpu_history";
    const SHORT: &str = "history";
    const TITLE: &str = "Any metric as a series";
    const DESCRIPTION: &str = "Any metric as a series of steps, each with min, mean and max. Pick this to see when \
        something changed, or to chart it. If single figures will do, get_gpu_stats is far smaller.";
    const EXAMPLES: &[(&str, &str)] =
        &[("--since 24h", "The day's utilization"), ("--metrics mem,power --csv", "For a spreadsheet")];
    const AGENT_BYTES: usize = AGENT_SERIES_BYTES;
    const CSV: Option<fn(&Answer) -> Csv> = Some(step_by_step);

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, metrics, points, step }: Arguments) -> Result<Answer, Error> {
        let metrics = metrics.unwrap_or(vec![Metric::GpuUtilization]);
        let step_ms = step.as_deref().map(parse_duration_ms).transpose().map_err(in_argument("step"))?;
        let Selection { period, totals, gpus, instances, hosts } =
            Selection::observe(context, &scope, &metrics, Detail::Mean)?;
        let steps = match step_ms {
            Some(step_ms) => steps_of_length(context, &period, step_ms)?,
            None => Steps::round(period.window, points.unwrap_or(60) as usize, period.shortest_step_ms()),
        };
        let grid = Grid::bounded(context, steps, gpus.series.len() + instances.series.len() + hosts.series.len());
        let series = rows(context, &gpus, grid.steps, "series")?;
        period.note_absent_metrics(context, &gpus.metrics, &has_samples(&series));
        let of_hosts = rows(context, &hosts, grid.steps, "series of hosts")?;
        hosts.note_absent_metrics(context, &has_samples(&of_hosts));
        let instances = rows(context, &instances, grid.steps, "series of MIG instances")?;
        Ok(Answer { span: period.span(), totals, grid, series, instances, hosts: of_hosts })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let mut charts = Vec::new();
        for (gpu, metric, columns) in all_series(answer) {
            let is_a_gauge = Metric::from_name(metric).is_some_and(|metric| metric.kind() == MetricKind::Gauge);
            let means =
                (is_a_gauge && !["MiB", "flag", "state"].contains(&unit_of(metric))).then_some(&columns.mean[..]);
            charts.push(Chart {
                gpu: gpu.clone(),
                name: metric.into(),
                lows: &columns.min,
                highs: &columns.max,
                means,
            });
            for (flag, seconds) in columns.seconds_by_flag.iter().flatten() {
                charts.push(Chart {
                    gpu: gpu.clone(),
                    name: format!("  seconds of {flag}"),
                    lows: seconds,
                    highs: seconds,
                    means: None,
                });
            }
        }
        // One scale for each metric, so that GPUs can be compared.
        let mut tops: HashMap<&str, f64> = HashMap::new();
        for chart in &charts {
            let top = tops.entry(&chart.name).or_insert(if unit_of(&chart.name) == "percent" { 100.0 } else { 0.0 });
            *top = top.max(extreme(chart.highs, f64::max).map_or(0.0, |highest| highest.0));
        }
        let table = GpuName::table(&charts, |chart| &chart.gpu)
            .ids("METRIC", |chart| &chart.name)
            .right("MIN", |chart| extreme(chart.lows, f64::min))
            .right("MAX", |chart| extreme(chart.highs, f64::max))
            .bars("", |chart| match chart.means {
                Some(means) => Bars::of_means(means, tops[chart.name.as_str()]),
                None => Bars::of_maxima(chart.highs, tops[chart.name.as_str()]),
            })
            .spare(&["MIN"]);
        let what = match charts.iter().filter(|chart| chart.means.is_some()).count() {
            0 => "maxima",
            count if count == charts.len() => "means",
            _ => "means (for memory and counts, maxima)",
        };
        let text = answer.span.text().paragraph(answer.totals.table());
        text.paragraph(table.or(NO_GPUS)).paragraph(answer.grid.legend(&charts, what))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        match answer.grid.coarsen(context, share) {
            Some(merger) => {
                answer.series.items.iter_mut().chain(&mut answer.instances.items).for_each(|row| row.coarsen(&merger));
                answer.hosts.items.iter_mut().for_each(|row| row.coarsen(&merger));
                true
            }
            None if answer.hosts.items.len() > answer.series.items.len() => {
                answer.hosts.shrink(context, share, |row| row.height)
            }
            None if answer.instances.items.len() > answer.series.items.len() => {
                answer.instances.shrink(context, share, |row| row.height)
            }
            None => answer.series.shrink(context, share, |row| row.height),
        }
    }
}

/// `field` names the list in the note on a cut.
fn rows<N: Clone>(
    context: &Context,
    subjects: &Subjects<N>,
    steps: Steps,
    field: &'static str,
) -> Result<Rows<Row<N>>, Error> {
    let Subjects { names, count, metrics, series } = subjects;
    let found = context.querier()?.steps(series, steps)?;
    let covered_ms: Vec<i64> =
        found.iter().map(|steps| steps.iter().flatten().map(|step| step.covered_ms).sum()).collect();
    let flag_times = flags::read(context, series, &covered_ms, steps)?;
    let peaks: Vec<_> =
        found.iter().map(|steps| steps.iter().flatten().map(|step| step.max).reduce(f64::max)).collect();
    let highest_of =
        |column| peaks.iter().skip(column).step_by(metrics.len()).flatten().fold(f64::MIN_POSITIVE, |a, &b| a.max(b));
    let highest: Vec<f64> = (0..metrics.len()).map(highest_of).collect();
    let rows = found.into_iter().zip(flag_times).enumerate().map(|(place, (steps, times))| {
        let metric = series[place].metric;
        let known = |times: Vec<FlagTimes>| times.into_iter().map(|step| (step.known_ms > 0).then_some(step)).collect();
        let source = Source { steps, mask: times.map(|times| (metric, known(times))) };
        Row {
            subject: names[place / metrics.len()].clone(),
            metric: metric.name().into(),
            unit: metric.info().unit.into(),
            columns: source.columns(),
            source,
            height: peaks[place].map_or(f64::NEG_INFINITY, |peak| peak / highest[place % metrics.len()]),
        }
    });
    let wording =
        Wording { field, kept: "highest of each metric", remedy: "give host or index, or ask for fewer metrics" };
    Ok(Rows::first_of(context, count * metrics.len(), rows.collect(), wording))
}

fn has_samples<N>(rows: &Rows<Row<N>>) -> Vec<bool> {
    rows.items.iter().map(|row| row.source.steps.iter().any(Option::is_some)).collect()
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

fn all_series(answer: &Answer) -> impl Iterator<Item = (GpuName, &str, &Columns)> {
    let gpus = answer
        .series
        .items
        .iter()
        .chain(&answer.instances.items)
        .map(|row| (row.subject.clone(), row.metric.as_str(), &row.columns));
    gpus.chain(answer.hosts.items.iter().map(|row| (GpuName::from(&row.subject), row.metric.as_str(), &row.columns)))
}

/// One line of the table.
struct Chart<'a> {
    gpu: GpuName,
    name: String,
    lows: &'a [Option<Number>],
    highs: &'a [Option<Number>],
    /// Where the bars are of these. A long step's maximum is 100% on any GPU that works at all.
    means: Option<&'a [Option<Number>]>,
}

fn unit_of(metric: &str) -> &'static str {
    Metric::from_name(metric).map_or("", |metric| metric.info().unit)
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
        gpu: GpuName,
        metric: &'a str,
        seconds_by_flag: Option<BTreeMap<&'a str, Option<Number>>>,
        min: Option<Number>,
        mean: Option<Number>,
        max: Option<Number>,
        unit: &'a str,
    }
    Csv::of(all_series(answer).flat_map(|(gpu, metric, columns)| {
        (0..columns.max.len()).map(move |index| {
            let at_step = |column: &[Option<Number>]| column.get(index).copied().flatten();
            let flags = columns.seconds_by_flag.as_ref();
            Line {
                step_at: answer.grid.step_at(index),
                gpu: gpu.clone(),
                metric,
                seconds_by_flag: flags.map(|flags| flags.iter().map(|(flag, all)| (&**flag, at_step(all))).collect()),
                min: at_step(&columns.min),
                mean: at_step(&columns.mean),
                max: at_step(&columns.max),
                unit: unit_of(metric),
            }
        })
    }))
}
