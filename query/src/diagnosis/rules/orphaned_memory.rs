//! Memory that stays in use although no process accounts for it, as a job that was killed badly leaves behind.
//!
//! The driver does not charge managed memory to its process, and a log lists no desktop. So a surplus counts only if
//! it appeared as a process left, or if no job is there at all and the GPU is idle.

use std::ops::Range;

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Action, Episode, FindingKind, ListDetail, Metric, ProcessSample, ReadError, Timestamp};

use crate::diagnosis::case::{Case, is_same_process, life};
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::{Run, runs};
use crate::diagnosis::words::{evidence, owner, seconds, whole_minutes};

const LEAST_MIB: f64 = 1024.0;
const SHORTEST_MS: i64 = 5 * MINUTE_MS;
/// Old drivers count what they reserve as used. It is at most this share.
const MOST_RESERVED: f64 = 0.015;
const IDLE_PERCENT: f64 = 5.0;
/// Each stretch costs a few reads of process lists, so only the latest are looked at.
const MOST_STRETCHES: usize = 8;
const ORPHANED_MIB: &str = "orphaned_memory_mib";

const SPEC: Spec = Spec {
    afterwards: "Nothing: the memory has been freed.",
    ..Spec::of_a_job(FindingKind::OrphanedMemory, &[&[Metric::MemoryUsed]], SHORTEST_MS)
};
const ADVICE: Advice = Advice::warning(
    Action::Inspect,
    "Inspect what still has the GPU open (fuser -v /dev/nvidia*), and end it: most often a dead job's data loaders. If \
     nothing has, only a reset frees the memory.",
);

pub struct OrphanedMemory;

/// One moment at which the list was read whole.
struct Balance {
    surplus_mib: f64,
    processes: Vec<ProcessSample>,
}

impl Rule for OrphanedMemory {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        if !case.knows_processes() {
            return Ok(Outcome::TooEarly("no process list was read"));
        }
        if case.highest(Metric::ProcessListPartial) > Some(0.0) {
            return Ok(Outcome::TooEarly("the process list may leave processes out"));
        }
        let hidden_reserve = if case.has(Metric::MemoryReserved) { None } else { case.capacity_mib() };
        let least_mib = LEAST_MIB + MOST_RESERVED * hidden_reserve.unwrap_or_default();
        let mut accounted = vec![0.0; case.timeline.slots.len()];
        for record in case.holders.iter().chain(&case.bystanders) {
            let slots = case.timeline.within(life(record));
            accounted[slots].iter_mut().for_each(|mib| *mib += record.peak_memory_mib.unwrap_or_default());
        }
        // Short-lived processes are not in that sum, so this only says where to read the lists.
        let suspect = runs(case.timeline.all(), |slot| {
            case.at(Metric::MemoryUsed, slot).map(|used| (used.min - accounted[slot] >= least_mib, used.covered_ms))
        });
        let mut episodes = Vec::new();
        for run in suspect.iter().filter(|run| run.observed_ms >= SHORTEST_MS).rev().take(MOST_STRETCHES) {
            episodes.extend(confirm(case, run, least_mib)?);
        }
        Ok(Outcome::Judged(episodes))
    }

    fn conclude(&self, case: &Case, open: &Episode) -> Result<Option<Episode>, ReadError> {
        let at = case.observed_until();
        let is_freed = match balance_at(case, at - 1)? {
            Some(balance) => Some(2.0 * balance.surplus_mib) < open.number(ORPHANED_MIB),
            None => case.latest(Metric::MemoryUsed).is_some_and(|used| used < LEAST_MIB),
        };
        Ok(crate::diagnosis::rule::ended(open, is_freed.then_some(at)))
    }
}

fn balance_at(case: &Case, at: Timestamp) -> Result<Option<Balance>, ReadError> {
    let reader = case.inquiry.reader;
    let Some(processes) = reader.lists_at(&[(case.gpu.id, at)], ListDetail::Memory)?.pop().flatten() else {
        return Ok(None);
    };
    let reading = case.inquiry.reading_at(case.gpu.id, at)?;
    let used = reading.and_then(|reading| reading.values.get(&Metric::MemoryUsed).copied());
    let held: Option<f64> = processes.iter().map(|row| row.memory_mib.map(f64::from)).sum();
    Ok(used.zip(held).map(|(used, held)| Balance { surplus_mib: used - held, processes }))
}

/// The part at the end of a suspect run that the lists bear out.
fn confirm(case: &Case, run: &Run, least_mib: f64) -> Result<Option<Episode>, ReadError> {
    let slots = &case.timeline.slots;
    let orphaned_in = |slot: usize| -> Result<Option<Balance>, ReadError> {
        Ok(balance_at(case, slots[slot].start)?.filter(|balance| balance.surplus_mib >= least_mib))
    };
    let Some(last) = orphaned_in(run.slots.end - 1)? else { return Ok(None) };
    let mut first = run.slots.start..run.slots.end - 1;
    while !first.is_empty() {
        let middle = first.start + first.len() / 2;
        if orphaned_in(middle)?.is_some() { first.end = middle } else { first.start = middle + 1 }
    }
    let stretch: Range<usize> = first.start..run.slots.end;
    let observed_ms = case.steps(Metric::MemoryUsed, stretch.clone()).map(|used| used.covered_ms).sum();
    if observed_ms < SHORTEST_MS {
        return Ok(None);
    }

    let left_by = match stretch.start.checked_sub(1) {
        Some(slot) => balance_at(case, slots[slot].start)?.and_then(|before| leaver(before, &last)),
        None => None,
    };
    let is_deserted = !last.processes.iter().any(|row| row.process.is_holder())
        && case.mean(Metric::GpuUtilization, stretch.clone()).is_none_or(|mean| mean < IDLE_PERCENT)
        && (!case.gpu.imported || last.surplus_mib >= case.beyond_a_desktop_mib());
    if left_by.is_none() && !is_deserted {
        return Ok(None);
    }
    let origin = left_by.as_ref().map(|row| format!(", since {} left", owner(&row.process))).unwrap_or_default();
    let mib = last.surplus_mib;
    let length = whole_minutes(observed_ms);
    Ok(Some(Episode {
        process: left_by.map(|row| row.process),
        tells_of_processes: true,
        summary: format!(
            "{mib:.0} MiB of {} were in use for {length} with no process to account for them{origin}.",
            case.label()
        ),
        evidence: evidence([(ORPHANED_MIB, Some(mib)), ("orphaned_seconds", seconds(observed_ms))]),
        ..SPEC.episode(ADVICE, slots[stretch.start].start, case.end_of_run(run, None))
    }))
}

/// The largest process that has left since `before`, if the surplus grew with that.
fn leaver(before: Balance, after: &Balance) -> Option<ProcessSample> {
    let has_left = |row: &ProcessSample| !after.processes.iter().any(|own| is_same_process(&own.process, &row.process));
    let largest = before.processes.into_iter().filter(has_left).max_by_key(|row| row.memory_mib)?;
    (after.surplus_mib - before.surplus_mib >= LEAST_MIB && largest.memory_mib.map(f64::from) >= Some(LEAST_MIB))
        .then_some(largest)
}
