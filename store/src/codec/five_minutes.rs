//! An hour of a series in twelve rollups, from which longer steps and most of a window's edge are put together.

use gpulore_model::time::{HOUR_MS, MINUTE_MS};

use crate::codec::chunk::Chunk;
use crate::codec::common_divisor;
use crate::codec::minutes::Rollup;
use crate::codec::time::Times;
use crate::codec::varint::{put_varint, take_uneven_varint, take_varint, unzigzag, zigzag};
use crate::error::Result;

pub(crate) const SLOT_MS: i64 = 5 * MINUTE_MS;
const SLOTS: i64 = HOUR_MS / SLOT_MS;
const HAS_NEW_WEIGHT: u64 = 1;
const HAS_SPREAD: u64 = 2;
const FLAG_BITS: u32 = 2;

/// The bytes for the hour that begins at `start`, whose last sample weighs 0. `None` if a sum is too large for them.
pub(crate) fn encode(start: i64, chunk: &Chunk) -> Option<Vec<u8>> {
    let base = *chunk.values.iter().min()?;
    let unit = common_divisor(chunk.values.iter().map(|value| value - base));
    let mut weights: Vec<i64> = chunk.weighted(0..chunk.len(), None).map(|(_, weight)| weight).collect();
    *weights.last_mut()? = 0;
    let weight_unit = common_divisor(weights.iter().copied());

    let mut absent = 0;
    let mut rows = Vec::new();
    let mut last_min = base;
    let mut last_weight = 0;
    for slot in 0..SLOTS {
        let range = chunk.between(start + slot * SLOT_MS, start + (slot + 1) * SLOT_MS);
        let values = &chunk.values[range.clone()];
        let (Some(&min), Some(&max), Some(&last)) = (values.iter().min(), values.iter().max(), values.last()) else {
            absent |= 1 << slot;
            continue;
        };
        let weight: i64 = weights[range.clone()].iter().sum();
        let flags = u64::from(weight != last_weight) * HAS_NEW_WEIGHT + u64::from(max > min) * HAS_SPREAD;
        put_varint(&mut rows, zigzag((min - last_min) / unit) << FLAG_BITS | flags);
        if weight != last_weight {
            put_varint(&mut rows, (weight / weight_unit) as u64);
        }
        if max > min {
            let excesses =
                values.iter().zip(&weights[range]).map(|(value, &weight)| i128::from(value - min) * i128::from(weight));
            let excess = i64::try_from(excesses.sum::<i128>()).ok()?;
            for number in [(max - min) / unit, (last - min) / unit, excess / unit / weight_unit] {
                put_varint(&mut rows, number as u64);
            }
        }
        last_min = min;
        last_weight = weight;
    }
    let mut bytes = Vec::new();
    for number in [absent, zigzag(base), unit as u64, weight_unit as u64] {
        put_varint(&mut bytes, number);
    }
    bytes.extend(rows);
    Some(bytes)
}

/// Shows `visit` each slot that has samples and begins in `wanted`, with when it begins.
#[inline]
pub(crate) fn decode(mut bytes: &[u8], start: i64, wanted: &Times, mut visit: impl FnMut(i64, Rollup)) -> Result<()> {
    let absent = take_varint(&mut bytes)?;
    let mut min = unzigzag(take_varint(&mut bytes)?);
    let unit = take_varint(&mut bytes)? as i64;
    let weight_unit = take_varint(&mut bytes)? as i64;
    let mut weight = 0;
    let present = (0..SLOTS).filter(|slot| absent >> slot & 1 == 0).map(|slot| start + slot * SLOT_MS);
    for at in present.take_while(|&at| at < wanted.end) {
        let token = take_uneven_varint(&mut bytes)?;
        min += unzigzag(token >> FLAG_BITS) * unit;
        if token & HAS_NEW_WEIGHT != 0 {
            weight = take_varint(&mut bytes)? as i64 * weight_unit;
        }
        let mut rollup = Rollup::of(min, weight);
        if token & HAS_SPREAD != 0 {
            rollup.max += take_uneven_varint(&mut bytes)? as i64 * unit;
            rollup.last += take_uneven_varint(&mut bytes)? as i64 * unit;
            rollup.sum += (take_uneven_varint(&mut bytes)? as i64 * unit * weight_unit) as f64;
        }
        if at >= wanted.start {
            visit(at, rollup);
        }
    }
    Ok(())
}
