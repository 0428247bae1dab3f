//! MCP over streamable HTTP, without sessions, so that a restart or a second replica loses no client.

use std::convert::Infallible;
use std::sync::Arc;

use gpulore_query::{Answerer, Transport};
use http::header::{ACCEPT, HeaderValue};
use http::{Request, Response};
use http_body_util::Full;
use http_body_util::combinators::BoxBody;
use hyper::body::Bytes;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};

use crate::tools::ToolServer;

/// Checks neither `Host`, `Origin` nor tokens: the server that mounts it does that for all its routes.
#[derive(Clone)]
pub struct HttpEndpoint(StreamableHttpService<ToolServer, NeverSessionManager>);

impl HttpEndpoint {
    pub fn new(answerer: Arc<dyn Answerer>) -> Self {
        // The server that mounts it limits how many calls run.
        let server = ToolServer::new(answerer, Transport::McpHttp, tokio::sync::Semaphore::MAX_PERMITS);
        let config = StreamableHttpServerConfig::default()
            .with_legacy_session_mode(false)
            .with_json_response(true)
            .disable_allowed_hosts()
            .disable_allowed_origins();
        Self(StreamableHttpService::new(move || Ok(server.clone()), Arc::default(), config))
    }

    pub async fn handle(&self, mut request: Request<Bytes>) -> Response<BoxBody<Bytes, Infallible>> {
        // The reply is plain JSON, which every client reads, whatever it says that it accepts.
        request.headers_mut().insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        request.headers_mut().remove("mcp-session-id");
        self.0.handle(request.map(Full::new)).await
    }
}
