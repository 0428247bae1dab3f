//! A store that was written by the first version of each format, which every later version must read.

use std::path::PathBuf;

use super::*;
use crate::file::meta::FORMAT_VERSION;

const FILES: [&str; 2] = ["gpulore.redb", "gpulore.journal"];

fn path(version: u32, file: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures", &format!("format-{version}"), &format!("{file}.zst")].iter().collect()
}

/// Something in every table, part and codec, an expired hour, and a journal that a crash has left.
/// What it records never changes: the committed files hold it.
fn record() -> Rig {
    let rig = Rig::with(|options| options.retention_ms = Some(2 * HOUR_MS));
    let text = |text: &str| Some(text.to_owned());
    let info = GpuInfo {
        uuid: text(UUID),
        index: Some(3),
        name: text("NVIDIA H100"),
        pci_bus_id: text("00000000:1B:00.0"),
        serial: text("165"),
        driver_version: text("550.54.15"),
        cuda_version: text("12.4"),
        mig: None,
    };
    let mig = Some(MigInfo { parent_uuid: UUID.into(), profile: text("3g.40gb") });
    rig.store.record(Record::Gpu(gpu(), info));
    rig.store.record(Record::Gpu(GpuKey::local("MIG-1"), GpuInfo { mig, ..GpuInfo::default() }));
    let trainer = Arc::new(Process {
        incarnation: 1 << 60,
        script: text("train.py"),
        container_id: text("abab"),
        pod_uid: text("1b2c"),
        pod: text("trainer-0"),
        namespace: text("research"),
        slurm_job: text("8812"),
        mig_uuid: text("MIG-1"),
        ..Process::clone(&process(4001, "ada"))
    });
    let desktop = Arc::new(Process { kind: ProcessKind::Graphics, ..Process::clone(&process(9, "gdm")) });
    for n in 0..1200_i64 {
        let (at, noise) = (rig.clock.now() + n % 3, n * n * n % 7919);
        let values = [
            (UTILIZATION, n * 7 % 30 * 3),
            (Metric::PowerDraw, 100_000 + noise * 37 + n % 2),
            (Metric::MemoryTotal, 81_559),
            (Metric::Temperature, n / 100 - 5),
            (Metric::Energy, n % 500 * 3_000_000),
        ];
        rig.store.record(samples(&gpu(), at, 10 * SECOND_MS, &values));
        let passing = process(5000 + n as u32 / 30, "bob");
        let rows = [(&trainer, 1000 + n as u32), (&passing, 300), (&desktop, 20)];
        rig.store.record(list(rig.clock.now(), 10 * SECOND_MS, &rows[..if n < 400 { 3 } else { 2 }]));
        if n % 370 == 0 {
            let xid = Event::new(at, EventKind::Xid, Severity::Critical, "fell off the bus");
            let xid = Event { xid: Some(79), pid: Some(4001), process_name: text("python"), count: 2, ..xid };
            let gap = Event::new(at - DAY_MS, EventKind::Gap, Severity::Info, "asleep").because("suspend");
            rig.store.record(Record::Event(Some(gpu()), xid));
            rig.store.record(Record::Event(None, Event { ended_at: Some(at), ..gap }));
            rig.store.set_memo(&format!("memo {n}"), "kept".into());
        }
        rig.clock.advance(10 * SECOND_MS);
        if n % 60 == 59 {
            rig.store.flush().unwrap();
        }
    }
    rig.import([samples(&GpuKey { host: Some("lab".into()), id: "0".into() }, T0, 7, &[(UTILIZATION, 5)])]);
    rig.store.expire().unwrap();
    rig
}

/// The same, and then all that format 2 adds: half of it sealed, and half in the journal.
fn record_format_2() -> Rig {
    let rig = record();
    rig.import((0..120).map(|n| list(T0 - DAY_MS + n * MINUTE_MS, MINUTE_MS, &[(&process(n as u32 + 100, "eve"), 5)])));
    for round in 0..2 {
        rig.store.shared.seal(|_| false).unwrap();
        rig.store.keep(findings::episode(&round.to_string(), 0, Some(round)));
        let mut account = JobAccount::new(JobKey::new(JobKind::Run, "bs64", "1"), T0 + round);
        account.end = Some(JobEnd::Exited { code: 3 });
        rig.store.record(Record::Job(account));
        let values = vec![(Metric::OF_HOSTS[0], round)];
        rig.store.record(Record::Host(HostSamples { at: rig.clock.now() + round, interval_ms: 1, values }));
        let event = Event::new(T0 + round, EventKind::Link, Severity::Warning, "down");
        rig.store.record(Record::Event(None, Event { action: Some(Action::Inspect), ..event }));
    }
    rig.store.flush().unwrap();
    rig
}

fn answers(rig: &Rig) -> Vec<String> {
    let (reader, all) = (rig.reader(), window(-DAY_MS, DAY_MS));
    let every_series: Vec<_> = Metric::OF_GPUS.iter().copied().map(series).collect();
    let steps = Steps { window: window(HOUR_MS, 4 * HOUR_MS), step_ms: 10 * MINUTE_MS };
    let records = reader.processes(&process_query(all)).unwrap().items;
    let querier = rig.store.querier(&Hints::default(), &Deadline::NEVER).unwrap();
    let of_host = SeriesRef::all([Subject::Host(HOST.into())], Metric::OF_HOSTS);
    let jobs = JobQuery { gpus: vec![GpuId(0)], window: all, filter: ProcessFilter::default(), limit: 5 };
    let mut accounts = querier.job_accounts(all).unwrap();
    accounts.sort_by_key(|account| account.since);
    let mut episodes = querier.episodes(&[GpuId(0)], all).unwrap();
    episodes.sort_by_key(|episode| episode.ended_at);
    // The files are from before memory-hours, and the samples of their first hour have expired.
    let mut usage = reader.usage(&[GpuId(0)], all, Grouping::Pod).unwrap();
    usage.iter_mut().for_each(|group| group.usage.memory_mib_ms = None);
    let later = querier.usage(&[GpuId(0)], window(HOUR_MS, DAY_MS), Grouping::Pod, None);
    let losses: Vec<_> = reader.caveats().into_iter().filter(|caveat| caveat.incomplete).collect();
    vec![
        format!("{:?}", (querier.samples(&of_host, all), querier.jobs(&jobs), accounts, episodes)),
        format!("{:?}", rig.gpus()),
        format!("{:?}", reader.aggregates(&every_series, all, Detail::Percentiles)),
        format!("{:?}", reader.steps(&every_series, steps)),
        format!("{:?}", reader.samples(&every_series, all)),
        format!("{records:?} {:?}", reader.process_steps(&[(records[0].id, steps)])),
        format!("{:?}", reader.processes(&ProcessQuery { limit: 1, ..process_query(all) })),
        format!("{usage:?} {later:?}"),
        format!("{:?}", rig.events(all, &[])),
        format!("{:?}", (rig.store.memo("memo 0"), rig.store.memo("memo 1110"), rig.store.sources(), losses)),
    ]
}

#[test]
fn the_committed_store_of_each_format_opens_and_answers_as_it_did() {
    let fresh = record_format_2();
    if std::env::var_os("GPULORE_WRITE_FIXTURE").is_some() {
        for file in FILES {
            let bytes = zstd::bulk::compress(&fresh.disk.file(file).unwrap(), 19).unwrap();
            std::fs::create_dir_all(path(FORMAT_VERSION, file).parent().unwrap()).unwrap();
            std::fs::write(path(FORMAT_VERSION, file), bytes).unwrap();
        }
    }
    for (version, fresh) in [(1, record()), (FORMAT_VERSION, fresh)] {
        let read = |file| (file, zstd::decode_all(&std::fs::read(path(version, file)).unwrap()[..]).unwrap());
        let rig = Rig::on(MemoryDisk::holding(FILES.map(read)), fresh.clock.clone(), |_| {}).unwrap();
        assert_eq!(answers(&rig), answers(&fresh));
        let (found, kept) = (rig.aggregate(UTILIZATION, Window::ALL), rig.samples(UTILIZATION).len());
        assert_eq!((found.samples, kept, found.max), (1200, 840, Some(87.0)));
        assert_eq!(rig.store.check().unwrap().damaged, Vec::<String>::new());
        rig.tick(SECOND_MS, [1]);
        rig.store.close().unwrap();
    }
}

#[test]
fn whichever_write_of_an_upgrade_fails_the_store_is_whole_and_a_new_journal_never_lies_beside_an_old_file() {
    let fresh = record();
    let files = FILES.map(|file| (file, zstd::decode_all(&std::fs::read(path(1, file)).unwrap()[..]).unwrap()));
    let expected = answers(&fresh);
    for failing in 0.. {
        let mut rig = Rig::on(MemoryDisk::holding(files.clone()), fresh.clock.clone(), |_| {}).unwrap();
        rig.disk.fail_after(Some(failing));
        let flushed = rig.store.flush();
        rig.crash();
        assert_eq!(answers(&rig), expected, "operation {failing}");
        let is_upgraded = rig.store.shared.main.writer().meta.version == FORMAT_VERSION;
        assert!(is_upgraded || rig.disk.file(FILES[1]).unwrap() == files[1].1, "operation {failing}");
        if flushed.is_ok() {
            return assert!(is_upgraded);
        }
    }
}
