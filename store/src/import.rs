//! History from elsewhere: staged on disk in any order, then stored in one commit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gpulore_model::{GpuInfo, GpuKey, Metric, Record, Timestamp};
use serde::{Deserialize, Serialize};

use crate::bounds;
use crate::codec::Sample;
use crate::codec::buffer::{Buffer, Buffers, GpuHour};
use crate::codec::time::hour_of;
use crate::error::{Fault, Result, StoreError};
use crate::file::rows::WriteTables;
use crate::retention::expire;
use crate::segment::accounts::AccountRow;
use crate::segment::events::EventRow;
use crate::segment::expiry::{cap_with_room_for, room_under_cap};
use crate::segment::inventory::{Inventory, updated_info};
use crate::segment::journal::JOURNAL_FILE;
use crate::segment::reader::Segments;
use crate::segment::seal::{Origin, store_hours};
use crate::segment::spool::Spool;
use crate::shared::Shared;

const MAX_GPUS: usize = 4096;
/// 57 years of one GPU. Each takes some memory until the import ends.
const MAX_GPU_HOURS: usize = 500_000;
/// An hour is joined in memory. This is 28 values every 7 ms, or 4,000 processes every second.
const MAX_VALUES_PER_GPU_HOUR: u32 = 15_000_000;
const MAX_EVENTS: usize = 100_000;
const BUFFER_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImportReport {
    /// Values that were new: samples, and rows of process lists.
    pub added: u64,
    /// Values that were left out because their hours have expired, and so take no more.
    pub expired: u64,
}

/// An import under way. Dropping it stores nothing.
pub struct Import {
    shared: Arc<Shared>,
    origin: Origin,
    /// By the number that each has within this import.
    gpus: Vec<Named>,
    numbers: HashMap<GpuKey, u32, foldhash::fast::RandomState>,
    host_number: Option<u32>,
    /// How many records have named a GPU or its absence, which orders them.
    sightings: u64,
    events: Vec<EventRow>,
    accounts: Vec<AccountRow>,
    buffers: BTreeMap<GpuHour, Buffer>,
    buffer_bytes: usize,
    values_since_weighing: usize,
    spool: Spool,
}

#[derive(Default)]
struct Named {
    /// `None` for this machine itself.
    key: Option<GpuKey>,
    info: Option<GpuInfo>,
    is_absent: bool,
    last_sighting: u64,
}

fn refusal(cause: String) -> StoreError {
    StoreError::Refused(refused(cause))
}

fn refused(cause: String) -> String {
    format!("the import is refused, and nothing of it is stored: {cause}")
}

impl Import {
    pub(crate) fn begin(shared: Arc<Shared>) -> Result<Self, StoreError> {
        Ok(Self {
            spool: Spool::new(&shared.directory).map_err(|fault| fault.at(&shared.directory))?,
            shared,
            origin: Origin::Import,
            gpus: Vec::new(),
            numbers: HashMap::default(),
            sightings: 0,
            host_number: None,
            events: Vec::new(),
            accounts: Vec::new(),
            buffers: BTreeMap::new(),
            buffer_bytes: BUFFER_BYTES,
            values_since_weighing: 0,
        })
    }

    /// Has it count as this machine's own recording: it is never refused for the cap, and makes room for itself.
    #[must_use]
    pub fn backfill(self) -> Self {
        Self { origin: Origin::Backfill, ..self }
    }

    #[cfg(test)]
    pub(crate) fn with_buffer_bytes(self, buffer_bytes: usize) -> Self {
        Self { buffer_bytes, ..self }
    }

    /// As [`Self::add`], without copying a GPU's readings.
    pub fn add_borrowed(&mut self, record: &Record) -> Result<(), StoreError> {
        let Record::Samples(samples) = record else { return self.add(record.clone()) };
        bounds::check(record).map_err(refusal)?;
        let gpu = self.number(&samples.gpu)?;
        self.add_samples(gpu, samples.at, samples.interval_ms, &samples.values)
    }

    pub fn add(&mut self, record: Record) -> Result<(), StoreError> {
        bounds::check(&record).map_err(refusal)?;
        match record {
            Record::Gpu(key, info) => self.sight(&key, Some(info))?,
            Record::Absent(key) => self.sight(&key, None)?,
            Record::Samples(_) => self.add_borrowed(&record)?,
            Record::Host(samples) => {
                let host = *self.host_number.get_or_insert_with(|| {
                    self.gpus.push(Named::default());
                    self.gpus.len() as u32 - 1
                });
                self.add_samples(host, samples.at, samples.interval_ms, &samples.values)?;
            }
            Record::Processes(list) => {
                bounds::check_processes(&list).map_err(refusal)?;
                let gpu = self.number(&list.gpu)?;
                let buffer = self.buffer(gpu, list.at.0, 1 + list.processes.len())?;
                buffer.push_list(list.at.0, list.interval_ms, &list.processes);
            }
            Record::Event(..) | Record::Job(_) | Record::Allocation(_) | Record::AllocationWatch(_)
                if self.events.len() + self.accounts.len() >= MAX_EVENTS =>
            {
                return Err(refusal(format!("it has over {MAX_EVENTS} events; import less at a time")));
            }
            Record::Job(account) => self.accounts.push(AccountRow::new(account, 0)),
            Record::Allocation(allocation) => self.accounts.push(AccountRow::of_allocation(allocation, 0)),
            Record::AllocationWatch(watch) => self.accounts.push(AccountRow::of_watch(watch, 0)),
            Record::Event(key, event) => {
                let gpu = key.map(|key| self.number(&key)).transpose()?;
                self.events.push(EventRow::new(gpu, event, 0));
            }
        }
        Ok(())
    }

    fn add_samples(
        &mut self,
        subject: u32,
        at: Timestamp,
        interval: i64,
        values: &[(Metric, i64)],
    ) -> Result<(), StoreError> {
        let given = values.iter().filter(|(metric, _)| *metric != Metric::ProcessCount);
        if let Some((metric, value)) = given.clone().find(|value| !bounds::is_storable(value)) {
            return Err(refusal(format!("{} is not a plausible {}", metric.to_unit(*value as f64), metric.name())));
        }
        let buffer = self.buffer(subject, at.0, values.len())?;
        given.for_each(|&(metric, value)| buffer.push(metric, Sample { at: at.0, interval, value }));
        Ok(())
    }

    fn number(&mut self, key: &GpuKey) -> Result<u32, StoreError> {
        if let Some(&number) = self.numbers.get(key) {
            return Ok(number);
        }
        bounds::check_key(key).map_err(refusal)?;
        if self.gpus.len() >= MAX_GPUS {
            return Err(refusal(format!("it has over {MAX_GPUS} GPUs; import fewer hosts at a time")));
        }
        self.gpus.push(Named { key: Some(key.clone()), ..Named::default() });
        Ok(*self.numbers.entry(key.clone()).or_insert(self.gpus.len() as u32 - 1))
    }

    fn sight(&mut self, key: &GpuKey, info: Option<GpuInfo>) -> Result<(), StoreError> {
        let number = self.number(key)?;
        let gpu = &mut self.gpus[number as usize];
        self.sightings += 1;
        (gpu.is_absent, gpu.last_sighting) = (info.is_none(), self.sightings);
        gpu.info = [gpu.info.take(), info].into_iter().flatten().reduce(updated_info);
        Ok(())
    }

    fn buffer(&mut self, subject: u32, at: i64, values: usize) -> Result<&mut Buffer, StoreError> {
        const VALUES_BETWEEN_WEIGHINGS: usize = 16_384;
        self.values_since_weighing += values.max(1);
        if self.values_since_weighing >= VALUES_BETWEEN_WEIGHINGS {
            self.values_since_weighing = 0;
            // Constant values take no room, but have to be counted against the limit in time.
            if self.buffers.values().map(|buffer| buffer.size() + buffer.values() as usize / 2).sum::<usize>()
                > self.buffer_bytes
            {
                self.spill()?;
            }
        }
        Ok(self.buffers.entry((subject, hour_of(at))).or_default())
    }

    fn spill(&mut self) -> Result<(), StoreError> {
        for (hour, buffer) in std::mem::take(&mut self.buffers) {
            let values = self.spool.put(hour, &buffer).map_err(|fault| fault.at(&self.shared.directory))?;
            if values > MAX_VALUES_PER_GPU_HOUR {
                return Err(refusal(format!(
                    "one GPU has over {MAX_VALUES_PER_GPU_HOUR} values in one hour; thin the log"
                )));
            }
        }
        if self.spool.hours().len() > MAX_GPU_HOURS {
            return Err(refusal(format!(
                "it spans over {MAX_GPU_HOURS} hours, counting each GPU's; import less at a time"
            )));
        }
        Ok(())
    }

    /// Stores it all, or nothing. Returns how many values were new: samples, and rows of process lists.
    /// One that does not fit under the cap beside what is stored is refused.
    pub fn publish(self) -> Result<u64, StoreError> {
        self.publish_with_report().map(|report| report.added)
    }

    pub fn publish_with_report(mut self) -> Result<ImportReport, StoreError> {
        self.spill()?;
        self.spool.flush().map_err(|fault| fault.at(&self.shared.directory))?;
        let added = self.commit();
        if matches!(added, Ok(_) | Err(StoreError::Refused(_))) {
            // This also gives back the pages of a refused import. The health report has any failure.
            self.shared.schedule.lock().sized_at_commit = 0;
            let _ = expire(&self.shared);
        }
        added
    }

    fn commit(&self) -> Result<ImportReport, StoreError> {
        let shared = &*self.shared;
        // Which number each GPU gets is settled first, since recording goes on meanwhile and may meet the same one.
        let mut head = shared.head.lock();
        let number = |gpu: &Named| match &gpu.key {
            Some(key) => head.inventory_mut().reserve(key),
            None => head.inventory_mut().observe_host(),
        };
        let numbers: Vec<u32> = self.gpus.iter().map(number).collect();
        let open: Vec<GpuHour> = head.state.buffers.keys().copied().collect();
        drop(head);
        let mut sources = BTreeMap::<GpuHour, Vec<u32>>::new();
        for (own, hour) in self.spool.hours() {
            sources.entry((numbers[own as usize], hour)).or_default().push(own);
        }
        // What has been recorded stays, so it goes in first.
        if open.iter().any(|hour| sources.contains_key(hour)) {
            shared.seal(|_| true)?;
        }

        let mut writer = shared.main.writer();
        shared.prepare_to_rewrite(&mut writer, sources.keys().copied());
        let known = shared.head.lock().state.inventory.clone();
        let mut inventory = Arc::unwrap_or_clone(known);
        self.introduce(&mut inventory);
        let load = |(gpu, hour): GpuHour| {
            if shared.is_closing() {
                return Err(Fault::Closed);
            }
            let buffers =
                sources[&(gpu, hour)].iter().map(|&own| self.spool.take((own, hour))).collect::<Result<Vec<_>>>()?;
            Ok(buffers.into_iter().flatten().map(Arc::new).collect())
        };
        let hours: Vec<_> = sources.keys().copied().collect();
        let added = shared.commit(&mut writer, |tables, meta| {
            let before = shared.main.read()?;
            inventory.store(tables)?;
            self.store_events(tables, &numbers, meta.age.age_ms)?;
            for row in self.accounts.iter().map(|row| row.clone().stored_at(meta.age.age_ms)) {
                row.put_if_newer(tables)?;
            }
            let added = store_hours(tables, meta, before.rows(), &hours, self.origin, load)?;
            if self.origin == Origin::Import {
                self.check_fit(before.used_bytes()?, tables.used_bytes()?)?;
            }
            let stored = Segments::new(before.rows(), Buffers::new());
            let mut expired = 0;
            for (&(gpu, hour), own) in &sources {
                if stored.is_expired((gpu, hour))? {
                    expired += own.iter().map(|&own| u64::from(self.spool.values((own, hour)))).sum::<u64>();
                }
            }
            Ok(ImportReport { added, expired })
        });
        let added = added.map_err(|fault| shared.error(fault))?;
        self.introduce(shared.head.lock().inventory_mut());
        Ok(added)
    }

    fn check_fit(&self, bytes_before: u64, bytes: u64) -> Result<()> {
        const MIB: u64 = 1 << 20;
        let cap = self.shared.options.max_bytes.unwrap_or(self.shared.limits.max_bytes);
        let journal_bytes = self.shared.disk.allocated_bytes(JOURNAL_FILE);
        if bytes <= bytes_before.max(room_under_cap(cap, journal_bytes)) {
            return Ok(());
        }
        Err(Fault::Refused(refused(format!(
            "it takes {:.1} MiB, and recorded history is never removed to make room; it needs --max-size {}MiB or \
             more, which a running recorder has to be started with, or else another --data-dir",
            (bytes - bytes_before) as f64 / MIB as f64,
            cap_with_room_for(bytes, journal_bytes).div_ceil(MIB) + 1,
        ))))
    }

    fn introduce(&self, inventory: &mut Inventory) {
        let mut gpus: Vec<&Named> = self.gpus.iter().collect();
        gpus.sort_by_key(|gpu| gpu.last_sighting);
        for gpu in gpus {
            let Some(key) = &gpu.key else { continue };
            let number = inventory.observe(key, gpu.info.as_ref());
            if gpu.is_absent && key.host.is_none() == inventory.is_local(number) {
                inventory.displace(number);
            }
        }
    }

    /// An event that is stored already stays as it is, unless it lacks the end that this has.
    fn store_events(&self, tables: &mut WriteTables, numbers: &[u32], age_ms: i64) -> Result<()> {
        let rows = self.events.iter().cloned().map(|mut row| {
            (row.gpu, row.stored_at) = (row.gpu.map(|own| numbers[own as usize]), age_ms);
            (row.key(), row)
        });
        for (key, row) in rows.collect::<BTreeMap<_, _>>() {
            if EventRow::get(tables.rows(), &key)?.is_none_or(|known| known.is_ongoing() && !row.is_ongoing()) {
                row.put(tables)?;
            }
        }
        Ok(())
    }
}
