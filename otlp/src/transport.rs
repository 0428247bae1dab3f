//! One OTLP request over HTTP or gRPC, and what its answer means.

use std::io::Write;
use std::time::{Duration, SystemTime};

use flate2::{Compression, write::GzEncoder};
use gpulore_model::text::{inert, root_cause};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceResponse, metrics_service_client::MetricsServiceClient,
};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use prost::Message;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use tonic::Code;
use tonic::codec::CompressionEncoding;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::config::{ConfigError, Target};
use crate::wire::{Payload, RetryInfo, RpcStatus};

const USER_AGENT: &str = concat!("gpulore/", env!("CARGO_PKG_VERSION"));
/// What is read of an answer. An acknowledgement is a few bytes.
const MAX_ANSWER_BYTES: usize = 64 << 10;
const MAX_REASON_CHARS: usize = 300;

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Never sent again, even if some points were `rejected`.
    Accepted {
        rejected: u64,
        why: String,
    },
    /// The points are not at fault: an outage, a rate limit, credentials, or an answer from something else.
    Retry {
        after: Option<Duration>,
        why: String,
    },
    Refused(Refusal),
}

/// The points may be at fault.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub why: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    TooLarge,
    Invalid,
    /// Usually an outage, but some versions of Prometheus answer so to a point that is too old.
    ServerError,
}

enum Client {
    Http(reqwest::Client),
    /// The channel is made inside the runtime, on first use.
    Grpc(Box<Endpoint>, Option<Channel>),
}

pub struct Transport {
    target: Target,
    client: Client,
}

impl Transport {
    pub fn new(target: Target) -> Result<Self, ConfigError> {
        let client = if target.grpc { grpc_client(&target) } else { http_client(&target) };
        let client = client.map_err(|error| {
            let address = target.address();
            let cause = root_cause(&*error);
            ConfigError(format!("cannot export to {address}: {cause}; check the OTEL_EXPORTER_OTLP_* certificates"))
        })?;
        Ok(Self { target, client })
    }

    pub async fn send(&mut self, payload: Payload) -> Outcome {
        let Self { target, client } = self;
        let attempt = async {
            match &mut *client {
                Client::Http(client) => post(client, target, payload).await,
                Client::Grpc(endpoint, channel) => {
                    call(channel.get_or_insert_with(|| endpoint.connect_lazy()).clone(), target, payload).await
                }
            }
        };
        let outcome = (tokio::time::timeout(target.timeout, attempt).await)
            .unwrap_or_else(|_| Outcome::Retry { after: None, why: format!("no answer within {:?}", target.timeout) });
        // An HTTP/2 connection outlives a request that hung on it.
        if let (Outcome::Retry { .. }, Client::Grpc(_, channel)) = (&outcome, client) {
            *channel = None;
        }
        outcome
    }
}

/// A runtime for one transport, which runs only on the thread that waits for it.
pub fn runtime() -> Result<tokio::runtime::Runtime, ConfigError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| ConfigError(format!("cannot start the OTLP export: {error}")))
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

fn http_client(target: &Target) -> Result<Client, Failure> {
    // HTTP/1.1 closes the connection of a request that is given up.
    let mut builder = (reqwest::Client::builder().http1_only().user_agent(USER_AGENT))
        .default_headers(target.headers.clone())
        .redirect(reqwest::redirect::Policy::none());
    if let Some(pem) = &target.authority {
        builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem)?);
    } else if target.url.scheme() == "http" {
        // A minimal image has no roots to load.
        builder = builder.tls_certs_only([]);
    }
    if let Some((certificate, key)) = &target.identity {
        builder = builder.identity(reqwest::Identity::from_pem(&[certificate, &b"\n"[..], key].concat())?);
    }
    Ok(Client::Http(builder.build()?))
}

fn grpc_client(target: &Target) -> Result<Client, Failure> {
    let mut endpoint = Endpoint::from_shared(target.url.origin().ascii_serialization())?.user_agent(USER_AGENT)?;
    if target.url.scheme() == "https" {
        let mut tls = match &target.authority {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &target.identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        endpoint = endpoint.tls_config(tls)?;
    }
    Ok(Client::Grpc(Box::new(endpoint), None))
}

async fn post(client: &reqwest::Client, target: &Target, payload: Payload) -> Outcome {
    let mut request = client.post(target.url.clone()).header(CONTENT_TYPE, "application/x-protobuf");
    let mut body = payload.encode();
    if let Some(Ok(packed)) = target.gzip.then(|| gzip(&body)) {
        (request, body) = (request.header(CONTENT_ENCODING, "gzip"), packed);
    }
    let mut response = match request.body(body).send().await {
        Ok(response) => response,
        Err(error) => return Outcome::Retry { after: None, why: root_cause(&error.without_url()) },
    };
    let mut answer = Vec::new();
    while answer.len() < MAX_ANSWER_BYTES {
        match response.chunk().await {
            Ok(Some(chunk)) => answer.extend(chunk),
            Ok(None) => break,
            Err(error) => return Outcome::Retry { after: None, why: root_cause(&error.without_url()) },
        }
    }
    let status = response.status();
    if status.is_success() {
        let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        return acknowledgement(media_type, &answer).map(accepted).unwrap_or_else(|| {
            let what = format!("HTTP {status}, but not as an OTLP backend answers (a proxy's sign-in page?)");
            Outcome::Retry { after: None, why: reason(&what, media_type) }
        });
    }
    let said = RpcStatus::decode(&*answer).map_or_else(|_| String::from_utf8_lossy(&answer).into(), |rpc| rpc.message);
    let why = reason(&format!("HTTP {status}"), &said);
    let after = retry_after(&response);
    let kind = match status.as_u16() {
        413 => RefusalKind::TooLarge,
        400 | 409 | 422 if after.is_none() => RefusalKind::Invalid,
        500 if after.is_none() => RefusalKind::ServerError,
        _ => return Outcome::Retry { after, why },
    };
    Outcome::Refused(Refusal { kind, why })
}

/// What the body of a successful reply says, if it comes from a backend. Some answer in JSON, or with a bare OK.
fn acknowledgement(media_type: &str, body: &[u8]) -> Option<ExportMetricsPartialSuccess> {
    if [&b""[..], b"ok", b"\"ok\""].iter().any(|word| body.trim_ascii().eq_ignore_ascii_case(word)) {
        return Some(ExportMetricsPartialSuccess::default());
    }
    if let Ok(serde_json::Value::Object(fields)) = serde_json::from_slice(body) {
        let is_partial_success = |name: &String| name == "partialSuccess" || name == "partial_success";
        let partial = fields.values().next().cloned().unwrap_or_default();
        let field = |names: [&str; 2]| names.into_iter().find_map(|name| partial.get(name));
        let rejected = field(["rejectedDataPoints", "rejected_data_points"]);
        let message = field(["errorMessage", "error_message"]).and_then(|message| message.as_str());
        return fields.keys().all(is_partial_success).then(|| ExportMetricsPartialSuccess {
            rejected_data_points: rejected
                .and_then(|count| count.as_i64().or_else(|| count.as_str()?.parse().ok()))
                .unwrap_or(0),
            error_message: message.unwrap_or_default().into(),
        });
    }
    // Text can pass for protobuf, whose decoder skips fields that it does not know.
    let response = ExportMetricsServiceResponse::decode(body).ok().filter(|_| !media_type.starts_with("text/"))?;
    response.partial_success.or_else(|| media_type.contains("protobuf").then(Default::default))
}

fn gzip(body: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(body)?;
    encoder.finish()
}

fn retry_after(response: &reqwest::Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().map(Duration::from_secs).ok().or_else(until)
}

async fn call(channel: Channel, target: &Target, payload: Payload) -> Outcome {
    macro_rules! export {
        ($client:ident, $message:expr) => {{
            let mut client = $client::new(channel).accept_compressed(CompressionEncoding::Gzip);
            if target.gzip {
                client = client.send_compressed(CompressionEncoding::Gzip);
            }
            let metadata = tonic::metadata::MetadataMap::from_headers(target.headers.clone());
            client.export(tonic::Request::from_parts(metadata, Default::default(), $message)).await
        }};
    }
    let answer = match payload {
        Payload::Metrics(metrics) => export!(MetricsServiceClient, metrics).map(tonic::Response::into_inner),
        Payload::Traces(traces) => export!(TraceServiceClient, traces).map(|_| Default::default()),
    };
    answer.map_or_else(|status| refused(&status), |response| accepted(response.partial_success.unwrap_or_default()))
}

fn refused(status: &tonic::Status) -> Outcome {
    let broken = std::error::Error::source(status);
    let why = broken.map_or_else(|| reason(&format!("gRPC {:?}", status.code()), status.message()), root_cause);
    let after = RetryInfo::delay_in(status.details());
    let too_large = ["larger than", "too large"].iter().any(|words| status.message().contains(words));
    let kind = match status.code() {
        _ if broken.is_some() || after.is_some() => return Outcome::Retry { after, why },
        Code::ResourceExhausted | Code::OutOfRange if too_large => RefusalKind::TooLarge,
        Code::InvalidArgument | Code::AlreadyExists => RefusalKind::Invalid,
        Code::Internal | Code::Unknown => RefusalKind::ServerError,
        _ => return Outcome::Retry { after, why },
    };
    Outcome::Refused(Refusal { kind, why })
}

fn accepted(partial: ExportMetricsPartialSuccess) -> Outcome {
    let rejected = partial.rejected_data_points.try_into().unwrap_or(0);
    Outcome::Accepted { rejected, why: reason("partial success", &partial.error_message) }
}

/// `what` happened, with the start of what the backend `said`.
fn reason(what: &str, said: &str) -> String {
    let said: String = said.trim().chars().take(MAX_REASON_CHARS).collect();
    if said.is_empty() { what.into() } else { format!("{what}: {}", inert(&said)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_backends_answer_is_an_acknowledgement() {
        let rejected = |media_type, body: &[u8]| acknowledgement(media_type, body).map(|it| it.rejected_data_points);
        assert_eq!(rejected("text/html", b""), Some(0));
        assert_eq!(rejected("application/json", b"\"OK\""), Some(0));
        assert_eq!(rejected("application/json", b"{}"), Some(0));
        assert_eq!(rejected("application/json", br#"{"partialSuccess": {"rejectedDataPoints": "3"}}"#), Some(3));
        assert_eq!(rejected("application/x-protobuf", b"\x0a\x00"), Some(0));
        assert_eq!(rejected("", b"\x0a\x02\x08\x07"), Some(7));

        assert_eq!(rejected("application/json", br#"{"error": "login_required"}"#), None);
        for media_type in ["text/html", "", "application/x-protobuf"] {
            assert_eq!(rejected(media_type, b"<!doctype html><title>Sign in</title>"), None);
        }
        // A varint in field 13, to a protobuf decoder.
        assert_eq!([rejected("text/plain", b"hi"), rejected("", b"hi")], [None, None]);
    }
}
