//! The store's guarantees, on a disk in memory and a clock that moves when told to.
// Most of these read through the released `Reader`, which so stays tested.
#![allow(deprecated)]

mod clock;
mod codecs;
mod crashes;
mod damage;
mod digests;
mod events;
mod findings;
mod fixture;
mod identity;
mod imports;
mod jobs;
mod memory_disk;
mod model;
mod pages;
mod processes;
mod retention;
mod windows;

use std::sync::Arc;

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS};
use gpulore_model::*;

use self::memory_disk::MemoryDisk;
use crate::{Mode, Options, Store, StoreError};

/// 2026-03-01T00:00:00Z.
const T0: Timestamp = Timestamp(1_772_323_200_000);
const HOST: &str = "node1";
const UUID: &str = "GPU-00000000-aaaa";
const UTILIZATION: Metric = Metric::GpuUtilization;

struct Rig {
    disk: MemoryDisk,
    clock: Arc<ManualClock>,
    store: Arc<Store>,
}

impl Rig {
    fn new() -> Self {
        Self::with(|_| {})
    }

    fn with(set: impl FnOnce(&mut Options)) -> Self {
        Self::on(MemoryDisk::default(), Arc::new(ManualClock::new(T0)), set).unwrap()
    }

    fn on(disk: MemoryDisk, clock: Arc<ManualClock>, set: impl FnOnce(&mut Options)) -> Result<Self, StoreError> {
        let mut options = Options::new(HOST, clock.clone());
        set(&mut options);
        Ok(Self { store: Store::open_on(Arc::new(disk.clone()), &std::env::temp_dir(), options, None)?, disk, clock })
    }

    fn restart(&mut self) {
        self.store.close().unwrap();
        *self = Self::on(self.disk.clone(), self.clock.clone(), |_| {}).unwrap();
    }

    /// A power cut: only what has been synced is left.
    fn crash(&mut self) {
        *self = Self::on(self.disk.synced(), self.clock.clone(), |_| {}).unwrap();
    }

    fn advance_to(&self, at: Timestamp) {
        self.clock.advance((at - self.clock.now()).max(0));
    }

    /// Records a utilization each `interval_ms`, as the clock moves on.
    fn tick(&self, interval_ms: i64, values: impl IntoIterator<Item = i64>) {
        for value in values {
            self.store.record(samples(&gpu(), self.clock.now(), interval_ms, &[(UTILIZATION, value)]));
            self.clock.advance(interval_ms);
        }
    }

    fn try_import(&self, records: impl IntoIterator<Item = Record>) -> Result<u64, StoreError> {
        let mut import = self.store.import()?;
        records.into_iter().try_for_each(|record| import.add(record))?;
        import.publish()
    }

    fn import(&self, records: impl IntoIterator<Item = Record>) -> u64 {
        self.try_import(records).unwrap()
    }

    fn reader(&self) -> Box<dyn Reader + '_> {
        self.store.reader().unwrap()
    }

    fn gpus(&self) -> Vec<Gpu> {
        self.reader().inventory(Window::ALL).unwrap()
    }

    /// Of the first GPU, as are the next three.
    fn aggregate(&self, metric: Metric, window: Window) -> Aggregate {
        self.reader().aggregates(&[series(metric)], window, Detail::Percentiles).unwrap().remove(0)
    }

    fn samples(&self, metric: Metric) -> Vec<(Timestamp, f64)> {
        self.reader().samples(&[series(metric)], Window::ALL).unwrap().remove(0)
    }

    fn processes(&self, window: Window) -> Vec<ProcessRecord> {
        self.reader().processes(&process_query(window)).unwrap().items
    }

    fn events(&self, window: Window, kinds: &[EventKind]) -> Vec<Event> {
        let query =
            EventQuery { gpus: vec![GpuId(0)], window, kinds: kinds.into(), min_severity: Severity::Info, limit: 1000 };
        self.reader().events(&query).unwrap().items.into_iter().map(|(_, event)| event).collect()
    }
}

fn gpu() -> GpuKey {
    GpuKey::local(UUID)
}

fn series(metric: Metric) -> SeriesId {
    SeriesId { gpu: GpuId(0), metric }
}

/// In milliseconds from [`T0`].
fn window(start: i64, end: i64) -> Window {
    Window::new(T0 + start, T0 + end)
}

fn samples(gpu: &GpuKey, at: Timestamp, interval_ms: i64, values: &[(Metric, i64)]) -> Record {
    Record::Samples(Samples { gpu: gpu.clone(), at, interval_ms, values: values.into() })
}

/// Utilizations of the first GPU, from `start` milliseconds after [`T0`].
fn log(start: i64, interval_ms: i64, values: impl IntoIterator<Item = i64>) -> Vec<Record> {
    let sample = |(n, value)| samples(&gpu(), T0 + start + n * interval_ms, interval_ms, &[(UTILIZATION, value)]);
    (0..).zip(values).map(sample).collect()
}

fn process(pid: u32, user: &str) -> Arc<Process> {
    Arc::new(Process { pid, name: Some("python".into()), user: Some(user.into()), ..Process::default() })
}

fn list(at: Timestamp, interval_ms: i64, rows: &[(&Arc<Process>, u32)]) -> Record {
    let row = |&(process, mib): &(&Arc<Process>, u32)| ProcessSample {
        process: process.clone(),
        memory_mib: Some(mib),
        sm_percent: None,
    };
    Record::Processes(ProcessList { gpu: gpu(), at, interval_ms, processes: rows.iter().map(row).collect() })
}

fn process_query(window: Window) -> ProcessQuery {
    let (filter, order) = (ProcessFilter::default(), ProcessOrder::PeakMemory);
    ProcessQuery { gpus: vec![GpuId(0)], window, filter, order, limit: usize::MAX }
}

/// Times that are stamped as real sources stamp them: stretches on a grid or with jitter, at intervals that change,
/// with gaps between. Each comes with its interval.
fn irregular_times(random: &mut fastrand::Rng, count: usize) -> Vec<(Timestamp, i64)> {
    let (mut times, mut at) = (Vec::new(), T0 + random.i64(0..2 * HOUR_MS));
    while times.len() < count {
        let interval = random.choice([7, 100, SECOND_MS, 5 * SECOND_MS, 10 * SECOND_MS, MINUTE_MS, HOUR_MS]).unwrap();
        let jitter = if random.bool() { interval * 3 / 4 } else { 0 };
        at = if jitter == 0 { at.ceil(interval) } else { at };
        for _ in 0..random.i64(1..(8 * HOUR_MS / interval).clamp(30, 1200)) {
            times.push((at, interval));
            at = at + interval * if random.u8(..50) == 0 { random.i64(2..4) } else { 1 } + random.i64(-jitter..=jitter);
        }
        at = at + random.choice([0, 0, SECOND_MS, 10 * MINUTE_MS, 3 * HOUR_MS, DAY_MS]).unwrap();
    }
    times
}

/// A window with ends that are often on a sample, a minute, an hour or a day.
fn some_window(random: &mut fastrand::Rng, times: &[(Timestamp, i64)]) -> Window {
    let mut end = || {
        let near = times[random.usize(..times.len())].0;
        match random.u8(..6) {
            0 => near,
            1 => near.floor(MINUTE_MS),
            2 => near.ceil(HOUR_MS),
            3 => near.floor(DAY_MS),
            _ => near + random.i64(-HOUR_MS..HOUR_MS),
        }
    };
    let (a, b) = (end(), end());
    let (start, end) = (a.min(b), a.max(b) + i64::from(a == b));
    Window::new(start, if random.bool() { end } else { end.min(start + random.i64(1..DAY_MS)) })
}

/// Stores records, which are in order, by every way in that there is, and leaves the last of them in memory.
fn deliver(rig: &mut Rig, random: &mut fastrand::Rng, records: &[(Timestamp, Record)]) {
    let mut left = records;
    while !left.is_empty() {
        let batch;
        (batch, left) = left.split_at(random.usize(1..records.len() / 3).min(left.len()));
        if !left.is_empty() && random.u8(..3) == 0 {
            let mut shuffled: Vec<Record> = batch.iter().map(|(_, record)| record.clone()).collect();
            random.shuffle(&mut shuffled);
            rig.import(shuffled);
            continue;
        }
        batch.iter().for_each(|(_, record)| rig.store.record(record.clone()));
        rig.advance_to(batch[batch.len() - 1].0);
        rig.store.flush().unwrap();
        match random.u8(..3) {
            0 if !left.is_empty() => rig.restart(),
            1 => rig.crash(),
            _ => {}
        }
    }
}

#[track_caller]
fn assert_close(found: Option<f64>, expected: Option<f64>, tolerance: f64, what: &str) {
    let is_close = found.zip(expected).map_or(found == expected, |(a, b)| (a - b).abs() <= tolerance + b.abs() * 1e-9);
    assert!(is_close, "{what}: {found:?} is not {expected:?}");
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while !holds() {
        assert!(std::time::Instant::now() < deadline, "it never came to hold");
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}
