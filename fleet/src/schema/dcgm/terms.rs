//! A metric as PromQL, in its own unit and with one result for each GPU.
//!
//! There are two ways. Where a GPU has one series at a time, its points are folded as they are, which is quick. Where
//! series repeat (for each MIG instance, for each job that shares the GPU, for each scraper) or hold sentinels, they
//! are first merged into one value for each step of a grid, which costs the backend several times as much.

use gpulore_model::dcgm::{self, Field, UnderMig, key, under_mig};
use gpulore_model::{Metric, Steps, Window};

use super::dialect::{BY_GPU, BY_INSTANCE, Dialect};
use crate::transport::{Fold, Matchers, Selector, labels, subquery};

/// DCGM's 32-bit sentinels for "blank", "not supported" and the like begin above this.
const BELOW_SENTINELS: i64 = 2_147_483_631;
/// The same for its doubles, which energy in millijoules does not reach in years.
const BELOW_WIDE_SENTINELS: f64 = 1.4e14;
/// A longer window gets a coarser grid. VictoriaMetrics allows a subquery 100,000 points.
pub const MOST_GRID_POINTS: usize = 25_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Method {
    Raw,
    Merged,
    /// Merged, with a result for each MIG instance.
    Instances,
}

/// The least and the most that is a reading.
pub fn plausible(metric: Metric) -> (f64, f64) {
    let (least, most) = metric.info().plausible;
    match metric {
        // Without a sensor it is 0.
        Metric::MemoryTemperature => (1.0, most as f64),
        Metric::Energy => (least as f64, BELOW_WIDE_SENTINELS / 1000.0),
        _ => (least as f64, most.min(BELOW_SENTINELS) as f64),
    }
}

#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub dialect: &'a Dialect,
    /// The time between scrapes.
    pub interval_ms: i64,
    pub grid_ms: i64,
}

impl<'a> Terms<'a> {
    pub fn new(dialect: &'a Dialect, interval_ms: i64, window: Window) -> Self {
        let is_long = window.length_ms() / interval_ms > MOST_GRID_POINTS as i64;
        let grid_ms = if is_long { Steps::round(window, MOST_GRID_POINTS, interval_ms).step_ms } else { interval_ms };
        Self { dialect, interval_ms, grid_ms }
    }

    pub fn has(self, metric: Metric) -> bool {
        self.dialect.field(metric).is_some() || self.is_summed(metric)
    }

    fn is_summed(self, metric: Metric) -> bool {
        metric == Metric::MemoryTotal
            && self.dialect.field(metric).is_none()
            && self.dialect.has(dcgm::MEMORY_FREE)
            && self.dialect.field(Metric::MemoryUsed).is_some()
    }

    /// The time that one counted point stands for.
    pub fn point_ms(self, method: Method) -> i64 {
        if method == Method::Raw { self.interval_ms } else { self.grid_ms }
    }

    /// A fold over the `length_ms` that end `offset_ms` before the time of evaluation.
    pub fn folded(
        self,
        (metric, method, fold): (Metric, Method, Fold),
        matchers: &Matchers,
        length_ms: i64,
        offset_ms: i64,
    ) -> Option<String> {
        let cells = match method {
            Method::Raw => return self.raw(metric, fold, matchers, length_ms, offset_ms, BY_GPU),
            Method::Merged => self.of_gpus(metric, fold, matchers)?,
            Method::Instances if under_mig(metric) == UnderMig::Repeated => return None,
            Method::Instances => self.of_instances(metric, fold, matchers)?,
        };
        Some(subquery(fold, &cells, length_ms, self.grid_ms, offset_ms))
    }

    pub fn raw(
        self,
        metric: Metric,
        fold: Fold,
        matchers: &Matchers,
        length_ms: i64,
        offset_ms: i64,
        by: &[&str],
    ) -> Option<String> {
        let of = |selector: &Selector, fold: Fold| fold.of(&selector.and(matchers).range(length_ms, offset_ms));
        if self.is_summed(metric) {
            // It does not change, so its last value serves for every fold.
            let total = self.memory_total(|selector| of(selector, Fold::Last))?;
            let count = of(&Selector::named(dcgm::MEMORY_FREE.into()), Fold::Count);
            let each = match fold {
                Fold::Count => count,
                Fold::Sum => format!("{total} * {count}"),
                _ => total,
            };
            return Some(fold.across(by, &each));
        }
        let field = self.dialect.field(metric)?;
        let term = fold.across(by, &of(&Selector::named(field.name.into()), fold));
        Some(if matches!(fold, Fold::Count | Fold::Resets) { term } else { in_unit(field, &term) })
    }

    /// `value` of a metric's series, which must be linear in them, in the metric's unit.
    pub fn in_unit(self, metric: Metric, value: impl Fn(&Selector) -> String) -> Option<String> {
        Some(in_unit(self.dialect.field(metric)?, &value(&self.dialect.selector(metric)?)))
    }

    /// Older exporters leave out what the driver reserves.
    fn memory_total(self, value: impl Fn(&Selector) -> String) -> Option<String> {
        let used = value(&self.dialect.selector(Metric::MemoryUsed)?);
        let free = value(&Selector::named(dcgm::MEMORY_FREE.into()));
        Some(match self.dialect.selector(Metric::MemoryReserved) {
            Some(reserved) => format!("({used} + {free} + ({} or {free} * 0))", value(&reserved)),
            None => format!("({used} + {free})"),
        })
    }

    /// Each series' value for one step of the grid, as `fold` needs it.
    pub fn cell(self, selector: &Selector, fold: Fold) -> String {
        match fold {
            Fold::Min | Fold::Max => selector.over(fold, self.grid_ms),
            // Half an interval more, so that a late scrape leaves no hole.
            _ => selector.over(Fold::Last, self.interval_ms * 3 / 2),
        }
    }

    /// `value` of each of a metric's series, without what is no reading. With `of_instances`, from the field that MIG
    /// instances have.
    pub fn readings(self, metric: Metric, of_instances: bool, value: impl Fn(&Selector) -> String) -> Option<String> {
        let field = match metric {
            Metric::GpuUtilization if of_instances => Some(dcgm::ENGINE_ACTIVE).filter(|it| self.dialect.has(it.name)),
            // The exporter gives 0 or nothing for these.
            Metric::MemoryUtilization | Metric::EncoderUtilization | Metric::DecoderUtilization if of_instances => None,
            _ => self.dialect.field(metric),
        };
        let values = match field {
            Some(field) => in_unit(field, &value(&Selector::named(field.name.into()))),
            None if self.is_summed(metric) => self.memory_total(value)?,
            None => return None,
        };
        let (least, most) = plausible(metric);
        Some(format!("({values} >= {least} <= {most})"))
    }

    fn merged(self, metric: Metric, fold: Fold, matchers: &Matchers, of_instances: bool) -> Option<String> {
        let readings = self.readings(metric, of_instances, |selector| self.cell(&selector.and(matchers), fold))?;
        Some(Fold::Max.across(if of_instances { BY_INSTANCE } else { BY_GPU }, &readings))
    }

    fn of_instances(self, metric: Metric, fold: Fold, matchers: &Matchers) -> Option<String> {
        self.merged(metric, fold, &matchers.clone().present(key::MIG_ID), true)
    }

    fn of_whole_gpus(self, metric: Metric, fold: Fold, matchers: &Matchers) -> Option<String> {
        self.merged(metric, fold, &matchers.clone().equal(key::MIG_ID, ""), false)
    }

    /// On the grid, for each MIG instance and each GPU that has none.
    pub fn of_devices(self, metric: Metric, fold: Fold, matchers: &Matchers) -> Option<String> {
        either([self.of_whole_gpus(metric, fold, matchers), self.of_instances(metric, fold, matchers)])
    }

    /// On the grid, for each physical GPU.
    pub fn of_gpus(self, metric: Metric, fold: Fold, matchers: &Matchers) -> Option<String> {
        let of_parts = match under_mig(metric) {
            UnderMig::Repeated => return self.merged(metric, fold, matchers, false),
            UnderMig::Part => self.of_instances(metric, fold, matchers),
            UnderMig::Activity => (self.of_instances(metric, fold, matchers).zip(self.shares(matchers)))
                .map(|(activity, shares)| format!("{activity} * {shares}")),
        };
        either([self.of_whole_gpus(metric, fold, matchers), of_parts.map(|parts| Fold::Sum.across(BY_GPU, &parts))])
    }

    /// On the grid, each MIG instance's part of the memory of its GPU's instances. Equal parts, where that is not known.
    pub fn shares(self, matchers: &Matchers) -> Option<String> {
        let instances = matchers.clone().present(key::MIG_ID);
        let last = |selector: &Selector| self.cell(&selector.and(&instances), Fold::Last);
        let sizes = match self.dialect.selector(Metric::MemoryUsed).filter(|_| self.dialect.has(dcgm::MEMORY_FREE)) {
            Some(used) => format!("{} + {}", last(&used), last(&Selector::named(dcgm::MEMORY_FREE.into()))),
            None => format!("{} * 0 + 1", last(&self.dialect.witness()?)),
        };
        let sizes = Fold::Max.across(BY_INSTANCE, &sizes);
        Some(format!("({sizes} / on ({}) group_left () {})", labels(BY_GPU), Fold::Sum.across(BY_GPU, &sizes)))
    }
}

fn in_unit(field: Field, term: &str) -> String {
    if field.per_unit == 1.0 { term.into() } else { format!("({term} / {})", field.per_unit) }
}

/// The results of the first term that has one, label set by label set.
pub fn either(terms: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    let terms: Vec<String> = terms.into_iter().flatten().collect();
    (!terms.is_empty()).then(|| format!("({})", terms.join(" or ")))
}
