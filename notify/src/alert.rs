//! One trouble's beginning or end, as a target is to hear of it.

use gpulore_model::{Severity, Timestamp};
use url::Url;

use crate::finding::{Finding, Labels};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Firing,
    Resolved,
}

#[derive(Clone, Debug)]
pub struct Alert {
    pub trouble: String,
    pub status: Status,
    /// As they were when it began, since a receiver knows an alert by them.
    pub labels: Labels,
    /// The labels under which it fired until it grew worse.
    pub superseded: Option<Labels>,
    pub severity: Severity,
    pub since: Timestamp,
    pub latest: Finding,
    /// How many episodes it stands for.
    pub times: usize,
    /// It has come back so often that its end will be told late.
    pub is_flapping: bool,
    /// It was already over when its beginning was told, so people have heard all of it.
    pub was_told_whole: bool,
}

/// The machine that the alerts are about.
#[derive(Clone, Debug)]
pub struct Origin {
    pub host: String,
    pub public_url: Option<Url>,
    pub realness: Realness,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Realness {
    Observed,
    Simulated,
    Test,
}

impl Alert {
    /// The page, with the finding open and who ran as it began.
    pub fn link(&self, origin: &Origin) -> Option<String> {
        let mut url = origin.public_url.clone()?;
        let episode = &self.latest.episode;
        let mut state = url::form_urlencoded::Serializer::new(String::new());
        state.append_pair("host", &origin.host);
        state.extend_pairs(self.latest.uuid().map(|uuid| ("uuid", uuid)));
        state.append_pair("finding", episode.kind.word());
        state.append_pair("at", &episode.since.to_string());
        url.set_fragment((origin.realness != Realness::Test).then(|| state.finish()).as_deref());
        Some(url.into())
    }
}
