//! Series for each GPU's largest processes, and one more for the rest.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gpulore_model::exported::{self, MAX_PROCESSES, key};
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{
    Grouping, Label, ListDetail, Metric, Process, ProcessFilter, ProcessKind, ProcessOrder, ProcessQuery,
    ProcessRecord, Querier, ReadError, Steps, Timestamp, Usage, UsageKey, Window,
};

use super::device::{Device, physical, unless_refused};
use super::gpus::{UsageSeries, usage_of_a_step};
use super::point::{Attributes, Points, Series};

/// What one process did in one step.
#[derive(Clone, Copy, Default)]
pub struct ProcessStep {
    pub mean_mib: Option<f64>,
    pub max_mib: Option<f64>,
    pub sm_percent: Option<u8>,
    pub last_seen: Option<Timestamp>,
    pub usage: Usage,
}

struct ProcessSeries {
    mean: Arc<Series>,
    max: Arc<Series>,
    utilization: Arc<Series>,
    seen: Arc<Series>,
    usage: UsageSeries,
}

impl ProcessSeries {
    fn new(owner: &Attributes) -> Self {
        Self {
            mean: owner.series(exported::PROCESS_MEMORY),
            max: owner.series(exported::PROCESS_MEMORY_MAX),
            utilization: owner.series(exported::PROCESS_UTILIZATION),
            seen: owner.series(exported::PROCESS_SEEN),
            usage: UsageSeries::new(owner, |amount| amount.of_a_process),
        }
    }

    fn add(&self, points: &mut Points, at: Timestamp, step: ProcessStep) {
        let bytes = |mib: f64| (mib * Metric::MemoryUsed.info().otel.factor).round();
        points.add(&self.mean, at, step.mean_mib.map(bytes));
        points.add(&self.max, at, step.max_mib.map(bytes));
        points.add(&self.utilization, at, step.sm_percent.map(|percent| f64::from(percent) / 100.0));
        points.add(&self.seen, at, step.last_seen.map(|seen| seen.0 as f64));
        self.usage.add(points, at, step.usage);
    }
}

/// One GPU's process series. Each step lists positions in `processes`, which also has when each was first seen.
pub fn add_processes(
    points: &mut Points,
    gpu: &Attributes,
    processes: &[(&Process, Option<Timestamp>)],
    steps: impl IntoIterator<Item = (Timestamp, Vec<(usize, ProcessStep)>)>,
) {
    let mut series: HashMap<usize, ProcessSeries> = HashMap::new();
    let of_the_rest = ProcessSeries::new(&gpu.clone().with(Label::Name.attribute(), "other"));
    for (at, mut listed) in steps {
        listed.sort_by(|a, b| b.1.max_mib.unwrap_or(-1.0).total_cmp(&a.1.max_mib.unwrap_or(-1.0)));
        let mut rest = ProcessStep::default();
        for (rank, (position, step)) in listed.into_iter().enumerate() {
            if rank < MAX_PROCESSES {
                let (process, first_seen) = processes[position];
                let new = || ProcessSeries::new(&describe(gpu, process, first_seen));
                series.entry(position).or_insert_with(new).add(points, at, step);
            } else {
                let sum = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| a + b);
                (rest.mean_mib, rest.max_mib) = (sum(rest.mean_mib, step.mean_mib), sum(rest.max_mib, step.max_mib));
                rest.usage += step.usage;
            }
        }
        of_the_rest.add(points, at, rest);
    }
}

pub(super) fn describe(gpu: &Attributes, process: &Process, first_seen: Option<Timestamp>) -> Attributes {
    gpu.clone().with(key::PID, process.pid).with_some(key::FIRST_SEEN, first_seen.map(|at| at.0)).with_labels(process)
}

pub fn add_stored_processes(
    points: &mut Points,
    reader: &dyn Querier,
    devices: &[Device],
    steps: Steps,
) -> Result<(), ReadError> {
    for device in physical(devices) {
        // A sample from before the first step may stand for a part of it, and so have a share of its usage.
        let window = Window::new(steps.window.start - (2 * steps.step_ms).max(MINUTE_MS), steps.window.end);
        let (filter, order) = (ProcessFilter::default(), ProcessOrder::PeakMemory);
        let query = ProcessQuery { gpus: vec![device.gpu.id], window, filter, order, limit: usize::MAX };
        let mut records = unless_refused(reader.processes(&query))?.items;
        if records.is_empty() && reader.allocations(window)?.items.is_empty() {
            continue;
        }
        let mut table = vec![BTreeMap::new(); steps.count()];
        read_memory(reader, &records, steps, &mut table)?;
        for (allocation, usages) in read_shares(reader, device, &mut records, steps, &mut table)? {
            let series =
                UsageSeries::new(&describe(&device.attributes, &allocation, None), |amount| amount.of_a_process);
            usages.into_iter().for_each(|(at, usage)| series.add(points, at, usage));
        }
        let processes: Vec<_> = records.iter().map(|record| (&*record.process, Some(record.first_seen))).collect();
        let listed = table.into_iter().enumerate().map(|(index, row)| (steps.span(index).end, Vec::from_iter(row)));
        add_processes(points, &device.attributes, &processes, listed);
    }
    Ok(())
}

/// For each step, the processes in it by their position among the records.
type Table = [BTreeMap<usize, ProcessStep>];

fn read_memory(
    reader: &dyn Querier,
    records: &[ProcessRecord],
    steps: Steps,
    table: &mut Table,
) -> Result<(), ReadError> {
    let lives = records.iter().enumerate().filter_map(|(position, record)| {
        let life = Window::new(record.first_seen.floor(steps.step_ms), (record.last_seen + 1).ceil(steps.step_ms));
        Some((position, (record, Steps { window: life.intersect(steps.window)?, ..steps })))
    });
    let (positions, wanted): (Vec<_>, Vec<_>) = lives.unzip();
    for ((position, (_, own)), found) in positions.into_iter().zip(&wanted).zip(reader.process_steps(&wanted)?) {
        let record = &records[position];
        // Where the driver does not tell a process's memory, the process is there all the same.
        let present = found.iter().enumerate().filter(|(_, step)| step.is_some() || record.peak_memory_mib.is_none());
        for (index, step) in present {
            let span = own.span(index);
            let row = table[steps.index_of(span.start)].entry(position).or_default();
            (row.mean_mib, row.max_mib) = (step.map(|step| step.mean), step.map(|step| step.max));
            row.last_seen = Some(record.last_seen.min(span.end));
        }
    }
    Ok(())
}

/// What each allocation was charged, by the ends of the steps.
type Charges = HashMap<Arc<Process>, Vec<(Timestamp, Usage)>>;

/// A process also gets the account and the user that its allocation gives it.
fn read_shares(
    reader: &dyn Querier,
    device: &Device,
    records: &mut [ProcessRecord],
    steps: Steps,
    table: &mut Table,
) -> Result<Charges, ReadError> {
    let mut charges = Charges::new();
    let identity = |process: &Process| (process.pid, process.incarnation);
    let positions: HashMap<_, _> = records.iter().map(|record| identity(&record.process)).zip(0..).collect();
    let moments: Vec<_> = (0..steps.count()).map(|index| (device.gpu.id, steps.span(index).end - 1)).collect();
    for (index, (row, list)) in table.iter_mut().zip(reader.lists_at(&moments, ListDetail::All)?).enumerate() {
        for sample in list.into_iter().flatten() {
            if let Some(step) = positions.get(&identity(&sample.process)).and_then(|position| row.get_mut(position)) {
                step.sm_percent = sample.sm_percent;
            }
        }
        let span = steps.span(index);
        for (key, usage) in usage_of_a_step(reader, &[device.gpu.id], span, Grouping::Process)? {
            let UsageKey::Process(_, process) = key else { continue };
            if process.kind == ProcessKind::Allocation {
                charges.entry(process).or_default().push((span.end, usage));
            } else if let Some(&position) = positions.get(&identity(&process)) {
                row.entry(position).or_default().usage += usage;
                let own = &mut records[position].process;
                if own.account < process.account || (own.user.is_none() && process.user.is_some()) {
                    let own = Arc::make_mut(own);
                    own.account.clone_from(&process.account);
                    own.user = own.user.take().or(process.user.clone());
                }
            }
        }
    }
    Ok(charges)
}
