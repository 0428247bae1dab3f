//! Reading metrics: at a moment, as one aggregate of a window, in steps, or sample by sample.

use std::slice;

use super::flags::FlagTimes;
use crate::time::{DAY_MS, HOUR_MS, stands_for_ms};
use crate::{Metric, ReadError, Reading, SeriesRef, Steps, Subject, Timestamp, Window};

pub trait SeriesReader {
    /// The samples that stand for `at`, or `None` for a subject that has none. Any but `metrics` may be left out.
    fn readings_at(
        &self,
        subjects: &[Subject],
        metrics: &[Metric],
        at: Timestamp,
    ) -> Result<Vec<Option<Reading>>, ReadError>;

    fn aggregates(&self, series: &[SeriesRef], window: Window, detail: Detail) -> Result<Vec<Aggregate>, ReadError>;

    /// For each series, `steps.count()` steps; `None` for one without a sample.
    fn steps(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<Option<Step>>>, ReadError>;

    /// Every sample of each series in `window`, oldest first. Ask for an hour or so at a time.
    fn samples(&self, series: &[SeriesRef], window: Window) -> Result<Vec<Vec<(Timestamp, f64)>>, ReadError>;

    /// For each series of [flags](crate::MetricKind::Flags) and each step, how long each bit was set.
    ///
    /// By default, samples are read only for the hours in which the mask changed. Where those have expired, the time
    /// is not known.
    fn flag_times(&self, series: &[SeriesRef], steps: Steps) -> Result<Vec<Vec<FlagTimes>>, ReadError> {
        series.iter().map(|series| flag_times(self, series, steps)).collect()
    }
}

fn flag_times<R>(reader: &R, series: &SeriesRef, steps: Steps) -> Result<Vec<FlagTimes>, ReadError>
where
    R: SeriesReader + ?Sized,
{
    let mut all = vec![FlagTimes::default(); steps.count()];
    let found = reader.steps(slice::from_ref(series), steps)?.pop().unwrap_or_default();
    for (index, (times, step)) in all.iter_mut().zip(found).enumerate() {
        let Some(step) = step else { continue };
        let window = steps.span(index);
        if step.min == step.max {
            times.add(step.max as u64, step.covered_ms.min(window.length_ms()));
        } else if window.length_ms() > HOUR_MS {
            let step_ms = if window.length_ms() > DAY_MS { DAY_MS } else { HOUR_MS };
            for part in flag_times(reader, series, Steps { window, step_ms })? {
                *times += &part;
            }
        } else {
            let aggregate = reader.aggregates(slice::from_ref(series), window, Detail::Mean)?.pop().unwrap_or_default();
            let samples = reader.samples(slice::from_ref(series), window)?.pop().unwrap_or_default();
            for (place, &(at, mask)) in samples.iter().enumerate() {
                let next_at = samples.get(place + 1).map(|&(next_at, _)| next_at);
                times.add(mask as u64, stands_for_ms(at, next_at, aggregate.resolution_ms).min(window.end - at));
            }
        }
    }
    Ok(all)
}

/// How much of an [`Aggregate`] is needed. A reader may leave out the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// `samples`, `covered_ms`, `resolution_ms` and `mean`.
    Mean,
    /// Also `max`.
    Max,
    /// Also `max_at`, which a backend finds for a few hundred series at most.
    Peak,
    /// All but the percentiles.
    Spread,
    Percentiles,
}

/// The samples of one series that are stamped in a window, each weighted by the time that it stands for in there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Aggregate {
    pub samples: u64,
    /// How much of the window samples stand for, the one before its start included.
    pub covered_ms: i64,
    /// The longest interval among the samples, or an hour where only hourly summaries are left. 0 without samples.
    pub resolution_ms: i64,
    /// Whether an end of the window lies in an hour of which only the summary is left, so that all of it was counted.
    pub widened: bool,
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// The first time.
    pub max_at: Option<Timestamp>,
    pub mean: Option<f64>,
    pub stddev: Option<f64>,
    /// Nearest-rank p50, p95 and p99 of a gauge.
    pub percentiles: Option<[f64; 3]>,
    /// Whether the percentiles (or, from a backend, `min` and `stddev` too) are estimates.
    pub approximate: bool,
    /// A counter's growth from each sample in the window to the next. After a fall, the new value counts.
    pub increase: Option<f64>,
    pub resets: Option<u64>,
}

/// The samples that are stamped in one step, each weighted by all the time that it stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub min: f64,
    pub mean: f64,
    pub max: f64,
    pub last: f64,
    pub covered_ms: i64,
}
