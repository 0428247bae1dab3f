//! Is anything wrong?
//!
//! `gather` reads what is known of each GPU into a `Case`, and each of the `rules` judges that and gives episodes.
//! `examine` reads as far back as it takes to see each episode begin, and `merge` joins the result with the stored
//! episodes, whose ids and starts stand. In a recorder the `evaluator` does this again and again, and stores what
//! changed. `fitness` makes a yes or a no of it, for a scheduler.

mod allocated;
mod burst;
mod case;
mod evaluator;
mod examine;
mod fitness;
mod gather;
mod inquiry;
mod machine;
mod merge;
mod restart;
mod rule;
mod rules;
mod slowdown;
mod survey;
mod suspects;
mod timeline;
mod words;

pub use evaluator::Evaluator;
pub(crate) use examine::{Report, examine, examine_hardware};
pub use fitness::{Fitness, Requirements};
pub(crate) use inquiry::{Inquiry, Present};
pub use machine::Machine;
pub(crate) use rules::NAMELESS_INDEX;
pub(crate) use suspects::why_incomplete;
pub(crate) use words::owner;
