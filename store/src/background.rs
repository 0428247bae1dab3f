//! The threads of a store that is being recorded into. Flushing has its own, so that nothing else can delay it.

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::migration::Migration;
use crate::retention::expire;
use crate::shared::{SEAL_GRACE_MS, Shared};

/// So that a storm of warnings is not a storm of writes.
const LEAST_BETWEEN_FLUSHES: Duration = Duration::from_millis(200);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
const COUNT_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Background {
    flush_interval: Duration,
    signals: Arc<Signals>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

#[derive(Default)]
struct Signals {
    flags: Mutex<Flags>,
    changed: Condvar,
}

#[derive(Default)]
struct Flags {
    stop: bool,
    hurry: bool,
}

impl Signals {
    /// Returns whether to go on.
    fn wait_until(&self, deadline: Instant, can_be_hurried: bool) -> bool {
        let mut flags = self.flags.lock();
        self.changed.wait_while_until(&mut flags, |flags| !(flags.stop || can_be_hurried && flags.hurry), deadline);
        flags.hurry &= !can_be_hurried;
        !flags.stop
    }

    fn raise(&self, raise: impl FnOnce(&mut Flags)) {
        raise(&mut self.flags.lock());
        self.changed.notify_all();
    }
}

impl Background {
    pub fn new(flush_interval_ms: i64) -> Self {
        let flush_interval = Duration::from_millis(flush_interval_ms.max(1).unsigned_abs());
        Self { flush_interval, signals: Arc::default(), threads: Mutex::default() }
    }

    pub fn start(&self, shared: &Arc<Shared>) {
        let mut threads = self.threads.lock();
        if !threads.is_empty() || shared.is_read_only() {
            return;
        }
        let spawn = |name: &str, work: fn(&Weak<Shared>, &Signals, Duration)| {
            let shared = Arc::downgrade(shared);
            let signals = self.signals.clone();
            let flush_interval = self.flush_interval;
            thread::Builder::new().name(name.into()).spawn(move || work(&shared, &signals, flush_interval))
        };
        let upkeep = spawn("store-upkeep", |shared, signals, _| keep_up_until_stopped(shared, signals));
        for spawned in [spawn("store-flush", flush_until_stopped), upkeep] {
            match spawned {
                Ok(thread) => threads.push(thread),
                Err(error) => shared.condition.lock().journal.note(&Err(shared.error(error.into()))),
            }
        }
    }

    pub fn hurry(&self) {
        self.signals.raise(|flags| flags.hurry = true);
    }

    pub fn stop(&self) {
        self.signals.raise(|flags| flags.stop = true);
        for thread in std::mem::take(&mut *self.threads.lock()) {
            let _ = thread.join();
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.signals.raise(|flags| flags.stop = true);
    }
}

fn flush_until_stopped(shared: &Weak<Shared>, signals: &Signals, interval: Duration) {
    let mut began = Instant::now();
    while signals.wait_until(began + interval.min(LEAST_BETWEEN_FLUSHES), false)
        && signals.wait_until(began + interval, true)
    {
        began = Instant::now();
        // The health report has any failure.
        let _ = shared.upgrade().map(|shared| shared.write_journal());
    }
}

fn keep_up_until_stopped(shared: &Weak<Shared>, signals: &Signals) {
    let mut pause = Duration::ZERO;
    let mut migration = Migration::default();
    let mut next_count = Instant::now();
    let mut next_verification = Instant::now();
    while signals.wait_until(Instant::now() + pause, false)
        && let Some(shared) = shared.upgrade()
    {
        let began = Instant::now();
        if began >= next_verification {
            shared.repair_if_suspect(&mut shared.main.writer());
            // However often readers meet damage that a repair would not mend, this takes a tenth of the time at most.
            next_verification = began + began.elapsed() * 10;
        }
        if Instant::now() >= next_count {
            next_count = Instant::now() + COUNT_INTERVAL;
            // Sealing counts them too.
            let _ = shared.count_dropped();
        }
        let outcome = shared.seal_finished(SEAL_GRACE_MS).and(expire(&shared));
        pause = match outcome.map(|()| migration.step(&shared)) {
            // Long enough for an import or a stop to get its turn.
            Ok(Ok(true)) => UPKEEP_INTERVAL / 50,
            Ok(Ok(false)) => UPKEEP_INTERVAL,
            _ => RETRY_INTERVAL,
        };
    }
}
