//! The processes of a window. The backend ranks them, and only the first few are read in full.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use gpulore_model::exported::{self, MAX_PROCESSES, key};
use gpulore_model::text::MAX_NAME_CHARS;
use gpulore_model::time::MINUTE_MS;
use gpulore_model::{
    Condition, GpuId, JobKey, JobKind, JobQuery, JobSpan, Label, Matching, Metric, Page, Process, ProcessFilter,
    ProcessId, ProcessOrder, ProcessQuery, ProcessRecord, ReadError, Timestamp, Window,
};

use super::context::Context;
use super::inventory::Inventory;
use super::names::{BY_SUBJECT, in_unit, selector};
use crate::peaks::{self, Peak};
use crate::transport::{Fold, Labels, Matchers, Row, labels, time_of};

/// What tells processes apart.
pub const BY_PROCESS: &[&str] = &[key::HOST, key::GPU, key::PID, key::FIRST_SEEN];
/// A shorter life's slope is only its start.
const SHORTEST_SLOPE_MS: i64 = 5 * MINUTE_MS;

/// A process's GPU, PID and first sample.
pub type Identity = (GpuId, u32, Timestamp);

pub fn identify(inventory: &Inventory, labels: &Labels) -> Option<Identity> {
    Some((inventory.find(labels)?, labels.parsed(key::PID)?, time_of(labels.parsed(key::FIRST_SEEN)?)))
}

pub fn identity(record: &ProcessRecord) -> Identity {
    (record.gpu, record.process.pid, record.first_seen)
}

/// [`BY_PROCESS`], and every attribute that describes a process.
pub fn described() -> Vec<&'static str> {
    let labels = Label::ALL.iter().map(|label| label.attribute());
    BY_PROCESS.iter().copied().chain([key::PROCESS_TYPE, key::INCARNATION]).chain(labels).collect()
}

pub fn describe(labels: &Labels) -> Arc<Process> {
    let host = labels.get(key::HOST).unwrap_or_default();
    // A node of an earlier release tells only when it first saw the process on this GPU.
    let incarnation = labels.get(key::INCARNATION).or(labels.get(key::FIRST_SEEN)).unwrap_or_default();
    let mut process = Process {
        pid: labels.parsed(key::PID).unwrap_or_default(),
        incarnation: incarnation_on(host, incarnation),
        kind: labels.word(key::PROCESS_TYPE).unwrap_or_default(),
        ..Process::default()
    };
    for &label in Label::ALL {
        process.set(label, labels.text(label.attribute()));
    }
    process.launcher = process.launcher.map(|launcher| format!("{launcher}@{host}"));
    Arc::new(process)
}

fn incarnation_on(host: &str, incarnation: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((host, incarnation))
}

/// A node's key of a job as [`describe`] makes it: a PID on one host has nothing to do with the same on another.
pub fn on_host(job: JobKey, host: &str) -> JobKey {
    match job.kind {
        JobKind::Pid => JobKey { instance: incarnation_on(host, &job.instance).to_string(), ..job },
        JobKind::Launcher => JobKey { instance: format!("{}@{host}", job.instance), ..job },
        _ => job,
    }
}

/// The newest row of each process in rows of last-seen times. An owner that was found late starts a new series.
pub fn newest<'a>(
    inventory: &Inventory,
    rows: impl IntoIterator<Item = &'a Row>,
) -> HashMap<Identity, (Timestamp, &'a Labels)> {
    let mut newest: HashMap<Identity, (Timestamp, &Labels)> = HashMap::new();
    for row in rows {
        if let Some((process, seen)) = identify(inventory, &row.labels).zip(row.time())
            && newest.get(&process).is_none_or(|known| known.0 < seen)
        {
            newest.insert(process, (seen, &row.labels));
        }
    }
    newest
}

pub fn values(inventory: &Inventory, rows: &[Row]) -> HashMap<Identity, f64> {
    rows.iter().filter_map(|row| identify(inventory, &row.labels).zip(row.value())).collect()
}

pub fn note_summed(context: &Context) {
    context.api.incomplete(format!(
        "Nodes export only each GPU's {MAX_PROCESSES} largest processes; ask the node for the rest."
    ));
}

/// Matchers for at least these processes, as narrow as fits in a query.
pub fn select_processes(inventory: &Inventory, processes: Vec<Identity>, window: Window) -> Matchers {
    let pids = Matchers::default().any_of(key::PID, processes.iter().map(|process| process.1.to_string()));
    let gpus = inventory.select(&processes.iter().map(|process| process.0).collect::<Vec<_>>(), window).matchers;
    if pids.is_short() { gpus.and(&pids) } else { gpus }
}

/// The filter as alternatives, since a name or a pod may be in either of two labels. None if nothing can match.
pub fn alternatives(filter: &ProcessFilter, base: Matchers) -> Vec<Matchers> {
    let mut all = vec![base.present(key::PID).equal_if(key::PID, filter.pid)];
    for condition @ Condition { matching, text, .. } in filter.conditions() {
        if text.chars().nth(MAX_NAME_CHARS).is_some() {
            return Vec::new();
        }
        let narrowed = |matchers: &Matchers, label: Label| match matching {
            Matching::Whole => matchers.clone().equal(label.attribute(), text),
            Matching::Prefix => matchers.clone().starting_with(label.attribute(), text),
            Matching::Part => matchers.clone().containing(label.attribute(), text),
        };
        all = all.iter().flat_map(|one| condition.labels().map(move |label| narrowed(one, label))).collect();
    }
    all
}

/// The first processes in the query's order, and how many match.
fn rank(context: &Context, query: &ProcessQuery, stamps: Window, step_ms: i64) -> Result<Page<Identity>, ReadError> {
    let inventory = context.inventory()?;
    let length_ms = stamps.length_ms();
    let selection = inventory.select(&query.gpus, query.window);
    // The alternatives repeat the matchers up to twelve times in one term.
    let fits = query.filter.conditions().all(|condition| condition.labels().count() == 1) || selection.matchers.fit(16);
    let (scope, is_exact) =
        if fits { (selection.matchers.clone(), selection.is_exact) } else { (Matchers::default(), false) };
    let alternatives = alternatives(&query.filter, scope.clone());
    if alternatives.is_empty() || length_ms == 0 {
        return Ok(Page::default());
    }
    let any = |instrument, fold| {
        let each = alternatives.iter().map(|one| selector(instrument).and(one).folded(fold, length_ms, BY_PROCESS));
        format!("({})", each.collect::<Vec<_>>().join(" or "))
    };
    let present = any(exported::PROCESS_SEEN, Fold::Count);
    let measured = match query.order {
        ProcessOrder::PeakMemory => any(exported::PROCESS_MEMORY_MAX, Fold::Max),
        ProcessOrder::Lifetime => {
            format!("({} and {present} >= {})", any(exported::PROCESS_MEMORY, Fold::Slope), SHORTEST_SLOPE_MS / step_ms)
        }
    };
    // A process without a measure comes last.
    let ranked = format!("max by ({}) ({measured} or {present} * 0 - 1e18)", labels(BY_PROCESS));
    let summed = selector(exported::PROCESS_MEMORY_MAX).and(&scope.equal(key::PID, ""));
    let terms = [
        if is_exact { format!("topk({}, {ranked})", query.limit.clamp(1, 1_000_000)) } else { ranked },
        format!("count({present})"),
        summed.folded(Fold::Count, length_ms, BY_SUBJECT),
    ];
    let [first, count, summed] = context.api.each(terms, stamps.end)?;
    if summed.iter().filter_map(|row| inventory.find(&row.labels)).any(|gpu| selection.has(gpu)) {
        note_summed(context);
    }
    let mut first: Vec<_> =
        values(inventory, &first).into_iter().filter(|(process, _)| selection.has(process.0)).collect();
    first.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let counted = count.first().and_then(Row::value).filter(|_| is_exact).unwrap_or_default() as usize;
    let total = counted.max(first.len());
    Ok(Page { total, items: first.into_iter().take(query.limit).map(|(process, _)| process).collect() })
}

pub fn read(context: &Context, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
    let inventory = context.inventory()?;
    let step_ms = inventory.step_ms(&query.gpus);
    let stamps = context.api.stamps(query.window, step_ms);
    let Page { total, items: first } = rank(context, query, stamps, step_ms)?;
    if first.is_empty() {
        return Ok(Page { total, items: Vec::new() });
    }
    let matchers = select_processes(inventory, first.clone(), query.window);
    let of = |instrument| selector(instrument).and(&matchers);
    let last_seen = |length_ms| of(exported::PROCESS_SEEN).folded(Fold::Max, length_ms, &described());
    let last_seen = context.api.piecewise(Window::new(stamps.start, context.api.now), last_seen)?;
    let last_seen = newest(inventory, &last_seen);
    let mean = exported::PROCESS_MEMORY;
    let max = exported::PROCESS_MEMORY_MAX;
    let terms = [(max, Fold::Max), (mean, Fold::Sum), (mean, Fold::Count), (mean, Fold::Last)]
        .map(|(instrument, fold)| of(instrument).folded(fold, stamps.length_ms(), BY_PROCESS));
    let [peak, sum, count, last] = context.api.each(terms, stamps.end)?.map(|rows| values(inventory, &rows));

    let mut items = Vec::new();
    let mut peaks = Vec::new();
    for process @ (gpu, pid, first_seen) in first {
        let Some(&(last_seen, labels)) = last_seen.get(&process) else { continue };
        let mib = |bytes: f64| in_unit(Metric::MemoryUsed, bytes);
        if let Some(&height) = peak.get(&process) {
            let own = inventory.device(gpu)?.matchers().equal(key::PID, pid).equal(key::FIRST_SEEN, first_seen.0);
            let not_before = first_seen.max(query.window.start);
            peaks.push((items.len(), Peak::of(selector(max).and(&own), height, not_before)));
        }
        items.push(ProcessRecord {
            id: id_of(process),
            gpu,
            process: describe(labels),
            first_seen,
            last_seen,
            peak_memory_mib: peak.get(&process).copied().map(mib),
            peak_at: None,
            mean_memory_mib: sum.get(&process).zip(count.get(&process)).map(|(sum, count)| mib(sum / count)),
            last_memory_mib: last.get(&process).copied().map(mib),
        });
    }
    for (place, at) in peaks::first_times(&context.api, peaks, stamps, step_ms)? {
        items[place].peak_at = Some(at);
    }
    Ok(Page { total, items })
}

fn id_of(process: Identity) -> ProcessId {
    ProcessId(BuildHasherDefault::<DefaultHasher>::new().hash_one(process))
}

/// Jobs need only who was there, which is one query.
pub fn jobs(context: &Context, query: &JobQuery) -> Result<Page<JobSpan>, ReadError> {
    let inventory = context.inventory()?;
    let stamps = context.api.stamps(query.window, inventory.step_ms(&query.gpus));
    if query.gpus.is_empty() || stamps.length_ms() == 0 {
        return Ok(Page::default());
    }
    let selection = inventory.select(&query.gpus, query.window);
    // Only a hint: the filter decides below.
    let narrowed = match &alternatives(&query.filter, selection.matchers.clone())[..] {
        [] => return Ok(Page::default()),
        all if selection.matchers.fit(2 * all.len()) => all.to_vec(),
        _ => vec![selection.matchers.clone()],
    };
    let seen = |length_ms| {
        let each = narrowed.iter().map(|one| selector(exported::PROCESS_SEEN).and(one).over(Fold::Max, length_ms));
        Fold::Max.across(&described(), &each.collect::<Vec<_>>().join(" or "))
    };
    let rows = context.api.piecewise(stamps, seen)?;
    let records = newest(inventory, &rows).into_iter().map(|(identity @ (gpu, _, first_seen), (last_seen, labels))| {
        ProcessRecord {
            id: id_of(identity),
            gpu,
            process: describe(labels),
            first_seen,
            last_seen,
            peak_memory_mib: None,
            peak_at: None,
            mean_memory_mib: None,
            last_memory_mib: None,
        }
    });
    let is_asked = |record: &ProcessRecord| selection.has(record.gpu) && query.filter.matches(&record.process);
    let mut jobs = JobSpan::all_of(&records.filter(is_asked).collect::<Vec<_>>());
    let total = jobs.len();
    jobs.truncate(query.limit);
    Ok(Page { total, items: jobs })
}
