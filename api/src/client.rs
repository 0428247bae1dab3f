//! Asking another gpulore, over its socket or at an address.

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use gpulore_model::text::{inert, root_cause};
use gpulore_query::{Call, Entry, Error, ErrorKind};
use reqwest::blocking::{Body, ClientBuilder, RequestBuilder, Response};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Certificate, StatusCode, Url};
use serde::Deserialize;

use crate::wire::{self, HEALTH_PATH, SERVER_PATH};
use crate::{Controller, Operation, ServerInfo, Tokens};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_ANSWER_BYTES: u64 = 256 << 20;

/// Its calls block, and it must not be made or dropped on an async thread.
#[derive(Clone)]
pub struct Client {
    http: reqwest::blocking::Client,
    /// Without a slash at the end.
    base: String,
    /// Where it asks, for messages.
    place: String,
}

impl Client {
    /// `path` is what is connected to, and `shown` what the user knows it as.
    pub fn on_socket(path: &Path, shown: &Path) -> Result<Self, Error> {
        let builder = ClientBuilder::new().unix_socket(path).no_proxy().tls_certs_only([]);
        Self::build(builder, "http://localhost".into(), shown.display().to_string())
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
        let builder =
            builder.timeout(None).connect_timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        // The server closes a connection that has been idle for longer.
        let http = builder
            .pool_idle_timeout(crate::admission::SLOW_CLIENT / 2)
            .build()
            .map_err(|error| Error::failed(root_cause(&error)))?;
        Ok(Self { http, base, place })
    }

    pub fn describe(&self, within: Duration) -> Result<ServerInfo, Error> {
        let text = self.text(self.http.get(format!("{}{SERVER_PATH}", self.base)).timeout(within))?;
        serde_json::from_str(&text).map_err(|_| Error::failed(format!("what answers at {} is not gpulore", self.place)))
    }

    /// The answer's JSON.
    pub fn ask(&self, question: &Entry, call: &Call) -> Result<String, Error> {
        let request =
            self.http.post(format!("{}/api/v1/{}", self.base, question.short)).headers(wire::headers_of(call)?);
        let body = serde_json::to_string(&call.arguments).map_err(Error::failed)?;
        self.text(request.header(CONTENT_TYPE, "application/json").body(body).timeout(ANSWER_TIMEOUT))
    }

    /// Whether the node is fit for jobs, and the JSON that says why.
    pub fn health(&self, call: &Call, within: Duration) -> Result<(bool, String), Error> {
        let request = self.http.get(format!("{}{HEALTH_PATH}?{}", self.base, wire::query_of(call)));
        let response = request.headers(wire::headers_of(call)?).timeout(within).send();
        let response = response.map_err(|error| self.unreachable(&error.without_url()))?;
        let is_unfit = response.status() == StatusCode::SERVICE_UNAVAILABLE
            && response.headers().get(CONTENT_TYPE).is_some_and(|media_type| media_type == "application/json");
        let response = if is_unfit { response } else { self.successful(response)? };
        Ok((!is_unfit, self.body(response)?))
    }

    fn text(&self, request: RequestBuilder) -> Result<String, Error> {
        self.body(self.send(request)?)
    }

    fn body(&self, response: Response) -> Result<String, Error> {
        io::read_to_string(response.take(MAX_ANSWER_BYTES)).map_err(|error| self.unreachable(&error))
    }

    fn send(&self, request: RequestBuilder) -> Result<Response, Error> {
        self.successful(request.send().map_err(|error| self.unreachable(&error.without_url()))?)
    }

    fn successful(&self, response: Response) -> Result<Response, Error> {
        #[derive(Deserialize)]
        struct Problem {
            kind: ErrorKind,
            detail: String,
        }
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(match serde_json::from_reader(response.take(1 << 20)) {
            Ok(Problem { kind, detail }) => Error::new(kind, inert(&detail)),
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
        let query = wire::query_of(call);
        let mut request =
            self.http.post(format!("{}{}?{query}", self.base, operation.path())).headers(wire::headers_of(call)?);
        if operation == Operation::Import {
            request = request.body(Body::new(input));
        }
        let (mut response, mut buffer) = (self.send(request)?, vec![0; 64 << 10]);
        loop {
            let broke_off = |_| {
                Error::failed(format!(
                    "the {} broke off; the log of the gpulore at {} says why",
                    operation.name(),
                    self.place
                ))
            };
            match response.read(&mut buffer).map_err(broke_off)? {
                0 => return Ok(()),
                length => output.write_all(&buffer[..length]).map_err(Error::failed)?,
            }
        }
    }
}
