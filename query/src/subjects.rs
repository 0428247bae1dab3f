//! The series that a list of metrics stands for: a GPU's metric on each selected GPU, and a host's on their hosts.

use gpulore_model::text::inert;
use gpulore_model::{Detail, Gpu, Metric, SeriesRef, Subject, SubjectKind};
use indexmap::IndexSet;

use crate::context::Context;
use crate::error::Error;
use crate::period::{Period, Scope, series_of};
use crate::rows::{GpuName, HostName};
use crate::totals::{Totals, keep_highest};

/// What is measured of a MIG instance itself.
const OF_INSTANCES: [Metric; 6] = [
    Metric::MemoryUsed,
    Metric::MemoryTotal,
    Metric::SmActive,
    Metric::SmOccupancy,
    Metric::TensorActive,
    Metric::DramActive,
];

pub(crate) struct Selection {
    pub period: Period,
    pub totals: Totals,
    pub gpus: Subjects<GpuName>,
    pub instances: Subjects<GpuName>,
    pub hosts: Subjects<HostName>,
}

/// The subjects of one kind. There are none if no metric of that kind was asked for.
pub(crate) struct Subjects<N> {
    pub names: Vec<N>,
    /// How many were selected, listed or not.
    pub count: usize,
    pub metrics: Vec<Metric>,
    /// Subject by subject.
    pub series: Vec<SeriesRef>,
}

impl Selection {
    pub fn observe(context: &Context, scope: &Scope, metrics: &[Metric], detail: Detail) -> Result<Self, Error> {
        let (of_gpus, of_hosts): (Vec<Metric>, Vec<Metric>) =
            metrics.iter().partition(|metric| metric.subject() == SubjectKind::Gpu);
        let lead = of_gpus.first().copied().unwrap_or(Metric::GpuUtilization);
        let mut period = Period::observe_in_detail(context, scope, lead, detail)?;
        let host_count = hosts_of(context, &period).len();
        let totals = keep_highest(context, &mut period, &of_gpus)?;
        let instances = instances_of(&period, &of_gpus);
        let mut of_gpus = of_gpus;
        if period.gpus.iter().any(Gpu::is_mig)
            && of_gpus.contains(&Metric::GpuUtilization)
            && !of_gpus.contains(&Metric::SmActive)
        {
            of_gpus.push(Metric::SmActive);
        }
        let mut hosts = hosts_of(context, &period);
        hosts.truncate(context.capabilities.most_detailed_gpus.unwrap_or(usize::MAX));
        let gpus = Subjects {
            names: period.gpus.iter().filter(|_| !of_gpus.is_empty()).map(GpuName::from).collect(),
            count: if of_gpus.is_empty() { 0 } else { totals.count },
            series: series_of(&period.gpus, &of_gpus),
            metrics: of_gpus,
        };
        let hosts = Subjects {
            series: SeriesRef::all(hosts.iter().map(|name| Subject::Host(name.host.as_str().into())), &of_hosts),
            names: if of_hosts.is_empty() { Vec::new() } else { hosts },
            count: if of_hosts.is_empty() { 0 } else { host_count },
            metrics: of_hosts,
        };
        Ok(Self { period, totals, gpus, instances, hosts })
    }
}

/// The driver has no utilization of an instance, so its activity stands in for that.
fn instances_of(period: &Period, asked: &[Metric]) -> Subjects<GpuName> {
    let stand_in = |&metric: &Metric| if metric == Metric::GpuUtilization { Metric::SmActive } else { metric };
    let metrics: IndexSet<Metric> = asked.iter().map(stand_in).filter(|metric| OF_INSTANCES.contains(metric)).collect();
    let metrics: Vec<Metric> = metrics.into_iter().collect();
    let instances = if metrics.is_empty() { Vec::new() } else { period.instances() };
    Subjects {
        names: instances.iter().map(|&instance| instance.into()).collect(),
        count: instances.len(),
        series: series_of(instances, &metrics),
        metrics,
    }
}

/// A machine whose driver has never started has no GPU, and is a host all the same.
fn hosts_of(context: &Context, period: &Period) -> Vec<HostName> {
    let this_host = context.recorder.host_name.filter(|_| period.gpus.is_empty());
    let mut hosts: Vec<&str> = period.gpus.iter().map(|gpu| gpu.host.as_str()).chain(this_host).collect();
    hosts.dedup();
    hosts.into_iter().map(|host| HostName { host: host.into() }).collect()
}

impl Subjects<HostName> {
    /// `has_samples` goes with `series`.
    pub fn note_absent_metrics(&self, context: &Context, has_samples: &[bool]) {
        const MOST_HOSTS: usize = 8;
        let lacking = self.names.iter().zip(has_samples.chunks(self.metrics.len().max(1)));
        for (name, has_samples) in lacking.filter(|(_, has_samples)| has_samples.contains(&false)).take(MOST_HOSTS) {
            let absent = self.metrics.iter().zip(has_samples).filter(|(_, has_samples)| !**has_samples);
            let absent = absent.map(|(metric, _)| metric.name()).collect::<Vec<_>>().join(", ");
            context.note(format!("Null for want of samples on the host {}: {absent}.", inert(&name.host)));
        }
    }
}
