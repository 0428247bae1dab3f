//! `free`: the GPUs on which something can be started now, the best first, and why each other was passed over.

use std::cmp::Reverse;
use std::collections::HashMap;

use bytesize::ByteSize;
use gpulore_model::exported::word;
use gpulore_model::text::quoted;
use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, format_duration_ms, parse_duration_ms};
use gpulore_model::{Detail, Gpu, GpuStatus, Metric, Severity, SourceHealth, Steps, Timestamp, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::diagnosis::{Report, examine_hardware};
use crate::envelope::Envelope;
use crate::error::in_argument;
use crate::moment::{At, Moment, Sampled};
use crate::number::whole;
use crate::period::series_of;
use crate::question::{Ids, Question};
use crate::render::{Csv, Model, Text};
use crate::rows::{GpuName, Rows, Wording};
use crate::select::{Which, named, physical};
use crate::{Error, findings};

const NEEDED: [Metric; 5] = [
    Metric::GpuUtilization,
    Metric::MemoryUsed,
    Metric::MemoryReserved,
    Metric::MemoryTotal,
    Metric::ProcessListPartial,
];
/// A job's memory swings, so room is judged at its peak over this long.
const PEAK_OF_MS: i64 = 5 * MINUTE_MS;
/// More memory than this in use, with no process to be seen, is held by one that cannot be.
const UNSEEN_HOLDER_MIB: f64 = 1024.0;
const BUSY_PERCENT: f64 = 5.0;
const IDLE_POINTS: usize = 240;
const LONGEST_IDLE_MS: i64 = 30 * DAY_MS;

pub(crate) struct Free;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Arguments {
    /// The memory needed on each GPU, in MiB or such as 30GiB. Without it, a GPU must have no compute process.
    memory_mib: Option<String>,
    /// How many GPUs are needed on one machine. Default: 1.
    count: Option<u32>,
    /// How long a GPU must have been idle, such as 10m.
    idle_for: Option<String>,
    /// One machine of a fleet.
    host: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Answer {
    #[serde(flatten)]
    pub sampled: Sampled,
    /// Whether one machine has as many as are `wanted`. They are the first in `gpus`.
    pub enough: bool,
    pub wanted: usize,
    /// Best first.
    pub gpus: Rows<Offer>,
    pub passed_over: Rows<PassedOver>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Offer {
    #[serde(flatten)]
    pub gpu: GpuName,
    /// At the peak of the last five minutes.
    pub memory_free_mib: Option<i64>,
    /// It has been idle since this time or longer. Null if it has work, a compute process or no history.
    pub idle_since: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PassedOver {
    #[serde(flatten)]
    pub gpu: GpuName,
    pub reason: String,
}

/// A GPU or MIG instance, with what decides whether it is offered.
struct Candidate<'a> {
    gpu: &'a Gpu,
    /// The same in the history, whose handles are not the present's.
    stored: Option<&'a Gpu>,
    /// `None` where the list is not known to be whole.
    holders: Option<usize>,
    /// Of any kind, a desktop's included.
    processes: usize,
    is_busy: bool,
    used_mib: Option<f64>,
    free_mib: Option<f64>,
    idle_since: Option<Timestamp>,
    /// Why it is passed over.
    objection: Option<String>,
}

impl Question for Free {
    const TOOL: &str = "find_free_gpus";
    const SHORT: &str = "free";
    const TITLE: &str = "Where can I start something?";
    const DESCRIPTION: &str = "The healthy GPUs with room now, best first, and why others were passed over. Pick \
        this before starting a job: list_gpus also shows GPUs that look idle but are faulty or allocated.";
    const EXAMPLES: &[(&str, &str)] = &[
        ("--memory-mib 30GiB", "Where 30 GiB fit"),
        ("--count 2 --ids --wait", "Wait for two, and print their UUIDs"),
    ];
    const CSV: Option<fn(&Answer) -> Csv> = Some(|answer| Csv::of(&answer.gpus.items));
    const IDS: Option<Ids<Answer>> = Some(|answer| {
        let uuids = answer.gpus.items.iter().take(answer.wanted).map(|offer| offer.gpu.uuid.clone());
        uuids.collect::<Option<Vec<_>>>().filter(|uuids| answer.enough && uuids.len() == answer.wanted)
    });

    type Arguments = Arguments;
    type Answer = Answer;

    fn answer(context: &Context, Arguments { memory_mib, count, idle_for, host }: Arguments) -> Result<Answer, Error> {
        let needed_mib = memory_mib.as_deref().map(parse_mib).transpose()?.filter(|&mib| mib > 0.0);
        let idle_ms = idle_for.as_deref().map(parse_duration_ms).transpose().map_err(in_argument("idle_for"))?;
        if idle_ms > Some(LONGEST_IDLE_MS) {
            return Err(Error::bad_argument("idle_for: the most is 30d"));
        }
        let wanted = count.unwrap_or(1).max(1) as usize;
        let at = At { which: Which { host, ..Which::default() }, ..At::default() };
        let moment = Moment::observe_processes(context, &at, &NEEDED)?;
        let inventory = context.querier()?.gpus()?;
        if context.hides_processes {
            context.incomplete("Under --no-processes, processes and allocations are not known.");
        }
        let mut candidates = candidates(context, &moment, &inventory)?;
        object_to_the_unhealthy(context, &mut candidates, &inventory)?;
        take_recent_peaks(context, &mut candidates)?;
        for candidate in candidates.iter_mut().filter(|candidate| candidate.objection.is_none()) {
            candidate.objection = lack_of_room(candidate, needed_mib);
        }
        let (mut offers, mut passed): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|it| it.objection.is_none());
        sort_best_first(&mut offers, wanted);
        let offered = offers.len();
        offers.truncate(context.capabilities.most_detailed_gpus.map_or(usize::MAX, |most| most.max(wanted)));
        let unexamined = offered - offers.len();
        find_idle_times(context, &mut offers, idle_ms.unwrap_or(0))?;
        if let Some(idle_ms) = idle_ms.filter(|&ms| ms > 0) {
            let is_recent = |offer: &mut Candidate| offer.idle_since.is_none_or(|since| context.now - since < idle_ms);
            let objection = Some(format!("it is not known to have been idle for {}", format_duration_ms(idle_ms)));
            passed.extend(offers.extract_if(.., is_recent).map(|it| Candidate { objection: objection.clone(), ..it }));
        }
        sort_best_first(&mut offers, wanted);

        let first_host = offers.first().map(|offer| &offer.gpu.host);
        let enough = offers.iter().filter(|offer| Some(&offer.gpu.host) == first_host).count() >= wanted;
        let offer = |it: &Candidate| Offer {
            gpu: it.gpu.into(),
            memory_free_mib: it.free_mib.map(whole),
            idle_since: it.idle_since,
        };
        let passed =
            passed.into_iter().map(|it| PassedOver { gpu: it.gpu.into(), reason: it.objection.unwrap_or_default() });
        let remedy = "give host to see others";
        let rows = offers.iter().map(offer).collect();
        Ok(Answer {
            sampled: moment.sampled(),
            enough,
            wanted,
            gpus: Rows::first_of(
                context,
                offers.len() + unexamined,
                rows,
                Wording { field: "free GPUs", kept: "best", remedy },
            ),
            passed_over: Rows::all(
                passed.collect(),
                Wording { field: "GPUs that were passed over", kept: "first", remedy },
            ),
        })
    }

    fn text(answer: &Envelope<Answer>) -> Text {
        let offers = GpuName::table(&answer.gpus.items, |offer| &offer.gpu)
            .left("NAME", |offer| Model(&offer.gpu))
            .right("FREE MiB", |offer| offer.memory_free_mib)
            .left("IDLE SINCE", |offer| offer.idle_since)
            .ids("UUID", |offer| &offer.gpu.uuid)
            .spare(&["NAME", "IDLE SINCE"]);
        let passed =
            GpuName::table(&answer.passed_over.items, |row| &row.gpu).prose("PASSED OVER", |row| [&row.reason]);
        let is_short = !answer.enough && !answer.gpus.is_empty();
        let shortfall = if is_short { format!("No machine has {} free.", answer.wanted) } else { String::new() };
        answer.sampled.text().paragraph(offers.or("No GPU is free.")).paragraph(shortfall).paragraph(passed.or(""))
    }

    fn shrink(context: &Context, answer: &mut Answer, share: f64) -> bool {
        answer.passed_over.shrink(context, share, |_| 0.0) || answer.gpus.shrink(context, share, |_| 0.0)
    }
}

fn parse_mib(text: &str) -> Result<f64, Error> {
    // Nobody means powers of ten by a GPU's `30G` or `30GB`.
    let binary = text.to_lowercase().trim_end_matches('b').trim_end_matches('i').to_owned() + "ib";
    let with_a_unit = || Some(binary.parse::<ByteSize>().ok()?.as_u64() as f64 / f64::from(1 << 20));
    let mib = text.parse::<f64>().ok().or_else(with_a_unit).filter(|mib| mib.is_finite() && *mib >= 0.0);
    mib.ok_or_else(|| {
        Error::bad_argument(format!("memory_mib: {} is no size; write it like 30000 or 30GiB", quoted(text)))
    })
}

fn candidates<'a>(context: &Context, moment: &'a Moment, inventory: &'a [Gpu]) -> Result<Vec<Candidate<'a>>, Error> {
    let devices = moment.devices();
    let parents: Vec<&Gpu> = devices.iter().map(|gpu| physical(gpu, &moment.known)).collect();
    let stored: HashMap<_, _> = inventory.iter().map(|gpu| ((&gpu.host, &gpu.info.uuid), gpu)).collect();
    let lists = moment.processes(context, &parents)?;
    let has_a_scheduler = context.recorder.sources().iter().any(|source| source.name == SourceHealth::ALLOCATIONS);
    let allocated = moment.allocated_to(context, &devices)?;
    let unwatched = devices.iter().zip(&allocated).filter(|(_, jobs)| jobs.is_none()).map(|(&gpu, _)| gpu);
    let unwatched: Vec<&Gpu> = unwatched.filter(|gpu| moment.state(gpu).status.is_well()).collect();
    if context.capabilities.of_other_machines && !unwatched.is_empty() && allocated.iter().any(Option::is_some) {
        let gpus = named(&unwatched, &moment.known);
        context.note(format!("Unlike the others', the allocations of {gpus} are not known."));
    }
    let mut allocated = allocated.into_iter();
    let why_no_processes = context.querier()?.why_no_processes();
    if let Some(why) = why_no_processes {
        context.note(format!("{why}, so a GPU without work and with hardly any memory in use counts as having none."));
    }
    let all = devices.into_iter().zip(parents).zip(lists).map(|((gpu, parent), list)| {
        let state = moment.state(gpu);
        let is_whole = moment.state(parent).value(Metric::ProcessListPartial) <= Some(0.0);
        let own = list.iter().flatten().filter(|row| !gpu.is_mig() || row.process.mig_uuid == gpu.info.uuid);
        let holders = own.clone().filter(|row| row.process.is_holder()).count();
        let taken = match allocated.next().flatten() {
            Some(jobs) => (!jobs.is_empty()).then(|| format!("it is allocated to {}", jobs.join(", "))),
            None => has_a_scheduler.then(|| "it may be allocated: its allocations are not known".into()),
        };
        let is_empty = why_no_processes.is_some()
            && state.value(Metric::MemoryUsed).is_some_and(|mib| mib <= UNSEEN_HOLDER_MIB)
            && state.value(Metric::GpuUtilization) < Some(BUSY_PERCENT);
        let stored = stored.get(&(&gpu.host, &gpu.info.uuid)).copied();
        let mut free_mib = state.memory_free_mib();
        if let Some(stored) = stored.filter(|_| state.status == GpuStatus::Asleep && list.is_ok()) {
            context.note("A sleeping GPU's free memory is that of its last reading.");
            free_mib = moment.memory_free_before_sleep(context, gpu, stored)?;
        }
        let is_observed = state.status.is_well() && !gpu.imported;
        let unobserved = (!is_observed).then(|| format!("it is {}", word(state.status)));
        Ok(Candidate {
            gpu,
            stored,
            holders: (holders > 0 || (list.is_ok() && is_whole) || is_empty).then_some(holders),
            processes: own.count(),
            is_busy: state.value(Metric::GpuUtilization) >= Some(BUSY_PERCENT),
            used_mib: state.value(Metric::MemoryUsed),
            free_mib,
            idle_since: None,
            objection: unobserved.or(taken),
        })
    });
    all.collect()
}

fn object_to_the_unhealthy(context: &Context, candidates: &mut [Candidate], inventory: &[Gpu]) -> Result<(), Error> {
    let mut gpus: Vec<Gpu> = candidates.iter().filter_map(|it| Some(physical(it.stored?, inventory).clone())).collect();
    gpus.dedup_by_key(|gpu| gpu.id);
    let present = context.present(&Which::default().present(&[]));
    if !context.recorder.knows_the_present() && context.recorder.evaluator.is_none() {
        context.incomplete("The store can only be read, so a GPU's faults may have gone unnoticed.");
    }
    // A fleet's nodes report once a step, so the last moment alone would hold no report.
    let window = Window::new(context.now - PEAK_OF_MS, context.now + 1);
    let Report { mut episodes, unexamined, .. } =
        findings::report(context, &gpus, inventory, window, Some(&present), examine_hardware)?;
    episodes.retain(|episode| episode.counts_against_the_node() && episode.severity > Severity::Info);
    for candidate in candidates {
        let id = candidate.stored.map(|stored| physical(stored, inventory).id);
        let own = episodes.iter().filter(|episode| id.is_some() && episode.gpu == id);
        if let Some(worst) = own.max_by_key(|episode| episode.severity) {
            candidate.objection = Some(format!("it is unhealthy: {} ({})", worst.kind.word(), worst.action.word()));
        } else if let Some(sign) = id.and_then(|id| unexamined.get(&id)).filter(|_| candidate.objection.is_none()) {
            candidate.objection = Some(format!("it shows a sign of {}; give host to have it examined", sign.word()));
        }
    }
    Ok(())
}

fn take_recent_peaks(context: &Context, candidates: &mut [Candidate]) -> Result<(), Error> {
    let series = series_of(candidates.iter().filter_map(|candidate| candidate.stored), &[Metric::MemoryUsed]);
    let recent = Window::new(context.now - PEAK_OF_MS, context.now + 1);
    let peaks = context.querier()?.aggregates(&series, recent, Detail::Max)?;
    for (candidate, peak) in candidates.iter_mut().filter(|candidate| candidate.stored.is_some()).zip(peaks) {
        let above_now_mib = peak.max.zip(candidate.used_mib).map_or(0.0, |(peak, now)| (peak - now).max(0.0));
        candidate.free_mib = candidate.free_mib.map(|now| (now - above_now_mib).max(0.0));
    }
    Ok(())
}

fn lack_of_room(candidate: &Candidate, needed_mib: Option<f64>) -> Option<String> {
    if let Some(needed_mib) = needed_mib {
        let Some(free_mib) = candidate.free_mib else { return Some("its free memory is not known".into()) };
        return (free_mib < needed_mib)
            .then(|| format!("only {} MiB were free at the peak of the last 5m", whole(free_mib)));
    }
    let unseen_mib = candidate.used_mib.filter(|&mib| mib > UNSEEN_HOLDER_MIB && candidate.processes == 0);
    match candidate.holders {
        None if unseen_mib.is_none() => Some("its processes are not known; give memory_mib to go by memory".into()),
        None | Some(0) => unseen_mib.map(|mib| format!("{} MiB are in use, though no process is seen", whole(mib))),
        Some(1) => Some("it has a compute process".into()),
        Some(count) => Some(format!("it has {count} compute processes")),
    }
}

/// Idle time runs back to the last step with work, with more processes than now, or without a sample.
fn find_idle_times(context: &Context, offers: &mut [Candidate], idle_ms: i64) -> Result<(), Error> {
    let mut idle: Vec<_> = offers
        .iter_mut()
        .filter(|offer| offer.holders <= Some(0) && !offer.is_busy && offer.stored.is_some())
        .collect();
    let stored = || idle.iter().filter_map(|offer| offer.stored);
    let interval_ms = stored().map(|gpu| gpu.interval_ms).fold(SECOND_MS, i64::max);
    let window = Window::new(context.now - (2 * idle_ms).max(HOUR_MS), context.now);
    let steps = Steps::round(window, IDLE_POINTS, 2 * interval_ms);
    let metrics = [Metric::GpuUtilization, Metric::ProcessCount];
    let found = context.querier()?.steps(&series_of(stored(), &metrics), steps)?;
    for (offer, [utilization, processes]) in idle.iter_mut().zip(found.as_chunks().0) {
        let is_sampled = |index: usize| utilization[index].is_some() || processes[index].is_some();
        let is_idle = |&index: &usize| {
            is_sampled(index)
                && utilization[index].is_none_or(|step| step.max < BUSY_PERCENT)
                && processes[index].is_none_or(|step| step.max <= offer.processes as f64)
        };
        // The newest samples may not have been stored yet.
        let Some(newest) = (0..steps.count()).rfind(|&index| is_sampled(index)) else { continue };
        let recorded = offer.stored.and_then(|gpu| gpu.recorded).filter(|all| context.now - all.end < PEAK_OF_MS);
        let since = (0..=newest).rev().take_while(is_idle).last().map_or(context.now, |index| steps.span(index).start);
        offer.idle_since = recorded.map(|recorded| since.max(recorded.start));
    }
    Ok(())
}

/// A machine that has enough comes first. Within one, a GPU without work, then one without processes, then more
/// memory, then longer idle.
fn sort_best_first(offers: &mut [Candidate], wanted: usize) {
    offers.sort_by_key(|it| {
        (it.is_busy, it.holders != Some(0), Reverse(it.free_mib.map(whole)), it.idle_since.unwrap_or(Timestamp::MAX))
    });
    let mut hosts: HashMap<&str, (usize, usize)> = HashMap::new();
    for (place, offer) in offers.iter().enumerate() {
        let gpu: &Gpu = offer.gpu;
        hosts.entry(&gpu.host).or_insert((0, place)).0 += 1;
    }
    offers.sort_by_key(|offer| hosts.get(offer.gpu.host.as_str()).map(|&(count, best)| (count < wanted, best)));
}
