//! A GPU whose speed is set by its power limit. That is normal under load, so it is never more than information.

use gpulore_model::time::{MINUTE_MS, format_duration_ms};
use gpulore_model::{Action, Episode, FindingKind, Metric, ReadError, throttle};

use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::timeline::{self, Run, runs};
use crate::diagnosis::words::{evidence, seconds};

/// Without the driver's word, this share of the limit is taken for the limit.
const AT_THE_LIMIT: f64 = 0.97;
/// With it, this share is. Below, the driver reacts to peaks that its own mean hides.
const NEAR_THE_LIMIT: f64 = 0.93;
/// Some drivers give this reason for an idle GPU.
const IDLE_PERCENT: f64 = 5.0;
const APART_MS: i64 = 30 * MINUTE_MS;
/// It must last this long, or a quarter of a shorter recording.
const LASTING_MS: i64 = 15 * MINUTE_MS;

const SPEC: Spec = Spec::of_a_job(FindingKind::PowerCapped, &[&[Metric::ThrottleReasons, Metric::PowerLimit]], 0);
const CAPPED: Advice = Advice::info(
    Action::None,
    "Nothing: this is normal under load. If the limit was lowered, nvidia-smi -pl raises it.",
);
const FLAGGED: Advice = Advice::info(
    Action::None,
    "Nothing: the driver also gives this reason for short peaks of power, and for limits that it does not show.",
);

pub struct PowerCapped;

impl Rule for PowerCapped {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let limit = case.highest(Metric::PowerLimit);
        let capped = case.timeline.join(runs(case.timeline.all(), |slot| is_capped(case, slot, limit)), APART_MS);
        let least_ms = LASTING_MS.min(case.timeline.length_ms() / 4);
        let lasting = capped.iter().filter(|run| run.observed_ms >= least_ms);
        lasting.map(|run| describe(case, run, limit)).collect::<Result<_, _>>().map(Outcome::Judged)
    }
}

fn is_capped(case: &Case, slot: usize, limit: Option<f64>) -> Option<(bool, i64)> {
    let mask = case.at(Metric::ThrottleReasons, slot);
    let power = case.at(Metric::PowerDraw, slot);
    let works = case.at(Metric::GpuUtilization, slot).is_none_or(|work| work.mean >= IDLE_PERCENT);
    let flagged = works && mask.is_some_and(|mask| mask.min as u64 & mask.max as u64 & throttle::POWER_CAP != 0);
    let at_limit = power.zip(limit).is_some_and(|(power, limit)| power.mean >= AT_THE_LIMIT * limit);
    Some((flagged || at_limit, mask.or(power)?.covered_ms))
}

fn describe(case: &Case, run: &Run, highest_limit: Option<f64>) -> Result<Episode, ReadError> {
    let span = case.timeline.span(&run.slots);
    let varied = case.screened(Metric::PowerLimit).is_some_and(|limit| limit.min != limit.max);
    let limit = if varied { case.read_peak(Metric::PowerLimit, span)? } else { highest_limit };
    let capped = || run.slots.clone().filter(|&slot| is_capped(case, slot, highest_limit).is_some_and(|it| it.0));
    let mean = |metric| timeline::mean(capped().filter_map(|slot| case.at(metric, slot)));
    let watts = mean(Metric::PowerDraw);
    let gpu = case.label();
    let length = format_duration_ms(run.observed_ms);
    let flagged = format!("For {length}, the driver gave the power cap as a reason for {gpu}'s clocks");
    let (advice, summary) = match watts.zip(limit) {
        Some((watts, limit)) if watts >= NEAR_THE_LIMIT * limit => {
            (CAPPED, format!("{gpu} ran at its power limit for {length}."))
        }
        Some((watts, limit)) => (FLAGGED, format!("{flagged}, while it drew {watts:.0} of {limit:.0} W.")),
        None => (FLAGGED, format!("{flagged}.")),
    };
    Ok(Episode {
        summary,
        evidence: evidence([
            ("capped_seconds", seconds(run.observed_ms)),
            ("capped_percent", Some((100.0 * run.observed_ms as f64 / span.length_ms() as f64).min(100.0))),
            ("mean_power_watts", watts),
            ("power_limit_watts", limit),
            ("mean_sm_clock_mhz", mean(Metric::SmClock)),
        ]),
        ..SPEC.episode(advice, span.start, case.end_of_run(run, None))
    })
}
