//! The head is what the store holds in memory: the open hours, and whatever else the main file does not have yet.
//!
//! Each record goes into the state that readers see, and into the journal's next entry. A seal takes a copy of the
//! state, stores it without holding the head's lock, and then has the head let go of what was stored.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gpulore_model::{GpuKey, Metric, Record, Timestamp, Window};

use crate::bounds;
use crate::codec::buffer::{Buffer, Buffers, GpuHour};
use crate::codec::time::hour_of;
use crate::codec::{Sample, to_bytes};
use crate::error::Result;
use crate::file::meta::Meta;
use crate::file::rows::{Rows, Table, WriteTables};
use crate::segment::accounts::{AccountRow, AccountRows};
use crate::segment::events::{EventRow, EventRows};
use crate::segment::findings::{FindingRow, FindingRows};
use crate::segment::inventory::Inventory;
use crate::segment::journal::JournalEntry;
use crate::segment::reader::Segments;
use crate::segment::schema::MemoRow;
use crate::segment::seal::{Origin, store_hours};

/// Above this much memory, which only failing writes lead to, new records are dropped.
const FULL_BYTES: usize = 64 << 20;
const CHANGES_BETWEEN_WEIGHINGS: u64 = 1024;

/// Each part is shared with the readers that have taken it, and copied if it changes under them.
#[derive(Clone)]
pub(crate) struct HeadState {
    pub inventory: Arc<Inventory>,
    pub buffers: Buffers,
    /// Those that are not sealed yet, or are still going on.
    pub events: Arc<EventRows>,
    /// Those that have changed since the last seal.
    pub findings: Arc<FindingRows>,
    pub accounts: Arc<AccountRows>,
    /// All of them, sealed or not.
    pub memos: Arc<BTreeMap<String, String>>,
}

impl HeadState {
    /// What a main file's rows leave in memory, and whether all of those were readable.
    pub fn load(rows: &dyn Rows, mut inventory: Inventory) -> Result<(Self, bool)> {
        let mut is_whole = true;
        for row in rows.all(Table::Gpus) {
            let row = row?;
            match (row.key.as_slice().try_into(), row.decode()) {
                (Ok(key), Ok(gpu)) => inventory.restore(u32::from_be_bytes(key), gpu),
                _ => is_whole = false,
            }
        }
        let mut memos = BTreeMap::new();
        for row in rows.all(Table::Memos) {
            let row = row?;
            match row.decode::<MemoRow>() {
                Ok(memo) => drop(memos.insert(String::from_utf8_lossy(&row.key).into_owned(), memo.text)),
                Err(_) => is_whole = false,
            }
        }
        let state = Self {
            inventory: Arc::new(inventory),
            buffers: Buffers::new(),
            events: Arc::default(),
            findings: Arc::default(),
            accounts: Arc::default(),
            memos: Arc::new(memos),
        };
        Ok((state, is_whole))
    }

    pub fn replay(&mut self, entry: JournalEntry) -> Result<()> {
        entry.gpus.into_iter().for_each(|(number, row)| Arc::make_mut(&mut self.inventory).restore(number, row));
        Arc::make_mut(&mut self.events).extend(entry.events.into_iter().map(|row| (row.key(), row)));
        Arc::make_mut(&mut self.findings).extend(entry.findings);
        Arc::make_mut(&mut self.accounts).extend(entry.accounts);
        Arc::make_mut(&mut self.memos).extend(entry.memos);
        for (&hour, buffer) in &entry.buffers {
            Arc::make_mut(self.buffers.entry(hour).or_default()).absorb(buffer)?;
        }
        Ok(())
    }

    /// Ends the events that are going on at their GPU's last sample, since nobody watches them any longer.
    pub fn end_events(&mut self, segments: Option<&Segments>) {
        for row in Arc::make_mut(&mut self.events).values_mut().filter(|row| row.is_ongoing()) {
            let span = segments.zip(row.gpu).and_then(|(segments, gpu)| segments.span(gpu).ok().flatten());
            row.ended_at = Some(span.map_or(row.at, |span| span.last_at.max(row.at)));
        }
    }

    /// Writes all of it. `before` is the store as it was when the transaction began.
    pub fn store(&self, tables: &mut WriteTables, meta: &Meta, before: &dyn Rows) -> Result<()> {
        self.inventory.store(tables)?;
        self.events.values().try_for_each(|row| row.put(tables))?;
        self.findings.values().try_for_each(|row| row.put(tables))?;
        self.accounts.values().try_for_each(|row| row.put(tables))?;
        for (key, text) in self.memos.iter() {
            tables.put(Table::Memos, key.as_bytes(), &to_bytes(&MemoRow::new(text, meta.age.age_ms)))?;
        }
        let hours: Vec<_> = self.buffers.keys().copied().collect();
        let load = |hour| Ok(self.buffers.get(&hour).cloned().into_iter().collect());
        store_hours(tables, meta, before, &hours, Origin::Recording, load).map(drop)
    }
}

/// What was not stored, since this process began.
#[derive(Clone, Copy, Default)]
pub(crate) struct Drops {
    /// Values that cannot be.
    pub rejected_samples: u64,
    /// Records for which memory had no room.
    pub records: u64,
    /// The values in those, and values for a time that already had some.
    pub samples: u64,
}

pub(crate) struct Head {
    pub state: HeadState,
    /// What has been recorded since the last flush.
    unflushed: JournalEntry,
    /// During a seal, what has been recorded since it began.
    since_seal_began: Option<Buffers>,
    flushed_revisions: HashMap<u32, u64>,
    numbers: HashMap<GpuKey, u32>,
    /// Counts changes, so that a store in which there was none is not written to.
    changes: u64,
    sealed_changes: u64,
    is_full: bool,
    /// From the first to the last sample that was dropped while it has been full.
    unrecorded: Option<Window>,
    /// How many samples of each open hour are known to repeat a stored time.
    repeats: BTreeMap<GpuHour, u64>,
    pub drops: Drops,
}

impl Head {
    /// `repeats` are those that a journal has brought back although they were sealed, and so are no loss.
    pub fn new(state: HeadState, repeats: BTreeMap<GpuHour, u64>) -> Self {
        Self {
            flushed_revisions: state.inventory.rows().map(|(number, row)| (number, row.revision)).collect(),
            state,
            unflushed: JournalEntry::default(),
            since_seal_began: None,
            numbers: HashMap::new(),
            changes: 0,
            sealed_changes: 0,
            is_full: false,
            unrecorded: None,
            repeats,
            drops: Drops::default(),
        }
    }

    /// Makes the next seal write, whatever else there is.
    pub fn touch(&mut self) {
        self.changes += 1;
    }

    pub fn has_changes(&self) -> bool {
        self.changes != self.sealed_changes
    }

    pub fn inventory_mut(&mut self) -> &mut Inventory {
        self.touch();
        Arc::make_mut(&mut self.state.inventory)
    }

    fn number(&mut self, key: &GpuKey) -> u32 {
        if let Some(&number) = self.numbers.get(key) {
            return number;
        }
        let number = self.inventory_mut().observe(key, None);
        *self.numbers.entry(key.clone()).or_insert(number)
    }

    fn host_number(&mut self) -> u32 {
        self.state.inventory.host_number().unwrap_or_else(|| self.inventory_mut().observe_host())
    }

    /// Takes a record that is within bounds.
    pub fn record(&mut self, record: Record, age_ms: i64) {
        self.touch();
        self.is_full |= self.changes.is_multiple_of(CHANGES_BETWEEN_WEIGHINGS) && self.size() > FULL_BYTES;
        match record {
            Record::Gpu(key, info) => drop(self.inventory_mut().observe(&key, Some(&info))),
            Record::Absent(key) => {
                if let Some(number) = self.state.inventory.find(&key) {
                    self.inventory_mut().displace(number);
                }
            }
            Record::Samples(samples) if self.is_full => self.drop_record(samples.at, samples.values.len()),
            Record::Processes(list) if self.is_full => self.drop_record(list.at, 1),
            Record::Event(_, event) if self.is_full => self.drop_record(event.at, 0),
            Record::Host(samples) if self.is_full => self.drop_record(samples.at, samples.values.len()),
            Record::Job(account) if self.is_full => self.drop_record(account.until, 0),
            Record::Allocation(allocation) if self.is_full => self.drop_record(allocation.until, 0),
            Record::AllocationWatch(watch) if self.is_full => self.drop_record(watch.until, 0),
            Record::Samples(samples) => {
                let gpu = self.number(&samples.gpu);
                self.add_samples(gpu, samples.at, samples.interval_ms, samples.values);
            }
            Record::Host(samples) => {
                let host = self.host_number();
                self.add_samples(host, samples.at, samples.interval_ms, samples.values);
            }
            Record::Job(account) => self.add_account(Arc::new(AccountRow::new(account, age_ms))),
            Record::Allocation(allocation) => self.add_account(Arc::new(AccountRow::of_allocation(allocation, age_ms))),
            Record::AllocationWatch(watch) => self.add_account(Arc::new(AccountRow::of_watch(watch, age_ms))),
            Record::Processes(list) => {
                let hour = (self.number(&list.gpu), hour_of(list.at.0));
                self.write(hour, |buffer| buffer.push_list(list.at.0, list.interval_ms, &list.processes));
            }
            Record::Event(key, event) => {
                let gpu = key.map(|key| self.number(&key));
                self.add_event(EventRow::new(gpu, event, age_ms));
            }
        }
    }

    fn add_samples(&mut self, subject: u32, at: Timestamp, interval: i64, mut values: Vec<(Metric, i64)>) {
        let count = values.len();
        values.retain(bounds::is_storable);
        self.drops.rejected_samples += (count - values.len()) as u64;
        if !values.is_empty() {
            self.write((subject, hour_of(at.0)), |buffer| {
                values.iter().for_each(|&(metric, value)| buffer.push(metric, Sample { at: at.0, interval, value }));
            });
        }
    }

    fn add_account(&mut self, row: Arc<AccountRow>) {
        self.unflushed.accounts.insert(row.identity(), row.clone());
        Arc::make_mut(&mut self.state.accounts).insert(row.identity(), row);
    }

    fn drop_record(&mut self, at: Timestamp, samples: usize) {
        self.drops.records += 1;
        self.drops.samples += samples as u64;
        let moment = Window::new(at, at + 1);
        self.unrecorded = Some(self.unrecorded.map_or(moment, |so_far| so_far.union(moment)));
    }

    pub fn add_event(&mut self, row: EventRow) {
        self.touch();
        Arc::make_mut(&mut self.state.events).insert(row.key(), row.clone());
        self.unflushed.events.push(row);
    }

    fn write(&mut self, hour: GpuHour, write: impl Fn(&mut Buffer)) {
        let all = [&mut self.state.buffers, &mut self.unflushed.buffers].into_iter().chain(&mut self.since_seal_began);
        for buffers in all {
            write(Arc::make_mut(buffers.entry(hour).or_default()));
        }
    }

    /// Takes all that another store's head held, and goes on with its counts.
    pub fn absorb(&mut self, earlier: &Self, age_ms: i64) {
        let other = &earlier.state;
        self.drops = earlier.drops;
        other.memos.iter().for_each(|(key, text)| self.set_memo(key, text.clone()));
        let number = |head: &mut Self, gpu: u32| {
            let is_host = other.inventory.host_number() == Some(gpu);
            Some(if is_host { head.host_number() } else { head.number(&other.inventory.key(gpu)?) })
        };
        for mut row in other.accounts.values().cloned() {
            Arc::make_mut(&mut row).stored_at = age_ms;
            self.add_account(row);
        }
        for (&(gpu, hour), buffer) in &other.buffers {
            if let Some(gpu) = number(self, gpu) {
                self.touch();
                // Only a buffer that was read from a file can fail to decode.
                self.write((gpu, hour), |own| drop(own.absorb(buffer)));
            }
        }
        for mut row in other.events.values().cloned() {
            row.gpu = row.gpu.and_then(|gpu| number(self, gpu));
            row.stored_at = age_ms;
            self.add_event(row);
        }
        for mut row in other.findings.values().map(|row| FindingRow::clone(row)) {
            row.gpu = row.gpu.and_then(|gpu| number(self, gpu));
            row.stored_at = age_ms;
            self.keep(row);
        }
    }

    /// Returns whether the episode has begun, ended or changed its severity, as far as memory can tell.
    pub fn keep(&mut self, row: FindingRow) -> bool {
        self.touch();
        let row = Arc::new(row);
        self.unflushed.findings.insert(row.id.clone(), row.clone());
        let earlier = Arc::make_mut(&mut self.state.findings).insert(row.id.clone(), row.clone());
        earlier.is_none_or(|earlier| earlier.ended_at != row.ended_at || earlier.severity != row.severity)
    }

    pub fn set_memo(&mut self, key: &str, value: String) {
        if self.state.memos.get(key) != Some(&value) {
            self.touch();
            Arc::make_mut(&mut self.state.memos).insert(key.into(), value.clone());
            self.unflushed.memos.insert(key.into(), value);
        }
    }

    /// Takes the latest counts of repeated samples, and returns whether they have grown.
    pub fn count_repeats(&mut self, repeats: BTreeMap<GpuHour, u64>) -> bool {
        let before = self.drops.samples;
        for (hour, count) in repeats {
            self.drops.samples += count.saturating_sub(self.repeats.insert(hour, count).unwrap_or(0));
        }
        self.drops.samples > before
    }

    /// What the journal lacks: the news since the last call, or `everything` for a journal that starts afresh.
    pub fn take_entry(&mut self, everything: bool) -> JournalEntry {
        let mut entry = std::mem::take(&mut self.unflushed);
        let HeadState { inventory, buffers, events, findings, accounts, memos } = &self.state;
        for (number, row) in inventory.rows() {
            let is_news = self.flushed_revisions.insert(number, row.revision) != Some(row.revision);
            // Imported ones are in the main file from the start, and may be thousands.
            let is_in_use = || row.host.is_none() || row.retired || buffers.keys().any(|hour| hour.0 == number);
            if is_news || everything && is_in_use() {
                entry.gpus.push((number, row.clone()));
            }
        }
        if everything {
            entry.buffers = buffers.clone();
            entry.events = events.values().cloned().collect();
            entry.findings = FindingRows::clone(findings);
            entry.accounts = AccountRows::clone(accounts);
            entry.memos = BTreeMap::clone(memos);
        }
        entry
    }

    /// What there is to seal, with the count of changes that it includes. `None` if there is nothing.
    pub fn begin_seal(&mut self, is_chosen: impl Fn(i64) -> bool) -> Option<(HeadState, u64)> {
        let mut state = self.state.clone();
        state.buffers.retain(|&(_, hour), _| is_chosen(hour));
        self.since_seal_began = (self.has_changes() || !state.buffers.is_empty()).then(Buffers::new);
        self.since_seal_began.is_some().then_some((state, self.changes))
    }

    /// Lets go of what has been sealed, if anything has. An event stays until it has ended.
    /// Returns the time that went unrecorded, if this has made room again.
    pub fn end_seal(&mut self, sealed: Option<(HeadState, u64)>) -> Option<Window> {
        let newer = self.since_seal_began.take().unwrap_or_default();
        let (sealed, changes) = sealed?;
        self.repeats.retain(|hour, _| !sealed.buffers.contains_key(hour));
        self.state.buffers.retain(|hour, _| !sealed.buffers.contains_key(hour));
        self.state.buffers.extend(newer.into_iter().filter(|(hour, _)| sealed.buffers.contains_key(hour)));
        Arc::make_mut(&mut self.state.events)
            .retain(|key, row| row.is_ongoing() || sealed.events.get(key) != Some(row));
        Arc::make_mut(&mut self.state.findings)
            .retain(|id, row| !sealed.findings.get(id).is_some_and(|own| Arc::ptr_eq(own, row)));
        Arc::make_mut(&mut self.state.accounts)
            .retain(|key, row| !sealed.accounts.get(key).is_some_and(|own| Arc::ptr_eq(own, row)));
        self.sealed_changes = changes;
        self.is_full = self.size() > FULL_BYTES;
        self.unrecorded.take_if(|_| !self.is_full)
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        let buffers: usize = self.state.buffers.values().map(|buffer| buffer.size()).sum();
        buffers + (self.state.events.len() + self.state.accounts.len()) * 500 + self.state.findings.len() * 1000
    }
}
