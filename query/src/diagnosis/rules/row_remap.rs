//! Bad memory rows: replaced, waiting for a reset to be replaced, or beyond replacing.

use gpulore_model::{Action, Cause, Episode, EventKind, FindingKind, Metric, ReadError};

use crate::diagnosis::burst::bursts;
use crate::diagnosis::case::{Case, Raised};
use crate::diagnosis::restart;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::words::{counted, evidence};

const SPEC: Spec = Spec {
    afterwards: "Nothing now: that has since cleared. Watch whether further rows go bad.",
    ..Spec::of_hardware(FindingKind::RowRemap, &[&[Metric::RemapPending, Metric::RemapFailed]])
};

struct Flag {
    metric: Metric,
    cause: Cause,
    meaning: &'static str,
    advice: Advice,
}

const FLAGS: [Flag; 2] = [
    Flag {
        metric: Metric::RemapFailed,
        cause: Cause::Failed,
        meaning: "could not replace a bad memory row",
        advice: Advice::critical(Action::Replace, "Drain the node and replace the GPU: no reset repairs this."),
    },
    Flag {
        metric: Metric::RemapPending,
        cause: Cause::Pending,
        meaning: "found a bad memory row that only a reset replaces",
        advice: Advice::warning(Action::ResetGpu, "Drain the node, then reset the GPU (gpulore pause, nvidia-smi -r)."),
    },
];
const REPLACED: Advice =
    Advice::info(Action::None, "Nothing: the repair is complete. Contact the vendor if the count keeps growing.");

pub struct RowRemap;

impl Rule for RowRemap {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let rows = |name, value| {
            evidence([
                (name, Some(value)),
                ("correctable_rows", case.highest(Metric::RemappedCorrectable)),
                ("uncorrectable_rows", case.highest(Metric::RemappedUncorrectable)),
            ])
        };
        let mut episodes = Vec::new();
        for flag in &FLAGS {
            episodes.extend(while_set(case, flag)?.into_iter().map(|set| Episode {
                variant: flag.cause.word().into(),
                summary: format!("{} {}.", case.label(), flag.meaning),
                evidence: rows(flag.metric.name(), 1.0),
                ..SPEC.episode(flag.advice, set.since, set.ended_at)
            }));
        }
        if !episodes.is_empty() {
            return Ok(Outcome::Judged(episodes));
        }
        for counter in [Metric::RemappedCorrectable, Metric::RemappedUncorrectable] {
            episodes.extend(bursts(case, counter, f64::MIN_POSITIVE)?.into_iter().map(|burst| Episode {
                variant: Cause::Remapped.word().into(),
                summary: format!("{} replaced {} with spares.", case.label(), counted(burst.count, "bad memory row")),
                evidence: rows("new_rows", burst.count),
                ..SPEC.episode(REPLACED, burst.since, Some(burst.since))
            }));
        }
        Ok(Outcome::Judged(episodes))
    }
}

fn while_set(case: &Case, flag: &Flag) -> Result<Vec<Raised>, ReadError> {
    let mut found = case.while_raised(flag.metric, EventKind::RowRemap)?;
    // The flags cannot be read while MIG instances exist.
    if !case.has(flag.metric) {
        let reported = case.events_of(EventKind::RowRemap, flag.cause).next_back();
        found.extend(reported.map(|event| Raised { since: event.at, ended_at: None, highest: 1.0 }));
    }
    let is_cured_by_a_reset = flag.metric == Metric::RemapPending && case.latest(flag.metric).is_none();
    if let Some(last) = found.last_mut().filter(|last| last.ended_at.is_none() && is_cured_by_a_reset) {
        last.ended_at = restart::after(case, last.since)?;
    }
    Ok(found)
}
