//! Who may call over TCP: bearer tokens, and the `Host` and `Origin` checks that keep other sites' pages out.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::header::{self, AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use subtle::{Choice, ConstantTimeEq};

use crate::connections::Connection;
use crate::problem::Problem;

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The secrets of a token file. It has no `Debug`, so that they cannot reach a log.
#[derive(Clone)]
pub struct Tokens(Vec<String>);

impl Tokens {
    /// One token a line. Blank lines and lines that begin with `#` are passed over.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut tokens = Vec::new();
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            if !line.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(format!("line {number} is no token: a token is printable ASCII without spaces"));
            }
            tokens.push(line.to_owned());
        }
        if tokens.is_empty() { Err("it holds no token; write one a line".into()) } else { Ok(Self(tokens)) }
    }

    pub(crate) fn first(&self) -> &str {
        self.0.first().map_or("", String::as_str)
    }

    fn accept(&self, offered: &str) -> bool {
        self.0.iter().fold(Choice::from(0), |any, token| any | token.as_bytes().ct_eq(offered.as_bytes())).into()
    }
}

#[derive(Clone, Default)]
pub struct Guard {
    /// `None` lets everyone in.
    pub tokens: Option<Tokens>,
    /// Names accepted besides `localhost` and IP addresses.
    pub allowed_hosts: Vec<String>,
}

impl Guard {
    fn is_listed(&self, name: &str) -> bool {
        let same = |allowed: &str| allowed.trim_end_matches('.').eq_ignore_ascii_case(name.trim_end_matches('.'));
        let mut allowed = self.allowed_hosts.iter().filter_map(|allowed| allowed.trim().parse::<Uri>().ok());
        same("localhost") || allowed.any(|allowed| allowed.host().is_some_and(same))
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<(), &'static str> {
        let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        // A name could be made to point here by anyone, but an address cannot.
        let host = host
            .filter(|host| !host.as_str().contains('@') && (address(host).is_some() || self.is_listed(host.host())));
        let host = host.ok_or("this Host is not accepted; add the name to --allowed-hosts")?;
        let is_own = |origin: &HeaderValue| {
            let origin = Uri::try_from(origin.as_bytes()).ok().filter(|origin| origin.scheme().is_some());
            origin.as_ref().and_then(Uri::authority).is_some_and(|origin| {
                *origin == host || self.is_listed(origin.host()) || address(origin).is_some_and(|ip| ip.is_loopback())
            })
        };
        if headers.get_all(ORIGIN).iter().all(is_own) {
            Ok(())
        } else {
            Err("requests from another site's pages are refused")
        }
    }
}

fn address(authority: &Authority) -> Option<IpAddr> {
    authority.host().trim_matches(['[', ']']).parse().ok()
}

/// A guard, and the log of whom it has refused.
pub(crate) struct Gate {
    guard: Guard,
    foreign_sites: RefusalLog,
    missing_tokens: RefusalLog,
    wrong_tokens: RefusalLog,
}

impl Gate {
    pub fn new(guard: Guard) -> Self {
        Self {
            guard,
            foreign_sites: RefusalLog::default(),
            missing_tokens: RefusalLog::default(),
            wrong_tokens: RefusalLog::default(),
        }
    }
}

/// Counts every refusal of one kind, and logs few enough that a caller cannot fill the disk.
#[derive(Default)]
struct RefusalLog(Mutex<Refusals>);

#[derive(Default)]
struct Refusals {
    count: u64,
    logged_at: Option<Instant>,
}

impl RefusalLog {
    /// Logs nothing that the caller wrote, since a mistyped token is still a secret.
    fn note(&self, request: &Request, why: &str) {
        const LOG_EVERY: Duration = Duration::from_secs(10);
        let mut refusals = self.0.lock();
        refusals.count += 1;
        if refusals.logged_at.is_none_or(|at| at.elapsed() >= LOG_EVERY)
            && let Some(Connection { peer, .. }) = request.extensions().get()
        {
            refusals.logged_at = Some(Instant::now());
            tracing::warn!("refused a request from {peer} with {why} ({} such since the start)", refusals.count);
        }
    }
}

pub(crate) async fn same_site(
    State(gate): State<Arc<Gate>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if let Err(why) = gate.guard.check_site(request.headers()) {
        gate.foreign_sites.note(&request, "a foreign Host or Origin");
        return Err(Problem::new(StatusCode::FORBIDDEN, why));
    }
    Ok(next.run(request).await)
}

pub(crate) async fn signed_in(
    State(gate): State<Arc<Gate>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if let Some(tokens) = &gate.guard.tokens {
        let offered = request.headers().get(AUTHORIZATION);
        let credentials = offered.and_then(|value| value.to_str().ok()?.split_once(' '));
        if !credentials
            .is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && tokens.accept(token.trim()))
        {
            match offered {
                Some(_) => gate.wrong_tokens.note(&request, "a wrong token"),
                None => gate.missing_tokens.note(&request, "no token"),
            }
            let detail = "no or wrong token; send `Authorization: Bearer TOKEN`, or give a command --token-file";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, detail));
        }
    }
    Ok(next.run(request).await)
}

pub(crate) async fn with_browser_rules(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(host: &str, origin: Option<&str>) -> bool {
        let guard = Guard { tokens: None, allowed_hosts: vec!["gpu.example:4780".into()] };
        let origin = origin.map(|origin| (ORIGIN, origin.parse().unwrap()));
        guard.check_site(&[(HOST, host.parse().unwrap())].into_iter().chain(origin).collect()).is_ok()
    }

    #[test]
    fn only_addresses_and_listed_names_are_hosts() {
        for host in ["localhost:4780", "LOCALHOST.", "127.0.0.1", "[::1]:80", "192.0.2.7:4780", "GPU.example"] {
            assert!(passes(host, None), "{host}");
        }
        for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example", "a@localhost", ""] {
            assert!(!passes(host, None), "{host}");
        }
    }

    #[test]
    fn an_origin_is_this_server_a_listed_name_or_the_callers_own_machine() {
        for origin in ["http://192.0.2.7:4780", "https://gpu.example", "http://localhost:6274", "http://[::1]:1"] {
            assert!(passes("192.0.2.7:4780", Some(origin)), "{origin}");
        }
        for origin in ["null", "https://other.example", "http://192.0.2.8:4780", "http://192.0.2.7:81", "localhost"] {
            assert!(!passes("192.0.2.7:4780", Some(origin)), "{origin}");
        }
    }

    #[test]
    fn any_token_of_the_file_is_accepted_and_nothing_like_one() {
        let tokens = Tokens::parse("# rotated\r\n first \r\n\r\nsecond").unwrap();
        assert_eq!(
            ["first", "second", "firs", "", "# rotated"].map(|token| tokens.accept(token)),
            [true, true, false, false, false]
        );
        assert!(Tokens::parse("\n").is_err());
        assert!(!Tokens::parse("my secret").err().unwrap().contains("secret"));
    }
}
