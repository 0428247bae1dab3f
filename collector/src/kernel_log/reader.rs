//! Records from `/dev/kmsg`, or from a growing file in its format, without ever blocking.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use rustix::fs::OFlags;

use super::line::{self, Position};

/// The device refuses a read that a whole record does not fit in, and no record is longer.
const MAX_RECORD_BYTES: usize = 8192;

pub(super) enum Next {
    Record(String),
    /// The kernel overwrote records before they were read, and goes on with the oldest that it has.
    Overrun,
    NothingYet,
}

pub(super) struct Reader {
    input: BufReader<File>,
    pub(super) is_file: bool,
    /// Whether the records that were there when it was opened have been read.
    pub(super) caught_up: bool,
    /// The start of a record whose end is not yet written.
    partial: Vec<u8>,
}

impl Reader {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
        Ok(Self {
            is_file: file.metadata()?.is_file(),
            input: BufReader::with_capacity(MAX_RECORD_BYTES, file),
            caught_up: false,
            partial: Vec::new(),
        })
    }

    /// The device holds this boot alone, but a file may hold earlier ones, whose stamps would be taken for this one's.
    /// So reading starts after the last of: a record stamped later than `awake`, a place where the sequence and the
    /// stamps start again, and the record at `last_taken`.
    pub(super) fn skip_earlier_boots(&mut self, awake: Duration, last_taken: Option<Position>) -> io::Result<()> {
        // The kernel log's clock drifts from the one that programs read.
        let latest_us = (awake + awake / 1000 + Duration::from_secs(5)).as_micros();
        let mut start = 0;
        let mut offset = 0;
        let mut previous: Option<Position> = None;
        while let Some(bytes) = self.next_bytes()? {
            let end = offset + bytes.len() as u64;
            if let Some((position, _)) = line::split(&String::from_utf8_lossy(&bytes)) {
                if u128::from(position.awake_us) > latest_us || Some(position) == last_taken {
                    start = end;
                } else if previous
                    .is_some_and(|last| position.sequence < last.sequence && position.awake_us < last.awake_us)
                {
                    start = offset;
                }
                previous = Some(position);
            }
            offset = end;
        }
        self.partial.clear();
        self.input.seek(SeekFrom::Start(start)).map(drop)
    }

    pub(super) fn next(&mut self) -> io::Result<Next> {
        match self.next_bytes() {
            Ok(Some(bytes)) => Ok(Next::Record(String::from_utf8_lossy(&bytes).into_owned())),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Next::Overrun),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => {
                self.caught_up = true;
                Ok(Next::NothingYet)
            }
        }
    }

    fn next_bytes(&mut self) -> io::Result<Option<Vec<u8>>> {
        let room = (MAX_RECORD_BYTES - self.partial.len()) as u64;
        self.input.by_ref().take(room).read_until(b'\n', &mut self.partial)?;
        let is_whole = self.partial.ends_with(b"\n") || self.partial.len() == MAX_RECORD_BYTES;
        Ok(is_whole.then(|| std::mem::take(&mut self.partial)))
    }

    pub(super) fn was_rotated(&mut self, path: &Path) -> io::Result<bool> {
        let now = path.metadata()?;
        Ok(now.ino() != self.input.get_ref().metadata()?.ino() || now.len() < self.input.stream_position()?)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// The sequence numbers that are read of records with these numbers and stamps, 100 s into a boot.
    fn sequences(records: &[(u64, u64)], last_taken: Option<Position>) -> Vec<u64> {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        for (sequence, seconds) in records {
            writeln!(file, "4,{sequence},{},-;text\n DEVICE=+pci", seconds * 1_000_000).unwrap();
        }
        let mut reader = Reader::open(file.path()).unwrap();
        reader.skip_earlier_boots(Duration::from_secs(100), last_taken).unwrap();
        let mut read = Vec::new();
        while let Next::Record(record) = reader.next().unwrap() {
            read.extend(line::split(&record).map(|(position, _)| position.sequence));
        }
        read
    }

    #[test]
    fn records_of_earlier_boots_are_passed_over() {
        assert_eq!(sequences(&[(1, 10), (2, 9), (3, 99)], None), [1, 2, 3]);
        assert_eq!(sequences(&[(7, 10), (8, 50), (1, 2), (2, 60)], None), [1, 2]);
        assert_eq!(sequences(&[(7, 10), (8, 5000)], None), [0; 0]);
        assert_eq!(sequences(&[(7, 10), (8, 20)], Some(Position { sequence: 7, awake_us: 10_000_000 })), [8]);
    }
}
