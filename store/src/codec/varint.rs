//! Single numbers as bytes, in the forms that postcard uses.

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

/// The same, and quicker where one number's length says little of the next one's.
#[inline(always)]
pub(crate) fn take_uneven_varint(bytes: &mut &[u8]) -> Result<u64> {
    let word = bytes.first_chunk().map_or(u32::MAX, |&word| u32::from_le_bytes(word));
    let ends = !word & 0x8080_8080;
    if ends == 0 {
        return take_varint(bytes);
    }
    *bytes = &bytes[ends.trailing_zeros() as usize / 8 + 1..];
    let word = word & (ends ^ (ends - 1));
    Ok(u64::from((word & 0x7f) | (word >> 1 & 0x3f80) | (word >> 2 & 0x1f_c000) | (word >> 3 & 0xfe0_0000)))
}

pub(crate) fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

pub(crate) fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}
