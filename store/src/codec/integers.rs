//! Sequences of integers as bytes.

use std::cell::RefCell;

use serde::{Deserialize, Serialize};

use crate::codec::common_divisor;
use crate::error::{Fault, Result};

pub(crate) fn put_varint(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// postcard reads the same form, but this is the inner loop of most questions.
#[inline(always)]
pub(crate) fn take_varint(bytes: &mut &[u8]) -> Result<u64> {
    const LONGEST: usize = 10;
    let mut number = 0;
    for place in 0..LONGEST {
        let Some(&byte) = bytes.get(place) else { break };
        number |= u64::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            *bytes = &bytes[place + 1..];
            return Ok(number);
        }
    }
    Err(Fault::Damaged)
}

/// The byte that postcard puts before an optional value.
#[inline(always)]
pub(crate) fn take_is_some(bytes: &mut &[u8]) -> Result<bool> {
    match bytes.split_off_first() {
        Some(&tag @ (0 | 1)) => Ok(tag == 1),
        _ => Err(Fault::Damaged),
    }
}

pub(crate) fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

pub(crate) fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// Numbers of under 2^62, most of them small or 0, that are appended one by one. Zeros at the end take no bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Column {
    bytes: Vec<u8>,
    #[serde(skip)]
    zeros: u64,
}

impl Column {
    #[inline]
    pub fn push(&mut self, number: i64) {
        if number == 0 {
            self.zeros += 1;
            return;
        }
        if self.zeros > 0 {
            put_varint(&mut self.bytes, std::mem::take(&mut self.zeros) << 1 | 1);
        }
        put_varint(&mut self.bytes, zigzag(number) << 1);
    }

    pub fn size(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn numbers(&self, count: usize) -> Result<Vec<i64>> {
        let mut numbers = vec![0; count];
        let (mut bytes, mut index) = (self.bytes.as_slice(), 0);
        while !bytes.is_empty() {
            let token = take_varint(&mut bytes)?;
            if token & 1 == 1 {
                index += (token >> 1) as usize;
            } else {
                *numbers.get_mut(index).ok_or(Fault::Damaged)? = unzigzag(token >> 1);
                index += 1;
            }
        }
        Ok(numbers)
    }
}

/// Turns differences into the values that they lead to from `start`.
pub(crate) fn accumulate(mut differences: Vec<i64>, start: i64) -> Vec<i64> {
    let mut value = start;
    for slot in &mut differences {
        value = value.wrapping_add(*slot);
        *slot = value;
    }
    differences
}

const DELTAS: u8 = 0;
const ZSTD_DELTAS: u8 = 1;
const PCO: u8 = 2;
/// Under this size, the headers of zstd and pco cost more than they save.
const WORTH_COMPRESSING_BYTES: usize = 96;
/// Above the rows of any hour, and low enough that a wrong count cannot exhaust memory.
const MAX_COUNT: u64 = 1 << 26;

thread_local! {
    // Making one takes longer than reading a chunk.
    static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
}

/// The smallest of three forms: deltas suit plateaus, zstd repeated patterns, and pco noise.
pub(crate) fn encode(values: &[i64]) -> Vec<u8> {
    let differences = || values.windows(2).map(|pair| pair[1] - pair[0]);
    let unit = common_divisor(differences());
    let mut column = Column { bytes: Vec::new(), zeros: 1 };
    differences().for_each(|difference| column.push(if unit == 1 { difference } else { difference / unit }));
    let form = |tag: u8, header: &[u64], body: &[u8]| {
        let mut bytes = vec![tag];
        [values.len() as u64].iter().chain(header).for_each(|&number| put_varint(&mut bytes, number));
        [&bytes, body].concat()
    };
    let (first, unit) = (zigzag(values.first().copied().unwrap_or(0)), unit as u64);
    let plain = form(DELTAS, &[first, unit], &column.bytes);
    if plain.len() < WORTH_COMPRESSING_BYTES {
        return plain;
    }
    let zstd = zstd::bulk::compress(&column.bytes, 1).ok();
    let zstd = zstd.map(|body| form(ZSTD_DELTAS, &[first, unit, column.bytes.len() as u64], &body));
    let pco = pco::standalone::simple_compress(values, &pco::ChunkConfig::default()).ok();
    let others = zstd.into_iter().chain(pco.map(|body| form(PCO, &[], &body)));
    others.fold(plain, |best, other| if other.len() < best.len() { other } else { best })
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Vec<i64>> {
    decode_first(bytes, usize::MAX)
}

/// Stops after `most` numbers.
pub(crate) fn decode_first(mut bytes: &[u8], most: usize) -> Result<Vec<i64>> {
    let tag = *bytes.split_off_first().ok_or(Fault::Damaged)?;
    let count = Some(take_varint(&mut bytes)?).filter(|&count| count <= MAX_COUNT).ok_or(Fault::Damaged)? as usize;
    let wanted = count.min(most);
    if tag == PCO {
        let mut values = vec![0; wanted];
        let progress = pco::standalone::simple_decompress_into(bytes, &mut values).map_err(|_| Fault::Damaged)?;
        return if progress.n_processed == wanted { Ok(values) } else { Err(Fault::Damaged) };
    }
    let (first, unit) = (unzigzag(take_varint(&mut bytes)?), take_varint(&mut bytes)? as i64);
    match tag {
        DELTAS => add_up(bytes, first, unit, count, wanted),
        ZSTD_DELTAS => {
            let len = (take_varint(&mut bytes)? as usize).min(count * 10);
            let column = DECOMPRESSOR.with_borrow_mut(|zstd| zstd.decompress(bytes, len));
            add_up(&column.map_err(|_| Fault::Damaged)?, first, unit, count, wanted)
        }
        _ => Err(Fault::Damaged),
    }
}

/// The first `wanted` of the `count` values that a [`Column`] of differences leads to. Each plateau is filled at once.
fn add_up(mut column: &[u8], mut value: i64, unit: i64, count: usize, wanted: usize) -> Result<Vec<i64>> {
    let mut values = Vec::with_capacity(wanted);
    while !column.is_empty() && values.len() < wanted {
        let token = take_varint(&mut column)?;
        if token & 1 == 1 {
            values.resize(values.len().saturating_add((token >> 1) as usize).min(wanted), value);
        } else {
            value = value.wrapping_add(unzigzag(token >> 1).wrapping_mul(unit));
            values.push(value);
        }
    }
    if wanted == count && !column.is_empty() {
        return Err(Fault::Damaged);
    }
    values.resize(wanted, value);
    Ok(values)
}
