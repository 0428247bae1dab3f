//! The middle layer. A segment is one GPU's hour. It is a buffer in the head while it is open, and is then sealed into
//! chunks, summaries and a ledger in the main file. Here segments are written, read, expired and salvaged.

pub(crate) mod accounts;
pub(crate) mod cache;
pub(crate) mod charges;
pub(crate) mod copy;
pub(crate) mod digests;
pub(crate) mod encoding;
pub(crate) mod events;
pub(crate) mod expiry;
pub(crate) mod findings;
pub(crate) mod head;
pub(crate) mod inventory;
pub(crate) mod journal;
pub(crate) mod label_index;
pub(crate) mod ledgers;
pub(crate) mod lines;
pub(crate) mod losses;
pub(crate) mod period;
pub(crate) mod raw;
pub(crate) mod reader;
pub(crate) mod rebuild;
pub(crate) mod salvage;
pub(crate) mod schedule;
pub(crate) mod schema;
pub(crate) mod seal;
pub(crate) mod spool;
pub(crate) mod standing;
mod waste;
