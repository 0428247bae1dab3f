//! Random lives of a store, against a reference that knows the true time and so what must still be there.
//!
//! The wall clock goes wrong both ways, while the store is open and while it is closed, but is right again within a
//! day of running. `GPULORE_MODEL_SEEDS` says how many lives are tried.

use std::collections::BTreeMap;

use super::*;

const RETENTION_MS: i64 = 3 * DAY_MS;
const INTERVAL_MS: i64 = 10 * MINUTE_MS;

struct Life {
    rig: Rig,
    random: fastrand::Rng,
    cap: Option<u64>,
    true_now: Timestamp,
    /// For how long the store has run on a wrong clock.
    wrong_for_ms: i64,
    /// By their stamps: the value, and the true time at which it was recorded.
    recorded: BTreeMap<Timestamp, (f64, Timestamp)>,
    /// Those that the cap has taken with good cause.
    evicted: BTreeMap<Timestamp, f64>,
    imports: u32,
}

impl Life {
    fn figure(&self, name: &str) -> usize {
        self.rig.store.figures().into_iter().find(|figure| figure.0 == name).unwrap().1 as usize
    }

    fn stored(&self) -> BTreeMap<Timestamp, f64> {
        self.rig.samples(UTILIZATION).into_iter().collect()
    }

    fn imported_samples(&self) -> usize {
        let series: Vec<_> =
            (1..=self.imports).map(|gpu| SeriesId { gpu: GpuId(gpu), metric: Metric::PcieTx }).collect();
        self.rig.reader().samples(&series, Window::ALL).unwrap().iter().map(Vec::len).sum()
    }

    fn reopen(&mut self, disk: MemoryDisk, wall: Timestamp, set: impl FnOnce(&mut Options)) {
        self.rig = Rig::on(disk, Arc::new(ManualClock::new(wall)), set).unwrap();
    }

    fn some_clock(&mut self) -> Timestamp {
        let error_ms = self.random.choice([0, 0, 2 * HOUR_MS, 2 * DAY_MS, 45 * DAY_MS, 900 * DAY_MS]).unwrap();
        self.true_now + if self.random.bool() { error_ms } else { -error_ms }
    }

    /// Every sample is stored or counted, and one for a time that never had any is stored.
    fn record(&mut self) {
        let before = self.stored();
        let dropped = self.figure("dropped_samples");
        let mut offered = Vec::new();
        for _ in 0..self.random.usize(1..40) {
            let value = self.random.i64(0..=100);
            offered.push((self.rig.clock.now(), value as f64, self.true_now));
            self.rig.tick(INTERVAL_MS, [value]);
            self.true_now = self.true_now + INTERVAL_MS;
            self.wrong_for_ms += if self.rig.clock.now() == self.true_now { 0 } else { INTERVAL_MS };
        }
        self.rig.store.shared.count_dropped().unwrap();
        self.rig.store.flush().unwrap();
        let after = self.stored();
        assert_eq!(after.len() - before.len() + self.figure("dropped_samples") - dropped, offered.len());
        let is_fresh = |at: Timestamp| self.recorded.range(at - 2 * HOUR_MS..at + 2 * HOUR_MS).next().is_none();
        assert!(offered.iter().all(|&(at, ..)| after.contains_key(&at) || !is_fresh(at)));
        let is_new = |at: &Timestamp| after.contains_key(at) && !before.contains_key(at);
        self.recorded
            .extend(offered.into_iter().filter(|own| is_new(&own.0)).map(|(at, value, when)| (at, (value, when))));
    }

    fn import(&mut self) {
        self.expire();
        let before = self.stored();
        let log = GpuKey { host: Some(format!("lab{}", self.imports).into()), id: "0".into() };
        let count = self.random.choice([10, 5000, 30_000]).unwrap();
        let noise = |n| samples(&log, T0 - n * SECOND_MS, SECOND_MS, &[(Metric::PcieTx, self.random.i64(0..1 << 30))]);
        let records: Vec<_> = (0..count).map(noise).collect();
        match self.rig.try_import(records) {
            Ok(added) => assert_eq!(added, count as u64),
            Err(refusal) => assert!(self.cap.is_some() && refusal.to_string().contains("--max-size"), "{refusal}"),
        }
        self.imports += 1;
        assert_eq!(self.stored(), before);
    }

    fn expire(&mut self) {
        let before = self.stored();
        let evictions = self.figure("evicted_gpu_hours");
        self.rig.store.expire().unwrap();
        if self.figure("evicted_gpu_hours") > evictions && self.rig.gpus().iter().all(|gpu| !gpu.imported) {
            assert!(self.cap.is_some());
            let after = self.stored();
            self.evicted.extend(before.into_iter().filter(|(at, _)| !after.contains_key(at)));
        }
    }

    fn step(&mut self) {
        match self.random.u8(..10) {
            0 => {
                let wall = self.some_clock();
                self.rig.clock.step_to(wall);
            }
            1 | 2 => {
                let disk = if self.random.bool() { self.rig.disk.synced() } else { self.rig.disk.clone() };
                self.rig.store.close().unwrap();
                self.true_now = self.true_now + self.random.choice([0, HOUR_MS, DAY_MS]).unwrap();
                let wall = self.some_clock();
                self.reopen(disk, wall, |options| options.mode = Mode::Record);
            }
            3 => {
                // A question or an import whose flags would keep nothing.
                let mode = self.random.choice([Mode::Read, Mode::Amend]).unwrap();
                let wall = self.rig.clock.now();
                self.rig.store.close().unwrap();
                self.reopen(self.rig.disk.clone(), wall, |options| {
                    options.mode = mode;
                    options.retention_ms = Some(1);
                    options.max_bytes = Some(1);
                });
                self.expire();
                self.rig.restart();
            }
            4 => self.import(),
            _ => self.record(),
        }
        if self.wrong_for_ms > DAY_MS / 2 {
            self.rig.clock.step_to(self.true_now);
            self.wrong_for_ms = 0;
            self.record();
        }
        self.expire();
        let stored = self.stored();
        assert!(stored.iter().all(|(at, value)| self.recorded[at].0 == *value));
        for (at, &(_, when)) in &self.recorded {
            let may_be_gone = self.true_now - when >= RETENTION_MS || self.evicted.contains_key(at);
            assert!(may_be_gone || stored.contains_key(at), "{at}, recorded at {when}, is gone at {}", self.true_now);
        }
    }
}

#[test]
fn recorded_history_goes_only_by_its_retention_and_the_cap() {
    let seeds = std::env::var("GPULORE_MODEL_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        let cap = (seed % 2 == 1).then_some(400 << 10);
        let rig = Rig::with(|options| {
            options.retention_ms = Some(RETENTION_MS);
            options.max_bytes = cap;
        });
        let mut life = Life {
            rig,
            random: fastrand::Rng::with_seed(seed),
            cap,
            true_now: T0,
            wrong_for_ms: 0,
            recorded: BTreeMap::new(),
            evicted: BTreeMap::new(),
            imports: 0,
        };
        life.record();
        (0..70).for_each(|_| life.step());

        // And it does go in the end, whatever the clock has done.
        life.rig.store.close().unwrap();
        life.rig.restart();
        life.rig.clock.advance(3000 * DAY_MS);
        life.rig.store.expire().unwrap();
        assert_eq!((life.stored().len(), life.imported_samples()), (0, 0));
    }
}
