//! What every historical question starts from: its GPUs, its window, and how much of that was observed.

use gpulore_model::text::quoted;
use gpulore_model::time::{HOUR_MS, SECOND_MS, format_duration_ms, parse_duration_ms};
use gpulore_model::{Aggregate, Detail, Gpu, GpuId, Metric, SeriesReader, SeriesRef, Subject, Timestamp, Window};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::error::in_argument;
use crate::jobs::{Catalogue, Job, find};
use crate::number::Number;
use crate::render::Text;
use crate::select::{Which, listed, named, physical};
use crate::sleep::asleep_ms;
use crate::{Error, ErrorKind, Recording};

/// A GPU that reports none of these was not observed. Each alone is missing on some GPU or in some log.
const SIGNS_OF_LIFE: [Metric; 5] =
    [Metric::GpuUtilization, Metric::MemoryUsed, Metric::PowerDraw, Metric::Temperature, Metric::ProcessCount];
/// The share of a window that must be observed for an answer to be complete.
pub(crate) const COMPLETE_COVERAGE: f64 = 0.99;
/// How long a collector may take to find all its GPUs.
const FIRST_START_MS: i64 = 2 * SECOND_MS;
pub(crate) const SESSION_NOTE: &str = "Recording runs only while an agent is connected, or `gpulore run` or `top` is open; run `gpulore serve` for lasting history.";

#[derive(Debug, Default, Deserialize, JsonSchema)]
pub(crate) struct When {
    /// Such as 90s, 2h30m, 7d or `all`.
    pub window: Option<String>,
    /// RFC 3339, `2h ago`, or local like `03:12`.
    ///
    /// Also Unix time, `now-2h`, `2026-03-01 14:05`, `3am` or `yesterday 22:00`.
    pub start: Option<String>,
    /// Like start. Default: now.
    pub end: Option<String>,
}

/// The arguments of a question that takes only GPUs and a window.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub(crate) struct Scope {
    #[serde(flatten)]
    pub which: Which,
    #[serde(flatten)]
    pub when: When,
    /// A job; sets the GPUs and window.
    ///
    /// Its id, a run's label, a Slurm id, a pod, a container, a PID or `last`.
    pub job: Option<String>,
}

impl When {
    fn is_given(&self) -> bool {
        self.window.is_some() || self.start.is_some() || self.end.is_some()
    }

    /// Takes the month that `text` names, as far as it has passed.
    pub fn set_month(&mut self, context: &Context, text: &str) -> Result<(), Error> {
        if self.is_given() {
            return Err(Error::bad_argument("month takes no window, start or end"));
        }
        let wrong =
            || Error::bad_argument(format!("month: {} is no month; write it like 2026-11, or last", quoted(text)));
        let month = context.calendar().month(text, context.now).ok_or_else(wrong)?;
        let end = if month.start < context.now { month.end.min(context.now) } else { month.end };
        self.start = Some(month.start.to_string());
        self.end = Some(end.to_string());
        Ok(())
    }

    /// `None` for `all`.
    fn resolve(&self, context: &Context, default_ms: i64) -> Result<Option<Window>, Error> {
        let start = context.time("start", self.start.as_deref())?;
        let end = context.time("end", self.end.as_deref())?;
        if self.window.as_ref().is_some_and(|window| window.eq_ignore_ascii_case("all")) {
            let is_alone = start.or(end).is_none();
            return if is_alone { Ok(None) } else { Err(Error::bad_argument("window all takes no start or end")) };
        }
        let length_ms = self.window.as_deref().map(parse_duration_ms).transpose().map_err(in_argument("window"))?;
        let end =
            end.or(start.zip(length_ms).map(|(start, ms)| (start + ms).min(Timestamp::MAX))).unwrap_or(context.now);
        let start = start.unwrap_or((end - length_ms.unwrap_or(default_ms)).max(Timestamp::EPOCH));
        if start >= end {
            return Err(Error::bad_argument(format!(
                "the window is empty: its start, {start}, is not before its end, {end}"
            )));
        }
        if self.start.is_some() && self.end.is_some() && length_ms.is_some_and(|ms| ms != end - start) {
            let apart = format_duration_ms(end - start);
            return Err(Error::bad_argument(format!(
                "start and end are {apart} apart, unlike window; give two of the three"
            )));
        }
        Ok(Some(Window::new(start, end)))
    }
}

/// Whether a window ends within `slack_ms` of now, or later.
pub(crate) fn reaches(window: Window, now: Timestamp, slack_ms: i64) -> bool {
    window.start <= now && now - window.end <= slack_ms
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Span {
    pub start: Timestamp,
    pub end: Timestamp,
    /// The time between the samples that the answer rests on.
    pub resolution_seconds: Option<Number>,
}

impl Span {
    /// The beginning of an answer for people.
    pub(crate) fn text(&self) -> Text {
        Text::about(Some(format!("{} to {}", self.start.to_local(), self.end.to_local())))
    }
}

pub(crate) struct Period {
    pub gpus: Vec<Gpu>,
    /// Every GPU and MIG instance that may be seen.
    pub inventory: Vec<Gpu>,
    pub window: Window,
    /// 0 without samples.
    pub resolution_ms: i64,
    /// For each GPU, how much of the window it was observed for.
    pub observed_ms: Vec<i64>,
    lead: Metric,
    lead_detail: Detail,
    /// For each of `gpus`. Empty where all were observed throughout.
    asleep_ms: Vec<i64>,
    /// The one that was asked about.
    pub job: Option<Job>,
}

impl Period {
    /// `lead` is a metric that the question reads anyway, which makes judging the coverage cheap.
    pub fn observe(context: &Context, scope: &Scope, lead: Metric) -> Result<Self, Error> {
        Self::observe_in_detail(context, scope, lead, Detail::Mean)
    }

    /// The same for a question that reads `lead` in `detail`, so that a store reads it once for both.
    pub fn observe_in_detail(context: &Context, scope: &Scope, lead: Metric, detail: Detail) -> Result<Self, Error> {
        let mut period = Self::select(context, scope, HOUR_MS)?;
        // A fleet's details are read later, and for a few of its GPUs.
        if context.capabilities.most_detailed_gpus.is_none() {
            period.lead_detail = detail;
        }
        period.measure(context, lead)?;
        Ok(period)
    }

    /// The GPUs and the window as they were asked for.
    pub fn select(context: &Context, Scope { which, when, job }: &Scope, default_ms: i64) -> Result<Self, Error> {
        let mut asked = when.resolve(context, default_ms)?;
        // A job is looked for in all that is stored.
        context.set_hints(which.hints(Some(asked.filter(|_| job.is_none()).unwrap_or(Window::ALL).start)));
        let inventory = context.querier()?.gpus()?;
        let is_settled =
            |gpu: &Gpu| !gpu.imported && gpu.recorded.is_some_and(|all| context.now - all.start > FIRST_START_MS);
        context.may_lack_gpus.set(!inventory.iter().any(is_settled));
        if job.is_some() && which.host.is_some() {
            // An unknown host is refused as such, rather than as one without the job.
            which.choose(&inventory, |_| true)?;
        }
        let look_up = |text| find(&Catalogue::open(context, &inventory, which.host.as_deref())?, text);
        let job = job.as_deref().map(look_up).transpose()?;
        if let Some(job) = job.as_ref().filter(|_| !when.is_given()) {
            asked = Some(job.window);
        }
        let has_samples = |gpu: &Gpu| gpu.recorded.and_then(|all| all.intersect(asked.unwrap_or(all))).is_some();
        let of_the_job = job.as_ref().filter(|job| !job.gpus.is_empty());
        let is_the_jobs =
            |gpu: &Gpu| of_the_job.is_some_and(|job| job.gpus.iter().any(|own| own.id == physical(gpu, &inventory).id));
        let mut gpus =
            which.choose(&inventory, |gpu| !(gpu.imported || gpu.retired) || has_samples(gpu) || is_the_jobs(gpu))?;
        if let Some(job) = of_the_job {
            gpus.retain(is_the_jobs);
            if gpus.is_empty() {
                let own = listed(&job.gpus.iter().collect::<Vec<_>>());
                return Err(Error::new(ErrorKind::UnknownGpu, format!("that GPU is not one of the job's: {own}")));
            }
        } else {
            which.note_narrowing(context, &gpus, &inventory);
        }
        let recorded = gpus.iter().filter_map(|gpu| gpu.recorded).reduce(Window::union);
        let window = asked.or(recorded).unwrap_or(Window::new(context.now - default_ms, context.now));
        Ok(Self {
            observed_ms: vec![0; gpus.len()],
            gpus,
            inventory,
            window,
            resolution_ms: 0,
            lead: Metric::GpuUtilization,
            lead_detail: Detail::Mean,
            asleep_ms: Vec::new(),
            job,
        })
    }

    /// Shortens a default window to the time since recording began.
    pub fn begin_with_the_recording(&mut self, scope: &Scope) {
        let began = self.gpus.iter().filter_map(|gpu| Some(gpu.recorded?.start)).min();
        if scope.when.window.is_none() && scope.when.start.is_none() && self.job.is_none() {
            self.window.start = began.filter(|&began| self.window.contains(began)).unwrap_or(self.window.start);
        }
    }

    /// Widens the window to what is stored, finds how much of it was observed, and notes what was not.
    pub fn measure(&mut self, context: &Context, lead: Metric) -> Result<(), Error> {
        let querier = context.querier()?;
        self.lead = lead;
        if self.probe(context, querier)? {
            self.widen(querier)?;
            context.note("Only hourly summaries are left of this time, so the window was widened to whole hours.");
            self.probe(context, querier)?;
        }
        if !self.observed_less_than(context, COMPLETE_COVERAGE).is_empty() {
            self.asleep_ms = asleep_ms(context, &self.gpus, self.window)?;
        }
        let longest_sleep_ms = self.asleep_ms.iter().copied().max().filter(|ms| *ms > 0);
        if let Some(ms) = longest_sleep_ms {
            let gpus = self.name((0..self.gpus.len()).filter(|&place| self.asleep_ms[place] > 0));
            let time = format_duration_ms(if ms > SECOND_MS { ms - ms % SECOND_MS } else { ms });
            context.note(format!("{gpus} slept for {time} of the window. The figures are of the time awake."));
        }
        if longest_sleep_ms.is_none() && self.observed_ms.iter().all(|&ms| ms == 0) {
            note_nothing_observed(context, "in this window")?;
        } else if let short = self.observed_less_than(context, COMPLETE_COVERAGE)
            && let Some(least) = short.iter().map(|&place| self.coverage(self.observed_ms[place])).reduce(f64::min)
        {
            let gpus = self.name(short);
            let least = Number::significant(least * 100.0, 3).0;
            context
                .incomplete(format!("Part of the window was not observed on {gpus}; the lowest coverage is {least}%."));
        }
        if let Recording::Session { .. } = context.recorder.recording {
            context.note(SESSION_NOTE);
        }
        Ok(())
    }

    /// Sets the coverage and the resolution. True if an end of the window lies where only summaries are left.
    fn probe(&mut self, context: &Context, querier: &dyn SeriesReader) -> Result<bool, Error> {
        let lead = self.lead;
        let mut widened = false;
        (self.observed_ms, self.resolution_ms) = (vec![0; self.gpus.len()], 0);
        let others: Vec<Metric> = SIGNS_OF_LIFE.into_iter().filter(|&metric| metric != lead).collect();
        for (metrics, detail) in [(&[lead][..], self.lead_detail), (&others, Detail::Mean)] {
            let places = self.observed_less_than(context, COMPLETE_COVERAGE);
            if places.is_empty() {
                break;
            }
            let series = series_of(places.iter().map(|&place| &self.gpus[place]), metrics);
            let found = querier.aggregates(&series, self.window, detail)?;
            for (&place, found) in places.iter().zip(found.chunks(metrics.len())) {
                // Lists are read less often, so they would paper over the short outages that readings show.
                let signs = || found.iter().zip(metrics);
                let has_readings = self.observed_ms[place] > 0
                    || signs().any(|(found, &metric)| metric != Metric::ProcessCount && found.covered_ms > 0);
                let telling = signs().filter(|(_, metric)| **metric != Metric::ProcessCount || !has_readings);
                let best = telling.map(|(found, _)| found).rev().max_by_key(|found| found.covered_ms);
                if let Some(best) = best.filter(|_| self.observed_ms[place] == 0) {
                    self.resolution_ms = self.resolution_ms.max(best.resolution_ms);
                }
                self.observed_ms[place] = self.observed_ms[place].max(best.map_or(0, |best| best.covered_ms));
            }
            widened |= found.iter().any(|found| found.widened);
        }
        Ok(widened)
    }

    fn widen(&mut self, querier: &dyn SeriesReader) -> Result<(), Error> {
        let Window { start, end } = self.window;
        self.window.start = if self.is_summarized(querier, start)? { start.floor(HOUR_MS) } else { start };
        self.window.end = if self.is_summarized(querier, end - 1)? { end.ceil(HOUR_MS) } else { end };
        Ok(())
    }

    /// Whether only the summary is left of the hour in which `at` lies.
    pub fn is_summarized(&self, querier: &dyn SeriesReader, at: Timestamp) -> Result<bool, Error> {
        let series = series_of(&self.gpus, &[&[self.lead][..], &SIGNS_OF_LIFE].concat());
        Ok(querier.aggregates(&series, Window::new(at, at + 1), Detail::Mean)?.iter().any(|found| found.widened))
    }

    /// The places in `gpus` of those that were observed for less than `share` of the window.
    pub fn observed_less_than(&self, context: &Context, share: f64) -> Vec<usize> {
        (0..self.gpus.len()).filter(|&place| self.falls_short(context, place, self.observed_ms[place], share)).collect()
    }

    pub fn falls_short(&self, context: &Context, place: usize, covered_ms: i64, share: f64) -> bool {
        // The tick that is being read right now is not a gap.
        let interval_ms = self.gpus[place].interval_ms;
        let under_way_ms = if covered_ms > 0 && reaches(self.window, context.now, 0) { interval_ms } else { 0 };
        self.coverage(covered_ms + under_way_ms + self.asleep_ms.get(place).unwrap_or(&0)) < share
    }

    pub fn coverage(&self, covered_ms: i64) -> f64 {
        (covered_ms as f64 / self.window.length_ms().max(1) as f64).min(1.0)
    }

    /// The GPUs at these places, for a note.
    pub fn name(&self, places: impl IntoIterator<Item = usize>) -> String {
        named(&places.into_iter().map(|place| &self.gpus[place]).collect::<Vec<_>>(), &self.gpus)
    }

    pub fn span(&self) -> Span {
        let resolution_seconds = (self.resolution_ms > 0).then(|| Number::seconds(self.resolution_ms));
        Span { start: self.window.start, end: self.window.end, resolution_seconds }
    }

    /// The shortest step that can be filled.
    pub fn shortest_step_ms(&self) -> i64 {
        if self.resolution_ms > 0 { self.resolution_ms } else { SECOND_MS }
    }

    /// The physical GPUs of those selected, which are the ones that have processes, usage and findings.
    pub fn physical(&self) -> Vec<Gpu> {
        self.gpus.iter().map(|gpu| physical(gpu, &self.inventory).clone()).collect()
    }

    pub fn physical_ids(&self) -> Vec<GpuId> {
        self.gpus.iter().map(|gpu| physical(gpu, &self.inventory).id).collect()
    }

    /// Looks up the GPUs that a querier's results refer to.
    pub fn by_id(&self) -> std::collections::HashMap<GpuId, &Gpu> {
        self.inventory.iter().map(|gpu| (gpu.id, gpu)).collect()
    }

    /// Says which of `metrics` an observed GPU has no sample of. `has_samples` goes GPU by GPU.
    pub fn note_absent_metrics(&self, context: &Context, metrics: &[Metric], has_samples: &[bool]) {
        let lacks = |place: usize, column: usize| {
            self.observed_ms[place] > 0 && has_samples.get(place * metrics.len() + column) == Some(&false)
        };
        let places = 0..self.gpus.len();
        let columns = 0..metrics.len();
        let absent = columns.clone().filter(|&column| places.clone().any(|place| lacks(place, column)));
        let absent: Vec<&str> = absent.map(|column| metrics[column].name()).collect();
        if !absent.is_empty() {
            let gpus = self.name(places.filter(|&place| columns.clone().any(|column| lacks(place, column))));
            context.note(format!("Null for want of samples on {gpus}: {}.", absent.join(", ")));
        }
        if !self.instances().is_empty() {
            context.note("Under MIG, stats and history give each instance's memory and activity (sm_active_percent).");
        }
    }

    /// The MIG instances that the selected GPUs had in the window.
    pub fn instances(&self) -> Vec<&Gpu> {
        let was_there = |gpu: &&Gpu| gpu.is_mig() && gpu.recorded.and_then(|all| all.intersect(self.window)).is_some();
        let all: Vec<&Gpu> = self.inventory.iter().filter(was_there).collect();
        self.gpus.iter().flat_map(|parent| all.iter().copied().filter(|gpu| gpu.is_instance_of(parent))).collect()
    }

    /// Says on which observed GPUs the process list went unread or was partial, so that a short list is not taken for the whole.
    pub fn note_unread_lists(&self, context: &Context) -> Result<(), Error> {
        if context.hides_processes {
            return Ok(());
        }
        if let Some(why) = context.querier()?.why_no_processes() {
            context.note(format!(
                "{why}: a job is a pod or a Slurm job that was given a GPU, and held and idle time are null."
            ));
            return Ok(());
        }
        let series = series_of(&self.physical(), &[Metric::ProcessCount, Metric::ProcessListPartial]);
        let found = context.querier()?.aggregates(&series, self.window, Detail::Mean)?;
        let (lists, partial): (Vec<_>, Vec<_>) =
            found.as_chunks().0.iter().map(|[list, partial]| (list, partial)).unzip();
        let is_short = |place: usize, list: &Aggregate| {
            let unread_ms = self.observed_ms[place] - list.covered_ms;
            unread_ms > 2 * list.resolution_ms && self.coverage(unread_ms) > 1.0 - COMPLETE_COVERAGE
        };
        let short: Vec<usize> = (0..lists.len()).filter(|&place| is_short(place, lists[place])).collect();
        if !short.is_empty() {
            let gpus = self.name(short);
            context.incomplete(format!("No process list was recorded for some or all of the observed time on {gpus}."));
        }
        let partial: Vec<usize> = (0..partial.len()).filter(|&place| partial[place].mean > Some(0.0)).collect();
        if !partial.is_empty() {
            note_partial_lists(context, &self.name(partial));
        }
        Ok(())
    }
}

/// Each GPU's `metrics`, GPU by GPU.
pub(crate) fn series_of<'a>(gpus: impl IntoIterator<Item = &'a Gpu>, metrics: &[Metric]) -> Vec<SeriesRef> {
    SeriesRef::all(gpus.into_iter().map(|gpu| Subject::Gpu(gpu.id)), metrics)
}

pub(crate) fn note_partial_lists(context: &Context, gpus: &str) {
    context.incomplete(format!(
        "The process list of {gpus} may leave processes out: in a container, the driver lists only that container's \
         own. Run gpulore in the host's PID namespace (--pid=host, or hostPID) to see all."
    ));
}

pub(crate) fn note_nothing_observed(context: &Context, when: &str) -> Result<(), Error> {
    let extent = context.querier()?.extent()?;
    context.note_why_nothing_is_recorded(extent.newest_sample_at.is_none());
    context.incomplete(match extent.oldest_sample_at.zip(extent.newest_sample_at) {
        Some((oldest, newest)) => format!("Nothing was observed {when}; the store holds {oldest} to {newest}."),
        None => format!("Nothing was observed {when}; the store holds no samples."),
    });
    Ok(())
}
