//! Rows on disk, read back in order of time: a merge sort, so that memory does not grow with the log.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use gpulore_model::{Metric, Timestamp};
use serde::{Deserialize, Serialize};

/// How much is sorted in memory at a time.
const RUN_BYTES: usize = if cfg!(test) { 1 << 10 } else { 4 << 20 };

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub at: Timestamp,
    /// Positions in the import's lists of files and of GPUs.
    pub file: usize,
    pub gpu: usize,
    pub content: Content,
}

#[derive(Serialize, Deserialize)]
pub enum Content {
    Values { values: Vec<(Metric, i64)>, own_intervals: bool },
    Process(ProcessRow),
}

#[derive(Serialize, Deserialize)]
pub struct ProcessRow {
    pub pid: u32,
    pub name: Option<String>,
    pub memory_mib: Option<u32>,
}

#[derive(Default)]
pub struct Spool {
    file: Option<File>,
    /// The file's stretches that are each in order, and the last time in the last of them.
    runs: Vec<Range<u64>>,
    newest: Timestamp,
    /// Rows not yet written, each after its length, and where each lies.
    pending: Vec<u8>,
    index: Vec<(Timestamp, Range<usize>)>,
}

impl Spool {
    pub fn push(&mut self, row: &Row) -> io::Result<()> {
        let start = self.pending.len();
        let encoded = postcard::to_stdvec(row).map_err(io::Error::other)?;
        self.pending.extend(u16::try_from(encoded.len()).map_err(io::Error::other)?.to_le_bytes());
        self.pending.extend(encoded);
        self.index.push((row.at, start..self.pending.len()));
        if self.pending.len() >= RUN_BYTES { self.write_run() } else { Ok(()) }
    }

    fn write_run(&mut self) -> io::Result<()> {
        self.index.sort_by_key(|(at, _)| *at);
        let (Some(&(oldest, _)), Some(&(newest, _))) = (self.index.first(), self.index.last()) else { return Ok(()) };
        let file = match &mut self.file {
            Some(file) => file,
            absent => absent.insert(tempfile::tempfile()?),
        };
        let mut writer = BufWriter::new(file);
        for (_, place) in self.index.drain(..) {
            writer.write_all(&self.pending[place])?;
        }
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
        let mut merge = Merge { runs: Vec::new(), oldest: BinaryHeap::new() };
        let Some(file) = &self.file else { return Ok(merge) };
        for (position, run) in self.runs.iter().enumerate() {
            merge.runs.push((BufReader::new(Stretch { file, left: run.clone() }), None));
            merge.advance(position)?;
        }
        Ok(merge)
    }
}

struct Stretch<'a> {
    file: &'a File,
    left: Range<u64>,
}

impl Read for Stretch<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.left.end - self.left.start).min(buffer.len() as u64) as usize;
        let read = self.file.read_at(&mut buffer[..wanted], self.left.start)?;
        self.left.start += read as u64;
        Ok(read)
    }
}

pub struct Merge<'a> {
    /// Each run with its next row.
    runs: Vec<(BufReader<Stretch<'a>>, Option<Row>)>,
    oldest: BinaryHeap<Reverse<(Timestamp, usize)>>,
}

impl Merge<'_> {
    fn advance(&mut self, position: usize) -> io::Result<()> {
        let (run, next) = &mut self.runs[position];
        if run.buffer().is_empty() && run.get_ref().left.is_empty() {
            return Ok(());
        }
        let mut length = [0; 2];
        run.read_exact(&mut length)?;
        let mut encoded = vec![0; u16::from_le_bytes(length).into()];
        run.read_exact(&mut encoded)?;
        let row: Row = postcard::from_bytes(&encoded).map_err(io::Error::other)?;
        self.oldest.push(Reverse((row.at, position)));
        *next = Some(row);
        Ok(())
    }
}

impl Iterator for Merge<'_> {
    type Item = io::Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        let Reverse((_, position)) = self.oldest.pop()?;
        let row = self.runs[position].1.take()?;
        Some(self.advance(position).map(|()| row))
    }
}
