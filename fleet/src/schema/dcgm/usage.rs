//! What each allocation used: sums over the points that carry its labels. Jobs that share a GPU get equal parts, and
//! MIG instances parts as large as their memory. Held and idle time need processes, so they are unknown.

use std::collections::{HashMap, HashSet};

use gpulore_model::dcgm::key;
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Aggregate, Detail, GpuId, Grouping, Metric, ProcessFilter, ReadError, SeriesRef, Usage, Window};

use super::context::Context;
use super::dialect::{BY_GPU, BY_INSTANCE};
use super::series;
use super::terms::{MOST_GRID_POINTS, Method, Terms, either};
use crate::shares::{Holder, Share};
use crate::transport::{Fold, LONGEST_RANGE_MS, Matchers, Selector, labels, subquery};

/// Of all GPUs in one subquery. Prometheus holds 50 million points for a query, and this one has three of each.
const MOST_MINUTES: i64 = 10_000_000;

/// In the order of a batch's terms. Each counts scrapes, times a reading where it has one.
#[derive(Clone, Copy)]
enum Amount {
    Observed,
    Percent,
    Unused,
    Watts,
    Mib,
}

const AMOUNTS: usize = 5;
type Sums = [Option<f64>; AMOUNTS];

pub fn shares(
    context: &Context,
    gpus: &[GpuId],
    window: Window,
    groupings: &[Grouping],
) -> Result<Vec<Share>, ReadError> {
    let stamps = context.api.stamps(window, context.interval_ms());
    if gpus.is_empty() || stamps.length_ms() == 0 {
        return Ok(Vec::new());
    }
    let by = context.dialect.by_owner(groupings);
    let terms = context.terms(Window::new(stamps.end, stamps.end));
    let mut sums: HashMap<(GpuId, Holder), Sums> = HashMap::new();
    let mut holders: HashSet<Holder> = HashSet::new();
    let metrics = [Metric::GpuUtilization, Metric::MemoryUsed, Metric::PowerDraw];
    for (method, gpus) in context.by_method(&metrics, gpus, stamps)? {
        for batch in context.batches(&gpus, method) {
            let asked: HashSet<&GpuId> = batch.gpus.iter().collect();
            let minutes = MOST_MINUTES / batch.gpus.len().max(1) as i64;
            let longest_ms = match method {
                Method::Raw => (minutes * MINUTE_MS).min(LONGEST_RANGE_MS),
                _ => (MOST_GRID_POINTS as i64 * context.interval_ms()).clamp(MINUTE_MS, LONGEST_RANGE_MS),
            };
            let count = (stamps.length_ms() + longest_ms - 1) / longest_ms;
            for place in 0..count {
                let start = stamps.start + place * longest_ms;
                let part = Window::new(start, (start + longest_ms).min(stamps.end));
                let sum = Sum { terms, matchers: &batch.matchers, length_ms: part.length_ms(), by: &by };
                let all = if method == Method::Raw { sum.raw() } else { sum.merged().unwrap_or_default() };
                // One request each, so that only one answer is held.
                for (amount, term) in all.iter().enumerate().filter_map(|(amount, term)| Some((amount, term.as_ref()?)))
                {
                    for row in context.api.query(term, part.end)? {
                        let gpu = context.inventory.card(&row.labels).filter(|gpu| asked.contains(gpu));
                        let Some((gpu, value)) = gpu.zip(row.value()) else { continue };
                        let holder = context.dialect.holder(&row.labels);
                        let holder = holders.get(&holder).cloned().unwrap_or(holder);
                        holders.insert(holder.clone());
                        *sums.entry((gpu, holder)).or_default()[amount].get_or_insert(0.0) += value;
                    }
                }
            }
        }
    }
    note_methods(context, groupings);
    let energy = Energy::read(context, gpus, window, &sums)?;
    let share = |((gpu, holder), sums): ((GpuId, Holder), Sums)| {
        let usage = Usage { energy_joules: energy.of(gpu, &sums), ..usage(context.interval_ms(), &holder, &sums) };
        Share { gpu, holder, usage }
    };
    Ok(sums.into_iter().map(share).collect())
}

fn usage(interval_ms: i64, holder: &Holder, sums: &Sums) -> Usage {
    let ms = |amount: Amount| sums[amount as usize].map(|sum| sum * interval_ms as f64);
    let allocated_ms = match holder {
        Holder::Known(_) => ms(Amount::Observed),
        Holder::Nobody => Some(0.0),
        Holder::Unknown => None,
    };
    let busy_ms = ms(Amount::Percent).map(|percent_ms| percent_ms / 100.0);
    let unused_ms = busy_ms.and(allocated_ms).map(|most_ms| ms(Amount::Unused).unwrap_or(0.0).min(most_ms));
    Usage {
        busy_ms,
        allocated_ms,
        billed_ms: allocated_ms,
        unused_ms,
        memory_mib_ms: ms(Amount::Mib),
        ..Usage::default()
    }
}

fn note_methods(context: &Context, groupings: &[Grouping]) {
    context.note_resolution();
    if !context.dialect.names_jobs() {
        let why = format!(
            "No series has a label {} or {}, so it is not known whose the GPUs were.",
            key::POD,
            key::SLURM_JOB
        );
        if groupings.iter().any(|grouping| grouping.needs_processes()) {
            context.api.incomplete(why);
        } else {
            context.api.note(why);
        }
    } else if groupings
        .iter()
        .filter_map(|grouping| grouping.label())
        .any(|label| context.dialect.label_of(label).is_none())
    {
        context.api.incomplete("dcgm-exporter's series do not name that kind of owner; group by job, gpu or host.");
    }
}

/// Each GPU's counter says how much there was, and its power whose that was.
struct Energy {
    /// For each GPU, which amount is a holder's weight, and the joules of one unit of it.
    rates: HashMap<GpuId, (Amount, f64)>,
}

impl Energy {
    fn read(
        context: &Context,
        gpus: &[GpuId],
        window: Window,
        sums: &HashMap<(GpuId, Holder), Sums>,
    ) -> Result<Self, ReadError> {
        let mut totals: HashMap<GpuId, [f64; AMOUNTS]> = HashMap::new();
        for ((gpu, _), own) in sums {
            let total = totals.entry(*gpu).or_default();
            total.iter_mut().zip(own).for_each(|(total, own)| *total += own.unwrap_or(0.0));
        }
        let counters: Vec<_> = gpus.iter().map(|&gpu| SeriesRef::of_gpu(gpu, Metric::Energy)).collect();
        let counters = series::aggregates(context, &counters, window, Detail::Max)?;
        // A counter runs on through a gap, for which nobody can be charged.
        let without_a_gap =
            |found: &Aggregate| found.increase.filter(|_| found.covered_ms * 100 >= window.length_ms() * 99);
        let rate = |(&gpu, joules): (&GpuId, Option<f64>)| {
            let total = totals.get(&gpu)?;
            let weight = if total[Amount::Watts as usize] > 0.0 { Amount::Watts } else { Amount::Observed };
            let by_counter =
                joules.map(|joules| (weight, joules / total[weight as usize])).filter(|(_, rate)| rate.is_finite());
            Some((gpu, by_counter.unwrap_or((Amount::Watts, context.interval_ms() as f64 / 1000.0))))
        };
        Ok(Self { rates: gpus.iter().zip(counters.iter().map(without_a_gap)).filter_map(rate).collect() })
    }

    fn of(&self, gpu: GpuId, sums: &Sums) -> Option<f64> {
        let &(weight, rate) = self.rates.get(&gpu)?;
        Some(sums[weight as usize]? * rate)
    }
}

/// The terms of some GPUs' amounts in the `length_ms` up to their time, by owner.
struct Sum<'a> {
    terms: Terms<'a>,
    matchers: &'a Matchers,
    length_ms: i64,
    by: &'a [&'a str],
}

impl Sum<'_> {
    fn by_owner(&self, each: &str) -> String {
        Fold::Sum.across(self.by, &self.terms.dialect.marked(each))
    }

    fn raw(&self) -> [Option<String>; AMOUNTS] {
        let Self { terms, matchers, length_ms, .. } = *self;
        let dialect = terms.dialect;
        let sum = |metric| terms.in_unit(metric, |series| series.and(matchers).over(Fold::Sum, length_ms));
        let unused = dialect.selector(Metric::GpuUtilization).filter(|_| dialect.names_jobs()).map(|work| {
            let [scrapes, highest] = [Fold::Count, Fold::Max].map(|fold| work.and(matchers).over(fold, MINUTE_MS));
            subquery(Fold::Sum, &format!("{scrapes} and {highest} == 0"), length_ms, MINUTE_MS, 0)
        });
        let observed = dialect.witness().map(|witness| witness.and(matchers).over(Fold::Count, length_ms));
        let all = [observed, sum(Metric::GpuUtilization), unused, sum(Metric::PowerDraw), sum(Metric::MemoryUsed)];
        all.map(|each| Some(self.by_owner(&each?)))
    }

    fn merged(&self) -> Option<[Option<String>; AMOUNTS]> {
        let Self { terms, matchers, length_ms, .. } = *self;
        let dialect = terms.dialect;
        let witness = dialect.witness()?.and(matchers);
        let is_there =
            |by: &[&str], series: &Selector| format!("group by ({}) ({})", labels(by), terms.cell(series, Fold::Last));
        let on_device = format!("on ({})", labels(BY_INSTANCE));
        let by_job = dialect.by_allocation();
        let jobs = dialect.allocated(&ProcessFilter::default());
        let jobs = either(jobs.iter().map(|allocated| Some(is_there(&by_job, &witness.and(allocated)))));
        let devices = is_there(BY_INSTANCE, &witness);
        let of_its_device = match jobs {
            Some(jobs) => {
                let sharers = Fold::Sum.across(BY_INSTANCE, &jobs);
                format!("(({jobs} / {on_device} group_left () {sharers}) or {on_device} {devices})")
            }
            None => devices,
        };
        let whole_gpus = is_there(BY_INSTANCE, &witness.and(&Matchers::default().equal(key::MIG_ID, "")));
        let sizes = either([Some(whole_gpus), terms.shares(matchers)])?;
        let of_its_gpu = format!("({of_its_device} * {on_device} group_left () {sizes})");

        let summed = |each: &str, step_ms| self.by_owner(&subquery(Fold::Sum, each, length_ms, step_ms, 0));
        let times = |share: &str, on: &str, values: Option<String>| {
            Some(summed(&format!("{share} * {on} group_left () {}", values?), terms.grid_ms))
        };
        let on_gpu = format!("on ({})", labels(BY_GPU));
        let of_minutes = Terms { grid_ms: MINUTE_MS.max(terms.grid_ms), ..terms };
        let unused = of_minutes.of_devices(Metric::GpuUtilization, Fold::Max, matchers).map(|highest| {
            let minutes = summed(&format!("{of_its_gpu} and {on_device} ({highest} == 0)"), of_minutes.grid_ms);
            format!("{minutes} * {}", of_minutes.grid_ms as f64 / terms.grid_ms as f64)
        });
        Some([
            Some(summed(&of_its_gpu, terms.grid_ms)),
            times(&of_its_gpu, &on_device, terms.of_devices(Metric::GpuUtilization, Fold::Last, matchers)),
            unused,
            times(&of_its_gpu, &on_gpu, terms.of_gpus(Metric::PowerDraw, Fold::Last, matchers)),
            times(&of_its_device, &on_device, terms.of_devices(Metric::MemoryUsed, Fold::Last, matchers)),
        ])
    }
}
