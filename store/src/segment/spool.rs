//! Where an import is staged: an unnamed file of blocks, each a buffer.
//!
//! A block begins with the place of the one before it in its hour. So the index in memory has one entry for each hour,
//! in whatever order the records come.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::codec::buffer::{Buffer, GpuHour};
use crate::codec::to_bytes;
use crate::error::{Fault, Result};

pub(crate) struct Spool {
    file: BufWriter<File>,
    len: u64,
    hours: BTreeMap<GpuHour, Chain>,
}

#[derive(Clone, Copy, Default)]
struct Chain {
    /// The offset and length of the latest block.
    last: Option<(u64, u32)>,
    values: u32,
}

impl Spool {
    pub fn new(directory: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(1 << 16, tempfile::tempfile_in(directory)?);
        Ok(Self { file, len: 0, hours: BTreeMap::new() })
    }

    pub fn hours(&self) -> impl ExactSizeIterator<Item = GpuHour> {
        self.hours.keys().copied()
    }

    pub fn values(&self, hour: GpuHour) -> u32 {
        self.hours.get(&hour).map_or(0, |chain| chain.values)
    }

    /// Has to come before `take`.
    pub fn flush(&mut self) -> Result<()> {
        Ok(self.file.flush()?)
    }

    /// Returns how many values the hour has now.
    pub fn put(&mut self, hour: GpuHour, buffer: &Buffer) -> Result<u32> {
        let chain = self.hours.entry(hour).or_default();
        let block = to_bytes(&(chain.last, buffer));
        self.file.write_all(&block)?;
        *chain =
            Chain { last: Some((self.len, block.len() as u32)), values: chain.values.saturating_add(buffer.values()) };
        self.len += block.len() as u64;
        Ok(chain.values)
    }

    /// An hour's blocks, oldest first. Many small ones are gathered into one, which takes far less memory.
    pub fn take(&self, hour: GpuHour) -> Result<Vec<Buffer>> {
        const MOST_APART: usize = 256;
        let read = |(offset, len): (u64, u32)| {
            let mut block = vec![0; len as usize];
            self.file.get_ref().read_exact_at(&mut block, offset)?;
            Ok::<_, Fault>(postcard::from_bytes::<(Option<(u64, u32)>, Buffer)>(&block)?)
        };
        let (mut next, mut buffers, mut earlier) =
            (self.hours.get(&hour).and_then(|chain| chain.last), Vec::new(), Vec::new());
        while let Some(place) = next {
            let (before, buffer) = read(place)?;
            if buffers.len() < MOST_APART {
                buffers.push(buffer)
            } else {
                earlier.push(place)
            }
            next = before;
        }
        let mut gathered = Buffer::default();
        earlier.into_iter().rev().try_for_each(|place| gathered.absorb(&read(place)?.1))?;
        Ok([gathered].into_iter().chain(buffers.into_iter().rev()).collect())
    }
}
