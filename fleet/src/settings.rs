//! Where the backend is, how to sign in to it, and what to assume of the nodes.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct FleetSettings {
    /// What comes before `/api/v1/query`.
    pub url: String,
    /// A bearer token, on the first line.
    pub token_file: Option<PathBuf>,
    /// `user:password`, on the first line.
    pub basic_auth_file: Option<PathBuf>,
    pub tenant: Option<String>,
    /// The authorities to trust in place of the system's, in PEM.
    pub ca_file: Option<PathBuf>,
    /// For each request.
    pub timeout_ms: i64,
    /// How long a silent GPU counts as current.
    pub stale_after_ms: i64,
    /// The nodes' export step, until they have told their own.
    pub step_ms: i64,
}

/// Whose series are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FleetSchema {
    /// gpulore's if the backend has any, else dcgm-exporter's.
    Auto,
    Gpulore,
    Dcgm,
}

/// A setting that cannot be used. The text names it, and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FleetError(pub(crate) String);
