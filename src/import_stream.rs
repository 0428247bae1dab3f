//! Records on their way from the command that parsed them to the store's owner.
//!
//! The version comes first, then each record as a little-endian `u32` length and its postcard. A length of 0 is the
//! end, without which nothing is stored.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::sync::Arc;

use anyhow::{Context, ensure};
use gpulore_model::Record;
use gpulore_store::{ImportReport, Store};

const VERSION: &[u8] = env!("CARGO_PKG_VERSION").as_bytes();
const MAX_FRAME_BYTES: usize = 16 << 20;

pub struct Sender<W: Write> {
    output: BufWriter<W>,
    buffer: Vec<u8>,
}

impl<W: Write> Sender<W> {
    pub fn new(output: W) -> io::Result<Self> {
        let mut sender = Self { output: BufWriter::with_capacity(64 << 10, output), buffer: VERSION.into() };
        sender.frame()?;
        Ok(sender)
    }

    pub fn send(&mut self, record: &Record) -> io::Result<()> {
        postcard::to_io(record, &mut self.buffer).map_err(io::Error::other)?;
        self.frame()
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.frame()?;
        self.output.flush()
    }

    fn frame(&mut self) -> io::Result<()> {
        self.output.write_all(&u32::try_from(self.buffer.len()).map_err(io::Error::other)?.to_le_bytes())?;
        self.output.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }
}

/// Stages the records, and publishes them if the stream is whole.
pub fn receive(input: impl Read, store: &Arc<Store>) -> anyhow::Result<ImportReport> {
    let mut input = BufReader::with_capacity(64 << 10, input);
    let mut frame = Vec::new();
    read_frame(&mut input, &mut frame)?;
    ensure!(frame == VERSION, "the store's owner is another version of gpulore; restart it, then import again");
    let mut import = store.import()?;
    loop {
        read_frame(&mut input, &mut frame).context("the import broke off, and nothing was stored")?;
        if frame.is_empty() {
            return Ok(import.publish_with_report()?);
        }
        import.add(postcard::from_bytes(&frame)?)?;
    }
}

fn read_frame(input: &mut impl Read, frame: &mut Vec<u8>) -> anyhow::Result<()> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_FRAME_BYTES, "a record is over the limit of 16 MiB");
    frame.resize(length, 0);
    Ok(input.read_exact(frame)?)
}
