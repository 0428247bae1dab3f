//! How long each bit of a mask was set. A mask has no mean, so this is what stands for a stretch of one.

use std::collections::BTreeMap;
use std::ops::AddAssign;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FlagTimes {
    /// The time for which the mask is known.
    pub known_ms: i64,
    /// By the bit's value, such as 0x40. A bit that was never set is left out.
    pub set_ms: BTreeMap<u64, i64>,
}

impl FlagTimes {
    /// Counts `ms` during which the mask was `mask`.
    pub fn add(&mut self, mask: u64, ms: i64) {
        self.known_ms += ms;
        let mut rest = mask;
        while rest != 0 {
            let lowest_bit = 1 << rest.trailing_zeros();
            *self.set_ms.entry(lowest_bit).or_default() += ms;
            rest ^= lowest_bit;
        }
    }
}

impl AddAssign<&Self> for FlagTimes {
    fn add_assign(&mut self, other: &Self) {
        self.known_ms += other.known_ms;
        for (&bit, ms) in &other.set_ms {
            *self.set_ms.entry(bit).or_default() += ms;
        }
    }
}
