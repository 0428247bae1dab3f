//! What a server needs from the process that runs it.

use std::pin::Pin;
use std::sync::Arc;

use gpulore_query::{Answerer, Call, Error, ErrorKind};

use crate::operation::Controller;

/// What a server serves. Calls block.
pub trait Service: Answerer + Controller {
    /// Whether it is a `serve`, rather than an `mcp` that will leave with its agent.
    fn is_lasting(&self) -> bool;

    /// Why samples are not being stored, if they are not. It must not wait for anything.
    fn not_ready(&self) -> Option<String>;

    /// The text of `/metrics`.
    fn exposition(&self) -> Result<String, Error>;

    /// The text of `/metrics/dcgm`.
    fn dcgm_exposition(&self) -> Result<String, Error> {
        Err(Error::new(ErrorKind::UnknownTool, "this server has no /metrics/dcgm"))
    }

    /// Whether the node is fit for jobs, and the JSON body of `/api/v1/health` that says why.
    fn health(&self, _call: &Call) -> Result<(bool, String), Error> {
        Err(Error::new(ErrorKind::UnknownTool, "this server gives no verdict on a node's health"))
    }
}

type McpResponse = hyper::Response<http_body_util::combinators::BoxBody<hyper::body::Bytes, std::convert::Infallible>>;

/// Answers a request to `/mcp` that has passed the guards. Its extensions must be kept until its work ends.
pub type McpHandler =
    Arc<dyn Fn(hyper::Request<hyper::body::Bytes>) -> Pin<Box<dyn Future<Output = McpResponse> + Send>> + Send + Sync>;
