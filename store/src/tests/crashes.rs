//! Writes that fail, and processes that die.

use super::*;

const IMPORTED: i64 = 30;

/// What a run was told is durable.
#[derive(Debug, Default)]
struct Promised {
    samples: u64,
    import: bool,
}

fn short_retention(options: &mut Options) {
    options.retention_ms = Some(HOUR_MS);
}

/// Creates a store, records across the sealing of hours, imports, expires and closes, as far as the disk allows.
fn run(disk: &MemoryDisk, clock: &Arc<ManualClock>, promised: &mut Promised) -> Result<(), StoreError> {
    let rig = Rig::on(disk.clone(), clock.clone(), short_retention)?;
    for round in 1..=5 {
        rig.store.record(list(clock.now(), 10 * MINUTE_MS, &[(&process(round, "ada"), 1)]));
        rig.store.record(Record::Event(Some(gpu()), Event::new(clock.now(), EventKind::Xid, Severity::Info, "xid")));
        rig.tick(10 * MINUTE_MS, [7; 4]);
        rig.store.set_memo("round", round.to_string());
        rig.store.flush()?;
        promised.samples += 4;
        if round == 2 {
            rig.try_import(
                (0..IMPORTED).map(|n| samples(&gpu(), T0 + n * 10 * MINUTE_MS, HOUR_MS, &[(Metric::Temperature, 50)])),
            )?;
            promised.import = true;
        }
    }
    rig.store.expire()?;
    assert!(rig.samples(UTILIZATION).len() < 20, "nothing has expired");
    rig.store.close()
}

#[test]
fn whichever_operation_fails_the_store_reopens_with_all_that_was_flushed() {
    let whole = MemoryDisk::default();
    run(&whole, &Arc::new(ManualClock::new(T0)), &mut Promised::default()).unwrap();
    for failing in 0..=whole.operations() {
        let (disk, clock, mut promised) = (MemoryDisk::default(), Arc::new(ManualClock::new(T0)), Promised::default());
        disk.fail_after(Some(failing));
        let _ = run(&disk, &clock, &mut promised);
        for left in [disk.synced(), disk.written()] {
            let what = format!("operation {failing}, {promised:?}");
            let rig = Rig::on(left, clock.clone(), short_retention).expect(&what);
            let found = rig.aggregate(UTILIZATION, Window::ALL);
            assert!([promised.samples, promised.samples + 4].contains(&found.samples), "{what}: {found:?}");
            assert_eq!(found.covered_ms, found.samples as i64 * 10 * MINUTE_MS, "{what}");
            let rounds = found.samples as usize / 4;
            assert_eq!(
                (rig.processes(Window::ALL).len(), rig.events(Window::ALL, &[]).len()),
                (rounds, rounds),
                "{what}"
            );
            assert_eq!(rig.store.memo("round"), (rounds > 0).then(|| rounds.to_string()), "{what}");
            let imported = rig.aggregate(Metric::Temperature, Window::ALL).samples;
            assert!(imported == IMPORTED as u64 || imported == 0 && !promised.import, "{what}: {imported}");
            assert_eq!(rig.store.check().unwrap().damaged, Vec::<String>::new(), "{what}");
            rig.store.close().expect(&what);
        }
    }
}

#[test]
fn on_a_full_disk_history_answers_and_recording_resumes_with_nothing_lost() {
    for failing in (0..40).step_by(3) {
        let mut rig = Rig::new();
        rig.tick(MINUTE_MS, [1; 90]);
        rig.store.flush().unwrap();
        let early_reader = rig.reader();
        rig.disk.fail_after(Some(failing));
        for _ in 0..3 {
            rig.tick(MINUTE_MS, [2; 60]);
            let _ = rig.store.flush();
        }
        let why = rig.store.not_ready().unwrap();
        assert!(why.contains("the disk is full") && !rig.store.sources()[0].ok, "{why}");
        assert!(early_reader.samples(&[series(UTILIZATION)], Window::ALL).unwrap()[0].len() >= 90);
        assert_eq!(rig.samples(UTILIZATION).len(), 270);
        assert!(rig.try_import(log(-HOUR_MS, SECOND_MS, [1])).is_err());
        drop(early_reader);

        rig.disk.fail_after(None);
        rig.store.flush().unwrap();
        assert_eq!(rig.store.not_ready(), None);
        rig.crash();
        assert_eq!(rig.samples(UTILIZATION).len(), 270);
    }
}

#[test]
fn the_background_flushes_and_seals_and_recovers_by_itself() {
    let rig = Rig::with(|options| options.flush_interval_ms = 10);
    rig.disk.fail_after(Some(0));
    rig.store.start_background();
    rig.tick(MINUTE_MS, [1; 30]);
    eventually(|| rig.store.not_ready().is_some());
    rig.disk.fail_after(None);
    eventually(|| rig.store.not_ready().is_none());
    rig.tick(MINUTE_MS, [1; 31]);
    eventually(|| rig.store.check().unwrap().samples == 60);
    eventually(|| Rig::on(rig.disk.synced(), rig.clock.clone(), |_| {}).unwrap().samples(UTILIZATION).len() == 61);
}

#[test]
fn a_start_after_a_crash_does_not_scan_the_file_and_a_question_writes_nothing() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    let noise = |n: i64| {
        samples(
            &gpu(),
            T0 - n * 1000,
            1000,
            &[Metric::PcieTx, Metric::PcieRx].map(|metric| (metric, random.i64(0..1 << 30))),
        )
    };
    rig.import((0..150_000).map(noise));
    rig.crash();
    assert!(rig.disk.bytes_read() < rig.store.shared.allocated_bytes() / 10, "{}", rig.disk.bytes_read());
    assert_eq!(rig.aggregate(Metric::PcieTx, Window::ALL).samples, 150_000);
    rig.store.close().unwrap();
    assert_eq!(rig.disk.operations(), 0);
}

#[test]
fn replaying_a_journal_twice_does_no_harm() {
    let rig = Rig::new();
    rig.store.record(list(T0, SECOND_MS, &[(&process(1, "ada"), 1)]));
    rig.tick(SECOND_MS, 0..50);
    rig.store.flush().unwrap();
    let journal = ("gpulore.journal", rig.disk.file("gpulore.journal").unwrap());
    rig.store.close().unwrap();
    assert_eq!(rig.disk.file("gpulore.journal"), None);
    let disk = MemoryDisk::holding([("gpulore.redb", rig.disk.file("gpulore.redb").unwrap()), journal]);
    let mut rig = Rig::on(disk, rig.clock, |_| {}).unwrap();
    for _ in 0..2 {
        assert_eq!((rig.samples(UTILIZATION).len(), rig.samples(Metric::ProcessCount).len()), (50, 1));
        rig.restart();
    }
}

#[test]
fn a_reader_never_misses_an_hour_that_is_sealed_under_it() {
    let rig = Rig::new();
    rig.tick(MINUTE_MS, [1]);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for _ in 0..40 {
                rig.tick(MINUTE_MS, [1; 45]);
                rig.store.flush().unwrap();
            }
        });
        while !writer.is_finished() {
            let at_least = rig.clock.now() - T0;
            let found = rig.aggregate(UTILIZATION, Window::ALL);
            assert!(found.covered_ms >= at_least && found.covered_ms == found.samples as i64 * MINUTE_MS);
        }
    });
}

#[test]
fn a_closed_store_says_so() {
    let rig = Rig::new();
    rig.store.close().unwrap();
    assert!(matches!(rig.store.reader().err(), Some(ReadError::Unavailable(_))));
    assert!(matches!(rig.try_import(log(0, 1000, [1])), Err(StoreError::Closed)));
    assert!(matches!(rig.store.flush(), Err(StoreError::Closed)) && rig.disk.file("gpulore.journal").is_none());
    rig.store.close().unwrap();
}

#[test]
fn what_is_recorded_during_a_seal_is_all_that_stays_in_memory() {
    let rig = Rig::new();
    rig.tick(SECOND_MS, [1; 5]);
    let begun = rig.store.shared.head.lock().begin_seal(|_| true);
    rig.tick(SECOND_MS, [2; 3]);
    rig.store.shared.head.lock().end_seal(begun);
    assert_eq!(rig.samples(UTILIZATION), [5, 6, 7].map(|second| (T0 + second * SECOND_MS, 2.0)));
}

#[test]
fn what_a_full_memory_drops_is_counted_and_leaves_a_gap_event() {
    let rig = Rig::new();
    rig.disk.fail_after(Some(0));
    let dropped = |name: &str| rig.store.figures().into_iter().find(|figure| figure.0 == name).unwrap().1;
    // An hour of one sample takes far more memory than its bytes.
    let gauges: Vec<_> =
        Metric::OF_GPUS.iter().filter(|metric| metric.is_plausible(1)).map(|&metric| (metric, 1)).take(33).collect();
    let mut hours = 0;
    while dropped("dropped_records") < 3.0 {
        rig.store.record(samples(&gpu(), T0 + hours * HOUR_MS, HOUR_MS, &gauges));
        hours += 1;
    }
    assert_eq!(dropped("dropped_samples"), 3.0 * 33.0);
    rig.disk.fail_after(None);
    rig.store.shared.seal(|hour| hour < T0.0 / HOUR_MS + hours / 4).unwrap();
    let [gap] = &rig.events(Window::ALL, &[])[..] else { panic!() };
    assert_eq!((gap.cause(), gap.at), (Some(Cause::StoreFull), T0 + (hours - 3) * HOUR_MS));
}
