//! What earlier releases offered, over what has taken its place.
//!
//! A program may call [`Reader`] or implement it, so there is an adapter each way between it and [`crate::Querier`].
#![allow(deprecated)]

mod as_querier;
mod as_reader;
mod finding;
mod labels;
mod reader;

pub(crate) use as_querier::querier_of;
pub(crate) use as_reader::{hints, reader_of};
pub use finding::Finding;
pub use labels::{label_keys, process_texts};
pub use reader::{Focus, Reader, SeriesId};

pub use crate::usage::TopK as Foremost;
