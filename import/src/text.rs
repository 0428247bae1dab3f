//! A file's bytes as lines: decompressed, decoded, and without colour codes or no-break spaces.
//!
//! The first lines, the head, stay in memory so that the shape can be told from them. A shape that must see the whole
//! file before it can read it has it copied to a temporary file on the way.

use std::borrow::Cow;
use std::io::{self, Cursor, Read, Seek, Write};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::LogError;

pub const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_DECOMPRESSED_BYTES: u64 = 64 << 30;
/// Small enough for the allocator to use the same memory again, and not ask the kernel for each.
const CHUNK_BYTES: usize = if cfg!(any(test, feature = "small-buffers")) { 4 << 10 } else { 96 << 10 };
/// What a browser, a chat or a word processor puts in place of a space.
const NO_BREAK_SPACES: [char; 3] = ['\u{a0}', '\u{2007}', '\u{202f}'];

#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub number: u64,
    pub text: &'a str,
    /// False for a last line without a line end, which may have been cut short.
    pub ended: bool,
}

pub type Visit<'a> = &'a mut dyn FnMut(Line) -> Result<(), LogError>;

pub struct Text<'a> {
    name: String,
    input: Box<dyn Read + 'a>,
    /// How many more bytes the input may give.
    allowance: u64,
    /// Read, but not yet a whole line.
    rest: Vec<u8>,
    head: String,
    at_end: bool,
}

impl<'a> Text<'a> {
    pub fn open(name: &str, mut input: impl Read + 'a) -> Result<Self, LogError> {
        let unreadable = |cause| LogError::Read { file: name.into(), cause };
        let mut magic = Vec::new();
        input.by_ref().take(4).read_to_end(&mut magic).map_err(unreadable)?;
        let input = Cursor::new(magic.clone()).chain(input);
        let (input, allowance): (Box<dyn Read>, _) = match magic[..] {
            [0x1f, 0x8b, ..] => (Box::new(flate2::read::MultiGzDecoder::new(input)), MAX_DECOMPRESSED_BYTES),
            [0x28, 0xb5, 0x2f, 0xfd] => {
                (Box::new(zstd::Decoder::new(input).map_err(unreadable)?), MAX_DECOMPRESSED_BYTES)
            }
            _ => (Box::new(input), u64::MAX),
        };
        let input = Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input));
        Ok(Self { name: name.into(), input, allowance, rest: Vec::new(), head: String::new(), at_end: false })
    }

    /// Reads on until the head has `bytes`, or is the whole file.
    pub fn grow_head(&mut self, bytes: usize) -> Result<(), LogError> {
        let mut read = self.head.len();
        while read < bytes && !self.at_end {
            let chunk = self.next_chunk()?;
            read += chunk.len().max(CHUNK_BYTES);
            self.head += &chunk;
        }
        Ok(())
    }

    pub fn head(&self) -> impl Iterator<Item = Line<'_>> {
        lines(&self.head, 0)
    }

    pub fn is_all_in_head(&self) -> bool {
        self.at_end
    }

    /// Every line, the head's included. It can be done only once.
    pub fn read(&mut self, visit: Visit) -> Result<(), LogError> {
        self.pass(None, visit)
    }

    /// The next whole lines below the head, for a shape that shares them out.
    pub fn next_below_head(&mut self) -> Result<Option<String>, LogError> {
        (!self.at_end).then(|| self.next_chunk()).transpose()
    }

    /// Every line, in a way that leaves them to be read again.
    pub fn preview(&mut self, visit: Visit) -> Result<(), LogError> {
        let mut copy = tempfile::tempfile().map_err(LogError::Spool)?;
        self.pass(Some(&mut copy), visit)?;
        copy.rewind().map_err(LogError::Spool)?;
        self.input = Box::new(copy);
        self.allowance = u64::MAX;
        self.at_end = false;
        Ok(())
    }

    fn pass(&mut self, mut copy: Option<&mut dyn Write>, visit: Visit) -> Result<(), LogError> {
        let mut number = 0;
        let mut visit_all = |text: &str, number: &mut u64| {
            lines(text, *number).try_for_each(|line| {
                *number = line.number;
                visit(line)
            })
        };
        visit_all(&self.head, &mut number)?;
        while !self.at_end {
            let chunk = self.next_chunk()?;
            if let Some(copy) = &mut copy {
                copy.write_all(chunk.as_bytes()).map_err(LogError::Spool)?;
            }
            visit_all(&chunk, &mut number)?;
        }
        Ok(())
    }

    /// Whole lines, but for the file's last.
    fn next_chunk(&mut self) -> Result<String, LogError> {
        let mut bytes = std::mem::take(&mut self.rest);
        bytes.reserve(CHUNK_BYTES);
        let read = self.input.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut bytes);
        let read = read.map_err(|cause: io::Error| LogError::Read { file: self.name.clone(), cause })?;
        self.at_end = read < CHUNK_BYTES;
        self.allowance = self.allowance.checked_sub(read as u64).ok_or_else(|| {
            self.refused(format!(
                "it is over {} GiB when decompressed; import it in parts",
                MAX_DECOMPRESSED_BYTES >> 30
            ))
        })?;
        // A power cut leaves zeros where the file system had not yet written.
        if memchr::memchr(0, &bytes).is_some() {
            bytes.retain(|byte| *byte != 0);
        }
        if memchr::memchr2(b'\n', b'\r', &bytes).unwrap_or(bytes.len()) > MAX_LINE_BYTES {
            return Err(self.refused(format!("a line of it is longer than {MAX_LINE_BYTES} bytes, so it is no log")));
        }
        if !self.at_end {
            // A last carriage return may be the first half of a line end.
            let searched = bytes.strip_suffix(b"\r").unwrap_or(&bytes);
            self.rest = bytes.split_off(memchr::memrchr2(b'\n', b'\r', searched).map_or(0, |end| end + 1));
        }
        let text = String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into());
        let text = if text.is_ascii() { text } else { text.replace(NO_BREAK_SPACES, " ") };
        if memchr::memchr(0x1b, text.as_bytes()).is_none() {
            return Ok(text);
        }
        // A line at a time, so that a code that was cut short swallows no other line.
        Ok(text.split_inclusive(['\n', '\r']).map(without_codes).collect())
    }

    fn refused(&self, why: String) -> LogError {
        LogError::Refused { file: self.name.clone(), why }
    }
}

fn without_codes(line: &str) -> Cow<'_, str> {
    let text = line.trim_end_matches(['\n', '\r']);
    if text.contains('\x1b') {
        format!("{}{}", anstream::adapter::strip_str(text), &line[text.len()..]).into()
    } else {
        line.into()
    }
}

/// A line ends in any of `\n`, `\r\n` and `\r`.
pub fn lines(mut text: &str, mut number: u64) -> impl Iterator<Item = Line<'_>> {
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let end = memchr::memchr2(b'\n', b'\r', text.as_bytes());
        let (line, rest) = text.split_at(end.unwrap_or(text.len()));
        text = rest.strip_prefix("\r\n").or(rest.get(1..)).unwrap_or_default();
        number += 1;
        Some(Line { number, text: line, ended: end.is_some() })
    })
}
