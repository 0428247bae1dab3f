//! The GPUs that the rows speak of. Within a host, a GPU is its UUID, else its index, else its bus id.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use gpulore_model::text::{MAX_NAME_CHARS, bounded, quoted};
use gpulore_model::{GpuInfo, GpuKey, MigInfo, Timestamp};

use super::report::LogReport;

pub const MAX_GPUS: usize = 4096;

/// What one row says about its GPU.
#[derive(Clone, Copy, Default)]
pub struct GpuCells<'a> {
    pub host: Option<&'a str>,
    pub index: Option<u32>,
    pub uuid: Option<&'a str>,
    pub bus_id: Option<&'a str>,
    pub name: Option<&'a str>,
    pub serial: Option<&'a str>,
    pub driver: Option<&'a str>,
}

pub struct LoggedGpu {
    pub key: GpuKey,
    pub info: GpuInfo,
    /// Its host's position in [`Gpus::hosts`].
    pub host: usize,
    pub has_values: bool,
    /// The files that list processes on it.
    pub process_files: BTreeSet<usize>,
    described_at: Timestamp,
    has_moved: bool,
}

pub struct Gpus {
    /// For rows that name no host.
    pub default_host: Arc<str>,
    given_host: Option<Arc<str>>,
    /// The name that `given_host` stands in for.
    replaced_host: Option<String>,
    hosts: Vec<Arc<str>>,
    gpus: Vec<LoggedGpu>,
    by_id: HashMap<(usize, String), usize>,
    /// The GPU that last had each index of a host, which spares most rows the lookup by text.
    by_index: HashMap<(usize, u32), usize>,
}

impl Gpus {
    pub fn new(given_host: Option<Arc<str>>) -> Self {
        Self {
            default_host: "stdin".into(),
            given_host,
            replaced_host: None,
            hosts: Vec::new(),
            gpus: Vec::new(),
            by_id: HashMap::default(),
            by_index: HashMap::default(),
        }
    }

    pub fn all(&self) -> &[LoggedGpu] {
        &self.gpus
    }

    pub fn get_mut(&mut self, gpu: usize) -> &mut LoggedGpu {
        &mut self.gpus[gpu]
    }

    pub fn hosts(&self) -> &[Arc<str>] {
        &self.hosts
    }

    pub fn first_host(&self) -> &str {
        self.hosts.first().or(self.given_host.as_ref()).unwrap_or(&self.default_host)
    }

    /// The position of the row's GPU. An error refuses the import.
    pub fn find(&mut self, cells: GpuCells, at: Timestamp) -> Result<usize, String> {
        let host = self.find_host(cells.host)?;
        // The GPU that last had this index is most likely the one.
        let last = cells.index.and_then(|index| self.by_index.get(&(host, index))).copied();
        if let Some(position) = last.filter(|position| self.gpus[*position].info.uuid.as_deref() == cells.uuid) {
            self.gpus[position].describe(cells, at);
            return Ok(position);
        }
        let id = match (cells.uuid, cells.index, cells.bus_id) {
            (Some(id), ..) | (None, None, Some(id)) => bounded(id),
            (None, index, _) => index.unwrap_or(0).to_string(),
        };
        let key = (host, id.to_lowercase());
        let position = match self.by_id.get(&key) {
            Some(&position) => position,
            None if self.gpus.len() == MAX_GPUS => {
                return Err(format!("it names more than {MAX_GPUS} GPUs; check its columns, or import it in parts"));
            }
            None => {
                self.by_id.insert(key, self.gpus.len());
                self.gpus.push(LoggedGpu {
                    key: GpuKey { host: Some(self.hosts[host].clone()), id: id.into() },
                    info: GpuInfo::default(),
                    host,
                    has_values: false,
                    process_files: BTreeSet::new(),
                    described_at: at,
                    has_moved: false,
                });
                self.gpus.len() - 1
            }
        };
        if let Some(index) = cells.index.filter(|index| (*index as usize) < MAX_GPUS) {
            self.by_index.insert((host, index), position);
        }
        self.gpus[position].describe(cells, at);
        Ok(position)
    }

    fn find_host(&mut self, named: Option<&str>) -> Result<usize, String> {
        let named = named.map(|name| name.char_indices().nth(MAX_NAME_CHARS).map_or(name, |(end, _)| &name[..end]));
        if let (Some(_), Some(named)) = (&self.given_host, named) {
            let replaced = self.replaced_host.get_or_insert_with(|| named.into());
            if replaced != named {
                let a = quoted(replaced);
                let b = quoted(named);
                return Err(format!(
                    "its rows belong to the hosts {a} and {b}, which --host would mix; leave --host out"
                ));
            }
        }
        let host = self.given_host.as_deref().or(named).unwrap_or(&self.default_host);
        Ok(self.hosts.iter().position(|known| **known == *host).unwrap_or_else(|| {
            self.hosts.push(host.into());
            self.hosts.len() - 1
        }))
    }

    /// Fills in what only all the rows together can say.
    pub fn complete(&mut self, report: &mut LogReport) {
        for position in 0..self.gpus.len() {
            let gpu = &self.gpus[position];
            let mut neighbours = self.gpus.iter().filter(|other| other.host == gpu.host && !other.is_mig());
            let mut info = gpu.info.clone();
            if gpu.has_moved && info.uuid.is_none() {
                report.note(format!(
                    "The rows of GPU {} have more than one bus ID, so they may be of several GPUs. Import each run \
                     under a --host of its own.",
                    gpu.key.id
                ));
            }
            if gpu.is_mig() {
                let parent = neighbours.find(|other| info.index.is_some() && other.info.index == info.index);
                let parent_uuid = parent.and_then(|parent| parent.info.uuid.clone());
                // Without a parent it would pass for the physical GPU at that index.
                info.index = info.index.filter(|_| parent_uuid.is_some());
                info.mig = parent_uuid.map(|parent_uuid| MigInfo { parent_uuid, profile: None });
            } else if info.uuid.is_none() && info.index.is_none() {
                let before = neighbours.filter(|other| other.info.pci_bus_id < info.pci_bus_id);
                info.index = Some(before.count() as u32);
                if info.pci_bus_id.is_some() {
                    report.note("The GPUs are numbered in the order of their bus IDs.".into());
                }
            } else if !gpu.has_values && neighbours.any(|other| other.has_values && other.info.uuid.is_none()) {
                let note =
                    "The processes stay apart from the GPUs' readings, whose log has no uuid column to join them by.";
                report.note(note.into());
            }
            self.gpus[position].info = info;
        }
    }
}

impl LoggedGpu {
    pub fn is_mig(&self) -> bool {
        self.info.uuid.as_ref().is_some_and(|uuid| uuid.starts_with("MIG-"))
    }

    /// The newest row has the last word.
    fn describe(&mut self, cells: GpuCells, at: Timestamp) {
        let newest = at >= self.described_at;
        self.described_at = self.described_at.max(at);
        let info = &mut self.info;
        self.has_moved |= cells.bus_id.zip(info.pci_bus_id.as_deref()).is_some_and(|(said, known)| said != known);
        info.index = if newest { cells.index.or(info.index) } else { info.index.or(cells.index) };
        for (known, said) in [
            (&mut info.uuid, cells.uuid),
            (&mut info.pci_bus_id, cells.bus_id),
            (&mut info.name, cells.name),
            (&mut info.serial, cells.serial),
            (&mut info.driver_version, cells.driver),
        ] {
            if said.is_some() && (known.is_none() || newest && known.as_deref() != said) {
                *known = said.map(bounded);
            }
        }
    }
}
