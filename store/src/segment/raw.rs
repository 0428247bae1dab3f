//! The raw parts of one hour: its chunks, each distinct timeline once, and the process lists.
//!
//! They begin with a header that says whose they are, so that they can be found without their row. Without its
//! timeline every chunk of the hour would be lost, so a small one has a spare at the far end.

use std::collections::BTreeMap;

use gpulore_model::Metric;
use serde::{Deserialize, Serialize};

use crate::codec::buffer::GpuHour;
use crate::codec::chunk::{Chunk, Timeline};
use crate::codec::extras::Extras;
use crate::codec::lists::Lists;
use crate::codec::{integers, to_bytes};
use crate::error::{Fault, Result, intact};
use crate::file::PAGE_BYTES;
use crate::file::rows::{Table, WriteTables};
use crate::file::slabs::{Packer, Parts, Stream, header_contents};
use crate::segment::schema::{HourRow, Part, period_key};

/// A timeline has a spare if that adds no more than this share.
const SPARE_DIVISOR: usize = 100;

#[derive(Serialize, Deserialize)]
pub(crate) struct HourHeader {
    pub gpu: u32,
    pub hour: i64,
    pub stored_at: i64,
    /// Those of its row.
    pub extras: Extras,
}

impl HourHeader {
    /// Whether a header part is that of `hour`.
    pub fn is_of(part: &[u8], hour: GpuHour) -> bool {
        let header = header_contents(part).and_then(|(bytes, _)| postcard::from_bytes::<Self>(bytes).ok());
        header.is_some_and(|header| (header.gpu, header.hour) == hour)
    }
}

#[derive(Default)]
pub(crate) struct RawParts {
    timelines: Vec<Vec<u8>>,
    encoded: Vec<(Timeline, u8)>,
    parts: BTreeMap<u16, Vec<u8>>,
}

impl RawParts {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn has(&self, metric: u8) -> bool {
        self.parts.contains_key(&Part::Values.numbered(metric))
    }

    fn number(&mut self, timeline: Vec<u8>) -> u8 {
        let known = self.timelines.iter().position(|own| *own == timeline);
        self.timelines.extend(known.is_none().then_some(timeline));
        known.unwrap_or(self.timelines.len() - 1) as u8
    }

    pub fn add(&mut self, metric: Metric, chunk: &Chunk) {
        // Few series have a timeline of their own, and each one that is kept here may be large.
        const REMEMBERED: usize = 4;
        let known = self.encoded.iter().find(|(times, _)| *times == *chunk.times).map(|(_, number)| *number);
        let number = known.unwrap_or_else(|| self.number(chunk.times.encode()));
        if known.is_none() && self.encoded.len() < REMEMBERED {
            self.encoded.push((Timeline::clone(&chunk.times), number));
        }
        self.parts.insert(Part::Values.of(metric), [&[number][..], &integers::encode(&chunk.values)].concat());
    }

    pub fn add_lists(&mut self, lists: &Lists) {
        self.parts.insert(Part::Lists.tag(), lists.encode());
    }

    /// Copies a stored series without decoding it, or nothing if any of it cannot be read.
    pub fn keep(&mut self, metric: u8, read: impl Fn(u16) -> Result<Vec<u8>>) -> Result<()> {
        let mut values = read(Part::Values.numbered(metric))?;
        let number = values.first_mut().ok_or(Fault::Damaged)?;
        let timeline = match intact(read(Part::Timeline.numbered(*number)))? {
            Some(timeline) => timeline,
            None => read(Part::SpareTimeline.numbered(*number))?,
        };
        if metric == Metric::ProcessCount.id() {
            self.parts.insert(Part::Lists.tag(), read(Part::Lists.tag())?);
        }
        *number = self.number(timeline);
        self.parts.insert(Part::Values.numbered(metric), values);
        Ok(())
    }

    /// Packs the parts, and writes the hour's row.
    pub fn store(self, tables: &mut WriteTables, packer: &mut Packer, header: HourHeader) -> Result<()> {
        let bytes: usize = self.parts.values().map(Vec::len).sum();
        let timelines = |part: Part| (0..=u8::MAX).map(move |number| part.numbered(number)).zip(self.timelines.clone());
        let spares =
            timelines(Part::SpareTimeline).filter(|(_, own)| bytes > PAGE_BYTES && own.len() <= bytes / SPARE_DIVISOR);
        let parts: Parts = timelines(Part::Timeline).chain(self.parts).chain(spares).collect();
        let chunks = packer.pack_with_header(tables, Stream::Raw, &to_bytes(&header), parts)?;
        let row = HourRow { stored_at: header.stored_at, chunks, extras: header.extras };
        tables.put(Table::Hours, &period_key(header.gpu, header.hour), &to_bytes(&row))
    }
}
