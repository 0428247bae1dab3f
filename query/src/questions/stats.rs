//! `stats`: single figures of any metric over a window: its spread and trend, or for a counter its increase.

use std::collections::BTreeMap;

use gpulore_model::exported::word;
use gpulore_model::{Aggregate, Detail, Metric};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::envelope::Envelope;
use crate::figures::{self, Figures, GaugeFigures, Trend};
use crate::number::Number;
use crate::period::{Period, Scope, Span};
use crate::question::Question;
use crate::render::{Cell, Csv, NO_GPUS, Share, Text};
use crate::rows::{GpuName, HostName, Rows, Wording};
use crate::subjects::{Selection, Subjects};
use crate::totals::Totals;
use crate::trend::Direction;
use crate::{Error, energy};

const DEFAULT_METRICS: [Metric; 4] =
    [Metric::GpuUtilization, Metric::MemoryUsed, Metric::PowerDraw, Metric::Temperature];

pub(crate) struct Stats;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// Default: util, mem, power and temp.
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
    #[schemars(with = "BTreeMap<String, Figures>")]
    pub metrics: IndexMap<String, Figures>,
}

impl Question for Stats {
    const TOOL: &str = "get_gpu_stats";
    const SHORT: &str = "stats";
    const TITLE: &str = "Aggregates and the trend of any metric";
    const DESCRIPTION: &str = "Min, max, mean, percentiles and trend of any metric over a window; a counter's \
        increase; a mask's seconds per flag. Pick this for how high, how typical or whether rising. For when it \
        changed use get_gpu_history.";
    const EXAMPLES: &[(&str, &str)] = &[
        ("--since 2h", "Utilization, memory, power and heat"),
        ("-i 0 --metrics temp --since 7d", "Is GPU 0 getting hotter?"),
    ];
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(lines(answer)));

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, metrics }: Arguments) -> Result<Answer, Error> {
        let metrics = metrics.unwrap_or(DEFAULT_METRICS.into());
        let Selection { period, totals, gpus, instances, hosts } =
            Selection::observe(context, &scope, &metrics, Detail::Percentiles)?;
        let has_samples = |found: &[Aggregate]| found.iter().map(|found| found.samples > 0).collect::<Vec<_>>();
        let of_gpus = energy::aggregates(context, &period, &gpus.metrics, Detail::Percentiles)?;
        period.note_absent_metrics(context, &gpus.metrics, &has_samples(&of_gpus));
        let of_hosts = context.querier()?.aggregates(&hosts.series, period.window, Detail::Percentiles)?;
        hosts.note_absent_metrics(context, &has_samples(&of_hosts));
        let of_instances = context.querier()?.aggregates(&instances.series, period.window, Detail::Percentiles)?;
        let instance_wording = Wording { field: "MIG instances", ..Wording::gpus("highest in the first metric") };
        let host_wording = Wording { field: "hosts", kept: "first", remedy: "give host to see others" };
        Ok(Answer {
            span: period.span(),
            totals,
            gpus: rows(context, &period, gpus, &of_gpus, Wording::gpus("highest in the first metric"))?,
            instances: rows(context, &period, instances, &of_instances, instance_wording)?,
            hosts: rows(context, &period, hosts, &of_hosts, host_wording)?,
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let lines = lines(answer);
        let mut table = GpuName::table(&lines, |line| &line.gpu).ids("METRIC", |line| line.metric);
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
            .if_known()
            .prose("FLAGS", |line| line.figures.seconds_by_flag.as_ref().map(flags))
            .if_known()
            .spare(&["P99", "MEAN BEFORE", "P50", "RESETS", "OBSERVED", "MIN", "P95", "TREND"]);
        answer.span.text().paragraph(answer.totals.table()).paragraph(table.or(NO_GPUS))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        let highest = |row: &Row| {
            let highest = row.metrics.first().and_then(|(_, figures)| match (&figures.gauge, &figures.counter) {
                (Some(gauge), _) => gauge.max,
                (_, counter) => counter.as_ref()?.increase,
            });
            highest.map_or(f64::NEG_INFINITY, |number| number.0)
        };
        if answer.hosts.items.len() > answer.gpus.items.len() {
            answer.hosts.shrink(context, share, |_| 0.0)
        } else if answer.instances.items.len() > answer.gpus.items.len() {
            answer.instances.shrink(context, share, highest)
        } else {
            answer.gpus.shrink(context, share, highest)
        }
    }
}

fn rows<N>(
    context: &Context,
    period: &Period,
    subjects: Subjects<N>,
    found: &[Aggregate],
    wording: Wording,
) -> Result<Rows<Row<N>>, Error> {
    let mut figures = figures::of(context, period, &subjects.series, found)?.into_iter();
    let rows = subjects.names.into_iter().map(|subject| {
        let names = subjects.metrics.iter().map(|metric| metric.name().to_owned());
        Row { subject, metrics: names.zip(&mut figures).collect() }
    });
    Ok(Rows::first_of(context, subjects.count, rows.collect(), wording))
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

/// One metric of one GPU or host, in a table or CSV.
#[derive(Serialize, JsonSchema)]
struct Line<'a> {
    #[serde(flatten)]
    gpu: GpuName,
    metric: &'a str,
    #[serde(flatten)]
    figures: &'a Figures,
}

fn lines(answer: &Answer) -> Vec<Line<'_>> {
    let gpus = answer.gpus.items.iter().chain(&answer.instances.items).map(|row| (row.subject.clone(), &row.metrics));
    let hosts = answer.hosts.items.iter().map(|row| (GpuName::from(&row.subject), &row.metrics));
    let lines = gpus.chain(hosts).flat_map(|(gpu, metrics)| {
        metrics.iter().map(move |(metric, figures)| Line { gpu: gpu.clone(), metric, figures })
    });
    lines.collect()
}

/// `sw_power_cap 3400 s, gpu_idle 200 s`.
fn flags(seconds_by_flag: &BTreeMap<String, Number>) -> String {
    let each: Vec<_> = seconds_by_flag.iter().map(|(flag, seconds)| format!("{flag} {} s", seconds.cell())).collect();
    if each.is_empty() { "none".into() } else { each.join(", ") }
}

impl Cell for Trend {
    fn cell(&self) -> String {
        match self.direction {
            Direction::Rising | Direction::Falling => format!("{} {}/h", word(self.direction), self.per_hour.cell()),
            Direction::Flat | Direction::Unknown => word(self.direction),
        }
    }
}
