//! Tells Alertmanager, Slack, ntfy and webhooks of findings as they begin and end.
//!
//! The store is the queue. Each target has a thread that reads the stored episodes, compares them with a ledger of
//! what that target has been told, and sends the difference. The ledger is kept in the store too, so an outage or a
//! restart delays a message and neither loses nor repeats it.

mod alert;
mod body;
mod finding;
mod ledger;
mod notifier;
mod pace;
mod sender;
mod target;
#[cfg(test)]
mod tests;
mod transport;
mod wording;

pub use notifier::{Notifier, Settings, Sources, send_test};
pub use target::{Target, TargetFile, parse_public_url};
pub use url::Url;
