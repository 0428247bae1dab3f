//! One request to a target, and what its failure means.
//!
//! The reasons given here never hold the URL, nor the reply's body, in which servers often repeat the path.

use std::time::Duration;

use gpulore_model::text::root_cause;
use gpulore_model::time::format_duration_ms;
use reqwest::blocking::Client;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use serde_json::Value;

use crate::target::{Kind, Target};

/// Generous, since a request that is given up may have arrived, and is then repeated.
pub const TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Failure {
    pub why: String,
    /// The wait that the target asked for.
    pub retry_after: Option<Duration>,
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self { why, retry_after: None }
    }
}

/// Messages are rare, so each has a connection of its own and nothing is held in between.
pub fn post(target: &Target, body: &Value, timeout: Duration) -> Result<(), Failure> {
    let mut builder = (Client::builder().user_agent(concat!("gpulore/", env!("CARGO_PKG_VERSION"))))
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(timeout);
    if target.url.scheme() == "http" {
        // A minimal image has no roots to load.
        builder = builder.tls_certs_only([]);
    }
    let send = |client: Client| {
        client.post(target.url.clone()).header(CONTENT_TYPE, "application/json").body(body.to_string()).send()
    };
    let reply = builder.build().and_then(send).map_err(|error| {
        if error.is_timeout() && !error.is_connect() {
            return format!("it did not answer in {}", format_duration_ms(timeout.as_millis() as i64));
        }
        // A certificate's error names the host that was asked for.
        let cause = root_cause(&error.without_url()).replace(target.url.host_str().unwrap_or("\n"), "its host");
        format!("it cannot be reached: {cause}")
    })?;

    let header = |name| reply.headers().get(name).and_then(|value| value.to_str().ok());
    let status = reply.status();
    // Slack labels its own `ok` as HTML, and a webhook may answer anything.
    let is_a_page = matches!(target.kind, Kind::Alertmanager | Kind::Ntfy)
        && header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html"));
    let remedy = match status.as_u16() {
        200..300 if is_a_page => " with a web page; check the URL, and any sign-in before it",
        200..300 => return Ok(()),
        300..400 => "; give the address that it leads to",
        401 | 403 => "; check the credentials in the URL",
        400 | 404 | 405 | 410 => "; check the kind and the URL",
        _ => "",
    };
    let retry_after = header(RETRY_AFTER).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
    Err(Failure { why: format!("it answered {status}{remedy}"), retry_after })
}
