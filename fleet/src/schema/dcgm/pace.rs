//! How often the exporter is scraped, and how often it reads its GPUs. Neither is a label, so both are measured on the
//! points of a few GPUs.

use gpulore_model::time::{MINUTE_MS, SECOND_MS};
use gpulore_model::{Metric, ReadError, Timestamp};

use super::dialect::Dialect;
use crate::transport::{Api, Matchers, NAME, Row};

/// The exporter's default.
const USUAL_MS: i64 = 30 * SECOND_MS;
pub const MEASURED_OVER_MS: i64 = 30 * MINUTE_MS;

#[derive(Clone, Copy)]
pub struct Pace {
    /// Of the GPUs that are scraped least often. The others are merged onto a grid of this step.
    pub scrape_ms: i64,
    /// Between new values. A scrape in between repeats the last.
    pub reading_ms: i64,
}

impl Pace {
    pub const USUAL: Self = Self { scrape_ms: USUAL_MS, reading_ms: USUAL_MS };

    /// From the points of `gpus` just before each of `times`. `None` if no series has two.
    pub fn measure(
        api: &Api,
        dialect: &Dialect,
        gpus: &Matchers,
        times: &[Timestamp],
    ) -> Result<Option<Self>, ReadError> {
        let energy = dialect.field(Metric::Energy).map(|field| field.name);
        let selectors = dialect.signs_of_life().take(2).chain(dialect.selector(Metric::Energy));
        let selectors: Vec<_> = selectors.map(|selector| selector.and(gpus).range(MEASURED_OVER_MS, 0)).collect();
        let mut rows = Vec::new();
        for &at in times {
            for selector in &selectors {
                rows.extend(api.query(selector, at)?);
            }
        }
        let Some(scrape_ms) = rows.iter().filter_map(|row| usual_gap_ms(row.points().map(|(at, _)| at))).max() else {
            return Ok(None);
        };
        // Energy grows with every reading, so it stands still only where one is repeated.
        let counters = rows.iter().filter(|row| row.labels.get(NAME) == energy);
        let reading_ms = counters.filter_map(|row| usual_gap_ms(changes(row))).min().unwrap_or(scrape_ms);
        Ok(Some(Self { scrape_ms, reading_ms: reading_ms.max(scrape_ms) }))
    }
}

fn changes(row: &Row) -> impl Iterator<Item = Timestamp> {
    row.points().zip(row.points().skip(1)).filter(|(before, after)| before.1 != after.1).map(|(_, (at, _))| at)
}

/// The lower quartile, since a failed scrape only lengthens a gap. It is rounded, since scrapes are a little late.
fn usual_gap_ms(times: impl Iterator<Item = Timestamp>) -> Option<i64> {
    let times: Vec<Timestamp> = times.collect();
    let mut gaps: Vec<i64> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_unstable();
    let gap_ms = *gaps.get(gaps.len() / 4)?;
    let grain_ms = if gap_ms < 900 { 100 } else { SECOND_MS };
    Some(Timestamp(gap_ms + grain_ms / 2).floor(grain_ms).0.max(grain_ms))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_and_failed_scrapes_do_not_change_the_interval() {
        let gap = |times: &[i64]| usual_gap_ms(times.iter().copied().map(Timestamp));
        assert_eq!(gap(&[0, 15_040, 29_990, 75_000, 105_000, 120_003]), Some(15_000));
        assert_eq!(gap(&[7]), None);
    }
}
