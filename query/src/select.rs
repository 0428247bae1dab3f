//! Which GPUs a question is about.

use gpulore_model::text::{inert, quoted};
use gpulore_model::{Gpu, Hints, Metric, PresentQuery, Timestamp};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::context::Context;
use crate::{Error, ErrorKind};

#[derive(Debug, Default, Deserialize, JsonSchema)]
pub(crate) struct Which {
    /// One GPU; omit for all.
    ///
    /// Physical GPUs are numbered from 0, as in nvidia-smi.
    pub index: Option<u32>,
    /// Several GPUs.
    ///
    /// Such as 0,1 or 0-3.
    pub indices: Option<Vec<u32>>,
    /// One GPU or MIG instance.
    pub uuid: Option<String>,
    /// A fleet's machine, or a log.
    pub host: Option<String>,
}

impl Which {
    pub fn names_one(&self) -> bool {
        self.index.is_some() || self.indices.is_some() || self.uuid.is_some()
    }

    pub fn hints(&self, since: Option<Timestamp>) -> Hints {
        Hints::new(self.host.clone(), since)
    }

    /// The present of these GPUs: their statuses and `metrics`, without their process lists.
    pub fn present(&self, metrics: &'static [Metric]) -> PresentQuery {
        PresentQuery { index: self.index, uuid: self.uuid.clone(), metrics, with_processes: false }
    }

    fn matches(&self, gpu: &Gpu) -> bool {
        self.host.as_ref().is_none_or(|host| *host == gpu.host)
            && self.index.is_none_or(|index| gpu.index() == Some(index))
            && self.indices.as_ref().is_none_or(|indices| gpu.index().is_some_and(|index| indices.contains(&index)))
            && self.uuid.as_ref().map_or(!gpu.is_mig(), |uuid| gpu.has_uuid(uuid))
    }

    /// The physical GPUs that match, or the MIG instance that `uuid` names, in the order of an answer's rows.
    /// One that is not `expected` at the time asked is chosen only where it is named and no other fits.
    pub fn choose(&self, known: &[Gpu], expected: impl Fn(&Gpu) -> bool) -> Result<Vec<Gpu>, Error> {
        let mut chosen: Vec<Gpu> = known.iter().filter(|gpu| self.matches(gpu)).cloned().collect();
        let is_named = self.names_one() || self.host.is_some();
        let is_absent = |index: &u32| chosen.iter().all(|gpu| gpu.index() != Some(*index));
        if (is_named && chosen.is_empty()) || self.indices.iter().flatten().any(is_absent) {
            return Err(self.unknown(known));
        }
        let in_named_log = |gpu: &Gpu| self.host.is_some() && gpu.imported;
        if !is_named || chosen.iter().any(&expected) {
            chosen.retain(|gpu| expected(gpu) || in_named_log(gpu));
        }
        chosen.sort_by(|a, b| row_order(a).cmp(&row_order(b)));
        Ok(chosen)
    }

    /// A client that fills in every argument sends `index: 0`, and must learn that there is more.
    pub fn note_narrowing(&self, context: &Context, chosen: &[Gpu], known: &[Gpu]) {
        let beside = |gpu: &&Gpu| !gpu.is_mig() && !gpu.retired && chosen.iter().any(|chosen| chosen.host == gpu.host);
        if self.names_one()
            && let total = known.iter().filter(beside).count()
            && chosen.len() < total
        {
            context
                .note(format!("This is {} of {total} GPUs; leave out index and uuid to ask about all.", chosen.len()));
        }
    }

    fn unknown(&self, known: &[Gpu]) -> Error {
        let asked = [
            self.index.map(|index| format!("index {index}")),
            self.indices.as_ref().map(|indices| format!("each of the indices {indices:?}")),
            self.uuid.as_deref().map(|uuid| format!("uuid {}", quoted(uuid))),
            self.host.as_deref().map(|host| format!("host {}", quoted(host))),
        ];
        let asked = asked.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let mut known: Vec<&Gpu> = known.iter().collect();
        known.sort_by_key(|gpu| (Some(&gpu.host) != self.host.as_ref(), row_order(gpu)));
        let there_are =
            if known.is_empty() { "none is known".into() } else { format!("there are: {}", listed(&known)) };
        Error::new(ErrorKind::UnknownGpu, format!("no GPU has {asked}; {there_are}"))
    }
}

/// By host and index, with missing GPUs last.
pub(crate) fn row_order(gpu: &Gpu) -> impl Ord + '_ {
    (&gpu.host, gpu.index().is_none(), gpu.info.index, gpu.is_mig())
}

/// GPUs with all that selects them, for an error.
pub(crate) fn listed(gpus: &[&Gpu]) -> String {
    some_of(gpus, 16, |gpu| {
        let index = gpu.index().filter(|_| !gpu.is_mig()).map(|index| format!("index {index}"));
        let parts = [index, gpu.info.uuid.clone(), Some(format!("on {}", gpu.host))];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    })
}

/// `GPU 1, GPU 4 of lab`, for a note. The host is said where it is not plain.
pub(crate) fn named(gpus: &[&Gpu], among: &[Gpu]) -> String {
    let several_hosts = among.windows(2).any(|pair| pair[0].host != pair[1].host);
    some_of(gpus, 8, |gpu| if several_hosts { format!("{} of {}", gpu.label(), gpu.host) } else { gpu.label() })
}

fn some_of(gpus: &[&Gpu], most: usize, describe: impl Fn(&Gpu) -> String) -> String {
    let shown = inert(&gpus.iter().take(most).map(|gpu| describe(gpu)).collect::<Vec<_>>().join(", "));
    if gpus.len() > most { format!("{shown} and {} more", gpus.len() - most) } else { shown }
}

/// The physical GPU of a MIG instance, or the GPU itself.
pub(crate) fn physical<'a>(gpu: &'a Gpu, known: &'a [Gpu]) -> &'a Gpu {
    if gpu.is_mig() { known.iter().find(|parent| gpu.is_instance_of(parent)).unwrap_or(gpu) } else { gpu }
}
