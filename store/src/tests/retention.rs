use super::*;
use crate::file::rows::Table;

fn noisy_hours(hours: std::ops::Range<i64>) -> impl Iterator<Item = Record> {
    let mut random = fastrand::Rng::with_seed(1);
    let ticks = hours.start * 720..hours.end * 720;
    let metrics = [Metric::PcieTx, Metric::PcieRx];
    ticks.map(move |n| {
        samples(&gpu(), T0 + n * 5000, 5000, &metrics.map(|metric| (metric, random.i64(1 << 29..33 << 24))))
    })
}

#[test]
fn past_raw_retention_summaries_events_and_process_records_still_answer() {
    let (rig, job) = (Rig::new(), process(7, "ada"));
    rig.store.record(Record::Event(Some(gpu()), Event::new(T0, EventKind::Xid, Severity::Info, "xid")));
    for minute in 0..180 {
        rig.store.record(list(rig.clock.now(), MINUTE_MS, &[(&job, 1000 + minute as u32)]));
        rig.tick(MINUTE_MS, [minute % 100]);
    }
    rig.store.flush().unwrap();
    let (cut, widened) = (window(10 * MINUTE_MS, 110 * MINUTE_MS), window(0, 2 * HOUR_MS));
    let exact = rig.aggregate(UTILIZATION, widened);
    let (usage, records) = (rig.reader().usage(&[GpuId(0)], widened, Grouping::User), rig.processes(widened));
    let hourly = Steps { window: widened, step_ms: HOUR_MS };
    let steps = rig.reader().steps(&[series(UTILIZATION)], hourly);

    rig.clock.advance(30 * DAY_MS - 2 * HOUR_MS);
    rig.store.expire().unwrap();
    assert_eq!(rig.samples(UTILIZATION).len(), 180);
    rig.clock.advance(4 * HOUR_MS);
    rig.store.expire().unwrap();
    let reader = rig.reader();
    assert_eq!(rig.samples(UTILIZATION), []);
    assert_eq!(reader.readings_at(&[GpuId(0)], T0 + HOUR_MS).unwrap(), [None]);
    assert_eq!(reader.processes_at(&[(GpuId(0), T0 + HOUR_MS)]).unwrap(), [None]);
    assert_eq!(
        rig.aggregate(UTILIZATION, cut),
        Aggregate { widened: true, approximate: true, resolution_ms: HOUR_MS, ..exact }
    );
    assert_eq!(reader.steps(&[series(UTILIZATION)], hourly), steps);
    assert_eq!(reader.usage(&[GpuId(0)], widened, Grouping::User), usage);
    assert_eq!(reader.processes(&process_query(widened)).unwrap().items, records);
    let memory = reader.process_steps(&[(records[0].id, hourly)]).unwrap().remove(0);
    assert_eq!(memory.iter().map(|step| step.unwrap().max).collect::<Vec<_>>(), [1059.0, 1119.0]);
    assert_eq!((rig.events(Window::ALL, &[]).len(), reader.caveats()), (1, vec![]));
    let mut import = rig.store.import().unwrap();
    import.add(log(0, MINUTE_MS, [5]).remove(0)).unwrap();
    assert_eq!(import.publish_with_report().unwrap(), crate::ImportReport { added: 0, expired: 1 });

    rig.clock.advance(371 * DAY_MS);
    rig.store.expire().unwrap();
    let tables = rig.store.shared.main.read().unwrap();
    let is_empty = |table| tables.rows().all(table).next().is_none();
    assert_eq!(
        Table::ALL.into_iter().filter(|&table| !is_empty(table)).collect::<Vec<_>>(),
        [Table::Meta, Table::Gpus, Table::Spares]
    );
}

#[test]
fn imported_history_ages_from_its_import_and_time_switched_off_counts_once_the_clock_has_held_for_a_day() {
    let mut rig = Rig::new();
    rig.import(log(-1000 * DAY_MS, SECOND_MS, [1, 2]));
    for (days, samples_left) in [(27, 2), (2, 0)] {
        rig.store.close().unwrap();
        // A new boot, so only the wall clock has moved.
        rig = Rig::on(rig.disk.clone(), Arc::new(ManualClock::new(rig.clock.now() + days * DAY_MS)), |_| {}).unwrap();
        rig.store.expire().unwrap();
        assert_eq!(rig.samples(UTILIZATION).len(), 2);
        rig.clock.advance(DAY_MS + HOUR_MS);
        rig.store.set_memo("saved", days.to_string());
        rig.store.expire().unwrap();
        assert_eq!(
            (rig.samples(UTILIZATION).len(), rig.aggregate(UTILIZATION, Window::ALL).samples),
            (samples_left, 2)
        );
    }
}

#[test]
fn settings_are_saved_and_only_an_explicit_one_changes_them() {
    let mut rig = Rig::with(|options| options.retention_ms = Some(2 * DAY_MS));
    rig.store.close().unwrap();
    rig = Rig::on(rig.disk.clone(), rig.clock.clone(), |options| options.max_bytes = Some(5 << 20)).unwrap();
    rig.crash();
    assert_eq!(
        rig.store.sources(),
        [SourceHealth::new("store", true, "keeps samples for 2d and summaries for 400d, within 5 MiB")]
    );
}

#[test]
fn the_hour_that_is_being_recorded_never_expires() {
    let mut rig = Rig::with(|options| options.retention_ms = Some(SECOND_MS));
    rig.tick(SECOND_MS, [1]);
    rig.restart();
    rig.clock.advance(MINUTE_MS);
    rig.store.expire().unwrap();
    rig.tick(SECOND_MS, [2]);
    assert_eq!(rig.samples(UTILIZATION).len(), 2);
}

/// The allocated bytes after each of `days` days of recording, sealed every four hours.
fn sizes_by_day(rig: &Rig, days: i64) -> Vec<u64> {
    let day = |day| {
        for hour in (day * 24..(day + 1) * 24).step_by(4) {
            noisy_hours(hour..hour + 4).for_each(|record| rig.store.record(record));
            rig.clock.advance(4 * HOUR_MS);
            rig.store.flush().unwrap();
            rig.store.expire().unwrap();
        }
        rig.store.shared.allocated_bytes()
    };
    (0..days).map(day).collect()
}

#[test]
fn the_size_levels_off_at_full_retention() {
    let rig =
        Rig::with(|options| (options.retention_ms, options.summary_retention_ms) = (Some(DAY_MS), Some(2 * DAY_MS)));
    let sizes = sizes_by_day(&rig, 14);
    assert!(sizes[13] <= sizes[..6].iter().max().unwrap() * 11 / 10, "{sizes:?}");
    assert_eq!(rig.store.check().unwrap().damaged, Vec::<String>::new());
}

#[test]
fn the_cap_holds_and_the_oldest_samples_go_first() {
    const CAP: u64 = 1 << 20;
    let rig = Rig::with(|options| options.max_bytes = Some(CAP));
    let sizes = sizes_by_day(&rig, 12);
    assert!(sizes.iter().all(|&size| size <= CAP) && sizes[11] > CAP / 2, "{sizes:?}");
    let left = rig.samples(Metric::PcieTx);
    assert!(left[0].0 > T0 + DAY_MS && left[0].0 < T0 + 10 * DAY_MS, "{}", left[0].0);
    assert_eq!(left.len() as i64, (T0 + 12 * DAY_MS - left[0].0) / 5000);
    assert_eq!(rig.aggregate(Metric::PcieTx, Window::ALL).samples, 12 * 24 * 720);
}

#[test]
fn a_lowered_cap_shrinks_the_file() {
    let rig = Rig::new();
    rig.import(noisy_hours(-240..0));
    rig.store.close().unwrap();
    let cap = rig.store.shared.allocated_bytes() / 2;
    let mut rig = Rig::on(rig.disk, rig.clock, |options| options.max_bytes = Some(cap)).unwrap();
    rig.store.start_background();
    eventually(|| rig.store.shared.allocated_bytes() <= cap);
    rig.restart();
    assert_eq!(rig.samples(Metric::PcieTx).last().unwrap().0, T0 - 5000);
    assert_eq!(rig.aggregate(Metric::PcieTx, Window::ALL).samples, 240 * 720);
}

#[test]
fn only_a_recorder_can_lower_a_limit_and_a_question_changes_none() {
    let mut rig = Rig::new();
    for (mode, days, expected) in [
        (Mode::Read, 50, 30),
        (Mode::Append, 50, 30),
        (Mode::Amend, 1, 30),
        (Mode::Amend, 40, 40),
        (Mode::Record, 2, 2),
    ] {
        rig.store.close().unwrap();
        let set = |options: &mut Options| (options.mode, options.retention_ms) = (mode, Some(days * DAY_MS));
        rig = Rig::on(rig.disk, rig.clock, set).unwrap();
        rig.restart();
        assert!(rig.store.sources()[0].detail.starts_with(&format!("keeps samples for {expected}d")), "{mode:?}");
    }
}

#[test]
fn an_import_that_does_not_fit_is_refused_with_the_size_that_it_needs() {
    const CAP: u64 = 1 << 20;
    let mut rig = Rig::with(|options| options.max_bytes = Some(CAP));
    sizes_by_day(&rig, 1);
    let recorded = rig.samples(Metric::PcieTx);
    let refusal = rig.try_import(noisy_hours(-240..0)).unwrap_err().to_string();
    assert!(rig.samples(Metric::PcieTx) == recorded && rig.store.shared.allocated_bytes() <= CAP);

    let mib: u64 = refusal.split("--max-size ").nth(1).unwrap().split("MiB").next().unwrap().parse().unwrap();
    rig.store.close().unwrap();
    rig = Rig::on(rig.disk, rig.clock, |options| options.max_bytes = Some(mib << 20)).unwrap();
    rig.import(noisy_hours(-240..0));
    assert_eq!(rig.samples(Metric::PcieTx).len(), 264 * 720);
}

#[test]
fn under_the_cap_imported_samples_go_before_older_recorded_ones() {
    let rig = Rig::with(|options| options.max_bytes = Some(1 << 20));
    rig.tick(MINUTE_MS, [1; 60]);
    rig.store.flush().unwrap();
    rig.clock.advance(HOUR_MS);
    rig.import(noisy_hours(-72..0));
    let imported = |rig: &Rig| rig.samples(Metric::PcieTx).iter().filter(|(at, _)| *at < T0).count();
    for hour in (2..).step_by(4).take_while(|_| imported(&rig) > 36 * 720) {
        noisy_hours(hour..hour + 4).for_each(|record| rig.store.record(record));
        rig.clock.advance(4 * HOUR_MS);
        rig.store.flush().unwrap();
        rig.store.expire().unwrap();
    }
    assert_eq!(rig.samples(UTILIZATION).len(), 60);
    assert!(rig.store.sources()[0].detail.contains("go sooner"));
}
