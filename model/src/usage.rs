//! GPU time and energy, and whose they were.

use std::ops::AddAssign;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::labels::process_labels;
use crate::{GpuId, JobKey, Label, Process};

/// A share of physical GPUs. A part that could never be measured is `None`.
///
/// A GPU is held while a process for which [`Process::is_holder`] is on it. Holders split its time, busy time and
/// energy by their SM share, else equally. What is left belongs to [`UsageKey::Nobody`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// `None` if no process list was read.
    pub held_ms: Option<f64>,
    /// Utilization times time.
    pub busy_ms: Option<f64>,
    /// Held minus busy, over the time in which both were measured.
    pub idle_ms: Option<f64>,
    /// From the energy counter, or from power where there is none. Never across a gap.
    pub energy_joules: Option<f64>,
    /// The observed time in which it was allocated, split equally among the allocations. `None` without a source.
    pub allocated_ms: Option<f64>,
    /// The whole minutes in which a holder or an allocation did no work at all, a holder's by its share of the memory.
    pub unused_ms: Option<f64>,
    /// The holders' memory times time.
    pub memory_mib_ms: Option<f64>,
    /// What is paid for: allocated time where allocations were known, and held time elsewhere.
    pub billed_ms: Option<f64>,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        let add = |a: Option<f64>, b: Option<f64>| a.zip(b).map(|(a, b)| a + b).or(a).or(b);
        self.held_ms = add(self.held_ms, other.held_ms);
        self.busy_ms = add(self.busy_ms, other.busy_ms);
        self.idle_ms = add(self.idle_ms, other.idle_ms);
        self.energy_joules = add(self.energy_joules, other.energy_joules);
        self.allocated_ms = add(self.allocated_ms, other.allocated_ms);
        self.unused_ms = add(self.unused_ms, other.unused_ms);
        self.memory_mib_ms = add(self.memory_mib_ms, other.memory_mib_ms);
        self.billed_ms = add(self.billed_ms, other.billed_ms);
    }
}

macro_rules! define_grouping {
    ($($(#[$doc:meta])* $tag:literal $label:ident $field:ident, attribute $attribute:literal
        $(, or $stand_in:ident)? $(, within $scope:ident)? $(, omitted_if $omitted:literal)?
        $(, filter $matching:ident $help:literal)? $(, group $group:ident $(= $number:literal)?)?;)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "snake_case")]
        pub enum Grouping {
            #[default]
            Gpu = 0,
            Host = 1,
            Process = 3,
            $($($group $(= $number)?,)?)*
            Job = 100,
            // A question cuts its window into these, so no reader is asked for them.
            Day,
            Week,
        }

        impl Grouping {
            /// The label whose values are the groups, if it is one.
            pub fn label(self) -> Option<Label> {
                match self {
                    Self::Gpu | Self::Host | Self::Process | Self::Job | Self::Day | Self::Week => None,
                    $($(Self::$group => Some(Label::$label),)?)*
                }
            }
        }
    };
}

process_labels!(define_grouping);

impl Grouping {
    pub fn needs_processes(self) -> bool {
        !matches!(self, Self::Gpu | Self::Host | Self::Day | Self::Week)
    }

    /// The group of `holder`'s share of `gpu`. Hosts are summed from their GPUs by the question.
    pub fn key(self, gpu: GpuId, holder: Option<&Arc<Process>>) -> UsageKey {
        if !self.needs_processes() {
            return UsageKey::Gpu(gpu);
        }
        let Some(process) = holder else { return UsageKey::Nobody };
        if self == Self::Job {
            return UsageKey::Job(process.job());
        }
        let Some(label) = self.label() else { return UsageKey::Process(gpu, process.clone()) };
        let value = |label: Option<Label>| process.get(label?);
        let name = match (value(label.scope()), process.get(label)) {
            (Some(scope), Some(name)) => Some(format!("{scope}/{name}")),
            (_, name) => name.or(value(label.stand_in())).map(Into::into),
        };
        name.map_or(UsageKey::Unknown, UsageKey::Named)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum UsageKey {
    Nobody,
    /// Held by a process whose owner of this kind is not known.
    Unknown,
    Named(String),
    Gpu(GpuId),
    Process(GpuId, Arc<Process>),
    Job(JobKey),
}

/// What one process, or one allocation in the form of one, used of one GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct ProcessUsage {
    pub gpu: GpuId,
    pub process: Arc<Process>,
    pub usage: Usage,
}

/// Which groups a question will show: the `limit` for which `rank` is highest.
#[derive(Clone, Copy)]
pub struct TopK<'a> {
    pub rank: &'a dyn Fn(&Usage) -> f64,
    pub limit: usize,
}

/// The groups that a reader has left out, summed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Omitted {
    pub groups: usize,
    pub usage: Usage,
}

/// The groups and what was omitted add up to all that the GPUs did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageReport {
    /// One for each key, in no order.
    pub groups: Vec<UsageGroup>,
    pub omitted: Omitted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UsageGroup {
    pub key: UsageKey,
    pub usage: Usage,
}
