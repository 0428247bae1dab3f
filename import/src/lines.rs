//! Bytes to lines, and a line to cells.

use std::io::{self, BufRead, BufReader, Read};

use csv_core::ReadFieldResult;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

pub const MAX_LINE_BYTES: usize = 1 << 20;
/// What `nvidia-smi` writes, and what a spreadsheet may turn it into.
pub const SEPARATORS: [u8; 3] = *b",;\t";

pub struct Line {
    pub number: u64,
    pub text: String,
    /// False for a last line without a line end, which may have been cut short.
    pub ended: bool,
}

pub enum LineError {
    TooLong { number: u64 },
    Read(io::Error),
}

pub struct Lines<R> {
    input: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    number: u64,
    after_return: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R) -> Self {
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        Self { input: BufReader::with_capacity(1 << 16, decoded), number: 0, after_return: false }
    }

    pub fn read(&mut self) -> Result<Option<Line>, LineError> {
        let mut bytes = Vec::new();
        let ended = loop {
            let buffer = self.input.fill_buf().map_err(LineError::Read)?;
            if buffer.is_empty() {
                break false;
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let second_half_of_crlf = self.after_return && buffer[0] == b'\n';
            self.after_return = end.is_some_and(|end| buffer[end] == b'\r');
            bytes.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
            let taken = end.map_or(buffer.len(), |end| end + 1);
            self.input.consume(taken);
            if bytes.len() > MAX_LINE_BYTES {
                return Err(LineError::TooLong { number: self.number + 1 });
            }
            if end.is_some() && !second_half_of_crlf {
                break true;
            }
        };
        if !ended && bytes.is_empty() {
            return Ok(None);
        }
        // A power cut leaves zeros where the file system had not yet written.
        bytes.retain(|&byte| byte != 0);
        self.number += 1;
        Ok(Some(Line { number: self.number, text: String::from_utf8_lossy(&bytes).into_owned(), ended }))
    }
}

/// Splits one line at a time, so that a stray quote in a name cannot swallow the rows after it.
pub struct Splitter {
    pub separator: u8,
    reader: csv_core::Reader,
    unquoted: Vec<u8>,
}

impl Splitter {
    pub fn new(separator: u8) -> Self {
        Self { separator, reader: csv_core::ReaderBuilder::new().delimiter(separator).build(), unquoted: Vec::new() }
    }

    /// The cells, with the spaces around them.
    pub fn split(&mut self, line: &str) -> Vec<&str> {
        self.reader.reset();
        self.unquoted.resize(line.len() + 1, 0);
        let (mut input, mut written, mut ends) = (line.as_bytes(), 0, vec![0]);
        loop {
            let (result, read, wrote) = self.reader.read_field(input, &mut self.unquoted[written..]);
            (input, written) = (&input[read..], written + wrote);
            match result {
                ReadFieldResult::Field { .. } => ends.push(written),
                ReadFieldResult::InputEmpty => {}
                ReadFieldResult::End | ReadFieldResult::OutputFull => break,
            }
        }
        ends.windows(2).map(|cell| str::from_utf8(&self.unquoted[cell[0]..cell[1]]).unwrap_or_default()).collect()
    }
}
