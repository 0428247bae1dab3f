//! Records on their way from the command that parsed them to the store's owner.
//!
//! Each frame is a little-endian `u32` length and that many bytes. The first is the version, and an empty one is the
//! end, without which nothing is stored. The others begin with a byte that says what follows: any record as its
//! postcard, or readings in a form that takes no allocation to read. Those name their GPU by its place among the
//! stream's `Record::Gpu`s.

use std::io::{self, BufReader, Read, Write};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use foldhash::HashMap;
use gpulore_model::{GpuKey, Metric, Record, Samples, Timestamp};
use gpulore_store::{ImportReport, Store};

const VERSION: &[u8] = concat!(env!("CARGO_PKG_VERSION"), ", stream 2").as_bytes();
const MAX_FRAME_BYTES: usize = 16 << 20;
const MAX_NUMBERED_GPUS: usize = 1 << 16;
const BUFFER_BYTES: usize = 64 << 10;
const ANY_RECORD: u8 = 0;
/// The GPU (2), the time (8), the interval (8), and then each metric (1) with its value (8).
const READINGS: u8 = 1;

pub struct Sender<W: Write> {
    output: W,
    buffer: Vec<u8>,
    numbers: HashMap<GpuKey, u16>,
    gpus_sent: usize,
}

impl<W: Write> Sender<W> {
    pub fn new(output: W) -> io::Result<Self> {
        let buffer = [&(VERSION.len() as u32).to_le_bytes(), VERSION].concat();
        Ok(Self { output, buffer, numbers: HashMap::default(), gpus_sent: 0 })
    }

    pub fn send(&mut self, record: &Record) -> io::Result<()> {
        let start = self.buffer.len();
        self.buffer.extend_from_slice(&[0; 4]);
        if let Record::Samples(samples) = record
            && let Some(number) = self.numbers.get(&samples.gpu)
        {
            put_readings(*number, samples, &mut self.buffer);
        } else {
            self.buffer.push(ANY_RECORD);
            postcard::to_io(record, &mut self.buffer).map_err(io::Error::other)?;
        }
        if let Record::Gpu(key, _) = record {
            self.numbers.extend(u16::try_from(self.gpus_sent).ok().map(|number| (key.clone(), number)));
            self.gpus_sent += 1;
        }
        let length = u32::try_from(self.buffer.len() - start - 4).map_err(io::Error::other)?;
        self.buffer[start..start + 4].copy_from_slice(&length.to_le_bytes());
        if self.buffer.len() >= BUFFER_BYTES / 2 {
            self.output.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.buffer.extend_from_slice(&[0; 4]);
        self.output.write_all(&self.buffer)?;
        self.output.flush()
    }
}

fn put_readings(gpu: u16, samples: &Samples, bytes: &mut Vec<u8>) {
    bytes.push(READINGS);
    bytes.extend_from_slice(&gpu.to_le_bytes());
    bytes.extend_from_slice(&samples.at.0.to_le_bytes());
    bytes.extend_from_slice(&samples.interval_ms.to_le_bytes());
    for (metric, value) in &samples.values {
        bytes.push(metric.id());
        bytes.extend_from_slice(&value.to_le_bytes());
    }
}

/// Stages the records, and publishes them if the stream is whole.
pub fn receive(input: impl Read, store: &Arc<Store>) -> anyhow::Result<ImportReport> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    let mut frame = Vec::new();
    read_frame(&mut input, &mut frame)?;
    ensure!(frame == VERSION, "the store's owner is another version of gpulore; restart it, then import again");
    let mut import = store.import()?;
    let mut decoder = ReadingsDecoder::new();
    loop {
        read_frame(&mut input, &mut frame).context("the import broke off, and nothing was stored")?;
        match frame.split_first() {
            None => return Ok(import.publish_with_report()?),
            Some((&READINGS, bytes)) => import.add_borrowed(decoder.decode(bytes).context("a frame is damaged")?)?,
            Some((&ANY_RECORD, bytes)) => {
                let record = postcard::from_bytes(bytes)?;
                if let Record::Gpu(key, _) = &record {
                    decoder.add_gpu(key);
                }
                import.add(record)?;
            }
            Some(_) => bail!("a frame is of no known kind"),
        }
    }
}

struct ReadingsDecoder {
    metrics_by_id: [Option<Metric>; 256],
    /// A record for each GPU, which is filled anew by each of its frames.
    records: Vec<Record>,
}

impl ReadingsDecoder {
    fn new() -> Self {
        Self { metrics_by_id: std::array::from_fn(|id| Metric::from_id(id as u8)), records: Vec::new() }
    }

    fn add_gpu(&mut self, key: &GpuKey) {
        if self.records.len() < MAX_NUMBERED_GPUS {
            let samples = Samples { gpu: key.clone(), at: Timestamp::EPOCH, interval_ms: 0, values: Vec::new() };
            self.records.push(Record::Samples(samples));
        }
    }

    fn decode(&mut self, bytes: &[u8]) -> Option<&Record> {
        let (gpu, rest) = bytes.split_first_chunk()?;
        let (at, rest) = rest.split_first_chunk()?;
        let (interval_ms, rest) = rest.split_first_chunk()?;
        let (values, []) = rest.as_chunks::<9>() else { return None };
        let record = self.records.get_mut(usize::from(u16::from_le_bytes(*gpu)))?;
        let Record::Samples(samples) = record else { return None };
        samples.at = Timestamp(i64::from_le_bytes(*at));
        samples.interval_ms = i64::from_le_bytes(*interval_ms);
        samples.values.clear();
        // The store refuses a record with more than there are metrics.
        for &[id, value @ ..] in values.iter().take(self.metrics_by_id.len()) {
            samples.values.push((self.metrics_by_id[usize::from(id)]?, i64::from_le_bytes(value)));
        }
        Some(record)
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
