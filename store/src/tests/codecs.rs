use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::codec::chunk::Timeline;
use crate::codec::histogram::Histogram;
use crate::codec::minutes::{self, Rollup};
use crate::codec::{Sample, integers};

const LARGEST: i64 = 1_000_000_000_000_000;

/// Plateaus, noise, patterns and extremes, so that each form is the smallest for some.
fn sequences() -> impl Strategy<Value = Vec<i64>> {
    prop_oneof![
        vec(-LARGEST..LARGEST, 0..300),
        (vec(0..100_i64, 0..2000), 1..1000_i64).prop_map(|(noise, unit)| noise.iter().map(|n| n * unit + 7).collect()),
        vec((-5..500_i64, 1..200_usize), 0..20)
            .prop_map(|runs| runs.into_iter().flat_map(|(v, n)| vec![v; n]).collect()),
        (vec(0..70_000_i64, 1..40), 1..80_usize).prop_map(|(pattern, times)| pattern.repeat(times)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn integers_come_back_as_they_were(values in sequences()) {
        prop_assert_eq!(integers::decode(&integers::encode(&values)).unwrap(), values);
    }

    #[test]
    fn the_first_integers_can_be_read_alone(values in sequences(), most in 0..2500_usize) {
        let first = integers::decode_first(&integers::encode(&values), most).unwrap();
        prop_assert_eq!(first, &values[..most.min(values.len())]);
    }

    #[test]
    fn timelines_come_back_as_they_were(seed: u64, count in 1..2000_usize) {
        let times = irregular_times(&mut fastrand::Rng::with_seed(seed), count);
        let (at, intervals) = times[..count].iter().map(|(at, interval)| (at.0, *interval)).unzip();
        let timeline = Timeline { at, intervals };
        prop_assert_eq!(Timeline::decode(&timeline.encode()).unwrap(), timeline);
    }

    #[test]
    fn minutes_come_back_as_they_were(mut rows in vec((0..HOUR_MS, -60..5_000_000_i64, 0..2000_i64), 1..400), first in 0..30_i64, end in 30..=60_i64) {
        rows.sort_unstable();
        let bytes = minutes::encode(0, rows.iter().map(|&(at, value, weight)| (Sample { at, value, interval: 1 }, weight)));
        for wanted in [0..60, first..end] {
            let (mut expected, mut found) = ([Rollup::EMPTY; 60], [Rollup::EMPTY; 60]);
            let inside = rows.iter().filter(|row| wanted.contains(&(row.0 / MINUTE_MS)));
            inside.for_each(|&(at, value, weight)| expected[(at / MINUTE_MS) as usize].extend(Rollup::of(value, weight)));
            minutes::decode(bytes.as_ref().unwrap(), wanted, |minute, cell| found[minute as usize] = cell).unwrap();
            prop_assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_histogram_places_any_value_within_one_percent(value in prop_oneof![-128..300_i64, 0..LARGEST]) {
        let (mut written, mut read) = (Histogram::default(), Histogram::default());
        written.add(value, 1000);
        read.add_encoded(&written.encode()).unwrap();
        let bucket = read.rank(50).unwrap().values;
        prop_assert!(bucket.contains(&value));
        prop_assert!((bucket.end() - bucket.start()) as f64 / 2.0 <= value.abs() as f64 / 100.0);
    }
}

#[test]
fn more_differences_than_the_count_says_are_damage() {
    let mut bytes = integers::encode(&[1, 2, 4]);
    bytes[1] -= 1;
    assert!(integers::decode(&bytes).is_err());
}

#[test]
fn a_constant_hour_on_a_grid_takes_a_few_bytes() {
    let timeline = Timeline { at: (0..3600).map(|n| T0.0 + n * SECOND_MS).collect(), intervals: vec![SECOND_MS; 3600] };
    assert!(timeline.encode().len() + integers::encode(&[81_920; 3600]).len() < 32);
}
