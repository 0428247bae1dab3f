use super::*;

fn throttle(at: i64, ended_at: Option<i64>) -> Record {
    let event = Event::new(T0 + at, EventKind::Throttle, Severity::Info, "hot").because("thermal");
    Record::Event(Some(gpu()), Event { ended_at: ended_at.map(|end| T0 + end), ..event })
}

fn ends(rig: &Rig, window: Window) -> Vec<Option<i64>> {
    rig.events(window, &[]).iter().map(|event| event.ended_at.map(|end| end - T0)).collect()
}

#[test]
fn an_episode_is_one_event_that_every_window_it_reaches_into_finds() {
    let mut rig = Rig::new();
    rig.store.record(throttle(0, None));
    rig.tick(HOUR_MS, [1; 24 * 9]);
    rig.store.flush().unwrap();
    assert_eq!(ends(&rig, window(8 * DAY_MS, 9 * DAY_MS)), [None]);
    rig.store.record(throttle(0, Some(9 * DAY_MS)));
    rig.store.record(throttle(10 * DAY_MS, Some(10 * DAY_MS + MINUTE_MS)));
    for _ in 0..2 {
        assert_eq!(ends(&rig, Window::ALL), [Some(10 * DAY_MS + MINUTE_MS), Some(9 * DAY_MS)]);
        assert_eq!(ends(&rig, window(9 * DAY_MS - 1, 10 * DAY_MS)), [Some(9 * DAY_MS)]);
        assert_eq!(ends(&rig, window(9 * DAY_MS, 10 * DAY_MS)), []);
        assert_eq!(ends(&rig, window(10 * DAY_MS + 1, 11 * DAY_MS)).len(), 1);
        rig.restart();
    }
}

#[test]
fn an_episode_ends_at_the_last_sample_when_recording_stops() {
    for stop in [Rig::restart, Rig::crash] {
        let mut rig = Rig::new();
        rig.store.record(throttle(0, None));
        rig.tick(HOUR_MS, [1; 3]);
        rig.store.flush().unwrap();
        stop(&mut rig);
        assert_eq!(ends(&rig, Window::ALL), [Some(2 * HOUR_MS)]);
    }
}

#[test]
fn a_page_has_the_newest_matches_and_counts_them_all() {
    let mut rig = Rig::new();
    let foreign = GpuKey { host: Some("lab".into()), id: "0".into() };
    for n in 0..3000 {
        let severity = if n % 2 == 0 { Severity::Warning } else { Severity::Info };
        rig.store.record(Record::Event(Some(gpu()), Event::new(T0 + n, EventKind::Xid, severity, "xid")));
        if n == 2000 {
            rig.restart();
        }
    }
    rig.store.record(Record::Event(None, Event::new(T0 + 5000, EventKind::Reboot, Severity::Warning, "reboot")));
    rig.import([samples(&foreign, T0, 1000, &[(UTILIZATION, 1)])]);
    let ask = |gpu| {
        let query = EventQuery {
            gpus: vec![GpuId(gpu)],
            window: Window::ALL,
            kinds: vec![],
            min_severity: Severity::Warning,
            limit: 2,
        };
        let page = rig.reader().events(&query).unwrap();
        (page.total, page.items.into_iter().map(|(gpu, event)| (gpu, event.at - T0)).collect::<Vec<_>>())
    };
    assert_eq!(ask(0), (1501, vec![(None, 5000), (Some(GpuId(0)), 2998)]));
    assert_eq!(ask(1), (0, vec![]));
}

#[test]
fn a_warning_is_flushed_without_waiting_for_the_interval() {
    let rig = Rig::with(|options| options.flush_interval_ms = DAY_MS);
    rig.store.start_background();
    rig.tick(SECOND_MS, [42]);
    rig.store
        .record(Record::Event(Some(gpu()), Event::new(T0, EventKind::Xid, Severity::Critical, "fell off the bus")));
    eventually(|| Rig::on(rig.disk.synced(), rig.clock.clone(), |_| {}).unwrap().samples(UTILIZATION) == [(T0, 42.0)]);
}

#[test]
fn an_event_that_is_recorded_again_takes_its_new_severity_and_action() {
    let mut rig = Rig::new();
    for (severity, action) in [(Severity::Info, Action::Watch), (Severity::Critical, Action::ResetGpu)] {
        let event = Event::new(T0, EventKind::Xid, severity, "xid");
        let event = Event { action: Some(action), pci_bus_id: Some("0000:1b:00".into()), ..event };
        rig.store.record(Record::Event(Some(gpu()), event.clone()));
        rig.store.flush().unwrap();
        for stop in [Rig::crash, Rig::restart] {
            stop(&mut rig);
            assert_eq!(rig.events(Window::ALL, &[]), std::slice::from_ref(&event));
        }
    }
}

#[test]
fn kinds_and_severities_keep_the_numbers_that_they_are_stored_under() {
    use EventKind::*;
    let kinds =
        [Xid, Throttle, Ecc, RowRemap, Link, GpuLost, GpuReturned, MigChanged, DriverChanged, Reboot, ClockStep, Gap];
    assert!((0..).zip(kinds).all(|(number, kind)| kind as u8 == number));
    assert_eq!([Severity::Info, Severity::Warning, Severity::Critical].map(|severity| severity as u8), [0, 1, 2]);
}
