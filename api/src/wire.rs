//! How a call travels between gpulore's own client and its server.

use std::time::Duration;

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use gpulore_model::text::inert;
use gpulore_model::{Access, Deadline};
use gpulore_query::{Arguments, Call, Error, Tools, Transport};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::connections::Connection;

/// How long a client may take over a request's head, and again over its body. An idle connection is closed after it.
pub(crate) const SLOW_CLIENT: Duration = Duration::from_secs(10);
pub(crate) const SERVER_PATH: &str = "/api/v1/server";
pub(crate) const HEALTH_PATH: &str = "/api/v1/health";
/// The trailer that says why an operation failed after its reply had begun.
pub(crate) const FAILURE: &str = "gpulore-failure";

const TRANSPORT: &str = "gpulore-transport";
const GPUS: &str = "gpulore-gpus";
const NO_PROCESSES: &str = "gpulore-no-processes";
const LOCAL_ZONE: &str = "gpulore-local-zone";
const CALENDAR: &str = "gpulore-calendar";

/// What a server says of itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct ServerInfo {
    version: String,
    /// Whether it is a `serve`.
    pub lasting: bool,
    tools: Vec<String>,
}

impl ServerInfo {
    pub(crate) fn new(lasting: bool, tools: Tools) -> Self {
        let tools = tools.iter().map(|question| question.tool.into()).collect();
        Self { version: env!("CARGO_PKG_VERSION").into(), lasting, tools }
    }

    /// Those of its tools that this version knows.
    pub fn tools(&self) -> Tools {
        Tools::default().filtered(|question| self.tools.iter().any(|tool| tool == question.tool))
    }
}

/// All of a call but its arguments.
pub(crate) fn headers_of(call: &Call) -> Result<HeaderMap, Error> {
    let fields = [
        (TRANSPORT, Some(call.transport.name().to_owned())),
        (GPUS, call.access.gpus.as_ref().map(ToString::to_string)),
        (NO_PROCESSES, call.access.hide_processes.then(|| "true".into())),
        (LOCAL_ZONE, call.local_zone.as_ref().map(|zone| zone.escape_default().to_string())),
        (CALENDAR, call.calendar.as_ref().map(ToString::to_string)),
    ];
    let mut headers = HeaderMap::new();
    for (name, value) in fields.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        headers.insert(name, HeaderValue::try_from(value).map_err(Error::bad_argument)?);
    }
    Ok(headers)
}

/// A call's arguments, for a request that has no body to carry them.
pub(crate) fn query_of(call: &Call) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let given = call.arguments.iter().filter(|(_, value)| !value.is_null());
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(given.map(|(name, value)| (name, text(value))))
        .finish()
}

/// The call that a request makes, with the arguments of its address and of `body`.
pub(crate) fn call_of(request: &Parts, body: &[u8], deadline: Deadline) -> Result<Call, Error> {
    let header = |name| request.headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let mut arguments = Arguments::new();
    for (name, value) in form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()) {
        match arguments.entry(name).or_insert(Value::Null) {
            absent @ Value::Null => *absent = value.into(),
            Value::Array(values) => values.push(value.into()),
            first => *first = Value::Array(vec![first.take(), value.into()]),
        }
    }
    if !body.trim_ascii().is_empty() {
        let posted = serde_json::from_slice::<Arguments>(body);
        arguments
            .extend(posted.map_err(|error| Error::bad_argument(format!("the body is not a JSON object: {error}")))?);
    }
    let mut call =
        Call::new(arguments, header(TRANSPORT).and_then(|name| Transport::from_name(&name)).unwrap_or(Transport::Http));
    let gpus = header(GPUS).map(|gpus| gpus.parse()).transpose().map_err(Error::bad_argument)?;
    call.access = Access { gpus, hide_processes: header(NO_PROCESSES).is_some() };
    call.local_zone = header(LOCAL_ZONE).map(Into::into);
    call.calendar = header(CALENDAR).map(|text| text.parse()).transpose().map_err(Error::bad_argument)?;
    let connection = request.extensions.get::<Connection>();
    call.uid = connection.and_then(|connection| connection.peer.uid());
    call.pid = connection.and_then(|connection| connection.pid);
    call.deadline = deadline;
    Ok(call)
}

pub(crate) fn trailers_of(failure: &Error) -> HeaderMap {
    // A client takes 16 KiB of trailers.
    let bytes = &failure.message.as_bytes()[..failure.message.floor_char_boundary(4096)];
    let text: String = form_urlencoded::byte_serialize(bytes).collect();
    let value = HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static("failed"));
    HeaderMap::from_iter([(HeaderName::from_static(FAILURE), value)])
}

pub(crate) fn failure_in(trailers: &HeaderMap) -> Option<Error> {
    let text: String = form_urlencoded::parse(trailers.get(FAILURE)?.as_bytes()).map(|(text, _)| text).collect();
    Some(Error::failed(inert(&text)))
}
