//! The machine's own series, the accounts of jobs, and a question's deadline.

use std::collections::BTreeMap;

use super::*;

fn querier(rig: &Rig) -> Box<dyn Querier + '_> {
    rig.store.querier(&Hints::default(), &Deadline::NEVER).unwrap()
}

#[test]
fn the_machine_has_series_of_its_own_and_is_no_gpu() {
    let mut rig = Rig::new();
    let metric = Metric::OF_HOSTS[0];
    let sample = |at, value| Record::Host(HostSamples { at, interval_ms: SECOND_MS, values: vec![(metric, value)] });
    rig.import([sample(T0 - SECOND_MS, 1)]);
    rig.store.record(sample(T0, 2));
    rig.tick(SECOND_MS, [1]);
    rig.store.flush().unwrap();
    for stop in [Rig::crash, Rig::restart] {
        stop(&mut rig);
        let hosts = [HOST, "another"].map(|name| Subject::Host(name.into()));
        let found = querier(&rig).samples(&SeriesRef::all(hosts.clone(), &[metric]), Window::ALL).unwrap();
        assert_eq!(found, [vec![(T0 - SECOND_MS, metric.to_unit(1.0)), (T0, metric.to_unit(2.0))], vec![]]);
        let readings = querier(&rig).readings_at(&hosts, &[metric], T0).unwrap();
        assert_eq!((readings[0].as_ref().unwrap().values.len(), &readings[1], rig.gpus().len()), (1, &None, 1));
    }
}

#[test]
fn any_window_has_the_latest_form_of_the_accounts_that_touch_it() {
    let mut rig = Rig::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut latest = BTreeMap::new();
    for round in 0..200 {
        let number = random.i64(0..30);
        let mut account =
            JobAccount::new(JobKey::new(JobKind::Run, "bs64", number.to_string()), T0 + number * 3 * HOUR_MS);
        account.until = account.since + random.choice([0, HOUR_MS, 2 * HOUR_MS, 2 * DAY_MS]).unwrap();
        let ends = [None, Some(JobEnd::Gone), Some(JobEnd::Exited { code: 0 }), Some(JobEnd::Killed { signal: 9 })];
        account.end = random.choice(ends).unwrap();
        account.tree.cpu_ms = Some(round);
        account.given_gpus = vec![UUID.into()];
        rig.store.record(Record::Job(account.clone()));
        latest.insert(number, account);
        if random.u8(..15) == 0 {
            rig.store.flush().unwrap();
            random.choice([Rig::crash, Rig::restart]).unwrap()(&mut rig);
        }
        let start = random.i64(0..120) * HOUR_MS;
        let asked = window(start, start + random.choice([1, DAY_MS]).unwrap());
        let mut found = querier(&rig).job_accounts(asked).unwrap();
        found.sort_by_key(|account| account.since);
        let expected = latest.values().filter(|own| own.since < asked.end && own.until >= asked.start);
        assert_eq!(found, expected.cloned().collect::<Vec<_>>());
    }
    let mut copy = Vec::new();
    rig.store.backup(&mut copy).unwrap();
    let restored = Rig::on(MemoryDisk::holding([("gpulore.redb", copy)]), rig.clock, |_| {}).unwrap();
    for (days, left) in [(399, latest.len()), (2, 0)] {
        restored.clock.advance(days * DAY_MS);
        restored.store.expire().unwrap();
        assert_eq!(querier(&restored).job_accounts(Window::ALL).unwrap().len(), left);
    }
}

#[test]
fn allocations_and_their_watches_survive_a_crash_and_are_no_accounts() {
    let mut rig = Rig::new();
    let mut allocation = Allocation::new(JobKey::new(JobKind::Slurm, "7", ""), vec![UUID.into()], T0);
    allocation.mig_uuids = vec!["MIG-1".into()];
    allocation.user = Some("ada".into());
    allocation.account = Some("physics".into());
    let account = JobAccount::new(allocation.job.clone(), T0);
    rig.store.record(Record::Job(account.clone()));
    for (until, has_ended) in [(T0 + 1, false), (T0 + 2 * DAY_MS, true)] {
        allocation.until = until;
        allocation.has_ended = has_ended;
        let watch = AllocationWatch::new(vec![UUID.into()], T0, until);
        rig.store.record(Record::Allocation(allocation.clone()));
        rig.store.record(Record::AllocationWatch(watch.clone()));
        rig.store.flush().unwrap();
        for stop in [Rig::crash, Rig::restart] {
            stop(&mut rig);
            let found = querier(&rig).allocations(Window::new(until - 1, until)).unwrap();
            assert_eq!(found, Allocations { items: vec![allocation.clone()], watches: vec![watch.clone()] });
            assert_eq!(querier(&rig).job_accounts(Window::ALL).unwrap(), std::slice::from_ref(&account));
        }
    }
    assert_eq!(querier(&rig).allocations(window(3 * DAY_MS, 4 * DAY_MS)).unwrap().of_gpu(UUID), None);
}

#[test]
fn a_read_stops_once_its_caller_has_gone() {
    let rig = Rig::new();
    rig.store.record(list(T0, SECOND_MS, &[(&process(1, "ada"), 1)]));
    let caller = Caller::default();
    let querier = rig.store.querier(&Hints::default(), &caller.deadline()).unwrap();
    drop(caller);
    let cancelled = Some(ReadError::Interrupted(Interrupted::Cancelled));
    assert_eq!(querier.processes(&process_query(Window::ALL)).err(), cancelled);
    assert_eq!(querier.samples(&[SeriesRef::of_gpu(GpuId(0), UTILIZATION)], Window::ALL).err(), cancelled);
    assert_eq!(querier.caveats(), []);
}
