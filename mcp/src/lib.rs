//! gpulore's questions as MCP tools, over stdio and streamable HTTP.
//!
//! `tools` turns the registry into tools, `prompts` leads through them, and rmcp speaks the protocol. `stdio` and `http` are the two transports.

mod http;
mod message;
mod prompts;
mod stdio;
mod tools;

pub use http::HttpEndpoint;
pub use stdio::{serve_stdin, serve_stdio};
