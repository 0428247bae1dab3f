//! A process that ended within seconds of its GPU's memory filling up.
//!
//! Many frameworks keep memory nearly full for their whole life, and then end normally. So memory must have been
//! rising to a new high just before the end.

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{
    Action, Detail, Episode, FindingKind, ListDetail, Metric, Process, ProcessFilter, ProcessOrder, ProcessQuery,
    ProcessRecord, ReadError, SeriesRef, Step, Timestamp, Window, text,
};

use crate::diagnosis::case::{Case, is_same_process};
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::runs;
use crate::diagnosis::words::{culprit, evidence, owner};

/// An allocation fails with some memory still free: up to this share, or on a small GPU this much.
const FREE_SHARE: f64 = 0.03;
const FREE_MIB: f64 = 512.0;
/// How long before the end memory must have reached its high, besides two intervals.
const JUST_BEFORE_MS: i64 = 30 * SECOND_MS;
/// It must be higher than in this time before, by this share of the GPU's memory.
const LOOK_BACK_MS: i64 = 10 * MINUTE_MS;
const LEAST_RISE: f64 = 0.001;
/// Without processes, the job has ended if memory falls below this share.
const EMPTY_SHARE: f64 = 0.1;
/// Each costs a few reads, so only this many of the latest stretches are looked at, and of the exits in each.
const MOST_STRETCHES: usize = 16;
const MOST_EXITS: usize = 8;
const MOST_NAMED: usize = 3;

const SPEC: Spec = Spec::of_a_job(FindingKind::LikelyOom, &[&[Metric::MemoryUsed], &[Metric::MemoryTotal]], 0);
const ADVICE: Advice = Advice::warning(
    Action::RestartJob,
    "Look for \"out of memory\" at the end of the job's log. Restart it with a smaller batch, or on a GPU that it has \
     to itself.",
);

pub struct LikelyOom;

/// A GPU, or one of its MIG instances.
struct Gpu<'a> {
    case: &'a Case<'a>,
    device: &'a gpulore_model::Gpu,
    capacity_mib: f64,
    full_mib: f64,
    just_before_ms: i64,
}

impl Rule for LikelyOom {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = Vec::new();
        if let Some(gpu) = Gpu::new(case, case.gpu, case.capacity_mib()) {
            gpu.search(|slot| case.at(Metric::MemoryUsed, slot), &mut episodes)?;
        }
        let reader = case.inquiry.reader;
        let was_there = |gpu: &gpulore_model::Gpu| gpu.recorded.is_some_and(|all| all.intersect(case.span).is_some());
        let instances = case.inquiry.inventory.iter().filter(|gpu| gpu.is_instance_of(case.gpu) && was_there(gpu));
        for instance in instances.filter(|_| case.knows_processes()) {
            let series = [Metric::MemoryUsed, Metric::MemoryTotal].map(|metric| SeriesRef::of_gpu(instance.id, metric));
            let [used, total] = &reader.aggregates(&series, case.span, Detail::Max)?[..] else { continue };
            if let Some(gpu) = Gpu::new(case, instance, total.max).filter(|gpu| used.max >= Some(gpu.full_mib)) {
                let track = case.timeline.read(1, |steps| reader.steps(&series[..1], steps))?.pop().unwrap_or_default();
                gpu.search(|slot| track.get(slot).copied().flatten(), &mut episodes)?;
            }
        }
        Ok(Outcome::Judged(episodes))
    }
}

impl<'a> Gpu<'a> {
    fn new(case: &'a Case<'a>, device: &'a gpulore_model::Gpu, capacity_mib: Option<f64>) -> Option<Self> {
        let capacity_mib = capacity_mib.filter(|&mib| mib > 2.0 * FREE_MIB)?;
        let full_mib = capacity_mib - FREE_MIB.max(FREE_SHARE * capacity_mib);
        Some(Self { case, device, capacity_mib, full_mib, just_before_ms: JUST_BEFORE_MS + 2 * case.gpu.interval_ms })
    }

    fn has(&self, process: &Process) -> bool {
        !self.device.is_mig() || process.mig_uuid == self.device.info.uuid
    }

    /// `used` gives its memory in a slot.
    fn search(&self, used: impl Fn(usize) -> Option<Step>, episodes: &mut Vec<Episode>) -> Result<(), ReadError> {
        let case = self.case;
        let full =
            runs(case.timeline.all(), |slot| used(slot).map(|used| (used.max >= self.full_mib, used.covered_ms)));
        for run in full.iter().rev().take(MOST_STRETCHES) {
            let span = case.timeline.span(&run.slots);
            if !case.knows_processes() {
                episodes.extend(self.without_processes(case.timeline.slots[run.slots.end - 1])?);
                continue;
            }
            for record in self.exits(span)? {
                // The ranks of one job die together.
                let is_known = |known: &Episode| (known.since - record.last_seen).abs() <= self.just_before_ms;
                if !episodes.iter().any(is_known) {
                    episodes.extend(self.describe(Some(&record), record.last_seen)?);
                }
            }
        }
        Ok(())
    }

    /// The processes that left during `span` or just after it, the largest first.
    fn exits(&self, span: Window) -> Result<Vec<ProcessRecord>, ReadError> {
        let case = self.case;
        let query = ProcessQuery {
            gpus: vec![case.gpu.id],
            window: span,
            filter: ProcessFilter::default(),
            order: ProcessOrder::PeakMemory,
            limit: 4 * MOST_EXITS,
        };
        let mut records = case.inquiry.reader.processes(&query)?.items;
        records.retain(|record| {
            self.has(&record.process)
                && record.process.is_holder()
                && record.last_seen < span.end + self.just_before_ms
                && self.has_left(record)
        });
        records.truncate(MOST_EXITS);
        Ok(records)
    }

    /// A recording may end soon after the crash, so it is enough here that it goes on at all.
    fn has_left(&self, record: &ProcessRecord) -> bool {
        let case = self.case;
        let goes_on = case.observed_until() - record.last_seen > 2 * case.gpu.interval_ms.max(SECOND_MS);
        case.exit_of(record).is_some() || (case.live.is_none() && goes_on)
    }

    fn without_processes(&self, last_full: Window) -> Result<Option<Episode>, ReadError> {
        if last_full.length_ms() > 60 * MINUTE_MS {
            return Ok(None);
        }
        let series = [SeriesRef::of_gpu(self.case.gpu.id, Metric::MemoryUsed)];
        let samples = self.case.inquiry.reader.samples(&series, last_full)?.pop().unwrap_or_default();
        match samples.iter().rfind(|(_, mib)| *mib >= self.full_mib) {
            Some(&(at, _)) => self.describe(None, at),
            None => Ok(None),
        }
    }

    /// The episode of a job that was last seen `at`, if memory filled up before that and was freed after it.
    fn describe(&self, record: Option<&ProcessRecord>, at: Timestamp) -> Result<Option<Episode>, ReadError> {
        let case = self.case;
        let series = [SeriesRef::of_gpu(self.device.id, Metric::MemoryUsed)];
        let used = |window, detail| {
            Ok::<_, ReadError>(case.inquiry.reader.aggregates(&series, window, detail)?.pop().unwrap_or_default())
        };
        let filling = Window::new(at - self.just_before_ms, at + case.gpu.interval_ms + 1);
        let last = used(filling, Detail::Peak)?;
        let (Some(peak_mib), Some(peak_at)) = (last.max.filter(|&mib| mib >= self.full_mib), last.max_at) else {
            return Ok(None);
        };
        let earlier_mib = used(Window::new(filling.start - LOOK_BACK_MS, filling.start), Detail::Max)?.max;
        // A slow leak gains little in the last seconds, so its rise is taken over minutes.
        let long_before = Window::new(filling.start - LOOK_BACK_MS, filling.start - LOOK_BACK_MS / 2);
        let rise_mib = LEAST_RISE * self.capacity_mib;
        let has_risen = match earlier_mib {
            Some(earlier_mib) if peak_mib - earlier_mib >= rise_mib => true,
            Some(earlier_mib) => {
                peak_mib > earlier_mib
                    && used(long_before, Detail::Max)?.max.is_some_and(|mib| earlier_mib - mib >= rise_mib)
            }
            None => used(filling, Detail::Spread)?.min.is_some_and(|mib| peak_mib - mib >= rise_mib),
        };
        let after_mib = used(Window::new(at + 1, at + self.just_before_ms), Detail::Spread)?.min;
        let freed_below_mib = if record.is_some() { peak_mib - rise_mib } else { EMPTY_SHARE * self.capacity_mib };
        if !has_risen || after_mib.is_none_or(|mib| mib > freed_below_mib) {
            return Ok(None);
        }

        let mut list = case
            .inquiry
            .reader
            .lists_at(&[(case.gpu.id, peak_at.min(at))], ListDetail::Memory)?
            .pop()
            .flatten()
            .unwrap_or_default();
        list.retain(|row| self.has(&row.process));
        list.sort_by_key(|row| std::cmp::Reverse(row.memory_mib));
        let (own, others): (Vec<_>, Vec<_>) =
            list.iter().partition(|row| record.is_some_and(|record| is_same_process(&row.process, &record.process)));
        let held = |row: &&gpulore_model::ProcessSample| match row.memory_mib {
            Some(mib) => format!("{} with {mib} MiB", owner(&row.process)),
            None => owner(&row.process),
        };
        let mut named: Vec<String> = others.iter().take(MOST_NAMED).map(held).collect();
        named.extend((others.len() > MOST_NAMED).then(|| format!("{} more", others.len() - MOST_NAMED)));
        let beside = if named.is_empty() { String::new() } else { format!(" Also there: {}.", named.join("; ")) };
        let mib_of = |rows: &[&gpulore_model::ProcessSample]| {
            record.and(rows.iter().map(|row| row.memory_mib.map(f64::from)).sum::<Option<f64>>())
        };
        Ok(Some(Episode {
            summary: format!(
                "{} ended just as {}'s memory reached {peak_mib:.0} of {:.0} MiB.{beside}",
                culprit(record),
                text::inert(&self.device.label()),
                self.capacity_mib
            ),
            evidence: evidence([
                ("peak_memory_used_mib", Some(peak_mib)),
                ("usable_memory_mib", Some(self.capacity_mib)),
                ("own_memory_mib", mib_of(&own).filter(|_| !own.is_empty())),
                ("others_memory_mib", mib_of(&others).map(f64::abs)),
            ]),
            ..SPEC.episode_of(record, ADVICE, at, Some(at))
        }))
    }
}
