//! The stored findings as series. Their summaries stay on the node: the numbers in them would make a new series at
//! every step.

use std::collections::HashMap;

use gpulore_model::exported::{self, key};
use gpulore_model::time::DAY_MS;
use gpulore_model::{Episode, GpuId, Querier, Timestamp, Trouble, Window};

use super::device::Device;
use super::point::{Attributes, Points};
use crate::Sources;

const MAX_ADVICE_CHARS: usize = 500;

/// The latest episode of each trouble of one day.
#[derive(Default)]
pub struct Findings {
    latest: Vec<Episode>,
    /// For each GPU and for the machine, the attributes of the findings that were last pushed as active.
    pushed: HashMap<Option<GpuId>, Vec<Attributes>>,
}

impl Findings {
    /// Reads the day up to `until`. If that fails, the last findings stand: an alert does not end because a read did.
    pub fn read(&mut self, sources: &Sources, reader: &dyn Querier, devices: &[Device], until: Timestamp) {
        let gpus: Vec<GpuId> = devices.iter().map(|device| device.gpu.id).collect();
        let episodes = reader.episodes(&gpus, Window::new(until - DAY_MS, until + 1)).and_then(|mut episodes| {
            episodes.extend((sources.findings)(until)?.into_iter().map(Episode::from));
            Ok(episodes)
        });
        match episodes {
            Ok(episodes) => self.latest = Trouble::all_of(episodes).into_iter().map(|trouble| trouble.latest).collect(),
            Err(error) => tracing::debug!("no findings to export: {error}"),
        }
        // So that none changes its ordinal when another ends.
        self.latest.sort_by_key(|episode| episode.since);
    }

    /// The findings of one GPU or of the machine, for a scrape.
    pub fn add(&self, points: &mut Points, gpu: Option<GpuId>, subject: &Attributes, now: Timestamp) {
        for (attributes, episode) in self.of(gpu, subject) {
            points.add(&attributes.series(exported::FINDING), now, f64::from(episode.is_active()));
        }
    }

    /// The same for a push, at each of `stamps` that is not before they began, with what a fleet reads.
    pub fn push(&mut self, points: &mut Points, gpu: Option<GpuId>, subject: &Attributes, stamps: &[Timestamp]) {
        let Some(&first_stamp) = stamps.first() else { return };
        let mut all = Vec::new();
        let mut active = Vec::new();
        for (attributes, episode) in self.of(gpu, subject) {
            let edge = |edge| attributes.clone().with(key::EDGE, edge);
            let mut values = vec![(edge(exported::FIRST).series(exported::FINDING_SEEN), episode.since.0 as f64)];
            values.extend(episode.evidence.iter().map(|(name, value)| {
                (attributes.clone().with(key::EVIDENCE, name.as_str()).series(exported::FINDING_EVIDENCE), *value)
            }));
            let state = attributes.series(exported::FINDING);
            let ended = edge(exported::ENDED).series(exported::FINDING_SEEN);
            let made = described(edge(exported::LAST), episode).series(exported::FINDING_SEEN);
            for &at in stamps.iter().filter(|&&at| at >= episode.since) {
                let ended_at = episode.ended_at.filter(|&end| end <= at);
                values.iter().for_each(|(series, value)| points.add(series, at, *value));
                points.add(&state, at, f64::from(ended_at.is_none()));
                points.add(&ended, at, ended_at.map(|end| end.0 as f64));
                points.add(&made, at, at.0 as f64);
            }
            active.extend(episode.is_active().then(|| attributes.clone()));
            all.push(attributes);
        }
        // A finding whose action or severity changes goes on as another series, and no backend ends the old by itself.
        for left in self.pushed.insert(gpu, active).iter().flatten().filter(|earlier| !all.contains(earlier)) {
            points.add(&left.series(exported::FINDING), first_stamp, 0.0);
        }
    }

    fn of(&self, gpu: Option<GpuId>, subject: &Attributes) -> Vec<(Attributes, &Episode)> {
        let mut alike: HashMap<Attributes, u32> = HashMap::new();
        let own = self.latest.iter().filter(|episode| episode.gpu == gpu);
        own.map(|episode| {
            let attributes = (subject.clone().with(key::KIND, episode.kind.word()))
                .with(key::SEVERITY, exported::word(episode.severity))
                .with(key::HARDWARE, episode.hardware.to_string())
                .with_some(key::PID, episode.process.as_ref().map(|process| process.pid))
                .with_some(key::XID, episode.number(key::XID).map(|xid| xid as u32));
            let ordinal = *alike.entry(attributes.clone()).and_modify(|count| *count += 1).or_insert(1);
            let attributes = attributes.with(key::ACTION, episode.action.word());
            (attributes.with_some(key::ORDINAL, (ordinal > 1).then_some(ordinal)), episode)
        })
        .collect()
    }
}

/// Adds an episode's texts, which only one of its series carries.
fn described(attributes: Attributes, episode: &Episode) -> Attributes {
    let advice: String = episode.advice.chars().take(MAX_ADVICE_CHARS).collect();
    let attributes = attributes.with(key::ADVICE, advice).with(key::FINDING_ID, episode.id.as_str());
    match &episode.process {
        Some(process) => attributes.with_labels(process),
        None => attributes,
    }
}
