//! Process records and usage.

use std::collections::{BTreeMap, HashMap, HashSet};

use gpulore_model::time::stands_for_ms;

use super::*;

/// Everything read at one time, and how long it stands for.
struct Tick {
    at: Timestamp,
    stands: i64,
    utilization: i64,
    watts: i64,
    list: Vec<ProcessSample>,
}

fn scenario(seed: u64) -> (Rig, fastrand::Rng, Vec<(Timestamp, i64)>, Vec<Tick>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (times, mut rig) = (irregular_times(&mut random, 2500), Rig::new());
    let (mut ticks, mut records, mut living) = (Vec::new(), Vec::new(), Vec::<Arc<Process>>::new());
    for (n, &(at, interval_ms)) in times.iter().enumerate() {
        living.retain(|process| random.u16(..if process.pid % 2 == 0 { 900 } else { 30 }) > 0);
        if random.u8(..100) == 0 {
            let kind = if random.u8(..5) == 0 { ProcessKind::Graphics } else { ProcessKind::Compute };
            let user = random.choice(["ada", "bob", "eve"]).unwrap();
            living.push(Arc::new(Process {
                incarnation: n as u64,
                kind,
                ..Process::clone(&process(random.u32(1..9), user))
            }));
        }
        let row = |process: &Arc<Process>| ProcessSample {
            process: process.clone(),
            memory_mib: (random.u8(..30) > 0).then(|| random.u32(..80_000)),
            sm_percent: (process.pid > 4).then(|| random.u8(..3) * 40),
        };
        let list: Vec<_> = living.iter().map(row).collect();
        let (utilization, watts) = (random.i64(0..=100), random.i64(60..700));
        let values = [(UTILIZATION, utilization), (Metric::PowerDraw, watts * 1000)];
        records.push((at, samples(&gpu(), at, interval_ms, &values)));
        records.push((at, Record::Processes(ProcessList { gpu: gpu(), at, interval_ms, processes: list.clone() })));
        let stands = stands_for_ms(at, times.get(n + 1).map(|next| next.0), interval_ms);
        ticks.push(Tick { at, stands, utilization, watts, list });
    }
    deliver(&mut rig, &mut random, &records);
    (rig, random, times, ticks)
}

#[test]
fn process_records_and_their_steps_agree_with_brute_force() {
    for seed in 0..4 {
        let (rig, mut random, times, ticks) = scenario(seed);
        let mut lives = BTreeMap::<u64, Vec<(&Tick, Option<f64>)>>::new();
        for (tick, row) in ticks.iter().flat_map(|tick| tick.list.iter().map(move |row| (tick, row))) {
            lives.entry(row.process.incarnation).or_default().push((tick, row.memory_mib.map(f64::from)));
        }
        for window in std::iter::repeat_with(|| some_window(&mut random, &times)).take(12) {
            let (reader, what) = (rig.reader(), format!("seed {seed}, {window:?}"));
            let page = reader.processes(&process_query(window)).unwrap();
            assert_eq!(
                page.total,
                lives.values().filter(|life| life.iter().any(|row| window.contains(row.0.at))).count(),
                "{what}"
            );
            assert!(page.items.is_sorted_by(|a, b| a.peak_memory_mib >= b.peak_memory_mib), "{what}");
            let few = reader.processes(&ProcessQuery { limit: 2, ..process_query(window) }).unwrap();
            assert_eq!((few.total, few.items.as_slice()), (page.total, &page.items[..page.total.min(2)]), "{what}");
            for record in page.items.iter().step_by(page.total / 4 + 1) {
                let life = &lives[&record.process.incarnation];
                let known = |window: Window| {
                    life.iter()
                        .filter(move |row| window.contains(row.0.at))
                        .filter_map(|(tick, mib)| Some((*tick, (*mib)?)))
                };
                let peak = |window| known(window).map(|row| row.1).reduce(f64::max);
                let mean = |window| {
                    let weight = known(window).map(|(tick, _)| tick.stands as f64).reduce(|a, b| a + b)?;
                    Some(known(window).map(|(tick, mib)| mib * tick.stands as f64).sum::<f64>() / weight)
                };
                let (tick, _) = life[life.len() / 2];
                let mut listed = reader.processes_at(&[(GpuId(0), tick.at)]).unwrap().remove(0).unwrap();
                listed.sort_by_key(|row| row.process.incarnation);
                assert_eq!(listed, tick.list, "{what}");
                let mut held = reader.memory_at(&[(GpuId(0), tick.at)]).unwrap().remove(0).unwrap();
                held.sort_by_key(|row| row.process.incarnation);
                let memory = |row: &ProcessSample| (row.process.clone(), row.memory_mib);
                assert!(held.iter().map(memory).eq(listed.iter().map(memory)), "{what}");
                assert_eq!((record.first_seen, record.last_seen), (life[0].0.at, life[life.len() - 1].0.at), "{what}");
                assert_eq!(
                    (record.peak_memory_mib, record.last_memory_mib),
                    (peak(window), known(window).next_back().map(|row| row.1))
                );
                assert_eq!(
                    record.peak_at,
                    known(window).find(|row| Some(row.1) == peak(window)).map(|row| row.0.at),
                    "{what}"
                );
                assert_close(record.mean_memory_mib, mean(window), 1e-6, &what);

                let steps = Steps::round(window, 5 + record.process.pid as usize * 20, 1);
                for (index, step) in reader.process_steps(&[(record.id, steps)]).unwrap()[0].iter().enumerate() {
                    let span = steps.span(index);
                    let is_alive = span.start <= record.last_seen && record.first_seen < span.end;
                    assert_eq!(step.map(|step| step.max), is_alive.then(|| peak(span)).flatten(), "{what}, {steps:?}");
                    assert_close(step.map(|step| step.mean), is_alive.then(|| mean(span)).flatten(), 1e-6, &what);
                }
            }
        }
    }
}

#[test]
fn a_memory_series_that_cuts_an_hour_at_a_minute_has_only_the_minutes_inside() {
    let (mut rig, job) = (Rig::new(), process(7, "ada"));
    rig.import((0..720).map(|n| list(T0 + n * 10 * SECOND_MS, 10 * SECOND_MS, &[(&job, n as u32)])));
    rig.restart();
    let reader = rig.reader();
    let id = reader.processes(&process_query(Window::ALL)).unwrap().items[0].id;
    let steps = Steps { window: window(7 * MINUTE_MS, 71 * MINUTE_MS), step_ms: HOUR_MS };
    let found = reader.process_steps(&[(id, steps)]).unwrap().remove(0);
    let ranges: Vec<_> = found.iter().flatten().map(|step| (step.min, step.max)).collect();
    assert_eq!(ranges, [(42.0, 359.0), (360.0, 425.0)]);
}

#[test]
fn the_largest_of_a_crowd_are_those_of_the_whole_list_and_all_are_counted() {
    for seed in 0..6 {
        let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let jobs: Vec<_> = (0..150).map(|pid| process(pid, "ada")).collect();
        let gpus = [gpu(), GpuKey::local("GPU-other")];
        // Processes return at any size. With few sizes, many tie.
        let (sizes, mut records, mut seen) = (if seed % 2 == 0 { 80_000 } else { 40 }, Vec::new(), Vec::new());
        let times: Vec<_> = (0..72).map(|n| (T0 + n * 5 * MINUTE_MS, 5 * MINUTE_MS)).collect();
        for (&(at, interval_ms), number) in times.iter().flat_map(|time| [(time, 0), (time, 1)]) {
            let row = |process: &Arc<Process>| {
                let memory_mib = (random.u8(..10) > 0).then(|| random.u32(..sizes));
                (random.u8(..50) == 0).then(|| ProcessSample { process: process.clone(), memory_mib, sm_percent: None })
            };
            let processes: Vec<_> = jobs.iter().filter_map(row).collect();
            seen.extend(processes.iter().map(|row| (at, number, row.process.pid)));
            records
                .push((at, Record::Processes(ProcessList { gpu: gpus[number].clone(), at, interval_ms, processes })));
        }
        deliver(&mut rig, &mut random, &records);
        for window in std::iter::repeat_with(|| some_window(&mut random, &times)).take(6).chain([Window::ALL]) {
            let query = ProcessQuery { gpus: vec![GpuId(0), GpuId(1)], limit: 1000, ..process_query(window) };
            let all = rig.reader().processes(&query).unwrap().items;
            let there: HashSet<_> =
                seen.iter().filter(|row| window.contains(row.0)).map(|row| (row.1, row.2)).collect();
            assert_eq!(all.len(), there.len(), "seed {seed}, {window:?}");
            for limit in [0, 1, 3, 10, 50] {
                let few = rig.reader().processes(&ProcessQuery { limit, ..query.clone() }).unwrap();
                let expected = (all.len(), &all[..limit.min(all.len())]);
                assert_eq!((few.total, few.items.as_slice()), expected, "seed {seed}, {window:?}, limit {limit}");
            }
        }
    }
}

#[test]
fn usage_agrees_with_brute_force_in_every_grouping() {
    for seed in 10..14 {
        let (rig, mut random, times, ticks) = scenario(seed);
        for window in std::iter::repeat_with(|| some_window(&mut random, &times)).take(10).chain([Window::ALL]) {
            for grouping in [Grouping::Gpu, Grouping::User, Grouping::Process] {
                let mut expected = HashMap::<UsageKey, [f64; 4]>::new();
                for tick in &ticks {
                    let Some(part) = Window::new(tick.at, tick.at + tick.stands).intersect(window) else { continue };
                    let (ms, busy) = (part.length_ms() as f64, tick.utilization as f64 / 100.0);
                    let holders: Vec<_> = tick.list.iter().filter(|row| row.process.is_holder()).collect();
                    let sm = |row: &ProcessSample| f64::from(row.sm_percent.unwrap_or(0));
                    let all_sm: f64 = holders.iter().map(|row| sm(row)).sum();
                    let share = |row| if all_sm > 0.0 { sm(row) / all_sm } else { 1.0 / holders.len() as f64 };
                    let shares = holders.iter().map(|row| (Some(&row.process), share(row)));
                    for (holder, share) in shares.chain(holders.is_empty().then_some((None, 1.0))) {
                        let held = if holder.is_some() { ms } else { 0.0 };
                        let parts = [held, ms * busy, held * (1.0 - busy), ms * tick.watts as f64 / 1000.0];
                        let sums = expected.entry(grouping.key(GpuId(0), holder)).or_default();
                        sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part * share);
                    }
                }
                for UsageGroup { key, usage } in rig.reader().usage(&[GpuId(0)], window, grouping).unwrap() {
                    let found = [usage.held_ms, usage.busy_ms, usage.idle_ms, usage.energy_joules];
                    for (found, expected) in found.into_iter().zip(expected.remove(&key).unwrap_or_default()) {
                        // Each stored share is rounded to a millisecond.
                        assert_close(
                            found.or(Some(0.0)),
                            Some(expected),
                            30.0,
                            &format!("seed {seed}, {window:?}, {key:?}"),
                        );
                    }
                }
                assert_eq!(expected, HashMap::new(), "seed {seed}, {window:?}");
            }
        }
    }
}

fn total(rig: &Rig, window: Window) -> Usage {
    rig.reader().usage(&[GpuId(0)], window, Grouping::Gpu).unwrap()[0].usage
}

#[test]
fn energy_follows_the_counter_through_a_reset_and_never_across_a_gap() {
    let mut rig = Rig::new();
    for (second, joules) in [(3598, 9000), (3599, 9030), (3600, 20), (3601, 25), (4000, 5000), (4001, 5100)] {
        let values = [(Metric::Energy, joules * 1000), (Metric::PowerDraw, 700_000)];
        rig.store.record(samples(&gpu(), T0 + second * SECOND_MS, SECOND_MS, &values));
    }
    for _ in 0..2 {
        assert_eq!(total(&rig, Window::ALL), Usage { energy_joules: Some(155.0), ..Usage::default() });
        assert_eq!(total(&rig, window(0, HOUR_MS)).energy_joules, Some(50.0));
        rig.restart();
    }
}

#[test]
fn the_mps_server_holds_nothing_and_an_unread_list_is_nobodys_time() {
    let rig = Rig::new();
    let server = Arc::new(Process { kind: ProcessKind::MpsServer, ..Process::clone(&process(1, "root")) });
    rig.import(log(0, SECOND_MS, [50; 4]).into_iter().chain([
        list(T0, SECOND_MS, &[(&server, 27)]),
        list(T0 + SECOND_MS, SECOND_MS, &[(&server, 27), (&process(2, "ada"), 900)]),
    ]));
    let groups = rig.reader().usage(&[GpuId(0)], Window::ALL, Grouping::User).unwrap();
    let found: Vec<_> = groups.into_iter().map(|group| (group.key, group.usage.held_ms, group.usage.busy_ms)).collect();
    assert_eq!(
        found,
        [(UsageKey::Nobody, Some(0.0), Some(1500.0)), (UsageKey::Named("ada".into()), Some(1000.0), Some(500.0))]
    );
}

#[test]
fn a_process_is_one_record_across_unread_lists_and_restarts_and_exits_only_when_a_list_lacks_it() {
    let (mut rig, job) = (Rig::new(), process(7, "ada"));
    let life = |rig: &Rig, window| {
        let events = rig.events(window, &[EventKind::ProcessStarted, EventKind::ProcessExited]);
        events.into_iter().map(|event| (event.kind, event.at - T0, event.pid)).collect::<Vec<_>>()
    };
    rig.store.record(list(T0, SECOND_MS, &[(&job, 100)]));
    rig.restart();
    rig.store.record(list(T0 + 5 * HOUR_MS, SECOND_MS, &[(&job, 300)]));
    assert_eq!(life(&rig, Window::ALL), [(EventKind::ProcessStarted, 0, Some(7))]);
    rig.store.record(list(T0 + 3 * DAY_MS, SECOND_MS, &[]));
    for _ in 0..2 {
        let [record] = &rig.processes(window(0, 1))[..] else { panic!() };
        assert_eq!((record.first_seen, record.last_seen, record.peak_memory_mib), (T0, T0 + 5 * HOUR_MS, Some(100.0)));
        assert_eq!(life(&rig, window(2 * DAY_MS, 4 * DAY_MS)), [(EventKind::ProcessExited, 3 * DAY_MS, Some(7))]);
        assert_eq!(life(&rig, window(1, 2 * DAY_MS)), []);
        rig.restart();
    }
}

#[test]
fn an_owner_that_is_learnt_later_fills_in_the_record_and_its_usage() {
    let (rig, bare) = (Rig::new(), process(7, "ada"));
    let named = Arc::new(Process { pod: Some("trainer-0".into()), user: None, ..Process::clone(&bare) });
    rig.import([list(T0, MINUTE_MS, &[(&bare, 1)]), list(T0 + HOUR_MS, MINUTE_MS, &[(&named, 1)])]);
    let found = &rig.processes(window(0, 1))[0].process;
    assert_eq!((found.user.as_deref(), found.pod.as_deref()), (Some("ada"), Some("trainer-0")));
    let groups = rig.reader().usage(&[GpuId(0)], Window::ALL, Grouping::Pod).unwrap();
    assert_eq!(groups.iter().map(|group| &group.key).collect::<Vec<_>>(), [&UsageKey::Named("trainer-0".into())]);
    let count = |filter| rig.reader().processes(&ProcessQuery { filter, ..process_query(Window::ALL) }).unwrap().total;
    let by_pod = |pod: &str| ProcessFilter { pod: Some(pod.into()), pid: Some(7), ..ProcessFilter::default() };
    assert_eq!([count(by_pod("trainer-0")), count(by_pod("trainer-1"))], [1, 0]);
}

#[test]
fn a_moment_has_the_list_that_stands_for_it_or_the_one_just_after() {
    let rig = Rig::new();
    rig.import([list(T0 + 1000, 1000, &[(&process(7, "ada"), 1)]), list(T0 + 2000, 1000, &[])]);
    let moments = [-1, 0, 1999, 2999, 3000].map(|ms| (GpuId(0), T0 + ms));
    let lengths: Vec<_> =
        rig.reader().processes_at(&moments).unwrap().iter().map(|list| list.as_ref().map(Vec::len)).collect();
    assert_eq!(lengths, [None, Some(1), Some(1), Some(0), None]);
}

#[test]
fn processes_that_have_gone_take_little_memory() {
    let rig = Rig::new();
    let jobs: Vec<_> = (0..10_000).map(|pid| process(pid, "ada")).collect();
    for (n, living) in (0..).zip(jobs.chunks(5)) {
        rig.store.record(list(T0 + n * SECOND_MS, SECOND_MS, &living.iter().map(|job| (job, 100)).collect::<Vec<_>>()));
    }
    rig.store.flush().unwrap();
    assert!(jobs[..9995].iter().all(|job| Arc::strong_count(job) == 1));
    assert_eq!(rig.processes(Window::ALL).len(), 10_000);
}

#[test]
fn usage_by_process_gives_the_foremost_and_the_sum_of_the_rest() {
    let rig = Rig::new();
    let jobs: Vec<_> = (0..4).map(|pid| process(pid, "ada")).collect();
    rig.import(
        (0..).zip([0, 1, 1, 1, 2, 3, 3]).map(|(n, job)| list(T0 + n * SECOND_MS, SECOND_MS, &[(&jobs[job], 1)])),
    );
    let shown = Foremost { rank: &|usage| usage.held_ms.unwrap(), limit: 1 };
    let (groups, omitted) = rig.reader().usage_by_process(&[GpuId(0)], Window::ALL, shown).unwrap();
    let held = |ms| Usage { held_ms: Some(ms), memory_mib_ms: Some(ms), billed_ms: Some(ms), ..Usage::default() };
    assert_eq!(groups, [UsageGroup { key: UsageKey::Process(GpuId(0), jobs[1].clone()), usage: held(3000.0) }]);
    assert_eq!(omitted, Omitted { groups: 3, usage: held(4000.0) });
}

#[test]
fn through_outages_shorter_than_a_lists_interval_held_is_busy_plus_idle() {
    let mut rig = Rig::new();
    let job = process(7, "ada");
    // Readings every 100 ms and lists every second, across an hour's end. Every 2 s, the driver fails for 1.6 s.
    for tick in (35_950..36_050).filter(|tick| (tick + 10) % 20 < 4) {
        rig.store.record(samples(&gpu(), T0 + tick * 100, 100, &[(UTILIZATION, 25)]));
        if tick % 10 == 0 {
            rig.store.record(list(T0 + tick * 100, SECOND_MS, &[(&job, 1)]));
        }
    }
    for _ in 0..2 {
        for window in [Window::ALL, window(HOUR_MS - 300, HOUR_MS + 2500)] {
            let usage = total(&rig, window);
            let observed_ms = rig.aggregate(UTILIZATION, window).covered_ms as f64;
            assert_eq!(usage.held_ms, Some(observed_ms));
            assert_eq!((usage.busy_ms, usage.idle_ms), (Some(observed_ms * 0.25), Some(observed_ms * 0.75)));
        }
        rig.restart();
    }
}
