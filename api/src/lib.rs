//! gpulore's questions over HTTP. TCP and the Unix socket speak the same API, so there is one client for both.
//!
//! A request passes through `listen` (its connection, which `connections` keeps count of), `guard` (who may call),
//! `body` (how much it may send) and `queue` (when it runs). `routes` and `control` then hand it to the [`Service`].
//! No caller can fill any of these for the others: docs/reference/limits.md lists each limit.

mod body;
mod client;
mod connections;
mod control;
mod extent;
mod format;
mod guard;
mod listen;
mod openapi;
mod operation;
mod page;
mod peer;
mod problem;
mod queue;
mod routes;
mod server;
mod service;
mod state;
mod wire;

pub use client::Client;
pub use guard::{Guard, Tokens};
pub use listen::{Listening, Tls};
pub use operation::{Controller, Operation};
pub use peer::suspended;
pub use server::Server;
pub use service::{McpHandler, Service};
pub use wire::ServerInfo;
