//! With digests, every answer about processes is the one that the ledgers and the lists give without them.

use super::*;
use crate::file::rows::Table;
use crate::migration::Migration;

const INTERVAL_MS: i64 = MINUTE_MS;

/// Three days of two GPUs, each with a long job and a crowd of short ones. Some of those come back much later, some
/// hold nothing, and some have labels that are learnt late. With few sizes, many tie.
fn crowds(random: &mut fastrand::Rng, sizes: u32) -> Vec<(Timestamp, Record)> {
    let mut records = Vec::new();
    let mut living = [Vec::<Arc<Process>>::new(), Vec::new()];
    let mut gone: Vec<Arc<Process>> = Vec::new();
    let job = process(1, "ada");
    for n in (20 * 60..74 * 60).filter(|n| n / 60 != 40) {
        let at = T0 + n * INTERVAL_MS;
        for (number, living) in living.iter_mut().enumerate() {
            gone.extend(living.extract_if(.., |_| random.bool()));
            let user = random.choice(["ada", "bob", "eve"]).unwrap();
            let mut new = Process::clone(&process(2 + n as u32, user));
            new.kind = if random.u8(..20) == 0 { ProcessKind::Graphics } else { ProcessKind::Compute };
            new.slurm_job = (n < 50 * 60).then(|| (n / 50).to_string());
            new.container_id = Some(format!("{n}")).filter(|_| n > 60 * 60);
            living.push(Arc::new(new));
            if !gone.is_empty() && random.u16(..300) == 0 {
                let back = gone.swap_remove(random.usize(..gone.len()));
                living.push(Arc::new(Process { namespace: Some("late".into()), ..Process::clone(&back) }));
            }
            let row = |process: &Arc<Process>| ProcessSample {
                process: process.clone(),
                memory_mib: (random.u8(..10) > 0).then(|| random.u32(..sizes)),
                sm_percent: None,
            };
            let processes = living.iter().chain([&job]).map(row).collect();
            let gpu = GpuKey::local(&format!("GPU-{number}"));
            records.push((at, samples(&gpu, at, INTERVAL_MS, &[(UTILIZATION, random.i64(0..=100))])));
            records.push((at, Record::Processes(ProcessList { gpu, at, interval_ms: INTERVAL_MS, processes })));
        }
    }
    records
}

fn answers(rig: &Rig, window: Window) -> Vec<String> {
    let querier = rig.store.querier(&Hints::default(), &Deadline::NEVER).unwrap();
    let gpus = vec![GpuId(0), GpuId(1)];
    let mut answers = Vec::new();
    let of_bob = ProcessFilter { user: Some("bob".into()), ..ProcessFilter::default() };
    let of_one = ProcessFilter { pid: Some(2000), ..ProcessFilter::default() };
    let of_a_job = ProcessFilter { slurm_job: Some("40".into()), ..ProcessFilter::default() };
    let of_either = ProcessFilter { any_of: vec![of_one.clone(), of_a_job.clone()], ..ProcessFilter::default() };
    for limit in [1, 15, 1500] {
        let query = JobQuery { gpus: gpus.clone(), window, filter: ProcessFilter::default(), limit };
        answers.push(format!("{:?}", querier.jobs(&query).unwrap()));
    }
    let mut used: Vec<_> =
        querier.usage_of(&gpus, window, &of_either).unwrap().iter().map(|own| format!("{own:.2?}")).collect();
    used.sort();
    answers.push(used.concat());
    for (filter, limit) in
        [(ProcessFilter::default(), 0), (ProcessFilter::default(), 12), (of_bob, 3), (of_one, 3), (of_either, 3)]
    {
        for order in [ProcessOrder::PeakMemory, ProcessOrder::Lifetime] {
            let query = ProcessQuery { gpus: gpus.clone(), window, filter: filter.clone(), order, limit };
            answers.push(format!("{:?}", querier.processes(&query).unwrap()));
        }
        answers.push(format!(
            "{:?}",
            querier.jobs(&JobQuery { gpus: gpus.clone(), window, filter, limit: limit * 100 }).unwrap()
        ));
    }
    let kinds = vec![EventKind::ProcessStarted, EventKind::ProcessExited];
    let query = EventQuery { gpus: gpus.clone(), window, kinds, min_severity: Severity::Info, limit: 300 };
    answers.push(format!("{:?}", querier.events(&query).unwrap()));
    let top = TopK { rank: &|usage| usage.idle_ms.unwrap_or(0.0), limit: 4 };
    for grouping in [
        Grouping::Gpu,
        Grouping::User,
        Grouping::Container,
        Grouping::Namespace,
        Grouping::SlurmJob,
        Grouping::Job,
        Grouping::Process,
    ] {
        let UsageReport { groups, omitted } = querier.usage(&gpus, window, grouping, Some(top)).unwrap();
        let mut groups: Vec<_> = groups.iter().map(|group| format!("{group:.2?}")).collect();
        groups.sort();
        answers.push(format!("{groups:?} {omitted:.2?}"));
    }
    assert_eq!(querier.caveats(), []);
    answers
}

fn digest_keys(rig: &Rig) -> Vec<Vec<u8>> {
    rig.store.shared.main.read().unwrap().rows().all(Table::Digests).map(|row| row.unwrap().key).collect()
}

#[test]
fn digests_change_no_answer_and_a_store_without_them_gains_them() {
    for seed in 0..2 {
        let mut rig = Rig::new();
        let mut random = fastrand::Rng::with_seed(seed);
        let records = crowds(&mut random, if seed == 0 { 80_000 } else { 40 });
        let (early, late) = records.split_at(records.len() / 4 * if seed == 0 { 0 } else { 1 });
        deliver(&mut rig, &mut random, late);
        rig.import(early.iter().map(|(_, record)| record.clone()));
        // One that was folded two days ago comes back in the open hour.
        let back = ProcessSample { process: process(2 + 30 * 60, "ada"), memory_mib: Some(90_000), sm_percent: None };
        let at = T0 + 77 * HOUR_MS;
        rig.store.record(Record::Processes(ProcessList {
            gpu: GpuKey::local("GPU-0"),
            at,
            interval_ms: 1000,
            processes: vec![back],
        }));

        let windows =
            [Window::ALL, window(23 * HOUR_MS + 7, 72 * HOUR_MS + 90_000), window(DAY_MS + 1, 3 * DAY_MS - 1)];
        let with_digests = windows.map(|window| answers(&rig, window));
        let keys = digest_keys(&rig);
        assert!(keys.len() > 200, "{}", keys.len());
        let remove_all = |tables: &mut crate::file::rows::WriteTables, _: &_| {
            keys.iter().try_for_each(|key| tables.remove(Table::Digests, key))
        };
        rig.store.shared.main.writer().commit(remove_all).unwrap();
        for (window, found) in windows.iter().zip(&with_digests) {
            for (number, (found, expected)) in found.iter().zip(answers(&rig, *window)).enumerate() {
                let alike = found.bytes().zip(expected.bytes()).take_while(|(a, b)| a == b).count();
                let [near, instead] = [found, &expected].map(|text| &text[alike.saturating_sub(300)..]);
                assert!(
                    *found == expected,
                    "seed {seed}, {window:?}, answer {number}: {near:.600} is not {instead:.600}"
                );
            }
        }

        let mut migration = Migration::default();
        rig.disk.fail_after(Some(3));
        assert!(migration.step(&rig.store.shared).is_err() && rig.store.sources()[0].detail.contains("0% done"));
        rig.disk.fail_after(None);
        while migration.step(&rig.store.shared).unwrap() {}
        assert!(digest_keys(&rig).len() >= keys.len() && !rig.store.sources()[0].detail.contains("converting"));
        assert!(answers(&rig, Window::ALL) == with_digests[0]);
    }
}

#[test]
fn a_question_about_a_crowd_reads_a_small_part_of_its_ledgers() {
    let mut rig = Rig::new();
    rig.import((0..6 * 4320).map(|n| list(T0 + n * 20_000, 20_000, &[(&process(n as u32, "ada"), n as u32)])));
    rig.restart();
    let before = rig.disk.bytes_read();
    let querier = rig.store.querier(&Hints::default(), &Deadline::NEVER).unwrap();
    let page = querier.processes(&ProcessQuery { limit: 10, ..process_query(Window::ALL) }).unwrap();
    assert_eq!((page.total, page.items[9].process.pid), (6 * 4320, 6 * 4320 - 10));
    let usage = querier.usage(&[GpuId(0)], Window::ALL, Grouping::User, None).unwrap();
    assert_eq!(usage.groups[0].usage.held_ms, Some(6.0 * DAY_MS as f64));
    assert!(rig.disk.bytes_read() - before < rig.store.shared.allocated_bytes() / 20);
}
