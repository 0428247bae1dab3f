//! Sequences of integers as bytes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::codec::blocks::{self, Blocks};
use crate::codec::varint::{put_varint, take_varint, unzigzag, zigzag};
use crate::codec::{common_divisor, unpack_frame};
use crate::error::{Fault, Result};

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
/// Only format 1 wrote it.
const PCO: u8 = 2;
const BLOCKS: u8 = 3;
/// A longer column is added up once, and not for each stretch that is asked for.
const SHORT_COLUMN_BYTES: usize = 1024;
/// Under this size, the headers of the other forms cost more than they save.
const WORTH_COMPRESSING_BYTES: usize = 96;
/// Above the rows of any hour, and low enough that a wrong count cannot exhaust memory.
const MAX_COUNT: u64 = 1 << 26;

/// The smallest of three forms: deltas suit plateaus, zstd repeated patterns, and blocks noise.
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
    let first = zigzag(values.first().copied().unwrap_or(0));
    let plain = form(DELTAS, &[first, unit as u64], &column.bytes);
    if plain.len() < WORTH_COMPRESSING_BYTES {
        return plain;
    }
    let zstd = zstd::bulk::compress(&column.bytes, 1).ok();
    let zstd = zstd.map(|body| form(ZSTD_DELTAS, &[first, unit as u64, column.bytes.len() as u64], &body));
    let blocks = blocks::encode(values, unit).map(|body| form(BLOCKS, &[first, unit as u64], &body));
    let others = zstd.into_iter().chain(blocks);
    others.fold(plain, |best, other| if other.len() < best.len() { other } else { best })
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Vec<i64>> {
    decode_first(bytes, usize::MAX)
}

/// Stops after `most` numbers.
pub(crate) fn decode_first(bytes: &[u8], most: usize) -> Result<Vec<i64>> {
    let integers = Integers::parse_first(bytes, most)?;
    match integers.form {
        Form::Decoded(values) => Ok(values),
        _ => integers.get(0..integers.count.min(most)),
    }
}

/// A stored sequence, of which any stretch can be read.
pub(crate) struct Integers {
    count: usize,
    form: Form,
}

enum Form {
    Deltas { first: i64, unit: i64, column: Vec<u8> },
    Blocks(Blocks),
    Decoded(Vec<i64>),
}

impl From<Vec<i64>> for Integers {
    fn from(values: Vec<i64>) -> Self {
        Self { count: values.len(), form: Form::Decoded(values) }
    }
}

impl Integers {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::parse_first(bytes, usize::MAX)
    }

    /// It may lack the numbers after the first `most`.
    fn parse_first(mut bytes: &[u8], most: usize) -> Result<Self> {
        let tag = *bytes.split_off_first().ok_or(Fault::Damaged)?;
        let count = Some(take_varint(&mut bytes)?).filter(|&count| count <= MAX_COUNT).ok_or(Fault::Damaged)? as usize;
        let wanted = count.min(most);
        if tag == PCO {
            let mut values = vec![0; wanted];
            let progress = pco::standalone::simple_decompress_into(bytes, &mut values).map_err(|_| Fault::Damaged)?;
            return if progress.n_processed == wanted { Ok(values.into()) } else { Err(Fault::Damaged) };
        }
        let first = unzigzag(take_varint(&mut bytes)?);
        let unit = take_varint(&mut bytes)? as i64;
        let column = match tag {
            BLOCKS => return Ok(Self { count, form: Form::Blocks(Blocks::parse(bytes, count, first, unit)?) }),
            DELTAS => bytes.to_vec(),
            ZSTD_DELTAS => {
                let len = (take_varint(&mut bytes)? as usize).min(count * 10);
                unpack_frame(bytes, len)?
            }
            _ => return Err(Fault::Damaged),
        };
        if column.len() > SHORT_COLUMN_BYTES {
            return add_up(&column, first, unit, count, 0..wanted).map(Self::from);
        }
        Ok(Self { count, form: Form::Deltas { first, unit, column } })
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        match &self.form {
            Form::Deltas { column, .. } => column.len(),
            Form::Blocks(blocks) => blocks.size(),
            Form::Decoded(values) => values.len() * 8,
        }
    }

    /// Their value, if they are stored as all the same.
    pub fn constant(&self) -> Option<i64> {
        match &self.form {
            Form::Deltas { first, column, .. } if column.is_empty() => Some(*first),
            _ => None,
        }
    }

    pub fn get(&self, range: Range<usize>) -> Result<Vec<i64>> {
        match &self.form {
            _ if range.is_empty() => Ok(Vec::new()),
            _ if range.end > self.count => Err(Fault::Damaged),
            Form::Deltas { first, unit, column } => add_up(column, *first, *unit, self.count, range),
            Form::Blocks(blocks) => blocks.values(range),
            Form::Decoded(values) => Ok(values[range].to_vec()),
        }
    }
}

/// The `wanted` of the `count` values that a [`Column`] of differences leads to. Each plateau is filled at once.
fn add_up(mut column: &[u8], mut value: i64, unit: i64, count: usize, wanted: Range<usize>) -> Result<Vec<i64>> {
    let mut values = Vec::with_capacity(wanted.len());
    let mut passed = 0_usize;
    while !column.is_empty() && passed < wanted.end {
        let token = take_varint(&mut column)?;
        if token & 1 == 1 {
            passed = passed.saturating_add((token >> 1) as usize);
            values.resize(passed.min(wanted.end).saturating_sub(wanted.start), value);
        } else {
            value = value.wrapping_add(unzigzag(token >> 1).wrapping_mul(unit));
            passed += 1;
            if passed > wanted.start {
                values.push(value);
            }
        }
    }
    if wanted.end == count && !column.is_empty() {
        return Err(Fault::Damaged);
    }
    values.resize(wanted.len(), value);
    Ok(values)
}
