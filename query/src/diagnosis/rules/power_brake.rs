//! A GPU that the machine slowed to protect its power supply.

use gpulore_model::time::{SECOND_MS, format_duration_ms};
use gpulore_model::{Action, Cause, Episode, FindingKind, Metric, ReadError, throttle};

use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::slowdown::{self, Reason, Slowdown};
use crate::diagnosis::words::{evidence, seconds};

const BRAKE: Reason = Reason {
    is_in: |mask| mask & throttle::POWER_BRAKE != 0,
    counters: &[Metric::ThrottlePowerBrake],
    cause: Some(Cause::PowerBrake),
};
/// A hardware slowdown that names no cause. Older GPUs report the brake so.
const UNEXPLAINED: Reason = Reason {
    is_in: |mask| {
        mask & throttle::HW_SLOWDOWN != 0
            && mask & (throttle::HW_THERMAL | throttle::SW_THERMAL | throttle::POWER_BRAKE) == 0
    },
    counters: &[],
    cause: Some(Cause::HwSlowdown),
};
/// A change of P-state sets that bit for a moment.
const LASTING_MS: i64 = 30 * SECOND_MS;

const SPEC: Spec =
    Spec::of_hardware(FindingKind::PowerBrake, &[&[Metric::ThrottleReasons, Metric::ThrottlePowerBrake]]);
const BRAKED: Advice = Advice::warning(
    Action::Inspect,
    "Inspect the power supplies, their cables and the BMC's log: a failed or overloaded supply, or a power cap on the \
     chassis, pulls this brake.",
);
const BRIEF: Advice =
    Advice::info(Action::None, "Nothing, unless it grows: a change of clocks does this for a moment.");

pub struct PowerBrake;

impl Rule for PowerBrake {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let braked = slowdown::measure(case, &BRAKE)?;
        let mut episodes = Vec::new();
        for slowed in &braked {
            episodes.push(describe(case, slowed, BRAKED, "the power brake")?);
        }
        for slowed in slowdown::measure(case, &UNEXPLAINED)? {
            if braked.iter().all(|known| known.span.intersect(slowed.span).is_none()) {
                let advice = if slowed.is_lasting(case, LASTING_MS) { BRAKED } else { BRIEF };
                episodes.push(describe(case, &slowed, advice, "its hardware, which gave no cause,")?);
            }
        }
        Ok(Outcome::Judged(episodes))
    }
}

fn describe(case: &Case, slowdown: &Slowdown, advice: Advice, cause: &str) -> Result<Episode, ReadError> {
    Ok(Episode {
        summary: format!("{} was slowed by {cause} for {}.", case.label(), format_duration_ms(slowdown.slowed_ms)),
        evidence: evidence([
            ("throttled_seconds", seconds(slowdown.slowed_ms)),
            ("min_sm_clock_mhz", slowdown.lowest_clock_mhz(case)?),
            ("max_temperature_celsius", case.read_peak(Metric::Temperature, slowdown.span)?),
        ]),
        ..SPEC.episode(advice, slowdown.span.start, slowdown.ended_at)
    })
}
