use std::time::Duration;

use gpulore_model::GpuStatus::{Lost, Missing, Ok as Fine, Stale};
use gpulore_model::{
    Absence, Access, Cause, DriverState, EventKind, GpuInfo, GpuKey, GpuStatus, LiveGpu, Metric, Timestamp,
};

use super::machine::Machine;
use super::messages::{Effect, Report, Saved};
use super::snapshot;
use crate::context::Now;
use crate::driver::{Batch, DriverInfo, Fault, LoadError, Pacing, Readings};
use crate::settings::Settings;

fn machine(saved: Saved) -> Machine {
    let settings = Settings {
        host_name: "node".into(),
        interval_ms: 1000,
        nvml_lib: None,
        proc_root: "/proc".into(),
        kernel_log: "/dev/kmsg".into(),
        pod_log_dir: "/var/log/pods".into(),
        access: Access::default(),
    };
    Machine::new(settings, Vec::new(), saved, Now::default())
}

fn tell(machine: &mut Machine, report: Report) {
    assert!(machine.handle(machine.epoch, report));
}

/// Moves the clocks in one leap.
fn leap(machine: &mut Machine, seconds: u64) {
    let awake = machine.now.awake + Duration::from_secs(seconds);
    machine.set_time(Now { wall: Timestamp(awake.as_millis() as i64), awake, since_boot: awake });
    machine.reconcile();
}

fn wait(machine: &mut Machine, seconds: u64) {
    (0..seconds).for_each(|_| leap(machine, 1));
}

fn tick(machine: &mut Machine, uuid: &str, value: Result<i64, Fault>) {
    let key = GpuKey::local(uuid);
    let values = vec![(Metric::EccUncorrected, value)];
    let batches = vec![Batch { gpu: key.clone(), at: machine.now.wall, interval_ms: 1000, values }];
    tell(machine, Report::Read { key: &key, readings: &Readings { batches, ..Readings::default() }, processes: None });
    tell(machine, Report::TickDone { key: &key, pacing: Pacing::default() });
}

/// Loads a driver with these GPUs, and reads each once. An empty name is an index that does not answer.
fn load(machine: &mut Machine, uuids: &[&str]) {
    tell(machine, Report::DriverUp(&DriverInfo { gpu_count: uuids.len() as u32, ..DriverInfo::default() }));
    for (index, uuid) in (0..).zip(uuids).filter(|(_, uuid)| !uuid.is_empty()) {
        let info = GpuInfo { uuid: Some((*uuid).into()), index: Some(index), ..GpuInfo::default() };
        tell(machine, Report::Identified { index, key: &GpuKey::local(uuid), info: &info });
        tick(machine, uuid, Ok(0));
    }
}

fn watching(uuids: &[&str]) -> Machine {
    let mut machine = machine(Saved::default());
    load(&mut machine, uuids);
    machine
}

fn gpus(machine: &Machine) -> Vec<LiveGpu> {
    snapshot(machine).unwrap().gpus
}

fn statuses(machine: &Machine) -> Vec<GpuStatus> {
    gpus(machine).iter().map(|gpu| gpu.status).collect()
}

/// The events so far, without the repeats of an episode that goes on.
fn events(machine: &Machine) -> Vec<(EventKind, Option<Cause>)> {
    let mut events = Vec::new();
    for effect in &machine.effects {
        match effect {
            Effect::Begin(_, event) if events.contains(&(event.kind, event.cause())) => {}
            Effect::Raise(_, event) | Effect::Begin(_, event) => events.push((event.kind, event.cause())),
            _ => {}
        }
    }
    events
}

#[test]
fn the_first_answer_waits_for_every_index_but_not_for_ever() {
    assert!(!watching(&["a", "b"]).is_settling());
    let mut machine = watching(&["a", ""]);
    assert!(machine.is_settling());
    wait(&mut machine, 4);
    assert!(!machine.is_settling());
    assert_eq!((gpus(&machine)[1].status, gpus(&machine)[1].unanswered_ms), (Stale, Some(4000)));
}

#[test]
fn a_hung_call_is_timed_until_it_returns() {
    let mut machine = watching(&["a"]);
    wait(&mut machine, 3);
    assert_eq!((statuses(&machine), gpus(&machine)[0].unanswered_ms), (vec![Fine], None));
    wait(&mut machine, 28);
    assert_eq!((statuses(&machine), gpus(&machine)[0].unanswered_ms), (vec![Stale], Some(30_000)));
    tick(&mut machine, "a", Ok(0));
    assert_eq!((statuses(&machine), events(&machine)), (vec![Fine], vec![(EventKind::Gap, Some(Cause::Stale))]));
}

#[test]
fn the_driver_is_not_blamed_for_time_in_which_gpulore_was_stopped() {
    let mut machine = watching(&["a"]);
    leap(&mut machine, 600);
    assert_eq!((statuses(&machine), gpus(&machine)[0].unanswered_ms), (vec![Stale], None));
    assert_eq!(events(&machine), [(EventKind::Gap, Some(Cause::NotRunning))]);
}

#[test]
fn a_pause_ends_the_epoch_blames_nobody_and_expires() {
    let mut machine = watching(&["a"]);
    let epoch = machine.epoch;
    machine.pause(Duration::from_secs(60));
    assert!(!machine.handle(epoch, Report::Failed { index: 0, fault: Fault::Lost }));
    wait(&mut machine, 59);
    assert_eq!((gpus(&machine)[0].unanswered_ms, machine.driver_state()), (None, DriverState::Unknown));
    wait(&mut machine, 1);
    assert!(machine.is_settling());
    assert_eq!(events(&machine), [(EventKind::Gap, Some(Cause::Paused))]);
}

#[test]
fn a_call_that_asks_for_a_reset_shows_as_a_type() {
    let mut machine = watching(&["a", "b"]);
    tick(&mut machine, "a", Err(Fault::ResetRequired));
    tell(&mut machine, Report::Failed { index: 1, fault: Fault::ResetRequired });
    let [a, b] = &gpus(&machine)[..] else { panic!() };
    assert_eq!(a.reading.as_ref().unwrap().absences[&Metric::EccUncorrected], Absence::ResetRequired);
    assert_eq!((a.fault, b.status, b.fault), (None, Lost, Some(Absence::ResetRequired)));
}

#[test]
fn a_silent_index_is_the_gpu_that_held_it_and_a_gpu_without_one_is_missing() {
    let mut machine = watching(&["a", "b", "c"]);
    tell(&mut machine, Report::Outdated);
    load(&mut machine, &["a", ""]);
    tell(&mut machine, Report::Failed { index: 1, fault: Fault::Lost });
    assert_eq!(statuses(&machine), [Fine, Lost, Missing]);
    assert_eq!(gpus(&machine)[1].info.uuid.as_deref(), Some("b"));
    assert!(machine.forget("B").is_err() && machine.forget("C").is_ok());
    assert_eq!(statuses(&machine), [Fine, Lost]);
}

#[test]
fn a_loss_that_was_saved_is_not_reported_again_and_its_return_is() {
    let mut machine = machine(Saved { lost: ["index 0".into()].into(), ..Saved::default() });
    load(&mut machine, &[""]);
    tell(&mut machine, Report::Failed { index: 0, fault: Fault::Lost });
    assert_eq!(events(&machine), []);
    load(&mut machine, &["a"]);
    assert_eq!(events(&machine), [(EventKind::GpuReturned, None)]);
}

#[test]
fn an_outage_keeps_its_start_while_its_cause_changes() {
    let mut machine = machine(Saved::default());
    let down = |is_installed| Report::DriverDown(LoadError { is_installed, cause: "why".into() });
    wait(&mut machine, 6);
    assert_eq!(machine.driver_state(), DriverState::Unknown);
    wait(&mut machine, 1);
    assert!(matches!(machine.driver_state(), DriverState::Failing { since: Timestamp(0), .. }));
    tell(&mut machine, down(false));
    assert_eq!(machine.driver_state(), DriverState::NotInstalled { since: Timestamp(7000), cause: "why".into() });
    wait(&mut machine, 5);
    tell(&mut machine, down(true));
    assert_eq!(machine.driver_state(), DriverState::Failing { since: Timestamp(7000), cause: "why".into() });
    assert!(snapshot(&machine).is_err());
    load(&mut machine, &["a"]);
    assert_eq!(machine.driver_state(), DriverState::Running);
}
