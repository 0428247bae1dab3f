//! A GPU that was slowed because it was too hot, or for which the driver says so.

use gpulore_model::time::{MINUTE_MS, format_duration_ms};
use gpulore_model::{Action, Cause, Episode, FindingKind, Metric, ReadError, throttle};

use crate::diagnosis::case::Case;
use crate::diagnosis::rule::{Advice, Outcome, Rule, Spec};
use crate::diagnosis::slowdown::{self, Reason, Slowdown};
use crate::diagnosis::words::{evidence, seconds};

const ANY: Reason = Reason {
    // Laptops set the driver's bit whenever they idle.
    is_in: |mask| {
        mask & throttle::HW_THERMAL != 0 || mask & (throttle::SW_THERMAL | throttle::IDLE) == throttle::SW_THERMAL
    },
    counters: &[Metric::ThrottleSwThermal, Metric::ThrottleHwThermal],
    cause: Some(Cause::Thermal),
};
const BY_HARDWARE: Reason =
    Reason { is_in: |mask| mask & throttle::HW_THERMAL != 0, counters: &[Metric::ThrottleHwThermal], cause: None };
/// The driver trims clocks for moments at the temperature limit, which costs next to nothing.
const LASTING_MS: i64 = MINUTE_MS;
/// No GPU's limits are this low, for its die or for its memory.
const COOL_CELSIUS: f64 = 60.0;
const COOL_MEMORY_CELSIUS: f64 = 80.0;

const SPEC: Spec = Spec {
    afterwards: "Nothing now: it has cooled down. Watch for a repeat, and check the fans, the airflow and the inlet \
        temperature if one comes.",
    ..Spec::of_hardware(
        FindingKind::ThermalThrottle,
        &[&[Metric::ThrottleReasons, Metric::ThrottleHwThermal, Metric::ThrottleSwThermal]],
    )
};
const HOT: Advice = Advice::warning(
    Action::Inspect,
    "Inspect the fans, the airflow and the inlet temperature. If this GPU alone runs hot, have its heat sink or cold \
     plate reseated. Until then, a lower power limit (nvidia-smi -pl) keeps its speed steady.",
);
const BRIEF: Advice = Advice::info(Action::None, "Nothing, unless it grows: it cost next to no work.");
const COOL_BY_DRIVER: Advice = Advice::info(
    Action::Watch,
    "Watch its clocks. Firmware sets this reason on some machines, most often laptops, whatever the temperature.",
);
const COOL_BY_HARDWARE: Advice = Advice::warning(
    Action::Inspect,
    "Inspect the BMC's log and the board: the signal comes from a sensor that the driver does not show, or is faulty.",
);

pub struct ThermalThrottle;

impl Rule for ThermalThrottle {
    fn spec(&self) -> Spec {
        SPEC
    }

    fn judge(&self, case: &Case, _host: &[Case]) -> Result<Outcome, ReadError> {
        let slowdowns = slowdown::measure(case, &ANY)?;
        let by_hardware = if slowdowns.is_empty() { Vec::new() } else { slowdown::measure(case, &BY_HARDWARE)? };
        let episodes = slowdowns.iter().map(|slowdown| {
            let within = by_hardware.iter().filter(|hard| hard.span.intersect(slowdown.span).is_some());
            describe(case, slowdown, within.map(|hard| hard.slowed_ms).reduce(|sum, ms| sum + ms))
        });
        episodes.collect::<Result<_, _>>().map(Outcome::Judged)
    }
}

fn describe(case: &Case, slowdown: &Slowdown, by_hardware_ms: Option<i64>) -> Result<Episode, ReadError> {
    let hottest = case.read_peak(Metric::Temperature, slowdown.span)?;
    let hottest_memory = case.read_peak(Metric::MemoryTemperature, slowdown.span)?;
    let cool = hottest.filter(|&die| die < COOL_CELSIUS && hottest_memory < Some(COOL_MEMORY_CELSIUS));
    let advice = match (cool, by_hardware_ms) {
        (Some(_), Some(_)) => COOL_BY_HARDWARE,
        (Some(_), None) => COOL_BY_DRIVER,
        (None, None) if !slowdown.is_lasting(case, LASTING_MS) => BRIEF,
        (None, _) => HOT,
    };
    let gpu = case.label();
    let length = format_duration_ms(slowdown.slowed_ms);
    let summary = match (cool, hottest) {
        (Some(celsius), _) => {
            format!(
                "The driver gave a thermal slowdown for {gpu} for {length}, although it was at {celsius:.0} °C at most."
            )
        }
        (None, Some(celsius)) => format!("{gpu} was slowed by heat for {length}, and reached {celsius:.0} °C."),
        (None, None) => format!("The driver gave a thermal slowdown for {gpu} for {length}."),
    };
    Ok(Episode {
        summary,
        evidence: evidence([
            ("throttled_seconds", seconds(slowdown.slowed_ms)),
            ("hardware_slowdown_seconds", by_hardware_ms.and_then(seconds)),
            ("max_temperature_celsius", hottest),
            ("max_memory_temperature_celsius", hottest_memory),
            ("min_sm_clock_mhz", slowdown.lowest_clock_mhz(case)?),
        ]),
        ..SPEC.episode(advice, slowdown.span.start, slowdown.ended_at)
    })
}
