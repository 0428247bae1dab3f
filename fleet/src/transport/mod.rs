//! Talking to a Prometheus-compatible backend.
//!
//! `promql` writes queries, `api` packs one question's queries into few requests, `backend` sends each over HTTP, and
//! `response` reads what comes back.

mod api;
mod backend;
mod promql;
mod response;

pub use api::{Api, LONGEST_RANGE_MS, pieces, seconds};
pub use backend::Backend;
pub use promql::{Fold, Matchers, NAME, Selector, labels, subquery};
pub use response::{Labels, Row, time_of};
