//! An OTLP receiver on loopback, for HTTP and gRPC, that answers as a test tells it to.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::Read;
use std::sync::Arc;
use std::time::Instant;

use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{metric::Data, number_data_point};
use parking_lot::Mutex;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};

pub enum Reply {
    Ok,
    Partial(i64),
    /// An HTTP status or, over gRPC, a code; with headers.
    Status(u16, Vec<(&'static str, String)>),
    /// 200, with a page in place of an acknowledgement.
    SignInPage,
    Hang,
}

pub fn status(code: u16) -> Reply {
    Reply::Status(code, Vec::new())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Point {
    pub name: String,
    pub unit: String,
    pub attributes: BTreeMap<String, String>,
    pub at_ms: i64,
    pub value: f64,
}

#[derive(Clone)]
pub struct Received {
    pub connection: usize,
    pub when: Instant,
    pub path: String,
    pub headers: HeaderMap,
    pub was_compressed: bool,
    pub body: Vec<u8>,
    pub resource: BTreeMap<String, String>,
    pub points: Vec<Point>,
    pub was_accepted: bool,
}

impl Received {
    pub fn is_probe(&self) -> bool {
        self.points.iter().any(|point| point.name == "gpulore.export.probe")
    }
}

type Script = Box<dyn FnMut(&Received) -> Reply + Send>;

struct Shared {
    grpc: bool,
    script: Mutex<Script>,
    received: Mutex<Vec<Received>>,
}

pub struct Receiver {
    pub url: String,
    shared: Arc<Shared>,
    _runtime: tokio::runtime::Runtime,
}

impl Receiver {
    pub fn http() -> Self {
        Self::start(false, None)
    }

    pub fn start(grpc: bool, tls: Option<rustls::ServerConfig>) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr().unwrap());
        let shared = Arc::new(Shared { grpc, script: Mutex::new(Box::new(|_| Reply::Ok)), received: Mutex::default() });
        let (served, tls) = (shared.clone(), tls.map(|config| tokio_rustls::TlsAcceptor::from(Arc::new(config))));
        runtime.spawn(async move {
            for connection in 0.. {
                let (stream, shared) = (listener.accept().await.unwrap().0, served.clone());
                match &tls {
                    None => drop(tokio::spawn(serve(stream, shared, connection))),
                    Some(tls) => tls.accept(stream).await.into_iter().for_each(|stream| {
                        tokio::spawn(serve(stream, shared.clone(), connection));
                    }),
                }
            }
        });
        Self { url, shared, _runtime: runtime }
    }

    pub fn is_grpc(&self) -> bool {
        self.shared.grpc
    }

    pub fn answer(&self, script: impl FnMut(&Received) -> Reply + Send + 'static) {
        *self.shared.script.lock() = Box::new(script);
    }

    /// These replies in turn, and then success.
    pub fn answer_first(&self, replies: impl IntoIterator<Item = Reply>) {
        let mut replies = Vec::from_iter(replies).into_iter();
        self.answer(move |_| replies.next().unwrap_or(Reply::Ok));
    }

    pub fn requests(&self) -> Vec<Received> {
        self.shared.received.lock().clone()
    }

    pub fn request_count(&self) -> usize {
        self.shared.received.lock().len()
    }

    /// In the order of their arrival, without probes.
    pub fn accepted(&self) -> Vec<Point> {
        let taken = self.requests().into_iter().filter(|request| request.was_accepted && !request.is_probe());
        taken.flat_map(|request| request.points).collect()
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, shared: Arc<Shared>, connection: usize) {
    let grpc = shared.grpc;
    let service = hyper::service::service_fn(move |request| handle(request, shared.clone(), connection));
    let _ = match grpc {
        true => http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await,
        false => http1::Builder::new().serve_connection(TokioIo::new(stream), service).await,
    };
}

type Body = http_body_util::combinators::BoxBody<Bytes, Infallible>;

async fn handle(request: Request<Incoming>, shared: Arc<Shared>, connection: usize) -> hyper::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let (was_compressed, sent) = match shared.grpc {
        true => (body[0] == 1, &body[5..]),
        false => (head.headers.get("content-encoding").is_some_and(|encoding| encoding == "gzip"), &body[..]),
    };
    let mut body = sent.to_vec();
    if was_compressed {
        body.clear();
        flate2::read::GzDecoder::new(sent).read_to_end(&mut body).unwrap();
    }
    let path = head.uri.path().to_owned();
    let (resource, points) = if path.contains("trace") { Default::default() } else { decode(&body) };
    let (when, headers) = (Instant::now(), head.headers);
    let request =
        Received { connection, when, path, headers, was_compressed, body, resource, points, was_accepted: false };
    let reply = shared.script.lock()(&request);
    shared.received.lock().push(Received { was_accepted: matches!(reply, Reply::Ok | Reply::Partial(_)), ..request });

    let (mut response, mut code, mut answer) = (Response::builder(), None, ExportMetricsServiceResponse::default());
    match reply {
        Reply::Ok => {}
        Reply::Partial(rejected_data_points) => {
            answer.partial_success =
                Some(ExportMetricsPartialSuccess { rejected_data_points, error_message: "too old".into() });
        }
        Reply::Status(status, headers) => {
            code = Some(status);
            response = headers.into_iter().fold(response, |response, (name, value)| response.header(name, value));
        }
        Reply::SignInPage => {
            let page = Full::from("<!doctype html><title>Sign in</title>").boxed();
            return Ok(response.header("content-type", "text/html").body(page).unwrap());
        }
        Reply::Hang => std::future::pending().await,
    }
    let answer = answer.encode_to_vec();
    let response = match (shared.grpc, code) {
        (false, None) => response.body(Full::from(answer).boxed()),
        (false, Some(status)) => response.status(status).body(Full::from("no\x1b[2J").boxed()),
        (true, Some(code)) => response.header("grpc-status", code).body(Body::default()),
        (true, None) => {
            let framed = [&[0], &(answer.len() as u32).to_be_bytes()[..], &answer].concat();
            let trailers = HeaderMap::from_iter([("grpc-status".try_into().unwrap(), 0.into())]);
            response.body(Full::from(framed).with_trailers(std::future::ready(Some(Ok(trailers)))).boxed())
        }
    };
    Ok(response.unwrap())
}

pub fn texts(attributes: Vec<KeyValue>) -> BTreeMap<String, String> {
    let text = |value| match value {
        any_value::Value::StringValue(text) => text,
        any_value::Value::IntValue(number) => number.to_string(),
        other => format!("{other:?}"),
    };
    attributes.into_iter().map(|pair| (pair.key, text(pair.value.unwrap().value.unwrap()))).collect()
}

fn decode(body: &[u8]) -> (BTreeMap<String, String>, Vec<Point>) {
    let Some(of_resource) = ExportMetricsServiceRequest::decode(body).unwrap().resource_metrics.pop() else {
        return Default::default();
    };
    let mut points = Vec::new();
    for metric in of_resource.scope_metrics.into_iter().flat_map(|scope| scope.metrics) {
        let data_points = match metric.data.unwrap() {
            Data::Gauge(gauge) => gauge.data_points,
            Data::Sum(sum) => sum.data_points,
            other => panic!("{other:?}"),
        };
        points.extend(data_points.into_iter().map(|point| Point {
            name: metric.name.clone(),
            unit: metric.unit.clone(),
            attributes: texts(point.attributes),
            at_ms: (point.time_unix_nano / 1_000_000) as i64,
            value: if let Some(number_data_point::Value::AsDouble(value)) = point.value { value } else { f64::NAN },
        }));
    }
    (texts(of_resource.resource.unwrap().attributes), points)
}
