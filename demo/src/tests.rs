use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::{JobEnd, ManualClock, Samples, throttle};

use super::*;

const MIDNIGHT: Timestamp = Timestamp(1_772_323_200_000);

fn backfill(recorded_until: Option<Timestamp>, now: Timestamp) -> Vec<Record> {
    let mut records = Vec::new();
    let mut keep = |record| {
        records.push(record);
        Ok(())
    };
    Demo::backfill(recorded_until, now, &mut keep).unwrap();
    records
}

/// One GPU's samples that hold `metric`, each with its value.
fn series(records: &[Record], gpu: usize, metric: Metric) -> Vec<(&Samples, i64)> {
    let uuid = node::uuid(gpu);
    let samples =
        records.iter().filter_map(|record| if let Record::Samples(samples) = record { Some(samples) } else { None });
    let own = samples.filter(|samples| *samples.gpu.id == uuid);
    own.filter_map(|samples| Some((samples, samples.values.iter().find(|value| value.0 == metric)?.1))).collect()
}

fn events(records: &[Record]) -> impl Iterator<Item = &Event> {
    records.iter().filter_map(|record| if let Record::Event(_, event) = record { Some(event) } else { None })
}

#[derive(Default)]
struct Kept(Mutex<Vec<Record>>);

impl Sink for Kept {
    fn record(&self, record: Record) {
        self.0.lock().push(record);
    }
}

#[test]
fn the_first_start_has_two_days_whose_only_holes_are_gap_events() {
    let now = MIDNIGHT + 7 * HOUR_MS + 1234;
    let records = backfill(None, now);
    let power = series(&records, 0, Metric::PowerDraw);
    assert!(now - power[0].0.at >= 2 * DAY_MS && now - power[power.len() - 1].0.at <= 5 * SECOND_MS);
    let holes = power.windows(2).map(|pair| Window::new(pair[0].0.at + pair[0].0.interval_ms, pair[1].0.at));
    let holes: Vec<_> = holes.filter(|hole| hole.length_ms() > 0).collect();
    let gaps = events(&records).filter(|event| event.kind == EventKind::Gap);
    assert_eq!(holes, gaps.map(|gap| Window::new(gap.at, gap.ended_at.unwrap())).collect::<Vec<_>>());
    assert_eq!(holes.len(), 4);

    let energy = series(&records, 0, Metric::Energy);
    let counted = (energy[energy.len() - 1].1 - energy[0].1) as f64;
    let integrated: i64 = power.windows(2).map(|pair| pair[0].1 * (pair[1].0.at - pair[0].0.at) / SECOND_MS).sum();
    assert!(energy.is_sorted_by_key(|sample| sample.1) && (counted / integrated as f64 - 1.0).abs() < 0.01);

    let throttled = series(&records, story::HOT_GPU, Metric::ThrottleReasons);
    let episodes: Vec<_> = events(&records).filter(|event| event.kind == EventKind::Throttle).collect();
    for (samples, mask) in throttled {
        let in_episode =
            episodes.iter().any(|event| Window::new(event.at, event.ended_at.unwrap_or(now)).contains(samples.at));
        assert_eq!(mask as u64 & throttle::SW_THERMAL != 0, in_episode, "{}", samples.at);
    }
}

#[test]
fn any_day_holds_an_xid_and_a_whole_thermal_episode() {
    for minutes in (0..24 * 60).step_by(7) {
        let now = MIDNIGHT + minutes * MINUTE_MS;
        let records = Node::new().events(Window::new(now - DAY_MS, now));
        assert!(events(&records).any(|event| event.xid.is_some() && event.pid.is_some()));
        assert!(events(&records).any(|event| event.at >= now - DAY_MS && event.ended_at.is_some()));
    }
}

#[test]
fn a_restart_continues_the_same_story() {
    let (stopped, now) = (MIDNIGHT + 20 * MINUTE_MS, MIDNIGHT + 30 * MINUTE_MS);
    let (whole, rest) = (backfill(Some(MIDNIGHT), now), backfill(Some(stopped - 1), now));
    let (whole, rest) = (series(&whole, 5, Metric::PowerDraw), series(&rest, 5, Metric::PowerDraw));
    assert!(rest[0].0.at == stopped && whole.ends_with(&rest));
    assert!(series(&backfill(Some(now + HOUR_MS), now), 5, Metric::PowerDraw).is_empty());
}

#[test]
fn several_users_run_pods_and_slurm_jobs() {
    let mut node = Node::new();
    let mut by_user = BTreeMap::<_, BTreeSet<_>>::new();
    for (gpu, hour) in (0..GPU_COUNT).flat_map(|gpu| (0..24).map(move |hour| (gpu, hour))) {
        for row in node.processes(gpu, MIDNIGHT + hour * HOUR_MS) {
            let owner = row.process.pod.clone().or(row.process.slurm_job.clone());
            by_user.entry(row.process.user.clone().unwrap()).or_default().extend(owner);
        }
    }
    assert_eq!(by_user.keys().collect::<Vec<_>>(), ["nlp", "research", "search", "serving", "vision"]);
    assert!(by_user["vision"].len() > 5 && by_user["search"].iter().all(|pod| pod.starts_with("embedder-")));
}

#[test]
fn a_pod_and_a_slurm_job_run_at_every_time_of_day() {
    let mut node = Node::new();
    for at in (0..24 * 60).map(|minute| MIDNIGHT + minute * MINUTE_MS) {
        let running: Vec<_> = (0..GPU_COUNT).flat_map(|gpu| node.processes(gpu, at)).collect();
        assert!(running.iter().any(|row| row.process.pod.is_some()), "no pod at {at}");
        assert!(running.iter().any(|row| row.process.slurm_job.is_some()), "no Slurm job at {at}");
    }
}

#[test]
fn live_answers_are_what_is_recorded_and_stop_ends_the_recording() {
    // In the story's outage, which a start passes over.
    let clock = Arc::new(ManualClock::new(OUTAGE.latest(MIDNIGHT).start + MINUTE_MS));
    let kept = Arc::new(Kept::default());
    let demo = Demo::start("node".into(), 10, kept.clone(), clock.clone());
    clock.advance(25);
    while series(&kept.0.lock(), 3, Metric::PowerDraw).len() < 2 {
        std::thread::yield_now();
    }
    demo.stop();
    let reading = demo.snapshot().unwrap().gpus.remove(3).reading.unwrap();
    let records = kept.0.lock();
    let (samples, milliwatts) = series(&records, 3, Metric::PowerDraw)[1];
    assert_eq!((reading.at, reading.values[&Metric::PowerDraw]), (samples.at, milliwatts as f64 / 1000.0));
    assert_eq!(Arc::strong_count(&kept), 1);
}

#[test]
fn a_demo_that_runs_for_long_has_its_gap_too() {
    let (outage, kept) = (OUTAGE.latest(MIDNIGHT), Arc::new(Kept::default()));
    let mut recorder = Recorder::new(outage.start - HOUR_MS, MINUTE_MS, kept.clone());
    (-2..9).for_each(|minute| recorder.record(outage.start + minute * MINUTE_MS));
    let records = kept.0.lock();
    assert_eq!(series(&records, 0, Metric::PowerDraw).len(), 5);
    assert_eq!(
        events(&records).map(|event| (event.at, event.ended_at)).collect::<Vec<_>>(),
        [(outage.start, Some(outage.end))]
    );
}

#[test]
fn a_job_that_ends_while_the_demo_is_stopped_gets_its_last_account() {
    let records = backfill(Some(MIDNIGHT + 9 * HOUR_MS), MIDNIGHT + 9 * HOUR_MS + 13 * MINUTE_MS);
    let accounts = records.iter().filter_map(|record| if let Record::Job(job) = record { Some(job) } else { None });
    let ended: Vec<_> = accounts.filter_map(|job| job.program.as_deref().zip(job.end)).collect();
    let expected = [
        ("python train_audio.py", JobEnd::Gone),
        ("python distill.py", JobEnd::Gone),
        ("python train.py", JobEnd::Exited { code: 0 }),
    ];
    assert_eq!(ended, expected);
}

#[test]
fn a_gpu_is_allocated_to_one_job_at_a_time_and_every_scheduled_process_has_its_allocation() {
    let mut node = Node::new();
    for at in (0..24 * 60).step_by(5).map(|minute| MIDNIGHT + minute * MINUTE_MS + 1) {
        let all: Vec<_> = scheduler::allocations(Window::new(at, at + 1), Timestamp::EPOCH).collect();
        for gpu in 0..GPU_COUNT {
            let own: Vec<_> = all.iter().filter(|allocation| allocation.has_gpu(&node::uuid(gpu))).collect();
            assert!(own.len() <= 1, "GPU {gpu} at {at}");
            for row in node.processes(gpu, at) {
                let is_scheduled = row.process.slurm_job.is_some() || row.process.pod.is_some();
                assert_eq!(own.iter().any(|allocation| allocation.has_process(&row.process)), is_scheduled);
            }
        }
    }
}
