//! Files that are not as they were written, or not a store's at all.

use redb::TableDefinition;

use super::*;
use crate::file::database::{MAIN_FILE, builder};
use crate::file::disk::Disk;

fn open(files: Vec<(&str, Vec<u8>)>) -> (MemoryDisk, Result<Rig, StoreError>) {
    let disk = MemoryDisk::holding(files);
    (disk.clone(), Rig::on(disk, Arc::new(ManualClock::new(T0 + 2 * DAY_MS)), |_| {}))
}

fn small_store() -> Vec<u8> {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    for n in (0..400).chain(5700..5800) {
        let at = T0 + n * 15_000;
        rig.store.record(samples(
            &gpu(),
            at,
            15_000,
            &[(UTILIZATION, random.i64(0..=100)), (Metric::PowerDraw, random.i64(0..700_000))],
        ));
        rig.store.record(list(at, 15_000, &[(&process(n as u32 / 200, "ada"), random.u32(..9))]));
        if n % 10 == 0 {
            rig.store.record(Record::Event(Some(gpu()), Event::new(at, EventKind::Xid, Severity::Info, "xid")));
        }
    }
    rig.store.close().unwrap();
    rig.disk.file(MAIN_FILE).unwrap()
}

/// An answer of each kind, or `None` where it is an error or says that it is incomplete.
pub fn answers(store: &Store) -> Vec<Option<String>> {
    let (gpus, both, cut) = ([GpuId(0)], [series(UTILIZATION), series(Metric::PowerDraw)], window(MINUTE_MS, DAY_MS));
    fn text<T: std::fmt::Debug>(answer: Result<T, ReadError>) -> Option<String> {
        answer.ok().map(|answer| format!("{answer:?}"))
    }
    let events = EventQuery { gpus: gpus.into(), window: cut, kinds: vec![], min_severity: Severity::Info, limit: 100 };
    type Question<'a> = &'a dyn Fn(&dyn Reader) -> Option<String>;
    let questions: [Question; 9] = [
        &|reader| text(reader.inventory(Window::ALL)),
        &|reader| text(reader.aggregates(&both, Window::ALL, Detail::Percentiles)),
        &|reader| text(reader.aggregates(&both, cut, Detail::Percentiles)),
        &|reader| text(reader.steps(&both, Steps { window: window(0, 2 * HOUR_MS), step_ms: 10 * MINUTE_MS })),
        &|reader| text(reader.readings_at(&gpus, T0 + 70 * MINUTE_MS)),
        &|reader| text(reader.processes_at(&[(GpuId(0), T0 + 70 * MINUTE_MS)])),
        &|reader| text(reader.processes(&process_query(cut))),
        &|reader| text(reader.usage(&gpus, window(0, DAY_MS), Grouping::Process)),
        &|reader| text(reader.events(&events)),
    ];
    let ask = |question: &dyn Fn(&dyn Reader) -> Option<String>| {
        let reader = store.reader().ok()?;
        question(&*reader).filter(|_| !reader.caveats().iter().any(|caveat| caveat.incomplete))
    };
    questions.map(ask).into()
}

#[test]
fn a_flipped_byte_gives_an_error_or_a_noted_gap_and_never_a_wrong_number() {
    let file = small_store();
    let expected = answers(&open(vec![(MAIN_FILE, file.clone())]).1.unwrap().store);
    assert!(expected.iter().all(Option::is_some));
    // Each page's header and first keys, and a sample of all else that is in use. 1 tries every such byte.
    let every = std::env::var("GPULORE_FLIP_EVERY").map_or(151, |every| every.parse().unwrap());
    let is_used = |at: usize| file[at.saturating_sub(8)..(at + 8).min(file.len())].iter().any(|&byte| byte != 0);
    let (mut random, mut noticed) = (fastrand::Rng::with_seed(1), 0);
    for at in (0..file.len()).filter(|&at| is_used(at) && (at % every == 0 || at % 4096 < 40)) {
        let mut damaged = file.clone();
        damaged[at] ^= if random.bool() { 0xff } else { 1 << random.u8(..8) };
        let Ok(rig) = open(vec![(MAIN_FILE, damaged)]).1 else { continue };
        let found = answers(&rig.store);
        for (found, expected) in found.iter().zip(&expected) {
            assert!(found.is_none() || found == expected, "byte {at}: {found:?} is not {expected:?}");
        }
        if found != expected && rig.disk.file("gpulore.redb.damaged").is_none() {
            noticed += 1;
            assert!(rig.store.check().ok().is_none_or(|report| !report.damaged.is_empty()), "byte {at}");
        }
    }
    assert!(noticed > 30, "{noticed}");
}

/// The small store with one byte flipped where `check` then names `what`, and nothing else.
fn damaged_in(what: &str) -> (Rig, String) {
    let file = small_store();
    let mut rigs = (0..file.len()).step_by(53).filter(|&at| file[at] != 0).filter_map(|at| {
        let mut damaged = file.clone();
        damaged[at] ^= 1;
        let rig = open(vec![(MAIN_FILE, damaged)]).1.ok()?;
        let [named] = rig.store.check().ok()?.damaged.try_into().ok()?;
        named.contains(what).then_some((rig, named))
    });
    rigs.next().unwrap()
}

#[test]
fn check_names_a_damaged_chunk_and_the_rest_still_answers() {
    let (rig, named) = damaged_in("power_draw_watts samples");
    assert!(named.contains(UUID) && named.contains("the hour from 2026-03-0"), "{named}");
    assert_eq!(rig.samples(UTILIZATION).len(), 500);
    assert_eq!(rig.aggregate(Metric::PowerDraw, Window::ALL).samples, 500);
    let reader = rig.reader();
    assert!((260..500).contains(&reader.samples(&[series(Metric::PowerDraw)], Window::ALL).unwrap()[0].len()));
    assert!(reader.caveats()[0].incomplete && reader.caveats()[0].note.contains("gpulore check"));
}

#[test]
fn recording_into_a_day_whose_summaries_are_damaged_makes_them_afresh() {
    let (rig, _) = damaged_in("power_draw_watts summaries of GPU-00000000-aaaa on node1 for the day from 2026-03-01");
    rig.import(log(5 * HOUR_MS, SECOND_MS, [1]));
    assert_eq!(rig.aggregate(Metric::PowerDraw, window(0, 2 * DAY_MS)).samples, 500);
    assert!(rig.store.check().unwrap().damaged.iter().all(|named| !named.contains("summaries")));
}

fn gaps(rig: &Rig) -> Vec<Option<Cause>> {
    rig.events(Window::ALL, &[EventKind::Gap]).iter().map(Event::cause).collect()
}

#[test]
fn a_damaged_or_empty_journal_is_set_aside_and_leaves_a_lasting_gap() {
    for journal in [vec![7; 9000], vec![]] {
        let mut rig = Rig::new();
        rig.tick(SECOND_MS, [1]);
        rig.restart();
        let earlier = ("gpulore.journal.rejected", vec![1]);
        let disk = MemoryDisk::holding([
            (MAIN_FILE, rig.disk.file(MAIN_FILE).unwrap()),
            ("gpulore.journal", journal.clone()),
            earlier,
        ]);
        for mode in [Mode::Read, Mode::Read, Mode::Record] {
            rig = Rig::on(disk.clone(), rig.clock, |options| options.mode = mode).unwrap();
            assert!(rig.store.check().unwrap().damaged[0].contains("journal") && !rig.store.sources()[0].ok);
            assert_eq!(gaps(&rig), [Some(Cause::DamagedJournal)]);
        }
        rig.crash();
        assert_eq!((rig.samples(UTILIZATION).len(), gaps(&rig)), (1, vec![Some(Cause::DamagedJournal)]));
        assert_eq!(
            ["gpulore.journal.rejected", "gpulore.journal.rejected.2"].map(|name| disk.file(name)),
            [Some(vec![1]), Some(journal)]
        );
    }
}

#[test]
fn a_damaged_page_of_the_journal_costs_only_its_own_flushes() {
    let rig = Rig::new();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        rig.tick(SECOND_MS, std::iter::repeat_with(|| random.i64(0..=100)).take(10));
        rig.store.flush().unwrap();
    }
    let expected = rig.samples(UTILIZATION);
    let journal = rig.disk.file("gpulore.journal").unwrap();
    for page in (0..journal.len()).step_by(4096).filter(|&page| journal[page] != 0) {
        let mut damaged = journal.clone();
        damaged[page..page + 4096].fill(0);
        let rig = open(vec![(MAIN_FILE, rig.disk.file(MAIN_FILE).unwrap()), ("gpulore.journal", damaged)]).1.unwrap();
        let found = rig.samples(UTILIZATION);
        assert!(found.len() > 2400 && found.iter().all(|sample| expected.contains(sample)), "{page}: {}", found.len());
        // Damage to the latest flush looks like a crash in the middle of it.
        assert!(found.len() >= 2990 || !rig.store.sources()[0].ok, "{page}");
    }
}

#[test]
fn a_recorder_sets_a_ruined_file_aside_and_goes_on_with_its_journal() {
    let rig = Rig::new();
    rig.tick(SECOND_MS, [1; 5]);
    rig.store.flush().unwrap();
    for ruined in [vec![7; 100_000], vec![]] {
        let disk = MemoryDisk::holding([
            (MAIN_FILE, ruined.clone()),
            ("gpulore.journal", rig.disk.file("gpulore.journal").unwrap()),
        ]);
        let mut rig = Rig::on(disk, rig.clock.clone(), |options| options.mode = Mode::Record).unwrap();
        assert!(rig.store.sources()[0].detail.contains("gpulore.redb.damaged") && rig.store.not_ready().is_none());
        rig.restart();
        assert_eq!((rig.samples(UTILIZATION).len(), gaps(&rig)), (5, vec![Some(Cause::Damage)]));
        assert_eq!(rig.disk.file("gpulore.redb.damaged"), Some(ruined));
    }
}

#[test]
fn whichever_operation_of_a_repair_fails_the_original_is_kept_and_the_next_start_has_the_history() {
    let mut file = small_store();
    file[..4096].fill(0);
    for failing in 0.. {
        let disk = MemoryDisk::holding([(MAIN_FILE, file.clone())]);
        disk.fail_after(Some(failing));
        let start =
            |disk| Rig::on(disk, Arc::new(ManualClock::new(T0 + 2 * DAY_MS)), |options| options.mode = Mode::Record);
        let has_started = start(disk.clone()).is_ok();
        let rig = start(disk.synced()).unwrap();
        assert_eq!((rig.samples(UTILIZATION).len(), rig.disk.file("gpulore.redb.damaged")), (500, Some(file.clone())));
        if has_started {
            break;
        }
    }
}

#[test]
fn a_displaced_store_touches_nothing_and_hands_its_open_hour_on() {
    let first = Rig::new();
    first.tick(SECOND_MS, [1; 5]);
    first.store.flush().unwrap();
    [MAIN_FILE, "gpulore.journal"].iter().for_each(|name| first.disk.remove(name).unwrap());
    let mut second = Rig::on(first.disk.clone(), first.clock.clone(), |_| {}).unwrap();
    first.tick(SECOND_MS, [2; 5]);
    second.tick(SECOND_MS, [3; 5]);
    second.store.flush().unwrap();

    let journal = first.disk.file("gpulore.journal");
    assert!(first.store.is_displaced() && first.store.flush().is_err() && first.store.not_ready().is_some());
    first.store.close().unwrap();
    assert!(journal.is_some() && first.disk.file("gpulore.journal") == journal);
    second.store.take_over(&first.store);
    second.restart();
    assert_eq!((second.samples(UTILIZATION).len(), gaps(&second)), (15, vec![Some(Cause::StoreReplaced)]));
}

#[test]
fn a_journal_that_is_deleted_is_written_again() {
    let mut rig = Rig::new();
    for _ in 0..2 {
        rig.disk.remove("gpulore.journal").unwrap();
        rig.tick(SECOND_MS, [1; 5]);
        rig.store.flush().unwrap();
    }
    rig.crash();
    assert_eq!(rig.samples(UTILIZATION).len(), 10);
}

#[test]
fn a_foreign_newer_or_cut_off_file_is_refused_untouched() {
    let others = MemoryDisk::default();
    let database = others.open(MAIN_FILE, &builder()).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(TableDefinition::<u64, u64>::new("gpulore")).unwrap().insert(1, 2).unwrap();
    transaction.commit().unwrap();

    let newer = Rig::new();
    newer.store.shared.main.writer().meta.version += 1;
    newer.import(log(0, SECOND_MS, [1]));

    let cut_off = small_store();
    for (file, cause) in [
        (std::iter::repeat_with(|| fastrand::u8(..)).take(100_000).collect(), "is not a gpulore store"),
        (b"hello".to_vec(), "is not a gpulore store"),
        // Neither of these two was closed, so opening them for writing would repair them.
        (others.file(MAIN_FILE).unwrap(), "is not a gpulore store"),
        (newer.disk.file(MAIN_FILE).unwrap(), "newer gpulore (format 3)"),
        (cut_off[..cut_off.len() / 2].to_vec(), "is damaged"),
    ] {
        let (disk, rig) = open(vec![(MAIN_FILE, file)]);
        let refusal = rig.err().unwrap().to_string();
        assert!(refusal.contains(MAIN_FILE) && refusal.contains(cause), "{refusal}");
        assert_eq!(disk.operations(), 0);
    }
}

#[test]
fn a_write_to_a_damaged_hour_has_the_store_repaired_first() {
    let (rig, _) = damaged_in("power_draw_watts samples of GPU-00000000-aaaa on node1 for the hour from 2026-03-01T00");
    // As in a large store, which is not verified after a clean stop.
    rig.store.shared.is_suspect.store(false, std::sync::atomic::Ordering::SeqCst);
    rig.import([samples(&gpu(), T0, SECOND_MS, &[(Metric::Temperature, 50)])]);
    assert!(rig.disk.file("gpulore.redb.damaged").is_some());
    assert!(rig.events(window(0, 1), &[EventKind::Gap])[0].message.contains("power_draw_watts"));
}

#[test]
fn a_backup_that_is_copied_over_the_open_file_is_left_whole_and_recorded_into() {
    let backup = small_store();
    let first = Rig::new();
    first.advance_to(T0 + 2 * DAY_MS);
    first.tick(MINUTE_MS, [1; 65]);
    first.store.set_memo("cursor", "7".into());
    first.store.flush().unwrap();
    assert!(!first.store.is_displaced());
    first.disk.overwrite(MAIN_FILE, backup.clone());
    first.store.close().unwrap();
    assert!(first.store.stranded_samples() == 5 && first.disk.file(MAIN_FILE).unwrap() == backup);

    let mut second = Rig { store: first.store.open_successor().unwrap(), disk: first.disk, clock: first.clock };
    second.store.take_over(&first.store);
    second.restart();
    assert_eq!((second.samples(UTILIZATION).len(), second.store.memo("cursor")), (505, Some("7".into())));
    assert_eq!((first.store.stranded_samples(), second.store.check().unwrap().damaged), (0, vec![]));
}
