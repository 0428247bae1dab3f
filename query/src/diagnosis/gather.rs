//! Reads the cases of a whole host in a few calls.

use std::collections::HashMap;
use std::rc::Rc;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS};
use gpulore_model::{
    Detail, Event, EventKind, EventQuery, Gpu, GpuId, JobQuery, LiveGpu, Metric, Process, ProcessFilter, ProcessOrder,
    ProcessQuery, ProcessRecord, ReadError, Reading, SeriesRef, Severity, Subject, Timestamp, Window,
};

use super::case::{Case, MachineCase, RECOVERY_CHANGED, life};
use super::inquiry::Inquiry;
use super::timeline::{FINE_REACH_MS, Timeline};

/// What a job does to a GPU. These are read slot by slot.
const TRACKED: [Metric; 6] = {
    use Metric::*;
    [GpuUtilization, MemoryUtilization, MemoryUsed, PowerDraw, SmClock, ThrottleReasons]
};
/// These are screened with one aggregate each, as is whatever else a rule needs. A rule that finds cause reads more.
#[rustfmt::skip]
const SCREENED: [Metric; 12] = {
    use Metric::*;
    [
        MemoryTotal, MemoryReserved, PowerLimit, ProcessCount, ProcessListPartial,
        EccCorrected, EccCorrectedLifetime, RemappedCorrectable, RemappedUncorrectable,
        PcieReplays, NvlinkErrors, RecoveryAction,
    ]
};
const KINDS: [EventKind; 9] = {
    use EventKind::*;
    [Xid, Throttle, Ecc, RowRemap, Link, GpuLost, GpuReturned, Reboot, DriverChanged]
};
/// A critical report holds until the GPU starts afresh, so one is looked for this long before the span.
const CRITICAL_LOOK_BACK_MS: i64 = 30 * DAY_MS;
const MOST_EVENTS: usize = 5000;
const MOST_PROCESSES_PER_GPU: usize = 64;
/// `nvidia-smi` logs do not tell these from compute processes, and some of them do keep a compute context.
const NOT_JOBS: [&str; 9] = [
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "gnome-remote-desktop-daemon",
    "kwin_x11",
    "kwin_wayland",
    "dwm.exe",
    "explorer.exe",
    "nvidia-cuda-mps-server",
];

type Events = Vec<(Option<GpuId>, Event)>;

/// One machine over one span.
pub struct Host<'a> {
    pub cases: Vec<Case<'a>>,
    pub machine: MachineCase<'a>,
    /// What was too much to examine.
    pub notes: Vec<String>,
}

/// Reads `gpus`, which are one machine's or some of a fleet's, with a screen of each metric in `needed`.
pub fn gather<'a>(
    inquiry: &'a Inquiry<'a>,
    gpus: &[&'a Gpu],
    needed: &[Metric],
    span: Window,
    is_a_fleet: bool,
) -> Result<Host<'a>, ReadError> {
    let ids: Vec<GpuId> = gpus.iter().map(|gpu| gpu.id).collect();
    let series = |metrics: &[Metric]| -> Vec<SeriesRef> {
        ids.iter().flat_map(|&gpu| metrics.iter().map(move |&metric| SeriesRef::of_gpu(gpu, metric))).collect()
    };
    let mut screened: Vec<Metric> = SCREENED.iter().chain(needed).copied().collect();
    screened.retain(|metric| !TRACKED.contains(metric));
    screened.sort_unstable();
    screened.dedup();

    let observed = gpus.iter().filter_map(|gpu| gpu.recorded?.intersect(span)).reduce(Window::union);
    let interval_ms = gpus.iter().map(|gpu| gpu.interval_ms).min().unwrap_or_default();
    let timeline = observed.map(|observed| Timeline::new(observed, inquiry.window.end, interval_ms));
    let timeline = Rc::new(timeline.unwrap_or_default());
    let tracked = series(&TRACKED);
    let mut tracks = timeline.read(tracked.len(), |steps| inquiry.reader.steps(&tracked, steps))?.into_iter();
    let mut aggregates = inquiry.reader.aggregates(&series(&screened), span, Detail::Spread)?.into_iter();
    let mut notes = Vec::new();
    let events = read_events(inquiry, gpus, span, &mut notes)?;
    let processes = read_processes(inquiry, &ids, observed, &mut notes)?;
    let query = JobQuery { gpus: ids.clone(), window: span, filter: ProcessFilter::default(), limit: usize::MAX };
    let allocations = Rc::new(inquiry.reader.allocations_of(&query)?);
    // Each read of a backend takes a while, and its present comes without values.
    let mut at_the_end = HashMap::new();
    if is_a_fleet {
        let subjects: Vec<_> = ids.iter().copied().map(Subject::Gpu).collect();
        at_the_end.extend(ids.iter().zip(inquiry.reader.readings_at(
            &subjects,
            Metric::OF_GPUS,
            span.end.min(inquiry.now),
        )?));
    }

    let case = |&gpu: &&'a Gpu| {
        let is_this = |live: &&LiveGpu| !gpu.imported && live.info.uuid.as_ref().is_some_and(|uuid| gpu.has_uuid(uuid));
        let live = inquiry.present.and_then(|present| present.snapshot.gpus.iter().find(is_this));
        let at_hand = at_the_end.get(&gpu.id).cloned().unwrap_or_else(|| live.and_then(|live| live.reading.clone()));
        let last_reading = match (at_hand, gpu.recorded) {
            (None, Some(recorded)) => read_last(inquiry, gpu, recorded.end.min(span.end))?,
            (reading, _) => reading,
        };
        let is_own = |owner: Option<GpuId>, event: &Event| match owner {
            Some(owner) => owner == gpu.id,
            None => !gpu.imported && matches!(event.kind, EventKind::Reboot | EventKind::DriverChanged),
        };
        let (holders, bystanders): (Vec<_>, Vec<_>) =
            processes.iter().filter(|record| record.gpu == gpu.id).cloned().partition(|record| is_job(&record.process));
        let mut main_holders = vec![None; timeline.slots.len()];
        for (index, holder) in holders.iter().enumerate().rev() {
            main_holders[timeline.within(life(holder))].fill(Some(index));
        }
        Ok(Case {
            inquiry,
            gpu,
            live,
            span,
            timeline: timeline.clone(),
            events: events.iter().filter(|(owner, event)| is_own(*owner, event)).map(|own| own.1.clone()).collect(),
            holders,
            bystanders,
            main_holders,
            allocations: allocations.clone(),
            tracks: TRACKED.into_iter().zip(&mut tracks).collect(),
            aggregates: screened.iter().copied().zip(&mut aggregates).collect(),
            last_reading,
        })
    };
    let cases = gpus.iter().map(case).collect::<Result<_, ReadError>>()?;
    let events = events.into_iter().filter(|(owner, _)| owner.is_none()).map(|(_, event)| event).collect();
    Ok(Host { cases, machine: MachineCase { inquiry, events }, notes })
}

fn is_job(process: &Process) -> bool {
    process.is_holder() && !NOT_JOBS.contains(&process.name.as_deref().unwrap_or(""))
}

/// A GPU's last values. Its slow series stand for longer than the others, so its very last moment may lack those.
fn read_last(inquiry: &Inquiry, gpu: &Gpu, end: Timestamp) -> Result<Option<Reading>, ReadError> {
    let mut last: Option<Reading> = None;
    for before_ms in [1, 10 * gpu.interval_ms] {
        if let Some(reading) = inquiry.reading_at(gpu.id, end - before_ms)? {
            let known = &mut last.get_or_insert_default().values;
            reading.values.into_iter().for_each(|(metric, value)| _ = known.entry(metric).or_insert(value));
        }
    }
    Ok(last)
}

/// Oldest first.
fn read_events(inquiry: &Inquiry, gpus: &[&Gpu], span: Window, notes: &mut Vec<String>) -> Result<Events, ReadError> {
    let read = |window, kinds: &[EventKind], min_severity| {
        let gpus = gpus.iter().map(|gpu| gpu.id).collect();
        inquiry.events(&EventQuery { gpus, window, kinds: kinds.to_vec(), min_severity, limit: MOST_EVENTS })
    };
    // A GPU that was lost before the span has been silent since.
    let silences = gpus.iter().filter(|gpu| !gpu.retired).filter_map(|gpu| Some(gpu.recorded?.end - HOUR_MS));
    let before = Window::new(span.start - CRITICAL_LOOK_BACK_MS, span.start);
    let critical = read(before, &[EventKind::Xid, EventKind::GpuLost, EventKind::Link], Severity::Critical)?.items;
    let start = silences.chain(critical.iter().map(|(_, event)| event.at)).fold(span.start, Timestamp::min);
    let window = Window::new(start, span.end);

    let page = read(window, &KINDS, Severity::Info)?;
    let mut events = page.items;
    if page.total > events.len() {
        notes.push(format!("Of {} events, the newest {MOST_EVENTS} and the critical ones were examined.", page.total));
        let cures = [EventKind::GpuReturned, EventKind::Reboot, EventKind::DriverChanged];
        let is_a_withdrawal =
            |event: &Event| event.xid == Some(RECOVERY_CHANGED) && event.severity < Severity::Critical;
        let is_read_again = |event: &Event| cures.contains(&event.kind) || is_a_withdrawal(event);
        events.retain(|(_, event)| event.severity < Severity::Critical && !is_read_again(event));
        let xids = read(window, &[EventKind::Xid], Severity::Info)?.items;
        events.extend(xids.into_iter().filter(|(_, event)| is_a_withdrawal(event)));
        events.extend(read(window, &KINDS, Severity::Critical)?.items);
        events.extend(read(window, &cures, Severity::Info)?.items);
    }
    events.reverse();
    events.sort_by_key(|(_, event)| event.at);
    Ok(events)
}

/// The longest-lived processes of the window and the day before its end, the one with the most memory first.
fn read_processes(
    inquiry: &Inquiry,
    gpus: &[GpuId],
    observed: Option<Window>,
    notes: &mut Vec<String>,
) -> Result<Vec<ProcessRecord>, ReadError> {
    let Some(observed) = observed.filter(|_| !inquiry.processes_hidden) else { return Ok(Vec::new()) };
    let end = inquiry.window.end.min(observed.end);
    let window = Window::new(inquiry.window.start.min(end - DAY_MS).floor(HOUR_MS), end);
    let limit = MOST_PROCESSES_PER_GPU * gpus.len();
    let read = |window| {
        let filter = ProcessFilter::default();
        inquiry.reader.processes(&ProcessQuery {
            gpus: gpus.to_vec(),
            window,
            filter,
            order: ProcessOrder::Lifetime,
            limit,
        })
    };
    let page = read(window)?;
    let mut records = page.items;
    // Processes that are shorter than this can be neither leaking nor idle for long enough to matter.
    let matters = |record: &ProcessRecord| record.last_seen - record.first_seen >= 15 * MINUTE_MS;
    if page.total > records.len() && records.last().is_some_and(matters) {
        notes.push(format!(
            "Of {} processes, the {limit} longest and those of the last hours were examined.",
            page.total
        ));
        records.extend(read(Window::new(end - FINE_REACH_MS, end))?.items);
        records.sort_by_key(|record| record.id);
        records.dedup_by_key(|record| record.id);
    }
    let memory = |record: &ProcessRecord| record.peak_memory_mib.unwrap_or_default();
    records.sort_by(|a, b| memory(b).total_cmp(&memory(a)));
    Ok(records)
}
