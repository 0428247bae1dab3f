//! GPUs and their process lists at one moment: the present, which is each node's last step, or a past step.

use std::collections::{BTreeMap, HashMap};

use gpulore_model::exported::{self, Instrument, key};
use gpulore_model::time::{SECOND_MS, format_duration_ms};
use gpulore_model::{GpuId, GpuStatus, LiveGpu, Metric, ProcessSample, ReadError, Reading, Timestamp, Window};

use crate::processes::{describe, described, identify, newest, note_summed};
use crate::promql::{BY_GPU, Fold, Matchers, NAME, Selector, in_unit, labels};
use crate::response::Row;
use crate::roster::{Member, Roster};
use crate::view::View;

/// Slow metrics are read every ten ticks, so a shorter step may have none.
const SLOW_METRICS_MS: i64 = 15 * SECOND_MS;
/// A process that is still there was last listed at most this long before its GPU was last seen.
pub const LIST_INTERVAL_MS: i64 = SECOND_MS;

type Values = HashMap<GpuId, BTreeMap<Metric, f64>>;

/// Each GPU's last values in the `length_ms` up to `at`.
fn values(view: &View, matchers: &Matchers, length_ms: i64, at: Timestamp) -> Result<Values, ReadError> {
    let (roster, metrics) = (view.roster()?, view.focus.borrow().metrics.unwrap_or(Metric::ALL));
    let term = |&metric| Selector::values(metric).and(matchers).folded(Fold::Last, length_ms, BY_GPU);
    let mut values = Values::new();
    for (&metric, rows) in metrics.iter().zip(view.instant(&metrics.iter().map(term).collect::<Vec<_>>(), at)?) {
        for (gpu, value) in rows.iter().filter_map(|row| roster.find(&row.labels).zip(row.value())) {
            values.entry(gpu).or_default().insert(metric, in_unit(metric, value));
        }
    }
    Ok(values)
}

fn reading(at: Timestamp, values: Option<BTreeMap<Metric, f64>>) -> Reading {
    Reading { at, values: values.unwrap_or_default(), ..Reading::default() }
}

fn note_means(view: &View, step_ms: i64) {
    if view.focus.borrow().metrics.is_none_or(|metrics| !metrics.is_empty()) {
        view.note(format!("Values are means over a node's export step of {}.", format_duration_ms(step_ms)));
    }
}

pub fn readings_at(view: &View, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError> {
    let roster = view.roster()?;
    let step_ms = roster.step_ms(gpus);
    let step = Window::new(at.floor(step_ms), at.floor(step_ms) + step_ms);
    let matchers = roster.select(gpus, step).matchers;
    let up = Selector::new(exported::GPU_UP).and(&matchers).folded(Fold::Max, step_ms, BY_GPU);
    let up = view.query(&format!("{up} > 0"), step.end)?;
    let mut values = values(view, &matchers, step_ms.max(SLOW_METRICS_MS), step.end)?;
    let readings =
        up.iter().filter_map(|row| roster.find(&row.labels)).map(|gpu| (gpu, reading(step.start, values.remove(&gpu))));
    let readings: HashMap<_, _> = readings.collect();
    note_means(view, step_ms);
    Ok(gpus.iter().map(|gpu| readings.get(gpu).cloned()).collect())
}

/// All that the process lists of some GPUs are made of, in one term.
fn list_term(matchers: &Matchers, length_ms: i64, offset_ms: i64) -> String {
    let count = Instrument::of(Metric::ProcessCount);
    let parts = [exported::PROCESS_SEEN, exported::PROCESS_MEMORY_MAX, exported::PROCESS_UTILIZATION, count];
    format!("last_over_time({})", Selector::any_of(&parts).and(matchers).range(length_ms, offset_ms))
}

/// The list of each GPU that has one, each process with its last sample.
type Lists = HashMap<GpuId, Vec<(Timestamp, ProcessSample)>>;

fn lists(view: &View, roster: &Roster, rows: &[Row], is_asked: impl Fn(GpuId) -> bool) -> Lists {
    let named = |instrument: Instrument| {
        let name = instrument.prometheus_name();
        rows.iter().filter(move |row| row.labels.get(NAME) == Some(&name))
    };
    let by_process = |instrument| -> HashMap<_, _> {
        named(instrument).filter_map(|row| identify(roster, &row.labels).zip(row.value())).collect()
    };
    let asked = |row: &Row| roster.find(&row.labels).filter(|&gpu| is_asked(gpu));
    let (memory, utilization) = (by_process(exported::PROCESS_MEMORY_MAX), by_process(exported::PROCESS_UTILIZATION));
    let mut lists: Lists =
        named(Instrument::of(Metric::ProcessCount)).filter_map(asked).map(|gpu| (gpu, Vec::new())).collect();
    for (process, (seen, labels)) in newest(roster, named(exported::PROCESS_SEEN)) {
        let sample = ProcessSample {
            process: describe(labels),
            memory_mib: memory.get(&process).map(|&bytes| in_unit(Metric::MemoryUsed, bytes).round() as u32),
            sm_percent: utilization.get(&process).map(|share| (share * 100.0).round() as u8),
        };
        lists.entry(process.0).or_default().push((seen, sample));
    }
    if named(exported::PROCESS_MEMORY_MAX).any(|row| row.labels.get(key::PID).is_none() && asked(row).is_some()) {
        note_summed(view);
    }
    lists
}

/// Everything that was there in the step that holds each moment.
pub fn processes_at(view: &View, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
    let roster = view.roster()?;
    let step_of = |&(gpu, at): &(GpuId, Timestamp)| {
        let step_ms = roster.step_ms(&[gpu]);
        (at.floor(step_ms) + step_ms, step_ms)
    };
    let mut by_step: BTreeMap<(Timestamp, i64), Vec<GpuId>> = BTreeMap::new();
    moments.iter().for_each(|moment| by_step.entry(step_of(moment)).or_default().push(moment.0));
    let Some(&(latest, _)) = by_step.keys().next_back() else { return Ok(Vec::new()) };
    let terms = by_step.iter().map(|(&(end, step_ms), gpus)| {
        list_term(&roster.select(gpus, Window::new(end - step_ms, end)).matchers, step_ms, latest - end)
    });
    let answers = view.instant(&terms.collect::<Vec<_>>(), latest)?;
    let found: HashMap<_, _> = (by_step.into_iter().zip(answers))
        .map(|((step, mut gpus), rows)| {
            gpus.sort_unstable();
            (step, lists(view, roster, &rows, |gpu| gpus.binary_search(&gpu).is_ok()))
        })
        .collect();
    let list =
        |moment| Some(found.get(&step_of(moment))?.get(&moment.0)?.iter().map(|(_, sample)| sample.clone()).collect());
    Ok(moments.iter().map(list).collect())
}

pub fn present(view: &View) -> Result<Vec<LiveGpu>, ReadError> {
    let (roster, focus) = (view.roster()?, view.focus.borrow().clone());
    // An instance is there for as long as it is reported with its GPU.
    let parents_seen: HashMap<_, _> =
        roster.members.iter().map(|member| ((&*member.gpu.host, member.uuid()), member.last_seen)).collect();
    let is_there = |member: &&Member| match &member.gpu.info.mig {
        Some(mig) => member.last_seen >= parents_seen.get(&(&*member.gpu.host, &*mig.parent_uuid)).copied().flatten(),
        None => !member.gpu.retired,
    };
    let members: Vec<&Member> = roster.members.iter().filter(is_there).collect();
    let named: Vec<_> =
        members.iter().filter(|member| focus.uuid.as_ref().is_some_and(|uuid| member.gpu.has_uuid(uuid))).collect();
    let is_needed = |member: &&&Member| {
        let (host, index) = (&member.gpu.host, member.gpu.info.index);
        focus.index.is_none_or(|wanted| index == Some(wanted))
            && (focus.uuid.is_none()
                || named.iter().any(|named| (&named.gpu.host, named.gpu.info.index) == (host, index)))
    };
    let needed: Vec<GpuId> = members.iter().filter(is_needed).map(|member| member.gpu.id).collect();

    let (mut values, mut lists) = (Values::new(), Lists::new());
    if !needed.is_empty() {
        let step_ms = roster.step_ms(&needed);
        let length_ms = roster.recent_ms.max(3 * step_ms).max(SLOW_METRICS_MS);
        let selection = roster.select(&needed, Window::new(view.now - length_ms, view.now));
        values = self::values(view, &selection.matchers, length_ms, view.now)?;
        note_means(view, step_ms);
        if !focus.without_processes {
            let term =
                format!("max by ({NAME},{}) ({})", labels(&described()), list_term(&selection.matchers, length_ms, 0));
            lists = self::lists(view, roster, &view.query(&term, view.now)?, |gpu| selection.has(gpu));
        }
    }
    let live = |member: &Member| {
        let (id, current) = (member.gpu.id, member.last_seen.filter(|_| member.status == GpuStatus::Ok));
        let list = current.zip(lists.remove(&id)).map(|(seen, list)| {
            list.into_iter()
                .filter(|(listed, _)| seen - *listed <= LIST_INTERVAL_MS)
                .map(|(_, sample)| sample)
                .collect()
        });
        LiveGpu {
            list_absence: None,
            fault: None,
            unanswered_ms: None,
            host: member.gpu.host.clone(),
            info: member.gpu.info.clone(),
            status: member.status,
            last_seen: member.last_seen,
            detail: (member.status == GpuStatus::Stale).then(|| why_stale(member).into()),
            reading: current.map(|seen| reading(seen, values.remove(&id))),
            processes: list.ok_or_else(|| "its node exports none".into()),
        }
    };
    Ok(members.into_iter().map(live).collect())
}

fn why_stale(member: &Member) -> &'static str {
    if member.is_reported {
        "its node has stopped observing it, or has gone silent"
    } else {
        "its node has gone silent"
    }
}
