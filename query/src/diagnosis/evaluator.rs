//! The one place where findings are stored. A recorder calls [`Evaluator::poll`] every few seconds. That examines
//! this machine when something has happened to it, and otherwise once a minute, and stores each episode that has
//! begun, changed or ended.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use gpulore_model::time::{DAY_MS, MINUTE_MS};
use gpulore_model::{
    Absence, Deadline, EventQuery, EventRecord, FindingLog, Health, Hints, Metric, ReadError, Severity, SourceHealth,
};
use parking_lot::Mutex;

use super::inquiry::Present;
use super::machine::Machine;
use super::rules::UNRESPONSIVE_MS;
use super::timeline::FINE_REACH_MS;

/// A job's troubles take many minutes to show, so they need no more.
const PERIOD: Duration = Duration::from_secs(60);
/// How far back events are looked at for a sign of change.
const RECENT_MS: i64 = 10 * MINUTE_MS;
const MOST_RECENT_EVENTS: usize = 100;

pub struct Evaluator {
    machine: Machine,
    log: Arc<dyn FindingLog>,
    /// Held for the length of an evaluation, so that no two give one episode different ids.
    last: Mutex<Option<Evaluation>>,
    failure: Mutex<Option<ReadError>>,
}

struct Evaluation {
    awake: Duration,
    fingerprint: u64,
}

impl Evaluator {
    pub fn new(machine: Machine, log: Arc<dyn FindingLog>) -> Self {
        Self { machine, log, last: Mutex::default(), failure: Mutex::default() }
    }

    /// Evaluates if that is due. A failure shows in `status`, and leaves the stored findings as they are.
    pub fn poll(&self) {
        self.evaluate(false);
    }

    /// For a question that has seen an episode begin or end before the evaluator has.
    pub(crate) fn catch_up(&self) {
        self.evaluate(true);
    }

    fn evaluate(&self, is_forced: bool) {
        let mut last = self.last.lock();
        let present = self.machine.present();
        let awake = self.machine.clock.awake();
        let outcome = fingerprint(&self.machine, &present).and_then(|fingerprint| {
            let is_fresh = |last: &Evaluation| last.fingerprint == fingerprint && awake < last.awake + PERIOD;
            if !is_forced && last.as_ref().is_some_and(is_fresh) {
                return Ok(());
            }
            // The first evaluation takes in the day that an earlier release, or nobody, has judged.
            let window = self.machine.last(if last.is_some() { FINE_REACH_MS } else { DAY_MS });
            let (report, _) = self.machine.examine(Some(&present), window)?;
            report.changed.into_iter().for_each(|episode| self.log.keep(episode));
            *last = Some(Evaluation { awake, fingerprint });
            Ok(())
        });
        *self.failure.lock() = outcome.err();
    }
}

impl Health for Evaluator {
    fn sources(&self) -> Vec<SourceHealth> {
        vec![match &*self.failure.lock() {
            Some(error) => {
                SourceHealth::new("findings", false, format!("they stand as they were last stored: {error}"))
            }
            None => SourceHealth::new("findings", true, "they are stored as they begin and end"),
        }]
    }
}

/// A number that changes when the hardware's state does. It costs far less than an examination.
fn fingerprint(machine: &Machine, present: &Present) -> Result<u64, ReadError> {
    let mut hasher = DefaultHasher::new();
    std::mem::discriminant(&present.driver).hash(&mut hasher);
    for gpu in &present.snapshot.gpus {
        let reading = gpu.reading.as_ref();
        let values = [Metric::RecoveryAction, Metric::NvlinkActive, Metric::EccUncorrected, Metric::RemapPending]
            .map(|metric| Some(reading?.values.get(&metric)?.to_bits()));
        let needs_a_reset = reading.is_some_and(|it| it.absences.values().any(|&why| why == Absence::ResetRequired));
        let is_unresponsive = gpu.unanswered_ms >= Some(UNRESPONSIVE_MS);
        (gpu.status as u8, values, needs_a_reset, is_unresponsive).hash(&mut hasher);
    }
    let window = machine.last(RECENT_MS);
    let reader = machine.history.querier(&Hints::new(None, Some(window.start)), &Deadline::NEVER)?;
    let gpus = reader.gpus()?.iter().filter(|gpu| !gpu.imported).map(|gpu| gpu.id).collect();
    let query = EventQuery { gpus, window, kinds: Vec::new(), min_severity: Severity::Info, limit: MOST_RECENT_EVENTS };
    for EventRecord { subject, event, .. } in reader.events(&query)?.items {
        // A storm's end moves all the time, and says nothing new.
        (subject, event.at, event.severity, event.ended_at.filter(|_| event.count == 1)).hash(&mut hasher);
    }
    Ok(hasher.finish())
}
