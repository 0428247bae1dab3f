//! Rows on disk, read back in order of time: a merge sort, so that memory does not grow with the log.
//!
//! A row is a header of a fixed size and a body, which is decoded only by whoever needs it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use gpulore_model::{Metric, Timestamp};
use serde::{Deserialize, Serialize};

/// How much is sorted in memory at a time.
const RUN_BYTES: usize = if cfg!(any(test, feature = "small-buffers")) { 1 << 10 } else { 4 << 20 };
/// How much is read back at a time, over all runs, and at least from each.
const READ_BYTES: usize = 256 << 10;
const LEAST_READ_BYTES: usize = 4 << 10;
/// The time (8), the file (4), the GPU (2), the kind (1) and the body's length (2).
const HEADER_BYTES: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Readings,
    /// Readings of gpulore's own export, where each column has its own interval.
    Exported,
    /// Says that the GPU's processes were listed. Those that there were follow it.
    List,
    Process,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Readings, Self::Exported, Self::List, Self::Process];

    pub fn is_of_processes(self) -> bool {
        matches!(self, Self::List | Self::Process)
    }
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub at: Timestamp,
    /// Positions in the import's lists of files and of GPUs.
    pub file: usize,
    pub gpu: usize,
    pub kind: Kind,
    pub body: &'a [u8],
}

impl<'a> Row<'a> {
    /// The row that `bytes` begin with, if they hold all of it.
    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (at, rest) = bytes.split_first_chunk()?;
        let (file, rest) = rest.split_first_chunk()?;
        let (gpu, rest) = rest.split_first_chunk()?;
        let (kind, rest) = rest.split_first()?;
        let (length, rest) = rest.split_first_chunk()?;
        Some(Self {
            at: Timestamp(i64::from_le_bytes(*at)),
            file: u32::from_le_bytes(*file) as usize,
            gpu: u16::from_le_bytes(*gpu).into(),
            kind: *Kind::ALL.get(usize::from(*kind))?,
            body: rest.get(..u16::from_le_bytes(*length).into())?,
        })
    }

    pub fn values(&self) -> impl Iterator<Item = (Metric, i64)> + use<'a> {
        static BY_ID: LazyLock<[Option<Metric>; 256]> =
            LazyLock::new(|| std::array::from_fn(|id| Metric::from_id(id as u8)));
        let by_id = &*BY_ID;
        let mut rest = self.body;
        std::iter::from_fn(move || {
            let (&[id, length], after) = rest.split_first_chunk()?;
            let bytes;
            (bytes, rest) = after.split_at_checked(length.into())?;
            Some((by_id[usize::from(id)]?, bytes.iter().rfold(0, |value, byte| value << 8 | i64::from(*byte))))
        })
    }

    /// `None` unless it is of that kind.
    pub fn process(&self) -> Option<ProcessRow> {
        (self.kind == Kind::Process).then(|| postcard::from_bytes(self.body).ok())?
    }
}

/// Each as its metric, the number of bytes that its value needs, and those.
pub fn encode_values<'a>(values: impl Iterator<Item = &'a (Metric, i64)>, body: &mut Vec<u8>) {
    for (metric, value) in values {
        let spare = value.leading_zeros() as usize / 8;
        body.extend_from_slice(&[metric.id(), 8 - spare as u8]);
        body.extend_from_slice(&value.to_le_bytes());
        body.truncate(body.len() - spare);
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProcessRow {
    /// 0 where the log has none.
    pub pid: u32,
    pub name: Option<String>,
    pub user: Option<String>,
    pub is_graphics: bool,
    pub memory_mib: Option<u32>,
    pub sm_percent: Option<u8>,
}

impl ProcessRow {
    /// What tells it from the other processes on its GPU: the PID, or else its user and name.
    pub fn key(&self) -> u32 {
        if self.pid == 0 { self.labels_hash() | 1 << 31 } else { self.pid }
    }

    pub fn labels_hash(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for label in [&self.name, &self.user].into_iter().flatten() {
            hasher.update(label.as_bytes());
        }
        hasher.finalize()
    }

    pub fn encode(&self, body: &mut Vec<u8>) -> io::Result<()> {
        postcard::to_io(self, body).map(drop).map_err(io::Error::other)
    }
}

/// A program's name without its path, and without the arguments that some programs put in their name.
pub fn program_name(text: &str) -> String {
    let program = text.split_once(" -").map_or(text, |(program, _)| program);
    gpulore_model::text::bounded(program.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(program))
}

#[derive(Default)]
pub struct Spool {
    file: Option<File>,
    /// The file's stretches that are each in order, and the last time in the last of them.
    runs: Vec<Range<u64>>,
    newest: Timestamp,
    /// Rows not yet written, and where each lies.
    pending: Vec<u8>,
    index: Vec<(Timestamp, Range<u32>)>,
}

impl Spool {
    pub fn push(&mut self, row: Row) -> io::Result<()> {
        let start = self.pending.len() as u32;
        self.pending.extend(row.at.0.to_le_bytes());
        self.pending.extend((row.file as u32).to_le_bytes());
        self.pending.extend((row.gpu as u16).to_le_bytes());
        self.pending.push(row.kind as u8);
        self.pending.extend(u16::try_from(row.body.len()).map_err(io::Error::other)?.to_le_bytes());
        self.pending.extend_from_slice(row.body);
        self.index.push((row.at, start..self.pending.len() as u32));
        if self.pending.len() >= RUN_BYTES { self.write_run() } else { Ok(()) }
    }

    fn write_run(&mut self) -> io::Result<()> {
        let was_in_order = self.index.is_sorted_by_key(|(at, _)| *at);
        self.index.sort_by_key(|(at, _)| *at);
        let (Some(&(oldest, _)), Some(&(newest, _))) = (self.index.first(), self.index.last()) else { return Ok(()) };
        let file = match &mut self.file {
            Some(file) => file,
            absent => absent.insert(tempfile::tempfile()?),
        };
        let mut writer = BufWriter::with_capacity(READ_BYTES, file);
        if was_in_order {
            writer.write_all(&self.pending)?;
        } else {
            for (_, place) in &self.index {
                writer.write_all(&self.pending[place.start as usize..place.end as usize])?;
            }
        }
        self.index.clear();
        writer.flush()?;
        let start = self.runs.last().map_or(0, |run| run.end);
        let end = start + self.pending.len() as u64;
        match self.runs.last_mut() {
            Some(run) if oldest >= self.newest => run.end = end,
            _ => self.runs.push(start..end),
        }
        self.newest = newest;
        self.pending.clear();
        Ok(())
    }

    /// Every row, oldest first. Rows of one time keep the order in which they came.
    pub fn sorted(&mut self) -> io::Result<Merge<'_>> {
        self.write_run()?;
        let mut merge = Merge { runs: Vec::new(), oldest: BinaryHeap::new(), given: None };
        let Some(file) = &self.file else { return Ok(merge) };
        let read_bytes = (READ_BYTES / self.runs.len().max(1)).max(LEAST_READ_BYTES);
        for (position, range) in self.runs.iter().enumerate() {
            let mut run = Run { file, unread: range.clone(), read_bytes, buffer: Vec::new(), start: 0 };
            merge.oldest.extend(run.next_time()?.map(|at| Reverse((at, position))));
            merge.runs.push(run);
        }
        Ok(merge)
    }
}

/// One of the file's ordered stretches, being read.
struct Run<'a> {
    file: &'a File,
    unread: Range<u64>,
    read_bytes: usize,
    buffer: Vec<u8>,
    /// Where its next row is in `buffer`.
    start: usize,
}

impl Run<'_> {
    fn row(&self) -> Option<Row<'_>> {
        Row::decode(&self.buffer[self.start..])
    }

    /// Reads until all of the next row is there.
    fn next_time(&mut self) -> io::Result<Option<Timestamp>> {
        loop {
            let at = self.row().map(|row| row.at);
            if at.is_some() || self.unread.is_empty() {
                return Ok(at);
            }
            self.buffer.drain(..std::mem::take(&mut self.start));
            let kept = self.buffer.len();
            let more = (self.unread.end - self.unread.start).min(self.read_bytes as u64);
            self.buffer.resize(kept + more as usize, 0);
            self.file.read_exact_at(&mut self.buffer[kept..], self.unread.start)?;
            self.unread.start += more;
        }
    }
}

pub struct Merge<'a> {
    runs: Vec<Run<'a>>,
    /// The next time of each run, but for the one whose row was given last.
    oldest: BinaryHeap<Reverse<(Timestamp, usize)>>,
    given: Option<usize>,
}

impl Merge<'_> {
    pub fn next(&mut self) -> io::Result<Option<Row<'_>>> {
        if let Some(position) = self.given {
            let run = &mut self.runs[position];
            run.start += run.row().map_or(0, |row| HEADER_BYTES + row.body.len());
            match run.next_time()?.map(|at| Reverse((at, position))) {
                // Most logs are in order, so the same run usually has the next row too.
                Some(next) if self.oldest.peek().is_none_or(|other| next > *other) => {
                    return Ok(self.runs[position].row());
                }
                next => self.oldest.extend(next),
            }
        }
        self.given = self.oldest.pop().map(|Reverse((_, position))| position);
        Ok(self.given.and_then(|position| self.runs[position].row()))
    }
}
