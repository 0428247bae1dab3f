//! An hour of a series, minute by minute, bit-packed so that reading it costs far less than reading its samples.

use std::ops::Range;

use gpulore_model::time::MINUTE_MS;

use crate::codec::varint::{put_varint, take_varint, unzigzag, zigzag};
use crate::codec::{Sample, common_divisor};
use crate::error::{Fault, Result};

/// An hour with fewer samples is as quick to read whole.
pub(crate) const WORTHWHILE_SAMPLES: usize = 180;
const MINUTES: usize = 60;
/// So that one unaligned 64-bit load holds any number.
const MAX_BITS: u32 = 56;

/// Samples that are stamped in one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rollup {
    pub min: i64,
    pub max: i64,
    pub last: i64,
    pub weight: i64,
    pub sum: f64,
}

impl Rollup {
    pub const EMPTY: Self = Self { min: i64::MAX, max: i64::MIN, last: 0, weight: 0, sum: 0.0 };

    #[inline]
    pub fn of(value: i64, weight: i64) -> Self {
        Self { min: value, max: value, last: value, weight, sum: value as f64 * weight as f64 }
    }

    pub fn is_empty(&self) -> bool {
        self.min > self.max
    }

    /// Joins on the samples that come next.
    #[inline]
    pub fn extend(&mut self, next: Self) {
        let (weight, sum) = (self.weight + next.weight, self.sum + next.sum);
        *self = Self { min: self.min.min(next.min), max: self.max.max(next.max), last: next.last, weight, sum };
    }
}

/// The bytes for weighted samples of the hour that begins at `start`, or `None` if a number is too wide to pack.
pub(crate) fn encode(start: i64, samples: impl Iterator<Item = (Sample, i64)>) -> Option<Vec<u8>> {
    // Whole sums, so that their common divisor can be found.
    let mut minutes = [(Rollup::EMPTY, 0_i128); MINUTES];
    for (sample, weight) in samples {
        let (rollup, sum) = minutes.get_mut(((sample.at - start) / MINUTE_MS) as usize)?;
        rollup.extend(Rollup::of(sample.value, weight));
        *sum += i128::from(sample.value) * i128::from(weight);
    }
    let mut bytes = Vec::new();
    let absent = minutes.iter().rev().fold(0, |mask, (rollup, _)| mask << 1 | u64::from(rollup.is_empty()));
    put_varint(&mut bytes, absent);
    let mut columns: [Vec<i64>; 5] = Default::default();
    for (rollup, sum) in minutes.iter().filter(|(rollup, _)| !rollup.is_empty()) {
        let excess = i64::try_from(sum - i128::from(rollup.min) * i128::from(rollup.weight)).ok()?;
        let row = [rollup.weight, rollup.min, rollup.max - rollup.min, rollup.last - rollup.min, excess];
        columns.iter_mut().zip(row).for_each(|(column, number)| column.push(number));
    }
    columns.iter().try_for_each(|column| pack(&mut bytes, column))?;
    Some(bytes)
}

/// Shows `visit` each of the `wanted` minutes that has samples. Minutes go by their number in the hour.
#[inline]
pub(crate) fn decode(mut bytes: &[u8], wanted: Range<i64>, mut visit: impl FnMut(i64, Rollup)) -> Result<()> {
    let mut present = !take_varint(&mut bytes)? & ((1 << MINUTES) - 1);
    let count = present.count_ones() as usize;
    let mut columns = [[0; MINUTES]; 5];
    columns.iter_mut().try_for_each(|column| unpack(&mut bytes, &mut column[..count]))?;
    let [weight, min, range, last, excess] = &columns;
    let before = |minute: i64| (1 << minute.clamp(0, MINUTES as i64)) - 1;
    let [first_row, end_row] =
        [wanted.start, wanted.end].map(|minute| (present & before(minute)).count_ones() as usize);
    present &= !before(wanted.start);
    for row in first_row..end_row.min(MINUTES) {
        let (min, weight) = (min[row], weight[row]);
        let sum = min as f64 * weight as f64 + excess[row] as f64;
        visit(
            present.trailing_zeros().into(),
            Rollup { min, max: min + range[row], last: min + last[row], weight, sum },
        );
        present &= present - 1;
    }
    Ok(())
}

fn pack(bytes: &mut Vec<u8>, numbers: &[i64]) -> Option<()> {
    let base = *numbers.iter().min()?;
    let unit = common_divisor(numbers.iter().map(|number| number - base));
    let bits = i64::BITS - ((numbers.iter().max()? - base) / unit).leading_zeros();
    put_varint(bytes, zigzag(base));
    bytes.push(bits as u8);
    if bits > 0 {
        put_varint(bytes, unit as u64);
    }
    let (mut pending, mut pending_bits) = (0_u128, 0);
    for number in numbers {
        pending |= (((number - base) / unit) as u128) << pending_bits;
        pending_bits += bits;
        while pending_bits >= 8 {
            bytes.push(pending as u8);
            (pending, pending_bits) = (pending >> 8, pending_bits - 8);
        }
    }
    bytes.extend((pending_bits > 0).then_some(pending as u8));
    (bits <= MAX_BITS).then_some(())
}

fn unpack(bytes: &mut &[u8], numbers: &mut [i64]) -> Result<()> {
    let base = unzigzag(take_varint(bytes)?);
    let bits = *bytes.split_off_first().filter(|&&bits| u32::from(bits) <= MAX_BITS).ok_or(Fault::Damaged)? as usize;
    if bits == 0 {
        numbers.fill(base);
        return Ok(());
    }
    let unit = take_varint(bytes)? as i64;
    let packed = bytes.split_off(..(numbers.len() * bits).div_ceil(8)).ok_or(Fault::Damaged)?;
    // The remainder changes no offset, and lets the compiler drop the check of each one.
    const OFFSETS: usize = (MINUTES * MAX_BITS as usize / 8).next_power_of_two();
    let mut padded = [0; OFFSETS + 8];
    padded[..packed.len()].copy_from_slice(packed);
    for (index, number) in numbers.iter_mut().enumerate() {
        let word = padded[index * bits / 8 % OFFSETS..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        *number = base + (word >> (index * bits % 8) & ((1 << bits) - 1)) as i64 * unit;
    }
    Ok(())
}
