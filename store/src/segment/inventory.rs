//! The subjects that the store knows, which are GPUs and this machine itself, and which of them a source means.
//! Each has a number, by which all its rows are keyed.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulore_model::{GpuInfo, GpuKey, MigInfo};
use serde::{Deserialize, Serialize};

use crate::codec::extras::Extras;
use crate::codec::to_bytes;
use crate::error::Result;
use crate::file::rows::{Table, WriteTables};

/// The host of a GPU whose own is no longer known.
const RECOVERED_HOST: &str = "recovered";

const IS_HOST_TAG: u8 = 0;

/// `E` is `()` in a journal of format 1, where the next row follows at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct GpuRow<E = Extras> {
    /// Counts its changes, so that a journal's older copy never replaces the main file's. At 0 it is only a number
    /// that is set aside for an import, and is neither shown nor stored.
    pub revision: u64,
    /// `None` is this machine.
    pub host: Option<String>,
    id: String,
    pub displaced: bool,
    pub retired: bool,
    uuid: Option<String>,
    index: Option<u32>,
    name: Option<String>,
    pci_bus_id: Option<String>,
    serial: Option<String>,
    driver_version: Option<String>,
    cuda_version: Option<String>,
    mig_parent_uuid: Option<String>,
    mig_profile: Option<String>,
    extras: E,
}

impl GpuRow {
    pub fn info(&self) -> GpuInfo {
        let Self {
            uuid,
            index,
            name,
            pci_bus_id,
            serial,
            driver_version,
            cuda_version,
            mig_parent_uuid,
            mig_profile,
            ..
        } = self.clone();
        let mig = mig_parent_uuid.map(|parent_uuid| MigInfo { parent_uuid, profile: mig_profile });
        GpuInfo { uuid, index, name, pci_bus_id, serial, driver_version, cuda_version, mig }
    }

    /// Whether it stands for this machine, which has series of its own, rather than for a GPU.
    pub fn is_host(&self) -> bool {
        self.extras.get::<()>(IS_HOST_TAG).is_some()
    }

    pub fn is_mig(&self) -> bool {
        self.mig_parent_uuid.is_some()
    }

    fn is_called(&self, id: &str) -> bool {
        let has_uuid = self.uuid.as_ref().is_some_and(|uuid| uuid.eq_ignore_ascii_case(id));
        (self.id.eq_ignore_ascii_case(id) || has_uuid) && !self.is_host()
    }

    fn learn(&mut self, info: &GpuInfo) {
        fn take<T: Clone>(known: &mut Option<T>, new: Option<&T>) {
            *known = new.cloned().or(known.take());
        }
        take(&mut self.uuid, info.uuid.as_ref());
        take(&mut self.index, info.index.as_ref());
        take(&mut self.name, info.name.as_ref());
        take(&mut self.pci_bus_id, info.pci_bus_id.as_ref());
        take(&mut self.serial, info.serial.as_ref());
        take(&mut self.driver_version, info.driver_version.as_ref());
        take(&mut self.cuda_version, info.cuda_version.as_ref());
        take(&mut self.mig_parent_uuid, info.mig.as_ref().map(|mig| &mig.parent_uuid));
        take(&mut self.mig_profile, info.mig.as_ref().and_then(|mig| mig.profile.as_ref()));
    }
}

/// `known`, with whatever `news` has.
pub(crate) fn updated_info(known: GpuInfo, news: GpuInfo) -> GpuInfo {
    let mut row: GpuRow = GpuRow::default();
    [known, news].iter().for_each(|info| row.learn(info));
    row.info()
}

fn is_uuid(id: &str) -> bool {
    id.get(..4).is_some_and(|prefix| ["GPU-", "MIG-"].iter().any(|known| prefix.eq_ignore_ascii_case(known)))
}

#[derive(Clone, Debug)]
pub(crate) struct Inventory {
    pub host_name: String,
    rows: BTreeMap<u32, GpuRow>,
    pub next_number: u32,
}

impl Inventory {
    pub fn new(host_name: &str, next_number: u32) -> Self {
        Self { host_name: host_name.into(), rows: BTreeMap::new(), next_number }
    }

    pub fn rows(&self) -> impl Iterator<Item = (u32, &GpuRow)> {
        self.rows.iter().filter(|(_, row)| row.revision > 0).map(|(&number, row)| (number, row))
    }

    /// Takes a row from a file, unless a later one is known.
    pub fn restore(&mut self, number: u32, row: GpuRow) {
        self.next_number = self.next_number.max(number.saturating_add(1));
        if self.rows.get(&number).is_none_or(|known| known.revision <= row.revision) {
            self.rows.insert(number, row);
        }
    }

    /// Makes up a name for a GPU that has samples but whose row is lost. Returns whether it had to.
    pub fn adopt(&mut self, number: u32) -> bool {
        let is_unknown = self.rows.get(&number).is_none_or(|row| row.revision == 0);
        if is_unknown {
            let host = Some(RECOVERED_HOST.into());
            self.restore(
                number,
                GpuRow { revision: 1, host, id: number.to_string(), index: Some(number), ..GpuRow::default() },
            );
        }
        is_unknown
    }

    /// Writes the rows that have changed, and their spares.
    pub fn store(&self, tables: &mut WriteTables) -> Result<()> {
        for ((number, row), table) in self.rows().flat_map(|gpu| [(gpu, Table::Gpus), (gpu, Table::Spares)]) {
            if tables.rows().get_intact(table, &number.to_be_bytes())?.as_ref() != Some(row) {
                tables.put(table, &number.to_be_bytes(), &to_bytes(row))?;
            }
        }
        Ok(())
    }

    pub fn key(&self, number: u32) -> Option<GpuKey> {
        self.rows
            .get(&number)
            .map(|row| GpuKey { host: row.host.as_deref().map(Arc::from), id: row.id.as_str().into() })
    }

    pub fn host(&self, number: u32) -> Option<&str> {
        self.rows.get(&number).map(|row| row.host.as_deref().unwrap_or(&self.host_name))
    }

    /// For a sentence.
    pub fn label(&self, number: u32) -> String {
        let Some((row, host)) = self.rows.get(&number).zip(self.host(number)) else { return "an unknown GPU".into() };
        let name = row
            .uuid
            .clone()
            .or(row.index.map(|index| format!("GPU {index}")))
            .unwrap_or(if row.is_host() { "the machine" } else { "the GPU" }.into());
        gpulore_model::text::inert(&format!("{name} on {host}"))
    }

    pub fn is_local(&self, number: u32) -> bool {
        self.rows.get(&number).is_some_and(|row| row.host.is_none())
    }

    pub fn has_local(&self) -> bool {
        self.rows().any(|(_, row)| row.host.is_none() && !row.is_host())
    }

    /// The number of this machine's own series, once it has had any.
    pub fn host_number(&self) -> Option<u32> {
        self.rows().find(|(_, row)| row.is_host()).map(|(number, _)| number)
    }

    pub fn observe_host(&mut self) -> u32 {
        self.host_number().unwrap_or_else(|| {
            let mut row: GpuRow = GpuRow { revision: 1, ..GpuRow::default() };
            row.extras.set(IS_HOST_TAG, Some(()));
            self.restore(self.next_number, row);
            self.next_number - 1
        })
    }

    /// This machine's own name and no name are the same host, for a GPU that a UUID identifies.
    pub fn find(&self, key: &GpuKey) -> Option<u32> {
        let on = |host: Option<&str>| {
            self.rows
                .iter()
                .find(|(_, row)| row.host.as_deref() == host && row.is_called(&key.id))
                .map(|(&number, _)| number)
        };
        on(key.host.as_deref()).or_else(|| match key.host.as_deref() {
            None => on(Some(&self.host_name)),
            Some(host) if host == self.host_name => on(None),
            Some(_) => None,
        })
    }

    /// The number of a GPU, which is set aside for it if it is new.
    pub fn reserve(&mut self, key: &GpuKey) -> u32 {
        self.find(key).unwrap_or_else(|| {
            let (host, id) = (key.host.as_deref().map(str::to_owned), key.id.to_string());
            let uuid = is_uuid(&id).then(|| id.clone());
            self.rows.insert(self.next_number, GpuRow { host, id, uuid, ..GpuRow::default() });
            self.next_number += 1;
            self.next_number - 1
        })
    }

    /// Notes that `key` has something to store and, with `info`, that the GPU is there.
    pub fn observe(&mut self, key: &GpuKey, info: Option<&GpuInfo>) -> u32 {
        let number = self.reserve(key);
        let is_a_log_of_a_local_gpu = key.host.is_some() && self.is_local(number);
        // What a log says of a GPU that is recorded here may be long out of date.
        let info = info.filter(|_| !is_a_log_of_a_local_gpu || self.rows[&number].revision == 0);
        self.change(number, |row| {
            row.host = row.host.take().filter(|_| key.host.is_some());
            if let Some(info) = info {
                row.learn(info);
                row.displaced &= info.index.is_none() && key.host.is_some();
                row.retired = false;
            }
        });
        let holder = &self.rows[&number];
        if info.is_some_and(|info| info.index.is_some()) && !holder.is_mig() {
            let had_it = |&(other, row): &(u32, &GpuRow)| {
                other != number && !row.is_mig() && (&row.host, row.index) == (&holder.host, holder.index)
            };
            for other in self.rows().filter(had_it).map(|(other, _)| other).collect::<Vec<_>>() {
                self.displace(other);
            }
        }
        number
    }

    pub fn displace(&mut self, number: u32) {
        self.change(number, |row| row.displaced = true);
    }

    /// Returns whether there is such a GPU.
    pub fn retire(&mut self, uuid: &str) -> bool {
        let numbers: Vec<u32> = self.rows().filter(|(_, row)| row.is_called(uuid)).map(|(number, _)| number).collect();
        numbers.iter().for_each(|&number| self.change(number, |row| row.retired = true));
        !numbers.is_empty()
    }

    fn change(&mut self, number: u32, change: impl FnOnce(&mut GpuRow)) {
        if let Some(row) = self.rows.get_mut(&number) {
            let before = row.clone();
            change(row);
            row.revision += u64::from(*row != before || row.revision == 0);
        }
    }
}
