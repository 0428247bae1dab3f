//! The store as a [`Reader`]: one snapshot, and the function of the [query layer](crate::query) for each method.
//!
//! A failed write takes the open snapshots with it, so a read that fails is tried on a fresh one. Damage that a read
//! meets has a recorder repair the store. A store that is only read gets a sound substitute, and the read is repeated.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use gpulore_model::{
    Aggregate, Caveat, Detail, Episode, Event, EventQuery, Extent, Foremost, Gpu, GpuId, Grouping, Omitted, Page,
    ProcessId, ProcessQuery, ProcessRecord, ProcessSample, ReadError, Reader, Reading, SeriesId, Step, Steps,
    Timestamp, UsageGroup, Window,
};

use crate::codec::owner::ProcessKey;
use crate::codec::time::{Times, times_in};
use crate::error::{Fault, Result};
use crate::query::aggregate::aggregate;
use crate::query::events::{read_episodes, read_events};
use crate::query::moment::{list_at, reading_at};
use crate::query::pieces::{Piece, split_into_pieces};
use crate::query::processes::process_steps;
use crate::query::ranking::ranked_processes;
use crate::query::snapshot::Snapshot;
use crate::query::steps::series_steps;
use crate::query::usage::usage_groups;
use crate::segment::reader::{Reuse, Segments};
use crate::shared::Shared;

/// Over all the series of one call. They take 48 bytes each.
const MAX_STEPS: usize = 4_000_000;

pub(crate) struct StoreReader<'a> {
    shared: &'a Shared,
    snapshot: RefCell<Snapshot>,
    /// The GPU, key and life of each process that has been handed out.
    listed: RefCell<HashMap<ProcessId, (u32, ProcessKey, Times)>>,
}

fn read_error(shared: &Shared, fault: Fault) -> ReadError {
    shared.suspect(&fault);
    match fault {
        Fault::Interrupted(why) => why.into(),
        Fault::Closed => ReadError::Unavailable(shared.error(fault).to_string()),
        _ => ReadError::Failed(shared.error(fault).to_string()),
    }
}

impl<'a> StoreReader<'a> {
    pub fn new(shared: &'a Shared) -> Result<Self, ReadError> {
        let snapshot = shared.snapshot().or_else(|fault| {
            shared.suspect(&fault);
            shared.main.recover();
            shared.snapshot()
        });
        let snapshot = RefCell::new(snapshot.map_err(|fault| read_error(shared, fault))?);
        Ok(Self { shared, snapshot, listed: RefCell::default() })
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
            outcome = self.shared.snapshot().and_then(|fresh| {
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

    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        with_sm: bool,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.read_each(moments, |segments, &(gpu, at)| {
            if Window::ALL.contains(at) { list_at(segments, gpu.0, at.0, with_sm) } else { Ok(None) }
        })
    }

    fn read_each<A, T>(&self, asked: &[A], read: impl Fn(&Segments, &A) -> Result<T>) -> Result<Vec<T>, ReadError> {
        self.read(|snapshot| asked.iter().map(|one| read(&snapshot.segments, one)).collect())
    }
}

fn check_size(steps: impl Iterator<Item = Steps>) -> Result<(), ReadError> {
    let count = steps.fold(0, |count: usize, steps| count.saturating_add(steps.count()));
    let refusal =
        || ReadError::Refused(format!("{count} steps are over the {MAX_STEPS} of one read; ask for longer ones"));
    if count <= MAX_STEPS { Ok(()) } else { Err(refusal()) }
}

impl Reader for StoreReader<'_> {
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

    fn inventory(&self, _: Window) -> Result<Vec<Gpu>, ReadError> {
        self.read(Snapshot::gpus)
    }

    fn readings_at(&self, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError> {
        self.read_each(
            gpus,
            |segments, &gpu| if Window::ALL.contains(at) { reading_at(segments, gpu, at.0) } else { Ok(None) },
        )
    }

    fn processes_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.lists_at(moments, true)
    }

    fn memory_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.lists_at(moments, false)
    }

    fn aggregates(&self, series: &[SeriesId], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        self.read_each(series, |segments, &series| aggregate(segments, series, &times_in(window), detail))
    }

    fn steps(&self, series: &[SeriesId], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        check_size(series.iter().map(|_| steps))?;
        self.read_each(series, |segments, &series| series_steps(segments, series, steps))
    }

    fn samples(&self, series: &[SeriesId], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        let times = times_in(window);
        self.read_each(series, |segments, &series| {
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

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        let page = self.read(|snapshot| ranked_processes(&snapshot.segments, query))?;
        self.listed.borrow_mut().extend(page.items.iter().map(|record| {
            let key = (record.process.pid, record.process.incarnation);
            (record.id, (record.gpu.0, key, record.first_seen.0..record.last_seen.0 + 1))
        }));
        Ok(page)
    }

    fn process_steps(&self, wanted: &[(ProcessId, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        check_size(wanted.iter().map(|(_, steps)| *steps))?;
        self.read_each(wanted, |segments, (id, steps)| match self.listed.borrow().get(id) {
            Some((gpu, key, life)) => process_steps(segments, *gpu, *key, life, *steps),
            None => Ok(vec![None; steps.count()]),
        })
    }

    fn usage(&self, gpus: &[GpuId], window: Window, grouping: Grouping) -> Result<Vec<UsageGroup>, ReadError> {
        self.read(|snapshot| Ok(usage_groups(&snapshot.segments, gpus, &times_in(window), grouping, None)?.0))
    }

    fn usage_by_process(
        &self,
        gpus: &[GpuId],
        window: Window,
        shown: Foremost,
    ) -> Result<(Vec<UsageGroup>, Omitted), ReadError> {
        self.read(|snapshot| usage_groups(&snapshot.segments, gpus, &times_in(window), Grouping::Process, Some(shown)))
    }

    fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError> {
        self.read(|snapshot| read_events(snapshot, query))
    }

    fn episodes(&self, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
        self.read(|snapshot| read_episodes(snapshot, gpus, window))
    }

    fn caveats(&self) -> Vec<Caveat> {
        const MOST_NOTES: usize = 3;
        let snapshot = self.snapshot.borrow();
        let damage = snapshot.segments.damage.borrow();
        let notes = damage.iter().take(MOST_NOTES).map(|damage| snapshot.describe(damage));
        let more = damage.len().checked_sub(MOST_NOTES + 1).map(|more| format!("So are {} more stretches.", more + 1));
        let age_ms = self.shared.age_ms();
        let of_the_store = self.shared.condition.lock().caveats(age_ms);
        notes.chain(more).chain(of_the_store).map(|note| Caveat { note, incomplete: true }).collect()
    }
}
