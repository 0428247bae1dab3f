//! What stood at one moment.

use gpulore_model::{GpuId, Metric, ProcessSample, Reading, SeriesId, Timestamp};

use crate::codec::Sample;
use crate::codec::lists::Lists;
use crate::codec::time::hour_of;
use crate::error::{Fault, Result};
use crate::segment::reader::{CacheKey, Reuse, Segments, process_counts};
use crate::segment::schema::Part;

/// The latest sample up to `at`, and whether it stands for that moment.
fn latest(segments: &Segments, series: SeriesId, at: i64) -> Result<Option<(Sample, bool)>> {
    let Some(sample) = segments.last_before(series, at + 1)? else { return Ok(None) };
    Ok(Some((sample, at < sample.at + sample.stands(segments.next_at(series, at + 1)?))))
}

pub(crate) fn reading_at(segments: &Segments, gpu: GpuId, metrics: &[Metric], at: i64) -> Result<Option<Reading>> {
    if segments.is_expired((gpu.0, hour_of(at)))? {
        return Ok(None);
    }
    let (mut standing, mut lapsed) = (Vec::new(), Vec::new());
    for &metric in metrics {
        match latest(segments, SeriesId { gpu, metric }, at)? {
            Some((sample, true)) => standing.push((metric, sample)),
            Some((sample, false)) => lapsed.push(sample),
            None => {}
        }
    }
    let Some(newest) = standing.iter().map(|(_, sample)| sample.at).max() else { return Ok(None) };
    // Slow series outlast the quick ones into a gap. Alone, they are no observation of the GPU.
    let shortest = standing.iter().map(|(_, sample)| sample.interval).min().unwrap_or(0);
    if lapsed.iter().any(|sample| sample.at >= newest && sample.interval < shortest) {
        return Ok(None);
    }
    let values = standing.iter().map(|&(metric, sample)| (metric, metric.to_unit(sample.value as f64))).collect();
    Ok(Some(Reading { at: Timestamp(newest), values, ..Reading::default() }))
}

/// The list that stands for `at`, or else one that was read within its own interval after it.
pub(crate) fn list_at(segments: &Segments, gpu: u32, at: i64, with_sm: bool) -> Result<Option<Vec<ProcessSample>>> {
    if segments.is_expired((gpu, hour_of(at)))? {
        return Ok(None);
    }
    let stamp = match latest(segments, process_counts(gpu), at)? {
        Some((sample, true)) => Some(sample.at),
        _ => segments.next_at(process_counts(gpu), at + 1)?,
    };
    let Some(stamp) = stamp else { return Ok(None) };
    let (series, hour) = (process_counts(gpu), hour_of(stamp));
    let counts = segments.chunk(series, hour, Reuse::Again)?;
    let index = counts.count_before(stamp);
    if !counts.get(index).is_some_and(|list| list.at == stamp && list.at - at <= list.interval) {
        return Ok(None);
    }
    if segments.buffer(series, hour)?.is_some() {
        let lists = segments.lists((gpu, hour), Reuse::Again)?;
        let index = lists.counts.times.at.binary_search(&stamp).ok();
        return Ok(index.map(|index| {
            lists.list(index).iter().map(|row| row.sample(&lists.members[row.member as usize])).collect()
        }));
    }
    segments.cached(CacheKey::List(gpu, stamp, with_sm), Reuse::Again, || {
        let bytes = segments
            .hour_row((gpu, hour))
            .and_then(|row| row.ok_or(Fault::Damaged)?.chunks.read(segments.rows(), Part::Lists.tag()));
        let list = bytes.and_then(|bytes| Lists::decode_one(&counts.values, &bytes, index, with_sm));
        Ok((segments.tolerate(gpu, hour..=hour, list)?, counts.values[index] as usize * 500))
    })
}
