//! Jobs: the processes that belong together, and what can be said of them as a whole.
//!
//! A job is not stored as such. Its processes are, and their labels give each its [`JobKey`](gpulore_model::JobKey);
//! its machine may also have kept accounts and allocations of it. `catalogue` finds those, `loading` gathers them
//! into a `job`, `lookup` finds one by what people have at hand, and `ids` names it.
//! `summary` and `outcome` make its row, and `timeline` and
//! `bottleneck` say where its time went and why.

mod bottleneck;
mod catalogue;
mod chart;
mod findings;
mod ids;
mod job;
mod loading;
mod lookup;
mod neighbours;
mod outcome;
mod sharing;
mod stand_in;
mod summary;
mod timeline;

pub use bottleneck::{Bottleneck, BottleneckKind, Cpu};
pub use chart::Chart;
pub use outcome::Outcome;
pub(crate) use summary::Ending;
pub use summary::JobSummary;
pub use timeline::TimeSpent;

pub(crate) use bottleneck::Evidence;
pub(crate) use catalogue::{Catalogue, Sighting, by_log, in_log};
pub(crate) use findings::of_a_job as findings_of;
pub(crate) use ids::JobIds;
pub(crate) use job::Job;
pub(crate) use loading::SPARE_LOADS;
pub(crate) use lookup::{find, note_last_match};
pub(crate) use neighbours::neighbours;
pub(crate) use outcome::Ends;
pub(crate) use sharing::Sharing;
pub(crate) use summary::Use;
pub(crate) use timeline::Timeline;
