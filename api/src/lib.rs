//! gpulore's questions over HTTP. TCP and the Unix socket speak the same API, so there is one client for both.

mod admission;
mod client;
mod control;
mod guard;
mod listen;
mod openapi;
mod page;
mod problem;
mod routes;
mod wire;

use std::pin::Pin;
use std::sync::Arc;

pub use client::Client;
pub use control::{Controller, Operation};
use gpulore_query::{Answerer, Call, Error, ErrorKind};
pub use guard::{Guard, Tokens};
pub use listen::{Listening, Tls};
pub use wire::ServerInfo;

/// What a server serves. Calls block.
pub trait Service: Answerer + Controller {
    /// Whether it is a `serve`, rather than an `mcp` that will leave with its agent.
    fn is_lasting(&self) -> bool;

    /// Why samples are not being stored, if they are not. It must not wait for anything.
    fn not_ready(&self) -> Option<String>;

    /// The text of `/metrics`.
    fn exposition(&self) -> Result<String, Error>;

    /// Whether the node is fit for jobs, and the JSON body of `/api/v1/health` that says why.
    fn health(&self, _call: &Call) -> Result<(bool, String), Error> {
        Err(Error::new(ErrorKind::UnknownTool, "this server gives no verdict on a node's health"))
    }
}

type McpResponse = hyper::Response<http_body_util::combinators::BoxBody<hyper::body::Bytes, std::convert::Infallible>>;

/// Answers a request to `/mcp` that has passed the guards.
pub type McpHandler =
    Arc<dyn Fn(hyper::Request<hyper::body::Bytes>) -> Pin<Box<dyn Future<Output = McpResponse> + Send>> + Send + Sync>;

/// The routes over one service, to be offered on any number of listeners.
#[derive(Clone)]
pub struct Server {
    service: Arc<dyn Service>,
    mcp: McpHandler,
    questions: Arc<admission::Queue>,
    operations: Arc<admission::Queue>,
    probes: Arc<admission::Queue>,
}

impl Server {
    pub fn new(service: Arc<dyn Service>, mcp: McpHandler) -> Self {
        // Few at once, so that a crowd of callers costs neither the collector its ticks nor the machine its memory.
        let (questions, operations) = (admission::Queue::new(4, 256), admission::Queue::new(4, 16));
        Self {
            service,
            mcp,
            questions: Arc::new(questions),
            operations: Arc::new(operations),
            probes: Arc::new(admission::Queue::new(2, 64)),
        }
    }
}
