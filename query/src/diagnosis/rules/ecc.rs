//! Memory errors. One that was not corrected is critical; corrected ones matter only in a storm.

use gpulore_model::{Action, Cause, Episode, EventKind, FindingKind, Metric, ReadError, Timestamp};

use crate::blame;
use crate::diagnosis::burst::bursts;
use crate::diagnosis::case::{Case, Raised};
use crate::diagnosis::restart;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::words::{counted, evidence};

const STORM_PER_HOUR: f64 = 1000.0;

const SPEC: Spec = Spec {
    afterwards: "Nothing now: the GPU has been reset, or the errors have stopped. Distrust what it computed after an \
        uncorrected error, and watch for more.",
    ..Spec::of_hardware(FindingKind::Ecc, &[&[Metric::EccUncorrected, Metric::EccUncorrectedLifetime]])
};
const UNCORRECTED: Advice = Advice::critical(
    Action::ResetGpu,
    "Drain the node and reset the GPU, which retires the bad memory. Results computed since may be wrong: restart \
     jobs from an earlier checkpoint. If errors recur, contact the vendor.",
);
const STORM: Advice = Advice::warning(
    Action::Inspect,
    "No data was lost, but such a rate often comes before errors that cannot be corrected. When the GPU is free, \
     inspect it with a memory test (dcgmi diag -r 3).",
);
const A_FEW: Advice = Advice::info(Action::None, "Nothing: no data was lost, and a few such errors are normal.");

pub struct Ecc;

impl Rule for Ecc {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let mut episodes = corrected(case)?;
        for Raised { since, ended_at, highest: count } in uncorrected(case)? {
            let lifetime = case.highest(Metric::EccUncorrectedLifetime);
            episodes.push(Episode {
                variant: "uncorrected".into(),
                process: blame::only_job(case.inquiry.reader, case.gpu.id, since)?,
                summary: format!("{} had {} that ECC could not correct.", case.label(), counted(count, "memory error")),
                evidence: evidence([("uncorrected_errors", Some(count)), ("lifetime_errors", lifetime)]),
                ..SPEC.episode(UNCORRECTED, since, ended_at)
            });
        }
        Ok(Outcome::Judged(episodes))
    }
}

fn uncorrected(case: &Case) -> Result<Vec<Raised>, ReadError> {
    // The volatile count restarts with the GPU, so any at all is a fault that no reset has cured.
    let mut found = case.while_raised(Metric::EccUncorrected, EventKind::Ecc)?;
    if let Some(last) = found.last_mut() {
        if last.ended_at.is_none() && case.latest(Metric::EccUncorrected).is_none() {
            last.ended_at = restart::after(case, last.since)?;
        }
        return Ok(found);
    }
    let lifetime = bursts(case, Metric::EccUncorrectedLifetime, 1.0)?;
    let mut rises: Vec<(Timestamp, f64)> = lifetime.iter().map(|burst| (burst.since, burst.count)).collect();
    if rises.is_empty() && !case.has(Metric::EccUncorrected) {
        let events = case.events_of(EventKind::Ecc, Cause::Uncorrected);
        rises.extend(events.map(|event| (event.at, f64::from(event.count))));
    }
    for (since, count) in rises {
        match found.last_mut().filter(|last| last.ended_at.is_none_or(|end| since < end)) {
            Some(last) => last.highest += count,
            // A volatile count of 0 shows that it has restarted since, perhaps while nobody watched.
            None if case.latest(Metric::EccUncorrected) == Some(0.0) => {
                found.push(Raised { since, ended_at: Some(since), highest: count });
            }
            None => found.push(Raised { since, ended_at: restart::after(case, since)?, highest: count }),
        }
    }
    Ok(found)
}

fn corrected(case: &Case) -> Result<Vec<Episode>, ReadError> {
    let counter = if case.has(Metric::EccCorrected) { Metric::EccCorrected } else { Metric::EccCorrectedLifetime };
    let storms = bursts(case, counter, STORM_PER_HOUR)?;
    let few = if storms.is_empty() { bursts(case, counter, f64::MIN_POSITIVE)? } else { Vec::new() };
    let all = storms.into_iter().map(|burst| (STORM, burst)).chain(few.into_iter().map(|burst| (A_FEW, burst)));
    Ok(all
        .map(|(advice, burst)| Episode {
            variant: "corrected".into(),
            summary: format!("{} corrected {}.", case.label(), counted(burst.count, "memory error")),
            evidence: evidence([
                ("corrected_errors", Some(burst.count)),
                ("errors_in_worst_hour", Some(burst.worst_hour)),
            ]),
            ..SPEC.episode(advice, burst.since, burst.ended_at)
        })
        .collect())
}
