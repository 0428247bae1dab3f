//! The store as a [`Querier`]: one snapshot, and the function of the [query layer](crate::query) for each method.
//!
//! A failed write takes the open snapshots with it, so a read that fails is tried on a fresh one. Damage that a read
//! meets has a recorder repair the store. A store that is only read gets a sound substitute, and the read is repeated.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use gpulore_model::{
    Aggregate, Allocations, Caveat, Deadline, Detail, Episode, EventQuery, EventReader, EventRecord, Extent,
    FindingReader, Gpu, GpuId, Grouping, InventoryReader, JobAccount, JobQuery, JobReader, JobSpan, ListDetail, Metric,
    Page, ProcessFilter, ProcessQuery, ProcessReader, ProcessRecord, ProcessSample, ProcessUsage, Querier, ReadError,
    Reading, SeriesId, SeriesReader, SeriesRef, Step, Steps, Subject, Timestamp, TopK, Usage, UsageKey, UsageReport,
    Window,
};

use crate::codec::time::times_in;
use crate::error::{Fault, Result};
use crate::query::aggregate::aggregate;
use crate::query::events::{read_episodes, read_events};
use crate::query::jobs::{read_jobs, read_usage_of};
use crate::query::moment::{list_at, reading_at};
use crate::query::pieces::{Piece, split_into_pieces};
use crate::query::processes::process_steps;
use crate::query::ranking::ranked_processes;
use crate::query::snapshot::Snapshot;
use crate::query::steps::series_steps;
use crate::query::usage::{usage_by_both, usage_report};
use crate::segment::reader::{Reuse, Segments, series_of};
use crate::segment::schedule::{read_accounts, read_allocations};
use crate::shared::Shared;

/// Over all the series of one call. They take 48 bytes each.
const MAX_STEPS: usize = 4_000_000;

const LACKS_WASTE: &str = "Unused hours and memory-hours leave out some hours that an earlier release stored; \
    `gpulore serve` adds them in the background, where the samples are left.";

pub(crate) struct StoreReader<'a> {
    shared: &'a Shared,
    snapshot: RefCell<Snapshot>,
}

fn read_error(shared: &Shared, fault: Fault) -> ReadError {
    shared.suspect(&fault);
    match fault {
        Fault::Interrupted(why) => why.into(),
        Fault::Refused(why) => ReadError::Refused(why),
        Fault::Closed => ReadError::Unavailable(shared.error(fault).to_string()),
        _ => ReadError::Failed(shared.error(fault).to_string()),
    }
}

impl<'a> StoreReader<'a> {
    pub fn new(shared: &'a Shared, deadline: &Deadline) -> Result<Self, ReadError> {
        shared.main.await_readable(deadline).map_err(|fault| read_error(shared, fault))?;
        let snapshot = shared.snapshot().or_else(|fault| {
            shared.suspect(&fault);
            shared.main.recover();
            shared.snapshot()
        });
        let mut snapshot = snapshot.map_err(|fault| read_error(shared, fault))?;
        snapshot.segments.deadline = deadline.clone();
        Ok(Self { shared, snapshot: RefCell::new(snapshot) })
    }

    fn read<T>(&self, read: impl Fn(&Snapshot) -> Result<T>) -> Result<T, ReadError> {
        const ATTEMPTS: usize = 3;
        let mut outcome = read(&self.snapshot.borrow());
        for _ in 1..ATTEMPTS {
            let has_met_damage = matches!(outcome, Err(Fault::Damaged))
                || self.snapshot.borrow().segments.damage.borrow().iter().any(|damage| !damage.is_lost);
            let noted = if has_met_damage && self.found_a_substitute() {
                BTreeSet::new()
            } else if let Err(fault @ Fault::Io(_)) = &outcome {
                self.shared.suspect(fault);
                self.shared.main.recover();
                self.snapshot.borrow().segments.damage.take()
            } else {
                break;
            };
            outcome = self.shared.snapshot().and_then(|mut fresh| {
                fresh.segments.deadline = self.snapshot.borrow().segments.deadline.clone();
                fresh.segments.damage.replace(noted);
                self.snapshot.replace(fresh);
                read(&self.snapshot.borrow())
            });
        }
        outcome.map_err(|fault| read_error(self.shared, fault))
    }

    /// It is tried once, since it reads the whole file.
    fn found_a_substitute(&self) -> bool {
        let shared = self.shared;
        shared.suspect(&Fault::Damaged);
        if !shared.is_read_only() || shared.repair.lock().is_some() {
            return false;
        }
        let mut backoff = shared.backoff.lock();
        let is_first = backoff.allows(Duration::ZERO);
        backoff.note_attempt(Duration::ZERO);
        is_first && shared.rebuild(&mut shared.main.writer(), &|_| {}).is_ok()
    }

    fn read_each<A, T>(&self, asked: &[A], read: impl Fn(&Snapshot, &A) -> Result<T>) -> Result<Vec<T>, ReadError> {
        let read_in_time = |snapshot: &Snapshot, one| {
            snapshot.segments.deadline.check()?;
            read(snapshot, one)
        };
        self.read(|snapshot| asked.iter().map(|one| read_in_time(snapshot, one)).collect())
    }

    /// A series of a subject that the store does not know reads as `absent`.
    fn read_series<T: Clone>(
        &self,
        series: &[SeriesRef],
        absent: impl Fn() -> T,
        read: impl Fn(&Segments, SeriesId) -> Result<T>,
    ) -> Result<Vec<T>, ReadError> {
        self.read_each(series, |snapshot, SeriesRef { subject, metric }| match snapshot.number_of(subject) {
            Some(number) => read(&snapshot.segments, series_of(number, *metric)),
            None => Ok(absent()),
        })
    }
}

fn check_size(steps: impl Iterator<Item = Steps>) -> Result<(), ReadError> {
    let count = steps.fold(0, |count: usize, steps| count.saturating_add(steps.count()));
    let refusal =
        || ReadError::Refused(format!("{count} steps are over the {MAX_STEPS} of one read; ask for longer ones"));
    if count <= MAX_STEPS { Ok(()) } else { Err(refusal()) }
}

impl InventoryReader for StoreReader<'_> {
    fn gpus(&self) -> Result<Vec<Gpu>, ReadError> {
        self.read(Snapshot::gpus)
    }

    fn extent(&self) -> Result<Extent, ReadError> {
        let gpus = self.read(Snapshot::gpus)?;
        let spans = || gpus.iter().filter_map(|gpu| Some((gpu.recorded?.start, gpu.recorded?.end - gpu.interval_ms)));
        Ok(Extent {
            oldest_sample_at: spans().map(|(first, _)| first).min(),
            newest_sample_at: spans().map(|(_, last)| last).max(),
            bytes: Some(self.shared.allocated_bytes()),
            fleet: false,
        })
    }
}

impl SeriesReader for StoreReader<'_> {
    /// It reads every metric, since the quick ones tell whether the slow ones still stand for anything.
    fn readings_at(
        &self,
        subjects: &[Subject],
        _: &[Metric],
        at: Timestamp,
    ) -> Result<Vec<Option<Reading>>, ReadError> {
        self.read_each(subjects, |snapshot, subject| {
            let metrics = if subject.gpu().is_some() { Metric::OF_GPUS } else { Metric::OF_HOSTS };
            let number = snapshot.number_of(subject).filter(|_| Window::ALL.contains(at));
            number.map_or(Ok(None), |number| reading_at(&snapshot.segments, GpuId(number), metrics, at.0))
        })
    }

    fn aggregates(&self, series: &[SeriesRef], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        self.read_series(series, Aggregate::default, |segments, series| {
            aggregate(segments, series, &times_in(window), detail)
        })
    }

    fn steps(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        check_size(series.iter().map(|_| steps))?;
        self.read_series(series, || vec![None; steps.count()], |segments, series| series_steps(segments, series, steps))
    }

    fn samples(&self, series: &[SeriesRef], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        let times = times_in(window);
        self.read_series(series, Vec::new, |segments, series| {
            let mut samples = Vec::new();
            for piece in split_into_pieces(segments, series, &times, false)? {
                let usage = if matches!(piece, Piece::Samples { .. }) { Reuse::Again } else { Reuse::Once };
                let chunk = segments.lazy_chunk(series, *piece.hours().start(), usage)?.within(&times)?;
                let inside = (0..chunk.len()).map(|index| chunk.sample(index));
                samples.extend(inside.map(|sample| (Timestamp(sample.at), series.metric.to_unit(sample.value as f64))));
            }
            Ok(samples)
        })
    }
}

impl ProcessReader for StoreReader<'_> {
    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        detail: ListDetail,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.read_each(moments, |snapshot, &(gpu, at)| {
            if Window::ALL.contains(at) {
                list_at(&snapshot.segments, gpu.0, at.0, detail == ListDetail::All)
            } else {
                Ok(None)
            }
        })
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        self.read(|snapshot| ranked_processes(&snapshot.segments, query))
    }

    fn process_steps(&self, wanted: &[(&ProcessRecord, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        check_size(wanted.iter().map(|(_, steps)| *steps))?;
        self.read_each(wanted, |snapshot, &(record, steps)| {
            let key = (record.process.pid, record.process.incarnation);
            process_steps(&snapshot.segments, record.gpu.0, key, &(record.first_seen.0..record.last_seen.0 + 1), steps)
        })
    }

    fn usage(
        &self,
        gpus: &[GpuId],
        window: Window,
        grouping: Grouping,
        top: Option<TopK>,
    ) -> Result<UsageReport, ReadError> {
        self.read(|snapshot| usage_report(&snapshot.segments, gpus, &times_in(window), grouping, top))
    }

    fn usage_by_both(
        &self,
        gpus: &[GpuId],
        window: Window,
        groupings: [Grouping; 2],
    ) -> Result<Vec<([UsageKey; 2], Usage)>, ReadError> {
        self.read(|snapshot| usage_by_both(&snapshot.segments, gpus, &times_in(window), groupings))
    }
}

impl JobReader for StoreReader<'_> {
    fn jobs(&self, query: &JobQuery) -> Result<Page<JobSpan>, ReadError> {
        self.read(|snapshot| read_jobs(&snapshot.segments, query))
    }

    fn usage_of(&self, gpus: &[GpuId], window: Window, filter: &ProcessFilter) -> Result<Vec<ProcessUsage>, ReadError> {
        self.read(|snapshot| read_usage_of(&snapshot.segments, gpus, &times_in(window), filter))
    }

    fn job_accounts(&self, window: Window) -> Result<Vec<JobAccount>, ReadError> {
        self.read(|snapshot| read_accounts(&snapshot.segments, &times_in(window)))
    }
}

impl EventReader for StoreReader<'_> {
    fn events(&self, query: &EventQuery) -> Result<Page<EventRecord>, ReadError> {
        self.read(|snapshot| read_events(snapshot, query))
    }
}

impl FindingReader for StoreReader<'_> {
    fn episodes(&self, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
        self.read(|snapshot| read_episodes(snapshot, gpus, window))
    }
}

impl Querier for StoreReader<'_> {
    fn allocations(&self, window: Window) -> Result<Allocations, ReadError> {
        self.read(|snapshot| read_allocations(&snapshot.segments, &times_in(window)))
    }

    fn caveats(&self) -> Vec<Caveat> {
        const MOST_NOTES: usize = 3;
        let snapshot = self.snapshot.borrow();
        let damage = snapshot.segments.damage.borrow();
        let notes = damage.iter().take(MOST_NOTES).map(|damage| snapshot.describe(damage));
        let more = damage.len().checked_sub(MOST_NOTES + 1).map(|more| format!("So are {} more stretches.", more + 1));
        let age_ms = self.shared.age_ms();
        let of_the_store = self.shared.condition.lock().caveats(age_ms);
        let outdated =
            snapshot.segments.lacks_waste.get().then(|| Caveat { note: LACKS_WASTE.into(), incomplete: false });
        notes.chain(more).chain(of_the_store).map(|note| Caveat { note, incomplete: true }).chain(outdated).collect()
    }
}
