//! OpenTelemetry's standard variables. The SDK's exporters would read them, but cannot send past timestamps.

use std::time::Duration;

use gpulore_model::text::{quoted, read_small_file};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

const LONGEST_WAIT_MS: u64 = 86_400_000;

/// A variable that cannot be used. The text names it, and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Metrics,
    Traces,
}

impl Signal {
    fn name(self) -> &'static str {
        match self {
            Self::Metrics => "METRICS",
            Self::Traces => "TRACES",
        }
    }
}

/// Where and how one signal is sent.
#[derive(Clone)]
pub struct Target {
    pub url: Url,
    pub grpc: bool,
    pub gzip: bool,
    pub headers: HeaderMap,
    pub timeout: Duration,
    /// PEM.
    pub authority: Option<Vec<u8>>,
    /// A certificate and its key, in PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Target {
    /// The URL without what may be secret.
    pub fn address(&self) -> String {
        format!("{}{}", self.url.origin().ascii_serialization(), self.url.path().trim_end_matches('/'))
    }
}

pub fn from_process(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

pub struct Vars<'a>(pub &'a dyn Fn(&str) -> Option<String>);

/// A variable that is set.
struct Var {
    name: String,
    value: String,
}

impl Var {
    /// Does not repeat the value, which may hold a secret.
    fn wrong(&self, remedy: impl std::fmt::Display) -> ConfigError {
        ConfigError(format!("{} {remedy}", self.name))
    }

    fn one_of(&self, words: &[&'static str]) -> Result<&'static str, ConfigError> {
        let known = words.iter().find(|word| word.eq_ignore_ascii_case(&self.value));
        known.copied().ok_or_else(|| self.wrong(format!("is {}; use {}", quoted(&self.value), words.join(" or "))))
    }

    /// 0 stands for no limit, as the specification says.
    fn duration(&self) -> Result<Duration, ConfigError> {
        match self.value.parse() {
            Ok(0) => Ok(Duration::from_millis(LONGEST_WAIT_MS)),
            Ok(ms) => Ok(Duration::from_millis(LONGEST_WAIT_MS.min(ms))),
            Err(_) => Err(self.wrong(format!("is {}; give whole milliseconds, such as 10000", quoted(&self.value)))),
        }
    }

    fn file(&self) -> Result<Vec<u8>, ConfigError> {
        let pem = read_small_file(self.value.as_ref())
            .map_err(|why| self.wrong(format!("names a file that cannot be used: {why}")))?;
        let start = pem.find("-----BEGIN").ok_or_else(|| self.wrong("must name a PEM file"))?;
        Ok(pem[start..].into())
    }

    fn pairs(&self) -> Result<Vec<(String, String)>, ConfigError> {
        let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
        (self.value.split(',').filter(|pair| !pair.trim().is_empty()))
            .map(|pair| pair.split_once('=').map(|(key, value)| (decode(key), decode(value))))
            .collect::<Option<_>>()
            .ok_or_else(|| self.wrong("must look like key=value,key=value, with a comma in a value written as %2C"))
    }

    fn headers(&self) -> Result<HeaderMap, ConfigError> {
        let header = |(name, value): (String, String)| {
            let mut value = HeaderValue::try_from(value).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name).ok()?, value))
        };
        let pairs = self.pairs()?;
        let headers = (pairs.len() <= 100).then(|| pairs.into_iter().map(header).collect::<Option<_>>());
        headers
            .flatten()
            .ok_or_else(|| self.wrong("must hold at most 100 HTTP headers, such as Authorization=Bearer%20abc"))
    }
}

impl Vars<'_> {
    /// An empty variable is an unset one.
    fn get(&self, name: &str) -> Option<Var> {
        let value = self.0(name)?.trim().to_owned();
        (!value.is_empty()).then(|| Var { name: name.into(), value })
    }

    fn own(&self, signal: Signal, setting: &str) -> Option<Var> {
        self.get(&format!("OTEL_EXPORTER_OTLP_{}_{setting}", signal.name()))
    }

    fn setting(&self, signal: Signal, setting: &str) -> Option<Var> {
        self.own(signal, setting).or_else(|| self.get(&format!("OTEL_EXPORTER_OTLP_{setting}")))
    }

    /// `None` unless the signal is switched on.
    pub fn target(&self, signal: Signal) -> Result<Option<Target>, ConfigError> {
        let setting = |name| self.setting(signal, name);
        let chosen = (self.get(&format!("OTEL_{}_EXPORTER", signal.name())))
            .map(|list| list.value.split(',').any(|name| name.trim().eq_ignore_ascii_case("otlp")));
        if is_true(self.get("OTEL_SDK_DISABLED")) || !chosen.unwrap_or(setting("ENDPOINT").is_some()) {
            return Ok(None);
        }
        let choice = |name, words| setting(name).map(|var| var.one_of(words)).transpose();
        let file = |name| setting(name).map(|var| var.file()).transpose();
        let grpc = choice("PROTOCOL", &["http/protobuf", "grpc"])? == Some("grpc");
        let identity = match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => {
                let remedy =
                    "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY, or neither";
                return Err(ConfigError(remedy.into()));
            }
        };
        let of_reader = self.get("OTEL_METRIC_EXPORT_TIMEOUT").filter(|_| signal == Signal::Metrics);
        let timeouts = setting("TIMEOUT").into_iter().chain(of_reader).map(|var| var.duration());
        Ok(Some(Target {
            url: self.url(signal, grpc)?,
            grpc,
            gzip: choice("COMPRESSION", &["gzip", "none"])? == Some("gzip"),
            headers: setting("HEADERS").map(|var| var.headers()).transpose()?.unwrap_or_default(),
            timeout: timeouts.collect::<Result<Vec<_>, _>>()?.into_iter().min().unwrap_or(Duration::from_secs(10)),
            authority: file("CERTIFICATE")?,
            identity,
        }))
    }

    fn url(&self, signal: Signal, grpc: bool) -> Result<Url, ConfigError> {
        let usual = if grpc { "http://localhost:4317" } else { "http://localhost:4318" };
        let mut var = (self.setting(signal, "ENDPOINT"))
            .unwrap_or(Var { name: "OTEL_EXPORTER_OTLP_ENDPOINT".into(), value: usual.into() });
        if grpc && !var.value.contains("://") {
            var.value.insert_str(0, if is_true(self.setting(signal, "INSECURE")) { "http://" } else { "https://" });
        }
        let mut url = (Url::parse(&var.value).ok().filter(|url| matches!(url.scheme(), "http" | "https")))
            .ok_or_else(|| var.wrong(format!("must be an http:// or https:// URL, such as {usual}")))?;
        if !grpc && self.own(signal, "ENDPOINT").is_none() {
            url.set_path(&format!("{}/v1/{}", url.path().trim_end_matches('/'), signal.name().to_lowercase()));
        }
        Ok(url)
    }

    pub fn export_interval(&self) -> Result<Duration, ConfigError> {
        match self.get("OTEL_METRIC_EXPORT_INTERVAL") {
            Some(var) if var.value.parse() == Ok(0) => Err(var.wrong("must be at least 1 millisecond")),
            Some(var) => var.duration(),
            None => Ok(Duration::from_secs(60)),
        }
    }

    /// `own` and the service's name, with what the variables add or replace.
    pub fn resource(&self, own: &[(&str, &str)]) -> Result<Vec<(String, String)>, ConfigError> {
        let mut resource = std::collections::BTreeMap::from([("service.name".to_owned(), "gpulore".to_owned())]);
        resource.extend(own.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
        resource.extend(self.get("OTEL_RESOURCE_ATTRIBUTES").map(|var| var.pairs()).transpose()?.unwrap_or_default());
        resource.extend(self.get("OTEL_SERVICE_NAME").map(|var| ("service.name".to_owned(), var.value)));
        Ok(resource.into_iter().collect())
    }
}

fn is_true(var: Option<Var>) -> bool {
    var.is_some_and(|var| var.value.eq_ignore_ascii_case("true"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name without `OTEL_` is one of `OTEL_EXPORTER_OTLP_*`.
    fn target(vars: &[(&str, &str)]) -> Result<Option<Target>, ConfigError> {
        let lookup = |name: &str| {
            let short = name.trim_start_matches("OTEL_EXPORTER_OTLP_");
            vars.iter().find(|var| var.0 == short).map(|var| var.1.to_owned())
        };
        Vars(&lookup).target(Signal::Metrics)
    }

    fn url(vars: &[(&str, &str)]) -> Option<String> {
        target(vars).unwrap().map(|target| target.url.into())
    }

    const ON: (&str, &str) = ("ENDPOINT", "http://127.0.0.1:1/base/");

    #[test]
    fn export_is_off_unless_the_variables_switch_it_on() {
        assert_eq!(url(&[]), None);
        assert_eq!(url(&[("ENDPOINT", " ")]), None);
        assert_eq!(url(&[("TRACES_ENDPOINT", "http://127.0.0.1:1")]), None);
        assert_eq!(url(&[ON, ("OTEL_SDK_DISABLED", "TRUE")]), None);
        assert_eq!(url(&[ON, ("OTEL_METRICS_EXPORTER", "none")]), None);
        assert_eq!(url(&[("OTEL_METRICS_EXPORTER", "otlp")]).unwrap(), "http://localhost:4318/v1/metrics");
    }

    #[test]
    fn only_the_general_endpoint_gets_the_signals_path() {
        assert_eq!(url(&[ON]).unwrap(), "http://127.0.0.1:1/base/v1/metrics");
        assert_eq!(url(&[ON, ("METRICS_ENDPOINT", "http://127.0.0.1:2/in")]).unwrap(), "http://127.0.0.1:2/in");
        let bare = [("ENDPOINT", "127.0.0.1:1"), ("PROTOCOL", "grpc"), ("INSECURE", "true")];
        assert_eq!(url(&bare).unwrap(), "http://127.0.0.1:1/");
        assert_eq!(url(&bare[..2]).unwrap(), "https://127.0.0.1:1/");
    }

    #[test]
    fn headers_are_decoded_and_may_hold_spaces_and_equals_signs() {
        let headers = target(&[ON, ("HEADERS", "Authorization=Basic YQ==, x-org = a%2Cb,")]).unwrap().unwrap().headers;
        assert_eq!([&headers["authorization"], &headers["x-org"]], ["Basic YQ==", "a,b"]);
    }

    #[test]
    fn a_wrong_variable_is_named_and_a_secret_is_not_repeated() {
        for wrong in [
            ("METRICS_ENDPOINT", "user:secret@127.0.0.1:1"),
            ("HEADERS", "Authorization: secret"),
            ("HEADERS", "a=secret%0Ab"),
            ("PROTOCOL", "http/json"),
            ("COMPRESSION", "zstd"),
            ("TIMEOUT", "10s"),
            ("CERTIFICATE", "/nonexistent"),
        ] {
            let error = target(&[ON, wrong]).err().unwrap().to_string();
            assert!(
                error.starts_with(&format!("OTEL_EXPORTER_OTLP_{} ", wrong.0)) && !error.contains("secret"),
                "{error}"
            );
        }
        let target = target(&[("METRICS_ENDPOINT", "http://u:secret@127.0.0.1:1/in?key=secret")]).unwrap().unwrap();
        assert_eq!(target.address(), "http://127.0.0.1:1/in");
    }
}
