//! Each page of a small store is zeroed, and then has a bit flipped.
//!
//! A seeded few are tried. `GPULORE_EVERY_PAGE=1` tries all, and `--nocapture` shows the figures.

use std::collections::BTreeMap;

use super::damage::answers;
use super::*;
use crate::file::PAGE_BYTES;
use crate::file::database::MAIN_FILE;

const METRICS: [Metric; 3] = [UTILIZATION, Metric::PowerDraw, Metric::ProcessCount];
const NOW: Timestamp = Timestamp(T0.0 + 3 * DAY_MS);

/// Recorded and imported hours on either side of midnight, written by many commits, so that freed pages hold older
/// versions of most rows. The first hour has expired.
fn sound_store() -> Vec<u8> {
    let rig = Rig::with(|options| options.retention_ms = Some(DAY_MS));
    let mut random = fastrand::Rng::with_seed(1);
    let lab = GpuKey { host: Some("lab".into()), id: "0".into() };
    let mut log = Vec::new();
    for hour in [0, 1].into_iter().chain(16..29) {
        rig.advance_to(T0 + hour * HOUR_MS);
        for at in (0..900).map(|n| T0 + hour * HOUR_MS + n * 4000) {
            let mut noise = || [(UTILIZATION, random.i64(0..=100)), (Metric::PowerDraw, random.i64(0..700_000))];
            rig.store.record(samples(&gpu(), at, 4000, &noise()));
            log.push(samples(&lab, at, 4000, &noise()));
            rig.store.record(list(at, 4000, &[(&process(hour as u32 / 3, "ada"), random.u32(..9))]));
        }
        rig.store
            .record(Record::Event(Some(gpu()), Event::new(rig.clock.now(), EventKind::Xid, Severity::Info, "xid")));
        rig.store.keep(findings::episode("leak", 0, (hour == 28).then_some(DAY_MS)));
        rig.store.set_memo("cursor", hour.to_string());
        rig.clock.advance(HOUR_MS);
        rig.store.flush().unwrap();
    }
    rig.import(log);
    rig.clock.step_to(rig.clock.now() + HOUR_MS);
    rig.store.expire().unwrap();
    rig.store.close().unwrap();
    rig.disk.file(MAIN_FILE).unwrap()
}

fn open(file: &[u8], mode: Mode) -> Rig {
    let disk = MemoryDisk::holding([(MAIN_FILE, file.to_vec())]);
    Rig::on(disk, Arc::new(ManualClock::new(NOW)), |options| options.mode = mode).unwrap()
}

fn all_samples(rig: &Rig) -> BTreeMap<(SeriesId, Timestamp), f64> {
    let series: Vec<_> =
        [0, 1].into_iter().flat_map(|gpu| METRICS.map(|metric| SeriesId { gpu: GpuId(gpu), metric })).collect();
    let found = series.iter().zip(rig.reader().samples(&series, Window::ALL).unwrap());
    found.flat_map(|(&series, samples)| samples.into_iter().map(move |(at, value)| ((series, at), value))).collect()
}

struct Sound {
    samples: BTreeMap<(SeriesId, Timestamp), f64>,
    answers: Vec<Option<String>>,
}

impl Sound {
    /// The share of the samples that `rig` has. None is wrong, and no answer is unless it says that it is incomplete.
    fn share_in(&self, rig: &Rig, what: &str) -> f64 {
        let found = all_samples(rig);
        assert!(found.iter().all(|(key, value)| self.samples.get(key) == Some(value)), "{what}");
        // The last answer is the events, which now also tell of the damage.
        for (found, expected) in answers(&rig.store).iter().zip(&self.answers).rev().skip(1) {
            assert!(found.is_none() || found == expected, "{what}: {found:?} is not {expected:?}");
        }
        found.len() as f64 / self.samples.len() as f64
    }

    /// Returns the share of the samples that a repair brings back.
    fn try_damaged(&self, file: &[u8], what: &str) -> f64 {
        let read = open(file, Mode::Read);
        let readable = self.share_in(&read, what);
        let mut copy = Vec::new();
        let lost = read.store.backup_with_report(&mut copy).expect(what).lost;
        assert!(readable == 1.0 || !lost.is_empty(), "{what}");
        assert_eq!(read.disk.operations(), 0, "{what}");

        let disk = MemoryDisk::holding([(MAIN_FILE, file.to_vec())]);
        let clock = Arc::new(ManualClock::new(NOW));
        let store = Store::open_on(
            Arc::new(disk.clone()),
            &std::env::temp_dir(),
            Options::new(HOST, clock.clone()),
            Some(&|_| {}),
        );
        let mut repaired = Rig { store: store.expect(what), disk, clock };
        let report = repaired.store.repair(&|_| {}).expect(what);
        repaired.restart();
        let kept_as = if report.kept_as.is_some() { "gpulore.redb.damaged" } else { MAIN_FILE };
        assert!(repaired.disk.file(kept_as).unwrap() == file, "{what}");
        assert!(readable == 1.0 || report.lost.iter().any(|loss| loss.host.is_some()), "{what}");
        // Counts of processes can be read without their lists, but are copied only with them.
        let has_lost_lists = report.lost.iter().any(|loss| loss.message.starts_with("The process_count samples"));
        let mut least = readable;
        for rig in [repaired, open(&copy, Mode::Read)] {
            assert_eq!(rig.store.check().unwrap().damaged, Vec::<String>::new(), "{what}");
            least = least.min(self.share_in(&rig, what));
            assert!(least == readable || has_lost_lists, "{what}");
            let has_records = rig.events(Window::ALL, &[EventKind::Xid]).len() == 15
                && rig.reader().episodes(&[GpuId(0)], Window::ALL).unwrap().len() == 1;
            assert!(has_records || !report.lost.is_empty(), "{what}");
        }

        let mut recording = open(file, Mode::Record);
        recording.tick(SECOND_MS, [77]);
        recording.restart();
        assert_eq!(recording.disk.file("gpulore.journal"), None, "{what}");
        assert_eq!(recording.samples(UTILIZATION).last(), Some(&(NOW, 77.0)), "{what}");
        least
    }
}

#[test]
fn whichever_page_is_damaged_no_value_is_wrong_and_nine_tenths_come_back() {
    let file = sound_store();
    let rig = open(&file, Mode::Read);
    let sound = Sound { samples: all_samples(&rig), answers: answers(&rig.store) };
    assert!(sound.answers.iter().all(Option::is_some) && rig.aggregate(UTILIZATION, window(0, 1)).widened);
    assert_eq!(sound.try_damaged(&file[..file.len() - 1], "a byte short"), 1.0);

    let mut random = fastrand::Rng::with_seed(1);
    let pages = file.chunks(PAGE_BYTES).enumerate().filter(|(_, page)| page.iter().any(|&byte| byte != 0));
    let mut pages: Vec<usize> = pages.map(|(number, _)| number * PAGE_BYTES).collect();
    if std::env::var_os("GPULORE_EVERY_PAGE").is_none() {
        random.shuffle(&mut pages[1..]);
        pages.truncate(6);
    }
    let mut shares = Vec::new();
    for &page in &pages {
        let mut zeroed = file.clone();
        zeroed[page..page + PAGE_BYTES].fill(0);
        let used = file[page..page + PAGE_BYTES].iter().rposition(|&byte| byte != 0).unwrap();
        let at = page + random.usize(..=used);
        let mut flipped = file.clone();
        flipped[at] ^= 1 << random.u8(..8);
        for (damaged, what) in [(zeroed, format!("page at {page}")), (flipped, format!("bit at {at}"))] {
            let share = sound.try_damaged(&damaged, &what);
            assert!(share >= 0.9, "{what}: {share}");
            shares.push(share);
        }
    }
    println!(
        "{} pages, {} samples: all came back in {} of {} cases, and {:.1}% in the worst",
        pages.len(),
        sound.samples.len(),
        shares.iter().filter(|&&share| share == 1.0).count(),
        shares.len(),
        shares.iter().copied().fold(1.0, f64::min) * 100.0,
    );
}

#[test]
fn hours_are_found_by_their_headers_when_every_row_of_theirs_is_gone() {
    let mut file = sound_store();
    let expected = all_samples(&open(&file, Mode::Read));
    // The header, and each leaf whose keys have the eight bytes of an hour's or a day's.
    for (number, page) in file.chunks_mut(PAGE_BYTES).enumerate() {
        let keys_begin = 4 + 8 * usize::from(page[2]);
        if number == 0 || page[0] == 1 && page[4..8] == (keys_begin as u32 + 8).to_le_bytes() {
            page.fill(0);
        }
    }
    let rig = open(&file, Mode::Record);
    let found = all_samples(&rig);
    assert!(expected.iter().all(|(key, value)| found.get(key) == Some(value)));
    assert_eq!(
        (rig.processes(window(16 * HOUR_MS, 2 * DAY_MS)).len(), rig.store.check().unwrap().damaged),
        (5, vec![])
    );
}
