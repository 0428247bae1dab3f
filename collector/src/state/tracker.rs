//! Shares the state machine between threads: one lock around it, the clock read for it, its effects carried out, and
//! ways to wait for it. The lock is never held across a driver call.

use std::sync::Arc;
use std::time::Duration;

use gpulore_model::{EventKind, Gpu};
use parking_lot::{Condvar, Mutex};

use super::machine::Machine;
use super::messages::{Effect, Epoch, Report, Saved};
use crate::context::Context;

const LOST_MEMO: &str = "collector.lost";
const DRIVER_MEMO: &str = "collector.driver_version";
/// The boot, and the time since it at which a pause ends.
const PAUSE_MEMO: &str = "collector.pause";

pub(crate) struct Tracker {
    context: Arc<Context>,
    machine: Mutex<Machine>,
    changed: Condvar,
    /// Apart from `changed`, so that one GPU's reading does not wake the threads of all others.
    epoch_ended: Condvar,
    /// How many loadings of the driver are under way or not yet shut down.
    holds: Mutex<usize>,
    released: Condvar,
}

/// Stands for a loading of the driver, so that a pause knows when the driver is free.
pub(crate) struct Hold(Arc<Tracker>);

impl Drop for Hold {
    fn drop(&mut self) {
        *self.0.holds.lock() -= 1;
        self.0.released.notify_all();
    }
}

impl Tracker {
    pub(crate) fn new(context: Arc<Context>, known: Vec<Gpu>) -> Self {
        let pause = context.outlet.recall::<(Option<String>, Duration)>(PAUSE_MEMO);
        let saved = Saved {
            lost: context.outlet.recall(LOST_MEMO).unwrap_or_default(),
            driver_version: context.outlet.recall(DRIVER_MEMO),
            pause_ends: pause.filter(|(boot, _)| boot.is_some() && *boot == context.boot_id).map(|(_, ends)| ends),
        };
        Self {
            machine: Mutex::new(Machine::new(context.settings.clone(), known, saved, context.now())),
            changed: Condvar::new(),
            epoch_ended: Condvar::new(),
            holds: Mutex::new(0),
            released: Condvar::new(),
            context,
        }
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = self.machine.lock();
        let epoch = machine.epoch;
        let result = self.step(&mut machine, change);
        self.changed.notify_all();
        if machine.epoch != epoch {
            self.epoch_ended.notify_all();
        }
        result
    }

    /// Whether it was taken, which it is not once `epoch` is over.
    pub(crate) fn report(&self, epoch: Epoch, report: Report) -> bool {
        self.update(|machine| machine.handle(epoch, report))
    }

    /// With every status up to date.
    pub(crate) fn read<T>(&self, look: impl FnOnce(&Machine) -> T) -> T {
        self.update(|machine| {
            machine.reconcile();
            look(machine)
        })
    }

    fn step<T>(&self, machine: &mut Machine, change: impl FnOnce(&mut Machine) -> T) -> T {
        machine.set_time(self.context.now());
        let result = change(machine);
        for effect in machine.effects.drain(..) {
            self.carry_out(effect);
        }
        result
    }

    fn carry_out(&self, effect: Effect) {
        let Context { outlet, events, boot_id, .. } = &*self.context;
        match effect {
            Effect::Record(record) => outlet.record(record),
            Effect::Raise(gpu, event) => _ = events.lock().raise(gpu.as_ref(), event),
            Effect::Begin(gpu, event) => events.lock().begin(gpu.as_ref(), event),
            Effect::EndGap(cause, at) => events.lock().end(None, EventKind::Gap, cause, at),
            Effect::EndUnobserved(gpu, at) => events.lock().end_unobserved(gpu.as_ref(), at),
            Effect::Save(saved) => {
                outlet.remember(LOST_MEMO, &saved.lost);
                outlet.remember(DRIVER_MEMO, &saved.driver_version);
                outlet.remember(PAUSE_MEMO, &saved.pause_ends.map(|ends| (boot_id, ends)));
            }
        }
    }

    /// Returns early, with `false`, when `epoch` ends.
    pub(crate) fn sleep(&self, epoch: Epoch, duration: Duration) -> bool {
        let mut machine = self.machine.lock();
        self.epoch_ended.wait_while_for(&mut machine, |machine| machine.epoch == epoch, duration);
        machine.epoch == epoch
    }

    /// Waits out a pause, or the GPUs' sleep, before the driver is loaded. `None` once the collector has stopped.
    pub(crate) fn await_turn(self: &Arc<Self>) -> Option<(Epoch, Hold)> {
        let mut machine = self.machine.lock();
        self.changed.wait_while(&mut machine, |machine| machine.has_let_go() && !machine.stopped);
        (!machine.stopped).then(|| {
            *self.holds.lock() += 1;
            (machine.epoch, Hold(self.clone()))
        })
    }

    /// Whether every loading of the driver was shut down within `limit`.
    pub(crate) fn await_release(&self, limit: Duration) -> bool {
        let mut holds = self.holds.lock();
        self.released.wait_while_for(&mut holds, |holds| *holds > 0, limit);
        *holds == 0
    }

    /// Waits a few seconds at most for the first full reading. `false` once the collector has stopped.
    pub(crate) fn await_settled(&self) -> bool {
        self.await_settled_unless(|| false) && !self.machine.lock().stopped
    }

    /// The same wait. `false` if it has been given up.
    pub(crate) fn await_settled_unless(&self, gives_up: impl Fn() -> bool) -> bool {
        let mut machine = self.machine.lock();
        while self.step(&mut machine, |machine| machine.is_settling()) {
            if gives_up() {
                return false;
            }
            self.changed.wait_for(&mut machine, Duration::from_millis(100));
        }
        true
    }
}
