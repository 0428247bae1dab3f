//! What the store holds in memory: the open hours, and whatever else the main file does not have yet.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gpulore_model::{GpuKey, Record};

use crate::bounds;
use crate::error::Result;
use crate::events::{EventRow, EventRows};
use crate::findings::{FindingRow, FindingRows};
use crate::inventory::Inventory;
use crate::read::view::Drafts;
use crate::series::draft::{Draft, GpuHour};
use crate::series::{Sample, hour_of};
use crate::write::journal::Entry;

/// Each part is shared with the readers that have taken it, and copied if it changes under them.
#[derive(Clone)]
pub(crate) struct Contents {
    pub inventory: Arc<Inventory>,
    pub drafts: Drafts,
    pub events: Arc<EventRows>,
    pub findings: Arc<FindingRows>,
    /// All of them, sealed or not.
    pub memos: Arc<BTreeMap<String, String>>,
}

impl Contents {
    pub fn replay(&mut self, entry: Entry) -> Result<()> {
        entry.gpus.into_iter().for_each(|(number, row)| Arc::make_mut(&mut self.inventory).restore(number, row));
        Arc::make_mut(&mut self.events).extend(entry.events.into_iter().map(|row| (row.key(), row)));
        Arc::make_mut(&mut self.findings).extend(entry.findings);
        Arc::make_mut(&mut self.memos).extend(entry.memos);
        entry
            .drafts
            .iter()
            .try_for_each(|(&hour, draft)| Arc::make_mut(self.drafts.entry(hour).or_default()).absorb(draft))
    }

    /// Ends the episodes that are going on at their GPU's last sample, since nobody watches them any longer.
    pub fn end_episodes(&mut self, last_sample_at: impl Fn(u32) -> Option<i64>) {
        for row in Arc::make_mut(&mut self.events).values_mut().filter(|row| row.is_ongoing()) {
            row.ended_at = Some(row.gpu.and_then(&last_sample_at).unwrap_or(0).max(row.at));
        }
    }
}

pub(crate) struct Unsealed {
    pub contents: Contents,
    /// What has been recorded since the last flush.
    unflushed: Entry,
    /// During a seal, what has been recorded since it began.
    since_seal_began: Option<Drafts>,
    flushed_revisions: HashMap<u32, u64>,
    numbers: HashMap<GpuKey, u32>,
    /// Counts changes, so that a store in which there was none is not written to.
    pub changes: u64,
    pub sealed_changes: u64,
    /// Set while writes fail and memory has no room for more.
    pub is_full: bool,
    pub rejected_samples: u64,
    pub dropped_records: u64,
}

impl Unsealed {
    pub fn new(contents: Contents, has_changes: bool) -> Self {
        Self {
            flushed_revisions: contents.inventory.rows().map(|(number, row)| (number, row.revision)).collect(),
            contents,
            unflushed: Entry::default(),
            since_seal_began: None,
            numbers: HashMap::new(),
            changes: has_changes.into(),
            sealed_changes: 0,
            is_full: false,
            rejected_samples: 0,
            dropped_records: 0,
        }
    }

    pub fn inventory_mut(&mut self) -> &mut Inventory {
        self.changes += 1;
        Arc::make_mut(&mut self.contents.inventory)
    }

    fn number(&mut self, key: &GpuKey) -> u32 {
        if let Some(&number) = self.numbers.get(key) {
            return number;
        }
        let number = self.inventory_mut().observe(key, None);
        *self.numbers.entry(key.clone()).or_insert(number)
    }

    /// Takes a record that has passed [`bounds::check`].
    pub fn record(&mut self, record: Record, age_ms: i64) {
        self.changes += 1;
        match record {
            Record::Gpu(key, info) => drop(self.inventory_mut().observe(&key, Some(&info))),
            Record::Absent(key) => {
                if let Some(number) = self.contents.inventory.find(&key) {
                    self.inventory_mut().displace(number);
                }
            }
            _ if self.is_full => self.dropped_records += 1,
            Record::Samples(mut samples) => {
                let count = samples.values.len();
                samples.values.retain(bounds::is_storable);
                self.rejected_samples += (count - samples.values.len()) as u64;
                let (at, interval) = (samples.at.0, samples.interval_ms);
                let hour = (self.number(&samples.gpu), hour_of(at));
                if !samples.values.is_empty() {
                    self.write(hour, |draft| {
                        samples
                            .values
                            .iter()
                            .for_each(|&(metric, value)| draft.push(metric, Sample { at, interval, value }))
                    });
                }
            }
            Record::Processes(list) => {
                let hour = (self.number(&list.gpu), hour_of(list.at.0));
                self.write(hour, |draft| draft.push_list(list.at.0, list.interval_ms, &list.processes));
            }
            Record::Event(key, event) => {
                let row = EventRow::new(key.map(|key| self.number(&key)), event, age_ms);
                Arc::make_mut(&mut self.contents.events).insert(row.key(), row.clone());
                self.unflushed.events.push(row);
            }
        }
    }

    fn write(&mut self, hour: GpuHour, write: impl Fn(&mut Draft)) {
        for drafts in
            [&mut self.contents.drafts, &mut self.unflushed.drafts].into_iter().chain(&mut self.since_seal_began)
        {
            write(Arc::make_mut(drafts.entry(hour).or_default()));
        }
    }

    /// Returns whether the episode has begun, ended or changed its severity, as far as memory can tell.
    pub fn keep(&mut self, row: FindingRow) -> bool {
        self.changes += 1;
        let row = Arc::new(row);
        self.unflushed.findings.insert(row.id.clone(), row.clone());
        let earlier = Arc::make_mut(&mut self.contents.findings).insert(row.id.clone(), row.clone());
        earlier.is_none_or(|earlier| earlier.ended_at != row.ended_at || earlier.severity != row.severity)
    }

    pub fn set_memo(&mut self, key: &str, value: String) {
        if self.contents.memos.get(key) != Some(&value) {
            self.changes += 1;
            Arc::make_mut(&mut self.contents.memos).insert(key.into(), value.clone());
            self.unflushed.memos.insert(key.into(), value);
        }
    }

    /// What the journal lacks: the news since the last call, or `everything` for a journal that starts afresh.
    pub fn take_entry(&mut self, everything: bool) -> Entry {
        let (mut entry, Contents { inventory, drafts, events, findings, memos }) =
            (std::mem::take(&mut self.unflushed), &self.contents);
        for (number, row) in inventory.rows() {
            let is_news = self.flushed_revisions.insert(number, row.revision) != Some(row.revision);
            // Imported ones are in the main file from the start, and may be thousands.
            if is_news
                || everything && (row.host.is_none() || row.retired || drafts.keys().any(|hour| hour.0 == number))
            {
                entry.gpus.push((number, row.clone()));
            }
        }
        if everything {
            entry.findings = FindingRows::clone(findings);
            (entry.drafts, entry.events, entry.memos) =
                (drafts.clone(), events.values().cloned().collect(), (**memos).clone());
        }
        entry
    }

    /// What there is to seal, with the count of changes that it includes. `None` if there is nothing.
    pub fn begin_seal(&mut self, is_chosen: impl Fn(i64) -> bool) -> Option<(Contents, u64)> {
        let mut contents = self.contents.clone();
        contents.drafts.retain(|&(_, hour), _| is_chosen(hour));
        self.since_seal_began = (self.changes != self.sealed_changes || !contents.drafts.is_empty()).then(Drafts::new);
        self.since_seal_began.is_some().then_some((contents, self.changes))
    }

    /// Lets go of what has been sealed, if anything has. An episode stays until it has ended.
    pub fn end_seal(&mut self, sealed: Option<(Contents, u64)>) {
        let newer = self.since_seal_began.take().unwrap_or_default();
        let Some((sealed, changes)) = sealed else { return };
        self.contents.drafts.retain(|hour, _| !sealed.drafts.contains_key(hour));
        self.contents.drafts.extend(newer.into_iter().filter(|(hour, _)| sealed.drafts.contains_key(hour)));
        Arc::make_mut(&mut self.contents.events)
            .retain(|key, row| row.is_ongoing() || sealed.events.get(key) != Some(row));
        Arc::make_mut(&mut self.contents.findings)
            .retain(|id, row| !sealed.findings.get(id).is_some_and(|own| Arc::ptr_eq(own, row)));
        self.sealed_changes = changes;
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        self.contents.drafts.values().map(|draft| draft.size()).sum::<usize>()
            + self.contents.events.len() * 500
            + self.contents.findings.len() * 1000
    }
}
