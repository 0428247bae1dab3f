//! Noisy integers, in blocks that can be read alone, so that a window's edge costs minutes of samples and not an hour.
//!
//! Each block names the predictor that suits it, and stores how far every value is from its prediction. Blocks that
//! are about as noisy as each other share a table of the entropy coder.

use std::cell::{OnceCell, RefCell};
use std::ops::Range;

use crate::codec::entropy::{self, Counts, Table};
use crate::codec::varint::{put_varint, take_varint, unzigzag, zigzag};
use crate::error::{Fault, Result};

/// Five minutes at one sample a second, which is what a rollup covers.
const BLOCK: usize = 300;
/// How many quarters of the last value and of the one before it make a prediction, both as distances from a level.
/// They suit a walk, noise about a level, three things in between, and a counter.
const PREDICTORS: [[i64; 2]; 6] = [[4, 0], [0, 0], [2, 0], [3, 0], [2, 2], [8, -4]];
const PREDICTOR_BITS: u32 = 3;
const MOST_TABLES: usize = 1 << (u8::BITS - PREDICTOR_BITS);
/// Within this range, no prediction misses by more than the entropy coder takes.
const WIDEST_RANGE: i64 = (entropy::LIMIT / 16) as i64;

struct Predictor {
    quarters: [i64; 2],
    last: i64,
    before_last: i64,
}

impl Predictor {
    fn new(quarters: [i64; 2]) -> Self {
        Self { quarters, last: 0, before_last: 0 }
    }

    #[inline]
    fn next(&self) -> i64 {
        let [of_last, of_before_last] = self.quarters;
        of_last.wrapping_mul(self.last).wrapping_add(of_before_last.wrapping_mul(self.before_last).wrapping_add(2)) >> 2
    }

    #[inline]
    fn observe(&mut self, distance: i64) {
        self.before_last = std::mem::replace(&mut self.last, distance);
    }
}

/// A block before it is coded.
struct Prediction {
    predictor: usize,
    level: i64,
    misses: Vec<u64>,
    /// The same for blocks whose misses are about as large.
    noise_class: usize,
}

fn misses(values: &[i64], quarters: [i64; 2], level: i64) -> impl Iterator<Item = u64> {
    let mut predictor = Predictor::new(quarters);
    values.iter().map(move |value| {
        let miss = value - level - predictor.next();
        predictor.observe(value - level);
        zigzag(miss)
    })
}

fn predict(values: &[i64]) -> Prediction {
    let median = *values.to_vec().select_nth_unstable(values.len() / 2).1;
    let level_for = |[a, b]: [i64; 2]| if a + b == 4 { values[0] } else { median };
    let bits = PREDICTORS.map(|quarters| {
        let mut counts = Counts::NONE;
        counts.add(misses(values, quarters, level_for(quarters)));
        counts.bits()
    });
    let predictor = (0..PREDICTORS.len()).min_by_key(|&predictor| bits[predictor] as u32).unwrap_or(0);
    let level = level_for(PREDICTORS[predictor]);
    let misses: Vec<u64> = misses(values, PREDICTORS[predictor], level).collect();
    // By the mean width of a miss, in half bits for quiet blocks, where a table that fits matters most.
    let half_bits = 2 * misses.iter().map(|miss| (miss + 1).ilog2() as usize).sum::<usize>() / misses.len();
    let noise_class = half_bits.min(3 + half_bits / 2).min(MOST_TABLES - 1);
    Prediction { predictor, level, misses, noise_class }
}

/// The bytes of `values`, each as its distance from the first in units, unless they lie too far apart.
pub(crate) fn encode(values: &[i64], unit: i64) -> Option<Vec<u8>> {
    let first = *values.first()?;
    if (values.iter().max()? - values.iter().min()?) / unit >= WIDEST_RANGE {
        return None;
    }
    let scaled: Vec<i64> =
        values.iter().map(|value| if unit == 1 { value - first } else { (value - first) / unit }).collect();
    let blocks: Vec<Prediction> = scaled.chunks(BLOCK).map(predict).collect();
    let mut classes: Vec<usize> = blocks.iter().map(|block| block.noise_class).collect();
    classes.sort_unstable();
    classes.dedup();

    let mut bytes = vec![classes.len() as u8];
    let mut tables = Vec::new();
    for &class in &classes {
        let mut counts = Counts::NONE;
        blocks
            .iter()
            .filter(|block| block.noise_class == class)
            .for_each(|block| counts.add(block.misses.iter().copied()));
        let table = counts.to_table();
        put_sized(&mut bytes, &table);
        tables.push(Table::parse(&table).ok()?);
    }
    for block in &blocks {
        let table = classes.binary_search(&block.noise_class).ok()?;
        bytes.push((table << PREDICTOR_BITS | block.predictor) as u8);
        put_varint(&mut bytes, zigzag(block.level));
        put_sized(&mut bytes, &tables[table].encode(&block.misses));
    }
    Some(bytes)
}

fn put_sized(bytes: &mut Vec<u8>, part: &[u8]) {
    put_varint(bytes, part.len() as u64);
    bytes.extend(part);
}

struct Block {
    table: usize,
    quarters: [i64; 2],
    level: i64,
    place: Range<usize>,
}

/// Stored blocks, of which only those are decoded that are asked for.
pub(crate) struct Blocks {
    bytes: Vec<u8>,
    count: usize,
    first: i64,
    unit: i64,
    tables: Vec<(Range<usize>, OnceCell<Box<Table>>)>,
    blocks: Vec<Block>,
    /// The block that was last read in part, with its number. A question comes back to its window's edges.
    edge: RefCell<(usize, Vec<i64>)>,
}

impl Blocks {
    pub fn parse(bytes: &[u8], count: usize, first: i64, unit: i64) -> Result<Self> {
        let take_place = |rest: &mut &[u8]| {
            let len = take_varint(rest)? as usize;
            let start = bytes.len() - rest.len();
            rest.split_off(..len).map(|_| start..start + len).ok_or(Fault::Damaged)
        };
        let (&table_count, mut rest) = bytes.split_first().ok_or(Fault::Damaged)?;
        let tables = (0..table_count).map(|_| Ok((take_place(&mut rest)?, OnceCell::new()))).collect::<Result<_>>()?;
        let mut blocks = Vec::with_capacity(count.div_ceil(BLOCK).min(bytes.len()));
        while let Some(&choice) = rest.split_off_first() {
            blocks.push(Block {
                table: usize::from(choice >> PREDICTOR_BITS),
                quarters: *PREDICTORS.get(usize::from(choice) % (1 << PREDICTOR_BITS)).ok_or(Fault::Damaged)?,
                level: unzigzag(take_varint(&mut rest)?),
                place: take_place(&mut rest)?,
            });
        }
        if blocks.len() != count.div_ceil(BLOCK) {
            return Err(Fault::Damaged);
        }
        Ok(Self {
            bytes: bytes.to_vec(),
            count,
            first,
            unit,
            tables,
            blocks,
            edge: RefCell::new((usize::MAX, Vec::new())),
        })
    }

    /// About how much memory it takes once an edge has been read.
    pub fn size(&self) -> usize {
        self.bytes.len() + self.blocks.len() * size_of::<Block>() + self.tables.len() * size_of::<Table>() + BLOCK * 8
    }

    /// `range` lies within the count.
    pub fn values(&self, range: Range<usize>) -> Result<Vec<i64>> {
        let mut values = vec![0; range.len()];
        for number in range.start / BLOCK..range.end.div_ceil(BLOCK) {
            let whole = number * BLOCK..((number + 1) * BLOCK).min(self.count);
            let wanted = whole.start.max(range.start)..whole.end.min(range.end);
            let output = &mut values[wanted.start - range.start..wanted.end - range.start];
            if wanted == whole {
                self.decode(number, output)?;
                continue;
            }
            let mut edge = self.edge.borrow_mut();
            if edge.0 != number {
                let mut decoded = vec![0; whole.len()];
                self.decode(number, &mut decoded)?;
                *edge = (number, decoded);
            }
            output.copy_from_slice(&edge.1[wanted.start - whole.start..wanted.end - whole.start]);
        }
        Ok(values)
    }

    fn table(&self, number: usize) -> Result<&Table> {
        let (place, parsed) = self.tables.get(number).ok_or(Fault::Damaged)?;
        if let Some(table) = parsed.get() {
            return Ok(table);
        }
        let table = Box::new(Table::parse(&self.bytes[place.clone()])?);
        Ok(parsed.get_or_init(|| table))
    }

    fn decode(&self, number: usize, output: &mut [i64]) -> Result<()> {
        let block = &self.blocks[number];
        let unit = self.unit;
        let base = self.first.wrapping_add(block.level.wrapping_mul(unit));
        let mut predictor = Predictor::new(block.quarters);
        self.table(block.table)?.decode(&self.bytes[block.place.clone()], output, |miss| {
            let distance = predictor.next().wrapping_add(unzigzag(miss));
            predictor.observe(distance);
            base.wrapping_add(distance.wrapping_mul(unit))
        });
        Ok(())
    }
}
