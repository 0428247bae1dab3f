//! Asks another gpulore, over its socket or at an address.
//!
//! Calls block, but each is an async request underneath, so that it can be dropped when its own caller has gone or the
//! server turns out to be suspended. Dropping it closes the connection, which stops the work at the other end.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use gpulore_model::Deadline;
use gpulore_model::text::{inert, root_cause};
use gpulore_query::{Call, Entry, Error, ErrorKind};
use http_body_util::{BodyExt, Limited, StreamBody};
use hyper::body::{Bytes, Frame};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, TE};
use reqwest::{Body, Certificate, ClientBuilder, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::net::UnixStream;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use crate::guard::Tokens;
use crate::operation::{Controller, Operation};
use crate::peer;
use crate::wire::{self, HEALTH_PATH, SERVER_PATH, SLOW_CLIENT, ServerInfo};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_ANSWER_BYTES: usize = 256 << 20;
const MAX_PROBLEM_BYTES: usize = 1 << 20;
/// How often a call that waits looks at its deadline, and at the server's process.
const WATCH_EVERY: Duration = Duration::from_millis(100);

/// Its calls block, and must not be made on an async thread.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    runtime: Arc<ClientRuntime>,
    /// Without a slash at the end.
    base: String,
    socket: Option<PathBuf>,
    /// Where it asks, for messages.
    place: String,
}

/// Does not wait for a name lookup that hangs when it is dropped.
struct ClientRuntime {
    handle: tokio::runtime::Handle,
    runtime: Option<Runtime>,
}

impl Drop for ClientRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Client {
    /// `path` is what is connected to, and `shown` what the user knows it as.
    pub fn on_socket(path: &Path, shown: &Path) -> Result<Self, Error> {
        let builder = ClientBuilder::new().unix_socket(path).no_proxy().tls_certs_only([]);
        let client = Self::build(builder, "http://localhost".into(), shown.display().to_string())?;
        Ok(Self { socket: Some(path.into()), ..client })
    }

    /// `authority` is the PEM of a certificate authority to trust besides the system's.
    pub fn at_url(url: &str, tokens: Option<&Tokens>, authority: Option<&str>) -> Result<Self, Error> {
        let bad_url = |why: &str| Error::bad_argument(format!("--url {why}; write it like http://node7:4780"));
        let url = if url.contains("://") { Url::parse(url) } else { Url::parse(&format!("http://{url}")) };
        let url =
            url.ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or_else(|| bad_url("is no address"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(bad_url("takes no credentials or query, since a token belongs in --token-file"));
        }
        let mut builder = ClientBuilder::new();
        if let Some(tokens) = tokens {
            let mut bearer = HeaderValue::try_from(format!("Bearer {}", tokens.first())).map_err(Error::failed)?;
            bearer.set_sensitive(true);
            builder = builder.default_headers(HeaderMap::from_iter([(AUTHORIZATION, bearer)]));
        }
        if let Some(pem) = authority {
            let certificates =
                Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|certificates| !certificates.is_empty());
            builder = builder.tls_certs_merge(
                certificates.ok_or_else(|| Error::bad_argument("--ca-file holds no PEM certificate"))?,
            );
        }
        if url.scheme() == "http" {
            builder = builder.tls_certs_only([]);
        }
        if ["localhost", "127.0.0.1", "[::1]"].contains(&url.host_str().unwrap_or_default()) {
            builder = builder.no_proxy();
        }
        // People paste the address of the page, or the one in their agent's configuration.
        let path = url.path().trim_end_matches('/').trim_end_matches("/mcp").trim_end_matches("/api/v1");
        let base = format!("{}{path}", url.origin().ascii_serialization());
        Self::build(builder, base.clone(), base)
    }

    fn build(builder: ClientBuilder, base: String, place: String) -> Result<Self, Error> {
        let builder = builder.connect_timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        let http =
            builder.pool_idle_timeout(SLOW_CLIENT / 2).build().map_err(|error| Error::failed(root_cause(&error)))?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(Error::failed)?;
        let runtime = Arc::new(ClientRuntime { handle: runtime.handle().clone(), runtime: Some(runtime) });
        Ok(Self { http, runtime, base, socket: None, place })
    }

    pub fn describe(&self, within: Duration) -> Result<ServerInfo, Error> {
        let request = self.http.get(format!("{}{SERVER_PATH}", self.base)).timeout(within);
        let text = self.wait(&Deadline::NEVER, self.text(request))?;
        serde_json::from_str(&text).map_err(|_| Error::failed(format!("what answers at {} is not gpulore", self.place)))
    }

    /// The answer's JSON.
    pub fn ask(&self, question: &Entry, call: &Call) -> Result<String, Error> {
        let request =
            self.http.post(format!("{}/api/v1/{}", self.base, question.short)).headers(wire::headers_of(call)?);
        let body = serde_json::to_string(&call.arguments).map_err(Error::failed)?;
        let request = request.header(CONTENT_TYPE, "application/json").body(body).timeout(ANSWER_TIMEOUT);
        self.wait(&call.deadline, self.text(request))
    }

    /// Whether the node is fit for jobs, and the JSON that says why.
    pub fn health(&self, call: &Call, within: Duration) -> Result<(bool, String), Error> {
        let request = self.http.get(format!("{}{HEALTH_PATH}?{}", self.base, wire::query_of(call)));
        let request = request.headers(wire::headers_of(call)?).timeout(within);
        self.wait(&call.deadline, async {
            let response = self.send(request).await?;
            let is_unfit = response.status() == StatusCode::SERVICE_UNAVAILABLE
                && response.headers().get(CONTENT_TYPE).is_some_and(|media_type| media_type == "application/json");
            let response = if is_unfit { response } else { self.successful(response).await? };
            Ok((!is_unfit, self.body(response, MAX_ANSWER_BYTES).await?))
        })
    }

    /// Blocks until `exchange` is done, or there is no point in waiting for it.
    fn wait<T>(&self, deadline: &Deadline, exchange: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        deadline.check()?;
        self.runtime.handle.block_on(async {
            tokio::select! {
                biased;
                done = exchange => done,
                why = self.watch(deadline) => Err(why),
            }
        })
    }

    async fn watch(&self, deadline: &Deadline) -> Error {
        tokio::time::sleep(WATCH_EVERY).await;
        let server_pid = self.server_pid().await;
        loop {
            if let Err(why) = deadline.check() {
                return why.into();
            }
            if let Some(why) = server_pid.and_then(peer::suspended) {
                return Error::new(ErrorKind::Unavailable, why);
            }
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }

    /// The kernel accepts a connection for a suspended process too, and says whose socket it is.
    async fn server_pid(&self) -> Option<u32> {
        UnixStream::connect(self.socket.as_ref()?).await.ok()?.peer_cred().ok()?.pid()?.try_into().ok()
    }

    async fn text(&self, request: RequestBuilder) -> Result<String, Error> {
        let response = self.successful(self.send(request).await?).await?;
        self.body(response, MAX_ANSWER_BYTES).await
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        request.send().await.map_err(|error| self.unreachable(&error.without_url()))
    }

    async fn body(&self, response: Response, max_bytes: usize) -> Result<String, Error> {
        let body = Limited::new(Body::from(response), max_bytes).collect().await;
        let bytes = body.map_err(|error| self.unreachable(&*error))?.to_bytes();
        String::from_utf8(bytes.into()).map_err(|error| self.unreachable(&error))
    }

    async fn successful(&self, response: Response) -> Result<Response, Error> {
        #[derive(Deserialize)]
        struct ProblemBody {
            kind: ErrorKind,
            detail: String,
        }
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(match serde_json::from_str(&self.body(response, MAX_PROBLEM_BYTES).await.unwrap_or_default()) {
            Ok(ProblemBody { kind, detail }) => Error::new(kind, inert(&detail)),
            Err(_) => Error::failed(format!("{} answered {status}, and not as gpulore does", self.place)),
        })
    }

    fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        let mut chain = std::iter::successors(Some(error), |error| error.source());
        let is_denied = chain.any(|error| {
            error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::PermissionDenied)
        });
        let kind = if is_denied { ErrorKind::Forbidden } else { ErrorKind::Unreachable };
        Error::new(kind, format!("gpulore does not answer at {}: {}", self.place, root_cause(error)))
    }
}

impl Controller for Client {
    fn perform(
        &self,
        operation: Operation,
        call: &Call,
        input: Box<dyn Read + Send>,
        output: &mut dyn Write,
    ) -> Result<(), Error> {
        let address = format!("{}{}?{}", self.base, operation.path(), wire::query_of(call));
        let mut request = self.http.post(address).headers(wire::headers_of(call)?).header(TE, "trailers");
        if operation == Operation::Import {
            request = request.body(streamed(input).map_err(Error::failed)?);
        }
        let response = self.wait(&call.deadline, async { self.successful(self.send(request).await?).await })?;
        let broke_off = |_| {
            let name = operation.name();
            Error::failed(format!("the {name} broke off; the log of the gpulore at {} says why", self.place))
        };
        let mut body = Body::from(response);
        while let Some(frame) =
            self.wait(&call.deadline, async { body.frame().await.transpose().map_err(broke_off) })?
        {
            if let Some(chunk) = frame.data_ref() {
                output.write_all(chunk).map_err(Error::failed)?;
            } else if let Some(failure) = frame.trailers_ref().and_then(wire::failure_in) {
                return Err(failure);
            }
        }
        Ok(())
    }
}

/// A body that a thread of its own reads from `input`.
fn streamed(mut input: Box<dyn Read + Send>) -> io::Result<Body> {
    let (sender, mut frames) = mpsc::channel(2);
    std::thread::Builder::new().name("upload".into()).spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let frame = match input.read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|length| Frame::data(Bytes::copy_from_slice(&buffer[..length]))),
            };
            let is_broken = frame.is_err();
            if sender.blocking_send(frame).is_err() || is_broken {
                return;
            }
        }
    })?;
    Ok(Body::wrap(StreamBody::new(stream::poll_fn(move |context| frames.poll_recv(context)))))
}
