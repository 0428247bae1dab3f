//! An entropy coder (rANS) for small numbers whose distribution is known.
//!
//! A number is a symbol, which gives its two highest bits, followed by its other bits as they are. A [`Table`] says
//! how often each symbol occurs, and a symbol then costs close to the logarithm of that. General compressors need far
//! more than a few hundred numbers to get there, and cannot share a table between blocks that are read alone.

use std::hint::select_unpredictable;

use crate::error::{Fault, Result};

/// Every number must be below this.
pub(crate) const LIMIT: u64 = 1 << 45;
const SYMBOLS: usize = 90;
const SLOT_BITS: u32 = 10;
const SLOTS: usize = 1 << SLOT_BITS;
/// With a symbol, this many bits fit in the word by which the state is refilled. Any others follow alone.
const MOST_BITS_WITH_SYMBOL: u32 = u32::BITS - SLOT_BITS;
/// What each four bits of a stored table stand for.
const WEIGHTS: [u32; 16] = [0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144, 233, 377, 610, 987];

/// A number's symbol, and how many of its bits that leaves out.
#[inline]
fn symbol_of(number: u64) -> (usize, u32) {
    let bits = (number | 2).ilog2() - 1;
    (2 * bits as usize + (number >> bits) as usize, bits)
}

/// How often each symbol has occurred.
#[derive(Clone)]
pub(crate) struct Counts([u32; SYMBOLS]);

impl Counts {
    pub const NONE: Self = Self([0; SYMBOLS]);

    #[inline]
    pub fn add(&mut self, numbers: impl Iterator<Item = u64>) {
        for number in numbers {
            self.0[symbol_of(number).0] += 1;
        }
    }

    /// How many bits the numbers would take with a table of their own.
    pub fn bits(&self) -> f32 {
        let total = self.0.iter().sum::<u32>() as f32;
        let used = self.0.iter().enumerate().filter(|&(_, &count)| count > 0);
        used.map(|(symbol, &count)| {
            count as f32 * ((total / count as f32).log2() + (symbol / 2).saturating_sub(1) as f32)
        })
        .sum()
    }

    /// The bytes of a [`Table`]: four bits for each symbol, up to the last that occurs.
    pub fn to_table(&self) -> Vec<u8> {
        let most = self.0.iter().copied().max().unwrap_or(0);
        let nearest = |count: u32| {
            let wanted = u64::from(count) * u64::from(WEIGHTS[15]);
            let distance = |&code: &usize| (u64::from(WEIGHTS[code]) * u64::from(most)).abs_diff(wanted);
            (1..WEIGHTS.len()).min_by_key(distance).filter(|_| count > 0).unwrap_or(0) as u8
        };
        let used = self.0.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        let pairs = self.0[..used.next_multiple_of(2)].as_chunks().0;
        pairs.iter().map(|&[low, high]| nearest(low) | nearest(high) << 4).collect()
    }
}

#[derive(Clone, Copy, Default)]
struct Symbol {
    first_slot: u16,
    slots: u16,
    high_bits: u8,
    low_bit_count: u8,
}

/// Shares the slots among the symbols, by their weights.
pub(crate) struct Table {
    /// Longer than needed, so that no byte is out of its bounds.
    symbols: [Symbol; 128],
    owners: [u8; SLOTS],
}

impl Table {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let weights = || bytes.iter().flat_map(|pair| [pair & 15, pair >> 4]).map(|code| WEIGHTS[usize::from(code)]);
        let total: u32 = weights().take(SYMBOLS).sum();
        if total == 0 || bytes.len() > SYMBOLS / 2 {
            return Err(Fault::Damaged);
        }
        // A rare symbol gets one slot, which is more than its share.
        let rare = weights().filter(|&weight| weight > 0 && weight * ((SLOTS - SYMBOLS) as u32) < total).count();
        let mut table = Self { symbols: [Symbol::default(); 128], owners: [0; SLOTS] };
        let mut left = SLOTS as u16;
        let mut heaviest = (0, 0);
        for (index, weight) in weights().enumerate().filter(|&(_, weight)| weight > 0) {
            table.symbols[index].slots = (weight * (SLOTS - rare) as u32 / total).max(1) as u16;
            left -= table.symbols[index].slots;
            heaviest = heaviest.max((weight, index));
        }
        table.symbols[heaviest.1].slots += left;
        let mut first_slot = 0;
        for (index, symbol) in (0_u8..).zip(&mut table.symbols[..2 * bytes.len()]) {
            let low_bit_count = (index / 2).saturating_sub(1);
            *symbol = Symbol { first_slot, slots: symbol.slots, high_bits: index - 2 * low_bit_count, low_bit_count };
            table.owners[usize::from(first_slot)..][..symbol.slots.into()].fill(index);
            first_slot += symbol.slots;
        }
        Ok(table)
    }

    /// The bytes of `numbers`, which were all counted for this table: the last state, and the words that it shed.
    pub fn encode(&self, numbers: &[u64]) -> Vec<u8> {
        let mut state = 0_u64;
        let mut words = Vec::new();
        let mut shed_if = |state: &mut u64, is_full: bool| {
            if is_full {
                words.push(*state as u32);
                *state >>= u32::BITS;
            }
        };
        // Backwards, so that they are read forwards.
        for &number in numbers.iter().rev() {
            let (index, bits) = symbol_of(number);
            let near_bits = bits.min(MOST_BITS_WITH_SYMBOL);
            let far_bits = bits - near_bits;
            if far_bits > 0 {
                let is_full = state >> (u64::BITS - far_bits) > 0;
                shed_if(&mut state, is_full);
                state = state << far_bits | lowest(number >> near_bits, far_bits);
            }
            let symbol = self.symbols[index];
            let slots = u64::from(symbol.slots.max(1));
            let is_full = state >> (u64::BITS - SLOT_BITS - near_bits) >= slots;
            shed_if(&mut state, is_full);
            state = state << near_bits | lowest(number, near_bits);
            state = ((state / slots) << SLOT_BITS) + state % slots + u64::from(symbol.first_slot);
        }
        let mut bytes = state.to_le_bytes()[..(u64::BITS - state.leading_zeros()).div_ceil(8) as usize].to_vec();
        bytes.extend(words.iter().rev().flat_map(|word| word.to_le_bytes()));
        bytes
    }

    /// Fills `output` with what `convert` makes of each number in turn. Any bytes give some numbers.
    #[inline]
    pub fn decode(&self, bytes: &[u8], output: &mut [i64], mut convert: impl FnMut(u64) -> i64) {
        // Once it has shed a word, the state has 5 to 8 bytes.
        let (state, words) = bytes.split_at(bytes.len() - bytes.len().saturating_sub(5) / 4 * 4);
        let mut state = state.iter().rev().fold(0, |state, &byte| state << 8 | u64::from(byte));
        let words = words.as_chunks().0;
        let mut next = 0;
        // Whether a word is needed is as good as random, and a wrong guess would cost more than all the rest.
        let mut refilled = |state: u64| {
            let Some(&word) = words.get(next) else { return state };
            let is_low = state >> u32::BITS == 0;
            next += usize::from(is_low);
            select_unpredictable(is_low, state << u32::BITS | u64::from(u32::from_le_bytes(word)), state)
        };
        for value in output {
            let slot = state % SLOTS as u64;
            let symbol = self.symbols[usize::from(self.owners[slot as usize]) % self.symbols.len()];
            state = u64::from(symbol.slots) * (state >> SLOT_BITS) + (slot - u64::from(symbol.first_slot));
            let bits = u32::from(symbol.low_bit_count);
            let near_bits = bits.min(MOST_BITS_WITH_SYMBOL);
            let mut number = u64::from(symbol.high_bits) << bits | lowest(state, near_bits);
            state = refilled(state >> near_bits);
            if bits > near_bits {
                number |= lowest(state, bits - near_bits) << near_bits;
                state = refilled(state >> (bits - near_bits));
            }
            *value = convert(number);
        }
    }
}

#[inline]
fn lowest(number: u64, bits: u32) -> u64 {
    number & ((1 << bits) - 1)
}
