//! Little memory to spare. Many frameworks take nearly all of it on purpose, so it is never more than information.

use gpulore_model::time::MINUTE_MS;
use gpulore_model::{Action, Episode, FindingKind, Metric, ReadError};

use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::{Run, runs};
use crate::diagnosis::words::evidence;

const NEARLY_FULL: f64 = 0.95;
const APART_MS: i64 = 30 * MINUTE_MS;

const SPEC: Spec = Spec::of_a_job(FindingKind::MemoryNearFull, &[&[Metric::MemoryUsed], &[Metric::MemoryTotal]], 0);
const ADVICE: Advice = Advice::info(
    Action::None,
    "Nothing, if the framework reserves its memory up front. Otherwise a larger batch or a second job will fail for \
     want of memory.",
);

pub struct MemoryNearFull;

impl Rule for MemoryNearFull {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let Some(capacity) = case.capacity_mib().filter(|&mib| mib > 0.0) else {
            return Ok(Outcome::Judged(Vec::new()));
        };
        let is_full = |mib: f64| mib >= NEARLY_FULL * capacity;
        let full = runs(case.timeline.all(), |slot| {
            case.at(Metric::MemoryUsed, slot).map(|used| (is_full(used.max), used.covered_ms))
        });
        let describe = |mut run: Run| {
            let used = || case.steps(Metric::MemoryUsed, run.slots.clone());
            let peak = used().map(|used| used.max).fold(0.0, f64::max);
            let is_still_full = used().next_back().is_some_and(|used| is_full(used.last));
            run.open &= is_still_full;
            Episode {
                summary: format!("{}'s memory reached {peak:.0} of {capacity:.0} MiB.", case.label()),
                evidence: evidence([("peak_memory_used_mib", Some(peak)), ("usable_memory_mib", Some(capacity))]),
                ..SPEC.episode(ADVICE, case.timeline.span(&run.slots).start, case.end_of_run(&run, None))
            }
        };
        Ok(Outcome::Judged(case.timeline.join(full, APART_MS).into_iter().map(describe).collect()))
    }
}
