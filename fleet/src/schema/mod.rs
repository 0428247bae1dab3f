//! One module for each exporter whose series can be read. Each has a reader that implements the model's
//! [`Querier`](gpulore_model::Querier) on top of the transport and the cache.

pub mod gpulore;
