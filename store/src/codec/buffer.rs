//! A buffer is one GPU's hour while it is being written: in the head, in the journal, or staged by an import.
//! Samples are appended as they arrive, as differences, so an hour takes a few bytes for each.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use gpulore_model::{Metric, ProcessSample};
use serde::{Deserialize, Serialize};

use crate::codec::Sample;
use crate::codec::chunk::{Chunk, Timeline};
use crate::codec::integers::{Column, accumulate};
use crate::codec::lists::{ListLog, ListRow, Lists};
use crate::codec::summary::Span;
use crate::error::Result;

/// A GPU's number and an hour's.
pub(crate) type GpuHour = (u32, i64);

pub(crate) type Buffers = BTreeMap<GpuHour, Arc<Buffer>>;

/// One that was read from bytes can be read, but not added to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Buffer {
    /// In the order of their metrics.
    tracks: Vec<Track>,
    lists: ListLog,
}

/// One series' samples in the order of their arrival, as differences.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Track {
    metric: u8,
    count: u32,
    first_at: i64,
    gap_changes: Column,
    interval_changes: Column,
    value_changes: Column,
    #[serde(skip)]
    latest: Sample,
    #[serde(skip)]
    gap: i64,
    #[serde(skip)]
    span: Span,
    #[serde(skip)]
    has_stepped_back: bool,
}

impl Buffer {
    #[inline]
    pub fn push(&mut self, metric: Metric, sample: Sample) {
        let Sample { at, interval, value } = sample;
        let index = self.tracks.binary_search_by_key(&metric.id(), |track| track.metric).unwrap_or_else(|index| {
            let (latest, span) = (Sample { at, ..Sample::default() }, Span { first_at: at, last_at: at, interval });
            self.tracks.insert(index, Track { metric: metric.id(), first_at: at, latest, span, ..Track::default() });
            index
        });
        let track = &mut self.tracks[index];
        let gap = at - track.latest.at;
        track.gap_changes.push(gap - track.gap);
        track.interval_changes.push(interval - track.latest.interval);
        track.value_changes.push(value - track.latest.value);
        (track.count, track.latest, track.gap) = (track.count + 1, sample, gap);
        track.has_stepped_back |= track.count > 1 && gap <= 0;
        track.span.first_at = track.span.first_at.min(at);
        if at > track.span.last_at {
            (track.span.last_at, track.span.interval) = (at, interval);
        }
    }

    pub fn push_list(&mut self, at: i64, interval: i64, list: &[ProcessSample]) {
        let value = self.lists.push(list) as i64;
        self.push(Metric::ProcessCount, Sample { at, interval, value });
    }

    /// Adds all of `other`, as if it arrived now.
    pub fn absorb(&mut self, other: &Self) -> Result<()> {
        for metric in other.metrics().filter(|&metric| metric != Metric::ProcessCount) {
            let chunk = other.chunk(metric)?;
            (0..chunk.len()).for_each(|index| self.push(metric, chunk.sample(index)));
        }
        let lists = other.lists()?;
        let processes: Vec<_> = lists.members.iter().map(|member| Arc::new(member.owner.process(member.key))).collect();
        let sample = |&ListRow { member, memory_mib, sm_percent }: &ListRow| ProcessSample {
            process: processes[member as usize].clone(),
            memory_mib,
            sm_percent,
        };
        for index in 0..lists.counts.len() {
            let Sample { at, interval, .. } = lists.counts.sample(index);
            self.push_list(at, interval, &lists.list(index).iter().map(sample).collect::<Vec<_>>());
        }
        Ok(())
    }

    pub fn metrics(&self) -> impl Iterator<Item = Metric> {
        self.tracks.iter().filter_map(|track| Metric::from_id(track.metric))
    }

    fn track(&self, metric: Metric) -> Option<&Track> {
        self.tracks.iter().find(|track| track.metric == metric.id())
    }

    pub fn has(&self, metric: Metric) -> bool {
        self.track(metric).is_some()
    }

    /// For each series, its earliest time, and whether its samples came out of order.
    pub fn beginnings(&self) -> impl Iterator<Item = (Metric, i64, bool)> {
        let beginning =
            |track: &Track| Some((Metric::from_id(track.metric)?, track.span.first_at, track.has_stepped_back));
        self.tracks.iter().filter_map(beginning)
    }

    /// In the order of arrival, which need not be that of time.
    pub fn chunk(&self, metric: Metric) -> Result<Chunk> {
        let Some(track) = self.track(metric) else { return Ok(Chunk::default()) };
        let summed = |column: &Column| column.numbers(track.count as usize).map(|changes| accumulate(changes, 0));
        let at = accumulate(summed(&track.gap_changes)?, track.first_at);
        let times = Rc::new(Timeline { at, intervals: summed(&track.interval_changes)? });
        Ok(Chunk { times, values: summed(&track.value_changes)? })
    }

    pub fn lists(&self) -> Result<Lists> {
        self.lists.lists(self.chunk(Metric::ProcessCount)?)
    }

    pub fn span(&self) -> Option<Span> {
        Span::over(self.tracks.iter().map(|track| track.span))
    }

    /// How many samples and rows of lists it has.
    pub fn values(&self) -> u32 {
        self.tracks.iter().map(|track| track.count).fold(self.lists.rows, u32::saturating_add)
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        let columns =
            |track: &Track| track.gap_changes.size() + track.interval_changes.size() + track.value_changes.size();
        size_of::<Self>()
            + self.tracks.capacity() * size_of::<Track>()
            + self.tracks.iter().map(columns).sum::<usize>()
            + self.lists.size()
    }
}
