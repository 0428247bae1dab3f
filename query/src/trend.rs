//! Whether a series rises or falls, and how fast.
//!
//! The rate is a Theil-Sen slope, which outliers and gaps do not move. It is a trend only if it passes a t-test whose
//! sample size is cut for autocorrelation, since neighbouring samples of a GPU are far from independent.

use gpulore_model::Timestamp;
use gpulore_model::time::HOUR_MS;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};

const FEWEST_POINTS_FOR_A_RATE: usize = 3;
const FEWEST_POINTS_FOR_A_TREND: usize = 8;
/// About this many pairs are sampled from a long series, so that the cost is linear in its length.
const PAIRS: usize = 800;
/// Two-sided. Low, since one answer holds dozens of trends.
const SIGNIFICANCE: f64 = 0.002;
/// A smooth curve leaves residuals that are almost wholly correlated, and would otherwise never be a trend.
const FEWEST_INDEPENDENT_POINTS: f64 = 10.0;
/// A change below this share of the level is rounding in the means.
const ROUNDING: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Direction {
    Rising,
    Falling,
    Flat,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub direction: Direction,
    pub per_hour: Option<f64>,
}

/// The trend of `points`, which are oldest first.
pub fn estimate(points: &[(Timestamp, f64)]) -> Estimate {
    let points = in_hours(points);
    let Some(slope) = slope(&points).filter(|_| points.len() >= FEWEST_POINTS_FOR_A_TREND) else {
        return Estimate { direction: Direction::Unknown, per_hour: None };
    };
    let direction = match slope != 0.0 && is_significant(&points, slope) {
        false => Direction::Flat,
        true if slope > 0.0 => Direction::Rising,
        true => Direction::Falling,
    };
    Estimate { direction, per_hour: Some(slope) }
}

/// The rate alone, for `points` that are oldest first.
pub fn growth_per_hour(points: &[(Timestamp, f64)]) -> Option<f64> {
    slope(&in_hours(points))
}

fn in_hours(points: &[(Timestamp, f64)]) -> Vec<(f64, f64)> {
    let finite = points.iter().filter(|(_, value)| value.is_finite());
    finite.map(|&(at, value)| ((at - points[0].0) as f64 / HOUR_MS as f64, value)).collect()
}

/// The median slope between points that are at least a quarter of the series apart. Nearer ones share a tooth of a
/// sawtooth, and would all vote for its rise.
fn slope(points: &[(f64, f64)]) -> Option<f64> {
    if points.len() < FEWEST_POINTS_FOR_A_RATE {
        return None;
    }
    let nearest = (points.len() / 4).max(1);
    let stride = ((points.len() - nearest).pow(2) / 2).div_ceil(PAIRS).max(1);
    let mut slopes = Vec::with_capacity(2 * PAIRS);
    for (index, (from_hours, from)) in points.iter().enumerate() {
        // Scattered offsets keep the stride from beating with a period in the data.
        let offset = (index.wrapping_mul(0x9e37_79b9) >> 16) % stride;
        let later = points.iter().skip(index + nearest + offset).step_by(stride);
        slopes.extend(
            later.filter(|(hours, _)| hours > from_hours).map(|(hours, to)| (to - from) / (hours - from_hours)),
        );
    }
    let slope = quantile(&mut slopes, 0.5)?;
    let (hours, level) = points[points.len() - 1];
    Some(if (slope * hours).abs() <= ROUNDING * level.abs() { 0.0 } else { slope })
}

fn is_significant(points: &[(f64, f64)], slope: f64) -> bool {
    let count = points.len() as f64;
    let residuals = tamed_residuals(points, slope);
    let squares: f64 = residuals.iter().map(|residual| residual * residual).sum();
    if squares == 0.0 {
        return true;
    }
    let measured = residuals.windows(2).map(|pair| pair[0] * pair[1]).sum::<f64>() / squares;
    // Fitting a line takes some of the correlation out of its residuals; the second term puts it back.
    let correlation = (measured + (2.0 + 4.0 * measured) / count).clamp(0.0, 1.0);
    let independent = (count * (1.0 - correlation) / (1.0 + correlation)).max(FEWEST_INDEPENDENT_POINTS).min(count);

    let mean_hours = points.iter().map(|(hours, _)| hours).sum::<f64>() / count;
    let spread: f64 = points.iter().map(|(hours, _)| (hours - mean_hours).powi(2)).sum();
    let standard_error = (squares / spread / (independent - 2.0)).sqrt();
    let t = slope.abs() / standard_error;
    !t.is_nan() && StudentsT::new(0.0, 1.0, independent - 2.0).is_ok_and(|null| 2.0 * null.sf(t) < SIGNIFICANCE)
}

/// What the line leaves unexplained, with outliers pulled in so that they neither hide a trend nor the correlation.
fn tamed_residuals(points: &[(f64, f64)], slope: f64) -> Vec<f64> {
    let mut residuals: Vec<f64> = points.iter().map(|(hours, value)| value - slope * hours).collect();
    let mut scratch = residuals.clone();
    let centre = quantile(&mut scratch, 0.5).unwrap_or_default();
    scratch.iter_mut().for_each(|residual| *residual = (*residual - centre).abs());
    let bound = 2.0 * quantile(&mut scratch, 0.85).unwrap_or_default();
    residuals.iter_mut().for_each(|residual| *residual = (*residual - centre).max(-bound).min(bound));
    residuals
}

/// The value that `share` of the others lie below. It reorders `values`.
pub fn quantile(values: &mut [f64], share: f64) -> Option<f64> {
    let rank = ((values.len() as f64 * share) as usize).min(values.len().checked_sub(1)?);
    Some(*values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

#[cfg(test)]
mod tests {
    use gpulore_model::time::MINUTE_MS;

    use super::*;

    fn by_minute(count: i64, mut value: impl FnMut(f64) -> f64) -> Vec<(Timestamp, f64)> {
        (0..count).map(|minute| (Timestamp(minute * MINUTE_MS), value(minute as f64))).collect()
    }

    fn assert_trend(points: &[(Timestamp, f64)], direction: Direction, per_hour: f64, tolerance: f64) {
        let trend = estimate(points);
        assert_eq!(trend.direction, direction, "{trend:?}");
        assert!((trend.per_hour.unwrap() - per_hour).abs() <= tolerance, "{trend:?}");
    }

    #[test]
    fn a_line_has_its_direction_and_rate() {
        assert_trend(&by_minute(200, |minute| 1000.0 + 2.0 * minute), Direction::Rising, 120.0, 1e-6);
        assert_trend(&by_minute(8, |minute| 1000.0 - minute), Direction::Falling, -60.0, 1e-6);
    }

    #[test]
    fn a_constant_is_flat_even_with_rounding_in_its_means() {
        assert_trend(&by_minute(60, |_| 0.0), Direction::Flat, 0.0, 0.0);
        assert_trend(&by_minute(60, |minute| 300.1 + minute * 1e-13), Direction::Flat, 0.0, 0.0);
    }

    #[test]
    fn too_little_data_is_unknown() {
        let unknown = Estimate { direction: Direction::Unknown, per_hour: None };
        for points in
            [vec![], by_minute(7, |minute| minute), by_minute(50, |_| f64::NAN), vec![(Timestamp(5), 1.0); 50]]
        {
            assert_eq!(estimate(&points), unknown);
        }
        assert_eq!(growth_per_hour(&by_minute(2, |minute| minute)), None);
    }

    #[test]
    fn outliers_neither_make_nor_hide_a_trend() {
        let spike = |minute: f64| if minute >= 110.0 { 50_000.0 } else { 0.0 };
        assert_trend(&by_minute(120, |minute| 100.0 + spike(minute)), Direction::Flat, 0.0, 0.0);
        assert_trend(&by_minute(120, |minute| 500.0 - minute + spike(minute)), Direction::Falling, -60.0, 1e-6);
    }

    #[test]
    fn a_gap_does_not_change_the_rate() {
        let mut points = by_minute(200, |minute| 3.0 * minute);
        points.drain(30..150);
        assert_trend(&points, Direction::Rising, 180.0, 1e-6);
    }

    #[test]
    fn a_sawtooth_is_flat_and_growth_under_it_is_measured() {
        for period in 3..=60 {
            let tooth = |minute: f64| minute % f64::from(period) / f64::from(period) * 1000.0;
            assert_eq!(estimate(&by_minute(180, tooth)).direction, Direction::Flat, "{period}");
            assert_trend(&by_minute(180, |minute| tooth(minute) + 20.0 * minute), Direction::Rising, 1200.0, 120.0);
        }
    }

    #[test]
    fn memory_that_is_allocated_and_then_held_has_no_growth() {
        assert_eq!(growth_per_hour(&by_minute(120, |minute| (minute * 5000.0).min(70_000.0))), Some(0.0));
    }

    #[test]
    fn a_smooth_curve_is_a_trend() {
        assert_eq!(estimate(&by_minute(120, |minute| minute * minute)).direction, Direction::Rising);
        assert_eq!(estimate(&by_minute(120, |minute| 1.0 / (minute + 40.0))).direction, Direction::Falling);
    }

    #[test]
    fn noise_is_flat_even_when_it_wanders() {
        let mut random = fastrand::Rng::with_seed(1);
        for correlation in [0.0, 0.5, 0.9] {
            let mut level = 0.0;
            let mut wander = |_| {
                level = correlation * level + random.f64() - 0.5;
                100.0 + level
            };
            let false_trends = (0..300).filter(|_| estimate(&by_minute(150, &mut wander)).direction != Direction::Flat);
            let count = false_trends.count();
            assert!(count <= 4, "{count} of 300 at a correlation of {correlation}");
        }
    }
}
