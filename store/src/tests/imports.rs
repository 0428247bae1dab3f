use super::*;

fn values(rig: &Rig) -> Vec<i64> {
    rig.samples(UTILIZATION).into_iter().map(|(_, value)| value as i64).collect()
}

#[test]
fn importing_twice_changes_nothing() {
    let rig = Rig::new();
    let mut records = log(HOUR_MS - 5000, SECOND_MS, 0..10);
    records.push(list(T0, SECOND_MS, &[(&process(1, "ada"), 5)]));
    records.push(Record::Event(Some(gpu()), Event::new(T0, EventKind::Xid, Severity::Info, "xid")));
    assert_eq!([rig.import(records.clone()), rig.import(records)], [11, 0]);
    assert_eq!((values(&rig).len(), rig.processes(Window::ALL).len(), rig.events(Window::ALL, &[]).len()), (10, 1, 1));
}

#[test]
fn an_import_fills_gaps_and_never_thickens_what_is_there() {
    let mut rig = Rig::new();
    rig.import(log(HOUR_MS - 2000, SECOND_MS, [1, 1, 1]));
    rig.advance_to(T0 + HOUR_MS + 4000);
    rig.tick(SECOND_MS, [3, 3]);
    assert_eq!(rig.import(log(HOUR_MS - 3500, SECOND_MS, [2; 10])), 7);
    for _ in 0..2 {
        assert_eq!(values(&rig), [2, 2, 1, 1, 1, 2, 2, 2, 2, 3, 3, 2]);
        rig.crash();
    }
}

#[test]
fn a_dropped_import_stores_nothing() {
    let rig = Rig::new();
    let mut import = rig.store.import().unwrap();
    log(0, SECOND_MS, 0..50).into_iter().for_each(|record| import.add(record).unwrap());
    assert_eq!(rig.gpus(), []);
    drop(import);
    assert_eq!((rig.gpus(), values(&rig)), (vec![], vec![]));
}

#[test]
fn a_record_out_of_bounds_is_refused_with_its_cause() {
    let rig = Rig::new();
    let long = "x".repeat(129);
    let one = |at, interval_ms, value| vec![samples(&gpu(), at, interval_ms, &[(UTILIZATION, value)])];
    for (records, cause) in [
        (one(Timestamp(i64::MAX), 1000, 1), "years"),
        (one(Timestamp(-1), 1000, 1), "years"),
        (one(T0, 0, 1), "interval"),
        (one(T0, i64::MAX, 1), "interval"),
        (one(T0, 1000, 101), "plausible gpu_utilization_percent"),
        (vec![Record::Absent(GpuKey::local(&long))], "128 characters"),
        (vec![list(T0, 1000, &[(&process(1, &long), 1)])], "128 characters"),
        (vec![Record::Event(None, Event::new(T0, EventKind::Gap, Severity::Info, long.repeat(40)))], "message"),
        ((0..5000).map(|n| Record::Absent(GpuKey::local(&n.to_string()))).collect(), "4096 GPUs"),
    ] {
        let refusal = rig.try_import(log(0, 1000, [1]).into_iter().chain(records)).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(rig.gpus(), []);
}

#[test]
fn junk_that_is_recorded_is_dropped_and_counted() {
    let rig = Rig::new();
    rig.tick(SECOND_MS, [40, 4_294_967_295, 42]);
    rig.store.record(samples(&gpu(), Timestamp(i64::MIN), SECOND_MS, &[(UTILIZATION, 1)]));
    assert_eq!(values(&rig), [40, 42]);
    assert!(rig.store.figures().contains(&("rejected_samples", 2.0)));
}

#[test]
fn records_in_any_order_survive_being_staged_on_disk() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    let gauges: Vec<_> =
        Metric::OF_GPUS.iter().filter(|metric| metric.is_plausible(1)).map(|&metric| (metric, 1)).take(40).collect();
    let mut records: Vec<_> =
        (0..600).map(|n| samples(&gpu(), T0 + n * 20 * MINUTE_MS, 20 * MINUTE_MS, &gauges)).collect();
    records.extend(records.clone());
    random.shuffle(&mut records);
    let mut import = rig.store.import().unwrap().with_buffer_bytes(1 << 16);
    records.into_iter().for_each(|record| import.add(record).unwrap());
    assert_eq!(import.publish().unwrap(), 600 * 40);
    assert_eq!(rig.aggregate(UTILIZATION, Window::ALL).covered_ms, 200 * HOUR_MS);
}

#[test]
fn a_backup_has_the_open_hour_and_is_a_store_of_its_own() {
    let rig = Rig::new();
    rig.tick(MINUTE_MS, 0..90);
    rig.store.flush().unwrap();
    rig.tick(MINUTE_MS, [99]);
    rig.store.set_memo("cursor", "7".into());
    let mut copy = Vec::new();
    assert_eq!(rig.store.backup(&mut copy).unwrap(), copy.len() as u64);
    let expected = values(&rig);
    rig.tick(MINUTE_MS, [100]);
    rig.store.flush().unwrap();

    let stray_journal = ("gpulore.journal", rig.disk.file("gpulore.journal").unwrap());
    let restored = Rig::on(MemoryDisk::holding([("gpulore.redb", copy), stray_journal]), rig.clock, |_| {}).unwrap();
    assert_eq!((values(&restored), restored.store.memo("cursor")), (expected, Some("7".into())));
    let report = restored.store.check().unwrap();
    assert_eq!((report.chunks, report.samples, report.damaged), (2, 91, vec![]));
}
