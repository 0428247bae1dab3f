//! Which series there are, and their points. A push and a scrape build theirs from the same parts.

mod device;
mod events;
mod findings;
mod gpus;
mod host;
mod jobs;
mod point;
mod processes;

pub use device::{Device, devices};
pub use events::{EventLog, XidTally};
pub use findings::Findings;
pub use gpus::{Presence, add_presence, add_stored_gpus, add_value, expired_ms, first_sampled};
pub use host::{add_latest_host, add_stored_host};
pub use jobs::add_stored_jobs;
pub use point::{Attributes, Point, Points, Value};
pub use processes::{ProcessStep, add_processes, add_stored_processes};
