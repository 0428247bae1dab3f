//! What one target has been told, and so what is news to it.
//!
//! The episodes of one trouble are told together: one message when it begins, and one when it has stayed away for a
//! while. What comes and goes in between is only counted, which is how flapping is folded.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpulore_model::time::{DAY_MS, HOUR_MS, MINUTE_MS};
use gpulore_model::{Severity, Timestamp};
use serde::{Deserialize, Serialize};

use crate::alert::{Alert, Status};
use crate::finding::{Finding, Labels, names_the_owner};

/// How long a trouble must stay away before its end is told. It is longer than Alertmanager's usual `group_wait`,
/// within which an alert that is resolved reaches nobody.
pub const QUIET_MS: i64 = MINUTE_MS;
pub const FLAPPING_QUIET_MS: i64 = 30 * MINUTE_MS;
/// A trouble flaps once it has begun this often, each time within an hour of the last message about it.
const FLAPPING_BEGINNINGS: u32 = 3;
/// An episode can be stored well after its end, as when the kernel's log is read after a restart.
const LATE_MS: i64 = DAY_MS;
/// The bound of the queue. Past it, those that ended first are given up.
pub const MOST_EPISODES: usize = 1000;
/// Alertmanager asks that a resolved alert be sent again for this long.
const REPEAT_RESOLVED_MS: i64 = 5 * MINUTE_MS;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    /// What ended before this is no news.
    pub horizon: Timestamp,
    /// How many episodes were never told because the queue was full.
    pub dropped: u64,
    told: BTreeMap<String, Told>,
}

/// The last message about one trouble.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Told {
    at: Timestamp,
    is_firing: bool,
    labels: Labels,
    severity: Severity,
    since: Timestamp,
    episodes: BTreeSet<String>,
    /// Whether all of those had ended.
    was_over: bool,
    beginnings: u32,
}

/// The episodes of one trouble.
pub struct Trouble {
    key: String,
    latest: Finding,
    /// The id and the start of each, the latest included.
    episodes: Vec<(String, Timestamp)>,
}

impl Ledger {
    /// A new target hears of what goes on, and of nothing older.
    pub fn new(now: Timestamp) -> Self {
        Self { horizon: now - MINUTE_MS, dropped: 0, told: BTreeMap::new() }
    }

    pub fn forget_owners(&mut self) {
        for told in self.told.values_mut() {
            told.labels.retain(|label, _| !names_the_owner(label));
        }
    }

    /// Groups the findings since the horizon into troubles, and lets go of all that is settled.
    pub fn review(&mut self, mut findings: Vec<Finding>, least: Severity, now: Timestamp) -> Vec<Trouble> {
        let known: BTreeMap<&str, &str> = (self.told.iter())
            .flat_map(|(key, told)| told.episodes.iter().map(move |id| (id.as_str(), key.as_str())))
            .collect();
        // One that has been told is followed to its end, though it may have become less severe or found its owner.
        let key_of = |finding: &Finding| known.get(finding.episode.id.as_str()).map(|&key| key.to_owned());
        findings.retain(|finding| finding.episode.severity >= least || key_of(finding).is_some());
        findings.sort_by_key(|it| Reverse((it.episode.ended_at.unwrap_or(Timestamp::MAX), it.episode.severity)));
        for excess in findings.split_off(findings.len().min(MOST_EPISODES)) {
            if let Some(end) = excess.episode.ended_at.filter(|&end| end < now) {
                self.dropped += u64::from(key_of(&excess).is_none());
                self.horizon = self.horizon.max(end + 1);
            }
        }

        let mut troubles: BTreeMap<String, Trouble> = BTreeMap::new();
        for finding in findings {
            let episode = (finding.episode.id.clone(), finding.episode.since);
            let key = key_of(&finding).unwrap_or_else(|| finding.trouble());
            let first = || Trouble { key: key.clone(), latest: finding, episodes: Vec::new() };
            troubles.entry(key.clone()).or_insert_with(first).episodes.push(episode);
        }
        let unsettled = troubles.values().filter(|trouble| !self.is_settled(trouble));
        let held_at = unsettled.filter_map(|trouble| trouble.latest.episode.ended_at).min();
        let free_to = held_at.map_or(now - LATE_MS, |end| (end - 1).min(now - LATE_MS));
        self.horizon = if self.horizon > now { now - MINUTE_MS } else { self.horizon.max(free_to.floor(HOUR_MS)) };
        self.told.retain(|key, told| troubles.contains_key(key) || told.at >= self.horizon);
        troubles.into_values().collect()
    }

    fn is_settled(&self, trouble: &Trouble) -> bool {
        self.told.get(&trouble.key).is_some_and(|told| !told.is_firing && !trouble.is_back_since(told))
    }

    /// What is due, worst first.
    pub fn news(&self, troubles: &[Trouble], now: Timestamp) -> Vec<Alert> {
        let mut news: Vec<Alert> = troubles.iter().filter_map(|trouble| self.news_of(trouble, now)).collect();
        news.sort_by_key(|it| (it.status, Reverse((it.severity, it.latest.episode.hardware)), it.latest.gpu_index()));
        news
    }

    fn news_of(&self, trouble: &Trouble, now: Timestamp) -> Option<Alert> {
        let episode = &trouble.latest.episode;
        let Some(told) = self.told.get(&trouble.key) else { return Some(trouble.beginning(None, now)) };
        if !told.is_firing {
            return trouble.is_back_since(told).then(|| trouble.beginning(Some(told), now));
        }
        if episode.severity > told.severity {
            return Some(trouble.beginning(Some(told), now));
        }
        let quiet_ms = if told.beginnings >= FLAPPING_BEGINNINGS { FLAPPING_QUIET_MS } else { QUIET_MS };
        // Either way, so that a clock that steps back holds nothing up.
        let is_quiet = (now - episode.ended_at?.max(told.at)).abs() >= quiet_ms;
        is_quiet.then(|| trouble.as_told(told, Status::Resolved))
    }

    /// All that a receiver without a memory should have now, the news apart.
    pub fn standing(&self, troubles: &[Trouble], now: Timestamp) -> Vec<Alert> {
        let again = |trouble: &Trouble| {
            let told = self.told.get(&trouble.key)?;
            let is_recent = now - told.at < REPEAT_RESOLVED_MS && self.is_settled(trouble);
            let status = if told.is_firing { Status::Firing } else { is_recent.then_some(Status::Resolved)? };
            Some(trouble.as_told(told, status))
        };
        troubles.iter().filter_map(again).collect()
    }

    /// Whether this is the first that the target hears of a GPU's failure, which no limit on the rate may hold back.
    pub fn is_urgent(&self, alert: &Alert) -> bool {
        let is_on_its_gpu = |told: &&Told| told.labels.get("uuid") == alert.labels.get("uuid");
        let is_known =
            self.told.values().filter(is_on_its_gpu).any(|told| told.is_firing && told.severity >= alert.severity);
        alert.status == Status::Firing && alert.latest.episode.hardware && !is_known
    }

    pub fn record(&mut self, news: &[Alert], troubles: &[Trouble], now: Timestamp) {
        for alert in news {
            let Some(trouble) = troubles.iter().find(|trouble| trouble.key == alert.trouble) else { continue };
            let is_firing = alert.status == Status::Firing;
            let earlier = self.told.get(&alert.trouble);
            let told = Told {
                at: now,
                is_firing,
                labels: alert.labels.clone(),
                severity: alert.severity,
                since: alert.since,
                episodes: trouble.episodes.iter().map(|(id, _)| id.clone()).collect(),
                was_over: !trouble.latest.episode.is_active(),
                beginnings: earlier
                    .filter(|_| !is_firing)
                    .map_or(beginnings_after(earlier, now), |told| told.beginnings),
            };
            self.told.insert(alert.trouble.clone(), told);
        }
    }
}

impl Trouble {
    fn is_back_since(&self, told: &Told) -> bool {
        self.latest.episode.is_active() || self.episodes.iter().any(|(id, _)| !told.episodes.contains(id))
    }

    fn beginning(&self, earlier: Option<&Told>, now: Timestamp) -> Alert {
        let episode = &self.latest.episode;
        let is_new = |id: &String| *id == episode.id || earlier.is_none_or(|told| !told.episodes.contains(id));
        let starts = self.episodes.iter().filter(|(id, _)| is_new(id)).map(|&(_, since)| since);
        Alert {
            trouble: self.key.clone(),
            status: Status::Firing,
            labels: self.latest.labels(),
            superseded: earlier.filter(|told| told.is_firing).map(|told| told.labels.clone()),
            severity: episode.severity,
            since: starts.clone().min().unwrap_or(episode.since),
            latest: self.latest.clone(),
            times: starts.count(),
            is_flapping: beginnings_after(earlier, now) >= FLAPPING_BEGINNINGS,
            was_told_whole: false,
        }
    }

    fn as_told(&self, told: &Told, status: Status) -> Alert {
        Alert {
            trouble: self.key.clone(),
            status,
            labels: told.labels.clone(),
            superseded: None,
            severity: told.severity,
            since: told.since,
            latest: self.latest.clone(),
            times: self.episodes.iter().filter(|&&(_, since)| since >= told.since).count(),
            is_flapping: told.beginnings >= FLAPPING_BEGINNINGS,
            was_told_whole: told.was_over && !self.is_back_since(told) && self.latest.episode.ended_at <= Some(told.at),
        }
    }
}

/// The count of a trouble's beginnings, with one that is told now.
fn beginnings_after(earlier: Option<&Told>, now: Timestamp) -> u32 {
    match earlier {
        Some(told) if told.is_firing => told.beginnings,
        Some(told) if now - told.at < HOUR_MS => told.beginnings.saturating_add(1),
        _ => 1,
    }
}
