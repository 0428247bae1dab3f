//! Which labels a digest's contained processes have, so that a search for one job passes over the other periods.
//!
//! It holds hashes alone. A chance match costs a read and changes no answer.

use gpulore_model::{Condition, Label, Matching, Process, ProcessFilter};
use serde::{Deserialize, Serialize};

/// A container is asked for by the start of its id.
const CONTAINER_CHARS: usize = 4;

/// In order.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LabelIndex(Vec<[u8; 4]>);

/// The part of a label that is indexed, if `text` has all of that part.
fn indexed(label: Label, text: &str) -> Option<&str> {
    match label {
        Label::ContainerId => text.get(..CONTAINER_CHARS),
        Label::Launcher => text.split_once('@').map(|(pid, _)| pid),
        _ => Some(text),
    }
}

fn hash(label: Label, text: &str) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(label.tag().into());
    hasher.update(text.as_bytes());
    hasher.finalize().to_be_bytes()
}

impl LabelIndex {
    pub fn add(&mut self, process: &Process) {
        self.0.extend(process.labels().filter_map(|(label, text)| Some(hash(label, indexed(label, text)?))));
    }

    pub fn finish(mut self) -> Self {
        self.0.sort_unstable();
        self.0.dedup();
        self
    }

    pub fn can_judge(filter: &ProcessFilter) -> bool {
        filter.conditions().any(is_indexed)
    }

    /// Whether none of its processes can pass.
    pub fn rules_out(&self, filter: &ProcessFilter) -> bool {
        let has =
            |label, text| indexed(label, text).is_none_or(|text| self.0.binary_search(&hash(label, text)).is_ok());
        let conditions = filter.conditions().filter(|condition| is_indexed(*condition));
        conditions.into_iter().any(|condition| !condition.labels().any(|label| has(label, condition.text)))
    }
}

fn is_indexed(condition: Condition) -> bool {
    match condition.matching {
        Matching::Whole => true,
        Matching::Prefix => matches!(condition.label, Label::ContainerId | Label::Launcher),
        Matching::Part => false,
    }
}
