//! `usage`: GPU time and energy over a window, split among GPUs, hosts or owners so that the parts add up.

use std::collections::{BTreeMap, HashMap};

use gpulore_model::time::HOUR_MS;
use gpulore_model::{Detail, Gpu, GpuId, Grouping, Metric, TopK, UsageGroup, UsageKey, UsageReport};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::context::Context;
use crate::energy;
use crate::envelope::Envelope;
use crate::number::Number;
use crate::period::{Period, Scope, Span, series_of};
use crate::question::Question;
use crate::render::{Csv, Table, Text};
use crate::rows::{GpuName, row_limit};

const JOULES_PER_KWH: f64 = 3.6e6;

type Amounts = gpulore_model::Usage;

pub(crate) struct Usage;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    #[serde(flatten)]
    scope: Scope,
    /// What a row stands for. Default: `gpu`.
    group_by: Option<Grouping>,
    /// What comes first: the most `held` (the default), `idle` or `energy`.
    sort: Option<Sort>,
    /// How many groups; the rest are summed as `other`. Default: 20.
    limit: Option<u32>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Sort {
    Held,
    Idle,
    Energy,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub span: Span,
    pub group_by: Grouping,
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
    #[serde(skip)]
    amounts: Amounts,
}

impl From<Amounts> for UsageFigures {
    fn from(amounts: Amounts) -> Self {
        let scaled = |amount: Option<f64>, unit: f64| amount.map(|amount| Number::significant(amount / unit, 6));
        Self {
            held_gpu_hours: scaled(amounts.held_ms, HOUR_MS as f64),
            busy_gpu_hours: scaled(amounts.busy_ms, HOUR_MS as f64),
            idle_gpu_hours: scaled(amounts.idle_ms, HOUR_MS as f64),
            energy_kwh: scaled(amounts.energy_joules, JOULES_PER_KWH),
            amounts,
        }
    }
}

impl Question for Usage {
    const TOOL: &str = "get_gpu_usage";
    const SHORT: &str = "usage";
    const TITLE: &str = "Who used how many GPU-hours and kWh?";
    const DESCRIPTION: &str = "GPU-hours held, busy and idle, and energy in kWh, over a window, grouped by GPU, host, \
        user, process, container, pod, namespace or Slurm job. Groups add up to the total. Pick this for accounting, \
        or sort by idle to learn who wasted GPUs.";
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.groups));

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { scope, group_by, sort, limit }: Arguments) -> Result<Answer, Error> {
        let group_by = group_by.unwrap_or_default();
        let period = Period::observe(context, &scope, Metric::GpuUtilization)?;
        let rank = |amounts: &Amounts| {
            let amount = match sort.unwrap_or(Sort::Held) {
                Sort::Held => amounts.held_ms,
                Sort::Idle => amounts.idle_ms,
                Sort::Energy => amounts.energy_joules,
            };
            amount.unwrap_or(f64::NEG_INFINITY)
        };
        let limit = row_limit(limit, 20);
        // Hosts are summed from all their GPUs, so no GPU may be left out.
        let top = group_by.needs_processes().then_some(TopK { rank: &rank, limit });
        let UsageReport { groups: mut found, omitted } =
            context.querier()?.usage(&period.physical_ids(), period.window, group_by, top)?;
        note_methods(context, &period)?;
        let gpus = period.by_id();
        if group_by == Grouping::Host {
            found = by_host(found, &gpus);
        }
        found.sort_by(|a, b| {
            rank(&b.usage).total_cmp(&rank(&a.usage)).then_with(|| tie_break(&a.key).cmp(&tie_break(&b.key)))
        });

        let with_omitted = |groups: &[UsageGroup]| sum(groups.iter().map(|group| group.usage).chain([omitted.usage]));
        let count = found.len() + omitted.groups;
        let total = with_omitted(&found);
        let rest = found.split_off(limit.min(found.len()));
        let groups = found.into_iter().map(|group| Group::new(group, &gpus)).collect();
        let mut answer = Answer { span: period.span(), group_by, total: total.into(), count, groups };
        if count > limit {
            answer.add_other(context, with_omitted(&rest));
        }
        Ok(answer)
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let total = Group { key: Some("TOTAL".into()), gpu: None, pid: None, figures: answer.total.clone() };
        let rows: Vec<&Group> = answer.groups.iter().chain([&total]).collect();
        let table = Table::of(&rows)
            .hosts(|group| group.gpu.as_ref()?.host.as_deref())
            .left("GPU", |group| group.gpu.as_ref().and_then(GpuName::short))
            .if_known()
            .left("KEY", |group| group.key.as_deref().unwrap_or("(nobody)"))
            .right("HELD GPU-h", |group| group.figures.held_gpu_hours)
            .right("BUSY GPU-h", |group| group.figures.busy_gpu_hours)
            .right("IDLE GPU-h", |group| group.figures.idle_gpu_hours)
            .right("kWh", |group| group.figures.energy_kwh);
        answer.span.text().paragraph(table.or(""))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        let Some(most) = answer.groups.len().checked_sub(2).filter(|&most| most > 0) else { return false };
        let rest = answer.groups.split_off(((most as f64 * share) as usize).max(1));
        answer.add_other(context, sum(rest.iter().map(|group| group.figures.amounts)));
        true
    }
}

impl Answer {
    fn add_other(&mut self, context: &Context, rest: Amounts) {
        let listed = self.groups.len();
        let count = self.count;
        context.truncated(
            "groups",
            format!("Only {listed} of {count} groups are listed; the rest are summed as \"other\"."),
        );
        self.groups.push(Group { key: Some("other".into()), gpu: None, pid: None, figures: rest.into() });
    }
}

impl Group {
    fn new(UsageGroup { key, usage }: UsageGroup, gpus: &HashMap<GpuId, &Gpu>) -> Self {
        let (key, gpu, pid) = match key {
            UsageKey::Nobody => (None, None, None),
            UsageKey::Unknown => (Some("unknown".into()), None, None),
            UsageKey::Named(name) => (Some(name), None, None),
            UsageKey::Gpu(id) => {
                let gpu = gpus.get(&id);
                (
                    gpu.map(|gpu| gpu.info.uuid.clone().unwrap_or_else(|| format!("{} of {}", gpu.label(), gpu.host))),
                    gpu,
                    None,
                )
            }
            UsageKey::Process(id, process) => (Some(process.label()), gpus.get(&id), Some(process.pid)),
        };
        Self { key, gpu: gpu.map(|&gpu| gpu.into()), pid, figures: usage.into() }
    }
}

fn sum(amounts: impl Iterator<Item = Amounts>) -> Amounts {
    amounts.fold(Amounts::default(), |mut sum, amounts| {
        sum += amounts;
        sum
    })
}

/// Makes the order of equal groups the same each time.
fn tie_break(key: &UsageKey) -> (u8, Option<GpuId>, u32, &str) {
    match key {
        UsageKey::Gpu(id) => (0, Some(*id), 0, ""),
        UsageKey::Process(id, process) => (0, Some(*id), process.pid, ""),
        UsageKey::Named(name) => (0, None, 0, name),
        UsageKey::Unknown => (1, None, 0, ""),
        UsageKey::Nobody => (2, None, 0, ""),
    }
}

fn by_host(by_gpu: Vec<UsageGroup>, gpus: &HashMap<GpuId, &Gpu>) -> Vec<UsageGroup> {
    let mut hosts: BTreeMap<&str, Amounts> = BTreeMap::new();
    for UsageGroup { key, usage } in by_gpu {
        if let UsageKey::Gpu(id) = key
            && let Some(gpu) = gpus.get(&id)
        {
            *hosts.entry(&gpu.host).or_default() += usage;
        }
    }
    hosts.into_iter().map(|(host, usage)| UsageGroup { key: UsageKey::Named(host.into()), usage }).collect()
}

/// Says where a figure rests on less than usual.
fn note_methods(context: &Context, period: &Period) -> Result<(), Error> {
    period.note_unread_lists(context)?;
    if context.hides_processes {
        context.note("Held and idle time are null, since process data is switched off by --no-processes.");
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
    note_where(|[utilization, _, _]| !utilization, "Utilization is not known, so busy and idle time leave out");
    note_where(|[_, energy, power]| !energy && power, energy::FROM_POWER);
    note_where(|[_, energy, power]| !energy && !power, "Power is not known, so energy leaves out");
    Ok(())
}
