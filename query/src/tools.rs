//! The set of questions that `--tools` offers.

use std::fmt;
use std::str::FromStr;

use gpulore_model::text::quoted;

use crate::questions::{COUNT, Entry, registry};

/// A set of questions. By default, all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tools([bool; COUNT]);

impl Default for Tools {
    fn default() -> Self {
        Self([true; COUNT])
    }
}

impl Tools {
    pub fn iter(self) -> impl Iterator<Item = &'static Entry> {
        registry().iter().zip(self.0).filter_map(|(entry, is_offered)| is_offered.then_some(entry))
    }

    pub fn contains(self, question: &Entry) -> bool {
        self.iter().any(|entry| entry.tool == question.tool)
    }

    pub fn filtered(self, keep: impl Fn(&Entry) -> bool) -> Self {
        Self(std::array::from_fn(|place| self.0[place] && keep(&registry()[place])))
    }
}

impl FromStr for Tools {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = Self::default();
        let find = |name| Entry::find(name).ok_or_else(|| format!("{} is no tool; there are: {all}", quoted(name)));
        let names = text.split([',', ' ']).filter(|name| !name.is_empty());
        let wanted = names.map(find).collect::<Result<Vec<_>, _>>()?;
        if wanted.is_empty() {
            return Err(format!("no tool is named; there are: {all}"));
        }
        Ok(all.filtered(|entry| wanted.iter().any(|wanted| wanted.tool == entry.tool)))
    }
}

impl fmt::Display for Tools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(|entry| entry.tool).collect::<Vec<_>>().join(", "))
    }
}
