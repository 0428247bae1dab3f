//! Choosing processes by their labels. The filter has a field for each label whose row asks for one.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::labels::process_labels;
use crate::{Label, Process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matching {
    Whole,
    /// Any part of the label, in any letter case.
    Part,
    Prefix,
}

/// One thing that a filter asks for. It holds if any of its [`labels`](Self::labels) matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition<'a> {
    pub label: Label,
    pub matching: Matching,
    pub text: &'a str,
}

macro_rules! define_filter {
    ($($(#[$doc:meta])* $tag:literal $label:ident $field:ident, attribute $attribute:literal
        $(, or $stand_in:ident)? $(, within $scope:ident)? $(, omitted_if $omitted:literal)?
        $(, filter $matching:ident $help:literal)? $(, group $group:ident $(= $number:literal)?)?;)*) => {
        // Its fields are also the arguments of `process-history`.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
        pub struct ProcessFilter {
            /// Only the processes with this PID.
            pub pid: Option<u32>,
            $($(#[doc = $help] pub $field: Option<String>,)?)*
            #[serde(skip)]
            pub mig_uuid: Option<String>,
            /// A condition on any label, also one that has no argument of its own.
            #[serde(skip)]
            pub label: Option<(Label, Matching, String)>,
            /// Unless this is empty, a process must also pass one of these. Only a store is asked in this way.
            #[serde(skip)]
            #[schemars(skip)]
            pub any_of: Vec<ProcessFilter>,
        }

        impl ProcessFilter {
            pub fn conditions(&self) -> impl Iterator<Item = Condition<'_>> {
                let all = [
                    $($((Label::$label, Matching::$matching, &self.$field),)?)*
                    (Label::MigUuid, Matching::Whole, &self.mig_uuid),
                ];
                let given = all.into_iter().filter_map(|(label, matching, text)| Some((label, matching, text.as_ref()?)));
                let other = self.label.iter().map(|(label, matching, text)| (*label, *matching, text));
                given.chain(other).map(|(label, matching, text)| Condition { label, matching, text })
            }
        }
    };
}

process_labels!(define_filter);

impl ProcessFilter {
    pub fn matches(&self, process: &Process) -> bool {
        self.pid.is_none_or(|pid| pid == process.pid)
            && self.conditions().all(|condition| condition.holds(process))
            && (self.any_of.is_empty() || self.any_of.iter().any(|filter| filter.matches(process)))
    }
}

impl Condition<'_> {
    /// Its label, and the one that stands in for that.
    pub fn labels(self) -> impl Iterator<Item = Label> {
        [self.label].into_iter().chain(self.label.stand_in())
    }

    fn holds(self, process: &Process) -> bool {
        self.labels().filter_map(|label| process.get(label)).any(|has| match self.matching {
            Matching::Whole => has == self.text,
            Matching::Prefix => has.starts_with(self.text),
            Matching::Part => has.to_lowercase().contains(&self.text.to_lowercase()),
        })
    }
}
