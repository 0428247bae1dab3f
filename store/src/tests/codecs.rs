use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::codec::chunk::Timeline;
use crate::codec::histogram::Histogram;
use crate::codec::integers::Integers;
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
        // Noise whose width changes, up to and past the widest that blocks take.
        vec((0..44_u32, 1..400_usize, any::<u64>()), 1..8).prop_map(|pieces| {
            let piece = |(bits, count, seed): (u32, usize, u64)| {
                let mut random = fastrand::Rng::with_seed(seed);
                (0..count).map(move |_| random.i64(0..1 << bits))
            };
            pieces.into_iter().flat_map(piece).collect()
        }),
        vec(0..700_000_i64, 0..2000).prop_map(|growth| integers::accumulate(growth, 1 << 40)),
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
    fn any_stretches_of_integers_can_be_read_alone(values in sequences(), stretches in vec((0..2500_usize, 0..700_usize), 4)) {
        let stored = Integers::parse(&integers::encode(&values)).unwrap();
        for (start, len) in stretches {
            let start = start % (values.len() + 1);
            let range = start..values.len().min(start + len);
            prop_assert_eq!(stored.get(range.clone()).unwrap(), &values[range]);
        }
    }

    #[test]
    fn no_wrong_byte_makes_reading_integers_panic(values in sequences(), place in 3..400_usize, byte: u8) {
        let mut bytes = integers::encode(&values);
        let place = place.min(bytes.len() - 1);
        bytes[place] = byte;
        prop_assert!(integers::decode(&bytes).ok().is_none_or(|found| found.len() == values.len()));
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
fn noise_takes_little_more_than_its_entropy() {
    let mut random = fastrand::Rng::with_seed(1);
    // A flicker of one about a level has 1.58 bits, and a walk with steps of up to 5 W, in hundredths, has 9.97.
    // The blocks' headers add 0.2.
    let flicker: Vec<i64> = (0..3600).map(|_| random.i64(94..=96)).collect();
    let walk = integers::accumulate((0..3600).map(|_| random.i64(-500..=500) * 10).collect(), 400_000);
    for (values, entropy) in [(flicker, 1.58), (walk, 9.97)] {
        let bits = integers::encode(&values).len() as f64 * 8.0 / 3600.0;
        assert!((entropy..entropy * 1.02 + 0.2).contains(&bits), "{bits} bits for {entropy}");
    }
}

#[test]
fn a_constant_hour_on_a_grid_takes_a_few_bytes() {
    let timeline = Timeline { at: (0..3600).map(|n| T0.0 + n * SECOND_MS).collect(), intervals: vec![SECOND_MS; 3600] };
    assert!(timeline.encode().len() + integers::encode(&[81_920; 3600]).len() < 32);
}
