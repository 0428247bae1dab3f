//! `usage`: GPU time, waste, energy and cost over a window, split among GPUs, owners or days so that the parts add up.

use std::collections::HashMap;

use gpulore_model::time::HOUR_MS;
use gpulore_model::{Detail, Gpu, GpuId, Grouping, Metric, TopK};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Error;
use crate::breakdown::{Breakdown, Key, Order, is_of_time, sum};
use crate::context::Context;
use crate::energy::{self, JOULES_PER_KWH};
use crate::envelope::Envelope;
use crate::number::Number;
use crate::period::{Period, Scope, Span, series_of};
use crate::question::Question;
use crate::render::{Csv, Table, Text};
use crate::rows::{GpuName, row_limit};

type Amounts = gpulore_model::Usage;

const OTHER: &str = "other";

/// A GPU's key is its UUID, which its index stands in for.
const SPARE: [&str; 8] =
    ["KEY", "IDLE GPU-h", "kWh", "ALLOCATED GPU-h", "BUSY GPU-h", "HELD GPU-h", "UNUSED GPU-h", "UNUSED COST"];

pub(crate) struct Usage;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// A local month in place of a window: 2026-11, `this` or `last`.
    month: Option<String>,
    /// What a row stands for. Default: `gpu`.
    group_by: Option<Grouping>,
    /// Splits each group again.
    then_by: Option<Grouping>,
    /// The most of what comes first. Default: `held`; days and weeks in order.
    sort: Option<Sort>,
    /// How many groups; the rest are summed as `other`. Default: 20, and all days or weeks.
    limit: Option<u32>,
    /// In any currency. Adds `cost` and `unused_cost`.
    price_per_gpu_hour: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sort {
    Held,
    Idle,
    Energy,
    Unused,
    Cost,
}

impl Sort {
    fn heading(self) -> &'static str {
        match self {
            Self::Held => "HELD GPU-h",
            Self::Idle => "IDLE GPU-h",
            Self::Energy => "kWh",
            Self::Unused => "UNUSED GPU-h",
            Self::Cost => "COST",
        }
    }

    fn rank(self, amounts: &Amounts) -> f64 {
        let amount = match self {
            Self::Held => amounts.held_ms.or(amounts.allocated_ms).or(amounts.busy_ms),
            Self::Idle => amounts.idle_ms,
            Self::Energy => amounts.energy_joules,
            Self::Unused => amounts.unused_ms,
            Self::Cost => billed_ms(amounts),
        };
        amount.unwrap_or(f64::NEG_INFINITY)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    pub group_by: Grouping,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub then_by: Option<Grouping>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sort: Option<Sort>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub price_per_gpu_hour: Option<Number>,
    pub total: UsageFigures,
    /// Groups before the limit.
    pub count: usize,
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Group {
    /// Null for what nobody held, `unknown` for an owner that is not known, `other` for the sum past the limit.
    pub key: Option<String>,
    /// The same for `then_by`.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub then_key: Option<Option<String>>,
    #[serde(flatten)]
    pub gpu: Option<GpuName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(flatten)]
    pub figures: UsageFigures,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct UsageFigures {
    /// Time with a compute process on the GPU.
    pub held_gpu_hours: Option<Number>,
    /// Utilization times time.
    pub busy_gpu_hours: Option<Number>,
    /// Held minus busy.
    pub idle_gpu_hours: Option<Number>,
    pub energy_kwh: Option<Number>,
    /// Time for which a scheduler gave the GPU to a job. Null without a source of allocations.
    pub allocated_gpu_hours: Option<Number>,
    /// The whole minutes in which a holder or an allocation did no work at all.
    pub unused_gpu_hours: Option<Number>,
    pub memory_gib_hours: Option<Number>,
    /// With a price: of allocated hours where those are known, else of held ones.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub cost: Option<Option<Number>>,
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "given")]
    pub unused_cost: Option<Option<Number>>,
    #[serde(skip)]
    amounts: Amounts,
}

/// Tells a field that is null from one that is left out.
fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

fn billed_ms(amounts: &Amounts) -> Option<f64> {
    amounts.billed_ms.or(amounts.allocated_ms).or(amounts.held_ms)
}

impl From<Amounts> for UsageFigures {
    fn from(amounts: Amounts) -> Self {
        Self::new(amounts, None)
    }
}

impl UsageFigures {
    fn new(amounts: Amounts, price: Option<Number>) -> Self {
        let scaled = |amount: Option<f64>, unit: f64| amount.map(|amount| Number::significant(amount / unit, 6));
        let hours = |ms: Option<f64>| scaled(ms, HOUR_MS as f64);
        let cost = |ms: Option<f64>| price.map(|price| ms.map(|ms| Number::money(price.0 * ms / HOUR_MS as f64)));
        Self {
            held_gpu_hours: hours(amounts.held_ms),
            busy_gpu_hours: hours(amounts.busy_ms),
            idle_gpu_hours: hours(amounts.idle_ms),
            energy_kwh: scaled(amounts.energy_joules, JOULES_PER_KWH),
            allocated_gpu_hours: hours(amounts.allocated_ms),
            unused_gpu_hours: hours(amounts.unused_ms),
            memory_gib_hours: scaled(amounts.memory_mib_ms, 1024.0 * HOUR_MS as f64),
            cost: cost(billed_ms(&amounts)),
            unused_cost: cost(amounts.unused_ms),
            amounts,
        }
    }
}

impl Question for Usage {
    const TOOL: &str = "get_gpu_usage";
    const SHORT: &str = "usage";
    const TITLE: &str = "Who used how many GPU-hours and kWh?";
    const DESCRIPTION: &str = "GPU-hours allocated, held, busy and unused, with kWh and cost, by GPU, owner, job or \
        day. Pick this for accounting, or sort by unused for who wasted GPUs. For how each job ended use list_jobs.";
    const EXAMPLES: &[(&str, &str)] = &[
        ("--group-by user --since 7d", "Who used the week"),
        ("--group-by job --sort unused", "Which jobs left GPUs idle"),
    ];
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| {
        let csv = Csv::of(&answer.groups);
        if answer.then_by.is_some() { csv } else { csv.without("then_key") }
    });

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, arguments: Arguments) -> Result<Answer, Error> {
        let Arguments { mut scope, month, group_by, then_by, sort, limit, price_per_gpu_hour } = arguments;
        let group_by = group_by.unwrap_or_default();
        // A client that fills in every argument gives both the same value.
        let then_by = then_by.filter(|&then_by| then_by != group_by);
        if let Some(month) = month {
            scope.when.set_month(context, &month)?;
        }
        let period = Period::observe(context, &scope, Metric::GpuUtilization)?;
        let rank = |amounts: &Amounts| sort.unwrap_or(Sort::Held).rank(amounts);
        let ranked = Order { rank: Some(&rank), limit: row_limit(limit, 20) };
        let order = |grouping| match then_by {
            _ if !is_of_time(grouping) => ranked,
            Some(_) => Order { rank: None, limit: usize::MAX },
            None => Order { rank: sort.and(ranked.rank), limit: row_limit(limit, usize::MAX) },
        };
        let groupings: Vec<Grouping> = [group_by].into_iter().chain(then_by).collect();
        let breakdown = Breakdown::read(context, &period, &groupings, TopK { rank: &rank, limit: ranked.limit })?;
        note_methods(context, &period)?;

        let price = price_per_gpu_hour.map(Number);
        let count = breakdown.count();
        let total = breakdown.total();
        let rows = breakdown.into_rows(order(group_by), then_by.map(order));
        let listed =
            rows.iter().filter(|((key, then_key), _)| ![Some(key), then_key.as_ref()].contains(&Some(&Key::Other)));
        note_cut(context, listed.count(), count);
        if price.is_some() && rows.iter().any(|(_, amounts)| amounts.unused_ms > billed_ms(amounts).map(|ms| 1.01 * ms))
        {
            context.note(
                "Cost is of allocated hours. Unused ones also count what was held beyond those, so they can cost more.",
            );
        }
        let gpus = period.by_id();
        let group = |((key, then_key), amounts)| Group::new(key, then_key, UsageFigures::new(amounts, price), &gpus);
        Ok(Answer {
            span: period.span(),
            group_by,
            then_by,
            sort,
            price_per_gpu_hour: price,
            total: UsageFigures::new(total, price),
            count,
            groups: rows.into_iter().map(group).collect(),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let total =
            Group { key: Some("TOTAL".into()), then_key: None, gpu: None, pid: None, figures: answer.total.clone() };
        let rows: Vec<&Group> = answer.groups.iter().chain([&total]).collect();
        let name = |key: &Option<String>| key.clone().unwrap_or("(nobody)".into());
        // `TOTAL` and `other` must stay in view where the keys are left out.
        let label =
            |group: &Group| group.key.clone().filter(|_| answer.group_by == Grouping::Gpu && group.gpu.is_none());
        let money = |cost: Option<Option<Number>>| cost.flatten().map(|cost| format!("{:.2}", cost.0));
        let table = Table::of(&rows)
            .hosts(|group| group.gpu.as_ref()?.host.as_deref())
            .left("GPU", |group| group.gpu.as_ref().map_or(label(group), GpuName::short))
            .if_known()
            .ids("KEY", |group| label(group).is_none().then(|| name(&group.key)))
            .left("THEN", |group| group.then_key.as_ref().map(name))
            .if_known()
            .right("ALLOCATED GPU-h", |group| group.figures.allocated_gpu_hours)
            .if_known()
            .right("HELD GPU-h", |group| group.figures.held_gpu_hours)
            .right("BUSY GPU-h", |group| group.figures.busy_gpu_hours)
            .right("IDLE GPU-h", |group| group.figures.idle_gpu_hours)
            .right("UNUSED GPU-h", |group| group.figures.unused_gpu_hours)
            .if_known()
            .right("kWh", |group| group.figures.energy_kwh)
            .right("COST", |group| money(group.figures.cost))
            .if_known()
            .right("UNUSED COST", |group| money(group.figures.unused_cost))
            .if_known()
            .spare(if answer.group_by == Grouping::Gpu { &SPARE } else { &SPARE[1..] })
            .sorted_by(Some(answer.sort.unwrap_or(Sort::Held).heading()));
        answer.span.text().paragraph(table.or(""))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        let Some(most) = answer.groups.len().checked_sub(2).filter(|&most| most > 0) else { return false };
        let rest = answer.groups.split_off(((most as f64 * share) as usize).max(1));
        note_cut(context, answer.groups.len(), answer.count);
        let figures = UsageFigures::new(sum(rest.iter().map(|group| group.figures.amounts)), answer.price_per_gpu_hour);
        answer.groups.push(Group::new(Key::Other, answer.then_by.map(|_| Key::Other), figures, &HashMap::new()));
        true
    }
}

fn note_cut(context: &Context, listed: usize, count: usize) {
    if listed < count {
        let rest = format!("the rest are summed as \"{OTHER}\"");
        context.truncated("groups", format!("Only {listed} of {count} groups are listed; {rest}."));
    }
}

impl Group {
    fn new(key: Key, then_key: Option<Key>, figures: UsageFigures, gpus: &HashMap<GpuId, &Gpu>) -> Self {
        let place = |key: &Key| match key {
            Key::Gpu(gpu) => Some((*gpu, None)),
            Key::Process { gpu, pid, .. } => Some((*gpu, *pid)),
            _ => None,
        };
        let (gpu, pid) = place(&key).max(then_key.as_ref().and_then(place)).unzip();
        let name = |key: Key| match key {
            Key::Nobody => None,
            Key::Unknown => Some("unknown".into()),
            Key::Other => Some(OTHER.into()),
            Key::Named(name) | Key::Process { label: name, .. } => Some(name),
            Key::Gpu(id) => gpus
                .get(&id)
                .map(|gpu| gpu.info.uuid.clone().unwrap_or_else(|| format!("{} of {}", gpu.label(), gpu.host))),
        };
        let gpu = gpu.and_then(|id| gpus.get(&id)).map(|&gpu| gpu.into());
        Self { key: name(key), then_key: then_key.map(name), gpu, pid: pid.flatten(), figures }
    }
}

/// Says where a figure rests on less than usual.
fn note_methods(context: &Context, period: &Period) -> Result<(), Error> {
    period.note_unread_lists(context)?;
    if context.hides_processes {
        context.note("All but busy time and energy is null, since process data is switched off by --no-processes.");
    }
    if period.gpus.iter().any(Gpu::is_mig) {
        context.note("Usage is that of the whole physical GPU.");
    }
    let metrics = [Metric::GpuUtilization, Metric::Energy, Metric::PowerDraw];
    let found = context.querier()?.aggregates(&series_of(&period.physical(), &metrics), period.window, Detail::Mean)?;
    let has: Vec<[bool; 3]> =
        found.as_chunks().0.iter().map(|found| found.each_ref().map(|found| found.samples > 0)).collect();
    let note_where = |applies: fn([bool; 3]) -> bool, what: &str| {
        let places: Vec<_> =
            (0..has.len()).filter(|&place| period.observed_ms[place] > 0 && applies(has[place])).collect();
        if !places.is_empty() {
            context.note(format!("{what} {}.", period.name(places)));
        }
    };
    note_where(
        |[utilization, _, _]| !utilization,
        "Utilization is not known, so busy and idle time, and holders' unused time, leave out",
    );
    note_where(|[_, energy, power]| !energy && power, energy::FROM_POWER);
    note_where(|[_, energy, power]| !energy && !power, "Power is not known, so energy leaves out");
    Ok(())
}
