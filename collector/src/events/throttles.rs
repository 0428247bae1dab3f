//! Throttle episodes. They show in the mask of reasons or, if they come and go between two ticks, only in the time
//! counters. The power cap is not among them: a busy GPU is meant to reach it.

use std::collections::BTreeMap;

use gpulore_model::Severity::{Info, Warning};
use gpulore_model::throttle::{HW_SLOWDOWN, HW_THERMAL, IDLE, POWER_BRAKE, SW_THERMAL};
use gpulore_model::time::SECOND_MS;
use gpulore_model::{Cause, Event, EventKind, Metric, Timestamp};

use super::log::EventLog;
use crate::driver::Batch;

/// A throttle that returns within this time is the same episode.
const CALM_MS: i64 = SECOND_MS;
/// Less throttled time than this between two readings of a counter is not worth an event.
const LEAST_HIDDEN_MS: i64 = 100;
/// No GPU limits its die or its memory to less than these, so below both the driver's heat bit has another cause.
const COOL_DIE_CELSIUS: i64 = 60;
const COOL_MEMORY_CELSIUS: i64 = 80;

/// `Unknown` is the driver's heat bit on a cool GPU.
const CAUSES: [Cause; 4] = [Cause::Thermal, Cause::PowerBrake, Cause::HwSlowdown, Cause::Unknown];

#[derive(Default)]
pub(super) struct Throttles {
    shown_at: BTreeMap<Cause, Timestamp>,
    calm_since: BTreeMap<Cause, Timestamp>,
    /// When the driver's heat bit was last set, whatever was made of it. Its counter runs in any case.
    heat_bit_at: Option<Timestamp>,
    /// Each time counter's last reading, in milliseconds.
    counters: BTreeMap<Metric, (Timestamp, i64)>,
}

impl Throttles {
    pub(super) fn observe(&mut self, log: &mut EventLog, batch: &Batch, latest: &BTreeMap<Metric, i64>) {
        let heat_bit_means = if is_cool(latest) { Cause::Unknown } else { Cause::Thermal };
        for (metric, value) in batch.samples() {
            let cause = match metric {
                Metric::ThrottleReasons => {
                    self.read_mask(log, batch, value as u64, heat_bit_means);
                    continue;
                }
                Metric::ThrottleSwThermal => heat_bit_means,
                Metric::ThrottleHwThermal => Cause::Thermal,
                Metric::ThrottlePowerBrake => Cause::PowerBrake,
                _ => continue,
            };
            if let Some(event) = self.read_counter(metric, cause, batch.at, value) {
                log.raise(Some(&batch.gpu), event);
            }
        }
    }

    fn read_mask(&mut self, log: &mut EventLog, batch: &Batch, mask: u64, heat_bit_means: Cause) {
        if mask & SW_THERMAL != 0 {
            self.heat_bit_at = Some(batch.at);
        }
        // Laptops set the driver's heat bit whenever they idle.
        let heat_bit = mask & (SW_THERMAL | IDLE) == SW_THERMAL;
        for cause in CAUSES {
            let shows = match cause {
                Cause::Thermal => mask & HW_THERMAL != 0 || (heat_bit && heat_bit_means == cause),
                Cause::PowerBrake => mask & POWER_BRAKE != 0,
                Cause::HwSlowdown => mask & (HW_SLOWDOWN | HW_THERMAL | POWER_BRAKE) == HW_SLOWDOWN,
                _ => heat_bit && heat_bit_means == cause && mask & HW_THERMAL == 0,
            };
            if shows {
                self.shown_at.insert(cause, batch.at);
                self.calm_since.remove(&cause);
                log.begin(Some(&batch.gpu), event(batch.at, cause));
                continue;
            }
            let calm_since = *self.calm_since.entry(cause).or_insert(batch.at);
            // Also where it has never shown: the episode may be from before the driver was loaded afresh.
            if !self.shown_at.contains_key(&cause) || (batch.at - calm_since).abs() >= CALM_MS {
                log.end(Some(&batch.gpu), EventKind::Throttle, cause, calm_since);
            }
        }
    }

    fn read_counter(&mut self, metric: Metric, cause: Cause, at: Timestamp, total_ms: i64) -> Option<Event> {
        let (then, earlier_ms) = self.counters.insert(metric, (at, total_ms))?;
        let heat_bit_at = self.heat_bit_at.filter(|_| metric == Metric::ThrottleSwThermal);
        let shown_at = self.shown_at.get(&cause).copied().max(heat_bit_at);
        if total_ms - earlier_ms < LEAST_HIDDEN_MS || shown_at >= Some(then) {
            return None;
        }
        self.shown_at.insert(cause, at - 1);
        let mut event = event(then, cause);
        event.message += &format!(" It lasted {} ms in all, between readings.", total_ms - earlier_ms);
        Some(Event { ended_at: Some(at.max(then)), ..event })
    }
}

fn is_cool(latest: &BTreeMap<Metric, i64>) -> bool {
    latest.get(&Metric::Temperature).is_some_and(|celsius| *celsius < COOL_DIE_CELSIUS)
        && latest.get(&Metric::MemoryTemperature).is_none_or(|celsius| *celsius < COOL_MEMORY_CELSIUS)
}

fn event(at: Timestamp, cause: Cause) -> Event {
    let (severity, message) = match cause {
        Cause::Thermal => (Warning, "Clocks are held down because the GPU is too hot."),
        Cause::PowerBrake => (Warning, "Clocks are held down by the power supply's brake signal."),
        Cause::HwSlowdown => (Warning, "The hardware holds clocks down, and does not say why."),
        _ => (Info, "The driver flags a software thermal slowdown, though the GPU's sensors show it to be cool."),
    };
    Event::new(at, EventKind::Throttle, severity, message).caused_by(cause)
}
