//! Which GPUs and MIG instances the fleet has, silent ones included, and how a query names some of them.
//!
//! A GPU is its UUID alone, since its host's label may be the name of the exporter's pod, which changes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use gpulore_model::dcgm::key;
use gpulore_model::text::bounded;
use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS};
use gpulore_model::{Gpu, GpuId, GpuInfo, GpuStatus, Hints, MigInfo, ReadError, Timestamp, Window, exported};

use super::dialect::{BY_GPU, BY_INSTANCE, Dialect};
use super::pace::{MEASURED_OVER_MS, Pace};
use super::stretches::Search;
use super::terms::either;
use crate::transport::{Api, Fold, Labels, Matchers, Selector};

/// Where a GPU's host is looked for, in this order. The first is added by the scrape in NVIDIA's instructions.
const HOST_LABELS: [&str; 5] = ["kubernetes_node", key::HOSTS[0], key::HOSTS[1], "node", INSTANCE];
const INSTANCE: &str = "instance";
const DESCRIPTION: [&str; 6] =
    [key::INDEX, key::MODEL, key::PCI_BUS_ID, key::DRIVER, key::MIG_PROFILE, exported::key::SIMULATED];
/// Clusters give up nodes all the time, so a GPU that has been silent for this long is no longer expected.
pub const EXPECTED_FOR_MS: i64 = DAY_MS;
/// A query for raw points may name so many bytes of UUIDs. One for a grid repeats them more often.
pub const RAW_BYTES: usize = 2800;
pub const GRID_BYTES: usize = 700;

pub struct Device {
    pub gpu: Gpu,
    pub status: GpuStatus,
    pub last_seen: Timestamp,
    /// Known only of a silent one that came and went lately.
    pub first_seen: Option<Timestamp>,
    /// The physical GPU, which is itself unless it is a MIG instance.
    pub card: GpuId,
    /// The label that holds its card's UUID, and that UUID as it is there.
    spelling: &'static str,
    uuid: String,
}

/// Some devices, and matchers for at least their series.
pub struct Batch {
    pub matchers: Matchers,
    pub gpus: Vec<GpuId>,
}

pub struct Inventory {
    /// By [`GpuId`].
    pub devices: Vec<Device>,
    pub pace: Pace,
    pub is_simulated: bool,
    cards: HashMap<String, GpuId>,
    instances: HashMap<(GpuId, String), GpuId>,
    /// Whether all hosts were read.
    is_whole: bool,
}

impl Inventory {
    /// `reach` is the time in which a silent GPU is looked for.
    pub fn read(
        api: &Api,
        dialect: &Dialect,
        hints: &Hints,
        reach: Window,
        stale_after_ms: i64,
    ) -> Result<Self, ReadError> {
        let host = host_asked(hints);
        let mut inventory = Self::of_host(api, dialect, host, hints.since, reach)?;
        // The error for an unknown host lists those that there are.
        if host.is_some() && inventory.devices.iter().all(|device| Some(&*device.gpu.host) != host) {
            inventory = Self::of_host(api, dialect, None, hints.since, reach)?;
        }
        inventory.set_statuses(api.now, stale_after_ms);
        Ok(inventory)
    }

    fn of_host(
        api: &Api,
        dialect: &Dialect,
        host: Option<&str>,
        since: Option<Timestamp>,
        reach: Window,
    ) -> Result<Self, ReadError> {
        let mut inventory = Self {
            devices: Vec::new(),
            pace: Pace::USUAL,
            is_simulated: false,
            cards: HashMap::new(),
            instances: HashMap::new(),
            is_whole: host.is_none(),
        };
        let scopes = scopes_of(host);
        let scoped = |sign: Selector| scopes.iter().map(|scope| sign.and(scope)).collect::<Vec<_>>();
        let signs: Vec<Selector> = dialect.signs_of_life().flat_map(scoped).collect();
        let witnesses = dialect.witness().map(scoped).unwrap_or_default();
        let by = [BY_INSTANCE, &HOST_LABELS, &DESCRIPTION].concat();
        let scraped = |selectors: &[Selector], at| -> Result<Vec<(Rc<Labels>, Timestamp)>, ReadError> {
            let stamps = |selector| Some(Fold::Max.across(&by, &format!("timestamp({selector})")));
            let Some(query) = either(selectors.iter().map(stamps)) else { return Ok(Vec::new()) };
            let rows = api.query(&query, at)?.into_iter();
            Ok(rows.filter_map(|row| row.stamp().map(|at| (Rc::new(row.labels), at))).collect())
        };
        inventory.add(&scraped(&signs, api.now)?);
        let since = since.filter(|&since| reach.contains(since));
        let pace = inventory.measure_pace(api, dialect, &witnesses, since)?;
        inventory.pace = pace.unwrap_or(Pace::USUAL);

        match api.attempt(|| inventory.add_silent(api, dialect, &witnesses, &by, reach)) {
            Err(ReadError::Refused(why)) => api.incomplete(format!("Silent nodes may be left out, since {why}.")),
            other => other?,
        }
        if pace.is_none() {
            inventory.pace = inventory.measure_pace(api, dialect, &[], since)?.unwrap_or(Pace::USUAL);
        }
        // A card that is still there may have been cut otherwise at the time asked.
        if let Some(since) = since {
            let instances = Matchers::default().present(key::MIG_ID);
            let then = scraped(&witnesses.iter().map(|witness| witness.and(&instances)).collect::<Vec<_>>(), since)?;
            inventory.add(&then);
        }
        Ok(inventory)
    }

    /// On the GPUs of `witnesses` that have the fewest points, and on the one that was seen last.
    fn measure_pace(
        &self,
        api: &Api,
        dialect: &Dialect,
        witnesses: &[Selector],
        since: Option<Timestamp>,
    ) -> Result<Option<Pace>, ReadError> {
        let Some(newest) = self.devices.iter().max_by_key(|device| device.last_seen) else { return Ok(None) };
        let counts = |offset_ms| {
            let each = witnesses.iter().map(|witness| Some(Fold::Count.of(&witness.range(10 * MINUTE_MS, offset_ms))));
            either(each).map(|counts| Fold::Sum.across(BY_GPU, &counts))
        };
        let mut gpus = vec![newest.card];
        if let Some((now, before)) = counts(0).zip(counts(10 * MINUTE_MS)) {
            let slowest = api.query(&format!("bottomk(3, {now} and {before})"), api.now)?;
            gpus.extend(slowest.iter().filter_map(|row| self.card(&row.labels)));
        }
        let earlier = since.filter(|&since| newest.last_seen - since > HOUR_MS).map(|since| since + MEASURED_OVER_MS);
        let times: Vec<_> = earlier.into_iter().chain([newest.last_seen]).collect();
        let mut paces = Vec::new();
        for batch in self.batches(&gpus, RAW_BYTES) {
            paces.extend(Pace::measure(api, dialect, &batch.matchers, &times)?);
        }
        Ok(paces.into_iter().max_by_key(|pace| pace.scrape_ms))
    }

    /// The index tells who else there has been. Only their points are read so far back.
    fn add_silent(
        &mut self,
        api: &Api,
        dialect: &Dialect,
        witnesses: &[Selector],
        by: &[&str],
        reach: Window,
    ) -> Result<(), ReadError> {
        let Some(witness) = dialect.witness() else { return Ok(()) };
        for &spelling in BY_GPU {
            // Hardly anything else has a label `UUID`, and all the values of one are found quickest.
            let among = if self.is_whole && spelling == key::UUID { &[] } else { witnesses };
            let mut uuids = api.label_values(spelling, among, reach)?;
            uuids.retain(|uuid| !self.cards.contains_key(uuid) && uuid.len() < 200);
            let scopes = by_uuids(spelling, uuids.iter().map(String::as_str), RAW_BYTES);
            let selectors = std::slice::from_ref(&witness);
            let search = Search { selectors, scopes: &scopes, gpus: uuids.len(), by, interval_ms: self.pace.scrape_ms };
            let found = search.within(api, reach)?.into_iter();
            let (firsts, lasts): (Vec<_>, Vec<_>) = found.map(|it| (it.first, (it.labels, it.last))).unzip();
            self.add(&lasts);
            for (first, (labels, _)) in firsts.into_iter().zip(&lasts) {
                for id in [self.card(labels), self.find(labels)].into_iter().flatten() {
                    let known = &mut self.devices[id.0 as usize].first_seen;
                    *known = Some(known.map_or(first, |known| known.min(first)));
                }
            }
        }
        for device in &mut self.devices {
            device.first_seen.take_if(|first| *first - reach.start < 4 * self.pace.scrape_ms);
        }
        Ok(())
    }

    /// A new driver, job or exporter starts new series, and the newest one describes the GPU.
    fn add(&mut self, scraped: &[(Rc<Labels>, Timestamp)]) {
        let mut newest_first: Vec<_> = scraped.iter().collect();
        newest_first.sort_by_cached_key(|(labels, at)| (uuid_of(labels), Reverse(*at), labels.get(key::MIG_ID)));
        for (labels, at) in newest_first {
            let Some((spelling, uuid)) = uuid_of(labels) else { continue };
            let card = match self.cards.get(uuid) {
                Some(&card) => card,
                None => {
                    let id = GpuId(self.devices.len() as u32);
                    self.cards.insert(uuid.into(), id);
                    self.devices.push(Device::new(id, id, (spelling, uuid), labels, *at));
                    id
                }
            };
            if let Some(instance) = labels.get(key::MIG_ID).filter(|_| self.find(labels).is_none()) {
                let mut device = Device::new(GpuId(self.devices.len() as u32), card, (spelling, uuid), labels, *at);
                device.gpu.host.clone_from(&self.devices[card.0 as usize].gpu.host);
                device.gpu.info.uuid = instance_uuid(labels);
                let profile = labels.text(key::MIG_PROFILE);
                device.gpu.info.mig = Some(MigInfo { parent_uuid: bounded(uuid), profile });
                self.instances.insert((card, instance.into()), device.gpu.id);
                self.devices.push(device);
            }
            self.is_simulated |= labels.get(exported::key::SIMULATED).is_some();
        }
    }

    fn set_statuses(&mut self, now: Timestamp, stale_after_ms: i64) {
        let interval_ms = self.pace.scrape_ms;
        let is_fresh = |device: &Device| now - device.last_seen <= stale_after_ms.max(2 * interval_ms);
        let place = |gpu: &Gpu| gpu.info.pci_bus_id.clone().or(gpu.info.index.map(|index| index.to_string()));
        let mut taken: HashMap<String, BTreeSet<Option<String>>> = HashMap::new();
        for device in self.devices.iter().filter(|device| is_fresh(device)) {
            taken.entry(device.gpu.host.clone()).or_default().insert(place(&device.gpu));
        }
        for device in &mut self.devices {
            let neighbours = taken.get(&device.gpu.host).filter(|_| !is_fresh(device) && !device.gpu.is_mig());
            let is_replaced = neighbours.is_some_and(|taken| taken.contains(&place(&device.gpu)));
            device.status = match neighbours {
                _ if is_fresh(device) => GpuStatus::Ok,
                Some(_) => GpuStatus::Missing,
                None => GpuStatus::Stale,
            };
            device.gpu.displaced = neighbours.is_some();
            device.gpu.retired = is_replaced || now - device.last_seen > EXPECTED_FOR_MS;
            device.gpu.interval_ms = interval_ms;
        }
    }

    /// The physical GPU that a result is of.
    pub fn card(&self, labels: &Labels) -> Option<GpuId> {
        let (spelling, uuid) = uuid_of(labels)?;
        self.cards.get(uuid).copied().filter(|card| self.devices[card.0 as usize].spelling == spelling)
    }

    /// The MIG instance that a result is of, or its GPU if it names none.
    pub fn find(&self, labels: &Labels) -> Option<GpuId> {
        let card = self.card(labels)?;
        labels.get(key::MIG_ID).map_or(Some(card), |instance| self.instances.get(&(card, instance.into())).copied())
    }

    pub fn device(&self, gpu: GpuId) -> Option<&Device> {
        self.devices.get(gpu.0 as usize)
    }

    /// `gpus` in batches whose matchers take at most `most_bytes`.
    pub fn batches(&self, gpus: &[GpuId], most_bytes: usize) -> Vec<Batch> {
        let mut by_spelling: BTreeMap<&str, BTreeMap<&str, Vec<GpuId>>> = BTreeMap::new();
        for device in gpus.iter().filter_map(|&gpu| self.device(gpu)) {
            by_spelling.entry(device.spelling).or_default().entry(&device.uuid).or_default().push(device.gpu.id);
        }
        let mut batches = Vec::new();
        for (spelling, by_uuid) in by_spelling {
            batches.extend(runs(by_uuid.keys().copied(), most_bytes).into_iter().map(|run| Batch {
                gpus: run.iter().flat_map(|uuid| &by_uuid[uuid]).copied().collect(),
                matchers: Matchers::default().any_of(spelling, run),
            }));
        }
        batches
    }

    pub fn raw_batches(&self, gpus: &[GpuId]) -> Vec<Batch> {
        self.whole_or_batches(gpus, RAW_BYTES)
    }

    /// For a cheap read, which is quicker on the whole fleet than on most of it by name.
    pub fn whole_or_batches(&self, gpus: &[GpuId], most_bytes: usize) -> Vec<Batch> {
        if self.is_whole && gpus.len() > 64.max(self.cards.len() / 2) {
            return vec![Batch { matchers: Matchers::default(), gpus: gpus.to_vec() }];
        }
        self.batches(gpus, most_bytes)
    }
}

impl Device {
    fn new(id: GpuId, card: GpuId, (spelling, uuid): (&'static str, &str), labels: &Labels, at: Timestamp) -> Self {
        let info = GpuInfo {
            uuid: Some(bounded(uuid)),
            index: labels.parsed(key::INDEX),
            name: labels.text(key::MODEL),
            pci_bus_id: labels.text(key::PCI_BUS_ID),
            driver_version: labels.text(key::DRIVER),
            ..GpuInfo::default()
        };
        let host = host_of(labels);
        let gpu =
            Gpu { id, host, info, displaced: false, imported: false, retired: false, recorded: None, interval_ms: 0 };
        let status = GpuStatus::Stale;
        Self { gpu, status, last_seen: at, first_seen: None, card, spelling, uuid: uuid.into() }
    }
}

fn uuid_of(labels: &Labels) -> Option<(&'static str, &str)> {
    BY_GPU.iter().find_map(|&spelling| Some((spelling, labels.get(spelling)?)))
}

/// The exporter gives an instance's number and not its UUID. gpulore's own `/metrics/dcgm` does the opposite.
pub fn instance_uuid(labels: &Labels) -> Option<String> {
    let instance = labels.get(key::MIG_ID)?;
    Some(bounded(&if instance.starts_with("MIG-") {
        instance.into()
    } else {
        format!("MIG-{}/{instance}", uuid_of(labels)?.1)
    }))
}

fn host_of(labels: &Labels) -> String {
    let name = |label: &str| {
        let text = labels.get(label)?;
        let has_port = |(_, port): &(&str, &str)| label == INSTANCE && port.parse::<u16>().is_ok();
        Some(text.rsplit_once(':').filter(has_port).map_or(text, |(host, _)| host))
    };
    let mut names = HOST_LABELS[..HOST_LABELS.len() - 1].iter().filter_map(|label| name(label));
    // Without NODE_NAME the exporter gives its pod's name, which still says more than an address.
    let of_a_node = names.clone().find(|name| !name.contains("dcgm-exporter"));
    bounded(of_a_node.or(names.next()).or(name(INSTANCE)).unwrap_or("unknown"))
}

pub fn host_asked(hints: &Hints) -> Option<&str> {
    hints.host.as_deref().filter(|host| host.len() < 200)
}

/// Together they match at least the series for which [`host_of`] gives `host`, or without one, all.
pub fn scopes_of(host: Option<&str>) -> Vec<Matchers> {
    let Some(host) = host else { return vec![Matchers::default()] };
    let by_name = HOST_LABELS.iter().map(|label| Matchers::default().equal(label, host));
    by_name.chain([Matchers::default().starting_with(INSTANCE, &format!("{host}:"))]).collect()
}

/// Together they match the series of `uuids`, each within `most_bytes`.
pub fn by_uuids<'a>(spelling: &str, uuids: impl IntoIterator<Item = &'a str>, most_bytes: usize) -> Vec<Matchers> {
    let runs = runs(BTreeSet::from_iter(uuids), most_bytes).into_iter();
    runs.map(|run| Matchers::default().any_of(spelling, run)).collect()
}

/// Cuts `texts` into runs of at most `most_bytes`.
fn runs<'a>(texts: impl IntoIterator<Item = &'a str>, most_bytes: usize) -> Vec<Vec<&'a str>> {
    let mut runs: Vec<Vec<&str>> = Vec::new();
    let mut bytes = 0;
    for text in texts {
        bytes += text.len() + 1;
        match runs.last_mut().filter(|_| bytes <= most_bytes) {
            Some(run) => run.push(text),
            None => {
                runs.push(vec![text]);
                bytes = text.len() + 1;
            }
        }
    }
    runs
}
