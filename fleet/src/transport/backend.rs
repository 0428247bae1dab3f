//! The connection to the backend: its address, credentials and limits, and what its failures mean.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gpulore_model::text::{inert, quoted, read_small_file, root_cause};
use gpulore_model::time::format_duration_ms;
use gpulore_model::{Deadline, Interrupted, ReadError, SourceHealth};
use parking_lot::Mutex;
use reqwest::header::{CACHE_CONTROL, HeaderMap, HeaderValue};
use reqwest::{Certificate, Client, RequestBuilder, StatusCode, Url};
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::runtime::{Handle, Runtime};

use super::response::Response;
use crate::settings::FleetSettings;

const MAX_ANSWER_BYTES: usize = 48 << 20;
/// How soon a request is dropped once its question has been given up.
const DEADLINE_POLL: Duration = Duration::from_millis(50);
const NARROW: &str = "ask about one host, fewer metrics or a shorter window";
/// Mimir's and Cortex's, and Thanos's.
const TENANT_HEADERS: [&str; 2] = ["x-scope-orgid", "thanos-tenant"];
/// What a backend says when a query passes one of its limits.
const LIMIT_WORDS: [&str; 6] = ["exceed", "too many", "too long", "limit", "-search.max", "not enough memory"];
const TIMEOUT_WORDS: [&str; 3] = ["deadline", "timed out", "timeout exceeded"];

pub struct Backend {
    client: Client,
    driver: Driver,
    url: Url,
    /// The URL without what may be secret.
    address: String,
    credentials: Option<Credentials>,
    timeout_ms: i64,
    /// Why the last request got no answer. `None` before the first.
    last: Mutex<Option<Result<(), String>>>,
}

/// The thread that drives the connections. Requests are asynchronous only so that one can be dropped in flight.
struct Driver {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Driver {
    fn start() -> std::io::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("fleet").enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for Driver {
    /// A plain drop would wait for a stuck name look-up, and panic on another runtime's thread.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// The file is read for each request, so that a rotated secret needs no restart.
enum Credentials {
    Bearer(PathBuf),
    Basic(PathBuf),
}

pub struct Answer<T> {
    pub data: T,
    /// Why something may be missing from it.
    pub warnings: Vec<String>,
}

impl Backend {
    pub fn new(settings: &FleetSettings) -> Result<Self, String> {
        let mut url = (Url::parse(settings.url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https")))
            .ok_or("--fleet-url must be an http:// or https:// URL, such as http://localhost:8428")?;
        let prefix = url.path().trim_end_matches('/').trim_end_matches("/api/v1/query").trim_end_matches("/api/v1");
        let address = format!("{}{prefix}", url.origin().ascii_serialization());
        url.set_path(&format!("{prefix}/api/v1"));
        let credentials = match (settings.token_file.clone(), settings.basic_auth_file.clone()) {
            (Some(_), Some(_)) => return Err("give the backend a token file or a basic-auth file, not both".into()),
            (token, basic) => token.map(Credentials::Bearer).or(basic.map(Credentials::Basic)),
        };
        // A query frontend's cache misses points that come late.
        let mut headers = HeaderMap::from_iter([(CACHE_CONTROL, HeaderValue::from_static("no-store"))]);
        if let Some(tenant) = &settings.tenant {
            let value = HeaderValue::try_from(tenant)
                .map_err(|_| format!("the tenant {} is no header value", quoted(tenant)))?;
            TENANT_HEADERS.into_iter().for_each(|name| drop(headers.insert(name, value.clone())));
        }
        let mut builder = (Client::builder().user_agent(concat!("gpulore/", env!("CARGO_PKG_VERSION"))))
            .default_headers(headers)
            .redirect(reqwest::redirect::Policy::none());
        if let Some(path) = &settings.ca_file {
            let authorities =
                Certificate::from_pem_bundle(read_small_file(path)?.as_bytes()).ok().filter(|all| !all.is_empty());
            builder =
                builder.tls_certs_only(authorities.ok_or(format!("{} holds no PEM certificate", path.display()))?);
        } else if url.scheme() == "http" {
            // A minimal image has no roots to load.
            builder = builder.tls_certs_only([]);
        }
        let client =
            builder.build().map_err(|error| format!("cannot set up TLS for {address}: {}", root_cause(&error)))?;
        let driver = Driver::start().map_err(|error| format!("cannot start a thread for the backend: {error}"))?;
        let backend = Self {
            client,
            driver,
            url,
            address,
            credentials,
            timeout_ms: settings.timeout_ms.max(1),
            last: Mutex::default(),
        };
        backend
            .request("query", &[])?
            .build()
            .map_err(|_| "the backend's token has characters that no header can hold")?;
        Ok(backend)
    }

    pub fn health(&self) -> SourceHealth {
        match self.last.lock().clone() {
            None => SourceHealth::new("fleet", true, format!("{} has not been asked yet", self.address)),
            Some(Ok(())) => SourceHealth::new("fleet", true, format!("{} answers", self.address)),
            Some(Err(why)) => SourceHealth::new("fleet", false, why),
        }
    }

    /// A request that `deadline` ends says nothing about the backend's health.
    pub fn ask<T: DeserializeOwned>(
        &self,
        endpoint: &str,
        form: &[(&str, &str)],
        deadline: &Deadline,
    ) -> Result<Answer<T>, ReadError> {
        let reply = self.driver.handle.block_on(async {
            tokio::select! {
                biased;
                why = passing_of(deadline) => Err(why),
                reply = self.fetch(endpoint, form) => Ok(reply),
            }
        })?;
        let answer = reply.and_then(|(status, body)| self.interpret(status, &body));
        *self.last.lock() =
            Some(if let Err(ReadError::Unavailable(why)) = &answer { Err(why.clone()) } else { Ok(()) });
        answer
    }

    fn request(&self, endpoint: &str, form: &[(&str, &str)]) -> Result<RequestBuilder, String> {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{endpoint}", self.url.path()));
        // Prometheus takes no POST for a label's values.
        let request = if endpoint.starts_with("label/") {
            url.query_pairs_mut().extend_pairs(form);
            self.client.get(url)
        } else {
            self.client.post(url).form(form)
        };
        let request = request.timeout(Duration::from_millis(self.timeout_ms as u64));
        Ok(match &self.credentials {
            None => request,
            Some(Credentials::Bearer(path)) => request.bearer_auth(secret(path)?),
            Some(Credentials::Basic(path)) => {
                let secret = secret(path)?;
                let (user, password) =
                    secret.split_once(':').ok_or(format!("{} must hold user:password", path.display()))?;
                request.basic_auth(user, Some(password))
            }
        })
    }

    async fn fetch(&self, endpoint: &str, form: &[(&str, &str)]) -> Result<(StatusCode, Vec<u8>), ReadError> {
        let address = &self.address;
        let timeout = format!("{}ms", self.timeout_ms);
        // VictoriaMetrics otherwise hides the last 30 s, moves a range's steps, and misses late points.
        let always = [("timeout", &*timeout), ("nocache", "1"), ("latency_offset", "1ms")];
        // Thanos may otherwise answer from downsampled blocks, whose points cannot be counted.
        let raw = [("max_source_resolution", "0s")];
        let request = self.request(endpoint, &[form, &always, &raw].concat()).map_err(ReadError::Unavailable)?;
        let failed = |what: &str, remedy: &str, error: reqwest::Error| {
            ReadError::Unavailable(if error.is_timeout() {
                let waited = format_duration_ms(self.timeout_ms);
                format!("the backend at {address} did not answer within {waited}; raise --fleet-timeout, or {NARROW}")
            } else {
                format!("the backend at {address} {what} ({}); {remedy}", root_cause(&error.without_url()))
            })
        };
        let unreachable = |error| failed("is unreachable", "check --fleet-url and that it is running", error);
        let mut response = request.send().await.map_err(unreachable)?;
        let broke_off = |error| failed("broke off its answer", "try again", error);
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broke_off)? {
            if body.len() + chunk.len() > MAX_ANSWER_BYTES {
                let limit_mib = MAX_ANSWER_BYTES >> 20;
                return Err(ReadError::Refused(format!("the backend's answer is over {limit_mib} MiB; {NARROW}")));
            }
            body.extend_from_slice(&chunk);
        }
        Ok((response.status(), body))
    }

    fn interpret<T: DeserializeOwned>(&self, status: StatusCode, body: &[u8]) -> Result<Answer<T>, ReadError> {
        if status.is_success()
            && let Ok(Response { data: Some(data), error: None, warnings, is_partial }) = serde_json::from_slice(body)
        {
            // Prometheus 2 puts its advice on style among the warnings.
            let warnings = warnings.into_iter().flatten().filter(|warning| !warning.starts_with("PromQL info"));
            let partial = is_partial.then(|| "the response is partial".into());
            return Ok(Answer { data, warnings: warnings.map(|warning| excerpt(&warning)).chain(partial).collect() });
        }
        let address = &self.address;
        let parsed = serde_json::from_slice::<Response<IgnoredAny>>(body);
        let is_cut = !body.is_empty() && parsed.as_ref().is_err_and(serde_json::Error::is_eof);
        let error = parsed.ok().and_then(|response| response.error);
        let said = excerpt(error.as_deref().unwrap_or(&String::from_utf8_lossy(body)));
        let has = |all: &[&str]| all.iter().any(|words| said.contains(words));
        let is_slow = has(&TIMEOUT_WORDS);
        let is_limit = has(&LIMIT_WORDS) && !is_slow;
        Err(ReadError::Unavailable(match status.as_u16() {
            401 | 403 => format!("the backend at {address} refuses the credentials or the tenant (HTTP {status})"),
            400 | 413 | 422 | 500 if is_limit => {
                return Err(ReadError::Refused(format!("the query passes a limit of the backend ({said}); {NARROW}")));
            }
            422 | 499.. if is_slow => {
                format!(
                    "the backend at {address} gave up on a slow query ({said}); raise --fleet-timeout and its own limit, or {NARROW}"
                )
            }
            200 if is_cut => format!("the backend at {address} broke off its answer; try again"),
            429 | 500.. => format!("the backend at {address} is unavailable (HTTP {status}: {said}); try again later"),
            _ if error.is_some() => format!("the backend at {address} cannot run a query (HTTP {status}: {said})"),
            _ => format!(
                "the backend at {address} does not answer as the Prometheus API does (HTTP {status}); \
                 --fleet-url must be what comes before /api/v1/query"
            ),
        }))
    }
}

async fn passing_of(deadline: &Deadline) -> Interrupted {
    loop {
        if let Err(why) = deadline.check() {
            return why;
        }
        tokio::time::sleep(DEADLINE_POLL).await;
    }
}

/// The end of a backend's message, since the start may repeat the whole query.
fn excerpt(message: &str) -> String {
    const MAX_CHARS: usize = 400;
    let (message, start) = (message.trim(), message.trim().char_indices().nth_back(MAX_CHARS));
    inert(&start.map_or(message.into(), |(start, _)| format!("…{}", &message[start..])))
}

fn secret(path: &Path) -> Result<String, String> {
    let first = read_small_file(path)?.lines().map(str::trim).find(|line| !line.is_empty()).map(str::to_owned);
    first.ok_or(format!("{} is empty; put the backend's credentials on its first line", path.display()))
}
