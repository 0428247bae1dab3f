//! How much a counter grew between two samples.
//!
//! A counter that starts afresh is near zero, and all of its new value is growth. One that only dips has not started
//! afresh, and has not grown. Energy also cannot grow by more than the highest plausible power times the time.

use gpulore_model::Metric;
use gpulore_model::time::SECOND_MS;

/// The driver updates its energy counter in steps, so a reading may make up for this much earlier time.
const LAG_MS: i64 = 5 * SECOND_MS;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Growth {
    /// In native units.
    pub increase: i64,
    pub is_reset: bool,
}

#[inline]
pub(crate) fn growth(metric: Metric, from: i64, to: i64, apart_ms: i64) -> Growth {
    let is_reset = to < from;
    let is_dip = is_reset && from - to <= from / 10;
    let increase = if is_reset { to } else { to - from };
    let most = match metric {
        // Watts times milliseconds are millijoules.
        Metric::Energy => Metric::PowerDraw.info().plausible.1.saturating_mul(apart_ms + LAG_MS),
        _ => i64::MAX,
    };
    if is_dip || increase > most { Growth::default() } else { Growth { increase, is_reset } }
}
