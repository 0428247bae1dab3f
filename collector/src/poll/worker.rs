//! The thread of one index. It finds out which GPU that is, and reads it on a grid of the wall clock until the GPU is
//! lost or another has taken its place.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::time::SECOND_MS;
use gpulore_model::{GpuKey, ProcessList, Timestamp};

use super::loaded::Loaded;
use crate::driver::{Device, Fault, Listing, Readings};
use crate::events::Signals;
use crate::owner::{Owners, Resolver};
use crate::state::{Processes, Report};

const RETRY: Duration = Duration::from_secs(1);
/// The wall clock is looked at this often during a long interval, since it may step.
const LONGEST_SLEEP_MS: i64 = SECOND_MS;
const TICKS_PER_SUBSCRIPTION: u64 = 10;

pub(super) struct Worker {
    loaded: Arc<Loaded>,
    resolver: Arc<Resolver>,
    index: u32,
    has_ticked: bool,
}

/// The GPU that a worker is reading.
struct Watched<'a> {
    key: GpuKey,
    device: Box<dyn Device + 'a>,
    owners: Owners,
    signals: Signals,
}

impl Worker {
    pub(super) fn new(loaded: Arc<Loaded>, resolver: Arc<Resolver>, index: u32) -> Self {
        Self { loaded, resolver, index, has_ticked: false }
    }

    pub(super) fn run(mut self) {
        let loaded = self.loaded.clone();
        loop {
            let rest = match loaded.session.open(self.index).and_then(|device| self.watch(device)) {
                Ok(()) => Duration::ZERO,
                // A change of the driver or of its indices is no fault of this GPU. Only after a reading, so that a
                // driver that always says so is not loaded without end.
                Err(fault) if self.has_ticked && (fault == Fault::DriverGone || loaded.session.is_outdated()) => {
                    loaded.report(Report::Outdated);
                    return;
                }
                Err(fault) => {
                    loaded.report(Report::Failed { index: self.index, fault });
                    RETRY
                }
            };
            if !loaded.sleep(rest) {
                return;
            }
        }
    }

    /// Returns when the driver is let go of, or another GPU has taken the index.
    fn watch(&mut self, mut device: Box<dyn Device + '_>) -> Result<(), Fault> {
        let context = self.loaded.context.clone();
        let key = GpuKey::local(device.info().uuid.as_deref().unwrap_or_default());
        if !context.settings.watches(Some(self.index), device.info()) {
            self.loaded.report(Report::Hidden { index: self.index, key: &key });
            while self.loaded.sleep(Duration::from_secs(3600)) {}
            return Ok(());
        }
        device.describe();
        self.loaded.report(Report::Identified { index: self.index, key: &key, info: device.info() });
        let mut gpu = Watched {
            owners: Owners::new(self.resolver.clone(), &key),
            signals: Signals::new(context.outlet.clone(), &key, device.info()),
            key,
            device,
        };
        let mut is_subscribed = self.subscribe(&gpu);
        if !self.loaded.sleep(gpu.device.prime()) {
            return Ok(());
        }
        // The first reading does not wait for the grid, whose next point may be an hour away.
        let mut tick = context.clock.now();
        for ticks in 1_u64.. {
            let began = context.clock.awake();
            let Some(last_stamp) = self.tick(&mut gpu, tick)? else { break };
            self.has_ticked = true;
            if !is_subscribed && ticks.is_multiple_of(TICKS_PER_SUBSCRIPTION) {
                is_subscribed = self.subscribe(&gpu);
            }
            let Some(next) = self.await_tick_after(last_stamp) else { break };
            // Both clocks must agree, so that a step of one or a suspend misses nothing.
            self.count_tick((next - tick).min(context.clock.awake().saturating_sub(began).as_millis() as i64));
            tick = next;
        }
        Ok(())
    }

    fn subscribe(&self, gpu: &Watched) -> bool {
        let fault = gpu.device.subscribe().err();
        self.loaded.report(Report::XidStream { key: &gpu.key, fault });
        fault.is_none()
    }

    /// Returns the tick's last stamp, which is late where a call held it up. `None` ends the watch.
    fn tick(&self, gpu: &mut Watched, tick: Timestamp) -> Result<Option<Timestamp>, Fault> {
        let mut last_stamp = tick;
        for is_costly in [false, true] {
            let mut readings = if is_costly { gpu.device.read_costly() } else { gpu.device.read_cheap(tick)? };
            last_stamp = readings.batches.iter().map(|batch| batch.at).fold(last_stamp, Timestamp::max);
            let recorded = self.record(gpu, &mut readings);
            if recorded != Ok(true) {
                let count = readings.batches.iter().flat_map(|batch| batch.samples()).count() as u64;
                self.loaded.tracker.update(|machine| machine.totals.discarded_samples += count);
                return recorded.map(|_| None);
            }
        }
        self.loaded.report(Report::TickDone { key: &gpu.key, pacing: gpu.device.pacing() });
        Ok(Some(last_stamp))
    }

    /// Whether half a tick was taken.
    fn record(&self, gpu: &mut Watched, readings: &mut Readings) -> Result<bool, Fault> {
        // One GPU's values must never enter another's history.
        if !readings.batches.is_empty() && !gpu.device.is_same_gpu()? {
            return Ok(false);
        }
        let processes = readings.listing.take().map(|listing| {
            let Listing { at, interval_ms, rows, lacks } = listing?;
            let list = ProcessList { gpu: gpu.key.clone(), at, interval_ms, processes: gpu.owners.resolve(rows) };
            Ok(Processes { list, lacks })
        });
        let is_taken = self.loaded.report(Report::Read { key: &gpu.key, readings, processes });
        // Only now, since a GPU that has just come back ends the episodes of its absence.
        if is_taken {
            let context = &self.loaded.context;
            gpu.signals.observe(&mut context.events.lock(), context.clock.now(), readings);
        }
        Ok(is_taken)
    }

    /// Waits for the grid's next point. `None` when the driver is being let go of.
    fn await_tick_after(&self, last: Timestamp) -> Option<Timestamp> {
        let interval_ms = self.loaded.context.settings.interval_ms;
        let mut due = last.floor(interval_ms) + interval_ms;
        loop {
            let now = self.loaded.context.clock.now();
            if now >= due {
                let point = now.floor(interval_ms);
                return Some(if now - point < SECOND_MS { point } else { now });
            }
            // After a step back, the grid is joined where the clock now is.
            due = due.min(now.floor(interval_ms) + interval_ms);
            if !self.loaded.sleep(Duration::from_millis((due - now).min(LONGEST_SLEEP_MS) as u64)) {
                return None;
            }
        }
    }

    fn count_tick(&self, passed_ms: i64) {
        let interval_ms = self.loaded.context.settings.interval_ms;
        let missed = ((passed_ms + interval_ms / 2) / interval_ms - 1).max(0);
        self.loaded.tracker.update(|machine| {
            machine.totals.ticks += 1;
            machine.totals.missed_ticks += missed.unsigned_abs();
        });
    }
}
