//! A stored episode together with its GPU, and the labels that name both to a receiver.

use std::collections::BTreeMap;

use gpulore_model::text::inert;
use gpulore_model::{
    Deadline, Episode, Gpu, Hints, History, Label, ProcessKind, ReadError, Timestamp, Window, exported,
};

pub type Labels = BTreeMap<String, String>;

const OWNER: [(&str, Label); 5] = [
    ("user", Label::User),
    ("script", Label::Script),
    ("slurm_job", Label::SlurmJob),
    ("pod", Label::Pod),
    ("namespace", Label::Namespace),
];
const JOB_ID: &str = "job_id";

#[derive(Clone, Debug)]
pub struct Finding {
    pub episode: Episode,
    /// `None` for a trouble of the whole machine.
    pub gpu: Option<Gpu>,
}

impl Finding {
    /// This machine's that go on, or that ended after `horizon`. Those of imported logs are nobody's news.
    pub fn read_all(history: &dyn History, horizon: Timestamp) -> Result<Vec<Self>, ReadError> {
        let reader = history.querier(&Hints::new(None, Some(horizon)), &Deadline::NEVER)?;
        let mut gpus = reader.gpus()?;
        gpus.retain(|gpu| !gpu.imported && !gpu.is_mig());
        let ids: Vec<_> = gpus.iter().map(|gpu| gpu.id).collect();
        let episodes = reader.episodes(&ids, Window::new(horizon, Timestamp::MAX))?;
        let place = |episode: Episode| {
            let gpu = gpus.iter().find(|gpu| Some(gpu.id) == episode.gpu).cloned();
            Self { episode, gpu }
        };
        Ok(episodes.into_iter().map(place).collect())
    }

    pub fn uuid(&self) -> Option<&str> {
        self.gpu.as_ref()?.info.uuid.as_deref()
    }

    /// The index that it had last, since a missing GPU is still known to people by that.
    pub fn gpu_index(&self) -> Option<u32> {
        self.gpu.as_ref()?.info.index
    }

    /// The same for the repeats of one trouble. A program that is started again and again is one trouble.
    pub fn trouble(&self) -> String {
        let Episode { kind, variant, process, hardware, tells_of_processes, .. } = &self.episode;
        let mut parts = vec![self.uuid(), Some(kind.word()), (!tells_of_processes).then_some(variant.as_str())];
        if let Some(process) = process.as_ref().filter(|_| !hardware) {
            parts.extend([Label::User, Label::Namespace, Label::Name, Label::Script].map(|label| process.get(label)));
            // An allocation has no program, so only its job tells it from another.
            if process.kind == ProcessKind::Allocation {
                parts.extend([Label::SlurmJob, Label::Pod].map(|label| process.get(label)));
            }
        }
        let text: Vec<&str> = parts.into_iter().map(Option::unwrap_or_default).collect();
        format!("{:08x}", crc32fast::hash(text.join("\n").as_bytes()))
    }

    /// What is not known is left out, as Prometheus does.
    pub fn labels(&self) -> Labels {
        let episode = &self.episode;
        let process = episode.process.as_deref();
        let capitalized =
            |word: &str| word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect();
        let name: Vec<String> = episode.kind.word().split('_').map(capitalized).collect();
        let own = [
            ("alertname", Some(format!("Gpulore{}", name.concat()))),
            ("kind", Some(episode.kind.word().into())),
            ("severity", Some(exported::word(episode.severity))),
            ("gpu_index", self.gpu_index().map(|index| index.to_string())),
            ("uuid", self.uuid().map(Into::into)),
            ("xid", episode.number(exported::key::XID).map(|xid| xid.to_string())),
            (JOB_ID, process.map(|process| process.job_id())),
        ];
        let owner = OWNER.map(|(name, label)| (name, process.and_then(|process| process.get(label)).map(Into::into)));
        own.into_iter().chain(owner).filter_map(|(name, value)| Some((name.into(), inert(&value?)))).collect()
    }
}

pub fn names_the_owner(label: &str) -> bool {
    label == JOB_ID || OWNER.iter().any(|&(name, _)| name == label)
}
