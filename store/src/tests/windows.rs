//! Windows, steps and percentiles against brute force.

use gpulore_model::time::stands_for_ms;

use super::*;

const METRICS: [Metric; 4] = [UTILIZATION, Metric::PowerDraw, Metric::Temperature, Metric::Energy];

/// A sample in its unit, and how long it stands for.
#[derive(Clone, Copy)]
struct Point {
    at: Timestamp,
    interval: i64,
    stands: i64,
    value: f64,
}

struct Scenario {
    rig: Rig,
    random: fastrand::Rng,
    times: Vec<(Timestamp, i64)>,
    points: [Vec<Point>; 4],
}

fn scenario(seed: u64) -> Scenario {
    let mut random = fastrand::Rng::with_seed(seed);
    // A recorder's samples are regular, and such hours are read without listing their times.
    let is_regular = seed % 5 == 4;
    let regular = (0..6000).map(|n| (T0 + 1_234_567 + n * 3 * SECOND_MS, 3 * SECOND_MS));
    let times = if is_regular { regular.collect() } else { irregular_times(&mut random, 6000) };
    let (mut rig, mut records) = (Rig::new(), Vec::new());
    let (mut points, mut energy, mut degrees) = (<[Vec<Point>; 4]>::default(), 900_000_000_000, -20);
    for &(at, interval) in &times {
        let is_reset = random.u16(..700) == 0 && energy > 1_000_000;
        energy = if is_reset { random.i64(..1000).rem_euclid(1000) } else { energy + random.i64(0..400_000) };
        degrees = if random.u16(..500) == 0 { random.i64(-60..=150) } else { degrees };
        let values = [random.i64(0..=100), random.i64(60_000..700_000), degrees, energy];
        let read: Vec<_> = METRICS
            .into_iter()
            .zip(values)
            .filter(|(metric, _)| *metric == UTILIZATION || is_regular || random.u8(..40) > 0)
            .collect();
        for &(metric, native) in &read {
            let own = &mut points[METRICS.iter().position(|&own| own == metric).unwrap()];
            own.last_mut().into_iter().for_each(|last| last.stands = stands_for_ms(last.at, Some(at), last.interval));
            own.push(Point { at, interval, stands: interval, value: metric.to_unit(native as f64) });
        }
        records.push((at, samples(&gpu(), at, interval, &read)));
    }
    deliver(&mut rig, &mut random, &records);
    Scenario { rig, random, times, points }
}

fn inside(points: &[Point], window: Window) -> &[Point] {
    &points
        [points.partition_point(|point| point.at < window.start)..points.partition_point(|point| point.at < window.end)]
}

fn check_aggregate(found: &Aggregate, metric: Metric, all: &[Point], window: Window, what: &str) {
    let weight =
        |point: &Point| Window::new(point.at, point.at + point.stands).intersect(window).map_or(0, Window::length_ms);
    let points = inside(all, window);
    assert_eq!((found.samples, found.covered_ms), (points.len() as u64, all.iter().map(weight).sum()), "{what}");
    let max = points.iter().map(|point| point.value).reduce(f64::max);
    assert_eq!((found.min, found.max), (points.iter().map(|point| point.value).reduce(f64::min), max), "{what}");
    assert_eq!(found.max_at, points.iter().find(|point| Some(point.value) == max).map(|point| point.at), "{what}");
    assert_eq!(found.resolution_ms, points.iter().map(|point| point.interval).max().unwrap_or(0), "{what}");
    let total: i64 = points.iter().map(weight).sum();
    if total == 0 {
        return assert_eq!((found.mean, found.percentiles, found.increase), (None, None, None), "{what}");
    }
    let average = |of: &dyn Fn(f64) -> f64| {
        points.iter().map(|point| of(point.value) * weight(point) as f64).sum::<f64>() / total as f64
    };
    let mean = average(&|value| value);
    assert_close(found.mean, Some(mean), 1e-6, what);
    if metric.is_counter() {
        let steps = points.windows(2).map(|pair| (pair[0].value, pair[1].value));
        assert_eq!(found.resets, Some(steps.clone().filter(|(from, to)| to < from).count() as u64), "{what}");
        return assert_close(
            found.increase,
            Some(steps.map(|(from, to)| if to < from { to } else { to - from }).sum()),
            0.01,
            what,
        );
    }
    assert_close(found.stddev, Some(average(&|value| (value - mean).powi(2)).sqrt()), 1e-4, what);
    assert_eq!(found.approximate, window.length_ms() > DAY_MS, "{what}");
    let mut sorted = points.to_vec();
    sorted.sort_by(|a, b| a.value.total_cmp(&b.value));
    for (percent, found_value) in [50, 95, 99].into_iter().zip(found.percentiles.unwrap()) {
        let mut reached = 0;
        let exact = sorted.iter().find(|point| {
            reached += weight(point);
            reached * 100 >= total * percent
        });
        let exact = exact.unwrap().value;
        assert_close(Some(found_value), Some(exact), if found.approximate { exact.abs() / 100.0 } else { 0.0 }, what);
    }
}

#[test]
fn any_window_agrees_with_brute_force() {
    for seed in 0..5 {
        let Scenario { rig, mut random, times, points } = scenario(seed);
        for window in std::iter::repeat_with(|| some_window(&mut random, &times)).take(25).chain([Window::ALL]) {
            for (metric, points) in METRICS.into_iter().zip(&points) {
                let what = format!("seed {seed}, {metric:?}, {window:?}");
                let whole = rig.aggregate(metric, window);
                check_aggregate(&whole, metric, points, window, &what);
                // A peak takes a shorter way, through rollups.
                let peak = rig.reader().aggregates(&[series(metric)], window, Detail::Peak).unwrap().remove(0);
                let Aggregate { stddev, percentiles, approximate, .. } = whole;
                check_aggregate(&Aggregate { stddev, percentiles, approximate, ..peak }, metric, points, window, &what);
            }
        }
    }
}

#[test]
fn any_steps_agree_with_brute_force() {
    for seed in 10..15 {
        let Scenario { rig, mut random, times, points } = scenario(seed);
        for _ in 0..25 {
            let window = some_window(&mut random, &times);
            let minutes = [1, 5, 7, 30, 60, 90, 1440].map(|minutes| minutes * MINUTE_MS);
            let step_ms = random.choice([&[777, 15 * SECOND_MS][..], &minutes].concat()).unwrap();
            let steps = if window.length_ms() / step_ms < 3000 {
                Steps { window, step_ms }
            } else {
                Steps::round(window, 2000, 1)
            };
            let found = rig.reader().steps(&METRICS.map(series), steps).unwrap();
            for (found, points) in found.iter().zip(&points) {
                assert_eq!(found.len(), steps.count());
                for (index, found) in found.iter().enumerate() {
                    let points = inside(points, steps.span(index));
                    assert_eq!(found.is_some(), !points.is_empty(), "seed {seed}, {steps:?}, step {index}");
                    let Some(found) = found else { continue };
                    let values = || points.iter().map(|point| point.value);
                    let covered_ms = points.iter().map(|point| point.stands).sum::<i64>();
                    let (min, max) = (values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max));
                    let expected = Step { min, max, last: values().next_back().unwrap(), covered_ms, mean: found.mean };
                    assert_eq!(*found, expected, "seed {seed}, {steps:?}, step {index}");
                    let mean =
                        points.iter().map(|point| point.value * point.stands as f64).sum::<f64>() / covered_ms as f64;
                    assert_close(Some(found.mean), Some(mean), 1e-6, "mean");
                }
            }
        }
    }
}

#[test]
fn samples_and_readings_are_those_that_were_recorded() {
    for seed in 20..24 {
        let Scenario { rig, mut random, times, points } = scenario(seed);
        for (metric, points) in METRICS.into_iter().zip(&points) {
            assert!(
                rig.samples(metric) == points.iter().map(|point| (point.at, point.value)).collect::<Vec<_>>(),
                "seed {seed}"
            );
        }
        let reader = rig.reader();
        for _ in 0..200 {
            let (near, interval) = times[random.usize(..times.len())];
            let at = near + random.i64(-1..3 * interval);
            let standing = points[0].iter().find(|point| (point.at..point.at + point.stands).contains(&at));
            let reading = reader.readings_at(&[GpuId(0)], at).unwrap().remove(0);
            let found = reading.and_then(|reading| reading.values.get(&UTILIZATION).copied());
            assert_eq!(found, standing.map(|point| point.value), "seed {seed}, {at}");
        }
    }
}

#[test]
fn a_slow_series_neither_stretches_the_record_nor_fills_a_gap() {
    let mut rig = Rig::new();
    rig.store.record(samples(&gpu(), T0, 10 * SECOND_MS, &[(Metric::EccCorrected, 0)]));
    rig.tick(SECOND_MS, [1, 2, 3]);
    for _ in 0..2 {
        assert_eq!((rig.gpus()[0].recorded, rig.gpus()[0].interval_ms), (Some(window(0, 3000)), SECOND_MS));
        let values_at =
            |ms| rig.reader().readings_at(&[GpuId(0)], T0 + ms).unwrap().remove(0).map(|found| found.values.len());
        assert_eq!([values_at(2999), values_at(3000)], [Some(2), None]);
        rig.restart();
    }
}

#[test]
fn a_long_window_reads_little_more_than_its_edges() {
    let mut rig = Rig::new();
    let mut random = fastrand::Rng::with_seed(1);
    rig.import(
        (0..20 * 8640)
            .map(|n| samples(&gpu(), T0 + n * 10_000, 10_000, &[(Metric::PowerDraw, random.i64(0..700_000))])),
    );
    rig.restart();
    let before = rig.disk.bytes_read();
    assert_eq!(rig.aggregate(Metric::PowerDraw, window(15_000, 20 * DAY_MS - 15_000)).samples, 20 * 8640 - 3);
    assert!(rig.disk.bytes_read() - before < rig.store.shared.allocated_bytes() / 4);
}

#[test]
fn a_reader_keeps_the_summaries_of_its_own_commit_while_later_ones_are_read() {
    let rig = Rig::new();
    let highest =
        |reader: &dyn Reader| reader.aggregates(&[series(UTILIZATION)], Window::ALL, Detail::Max).unwrap()[0].max;
    rig.import(log(0, SECOND_MS, [10, 20]));
    let earlier = rig.reader();
    assert_eq!(highest(&*rig.reader()), Some(20.0));
    rig.import(log(HOUR_MS, SECOND_MS, [90]));
    assert_eq!([highest(&*rig.reader()), highest(&*earlier), highest(&*rig.reader())], [90.0, 20.0, 90.0].map(Some));
}

#[test]
fn absurd_requests_are_refused_or_empty() {
    let rig = Rig::new();
    rig.tick(SECOND_MS, [1]);
    let everything = Window::new(Timestamp(i64::MIN), Timestamp(i64::MAX));
    assert_eq!(rig.aggregate(UTILIZATION, everything).samples, 1);
    assert_eq!(rig.aggregate(UTILIZATION, window(5, -5)), Aggregate::default());
    assert!(rig.processes(everything).is_empty() && rig.events(everything, &[EventKind::ProcessExited]).is_empty());
    let reader = rig.reader();
    assert_eq!(reader.readings_at(&[GpuId(0), GpuId(u32::MAX)], Timestamp(i64::MAX)).unwrap(), [None, None]);
    assert!(matches!(
        reader.steps(&[series(UTILIZATION)], Steps { window: Window::ALL, step_ms: 1 }),
        Err(ReadError::Refused(_))
    ));
    assert_eq!(
        reader.steps(&[series(UTILIZATION)], Steps { window: Window::ALL, step_ms: i64::MAX }).unwrap()[0].len(),
        1
    );
}

#[test]
fn a_counter_that_dips_or_leaps_is_not_reset_and_bills_nothing() {
    const HIGH: i64 = 1_000_000_000_000;
    // The values before and after an hour's end, so that both a summary and the joining of two are tried.
    for (values, joules, resets) in [
        ([HIGH, HIGH - 1, HIGH - 2, HIGH + 998], 1.0, 0),
        ([900, 899, 898, 1898], 1.0, 0),
        ([HIGH, HIGH / 2, HIGH, HIGH + 1000], 1.0, 0),
        ([HIGH, 0, HIGH, HIGH + 1000], 1.0, 1),
        ([HIGH, HIGH + 1000, 2000, 3000], 4.0, 1),
    ] {
        let mut rig = Rig::new();
        for (second, value) in (3598..).zip(values) {
            rig.store.record(samples(&gpu(), T0 + second * SECOND_MS, SECOND_MS, &[(Metric::Energy, value)]));
        }
        for _ in 0..2 {
            let found = rig.aggregate(Metric::Energy, Window::ALL);
            assert_eq!((found.increase, found.resets), (Some(joules), Some(resets)), "{values:?}");
            let usage = rig.reader().usage(&[GpuId(0)], Window::ALL, Grouping::Gpu).unwrap()[0].usage;
            assert_close(usage.energy_joules, Some(joules), 1e-9, "usage");
            rig.restart();
        }
    }
}
