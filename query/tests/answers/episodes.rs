//! Findings as a recorder stores them, while the machine changes under it.

use std::sync::Arc;

use gpulore_model::{
    Absence, Access, Clock, Deadline, DriverState, Episode, FindingKind, GpuInfo, GpuKey, GpuStatus, Hints, History,
    Live, LiveGpu, ProcessList, ReadError, Reading, Samples, Sink, Snapshot, Window,
};
use gpulore_query::{Call, Evaluator, Fitness, Recording, Transport};
use parking_lot::Mutex;

use super::*;

/// What a collector would say.
struct Present(Mutex<(DriverState, Vec<LiveGpu>)>);

impl Live for Present {
    fn snapshot(&self) -> Result<Snapshot, ReadError> {
        Ok(Snapshot { gpus: self.0.lock().1.clone(), notes: Vec::new() })
    }

    fn driver(&self) -> DriverState {
        self.0.lock().0.clone()
    }
}

struct Recorder {
    node: node::Loaded,
    present: Arc<Present>,
}

impl Recorder {
    fn after(past: Node) -> Self {
        let mut recorder =
            Self { node: past.load(), present: Arc::new(Present((DriverState::Running, Vec::new()).into())) };
        recorder.node.engine.recording = Recording::Service { interval_ms: 10_000 };
        recorder.node.engine.live = recorder.present.clone();
        recorder.restart();
        recorder
    }

    fn restart(&mut self) {
        let machine = self.node.engine.machine(&Access::default());
        self.node.engine.evaluator = Some(Arc::new(Evaluator::new(machine, self.node.store.clone())));
    }

    fn poll(&self) {
        self.node.engine.evaluator.as_ref().unwrap().poll();
    }

    /// Records GPU 0 for `length_s`. `script` is given the seconds since the start.
    fn record(&self, length_s: i64, script: impl Fn(i64) -> Moment) {
        for _ in 0..length_s / 10 {
            let at = self.node.clock.now();
            let Moment { values, processes } = script((at - START) / 1000);
            let gpu = GpuKey::local("GPU-0");
            let native =
                values.iter().filter_map(|&(metric, value)| Some((metric, metric.to_native(value)?))).collect();
            self.node.store.record(Record::Samples(Samples {
                gpu: gpu.clone(),
                at,
                interval_ms: 10_000,
                values: native,
            }));
            if let Some(processes) = processes.clone() {
                self.node.store.record(Record::Processes(ProcessList { gpu, at, interval_ms: 10_000, processes }));
            }
            self.present.0.lock().1 = vec![LiveGpu {
                host: node::HOST.into(),
                info: GpuInfo { uuid: Some("GPU-0".into()), index: Some(0), ..GpuInfo::default() },
                status: GpuStatus::Ok,
                last_seen: Some(at),
                detail: None,
                reading: Some(Reading { at, values: values.into_iter().collect(), ..Reading::default() }),
                list_absence: processes.is_none().then_some(Absence::Failed),
                processes: processes.ok_or("it failed".into()),
                fault: None,
                unanswered_ms: None,
            }];
            self.node.clock.advance(10_000);
        }
        self.poll();
    }

    fn change(&self, edit: impl FnOnce(&mut LiveGpu)) {
        edit(&mut self.present.0.lock().1[0]);
        self.poll();
    }

    fn stored(&self, kind: FindingKind) -> Vec<Episode> {
        let reader = self.node.store.querier(&Hints::default(), &Deadline::NEVER).unwrap();
        let gpus: Vec<_> = reader.gpus().unwrap().iter().map(|gpu| gpu.id).collect();
        reader.episodes(&gpus, Window::ALL).unwrap().into_iter().filter(|episode| episode.kind == kind).collect()
    }

    /// Whether the one stored episode of `kind` is active.
    #[track_caller]
    fn is_active(&self, kind: FindingKind) -> bool {
        let stored = self.stored(kind);
        assert_eq!(stored.len(), 1, "{stored:?}");
        stored[0].is_active()
    }

    fn fitness(&self, arguments: Value) -> Fitness {
        self.node.engine.fitness(&Call::new(arguments.as_object().unwrap().clone(), Transport::Cli)).unwrap()
    }
}

fn running() -> Recorder {
    let recorder = Recorder::after(one_gpu_for(10 * MINUTE, |_| training()));
    recorder.record(3 * MINUTE, |_| training());
    recorder
}

fn leaking(second: i64) -> Moment {
    job(99.0, 620.0, 20_000.0 + 2.0 * second as f64)
}

#[test]
fn an_episode_keeps_its_id_and_its_start_across_restarts_and_is_stored_with_its_end() {
    let mut recorder = Recorder::after(one_gpu(leaking));
    recorder.record(MINUTE, leaking);
    let first = only_warning(&recorder.node.diagnose(json!({"window": "1m"})), "memory_leak");
    recorder.record(HOUR, leaking);
    recorder.restart();
    recorder.record(MINUTE, leaking);
    let later = only_warning(&recorder.node.diagnose(json!({})), "memory_leak");
    assert_eq!(json!([later["id"], later["since"]]), json!([first["id"], first["since"]]));
    assert_ne!(later["evidence"]["last_memory_mib"], first["evidence"]["last_memory_mib"]);

    recorder.record(2 * MINUTE, |_| free());
    assert!(!recorder.is_active(FindingKind::MemoryLeak));
    assert_eq!(recorder.stored(FindingKind::MemoryLeak)[0].id, first["id"]);
}

#[test]
fn a_leak_ends_when_memory_stands_still_and_not_when_it_grows_unevenly() {
    let recorder = Recorder::after(one_gpu(leaking));
    recorder.record(MINUTE, leaking);
    recorder.record(15 * MINUTE, |t| leaking(t + 9000));
    assert!(recorder.is_active(FindingKind::MemoryLeak));
    let last = leaking(2 * HOUR + 16 * MINUTE + 9000);
    recorder.record(80 * MINUTE, |_| last.clone());
    assert!(!recorder.is_active(FindingKind::MemoryLeak));
    assert!(!recorder.stored(FindingKind::MemoryLeak)[0].summary.contains("runs out"));
}

#[test]
fn a_failed_read_ends_nothing() {
    let sick = idle().with(EccUncorrected, 1.0).with(ThrottleReasons, 64.0);
    let recorder = Recorder::after(one_gpu(|_| sick.clone()));
    recorder.record(MINUTE, |_| sick.clone());
    recorder.record(HOUR, |_| Moment::default().with(Temperature, 80.0));
    for kind in [FindingKind::IdleHolder, FindingKind::Ecc, FindingKind::ThermalThrottle] {
        assert!(recorder.is_active(kind), "{kind:?}");
    }
    recorder.record(2 * MINUTE, |_| free().with(EccUncorrected, 0.0).with(ThrottleReasons, 1.0));
    for kind in [FindingKind::IdleHolder, FindingKind::Ecc, FindingKind::ThermalThrottle] {
        assert!(!recorder.is_active(kind), "{kind:?}");
    }
}

#[test]
fn a_call_that_does_not_return_makes_a_node_unfit_at_once_and_a_finding_after_30_seconds() {
    let recorder = running();
    assert_eq!(recorder.fitness(json!({})).reasons, [""; 0]);
    let hang = |ms| {
        move |gpu: &mut LiveGpu| {
            (gpu.status, gpu.reading, gpu.unanswered_ms) = (GpuStatus::Stale, None, Some(ms));
        }
    };
    recorder.change(hang(29_000));
    assert_eq!(recorder.fitness(json!({})).reasons, ["GPU 0 is stale"]);
    assert_eq!(recorder.stored(FindingKind::GpuUnresponsive), []);
    recorder.change(hang(31_000));
    assert_eq!(recorder.fitness(json!({})).reasons, ["GPU 0: gpu_unresponsive (reboot)"]);

    // As after a restart of the recorder, whose own call has not been under way for long.
    recorder.change(hang(1000));
    assert!(recorder.is_active(FindingKind::GpuUnresponsive));
    recorder.record(10, |_| training());
    assert!(!recorder.is_active(FindingKind::GpuUnresponsive) && recorder.fitness(json!({})).healthy);
}

#[test]
fn an_error_that_asks_for_a_reset_stands_until_the_call_works() {
    let recorder = running();
    let failing = |why| move |gpu: &mut LiveGpu| _ = gpu.reading.as_mut().unwrap().absences.insert(EccUncorrected, why);
    recorder.change(failing(Absence::ResetRequired));
    recorder.change(failing(Absence::NoPermission));
    assert_eq!(recorder.fitness(json!({})).reasons, ["GPU 0: reset_required (reset_gpu)"]);
    recorder.record(10, |_| training().with(EccUncorrected, 0.0));
    assert!(!recorder.is_active(FindingKind::ResetRequired));
}

#[test]
fn a_driver_is_missed_only_where_there_should_be_one() {
    let mut log = Node { host: Some("lab"), ..Node::new(HOUR, 30) };
    log.gpu(0, "H100", |_| training());
    let (since, cause) = (START, String::from("its versions do not match"));
    let failing = DriverState::Failing { since, cause: cause.clone() };
    let not_installed = DriverState::NotInstalled { since, cause };
    for (past, driver, is_missed) in [
        (Node::new(HOUR, 30), &failing, true),
        (Node::new(HOUR, 30), &not_installed, false),
        (one_gpu_for(HOUR, |_| free()), &not_installed, true),
        (log, &failing, false),
    ] {
        let recorder = Recorder::after(past);
        recorder.present.0.lock().0 = driver.clone();
        let answer = recorder.node.diagnose(json!({"window": "1s"}));
        assert_eq!(answer["findings"][0]["kind"] == "driver_unavailable", is_missed, "{answer}");
        let fitness = recorder.fitness(json!({}));
        assert!(fitness.reasons.len() == 1 && fitness.reasons[0].contains("do not match"), "{fitness:?}");
        if is_missed {
            assert_eq!(recorder.stored(FindingKind::DriverUnavailable)[0].id, answer["findings"][0]["id"]);
            recorder.present.0.lock().0 = DriverState::Running;
            recorder.poll();
            assert!(!recorder.is_active(FindingKind::DriverUnavailable));
        }
    }
}

#[test]
fn a_warning_makes_a_node_unfit_if_it_needs_a_reset_or_the_check_is_strict() {
    let verdicts = |moment: Moment| {
        let recorder = Recorder::after(one_gpu(|_| moment.clone()));
        recorder.record(3 * MINUTE, |_| moment.clone());
        [json!({}), json!({"strict": true})].map(|arguments| recorder.fitness(arguments).healthy)
    };
    assert_eq!(verdicts(idle()), [true, true]);
    assert_eq!(verdicts(training().with(ThrottleReasons, 64.0)), [true, false]);
    assert_eq!(verdicts(training().with(RemapPending, 1.0)), [false, false]);
    assert_eq!(running().fitness(json!({"expect_gpus": 8})).reasons, ["1 of the 8 expected GPUs answer"]);
}

#[test]
fn a_stored_finding_names_no_process_to_whom_they_are_hidden() {
    let mut recorder = Recorder::after(one_gpu(|_| idle()).event(Some(0), xid(HOUR, 48, "")));
    recorder.record(MINUTE, |_| idle());
    assert!(recorder.stored(FindingKind::Xid)[0].process.is_some());
    recorder.node.engine.evaluator = None;
    recorder.node.engine.policy.access.hide_processes = true;
    let answer = recorder.node.diagnose(json!({}));
    assert!(warnings(&answer).len() == 2 && !answer.to_string().contains("python"), "{answer}");
}

#[test]
fn an_end_is_stored_however_long_ago_it_was() {
    let hot = training().with(ThrottleReasons, 64.0);
    let mut recorder = Recorder::after(one_gpu(|_| hot.clone()));
    recorder.record(MINUTE, |_| hot.clone());
    recorder.node.clock.advance(72 * HOUR * 1000);
    recorder.restart();
    recorder.record(MINUTE, |_| training().with(ThrottleReasons, 0.0));
    assert!(!recorder.is_active(FindingKind::ThermalThrottle));
}

#[test]
fn a_gpu_on_which_no_check_can_run_is_unfit() {
    let recorder = running();
    recorder.change(|gpu| {
        let reading = gpu.reading.as_mut().unwrap();
        reading.absences.insert(EccUncorrected, Absence::Failed);
        reading.unavailable.insert(EccUncorrected, "error 999".into());
    });
    assert_eq!(recorder.fitness(json!({})).reasons, ["GPU 0 cannot be checked: error 999"]);
    recorder.change(|gpu| _ = gpu.reading.as_mut().unwrap().values.insert(ThrottleReasons, 0.0));
    assert!(recorder.fitness(json!({})).healthy);
}
