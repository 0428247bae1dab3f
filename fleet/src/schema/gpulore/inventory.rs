//! Which GPUs the fleet has, silent ones included, and how a query names some of them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use gpulore_model::exported::{self, key};
use gpulore_model::time::DAY_MS;
use gpulore_model::{Gpu, GpuId, GpuInfo, GpuStatus, Hints, MigInfo, ReadError, Subject, Timestamp, Window};

use super::names::{BY_SUBJECT, Figure, selector};
use crate::cache::Naming;
use crate::settings::FleetSettings;
use crate::transport::{Api, Fold, Labels, Matchers, Row, Selector, pieces};

/// The label that a scrape adds, and its usual form.
const INSTANCE: &str = "instance";
const ADDRESS: &str = ".+:[0-9]+";

/// A GPU or a MIG instance, with what its node has said of it.
pub struct Device {
    /// Its `interval_ms` is its node's export step.
    pub gpu: Gpu,
    pub status: GpuStatus,
    pub last_seen: Option<Timestamp>,
    /// Whether its node has lately reported on it, up or down.
    pub is_reported: bool,
    first_seen: Option<Timestamp>,
}

impl Device {
    pub fn uuid(&self) -> &str {
        self.gpu.info.uuid.as_deref().unwrap_or_default()
    }

    pub fn matchers(&self) -> Matchers {
        Matchers::default().equal(key::HOST, &self.gpu.host).equal(key::GPU, self.uuid())
    }
}

/// What a query says to get some GPUs' series.
pub struct Selection {
    pub matchers: Matchers,
    /// False if others match too, and must be told apart in the results.
    pub is_exact: bool,
    asked: HashSet<GpuId>,
}

impl Selection {
    pub fn has(&self, gpu: GpuId) -> bool {
        self.asked.contains(&gpu)
    }
}

#[derive(Default)]
pub struct Inventory {
    /// By [`GpuId`].
    pub devices: Vec<Device>,
    pub is_simulated: bool,
    /// How far back a point of a current GPU may lie.
    pub recent_ms: i64,
    by_host: HashMap<Arc<str>, HashMap<String, GpuId>>,
    /// The one host that was read, if not all.
    scope: Matchers,
    usual_step_ms: i64,
}

impl Inventory {
    pub fn read(api: &Api, settings: &FleetSettings, hints: &Hints) -> Result<Self, ReadError> {
        let host = hints.host.clone().filter(|host| host.len() < 1000);
        let memory = api.memory(hints);
        let inventory =
            Self::read_within(api, settings, Matchers::default().equal_if(key::HOST, host.as_ref()), memory)?;
        // The error for an unknown host lists those that there are.
        if inventory.devices.is_empty() && host.is_some() {
            return Self::read_within(api, settings, Matchers::default(), memory);
        }
        Ok(inventory)
    }

    fn read_within(api: &Api, settings: &FleetSettings, scope: Matchers, memory: Window) -> Result<Self, ReadError> {
        let usual_step_ms = settings.step_ms.max(1);
        let recent_ms = settings.stale_after_ms.max(2 * usual_step_ms) + usual_step_ms;
        let mut inventory = Self { recent_ms, usual_step_ms, scope: scope.clone(), ..Self::default() };
        let up = selector(exported::GPU_UP).and(&scope);
        let [last, first] = edges(&scope, recent_ms);
        let down = selector(exported::GPU_DOWN).and(&scope).folded(
            Fold::Count,
            recent_ms,
            &[key::HOST, key::GPU, key::STATUS],
        );
        let not_up = format!("{} < 1", up.folded(Fold::Last, recent_ms, BY_SUBJECT));
        let [last, first, not_up, down] = api.each([last, first, not_up, down], api.now)?;
        inventory.add(&last, &first, true);

        match api.attempt(|| inventory.add_silent(api, &up, memory)) {
            Err(ReadError::Refused(why)) => api.incomplete(format!("Silent nodes may be left out, since {why}.")),
            other => other?,
        }
        inventory.set_statuses(api.now, settings.stale_after_ms, &not_up, &down);
        Ok(inventory)
    }

    /// The index tells who else there has been. Only their points are read so far back.
    fn add_silent(&mut self, api: &Api, up: &Selector, memory: Window) -> Result<(), ReadError> {
        let known = api.series(up, memory)?;
        let silent: Vec<&Labels> = known.iter().filter(|labels| self.find(labels).is_none()).collect();
        if !silent.is_empty() {
            let any = |attribute| {
                self.scope.clone().any_of(attribute, silent.iter().filter_map(|labels| labels.get(attribute)))
            };
            let narrowest = [any(key::GPU), any(key::HOST)].into_iter().find(Matchers::is_short);
            let mut last = Vec::new();
            let mut first = Vec::new();
            for piece in pieces(memory).rev() {
                let terms = edges(narrowest.as_ref().unwrap_or(&self.scope), piece.length_ms());
                let [mut own_last, mut own_first] = api.each(terms, piece.end)?;
                last.append(&mut own_last);
                first.append(&mut own_first);
            }
            self.add(&last, &first, false);
        }
        self.leave_out_unmarked_scrapes(&known);
        Ok(())
    }

    /// A node of an earlier release does not mark what is scraped from it. Those series have an address as their
    /// instance, which tells them apart unless some pushed series have one too.
    fn leave_out_unmarked_scrapes(&mut self, known: &[Labels]) {
        let port = |labels: &Labels| labels.get(INSTANCE)?.rsplit_once(':')?.1.parse::<u16>().ok();
        let pushing: HashSet<GpuId> =
            known.iter().filter(|labels| port(labels).is_none()).filter_map(|labels| self.find(labels)).collect();
        if pushing.len() == self.devices.len() && known.iter().any(|labels| port(labels).is_some()) {
            self.scope = self.scope.clone().unlike(INSTANCE, ADDRESS);
        }
    }

    fn add(&mut self, last: &[Row], first: &[Row], is_reported: bool) {
        // A new driver or index starts a new series, and the newest one describes the GPU.
        let mut newest_first: Vec<&Row> = last.iter().collect();
        newest_first.sort_by_cached_key(|row| {
            (row.labels.get(key::HOST), row.labels.get(key::GPU), std::cmp::Reverse(row.time()))
        });
        for row @ Row { labels, .. } in newest_first {
            let (Some(host), Some(uuid)) = (labels.get(key::HOST), labels.get(key::GPU)) else { continue };
            if self.find(labels).is_some() {
                continue;
            }
            let id = GpuId(self.devices.len() as u32);
            self.by_host.entry(host.into()).or_default().insert(uuid.into(), id);
            self.is_simulated |= labels.get(key::SIMULATED).is_some();
            let mig = (labels.text(key::PARENT))
                .map(|parent_uuid| MigInfo { parent_uuid, profile: labels.text(key::MIG_PROFILE) });
            let mut info =
                GpuInfo { uuid: Some(uuid.into()), index: labels.parsed(key::INDEX), mig, ..GpuInfo::default() };
            for (attribute, text) in exported::gpu_texts(&mut info) {
                *text = labels.text(attribute);
            }
            let interval_ms =
                labels.parsed(key::STEP_MS).filter(|ms| (1..=DAY_MS).contains(ms)).unwrap_or(self.usual_step_ms);
            let gpu = Gpu {
                id,
                host: host.into(),
                info,
                displaced: false,
                imported: false,
                retired: false,
                recorded: None,
                interval_ms,
            };
            let last_seen = row.time().filter(|&at| at > Timestamp::EPOCH);
            self.devices.push(Device { gpu, status: GpuStatus::Stale, last_seen, is_reported, first_seen: None });
        }
        for row in first {
            if let Some(id) = self.find(&row.labels) {
                self.devices[id.0 as usize].first_seen = row.time();
            }
        }
    }

    fn set_statuses(&mut self, now: Timestamp, stale_after_ms: i64, not_up: &[Row], down: &[Row]) {
        let not_up: HashSet<GpuId> = not_up.iter().filter_map(|row| self.find(&row.labels)).collect();
        let down: HashSet<(GpuId, &str)> =
            down.iter().filter_map(|row| self.find(&row.labels).zip(row.labels.get(key::STATUS))).collect();
        let reporting: HashSet<String> =
            self.devices.iter().filter(|device| device.is_reported).map(|device| device.gpu.host.clone()).collect();
        let mut holders: HashMap<(String, Option<u32>), Option<Timestamp>> = HashMap::new();
        for Device { gpu, last_seen, .. } in self.devices.iter().filter(|device| !device.gpu.is_mig()) {
            let latest = holders.entry((gpu.host.clone(), gpu.info.index)).or_default();
            *latest = (*latest).max(*last_seen);
        }
        for Device { gpu, status, last_seen, is_reported, first_seen } in &mut self.devices {
            let is_fresh = last_seen.is_some_and(|seen| now - seen <= stale_after_ms.max(2 * gpu.interval_ms));
            if not_up.contains(&gpu.id) {
                let was = |status: &GpuStatus| down.contains(&(gpu.id, &*exported::word(status)));
                *status = [GpuStatus::Missing, GpuStatus::Lost].into_iter().find(was).unwrap_or(GpuStatus::Stale);
            } else if is_fresh {
                *status = GpuStatus::Ok;
            } else if down.contains(&(gpu.id, &*exported::word(GpuStatus::Asleep))) {
                *status = GpuStatus::Asleep;
            }
            // Its node is there and says nothing of it, so it has been forgotten or hidden.
            gpu.retired = !*is_reported && !is_fresh && reporting.contains(&gpu.host);
            let is_overtaken = !gpu.is_mig() && holders.get(&(gpu.host.clone(), gpu.info.index)) > Some(last_seen);
            gpu.displaced = *status == GpuStatus::Missing || is_overtaken;
            gpu.recorded =
                first_seen.zip(*last_seen).filter(|(first, last)| first < last).map(|(a, b)| Window::new(a, b));
        }
    }

    pub fn scope(&self) -> Matchers {
        self.scope.clone()
    }

    pub fn find(&self, labels: &Labels) -> Option<GpuId> {
        self.by_host.get(labels.get(key::HOST)?)?.get(labels.get(key::GPU)?).copied()
    }

    pub fn device(&self, gpu: GpuId) -> Result<&Device, ReadError> {
        self.devices.get(gpu.0 as usize).ok_or_else(|| ReadError::Failed("that GPU is not in the fleet".into()))
    }

    fn devices_of(&self, gpus: &[GpuId]) -> impl Iterator<Item = &Device> + Clone {
        gpus.iter().filter_map(|gpu| self.devices.get(gpu.0 as usize))
    }

    /// The subject that `labels` name, if it is a selected GPU or the host of one.
    pub fn selected(&self, labels: &Labels, selection: &Selection) -> Option<Subject> {
        self.subject(labels).filter(|subject| match subject {
            Subject::Gpu(gpu) => selection.has(*gpu),
            Subject::Host(host) => self.gpus_of(host).any(|gpu| selection.has(gpu)),
        })
    }

    fn gpus_of(&self, host: &str) -> impl Iterator<Item = GpuId> {
        self.by_host.get(host).into_iter().flat_map(HashMap::values).copied()
    }

    /// The device that tells a subject's export step and when it was seen. A host's is the one that was seen last.
    pub fn witness(&self, subject: &Subject) -> Option<&Device> {
        let device = |gpu: GpuId| self.devices.get(gpu.0 as usize);
        match subject {
            Subject::Gpu(gpu) => device(*gpu),
            Subject::Host(host) => {
                self.gpus_of(host).filter_map(device).max_by_key(|device| (device.last_seen, device.gpu.id))
            }
        }
    }

    pub fn witnesses<'a>(&self, subjects: impl IntoIterator<Item = &'a Subject>) -> Vec<GpuId> {
        subjects.into_iter().filter_map(|subject| Some(self.witness(subject)?.gpu.id)).collect()
    }

    /// The longest export step among `gpus`.
    pub fn step_ms(&self, gpus: &[GpuId]) -> i64 {
        self.devices_of(gpus).map(|device| device.gpu.interval_ms).max().unwrap_or(self.usual_step_ms)
    }

    /// The shortest matchers that give just `gpus` in `window`, else the narrowest that fit in a query.
    /// Series of a whole machine, which have no GPU, match too.
    pub fn select(&self, gpus: &[GpuId], window: Window) -> Selection {
        let (asked, chosen): (HashSet<GpuId>, _) = (gpus.iter().copied().collect(), self.devices_of(gpus));
        let with_instances = chosen.clone().any(|device| device.gpu.is_mig());
        let mut others: Vec<&Gpu> = (self.devices.iter().map(|device| &device.gpu))
            .filter(|gpu| !asked.contains(&gpu.id) && (with_instances || !gpu.is_mig()))
            .filter(|gpu| !gpu.retired || gpu.recorded.is_some_and(|recorded| recorded.intersect(window).is_some()))
            .collect();
        let mut matchers = self.scope.clone().equal_if(key::PARENT, (!with_instances).then_some(""));
        type Label = fn(&Gpu) -> &str;
        let attributes: [(&str, Label); 2] =
            [(key::HOST, |gpu| &gpu.host), (key::GPU, |gpu| gpu.info.uuid.as_deref().unwrap_or_default())];
        for (attribute, of) in attributes {
            let values: HashSet<&str> = chosen.clone().map(|device| of(&device.gpu)).collect();
            if others.iter().any(|gpu| !values.contains(of(gpu)))
                && let narrower =
                    matchers.clone().any_of(attribute, values.iter().chain((attribute == key::GPU).then_some(&"")))
                && narrower.is_short()
            {
                others.retain(|gpu| values.contains(of(gpu)));
                matchers = narrower;
            }
        }
        Selection { matchers, is_exact: others.is_empty(), asked }
    }

    /// Matches at least these subjects' series in `window`. What selects a GPU lets its host's series through too.
    pub fn matchers(&self, subjects: &[Subject], window: Window) -> Matchers {
        self.select(&self.witnesses(subjects), window).matchers
    }
}

impl Naming for Inventory {
    type Figure = Figure;

    fn terms(
        &self,
        Figure { selector, fold, length_ms }: &Figure,
        subjects: &[Subject],
        stamps: Window,
    ) -> Vec<String> {
        vec![selector.and(&self.matchers(subjects, stamps)).folded(*fold, *length_ms, BY_SUBJECT)]
    }

    fn subject(&self, labels: &Labels) -> Option<Subject> {
        if labels.get(key::GPU).is_some() {
            return self.find(labels).map(Subject::Gpu);
        }
        self.by_host.get_key_value(labels.get(key::HOST)?).map(|(host, _)| Subject::Host(host.clone()))
    }
}

/// When each GPU was last seen, with all that describes it, and when first.
fn edges(matchers: &Matchers, within_ms: i64) -> [String; 2] {
    let seen = |edge| selector(exported::GPU_SEEN).equal(key::EDGE, edge).and(matchers);
    let identity = [key::HOST, key::GPU, key::INDEX, key::PARENT, key::MIG_PROFILE, key::STEP_MS, key::SIMULATED];
    let texts = exported::gpu_texts(&mut GpuInfo::default()).map(|(attribute, _)| attribute);
    [
        seen(exported::LAST).folded(Fold::Max, within_ms, &[&identity[..], &texts].concat()),
        seen(exported::FIRST).folded(Fold::Min, within_ms, BY_SUBJECT),
    ]
}
