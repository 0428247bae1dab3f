//! Offers a service's routes on TCP and on the Unix socket.

use std::io;
use std::sync::Arc;

use axum::Router;

use crate::guard::Guard;
use crate::listen::{self, Listening, Tls};
use crate::service::{McpHandler, Service};
use crate::state::ServerState;
use crate::{control, routes};

/// The routes over one service, to be offered on any number of listeners, which share its queues.
#[derive(Clone)]
pub struct Server(Arc<ServerState>);

impl Server {
    pub fn new(service: Arc<dyn Service>, mcp: McpHandler) -> Self {
        Self(Arc::new(ServerState::new(service, mcp)))
    }

    /// Serves the read-only routes. Needs a tokio runtime.
    pub fn on_tcp(&self, listener: std::net::TcpListener, guard: Guard, tls: Option<Tls>) -> io::Result<Listening> {
        listen::on_tcp(listener, routes::router(self.0.clone(), guard, Router::new()), tls)
    }

    /// Serves every route to whoever can open the socket, and what changes anything to `owner_uid` and root.
    pub fn on_socket(&self, listener: std::os::unix::net::UnixListener, owner_uid: u32) -> io::Result<Listening> {
        listen::on_socket(listener, routes::router(self.0.clone(), Guard::default(), control::routes()), owner_uid)
    }
}
