//! All that is known of one GPU over a span of time, and the look-ups that rules share.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{
    Aggregate, Allocations, Cause, Detail, Episode, Event, EventKind, Gpu, GpuStatus, LiveGpu, Metric, Process,
    ProcessRecord, ReadError, Reading, SeriesRef, Step, Timestamp, Window, text,
};

use super::inquiry::Inquiry;
use super::timeline::{self, Run, Timeline, Track};
use crate::blame;

/// The XID by which the driver reports a change in the recovery that it asks for. Each takes the place of the last.
pub const RECOVERY_CHANGED: u32 = 154;
/// A recording that has been silent for this long is over, and what passes by itself no longer goes on.
const OVER_AFTER_MS: i64 = 15 * MINUTE_MS;

pub struct Case<'a> {
    pub inquiry: &'a Inquiry<'a>,
    pub gpu: &'a Gpu,
    pub live: Option<&'a LiveGpu>,
    /// The time that is examined: the window that was asked for, and enough around it.
    pub span: Window,
    pub timeline: Rc<Timeline>,
    /// Its faults, losses and returns, and its machine's reboots. Oldest first.
    pub events: Vec<Event>,
    /// The longest-lived of its jobs' processes, the one with the most memory first.
    pub holders: Vec<ProcessRecord>,
    /// Long-lived processes that are no jobs, such as a desktop's.
    pub bystanders: Vec<ProcessRecord>,
    /// For each slot, the place in `holders` of the one with the most memory.
    pub main_holders: Vec<Option<usize>>,
    /// Those of the span, on at least this GPU.
    pub allocations: Rc<Allocations>,
    pub tracks: BTreeMap<Metric, Track>,
    pub aggregates: BTreeMap<Metric, Aggregate>,
    /// Its values at the end of the span.
    pub last_reading: Option<Reading>,
}

pub fn life(holder: &ProcessRecord) -> Window {
    Window::new(holder.first_seen, holder.last_seen + 1)
}

pub fn is_same_process(a: &Process, b: &Process) -> bool {
    a.pid == b.pid && a.incarnation == b.incarnation
}

impl Case<'_> {
    pub fn label(&self) -> String {
        text::inert(&self.gpu.label())
    }

    /// One slot of a metric in `gather`'s `TRACKED`. Any other gives `None` here: screen it, then use `read_track`.
    pub fn at(&self, metric: Metric, slot: usize) -> Option<Step> {
        *self.tracks.get(&metric)?.get(slot)?
    }

    pub fn steps(&self, metric: Metric, slots: Range<usize>) -> impl DoubleEndedIterator<Item = Step> {
        slots.filter_map(move |slot| self.at(metric, slot))
    }

    pub fn mean(&self, metric: Metric, slots: Range<usize>) -> Option<f64> {
        timeline::mean(self.steps(metric, slots))
    }

    /// A screened metric over the whole span, if it has a sample there.
    pub fn screened(&self, metric: Metric) -> Option<&Aggregate> {
        self.aggregates.get(&metric).filter(|aggregate| aggregate.samples > 0)
    }

    /// The highest value of a screened metric. The live value counts too, since a full disk may have kept it out.
    pub fn highest(&self, metric: Metric) -> Option<f64> {
        let stored = self.screened(metric).and_then(|aggregate| aggregate.max);
        stored.into_iter().chain(self.live_value(metric)).reduce(f64::max)
    }

    pub fn increase(&self, counter: Metric) -> Option<f64> {
        self.screened(counter)?.increase
    }

    pub fn live_value(&self, metric: Metric) -> Option<f64> {
        self.live?.reading.as_ref()?.values.get(&metric).copied()
    }

    pub fn latest(&self, metric: Metric) -> Option<f64> {
        self.last_reading.as_ref()?.values.get(&metric).copied()
    }

    /// Whether the span has any value of a tracked or screened metric.
    pub fn has(&self, metric: Metric) -> bool {
        self.highest(metric).is_some() || self.steps(metric, self.timeline.all()).next().is_some()
    }

    /// Reads one more series, in the slots of `timeline`.
    pub fn read_track(&self, timeline: &Timeline, metric: Metric) -> Result<Track, ReadError> {
        let series = [SeriesRef::of_gpu(self.gpu.id, metric)];
        Ok(timeline.read(1, |steps| self.inquiry.reader.steps(&series, steps))?.pop().unwrap_or_default())
    }

    pub fn read_aggregate(&self, metric: Metric, window: Window, detail: Detail) -> Result<Aggregate, ReadError> {
        let series = [SeriesRef::of_gpu(self.gpu.id, metric)];
        Ok(self.inquiry.reader.aggregates(&series, window, detail)?.pop().unwrap_or_default())
    }

    pub fn read_peak(&self, metric: Metric, window: Window) -> Result<Option<f64>, ReadError> {
        Ok(self.read_aggregate(metric, window, Detail::Max)?.max)
    }

    pub fn events_of(&self, kind: EventKind, cause: Cause) -> impl DoubleEndedIterator<Item = &Event> {
        self.events.iter().filter(move |event| event.kind == kind && event.cause() == Some(cause))
    }

    /// The stretches in which a screened flag or count was above zero, each with its highest value.
    /// An event of `kind` in a stretch's first slot tells its start more exactly.
    pub fn while_raised(&self, metric: Metric, kind: EventKind) -> Result<Vec<Raised>, ReadError> {
        if self.highest(metric).is_none_or(|highest| highest <= 0.0) {
            return Ok(Vec::new());
        }
        let timeline = self.timeline.with_fine_end();
        let mut stretches: Vec<Raised> = Vec::new();
        for (slot, step) in timeline.slots.iter().zip(self.read_track(&timeline, metric)?) {
            let Some(step) = step else { continue };
            if step.max > 0.0 && stretches.last().is_none_or(|last| last.ended_at.is_some()) {
                let event = self.events.iter().find(|event| event.kind == kind && slot.contains(event.at));
                let since = event.map_or(slot.start, |event| event.at);
                stretches.push(Raised { since, ended_at: None, highest: 0.0 });
            }
            if let Some(open) = stretches.last_mut().filter(|last| last.ended_at.is_none()) {
                open.highest = open.highest.max(step.max);
                open.ended_at = (step.last <= 0.0).then_some(if step.max > 0.0 { slot.end } else { slot.start });
            }
        }
        if let Some(highest) = self.live_value(metric).filter(|&now| now > 0.0)
            && stretches.last().is_none_or(|last| last.ended_at.is_some())
        {
            stretches.push(Raised { since: self.inquiry.now, ended_at: None, highest });
        }
        Ok(stretches)
    }

    /// Names the one job that each of these faults of the hardware hit as it began.
    pub fn with_their_jobs(&self, mut episodes: Vec<Episode>) -> Result<Vec<Episode>, ReadError> {
        for episode in &mut episodes {
            episode.process = blame::only_job(self.inquiry.reader, self.gpu.id, episode.since)?;
        }
        Ok(episodes)
    }

    pub fn main_holder(&self, slot: usize) -> Option<&ProcessRecord> {
        self.holders.get((*self.main_holders.get(slot)?)?)
    }

    /// The end of its last sample in the span.
    pub fn observed_until(&self) -> Timestamp {
        self.gpu.recorded.map_or(self.span.start, |recorded| recorded.end).min(self.span.end)
    }

    /// The end of a recording that the span reaches and that does not go on, such as a log's.
    pub fn recording_ended_at(&self) -> Option<Timestamp> {
        let end = self.gpu.recorded?.end;
        let is_silent = self.inquiry.now - end > OVER_AFTER_MS + 2 * self.gpu.interval_ms;
        // While the driver fails to answer, a job may well go on.
        let is_gone = self.live.is_some_and(|live| matches!(live.status, GpuStatus::Lost | GpuStatus::Missing));
        let is_awaited = self.inquiry.present.is_some() && !self.gpu.imported && !is_gone;
        (end <= self.span.end && is_silent && !is_awaited).then_some(end)
    }

    /// When a process left the GPU, if there is evidence that it did so within the span.
    pub fn exit_of(&self, record: &ProcessRecord) -> Option<Timestamp> {
        let has_left = match self.live.filter(|live| live.status == GpuStatus::Ok).map(|live| &live.processes) {
            Some(Ok(list)) => !list.iter().any(|row| is_same_process(&row.process, &record.process)),
            Some(Err(_)) => false,
            // Lists may be read far less often than the rest.
            None => self.observed_until() - record.last_seen > MINUTE_MS + 12 * self.gpu.interval_ms,
        };
        has_left.then(|| (record.last_seen + self.gpu.interval_ms).min(self.inquiry.now))
    }

    /// When a job's trouble that nothing else has ended came to an end, if it did.
    pub fn end_of_job(&self, holder: Option<&ProcessRecord>) -> Option<Timestamp> {
        holder.and_then(|holder| self.exit_of(holder)).or(self.recording_ended_at())
    }

    pub fn end_of_run(&self, run: &Run, holder: Option<&ProcessRecord>) -> Option<Timestamp> {
        let last = self.timeline.span(&run.slots).end;
        if run.open { self.handed_over_after(last - 1).or(self.end_of_job(holder)) } else { Some(last) }
    }

    /// The jobs to judge, each with its slots. Where no process list was read, each of its [tenures](Self::tenures) is one.
    pub fn jobs(&self) -> Vec<(Option<&ProcessRecord>, Range<usize>)> {
        if self.knows_processes() {
            self.holders.iter().map(|holder| (Some(holder), self.timeline.within(life(holder)))).collect()
        } else {
            self.tenures().into_iter().map(|slots| (None, slots)).collect()
        }
    }

    /// All slots, cut where the jobs that have the GPU change if only allocations tell of those.
    pub fn tenures(&self) -> Vec<Range<usize>> {
        let uuid = self.gpu.info.uuid.as_deref().filter(|_| self.inquiry.reader.why_no_processes().is_some());
        let own = uuid.and_then(|uuid| self.allocations.of_gpu(uuid)).unwrap_or_default();
        let jobs_in = |slot: usize| -> BTreeSet<_> {
            let span = self.timeline.slots[slot];
            let there = own.iter().filter(|one| one.since < span.end && (one.until > span.start || !one.has_ended));
            there.map(|one| &one.job).collect()
        };
        let is_observed = |&slot: &usize| self.tracks.keys().any(|&metric| self.at(metric, slot).is_some());
        let observed: Vec<usize> = self.timeline.all().filter(|_| !own.is_empty()).filter(is_observed).collect();
        let changes = observed.windows(2).filter(|pair| jobs_in(pair[0]) != jobs_in(pair[1])).map(|pair| pair[1]);
        let cuts: Vec<usize> = [0].into_iter().chain(changes).chain([self.timeline.slots.len()]).collect();
        cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// The start of the first [tenure](Self::tenures) after that of `at`.
    pub fn handed_over_after(&self, at: Timestamp) -> Option<Timestamp> {
        self.tenures().iter().skip(1).map(|slots| self.timeline.slots[slots.start].start).find(|&start| start > at)
    }

    pub fn knows_processes(&self) -> bool {
        self.screened(Metric::ProcessCount).is_some()
    }

    /// The memory that jobs can use.
    pub fn capacity_mib(&self) -> Option<f64> {
        Some(self.highest(Metric::MemoryTotal)? - self.highest(Metric::MemoryReserved).unwrap_or_default())
    }

    /// More memory than a desktop takes, for where its processes may not be listed.
    pub fn beyond_a_desktop_mib(&self) -> f64 {
        const LEAST_MIB: f64 = 4096.0;
        const LEAST_SHARE: f64 = 0.2;
        // A scheduler's node has no desktop, but an old driver counts what it reserves as used.
        const WITHOUT_A_DESKTOP_MIB: f64 = 2048.0;
        if self.inquiry.reader.why_no_processes().is_some() && !self.allocations.watches.is_empty() {
            return WITHOUT_A_DESKTOP_MIB;
        }
        LEAST_MIB.max(LEAST_SHARE * self.capacity_mib().unwrap_or_default())
    }

    /// Whether it was in MIG mode during `window`.
    pub fn is_partitioned(&self, window: Window) -> bool {
        let was_there = |gpu: &Gpu| gpu.recorded.is_some_and(|all| all.intersect(window).is_some());
        self.inquiry.inventory.iter().any(|gpu| gpu.is_instance_of(self.gpu) && was_there(gpu))
    }

    /// The other GPUs of the same model.
    pub fn siblings<'c, 'a>(&self, host: &'c [Case<'a>]) -> Vec<&'c Case<'a>> {
        host.iter().filter(|other| other.gpu.id != self.gpu.id && other.gpu.info.name == self.gpu.info.name).collect()
    }
}

/// A stretch in which a flag or a count was above zero.
pub struct Raised {
    pub since: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub highest: f64,
}

/// What is known of this machine besides its known GPUs.
pub struct MachineCase<'a> {
    pub inquiry: &'a Inquiry<'a>,
    /// The events without a GPU, oldest first.
    pub events: Vec<Event>,
}

impl MachineCase<'_> {
    pub fn rebooted_since(&self, at: Timestamp) -> Option<Timestamp> {
        self.events.iter().find(|event| event.kind == EventKind::Reboot && event.at > at).map(|event| event.at)
    }

    /// The GPUs that the driver counts and has never named, of which a store therefore knows nothing.
    pub fn nameless(&self) -> impl Iterator<Item = &LiveGpu> {
        let all = self.inquiry.present.into_iter().flat_map(|present| &present.snapshot.gpus);
        all.filter(|gpu| gpu.info.uuid.is_none() && gpu.status != GpuStatus::Ok)
    }
}
