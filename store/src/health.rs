//! How the store is doing: which writes fail, and what has happened to it.

use gpulore_model::SourceHealth;
use gpulore_model::time::{DAY_MS, format_duration_ms};

use crate::error::{Result, StoreError};
use crate::file::meta::Limits;

/// How long `status` tells of something that happened. Its event stays.
const NOTICE_MS: i64 = DAY_MS;
const MOST_NOTICES: usize = 8;

#[derive(Default)]
pub(crate) struct Condition {
    pub journal: Failure,
    pub sealing: Failure,
    pub expiry: Failure,
    notices: Vec<Notice>,
    /// In how many counts in a row new samples have repeated a stored time.
    pub counts_with_repeats: u32,
    /// Hours of a GPU whose samples the cap has removed before their retention.
    pub evicted_hours: u64,
    /// While days are being converted: how many are done, of how many, counting each GPU's.
    pub migration: Option<(usize, usize)>,
}

struct Notice {
    what: String,
    /// Whether any answer may lack something for it.
    spoils_answers: bool,
    /// The store's age.
    at_ms: i64,
}

/// Why a kind of write is failing, if it is.
#[derive(Default)]
pub(crate) struct Failure(Option<String>);

impl Failure {
    /// Logs a failure when it begins and when it ends, not at each attempt.
    pub fn note(&mut self, outcome: &Result<(), StoreError>) {
        match (outcome, &self.0) {
            (Err(error), None) => tracing::error!("{error}"),
            (Ok(()), Some(_)) => tracing::info!("the store can be written again"),
            _ => {}
        }
        self.0 = outcome.as_ref().err().map(StoreError::to_string);
    }

    pub fn is_failing(&self) -> bool {
        self.0.is_some()
    }
}

impl Condition {
    pub fn add_notice(&mut self, what: String, spoils_answers: bool, at_ms: i64) {
        tracing::warn!("{what}");
        self.notices.retain(|notice| at_ms < notice.at_ms + NOTICE_MS && notice.what != what);
        if self.notices.len() >= MOST_NOTICES {
            self.notices.remove(0);
        }
        self.notices.push(Notice { what, spoils_answers, at_ms });
    }

    fn notices(&self, age_ms: i64) -> impl Iterator<Item = &Notice> {
        self.notices.iter().filter(move |notice| age_ms < notice.at_ms + NOTICE_MS)
    }

    /// What every answer has to say.
    pub fn caveats(&self, age_ms: i64) -> Vec<String> {
        self.notices(age_ms).filter(|notice| notice.spoils_answers).map(|notice| notice.what.clone()).collect()
    }

    pub fn not_ready(&self) -> Option<String> {
        // A small step of the clock shows in one count alone.
        let repeats = (self.counts_with_repeats > 1).then(|| {
            "the clock shows a time that is already recorded, so new samples are dropped; check the clock".into()
        });
        self.journal.0.clone().or_else(|| self.sealing.0.clone()).or(repeats)
    }

    pub fn source(&self, limits: Limits, age_ms: i64) -> SourceHealth {
        let failure = self.not_ready().or_else(|| self.expiry.0.clone());
        let problems: Vec<_> =
            failure.into_iter().chain(self.notices(age_ms).map(|notice| notice.what.clone())).collect();
        if !problems.is_empty() {
            return SourceHealth::new("store", false, problems.join(" "));
        }
        let kept = format!(
            "keeps samples for {} and summaries for {}, within {} MiB{}",
            format_duration_ms(limits.retention_ms),
            format_duration_ms(limits.summary_retention_ms.max(limits.retention_ms)),
            (limits.max_bytes as f64 / f64::from(1 << 20) * 10.0).round() / 10.0,
            if self.evicted_hours > 0 { ", which makes the oldest samples go sooner" } else { "" },
        );
        let converting =
            self.migration.map(|(done, total)| format!("; converting older history, {}% done", done * 100 / total));
        SourceHealth::new("store", true, kept + &converting.unwrap_or_default())
    }
}
