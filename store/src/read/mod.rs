//! The store as a [`Reader`].

mod aggregate;
mod events;
pub(crate) mod ledger;
mod moment;
pub(crate) mod pieces;
mod processes;
mod ranking;
mod roll;
mod steps;
mod usage;
pub(crate) mod view;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use gpulore_model::time::{HOUR_MS, SECOND_MS};
use gpulore_model::{
    Aggregate, Caveat, Detail, Episode, Event, EventQuery, Extent, Foremost, Gpu, GpuId, Grouping, History, Omitted,
    Page, ProcessId, ProcessQuery, ProcessRecord, ProcessSample, ReadError, Reader, Reading, SeriesId, Step, Steps,
    Timestamp, UsageGroup, Window,
};

use self::pieces::Times;
use self::view::{Use, View};
use crate::Store;
use crate::error::{Fault, Result};
use crate::events::EventRows;
use crate::file::rows::Table;
use crate::findings::FindingRows;
use crate::inventory::Inventory;
use crate::schema::{DayHead, parse_period_key, period_key};
use crate::series::lists::ProcessKey;
use crate::series::summary::Span;

/// For the maps that a question looks into a hundred thousand times.
type QuickMap<K, V> = HashMap<K, V, foldhash::fast::RandomState>;

pub(crate) const ALL_TIMES: Times = Window::ALL.start.0..Window::ALL.end.0;
/// Over all the series of one call. They take 48 bytes each.
const MAX_STEPS: usize = 4_000_000;

fn times_in(window: Window) -> Times {
    pieces::overlap(&(window.start.0..window.end.0), &ALL_TIMES)
}

/// The store at one moment.
pub(crate) struct Snapshot {
    pub view: View<'static>,
    pub inventory: Arc<Inventory>,
    /// Those that are not sealed yet, or are still going on.
    pub events: Arc<EventRows>,
    /// Those that have changed since the last seal.
    pub findings: Arc<FindingRows>,
}

impl View<'_> {
    pub fn span(&self, gpu: u32) -> Result<Option<Span>> {
        let [before, first] = self.rows().around(Table::Days, &period_key(gpu, 0))?;
        let [last, after] = self.rows().around(Table::Days, &period_key(gpu + 1, 0))?;
        let mut spans: Vec<Span> =
            self.open.range((gpu, 0)..(gpu + 1, 0)).filter_map(|(_, draft)| draft.span()).collect();
        let ends = [&first, &last].into_iter().flatten();
        if ends.clone().chain(&before).chain(&after).any(|row| row.value.is_none()) {
            spans.extend(self.days(gpu, pieces::hours_in(&ALL_TIMES))?.iter().map(|(_, day)| day.span));
        }
        let own = ends.filter(|row| parse_period_key(&row.key).is_ok_and(|(own, _)| own == gpu));
        spans.extend(own.filter_map(|row| row.decode::<DayHead>().ok()).map(|day| day.span));
        Ok(Span::over(spans.into_iter()))
    }
}

impl Snapshot {
    fn gpus(&self) -> Result<Vec<Gpu>> {
        let mut gpus = Vec::new();
        for (number, row) in self.inventory.rows() {
            let span = self.view.span(number)?;
            // Nothing is left of these but the name.
            if span.is_none() && (row.host.is_some() || row.is_mig() && row.displaced) {
                continue;
            }
            gpus.push(Gpu {
                id: GpuId(number),
                host: row.host.clone().unwrap_or_else(|| self.inventory.host_name.clone()),
                info: row.info(),
                displaced: row.displaced,
                imported: row.host.is_some(),
                retired: row.retired,
                recorded: span
                    .map(|span| Window::new(Timestamp(span.first_at), Timestamp(span.last_at + span.interval))),
                interval_ms: span.map_or(SECOND_MS, |span| span.interval),
            });
        }
        Ok(gpus)
    }

    /// A sentence for a stretch that could not be read.
    pub fn describe_damage(&self, (gpu, first_hour, last_hour): (u32, i64, i64)) -> String {
        let (from, to) = (Timestamp(first_hour * HOUR_MS), Timestamp((last_hour + 1) * HOUR_MS));
        let what =
            if gpu == events::NO_GPU { "the events".into() } else { format!("the history of {}", self.label(gpu)) };
        let when = if (from..to) == (Window::ALL.start..Window::ALL.end) {
            String::new()
        } else {
            format!(" from {from} to {to}")
        };
        format!("Some of {what}{when} is damaged on disk, and is left out; `gpulore check` names what.")
    }

    pub fn label(&self, gpu: u32) -> String {
        let Some((_, row)) = self.inventory.rows().find(|(number, _)| *number == gpu) else {
            return "an unknown GPU".into();
        };
        let info = row.info();
        let name = info.uuid.or(info.index.map(|index| format!("GPU {index}"))).unwrap_or("the GPU".into());
        gpulore_model::text::inert(&format!("{name} on {}", row.host.as_ref().unwrap_or(&self.inventory.host_name)))
    }
}

impl History for Store {
    fn reader(&self) -> Result<Box<dyn Reader + '_>, ReadError> {
        let snapshot = self.snapshot().or_else(|_| {
            self.main.recover();
            self.snapshot()
        });
        let snapshot = RefCell::new(snapshot.map_err(|fault| self.read_error(fault))?);
        Ok(Box::new(StoreReader { store: self, snapshot, listed: RefCell::default() }))
    }
}

impl Store {
    fn read_error(&self, fault: Fault) -> ReadError {
        match fault {
            Fault::Closed => ReadError::Unavailable(self.error(fault).to_string()),
            _ => ReadError::Failed(self.error(fault).to_string()),
        }
    }
}

struct StoreReader<'a> {
    store: &'a Store,
    snapshot: RefCell<Snapshot>,
    /// The GPU, key and life of each process that has been handed out.
    listed: RefCell<HashMap<ProcessId, (u32, ProcessKey, Times)>>,
}

impl StoreReader<'_> {
    /// A failed write, as on a full disk, takes the open snapshots with it. A fresh one reads on.
    fn read<T>(&self, read: impl Fn(&Snapshot) -> Result<T>) -> Result<T, ReadError> {
        const ATTEMPTS: usize = 3;
        let mut outcome = read(&self.snapshot.borrow());
        for _ in 1..ATTEMPTS {
            if matches!(outcome, Err(Fault::Io(_))) {
                self.store.main.recover();
                outcome = self.store.snapshot().and_then(|fresh| {
                    let stale = self.snapshot.replace(fresh);
                    self.snapshot.borrow().view.damage.replace(stale.view.damage.take());
                    read(&self.snapshot.borrow())
                });
            }
        }
        outcome.map_err(|fault| self.store.read_error(fault))
    }

    fn lists_at(
        &self,
        moments: &[(GpuId, Timestamp)],
        with_sm: bool,
    ) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.read_each(
            moments,
            |view, &(gpu, at)| {
                if Window::ALL.contains(at) { view.list_at(gpu.0, at.0, with_sm) } else { Ok(None) }
            },
        )
    }

    fn read_each<A, T>(&self, asked: &[A], read: impl Fn(&View, &A) -> Result<T>) -> Result<Vec<T>, ReadError> {
        self.read(|snapshot| asked.iter().map(|one| read(&snapshot.view, one)).collect())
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
            bytes: Some(self.store.allocated_bytes()),
            fleet: false,
        })
    }

    fn inventory(&self, _: Window) -> Result<Vec<Gpu>, ReadError> {
        self.read(Snapshot::gpus)
    }

    fn readings_at(&self, gpus: &[GpuId], at: Timestamp) -> Result<Vec<Option<Reading>>, ReadError> {
        self.read_each(gpus, |view, &gpu| if Window::ALL.contains(at) { view.reading_at(gpu, at.0) } else { Ok(None) })
    }

    fn processes_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.lists_at(moments, true)
    }

    fn memory_at(&self, moments: &[(GpuId, Timestamp)]) -> Result<Vec<Option<Vec<ProcessSample>>>, ReadError> {
        self.lists_at(moments, false)
    }

    fn aggregates(&self, series: &[SeriesId], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError> {
        self.read_each(series, |view, &series| view.aggregate(series, &times_in(window), detail))
    }

    fn steps(&self, series: &[SeriesId], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        check_size(series.iter().map(|_| steps))?;
        self.read_each(series, |view, &series| view.steps(series, steps))
    }

    fn samples(&self, series: &[SeriesId], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError> {
        let times = times_in(window);
        self.read_each(series, |view, &series| {
            let mut samples = Vec::new();
            for piece in view.pieces(series, &times, false)? {
                let usage = if matches!(piece, pieces::Piece::Samples { .. }) { Use::Again } else { Use::Once };
                let run = view.run(series, *piece.hours().start(), usage)?;
                let inside = run.between(times.start, times.end).map(|index| run.sample(index));
                samples.extend(inside.map(|sample| (Timestamp(sample.at), series.metric.to_unit(sample.value as f64))));
            }
            Ok(samples)
        })
    }

    fn processes(&self, query: &ProcessQuery) -> Result<Page<ProcessRecord>, ReadError> {
        let page = self.read(|snapshot| snapshot.view.ranked_processes(query))?;
        self.listed.borrow_mut().extend(page.items.iter().map(|record| {
            let key = (record.process.pid, record.process.incarnation);
            (record.id, (record.gpu.0, key, record.first_seen.0..record.last_seen.0 + 1))
        }));
        Ok(page)
    }

    fn process_steps(&self, wanted: &[(ProcessId, Steps)]) -> Result<Vec<Vec<Option<Step>>>, ReadError> {
        check_size(wanted.iter().map(|(_, steps)| *steps))?;
        self.read_each(wanted, |view, (id, steps)| match self.listed.borrow().get(id) {
            Some((gpu, key, life)) => view.process_steps(*gpu, *key, life, *steps),
            None => Ok(vec![None; steps.count()]),
        })
    }

    fn usage(&self, gpus: &[GpuId], window: Window, grouping: Grouping) -> Result<Vec<UsageGroup>, ReadError> {
        self.read(|snapshot| Ok(snapshot.view.usage(gpus, &times_in(window), grouping, None)?.0))
    }

    fn usage_by_process(
        &self,
        gpus: &[GpuId],
        window: Window,
        shown: Foremost,
    ) -> Result<(Vec<UsageGroup>, Omitted), ReadError> {
        self.read(|snapshot| snapshot.view.usage(gpus, &times_in(window), Grouping::Process, Some(shown)))
    }

    fn events(&self, query: &EventQuery) -> Result<Page<(Option<GpuId>, Event)>, ReadError> {
        self.read(|snapshot| snapshot.events(query))
    }

    fn episodes(&self, gpus: &[GpuId], window: Window) -> Result<Vec<Episode>, ReadError> {
        self.read(|snapshot| snapshot.episodes(gpus, window))
    }

    fn caveats(&self) -> Vec<Caveat> {
        const MOST_NOTES: usize = 3;
        let snapshot = self.snapshot.borrow();
        let damage = snapshot.view.damage.borrow();
        let notes = damage.iter().take(MOST_NOTES).map(|&stretch| snapshot.describe_damage(stretch));
        let more = damage.len().checked_sub(MOST_NOTES + 1).map(|more| format!("So are {} more stretches.", more + 1));
        let age_ms = self.store.age.now().age_ms;
        let found_at_start =
            self.store.losses.iter().filter(|loss| age_ms < loss.noted_until).map(|loss| format!("{}.", loss.what));
        notes.chain(more).chain(found_at_start).map(|note| Caveat { note, incomplete: true }).collect()
    }
}
