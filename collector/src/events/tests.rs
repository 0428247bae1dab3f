use std::sync::Arc;

use gpulore_model::{Action, Cause, Event, EventKind, GpuInfo, GpuKey, Metric, Severity, Timestamp, throttle, xid};

use super::log::BURST;
use super::{EventLog, Reporter, Signals};
use crate::driver::{Batch, Readings};
use crate::outlet::MemoryStore;

const FATAL: Option<&str> = Some(" RLW_REMAP Fatal XC0");
const NONFATAL: Option<&str> = Some(" RLW_REMAP Nonfatal XC0");

fn second(count: i64) -> Timestamp {
    Timestamp(count * 1000)
}

/// The events that a store has after `act`.
fn recorded(store: &Arc<MemoryStore>, act: impl FnOnce(&mut EventLog)) -> Vec<Event> {
    let mut log = EventLog::new(store.outlet());
    act(&mut log);
    log.flush();
    store.events()
}

fn throttle_at(at: i64) -> Event {
    Event::new(second(at), EventKind::Throttle, Severity::Warning, "").caused_by(Cause::Thermal)
}

fn counts(seconds: impl Iterator<Item = i64>) -> Vec<u32> {
    let events = recorded(&Arc::default(), |log| seconds.for_each(|at| _ = log.raise(None, throttle_at(at))));
    events.iter().map(|event| event.count).collect()
}

fn total(events: &[Event], action: Action) -> u32 {
    events.iter().filter(|event| event.action == Some(action)).map(|event| event.count).sum()
}

#[test]
fn a_lasting_storm_adds_one_event_a_window_and_every_occurrence_is_counted() {
    assert_eq!(counts(0..1800), [1, 1, 1, 1, 1, 1, 1, 1, 1, 591, 600, 600]);
}

#[test]
fn after_a_storm_events_are_kept_apart_again() {
    assert_eq!(counts((0..20).chain(5000..5002))[9..], [11, 1, 1]);
}

#[test]
fn two_events_of_one_millisecond_stay_two() {
    assert_eq!(counts([7, 7].into_iter()), [1, 1]);
}

#[test]
fn a_flapping_episode_is_bounded_and_open_while_it_goes_on() {
    let events = recorded(&Arc::default(), |log| {
        for at in 0..101 {
            match at % 2 {
                0 => log.begin(None, throttle_at(at)),
                _ => log.end(None, EventKind::Throttle, Cause::Thermal, second(at)),
            }
        }
    });
    assert_eq!((events.len(), events[0].ended_at), (BURST, Some(second(1))));
    assert_eq!((events[BURST - 1].count, events[BURST - 1].ended_at), (42, None));
}

#[test]
fn the_kernels_line_corrects_nvmls_report_also_after_a_restart() {
    let from_nvml = |log: &mut EventLog| log.xid(None, Reporter::Nvml, xid::event(second(1), 145, None));
    let from_log = |log: &mut EventLog| log.xid(None, Reporter::KernelLog, xid::event(second(2), 145, FATAL));
    let at_once = recorded(&Arc::default(), |log| {
        from_nvml(log);
        from_log(log);
    });
    assert_eq!(at_once, [xid::event(second(1), 145, FATAL)]);
    let store = Arc::default();
    assert_eq!(recorded(&store, from_nvml)[0].action, Some(Action::Watch));
    assert_eq!(recorded(&store, from_log), at_once);
}

#[test]
fn a_fatal_xid_shows_in_a_storm_of_harmless_ones_whichever_report_comes_first() {
    for reporters in [[Reporter::Nvml, Reporter::KernelLog], [Reporter::KernelLog, Reporter::Nvml]] {
        for fatal_at in [0, 9, 10, 21, 250] {
            let events = recorded(&Arc::default(), |log| {
                for at in 0..500 {
                    for reporter in reporters {
                        let line = if at == fatal_at { FATAL } else { NONFATAL };
                        let line = line.filter(|_| reporter == Reporter::KernelLog);
                        log.xid(None, reporter, xid::event(second(at), 145, line));
                    }
                }
            });
            assert_eq!((total(&events, Action::ResetGpu), total(&events, Action::None)), (1, 499));
            assert!(events.len() <= 3 * BURST, "{}", events.len());
        }
    }
}

/// One run of a collector on a GPU at `bus_id`, with a tick for each row. Returns the events so far.
fn observed(store: &Arc<MemoryStore>, bus_id: &str, ticks: &[&[(Metric, i64)]]) -> Vec<(Cause, Severity)> {
    let gpu = GpuKey::local("GPU-a");
    let start = store.events().len() as i64 * 100;
    let info = GpuInfo { pci_bus_id: Some(bus_id.into()), ..GpuInfo::default() };
    let mut signals = Signals::new(store.outlet(), &gpu, &info);
    let events = recorded(store, |log| {
        for (at, values) in (start..).map(second).zip(ticks) {
            let values = values.iter().map(|&(metric, value)| (metric, Ok(value))).collect();
            let batches = vec![Batch { gpu: gpu.clone(), at, interval_ms: 1000, values }];
            signals.observe(log, at, &Readings { batches, ..Readings::default() });
        }
    });
    events.iter().map(|event| (event.cause().unwrap(), event.severity)).collect()
}

#[test]
fn a_link_is_judged_by_its_own_best_at_its_address() {
    let store = Arc::default();
    let link = |lanes, nvlinks| {
        [
            (Metric::PcieWidth, lanes),
            (Metric::PcieWidthMax, 16),
            (Metric::NvlinkActive, nvlinks),
            (Metric::NvlinkTotal, 18),
        ]
    };
    assert_eq!(observed(&store, "a", &[&link(8, 12)]), []);
    let narrower = (Cause::Pcie, Severity::Warning);
    assert_eq!(observed(&store, "a", &[&link(4, 12)]), [narrower]);
    let moved = (Cause::Moved, Severity::Info);
    assert_eq!(observed(&store, "b", &[&link(4, 6)]), [narrower, moved]);
    assert_eq!(observed(&store, "b", &[&link(4, 0)]), [narrower, moved, (Cause::Nvlink, Severity::Warning)]);
}

#[test]
fn the_drivers_heat_bit_blames_heat_only_where_a_sensor_agrees() {
    let cases = [
        (38, 40, Cause::Unknown, Severity::Info),
        (87, 40, Cause::Thermal, Severity::Warning),
        (55, 95, Cause::Thermal, Severity::Warning),
    ];
    for (die, memory, cause, severity) in cases {
        let with = |metric, value| [(Metric::Temperature, die), (Metric::MemoryTemperature, memory), (metric, value)];
        let in_mask = with(Metric::ThrottleReasons, throttle::SW_THERMAL as i64);
        assert_eq!(observed(&Arc::default(), "a", &[&in_mask]), [(cause, severity)]);
        let [before, after] = [0, 900].map(|ms| with(Metric::ThrottleSwThermal, ms));
        assert_eq!(observed(&Arc::default(), "a", &[&before, &after]), [(cause, severity)]);
    }
}
